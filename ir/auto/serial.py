"""Saying why a large nest was left on one thread."""

from ..analysis.accesses import placed
from ..analysis.classes import classify
from ..directives.bind import is_block, is_thread
from ..facts import Facts
from ..nodes import For, Kernel
from ..specialise import Sizes
from ..walk import loops
from .estimates import Estimates

LARGE = 100_000  # statements


def serial_warnings(kernel: Kernel, scheduled: Kernel, sizes: Sizes) -> list[str]:
    spread = {
        loop.span for outer in loops(scheduled.body) if is_block(outer) or is_thread(outer) for loop in loops([outer])
    }
    estimates, warnings = None, []
    for stmt in kernel.body:
        if spread.isdisjoint(loop.span for loop in loops([stmt])) and not all(x.independent for x in loops([stmt])):
            estimates = estimates or Estimates(kernel, sizes)
            if any(x.independent and estimates.is_long(x) for x in loops([stmt])):
                continue  # its parallel work was too little for a launch, and no dependence is to blame
            for loop, path in placed((stmt,)) if estimates.work((stmt,)) >= LARGE else ():
                if isinstance(loop, For) and (found := classify(loop, Facts.of(kernel).along(path))).kind == "ordered":
                    line = f" (line {loop.span.line})" if loop.span else ""
                    warnings.append(f"{kernel.name} runs the loop {loop.var.name}{line} on one thread: {found.why}")
                    break
    return warnings

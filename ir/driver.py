"""The way from a typed kernel to a plan."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from .analysis import classes
from .analysis.accesses import map_loops, placed
from .analysis.bounds import prove_bounds
from .analysis.carries import carry_in_variables
from .analysis.counting import count_turns
from .analysis.indices import solve_indices
from .analysis.ranges import steady_ranges
from .analysis.variables import forward_variables, privatise_variables
from .auto.scheduler import plain, proposals
from .auto.serial import serial_warnings
from .directives.apply import Scheduling, apply
from .directives.bind import mark, provable
from .errors import CompileError
from .facts import Facts, loops_on
from .limits import check_source
from .lowering.lower import lower
from .nodes import Body, For, Kernel
from .plan import Plan
from .printer import show
from .schedule import Directives
from .specialise import Sizes, specialise
from .target import Target
from .walk import loops

__all__ = ["Compiled", "Directives", "LoopReport", "Sizes", "build", "candidates", "classify", "prove", "schedule"]

ANY_GPU = Target("opencl")
ATTEMPTS = 4  # of the automatic scheduler's proposals, before its plainest


@dataclass(frozen=True)
class Compiled:
    directives: Directives
    scheduled: Kernel
    plan: Plan
    warnings: tuple[str, ...]

    def text(self) -> str:
        """The scheduled kernel, as `.tk` that loads again."""
        return show(replace(self.scheduled, body=provable(self.scheduled.body, Facts.of(self.scheduled))))


@dataclass(frozen=True)
class LoopReport:
    name: str
    depth: int
    line: int
    column: int
    kind: str  # parallel, reduction, scan, scatter or ordered
    why: str


def prove(kernel: Kernel) -> Kernel:
    """Proves bounds and checks in-place annotations, for every size. The rest takes a proved kernel."""
    check_source(kernel.body, kernel.span)
    body, facts = forward_variables(kernel.body), Facts.of(kernel)
    while (plainer := solve_indices(count_turns(body, facts), facts)) != body:
        body = forward_variables(plainer)
    kernel = prove_bounds(replace(kernel, body=body))
    facts = Facts.of(kernel)
    body = privatise_variables(carry_in_variables(kernel.body, facts), facts)
    body = classes.mark_independent(steady_ranges(body, facts), facts)

    def promise(loop: For, here: Facts) -> Body:
        return (mark(loop, here, loop.kind, written=True) if classes.classify(loop, here).ordered else loop,)

    with Scheduling(kernel, ANY_GPU).blaming():
        kernel = replace(kernel, body=map_loops(body, facts, lambda loop: loop.kind == "parallel", promise))
    if any(loop.kind != "serial" for loop in loops(body)):
        schedule(kernel, ())
    return kernel


def schedule(kernel: Kernel, directives: Directives) -> Kernel:
    """Applies directives for every size and no particular target, or refuses one."""
    return apply(kernel, directives, ANY_GPU).kernel


def build(kernel: Kernel, target: Target, sizes: Sizes, directives: Directives | None) -> Compiled:
    """Schedules (automatically, without `directives`) and lowers. `tune(...)` takes its default."""
    special = specialise(kernel, sizes)

    def attempt(chosen: Directives) -> Compiled:
        scheduling = _apply_at(kernel, special, sizes, chosen, target)
        if directives is None and scheduling.wasteful:  # the scheduler only estimates how large a copy will be
            return attempt(tuple(directive for directive in chosen if directive not in scheduling.wasteful))
        with scheduling.blaming():
            plan = lower(scheduling.kernel, target)
        slow = serial_warnings(kernel, scheduling.kernel, sizes) if directives is None else []
        return Compiled(chosen, scheduling.kernel, plan, (*scheduling.warnings, *slow))

    if directives is not None:
        return attempt(directives)
    for chosen in islice(proposals(kernel, target, sizes), ATTEMPTS):
        with suppress(CompileError):
            return attempt(chosen)
    with suppress(CompileError):
        return attempt(plain(kernel, sizes, target))
    return attempt(())


def _apply_at(kernel: Kernel, special: Kernel, sizes: Sizes, directives: Directives, target: Target) -> Scheduling:
    """Sizes such as 0 and 1 can take away what a directive names. It is then applied before they are put in."""
    try:
        return apply(special, directives, target)
    except CompileError as error:
        if special is kernel:
            raise
        try:
            scheduling = apply(kernel, directives, target)
        except CompileError:
            raise error from None
        scheduling.kernel = specialise(scheduling.kernel, sizes)
        return scheduling


def candidates(kernel: Kernel, target: Target, sizes: Sizes) -> Iterator[Directives]:
    """The automatic scheduler's proposals, the most promising first. `build` may refuse some."""
    return proposals(kernel, target, sizes)


def classify(kernel: Kernel) -> list[LoopReport]:
    """Each loop of a proved kernel, in the order written."""
    facts, reports = Facts.of(kernel), []
    for loop, path in placed(kernel.body):
        if isinstance(loop, For):
            found = classes.classify(loop, facts.along(path))
            line, column = (loop.span.line, loop.span.column) if loop.span else (0, 0)
            depth = len(loops_on(path))
            reports.append(LoopReport(loop.var.name, depth, line, column, found.kind, found.why))
    return reports

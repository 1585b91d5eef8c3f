"""What the compiler made of a kernel, as a schedule to paste back followed by comments."""

from collections.abc import Iterator

from tkc.ir import driver, walk
from tkc.ir.nodes import Buffer, Const, Expr, For, Kernel, Stmt, While
from tkc.ir.plan import Fill, Launch, Plan, Read
from tkc.ir.printer import show
from tkc.ir.schedule import Schedule

from . import work


def size(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def _tensor(buffer: Buffer) -> str:
    text = f"{buffer.name}: {buffer.dtype}" + (f"[{', '.join(map(show, buffer.shape))}]" if buffer.shape else "")
    return text if any(extent.free for extent in buffer.shape) else f"{text}, {size(work.nbytes(buffer, {}))}"


def _grid(grid: tuple[Expr, Expr]) -> str:
    return " x ".join(map(show, grid[:1] if grid[1] == Const(1, grid[1].dtype) else grid))


def _steps(body: tuple[Stmt, ...]) -> Iterator[str]:
    for step in body:
        match step:
            case Launch(function):
                threads = f"{function.threads} thread{'s' * (function.threads > 1)}"
                blocks = _grid(step.grid)
                shared = f", {size(function.shared_bytes)} shared" if function.shared_bytes else ""
                yield f"launch {function.name}: {blocks} block{'s' * (blocks != '1')} of {threads}{shared}"
            case Fill(buffer):
                yield f"zero {buffer.name}"
            case Read(_, buffer):
                yield f"wait for {buffer.name}"
            case For():
                yield f"for {step.var.name} from {show(step.start)} to {show(step.stop)}:"
            case While():
                yield "repeat:"
            case _:
                yield show(step).splitlines()[0]
        for n, inner in enumerate(filter(None, walk.bodies(step))):
            yield from ["else:"] * n
            yield from (f"  {line}" for line in _steps(inner))


def _loops(kernel: Kernel) -> Iterator[str]:
    reports = driver.classify(kernel)
    heads = [f"{'  ' * report.depth}{report.name} (line {report.line})" for report in reports]
    for head, report in zip(heads, reports):
        yield f"{head:{max(map(len, heads))}}  {report.kind:9}  {report.why}"


def _checks(plan: Plan) -> Iterator[str]:
    yield from (f"at the call: {show(require.condition)}" for require in plan.requires)
    yield from (f"on the device: {fault}" for fault in plan.faults)


def _memory(plan: Plan) -> Iterator[str]:
    yield from (f"{p.mode:7} {_tensor(p.symbol)}" for p in plan.params if isinstance(p.symbol, Buffer))
    yield from (f"scratch {_tensor(buffer)}" for buffer in plan.scratch)


def explain(kernel: Kernel, label: str, compiled: driver.Compiled, place: str) -> str:
    """`label` says where the schedule came from, and `place` what it was compiled for."""
    plan = compiled.plan
    sections = {
        "Loops": _loops(kernel),
        "Checks": _checks(plan),
        "Steps": _steps(plan.steps),
        "Memory": _memory(plan),
        **({"Warnings": iter(compiled.warnings)} if compiled.warnings else {}),
    }

    def comment(text: str, indent: str = "") -> str:
        return "".join(f"# {indent}{line}".rstrip() + "\n" for line in text.splitlines())

    text = comment(f"{kernel.name} {place}; schedule: {label}")
    text += str(Schedule("explained", kernel.name, plan.target.kind, compiled.directives))
    for title, lines in sections.items():
        text += "\n" + comment(title) + comment("\n".join(lines) or "none", "  ")
    return text

"""`bind`, `parallel`, `unroll` and `vectorize`: how a loop's iterations are run."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

from ..analysis.accesses import map_loops
from ..analysis.classes import classify
from ..analysis.dependence import conflicts
from ..facts import Facts, extent_of
from ..nodes import Body, Buffer, For
from ..simplify import from_zero
from ..walk import loops, writes
from .refusal import Dependence, Refusal

THREAD_AXES = ("thread.x", "thread.y", "thread.z")
BLOCK_AXES = ("block.x", "block.y", "block.z")
AXES = (*BLOCK_AXES, *THREAD_AXES, "thread", "vthread")
TILES = ("unroll", "vthread", "vectorize")  # the kinds that make up a register tile


def is_block(loop: For) -> bool:
    return loop.kind.startswith("block")


def is_thread(loop: For) -> bool:
    return loop.kind.startswith("thread")


def is_concurrent(loop: For) -> bool:
    return loop.kind not in ("serial", "unroll")


def mark(loop: For, facts: Facts, kind: str, written: bool = False) -> For:
    """Gives a loop its kind, if its iterations allow that. Only a `written` `parallel` is a promise."""
    if kind in ("serial", "unroll"):
        return replace(loop, kind=kind)
    found = classify(loop, facts)
    action = {"parallel": "parallelise", "vectorize": "vectorize"}.get(kind, "bind")
    refusal = f"cannot {action} {loop.var.name}"
    if found.breaks:
        raise Refusal(f"{refusal}: it has a `break`", subject=loop)
    if found.ordered:
        certain = next((conflict for conflict in conflicts(loop, facts) if conflict.certain), None)
        if kind != "parallel" or certain or not written:
            raise Dependence(refusal, found.ordered if found.ordered.certain else certain or found.ordered, loop)
        loop = replace(loop, independent=True, promised=True)
    elif found.ties:
        raise Dependence(refusal, found.ties, loop)
    return from_zero(replace(loop, kind=kind, independent=loop.independent or found.kind == "parallel"), facts)


def recheck(body: Body, facts: Facts, buffers: set[Buffer], around: Callable[[For], bool]) -> Body:
    """Proves the kinds of the loops `around` again, after a rewrite that may touch more of `buffers`."""

    def affected(loop: For) -> bool:
        return (loop.independent or is_concurrent(loop)) and not buffers.isdisjoint(writes(loop.body)) and around(loop)

    def check(loop: For, here: Facts) -> Body:
        if not any(conflicts(loop, here, buffers.__contains__)):
            return (loop,)
        return (mark(replace(loop, independent=False, promised=False), here, loop.kind),)

    return map_loops(body, facts, affected, check) if buffers else body


def provable(body: Body, facts: Facts) -> Body:
    """For text that is to be loaded again: where splits and fusions hide a loop's proof, it becomes a promise."""

    def check(loop: For, here: Facts) -> Body:
        if not classify(replace(loop, independent=False), here).ordered:
            return (loop,)
        believable = loop.independent and not any(conflict.certain for conflict in conflicts(loop, here))
        return (replace(loop, promised=True) if believable else replace(loop, kind="serial"),)

    return map_loops(body, facts, is_concurrent, check)


def check_axes(body: Body) -> None:
    for outer in filter(is_thread, loops(body)):
        for inner in filter(is_thread, loops(outer.body)):
            if outer.kind == inner.kind or "thread" in (outer.kind, inner.kind):
                raise Refusal(
                    f"{inner.var.name} is inside {outer.var.name}, which already has the threads of {outer.kind}",
                    "use another axis, or fuse the two loops",
                    inner,
                )


def thread_axes(body: Body) -> dict[str, int]:
    """The number of threads along each axis that the body uses. `thread` is all of them."""
    sizes: dict[str, int] = {}
    for loop in filter(is_thread, loops(body)):
        sizes[loop.kind] = max(sizes.get(loop.kind, 1), extent_of(loop) or 1)
    total = prod(sizes.get(axis, 1) for axis in THREAD_AXES)
    return sizes | {"thread": total if total > 1 else sizes.get("thread", 1)}

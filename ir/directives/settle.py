"""Giving the loops that were marked with a kind the extents and places that the kind needs."""

from collections.abc import Collection
from dataclasses import replace
from math import prod

from ..analysis.accesses import accesses, map_inside, map_loops, of_kind, placed
from ..analysis.classes import classify
from ..facts import Facts, extent_of, size_of
from ..limits import MOST_COPIES, check
from ..nodes import ZERO, Body, Buffer, For, Op, Stmt, Var
from ..target import Target
from ..walk import breaks, declared, is_static, loops, reads, subexpressions, transform, writes
from .bind import TILES, is_block, is_concurrent, is_thread, mark, thread_axes
from .copies import lanes_for
from .expand import expand
from .fuse import fuse
from .refusal import Refusal
from .reorder import sink
from .split import strip

THREADS = {"thread.x": 32, "thread.y": 4, "thread.z": 2, "thread": 128}  # where a loop's extent does not say
MOST_UNROLLED = 256  # iterations of one loop; a longer one is unrolled in parts
MOST_WRITTEN_OUT = 16


def spread(body: Body, facts: Facts, target: Target, pinned: Collection[Var]) -> Body:
    """Maps each `parallel` loop to blocks if it is outermost, to threads if they are free, else to a plain loop.

    Nested ones are fused first, unless a directive waits on them, which makes them `pinned`.
    """
    around = facts.loops
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For) and _clears_for_threads(stmt, around):
            (stmt,) = transform((stmt,), lambda s: (replace(s, kind="parallel") if isinstance(s, For) else s,))
        if isinstance(stmt, For) and stmt.kind == "parallel":
            stmt = _joined(stmt, facts, pinned)
            threaded = any(map(is_thread, loops(stmt.body)))
            sized = (buffer for buffer in declared(stmt.body) if not size_of(buffer.shape))
            if not is_static(stmt.stop - stmt.start) and (any(sized) or classify(stmt, facts).scans):
                stmt = replace(stmt, kind="serial")  # there is no telling how much scratch it would need
            elif not any(is_block(loop) or is_thread(loop) for loop in around):
                nested = threaded or any(loop.kind == "parallel" or is_block(loop) for loop in loops(stmt.body))
                each = (extent_of(stmt) or 0) // 1024 if target.kind == "cpu" else min(256, target.max_threads)
                inner = "serial" if target.kind == "cpu" else "thread"
                stmt = (
                    replace(stmt, kind="block.x") if nested or each < 2 else strip(stmt, facts, each, "block.x", inner)
                )
            elif target.kind == "cpu" or threaded or any(map(is_thread, around)):
                stmt = replace(stmt, kind="serial")
            else:
                count = thread_axes((next(filter(is_block, around)),))["thread"]
                stmt = strip(
                    stmt, facts, count if count > 1 else min(THREADS["thread"], target.max_threads), "serial", "thread"
                )
        result.append(map_inside(stmt, facts, lambda inner, here: spread(inner, here, target, pinned)))
    return tuple(result)


def _clears_for_threads(loop: For, around: list[For]) -> bool:
    """Whether a loop only puts the first zeros in an array that the threads of its block then write."""
    if loop.span or loop.kind != "serial" or not any(map(is_block, around)) or any(map(is_thread, around)):
        return False
    if any(x.span or not x.independent or x.kind != "serial" for x in loops([loop])) or any(
        isinstance(s, Buffer) for s in reads([loop])
    ):
        return False
    return writes([loop]) <= writes(x for x in loops(next(filter(is_block, around)).body) if is_thread(x))


def _joined(loop: For, facts: Facts, pinned: Collection[Var]) -> For:
    match loop.body:
        case (For(kind="parallel", independent=True) as inner,) if loop.independent:
            if is_static(inner.stop) and loop.var not in inner.stop.free and {loop.var, inner.var}.isdisjoint(pinned):
                (fused,) = fuse(loop, facts, {inner.var}, Var(f"{loop.var.name}_{inner.var.name}"))
                assert isinstance(fused, For)
                return _joined(fused, facts, pinned)
    return loop


def fit_extents(body: Body, facts: Facts, target: Target) -> Body:
    """Splits the loops whose extents are not constants, or are more than a vector or an unrolling holds."""

    def fit(loop: For, here: Facts) -> Body:
        extent = extent_of(loop)
        if loop.kind == "vectorize":
            most = lanes_for(target, min((access.buffer.dtype.bytes for access in accesses(loop.body)), default=4))
            if extent is not None and (extent < 2 or (extent <= 16 and extent.bit_count() == 1)):
                return (loop,)
            width = min(most, 1 << (extent or most).bit_length() - 1)
            return (strip(loop, here, width, "unroll" if extent and extent <= 8 * width else "serial", loop.kind),)
        if extent is not None and (is_thread(loop) or extent <= MOST_UNROLLED):
            return (loop,)
        if breaks(loop.body):
            return (replace(loop, kind="serial"),)
        return (strip(loop, here, THREADS.get(loop.kind, 4), "serial", loop.kind),)

    return map_loops(body, facts, lambda loop: loop.kind in TILES or is_thread(loop), fit)


def interleave(body: Body, facts: Facts) -> Body:
    """Moves vector and vthread loops in to the statements, which turns their variables into register tiles."""

    def jam(loop: For, here: Facts) -> Body:
        try:
            return sink(loop, here, lambda inner: inner.kind not in ("vectorize", loop.kind), as_far_as_possible=True)
        except Refusal as refusal:
            refusal.subject = loop
            raise

    for kind in ("vectorize", "vthread"):
        body = map_loops(body, facts, of_kind(kind), jam)
    return body


def is_exponent(loop: For) -> bool:
    """Whether a loop's variable is the count of a shift, or a power, in an index."""
    indices = (index for access in accesses(loop.body) for index in access.load.indices if loop.var in index.free)
    parts = (part for index in indices for part in subexpressions(index) if isinstance(part, Op))
    return any(part.op in ("shl", "shr", "pow") and loop.var in part.args[1].free for part in parts)


def write_out(body: Body, facts: Facts) -> Body:
    """Copies the body of an unrolled loop over exponents, so that its strides are constants to the later passes."""

    def chosen(loop: For) -> bool:
        return (
            loop.kind == "unroll"
            and 0 < (extent_of(loop) or 0) <= MOST_WRITTEN_OUT
            and any(x.independent for x in loops(loop.body))
            and not breaks(loop.body)
            and is_exponent(loop)
        )

    return map_loops(body, facts, chosen, expand)


def confirm(body: Body, facts: Facts) -> Body:
    """Checks the kinds of the loops that are not known to be independent."""
    return map_loops(
        body,
        facts,
        lambda loop: is_concurrent(loop) and not (loop.independent and loop.start == ZERO),
        lambda loop, here: (mark(loop, here, loop.kind),),
    )


def check_unrolled_size(body: Body) -> None:
    for _, path in placed(body):
        unrolled = [step for step in path if isinstance(step, For) and step.kind in ("unroll", "vthread")]
        if unrolled:
            copies = prod(extent_of(loop) or 1 for loop in unrolled)
            check(
                "unrolling makes {} copies of a statement", copies, MOST_COPIES, unrolled[-1].span, "unroll fewer loops"
            )

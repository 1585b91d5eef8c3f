"""`pipeline`: running a loop's later statements some iterations behind its earlier ones."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..analysis.accesses import accesses_to, among, map_loops, nest, scratch_only_in
from ..analysis.dependence import conflicts
from ..build import guarded, maximum, zero
from ..facts import Facts, size_of
from ..nodes import ZERO, Alloc, Body, Buffer, Const, For, Load, Stmt, Store, Var
from ..simplify import from_zero, simplify_body
from ..target import Target
from ..walk import breaks, is_static, loops, reads, rebuffer, redirect, substitute_in, uses, writes
from .ahead import run_ahead
from .bind import is_concurrent
from .refusal import Dependence, Refusal

DEEPEST = 8  # stages


def pipeline(
    body: Body, facts: Facts, chosen: set[Var], stages: int | tuple[int, ...], copies: Collection[str], target: Target
) -> Body:
    """Takes a stage for each statement, or a depth by which the filling of the named `copies` runs ahead."""
    if not all(0 <= stage < DEEPEST for stage in ([stages - 1] if isinstance(stages, int) else stages)):
        raise Refusal(f"a pipeline has from 1 to {DEEPEST} stages, numbered from 0")
    if isinstance(stages, int) and not any(any(_copying(x, copies)) for x in loops(body) if x.var in chosen):
        raise Refusal(
            "nothing is staged for reading in that loop", "stage a tensor there, or give a stage for each statement"
        )
    rotated: dict[Buffer, Buffer] = {}

    def change(loop: For, here: Facts) -> Body:
        if isinstance(stages, int):
            if not any(copying := _copying(loop, copies)):
                return (loop,)
            if ahead := run_ahead(loop, here, copying, stages, target):
                return ahead
            levels = [0 if copy else max(stages - 1, 1) for copy in copying]
        else:
            levels = _with_zeros(loop, stages)
        phases, buffers = _in_phases(loop, here, levels, scratch_only_in(loop.var, body), stages != 1)
        rotated.update(buffers)
        return phases

    return rebuffer(map_loops(body, facts, among(chosen), change), rotated)


def _with_zeros(loop: For, stages: Sequence[int]) -> list[int]:
    """A first zero that nobody wrote takes the stage of the statement after it."""
    work = [stmt for stmt in loop.body if not isinstance(stmt, Alloc)]
    zeros = (
        isinstance(s, Store) and s.target.indices and s.value == zero(s.value.dtype) and not s.target.span for s in work
    )
    written = [not found for found in zeros]
    if sum(written) != len(stages):
        return list(stages)
    return [stages[min(sum(written[:n]), len(stages) - 1)] for n in range(len(work))]


def _copying(loop: For, copies: Collection[str]) -> list[bool]:
    """For each statement of a loop, whether it only fills staged copies that no other writes."""
    staged = {s.buffer for s in loop.body if isinstance(s, Alloc) and s.buffer.name in copies}
    work = [stmt for stmt in loop.body if not isinstance(stmt, Alloc)]
    return [set() < writes([s]) <= staged - writes(work[:n] + work[n + 1 :]) for n, s in enumerate(work)]


def _in_phases(
    loop: For, facts: Facts, stages: Sequence[int], temporary: set[Buffer], rotate: bool
) -> tuple[Body, dict[Buffer, Buffer]]:
    """Gives a prologue, a steady loop and an epilogue, and the `temporary` buffers that now rotate.

    `temporary` buffers are declared outside the loop but used only in it. Without `rotate`, copies into
    shared memory wait in registers until their one buffer is free.
    """
    name = loop.var.name
    if is_concurrent(loop):
        raise Refusal(f"cannot pipeline {name}: it is {loop.kind}", "pipeline a loop that runs in order")
    if breaks(loop.body):
        raise Refusal(f"cannot pipeline {name}: it has a `break`")
    loop = from_zero(loop, facts)
    allocs = [stmt for stmt in loop.body if isinstance(stmt, Alloc)]
    work = tuple(stmt for stmt in loop.body if not isinstance(stmt, Alloc))
    if len(stages) != len(work):
        raise Refusal(f"{name} has {len(work)} statements, but {len(stages)} stages are given")
    stages = [stage - min(stages) for stage in stages]
    lag = max(stages)
    own = {alloc.buffer for alloc in allocs}
    rotating: dict[Buffer, Buffer] = {}
    for buffer in writes(work):
        levels = [stage for stage, stmt in zip(stages, work, strict=True) if buffer in uses((stmt,))]
        if max(levels) > min(levels) and (buffer in own or (buffer in temporary and _renewed(buffer, work))):
            rotating[buffer] = replace(
                buffer, shape=(Const(max(levels) - min(levels) + 1 if rotate else 1), *buffer.shape)
            )
    for n, late in enumerate(work):
        for stage, early in zip(stages[n + 1 :], work[n + 1 :], strict=True):
            if stage < stages[n] and (both := writes([late]) & uses((early,)) | writes([early]) & reads([late])):
                raise Refusal(
                    f"cannot pipeline {name}: two statements that share {min(b.name for b in both)} would change places"
                )
    for conflict in (
        ()
        if loop.independent
        else conflicts(
            replace(loop, body=work),
            facts,
            lambda b: b not in rotating and b not in own,
            lambda a, b: stages[a.position] > stages[b.position],
        )
    ):
        raise Dependence(f"cannot pipeline {name}", conflict)

    def turn(load: Load) -> Load:
        buffer = rotating[load.buffer]
        return replace(load, buffer=buffer, indices=(loop.var % buffer.shape[0], *load.indices))

    now: list[Stmt] = []
    last: list[Stmt] = []
    for stage, stmt in zip(stages, redirect(work, rotating, turn), strict=True):
        due = [loop.var >= stage, loop.var - stage < loop.stop]
        halves = _prefetched((stmt,), rotating)
        if not rotate and stage < lag and not halves[1]:
            raise Refusal(f"cannot pipeline {name} with one buffer: only copies into shared memory can wait")
        for part, queue in zip(halves, (now, last), strict=True):
            declarations = tuple(s for s in part if isinstance(s, Alloc))
            part = substitute_in(part[len(declarations) :], {loop.var: loop.var - stage})
            queue += declarations + guarded(due, part)
    body, end = (*now, *last), maximum(loop.stop, lag)
    phases = (
        For(loop.var, ZERO, Const(lag), body, "unroll", loop.span),
        For(loop.var, Const(lag), loop.stop, body, loop.kind, loop.span),
        For(loop.var, ZERO, Const(lag), substitute_in(body, {loop.var: end + loop.var}), "unroll", loop.span),
    )
    hoisted = tuple(replace(alloc, buffer=rotating.get(alloc.buffer, alloc.buffer)) for alloc in allocs)
    return hoisted + simplify_body(phases, facts, unwrap=False), {b: r for b, r in rotating.items() if b not in own}


def _renewed(buffer: Buffer, work: Body) -> bool:
    """Whether each iteration writes the one element that it uses before it reads it."""
    first, *others = accesses_to(buffer, work)
    return (
        first.write
        and not first.path
        and all(access.load == first.load and all(map(is_static, access.load.indices)) for access in others)
    )


def _prefetched(body: Body, rotating: dict[Buffer, Buffer]) -> tuple[Body, Body]:
    """Cuts a copy into shared memory in two, so that its loads are in flight while other statements run."""
    (buffer, *more) = writes(body) or (None,)
    if buffer is None or more or buffer.scope != "shared" or buffer not in rotating.values():
        return body, ()
    (store, *others) = accesses_to(buffer, body)
    shape = tuple(loop.stop for loop in store.loops)
    plain = all(is_static(guard) for guard in store.guards) and all(map(is_static, store.load.indices))
    regular = (
        plain and len(store.loops) + len(store.guards) >= len(store.path) and not reads(body) & set(rotating.values())
    )
    if others or not regular or not any(loop.kind == "thread" for loop in store.loops) or not size_of(shape):
        return body, ()
    if any(loop.start != ZERO or breaks(loop.body) for loop in store.loops):
        return body, ()
    held = Buffer(f"{buffer.name}_next", buffer.dtype, shape, "local")[tuple(loop.var for loop in store.loops)]
    fetch = redirect(body, {buffer}, lambda _: held)
    return (Alloc(held.buffer), *fetch), nest(store.path, (Store(store.load, held),))

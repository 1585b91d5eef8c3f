"""Deciding where each of a block's buffers lives: with a thread, in shared memory or in global scratch.

A buffer stays with the threads if along each axis it is either indexed by the thread's own number or only
written by statements that all the threads repeat alike. What writes other memory must not be repeated, so
it is given to the first thread, which may in turn move its variables to shared memory.
"""

from dataclasses import replace

from ..analysis.accesses import Access, accesses, by_buffer, placed
from ..build import loop_over
from ..directives.bind import is_block
from ..directives.distribute import largest_extent
from ..directives.refusal import Refusal
from ..facts import Facts, loops_on, size_of
from ..nodes import Alloc, Body, Buffer, Expr, For, Load, Scope, Var
from ..plan import Atomic
from ..target import Target
from ..walk import breaks, declared, loops, map_bodies, redirect, statements, transform, writes
from .threads import Threads, is_collective

LARGEST_LOCAL = {"gpu": 16 << 10, "cpu": 1 << 20}  # bytes of one array in a thread


def assign_memory(body: Body, facts: Facts, threads: Threads, target: Target) -> tuple[Body, list[Buffer]]:
    """Gives the body, with every buffer `local` or `shared`, and the scratch that it now uses instead."""
    own = declared(body)
    public = {buffer for buffer in own if buffer.scope == "shared"}
    while True:
        for axis in sorted(threads.axes):
            body = _elect(body, axis, threads, own - public)
        grouped = by_buffer(accesses(body, own.__contains__))
        enclosing = {s.buffer: loops_on(path) for s, path in placed(body) if isinstance(s, Alloc)}
        around = {buffer: list(filter(threads.covered, outer)) for buffer, outer in enclosing.items()}
        owned = {buffer: _owned_axes(buffer, grouped[buffer], around[buffer], threads) for buffer in own - public}
        if not (
            demoted := {buffer for buffer, axes in owned.items() if axes is None or not _fits(buffer, axes, target)}
        ):
            break
        public |= demoted

    blocks = list(filter(is_block, facts.loops))
    moved: dict[Buffer, tuple[Buffer, tuple[Expr, ...], list[int]]] = {}
    for buffer, outer in around.items():
        kept = [n for n in range(len(buffer.shape)) if n not in (owned.get(buffer) or ())]
        shape = tuple(buffer.shape[n] for n in kept)
        scope: Scope = "shared" if buffer in public else "local"
        extra = outer if buffer in public else []
        size = size_of((*(loop.stop for loop in extra), *shape))
        if size is None or (scope == "shared" != buffer.scope and size * buffer.dtype.bytes > target.shared_bytes // 2):
            lanes = [loop for loop in enclosing[buffer] if loop.kind == "vectorize"]
            scope, extra = "global", blocks + outer + lanes
        extents = tuple(largest_extent(loop, facts) for loop in extra)
        new = replace(buffer, shape=extents + shape, scope=scope)
        moved[buffer] = new, tuple(loop.var - loop.start if is_block(loop) else loop.var for loop in extra), kept

    def move(load: Load) -> Load:
        new, first, kept = moved[load.buffer]
        return replace(load, buffer=new, indices=(*first, *(load.indices[n] for n in kept)))

    body = transform(redirect(body, moved, move), lambda s: (Alloc(moved[s.buffer][0]) if isinstance(s, Alloc) else s,))
    return body, [new for new, _, _ in moved.values() if new.scope == "global"]


def _fits(buffer: Buffer, owned: list[int], target: Target) -> bool:
    size = size_of(extent for n, extent in enumerate(buffer.shape) if n not in owned)
    return size is not None and size * buffer.dtype.bytes <= LARGEST_LOCAL[target.kind]


def _owned_axes(buffer: Buffer, found: list[Access], around: list[For], threads: Threads) -> list[int] | None:
    """The axes of a buffer that only say which thread an element belongs to, if it can stay with the threads."""
    if any(isinstance(access.stmt, Atomic) and access.write for access in found):
        return None
    owned = set()
    for axis in threads.axes.difference(*map(threads.covered, around)):
        runs = [next((loop for loop in access.loops if axis in threads.covered(loop)), None) for access in found]
        writers = [(a, loop) for a, loop in zip(found, runs, strict=True) if a.write and loop]
        if all(is_collective(loop) and not a.load.indices for a, loop in writers):
            continue
        if len({loop and loop.kind for loop in runs}) > 1 or any(access.load.checked for access in found):
            return None
        columns = range(len(buffer.shape))
        mine = [
            n
            for n in columns
            if all(loop and a.load.indices[n] is loop.var for a, loop in zip(found, runs, strict=True))
        ]
        if not mine:
            return None
        owned.add(mine[0])
    return sorted(owned)


def _elect(body: Body, axis: str, threads: Threads, private: set[Buffer]) -> Body:
    """Puts each statement that writes common memory, but is outside the loops over `axis`, in one of extent 1."""
    result: Body = ()
    for stmt in body:
        if axis in threads.covered(stmt) or writes([stmt]) <= private:
            result += (stmt,)
        elif breaks((stmt,)) or any(axis in threads.covered(loop) for loop in loops([stmt])):
            result += (map_bodies(stmt, lambda inner: _elect(inner, axis, threads, private)),)
        else:
            result += loop_over(Var("first"), 1, (stmt,), axis)
    return result


def hoist_shared(body: Body, target: Target) -> tuple[Body, Body, int]:
    """The declarations of shared memory, the rest of the body, and the bytes that they take."""
    shared = tuple(
        {s.buffer: s for s in statements(body) if isinstance(s, Alloc) and s.buffer.scope == "shared"}.values()
    )
    sizes = {s.buffer: -(-(size_of(s.buffer.shape) or 0) * s.buffer.dtype.bytes // 16) * 16 for s in shared}
    if (total := sum(sizes.values())) > target.shared_bytes:
        parts = ", ".join(f"{buffer.name}: {size}" for buffer, size in sizes.items())
        raise Refusal(
            f"{total} bytes of shared memory ({parts}) are {total - target.shared_bytes} more than "
            f"this device's limit of {target.shared_bytes}",
            "stage smaller tiles, or use a shallower pipeline",
            max(sizes, key=sizes.__getitem__),
        )
    rest = transform(body, lambda s: () if isinstance(s, Alloc) and s.buffer.scope in ("shared", "global") else (s,))
    return shared, rest, total

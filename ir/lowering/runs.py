"""On a GPU, moving the neighbouring elements that a register tile reads or writes as aligned vectors.

This finds what one vector loop cannot: overlapping windows, interleaved fields and several values packed in one.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product as combinations
from math import gcd, prod

from ..analysis.accesses import Access, accesses, by_buffer, map_inside, nest
from ..build import product
from ..directives.bind import TILES
from ..directives.copies import lanes_for
from ..evaluate import evaluate
from ..facts import Facts, extent_of
from ..linear import Linear, linear
from ..nodes import OFF_CHIP, ZERO, Alloc, Body, Buffer, Const, Expr, For, Load, Stmt, Store
from ..simplify import flat_form
from ..target import Target
from ..walk import declared, is_static, map_bodies, map_own, replace_loads, writes
from .collectives import communicates

LARGEST = 512  # elements in the copy of one run


@dataclass(frozen=True)
class Member:
    """An access at `far + near`, where the tile's loops take `near` through a few neighbouring `offsets`."""

    access: Access
    far: Linear
    near: Linear
    offsets: frozenset[int]

    @staticmethod
    def of(access: Access, facts: Facts, width: int) -> "Member | None":
        tile = access.loops
        if len(tile) < len(access.path) or not all(x.kind in TILES and x.start == ZERO and extent_of(x) for x in tile):
            return None
        inside = facts.along(tile)
        form, own = flat_form(access.load, inside), {loop.var for loop in tile}
        near, reach = Linear({}, form.const), width
        for atom, step in sorted(form.terms.items(), key=lambda term: abs(term[1])):
            if atom.free <= own and abs(step) <= reach:
                low, high = inside.interval(atom)
                near, reach = near + Linear({atom: step}), reach + abs(step) * int(high - low)
        moving = [loop for loop in tile if loop.var in near.expr.free]
        if not is_static(form.expr) or reach > LARGEST or prod(extent_of(loop) or 1 for loop in moving) > LARGEST:
            return None
        if any(loop.var in (form - near).expr.free for loop in moving):
            return None
        offsets = set()
        for point in combinations(*(range(extent_of(loop) or 1) for loop in moving)):
            values = {loop.var: value for loop, value in zip(moving, point, strict=True)}
            offsets.add(near.const + sum(step * int(evaluate(atom, values)) for atom, step in near.terms.items()))
        return Member(access, form - near, near, frozenset(offsets))

    @property
    def far_loops(self) -> tuple[For, ...]:
        return tuple(loop for loop in self.access.loops if loop.var in self.far.expr.free)


def vector_runs(body: Body, facts: Facts, target: Target) -> Body:
    written, own = writes(body), declared(body)

    def in_memory(buffer: Buffer) -> bool:
        return bool(buffer.shape) and buffer not in own and buffer.scope in OFF_CHIP

    def visit(stmts: Body, here: Facts) -> Body:
        result: list[Stmt] = []
        for stmt in stmts:
            before: Body = ()
            after: Body = ()
            if isinstance(stmt, For) and stmt.kind in TILES and not communicates(stmt):
                moved: dict[tuple[int, Load], Load] = {}
                for run in _runs(stmt, accesses((stmt,), in_memory), here, target, written):
                    declaration, copies, cells = _copy(run, target)
                    before += declaration + copies * (not run[0].access.write)
                    after += copies * run[0].access.write
                    moved |= cells
                stmt = _redirected(stmt, moved) if moved else stmt
            result += (*before, map_inside(stmt, here, visit), *after)
        return tuple(result)

    return visit(body, facts)


def _runs(loop: For, every: list[Access], facts: Facts, target: Target, written: set[Buffer]) -> Iterator[list[Member]]:
    """The groups of accesses to neighbouring elements that this loop helps to step through."""
    for buffer, found in by_buffer(every).items():
        width = lanes_for(target, buffer.dtype.bytes)
        rows: dict[object, list[Member]] = defaultdict(list)
        for member in filter(None, (Member.of(access, facts, width) for access in found)):
            rows[frozenset(member.far.terms.items()), *map(id, member.far_loops)].append(member)
        if buffer in written:  # stores may only wait for the loop's end if nothing else can tell
            plain = all(a.write and isinstance(a.stmt, Store) and all(x.independent for x in a.loops) for a in found)
            if not plain or [len(row) for row in rows.values()] != [len(found)]:
                continue
        for row in rows.values():
            runs: list[list[Member]] = []
            for member in sorted(row, key=lambda member: min(member.offsets)):
                if not runs or min(member.offsets) > max(max(other.offsets) for other in runs[-1]) + width:
                    runs.append([])
                runs[-1].append(member)
            if buffer not in written or len(runs) == 1 or not row[0].far_loops:
                yield from (run for run in runs if _pays(run, loop, target, len(found)))


def _pays(run: list[Member], loop: For, target: Target, count: int) -> bool:
    first, offsets = run[0], frozenset().union(*(member.offsets for member in run))
    lane = first.access.loops[-1]
    simple = all(m.near == first.near for m in run) and first.near.terms == {lane.var: 1} and lane.kind == "vectorize"
    if simple and (count == 1 or not first.access.write):  # which the vector loop's own lowering takes care of
        return False
    size = (max(offsets) - min(offsets) + 1) * prod(extent_of(x) or 1 for x in first.far_loops)
    stepped = any(loop.var in member.near.expr.free for member in run)
    return stepped and size <= LARGEST and len(_vectors(run, target)) < len(offsets)


def _vectors(run: list[Member], target: Target) -> list[tuple[int, int]]:
    """The start and length of each. A read may take in elements that it does not need."""
    buffer, offsets = run[0].access.buffer, frozenset().union(*(member.offsets for member in run))
    width = gcd(lanes_for(target, buffer.dtype.bytes), run[0].far.alignment)
    exact = run[0].access.write or linear(product(buffer.shape)).alignment % width

    def cover(start: int, length: int) -> list[tuple[int, int]]:
        needed = [n for n in range(start, start + length) if n in offsets]
        half = length // 2
        if len(needed) == length or (needed and not exact and needed[0] < start + half <= needed[-1]):
            return [(start, length)]
        return cover(start, half) + cover(start + half, half) if needed else []

    return [part for start in sorted({n // width * width for n in offsets}) for part in cover(start, width)]


def _copy(run: list[Member], target: Target) -> tuple[Body, Body, dict[tuple[int, Load], Load]]:
    """An array's declaration, the copies between it and memory, and the cell that stands for each access."""
    first, vectors = run[0], _vectors(run, target)
    buffer, low, around = first.access.buffer, vectors[0][0], first.far_loops
    shape = (*(loop.stop for loop in around), Const(sum(vectors[-1]) - low))
    array, row = Buffer(f"{buffer.name}_v", buffer.dtype, shape, "local"), tuple(loop.var for loop in around)
    copies = []
    for start, length in vectors:
        dtype, zeros = buffer.dtype.vector(length), (ZERO,) * (len(buffer.shape) - 1)
        near, far = (
            Load(array, (*row, Const(start - low)), dtype),
            Load(buffer, (*zeros, (first.far + start).expr), dtype),
        )
        copies.append(Store(far, near) if first.access.write else Store(near, far))
    cells = {(id(m.access.stmt), m.access.load): array[(*row, (m.near - low).expr)] for m in run}
    return (Alloc(array),), nest(tuple(replace(loop, kind="unroll") for loop in around), tuple(copies)), cells


def _redirected(stmt: Stmt, moved: dict[tuple[int, Load], Load]) -> Stmt:
    def change(expr: Expr) -> Expr:
        return replace_loads(expr, {load.buffer for _, load in moved}, lambda load: moved.get((id(stmt), load), load))

    return map_bodies(map_own(stmt, change), lambda body: tuple(_redirected(inner, moved) for inner in body))

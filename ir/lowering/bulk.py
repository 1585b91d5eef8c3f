"""Handing the copies that run ahead of a matrix unit to the bulk copy engine, which one thread drives."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

from ..analysis.accesses import accesses, map_loops
from ..analysis.products import Factor
from ..build import cast, constant
from ..facts import Facts
from ..linear import linear
from ..nodes import FALSE, ZERO, Alloc, Body, Buffer, Const, Expr, For, If, Load, Op, Stmt, Store
from ..plan import Sync, TensorMap, instruction, is_instruction
from ..simplify import simplify
from ..types import I32, U32, U64
from ..units import LINE
from ..walk import is_static, statements, transform
from .operands import CHUNK, Tile
from .widths import Widths

MOST_AXES, LONGEST = 5, 256  # of a tensor, and of a box along one of them


@dataclass(frozen=True)
class Engine:
    tiles: Mapping[Buffer, Tile]
    changing: set[Buffer]  # in this block, so the engine might not see their latest contents
    widths: Widths

    def take_copies(self, body: Body, facts: Facts) -> Body:
        def change(loop: For, outside: Facts) -> Body:
            if not isinstance(first := loop.body[0], If):
                return (loop,)
            here = outside.along([loop, first.condition])
            copies = tuple(new for stmt in first.body for new in self._copies(stmt, here) or (stmt,))
            return (replace(loop, body=(replace(first, body=copies), *loop.body[1:])),)

        return map_loops(body, facts, lambda loop: loop.ahead > 0, change)

    def _copies(self, nest: Stmt, facts: Facts) -> Body:
        """One for each panel of a tile, if the loops fill a turn of it with a box of a tensor and zeros outside."""
        store = next((access for access in accesses((nest,)) if access.write), None)
        if not store or not isinstance(store.stmt, Store) or not (tile := self.tiles.get(store.buffer)):
            return ()
        factor, inside = Factor.of(store.stmt.value), facts.along(store.loops)
        source, moving = factor.value, {loop.var for loop in store.loops}
        if not isinstance(source, Load) or not self._can_map(source, facts) or tile.pitch * source.dtype.bytes != LINE:
            return ()
        turn, *places = store.load.indices
        extents = [constant(extent) or 0 for extent in tile.old.shape[1:]]
        left, box, corner = list(zip(places, extents, strict=True)), list[int](), list[Expr]()
        for index in source.indices:
            place, extent = left.pop(0) if left and not index.free.isdisjoint(moving) else (ZERO, 1)
            box.append(extent)
            corner.append(simplify(index - place, inside))
        if (
            left
            or box[-1] != extents[-1]
            or prod(box[:-1]) % (LINE // CHUNK)  # the swizzle's period
            or max(box[:-1]) > LONGEST
            or linear(corner[-1]).alignment * source.dtype.bytes % CHUNK
            or not all(start.free.isdisjoint(moving) and self.widths.fits(start, facts) for start in (turn, *corner))
            or not all(factor.pads(guard, inside) for guard in factor.guards)
        ):
            return ()
        tensor = TensorMap(source.buffer, (*box[:-1], tile.pitch))
        return tuple(
            instruction(
                f"bulk_copy{len(box)}",
                tile.old[turn, *(ZERO for _ in places[1:]), Const(column)],
                tensor.expr,
                Const(prod(box[:-1]) * LINE, I32),
                *(cast(start, I32) for start in (corner[-1] + column, *corner[-2::-1])),
            )
            for column in range(0, box[-1], tile.pitch)
        )

    def _can_map(self, source: Load, facts: Facts) -> bool:
        shape = source.buffer.shape
        return (
            source.buffer not in self.changing
            and not source.checked
            and all(map(is_static, source.indices))
            and len(shape) <= MOST_AXES
            and linear(shape[-1]).alignment * source.dtype.bytes % CHUNK == 0
            and all(_never(extent <= 0, facts) and self.widths.fits(extent, facts) for extent in shape)
        )


def _never(condition: Expr, facts: Facts) -> bool:
    """Whether a condition on the sizes would keep every thread from reaching a place."""
    here = facts.outermost.assuming(condition)
    for step in facts.path:
        if isinstance(step, For | Expr):
            if simplify(step.start < step.stop if isinstance(step, For) else step, here) == FALSE:
                return True
            here = here.along([step])
    return simplify(condition, facts) == FALSE


def tensor_maps(body: Body) -> tuple[TensorMap, ...]:
    inputs = (x for stmt in statements(body) if isinstance(stmt, Store) for x in stmt.value.operands)
    return tuple(dict.fromkeys(filter(None, map(TensorMap.of, inputs))))


def group_bulk_copies(body: Body) -> Body:
    """Takes a thread's code, and makes bulk copies obey the statements that close and await groups of copies.

    Each group reports to the next of a ring of barrier objects. The first thread alone uses those, and counts the
    groups that it has closed and seen arrive; the others learn of an arrival at the barrier that follows each wait.
    """
    if not tensor_maps(body):
        return body
    syncs = [stmt for stmt in statements(body) if isinstance(stmt, Sync) and stmt.name == "await_copies"]
    size = 1 << (max(sync.pending for sync in syncs) + len(syncs) - 1).bit_length()
    ring, counts = Buffer("arrivals", U64, (Const(size),), "shared"), Buffer("groups", U32, (Const(2),), "local")
    state = counts[ZERO], Const(size, I32)

    def visit(stmt: Stmt) -> Body:
        match stmt:
            case Store(target, Op(op, inputs)) if is_instruction(stmt, "bulk_copy"):
                return (instruction(op[1:], target, ring[ZERO], *state, *inputs),)
            case Sync("commit_copies"):
                return stmt, instruction("bulk_commit", ring[ZERO], *state)
            case Sync("await_copies", pending):
                return instruction("bulk_await", ring[ZERO], *state, Const(pending, I32)), stmt
        return (stmt,)

    return (Alloc(ring), Alloc(counts), instruction("bulk_start", ring[ZERO], *state), *transform(body, visit))

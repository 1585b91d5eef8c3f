"""Dealing a block's small arrays out to the lanes of a matrix unit, and running the loops over them there.

A tile, which row and column loops index, is dealt as the unit lays out its sums. An array that only row loops index
is held by every lane that has a part of that row, and those lanes all work out the same values for it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..analysis.accesses import Access, accesses, accesses_to
from ..analysis.classes import reductions_of
from ..analysis.reductions import Update
from ..build import guarded, loop_over
from ..directives.tensorize import is_matrix
from ..facts import extent_of, size_of
from ..nodes import ZERO, Alloc, Body, Buffer, Const, Expr, For, Load, Stmt, Store, Var
from ..plan import Fragment, instruction
from ..types import I32
from ..units import COLUMN, DEPTH, ROW, Unit
from ..walk import by_name, declared, loops, reads, redirect, substitute_in, transform, uses, writes
from . import regroup
from .collectives import Exchange


def unrolled(body: Body, *axes: tuple[Var, int]) -> Body:
    for var, extent in axes[::-1]:
        body = loop_over(var, extent, body, "unroll")
    return body


@dataclass(frozen=True)
class Dealt:
    """An array whose row axis, and any column axis, have become a lane and an element or an opaque fragment."""

    new: Buffer
    axes: list[int]

    def at(self, load: Load, lane: Var, element: Expr, count: int = 1) -> Load:
        others = (index for n, index in enumerate(load.indices) if n not in self.axes)
        return Load(self.new, (*others, lane, element), load.dtype.vector(count))


class Partial(NamedTuple):
    """A lane's part of a reduction along its rows."""

    cell: Load
    start: Body
    combine: Body


def _axis(access: Access, kind: str) -> int | None:
    """The axis of an access that the nearest loop of a kind runs over whole."""
    loop = next((loop for loop in access.loops[::-1] if loop.kind == kind), None)
    places = [n for n, index in enumerate(access.load.indices) if loop and loop.var in index.free]
    whole = loop and len(places) == 1 and loop.stop == access.buffer.shape[places[0]]
    return places[0] if loop and whole and access.load.indices[places[0]] is loop.var else None


def _apart(found: list[Access], var: Var) -> bool:
    """Whether some axis is indexed by just that variable in every access."""
    return any(all(index is var for index in axis) for axis in zip(*(a.load.indices for a in found), strict=True))


@dataclass
class Dealer:
    unit: Unit
    subgroup: int
    sums: set[Buffer]
    tiles: dict[Buffer, Dealt] = field(default_factory=dict)
    rows: dict[Buffer, Dealt] = field(default_factory=dict)

    def deal(self, body: Body) -> None:
        for buffer in declared(body):
            if buffer.scope != "shared":
                self._deal(buffer, accesses_to(buffer, body))
        while misfits := self.rows.keys() & {s for loop in loops(body) for s in self._misfits(loop)}:
            self.rows = {buffer: dealt for buffer, dealt in self.rows.items() if buffer not in misfits}

    def _deal(self, buffer: Buffer, found: list[Access]) -> None:
        unit, shape = self.unit, [size_of([extent]) or 1 for extent in buffer.shape]

        def across(access: Access) -> int | None:
            operand = buffer not in self.sums and any(loop.kind == DEPTH for loop in access.loops)
            return _axis(access, COLUMN) if not operand else _axis(access, DEPTH) if unit.chains else -1

        match list({(_axis(access, ROW), across(access)) for access in found}):
            case [(int(row), int(column))] if column >= 0 and not shape[row] % unit.shape[0]:
                if shape[column] % unit.shape[1]:
                    return
                hidden = unit.opaque and buffer in self.sums
                dtype = Fragment.of(buffer.dtype, *unit.shape[:2], "Accumulator") if hidden else buffer.dtype
                count = shape[row] * shape[column] // (unit.shape[0] * unit.shape[1]) * (1 if hidden else unit.count)
                kind, axes = self.tiles, [row, column]
            case [(int(row), None)] if unit.rows and not shape[row] % unit.shape[0]:
                inner = (x for a in found for x in a.loops if x.kind in (COLUMN, DEPTH) and x.var in a.load.free)
                if any(inner) or any(x.kind == DEPTH for access in found for x in access.loops):
                    return
                dtype, count = buffer.dtype, shape[row] // unit.shape[0] * unit.rows.held
                kind, axes = self.rows, [row]
            case _:
                return
        others = tuple(extent for n, extent in enumerate(buffer.shape) if n not in axes)
        kind[buffer] = Dealt(Buffer(buffer.name, dtype, (*others, Const(unit.lanes), Const(count)), "local"), axes)

    def _misfits(self, loop: For) -> set[Var | Buffer]:
        """What a row loop uses, if the lanes cannot share it out."""
        if loop.kind != ROW or any(x.kind == DEPTH for x in loops(loop.body)) or self.fits(loop):
            return set()
        return uses(loop.body)

    def fits(self, row: For) -> bool:
        """Whether `lower` can take a row loop."""
        if not row.independent or (extent_of(row) or 1) % self.unit.shape[0]:
            return False
        match row.body:
            case (For(kind="matrix.column") as column,):
                whole = not (extent_of(column) or 1) % self.unit.shape[1] and not any(
                    map(is_matrix, loops(column.body))
                )
                fetched = self.unit.opaque or self.unit.asynchronous  # whole fragments, ahead of the elements
                return whole and (not fetched or self._fixed(column)) and self._totals(column) is not None
        common = writes(row.body) - declared(row.body) - self.rows.keys()
        alike = common.isdisjoint(reads(row.body)) and not any(map(is_matrix, loops(row.body)))
        return alike and not uses(row.body).isdisjoint(self.rows)

    def _fixed(self, column: For) -> bool:
        """Whether the fragments of sums that a column loop uses are known before its body runs."""
        inner = {*declared(column.body), *(loop.var for loop in loops(column.body))}
        return all(access.load.free.isdisjoint(inner) for access in accesses(column.body, self.sums.__contains__))

    def _totals(self, column: For) -> list[Update] | None:
        """The reductions of a column loop into values of its row, if nothing else ties its iterations together."""
        found = []
        for buffer in by_name(writes(column.body) - declared(column.body)):
            used = accesses_to(buffer, column.body)
            if buffer in self.rows:
                made = reductions_of(column.body, buffer)
                changing = {*writes(column.body), *(loop.var for loop in loops([column]))} - {buffer}
                steady = all(a.load == used[0].load and a.load.free.isdisjoint(changing) for a in used)
                if not (made.alone and steady and isinstance(total := made.members[0], Update)):
                    return None
                found.append(total)
            elif not column.independent and not _apart(used, column.var):
                return None
        return found

    def grid(self, *tile: For) -> list[tuple[Var, int]]:
        """A loop over the fragments along each of these."""
        return [(Var(x.var.name), (extent_of(x) or 0) // n) for x, n in zip(tile, self.unit.shape, strict=False)]

    def fragment(self, load: Load, lane: Var, number: Expr) -> Load:
        count = 1 if self.unit.opaque else self.unit.count
        return self.tiles[load.buffer].at(load, lane, number * count, count)

    def lower(self, row: For) -> Body:
        match row.body:
            case (For(kind="matrix.column") as column,):
                return self._elements(row, column)
        lane, layout, own = Var("lane"), self.unit.rows, declared(row.body) | self.rows.keys()
        assert layout
        first = [(lane // distance % 2).equals(0) for distance in layout.partners]
        body = transform(
            row.body, lambda s: guarded(first, (s,)) if isinstance(s, Store) and not writes([s]) <= own else (s,)
        )
        return loop_over(lane, self.unit.lanes, self._each_row(row, lane, body), "thread.x")

    def _each_row(self, row: For, lane: Var, body: Body) -> Body:
        layout, slot, ((i, count),) = self.unit.rows, Var("row"), self.grid(row)
        assert layout
        body = redirect(body, self.rows, lambda x: self.rows[x.buffer].at(x, lane, i * layout.held + slot))
        place = i * self.unit.shape[0] + self.unit.sums(lane, ZERO)[0] + slot * layout.step
        return unrolled(substitute_in(body, {row.var: place}), (i, count), (slot, layout.held))

    def _reduced(self, row: For, lane: Var, total: Update) -> Partial:
        (cell,), layout = total.cells, self.unit.rows
        assert layout
        name, shape = f"{cell.buffer.name}_part", self.rows[cell.buffer].new.shape[-2:]
        part = Buffer(name, cell.dtype, (row.stop,))[row.var]
        self.rows[part.buffer] = Dealt(Buffer(name, cell.dtype, shape, "local"), [0])
        exchange = Exchange.of(total.merge([cell], [part]))
        steps = exchange.setup + exchange.load()
        for distance in layout.partners:
            steps += exchange.butterfly(lane % self.subgroup, distance)
        start = self._each_row(row, lane, (Store(part, total.identity[0]),))
        return Partial(part, start, self._each_row(row, lane, steps + total.merge([cell], exchange.totals)))

    def _elements(self, row: For, column: For) -> Body:
        unit, lane, step, near = self.unit, Var("lane"), Var("element"), Var("near")
        (i, _), (j, columns) = grid = self.grid(row, column)
        dealt = accesses(column.body, self.tiles.__contains__)
        epilogue = all(a.buffer in self.sums and not a.write for a in dealt)
        wide = epilogue and self._fixed(column) and regroup.pays(unit, column)
        unit = regroup.in_fours(unit) if wide else unit
        element, number = step * unit.run + near, i * columns + j
        down, across = unit.sums(lane, element)
        found = accesses(column.body, self.sums.__contains__)
        fragments = {a.load: self.fragment(a.load, lane, number) for a in found}
        shape = Const(unit.shape[0]), Const(unit.shape[1])
        patches = {x: Buffer(f"{x.buffer.name}_patch", x.dtype, shape, "shared") for x in fragments if unit.opaque}
        totals = {total.cells[0].buffer: self._reduced(row, lane, total) for total in self._totals(column) or ()}

        fours = {load: regroup.traded(whole, lane % self.subgroup) for load, whole in fragments.items() if wide}

        def own(load: Load) -> Load:
            if load in fours:
                return fours[load][0][element]
            if load in patches:
                return patches[load][down, across]
            if load.buffer in self.tiles:
                return self.tiles[load.buffer].at(load, lane, number * unit.count + element)
            assert unit.rows
            load = totals[load.buffer].cell if load.buffer in totals else load
            slot = i * unit.rows.held + unit.sums(ZERO, element)[0] // unit.rows.step
            return self.rows[load.buffer].at(load, lane, slot)

        def lanes(*work: Stmt) -> Body:
            return loop_over(lane, unit.lanes, work, "thread.x") if work else ()

        values = {row.var: i * unit.shape[0] + down, column.var: j * unit.shape[1] + across}
        body = substitute_in(redirect(column.body, self.tiles | self.rows, own), values)
        body = loop_over(near, unit.run, body, "unroll" if totals else "vectorize")
        body = unrolled(body, (step, unit.count // unit.run))
        if not patches:
            settled = [instruction(f"settle_{f.dtype}", f, f) for f in fragments.values() if unit.asynchronous]
            trades = (stmt for _, trade in fours.values() for stmt in trade)
            work = unrolled((*settled, *trades, *body), *grid)
            for total in totals.values():
                work = (*total.start, *work, *total.combine)
            return (*(Alloc(self.rows[total.cell.buffer].new) for total in totals.values()), *lanes(*work))
        match column.body:
            case (Store(cell, Const() as value),):
                return unrolled(lanes(instruction("fill", fragments[cell], value)), *grid)
        pitch = Const(unit.shape[1], I32), Const(0, I32)
        corners = {load: Load(patch, (ZERO, ZERO), load.dtype.vector(unit.run)) for load, patch in patches.items()}
        needed = {a.load for a in found if a.path or not a.write}
        before = (instruction("store", corners[load], fragments[load], *pitch) for load in corners if load in needed)
        changed = dict.fromkeys(a.load for a in found if a.write)
        after = (instruction("load", fragments[load], corners[load], *pitch) for load in changed)
        return (*map(Alloc, patches.values()), *unrolled(lanes(*before) + lanes(*body) + lanes(*after), *grid))

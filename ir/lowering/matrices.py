"""Running the loops that `tensorize` marked on a matrix unit, whose lanes become `thread.x`.

An array that is only indexed by row and column loops is dealt out to the lanes as the unit lays out its sums. The
loops that start or finish the sums then run over each lane's own elements.
"""

from dataclasses import dataclass, field, replace

from ..analysis.accesses import Access, accesses, accesses_to, map_loops, of_kind, placed
from ..build import loop_over
from ..directives.bind import is_block
from ..directives.refusal import Refusal
from ..directives.reorder import sink_all
from ..directives.tensorize import Contraction, contractions, is_matrix
from ..facts import Facts, extent_of, size_of
from ..nodes import ZERO, Alloc, Body, Buffer, Const, Expr, For, Load, Op, Stmt, Var
from ..plan import Fragment, Sync, instruction
from ..target import Target
from ..types import I32, U32
from ..units import COLUMN, ROW, Unit
from ..walk import declared, loops, map_bodies, redirect, substitute_in, transform
from .operands import Operand, Tile


def use_matrix_units(body: Body, facts: Facts, target: Target) -> Body:
    def marked(stmts: Body) -> bool:
        return any(map(is_matrix, loops(stmts)))

    body = map_loops(
        body,
        facts,
        lambda loop: is_block(loop) and marked(loop.body),
        lambda loop, here: (replace(loop, body=_block(loop.body, here.inside(loop), target)),),
    )
    return _block(body, facts, target) if marked(body) else body


def _block(body: Body, facts: Facts, target: Target) -> Body:
    found = [product for product, _ in contractions(body)]
    chosen = [product.unit(target) for product in found if not product.guards]
    if found and len(chosen) == len(found) and (unit := chosen[0]):
        blame = found[0].loops[0]
        if any(
            not other or (other.name, other.dtype, other.shape) != (unit.name, unit.dtype, unit.shape)
            for other in chosen
        ):
            raise Refusal("the contractions of one block need different matrix units", "give them one shape", blame)
        for stmt, path in placed(body):
            taken = [x for x in path if isinstance(x, For) and x.kind in ("thread", "thread.x")]
            if isinstance(stmt, For) and is_matrix(stmt) and taken:
                raise Refusal("a matrix unit's lanes take thread.x", "bind this loop to thread.y or thread.z", taken[0])
        if any(loop.kind == "thread.x" and (extent_of(loop) or 0) > unit.lanes for loop in loops(body)):
            raise Refusal(f"thread.x can only have the matrix unit's {unit.lanes} lanes", subject=blame)
        for moving, past in ((ROW, COLUMN), (COLUMN, ROW)):
            body = sink_all(body, facts, of_kind(moving), of_kind(past))
        body = _Lanes(unit).lower(body)
    return transform(body, lambda s: (replace(s, kind="serial") if isinstance(s, For) and is_matrix(s) else s,))


def _unrolled(body: Body, *axes: tuple[Var, int]) -> Body:
    for var, extent in axes[::-1]:
        body = loop_over(var, extent, body, "unroll")
    return body


@dataclass(frozen=True)
class _Dealt:
    """An array whose row and column axes have become a lane and one of its elements, or an opaque fragment."""

    new: Buffer
    axes: tuple[int, int]

    def others(self, load: Load) -> tuple[Expr, ...]:
        return tuple(index for n, index in enumerate(load.indices) if n not in self.axes)


@dataclass
class _Lanes:
    unit: Unit
    dealt: dict[Buffer, _Dealt] = field(default_factory=dict)
    tiles: dict[Buffer, Tile] = field(default_factory=dict)
    sums: set[Buffer] = field(default_factory=set)

    def lower(self, body: Body) -> Body:
        products, own = [product for product, _ in contractions(body)], declared(body)
        self.sums = {product.cell.buffer for product in products}
        for buffer in own:
            if buffer.scope != "shared" and (dealt := self._deal(buffer, accesses_to(buffer, body))):
                self.dealt[buffer] = dealt
        for product in products:
            if product.cell.buffer not in self.dealt:
                raise Refusal(
                    f"{product.cell.buffer.name} is not a tile that only the row and column loops index",
                    "stage it in `local` memory at a loop outside them",
                    product.loops[0],
                )
            for value in (factor.value for factor in product.factors):
                if (
                    isinstance(value, Load)
                    and value.buffer in own
                    and (tile := Tile.of(value.buffer, self.unit.opaque))
                ):
                    self.tiles[value.buffer] = tile
        body = redirect(self._visit(body, 0), self.tiles, lambda load: self.tiles[load.buffer].move(load))
        new = {old: made.new for made_for in (self.dealt, self.tiles) for old, made in made_for.items()}
        return transform(body, lambda s: (Alloc(new.get(s.buffer, s.buffer)) if isinstance(s, Alloc) else s,))

    def _deal(self, buffer: Buffer, found: list[Access]) -> _Dealt | None:
        def axis(access: Access, kind: str) -> int | None:
            loop = next((loop for loop in access.loops[::-1] if loop.kind == kind and loop.independent), None)
            places = [n for n, index in enumerate(access.load.indices) if loop and loop.var in index.free]
            whole = loop and len(places) == 1 and loop.stop == buffer.shape[places[0]]
            return places[0] if loop and whole and access.load.indices[places[0]] is loop.var else None

        match list({(axis(access, ROW), axis(access, COLUMN)) for access in found}):
            case [(int(row), int(column))]:
                unit, shape = self.unit, [size_of([extent]) or 1 for extent in buffer.shape]
                if shape[row] % unit.shape[0] or shape[column] % unit.shape[1]:
                    return None
                fragments = shape[row] // unit.shape[0] * (shape[column] // unit.shape[1])
                others = tuple(extent for n, extent in enumerate(buffer.shape) if n not in (row, column))
                hidden = unit.opaque and buffer in self.sums
                dtype = (
                    Fragment.of(buffer.dtype, unit.shape[0], unit.shape[1], "Accumulator") if hidden else buffer.dtype
                )
                each = Const(fragments * (1 if hidden else unit.count))
                return _Dealt(Buffer(buffer.name, dtype, (*others, Const(unit.lanes), each), "local"), (row, column))
        return None

    def _visit(self, body: Body, ahead: int) -> Body:
        """`ahead` is that of the nearest loop around the body that runs in order."""
        result: Body = ()
        for stmt in body:
            match stmt:
                case For() if product := Contraction.at(stmt):
                    result += self._product(product, ahead)
                case For(kind="matrix.row", body=(For(kind="matrix.column") as column,)) if self._fits(stmt, column):
                    result += self._elements(stmt, column)
                case For(kind="serial" | "unroll"):
                    result += (replace(stmt, body=self._visit(stmt.body, stmt.ahead)),)
                    if stmt.ahead and self.unit.asynchronous and any(contractions(stmt.body)):
                        result += (Sync("await_products"),)
                case _:
                    result += (map_bodies(stmt, lambda inner: self._visit(inner, ahead)),)
        return result

    def _fits(self, *tile: For) -> bool:
        whole = (x.independent and not (extent_of(x) or 1) % n for x, n in zip(tile, self.unit.shape, strict=False))
        return all(whole) and not any(map(is_matrix, loops(tile[1].body)))

    def _grid(self, *tile: For) -> list[tuple[Var, int]]:
        """A loop over the fragments along each of these."""
        return [(Var(x.var.name), (extent_of(x) or 0) // n) for x, n in zip(tile, self.unit.shape, strict=False)]

    def _fragment(self, load: Load, lane: Var, number: Expr) -> Load:
        dealt, count = self.dealt[load.buffer], 1 if self.unit.opaque else self.unit.count
        return Load(dealt.new, (*dealt.others(load), lane, number * count), load.dtype.vector(count))

    def _product(self, product: Contraction, ahead: int) -> Body:
        unit, lane = self.unit, Var("lane")
        (i, rows), (j, columns), (k, steps) = grid = self._grid(*product.loops)
        operands = [
            Operand(f.expr, loop.var, product.loops[2].var, self.tiles.get(getattr(f.value, "buffer", None)))  # type: ignore[arg-type]
            for f, loop in zip(product.factors, product.loops, strict=False)
        ]
        places = [(var * size, k * unit.shape[2]) for (var, _), size in zip(grid[:2], unit.shape, strict=False)]
        sums = self._fragment(product.cell, lane, i * columns + j)
        name, inputs, loading = unit.name, list[Expr](), list[Stmt]()
        for n, (operand, place) in enumerate(zip(operands, places, strict=True)):
            (var, count), label = grid[n], f"{'ab'[n]}_fragments"
            if unit.operands:
                words = Buffer(label, U32, (Const(count), Const(unit.held * unit.dtype.bytes // 4)), "local")[var, ZERO]
                loading += (
                    Alloc(words.buffer),
                    *_unrolled(operand.load(unit, unit.operands[n], words, lane, *place), grid[n]),
                )
                inputs.append(words)
                continue
            deep = operand.runs_along(operand.depth, 0 if unit.opaque else 64)
            tile = operand.tile
            if not tile or not (deep or operand.runs_along(operand.across, 0 if unit.opaque else 64)):
                raise Refusal(
                    "this matrix unit reads both operands from plain tiles in shared memory",
                    "stage them in `shared`, with no condition but their bounds",
                    product.loops[0],
                )
            if unit.opaque:
                shape = (unit.shape[0], unit.shape[2], "A") if n == 0 else (unit.shape[2], unit.shape[1], "B")
                held = Buffer(label, Fragment.of(unit.dtype, *shape), (Const(count),), "local")[var]
                layout = Const(tile.pitch, I32), Const(int(deep == bool(n)), I32)
                loading += (
                    Alloc(held.buffer),
                    *_unrolled((instruction("load", held, operand.chunk(*place), *layout),), grid[n]),
                )
                inputs.append(held)
            else:
                name += "_" * (not n) + "tn"[deep]
                inputs += operand.chunk(*place), Const((size_of(tile.new.shape[1:]) or 0) * unit.dtype.bytes, I32)
        step = instruction(f"{name}_{unit.dtype}_{sums.dtype}", sums, sums, *inputs)
        work = _unrolled((*loading, *_unrolled((step,), (i, rows), (j, columns))), (k, steps))
        if unit.asynchronous:  # one batch may stay in flight if the copies leave its tiles alone
            spare = ahead and all(_turns(operand.value) > ahead + 1 for operand in operands)
            work = (Sync("start_products"), *work, Sync("commit_products"), Sync("await_products", int(spare)))
        return loop_over(lane, unit.lanes, work, "thread.x")

    def _elements(self, row: For, column: For) -> Body:
        unit, lane, step, near = self.unit, Var("lane"), Var("element"), Var("near")
        (i, _), (j, columns) = grid = self._grid(row, column)
        element, number = step * unit.run + near, i * columns + j
        down, across = unit.sums(lane, element)
        found = accesses(column.body, self.sums.__contains__)
        fragments = {a.load: self._fragment(a.load, lane, number) for a in found}
        patches = {
            load: Buffer(
                f"{load.buffer.name}_patch", load.dtype, (Const(unit.shape[0]), Const(unit.shape[1])), "shared"
            )
            for load in (fragments if unit.opaque else ())
        }

        def own(load: Load) -> Load:
            dealt = self.dealt[load.buffer]
            if load in patches:
                return patches[load][down, across]
            return Load(dealt.new, (*dealt.others(load), lane, number * unit.count + element), load.dtype)

        def lanes(*work: Stmt) -> Body:
            return loop_over(lane, unit.lanes, work, "thread.x") if work else ()

        values = {row.var: i * unit.shape[0] + down, column.var: j * unit.shape[1] + across}
        body = substitute_in(redirect(column.body, self.dealt, own), values)
        body = _unrolled(loop_over(near, unit.run, body, "vectorize"), (step, unit.count // unit.run))
        if not patches:
            settled = [instruction(f"settle_{f.dtype}", f, f) for f in fragments.values() if unit.asynchronous]
            return lanes(*_unrolled((*settled, *body), *grid))
        pitch = Const(unit.shape[1], I32), Const(0, I32)
        corners = {load: Load(patch, (ZERO, ZERO), load.dtype.vector(unit.run)) for load, patch in patches.items()}
        needed = {a.load for a in found if a.path or not a.write}
        before = (instruction("store", corners[load], fragments[load], *pitch) for load in corners if load in needed)
        changed = dict.fromkeys(a.load for a in found if a.write)
        after = (instruction("load", fragments[load], corners[load], *pitch) for load in changed)
        return (*map(Alloc, patches.values()), *_unrolled(lanes(*before) + lanes(*body) + lanes(*after), *grid))


def _turns(value: Expr) -> int:
    """How many turns the rotating buffer has that a value is read from."""
    match value:
        case Load(indices=(Op("mod", (_, Const(int(turns)))), *_)):
            return turns
    return 0

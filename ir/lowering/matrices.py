"""Running the loops that `tensorize` marked on a matrix unit, whose lanes become `thread.x`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import gcd

from ..analysis.accesses import accesses, among, map_loops, of_kind, placed
from ..analysis.classes import classify, mark_independent
from ..build import loop_over
from ..directives.bind import is_block, mark
from ..directives.refusal import Refusal
from ..directives.reorder import sink_all
from ..directives.tensorize import Contraction, contractions, is_matrix
from ..facts import Facts, extent_of, size_of
from ..nodes import ZERO, Alloc, Body, Buffer, Const, Expr, For, Load, Op, Stmt, Var
from ..plan import Fragment, Sync, instruction
from ..target import Target
from ..types import I32, U32
from ..units import COLUMN, DEPTH, ROW, Unit, unit_for
from ..walk import declared, loads, loops, map_bodies, redirect, replace_loads, substitute, transform, uses, writes
from .bulk import Engine
from .dealing import Dealer, unrolled
from .operands import Operand, Tile, packed
from .widths import Widths


def use_matrix_units(body: Body, facts: Facts, target: Target, widths: Widths) -> Body:
    def marked(stmts: Body) -> bool:
        return any(map(is_matrix, loops(stmts)))

    body = map_loops(
        body,
        facts,
        lambda loop: is_block(loop) and marked(loop.body),
        lambda loop, here: (replace(loop, body=_block(loop.body, here.inside(loop), target, widths)),),
    )
    return _block(body, facts, target, widths) if marked(body) else body


def _block(body: Body, facts: Facts, target: Target, widths: Widths) -> Body:
    found = [product for product, _ in contractions(body)]
    chosen = [product.unit(target) for product in found if not product.guards]
    if found and len(chosen) == len(found) and (first := chosen[0]):
        blame = found[0].loops[0]
        rows, columns, depth = (gcd(*(extent_of(product.loops[n]) or 0 for product in found)) for n in range(3))
        unit = unit_for(target, first.dtype, (rows, columns, depth))
        if not unit or any(not other or (other.name, other.dtype) != (unit.name, unit.dtype) for other in chosen):
            raise Refusal("the contractions of one block need different matrix units", "give them one shape", blame)
        for stmt, path in placed(body):
            taken = [x for x in path if isinstance(x, For) and x.kind in ("thread", "thread.x")]
            if isinstance(stmt, For) and is_matrix(stmt) and taken:
                raise Refusal("a matrix unit's lanes take thread.x", "bind this loop to thread.y or thread.z", taken[0])
        if any(loop.kind == "thread.x" and (extent_of(loop) or 0) > unit.lanes for loop in loops(body)):
            raise Refusal(f"thread.x can only have the matrix unit's {unit.lanes} lanes", subject=blame)
        tiles = {x.buffer for p in found for x in (p.cell, p.factors[0].value) if isinstance(x, Load)} & declared(body)
        body = map_loops(body, facts, among(_columns(body, tiles)), _as_column)
        for moving, past in ((ROW, COLUMN), (COLUMN, ROW)):
            body = sink_all(body, facts, of_kind(moving), of_kind(past))
        body = mark_independent(body, facts)
        body = _Lanes(unit, target.subgroup, [product for product, _ in contractions(body)]).lower(body, facts, widths)
    return transform(body, lambda s: (replace(s, kind="serial") if isinstance(s, For) and is_matrix(s) else s,))


def _as_column(loop: For, facts: Facts) -> Body:
    found = classify(loop, facts)
    return (mark(loop, facts, COLUMN) if found.kind in ("parallel", "reduction") and not found.ties else loop,)


def _columns(body: Body, tiles: set[Buffer]) -> set[Var]:
    """The plain loops that run along the rows of a product's sums or operands, and so can be shared out too."""
    return {
        loop.var
        for access in accesses(body, tiles.__contains__)
        for row, loop in pairwise(access.loops[-2:])
        if row.kind == ROW and loop.kind == "serial" and loop.var in access.load.indices and extent_of(loop)
    }


@dataclass
class _Lanes:
    unit: Unit
    subgroup: int
    products: list[Contraction]
    tiles: dict[Buffer, Tile] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.dealer = Dealer(self.unit, self.subgroup, {product.cell.buffer for product in self.products})

    def lower(self, body: Body, facts: Facts, widths: Widths) -> Body:
        own, dealer = declared(body), self.dealer
        dealer.deal(body)
        for value in (factor.value for product in self.products for factor in product.factors):
            if isinstance(value, Load) and value.buffer in own and (tile := Tile.of(value.buffer, self.unit.opaque)):
                self.tiles[value.buffer] = tile
        lowered = self._visit(body, 0) if dealer.sums <= dealer.tiles.keys() else body
        if stray := next((b for b in (*dealer.sums, *dealer.tiles, *dealer.rows) if b in uses(lowered)), None):
            raise Refusal(
                f"{stray.name} is not a tile that only the row and column loops index",
                "stage it in `local` memory at a loop outside them",
                self.products[0].loops[0],
            )
        if self.unit.asynchronous:
            lowered = Engine(self.tiles, own | writes(body), widths).take_copies(lowered, facts)
        body = redirect(lowered, self.tiles, lambda load: self.tiles[load.buffer].move(load))
        new = {old: made.new for made_for in (dealer.tiles, dealer.rows, self.tiles) for old, made in made_for.items()}
        return transform(body, lambda s: (Alloc(new.get(s.buffer, s.buffer)) if isinstance(s, Alloc) else s,))

    def _visit(self, body: Body, ahead: int) -> Body:
        """`ahead` is that of the nearest loop around the body that runs in order, if its sums can stay in flight."""
        result: Body = ()
        for stmt in body:
            match stmt:
                case For() if product := Contraction.at(stmt):
                    result += self._product(product, ahead)
                case For(kind="matrix.row") if self.dealer.fits(stmt):
                    result += self.dealer.lower(stmt)
                case For(kind="serial" | "unroll"):
                    flying = stmt.ahead if stmt.ahead and self._only_adds(stmt.body) else 0
                    result += (replace(stmt, body=self._visit(stmt.body, flying)),)
                    if stmt.ahead and self.unit.asynchronous and any(contractions(stmt.body)):
                        result += (Sync("await_products"),)
                case _:
                    result += (map_bodies(stmt, lambda inner: self._visit(inner, ahead)),)
        return result

    def _only_adds(self, body: Body) -> bool:
        """Whether nothing uses the sums here but the products that add to them."""
        found = accesses(body, self.dealer.sums.__contains__)
        return all(any(x.kind == DEPTH for x in a.loops) and getattr(a.stmt, "target", None) == a.load for a in found)

    def _own(self, operand: Operand, lane: Var, across: Expr, depth: Expr) -> Callable[[Expr], Expr] | None:
        """Gives the elements of an operand's fragment, if the lanes hold them already as a dealt tile."""
        tiles, unit = self.dealer.tiles, self.unit
        if not (load := next((x for x in loads(operand.value) if x.buffer in tiles), None)):
            return None
        width = size_of([load.buffer.shape[tiles[load.buffer].axes[1]]]) or 0
        first = (across * width + depth * unit.shape[0]) // unit.lanes

        def element(e: Expr) -> Expr:
            down, along = unit.sums(lane, e)
            value = replace_loads(operand.value, tiles, lambda x: tiles[x.buffer].at(x, lane, first + e))
            return substitute(value, {operand.across: across + down, operand.depth: depth + along})

        return element

    def _product(self, product: Contraction, ahead: int) -> Body:
        unit, lane = self.unit, Var("lane")
        (i, rows), (j, columns), (k, steps) = grid = self.dealer.grid(*product.loops)
        operands = [
            Operand(f.expr, loop.var, product.loops[2].var, self.tiles.get(getattr(f.value, "buffer", None)))  # type: ignore[arg-type]
            for f, loop in zip(product.factors, product.loops, strict=False)
        ]
        places = [(var * size, k * unit.shape[2]) for (var, _), size in zip(grid[:2], unit.shape, strict=False)]
        sums = self.dealer.fragment(product.cell, lane, i * columns + j)
        name, inputs, first, loading = unit.name, list[Expr](), list[Stmt](), list[Stmt]()
        for n, (operand, place) in enumerate(zip(operands, places, strict=True)):
            (var, count), label = grid[n], f"{'ab'[n]}_fragments"
            length = Const(unit.held * unit.dtype.bytes // 4)
            if own := self._own(operand, lane, *place):  # the unit may still be reading one step's when the next starts
                words = Buffer(label, U32, (Const(steps), Const(count), length), "local")[k, var, ZERO]
                first += (Alloc(words.buffer), *unrolled(packed(unit, words, own), grid[2], grid[n]))
                name += "_r" * unit.asynchronous
                inputs.append(words)
                continue
            if unit.operands:
                words = Buffer(label, U32, (Const(count), length), "local")[var, ZERO]
                fill = operand.load(unit, unit.operands[n], words, lane, *place)
                loading += (Alloc(words.buffer), *unrolled(fill, grid[n]))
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
                    *unrolled((instruction("load", held, operand.chunk(*place), *layout),), grid[n]),
                )
                inputs.append(held)
            else:
                name += "_" * (not n) + "tn"[deep]
                inputs += operand.chunk(*place), Const((size_of(tile.new.shape[1:]) or 0) * unit.dtype.bytes, I32)
        step = instruction(f"{name}_{unit.dtype}_{sums.dtype}", sums, sums, *inputs)
        work = unrolled((*loading, *unrolled((step,), (i, rows), (j, columns))), (k, steps))
        if unit.asynchronous:  # one batch may stay in flight if the copies leave its tiles alone
            spare = ahead and all(_turns(operand.value) > ahead + 1 for operand in operands)
            work = (Sync("start_products"), *work, Sync("commit_products"), Sync("await_products", int(spare)))
        return loop_over(lane, unit.lanes, (*first, *work), "thread.x")


def _turns(value: Expr) -> int:
    """How many turns the rotating buffer has that a value is read from."""
    match value:
        case Load(indices=(Op("mod", (_, Const(int(turns)))), *_)):
            return turns
    return 0

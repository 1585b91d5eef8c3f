"""`tensorize`: marking a contraction for the target's matrix unit, and freeing it of guards.

A unit computes whole tiles. So a guard must either only spare sums that nothing reads, or be replaced by zeros in
both operands: a zero in one alone would turn the other's infinity into NaN.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ..analysis.accesses import accesses, accesses_to, map_loops, nest, placed
from ..analysis.products import Product
from ..build import cast, conjuncts, guarded, within
from ..facts import Facts, Path, extent_of
from ..nodes import Body, Buffer, Const, Expr, For, If, Load, Stmt, Store, Var
from ..simplify import from_zero, holds, without
from ..target import Target
from ..units import DEPTH, MATRIX_AXES, Unit, unit_for
from ..walk import declared, is_static, loops, reads, statements, substitute, transform, writes
from .bind import is_concurrent, mark
from .refusal import Refusal
from .reorder import sink_all


def is_matrix(loop: For) -> bool:
    return loop.kind in MATRIX_AXES


@dataclass(frozen=True)
class Contraction(Product):
    """The three marked loops, with nothing in them but guards and one product, whose first factor has the rows."""

    loops: tuple[For, ...]  # rows, columns and depth

    @staticmethod
    def at(stmt: Stmt) -> Contraction | None:
        found: dict[str, For] = {}
        guards: list[Expr] = []
        while isinstance(stmt, For | If) and len(stmt.body) == 1:
            if isinstance(stmt, For) and is_matrix(stmt) and stmt.kind not in found:
                found[stmt.kind] = stmt
            elif isinstance(stmt, If) and found and not stmt.orelse:
                guards.append(stmt.condition)
            else:
                return None
            stmt = stmt.body[0]
        if len(found) < 3 or not (product := Product.of(stmt, tuple(guards))):
            return None
        row, column, depth = (found[axis].var for axis in MATRIX_AXES)
        cell, (a, b) = product.cell, product.factors
        a, b = (a, b) if row in a.expr.free else (b, a)
        if column in a.expr.free or row in b.expr.free or depth in cell.free or not {row, column} <= cell.free:
            return None
        return Contraction(cell, (a, b), product.guards, tuple(found[axis] for axis in MATRIX_AXES))

    def unit(self, target: Target) -> Unit | None:
        rows, columns, depth = (extent_of(loop) or 0 for loop in self.loops)
        return unit_for(target, self.narrow, (rows, columns, depth)) if self.narrow else None


def contractions(body: Body) -> Iterator[tuple[Contraction, Path]]:
    for stmt, path in placed(body):
        if isinstance(stmt, For) and is_matrix(stmt) and (found := Contraction.at(stmt)):
            yield found, path


def lanes_in(body: Body, target: Target) -> int:
    """The threads along `thread.x` that a body's matrix unit will take."""
    return max((unit.lanes for found, _ in contractions(body) if (unit := found.unit(target))), default=1)


@dataclass
class Tensorizing:
    """`mark` comes before the copies are staged, and `clear` after."""

    target: Target
    finite: bool  # the author promises that no value is infinite
    depth: Collection[Var] = ()
    padded: tuple[frozenset[Expr], ...] = ()  # for each factor, the guards that its staged copy stands in for

    def mark(self, body: Body, facts: Facts, axes: Sequence[Collection[Var]]) -> Body:
        """Leaves the body as it is if the target has no unit for these types and extents."""
        kinds = {var: kind for axis, kind in zip(axes, MATRIX_AXES, strict=True) for var in axis}

        def change(loop: For, here: Facts) -> Body:
            if is_concurrent(loop) and loop.kind != kinds[loop.var]:
                raise Refusal(f"{loop.var.name} is already {loop.kind}", "split it to give its parts different kinds")
            if extent_of(loop) is None:
                raise Refusal("a matrix unit works on tiles of constant extents", "split the loops first")
            return (from_zero(mark(loop, here, kinds[loop.var]), here),)

        marked = map_loops(body, facts, lambda loop: loop.var in kinds, change)
        if not self._among(marked, axes[2]):
            marked = sink_all(marked, facts, lambda x: is_matrix(x) and x.kind != DEPTH, lambda x: x.var in axes[2])
        if not (found := self._among(marked, axes[2])) or len(found) < sum(x.var in axes[2] for x in loops(marked)):
            raise Refusal(
                "these must be the innermost loops around `C += A * B`, summed over the third",
                "one factor may vary with the first loop, and the other with the second",
            )
        if len(found) > 1:
            raise Refusal("these loops surround more than one product", "name one of them, as in k[0]")
        ((product, path),) = found
        if not product.unit(self.target):
            return body
        here, self.depth = facts.along([*path, *product.loops]), axes[2]
        self.padded = tuple(
            frozenset(guard for guard in (*product.guards, *factor.guards) if factor.pads(guard, here))
            for factor in product.factors
        )
        return marked

    def _among(self, body: Body, depth: Collection[Var]) -> list[tuple[Contraction, Path]]:
        return [(found, path) for found, path in contractions(body) if found.loops[2].var in depth]

    def clear(self, body: Body, facts: Facts, copies: Collection[str]) -> Body:
        def chosen(loop: For) -> bool:
            return is_matrix(loop) and (found := Contraction.at(loop)) is not None and found.loops[2].var in self.depth

        def staged(value: Expr) -> bool:
            if not isinstance(value, Load) or value.buffer.name not in copies:
                return False
            return sum(access.write for access in accesses_to(value.buffer, body)) == 1

        spared: dict[Buffer, set[Expr]] = defaultdict(set)  # of each tile of sums, the guards of cells never read

        def start_whole(stmt: Stmt) -> Body:
            stores = [s for s in statements([stmt]) if not isinstance(s, For | If)]
            match stmt, stores:
                case If(condition, yes, ()), [Store(Load(buffer), Const())]:
                    return guarded((part for part in conjuncts(condition) if part not in spared[buffer]), yes)
                case If(_, _, ()), [_, _, *_] if _start_apart(stmt, stores) and writes(stores) & set(spared):
                    alone = (without((stmt,), writes(stores) - writes([store])) for store in stores)
                    return tuple(new for (one,) in alone for new in start_whole(one))
            return (stmt,)

        def change(loop: For, outside: Facts) -> Body:
            product = Contraction.at(loop)
            assert product
            here, cell = outside.along(product.loops), product.cell
            if cell.buffer not in declared(body) or cell.buffer.scope == "shared":
                raise Refusal(f"the sums must stay in registers: stage {cell.buffer.name} in `local` memory")
            free = [
                padded if staged(f.value) else frozenset()
                for f, padded in zip(product.factors, self.padded, strict=True)
            ]
            around = [g for g in product.guards if is_static(g) and g.free.isdisjoint(x.var for x in product.loops)]
            kept = [[g for g in f.guards if g not in known] for f, known in zip(product.factors, free, strict=True)]
            here = here.along(around)
            for guard in (guard for guard in product.guards if guard not in around):
                sides = [n for n in (0, 1) if is_static(guard) and product.loops[1 - n].var not in guard.free]
                if is_static(guard) and _unread(product, guard, body, facts):
                    spared[cell.buffer].add(guard)
                    sides = [n for n in sides if not _safe(product.factors[n].value, here)]
                elif len(sides) < (2 if cell.dtype.is_float and not self.finite else 1):
                    raise Refusal(
                        "a matrix unit cannot skip the products that this `if` skips",
                        "multiply by zero instead, as in `(X[i] if i < N else 0) * w`, or promise @fast_math",
                    )
                elif self.finite or not cell.dtype.is_float:
                    enough = next((n for n in sides if guard in free[n]), sides[0])
                    sides = [n for n in sides if n == enough or not _safe(product.factors[n].value, here)]
                for n in sides:
                    kept[n] += [guard] * (guard not in free[n])
            a, b = (replace(f, guards=tuple(guards)).expr for f, guards in zip(product.factors, kept, strict=True))
            if not (_safe(a, here) and _safe(b, here)):
                raise Refusal("a whole tile would read outside an operand", "stage the operands in `shared` memory")
            update = Store(cell, cell + cast(a, cell.dtype) * cast(b, cell.dtype))
            return guarded(around, nest(product.loops, (update,)))

        return transform(map_loops(body, facts, chosen, change), start_whole) if self.depth else body


def _start_apart(guard: Stmt, stores: list[Stmt]) -> bool:
    """Whether the statements under a guard each write an array of their own, and nothing there reads memory."""
    return len(writes(stores)) == len(stores) and not any(isinstance(symbol, Buffer) for symbol in reads([guard]))


def _safe(value: Expr, facts: Facts) -> bool:
    """Whether every read in a value is in bounds."""
    return all(
        not a.load.checked and holds(within(a.load.indices, a.buffer.shape), facts.along(a.path))
        for a in accesses((If(value, ()),))
    )


def _unread(product: Contraction, guard: Expr, body: Body, facts: Facts) -> bool:
    """Whether only the contraction itself reads the sums for which a guard fails."""
    axes = {index: n for n, index in enumerate(product.cell.indices) if isinstance(index, Var)}
    found = accesses_to(product.cell.buffer, body)
    own = [access for access in found if any(loop is product.loops[2] for loop in access.loops)]
    scope = next(path for s, path in placed(body) if getattr(s, "buffer", None) is product.cell.buffer)
    inner = guard.free & ({loop.var for loop in own[0].loops} - {x.var for x in scope if isinstance(x, For)})
    return inner <= axes.keys() and all(
        holds(substitute(guard, {var: a.load.indices[n] for var, n in axes.items()}), facts.along(a.path))
        for a in found
        if not a.write and a not in own
    )

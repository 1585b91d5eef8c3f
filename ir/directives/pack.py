"""`pack`: working out a product's factors beforehand, as tensors of a type that a matrix unit takes if one will do."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..analysis.accesses import among, map_loops, placed
from ..analysis.products import Factor
from ..analysis.reductions import Update, reduction_in
from ..build import cast
from ..facts import Facts, Path, loops_on
from ..nodes import Body, Const, Expr, For, Load, Op, Stmt, Store, Var
from ..types import BF16, F16, I8, DType
from ..walk import is_static, replace_statement, subexpressions
from .absorb import inlined
from .refusal import Refusal
from .tabulate import Repeated

WHOLE = {F16: (-2048, 2048), BF16: (-256, 256), I8: I8.limits}  # the integers that each type holds exactly
HINT = "write `C += a * b` as one statement, with factors that are worked out in the type of `C`"


@dataclass(frozen=True)
class Packable:
    """A sum of `a * b`. Packing makes it a narrow `Product` if a narrow type holds every value of both factors."""

    cell: Load
    factors: tuple[Expr, Expr]
    dtype: DType

    @staticmethod
    def of(stmt: Stmt) -> Packable | None:
        match reduction_in(stmt):
            case Update("add", (cell,), (Op("mul", (a, b)),)):
                pass
            case Update("add", (cell,), (Op("neg", (Op("mul", (a, b)),)),)):
                a = Op("neg", (a,), a.dtype)
            case _:
                return None
        present = {node.dtype for node in subexpressions(a * b)}
        narrow = (t for t in WHOLE if t in present and t.widened == cell.dtype and _holds(t, a) and _holds(t, b))
        return Packable(cell, (a, b), next(narrow, cell.dtype))

    @property
    def narrow(self) -> bool:
        return self.dtype != self.cell.dtype

    @property
    def computed(self) -> list[Expr]:
        """The factors that are no plain read, or not of the narrow type if there is one."""

        def plain(value: Expr) -> bool:
            fits = value.dtype == self.dtype or not self.narrow
            return isinstance(value, Load) and fits and all(map(is_static, value.indices))

        return [factor for factor in self.factors if not plain(Factor.of(factor).value)]


def _holds(dtype: DType, value: Expr) -> bool:
    if value.dtype == dtype:
        return True
    if not value.dtype.is_float:
        low, high = Facts().interval(value)
        return WHOLE[dtype][0] <= low and high <= WHOLE[dtype][1]
    match value:
        case Const(number):
            return float(number).is_integer() and abs(number) <= WHOLE[dtype][1]
        case Op("cast", (inner,)) if value.dtype.bits >= 32:
            return _holds(dtype, inner)
        case Op("neg" | "abs" | "min" | "max", args) | Op("select", (_, *args)):
            return all(_holds(dtype, arg) for arg in args)
    return False


def pack(body: Body, facts: Facts, chosen: set[Var]) -> Body:
    """Each computed factor of a product directly inside a chosen loop gets a scratch tensor, and a nest to fill it."""

    def pending() -> tuple[Stmt, Path, Packable] | None:
        inside = ((s, path) for s, path in placed(body) if any(x.var in chosen for x in loops_on(path)[-1:]))
        return next(((s, path, found) for s, path in inside if (found := Packable.of(s)) and found.computed), None)

    def plainer(loop: For, _: Facts) -> Body:
        whole = inlined(loop.body)
        return (replace(loop, body=whole) if any(map(Packable.of, whole)) else loop,)

    body = map_loops(body, facts, among(chosen), plainer)
    if not pending():
        raise Refusal("that loop sums no product of factors that are more than reads", HINT)
    while found := pending():
        stmt, path, product = found
        factor = product.computed[0]
        packed = Repeated(stmt, path, cast(factor, product.dtype))
        if not (around := packed.around):
            raise Refusal("the factor is under a condition, or the loop changes what it reads")
        cell, filling = packed.table("packed", facts)
        a, b = (cast(cell, factor.dtype) if each is factor else each for each in product.factors)
        rest = replace_statement((around[0],), stmt, (Store(product.cell, product.cell + a * b),))
        body = replace_statement(body, around[0], (*filling, *rest))
    return body

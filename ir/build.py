"""Shorthand for making nodes."""

from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from itertools import count

from .nodes import FALSE, ONE, TRUE, ZERO, Alloc, Body, Buffer, Const, Expr, For, If, Op, Store, Var
from .types import BOOL, DType


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else Op("cast", (value,), dtype)


def binary(op: str, a: Expr, b: Expr) -> Expr:
    """`op` on two values of one type, which may be a narrow one."""
    wide = a.dtype.widened
    return cast(Op(op, (cast(a, wide), cast(b, wide)), wide), a.dtype)


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    return yes if condition == TRUE else Op("select", (condition, yes, no), yes.dtype)


def zero(dtype: DType) -> Const:
    return Const(0.0 if dtype.is_float else False if dtype == BOOL else 0, dtype)


def constant(expr: Expr) -> int | None:
    return int(expr.value) if isinstance(expr, Const) and not expr.dtype.is_float else None


def minimum(a: Expr, b: Expr | int) -> Expr:
    return Op("min", (a, a.like(b)), a.dtype)


def maximum(a: Expr, b: Expr | int) -> Expr:
    return Op("max", (a, a.like(b)), a.dtype)


def ceil_div(a: Expr, b: int) -> Expr:
    return (a + (b - 1)) // b


def product(factors: Iterable[Expr]) -> Expr:
    total: Expr = ONE
    for factor in factors:
        total = factor if total is ONE else total * factor
    return total


def flat_index(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    flat: Expr = ZERO
    for index, extent in zip(indices, shape, strict=True):
        flat = index if flat is ZERO else flat * extent + index
    return flat


def digits(flat: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """The inverse of `flat_index`."""
    found = []
    for extent in shape[:0:-1]:
        found.append(flat % extent)
        flat //= extent
    return [flat, *found[::-1]] if shape else []


def all_of(conditions: Iterable[Expr]) -> Expr:
    parts = [c for c in conditions if c != TRUE]
    return reduce(lambda a, b: Op("and", (a, b), a.dtype), parts) if parts else TRUE


def any_of(conditions: Iterable[Expr]) -> Expr:
    parts = [c for c in conditions if c != FALSE]
    return reduce(lambda a, b: Op("or", (a, b), a.dtype), parts) if parts else FALSE


def joined_by(op: str, expr: Expr) -> list[Expr]:
    """The operands of a chain of one operator, however it is bracketed."""
    if isinstance(expr, Op) and expr.op == op:
        return [part for arg in expr.args for part in joined_by(op, arg)]
    return [expr]


def conjuncts(condition: Expr) -> list[Expr]:
    return [part for part in joined_by("and", condition) if part != TRUE]


def negate(condition: Expr) -> Expr:
    match condition:
        case Const(value):
            return Const(not value, BOOL)
        case Op("not", (inner,)):
            return inner
        case Op("lt" | "le" as op, (a, b)) if not a.dtype.is_float:
            return Op("le" if op == "lt" else "lt", (b, a), condition.dtype)
        case Op("eq" | "ne" as op, args):
            return Op("ne" if op == "eq" else "eq", args, condition.dtype)
        case Op("or", args):
            return all_of(map(negate, args))
    return Op("not", (condition,), condition.dtype)


def within(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    return all_of(test for index, extent in zip(indices, shape, strict=True) for test in (index >= 0, index < extent))


def guarded(conditions: Iterable[Expr], body: Body) -> Body:
    condition = all_of(conditions)
    return body if condition == TRUE or not body else (If(condition, body),)


def loop_over(var: Var, extent: Expr | int, body: Body, kind: str = "serial", independent: bool = True) -> tuple[For]:
    return (For(var, ZERO, ZERO.like(extent), body, kind, independent=independent),)


def unused_name(stem: str, taken: Collection[str]) -> str:
    """The stem, or else the stem with the first number from 2 that makes it new."""
    return next(name for n in count(1) if (name := stem + str(n) * (n > 1)) not in taken)


def variable(name: str, value: Expr) -> tuple[Buffer, Body]:
    """A new variable, and the statements that declare it with a value."""
    buffer = Buffer(name, value.dtype)
    return buffer, (Alloc(buffer), Store(buffer[()], value))

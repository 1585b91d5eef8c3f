"""Recognising statements whose iterations can be regrouped: updates and arg-min selections."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, product, starmap
from math import inf

from ..build import all_of, any_of, binary, cast, conjuncts, zero
from ..nodes import FALSE, TRUE, Body, Const, Expr, If, Load, Op, Stmt, Store
from ..plan import Atomic
from ..types import BOOL, DType
from ..walk import is_static, loads
from .accesses import always_evaluated

COMMUTATIVE = ("add", "mul", "min", "max", "fmin", "fmax", "bitand", "bitor", "bitxor", "and", "or")


@dataclass(frozen=True)
class Update:
    """`cell = op(cell, operand)`."""

    op: str
    cells: tuple[Load]
    operands: tuple[Expr]
    in_order = False

    @property
    def identity(self) -> tuple[Expr, ...]:
        dtype = self.cells[0].dtype
        match self.op:
            case "add" if dtype.is_float:
                return (Const(-0.0, dtype),)
            case "mul":
                return (Const(1.0 if dtype.is_float else 1, dtype),)
            case "min" | "max":
                return (_worst(dtype, self.op == "min"),)
            case "fmin" | "fmax":
                return (Const(float("nan"), dtype),)
            case "and" | "bitand":
                return (Const(True if dtype == BOOL else -1 if dtype.kind == "int" else dtype.limits[1], dtype),)
        return (zero(dtype),)

    def merge(self, cells: Sequence[Load], values: Sequence[Expr]) -> Body:
        return (Store(cells[0], binary(self.op, cells[0], values[0])),)


@dataclass(frozen=True)
class Selection:
    """`if key < best: best = key; label = k`. The first cell is the best key.

    With `ties`, the second cell is a position, and equal keys go to the lower (`lt`) or higher (`gt`) one.
    """

    least: bool
    strict: bool
    ties: str
    cells: tuple[Load, ...]
    operands: tuple[Expr, ...]
    provided: tuple[Expr, ...]  # the other conditions of its `if`

    @property
    def op(self) -> str:
        return f"arg{'min' if self.least else 'max'} {self.ties}"

    @property
    def in_order(self) -> bool:
        """Whether the result depends on the order in which candidates are met."""
        if self.ties:  # candidates that tie in position too could still differ in the other cells
            return len(self.cells) > 2 and not is_static(self.operands[1])
        return len(self.cells) > 1

    @property
    def identity(self) -> tuple[Expr, ...]:
        rest = [zero(cell.dtype) for cell in self.cells[1:]]
        if self.ties:
            rest[0] = _worst(rest[0].dtype, self.ties == "lt")
        return _worst(self.cells[0].dtype, self.least), *rest

    def condition(self, cells: Sequence[Load], values: Sequence[Expr]) -> Expr:
        key, best = values[0], cells[0]
        better = key < best if self.least else best < key
        if not self.ties:
            return better
        earlier = values[1] < cells[1] if self.ties == "lt" else cells[1] < values[1]
        return any_of([better, all_of([key.equals(best), earlier])])

    def merge(self, cells: Sequence[Load], values: Sequence[Expr]) -> Body:
        return (If(self.condition(cells, values), tuple(map(Store, cells, values))),)


Reduction = Update | Selection


def _worst(dtype: DType, least: bool) -> Const:
    return Const((inf if least else -inf) if dtype.is_float else dtype.limits[least], dtype)


def reduction_in(stmt: Stmt) -> Reduction | None:
    if isinstance(stmt, Atomic):
        return Update(stmt.op, (stmt.target,), (stmt.value,))
    return _update(stmt) if isinstance(stmt, Store) else _selection(stmt) if isinstance(stmt, If) else None


def _update(store: Store) -> Update | None:
    cell, value = store.target, store.value
    if any(cell.buffer in index.free for index in cell.indices):
        return None
    if value in (TRUE, FALSE):  # a flag that is only ever raised, or only lowered
        return Update("or" if value == TRUE else "and", (cell,), (value,))
    if cell.buffer not in value.free:
        return None
    if isinstance(value, Op) and value.op == "cast" and value.args[0].dtype.is_float == cell.dtype.is_float:
        value = value.args[0]
    if not isinstance(value, Op) or (value.dtype != cell.dtype and value.dtype.bits <= cell.dtype.bits):
        return None
    op = "add" if value.op in ("sub", "fma") else value.op
    operand = _operand(value, cast(cell, value.dtype), op) if op in COMMUTATIVE else None
    if operand is None or cell.buffer in operand.free or (cell.dtype == BOOL and value.dtype != BOOL):
        return None
    if op in ("and", "or") and any(load.checked for load in loads(value.args[1])):
        return None  # the running value decides whether a bad index is met
    widened = isinstance(operand, Op) and operand.op == "cast" and operand.args[0].dtype == cell.dtype
    if value.dtype != cell.dtype and not cell.dtype.is_float and op in ("min", "max") and not widened:
        return None  # wrapping breaks the order
    if cell.dtype.is_float and cell.dtype.bits < 32 and op in ("add", "mul"):
        return None
    return Update(op, (cell,), (cast(operand, cell.dtype),))


def _operand(value: Expr, old: Expr, op: str) -> Expr | None:
    """`e` such that `value` is `op(old, e)`."""
    if not isinstance(value, Op):
        return None
    if value.op == "fma" and op == "add":
        options = [(value.args[2], value.args[0] * value.args[1])]
    elif value.op == "sub" and op == "add":
        options = [(value.args[0], Op("neg", value.args[1:], value.dtype))]
    else:
        options = [(value.args[0], value.args[1]), (value.args[1], value.args[0])] if value.op == op else []
    for inner, other in options:
        if inner == old:
            return other
        if not inner.free.isdisjoint(old.free) and (rest := _operand(inner, old, op)) is not None:
            return Op(op, (rest, other), value.dtype)
    return None


def _may_meet(a: Load, b: Load) -> bool:
    pairs = zip(a.indices, b.indices, strict=False)
    return a.buffer is b.buffer and not any(isinstance(x, Const) and isinstance(y, Const) and x != y for x, y in pairs)


def tangled(members: Sequence[Reduction]) -> bool:
    """Whether selections share only some of their cells, or one's key may be another's position."""
    groups = {member.cells for member in members}
    roles = list(zip(*groups, strict=True))
    crossed = (product(xs, ys) for xs, ys in combinations(roles, 2) if xs[0].buffer is ys[0].buffer)
    return any(len(set(role)) < len(role) for role in roles) or any(starmap(_may_meet, chain(*crossed)))


def _checks(parts: Iterable[Expr]) -> set[tuple[tuple[Expr, ...], ...]]:
    """The bounds checks of the reads among some nodes."""
    return {(x.indices, x.buffer.shape) for x in parts if isinstance(x, Load) and x.checked}


def _selection(stmt: If) -> Selection | None:
    stores = [inner for inner in stmt.body if isinstance(inner, Store)]
    state = {store.target.buffer for store in stores}
    meet = any(_may_meet(a.target, b.target) for a, b in combinations(stores, 2))
    if stmt.orelse or not stores or len(stores) != len(stmt.body) or meet:
        return None
    parts = conjuncts(stmt.condition)
    provided = tuple(part for part in parts if part.free.isdisjoint(state))
    inputs = [expr for store in stores for expr in (store.value, *store.target.indices)]
    if len(parts) != len(provided) + 1 or any(not expr.free.isdisjoint(state) for expr in inputs):
        return None
    (test,) = (part for part in parts if part not in provided)
    after = parts.index(test) + 1
    passed = _checks(x for part in parts[:after] for x in always_evaluated(part))
    if not _checks(x for part in (*parts[after:], *inputs) for x in loads(part)) <= passed:
        return None  # the best so far decides whether a bad index is met
    tied = isinstance(test, Op) and test.op == "or"
    match test.operands[0] if tied else test:
        case Op("lt" | "le" as op, sides):
            for key in stores:
                if {key.target, key.value} == set(sides):
                    ordered = [key, *(store for store in stores if store is not key)]
                    cells, values = tuple(s.target for s in ordered), tuple(s.value for s in ordered)
                    ranked = cells[1:] and cells[1].dtype.is_integer
                    for ties in ("lt", "gt") if tied and ranked else () if tied else ("",):
                        found = Selection(sides[0] == key.value, op == "lt", ties, cells, values, provided)
                        if not tied or found.condition(cells, values) == test:
                            return found
    return None

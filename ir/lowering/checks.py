"""Testing on the device the indices that could not be proved."""

from dataclasses import dataclass, field, replace

from ..analysis.accesses import operand_paths
from ..build import guarded, negate, select, within, zero
from ..nodes import ONE, ZERO, Body, Buffer, Const, Expr, Load, Stmt, Store
from ..plan import Atomic
from ..printer import show
from ..types import I32
from ..walk import expressions, is_static, loads, map_own, transform, with_operands


@dataclass
class Faults:
    flag: Buffer = field(default_factory=lambda: Buffer("error", I32, (ONE,), "global"))
    messages: dict[object, str] = field(default_factory=dict)

    def report(self, load: Load) -> Stmt:
        span = load.span
        place = f"{span.file}:{span.line}:{span.column}: " if span else ""
        what = span.text[span.column - 1 :][: span.width] if span else show(load)
        self.messages.setdefault(span or load, f"{place}an index in {what} is out of bounds")
        return Atomic(self.flag[ZERO], "max", Const(list(self.messages).index(span or load) + 1, I32))


def expand_checks(body: Body, faults: Faults) -> Body:
    def statement(stmt: Stmt) -> Body:
        tests: list[Stmt] = []

        def test(load: Load, conditions: tuple[Expr, ...]) -> Expr:
            valid = within(load.indices, load.buffer.shape)
            tests.extend(guarded([*conditions, negate(valid)], (faults.report(load),)))
            return valid

        def operands(expr: Expr, conditions: tuple[Expr, ...]) -> Expr:
            done: dict[Expr, Expr] = {}
            for operand, extra in operand_paths(expr):
                taken = tuple(safe(condition, None) for condition in extra)
                done[operand] = safe(operand, conditions + taken)
            return with_operands(expr, tuple(done[operand] for operand in expr.operands))

        def safe(expr: Expr, conditions: tuple[Expr, ...] | None) -> Expr:
            if is_static(expr):
                return expr
            quiet = len(tests)
            expr = operands(expr, conditions or ())
            if isinstance(expr, Load) and expr.checked:
                expr = select(test(expr, conditions or ()), replace(expr, checked=False), zero(expr.dtype))
            if conditions is None:  # a condition was tested where it stands
                del tests[quiet:]
            return expr

        own = (*expressions(stmt), *([stmt.target] if isinstance(stmt, Store | Atomic) else []))
        if not any(load.checked for expr in own for load in loads(expr)):
            return (stmt,)
        if not isinstance(stmt, Store | Atomic):
            stmt = map_own(stmt, lambda expr: safe(expr, ()))
            return (*tests, stmt)
        target = operands(stmt.target, ())
        assert isinstance(target, Load)
        value = safe(stmt.value, ())
        valid = [test(target, ())] if target.checked else []
        stmt = replace(stmt, target=replace(target, checked=False), value=value)
        return (*dict.fromkeys(tests), *guarded(valid, (stmt,)))

    return transform(body, statement)

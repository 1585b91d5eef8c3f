"""Testing on the device the indices that could not be proved."""

from dataclasses import dataclass, field, replace

from ..analysis.accesses import operand_paths
from ..build import all_of, guarded, negate, select, variable, within, zero
from ..nodes import ONE, ZERO, Body, Buffer, Const, Expr, If, Load, Stmt, Store
from ..plan import Atomic
from ..printer import show
from ..types import I32
from ..walk import expressions, is_static, loads, map_own, transform, with_operands, writes


@dataclass
class Faults:
    flag: Buffer = field(default_factory=lambda: Buffer("error", I32, (ONE,), "global"))
    messages: dict[object, str] = field(default_factory=dict)

    def code(self, load: Load) -> Expr:
        span = load.span
        place = f"{span.file}:{span.line}:{span.column}: " if span else ""
        what = span.text[span.column - 1 :][: span.width] if span else show(load)
        self.messages.setdefault(span or load, f"{place}an index in {what} is out of bounds")
        return Const(list(self.messages).index(span or load) + 1, I32)


def expand_checks(body: Body, faults: Faults, deferred: bool) -> Body:
    """With `deferred` a thread reports once, at its end, which leaves no branch between its loads."""
    seen, start = variable("fault", zero(I32))

    def statement(stmt: Stmt) -> Body:
        tests: list[Stmt] = []

        def test(load: Load, conditions: tuple[Expr, ...]) -> Expr:
            valid = within(load.indices, load.buffer.shape)
            failed, code = all_of([*conditions, negate(valid)]), faults.code(load)
            noted = Store(seen[()], select(failed, code, seen[()]))
            tests.append(noted if deferred else If(failed, (Atomic(faults.flag[ZERO], "max", code),)))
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

    body = transform(body, statement)
    if seen not in writes(body):
        return body
    return (*start, *body, If(seen[()] > 0, (Atomic(faults.flag[ZERO], "max", seen[()]),)))

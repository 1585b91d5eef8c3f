"""Testing on the device the indices that could not be proved."""

from dataclasses import dataclass, field, replace
from functools import partial

from ..analysis.accesses import always_evaluated, has_checks, operand_paths, placed
from ..build import all_of, guarded, negate, select, variable, within, zero
from ..directives.bind import TILES
from ..facts import extent_of
from ..nodes import ONE, TRUE, ZERO, Body, Buffer, Const, Expr, For, If, Load, Stmt, Store
from ..plan import Atomic
from ..printer import show
from ..types import I32
from ..walk import (
    breaks,
    declared,
    expressions,
    is_static,
    loads,
    loops,
    map_bodies,
    map_own,
    replace_expressions,
    with_operands,
    writes,
)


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


def _hoisted(body: Body) -> Body:
    """Makes ahead of a register tile the checked reads that all its cells have in common."""

    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For) and _is_tile(stmt):
            changing = {*writes((stmt,)), *declared((stmt,)), *(loop.var for loop in loops((stmt,)))}
            stores = (s for s, path in placed((stmt,)) if isinstance(s, Store | Atomic) and all(map(_is_tile, path)))
            found = (x for s in stores for e in (*s.target.indices, s.value) for x in always_evaluated(e))
            common = [x for x in found if isinstance(x, Load) and x.checked and x.free.isdisjoint(changing)]
            made = {load: variable(f"{load.buffer.name}_read", load) for load in common}
            result += (line for _, lines in made.values() for line in lines)
            (stmt,) = replace_expressions((stmt,), {load: buffer[()] for load, (buffer, _) in made.items()})
        result.append(map_bodies(stmt, _hoisted))
    return tuple(result)


def _is_tile(step: object) -> bool:
    return isinstance(step, For) and step.kind in TILES and bool(extent_of(step)) and not breaks(step.body)


def _takes_names(stmt: Stmt) -> bool:
    """A loop's bounds and a condition stay whole, and a read that goes straight to a variable has its name."""
    named = isinstance(stmt, Store) and not stmt.target.indices and isinstance(stmt.value, Load)
    return isinstance(stmt, Store | Atomic) and not named


def expand_checks(body: Body, faults: Faults, deferred: bool) -> Body:
    """With `deferred` a thread reports once, at its end, which leaves no branch between its loads."""
    if not has_checks(body):
        return body
    seen, start = variable("fault", zero(I32))

    def visit(stmts: Body, naming: bool) -> Body:
        """Within a vector loop, a named index would hide that the lanes share it."""
        result: list[Stmt] = []
        for stmt in stmts:
            inner = naming and not (isinstance(stmt, For) and stmt.kind == "vectorize")
            result += statement(map_bodies(stmt, partial(visit, naming=inner)), naming and _takes_names(stmt))
        return tuple(result)

    def statement(stmt: Stmt, naming: bool) -> Body:
        tests: list[Stmt] = []
        names: dict[Expr, Expr] = {}

        def named(name: str, value: Expr) -> Expr:
            """Each load is then made once, and not under the next one's condition."""
            if value not in names:
                buffer, declaration = variable(name, value)
                names[value] = buffer[()]
                tests.extend(declaration)
            return names[value]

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
            expr = operands(expr, (TRUE,) if conditions is None else conditions)
            if isinstance(expr, Load) and expr.checked:
                value = select(test(expr, conditions or ()), replace(expr, checked=False), zero(expr.dtype))
                expr = named(f"{expr.buffer.name}_read", value) if naming and conditions == () else value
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

    body = visit(_hoisted(body), deferred)
    if seen not in writes(body):
        return body
    return (*start, *body, If(seen[()] > 0, (Atomic(faults.flag[ZERO], "max", seen[()]),)))

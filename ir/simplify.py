"""Simplifying index arithmetic, conditions and statements with what is known where they stand."""

from dataclasses import replace
from math import gcd

from .build import all_of, any_of, conjuncts, constant, flat_index, negate, within
from .evaluate import evaluate
from .facts import Facts, extent_of
from .linear import Linear, linear
from .nodes import FALSE, TRUE, ZERO, Alloc, Body, Buffer, Const, Expr, For, If, Load, Op, Stmt, Store, Var, While
from .plan import Atomic
from .types import I64
from .walk import (
    breaks,
    declared,
    expressions,
    is_static,
    loads,
    loops,
    map_bodies,
    map_own,
    rebuffer,
    statements,
    substitute_in,
    transform,
    with_operands,
)

SUMS = ("add", "sub", "mul", "neg")


def simplify(expr: Expr, facts: Facts) -> Expr:
    if not expr.operands:
        return expr
    if (found := facts.simplified.get(expr)) is None:
        found = facts.simplified[expr] = _simplify(expr, facts)
    return found


def holds(condition: Expr, facts: Facts) -> bool:
    assumed = {part for step in facts.path if isinstance(step, Expr) and is_static(step) for part in conjuncts(step)}
    return all(part in assumed or simplify(part, facts) == TRUE for part in conjuncts(condition))


def _simplify(expr: Expr, facts: Facts) -> Expr:
    match expr:
        case Op(op) if op in SUMS and expr.dtype == I64:
            return _rejoin(_sum(expr, facts), facts).expr
        case Op("select", (condition, yes, no)):
            condition = simplify(condition, facts)
            if isinstance(condition, Const):
                return simplify(yes if condition.value else no, facts)
            return with_operands(expr, (condition, simplify(yes, facts.assuming(condition)), simplify(no, facts)))
        case Op("and"):
            parts = [part for whole in conjuncts(expr) for part in conjuncts(simplify(whole, facts))]
            return FALSE if FALSE in parts else all_of(dict.fromkeys(parts))
        case Op("or", args):
            parts = [simplify(arg, facts) for arg in args]
            return TRUE if TRUE in parts else any_of(parts)
    expr = with_operands(expr, tuple(simplify(operand, facts) for operand in expr.operands))
    if isinstance(expr, Load) and expr.checked and all(map(is_static, expr.indices)):
        expr = replace(expr, checked=not holds(within(expr.indices, expr.buffer.shape), facts))
    if isinstance(expr, Load) and expr.buffer.values and not expr.dtype.is_float:
        return _looked_up(expr)
    if not isinstance(expr, Op) or expr.dtype.lanes > 1:
        return expr
    opaque = expr.op == "block_id" or expr.op.startswith("@")
    if all(isinstance(arg, Const) for arg in expr.args) and not expr.args[-1].dtype.is_float and not opaque:
        return Const(evaluate(expr, {}), expr.dtype)
    if expr.op == "not":
        return negate(expr.args[0])
    if len(expr.args) != 2 or expr.args[0].dtype != I64 or any(map(facts.may_wrap, expr.args)):
        return expr
    a, b = map(linear, expr.args)
    match expr.op:
        case "floordiv" | "mod" if not b.terms and b.const > 0:
            return divide(a, b.const, facts)[expr.op == "mod"].expr
        case "shl" if not b.terms and 0 <= b.const <= 24 and is_static(expr):
            return (a * (1 << b.const)).expr
        case "min" | "max":
            for low, high in ((a, b), (b, a)):
                if facts.nonnegative(high - low):
                    return (low if expr.op == "min" else high).expr
        case "lt" | "le" | "eq" | "ne":
            margins = facts.margins(negate(expr) if expr.op == "ne" else expr)
            if all(map(facts.nonnegative, margins)):
                return FALSE if expr.op == "ne" else TRUE
            if any(facts.nonnegative(margin * -1 - 1) for margin in margins):
                return TRUE if expr.op == "ne" else FALSE
    return expr


def _looked_up(load: Load) -> Expr:
    """An element of a table, if its indices are constants."""
    fixed = all(isinstance(index, Const) for index in load.indices) and load.dtype.lanes == 1
    if not (fixed and evaluate(within(load.indices, load.buffer.shape), {})):
        return load
    return Const(load.buffer.values[int(evaluate(flat_index(load.indices, load.buffer.shape), {}))], load.dtype)


def _sum(expr: Expr, facts: Facts) -> Linear:
    total = form = linear(expr)
    for atom, coefficient in form.terms.items():
        if isinstance(atom, Op) and atom.op == "mul":
            new = linear(simplify(atom.args[0], facts)) * linear(simplify(atom.args[1], facts))
        elif (simple := simplify(atom, facts)) is not atom:
            new = linear(simple)
        else:
            continue
        total += (new - Linear({atom: 1})) * coefficient
    return total


def _rejoin(form: Linear, facts: Facts) -> Linear:
    """Turns `a // b * b + a % b` back into `a`."""
    for atom, coefficient in form.terms.items():
        if isinstance(atom, Op) and atom.op == "mod" and facts.nonnegative(linear(atom.args[1]) - 1):
            a, b = atom.args
            whole = linear(simplify(a // b, facts)) * linear(b) * coefficient
            if whole.terms and whole.terms.items() <= form.terms.items():
                return _rejoin(form - whole + (linear(a) - Linear({atom: 1})) * coefficient, facts)
    return form


def divide(form: Linear, divisor: int, facts: Facts) -> tuple[Linear, Linear]:
    """The quotient and the remainder."""
    whole = form.where(lambda _, c: c % divisor == 0) + form.const // divisor * divisor
    rest, quotient = form - whole, whole.divided(divisor)
    low, high = facts.lowest(rest), -facts.lowest(rest * -1)
    if high - low < divisor and low // divisor == high // divisor:
        carry = int(low // divisor)
        return quotient + carry, rest - carry * divisor
    for step in sorted({gcd(c, divisor) for c in rest.terms.values()} - {1}, reverse=True):
        coarse = Linear({a: c for a, c in rest.terms.items() if c % step == 0}, rest.const // step * step)
        fine = rest - coarse
        if facts.lowest(fine) >= 0 and facts.lowest(fine * -1) > -step:
            upper, lower = divide(coarse.divided(step), divisor // step, facts)
            return quotient + upper, lower * step + fine
    inner = rest.expr
    if isinstance(inner, Op) and inner.op == "floordiv" and (first := constant(inner.args[1]) or 0) > 0:
        return quotient + linear(inner.args[0] // (first * divisor)), linear(inner % divisor)
    return quotient + linear(inner // divisor), linear(inner % divisor)


def simplify_body(body: Body, facts: Facts, unwrap: bool = True, kept: tuple[str, ...] = ()) -> Body:
    """Also drops what cannot run and, if `unwrap`, replaces loops of one iteration by their bodies.

    Loops of the `kept` kinds stay.
    """
    return tuple(new for stmt in body for new in _simplify_statement(stmt, facts, unwrap, kept))


def _simplify_statement(stmt: Stmt, facts: Facts, unwrap: bool, kept: tuple[str, ...]) -> Body:
    stmt = map_own(stmt, lambda expr: simplify(expr, facts))
    match stmt:
        case Store(Load(indices=()) as variable, value) if value == variable:
            return ()
        case For():
            extent = extent_of(stmt)
            if unwrap and extent == 1 and stmt.kind not in kept and not breaks(stmt.body):
                return simplify_body(substitute_in(own_buffers(stmt.body), {stmt.var: stmt.start}), facts, True, kept)
            inner = () if unwrap and extent == 0 else simplify_body(stmt.body, facts.inside(stmt), unwrap, kept)
            return (replace(stmt, body=inner),) if inner or not unwrap else ()
        case While():
            return (replace(stmt, body=simplify_body(stmt.body, facts.along([stmt]), unwrap, kept)),)
        case If(Const(value), yes, no) if unwrap:
            return simplify_body(own_buffers(yes if value else no), facts, True, kept)
        case If(condition, yes, no):
            yes = simplify_body(yes, facts.assuming(condition), unwrap, kept)
            no = no and simplify_body(no, facts.assuming(negate(condition)), unwrap, kept)
            if not no and len(yes) == 1 and isinstance(yes[0], If) and not yes[0].orelse:
                return (If(all_of([condition, yes[0].condition]), yes[0].body),)
            return (If(condition, yes, no),) if yes else (If(negate(condition), no),) if no else ()
    return (stmt,)


def own_buffers(body: Body) -> Body:
    """Gives a body that joins its parent new variables, since a copy of it may join too."""
    return rebuffer(body, {s.buffer: replace(s.buffer) for s in body if isinstance(s, Alloc)})


def renew_buffers(body: Body) -> Body:
    """Gives every declaration, at any depth, a buffer of its own."""
    return own_buffers(tuple(map_bodies(stmt, renew_buffers) for stmt in body))


def renew(body: Body) -> Body:
    """A copy of a body with loop variables and buffers of its own."""
    fresh = {loop.var: Var(loop.var.name) for loop in loops(body)}
    body = substitute_in(renew_buffers(body), fresh)
    return transform(body, lambda s: (replace(s, var=fresh[s.var], shown=None) if isinstance(s, For) else s,))


def without(body: Body, buffers: set[Buffer]) -> Body:
    """Drops these buffers' declarations, the stores to them, and the control flow that this empties."""

    def visit(stmt: Stmt) -> Body:
        match stmt:
            case Alloc(buffer) | Store(Load(buffer)) | Atomic(Load(buffer)) if buffer in buffers:
                return ()
            case If(body=(), orelse=()) | For(body=()):
                return ()
        return (stmt,)

    return transform(body, visit)


def remove_dead(body: Body) -> Body:
    """Drops variables and scratch that nothing needs. A checked access stays: it may have to fail."""
    while True:
        dead = declared(body)
        for stmt in statements(body):
            used = {symbol for expr in expressions(stmt) for symbol in expr.free}
            if isinstance(stmt, Store) and not _may_fail(stmt):
                used.discard(stmt.target.buffer)
            elif isinstance(stmt, Store | Atomic):
                used.add(stmt.target.buffer)
            dead -= used
        if not dead:
            return body
        body = without(body, dead)


def _may_fail(store: Store) -> bool:
    return any(load.checked for expr in (store.target, store.value) for load in loads(expr))


def from_zero(loop: For, facts: Facts) -> For:
    """The same loop, counting from zero."""
    if loop.start == ZERO:
        return loop
    body = substitute_in(loop.body, {loop.var: loop.var + loop.start})
    return replace(loop, start=ZERO, stop=simplify(loop.stop - loop.start, facts), body=body, shown=None)


def flat_form(load: Load, facts: Facts) -> Linear:
    """The position of an element in its buffer."""
    form = Linear({})
    for index, extent in zip(load.indices, load.buffer.shape, strict=True):
        form = form * linear(extent) + linear(simplify(index, facts))
    return _rejoin(form, facts)

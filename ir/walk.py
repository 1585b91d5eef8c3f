"""Reading and rebuilding the tree."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from .nodes import Alloc, Body, Break, Buffer, Expr, For, If, Load, Op, Stmt, Store, Var, While
from .plan import Atomic, Launch, Let


def bodies(stmt: Stmt) -> tuple[Body, ...]:
    if isinstance(stmt, For | While):
        return (stmt.body,)
    return (stmt.body, stmt.orelse) if isinstance(stmt, If) else ()


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """What the statement itself evaluates. The element that it writes is not among them."""
    match stmt:
        case Store() | Atomic():
            return (*stmt.target.indices, stmt.value)
        case For():
            return stmt.start, stmt.stop
        case If():
            return (stmt.condition,)
        case Let():
            return (stmt.value,)
        case Launch():
            return (*stmt.grid, *stmt.arguments)
    return ()


def statements(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement at any depth, in the order written."""
    for stmt in body:
        yield stmt
        for inner in bodies(stmt):
            yield from statements(inner)


class Summary(NamedTuple):
    """Of a statement and all that is inside it."""

    reads: frozenset[Var | Buffer]
    writes: frozenset[Buffer]
    declared: frozenset[Buffer]
    loops: tuple[For, ...]  # without the statement itself
    statements: int
    nodes: int
    depth: int


def summary(stmt: Stmt) -> Summary:
    """Worked out once for each statement, so that a pass pays only for what it changes."""
    found: Summary | None = vars(stmt).get("summary")
    if found is None:
        body = [inner for part in bodies(stmt) for inner in part]
        parts, own = [summary(inner) for inner in body], expressions(stmt)
        found = vars(stmt)["summary"] = Summary(
            frozenset().union(*[expr.free for expr in own], *[part.reads for part in parts]),
            frozenset([stmt.target.buffer] if isinstance(stmt, Store | Atomic) else writes(body)),
            frozenset([stmt.buffer] if isinstance(stmt, Alloc) else declared(body)),
            tuple(loops(body)),
            1 + sum([part.statements for part in parts]),
            1 + sum([expr.size for expr in own]) + sum([part.nodes for part in parts]),
            max([part.depth + 1 for part in parts], default=0),
        )
    return found


def loops(body: Iterable[Stmt]) -> Iterator[For]:
    for stmt in body:
        if isinstance(stmt, For):
            yield stmt
        if isinstance(stmt, For | While | If):
            yield from summary(stmt).loops


def subexpressions(expr: Expr) -> Iterator[Expr]:
    stack = [expr]
    while stack:
        yield (top := stack.pop())
        stack += top.operands[::-1]


def evaluated(body: Iterable[Stmt]) -> Iterator[Expr]:
    """Every part of every expression, at any depth."""
    return (part for stmt in statements(body) for expr in expressions(stmt) for part in subexpressions(expr))


def loads(expr: Expr) -> Iterator[Load]:
    return (e for e in subexpressions(expr) if isinstance(e, Load))


def is_static(expr: Expr) -> bool:
    """Whether the value depends on no memory."""
    return not any(isinstance(symbol, Buffer) for symbol in expr.free)


def reads(body: Iterable[Stmt]) -> set[Var | Buffer]:
    return {symbol for stmt in body for symbol in summary(stmt).reads}


def writes(body: Iterable[Stmt]) -> set[Buffer]:
    return {buffer for stmt in body for buffer in summary(stmt).writes}


def uses(body: Body) -> set[Var | Buffer]:
    return reads(body) | writes(body)


def declared(body: Iterable[Stmt]) -> set[Buffer]:
    return {buffer for stmt in body for buffer in summary(stmt).declared}


def by_name(buffers: Iterable[Buffer]) -> list[Buffer]:
    """An order that is the same in every process, as that of a set is not."""
    return sorted(buffers, key=lambda buffer: buffer.name)


def breaks(body: Body) -> bool:
    """Whether the body can leave the loop around it."""
    return any(isinstance(s, Break) or (isinstance(s, If) and breaks(s.body + s.orelse)) for s in body)


def ends_soon(body: Body) -> bool:
    """Whether no data can make a body run long, so that it may run where the source would not have."""
    counted = all(is_static(loop.stop - loop.start) for loop in loops(body))
    return counted and not any(isinstance(stmt, While) for stmt in statements(body))


def with_operands(expr: Expr, operands: tuple[Expr, ...]) -> Expr:
    if all(new is old for new, old in zip(operands, expr.operands, strict=True)):
        return expr
    if isinstance(expr, Load):
        return Load(expr.buffer, operands, expr.dtype, expr.span, expr.checked)
    assert isinstance(expr, Op)
    return Op(expr.op, operands, expr.dtype, expr.exact)


def rewrite(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Applies `change` to every node, operands first."""
    return change(with_operands(expr, tuple(rewrite(operand, change) for operand in expr.operands)))


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    if expr.free.isdisjoint(values):
        return expr
    if isinstance(expr, Var):
        return values[expr]
    return with_operands(expr, tuple(substitute(operand, values) for operand in expr.operands))


def map_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    if isinstance(stmt, For | While):
        return replace(stmt, body=change(stmt.body))
    return If(stmt.condition, change(stmt.body), change(stmt.orelse)) if isinstance(stmt, If) else stmt


def map_own(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """Changes the expressions of one statement, the element that it writes included."""
    match stmt:
        case Store() | Atomic():
            target = change(stmt.target)
            assert isinstance(target, Load)
            return replace(stmt, target=target, value=change(stmt.value))
        case For():
            return replace(stmt, start=change(stmt.start), stop=change(stmt.stop))
        case If():
            return If(change(stmt.condition), stmt.body, stmt.orelse)
        case Let():
            return Let(stmt.var, change(stmt.value))
    return stmt


def map_expressions(body: Body, change: Callable[[Expr], Expr]) -> Body:
    return tuple(map_bodies(map_own(stmt, change), lambda inner: map_expressions(inner, change)) for stmt in body)


def replace_expressions(body: Body, new: Mapping[Expr, Expr]) -> Body:
    return map_expressions(body, lambda expr: rewrite(expr, lambda node: new.get(node, node))) if new else body


def transform(body: Body, change: Callable[[Stmt], Body]) -> Body:
    """Replaces every statement, innermost first, by any number of statements."""
    return tuple(new for stmt in body for new in change(map_bodies(stmt, lambda inner: transform(inner, change))))


def replace_statement(body: Body, old: Stmt, new: Body) -> Body:
    return tuple(
        made
        for s in body
        for made in (new if s is old else (map_bodies(s, lambda part: replace_statement(part, old, new)),))
    )


def substitute_in(body: Body, values: Mapping[Var, Expr]) -> Body:
    return map_expressions(body, lambda expr: substitute(expr, values))


def replace_loads(expr: Expr, buffers: Collection[Buffer], change: Callable[[Load], Expr]) -> Expr:
    if not any(symbol in buffers for symbol in expr.free):
        return expr
    expr = with_operands(expr, tuple(replace_loads(operand, buffers, change) for operand in expr.operands))
    return change(expr) if isinstance(expr, Load) and expr.buffer in buffers else expr


def redirect(body: Body, buffers: Collection[Buffer], change: Callable[[Load], Expr]) -> Body:
    """Replaces every access to `buffers`, reads and writes alike."""
    return map_expressions(body, lambda expr: replace_loads(expr, buffers, change)) if buffers else body


def rebuffer(body: Body, buffers: Mapping[Buffer, Buffer]) -> Body:
    """Replaces buffers by others of the same rank, in declarations too."""
    if not buffers:
        return body
    return transform(
        redirect(body, buffers, lambda load: replace(load, buffer=buffers[load.buffer])),
        lambda s: (replace(s, buffer=buffers.get(s.buffer, s.buffer)) if isinstance(s, Alloc) else s,),
    )

"""Control flow: what a block assigns, and the removal of jumps that the IR does not have."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tkc.ir.errors import Span
from tkc.ir.nodes import FALSE, TRUE, Alloc, Body, Break, Buffer, Const, Expr, If, Load, Stmt, Store
from tkc.ir.types import BOOL
from tkc.ir.walk import map_bodies, statements

from .syntax import Node
from .values import negate


def targets(stmt: Node) -> Iterator[Node]:
    """The names and elements that one statement assigns."""
    written = {"assign": stmt.children[:-1], "augment": stmt.children[:1], "declare": stmt.children[:1]}
    for target in written.get(stmt.kind, ()):
        yield from target.children if target.kind == "tuple" else [target]


def nested(block: Node) -> Iterator[Node]:
    """The statements of a block, at any depth."""
    for stmt in block.children:
        yield stmt
        for inner in stmt.all("block"):
            yield from nested(inner)


def assigned(block: Node) -> set[str]:
    return {target.text for stmt in nested(block) for target in targets(stmt) if target.kind == "name"}


def certain(stmt: Node) -> set[str] | None:
    """The variables that every way through a statement or block assigns, or None if none reaches its end."""
    if stmt.kind in ("break", "continue", "return"):
        return None
    if stmt.kind == "block":
        each = [certain(inner) for inner in stmt.children]
        return None if None in each else {name for names in each for name in names or ()}
    if stmt.kind == "if" and len(stmt.children) % 2:
        reached = [names for block in stmt.all("block") if (names := certain(block)) is not None]
        return set.intersection(*reached) if reached else None
    if stmt.kind == "while" and stmt.children[0].text in ("True", "1") and not _breaks(stmt.children[1]):
        return None
    if stmt.find("list") or any(len(annotation.children) > 1 for annotation in stmt.all("annotation")):
        return set()  # a tensor
    return {target.text for target in targets(stmt) if target.kind == "name"}


def _breaks(block: Node) -> bool:
    return any(s.kind == "break" or (s.kind == "if" and any(map(_breaks, s.all("block")))) for s in block.children)


def branch(condition: Expr, body: Body, orelse: Body = ()) -> Body:
    if isinstance(condition, Const):
        return body if condition.value else orelse
    return (If(negate(condition), orelse),) if orelse and not body else (If(condition, body, orelse),)


@dataclass(frozen=True, eq=False)
class Jump(Stmt):
    """Stands for a `continue`, a `return` or the `break` of a whole grid until `land` removes it."""

    flag: str
    span: Span


def land(body: Body, jump: Jump) -> Body:
    """Makes `jump` skip to the end of `body`: by nesting what follows it or, failing that, with a flag."""
    flag = Load(Buffer(jump.flag, BOOL), (), BOOL, jump.span)
    flagged = False

    def visit(body: Body, looping: bool, last: bool) -> Body:
        """`looping`: inside a loop that the jump leaves. `last`: nothing after this body needs skipping."""
        nonlocal flagged
        done: list[Stmt] = []
        for n, stmt in enumerate(body):
            if stmt is jump:
                flagged |= not last
                return (*done, *[Store(flag, TRUE)] * (not last), *[Break()] * looping)
            if not any(inner is jump for inner in statements([stmt])):
                done.append(stmt)
                continue
            rest, is_loop = body[n + 1 :], not isinstance(stmt, If)
            if looping:
                done.append(map_bodies(stmt, partial(visit, looping=True, last=last and not is_loop)))
                done += [If(flag, (Break(),))] * is_loop
            elif isinstance(stmt, If) and (not rest or _leaves(stmt.body) or _leaves(stmt.orelse)):
                sides = (side if _leaves(side) else side + rest for side in (stmt.body, stmt.orelse))
                return (*done, *branch(stmt.condition, *[visit(side, False, last) for side in sides]))
            else:
                done.append(map_bodies(stmt, partial(visit, looping=is_loop, last=last and not rest)))
                return (*done, *(branch(negate(flag), visit(rest, False, last)) if rest else ()))
        return tuple(done)

    body = visit(body, False, True)
    return (Alloc(flag.buffer, span=jump.span), Store(flag, FALSE), *body) if flagged else body


def _leaves(body: Body) -> bool:
    return any(
        isinstance(stmt, Jump | Break) or (isinstance(stmt, If) and _leaves(stmt.body) and _leaves(stmt.orelse))
        for stmt in body
    )

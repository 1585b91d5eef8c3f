"""Gathering the loops that are bound to blocks into perfect nests, each of which becomes one launch."""

from dataclasses import replace
from functools import partial
from itertools import takewhile

from ..analysis.accesses import map_loops
from ..build import guarded, negate
from ..directives.bind import is_block, is_thread
from ..directives.distribute import Piece, distribute
from ..directives.reorder import lift, sink, sink_all
from ..facts import Facts
from ..nodes import Alloc, Body, Expr, For, If, Stmt
from ..walk import breaks, expressions, is_static, loops, statements, transform, writes


def has_blocks(*body: Stmt) -> bool:
    return any(map(is_block, loops(body)))


def threads_inside_blocks(body: Body, facts: Facts) -> Body:
    return sink_all(body, facts, is_thread, is_block)


def conditions_inside_blocks(body: Body) -> Body:
    """A condition on data that only chooses launches is tested by their blocks, so the host need not wait."""

    def inside(stmt: Stmt, condition: Expr) -> Body:
        if isinstance(stmt, For) and is_block(stmt):
            return (
                replace(
                    stmt, body=under(stmt.body, condition) if has_blocks(*stmt.body) else (If(condition, stmt.body),)
                ),
            )
        return (stmt,) if isinstance(stmt, Alloc) else (If(condition, (stmt,)),)

    def under(stmts: Body, condition: Expr) -> Body:
        return tuple(new for stmt in stmts for new in inside(stmt, condition))

    def change(stmt: Stmt) -> Body:
        if not isinstance(stmt, If) or is_static(stmt.condition) or not has_blocks(stmt) or breaks((stmt,)):
            return (stmt,)
        around = (s for s in statements(stmt.body + stmt.orelse) if has_blocks(s))
        if not all(isinstance(s, For) and is_block(s) and all(map(is_static, expressions(s))) for s in around):
            return (stmt,)
        if not stmt.condition.free.isdisjoint(writes([stmt])):
            return (stmt,)
        return under(stmt.body, stmt.condition) + under(stmt.orelse, negate(stmt.condition))

    return transform(body, change)


def gather_blocks(body: Body, facts: Facts) -> Body:
    """Afterwards the body of a block loop is one block loop, or holds none. `block.x` is innermost."""

    def outermost(loop: For, here: Facts) -> Body:
        def later(other: For) -> bool:
            return other.kind > loop.kind if is_block(other) else has_blocks(other)

        return map_loops(sink(loop, here, later), here, lambda other: other.var is loop.var, perfect)

    def perfect(loop: For, here: Facts) -> Body:
        if not has_blocks(*loop.body):
            return (loop,)
        result, pieces = distribute(loop, here, is_block)
        for piece in pieces:
            if piece.alone is None:
                result += (piece.loop,)
            else:
                outside, inner, rest = lift(piece, here)
                rest = map_loops(rest, here.along([loop, inner]), partial(leans_on, loop), partial(boxed, loop))
                result += guarded(outside, (replace(piece.loop, body=(replace(inner, body=rest),)),))
        return result

    def leans_on(outer: For, loop: For) -> bool:
        return is_block(loop) and outer.var in loop.start.free | loop.stop.free

    def boxed(outer: For, loop: For, here: Facts) -> Body:
        _, box, rest = lift(Piece(outer, loop), facts.along(takewhile(lambda step: step is not outer, here.path)))
        return (replace(box, body=rest),)

    def nested(loop: For) -> bool:
        return is_block(loop) and has_blocks(*loop.body)

    while (gathered := map_loops(body, facts, nested, outermost)) != body:
        body = gathered
    return body

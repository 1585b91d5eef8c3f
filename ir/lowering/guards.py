"""Moving guards out of the loops that they do not depend on, and into the bounds of those that they do."""

from dataclasses import replace

from ..analysis.accesses import map_inside
from ..build import conjuncts, guarded, maximum, minimum
from ..facts import Facts, extent_of
from ..linear import linear
from ..nodes import ZERO, Alloc, Body, Const, Expr, For, If, Op, Stmt, Store
from ..simplify import divide, renew_buffers, simplify
from ..walk import declared, expressions, is_static, replace_expressions, statements, subexpressions, substitute, writes
from .collectives import communicates


def hoist_guards(body: Body, facts: Facts) -> Body:
    """Moves a guard that is the whole body of a loop out of it, or into its bounds."""
    result: list[Stmt] = []
    for stmt in body:
        stmt = map_inside(stmt, facts, hoist_guards)
        if isinstance(stmt, For) and stmt.kind == "vectorize":
            stmt = _same_for_all_lanes(stmt, facts)
        if isinstance(stmt, For):
            stmt = replace(stmt, body=_around_its_inputs(stmt))
        match stmt:
            case For(var, body=(If(condition, yes, no),)) if is_static(condition) and var not in condition.free:
                both = (replace(stmt, body=yes),), renew_buffers((replace(stmt, body=no),)) if no else ()
                result.append(If(condition, *both) if not no or stmt.kind == "vectorize" else stmt)
            case For(var, body=(If(condition, yes, ()),)):
                outside, inside = [], []
                for part in conjuncts(condition):
                    if is_static(part) and var not in part.free:
                        outside.append(part)
                    elif shorter := _shortened(stmt, part, facts):
                        stmt = shorter
                    else:
                        inside.append(part)
                result += guarded(outside, (replace(stmt, body=guarded(inside, yes)),))
            case For(var, body=(*start, If(condition, yes, ())), kind="unroll" | "vthread") if (
                is_static(condition) and var not in condition.free and _only_constants(start)
            ):  # a branch in each iteration would keep one's loads from starting beside another's
                both = (replace(stmt, body=(*start, *yes)),), renew_buffers((replace(stmt, body=tuple(start)),))
                result.append(If(condition, *both))
            case _:
                result.append(stmt)
    return tuple(result)


def _around_its_inputs(loop: For) -> Body:
    """A guard that does not change in a loop also takes in the copies before it, if nothing else needs those."""
    match loop.body:
        case (*start, If(condition, yes, ())) if start and is_static(condition) and loop.var not in condition.free:
            copies = all(isinstance(stmt, Alloc | For | Store) for stmt in statements(start))
            if copies and writes(start) <= declared(start) and not communicates(replace(loop, body=tuple(start))):
                return (If(condition, (*start, *yes)),)
    return loop.body


def _only_constants(body: list[Stmt]) -> bool:
    return all(isinstance(s, For) or (isinstance(s, Store) and isinstance(s.value, Const)) for s in statements(body))


def _shortened(loop: For, test: Expr, facts: Facts) -> For | None:
    margins = facts.inside(loop).margins(test) if is_static(test) and loop.kind == "serial" else []
    if len(margins) != 1 or (stride := margins[0].stride(loop.var)) is None or stride.terms or not stride.const:
        return None
    limit = divide(margins[0] - linear(loop.var) * stride.const, abs(stride.const), facts)[0]
    if stride.const < 0:
        return replace(loop, stop=simplify(minimum(loop.stop, (limit + 1).expr), facts))
    return replace(loop, start=simplify(maximum(loop.start, (limit * -1).expr), facts))


def _same_for_all_lanes(loop: For, facts: Facts) -> For:
    """Frees of the lane the guards that cannot cut a vector in two, and turns their selects into branches."""
    inside, lane = facts.inside(loop), loop.var
    same: dict[Expr, Expr] = {}
    for test in (test for stmt in statements(loop.body) for test in static_tests(stmt) if lane in test.free):
        if (
            len(margins := inside.margins(test)) == 1
            and lane not in divide(margins[0], extent_of(loop) or 1, inside)[0].expr.free
        ):
            same[test] = simplify(substitute(test, {lane: ZERO}), facts)
    match replace_expressions(loop.body, same):
        case (Store(target, Op("select", (condition, yes, no))),) if (
            is_static(condition) and lane not in condition.free
        ):
            return replace(loop, body=(If(condition, (Store(target, yes),), (Store(target, no),)),))
        case body:
            return replace(loop, body=body)


def static_tests(stmt: Stmt) -> list[Expr]:
    """The parts of its own condition, and of those of its selects, that read no memory."""
    selects = (
        node.args[0]
        for e in expressions(stmt)
        for node in subexpressions(e)
        if isinstance(node, Op) and node.op == "select"
    )
    return [
        part
        for test in (*([stmt.condition] if isinstance(stmt, If) else []), *selects)
        for part in conjuncts(test)
        if is_static(part)
    ]

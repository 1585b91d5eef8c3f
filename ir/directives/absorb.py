"""`absorb`: the variables that are set just before a loop are worked out inside it."""

from collections.abc import Collection

from ..analysis.accesses import map_inside
from ..facts import Facts
from ..nodes import Alloc, Body, Buffer, Expr, For, Store, Var
from ..walk import loads, redirect, replace_loads, writes

LARGEST = 80  # nodes in a variable's value


def prelude(body: Body) -> dict[Buffer, Expr] | None:
    """The value of each variable, if a body only sets some, once each, before a statement that leaves them."""
    values: dict[Buffer, Expr] = {}
    own = {stmt.buffer for stmt in body if isinstance(stmt, Alloc) and not stmt.buffer.shape}
    for stmt in (stmt for stmt in body[:-1] if not (isinstance(stmt, Alloc) and stmt.buffer in own)):
        if not isinstance(stmt, Store) or stmt.target.buffer not in own - values.keys():
            return None
        value = replace_loads(stmt.value, values, lambda load: values[load.buffer])
        if value.size > LARGEST or not value.free.isdisjoint(writes(body)) or any(x.checked for x in loads(value)):
            return None
        values[stmt.target.buffer] = value
    whole = values and own == values.keys() and own.isdisjoint(writes(body[-1:]))
    return values if whole else None


def inlined(body: Body) -> Body:
    """The last statement with the values of its prelude, or the body as it is if it has none."""
    values = prelude(body)
    return redirect(body[-1:], values, lambda load: values[load.buffer]) if values else body


def absorb(body: Body, facts: Facts, chosen: Collection[Var]) -> Body:
    body = tuple(map_inside(stmt, facts, lambda inner, here: absorb(inner, here, chosen)) for stmt in body)
    return inlined(body) if body and isinstance(last := body[-1], For) and last.var in chosen else body

"""Working out an index that is assigned more than once: under conditions, or step by step as loops go on."""

from contextlib import suppress
from dataclasses import replace

from ..build import maximum, select
from ..facts import Facts
from ..linear import linear
from ..nodes import ZERO, Alloc, Body, Buffer, Expr, For, If, Stmt, Store, Var
from ..simplify import simplify
from ..types import I64
from ..walk import breaks, is_static, map_expressions, replace_loads, statements, substitute_in, writes
from .accesses import map_inside

LARGEST = 64  # nodes in a value


class _Unknown(Exception):
    """A variable's value depends on data, or has no closed form."""


def solve_indices(body: Body, facts: Facts) -> Body:
    """`i = x - 1; if i < 0: i = 0` becomes a conditional, and `at += N` in a loop a multiple of its variable."""
    body = tuple(map_inside(stmt, facts, solve_indices) for stmt in body)
    for alloc in [s for s in body if isinstance(s, Alloc) and s.buffer.dtype == I64 and not s.buffer.shape]:
        if sum(isinstance(s, Store) and s.target.buffer is alloc.buffer for s in statements(body)) > 1:
            with suppress(_Unknown):
                body, _ = _follow(tuple(s for s in body if s is not alloc), alloc.buffer, ZERO, facts)
    return body


def _follow(body: Body, index: Buffer, value: Expr, facts: Facts) -> tuple[Body, Expr]:
    """The body without a variable, and the value that it leaves there, given the one that it finds."""
    result: list[Stmt] = []

    def known(expr: Expr) -> Expr:
        return replace_loads(expr, {index}, lambda _: value)

    for stmt in body:
        if index not in writes([stmt]):
            result += map_expressions((stmt,), known)
            continue
        match stmt:
            case Store(_, new):
                value = known(new)
            case If(condition, yes, no):
                condition = known(condition)
                (yes, a), (no, b) = (_follow(branch, index, value, facts) for branch in (yes, no))
                result += [If(condition, yes, no)] * bool(yes or no)
                value = select(condition, a, b)
            case For() as loop if not breaks(loop.body):
                entry = Var("entry")
                inner, leaving = _follow(loop.body, index, entry, facts.inside(loop))
                step = (linear(leaving) - linear(entry)).expr
                if not step.free.isdisjoint({entry, loop.var}):
                    raise _Unknown
                start = linear(value + step * (loop.var - loop.start)).expr
                result.append(replace(loop, body=substitute_in(inner, {entry: start})))
                value = simplify(value + step * maximum(loop.stop - loop.start, 0), facts)
            case _:
                raise _Unknown
        if not is_static(value) or value.size > LARGEST:
            raise _Unknown
    return tuple(result), value

"""`merge`: two loops in a row become one, and the scratch that passes between them shrinks to one iteration's share."""

from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

from ..analysis.accesses import accesses_to, map_inside
from ..analysis.dependence import conflicts
from ..facts import Facts
from ..linear import linear
from ..nodes import Alloc, Body, For, Var
from ..walk import breaks, expressions, is_static, redirect, substitute_in, uses
from .refusal import Dependence, Refusal


def merge(body: Body, facts: Facts, first: Collection[Var], second: Collection[Var]) -> Body:
    """Only declarations may stand between the two."""
    work = [n for n, stmt in enumerate(body) if not isinstance(stmt, Alloc)]
    for n, m in pairwise(work):
        a, b = body[n], body[m]
        if isinstance(a, For) and isinstance(b, For) and a.var in first and b.var in second:
            before, loop, after = body[:n] + body[n + 1 : m], _joined(a, b, facts), body[m + 1 :]
            for alloc in (stmt for stmt in before if isinstance(stmt, Alloc)):
                if alloc.buffer not in uses(before + after) and (inside := _shrunk(loop, alloc)):
                    before, loop = tuple(stmt for stmt in before if stmt is not alloc), inside
            return (*before, loop, *after)
    return tuple(map_inside(stmt, facts, lambda inner, here: merge(inner, here, first, second)) for stmt in body)


def _joined(a: For, b: For, facts: Facts) -> For:
    alike = all(is_static(x) and linear(x) == linear(y) for x, y in zip(expressions(a), expressions(b), strict=True))
    if not alike or a.kind != "serial" or b.kind != "serial" or breaks(a.body + b.body):
        raise Refusal("the loops must have one range, and neither may be bound or have a `break`")
    loop = replace(a, body=a.body + substitute_in(b.body, {b.var: a.var}), independent=False, promised=False)
    for conflict in conflicts(loop, facts, pairs=lambda x, y: x.position >= len(a.body) > y.position):
        raise Dependence(f"cannot merge {a.var.name} and {b.var.name}", conflict)
    return loop


def _shrunk(loop: For, alloc: Alloc) -> For | None:
    """The loop with a scratch tensor inside it, if each iteration has its own index along the first axis."""
    found = accesses_to(old := alloc.buffer, loop.body)
    if old.scope != "auto" or not found or any(a.load.checked or a.load.indices[:1] != (loop.var,) for a in found):
        return None
    new = replace(old, shape=old.shape[1:])
    body = redirect(loop.body, {old}, lambda load: replace(load, buffer=new, indices=load.indices[1:]))
    return replace(loop, body=(replace(alloc, buffer=new), *body))

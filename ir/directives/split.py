"""`split`: one loop becomes several."""

from collections.abc import Sequence
from math import prod

from ..build import ceil_div, flat_index, guarded
from ..facts import Facts
from ..linear import linear
from ..nodes import ZERO, Body, Const, Expr, For, Var
from ..simplify import simplify
from ..walk import breaks, substitute_in
from .refusal import Refusal


def split(loop: For, facts: Facts, names: Sequence[Var], extents: Sequence[int], kinds: Sequence[str] = ()) -> For:
    """`extents` are those of the inner loops. A guard stops the last tile where the loop stopped."""
    if breaks(loop.body):
        raise Refusal(f"cannot split {loop.var.name}: it has a `break`")
    if not kinds:
        keeper = 0 if loop.kind.startswith(("block", "parallel")) else len(extents)
        kinds = [loop.kind if n == keeper else "serial" for n in range(len(names))]
    count = simplify(loop.stop - loop.start, facts)
    stops: list[Expr] = [simplify(ceil_div(count, prod(extents)), facts), *map(Const, extents)]
    value = linear(flat_index(names, stops) + loop.start).expr
    body: Body = substitute_in(loop.body, {loop.var: value})
    if linear(count).alignment % prod(extents):
        body = guarded([value < loop.stop], body)
    for var, stop, kind in reversed(list(zip(names, stops, kinds, strict=True))):
        result = For(var, ZERO, stop, body, kind, loop.span, None, loop.independent, loop.promised)
        body = (result,)
    return result


def strip(loop: For, facts: Facts, extent: int, outer: str, inner: str) -> For:
    """Splits a loop in two of the given kinds. The inner one keeps its variable, and the directives that wait on it."""
    return split(loop, facts, [Var(f"{loop.var.name}_step"), loop.var], [extent], [outer, inner])

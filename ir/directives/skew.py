"""`skew`: two nested loops run diagonal by diagonal."""

from collections.abc import Collection
from dataclasses import replace

from ..analysis.accesses import among, map_loops
from ..facts import Facts
from ..linear import linear
from ..nodes import Body, For, Var
from ..simplify import simplify_body
from ..walk import loops, substitute_in
from .refusal import Refusal
from .reorder import sink


def skew(loop: For, facts: Facts, inner: Collection[Var], factor: int) -> Body:
    """The `inner` loop starts `factor` later in each iteration of `loop`, and then goes outside it."""
    shift = linear(loop.var - loop.start) * factor

    def shifted(other: For, here: Facts) -> Body:
        start, stop = ((linear(end) + shift).expr for end in (other.start, other.stop))
        if other.kind != "serial" or here.may_wrap(start) or here.may_wrap(stop):
            raise Refusal(f"cannot skew {other.var.name}: it is bound already, or its bounds could overflow")
        moved = replace(other, start=start, stop=stop, shown=None)
        body = substitute_in(other.body, {other.var: (linear(other.var) - shift).expr})
        return (replace(moved, body=simplify_body(body, here.inside(moved), unwrap=False)),)

    if not any(map(among(inner), loops(loop.body))):
        raise Refusal("the second loop must be inside the first")
    return sink(
        replace(loop, body=map_loops(loop.body, facts.inside(loop), among(inner), shifted)), facts, among(inner)
    )

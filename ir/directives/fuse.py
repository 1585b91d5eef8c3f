"""`fuse`: one loop for two nested ones."""

from collections.abc import Collection

from ..build import guarded, maximum
from ..facts import Facts
from ..linear import linear
from ..nodes import ZERO, Body, Expr, For, Var
from ..simplify import simplify
from ..walk import substitute_in
from .distribute import distribute
from .refusal import Refusal
from .reorder import lift


def fuse(loop: For, facts: Facts, inner: Collection[Var], fused: Var) -> Body:
    result, pieces = distribute(loop, facts, lambda other: other.var in inner)
    for piece in pieces:
        if piece.alone is None:
            result += (piece.loop,)
            continue
        outside, second, body = lift(piece, facts)
        if second.var not in inner:
            raise Refusal(f"{second.var.name} lies between the two loops", "reorder them first")
        rows, columns = _count(loop, facts), _count(second, facts)
        values = {loop.var: fused // columns + loop.start, second.var: fused % columns + second.start}
        body = substitute_in(body, {var: linear(value).expr for var, value in values.items()})
        both = loop.independent and second.independent
        kind = loop.kind if loop.kind != "serial" else second.kind
        promised = both and (loop.promised or second.promised)
        stop = simplify(rows * columns, facts)
        result += guarded(outside, (For(fused, ZERO, stop, body, kind, loop.span, None, both, promised),))
    return result


def _count(loop: For, facts: Facts) -> Expr:
    count = linear(simplify(loop.stop - loop.start, facts))
    plain = len(count.terms) + bool(count.const) <= 1 and facts.nonnegative(count)
    return count.expr if plain else maximum(count.expr, 0)

"""`split`: one loop becomes several. `pad` chooses where its tiles start."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ..analysis.accesses import accesses
from ..build import ceil_div, flat_index, guarded, minimum
from ..facts import Facts
from ..linear import linear
from ..nodes import ZERO, Body, Const, Expr, For, Op, Var
from ..simplify import simplify, simplify_body
from ..walk import breaks, is_static, substitute_in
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
    if loop.span and _divided(loop):
        inner = (For(var, ZERO, stop, ()) for var, stop in zip(names, stops, strict=True))
        body = simplify_body(body, facts.along(inner), unwrap=False)
    if linear(count).alignment % prod(extents):
        body = guarded([value < loop.stop], body)
    for var, stop, kind in reversed(list(zip(names, stops, kinds, strict=True))):
        result = For(var, ZERO, stop, body, kind, loop.span, None, loop.independent, loop.promised)
        body = (result,)
    return result


def _divided(loop: For) -> bool:
    """Whether an index divides the loop's variable, which a split may make plain."""
    atoms = (atom for access in accesses(loop.body) for index in access.load.indices for atom in linear(index).terms)
    return any(isinstance(a, Op) and a.op in ("floordiv", "mod") and a.args[0] is loop.var for a in atoms)


def pad(loop: For, count: int | None, facts: Facts) -> For:
    """Starts a loop early, with iterations that do nothing. Without a count it starts at zero, or below."""
    if loop.kind != "serial" or not is_static(loop.start):
        raise Refusal(f"cannot pad {loop.var.name}: it is bound already, or its start depends on data")
    start = simplify(minimum(loop.start, 0), facts) if count is None else (linear(loop.start) - count).expr
    return replace(loop, start=start, body=guarded([loop.start <= loop.var], loop.body))


def strip(loop: For, facts: Facts, extent: int, outer: str, inner: str) -> For:
    """Splits a loop in two of the given kinds. The inner one keeps its variable, and the directives that wait on it."""
    return split(loop, facts, [Var(f"{loop.var.name}_step"), loop.var], [extent], [outer, inner])

"""`reorder`, and the moving of one loop inward that it and the register tiles are made of."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ..analysis.accesses import among, map_loops, placed
from ..analysis.classes import commutes
from ..analysis.dependence import conflicts
from ..build import guarded, within
from ..facts import Facts, bounds, extreme, loops_on
from ..nodes import Body, Break, Buffer, Expr, For, Var, While
from ..simplify import holds, simplify
from ..walk import breaks, declared, is_static, loads, loops, statements, uses, writes
from .distribute import Piece, distribute
from .refusal import Dependence, Refusal


def reorder(body: Body, facts: Facts, order: Sequence[Collection[Var]]) -> Body:
    """Loops that lie between the named ones keep their places."""
    named = {var: n for n, group in enumerate(order) for var in group}
    chains = [[x.var for x in loops_on((*path, stmt))] for stmt, path in placed(body) if isinstance(stmt, For)]
    chain = max(chains, key=lambda found: len({named[var] for var in found if var in named}))
    places = [n for n, var in enumerate(chain) if var in named]
    if len(places) < 2:
        raise Refusal("these loops are not nested in one another")
    groups = list(order)
    if len(places) == len(order):
        for n in range(places[0], places[-1]):
            if n not in places:
                groups.insert(n - places[0], {chain[n]})
    for n in range(len(groups) - 1, 0, -1):
        body = sink_all(body, facts, among(groups[n]), among({var for group in groups[:n] for var in group}))
    return body


def sink_all(body: Body, facts: Facts, moving: Callable[[For], bool], past: Callable[[For], bool]) -> Body:
    return map_loops(
        body,
        facts,
        lambda loop: moving(loop) and any(map(past, loops(loop.body))),
        lambda loop, at: sink(loop, at, past),
    )


def sink(loop: For, facts: Facts, past: Callable[[For], bool], as_far_as_possible: bool = False) -> Body:
    """Moves a loop inward until no `past` loop is inside it."""
    if not any(map(past, loops(loop.body))):
        return (loop,)
    if common := _common_start(loop):
        return (*common, *sink(replace(loop, body=loop.body[len(common) :]), facts, past, as_far_as_possible))
    result, pieces = distribute(loop, facts, past)
    for piece in pieces:
        if piece.alone is None:
            result += (piece.loop,)
            continue
        try:
            outside, outer, inner = _interchange(piece, facts)
        except Refusal as refusal:
            if not as_far_as_possible or isinstance(refusal, Dependence):
                raise
            result += (piece.loop,)
            continue
        body = sink(inner, facts.along([*outside, outer]), past, as_far_as_possible)
        result += guarded(outside, (replace(outer, body=body),))
    return result


def _common_start(loop: For) -> Body:
    """The first statements of a body, if they end in a loop that works out the same variables in every iteration."""
    end = next((n + 1 for n, stmt in enumerate(loop.body) if isinstance(stmt, For)), len(loop.body))
    start, rest = loop.body[:end], loop.body[end:]
    own = declared(start)
    closed = all(symbol in own if isinstance(symbol, Buffer) else symbol is not loop.var for symbol in uses(start))
    plain = not any(isinstance(stmt, While | Break) for stmt in statements(start)) and not any(b.shape for b in own)
    return start if rest and closed and plain and own.isdisjoint(writes(rest)) else ()


def lift(piece: Piece, facts: Facts) -> tuple[list[Expr], For, Body]:
    """Frees the one loop in a piece from the piece's variable and guards.

    Gives the guards that can go outside both, that loop with bounds that cover every case, and the body of both.
    """
    loop, inner = piece.loop, piece.alone
    if not isinstance(inner, For) or breaks(inner.body):
        raise Refusal(f"cannot move {loop.var.name} into a loop that is a `while` or has a `break`")
    outside = [guard for guard in piece.guards if is_static(guard) and loop.var not in guard.free]
    guards = [guard for guard in piece.guards if guard not in outside]
    here = facts.along(outside)
    start, stop = (
        extreme(bound, [loop], upper, here.inside(loop))
        for upper, bound in zip((False, True), bounds(inner), strict=True)
    )
    read = [load for bound in bounds(inner) for load in loads(bound)]
    if (
        start is None
        or stop is None
        or any(
            loop.var in load.free
            or load.buffer in writes(loop.body)
            or not holds(within(load.indices, load.buffer.shape), here)
            for load in read
        )
    ):
        raise Refusal(f"the bounds of {inner.var.name} depend on data that {loop.var.name} chooses")
    guards += [inner.start <= inner.var] * (loop.var in inner.start.free)
    guards += [inner.var < inner.stop] * (loop.var in inner.stop.free)
    return outside, replace(inner, start=simplify(start, here), stop=simplify(stop, here)), guarded(guards, inner.body)


def _interchange(piece: Piece, facts: Facts) -> tuple[list[Expr], For, For]:
    loop = piece.loop
    outside, outer, body = lift(piece, facts)
    if not loop.independent:
        for conflict in conflicts(loop, facts, lambda buffer: not commutes(loop.body, buffer), backward=outer.var):
            raise Dependence(f"cannot move {loop.var.name} inside {outer.var.name}", conflict)
        outer = replace(outer, independent=False, promised=False)
    return outside, outer, replace(loop, body=body)

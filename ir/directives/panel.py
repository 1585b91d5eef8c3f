"""`panel`: a loop goes in panels, and the part of a triangle that a whole panel shares leaves the panel's order."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from ..analysis.accesses import map_loops, placed
from ..analysis.classes import commutes
from ..build import maximum, minimum
from ..facts import Facts, bounds, extreme
from ..linear import linear
from ..nodes import ZERO, Alloc, Body, Const, Expr, For, Stmt, Var, While
from ..simplify import holds, renew, simplify, simplify_body, without
from ..walk import breaks, declared, is_static, loops, replace_statement, substitute_in, writes
from .distribute import distribute
from .merge import merge
from .refusal import Refusal

MOST_CUTS = 3  # in turn, each of the parts that the one before it made


def panel(loop: For, facts: Facts, extent: int) -> Body:
    """The whole panels, and then the iterations that are left, as they were."""
    if not _is_plain(loop, facts):
        raise Refusal(f"{loop.var.name} has no panels: it must run in order and to its end, over a range of known size")
    count = simplify(maximum(loop.stop - loop.start, 0) // extent, facts)
    steps = For(Var(f"{loop.var.name}_step"), ZERO, count, (), span=loop.span)
    inside = facts.inside(steps)
    one = _rebased(_joined(loop, facts), loop.start + steps.var * extent, ZERO, Const(extent), inside)
    if len(parts := _parted(one, inside, MOST_CUTS)) == 1:
        raise Refusal(f"{loop.var.name} holds no loop with one end that follows it, and a part that can run separately")
    parts = map_loops(parts, inside, lambda _: True, lambda x, here: () if holds(x.stop <= x.start, here) else (x,))
    left = replace(loop, start=simplify(loop.start + count * extent, facts))
    return replace(steps, body=without(parts, set())), *renew((left,))


def _is_plain(loop: For, facts: Facts) -> bool:
    ends = all(is_static(end) and not facts.may_wrap(end) for end in bounds(loop))
    short = not facts.may_wrap(loop.stop - loop.start) or all(holds(end >= 0, facts) for end in bounds(loop))
    return ends and short and loop.kind == "serial" and not breaks(loop.body)


def _joined(loop: For, facts: Facts) -> For:
    """Merges inner loops that follow each other over one triangle, since their parts may need each other."""
    for a, b in pairwise(stmt for stmt in loop.body if not isinstance(stmt, Alloc)):
        if isinstance(a, For) and isinstance(b, For) and loop.var in (a.stop - a.start).free:
            with suppress(Refusal):
                return _joined(replace(loop, body=merge(loop.body, facts.inside(loop), {a.var}, {b.var})), facts)
    return loop


def _rebased(loop: For, base: Expr, start: Expr, stop: Expr, facts: Facts) -> For:
    """Part of a loop's range, counted from `base`."""
    part = replace(loop, start=simplify(start, facts), stop=simplify(stop, facts), shown=None)
    body = substitute_in(loop.body, {loop.var: base + loop.var})
    return replace(part, body=simplify_body(body, facts.inside(part), unwrap=False))


def _parted(one: Stmt, facts: Facts, cuts: int) -> Body:
    """A copy of a panel's loop for each part of its work that the dependences let run by itself."""
    for shared, body in _cuts(one, facts) if cuts and isinstance(one, For) else ():
        with suppress(Refusal):
            parts = (renew((part,))[0] if isinstance(part, For) else part for part in _lifted(body, shared, facts))
            return tuple(stmt for part in parts for stmt in _parted(part, facts, cuts - 1))
    return (one,)


def _cuts(one: For, facts: Facts) -> Iterator[tuple[Var, Body]]:
    """Ways to cut an inner loop in two, each with the loop over the range that all the panel's iterations have."""
    for inner, path in placed(one.body, (one,)):
        if not isinstance(inner, For) or any(isinstance(step, While) for step in path):
            continue
        here, (start, stop) = facts.along(path), bounds(inner)
        rising = one.var in start.free
        border = extreme(moving := start if rising else stop, [one], rising, here)
        triangle = rising != (one.var in stop.free) and abs(linear(moving).terms.get(one.var, 0)) == 1
        if not triangle or border is None or not _is_plain(inner, here):
            continue
        wider = border + (1 if rising else -1)  # so that the diagonal stays with the panel
        border = simplify(wider if linear(wider).const % linear(one.stop).const == 0 else border, here)
        shared = replace(inner, start=border) if rising else replace(inner, stop=border)
        if holds(shared.stop <= shared.start, here):
            continue
        base = border - one.stop if rising else border
        start, stop = (start, minimum(border, stop)) if rising else (maximum(border, start), stop)
        (own,) = renew((_rebased(inner, base, start - base, stop - base, here),))
        both = (own, shared) if rising else (shared, own)
        yield shared.var, replace_statement((one,), inner, both)
        if all(commutes(inner.body, buffer) for buffer in writes(inner.body) - declared(inner.body)):
            yield shared.var, replace_statement((one,), inner, both[::-1])


def _lifted(body: Body, shared: Var, facts: Facts) -> Body:
    """Gives the `shared` loop copies of its own of all the loops around it."""

    def apart(loop: For, here: Facts) -> Body:
        hoisted, pieces = distribute(loop, here, lambda other: other.var is shared)
        return (*hoisted, *(piece.loop for piece in pieces))

    return map_loops(body, facts, lambda loop: any(other.var is shared for other in loops(loop.body)), apart)

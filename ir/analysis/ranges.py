"""Giving loops ranges that tiles can work with: they neither slide along nor shrink at a border."""

from dataclasses import replace
from math import inf

from ..build import guarded, joined_by
from ..facts import Facts
from ..linear import linear
from ..nodes import ZERO, Body, Const, For, Op, Var
from ..simplify import from_zero
from ..walk import is_static, substitute, substitute_in
from .accesses import map_loops

LONGEST = 256  # iterations


def steady_ranges(body: Body, facts: Facts) -> Body:
    """`range(max(y - 1, 0), min(y + 2, H))` becomes three iterations, some of which may do nothing.

    `range(8 * g, 8 * g + 8)` becomes `range(8)`.
    """

    def change(loop: For, here: Facts) -> Body:
        if _slides(loop, here):
            authors = substitute(loop.shown or loop.var, {loop.var: loop.var + loop.start})
            return (replace(from_zero(loop, here), shown=authors),)
        starts, stops = joined_by("max", loop.start), joined_by("min", loop.stop)
        gaps = {(start, stop): linear(stop) - linear(start) for start in starts for stop in stops}
        fixed = {pair: gap.const for pair, gap in gaps.items() if not gap.terms and 0 < gap.const <= LONGEST}
        if len(gaps) < 2 or not fixed or any(not is_static(end) or here.may_wrap(end) for end in starts + stops):
            return (loop,)
        (first, last), extent = min(fixed.items(), key=lambda item: item[1])
        value = {loop.var: linear(loop.var + first).expr}
        tests = [start <= loop.var for start in starts if start != first]
        tests += [loop.var < stop for stop in stops if stop != last]
        inner = substitute_in(guarded(tests, loop.body), value)
        shown = loop.shown if first == ZERO else substitute(loop.shown or loop.var, value)
        return (replace(loop, start=ZERO, stop=Const(extent), body=inner, shown=shown),)

    return map_loops(body, facts, lambda loop: isinstance(loop.stop, Op) or isinstance(loop.start, Op), change)


def _slides(loop: For, facts: Facts) -> bool:
    extent, used = (linear(loop.stop) - linear(loop.start)).expr, loop.start.free | loop.stop.free
    moving = (loop.start.free - extent.free) & {outer.var for outer in facts.loops}
    ends = [abs(end) for symbol in used if isinstance(symbol, Var) for end in facts.interval(symbol)]
    return (
        bool(moving) and is_static(loop.start) and is_static(loop.stop) and not any(2**32 < end < inf for end in ends)
    )

"""Giving a loop whose range is cut off at a border a constant extent and a guard, which tiles can work with."""

from dataclasses import replace

from ..build import guarded
from ..facts import Facts
from ..linear import linear
from ..nodes import ZERO, Body, Const, Expr, For, Op
from ..walk import is_static, substitute, substitute_in
from .accesses import map_loops

LONGEST = 256  # iterations


def steady_ranges(body: Body, facts: Facts) -> Body:
    """`range(max(y - 1, 0), min(y + 2, H))` becomes three iterations, some of which may do nothing."""

    def change(loop: For, here: Facts) -> Body:
        starts, stops = _operands(loop.start, "max"), _operands(loop.stop, "min")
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


def _operands(expr: Expr, op: str) -> list[Expr]:
    if isinstance(expr, Op) and expr.op == op:
        return [part for arg in expr.args for part in _operands(arg, op)]
    return [expr]

"""Counting the turns of a `while` that steps, doubles or halves a variable, which makes that a plain index."""

from collections.abc import Callable
from math import inf

from ..build import ceil_div, constant, maximum, negate
from ..facts import Facts
from ..limits import LARGEST_FACTOR
from ..linear import linear
from ..nodes import ONE, ZERO, Alloc, Body, Break, Const, Expr, For, If, Load, Op, Stmt, Store, Var, While
from ..simplify import simplify, without
from ..types import I64
from ..walk import breaks, is_static, reads, redirect, writes
from .accesses import map_inside

LESS = ("lt", "le")
Turns = tuple[Var, Expr, Callable[[Expr], Expr]]  # a loop's variable and extent, and the value at the start of a turn


def count_turns(body: Body, facts: Facts) -> Body:
    """`h = 1; while h < N: ...; h *= 2` becomes a loop over `h_level`, in which `h` is `1 << h_level`."""
    result: Body = ()
    replaced = set()
    for stmt in body:
        if isinstance(stmt, While) and (counted := _counted(stmt, result, facts)):
            stmt, after = counted
            result += (map_inside(stmt, facts, count_turns), after)
            replaced.add(after.target.buffer)
        else:
            result += (map_inside(stmt, facts, count_turns),)
    unread = replaced & {s.buffer for s in result if isinstance(s, Alloc)} - reads(result)
    return without(result, unread) if unread else result


def _counted(loop: While, before: Body, facts: Facts) -> tuple[For, Store] | None:
    """The counted loop, and the store of the variable's last value."""
    match loop.body:
        case (If(leaving, (Break(),), ()), *rest) if isinstance(test := negate(leaving), Op) and test.op in LESS:
            low, high = test.args
        case _:
            return None
    rising = isinstance(low, Load)
    cell, limit = (low, high) if rising else (high, low)
    if not isinstance(cell, Load) or cell.indices or cell.dtype != I64 or not is_static(limit) or breaks(tuple(rest)):
        return None
    starts, steps = ([s for s in stmts if cell.buffer in writes([s])] for stmts in (before, rest))
    match starts[-1:], steps:
        case [Store(_, first)], [Store(_, step) as update] if is_static(first):
            end = limit + (1 if rising else -1) * (test.op == "le")  # the first value that fails the test
            counting = _stepping if linear(step).terms == {cell: 1} else _doubling
            found = counting(cell, step, first, simplify(end, facts), rising, facts)
        case _:
            return None
    if found is None:
        return None
    var, count, value = found

    def at(turn: Expr, stmts: list[Stmt]) -> Body:
        return redirect(tuple(stmts), {cell.buffer}, lambda _: value(turn))

    n = rest.index(update)
    counted = For(var, ZERO, count, at(var, rest[:n]) + at(var + 1, rest[n + 1 :]), span=loop.span)
    return counted, Store(cell, value(simplify(maximum(count, 0), facts)))


def _stepping(cell: Load, step: Expr, first: Expr, end: Expr, rising: bool, facts: Facts) -> Turns | None:
    by = linear(step).const
    size, gap = (by, end - first) if rising else (-by, first - end)
    if not 0 < size <= LARGEST_FACTOR or not all(_is_modest(x, facts) for x in (first, end)):
        return None
    count = simplify(ceil_div(gap, size), facts)
    return Var(cell.buffer.name), count, lambda turn: linear(turn * by + first).expr


def _doubling(cell: Load, step: Expr, first: Expr, end: Expr, rising: bool, facts: Facts) -> Turns | None:
    least, most = (constant(first), end - 1) if rising else (constant(simplify(end + 1, facts)), first)
    shift = "shl" if rising else "shr"
    others = (cell * 2, Const(2) * cell, cell + cell) if rising else (cell // 2,)
    if step not in (Op(shift, (cell, ONE), I64), *others) or not least or least < 1 or not _is_modest(most, facts):
        return None
    count = simplify(Const(64) - Op("clz", (maximum(most, 0) // least,), I64), facts)
    return Var(f"{cell.buffer.name}_level"), count, lambda turn: Op(shift, (first, turn), I64)


def _is_modest(value: Expr, facts: Facts) -> bool:
    """Whether a step past it cannot overflow."""
    return not facts.may_wrap(value) and not any(2**61 < abs(end) < inf for end in facts.interval(value))

"""Counting the turns of a `while` that doubles or halves a variable, which makes that an index like any other."""

from math import inf

from ..build import constant, maximum, negate
from ..facts import Facts
from ..nodes import ONE, ZERO, Alloc, Body, Break, Const, Expr, For, If, Load, Op, Stmt, Store, Var, While
from ..simplify import simplify, without
from ..types import I64
from ..walk import breaks, is_static, reads, redirect, writes
from .accesses import map_inside

LESS = ("lt", "le")


def count_doublings(body: Body, facts: Facts) -> Body:
    """`h = 1; while h < N: ...; h *= 2` becomes a loop over `h_level`, in which `h` is `1 << h_level`."""
    result: Body = ()
    replaced = set()
    for stmt in body:
        if isinstance(stmt, While) and (counted := _counted(stmt, result, facts)):
            stmt, after = counted
            result += (map_inside(stmt, facts, count_doublings), after)
            replaced.add(after.target.buffer)
        else:
            result += (map_inside(stmt, facts, count_doublings),)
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
            least = (constant(first) or 0) if rising else (constant(limit) or 0) + (test.op == "lt")
            most = limit - int(test.op == "lt") if rising else first
        case _:
            return None
    shift = "shl" if rising else "shr"
    if step not in (
        Op(shift, (cell, ONE), I64),
        *((cell * 2, Const(2) * cell, cell + cell) if rising else (cell // 2,)),
    ):
        return None
    if (
        least < 1
        or not (rising or isinstance(limit, Const))
        or facts.may_wrap(most)
        or 2**61 < facts.interval(most)[1] < inf
    ):
        return None
    level = Var(f"{cell.buffer.name}_level")
    count = simplify(Const(64) - Op("clz", (maximum(most, 0) // least,), I64), facts)

    def at(turn: Expr, stmts: list[Stmt]) -> Body:
        return redirect(tuple(stmts), {cell.buffer}, lambda _: Op(shift, (first, turn), I64))

    n = rest.index(update)
    counted = For(level, ZERO, count, at(level, rest[:n]) + at(level + 1, rest[n + 1 :]), span=loop.span)
    return counted, Store(cell, Op(shift, (first, count), I64))

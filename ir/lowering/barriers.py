"""Placing a barrier wherever two threads of a block may touch one element."""

from collections import Counter
from math import inf

from ..analysis.accesses import Access, accesses
from ..facts import extent_of
from ..linear import linear
from ..nodes import Body, Buffer, Const, Expr, For, If, Op, Stmt, Var, While
from ..plan import Atomic, Barrier
from ..walk import declared, is_static, map_bodies, substitute, writes
from .threads import Threads


def place_barriers(body: Body, threads: Threads) -> Body:
    common = {buffer for buffer in writes(body) if buffer.scope != "local"}

    def touched(stmts: Body) -> list[Access]:
        return accesses(stmts, common.__contains__)

    def needed(earlier: list[Access], later: list[Access], free: frozenset[str], step: dict[Var, Expr] | None) -> Body:
        """`step` relates the later iteration to the earlier one; None if they may be any distance apart."""
        scopes = {
            a.buffer.scope
            for a in earlier
            for b in later
            if a.buffer is b.buffer and (a.write or b.write) and not _both_atomic(a, b)
            if not _one_thread(a, b, free, threads) and (step is None or not _different_versions(a, b, step))
        }
        return (Barrier(fences_global=scopes != {"shared"}),) if scopes else ()

    def visit(stmts: Body, free: frozenset[str], pending: list[Access], loop: For | While | None = None) -> Body:
        result: list[Stmt] = []
        head: list[Access] | None = None  # what comes before the first barrier, and all that is global
        for stmt in stmts:
            own = touched((stmt,))
            if barrier := needed(pending, own, free, {}):
                result += barrier
                head = pending if head is None else head
                pending = [a for a in pending if a.buffer.scope != "shared" and barrier == (Barrier(),)]
            result.append(inside(stmt, free))
            pending = pending + own
            if head is not None:
                head += [access for access in own if access.buffer.scope != "shared"]
        if loop:
            reused = declared(stmts) if isinstance(loop, For) and loop.independent else common
            step = {loop.var: loop.var + 1} if isinstance(loop, For) and head is not None else None
            moving = _moving_on(touched(stmts), loop) if isinstance(loop, For) else set()
            result += needed(
                [a for a in pending if a.buffer in reused - moving], pending if head is None else head, free, step
            )
        return tuple(result)

    def inside(stmt: Stmt, free: frozenset[str]) -> Stmt:
        if not (left := free - threads.covered(stmt)) or not touched((stmt,)):
            return stmt
        tested = touched((If(stmt.condition, ()),)) if isinstance(stmt, If) else []
        repeats = stmt if isinstance(stmt, For | While) and left == free else None
        return map_bodies(stmt, lambda inner: visit(inner, left, tested, repeats))

    return visit(body, threads.axes, []) if threads.axes else body


def _moving_on(found: list[Access], loop: For) -> set[Buffer]:
    """The tensors in which no two iterations meet, as their one index has the loop's variable for a digit."""

    def is_digit(index: Expr, access: Access) -> bool:
        around = {each.var: each for each in (loop, *access.loops)}
        terms, reach = linear(index).depending_on(around).terms, 0.0
        for atom, step in sorted(terms.items(), key=lambda term: abs(term[1])):
            if not isinstance(atom, Var) or abs(step) <= reach:
                return False
            extent = extent_of(around[atom]) if around[atom].start.free.isdisjoint(around) else None
            reach += abs(step) * ((extent or inf) - 1)
        return loop.var in terms and is_static(index)

    counts = Counter(access.buffer for access in found)
    alone = (access for access in found if counts[access.buffer] == 1)
    return {a.buffer for a in alone if any(is_digit(index, a) for index in a.load.indices)}


def _both_atomic(a: Access, b: Access) -> bool:
    return isinstance(a.stmt, Atomic) and isinstance(b.stmt, Atomic) and a.write and b.write and a.stmt.op == b.stmt.op


def _one_thread(a: Access, b: Access, free: frozenset[str], threads: Threads) -> bool:
    for axis in free:
        first, second = (next((loop for loop in x.loops if axis in threads.covered(loop)), None) for x in (a, b))
        if not first or not second:
            return False
        owned = any(i is first.var and j is second.var for i, j in zip(a.load.indices, b.load.indices, strict=True))
        if not (extent_of(first) == extent_of(second) == 1 or (owned and first.kind == second.kind)):
            return False
    return True


def _different_versions(a: Access, b: Access, step: dict[Var, Expr]) -> bool:
    """Whether two accesses are to different turns of a rotating buffer."""
    inner = {loop.var for loop in a.loops + b.loops}
    if a.buffer.scope != "shared":
        return False
    for i, j in zip(a.load.indices, b.load.indices, strict=True):
        match i, substitute(j, step):
            case Op("mod", (x, Const(int(n)))), Op("mod", (y, Const(m))) if n == m > 0:
                gap = linear(x) - linear(y)
                if not gap.terms and gap.const % n and is_static(x) and x.free.isdisjoint(inner):
                    return True
    return False

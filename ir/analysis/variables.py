"""Seeing through variables, so that they hide no affine index and carry no false dependence."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from ..facts import Facts, size_of
from ..nodes import Alloc, Body, Buffer, Expr, For, Load, Op, Stmt, Store
from ..types import I64
from ..walk import (
    breaks,
    is_static,
    loads,
    map_bodies,
    map_own,
    reads,
    replace_loads,
    statements,
    subexpressions,
    uses,
    writes,
)
from .accesses import accesses_to, map_inside
from .dependence import conflicts
from .fills import is_scratch_of

LARGEST_FORWARDED = 64  # nodes
LARGEST_MOVED = 1024  # elements


def forward_variables(body: Body) -> Body:
    """Replaces a variable that is assigned once by its value, if that is an index or a read hoisted by hand."""
    stores = Counter(stmt.target.buffer for stmt in statements(body) if isinstance(stmt, Store))

    def visit(stmts: Body, values: dict[Buffer, Expr], top: bool) -> Body:
        values, here, result = dict(values), set(), list[Stmt]()
        for n, stmt in enumerate(stmts):
            if isinstance(stmt, Alloc) and not (stmt.zeroed and starts_read(stmt.buffer, stmts[n + 1 :])):
                here.add(stmt.buffer)
            stmt = map_own(stmt, lambda expr: replace_loads(expr, values, lambda load: values[load.buffer]))
            result.append(map_bodies(stmt, lambda inner: visit(inner, values, False)))
            if isinstance(stmt, Store) and (buffer := stmt.target.buffer) in here and not buffer.shape:
                small = is_static(stmt.value) and stmt.value.size <= LARGEST_FORWARDED
                small &= top or not buffer.dtype.is_float
                if stores[buffer] == 1 and (
                    small or _hoisted_read(stmt, stmts, stores) or _lasts(stmt, stmts[n + 1 :])
                ):
                    values[buffer] = stmt.value
                    result = [s for s in result[:-1] if not (isinstance(s, Alloc) and s.buffer is buffer)]
        return tuple(result)

    return visit(body, {}, True)


def starts_read(buffer: Buffer, rest: Body) -> bool:
    """Whether the first statement to use a buffer reads it, and so may see its zeros."""
    return buffer in reads(next(([stmt] for stmt in rest if buffer in uses((stmt,))), []))


def _lasts(store: Store, rest: Body) -> bool:
    """Whether a value is an index made of other variables, which stay as they are until it is last read."""
    value = store.value
    if value.dtype != I64 or value.size > LARGEST_FORWARDED or any(x.indices or x.dtype != I64 for x in loads(value)):
        return False
    last = max((n for n, stmt in enumerate(rest) if store.target.buffer in uses((stmt,))), default=0)
    return value.free.isdisjoint({store.target.buffer, *writes(rest[: last + 1])})


def _hoisted_read(store: Store, body: Body, written: Collection[Buffer]) -> bool:
    nodes = list(subexpressions(store.value))
    read = [node for node in nodes if isinstance(node, Load)]
    cheap = len(read) == 1 and all(node.op in ("add", "sub", "mul", "cast") for node in nodes if isinstance(node, Op))
    if not (cheap and read[0].indices) or read[0].buffer in written:
        return False
    found = accesses_to(store.target.buffer, body)  # one is made in every case, so a bad index is still met
    narrow = read[0].dtype.bits < 32 and len(nodes) - len(list(subexpressions(read[0]))) <= 1  # for a matrix unit
    return any((narrow or a.loops or isinstance(a.stmt, For)) and len(a.loops) == len(a.path) for a in found)


def privatise_variables(body: Body, facts: Facts) -> Body:
    """Moves a variable or small array into the one loop that uses it, if each iteration starts by writing it.

    A large array moves only if that makes the loop independent.
    """
    result = list(body)
    looped = uses(tuple(stmt for stmt in body if isinstance(stmt, For)))
    for alloc in (s for s in body if isinstance(s, Alloc) and s.buffer.scope == "auto" and s.buffer in looped):
        users = [stmt for stmt in result if alloc.buffer in uses((stmt,))]
        if users and isinstance(loop := users[-1], For) and all(_sets(stmt, alloc.buffer) for stmt in users[:-1]):
            moved, dropped = replace(loop, body=(alloc, *loop.body)), [alloc, *users[:-1]]
            small = 0 < (size_of(alloc.buffer.shape) or 0) <= LARGEST_MOVED
            if is_scratch_of(loop, alloc.buffer, facts) and (small or _in_the_way(loop, result, facts)):
                result = [moved if s is loop else s for s in result if not any(s is old for old in dropped)]
    return tuple(map_inside(stmt, facts, privatise_variables) for stmt in result)


def _in_the_way(loop: For, body: list[Stmt], facts: Facts) -> bool:
    """Whether a loop would be independent but for arrays that nothing else uses."""
    own = {s.buffer for s in body if isinstance(s, Alloc)} - uses(tuple(s for s in body if s is not loop))
    scratch = {buffer for buffer in own & writes(loop.body) if is_scratch_of(loop, buffer, facts)}
    return not breaks(loop.body) and not any(conflicts(loop, facts, lambda buffer: buffer not in scratch))


def _sets(stmt: Stmt, buffer: Buffer) -> bool:
    return (
        isinstance(stmt, Store) and stmt.target.buffer is buffer and not stmt.target.checked and is_static(stmt.value)
    )

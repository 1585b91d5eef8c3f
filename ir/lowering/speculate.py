"""Dropping the guards of a register tile's tail, where the cells beyond it are never read.

Past the end of a tile a thread then works on copies of valid data, and its inner loop has no branches.
"""

from collections import defaultdict
from dataclasses import replace

from ..analysis.accesses import Access, accesses, accesses_to, map_inside, placed
from ..build import conjuncts, guarded, maximum, minimum, within
from ..directives.bind import TILES
from ..facts import Facts, loops_on
from ..nodes import Alloc, Body, Buffer, Expr, For, If, Load, Stmt, Store, Var
from ..simplify import holds
from ..walk import declared, expressions, is_static, reads, replace_expressions, statements, substitute, writes


def speculate(body: Body, facts: Facts) -> Body:
    scopes = {s.buffer: {loop.var for loop in loops_on(path)} for s, path in placed(body) if isinstance(s, Alloc)}
    readers: dict[Buffer, list[tuple[Access, Facts]]] = defaultdict(list)
    for access in accesses(body, lambda buffer: buffer in scopes and bool(buffer.shape)):
        if not access.write:
            readers[access.buffer].append((access, facts.along(access.path)))
    changing = {buffer for buffer in writes(body) if buffer not in scopes and not _is_a_copy(buffer, body)}

    depth = len(facts.loops)  # the block's and the thread's own variables

    def unread(cell: Load, guard: Expr, around: list[For]) -> bool:
        """Whether nothing reads the cells for which `guard` is false."""
        inner = [loop.var for loop in around[depth:] if loop.var in guard.free and loop.var not in scopes[cell.buffer]]
        axes = {index: n for n, index in enumerate(cell.indices) if isinstance(index, Var)}
        return (
            bool(inner)
            and all(var in axes for var in inner)
            and all(
                holds(substitute(guard, {var: access.load.indices[axes[var]] for var in inner}), there)
                for access, there in readers[cell.buffer]
            )
        )

    def visit(stmts: Body, here: Facts) -> Body:
        result: list[Stmt] = []
        for stmt in stmts:
            result += relax(stmt, here) if isinstance(stmt, If) and not stmt.orelse else (stmt,)
        return tuple(map_inside(stmt, here, visit) for stmt in result)

    def relax(stmt: If, here: Facts) -> Body:
        inner = list(statements(stmt.body))
        cells = [s.target for s in inner if isinstance(s, Store) and s.target.buffer not in declared(stmt.body)]
        simple = all(
            isinstance(s, Store | Alloc | If) or (isinstance(s, For) and all(map(is_static, expressions(s))))
            for s in inner
        )
        if not cells or not simple or any(cell.buffer not in scopes for cell in cells):
            return (stmt,)
        around = here.loops
        tiles = {loop.var for loop in around if loop.kind in TILES}
        lanes = {loop.var for loop in around if loop.kind == "vectorize"}
        guards = static = [part for part in conjuncts(stmt.condition) if is_static(part)]
        work = guarded((part for part in conjuncts(stmt.condition) if not is_static(part)), stmt.body)
        for guard in static:
            if not guard.free.isdisjoint(tiles) and all(unread(c, guard, around) for c in cells):
                rest = [other for other in guards if other != guard]
                if (safe := _clamped(work, here.along(rest), lanes, changing)) is not None:
                    guards, work = rest, safe
        return (stmt,) if guards is static else guarded(guards, work)

    return visit(body, facts)


def _is_a_copy(buffer: Buffer, body: Body) -> bool:
    """Whether shared memory is only filled, so that no thread updates a cell while another strays onto it."""
    return buffer.scope == "shared" and all(
        all(map(is_static, access.guards)) and buffer not in reads([access.stmt])
        for access in accesses_to(buffer, body)
        if access.write
    )


def _always(condition: Expr, places: list[Facts]) -> bool:
    return all(holds(condition, here) for here in places)


def _clamped(body: Body, facts: Facts, lanes: set[Var], changing: set[Buffer]) -> Body | None:
    """The body with its reads kept in bounds, if that is cheap."""
    clamps: dict[Expr, Expr] = {}
    places: dict[Load, list[Facts]] = defaultdict(list)  # one read may stand under several conditions
    found = accesses(body)
    for access in found:
        places[access.load].append(facts.along(access.path))
    stored = {access.load for access in found if access.write}
    for load, here in places.items():
        indices = list(load.indices)
        if load.buffer in changing:
            return None
        for n, (index, extent) in enumerate(zip(load.indices, load.buffer.shape, strict=True)):
            if not _always(within([index], [extent]), here):
                cheap = is_static(index) and index.free.isdisjoint(lanes) and load.buffer.scope != "local"
                if load in stored or not cheap or not _always(extent > 0, here):
                    return None
                low = index if _always(index >= 0, here) else maximum(index, 0)
                indices[n] = minimum(low, extent - 1)
                clamps[load] = replace(load, indices=tuple(indices))
    return replace_expressions(body, clamps)

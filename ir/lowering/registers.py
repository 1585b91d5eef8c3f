"""Shaping a thread's innermost loops so that the driver's compiler keeps and shares values in registers."""

from dataclasses import replace
from functools import partial, reduce
from math import inf

from ..analysis.accesses import accesses, nest, placed
from ..facts import extent_of, size_of
from ..nodes import ZERO, Alloc, Body, Buffer, Expr, For, Load, Op, Stmt, Store, Var
from ..walk import (
    bodies,
    breaks,
    declared,
    is_static,
    map_bodies,
    map_own,
    replace_expressions,
    transform,
    with_operands,
)

LARGEST_ARRAY = 256  # elements
DEAR = ("div", "rough_div", "sqrt", "rough_sqrt", "rsqrt", "exp", "log", "pow", "sin", "cos")
MOST_COPIES = 256  # of the statements in a loop


def unroll_for_registers(body: Body) -> Body:
    """Unrolls the short loops that index a thread's small arrays."""

    def visit(stmt: Stmt) -> Body:
        if isinstance(stmt, For) and stmt.kind == "serial" and _copies(stmt) <= MOST_COPIES and not breaks(stmt.body):
            return (replace(stmt, kind="unroll") if _indexes_registers(stmt) else stmt,)
        return (stmt,)

    return transform(body, visit)


def roll_up(tile: Stmt) -> Body:
    """A long stretch that seldom runs is quicker to compile with only the unrolling that its registers need."""

    def visit(stmt: Stmt) -> Body:
        if isinstance(stmt, For) and stmt.kind == "unroll" and not _indexes_registers(stmt):
            return (replace(stmt, kind="serial"),)
        return (stmt,)

    return transform((tile,), visit) if MOST_COPIES < _copies(tile) < inf else (tile,)


def _copies(stmt: Stmt) -> float:
    times = 1 if not isinstance(stmt, For) or stmt.kind == "vectorize" else (extent_of(stmt) or inf)
    return times * sum(_copies(inner) for part in bodies(stmt) for inner in part) if bodies(stmt) else 1


def _indexes_registers(loop: For) -> bool:
    small = accesses(loop.body, lambda b: b.scope == "local" and 1 < (size_of(b.shape) or 0) <= LARGEST_ARRAY)
    return any(loop.var in access.load.free for access in small)


def regroup_sums(body: Body, tile: tuple[Var, ...] = (), everywhere: frozenset[object] = frozenset()) -> Body:
    """In a register tile, first adds up the terms of a float sum that the most cells have in common."""

    def rank(term: tuple[bool, Expr]) -> int:
        free = term[1].free
        return (
            len(tile)
            if not free.isdisjoint(everywhere)
            else max((n for n, var in enumerate(tile) if var in free), default=-1)
        )

    def expression(expr: Expr) -> Expr:
        if not expr.dtype.is_float:
            return expr
        terms = _terms(expr, True)
        if len(terms) < 3 or min(map(rank, terms)) >= len(tile) - 1 or (ordered := sorted(terms, key=rank)) == terms:
            return with_operands(expr, tuple(map(expression, expr.operands)))
        (positive, first), *rest = ((sign, expression(term)) for sign, term in ordered)
        first = first if positive else Op("neg", (first,), first.dtype)
        return reduce(lambda total, term: total + term[1] if term[0] else total - term[1], rest, first)

    result = []
    for stmt in body:
        inner, varying = tile, everywhere
        if isinstance(stmt, For) and stmt.kind in ("vthread", "vectorize"):
            inner, varying = (*tile, stmt.var), everywhere | declared(stmt.body)
        stmt = map_own(stmt, expression) if tile else stmt
        result.append(map_bodies(stmt, partial(regroup_sums, tile=inner, everywhere=varying)))
    return tuple(result)


def _terms(expr: Expr, positive: bool) -> list[tuple[bool, Expr]]:
    """The terms of a sum as it is written, left to right. A bracket on the right stays one term."""
    if isinstance(expr, Op) and expr.op in ("add", "sub"):
        return [*_terms(expr.args[0], positive), (positive == (expr.op == "add"), expr.args[1])]
    return [(positive, expr)]


def hoist_invariants(body: Body) -> Body:
    """Works out before a long loop the dear values that change at most from cell to cell of its register tile."""
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For) and stmt.kind == "serial" and (found := _invariants(stmt)):
            for value, (cell, around) in found.items():
                result += (Alloc(cell.buffer), *nest(around, (Store(cell, value),)))
            cells: dict[Expr, Expr] = {value: cell for value, (cell, _) in found.items()}
            (stmt,) = replace_expressions((stmt,), cells)
        result.append(map_bodies(stmt, hoist_invariants))
    return tuple(result)


def _invariants(loop: For) -> dict[Expr, tuple[Load, tuple[For, ...]]]:
    found: dict[Expr, tuple[Load, tuple[For, ...]]] = {}
    unfit: set[Expr] = set()
    for stmt, path in placed((loop,)):
        pending = [stmt.value] if isinstance(stmt, Store) else []
        while pending:
            value = pending.pop()
            if not (isinstance(value, Op) and value.op in DEAR and value.dtype.is_float and is_static(value)):
                pending += value.operands
                continue
            around = tuple(step for step in path if isinstance(step, For) and step.var in value.free)
            shape = tuple(step.stop for step in around)
            tiled = all(step.kind != "serial" and step.start == ZERO for step in around)
            if not (tiled and 0 < (size_of(shape) or 0) <= 64):
                unfit.add(value)
            elif value not in found:
                array = Buffer("steady", value.dtype, shape, "local")
                found[value] = array[tuple(step.var for step in around)], around
            elif found[value][0].buffer.shape != shape:
                unfit.add(value)
    return {value: place for value, place in found.items() if value not in unfit}

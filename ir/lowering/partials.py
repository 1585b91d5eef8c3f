"""Freeing concurrent loops of their reductions, scans and scatters, through private partials and a combine.

Afterwards a concurrent loop is independent, or is a *collective*: a loop over threads or lanes whose body
is an optional `before[t] = total`, then one merge of `partial[t]` into `total`.
"""

from collections import defaultdict
from dataclasses import replace

from ..analysis.accesses import Access, footprint, map_loops, nest, placed
from ..analysis.classes import ATOMIC, LoopClass, classify, commutes, reductions_of
from ..analysis.reductions import Reduction, Update, reduction_in
from ..build import digits, guarded, maximum, product, within
from ..directives.bind import is_block, is_thread, recheck
from ..directives.distribute import largest_extent
from ..directives.refusal import Refusal
from ..directives.split import strip
from ..facts import Facts, Path, extent_of, loops_on, size_of
from ..nodes import ZERO, Alloc, Body, Buffer, Expr, For, Load, Stmt, Store, Var
from ..plan import Atomic
from ..simplify import simplify_body
from ..target import Target
from ..walk import (
    declared,
    loops,
    map_bodies,
    redirect,
    replace_statement,
    statements,
    substitute_in,
    transform,
    writes,
)
from .scans import scan

COMBINING_THREADS = 256


def privatise(body: Body, facts: Facts, target: Target) -> Body:
    classes: dict[Var, LoopClass] = {}
    deferred: set[Var] = set()  # the scans whose inner loops have not been freed

    def pending(loop: For) -> bool:
        lanes = loop.kind == "vectorize" and target.kind == "cpu"
        return not loop.independent and (lanes or is_block(loop) or is_thread(loop))

    def record(loop: For, here: Facts) -> Body:
        var, found = Var(loop.var.name), classify(loop, here)
        if found.kind == "parallel":
            return (replace(loop, independent=True),)
        if loop.kind == "vectorize" and (found.scatters or found.kind == "ordered"):
            return (replace(loop, kind="unroll"),)
        if found.kind == "ordered":
            raise Refusal(f"cannot bind {loop.var.name}: {found.why}")
        inner = [other.var for other in loops(loop.body) if other.var in classes]
        if all(each.scans and not (each.reductions or each.scatters) for each in (found, *(classes[v] for v in inner))):
            for other in inner:  # these wait until the loop has been cut in two, as one half only needs their sums
                del classes[other]
            deferred.update([var] if inner else [])
        classes[var] = found
        return (replace(loop, var=var, body=substitute_in(loop.body, {loop.var: var})),)

    body = map_loops(transform(body, lambda stmt: (replace(stmt),)), facts, pending, record)  # no statement is shared
    while classes:
        var = next(iter(classes))  # the innermost
        copies = [(stmt, path) for stmt, path in placed(body) if isinstance(stmt, For) and stmt.var is var]
        loop, path = max(copies, key=lambda copy: pending(copy[0]))  # others clear or combine an inner loop's partials
        found = classes.pop(var)
        root = _root(loop, path, found)
        outside = path[: next((n for n, step in enumerate(path) if step is root), len(path))]
        body = replace_statement(body, root, _rewrite(root, loop, found, facts.along(outside), target, var in deferred))
        around = {step.var for step in outside if isinstance(step, For) and step.independent and not step.promised}
        body = recheck(body, facts, found.reductions | found.scans, lambda other: other.var in around)  # noqa: B023
        body = map_loops(body, facts, lambda other: other.var in around and pending(other), record)  # noqa: B023
    return body


def _root(loop: For, path: Path, found: LoopClass) -> For:
    """The outermost loop that partials can be kept across."""
    root = loop
    if is_block(loop) or found.scans or found.scatters:
        return root
    cells = [cell for buffer in found.reductions for cell in reductions_of(loop.body, buffer).cells]
    used = {symbol for cell in cells for index in cell.indices for symbol in index.free}
    for outer in (step for step in path[::-1] if not isinstance(step, Expr)):
        if not isinstance(outer, For) or is_block(outer) or not used.isdisjoint(writes(outer.body)):
            break
        tiled = outer.var in used and outer.kind != "serial" and extent_of(outer) is not None
        if not tiled and (outer.var in used or outer.kind not in ("serial", "unroll", "vthread")):
            break
        if any(b in declared(outer.body) or not commutes(outer.body, b) for b in found.reductions):
            break
        used |= {s for inner in loops(outer.body) if inner.var in used for s in inner.start.free | inner.stop.free}
        if not used.isdisjoint(writes(outer.body)) or (outer.var in used and not tiled):
            break
        root = outer
    return root


def _rewrite(root: For, loop: For, found: LoopClass, facts: Facts, target: Target, nested: bool) -> Body:
    atomic = found.scatters | {stmt.target.buffer for stmt in statements(loop.body) if isinstance(stmt, Atomic)}
    groups: dict[tuple[Load, ...], list[tuple[Reduction, Stmt]]] = defaultdict(list)
    changes: dict[int, Body] = {}
    for stmt in statements(loop.body):
        if (reduction := reduction_in(stmt)) and (buffer := reduction.cells[0].buffer) in found.reductions | atomic:
            exact = is_block(loop) and buffer.dtype.is_integer and buffer.dtype.bits == 32 and reduction.op in ATOMIC
            if buffer in atomic or exact:
                changes[id(stmt)] = (Atomic(reduction.cells[0], reduction.op, reduction.operands[0]),)
            else:
                groups[reduction.cells].append((reduction, stmt))
    paths = {id(stmt): path for stmt, path in placed((root,))}
    here = facts.along(paths[id(loop)])
    count = largest_extent(loop, here)
    before: Body = ()
    inside: Body = ()
    after: Body = ()
    for reduction, stmt in (member for members in groups.values() for member in members):
        path = paths[id(stmt)]
        cells = Access(reduction.cells[0], True, path, stmt, 0)
        apart = (x.var for x in paths[id(loop)] if isinstance(x, For) and x.kind == "vthread")  # each has its own
        indexing = frozenset[object](apart if isinstance(reduction, Update) and loop.kind == "vectorize" else ())
        visited = footprint(cells, indexing.union(*(cell.free for cell in reduction.cells)))
        axes = _storage_order(loops_on(visited))
        extents = [
            largest_extent(axis, facts.along(path[: [step is axis for step in path].index(True)])) for axis in axes
        ]
        places = [axis.var if axis.start == ZERO else axis.var - axis.start for axis in axes]
        shape, at = (
            ((*extents, count), (*places, loop.var))
            if loop.kind == "vectorize"
            else ((count, *extents), (loop.var, *places))
        )
        parts = [Buffer(f"{cell.buffer.name}_part", cell.dtype, shape)[at] for cell in reduction.cells]
        before += tuple(Alloc(part.buffer) for part in parts)
        clear = nest(_independent(visited), tuple(map(Store, parts, reduction.identity)))
        if (
            root is loop
            and isinstance(reduction, Update)
            and len(cells.loops) + len(cells.guards) == len(visited) + 1 >= len(path)
        ):
            changes[id(stmt)] = (Store(parts[0], reduction.operands[0]),)
        else:
            moved = dict(zip(reduction.cells, parts, strict=True))
            changes[id(stmt)] = redirect((stmt,), {cell.buffer for cell in moved}, moved.__getitem__)
            if root is loop:
                inside += clear
            else:
                before += (replace(loop, body=clear, independent=True),)
        after += _combine(loop, reduction, parts, visited, here, target)
    freed = replace(loop, body=inside + _changed(loop.body, changes), independent=True)

    def resolve(new: For) -> Body:
        return _across(new, here, target) if new.var is loop.var else privatise((new,), here.inside(loop), target)

    def inner(body: Body) -> Body:
        return privatise(body, here.inside(loop), target) if nested else body

    main = scan(freed, found.scans, count, here, target, resolve, inner) if found.scans else (freed,)
    return (*before, *replace_statement((root,), loop, main), *after)


def _changed(body: Body, changes: dict[int, Body]) -> Body:
    return tuple(
        new for s in body for new in changes.get(id(s)) or (map_bodies(s, lambda part: _changed(part, changes)),)
    )


def _independent(path: Path) -> Path:
    return tuple(replace(step, independent=True) if isinstance(step, For) else step for step in path)


def _combining(path: Path, reduction: Reduction) -> Path:
    """The loops of a combine, in order where two of their iterations may meet in one element."""
    cell = reduction.cells[0]

    def settled(loop: For) -> For:
        apart = loop.var in cell.indices or (loop.independent and loop.var in cell.free)  # not only by a guard
        return replace(loop, independent=apart, kind=loop.kind if apart else "serial")

    return tuple(settled(step) if isinstance(step, For) else step for step in path)


def _combine(loop: For, reduction: Reduction, parts: list[Load], visited: Path, facts: Facts, target: Target) -> Body:
    totals = [Buffer(f"{cell.buffer.name}_all", cell.dtype)[()] for cell in reduction.cells]
    merging = replace(loop, body=reduction.merge(totals, parts), independent=False)
    visited = _combining(visited, reduction)
    axes = _storage_order(loops_on(visited))
    free = all(
        axis.independent and axis.start == ZERO and axis.stop.free.isdisjoint(x.var for x in axes) for axis in axes
    )
    spread = is_block(loop) and target.kind == "gpu" and free and (size_of(axis.stop for axis in axes) or 1 << 20) >= 16
    if spread and (extent_of(loop) or 32) >= 32 and target.max_threads >= 256:
        across = privatise((strip(merging, facts, 8, "serial", "thread.y"),), facts, target)
    else:
        across = _across(merging, facts, target, spread or any(map(is_thread, axes)))
    setup = (*(Alloc(total.buffer) for total in totals), *map(Store, totals, reduction.identity))
    valid = [within(cell.indices, cell.buffer.shape) for cell in reduction.cells]
    body = guarded(valid, (*setup, *across, *reduction.merge(reduction.cells, totals)))
    if not spread:
        return nest(visited, body)
    cell, shape = Var("cell"), [maximum(axis.stop, 0) for axis in axes]
    places = dict(zip((axis.var for axis in axes), digits(cell, shape), strict=True))
    body = substitute_in(guarded((step for step in visited if isinstance(step, Expr)), body), places)
    cells = For(cell, ZERO, product(shape), body, independent=True)
    return simplify_body((strip(cells, facts, 32 if len(across) > 1 else 128, "block.x", "thread.x"),), facts)


def _storage_order(axes: list[For]) -> list[For]:
    """Neighbouring threads write neighbouring partials."""
    return sorted(axes, key=lambda axis: (axis.kind == "vectorize", is_thread(axis)))


def _across(merging: For, facts: Facts, target: Target, threaded: bool = False) -> Body:
    """A loop over the partials of blocks is shared among the threads of one block, if they are free."""
    if not is_block(merging):
        return (merging,)
    if target.kind == "cpu" or threaded or 0 < (extent_of(merging) or 0) <= 8:
        return (strip(merging, facts, 8, "serial", "unroll"),)
    lanes = min(COMBINING_THREADS, target.max_threads)
    return privatise((strip(merging, facts, lanes, "serial", "thread"),), facts, target)

"""Rewriting what a loop carries along, to show the loop to be a reduction, a scan or independent."""

from collections.abc import Collection
from dataclasses import replace

from ..build import binary, guarded, negate, variable, within
from ..facts import Facts
from ..linear import linear
from ..nodes import Alloc, Body, Buffer, Expr, For, If, Load, Op, Stmt, Store
from ..simplify import holds, remove_dead, renew_buffers
from ..walk import (
    breaks,
    by_name,
    declared,
    evaluated,
    is_static,
    loads,
    reads,
    rebuffer,
    redirect,
    replace_loads,
    replace_statement,
    rewrite,
    substitute,
    substitute_in,
    transform,
    with_operands,
    writes,
)
from .accesses import Access, accesses_to, has_checks, map_loops
from .classes import classify, needed_for
from .dependence import may_meet
from .reductions import Selection, reduction_in
from .variables import starts_read

LARGEST_REPEATED = 24  # nodes


def carry_in_variables(body: Body, facts: Facts) -> Body:
    def change(loop: For, here: Facts) -> Body:
        loop = replace(loop, body=transform(loop.body, lambda stmt: (_guarding(stmt, loop),)))
        for store in (
            s for s in loop.body if isinstance(s, Store) and s.target.indices and s.target.buffer in s.value.free
        ):
            found = accesses_to(store.target.buffer, loop.body)
            plain = (
                not store.target.checked and all(map(is_static, store.target.indices)) and store.target.dtype.bits >= 32
            )
            if plain and sum(access.write for access in found) == 1:
                carry = _running if loop.var in store.target.free else _summing
                if carried := carry(loop, here, store, found):
                    return carried
        leading = (_leading(loop, stmt) for stmt in loop.body if isinstance(stmt, If))
        return next(filter(None, leading), None) or _delaying(loop, here) or _extremes(loop, here)

    return map_loops(body, facts, lambda loop: loop.kind == "serial" and not breaks(loop.body), change)


def _guarding(stmt: Stmt, loop: For) -> Stmt:
    """`best = x if x > best else best` as an `if` statement."""
    match stmt:
        case Store(cell, Op("select", (test, yes, no))) if loop.var not in cell.free and not cell.checked:
            if cell in (yes, no):
                return If(test, (Store(cell, yes),)) if no == cell else If(negate(test), (Store(cell, no),))
    return stmt


def _summing(loop: For, facts: Facts, store: Store, found: list[Access]) -> Body | None:
    """`x[i] -= L[i, j] * x[j]` over `j`, where no `x[j]` is `x[i]`."""
    cell = store.target
    others = [access for access in found if access.load != cell]
    total, setup = variable(f"{cell.buffer.name}_total", cell)
    body = redirect(loop.body, {cell.buffer}, lambda load: total[()] if load == cell else load)
    if not others or not reduction_in(body[loop.body.index(store)]):
        return None
    written = next(access for access in found if access.write)
    if any(may_meet(written, access, facts.inside(loop), writes(loop.body)) for access in others):
        return None
    return _if_it_runs(loop, cell, facts, (*setup, replace(loop, body=body), Store(cell, total[()])))


def _running(loop: For, facts: Facts, store: Store, found: list[Access]) -> Body | None:
    """`y[i] = y[i - 1] + x[i]`."""
    cell, (read, *others) = store.target, [access for access in found if not access.write]
    before = [linear(substitute(index, {loop.var: loop.var - 1})) for index in cell.indices]
    if others or read.load.checked or len(read.path) or before != list(map(linear, read.load.indices)):
        return None
    first = cell.buffer[tuple(linear(substitute(index, {loop.var: loop.start})).expr for index in read.load.indices)]
    total, setup = variable(f"{cell.buffer.name}_total", first)
    update = Store(total[()], replace_loads(store.value, {cell.buffer}, lambda _: total[()]))
    if not reduction_in(update):
        return None
    body = replace_statement(loop.body, store, (update, Store(cell, total[()])))
    return _if_it_runs(loop, first, facts, (*setup, replace(loop, body=body)))


def _leading(loop: For, test: If) -> Body | None:
    """`if x[i] > x[best]: best = i`, which then keeps the best value too."""
    match test:
        case If(Op("lt" | "le", sides) as order, (Store(Load(best, ()), chosen) as store,), ()):
            old, new = sides if best in sides[0].free else sides[::-1]
            alone = sum(access.write for access in accesses_to(best, loop.body)) == 1
            changing = {loop.var, *writes(loop.body)} - {best} | declared(loop.body)
            steady = old.free.isdisjoint(changing)
            then = replace_loads(old, {best}, lambda _: chosen)
            indexes = any(load.indices and best in load.free for load in loads(old))
            if alone and steady and indexes and best not in new.free and _unchecked(then) == _unchecked(new):
                top, setup = variable(f"{best.name}_value", old)
                condition = with_operands(order, tuple(top[()] if side is old else side for side in sides))
                body = replace_statement(loop.body, test, (If(condition, (Store(top[()], new), store)),))
                return guarded([loop.start < loop.stop], (*setup, replace(loop, body=body)))
    return None


def _extremes(loop: For, facts: Facts) -> Body:
    """`if x > top[k]: top[k] = x` as a `max`, where only that can be a scatter or a scan."""

    def update(stmt: Stmt, buffers: Collection[Buffer]) -> Body:
        found = reduction_in(stmt) if isinstance(stmt, If) else None
        if not isinstance(found, Selection) or len(found.cells) > 1 or found.cells[0].buffer not in buffers:
            return (stmt,)
        (cell,), (key,) = found.cells, found.operands
        number = [key.equals(key)] * key.dtype.is_float
        return guarded([*found.provided, *number], (Store(cell, binary("min" if found.least else "max", cell, key)),))

    def updating(buffers: Collection[Buffer]) -> For:
        return replace(loop, body=transform(loop.body, lambda stmt: update(stmt, buffers)))

    changed = updating(writes(loop.body))
    if changed == loop or not classify(loop, facts).ordered or (freed := classify(changed, facts)).ordered:
        return (loop,)
    return (updating(freed.reductions | freed.scatters | freed.scans),)  # a plain clamp keeps the sign of its zero


def _delaying(loop: For, facts: Facts) -> Body | None:
    """`previous = x[i]`, which the next iteration can work out for itself."""
    copies, early, late = dict[Buffer, Buffer](), list[Stmt](), list[Stmt]()
    outside = writes(loop.body) - declared(loop.body)
    for carry in by_name(b for b in outside if not b.shape and starts_read(b, loop.body)):
        cut = needed_for(loop.body, {carry})
        nodes, straight = list(evaluated(cut)), all(isinstance(stmt, Alloc | Store) for stmt in cut)
        if straight and not has_checks(cut) and len(nodes) <= LARGEST_REPEATED and outside.isdisjoint(reads(cut)):
            copies[carry], setup = variable(carry.name, carry[()])
            before, last = (renew_buffers(substitute_in(cut, {loop.var: x - 1})) for x in (loop.var, loop.stop))
            early += (*setup, If(loop.start < loop.var, rebuffer(before, copies)))
            late += last
    if not copies or not is_static(loop.stop - loop.start):
        return None
    freed = replace(loop, body=remove_dead((*early, *rebuffer(loop.body, copies))))
    return None if classify(freed, facts).ordered else (freed, If(loop.start < loop.stop, tuple(late)))


def _unchecked(value: Expr) -> Expr:
    return rewrite(value, lambda node: replace(node, checked=False) if isinstance(node, Load) else node)


def _if_it_runs(loop: For, cell: Load, facts: Facts, body: Body) -> Body:
    """The element need not exist when the loop is empty."""
    return guarded([loop.start < loop.stop] * (not holds(within(cell.indices, cell.buffer.shape), facts)), body)

"""`claim`: where iterations may overwrite each other's elements, a first pass finds the last one to write each."""

from dataclasses import replace

from ..analysis.accesses import Access, accesses_to
from ..analysis.classes import totals_only
from ..analysis.dependence import conflicts
from ..analysis.fills import zeros
from ..build import cast, guarded, maximum
from ..facts import Facts
from ..nodes import Alloc, Body, Buffer, For, If, Store
from ..simplify import renew
from ..types import I32, I64
from ..walk import breaks, replace_statement, writes
from .refusal import Dependence, Refusal


def claim(loop: For, facts: Facts) -> Body:
    """The pass that finds each element's owner, and an independent loop in which only owners write."""
    if breaks(loop.body) or loop.kind != "serial":
        raise Refusal(f"cannot claim for {loop.var.name}: it has a `break`, or is bound already")
    if not (found := list(conflicts(loop, facts))):
        return (loop,)
    mine = cast(loop.var - loop.start + 1, I32 if facts.interval(loop.stop - loop.start)[1] < 2**31 else I64)
    claiming = writing = loop.body
    owners: list[Buffer] = []
    for conflict in found:
        write, *others = accesses_to(buffer := conflict.first.buffer, claiming)
        if others or not isinstance(store := write.stmt, Store):
            raise Dependence(f"the iterations of {loop.var.name} do more than overwrite each other", conflict)
        rows = _rows(write, loop)
        keys = {n: index for n, index in enumerate(store.target.indices) if all(index is not x.var for x in rows)}
        owners.append(Buffer(f"{buffer.name}_owner", mine.dtype, tuple(buffer.shape[n] for n in keys)))
        owner = replace(store.target, buffer=owners[-1], indices=tuple(keys.values()), dtype=mine.dtype)
        bid = guarded((x.start < x.stop for x in rows), (Store(owner, maximum(owner, mine)),))
        claiming = replace_statement(claiming, first := (*rows, store)[0], (*bid, first))
        writing = replace_statement(writing, store, (If(owner.equals(mine), (store,)),))
    if (bids := totals_only(claiming, set(owners))) is None:
        raise Refusal(f"cannot claim for {loop.var.name}: where it writes depends on what it writes")
    setup = (stmt for buffer in owners for stmt in (Alloc(buffer), *zeros(buffer, {}, "parallel")))
    return (*setup, *renew((replace(loop, body=bids),)), replace(loop, body=writing, independent=True, promised=True))


def _rows(write: Access, loop: For) -> list[For]:
    """The innermost loops around a store that sweep a whole row alike in every iteration, so that it has one owner."""
    changing = {loop.var, *writes(loop.body), *(inner.var for inner in write.loops)}
    rows: list[For] = []
    for step in write.path[::-1]:
        if not isinstance(step, For) or breaks(step.body) or not changing.isdisjoint(step.start.free | step.stop.free):
            break
        moved = [index for index in write.load.indices if not index.free.isdisjoint({step.var, *writes(step.body)})]
        if moved != [step.var]:
            break
        rows.insert(0, step)
    return rows

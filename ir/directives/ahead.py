"""`pipeline` on a target that can copy into shared memory in the background."""

from collections.abc import Sequence
from dataclasses import replace

from ..analysis.accesses import accesses
from ..facts import Facts
from ..linear import Linear
from ..nodes import OFF_CHIP, ZERO, Alloc, Body, Buffer, Const, For, If, Load, Store
from ..simplify import flat_form, from_zero, simplify_body
from ..target import Target
from ..units import copies_in_background
from ..walk import breaks, reads, redirect, substitute_in, writes
from .tensorize import contractions


def run_ahead(loop: For, facts: Facts, copying: Sequence[bool], depth: int, target: Target) -> Body | None:
    """A loop that starts the first copies, and one whose iterations each start a later one; if the copies suit."""
    work = [stmt for stmt in loop.body if not isinstance(stmt, Alloc)]
    count = sum(copying)
    if depth < 2 or not copies_in_background(target) or loop.kind != "serial" or breaks(loop.body):
        return None
    if not all(copying[:count]) or not reads(work[:count]).isdisjoint(writes(work)):
        return None
    if not all(_straight((stmt,), facts.inside(loop)) for stmt in work[:count]):
        return None
    loop = from_zero(loop, facts)
    allocs = [stmt for stmt in loop.body if isinstance(stmt, Alloc)]
    rotating = {old: replace(old, shape=(Const(depth), *old.shape)) for old in writes(work[:count])}

    def rotate(load: Load) -> Load:
        return replace(load, buffer=rotating[load.buffer], indices=(loop.var % depth, *load.indices))

    def copies(ahead: int) -> If:
        return If(loop.var + ahead < loop.stop, substitute_in(body[:count], {loop.var: loop.var + ahead}))

    body = redirect(tuple(stmt for stmt in loop.body if not isinstance(stmt, Alloc)), rotating, rotate)
    units = (found.unit(target) for found, _ in contractions(body))
    lag = max(depth - 1 - any(unit and unit.asynchronous for unit in units), 1)  # which still reads the tile before
    phases = (
        For(loop.var, ZERO, Const(lag), (copies(0),), span=loop.span, ahead=lag),
        For(loop.var, ZERO, loop.stop, (copies(lag), *body[count:]), span=loop.span, ahead=lag),
    )
    hoisted = tuple(replace(alloc, buffer=rotating.get(alloc.buffer, alloc.buffer)) for alloc in allocs)
    return hoisted + simplify_body(phases, facts, unwrap=False)


def _straight(copy: Body, facts: Facts) -> bool:
    """Whether a copy into shared memory moves whole words, with no change on the way."""
    *sources, store = accesses(copy)
    if len(sources) != 1 or not isinstance(store.stmt, Store) or not _words(store.buffer, sources[0].buffer):
        return False
    lanes = [loop for loop in store.loops if loop.kind == "vectorize"]
    here = facts.along(store.path)
    if not lanes:
        return store.buffer.dtype.bytes >= 4
    wide = isinstance(lanes[0].stop, Const) and lanes[0].stop.value * store.buffer.dtype.bytes >= 4
    return wide and flat_form(store.load, here).stride(lanes[0].var) == Linear({}, 1)


def _words(to: Buffer, source: Buffer) -> bool:
    return to.scope == "shared" and source.scope in OFF_CHIP and to.dtype == source.dtype

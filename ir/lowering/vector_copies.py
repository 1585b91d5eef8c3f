"""Vector loops on a GPU: wide loads before, scalar arithmetic lane by lane, and wide stores after."""

from collections import defaultdict
from dataclasses import replace
from itertools import takewhile
from math import gcd

from ..analysis.accesses import Access, accesses, map_loops, nest
from ..build import product, within
from ..directives.copies import lanes_for
from ..facts import Facts, extent_of
from ..linear import Linear, linear
from ..nodes import ZERO, Alloc, Body, Buffer, Const, Expr, For, Load, Store
from ..simplify import flat_form, holds
from ..target import Target
from ..walk import declared, is_static, loops, redirect, substitute, writes
from .collectives import communicates


def vector_copies(body: Body, facts: Facts, target: Target) -> Body:
    written, own = writes(body), declared(body)
    narrow = accesses(body, lambda buffer: buffer.scope == "local" and buffer.dtype.bits < 32 and buffer in own)
    passing = {a.buffer for a in narrow} - {a.buffer for a in narrow if not _is_plain_copy(a)}
    return map_loops(
        body,
        facts,
        lambda loop: loop.kind == "vectorize" and not communicates(loop),
        lambda loop, here: _widen(loop, here, target, written, passing),
    )


def _is_plain_copy(access: Access) -> bool:
    """Whether a vector only passes through an array, which can then hold it as whole words."""
    plain = isinstance(access.stmt, Store) and isinstance(access.stmt.value, Load | Const)
    return plain and bool(access.loops) and access.loops[-1].kind == "vectorize"


def _widen(loop: For, facts: Facts, target: Target, written: set[Buffer], passing: set[Buffer]) -> Body:
    lane, count, inside = loop.var, extent_of(loop) or 1, facts.inside(loop)
    changing = writes(loop.body) | declared(loop.body) | {inner.var for inner in loops(loop.body)}
    groups: dict[Load, list[Access]] = defaultdict(list)
    for access in accesses(loop.body, lambda buffer: buffer.scope not in ("local", "constant") or buffer in passing):
        if access.buffer not in declared(loop.body):
            groups[access.load].append(access)
    before: Body = ()
    after: Body = ()
    held: dict[Load, Load] = {}
    for load, found in groups.items():
        buffer, form = load.buffer, flat_form(load, inside)
        if form.stride(lane) != Linear({}, 1) or any(not index.free.isdisjoint(changing) for index in load.indices):
            continue
        stored = any(access.write for access in found)
        guards = takewhile(
            lambda step: isinstance(step, Expr) and step.free.isdisjoint({lane, *changing}), found[0].path
        )
        whole = tuple(guards)  # these let all the lanes through, or none
        whole = whole if all(access.path[: len(whole)] == whole for access in found) else ()
        partly = [len(access.path) > len(whole) for access in found]
        if buffer in changing and (sum(other.buffer is buffer for other in groups) > 1 or any(partly)):
            continue
        if not all(isinstance(access.stmt, Store) for access in found if access.write):
            continue
        if all(partly) and (
            buffer in written
            or not all(map(is_static, load.indices))
            or not holds(within(load.indices, buffer.shape), inside)
        ):
            continue
        start = form - linear(lane)
        width = gcd(count, lanes_for(target, buffer.dtype.bytes), Linear(start.terms).alignment)
        if buffer in written or linear(product(buffer.shape)).alignment % width:
            width = gcd(width, start.const)
        if width == 1:
            continue
        skipped = start.const % width  # a read-only run may be cut out of the aligned vectors around it
        size = -(-(count + skipped) // width) * width
        array = Buffer(f"{buffer.name}_v", buffer.dtype, (Const(size),), "local")
        held[load] = array[lane + skipped if skipped else lane]
        vector = buffer.dtype.vector(width)
        first = tuple(substitute(index, {lane: ZERO}) for index in load.indices)
        pairs = [
            (Load(array, (Const(n),), vector), Load(buffer, (*first[:-1], first[-1] + (n - skipped)), vector))
            for n in range(0, size, width)
        ]
        before += (Alloc(array), *(() if found[0].write else nest(whole, tuple(Store(*pair) for pair in pairs))))
        after += nest(whole, tuple(Store(far, near) for near, far in pairs)) if stored else ()
    body = redirect(loop.body, {load.buffer for load in held}, lambda load: held.get(load, load))
    return _direct(before, replace(loop, body=body), after)


def _direct(before: Body, loop: For, after: Body) -> Body:
    """A plain copy of one vector needs no array in between."""
    match before, loop.body, after:
        case (Alloc(), Alloc(), Store(_, source)) | (Alloc(), Store(_, source), Alloc()), (
            Store(_, Load() as value),
        ), (Store(far, _),):
            if source.dtype == far.dtype and far.dtype.lanes == extent_of(loop) and value.buffer in declared(before):
                return (Store(far, source),)
    return (*before, loop, *after)

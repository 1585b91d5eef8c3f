"""Vector loops on a GPU: wide loads before, scalar arithmetic lane by lane, and wide stores after."""

from collections import defaultdict
from dataclasses import replace
from math import gcd

from ..analysis.accesses import Access, accesses, map_loops
from ..build import product, within
from ..directives.copies import lanes_for
from ..facts import Facts, extent_of
from ..linear import Linear, linear
from ..nodes import ZERO, Alloc, Body, Buffer, Const, For, Load, Store
from ..simplify import flat_form, holds, renew_buffers, simplify_body
from ..target import Target
from ..walk import declared, is_static, loops, redirect, substitute, substitute_in, writes
from .versions import communicates

MOST_EXPANDED = 16  # iterations


def vector_copies(body: Body, facts: Facts, target: Target) -> Body:
    written = writes(body)

    def shifts(loop: For) -> bool:
        """Whether an unrolled loop slides a vector along a row, so that each step is aligned differently."""
        if loop.kind not in ("unroll", "vthread") or not 0 < (extent_of(loop) or 0) <= MOST_EXPANDED:
            return False
        return any(
            all(linear(access.load.indices[-1]).terms.get(var) in (1, -1) for var in (loop.var, lane.var))
            for lane in loops(loop.body)
            if lane.kind == "vectorize"
            for access in accesses(lane.body, lambda buffer: bool(buffer.shape) and buffer.scope != "local")
        )

    def expand(loop: For, here: Facts) -> Body:
        steps = (substitute_in(loop.body, {loop.var: loop.start + n}) for n in range(extent_of(loop) or 0))
        return simplify_body(tuple(stmt for step in steps for stmt in renew_buffers(step)), here)

    body = map_loops(body, facts, shifts, expand)
    return map_loops(
        body,
        facts,
        lambda loop: loop.kind == "vectorize" and not communicates(loop),
        lambda loop, here: _widen(loop, here, target, written),
    )


def _widen(loop: For, facts: Facts, target: Target, written: set[Buffer]) -> Body:
    lane, count, inside = loop.var, extent_of(loop) or 1, facts.inside(loop)
    changing = writes(loop.body) | declared(loop.body) | {inner.var for inner in loops(loop.body)}
    groups: dict[Load, list[Access]] = defaultdict(list)
    for access in accesses(
        loop.body, lambda buffer: buffer.scope not in ("local", "constant") and buffer not in declared(loop.body)
    ):
        groups[access.load].append(access)
    before: Body = ()
    after: Body = ()
    held: dict[Load, Load] = {}
    for load, found in groups.items():
        buffer, form = load.buffer, flat_form(load, inside)
        if form.stride(lane) != Linear({}, 1) or any(not index.free.isdisjoint(changing) for index in load.indices):
            continue
        stored = any(access.write for access in found)
        if buffer in changing and (sum(other.buffer is buffer for other in groups) > 1 or any(a.path for a in found)):
            continue
        if not all(isinstance(access.stmt, Store) for access in found if access.write):
            continue
        if all(a.path for a in found) and (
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
        before += (Alloc(array), *(Store(near, far) for near, far in pairs if not found[0].write))
        after += tuple(Store(far, near) for near, far in pairs if stored)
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

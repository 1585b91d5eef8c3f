"""Making the zeros of `out` and scratch tensors explicit, as late as possible or not at all."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

from ..build import conjuncts, guarded, loop_over, within, zero
from ..facts import Facts, size_of
from ..linear import linear
from ..nodes import ZERO, Alloc, Body, Buffer, Expr, For, Kernel, Store, Var
from ..simplify import holds
from ..walk import breaks, is_static, loops, uses
from .accesses import Access, accesses_to, map_inside, nest
from .dependence import conflicts
from .interior import Interior, clear_border
from .polyhedra import System, too_hard

Fixed = Mapping[int, Expr]  # the indices that choose a slice, by axis
LEAST_BORDERED = 1 << 18  # elements; fewer are cleared whole in less time than a border's launches take
MOST_STORES = 16  # that are tested for covering a tensor together, which takes exponential time


def place_fills(kernel: Kernel) -> Kernel:
    """Afterwards no tensor is assumed to start as zeros."""
    facts = Facts.of(kernel)

    def visit(body: Body, here: Facts) -> Body:
        body = tuple(map_inside(stmt, here, visit) for stmt in body)
        for n, stmt in reversed(list(enumerate(body))):
            if isinstance(stmt, Alloc) and stmt.zeroed:
                filled = _place(rest := body[n + 1 :], stmt.buffer, {}, here, spread=here is facts, kept=False)
                unseen = filled == rest or _never_unset(accesses_to(stmt.buffer, rest), here)
                body = (*body[:n], replace(stmt, zeroed=False), *(rest if unseen else filled))
        return body

    body = visit(kernel.body, facts)
    for param in kernel.params:
        if param.mode == "out" and isinstance(param.symbol, Buffer):
            body = _place(body, param.symbol, {}, facts, spread=True, kept=True)
    return replace(kernel, body=body)


def _place(body: Body, buffer: Buffer, fixed: Fixed, facts: Facts, spread: bool, kept: bool) -> Body:
    """Zeroes the slice of `buffer` at the `fixed` indices, which is all that the body touches of it."""
    first = next((n for n, stmt in enumerate(body) if buffer in uses((stmt,)) or breaks((stmt,))), len(body))
    if spread and (placed := _place_by_element(body[first:], buffer, facts)):
        return body[:first] + placed
    match body[first : first + 1]:
        case () if not kept:
            return body
        case (Store(target, value),) if len(fixed) == len(buffer.shape) and target.buffer is buffer:
            if buffer not in value.free:
                return body
        case (For() as loop,) if loop.start == ZERO and not breaks(loop.body):
            found = accesses_to(buffer, (loop,))
            gathered = (n for a in found for n, index in enumerate(a.load.indices) if not is_static(index))
            for axis, extent in enumerate(buffer.shape[: min(gathered, default=None)]):  # what data picks stays whole
                if linear(extent) == linear(loop.stop) and all(a.load.indices[axis] is loop.var for a in found):
                    later = kept or buffer in uses(body[first + 1 :])
                    inner = _place(loop.body, buffer, {**fixed, axis: loop.var}, facts.inside(loop), False, later)
                    return (*body[:first], replace(loop, body=inner), *body[first + 1 :])
            if not kept and buffer not in uses(body[first + 1 :]) and is_scratch_of(loop, buffer, facts, fixed):
                return body
    if len(fixed) < len(buffer.shape) and overwritten(body[first:], buffer, fixed, facts):
        return body
    kind = "parallel" if spread != (buffer.scope == "shared") and buffer.scope != "local" else "serial"
    return body[:first] + zeros(buffer, fixed, kind) + body[first:]


def _place_by_element(body: Body, buffer: Buffer, facts: Facts) -> Body | None:
    """Zeroes each element where a first nest comes to it, if that leaves nothing or a border. It is cleared after."""
    if not body or buffer.scope in ("shared", "local") or not (found := Interior.of(body[0], buffer)):
        return None
    band, cell, margins = found.band, found.cell, found.margins()
    small = (size_of(buffer.shape) or LEAST_BORDERED) < LEAST_BORDERED
    if (margins and (small or not any(map(any, margins)))) or overwritten(body, buffer, {}, facts):
        return None
    fixed, here = dict(enumerate(cell.indices)), facts.along(band)
    inside = [test for test in conjuncts(within(cell.indices, buffer.shape)) if not (margins or holds(test, here))]
    fill = guarded(inside, zeros(buffer, fixed, "serial"))
    if not margins:
        visits = nest(tuple(band), fill)
        once = not any(any(conflicts(x, facts.along(band[:n]))) for n, x in enumerate(loops(visits)))
        if not (once and overwritten(visits, buffer, {}, facts)):
            return None
    inner = fill + band[-1].body if inside else _place(band[-1].body, buffer, fixed, here, False, True)
    return (*nest(tuple(band), inner), *(clear_border(buffer, margins, facts) if margins else ()), *body[1:])


def zeros(buffer: Buffer, fixed: Fixed, kind: str) -> Body:
    """The loops that clear the slice of a buffer at the `fixed` indices."""
    fresh = {axis: Var(f"{buffer.name}_{axis}") for axis in range(len(buffer.shape)) if axis not in fixed}
    indices: tuple[Expr, ...] = tuple(var for _, var in sorted({**fixed, **fresh}.items()))
    fill: Body = (Store(buffer[indices], zero(buffer.dtype)),)
    for axis, var in reversed(fresh.items()):
        fill = loop_over(var, buffer.shape[axis], fill, kind)
    return fill


def is_scratch_of(loop: For, buffer: Buffer, facts: Facts, fixed: Fixed | None = None) -> bool:
    """Whether each iteration writes all of a buffer before it reads any."""
    unread = buffer not in loop.start.free | loop.stop.free
    return unread and _place(loop.body, buffer, fixed or {}, facts.inside(loop), False, False) == loop.body


def overwritten(body: Body, buffer: Buffer, fixed: Fixed, facts: Facts) -> bool:
    """Whether a body is certain to write the whole slice, and each element before it reads it."""
    found = accesses_to(buffer, tuple(takewhile(lambda stmt: not breaks((stmt,)), body)))
    reading = min((a.position for a in found if not a.write), default=len(body))
    try:
        if _cover([a for a in found if a.position < reading], fixed, facts):
            return True
        return reading < len(body) and _never_unset(found, facts) and _cover(found, fixed, facts)
    except too_hard():
        return False


def _never_unset(found: list[Access], facts: Facts) -> bool:
    """Whether no read among a tensor's accesses can come before the first write of its element."""
    hopeful = 0 < len(found) <= 2 * MOST_STORES and (found[0].write or bool(found[0].guards))
    try:
        return hopeful and all(access.write or _is_set(access, found, facts) for access in found)
    except too_hard():
        return False


def _fixing(facts: Facts) -> System:
    """A system in which the loops around a place are parameters."""
    system = System(facts)
    for step in facts.path:
        tests = [step.start <= step.var, step.var < step.stop] if isinstance(step, For) else [step]
        system.constraints += [system.condition(test, {}) for test in tests if isinstance(test, Expr)]
    return system


def _cover(found: list[Access], fixed: Fixed, facts: Facts) -> bool:
    """Whether the writes among some accesses meet every element of the slice."""
    if not 0 < len(stores := [access for access in found if access.write]) <= MOST_STORES:
        return False
    shape, whole = stores[0].buffer.shape, _fixing(facts)
    elements = [f"e{axis}" for axis in range(len(shape))]
    limits = [f"0 <= {e} < {whole.term(extent, {})}" for e, extent in zip(elements, shape, strict=True)]
    left = whole.image(elements, *limits, *(f"e{axis} = {whole.term(var, {})}" for axis, var in fixed.items()))
    for store in stores:
        system = System(facts, parameters=whole.parameters)
        names = system.enter(store.path)
        equal = [f"{e} = {system.term(i, names)}" for e, i in zip(elements, store.load.indices, strict=True)]
        if system.exact:
            left = left.subtract(system.image(elements, *equal))
    return bool(left.is_empty())


def _is_set(read: Access, found: list[Access], facts: Facts) -> bool:
    """Whether every time a read is made, one of the writes has come to its element before it."""
    times: dict[Expr, str] = {loop.var: f"e{n}" for n, loop in enumerate(read.loops)}
    whole = _fixing(facts)
    names = whole.enter(read.path)
    left = whole.image([*times.values()], *(f"{time} = {names[var]}" for var, time in times.items()))
    for store in (access for access in found if access.write):
        system = System(facts, parameters=whole.parameters)
        names = system.enter(store.path)
        pairs = zip(read.load.indices, store.load.indices, strict=True)
        equal = [f"{system.term(x, times)} = {system.term(y, names)}" for x, y in pairs]
        earlier = "0 = 0" if found.index(store) < found.index(read) else "0 = 1"
        for var in [a.var for a, b in zip(read.loops, store.loops, strict=False) if a is b][::-1]:
            earlier = f"({names[var]} < {times[var]} or ({names[var]} = {times[var]} and {earlier}))"
        if system.exact:
            left = left.subtract(system.image([*times.values()], *equal, earlier))
    return bool(left.is_empty())

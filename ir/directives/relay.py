"""`relay`: a loop runs in parts, each of which is told what the parts before it leave in its variables."""

from dataclasses import replace

from ..analysis.accesses import placed
from ..analysis.classes import classify, needed_for, reductions_of
from ..analysis.reductions import Reduction
from ..build import ceil_div, variable, zero
from ..facts import Facts, guards_on
from ..nodes import FALSE, TRUE, Alloc, Body, Buffer, For, If, Stmt, Store
from ..simplify import remove_dead, renew, simplify
from ..types import BOOL
from ..walk import breaks, by_name, declared, expressions, rebuffer, replace_statement, uses, writes
from .distribute import largest_extent
from .refusal import Refusal
from .split import strip


def relay(loop: For, facts: Facts, extent: int) -> Body:
    """For each variable, a pass over the parts and a short loop that joins them. Then the parts themselves."""
    if breaks(loop.body) or loop.kind != "serial":
        raise Refusal(f"cannot relay {loop.var.name}: it has a `break`, or is bound already")
    count = simplify(ceil_div(largest_extent(loop, facts), extent), facts.outermost)
    starts: dict[Buffer, Buffer] = {}
    passes: Body = ()
    for carry, body in _carries(loop, facts).items():
        parts = _resuming(strip(replace(loop, body=body), facts, extent, "serial", "serial"), starts)
        starts[carry] = Buffer(f"{carry.name}_before", carry.dtype, (count,))
        passes += (Alloc(starts[carry]), *_joined(parts, carry, starts[carry]))
    return remove_dead((*passes, _resuming(strip(loop, facts, extent, "serial", "serial"), starts)))


def _carries(loop: For, facts: Facts) -> dict[Buffer, Body]:
    """The variables that a reduction or a scan cannot carry, each after those it needs, with the work behind it."""
    found = classify(loop, facts)
    variables = by_name(b for b in writes(loop.body) - declared(loop.body) - found.reductions if not b.shape)
    bodies = {carry: needed_for(loop.body, {carry}) for carry in variables}
    needs = {carry: writes(body) - declared(body) - {carry} for carry, body in bodies.items()}
    chosen = [carry for carry in variables if carry not in found.scans or any(carry in x for x in needs.values())]
    if not chosen:
        raise Refusal(f"{loop.var.name} carries no variable that needs a relay")
    for carry in chosen:
        if stuck := by_name(other for other in needs[carry] if other not in chosen or carry in needs[other]):
            raise Refusal(f"cannot relay {carry.name}: it depends on {stuck[0].name}, which {loop.var.name} changes")
    return {carry: bodies[carry] for carry in sorted(chosen, key=lambda carry: len(needs[carry]))}


def _resuming(parts: For, starts: dict[Buffer, Buffer]) -> For:
    """Gives each part its own copies of the variables whose starting values are known."""
    known = {carry: variable(carry.name, start[parts.var]) for carry, start in starts.items()}
    body = rebuffer(parts.body, {carry: own for carry, (own, _) in known.items()})
    return replace(parts, body=(*(stmt for _, setup in known.values() for stmt in setup), *body))


def _joined(parts: For, carry: Buffer, starts: Buffer) -> Body:
    """A part adds something to a variable, or has set it anew, and which of the two does not depend on its value."""
    resets, update = _resets(parts.body, carry)
    own, setup = variable(carry.name, update.identity[0] if update else zero(carry.dtype))
    anew, unset = variable(f"{carry.name}_set", FALSE)
    value = Buffer(f"{carry.name}_part", carry.dtype, starts.shape)[parts.var]
    was_set = Buffer(f"{carry.name}_anew", BOOL, starts.shape)[parts.var]
    body, step = parts.body, update.merge([carry[()]], [value]) if update else ()
    for reset in resets:
        body = replace_statement(body, reset, (reset, Store(anew[()], TRUE)))
    summing = (*setup, *unset, *rebuffer(body, {carry: own}), Store(value, own[()]), Store(was_set, anew[()]))
    joining = (
        Store(starts[parts.var], carry[()]),
        *((If(was_set, (Store(carry[()], value),), step),) if resets else step),
    )
    passes = (stmt for inner in (summing, joining) for stmt in renew((replace(parts, body=inner),)))
    return (Alloc(value.buffer), Alloc(was_set.buffer), *passes)


def _resets(body: Body, carry: Buffer) -> tuple[list[Stmt], Reduction | None]:
    """The stores that set a variable whatever it held, and the one kind of update that the others make."""
    resets: list[Stmt] = []
    for stmt, path in placed(body):
        blind = all(carry not in expr.free for expr in (*expressions(stmt), *guards_on(path)))
        if isinstance(stmt, Store) and stmt.target.buffer is carry and blind:
            resets.append(stmt)
            body = replace_statement(body, stmt, ())
    found = reductions_of(body, carry)
    if carry in uses(body) and not (found.alone and len(found.members[0].cells) == 1):
        raise Refusal(f"cannot relay {carry.name}: it must only be set, or updated by one operator such as + or max")
    return resets, next(iter(found.members), None)

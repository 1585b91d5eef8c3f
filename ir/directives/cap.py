"""`cap`: a loop over the used part of a padded row goes over all of it, so that tiles can share its range."""

from dataclasses import replace
from itertools import takewhile

from ..analysis.accesses import Access, accesses
from ..build import guarded, variable, within
from ..facts import Facts
from ..nodes import ZERO, Body, For, Stmt
from ..simplify import holds, simplify_body
from ..walk import breaks, declared, ends_soon, is_static, loops, reads, writes
from .refusal import Refusal


def along_a_row(loop: For) -> list[Access]:
    """The accesses that every iteration makes to an outer tensor, with the loop's variable as a whole index."""
    private = declared(loop.body)
    own = {*private, *writes(loop.body), *(inner.var for inner in loops([loop]))}

    def steady(step: object) -> bool:
        return isinstance(step, For) and not breaks(step.body) and own.isdisjoint(step.start.free | step.stop.free)

    found = accesses(loop.body, lambda buffer: buffer not in private)
    return [access for access in found if loop.var in access.load.indices and all(map(steady, access.path))]


def cap(loop: For, facts: Facts) -> Body:
    """A read that fails if the data would have taken the loop past the row, and the loop over the whole row."""
    found = along_a_row(loop)
    if not found or is_static(loop.stop) or loop.start != ZERO or loop.kind != "serial" or breaks(loop.body):
        raise Refusal(f"{loop.var.name} must count along an axis of a tensor, from zero to a length that data gives")
    made = (a.load for a in found if all(holds(inner.start < inner.stop, facts) for inner in a.loops))
    if (load := next(made, None)) is None:  # nothing would then keep the length within the row
        raise Refusal(f"cannot cap {loop.var.name}: the loops that use its row may be empty; assert that they are not")
    axis = load.indices.index(loop.var)
    whole = replace(loop, stop=load.buffer.shape[axis])
    past = replace(load, indices=tuple(loop.stop if n == axis else ZERO for n in range(len(load.indices))))
    failing = guarded([whole.stop < loop.stop], variable("past", past)[1]) if load.checked else ()
    inside = facts.inside(whole)
    body = simplify_body(loop.body, inside, unwrap=False)
    early = tuple(takewhile(lambda stmt: _is_harmless(stmt, body, inside), body))
    return (*failing, replace(whole, body=(*early, *guarded([loop.var < loop.stop], body[len(early) :]))))


def _is_harmless(stmt: Stmt, body: Body, facts: Facts) -> bool:
    """Whether it keeps to an iteration's own variables, ends, and stays in bounds, whatever the padding holds."""
    if writes([stmt]) - declared(body) or (reads([stmt]) & writes(body)) - declared(body):
        return False
    safe = (holds(within(a.load.indices, a.buffer.shape), facts.along(a.path)) for a in accesses((stmt,)))
    return ends_soon((stmt,)) and all(safe)

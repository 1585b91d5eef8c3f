"""`duplicate`: a loop that writes both along itself and to one place runs twice, once for each."""

from ..analysis.accesses import accesses
from ..analysis.classes import reductions_of
from ..analysis.reductions import Update
from ..nodes import Body, For, Load, Store
from ..simplify import remove_dead, renew, without
from ..walk import breaks, by_name, declared, reads, transform, writes
from .refusal import Refusal


def duplicate(loop: For) -> Body:
    """The first copy keeps the stores whose element does not name the loop's variable, and the second the others."""
    outside = writes(loop.body) - declared(loop.body)
    stores = {a.load for a in accesses(loop.body, outside.__contains__) if a.write}
    moving = {cell for cell in stores if loop.var in cell.free}
    if breaks(loop.body) or loop.kind != "serial":
        raise Refusal(f"cannot duplicate {loop.var.name}: it is bound, or has a `break`")
    if not moving or moving == stores:
        raise Refusal(f"{loop.var.name} must write both an element that moves with it and one that does not")
    first, second = _dropping(loop, moving), _dropping(loop, stores - moving)
    common = writes(first) & (reads(second) | writes(second)) | writes(second) & reads(first)
    for buffer in by_name(outside & (common | loop.start.free | loop.stop.free)):
        found = reductions_of((loop,), buffer)
        if not (found.alone and isinstance(found.members[0], Update)):
            raise Refusal(f"cannot duplicate {loop.var.name}: both copies would depend on {buffer.name}")
    return renew(first) + renew(second)


def _dropping(loop: For, cells: set[Load]) -> Body:
    body = transform((loop,), lambda s: () if isinstance(s, Store) and s.target in cells else (s,))
    return remove_dead(without(body, set()))

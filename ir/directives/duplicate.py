"""`duplicate`: a loop whose stores get in each other's way runs once for each."""

from itertools import permutations

from ..analysis.accesses import accesses
from ..analysis.classes import reductions_of
from ..analysis.reductions import Update
from ..nodes import Body, Buffer, For, Load, Store, Var
from ..simplify import remove_dead, renew, without
from ..walk import breaks, by_name, declared, transform, uses, writes
from .refusal import Refusal


def duplicate(loop: For) -> Body:
    """One copy for the stores that do not move with the loop and one for the rest or, if all do, one for each."""
    outside = writes(loop.body) - declared(loop.body)
    stores = dict.fromkeys(a.load for a in accesses(loop.body, outside.__contains__) if a.write)
    moving = {cell for cell in stores if loop.var in cell.free}
    if breaks(loop.body) or loop.kind != "serial":
        raise Refusal(f"cannot duplicate {loop.var.name}: it is bound, or has a `break`")
    if not moving or len(stores) < 2:
        raise Refusal(f"{loop.var.name} must write several elements, of which one moves with it")
    groups = [{cell} for cell in stores] if moving == stores.keys() else [stores.keys() - moving, moving]
    copies = [_dropping(loop, stores.keys() - group) for group in groups]
    common = set[Var | Buffer]().union(*(writes(a) & uses(b) for a, b in permutations(copies, 2)))
    for buffer in by_name(outside & (common | loop.start.free | loop.stop.free)):
        found = reductions_of((loop,), buffer)
        if not (found.alone and isinstance(found.members[0], Update)):
            raise Refusal(f"cannot duplicate {loop.var.name}: several copies would depend on {buffer.name}")
    return tuple(stmt for copy in copies for stmt in renew(copy))


def _dropping(loop: For, cells: set[Load]) -> Body:
    body = transform((loop,), lambda s: () if isinstance(s, Store) and s.target in cells else (s,))
    return remove_dead(without(body, set()))

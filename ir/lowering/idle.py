"""Skipping the tiles that lie wholly outside a guard, as half of a triangle's do."""

from dataclasses import replace

from ..analysis.accesses import accesses
from ..build import all_of, any_of, guarded
from ..facts import Facts, extreme
from ..nodes import FALSE, TRUE, Body, Expr, For
from ..simplify import simplify
from ..walk import breaks, declared, is_static, loops


def skip_idle_tiles(body: Body, facts: Facts) -> Body:
    """Takes the body of a block."""
    match body:
        case (For(kind="serial", independent=True) as loop,):
            return (replace(loop, body=skip_idle_tiles(loop.body, facts.inside(loop))),)
    found, own = accesses(body), declared(body)
    if breaks(body) or any(access.load.checked for access in found) or all(x.independent for x in loops(body)):
        return body
    outer = {loop.var for loop in facts.loops}
    needed: dict[Expr, None] = {}
    for access in (access for access in found if access.write and access.buffer not in own):
        inside = facts.along(access.loops)
        slanted = (guard for guard in access.guards if is_static(guard) and len(guard.free & outer) > 1)
        best = (
            extreme(margin.expr, access.loops, True, facts) for guard in slanted for margin in inside.margins(guard)
        )
        needed[simplify(all_of(end >= 0 for end in best if end is not None and is_static(end)), facts)] = None
    condition = any_of(needed)
    return body if TRUE in needed or condition == FALSE else guarded([condition], body)

"""Several copies of a scatter's bins, side by side along a last axis of the staged array."""

from collections.abc import Callable, Collection

from ..analysis.accesses import Access
from ..analysis.reductions import Update
from ..build import loop_over, variable
from ..facts import extent_of
from ..nodes import ZERO, Body, For, Load, Var
from ..walk import is_static


def replicating(found: list[Access], along: Collection[Var]) -> list[For]:
    """The loop whose iterations each accumulate in a copy of their own, if `along` names one of a scatter."""
    named = [loop for loop in found[0].loops if loop.var in along and loop.start == ZERO and extent_of(loop)]
    scatters = not any(all(map(is_static, access.load.indices)) for access in found)
    return [loop for loop in named[:1] if scatters and all(loop in access.loops for access in found)]


def each_replica(cell: Load, make: Callable[[Load], Body]) -> Body:
    """Neighbouring cells start at different replicas, and so in different banks."""
    if len(cell.indices) == len(cell.buffer.shape):
        return make(cell)
    turn, count = Var("replica"), cell.buffer.shape[-1]
    one = cell.buffer[*cell.indices, sum(cell.indices[-1:], start=turn) % count]
    return loop_over(turn, count, make(one), "unroll", independent=False)


def merged(update: Update, element: Load, cell: Load) -> Body:
    if len(cell.indices) == len(cell.buffer.shape):
        return update.merge([element], [cell])
    total, start = variable(f"{element.buffer.name}_all", update.identity[0])
    gather = each_replica(cell, lambda one: update.merge([total[()]], [one]))
    return (*start, *gather, *update.merge([element], [total[()]]))

"""`subtotal`: a loop's updates of one element gather in a variable, which reaches the element once."""

from dataclasses import replace

from ..analysis.accesses import accesses_to
from ..analysis.reductions import Update, reduction_in
from ..build import guarded, variable
from ..facts import Facts
from ..nodes import Body, For, Stmt
from ..simplify import simplify
from ..walk import breaks, writes
from .refusal import Refusal


def steady_update(stmt: Stmt, loop: For) -> Update | None:
    """The update that a statement makes, if every iteration is at one element, and nothing else uses its tensor."""
    update = reduction_in(stmt)
    if not isinstance(update, Update) or not (cell := update.cells[0]).indices:
        return None
    changing = {loop.var, *writes(loop.body)}
    steady = all(expr.free.isdisjoint(changing) for expr in (*cell.indices, loop.start, loop.stop))
    return update if steady and all(a.stmt is stmt for a in accesses_to(cell.buffer, loop.body)) else None


def subtotal(loop: For, facts: Facts) -> Body:
    before, inside, after = list[Stmt](), list[Stmt](), list[Stmt]()
    for stmt in loop.body:
        if update := steady_update(stmt, loop):
            total, setup = variable(f"{update.cells[0].buffer.name}_total", update.identity[0])
            before += setup
            inside += update.merge([total[()]], update.operands)
            after += update.merge(update.cells, [total[()]])
        else:
            inside.append(stmt)
    if not after or breaks(loop.body):
        raise Refusal(f"{loop.var.name} does not update one element of a tensor in every iteration")
    runs = simplify(loop.start < loop.stop, facts)  # the element need not exist otherwise
    return (*before, replace(loop, body=tuple(inside)), *guarded([runs], tuple(after)))

"""`segments`: a loop over `start[s] : start[s + 1]` is independent, once a test has shown that `start` never falls."""

from dataclasses import replace

from ..analysis.accesses import Access, accesses_to
from ..analysis.dependence import conflicts
from ..build import binary, negate, variable, within, zero
from ..facts import Facts
from ..linear import linear
from ..nodes import Body, Const, Expr, For, If, Store, Var
from ..simplify import holds, renew, simplify
from ..types import I32
from ..walk import breaks, loads, substitute, substitute_in, writes
from .refusal import Dependence, Refusal


def segments(loop: For, facts: Facts) -> Body:
    """The test, an independent loop for when it passes, and the loop as it was for when it fails."""
    if breaks(loop.body) or loop.kind != "serial":
        raise Refusal(f"cannot test the segments of {loop.var.name}: it has a `break`, or is bound already")
    starts: dict[Expr, None] = {}
    for conflict in conflicts(loop, facts):
        found = accesses_to(conflict.first.buffer, loop.body)
        axes = range(len(conflict.first.load.indices))
        columns = ({_start(access, axis, loop, facts) for access in found} for axis in axes)
        if (
            start := next((column.pop() for column in columns if len(column) == 1 and None not in column), None)
        ) is None:
            raise Dependence(f"the iterations of {loop.var.name} do not keep to segments", conflict)
        starts[start] = None
    if not starts:
        return (loop,)
    falls, setup = variable("falls", zero(I32))
    var = Var(f"{loop.var.name}_test")
    tests = (substitute(start, {loop.var: var + 1}) < substitute(start, {loop.var: var}) for start in starts)
    counts = tuple(If(test, (Store(falls[()], binary("bitor", falls[()], Const(1, I32))),)) for test in tests)
    again = Var(f"{loop.var.name}_ordered")
    in_order = replace(loop, var=again, body=substitute_in(renew(loop.body), {loop.var: again}), shown=None)
    rising = falls[()].equals(0)
    return (
        *setup,
        For(var, loop.start, loop.stop, counts, "parallel"),
        If(rising, (replace(loop, independent=True, promised=True),)),
        If(negate(rising), (in_order,)),
    )


def _start(access: Access, axis: int, loop: For, facts: Facts) -> Expr | None:
    """Where an index starts, if it counts up from there to where the next iteration's starts."""
    index = linear(access.load.indices[axis])
    changing = {*writes(loop.body), *(inner.var for inner in access.loops)}
    for inner in (inner for inner in access.loops if index.terms.get(inner.var) == 1):
        start, stop = (index - linear(inner.var) + linear(end) for end in (inner.start, inner.stop))
        following = linear(simplify(substitute(start.expr, {loop.var: loop.var + 1}), facts))
        readable = (within(x.indices, x.buffer.shape) for end in (start, stop) for x in loads(end.expr))
        if (
            following == linear(simplify(stop.expr, facts))
            and start.expr.free.isdisjoint(changing)
            and all(holds(test, facts.inside(loop)) for test in readable)
        ):
            return start.expr
    return None

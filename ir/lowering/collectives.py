"""Reductions and scans across the threads of a block or the lanes of a vector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..analysis.reductions import Reduction, reduction_in
from ..build import binary, cast, guarded, loop_over, negate, select, variable
from ..facts import extent_of
from ..nodes import ZERO, Alloc, Body, Buffer, Const, Expr, For, If, Load, Op, Store, Var
from ..plan import Barrier
from ..target import Target
from ..types import BOOL, I32
from ..walk import evaluated, statements

WIDEST_ROUND = 16  # values that one thread reads from shared memory between two barriers


@dataclass(frozen=True)
class Lanes:
    """Groups of `size` threads, `stride` apart, among the `count` that `thread` numbers."""

    thread: Var
    count: int
    stride: int
    size: int


@dataclass(frozen=True)
class Exchange:
    """Each lane's running total of its group, and of the lanes before it where that is wanted."""

    reduction: Reduction
    totals: list[Load]
    prefix: Load | None
    setup: Body
    saved: Load | None  # where the collective puts a lane's prefix

    @staticmethod
    def of(body: Body) -> "Exchange":
        reduction = reduction_in(body[-1])
        assert reduction is not None
        made = [
            variable(cell.buffer.name, start) for cell, start in zip(reduction.cells, reduction.identity, strict=True)
        ]
        totals, setup = [buffer[()] for buffer, _ in made], tuple(stmt for _, stmts in made for stmt in stmts)
        if len(body) == 1:
            return Exchange(reduction, totals, None, setup, None)
        assert isinstance(body[0], Store)
        prefix, declaration = variable("prefix", reduction.identity[0])
        return Exchange(reduction, totals, prefix[()], setup + declaration, body[0].target)

    def load(self) -> Body:
        return tuple(map(Store, self.totals, self.reduction.operands))

    def save(self) -> Body:
        return (Store(self.saved, self.prefix),) if self.saved and self.prefix else ()

    def butterfly(self, lane: Expr, distance: int) -> Body:
        others = [variable("other", from_partner(total, lane, distance)) for total in self.totals]
        values = [buffer[()] for buffer, _ in others]
        body = tuple(stmt for _, stmts in others for stmt in stmts)
        if prefix := self.prefix:
            later = (lane // distance % 2).equals(1)
            body += (Store(prefix, select(later, binary(self.reduction.op, values[0], prefix), prefix)),)
        return body + self.reduction.merge(self.totals, values)

    def through_memory(self, lanes: Lanes, stride: int, radix: int) -> Body:
        arrays = [Buffer(f"{t.buffer.name}_lanes", t.dtype, (Const(lanes.count),), "shared") for t in self.totals]
        peer, digit = Var("peer"), lanes.thread // stride % radix
        step = self.reduction.merge(self.totals, [array[lanes.thread + (peer - digit) * stride] for array in arrays])
        if prefix := self.prefix:
            step = (If(peer.equals(digit), (Store(prefix, binary(self.reduction.op, self.totals[0], prefix)),)), *step)
        return (
            *map(Alloc, arrays),
            *(Store(array[lanes.thread], total) for array, total in zip(arrays, self.totals, strict=True)),
            Barrier(),
            *map(Store, self.totals, self.reduction.identity),
            *loop_over(peer, radix, step, "unroll" if radix <= WIDEST_ROUND else "serial", independent=False),
        )


def from_partner(value: Expr, lane: Expr, distance: int) -> Expr:
    """The value in the lane whose number differs by that bit."""
    partner = cast(Op("bitxor", (lane, Const(distance)), lane.dtype), I32)
    wide = I32 if value.dtype == BOOL else value.dtype.widened
    moved = Op("shuffle", (cast(value, wide), partner), wide)
    return negate(moved.equals(0)) if value.dtype == BOOL else cast(moved, value.dtype)


def communicates(loop: For) -> bool:
    """Whether all the threads must run the loop together."""
    return any(isinstance(stmt, Barrier) for stmt in statements(loop.body)) or any(
        getattr(node, "op", "").startswith(("shuffle", "@")) for node in evaluated(loop.body)
    )


def across_threads(
    body: Body, guards: Sequence[Expr], own: Sequence[Expr], lanes: Lanes, target: Target, repeated: bool
) -> Body:
    """Every thread takes part, with the identity where `guards` or its `own` are false."""
    exchange = Exchange.of(body)
    result = exchange.setup + guarded([*guards, *own], exchange.load())
    stride, left = lanes.stride, lanes.size
    while left % 2 == 0 and stride.bit_count() == 1 and stride < target.subgroup and lanes.count % target.subgroup == 0:
        result += exchange.butterfly(lanes.thread % target.subgroup, stride)
        stride, left = stride * 2, left // 2
    if left > 1 and repeated:
        result += (Barrier(),)
    while left > 1:
        radix = next((n for n in range(WIDEST_ROUND, 1, -1) if left % n == 0), left)
        result += exchange.through_memory(lanes, stride, radix)
        stride, left = stride * radix, left // radix
    finish = guarded(own, exchange.save()) + tuple(map(Store, exchange.reduction.cells, exchange.totals))
    return result + guarded(guards, finish)


def across_lanes(loop: For) -> Body:
    exchange, width = Exchange.of(loop.body), extent_of(loop) or 1
    body = exchange.setup + exchange.load()
    for power in range(width.bit_length() - 1):
        body += exchange.butterfly(loop.var, 1 << power)
    arrays = [Buffer(f"{total.buffer.name}_lanes", total.dtype, (loop.stop,), "local") for total in exchange.totals]
    body += exchange.save() + tuple(Store(array[loop.var], t) for array, t in zip(arrays, exchange.totals, strict=True))
    results = (Store(cell, array[ZERO]) for cell, array in zip(exchange.reduction.cells, arrays, strict=True))
    return (*map(Alloc, arrays), replace(loop, body=body, independent=True), *results)

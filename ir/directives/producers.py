"""`inline` and `compute_at`: computing a scratch tensor where it is read."""

from dataclasses import dataclass, replace

from ..analysis.accesses import accesses, accesses_to, map_inside, placed
from ..analysis.interior import Interior, is_border
from ..build import all_of, guarded, within, zero
from ..facts import Facts, extent_of
from ..nodes import Alloc, Body, Buffer, Expr, For, If, Kernel, Load, Stmt, Store, Var
from ..simplify import remove_dead, renew, simplify, without
from ..target import Target
from ..walk import (
    bodies,
    breaks,
    declared,
    loops,
    map_own,
    reads,
    redirect,
    replace_loads,
    substitute,
    substitute_in,
    transform,
    uses,
    writes,
)
from .refusal import Refusal
from .settle import interleave
from .stage import Staging, stage

SHORT = 16  # iterations


@dataclass(frozen=True)
class Producer:
    """How to compute one element of a tensor."""

    buffer: Buffer
    variables: tuple[Var, ...]  # one for each axis
    body: Body
    position: int  # among the kernel's statements

    def into(self, cell: Load, indices: tuple[Expr, ...]) -> Body:
        body = substitute_in(renew(self.body), dict(zip(self.variables, indices, strict=True)))
        return redirect(transform(body, _unrolled), {self.buffer}, lambda _: cell)


def _unrolled(stmt: Stmt) -> Body:
    """No directive can name a producer's own loops once it has moved, so the short ones are unrolled."""
    match stmt:
        case For(kind="serial", body=body) if not breaks(body) and not any(loops(body)):
            return (replace(stmt, kind="unroll") if 0 < (extent_of(stmt) or 0) <= SHORT else stmt,)
    return (stmt,)


def producer_of(name: str, body: Body) -> Producer:
    """Finds the one nest that computes all of a scratch tensor, from inputs that outlast its readers."""
    found = [s.buffer for s, _ in placed(body) if isinstance(s, Alloc) and s.buffer.name == name and s.buffer.shape]
    if len(found) != 1:
        raise Refusal(f"{name} is not the name of one scratch tensor")
    (buffer,), around = found, body
    while len(users := [n for n, stmt in enumerate(around) if buffer in uses((stmt,))]) == 1:
        parts = [part for part in bodies(around[users[0]]) if buffer in uses(part)]
        if len(parts) != 1:
            break
        (around,) = parts
    first, *later = [around[n] for n in users] or around[:1]
    borders = [stmt for stmt in later if is_border(stmt)]
    if buffer not in writes([first]) or buffer in writes(stmt for stmt in later if stmt not in borders):
        raise Refusal(f"{name} is not computed whole by one loop nest")
    variables, nest = _recipe(first, buffer, {loop.var for loop in loops(body)})
    if changed := (reads(nest) - {buffer}) & writes(around[users[0] + 1 : users[-1] + 1]):
        raise Refusal(
            f"{min(s.name for s in changed)}, which {name} is computed from, changes before {name} is last read"
        )
    if any(access.load.checked for access in accesses(nest) + accesses_to(buffer, around)):
        raise Refusal(f"an index of {name}, or of what it is computed from, is only checked on the device")
    position = next(n for n, (stmt, _) in enumerate(placed(body)) if stmt is around[users[0]])
    return Producer(buffer, variables, nest, position)


def _recipe(stmt: Stmt, buffer: Buffer, counters: set[Var]) -> tuple[tuple[Var, ...], Body]:
    """A variable for each axis, and the statements that make the element there."""
    others = writes([stmt]) - declared([stmt]) - {buffer}
    found, first = Interior.of(stmt, buffer), accesses_to(buffer, (stmt,))[0]
    axes = found and found.axes()
    if not (found and axes and first.write) or first.path[len(axes) :] or not others.isdisjoint(reads([stmt])):
        raise Refusal(f"the loops that compute {buffer.name} do not make one element of it at a time")
    body = found.band[-1].body
    if others and _is_read_early(body, buffer):
        raise Refusal(f"{buffer.name} is read for another result before its element is finished")
    body = remove_dead(without(body, others)) if others else body
    if found.margins() != [(0, 0)] * len(axes):
        if any(not counters.isdisjoint(loop.start.free | loop.stop.free) for loop in found.band):
            raise Refusal(f"{buffer.name} is not computed whole by one loop nest")  # the rest may be left from before
        inside = all_of(test for x, _ in axes for test in (x.start <= x.var, x.var < x.stop))
        body = (If(inside, body, (Store(found.cell, zero(buffer.dtype)),)),)
    shifts: dict[Var, Expr] = {loop.var: loop.var - shift for loop, shift in axes if shift}
    return tuple(loop.var for loop, _ in axes), substitute_in(body, shifts) if shifts else body


def _is_read_early(body: Body, buffer: Buffer) -> bool:
    """Whether what stays of a producer reads the element at or before the last statement that writes it."""
    last = max(n for n, stmt in enumerate(body) if buffer in writes([stmt]))
    return buffer in reads(without(body[: last + 1], {buffer}))


def take_producer(name: str, source: Body, kernel: Kernel) -> tuple[Producer, Body]:
    """A tensor's recipe in the `source`, and the kernel's body without the loops that compute it."""
    producer, body = producer_of(name, source), kernel.body
    own = {*producer.variables, *declared(producer.body), *(loop.var for loop in loops(producer.body))}
    needed = uses(producer.body) - own - uses(body)
    if producer.buffer not in declared(body) or not needed <= {param.symbol for param in kernel.params}:
        raise Refusal(f"cannot fuse {name}: it is fused already, or a loop around its producer was changed")
    return producer, without(body, {producer.buffer})  # what it reads must stay until it is put back


def compute_at(body: Body, facts: Facts, producer: Producer, at: set[Var], target: Target) -> Body:
    name = producer.buffer.name
    for loop in (loop for loop in loops(body) if loop.var in at):
        if not reads(producer.body).isdisjoint(writes(loop.body) | {inner.var for inner in loops(loop.body)}):
            raise Refusal(f"what {name} is computed from changes inside {loop.var.name}")
    how = Staging(name, at, producer.buffer.scope, name, target, recipe=producer.into)
    body = interleave(stage(body, facts, how), facts)
    if producer.buffer in uses(body):
        raise Refusal(f"{name} is also read outside that loop")
    return body


def inline(body: Body, facts: Facts, producer: Producer) -> Body:
    buffer = producer.buffer
    result: list[Stmt] = []
    cells: dict[Load, Expr] = {}

    def compute(load: Load) -> Expr:
        if len(producer.body) == 1 and isinstance(only := producer.body[0], Store):
            return substitute(only.value, dict(zip(producer.variables, load.indices, strict=True)))
        if load not in cells:
            cells[load] = cell = Buffer(buffer.name, buffer.dtype)[()]
            valid = simplify(within(load.indices, buffer.shape), facts)  # the read may be on a side not taken
            result.extend((Alloc(cell.buffer), *guarded([valid], producer.into(cell, load.indices))))
        return cells[load]

    for stmt in body:
        cells.clear()
        stmt = map_own(stmt, lambda expr: replace_loads(expr, {buffer}, compute))
        result.append(map_inside(stmt, facts, lambda inner, here: inline(inner, here, producer)))
    return tuple(result)

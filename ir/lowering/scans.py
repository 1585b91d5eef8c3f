"""A concurrent loop with running totals: sum each iteration, scan the sums, then run each iteration from its prefix."""

from collections.abc import Callable
from dataclasses import replace

from ..analysis.classes import reductions_of, totals_only
from ..analysis.reductions import Reduction
from ..build import all_of, any_of, binary, cast, guarded, loop_over, negate, select, variable, within, zero
from ..directives.bind import is_block, thread_axes
from ..directives.refusal import Refusal
from ..directives.split import strip
from ..facts import Facts
from ..nodes import Alloc, Body, Break, Buffer, Const, Expr, For, If, Load, Op, Store, Var, While
from ..plan import Atomic
from ..simplify import renew_buffers, simplify
from ..target import Target
from ..types import U32, U64, DType
from ..walk import by_name, redirect

Resolve = Callable[[For], Body]  # frees a new concurrent loop of its own dependences
READY = 1 << 32  # set in a word whose low half holds a value


def scan(
    loop: For,
    carries: set[Buffer],
    count: Expr,
    facts: Facts,
    target: Target,
    resolve: Resolve,
    inner: Callable[[Body], Body],
) -> Body:
    """`inner` frees the concurrent loops inside each pass."""
    summing = totals_only(loop.body, carries)
    if summing is None:
        raise Refusal(f"cannot scan {loop.var.name}: its running values depend on each other")
    summing, running = renew_buffers(summing), loop.body
    chained = is_block(loop) and _can_wait(target) and thread_axes((loop,))["thread"] >= 32
    chained &= all(carry.dtype.bits == 32 for carry in carries)
    setup: Body = ()
    between: Body = ()
    after: Body = ()
    for carry in by_name(carries):
        update = reductions_of(running, carry).members[0]
        own, start = variable(f"{carry.name}_own", update.identity[0])
        total, declaration = variable(f"{carry.name}_all", update.identity[0])
        summing = (*start, *_renamed(summing, carry, own))
        if chained:
            before = Buffer(f"{carry.name}_before", carry.dtype)[()]
            declaration = (Alloc(total),)
            storage, exchange = _chain(loop, update, own[()], before, count, facts, resolve)
            between += exchange + guarded(
                [loop.var.equals(loop.stop - 1)], (Store(total[()], binary(update.op, before, own[()])),)
            )
        else:
            part, before = (Buffer(f"{carry.name}_{x}", carry.dtype, (count,))[loop.var] for x in ("part", "before"))
            storage = Alloc(part.buffer), Alloc(before.buffer)
            summing += (Store(part, own[()]),)
            step = Store(before, total[()]), *update.merge([total[()]], [part])
            between += resolve(replace(loop, body=step, independent=False))
        exists = simplify(within(update.cells[0].indices, carry.shape), facts)  # a guard inside may see to it
        earlier = select(exists, update.cells[0], update.identity[0])
        current, resume = variable(carry.name, binary(update.op, earlier, before))
        running = (*resume, *_renamed(running, carry, current))
        setup += (*storage, *declaration)
        after += guarded([exists, *[loop.stop > 0] * chained], update.merge(update.cells, [total[()]]))
    summing, running = inner(summing), inner(running)
    if chained:
        return (*setup, replace(loop, body=summing + between + running), *after)
    return (*setup, replace(loop, body=summing), *between, replace(loop, body=running), *after)


def _renamed(body: Body, old: Buffer, new: Buffer) -> Body:
    return redirect(body, {old}, lambda _: new[()])


def _bitcast(value: Expr, dtype: DType) -> Expr:
    return Op("bitcast", (value,), dtype) if value.dtype.is_float or dtype.is_float else cast(value, dtype)


def _can_wait(target: Target) -> bool:
    """Whether a block may wait for earlier ones: NVIDIA's GPUs start blocks in order."""
    return target.vendor == "nvidia" and (target.language != "glsl" or "shaderBufferInt64Atomics" in target.features)


def _chain(
    loop: For, update: Reduction, own: Expr, before: Load, count: Expr, facts: Facts, resolve: Resolve
) -> tuple[Body, Body]:
    """Finds a block's prefix within the launch, so that memory is read once.

    Blocks form groups of as many as there are threads. Each publishes its sum, and the last of a group the
    total so far. A block's threads fetch one of these each, so sums are added in the same order in every run.
    """
    size, dtype = thread_axes((loop,))["thread"], own.dtype
    words = Buffer(f"{update.cells[0].buffer.name}_sums", U64, (simplify(count + count // size + 1, facts),))
    slot, peer = Var("slot"), Var("peer")
    (clearing,) = loop_over(slot, words.shape[0], (Store(words[slot], zero(U64)),))
    place, group = loop.var % size, loop.var // size

    def publish(index: Expr, value: Expr) -> Body:
        return (Atomic(words[index], "add", cast(_bitcast(value, U32), U64) + READY),)

    word = Buffer("word", U64)[()]
    source = select(peer < place, group * size + peer, count + group - 1)
    waiting = While((Store(word, Op("watch", (words[source],), U64)), If(negate(word.equals(0)), (Break(),))))
    fetched, start = variable("fetched", update.identity[0])
    wanted = any_of([peer < place, all_of([peer.equals(size - 1), group > 0])])
    fetch = (Alloc(word.buffer), waiting, Store(fetched[()], _bitcast(cast(word, U32), dtype)))
    step = (*start, If(wanted, fetch), *update.merge([before], [fetched[()]]))
    gather = For(peer, Const(0), Const(size), step, "thread")
    exchange = (
        *publish(loop.var, own),
        Alloc(before.buffer),
        Store(before, update.identity[0]),
        *resolve(gather),
        If(place.equals(size - 1), publish(count + group, binary(update.op, before, own))),
    )
    return (Alloc(words), strip(clearing, facts, size, "block.x", "thread")), exchange

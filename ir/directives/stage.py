"""`stage`: keeping a dense copy of what a body touches of a tensor."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from math import inf, prod

from ..analysis.accesses import Access, accesses, accesses_to, by_buffer, map_loops
from ..analysis.classes import reductions_of
from ..analysis.fills import overwritten
from ..analysis.reductions import Update
from ..build import all_of, cast, constant, guarded, select, within, zero
from ..facts import Facts, extent_of, size_of
from ..linear import linear
from ..nodes import ZERO, Alloc, Body, Buffer, Const, Expr, For, Load, Scope, Store, Var
from ..simplify import holds, simplify, simplify_body
from ..target import Target
from ..walk import breaks, declared, is_static, loops, redirect, replace_expressions, substitute, uses, writes
from .bind import is_block, is_concurrent, is_thread, recheck, thread_axes
from .copies import Copier
from .refusal import Refusal
from .reorder import sink_all
from .replicas import each_replica, merged, replicating
from .tensorize import is_matrix, lanes_in
from .window import Coordinate, Window, window

Recipe = Callable[[Load, tuple[Expr, ...]], Body]  # computes the tensor's element at the indices into a cell
LARGE = 256  # elements of a copy that is worth a proof that it need not be read in
WASTE = 8  # elements of a copy for each access, past which it cannot pay


@dataclass(frozen=True)
class Staging:
    tensor: str
    at: Collection[Var]
    scope: Scope  # `global` copies once for the whole loop; `auto` is shared just if threads are inside
    name: str
    target: Target
    along: Collection[Var] = ()  # a loop to make contiguous; reads that do not move with it are left alone
    recipe: Recipe | None = None
    wasted: list[Buffer] = field(default_factory=list)  # the copies that came out far larger than what is used of them


def stage(body: Body, facts: Facts, how: Staging) -> Body:
    def tensors(loop: For) -> list[Buffer]:
        found = uses(loop.body) - declared(loop.body) if loop.var in how.at else ()
        return [symbol for symbol in found if isinstance(symbol, Buffer) and symbol.name == how.tensor]

    if not any(map(tensors, loops(body))):
        raise Refusal(f"that loop uses no tensor {how.tensor} that is declared outside it")
    if how.scope == "shared":
        body = sink_all(body, facts, is_thread, lambda loop: bool(tensors(loop)) and not is_thread(loop))
    loose: set[Buffer] = set()

    def wraps(loop: For) -> bool:  # a thread's iteration stands for those of the whole block
        return how.scope == "shared" and is_thread(loop) and any(map(tensors, loops((loop,))))

    def change(loop: For, here: Facts) -> Body:
        if any(map(wraps, here.loops)):
            return (loop,)
        whole = how.scope == "global" or wraps(loop)
        region, inside = ((loop,), here) if whole else (loop.body, here.inside(loop))
        if breaks(region):
            raise Refusal(f"cannot stage in {loop.var.name}: it has a `break`")
        if how.scope == "shared" and any(map(is_block, loops(region))):
            raise Refusal(f"a block's shared memory cannot serve {loop.var.name}, which spans several blocks")
        named = {b for inner in loops((loop,)) for b in tensors(inner)} - declared(region)
        for buffer in by_buffer(accesses(region, named.__contains__)):  # in the order of their use
            for group in _groups(accesses_to(buffer, region), how):
                region, exact = _stage(region, inside, group, how)
                loose.update(() if exact else (buffer,))
        return region if whole else (replace(loop, body=region),)

    body = map_loops(body, facts, lambda loop: bool(tensors(loop)) or wraps(loop), change)

    return recheck(body, facts, loose, lambda loop: any(buffer.name == how.name for buffer in declared(loop.body)))


def _groups(found: list[Access], how: Staging) -> list[list[Access]]:
    """Reads of a tensor that start from different places get a copy each."""
    if how.recipe or any(access.write for access in found):
        return [found]
    groups: dict[object, list[Access]] = defaultdict(list)
    for access in (access for access in found if not how.along or not access.load.free.isdisjoint(how.along)):
        inner = {loop.var for loop in access.loops}
        forms = [linear(index) for index in access.load.indices]
        starts = (frozenset(form.terms.items() - form.depending_on(inner).terms.items()) for form in forms)
        groups[tuple(starts) if all(map(is_static, access.load.indices)) else None].append(access)
    if not groups:
        raise Refusal(f"{how.tensor} is not read along that loop")
    return list(groups.values())


def _stage(region: Body, facts: Facts, found: list[Access], how: Staging) -> tuple[Body, bool]:
    """The region with its copies, and whether they touch only what it did."""
    buffer = found[0].buffer
    if any(buffer in index.free for access in found for index in access.load.indices):
        raise Refusal(f"cannot stage {buffer.name}: it is used in its own index")
    launch = next(filter(is_concurrent, facts.loops), None)
    threaded = any(map(is_thread, facts.loops))
    block = (launch,) if launch else region
    axes, lanes = thread_axes(block), lanes_in(block, how.target)
    threads = lanes * axes.get("thread.y", 1) * axes.get("thread.z", 1) if lanes > 1 else axes["thread"]
    scope = how.scope
    if scope == "auto":
        scope = "shared" if not threaded and any(map(is_thread, loops(region))) else "local"
    if scope == "shared" and threaded:
        raise Refusal("the copy would be inside a loop that is bound to threads")
    cells = window(found, region, facts, merged=scope == "shared")
    layout = _layout(cells, found, how, scope)
    updates = reductions_of(region, buffer)
    update = updates.members[0] if updates.alone and isinstance(updates.members[0], Update) else None
    spare = replicating(found, how.along) if update and scope == "shared" else []
    shape = (*(c.extent for c in layout), spare[0].stop) if spare else _padded(layout, cells, found, scope)
    shape = tuple(ZERO if (constant(n) or 0) < 0 else n for n in shape)  # of a loop that never runs
    converts = how.target.kind == "cpu" and buffer.dtype.is_float and not how.recipe and not any(a.write for a in found)
    staged = Buffer(
        how.name, buffer.dtype.widened if converts else buffer.dtype, shape, "auto" if scope == "global" else scope
    )
    used = sum(prod(extent_of(loop) or inf for loop in access.loops) for access in found)
    if (inf if (size := size_of(shape)) is None else size) > LARGE + WASTE * used:
        how.wasted.append(staged)
    moved: dict[Load, Load] = {}
    for n, access in enumerate(found):
        indices = (*(c.positions[n] for c in layout), *(loop.var for loop in spare))
        new = replace(access.load, buffer=staged, dtype=staged.dtype, indices=indices)
        if moved.setdefault(access.load, new) != new:
            raise Refusal(f"cannot stage {buffer.name}: one index of it is used in loops of different extents")
    source = Load(buffer, tuple(cells.source), buffer.dtype, found[0].load.span)
    turned = bool(layout) and layout[-1] is not cells.coordinates[-1]
    by_layout = turned and scope != "shared" and (scope == "global" or how.target.kind == "cpu")
    copier = Copier(layout if by_layout else cells.coordinates, source, facts, how.target)

    def copy(make: Callable[[Load, Load, Expr], Body], condition: Expr) -> Body:
        def cell(places: Mapping[Var, Expr]) -> Body:
            element = replace(source, indices=tuple(substitute(index, places) for index in source.indices))
            return make(staged[tuple(places[c.var] for c in layout)], element, substitute(condition, places))

        if scope == "shared":
            long = turned and (constant(cells.coordinates[-1].extent) or 0) >= 32  # vectors would collide in the banks
            made = copier.together(cell, threads, 1 if long or spare else copier.width())
        else:
            made = copier.alone(cell, scope == "global" and launch is None)
        return simplify_body(made, facts, unwrap=False)

    inside = within(source.indices, buffer.shape)
    covered = None if how.recipe else _covering(found, cells, facts)
    changed = all_of([inside, *_guards_of_writes(found, cells)])
    before: Body = ()
    after: Body = ()
    if recipe := how.recipe:
        before = copy(lambda cell, element, valid: guarded([valid], recipe(cell, element.indices)), inside)
    elif isinstance(update, Update):
        before = copy(lambda cell, *_: each_replica(cell, lambda one: (Store(one, update.identity[0]),)), inside)
        after = copy(lambda cell, element, valid: guarded([valid], merged(update, element, cell)), covered or changed)
    else:
        if covered is None and not _starts_afresh(region, buffer, moved, layout, facts):
            before = copy(
                lambda cell, element, valid: (Store(cell, select(valid, cast(element, cell.dtype), zero(cell.dtype))),),
                inside,
            )
        if any(access.write for access in found):
            after = copy(lambda cell, element, valid: guarded([valid], (Store(element, cell),)), covered or changed)
    region = redirect(region, {buffer}, lambda load: cast(moved.get(load, load), load.dtype))
    if staged.dtype != buffer.dtype:  # the copy has done the widening
        undone = {cast(cast(new, buffer.dtype), new.dtype): new for new in moved.values()}
        region = replace_expressions(region, undone)
    return (Alloc(staged), *before, *region, *after), covered is not None or how.recipe is not None


def _starts_afresh(
    region: Body, buffer: Buffer, moved: dict[Load, Load], layout: list[Coordinate], facts: Facts
) -> bool:
    """Whether every cell of a large copy is written before any is read."""
    shape = tuple(c.extent for c in layout)
    if (size_of(shape) or 0) < LARGE or buffer not in writes(region):
        return False
    dense = replace(buffer, shape=shape)
    return overwritten(redirect(region, {buffer}, lambda x: replace(moved[x], buffer=dense)), dense, {}, facts)


def _layout(cells: Window, found: list[Access], how: Staging, scope: Scope) -> list[Coordinate]:
    """Shared memory keeps the tensor's order, and other copies take the order of the loops."""
    depth = {loop.var: n for access in found for n, loop in enumerate(access.loops)}
    lanes = how.along or {loop.var for access in found for loop in access.loops if loop.kind == "vectorize"}

    threads = {loop.var for access in found for loop in access.loops if is_thread(loop)} if how.along else set()

    def rank(c: Coordinate) -> tuple[bool, int]:
        used = [symbol for position in c.positions for symbol in position.free if symbol in depth]
        deepest = max((depth[symbol] for symbol in used if isinstance(symbol, Var)), default=0)
        return any(symbol in lanes for symbol in used), not threads.isdisjoint(used) if scope == "shared" else deepest

    return sorted(cells.coordinates, key=rank)


def _padded(layout: list[Coordinate], cells: Window, found: list[Access], scope: Scope) -> tuple[Expr, ...]:
    """Lengthens the rows of shared memory where threads walk down its columns."""
    shape = tuple(c.extent for c in layout)
    if scope != "shared" or len(layout) < 2 or (row := constant(shape[-1])) is None:
        return shape
    if any(is_matrix(loop) for access in found for loop in access.loops):  # whose lowering has layouts of its own
        return shape
    threads = {loop.var for access in found for loop in access.loops if is_thread(loop)}
    down = any(not position.free.isdisjoint(threads) for c in layout[:-1] for position in c.positions)
    size = found[0].buffer.dtype.bytes
    if row * size % 32 or not (down or layout[-1] is not cells.coordinates[-1]):
        return shape
    runs = any(abs(c) == 1 and atom not in threads for p in layout[-1].positions for atom, c in linear(p).terms.items())
    runs &= all(
        extent_of(x)
        for access in found
        for x in access.loops
        if x.var in access.load.indices[-1].free and not is_thread(x)
    ) or not any(a.write for a in found)
    return (*shape[:-1], Const(row + max(1, (16 if runs else 4) // size)))


def _guards_of_writes(found: list[Access], cells: Window) -> list[Expr]:
    """Conditions on the coordinates that hold for every cell that is written, besides those of its bounds."""
    each = []
    for n, access in enumerate(found):
        inner = {loop.var for loop in access.loops}
        places = {p: c.var for c in cells.coordinates if isinstance(p := c.positions[n], Var) and p in inner}
        usable = (
            g for g in access.guards if is_static(g) and len(g.free & inner) > 1 and g.free & inner <= places.keys()
        )
        each += [[substitute(guard, places) for guard in usable]] * access.write
    return [guard for guard in each[0] if all(guard in others for others in each)] if each else []


def _covering(found: list[Access], cells: Window, facts: Facts) -> Expr | None:
    """If the first access writes every cell that is used: the condition on the cells that it writes."""
    first = found[0]
    own = {loop.var: loop for loop in first.loops}
    places: dict[Var, Expr] = {}
    for c in cells.coordinates:
        position = c.positions[0]
        if not isinstance(position, Var) or position in places or not (loop := own.get(position)):
            return None
        nested = (n for n, access in enumerate(found) if any(other is loop for other in access.loops))
        if loop.start != ZERO or loop.stop != c.extent or any(c.positions[n] is not position for n in nested):
            return None
        places[position] = c.var
    places |= {var: loop.start for var, loop in own.items() if var not in places and extent_of(loop) == 1}
    unconditional = all(isinstance(step, For) or (isinstance(step, Expr) and is_static(step)) for step in first.path)
    if not (first.write and unconditional and len(places) == len(own)) or any(
        breaks(loop.body) for loop in first.loops
    ):
        return None
    condition = substitute(all_of(first.guards), places)
    for n, access in enumerate(found):
        there = substitute(condition, {c.var: c.positions[n] for c in cells.coordinates})
        if access.load.checked or not holds(there, facts.along(access.path)):
            return None
    return simplify(condition, facts)

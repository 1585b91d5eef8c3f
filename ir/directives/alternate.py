"""`alternate`: two tensors take turns, where a loop computes one from the other and copies it back."""

from dataclasses import replace

from ..analysis.accesses import Access, accesses_to, among, map_loops, scratch_only_in
from ..build import all_of, guarded, maximum, minimum
from ..errors import Span
from ..facts import Facts
from ..linear import Linear, linear
from ..nodes import ZERO, Alloc, Body, Buffer, Expr, For, If, Load, Store, Var
from ..simplify import renew, simplify, simplify_body
from ..walk import breaks, declared, is_static, rebuffer, statements, substitute_in, transform, writes
from .refusal import Refusal


def alternate(body: Body, facts: Facts, chosen: set[Var], doubled: bool) -> Body:
    """With `doubled`, most turns take two steps, through scratch that `compute_at` can keep on the chip."""
    filled = set()

    def change(loop: For, here: Facts) -> Body:
        if loop.kind != "serial":
            raise Refusal("alternate must come before the directives that split or bind loops")
        turns, buffer = _in_turns(loop, here, scratch_only_in(loop.var, body), doubled)
        filled.add(buffer)
        return turns

    return transform(
        map_loops(body, facts, among(chosen), change),
        lambda s: (replace(s, zeroed=False) if isinstance(s, Alloc) and s.buffer in filled else s,),
    )


def _in_turns(loop: For, facts: Facts, temporary: set[Buffer], doubled: bool) -> tuple[Body, Buffer]:
    """Gives the new loop, which copies back only after an odd last step, and the tensor that it now fills."""
    step, back = loop.body[:-1], loop.body[-1:]
    match [stmt for stmt in statements(back) if not isinstance(stmt, For)]:
        case [Store(Load(old, indices), Load(new, same))] if indices == same and old.shape == new.shape:
            pass
        case _:
            raise Refusal(f"{loop.var.name} does not end by copying one tensor to another of its shape")
    produced, (copied,) = accesses_to(new, step), accesses_to(old, back)
    box = _box(copied, loop.var)
    if new not in temporary or breaks(loop.body) or old in writes(step) or not produced:
        raise Refusal(f"{new.name} is not a scratch tensor that only {loop.var.name} computes from {old.name}")
    if (
        box is None
        or _box(produced[0], loop.var) != box
        or not produced[0].write
        or any(access.load != produced[0].load or access.path[: len(box)] != produced[0].path for access in produced)
    ):
        raise Refusal(f"{loop.var.name} does not copy back just the box of {new.name} that it computes")
    if not all(map(is_static, (loop.start, loop.stop))):
        raise Refusal(f"the bounds of {loop.var.name} depend on data")
    cell = tuple(Var(f"{new.name}_{axis}") for axis in range(len(box)))
    inside = all_of(
        test for var, (low, high) in zip(cell, box, strict=True) for test in (low.expr <= var, var < high.expr)
    )
    count, swapped = simplify(maximum(loop.stop - loop.start, 0), facts), {old: new, new: old}

    def at(time: Expr, body: Body) -> Body:
        return renew(substitute_in(body, {loop.var: time}))

    def pair(time: Expr) -> Body:
        return at(time, step) + rebuffer(at(time + 1, step), swapped)

    def two_steps(time: Expr, name: str) -> Body:
        between = replace(new, name=name, scope="auto")
        one = rebuffer(_at_cell(step, produced[0], cell), {new: between})
        first = _over(cell, new.shape, (Store(between[cell], old[cell]), If(inside, one)), "serial", loop.span)
        first = simplify_body(at(time, first), facts, unwrap=False)
        return (Alloc(between), *first, *at(time + 1, rebuffer(step, {old: between})))

    result: Body = ()
    for axis, (low, high) in enumerate(box):  # the borders before and after the box along each axis
        extent, end = new.shape[axis], maximum(high.expr, maximum(low.expr, 0))
        for start, length in (ZERO, minimum(low.expr, extent)), (end, extent - end):
            copy = substitute_in((Store(new[cell], old[cell]),), {cell[axis]: cell[axis] + start})
            shape = (*new.shape[:axis], length, *new.shape[axis + 1 :])
            result += renew(simplify_body(_over(cell, shape, copy, "parallel"), facts, unwrap=False))
    if doubled:
        first = loop.start + loop.var * 4
        four = two_steps(first, f"{new.name}_between") + rebuffer(two_steps(first + 2, f"{old.name}_between"), swapped)
        rest = guarded([count % 4 >= 2], pair(loop.start + count // 4 * 4))
        result += (For(loop.var, ZERO, count // 4, four, span=loop.span), *rest)
    else:
        result += (For(loop.var, ZERO, count // 2, pair(loop.start + loop.var * 2), span=loop.span),)
    return (*result, *guarded([(count % 2).equals(1)], at(loop.stop - 1, loop.body))), new


def _over(cell: tuple[Var, ...], shape: tuple[Expr, ...], body: Body, kind: str, span: Span | None = None) -> Body:
    for var, extent in reversed(list(zip(cell, shape, strict=True))):
        body = (For(var, ZERO, extent, body, kind, span, independent=True),)
    return body


def _at_cell(step: Body, produced: Access, cell: tuple[Var, ...]) -> Body:
    """The statements of a step that compute one element."""
    around = produced.loops
    perfect = [step, *(loop.body for loop in around[:-1])] == [(loop,) for loop in around]
    if not around or not perfect or writes(step) - declared(step) != {produced.buffer}:
        raise Refusal(f"a step is not one perfect nest that writes only {produced.buffer.name}")
    places = zip(produced.load.indices, cell, strict=True)
    values = {x.var: var - (index - x.var) for index, var in places for x in around if x.var in index.free}
    return substitute_in(around[-1].body, {var: linear(value).expr for var, value in values.items()})


def _box(access: Access, time: Var) -> list[tuple[Linear, Linear]] | None:
    """The range along each axis, if one loop runs over each and nothing else surrounds the access."""
    around = {loop.var: loop for loop in access.loops}
    if len(access.path) != len(access.load.indices) or access.load.checked or any(breaks(x.body) for x in access.loops):
        return None
    box = []
    for index in access.load.indices:
        varying = linear(index).depending_on({*(loop.var for loop in access.loops), time})
        match list(varying.terms.items()):
            case [(Var() as var, 1)] if var in around:
                loop, offset = around.pop(var), linear(index) - varying
                box.append((linear(loop.start) + offset, linear(loop.stop) + offset))
            case _:
                return None
    moving = {time, *(loop.var for loop in access.loops)}
    return (
        box if all(is_static(end.expr) and end.expr.free.isdisjoint(moving) for ends in box for end in ends) else None
    )

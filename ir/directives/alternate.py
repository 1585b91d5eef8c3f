"""`alternate`: two tensors take turns, where a loop computes one from the other and copies it back."""

from ..analysis.accesses import Access, accesses_to
from ..build import all_of, guarded, loop_over, maximum, negate
from ..facts import Facts
from ..linear import Linear, linear
from ..nodes import ZERO, Body, Buffer, Expr, For, Load, Store, Var
from ..simplify import renew, simplify
from ..walk import breaks, is_static, rebuffer, statements, substitute_in, writes
from .refusal import Refusal


def alternate(loop: For, facts: Facts, temporary: set[Buffer]) -> tuple[Body, Buffer]:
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
    border = guarded([negate(inside)], (Store(new[cell], old[cell]),))
    for var, extent in reversed(list(zip(cell, new.shape, strict=True))):
        border = loop_over(var, extent, border, "parallel")
    count = simplify(maximum(loop.stop - loop.start, 0), facts)

    def at(time: Expr, body: Body) -> Body:
        return renew(substitute_in(body, {loop.var: time}))

    first = loop.start + loop.var * 2
    pair = at(first, step) + rebuffer(at(first + 1, step), {old: new, new: old})
    pairs = For(loop.var, ZERO, count // 2, pair, span=loop.span)
    return (*border, pairs, *guarded([(count % 2).equals(1)], at(loop.stop - 1, loop.body))), new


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

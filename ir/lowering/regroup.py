"""Trading sums between neighbouring lanes of a matrix unit, so that each stores four side by side and not two."""

from dataclasses import replace

from ..analysis.accesses import accesses
from ..build import loop_over, select, variable
from ..linear import linear
from ..nodes import OFF_CHIP, Alloc, Body, Buffer, Const, Expr, For, Load, Store, Var
from ..units import Unit
from ..walk import declared
from .collectives import from_partner


def pays(unit: Unit, column: For) -> bool:
    """Whether all that a column loop writes is rows of tensors that take aligned vectors of four."""
    own = declared(column.body)
    stores = [access.load for access in accesses(column.body) if access.write and access.buffer not in own]
    rows = all(
        load.buffer.scope in OFF_CHIP
        and load.indices
        and linear(load.indices[-1]).terms.get(column.var) == 1
        and linear(load.buffer.shape[-1]).alignment % 4 == 0
        for load in stores
    )
    return unit.run == 2 and not unit.opaque and bool(stores) and rows


def in_fours(unit: Unit) -> Unit:
    """The layout after the trade. Of each eight sums, an even lane keeps the first pairs and an odd one the last."""

    def sums(lane: Expr, e: Expr) -> tuple[Expr, Expr]:
        row, column = unit.sums(lane // 2 * 2, e // 8 * 8 + e // 4 % 2 * 2)
        return row, column + lane % 2 * 8 + e % 4

    return replace(unit, sums=sums, run=4)


def traded(fragment: Load, lane: Expr) -> tuple[Buffer, Body]:
    """A new array with a fragment's sums as `in_fours` places them. `lane` counts within a sub-group."""
    dtype, count, step, near = fragment.dtype.scalar, fragment.dtype.lanes, Var("pair"), Var("near")
    new = Buffer(f"{fragment.buffer.name}_fours", dtype, (Const(count),), "local")
    *others, start = fragment.indices
    first, last = (fragment.buffer[*others, start + step // 2 * 8 + step % 2 * 2 + near + far] for far in (0, 4))
    odd = (lane % 2).equals(1)
    other, trade = variable("other", from_partner(select(odd, first, last), lane, 1))
    trade += (
        Store(new[step * 4 + near], select(odd, other[()], first)),
        Store(new[step * 4 + near + 2], select(odd, last, other[()])),
    )
    return new, (Alloc(new), *loop_over(step, count // 4, loop_over(near, 2, trade, "unroll"), "unroll"))

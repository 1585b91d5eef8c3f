"""The nests that touch one element of a tensor in each iteration, and the border that they leave."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..build import guarded, loop_over, zero
from ..facts import Facts
from ..linear import linear
from ..nodes import ZERO, Body, Buffer, For, Load, Stmt, Store, Var
from ..simplify import simplify_body
from ..walk import breaks, expressions, is_static, loops, reads
from .accesses import accesses_to

WIDEST_BORDER = 64  # elements


@dataclass(frozen=True)
class Interior:
    band: list[For]  # perfectly nested, each with a range that only sizes decide
    cell: Load

    @staticmethod
    def of(stmt: Stmt, buffer: Buffer) -> "Interior | None":
        """If every access is at one index, and that names each of the outermost loops and no other."""
        found = accesses_to(buffer, (stmt,))
        if not found or any(access.load != found[0].load for access in found):
            return None
        cell, band = found[0].load, list[For]()
        for loop in found[0].loops:
            ranged = all(is_static(end) and end.free.isdisjoint(x.var for x in band) for end in expressions(loop))
            nested = (band[-1].body if band else (stmt,)) == (loop,)
            if nested and ranged and loop.var in cell.free and not breaks(loop.body):
                band.append(loop)
            elif loop.var in cell.free:
                return None
        return Interior(band, cell) if band and not cell.checked and all(map(is_static, cell.indices)) else None

    def axes(self) -> list[tuple[For, int]] | None:
        """The loop along each axis, and what the index adds to its variable, if all the indices are so plain."""
        forms = [linear(index) for index in self.cell.indices]
        found = [(loop, form.const) for form in forms for loop in self.band if form.terms == {loop.var: 1}]
        return found if len({loop.var for loop, _ in found}) == len(forms) == len(self.band) else None

    def margins(self) -> list[tuple[int, int]] | None:
        """How many elements are left before and after the loops along each axis, if those are few."""
        if not (axes := self.axes()):
            return None
        ends = [
            (linear(loop.start + shift), linear(extent - loop.stop - shift))
            for (loop, shift), extent in zip(axes, self.cell.buffer.shape, strict=True)
        ]
        few = all(not end.terms and 0 <= end.const <= WIDEST_BORDER for pair in ends for end in pair)
        return [(before.const, after.const) for before, after in ends] if few else None


def clear_border(buffer: Buffer, margins: list[tuple[int, int]], facts: Facts) -> Iterator[Stmt]:
    """A nest for each axis, which clears both of its ends."""
    for axis, ((before, after), extent) in enumerate(zip(margins, buffer.shape, strict=True)):
        indices = [Var(f"{buffer.name}_{n}") for n in range(len(margins))]
        body: Body = ()
        for start, count, least in ((ZERO, before, 0), (extent - after, after, before)):
            index = start + (var := Var(indices[axis].name))
            store = Store(buffer[(*indices[:axis], index, *indices[axis + 1 :])], zero(buffer.dtype))
            body += loop_over(var, count, guarded([least <= index, index < extent], (store,))) if count else ()
        for n in (n for n in reversed(range(len(margins))) if n != axis and body):
            body = loop_over(indices[n], buffer.shape[n], body, "parallel")
        yield from simplify_body(body, facts, unwrap=False)


def is_border(stmt: Stmt) -> bool:
    """Whether `clear_border` made a statement, given that an earlier one used its tensor."""
    unwritten = isinstance(stmt, For) and not any(loop.span for loop in loops([stmt]))
    return unwritten and not any(isinstance(symbol, Buffer) for symbol in reads([stmt]))

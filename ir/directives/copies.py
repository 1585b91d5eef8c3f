"""The loops that visit every cell of a window."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd

from ..build import constant, digits, loop_over, product
from ..facts import Facts, size_of
from ..linear import Linear, linear
from ..nodes import Body, Expr, Load, Var
from ..simplify import flat_form, simplify
from ..target import Target
from ..units import COLUMN, ROW
from .split import split, strip
from .window import Coordinate

Cell = Callable[[Mapping[Var, Expr]], Body]  # the statements for one cell, given its coordinates
MOST_UNROLLED = 128  # copies in a thread


def lanes_for(target: Target, element_bytes: int) -> int:
    """The most elements that one vector should hold."""
    return max(1, min(16, target.vector_bytes // (max(element_bytes, 4) if target.kind == "cpu" else element_bytes)))


@dataclass(frozen=True)
class Copier:
    coordinates: Sequence[Coordinate]  # outermost first
    source: Load
    facts: Facts
    target: Target

    def width(self) -> int:
        """How many cells along the last coordinate one vector can move."""
        if not self.coordinates or (extent := constant(self.coordinates[-1].extent)) is None:
            return 1
        last, form = self.coordinates[-1].var, flat_form(self.source, self.facts)
        if form.stride(last) != Linear({}, 1):
            return 1
        aligned = 0 if self.target.kind == "cpu" else (form - linear(last)).alignment
        return gcd(lanes_for(self.target, self.source.dtype.bytes), extent, aligned)

    def together(self, cell: Cell, threads: int, width: int) -> Body:
        """A block's threads take consecutive vectors in turn."""
        shape = [c.extent for c in self.coordinates]
        count = simplify(product(shape) // width, self.facts)
        item, lane = Var("item"), Var("lane")
        places = digits(item * width + lane if width > 1 else item, shape)
        body = cell({c.var: place for c, place in zip(self.coordinates, places, strict=True)})
        (loop,) = loop_over(item, count, loop_over(lane, width, body, "vectorize") if width > 1 else body)
        outer = "unroll" if 0 < (constant(count) or 0) <= threads * 16 else "serial"
        return (split(loop, self.facts, [Var("step"), Var("copier")], [threads], [outer, "thread"]),)

    def alone(self, cell: Cell, spread: bool) -> Body:
        """Each coordinate runs as the loop that it stands for did. With `spread`, the outer ones use the device."""
        fresh = {c.var: Var(c.var.name) for c in self.coordinates}
        own = [c for c in self.coordinates if not c.kind.startswith("thread") or spread]
        small = 0 < (size_of(c.extent for c in own) or 0) <= MOST_UNROLLED * self.width()
        body = cell(fresh)
        for n, c in reversed(list(enumerate(own))):
            last = n == len(own) - 1
            kind = "unroll" if small or c.kind == "vthread" else "serial"
            if c.kind == "vectorize" and last:
                kind = "vectorize"
            if spread and (n == 0 or (self.target.kind == "gpu" and kind != "vectorize")):
                kind = "parallel"
            kind = c.kind if c.kind in (ROW, COLUMN) and not spread else kind
            (loop,) = loop_over(fresh[c.var], c.extent, body, kind)
            wide = last and kind in ("serial", "unroll") and self.width() > 1
            body = (strip(loop, self.facts, self.width(), kind, "vectorize") if wide else loop,)
        for c in reversed([c for c in self.coordinates if c not in own]):
            body = loop_over(fresh[c.var], c.extent, body, c.kind)
        return body

"""How the accesses to a tensor move with the loops around them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import ceil, gcd, inf, prod

from ..analysis.accesses import Access, placed
from ..linear import linear
from ..nodes import Body, Buffer, Const, Expr, For, Op, Store, Var, While
from ..walk import expressions, is_static, loops
from .estimates import TYPICAL_TRIPS, Estimates

SCATTERED = 1 << 12  # the stride of an index that follows no pattern
LINE = 128  # bytes that a GPU's cache fetches together
ROW = 32  # steps of one loop that a step of another must pass, to be a row
Extents = Mapping[Var, int]


@dataclass(frozen=True, eq=False)
class Reference:
    """The accesses to a tensor that differ only by constant offsets."""

    buffer: Buffer
    axes: tuple[tuple[dict[Var, float], int, int], ...]  # each loop's step, the spread of the offsets, the extent
    strides: dict[Var, int]
    loops: tuple[Var, ...]  # the inner loops around it
    written: bool
    affine: bool
    alignment: int  # of the start of its rows, in elements
    count: int = 1
    shift: int = 0  # how far along a row it is when the loops start
    turns: int = 1  # of the `while` loops around it
    checked: bool = False  # so that a copy of it would hold whole axes

    def footprint(self, extents: Extents) -> tuple[int, int]:
        """How many elements a box of iterations touches, and how many of them lie in a row."""
        total, run, dense = 1, 1, True
        for steps, spread, size in self.axes:
            points, span = min(spread + 1, self.count), spread + 1
            for var, step in steps.items():
                if (extent := extents.get(var, 1)) > 1:
                    points *= extent
                    span += int(step * (extent - 1))
            total *= (touched := min(points, span, size))
            if dense:
                run *= touched if span <= points else 1
                dense = touched >= size
        if self.diagonal:
            total = min(total, self.count * prod(extents.get(var, 1) for var in self.strides if self.strides[var]))
        return total, run

    def most_lines(self, extents: Extents) -> float:
        """The cache lines that a box of iterations can gather from, wherever data sends it along a short row."""
        if self.affine:
            return inf
        (steps, _, size), *outer = self.axes
        rows = prod(min(prod(extents.get(var, 1) for var in moving), count) for moving, _, count in outer)
        return rows * ceil(
            min(1 + sum(step * (extents.get(x, 1) - 1) for x, step in steps.items()), size) * self.bytes / LINE
        )

    @cached_property
    def diagonal(self) -> bool:
        """Whether a loop moves several of its indices."""
        moving = [var for steps, *_ in self.axes for var in steps]
        return len(set(moving)) < len(moving)

    @property
    def windowed(self) -> bool:
        """Whether several loops move one of its indices, other than as the rows and columns of a flat array."""
        pairs = (pair for steps, *_ in self.axes for pair in pairwise(sorted(steps.values())))
        return any(far < ROW * near or not self.affine for near, far in pairs)

    @property
    def bytes(self) -> int:
        return self.buffer.dtype.bytes

    def scattered(self, var: Var) -> bool:
        return any(steps.get(var) == SCATTERED for steps, *_ in self.axes)


class Influences:
    """The loop variables that the values of a body's tensors and variables change with."""

    def __init__(self, body: Body) -> None:
        self.known: dict[Buffer, frozenset[Var]] = {}
        stores = [(stmt, path) for stmt, path in placed(body) if isinstance(stmt, Store)]
        inner = {loop.var for loop in loops(body)}
        for stmt, path in stores * 2:
            around = [step for step in path if isinstance(step, For)]
            deciding = (*expressions(stmt), *(step for step in path if isinstance(step, Expr)))
            found = self.of(*deciding, *(end for loop in around for end in expressions(loop)))
            if stmt.target.buffer in stmt.value.free:
                found |= {loop.var for loop in around}
            found -= inner - {loop.var for loop in around}  # a loop that does not hold the store leaves it as it is
            self.known[stmt.target.buffer] = found | self.known.get(stmt.target.buffer, frozenset())

    def of(self, *values: Expr) -> frozenset[Var]:
        symbols = (symbol for value in values for symbol in value.free)
        return frozenset().union(*([s] if isinstance(s, Var) else self.known.get(s, ()) for s in symbols))


def slope(index: Expr, var: Var, sizes: Estimates, influences: Influences) -> float | None:
    """How much an index usually grows with a variable, looking through divisions, clamps and wrapping."""
    total = 0.0
    for atom, coefficient in linear(index).terms.items():
        step: float | None = None
        match atom:
            case _ if var not in influences.of(atom):
                continue
            case Op("floordiv", (a, Const(int(by)))) if by > 0:
                step = (inner := slope(a, var, sizes, influences)) and inner / by
            case Op("mod" | "min" | "max", (a, b)) if not (var in influences.of(a) and var in influences.of(b)):
                step = slope(a if var in influences.of(a) else b, var, sizes, influences)
            case Op("abs", (a,)):
                step = slope(a, var, sizes, influences)
            case Op("select", (test, yes, no)) if is_static(test):
                step = slope(yes if sizes.value(test) else no, var, sizes, influences)
            case _ if is_static(atom) and (stride := linear(atom).stride(var)):
                step = sizes.value(stride.expr)
        if step is None:
            return None
        total += coefficient * step
    return total


def reference(
    found: list[Access], band: Sequence[For], written: bool, sizes: Estimates, influences: Influences
) -> Reference:
    first = found[0]
    around = [*band, *first.loops]
    variables = [loop.var for loop in around]
    axes, strides, row, affine, alignment, shift = [], dict.fromkeys(variables, 0), 1, True, 0, 0
    for n, extent in reversed(list(enumerate(first.buffer.shape))):
        index, steps = first.load.indices[n], dict[Var, float]()
        affine &= index.free.isdisjoint(influences.known) and all(map(linear(index).stride, variables))
        for var in variables:
            step = slope(index, var, sizes, influences)
            for loop in first.loops:  # which is taken to start where it last ended
                if loop.var in index.free and var in influences.of(loop.start) and not is_static(loop.start):
                    step = sizes.trips[loop.var] if step is not None and loop.var in linear(index).terms else None
            if step != 0:
                steps[var] = abs(step or SCATTERED)
                strides[var] += int((step or SCATTERED) * row) or 1
        offsets = [linear(access.load.indices[n]).const for access in found]
        size = max(sizes.value(extent) or 1, 1)
        axes.append((steps, max(offsets) - min(offsets), size))
        if n == len(first.buffer.shape) - 1:
            starts = [loop.start for loop in around if loop.var in steps]
            varying = (sizes.alignment(start) for start in starts if not isinstance(start, Const))
            alignment = gcd(sizes.alignment(extent) if n else 0, *varying)
            shift = offsets[0] + sum(int(start.value) for start in starts if isinstance(start, Const))
        row *= size
    count, inner = len({access.load for access in found}), tuple(loop.var for loop in first.loops)
    turns = TYPICAL_TRIPS ** sum(isinstance(step, While) for step in first.path)
    checked = any(access.load.checked for access in found)
    return Reference(
        first.buffer, tuple(axes), strides, inner, written, affine, alignment, count, shift, turns, checked
    )

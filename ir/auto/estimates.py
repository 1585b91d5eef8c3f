"""How large a kernel's tensors are, and how often its loops run."""

from collections import Counter
from collections.abc import Iterable
from math import inf, prod

from ..analysis.accesses import accesses, placed
from ..build import constant, product
from ..facts import Facts, loops_on
from ..linear import linear
from ..nodes import Body, Buffer, Const, Expr, For, If, Kernel, Var, While
from ..simplify import simplify
from ..specialise import Sizes
from ..walk import is_static, loops, substitute

TYPICAL_SIZE = 1024
TYPICAL_TRIPS = 24  # of a loop whose length depends on data
TYPICAL_SIDE = 6  # of each of two such loops, one inside the other
TYPICAL_SAMPLES = 1 << 22  # iterations of an outermost loop whose length is a parameter


class Estimates:
    """Numbers for a kernel's symbols: exact where sizes are fixed, and typical elsewhere."""

    def __init__(self, kernel: Kernel, sizes: Sizes) -> None:
        self.exact_values: dict[Var, Expr] = {
            v: Const(sizes.fixed[v.name]) for v in kernel.sizes if v.name in sizes.fixed
        }
        self.multiples: dict[Var, Expr] = {
            v: v * sizes.multiples.get(v.name, 1) for v in kernel.sizes
        } | self.exact_values
        self.values: dict[Var, Expr] = {
            v: Const(sizes.hints.get(v.name, TYPICAL_SIZE)) for v in kernel.sizes
        } | self.exact_values
        self.guessed = {v for v in kernel.sizes if v.name not in {*sizes.fixed, *sizes.hints}}
        self.trips: dict[Var, int] = {}
        self.note(kernel.body)

    def note(self, body: Body) -> None:
        for loop, path in placed(body):
            if isinstance(loop, For) and loop.var not in self.trips:
                trips = self.value(loop.stop - loop.start)
                trips = self._guess(loop, loops_on(path), bool(path)) if trips is None else trips
                self.trips[loop.var] = max(trips, 1)
                self.values[loop.var] = Const((self.value(loop.start) or 0) + trips // 2)

    def _guess(self, loop: For, around: list[For], inner: bool) -> int:
        """The trips of a loop whose length the sizes do not settle."""
        along = [(a.buffer, a.load.indices.index(loop.var)) for a in accesses(loop.body) if loop.var in a.load.indices]
        if shared_out := [buffer for buffer, axis in along if axis == 0]:  # between the outer iterations
            return (self.value(shared_out[0].shape[0]) or 0) // self.runs(around)
        if along and is_static(loop.start) and not is_static(loop.stop):  # the part of a padded row that is in use
            return (self.value(along[0][0].shape[along[0][1]]) or 0) // 2
        if not inner:
            return TYPICAL_SAMPLES if is_static(loop.stop) else TYPICAL_TRIPS
        paired = any(not is_static(x.stop - x.start) for x in (*around[-1:], *loops(loop.body)))
        return TYPICAL_SIDE if paired else TYPICAL_TRIPS

    def value(self, expr: Expr) -> int | None:
        return constant(simplify(substitute(expr, self.values), Facts()))

    def exact(self, expr: Expr) -> int | None:
        return constant(simplify(substitute(expr, self.exact_values), Facts()))

    def alignment(self, expr: Expr) -> int:
        return linear(simplify(substitute(expr, self.multiples), Facts())).alignment

    def count(self, buffer: Buffer) -> int:
        return prod(max(self.value(extent) or 1, 1) for extent in buffer.shape)

    def growth(self, buffer: Buffer) -> Counter[Var]:
        """How many of its extents grow with each size of which nothing is known."""
        return Counter(size for extent in buffer.shape for size in self.guessed & extent.free)

    def exact_bytes(self, buffer: Buffer) -> float:
        """Infinite unless the fixed sizes settle it."""
        return (self.exact(product(buffer.shape)) or inf) * buffer.dtype.bytes

    def is_fixed(self, loop: For) -> bool:
        """Whether a loop's range depends on sizes alone."""
        return loop.start.free | loop.stop.free <= self.multiples.keys()

    def is_long(self, loop: For) -> bool:
        return self.trips[loop.var] >= 16

    def runs(self, around: Iterable[For]) -> int:
        """How often the body of some nested loops runs."""
        return prod(self.trips[loop.var] for loop in around)

    def work(self, body: Body) -> int:
        """How many statements run, or 1 if none does."""
        paths = (path for stmt, path in placed(body) if not isinstance(stmt, For | While | If))
        return max(sum(prod(map(self._turns, path)) for path in paths), 1)

    def _turns(self, step: For | While | Expr) -> int:
        return self.trips.get(step.var, 1) if isinstance(step, For) else TYPICAL_TRIPS if isinstance(step, While) else 1

"""How large a kernel's tensors are, and how often its loops run."""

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
        self.trips: dict[Var, int] = {}
        self.note(kernel.body)

    def note(self, body: Body) -> None:
        for loop, path in placed(body):
            if isinstance(loop, For) and loop.var not in self.trips:
                trips = self.value(loop.stop - loop.start)
                if trips is None:  # the outer iterations may share out a tensor between them
                    runs = self.runs(loops_on(path))
                    indexed = [a.buffer for a in accesses(loop.body) if a.load.indices[:1] == (loop.var,)]
                    guess = TYPICAL_TRIPS if path or not is_static(loop.stop) else TYPICAL_SAMPLES
                    if any(not is_static(x.stop - x.start) for x in (*loops_on(path)[-1:], *loops(loop.body))):
                        guess = TYPICAL_SIDE if path else guess
                    trips = (self.value(indexed[0].shape[0]) or 0) // runs if indexed else guess
                self.trips[loop.var] = max(trips, 1)
                self.values[loop.var] = Const((self.value(loop.start) or 0) + trips // 2)

    def value(self, expr: Expr) -> int | None:
        return constant(simplify(substitute(expr, self.values), Facts()))

    def exact(self, expr: Expr) -> int | None:
        return constant(simplify(substitute(expr, self.exact_values), Facts()))

    def alignment(self, expr: Expr) -> int:
        return linear(simplify(substitute(expr, self.multiples), Facts())).alignment

    def count(self, buffer: Buffer) -> int:
        return prod(max(self.value(extent) or 1, 1) for extent in buffer.shape)

    def exact_bytes(self, buffer: Buffer) -> float:
        """Infinite unless the fixed sizes settle it."""
        return (self.exact(product(buffer.shape)) or inf) * buffer.dtype.bytes

    def is_fixed(self, loop: For) -> bool:
        """Whether a loop's range depends on sizes alone."""
        return loop.start.free | loop.stop.free <= self.multiples.keys()

    def runs(self, around: Iterable[For]) -> int:
        """How often the body of some nested loops runs."""
        return prod(self.trips[loop.var] for loop in around)

    def work(self, body: Body) -> int:
        """How many statements run."""
        return sum(
            prod(
                self.trips.get(s.var, 1) if isinstance(s, For) else TYPICAL_TRIPS
                for s in path
                if not isinstance(s, Expr)
            )
            for stmt, path in placed(body)
            if not isinstance(stmt, For | While | If)
        )

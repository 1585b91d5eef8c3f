"""Freeing a large product from what would keep it off the matrix unit, or slow its tiles."""

from collections.abc import Iterator
from functools import partial
from itertools import dropwhile

from ..analysis.accesses import placed
from ..directives.absorb import inlined
from ..directives.pack import Packable
from ..directives.tabulate import Repeated
from ..nodes import Alloc, Expr, For, Op
from ..units import units
from ..walk import is_static, subexpressions
from .arrange import Move, Moves, distributed
from .matrix_tiles import MatrixTiles
from .nest import Nest

SHORTEST_SIDE, SHORTEST_DEPTH = 32, 128  # at which the unit repays a trip through scratch memory
DEAR_FACTOR, MANY_SUMS = 5, 128  # operations in a factor, and uses of each value, that repay it without a unit


class MatrixMoves(Moves):
    def _products(self) -> Iterator[tuple[Packable, list[For]]]:
        """Each with the loops around it."""
        sizes = self.sizes
        for loop, outer in self.arranged.free_loops():
            for product in filter(None, map(Packable.of, inlined(loop.body) if len(outer) > 1 else ())):
                around, (a, b) = [*outer, loop], (factor.free for factor in product.factors)
                rows, columns, both = ([x for x in around if x.var in own] for own in (a - b, b - a, a & b))
                depth = [x for x in both if x.var not in product.cell.free and not x.independent]
                if min(sizes.runs(rows), sizes.runs(columns)) >= SHORTEST_SIDE and sizes.runs(depth) >= SHORTEST_DEPTH:
                    yield product, around

    def _has_a_unit(self, product: Packable) -> bool:
        return product.narrow and any(units(self.target, product.dtype))

    def packings(self) -> Iterator[Move]:
        """A factor that is gathered or computed becomes a tensor, if each of its values serves many sums."""
        for product, around in self._products():
            loop, unit = around[-1], self._has_a_unit(product)
            path = next((*path, loop) for stmt, path in placed(self.arranged.state.body) if stmt is loop)
            repeats = (self.arranged.repeats(Repeated(loop, path, factor)) for factor in product.computed)
            dear = unit or any(_operations(factor) >= DEAR_FACTOR for factor in product.computed)
            if dear and min(repeats, default=0) >= (SHORTEST_SIDE if unit else MANY_SUMS):
                yield Move("pack", (loop.var,), grows=True)

    def isolations(self) -> Iterator[Move]:
        """A product gets a nest to itself, by distributing the loops around it from the innermost outward."""
        state = self.arranged.state
        for product, around in (found for found in self._products() if self._has_a_unit(found[0])):
            nests = (Nest.of(x, state.facts.along(around[:n]), self.sizes) for n, x in enumerate(around))
            if not product.computed and not any(MatrixTiles.of(x, state.target, state.kernel.fast_math) for x in nests):
                moving = product.factors[0].free | product.factors[1].free
                inner = around[next(n for n, loop in enumerate(around) if loop.var in moving) :]
                chosen = tuple(loop.var for loop in dropwhile(_is_perfect, inner[::-1]))
                outside = [var for var in chosen if var is not around[-1].var]
                in_parts = outside and all(outside[0] in factor.free for factor in product.factors)
                if chosen and not in_parts:  # or each part of a sum would have all of the scratch
                    yield Move("distribute", chosen, grows=True, write=partial(distributed, chosen))


def _operations(factor: Expr) -> int:
    return sum(isinstance(node, Op) and not is_static(node) for node in set(subexpressions(factor)))


def _is_perfect(loop: For) -> bool:
    return sum(not isinstance(stmt, Alloc) for stmt in loop.body) == 1

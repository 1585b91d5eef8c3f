"""Freeing a large product of narrow types from what would keep it off the matrix unit."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import dropwhile

from ..analysis.accesses import placed
from ..directives.pack import Packable
from ..directives.tabulate import Repeated
from ..nodes import Alloc, For, Var
from ..units import units
from ..walk import evaluated
from .arrange import Move, Moves
from .matrix_tiles import MatrixTiles
from .nest import Nest
from .script import Script

SHORTEST_SIDE, SHORTEST_DEPTH = 32, 128  # at which the unit repays a trip through scratch memory


class MatrixMoves(Moves):
    @cached_property
    def _wanted(self) -> bool:
        """Whether the target has a unit for a type that the kernel uses."""
        state = self.arranged.state
        return any(any(units(state.target, dtype)) for dtype in {node.dtype for node in evaluated(state.body)})

    def _products(self) -> Iterator[tuple[Packable, list[For]]]:
        """Each with the loops around it."""
        target, sizes = self.target, self.sizes
        for loop, outer in self.arranged.free_loops() if self._wanted else ():
            for product in filter(None, map(Packable.of, loop.body)):
                around, (a, b) = [*outer, loop], (factor.free for factor in product.factors)
                rows, columns, both = ([x for x in around if x.var in own] for own in (a - b, b - a, a & b))
                depth = [x for x in both if x.var not in product.cell.free and not x.independent]
                wide = min(sizes.runs(rows), sizes.runs(columns)) >= SHORTEST_SIDE
                if wide and sizes.runs(depth) >= SHORTEST_DEPTH and any(units(target, product.dtype)):
                    yield product, around

    def packings(self) -> Iterator[Move]:
        """A factor that is gathered or computed becomes a tensor, if each of its values serves many sums."""
        for product, around in self._products():
            loop = around[-1]
            path = next((*path, loop) for stmt, path in placed(self.arranged.state.body) if stmt is loop)
            factors = (Repeated(loop, path, factor) for factor in product.computed)
            if product.computed and all(self.arranged.repeats(factor) >= SHORTEST_SIDE for factor in factors):
                yield Move("pack", (loop.var,), grows=True)

    def isolations(self) -> Iterator[Move]:
        """A product gets a nest to itself, by distributing the loops around it from the innermost outward."""
        state = self.arranged.state
        for product, around in self._products():
            nests = (Nest.of(x, state.facts.along(around[:n]), self.sizes) for n, x in enumerate(around))
            if not product.computed and not any(MatrixTiles.of(x, state.target, state.kernel.fast_math) for x in nests):
                moving = product.factors[0].free | product.factors[1].free
                inner = around[next(n for n, loop in enumerate(around) if loop.var in moving) :]
                chosen = tuple(loop.var for loop in dropwhile(_is_perfect, inner[::-1]))
                outside = [var for var in chosen if var is not around[-1].var]
                in_parts = outside and all(outside[0] in factor.free for factor in product.factors)
                if chosen and not in_parts:  # or each part of a sum would have all of the scratch
                    yield Move("distribute", chosen, grows=True, write=partial(_distribute, chosen))


def _is_perfect(loop: For) -> bool:
    return sum(not isinstance(stmt, Alloc) for stmt in loop.body) == 1


def _distribute(chosen: tuple[Var, ...], script: Script) -> None:
    for var in chosen:
        script.add("distribute", var)

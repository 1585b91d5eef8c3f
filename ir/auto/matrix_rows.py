"""Rows that each multiply short vectors by common matrices, with any work between: a matrix unit takes many at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ..analysis.accesses import placed
from ..analysis.products import Product
from ..facts import loops_on
from ..nodes import Buffer, For, Load, Var
from ..target import Target
from ..units import unit_for
from ..walk import declared, is_static, writes
from .nest import Nest
from .script import Option, Script

MOST_SUMS = 192  # in a lane
SHAPES = ((2, 64), (1, 64), (4, 32), (4, 16), (8, 16), (2, 16))  # groups in a block, and rows in a group


@dataclass(frozen=True)
class RowProduct:
    """`sums[column] += vector[depth] * matrix[depth, column]`"""

    column: For
    depth: For
    vector: Load
    matrix: Load
    around: tuple[For, ...]


def _products(nest: Nest) -> Iterator[RowProduct]:
    own = declared(nest.body)
    for stmt, path in placed(nest.body):
        around = loops_on(path)
        if len(around) < 2 or not (found := Product.of(stmt)) or not found.narrow or found.cell.buffer not in own:
            continue
        column, depth = sorted(around[-2:], key=lambda loop: loop.var not in found.cell.free)
        a, b = (factor.value for factor in found.factors)
        a, b = (b, a) if column.var in a.free else (a, b)
        if isinstance(a, Load) and isinstance(b, Load) and found.cell.indices == (column.var,):
            common = b.buffer not in own | writes(nest.body) and all(map(is_static, (*a.indices, *b.indices)))
            if common and nest.exact(column) and nest.exact(depth):
                yield RowProduct(column, depth, a, b, tuple(around[:-2]))


@dataclass
class MatrixRows:
    nest: Nest
    target: Target
    products: list[RowProduct]
    row: Var

    @staticmethod
    def of(nest: Nest, target: Target) -> "MatrixRows | None":
        products = list(_products(nest))
        rows = [x for x in nest.band if all(x.var not in product.matrix.free for product in products)]
        arounds = {tuple(loop.var for loop in product.around) for product in products}
        if not rows or len(arounds) != 1 or len(products[0].around) > 1 or nest.fused or not nest.regular:
            return None
        row = max(rows, key=nest.trips)
        runs = sum(nest.sizes.runs([*product.around, product.column, product.depth]) for product in products)
        suits = all(x.independent for x in nest.band) and nest.trips(row) >= 16 and runs >= nest.sizes.runs(nest.hot)
        return MatrixRows(nest, target, products, row.var) if suits else None

    def options(self) -> Iterator[Option]:
        for stages in (2, 3, 1):
            yield from (partial(self.write, *shape, stages) for shape in SHAPES if self._fits(*shape, stages))

    def _fits(self, groups: int, rows: int, stages: int) -> bool:
        nest, target, dtype = self.nest, self.target, self.products[0].matrix.dtype
        tiles = [(rows, nest.trips(product.column), nest.trips(product.depth)) for product in self.products]
        units = [unit_for(target, dtype, tile) for tile in tiles]
        if not (unit := units[0]) or not all(other and other.rows for other in units):
            return False
        sums = sum(rows * columns for _, columns, _ in tiles) / unit.lanes
        shared = sum(stages * columns * depth + groups * rows * depth for _, columns, depth in tiles) * dtype.bytes
        return (
            sums <= MOST_SUMS / (1 if unit.chains else 2)
            and shared <= target.shared_bytes
            and groups * unit.lanes <= target.max_threads
            and (groups * rows < 2 * nest.trips(self.row) or (groups, rows) == SHAPES[-1])
        )

    def write(self, groups: int, rows: int, stages: int, script: Script) -> None:
        nest, steps = self.nest, [loop.var for loop in self.products[0].around]
        others = [loop.var for loop in nest.band if loop.var is not self.row]
        parts = script.split(self.row, g=groups, i=rows)
        blocks, group = [*others, parts["b"]], [parts["g"]] if "g" in parts else []
        script.reorder([*blocks, *group, *steps, parts["i"]])
        script.bind_blocks(blocks)
        script.mark(parts.get("g"), "thread.y")
        places: dict[Buffer, Var] = {}
        for load in (load for product in self.products for load in (product.vector, product.matrix)):
            if load.buffer not in declared(nest.body):
                places[load.buffer] = steps[0] if load.free & {*steps} else places.get(load.buffer, blocks[-1])
        for buffer, place in places.items():
            script.stage(buffer, place, "shared")
        for product in self.products:
            script.add("tensorize", parts["i"], product.column.var, product.depth.var)
        if steps and steps[0] in places.values():
            script.add("pipeline", steps[0], stages)

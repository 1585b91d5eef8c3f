"""Contractions of narrow types, in tiles for the target's matrix unit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from math import ceil, inf, prod

from ..analysis.accesses import placed
from ..analysis.products import Product
from ..nodes import Buffer, For, Load, Var
from ..target import Target
from ..units import Unit, nvidia_generation, unit_for
from ..walk import bodies, declared, is_static, statements, writes
from .gpu_model import MEMORY_RATE, shared_pool
from .nest import Nest, chain
from .references import LINE
from .script import Script

SMALLEST = 8  # extent along any axis that is worth a unit
MOST_SUMS = 128  # in a lane
BAND = 8  # rows of blocks that run together, so that they find each other's operands in the cache
Sides = tuple[list[Var], list[Var]]  # the band's loops that only the first or only the second factor moves with


@dataclass(frozen=True)
class Tiling:
    groups: tuple[int, int]  # of lanes, along a block's rows and columns
    tile: tuple[int, int]  # of a group
    chunk: int  # of the depth, between two barriers
    stages: int

    @property
    def block(self) -> tuple[int, int]:
        return self.groups[0] * self.tile[0], self.groups[1] * self.tile[1]


@dataclass
class MatrixTiles:
    nest: Nest
    target: Target
    products: list[Product]
    sides: Sides
    depth: list[For]

    @staticmethod
    def of(nest: Nest, target: Target, finite: bool) -> "MatrixTiles | None":
        """If the nest's inner loops hold only contractions that a unit can run, with any work before and after."""
        depth = nest.hot
        if not (depth and nest.band and nest.regular) or nest.fused or chain(depth[0]) != depth:
            return None
        if depth[0] not in nest.body or not all(loop.independent for loop in nest.band):
            return None
        inner = [Product.of(stmt, path) for stmt, path in placed((depth[0],)) if not bodies(stmt)]
        products = [product for product in inner if product and product.narrow]
        if not products or len(products) < len(inner):
            return None
        first = products[0]
        rows, columns = _sides(first, nest)
        along = first.cell.indices[-1] if first.cell.indices else _last_written(nest)
        turned = along in rows and (not first.cell.indices or along is nest.axes[0].var)
        sides = (columns, rows) if turned else (rows, columns)
        products = [product.with_rows(sides[0]) for product in products]
        found = MatrixTiles(nest, target, products, sides, depth)
        apart = len({product.cell.buffer for product in products}) == len(inner)
        level = len(inner) in (1, len(depth[-1].body))  # several must lie directly in the loop, to be distributed
        return found if apart and level and all(found._suits(product, finite) for product in products) else None

    @cached_property
    def operands(self) -> list[Load]:
        values = (factor.value for product in self.products for factor in product.factors)
        return [value for value in dict.fromkeys(values) if isinstance(value, Load)]

    def _suits(self, product: Product, finite: bool) -> bool:
        nest, cell, steps = self.nest, product.cell, {loop.var for loop in self.depth}
        here, factors = nest.facts.along([*nest.band, *self.depth]), product.factors
        either = any if finite or not cell.dtype.is_float else all
        return (
            all(isinstance(f.value, Load) and f.value.dtype == self.operands[0].dtype for f in factors)
            and _sides(product, nest) == self.sides
            and min(*self.extents, nest.trips(self.depth[-1])) >= SMALLEST
            and cell.free.isdisjoint(steps)
            and all(loop.kind == "serial" and loop.start.free.isdisjoint(steps) for loop in self.depth)
            and all(loop.stop.free.isdisjoint([*steps, *self.sides[0], *self.sides[1]]) for loop in self.depth)
            and all(self.depth[-1].var in load.free and not load.checked for load in self.operands)
            and all(all(map(is_static, x.indices)) and x.buffer not in writes(nest.body) for x in self.operands)
            and all(f.pads(guard, here) for f in factors for guard in f.guards)
            and all(is_static(g) and either(f.pads(g, here) for f in factors) for g in product.guards)
            and sum(isinstance(stmt, For) for stmt in statements(nest.body)) == len(self.depth)
        )

    @property
    def extents(self) -> list[int]:
        return [prod(map(self.nest.trips, side)) for side in self.sides]

    def unit(self, tiling: Tiling) -> Unit | None:
        return unit_for(self.target, self.operands[0].dtype, (*tiling.tile, tiling.chunk))

    def options(self) -> Iterator[Callable[[Script], None]]:
        tiles = [*product((16, 32, 64), (16, 32, 64)), (64, 128), (64, 192), (64, 256), (128, 64), (128, 128)]
        depths = (32, 64) if self.target.language == "hip" else (32, 64, 128)  # HIP loads a chunk's fragments early
        chunks = [size // self.operands[0].dtype.bytes for size in depths]
        stages = (1, 2, 3, 4, 5) if nvidia_generation(self.target) else (1, 2)
        groups = [(1, 1), (2, 1), (1, 2), (2, 2), (3, 1), (4, 1), (2, 4), (4, 2)]
        costs = {t: self.cost(t) for t in (Tiling(*point) for point in product(groups, tiles, chunks, stages))}
        for tiling in sorted((t for t in costs if costs[t] < inf), key=costs.__getitem__):
            yield partial(self.write, tiling)

    def cost(self, tiling: Tiling) -> float:
        """Cycles: the longest of multiplying, reading shared memory and filling it, plus what they cannot hide."""
        if not (unit := self.unit(tiling)):
            return inf
        nest, target, size = self.nest, self.target, self.operands[0].dtype.bytes
        (rows, columns), groups, count = tiling.block, prod(tiling.groups), len(self.products)
        threads, sums = groups * unit.lanes, count * prod(tiling.tile) // unit.lanes
        lines = sum(columns if load.free.isdisjoint(self.sides[0]) else rows for load in self.operands)
        step = lines * tiling.chunk * size
        background = nvidia_generation(target) and tiling.stages > 1 and all(self._aligned(x) for x in self.operands)
        shared = tiling.stages * step
        if unit.opaque:
            shared += (
                tiling.stages * 16 * max(lines, len(self.operands) * tiling.chunk)
                + 8 * count * groups * unit.count * unit.lanes
            )
        fragments = sum(tiling.tile) * unit.held * size / 64 if unit.operands else 0
        held = (0 if background else step / threads / 4) + fragments
        registers = sums + held + 40
        limit = min(250, 65536 // threads) if target.vendor == "nvidia" else 175  # other compilers hoist more
        if threads > target.max_threads or shared > target.shared_bytes or sums > MOST_SUMS or registers > limit:
            return inf
        batch = nest.points // prod(self.extents)
        blocks = batch * prod(ceil(n / each) for n, each in zip(self.extents, tiling.block, strict=True))
        steps = prod(map(nest.trips, self.depth[:-1])) * ceil(nest.trips(self.depth[-1]) / tiling.chunk)
        if tiling.stages > (max(steps, 2) if background else 2):
            return inf
        turns = ceil(blocks / target.units)
        resident = max(1, min(turns, shared_pool(target) // (shared + 1024), int(65536 // (registers * threads))))
        rate = (4096 if unit.asynchronous else 2560 if target.vendor == "nvidia" else 1024) // size
        multiplying = count * rows * columns * tiling.chunk / rate / min(1, resident * threads / 128)
        again = tiling.tile[0] // unit.shape[0] if unit.asynchronous else 1  # each instruction reads the columns anew
        reading = (count * groups * (tiling.tile[0] + again * tiling.tile[1]) * tiling.chunk * size + step) / 128
        early = max(tiling.stages - 1 - unit.asynchronous, 0.5) if background else 0.7 + 0.1 * tiling.stages  # steps
        waiting = (60 + 150 / early**2) / resident**0.5
        busy = not unit.asynchronous or len(self.depth) > 1  # the threads load fragments, or gather a tile, all at once
        waiting += 0.6 * reading / resident**2 * busy
        waiting += 150 * (again - 1)  # more groups would hide each other's waits
        fetching = nest.bytes / MEMORY_RATE / (blocks * steps) * max(LINE / (tiling.chunk * size), 1)
        each = (multiplying**4 + reading**4 + (step / 56) ** 4 + fetching**4) ** 0.25 + waiting
        return float(turns * (steps * each + (2500 + rows * columns / 6) / resident**0.5))

    def _aligned(self, load: Load) -> bool:
        return self.nest.sizes.alignment(load.buffer.shape[-1]) * load.dtype.bytes % 4 == 0

    def write(self, tiling: Tiling, script: Script) -> None:
        nest = self.nest
        batch = [loop.var for loop in nest.band if all(loop.var not in side for side in self.sides)]
        if (order := [*batch, *self.sides[0], *self.sides[1]]) != [loop.var for loop in nest.band]:
            script.reorder(order)
        down, across = (ceil(n / each) for n, each in zip(self.extents, tiling.block, strict=True))
        banded = down % BAND == 0 and down > BAND and across > BAND
        rows = script.split(script.fuse(self.sides[0]), s=BAND * banded, g=tiling.groups[0], i=tiling.tile[0])
        columns = script.split(script.fuse(self.sides[1]), g=tiling.groups[1], i=tiling.tile[1])
        depth = script.split(self.depth[-1].var, "o", i=tiling.chunk)
        steps = script.fuse([*(loop.var for loop in self.depth[:-1]), depth["o"]])
        blocks = [*batch, rows["b"], columns["b"], *([rows["s"]] if banded else [])]
        groups = [side["g"] for side in (rows, columns) if "g" in side]
        script.reorder([*blocks, *groups, steps, rows["i"], columns["i"], depth["i"]])
        script.bind_blocks(blocks)
        for axis, var in zip("yz", groups[::-1], strict=False):
            script.add("bind", var, f"thread.{axis}")
        for buffer in (each.cell.buffer for each in self.products if each.cell.buffer not in declared(nest.body)):
            script.stage(buffer, [*blocks, *groups][-1], "local")
        for buffer in dict[Buffer, None].fromkeys(load.buffer for load in self.operands):
            script.stage(buffer, steps, "shared")
        for var in script.distribute(depth["i"], len(self.products)):
            script.add("tensorize", rows["i"], columns["i"], var)
        script.add("pipeline", steps, tiling.stages)


def _sides(product: Product, nest: Nest) -> Sides:
    a, b = (factor.expr.free for factor in product.factors)
    rows, columns = ([loop.var for loop in nest.band if loop.var in own] for own in (a - b, b - a))
    return rows, columns


def _last_written(nest: Nest) -> Var | None:
    """The band's loop along which the results lie side by side."""
    return next((x.var for ref in nest.references if ref.written for x in nest.band if ref.strides[x.var] == 1), None)

"""A contraction of narrow types, in tiles for the target's matrix unit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil, inf, prod

from ..analysis.accesses import placed
from ..build import conjuncts
from ..directives.tensorize import Factor, product_in
from ..nodes import Buffer, Expr, For, Load, Var
from ..target import Target
from ..units import Unit, nvidia_generation, unit_for
from ..walk import declared, is_static, statements, writes
from .gpu_model import shared_pool
from .nest import Nest, chain
from .script import Script

SMALLEST = 8  # extent along any axis that is worth a unit
MOST_SUMS = 128  # in a lane
BAND = 8  # rows of blocks that run together, so that they find each other's operands in the cache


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
    cell: Load
    operands: tuple[Load, Load]
    sides: tuple[list[Var], list[Var]]  # the band's loops that only one operand moves with
    depth: list[For]

    @staticmethod
    def of(nest: Nest, target: Target, finite: bool) -> "MatrixTiles | None":
        """If the nest is one contraction that a unit can run, with any work before and after each sum."""
        depth, band = nest.hot, [loop.var for loop in nest.band]
        if not (depth and band and nest.regular) or nest.fused or chain(depth[0]) != depth or depth[0] not in nest.body:
            return None
        inner = [(stmt, path) for stmt, path in placed((depth[0],)) if not hasattr(stmt, "body")]
        if len(inner) != 1 or not (parts := product_in(inner[0][0])):
            return None
        cell, a, b = parts
        if not isinstance(a.value, Load) or not isinstance(b.value, Load) or a.value.dtype != b.value.dtype:
            return None
        if nest.axes[0].var in a.value.free - b.value.free and nest.axes[0].var in cell.indices[-1:]:
            a, b = b, a
        if not all(loop.independent for loop in nest.band):
            return None
        if not cell.indices and _last_written(nest) in a.value.free - b.value.free:
            a, b = b, a
        assert isinstance(a.value, Load) and isinstance(b.value, Load)
        rows, columns = ([v for v in band if v in x.expr.free - y.expr.free] for x, y in ((a, b), (b, a)))
        found = MatrixTiles(nest, target, cell, (a.value, b.value), (rows, columns), depth)
        guards = [part for step in inner[0][1] if isinstance(step, Expr) for part in conjuncts(step)]
        return found if found._suits(a, b, guards, finite) else None

    def _suits(self, a: Factor, b: Factor, guards: list[Expr], finite: bool) -> bool:
        nest, cell, steps = self.nest, self.cell, {loop.var for loop in self.depth}
        here = nest.facts.along([*nest.band, *self.depth])
        either = finite or not cell.dtype.is_float
        return (
            a.value.dtype.widened == cell.dtype
            and min(*self.extents, nest.trips(self.depth[-1])) >= SMALLEST
            and cell.free.isdisjoint(steps)
            and all(loop.kind == "serial" and loop.start.free.isdisjoint(steps) for loop in self.depth)
            and all(loop.stop.free.isdisjoint([*steps, *self.sides[0], *self.sides[1]]) for loop in self.depth)
            and all(self.depth[-1].var in load.free and not load.checked for load in self.operands)
            and all(all(map(is_static, x.indices)) and x.buffer not in writes(nest.body) for x in self.operands)
            and all(f.pads(guard, here) for f in (a, b) for guard in f.guards)
            and all(is_static(g) and (any if either else all)(f.pads(g, here) for f in (a, b)) for g in guards)
            and sum(isinstance(stmt, For) for stmt in statements(nest.body)) == len(self.depth)
        )

    @property
    def extents(self) -> list[int]:
        return [prod(map(self.nest.trips, side)) for side in self.sides]

    def unit(self, tiling: Tiling) -> Unit | None:
        return unit_for(self.target, self.operands[0].dtype, (*tiling.tile, tiling.chunk))

    def options(self) -> Iterator[Callable[[Script], None]]:
        tiles = [*product((16, 32, 64), (16, 32, 64)), (64, 128), (64, 192), (64, 256), (128, 64), (128, 128)]
        depths = (
            (32, 64, 128) if self.target.language != "hip" else (32, 64)
        )  # HIP loads a whole chunk's fragments early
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
        (rows, columns), groups = tiling.block, prod(tiling.groups)
        threads, sums = groups * unit.lanes, prod(tiling.tile) // unit.lanes
        step = (rows + columns) * tiling.chunk * size
        background = nvidia_generation(target) and tiling.stages > 1 and all(self._aligned(x) for x in self.operands)
        shared = tiling.stages * step
        if unit.opaque:
            shared += tiling.stages * 16 * max(rows + columns, 2 * tiling.chunk) + 8 * groups * unit.count * unit.lanes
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
        multiplying = rows * columns * tiling.chunk / rate / min(1, resident * threads / 128)
        again = tiling.tile[0] // unit.shape[0] if unit.asynchronous else 1  # each instruction reads the columns anew
        reading = (groups * (tiling.tile[0] + again * tiling.tile[1]) * tiling.chunk * size + step) / 128
        early = max(tiling.stages - 1 - unit.asynchronous, 0.5) if background else 0.7 + 0.1 * tiling.stages  # steps
        waiting = (60 + 150 / early**2) / resident**0.5
        busy = not unit.asynchronous or len(self.depth) > 1  # the threads load fragments, or gather a tile, all at once
        waiting += 0.6 * reading / resident**2 * busy
        waiting += 150 * (again - 1)  # more groups would hide each other's waits
        each = (multiplying**4 + reading**4 + (step / 56) ** 4) ** 0.25 + waiting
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
        tile = [rows["i"], columns["i"], depth["i"]]
        script.reorder([*blocks, *groups, steps, *tile])
        script.bind_blocks(blocks)
        for axis, var in zip("yz", groups[::-1], strict=False):
            script.add("bind", var, f"thread.{axis}")
        if self.cell.buffer not in declared(nest.body):
            script.stage(self.cell.buffer, [*blocks, *groups][-1], "local")
        for buffer in dict[Buffer, None].fromkeys(load.buffer for load in self.operands):
            script.stage(buffer, steps, "shared")
        script.add("tensorize", *tile)
        script.add("pipeline", steps, tiling.stages)


def _last_written(nest: Nest) -> Var | None:
    """The band's loop along which the results lie side by side."""
    return next((x.var for ref in nest.references if ref.written for x in nest.band if ref.strides[x.var] == 1), None)

"""A GPU's threads along the inner loops: a few of them, a block or many blocks sweep each row."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from itertools import product as combinations
from math import ceil, gcd, log2, prod

from ..analysis.accesses import placed
from ..analysis.classes import LoopClass
from ..build import product
from ..directives.copies import lanes_for
from ..nodes import Buffer, Expr, For, Op, Var
from ..types import F64
from ..walk import breaks, by_name, evaluated, loops, writes
from .gpu_model import LONGEST_BODY
from .gpu_rows_model import Layout, RowsModel
from .nest import COSTS
from .rows import Rows, Sweep
from .script import Option, Script
from .search import power_below

LARGEST_BINS = 16 << 10  # bytes of a scatter's private copy
REPLICAS = 32 << 10  # bytes of all such copies in a block
MOST_CELLS = 16  # rows in one thread
MOST_HELD = 64  # elements of a row in one thread


class GpuRows(Rows):
    def options(self) -> Iterator[Option]:
        return (partial(self._write, layout) for layout in self._layouts())

    def cycles(self, layout: Layout | None = None) -> float:
        """Of the first option, by default."""
        widths = [(sweep, self._width(sweep)) for sweep in self.sweeps]
        return RowsModel(self.nest, self.target, layout or next(self._layouts()), widths).cycles()

    def _layouts(self) -> Iterator[Layout]:
        """With the register tile that pays best, and now and then without it."""
        plain = self._layouts_with({})
        best = next(self._layouts_with({}))
        for loop in (loop for loop in self.nest.axes if self._takes_tiles and loop.var not in self.nest.irregular):
            whole = [extent] if 1 < (extent := self.nest.exact(loop) or 0) <= 8 else [2, 4, 8]
            trials = ({**best.cells, loop.var: n} for n in whole if n <= self.nest.trips(loop))
            tiled = [next(self._layouts_with(cells)) for cells in trials if prod(cells.values()) <= MOST_CELLS]
            best = min([best, *tiled], key=lambda layout: self.cycles(layout) * prod(layout.cells.values()) ** 0.2)
        for turn, layout in enumerate(self._layouts_with(best.cells)):
            yield layout
            yield from islice(plain, bool(best.cells) and turn % 3 == 0)

    @cached_property
    def _takes_tiles(self) -> bool:
        sums = all(sweep.found.kind == "reduction" for sweep in self.sweeps)
        return len(self.sweeps) == 1 and sums and (self._ragged or self.nest.regular) and self._together

    def _layouts_with(self, cells: dict[Var, int]) -> Iterator[Layout]:
        vector = max(self._width(sweep) for sweep in self.sweeps) if self.sweeps else 1
        vectors, most = max(self.longest // vector, 1), min(self.target.max_threads, 1024)
        busy = self.target.units * 1024 * prod(cells.values()) / self.nest.points  # lanes a row that fill the device
        lanes = min(512 if self.nest.points < 64 else 256, most, max(vectors / 4, min(vectors, max(busy, 8)), 1))
        lanes = lanes if self._together else max(lanes, min(32, vectors))  # a row has its block to itself
        lanes = min(lanes, max(self.longest / self.target.units, 32)) if self._heavy else lanes
        wanted = max(lanes, min(most, self.longest / 32)) if self._held(most) else lanes
        if not cells and (columns := self._columns()):
            for count, threads, depth in combinations(columns, (1024, 512, 256), (8, 4, 16)):
                deep = min(max(min(threads, most) // count, 1), power_below(self.longest // 4))
                yield self._layout(deep, deep * count, depth, True, cells)
        choices = combinations(
            [1 << n for n in range(1, most.bit_length()) if 1 << n < 2 * max(vectors, lanes)] or [1],
            (128, 256, 64),
            (4, 8, 2, 16),
        )

        def distance(choice: tuple[int, ...]) -> float:
            return abs(log2(choice[0] / wanted)) + abs(log2(choice[1] / 128)) * 1.1 + abs(log2(choice[2] / 4)) * 1.2

        for choice in sorted(choices, key=distance):
            yield self._layout(choice[0], min(choice[1], most), choice[2], False, cells)

    @property
    def _heavy(self) -> bool:
        """Whether a lone row does so much at each element that even a few are worth a block."""
        work = self.nest.sizes.work(self.nest.body)
        return self.nest.points == 1 and work >= 256 * self.longest

    @property
    def by_columns(self) -> bool:
        return bool(self._columns())

    def _columns(self) -> list[int]:
        """How many points lie side by side in a block, if memory runs along the band and not along the sweeps."""
        nest = self.nest
        if not nest.band or nest.trips(nest.axes[0]) < 8 or nest.lane_cost(nest.axes[0].var) >= self.cost:
            return []
        spare = nest.points / self.target.units / 1.5
        counts = [n for n in (8, 16, 32) if n <= nest.trips(nest.axes[0])]
        return sorted(counts, key=lambda n: abs(log2(n / spare))) if self._together and spare >= 2 else []

    @cached_property
    def _together(self) -> bool:
        """Whether the sweeps of several points can share a block."""
        nest, firsts = self.nest, {id(sweep.loops[0]) for sweep in self.sweeps}
        paths = [(*path, stmt) for stmt, path in placed(nest.body) if id(stmt) in firsts]
        steps = (step for path in paths for step in path if not isinstance(step, Expr))
        alike = all(isinstance(x, For) and nest.sizes.is_fixed(x) and not breaks(x.body) for x in steps)
        return alike or list(map(len, paths)) == [1] or self._ragged

    @property
    def _ragged(self) -> bool:
        """Whether data decides how long loops run, but alike for all the rows of a block."""
        nest = self.nest
        steady = nest.band and nest.irregular and nest.axes[0].var not in nest.irregular
        return bool(steady) and (nest.exact(nest.axes[0]) or 0).bit_count() == 1

    def _width(self, sweep: Sweep) -> int:
        """Sweeps of one length take one width, so that each thread meets the same elements in all of them."""
        return min(self._widest(other) for other in self.sweeps if other.trips == sweep.trips)

    def _widest(self, sweep: Sweep) -> int:
        var, nest = sweep.loops[-1].var, self.nest
        refs = [
            ref for ref in nest.references if ref.strides.get(var) == 1 and not (ref.written and sweep.found.scatters)
        ]
        if not refs or any(True for _ in loops(sweep.loops[-1].body)):
            return 1
        starts = (
            [gcd(ref.alignment, ref.shift * ref.written) for ref in refs]
            if len(sweep.loops) == 1 or not sweep.dense
            else [nest.sizes.alignment(product(x.stop - x.start for x in sweep.loops))]
        )
        return gcd(lanes_for(self.target, min(ref.bytes for ref in refs)), *starts)

    def _copies(self, sweep: Sweep) -> int:
        """How often a sweep's body can be unrolled before it outgrows the cache of instructions."""
        nodes = (node for node in set(evaluated(sweep.loops[-1].body)) if isinstance(node, Op))
        size = sum(COSTS.get(node.op, 1) * (4 if node.dtype == F64 else 1) for node in nodes)
        return power_below(max(LONGEST_BODY / (size + 1) / self._width(sweep), 1))

    def _held(self, lanes: int) -> list[Buffer]:
        """The tensors that sweeps come back to alike, if a thread's share of a row fits in its registers."""
        nest = self.nest
        if (
            len({s.trips for s in self.sweeps}) > 1
            or self.longest > lanes * MOST_HELD
            or not all(nest.exact(x) for s in self.sweeps for x in s.loops)
            or any(any(loops(s.loops[-1].body)) and self._copies(s) < 16 for s in self.sweeps)
        ):
            return []
        alike, visits = dict[Buffer, bool](), Counter[Buffer]()
        for ref in nest.references:
            moving = [var for var in ref.loops if ref.strides[var]]
            swept = any([x.var for x in sweep.loops] == moving for sweep in self.sweeps + self._fills)
            plain = swept and ref.count == 1 and ref.affine and ref.strides[moving[-1]] == 1
            own = not ref.written or all(loop.independent for loop in nest.band)
            alike[ref.buffer] = alike.get(ref.buffer, True) and plain and own
            visits[ref.buffer] += prod(nest.trips(var) for var in ref.loops if var not in moving)
        return [buffer for buffer, count in visits.items() if count > 1 and alike[buffer]]

    @property
    def _fills(self) -> list[Sweep]:
        """The loops that clear a row."""
        found = (x for x in self.nest.body if isinstance(x, For) and not x.span and not any(loops(x.body)))
        plain = not any(sweep.found.scans for sweep in self.sweeps)  # a scan deals its elements in another way
        return [Sweep([x], LoopClass(), self.longest) for x in found if plain and self.nest.exact(x) == self.longest]

    def _bins(self, sweep: Sweep) -> list[Buffer]:
        sizes = {buffer: self.nest.slice_bytes(buffer) for buffer in sweep.found.scatters}
        return by_name(b for b, size in sizes.items() if size <= min(LARGEST_BINS, sweep.trips * b.dtype.bytes / 16))

    def _replicas(self, bins: list[Buffer], each: int, lanes: int) -> int:
        """How many lanes get bins of their own, so that their updates meet in no bank, if that pays."""
        size = sum(map(self.nest.slice_bytes, bins))
        cells = sum(self.nest.slice_bytes(buffer) / buffer.dtype.bytes for buffer in bins)
        room = min(REPLICAS, self.target.shared_bytes)
        fitting = (n for n in (32, 16, 8) if n < lanes and 0 < n * size <= room and 4 * n * cells <= lanes * each)
        return next(fitting, 0)

    def _layout(self, lanes: int, threads: int, depth: int, turned: bool, cells: dict[Var, int]) -> Layout:
        nest, units, area = self.nest, self.target.units, prod(cells.values())
        starved = nest.points / area * lanes < units * 512 and self.longest >= lanes * (2 if self._heavy else 64)
        depth = max(depth // ceil(area / 4), 1)
        if starved and not turned and all(map(self.outermost, self.sweeps)):
            return Layout(lanes, 1, depth, turned, units * depth * area * 512 // max(lanes, threads), [], cells)
        across = ceil(nest.trips(axis := nest.axes[0].var) / cells.get(axis, 1)) if nest.axes else 1
        rows = max(min(threads // lanes, across), 1) if self._together else 1
        return Layout(lanes, rows, depth, turned, 0, self._held(lanes // area), cells)

    def _write(self, layout: Layout, script: Script) -> None:
        axes = [loop.var for loop in self.nest.axes[::-1]]
        pieces = [script.split(x, t=layout.rows if x is axes[-1] else 1, v=layout.cells.get(x, 1)) for x in axes]
        blocks, rows, tile = ([parts[part] for parts in pieces if part in parts] for part in "btv")
        if tile:
            script.reorder(blocks + rows + tile)
        for var in rows + tile:
            script.mark(var, "vthread" if var in tile else "thread.x" if layout.turned else "thread.y")
        script.bind_blocks(blocks)
        for sweep in self.sweeps + [fill for fill in self._fills if writes(fill.loops) <= set(layout.held)]:
            self._write_sweep(sweep, layout, blocks, script)
        for buffer in layout.held if blocks else ():
            script.stage(buffer, (blocks + rows)[-1], "local")

    def _alone(self, layout: Layout) -> bool:
        """Whether one sweep may take both axes of threads."""
        return layout.rows == len(self.sweeps) == 1

    def _scanning(self, layout: Layout, turns: int) -> tuple[int, int, int]:
        """A scan's unrolled turns, the lanes that run side by side, and the vectors that each takes in a row."""
        if layout.turned:
            return 1, layout.lanes, layout.depth
        if self._alone(layout) and 1 < self.target.subgroup < layout.lanes:  # each sub-group scans its own stretch
            return min({4: 8, 8: 16, 2: 4, 16: 2}[layout.depth], power_below(turns)), self.target.subgroup, 1
        own, unrolled = (
            min(n, power_below(turns)) for n in {2: (2, 1), 4: (2, 2), 8: (1, 4), 16: (4, 1)}[layout.depth]
        )
        return min(unrolled, max(turns // own, 1)), layout.lanes, own

    def _write_sweep(self, sweep: Sweep, layout: Layout, blocks: list[Var], script: Script) -> None:
        nest, lanes, spread, width = self.nest, layout.lanes, layout.blocks > 0, self._width(sweep)
        turns, steps = ceil(sweep.trips / (lanes * width)), 1
        if sweep.found.scans:
            unrolled, warp, own = self._scanning(layout, turns)
        else:
            share = ceil(turns * nest.points / layout.blocks) if spread else turns
            plain = not layout.held and not any(loops(sweep.loops[-1].body))
            unrolled, warp, own = min(layout.depth, power_below(share), self._copies(sweep)) if plain else 1, lanes, 1
            steps = ceil(share / unrolled) if spread else 1
        bins = self._bins(sweep) if spread or (blocks and self._alone(layout)) else []
        each = (steps * unrolled if spread else turns) * width
        replicas = self._replicas(bins, each, lanes) if self._alone(layout) else 0
        warp = replicas or warp
        var = script.fuse([loop.var for loop in sweep.loops])
        parts = script.split(var, "b" if spread else "o", s=steps, w=lanes // warp, u=unrolled, t=warp, v=own, i=width)
        kinds = {"b": "block.x", "w": "thread.y", "t": "thread.y" if layout.turned else "thread.x", "i": "vectorize"}
        for part, kind in (kinds | dict.fromkeys("uvo" if layout.held else "uv", "unroll")).items():
            script.mark(parts.get(part), kind)
        for ref in nest.references if sweep.found.scans and spread else ():
            if (
                ref.strides.get(sweep.loops[-1].var) == 1
                and not ref.written
                and nest.alone(ref)
                and ref.affine
                and ref.count == 1
            ):
                script.stage(ref.buffer, parts["b"], "local")
        for buffer in bins:
            script.stage(buffer, parts["b"] if spread else blocks[-1], "shared", *([parts["t"]] if replicas else []))

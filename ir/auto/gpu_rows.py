"""A GPU's threads along the inner loops: a few of them, a block or many blocks sweep each row."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product as combinations
from math import ceil, gcd, log2

from ..build import product
from ..directives.copies import lanes_for
from ..nodes import Buffer, Var
from ..walk import by_name, loops
from .rows import Rows, Sweep
from .script import Option, Script
from .search import power_below

LARGEST_BINS = 16 << 10  # bytes of a scatter's private copy
REPLICAS = 32 << 10  # bytes of all such copies in a block
MOST_HELD = 64  # elements of a row in one thread


@dataclass(frozen=True)
class Layout:
    """How a block's threads take the rows."""

    lanes: int  # along one row
    rows: int  # in a block
    depth: int  # about as many vectors as a thread has in flight
    turned: bool  # neighbouring threads take neighbouring rows
    blocks: int  # that fill the device, if each row is spread over several; else 0
    held: list[Buffer]  # kept in registers from sweep to sweep


class GpuRows(Rows):
    def options(self) -> Iterator[Option]:
        vector = max(self._width(sweep) for sweep in self.sweeps) if self.sweeps else 1
        vectors, most = max(self.longest // vector, 1), min(self.target.max_threads, 1024)
        busy = self.target.units * 1024 / self.nest.points  # lanes a row at which the device is full
        lanes = min(512 if self.nest.points < 64 else 256, most, max(vectors / 4, min(vectors, busy), 1))
        lanes = lanes if self._together else max(lanes, min(32, self.longest))  # a row has its block to itself
        wanted = max(lanes, min(most, self.longest / 32)) if self._held(most) else lanes
        if columns := self._columns():
            for count, threads, depth in combinations(columns, (1024, 512, 256), (8, 4, 16)):
                deep = min(max(min(threads, most) // count, 1), power_below(self.longest // 4))
                yield partial(self._write, deep, deep * count, depth, True)
        choices = combinations(
            [1 << n for n in range(1, most.bit_length()) if 1 << n < 2 * max(vectors, lanes)] or [1],
            (128, 256, 64),
            (4, 8, 2, 16),
        )

        def distance(choice: tuple[int, ...]) -> float:
            return abs(log2(choice[0] / wanted)) + abs(log2(choice[1] / 128)) * 1.1 + abs(log2(choice[2] / 4)) * 1.2

        for choice in sorted(choices, key=distance):
            yield partial(self._write, choice[0], min(choice[1], most), choice[2], False)

    def _columns(self) -> list[int]:
        """How many points lie side by side in a block, if memory runs along the band and not along the sweeps."""
        nest = self.nest
        if not nest.band or nest.trips(nest.axes[0]) < 8 or nest.lane_cost(nest.axes[0].var) >= self.cost:
            return []
        spare = nest.points / self.target.units / 1.5
        counts = [n for n in (8, 16, 32) if n <= nest.trips(nest.axes[0])]
        return sorted(counts, key=lambda n: abs(log2(n / spare))) if self._together and spare >= 2 else []

    @property
    def _together(self) -> bool:
        """Whether the sweeps of several points can share a block."""
        return all(map(self.outermost, self.sweeps)) or (
            len(self.sweeps) == 1 and self.sweeps[0].loops[0] in self.nest.body
        )

    def _width(self, sweep: Sweep) -> int:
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

    def _held(self, lanes: int) -> list[Buffer]:
        """The inputs that several sweeps read alike, if a thread's share of a row fits in its registers."""
        nest = self.nest
        if (
            len({s.trips for s in self.sweeps}) > 1
            or self.longest > lanes * MOST_HELD
            or not all(nest.exact(x) for s in self.sweeps for x in s.loops)
        ):
            return []
        uses: dict[Buffer, list[bool]] = {}
        for ref in nest.references:
            swept = any([x.var for x in sweep.loops] == list(ref.loops) for sweep in self.sweeps)
            uses.setdefault(ref.buffer, []).append(
                swept and ref.count == 1 and not ref.written and ref.strides[ref.loops[-1]] == 1
            )
        return [buffer for buffer, alike in uses.items() if len(alike) > 1 and all(alike)]

    def _bins(self, sweep: Sweep) -> list[Buffer]:
        sizes = self.nest.sizes
        small = (b for b in sweep.found.scatters if 0 < sizes.exact_bytes(b) <= LARGEST_BINS)
        return by_name(b for b in small if sizes.count(b) * 16 <= sweep.trips)

    def _replicas(self, bins: list[Buffer], each: int, lanes: int) -> int:
        """How many lanes get bins of their own, so that their updates meet in no bank, if that pays."""
        cells, size = sum(map(self.nest.sizes.count, bins)), sum(map(self.nest.sizes.exact_bytes, bins))
        room = min(REPLICAS, self.target.shared_bytes)
        fitting = (n for n in (32, 16, 8) if n < lanes and 0 < n * size <= room and 4 * n * cells <= lanes * each)
        return next(fitting, 0)

    def _layout(self, lanes: int, threads: int, depth: int, turned: bool) -> Layout:
        nest, units = self.nest, self.target.units
        starved = nest.points * lanes < units * 512 and self.longest >= lanes * 64
        if starved and not turned and all(map(self.outermost, self.sweeps)):
            return Layout(lanes, 1, depth, turned, units * depth * 512 // max(lanes, threads), [])
        rows = min(threads // lanes, nest.trips(nest.axes[0])) if nest.axes and self._together else 1
        return Layout(lanes, rows, depth, turned, 0, self._held(lanes))

    def _write(self, lanes: int, threads: int, depth: int, turned: bool, script: Script) -> None:
        layout = self._layout(lanes, threads, depth, turned)
        blocks = [loop.var for loop in self.nest.axes[::-1]]
        row = blocks[-1:]
        if layout.rows > 1:
            parts = script.split(blocks[-1], t=layout.rows)
            blocks[-1], row = parts["b"], [parts["t"]]
            script.add("bind", parts["t"], "thread.x" if turned else "thread.y")
        script.bind_blocks(blocks)
        for sweep in self.sweeps:
            self._write_sweep(sweep, layout, blocks, script)
        for buffer in layout.held if row else ():
            script.stage(buffer, row[0], "local")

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
            unrolled, warp, own = min(layout.depth, power_below(share)) if plain else 1, lanes, 1
            steps = ceil(share / unrolled) if spread else 1
        crowded = len(blocks) == len(self.sweeps) == 1 and not all(loop.independent for loop in nest.band)
        bins = self._bins(sweep) if spread or crowded else []
        each = (steps * unrolled if spread else turns) * width
        replicas = self._replicas(bins, each, lanes) if self._alone(layout) else 0
        warp = replicas or warp
        var = script.fuse([loop.var for loop in sweep.loops])
        parts = script.split(var, "b" if spread else "o", s=steps, w=lanes // warp, u=unrolled, t=warp, v=own, i=width)
        kinds = {"b": "block.x", "w": "thread.y", "t": "thread.y" if layout.turned else "thread.x", "i": "vectorize"}
        for part, kind in (kinds | dict.fromkeys("uvo" if layout.held else "uv", "unroll")).items():
            script.mark(parts.get(part), kind)
        for ref in nest.references if sweep.found.scans and spread else ():
            if ref.strides.get(sweep.loops[-1].var) == 1 and not ref.written and nest.alone(ref):
                script.stage(ref.buffer, parts["b"], "local")
        for buffer in bins:
            script.stage(buffer, parts["b"] if spread else blocks[-1], "shared", *([parts["t"]] if replicas else []))

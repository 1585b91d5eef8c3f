"""A GPU's threads across the independent loops, each with a register tile, and shared copies of what they reuse."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil, gcd, inf, prod

from ..directives.copies import lanes_for
from ..nodes import Buffer, Var
from ..target import Target
from .nest import Nest, Reference, chain
from .script import Script
from .search import Point, ladder, ranked
from .tiles import LONGEST_UNROLLED, Inner, accumulated, arithmetic, border_share, partial_sums, unrollable

WARP = 32
REGISTERS = 65536  # of a multiprocessor
MOST_REGISTERS = {"nvidia": 232}  # of a thread
SHARED_BYTES = 48 << 10  # of a block
CACHE_RATE, MEMORY_RATE = 22, 14  # bytes a cycle for a multiprocessor
LAUNCH = 5000  # cycles
LONGEST_BODY = 2200  # instructions in one unrolled stretch


@dataclass
class Tiling:
    threads: dict[Var, int]
    cells: dict[Var, int]  # of a thread's register tile
    chunk: int  # iterations of the long loop between two barriers
    parts: int  # blocks that share one reduction
    inner: Inner
    vector: int
    staged: dict[Reference, Var | None]  # each with the axis that is made contiguous in shared memory

    @property
    def steps(self) -> int:
        rolled = [loop for loop in self.inner.nest.hot if loop.var not in self.inner.unrolled]
        return (
            prod(map(self.inner.nest.trips, rolled[:-1]))
            * ceil(self.inner.nest.trips(rolled[-1]) / self.chunk / self.parts)
            if rolled
            else 1
        )


class GpuTiles:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target = nest, target
        self.axes = [loop.var for loop in nest.axes]
        self.inners = [Inner.of(nest, depth) for depth in range(len(unrollable(nest)) + 1)]
        self.sums = partial_sums(nest, nest.hot[0]) if nest.hot else []
        self.memory = (
            sum({ref.buffer: nest.traffic(ref) for ref in nest.references}.values()) / MEMORY_RATE / target.units
        )
        self.widest = lanes_for(
            target, min((ref.bytes for ref in nest.references if ref.strides[self.axes[0]] == 1), default=4)
        )

    def options(self) -> Iterator[Callable[[Script], None]]:
        nest, count = self.nest, len(self.axes)
        extents = [(nest.trips(loop), nest.exact(loop) is not None) for loop in nest.axes]
        long = max((nest.trips(loop) for loop in nest.hot), default=1)
        ladders = [
            *(ladder(n, min(512, self.target.max_threads), exact and n <= 64) for n, exact in extents),
            *(ladder(n, 16 if nest.regular else 1, exact) for n, exact in extents),
            ladder(self.widest, self.widest, False),
            [n for n in ladder(long, 256, False) if n >= min(8, long)] or [1],
            ladder(max(nest.trips(nest.hot[0]) // 128, 1), 1024, False) if self.sums else [1],
            list(range(len(self.inners) if nest.fused else 1, len(self.inners) + 1)),
        ]

        def start(threads: Point, cells: Point) -> Point:
            return (
                *(*threads, *[1] * count)[:count],
                *(*cells, *[1] * count)[:count],
                self.widest,
                16,
                1,
                len(self.inners),
            )

        first = min(extents[0][0], 256)
        starts = [start((first, 256 // first), (self.widest,))]
        if count > 1:
            starts += [start((16, 16), (8, 8))] if nest.hot else [start((32, 8), (1, 4))]
        for point in ranked(ladders, starts, self.cost):
            yield partial(self.write, self.tiling(point))

    def tiling(self, point: Point) -> Tiling:
        count, lane = len(self.axes), self.axes[0]
        threads, cells = (dict(zip(self.axes, point[n : n + count], strict=True)) for n in (0, count))
        vector, chunk, parts, depth = point[-4:]
        inner = self.inners[depth - 1]
        tiling = Tiling(threads, cells, chunk, parts, inner, gcd(vector, cells[lane]), {})
        for ref in self.nest.references if self.nest.regular and not self.nest.fused else ():
            shared = any(threads[var] > 1 and not ref.strides[var] for var in self.axes)
            strided = abs(ref.strides[lane]) * ref.bytes > 16 and threads[lane] > 1
            if inner.long:
                wanted = inner.streams(ref) and (shared or strided) and self.nest.trips(inner.long) > LONGEST_UNROLLED
            else:
                wanted = strided and any(ref.strides[var] == 1 and threads[var] * cells[var] >= 8 for var in self.axes)
            along = self.nest.telling(ref, (var for var in self.axes if cells[var] % 4 == 0 and inner.long))
            if not self.nest.alone(ref) and inner.long:
                along = along or self.nest.telling(
                    ref, [*(var for var in self.axes if threads[var] > 1), inner.long.var]
                )
            if wanted and ref.affine and not ref.written and (along or not inner.long or self.nest.alone(ref)):
                tiling.staged[ref] = along
        return tiling

    def cost(self, point: Point) -> float:
        """Cycles, from the busiest of a multiprocessor's issue slots, load unit and share of the cache."""
        nest, count, lane = self.nest, len(self.axes), self.axes[0]
        size, area = prod(point[:count]), prod(point[count : 2 * count])
        if size > self.target.max_threads or size > 512 or area > 128 or sum(n > 1 for n in point[:count]) > 3:
            return inf
        tiling = self.tiling(point)
        threads, cells, inner = tiling.threads, tiling.cells, tiling.inner
        chunked = bool(inner.long and tiling.staged)
        warp, left = {}, WARP
        for var in self.axes:
            warp[var], left = min(threads[var], left), max(left // threads[var], 1)
        warp[lane] *= tiling.vector
        tile = {**cells, **inner.unrolled}
        block = {var: threads[var] * cells[var] for var in self.axes} | dict(inner.unrolled)
        if inner.long:
            block[inner.long.var] = min(tiling.chunk, nest.trips(inner.long))
        border = border_share(nest, cells)
        cut = border if any(cells[var] > 1 for var in nest.bordered) else border / 4
        issue = arithmetic(nest, cells) * (1 + cut) / tiling.parts + 30
        registers, loading, cache, shared, waiting = 22.0 + nest.state * area * bool(nest.hot), 0.0, 0.0, 0, 0.0
        for ref in nest.references:
            elements, _ = ref.footprint(tile)
            repeats = inner.repeats(ref) / (tiling.parts if inner.streams(ref) else 1)
            copied, run = ref.footprint(block)
            spread, row = ref.footprint(warp)
            if ref in tiling.staged:
                wide = (
                    4
                    if ((along := tiling.staged[ref]) and cells.get(along, 4) % 4 == 0)
                    or (ref.strides[lane] == 1 and tiling.vector == 4)
                    else 1
                )
                rounds = repeats / block[inner.long.var] if inner.long else 1
                each = ceil(copied / size / 4) * 4 if run % 4 == 0 else ceil(copied / size)
                instructions = repeats * elements / wide
                loading += instructions * max(wide / 2, spread * ref.bytes / 128) + rounds * each * 2.5
                issue += rounds * (each * (1 if gcd(run, ref.alignment) % 4 == 0 else 3) + 8)
                registers += each * chunked + min(elements, 16) * 2
                shared += copied * ref.bytes * (2 if chunked else 1) * 1.1
            else:
                wide = gcd(tiling.vector, ref.alignment) if ref.strides[lane] == 1 else 1
                unshared = ref.count * prod(n for var, n in tile.items() if ref.strides.get(var))
                instructions = repeats * (elements + (unshared - elements) * cut * (not ref.written)) / wide
                loading += instructions * spread / row * (ceil(row * ref.bytes / 128) + (ref.alignment % 32 > 0) / 2)
                rounds = repeats / block[inner.long.var] if inner.long and inner.streams(ref) else repeats
                held = area * prod(inner.unrolled.values()) > elements / ref.count or ref.count > 1
                registers += (
                    0
                    if ref.written and nest.hot
                    else min(elements, 24)
                    if not held
                    else elements * (0.6 if inner.streams(ref) or not inner.long else 1)
                )
            issue += instructions * (1 if ref in tiling.staged else 1.5)
            ragged = tiling.vector / wide if ref.written and ref.strides[lane] == 1 else 1  # stores that leave gaps
            cache += rounds * copied * ref.bytes * (ragged + (16 if chunked else 96) / (run * ref.bytes))
            waiting += (
                0
                if ref.written
                else copied * ref.bytes / (block[inner.long.var] / 4 if inner.long and not chunked else 1)
            )
        stretch = issue / (tiling.steps * tiling.chunk if inner.long else 1)
        if registers > MOST_REGISTERS.get(self.target.vendor, 176) and area > 1:
            return inf
        if shared > min(SHARED_BYTES, self.target.shared_bytes) or (
            stretch > LONGEST_BODY and (area > 1 or inner.unrolled) and point[-1] > 1
        ):
            return inf
        warps = ceil(size / WARP)
        blocks = prod(ceil(nest.trips(var) / block[var]) for var in self.axes) * tiling.parts
        turns = ceil(blocks / self.target.units)
        fitting = min(32, 64 // warps, REGISTERS // (min(registers, 255) * warps * WARP), (200 << 10) // max(shared, 1))
        if (resident := min(fitting, turns)) < 1:
            return inf
        busy = resident * warps
        independent = min(area * nest.state, 8)
        hidden = busy / (busy + 0.7 + 6 / independent + (1 if resident == 1 and tiling.staged else 0))
        compute = turns * (((issue * warps / 4) ** 3 + (loading * warps) ** 3) ** (1 / 3) / hidden + 40)
        flight = resident * max(waiting, size * 4)
        moving = (self.memory**3 + (turns * cache / CACHE_RATE) ** 3) ** (1 / 3) * (
            1 + (0 if chunked and resident > 1 else 6000) / flight
        )
        moving *= 1 + 0.3 * resident / turns  # the first and last blocks do not keep the memory busy
        combining = (
            3 * LAUNCH
            + nest.points * tiling.parts * len(self.sums) * 10 / CACHE_RATE / self.target.units
            + 60 * tiling.parts
        )
        unneeded = (tiling.chunk != 16) * (not chunked) * 0.01 + stretch / 20000 + 0.02 * (size > 256)
        unneeded += 0.2 * (len(self.inners) - point[-1])
        return float(
            ((compute**3 + moving**3) ** (1 / 3) + combining * (tiling.parts > 1))
            * (1 + unneeded + (point[-4] != tiling.vector) * 1e-4)
        )

    def write(self, tiling: Tiling, script: Script) -> None:
        nest, inner, lane = self.nest, tiling.inner, self.axes[0]
        pieces: dict[Var, dict[str, Var]] = {}
        for var in self.axes[::-1]:
            cells = tiling.cells[var]
            near = 4 if var in tiling.staged.values() and cells % 4 == 0 else tiling.vector if var is lane else cells
            pieces[var] = script.split(var, v=cells // near, t=tiling.threads[var], i=near)
        blocks, threads, far, near_loops = (
            [found[part] for found in pieces.values() if part in found] for part in "btvi"
        )
        rolled = [loop.var for loop in nest.hot if loop.var not in inner.unrolled]
        if tiling.parts > 1:
            share = ceil(nest.trips(rolled[0]) / tiling.parts / tiling.chunk) * tiling.chunk
            parts = script.split(rolled[0], r=share)
            blocks, rolled[0] = [*blocks, parts["b"]], parts["r"]
        if threads or far or near_loops:
            script.reorder(blocks + threads + far + near_loops)
        script.bind_blocks(blocks)
        for axis, var in zip("xyz", threads[::-1], strict=False):
            script.add("bind", var, f"thread.{axis}")
        for var in far + near_loops:
            script.add(*(("vectorize", var) if var is pieces[lane].get("i") else ("bind", var, "vthread")))  # type: ignore[arg-type]
        inner.unroll(script)
        thread = (blocks + threads)[-1]
        for buffer in nest.fused:
            script.add("compute_at", buffer, thread)
        for buffer in dict.fromkeys(
            [*accumulated(nest), *(self.sums if tiling.parts > 1 else ()), *self._held(tiling)]
        ):
            script.stage(buffer, thread, "local")
        stretch = arithmetic(nest, tiling.cells) / prod(
            nest.trips(loop) for loop in nest.hot if loop.var not in inner.unrolled
        )
        unrolled = max((n for n in (1, 2, 4, 8, 16) if n * stretch <= LONGEST_BODY / 2), default=1)
        if not inner.long or not nest.regular:
            for buffer in dict.fromkeys(ref.buffer for ref in tiling.staged):
                script.stage(buffer, blocks[-1], "shared")
        elif not tiling.staged:
            if "u" in (parts := script.split(rolled[-1], "o", u=min(unrolled, 4))):
                script.add("unroll", parts["u"])
        else:
            self._write_chunks(tiling, script, rolled, min(unrolled, tiling.chunk), pieces)

    def _write_chunks(
        self, tiling: Tiling, script: Script, rolled: list[Var], unrolled: int, pieces: dict[Var, dict[str, Var]]
    ) -> None:
        parts = script.split(rolled[-1], "o", i=tiling.chunk // unrolled, u=unrolled)
        perfect = [loop.var for loop in chain(self.nest.hot[0])[: len(rolled)] if self.nest.exact(loop)]
        steps = script.fuse([*rolled[:-1], parts["o"]]) if rolled[:-1] == perfect[: len(rolled) - 1] else parts["o"]
        if "u" in parts:
            script.add("unroll", parts["u"])
        for ref, along in tiling.staged.items():
            nearest = [] if along is None else [*pieces.get(along, parts).values()][-1:]
            copy = script.stage(ref.buffer, steps, "shared", *nearest, named=True)
            if len(parts) > 1:
                script.stage(copy, list(parts.values())[-1], "local")
        if tiling.steps > 2:
            script.add("pipeline", steps, 2)

    def _held(self, tiling: Tiling) -> list[Buffer]:
        """The inputs that a thread reads in every turn of the long loop, or along rows of its own."""

        def held(ref: Reference) -> bool:
            fixed = all(var in tiling.inner.unrolled or not ref.strides[var] for var in ref.loops)
            own_rows = ref.strides[self.axes[0]] != 1 and any(ref.strides[var] == 1 for var in ref.loops)
            return (
                fixed and ref.affine and not ref.written and (own_rows or (bool(tiling.inner.long) and bool(ref.loops)))
            )

        nest = self.nest
        return [
            ref.buffer
            for ref in nest.references
            if held(ref) and ref not in tiling.staged and nest.alone(ref) and not nest.fused
        ]

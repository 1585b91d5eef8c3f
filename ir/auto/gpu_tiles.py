"""A GPU's threads across the independent loops, each with a register tile, and shared copies of what they reuse."""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile, tee
from math import ceil, gcd, inf, prod
from typing import NamedTuple

from ..directives.copies import lanes_for
from ..nodes import Buffer, For, Var
from ..target import Target
from ..units import copies_in_background
from ..walk import breaks
from .gpu_model import LONGEST_BODY, Tiling, cycles
from .nest import Nest, chain
from .script import Option, Script
from .search import Point, ladder, ranked
from .tiles import LONGEST_UNROLLED, Inner, accumulated, align_stores, arithmetic, partial_sums, unrollable

MOST_HELD, MOST_KEPT = 100, 128  # elements of one tensor in a thread's registers: for one use, or for a long loop
SHORT = 4  # iterations of an axis that every thread takes whole
FAR = 256  # elements between iterations that have nothing to share
Pieces = dict[Var, dict[str, Var]]


class Choices(NamedTuple):
    """The end of a point of the search, after the threads and the cells along each axis."""

    vector: int
    chunk: int  # or 0, to leave shared memory alone
    parts: int
    depth: int  # one more than the number of inner loops that are unrolled
    held: int  # 2 to load a tile's inputs ahead of its arithmetic, else 1
    turned: int = 1  # 2 to transpose a shared copy even where it could be copied as it lies, else 1


class GpuTiles:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target = nest, target
        plenty = nest.points >= target.units * 2048
        batch = [x for x in nest.axes if nest.hot and all(abs(ref.strides[x.var]) > FAR for ref in nest.references)]
        few = (x for x in nest.axes if 0 < (nest.exact(x) or 0) <= SHORT and x not in batch)
        self.short = [x.var for x in few if plenty and nest.regular]
        self.loops = sorted(nest.axes, key=lambda loop: loop.var in self.short)
        self.axes = [loop.var for loop in self.loops]
        self.inners = [Inner.of(nest, depth) for depth in range(len(unrollable(nest)) + 1)]
        self.sums = partial_sums(nest, nest.hot[0]) if nest.hot else []
        nested = chain(nest.hot[0])[1:] if self.sums else []
        self.summing = [*nest.hot[:1], *takewhile(self._sums_alike, nested)]  # the loops that blocks can share out
        near = (ref.bytes for ref in nest.references if 0 < abs(ref.strides[self.axes[0]]) <= SHORT)
        self.background = copies_in_background(target)
        self.widest = 1 if any(map(nest.is_atomic, nest.references)) else lanes_for(target, min(near, default=4))
        self._ranked = self._search()

    def _sums_alike(self, loop: For) -> bool:
        return self.nest.sizes.is_fixed(loop) and partial_sums(self.nest, loop) == self.sums

    def ladders(self) -> list[list[int]]:
        nest, threads, cells = self.nest, [], []
        long = max((nest.trips(loop) for loop in nest.hot), default=1)
        deep = nest.sizes.runs(self.inners[-1].rolled)
        shared = nest.sizes.runs(self.summing[: max(len(self.inners[-1].rolled), 1)])
        for loop in self.loops:
            n, exact = nest.trips(loop), nest.exact(loop) is not None
            whole = [n // each for each in (1, 2, 4) if exact and n <= 512 and n % each == 0 and n // each > 16]
            short = loop.var in self.short
            threads.append([1] if short else ladder(n, min(512, self.target.max_threads), exact and n <= 64, whole))
            cells.append([n] if short else ladder(n, 1 if loop.var in nest.irregular else 16, exact and n <= 128))
        return [
            *threads,
            *cells,
            ladder(self.widest, self.widest, False),
            [0, *(n for n in ladder(long, 256, False) if n >= min(8, long))] if nest.regular else [0],
            ladder(max(min(deep // 64, shared // 2), 1), 1024, False) if self.sums else [1],
            list(range(len(self.inners) if nest.fused else 1, len(self.inners) + 1)),
            [1, 2],
            [1, 2] if self.background and self.inners[-1].long else [1],
        ]

    def points(self) -> Iterator[Point]:
        self._ranked, found = tee(self._ranked)
        return found

    def cycles(self) -> float:
        """Of the first option."""
        return next(map(self.cost, self.points()), inf)

    def _search(self) -> Iterator[Point]:
        count = len(self.axes)

        def start(threads: Point, cells: Point, chunk: int) -> Point:
            choices = Choices(self.widest, chunk, 1, len(self.inners), 2)
            return (*(*threads, *[1] * count)[:count], *(*cells, *[1] * count)[:count], *choices)

        first = min(self.nest.trips(self.axes[0]), 128)
        starts = [start((first, 128 // first), (cells,), chunk) for cells in {1, self.widest} for chunk in (0, 16)]
        if count > 1:
            starts += [start((16, 8), (8, 8), 16) if self.inners[-1].long else start((32, 4), (1, 4), 16)]
        yield from ranked(self.ladders(), starts, self.cost, lambda point: point[count : 2 * count])

    def options(self) -> Iterator[Option]:
        return (partial(self.write, self.tiling(point)) for point in self.points())

    def tiling(self, point: Point) -> Tiling:
        nest, count, lane = self.nest, len(self.axes), self.axes[0]
        threads, cells = (dict(zip(self.axes, point[n : n + count], strict=True)) for n in (0, count))
        vector, chunk, parts, depth, held, turned = Choices(*point[2 * count :])
        inner = self.inners[depth - 1]
        vector = gcd(vector, cells[lane])
        tiling = Tiling(inner, threads, cells, vector, chunk or 16, parts, {}, held == 2, self.background)
        for ref in (ref for ref in nest.references if ref.affine and chunk and not nest.fused):
            shared = any(threads[var] > 1 and not ref.strides[var] for var in self.axes)
            strided = abs(ref.strides[lane]) * ref.bytes > 16 and threads[lane] > 1
            if ref.written and not (inner.streams(ref) and strided and nest.alone(ref) and ref.count == 1):
                continue
            if not inner.long:
                if strided and any(ref.strides[var] == 1 and threads[var] * cells[var] >= 8 for var in self.axes):
                    tiling.staged[ref] = None
            elif inner.streams(ref) and (shared or strided) and nest.trips(inner.long) > LONGEST_UNROLLED:
                others = [] if nest.alone(ref) else [*(var for var in self.axes if threads[var] > 1), inner.long.var]
                along = nest.telling(ref, [*(var for var in self.axes if cells[var] % 4 == 0), *others])
                if along or nest.alone(ref):
                    as_it_lies = ref.written or (turned == 1 and tiling.can_lie_lengthwise(ref))
                    tiling.staged[ref] = None if as_it_lies else along
        return tiling

    def cost(self, point: Point) -> float:
        count = len(self.axes)
        threads, cells, choices = point[:count], point[count : 2 * count], Choices(*point[2 * count :])
        if prod(threads) > min(self.target.max_threads, 512) or prod(cells) > 128 or sum(n > 1 for n in threads) > 3:
            return inf
        tiling = self.tiling(point)
        doubts = 0.1 * (len(self.inners) - choices.depth) + 1e-4 * (choices.vector != tiling.vector)
        doubts += 0.01 * (not tiling.held)  # the driver cannot hoist a load across a background copy
        return cycles(tiling, self.target) * (1 + doubts)

    def write(self, tiling: Tiling, script: Script) -> None:
        nest, inner, lane = self.nest, tiling.inner, self.axes[0]
        pieces: Pieces = {}
        paired = self._paired(tiling)
        align_stores(nest, lane, script)
        if (long := inner.long) and tiling.chunked and (long.start.free - long.stop.free).intersection(self.axes):
            script.add("pad", long.var)  # or the rows of a triangle would take no step together
        for var in self.axes[::-1]:
            cells = tiling.cells[var]
            near = 4 if var in tiling.staged.values() and cells % 4 == 0 else tiling.vector if var is lane else cells
            near = 1 if var in tiling.interleaved else near
            pair = 2 if var is paired else 1
            pieces[var] = script.split(var, v=cells // near, t=tiling.threads[var] // pair, p=pair, i=near)
        blocks, threads, far, close = (
            [found[part] for part in parts for found in pieces.values() if part in found]
            for parts in ("b", "tp", *"vi")
        )
        rolled = [loop.var for loop in inner.rolled]
        if tiling.parts > 1:
            count = tiling.parts
            while 2 * count > nest.trips(rolled[0]) and rolled[1:] and nest.inner[rolled[1]] in self.summing:
                count = ceil(count / nest.trips(rolled[0]))
                blocks.append(rolled.pop(0))
            whole = 1 if rolled[1:] else tiling.chunk
            parts = script.split(rolled[0], r=max(ceil(nest.trips(rolled[0]) / count / whole) * whole, 2))
            blocks, rolled[0] = [*blocks, parts["b"]], parts["r"]
        script.reorder(blocks + threads + far + close)
        script.bind_blocks(blocks)
        for axis, var in zip("xyz", threads[::-1], strict=False):
            script.add("bind", var, f"thread.{axis}")
        for var in far + close:
            script.mark(var, "vectorize" if var is pieces[lane].get("i") else "vthread")
        inner.unroll(script)
        thread = (blocks + threads)[-1]
        for buffer in nest.fused:
            script.add("compute_at", buffer, thread)
        summed = self.sums if tiling.parts > 1 else []
        for buffer in dict.fromkeys([*accumulated(nest), *summed, *self._held(tiling, streaming=False)]):
            script.stage(buffer, thread, "local")
        for ref in filter(tiling.resident, nest.references):
            script.stage(ref.buffer, blocks[-1], "shared")
        stretch = arithmetic(nest, tiling.cells) / prod(map(nest.trips, inner.rolled))
        longest = LONGEST_BODY / (2 if self.target.vendor == "nvidia" else 8)  # other compilers hoist until they spill
        unrolled = max((n for n in (1, 2, 4, 8, 16) if n * stretch <= longest), default=1)
        if not inner.long or breaks(inner.long.body):
            for buffer in dict.fromkeys(ref.buffer for ref in tiling.staged):
                script.stage(buffer, blocks[-1], "shared")
        elif tiling.staged:
            self._write_chunks(tiling, script, rolled, min(unrolled, tiling.chunk), pieces)
        else:
            few = nest.points * tiling.parts < self.target.units * 256 * prod(tiling.cells.values())
            ahead = 1 if nest.trips(inner.long) < 16 else 16 if few else 4  # few threads need many loads in flight
            parts = script.split(rolled[-1], "o", u=min(unrolled, ahead))
            script.mark(parts.get("u"), "unroll")
            for buffer in self._held(tiling, streaming=True):
                script.stage(buffer, [*parts.values()][-1], "local")

    def _paired(self, tiling: Tiling) -> Var | None:
        """An axis along which neighbouring lanes differ, ahead of the lanes' own.

        NVIDIA's shared memory serves a vector twice as fast to pairs of lanes, and then both operands have pairs.
        """
        lane, *others = (var for var, count in tiling.threads.items() if count > 1 or var is tiling.lane)
        vectors = {*tiling.staged.values(), *tiling.interleaved}
        both = len(others) == 1 and {lane, *others} <= vectors and tiling.threads[lane] >= 4
        return others[0] if both and self.target.vendor == "nvidia" and tiling.threads[others[0]] % 2 == 0 else None

    def _write_chunks(self, tiling: Tiling, script: Script, rolled: list[Var], unrolled: int, pieces: Pieces) -> None:
        run = 4 if any(map(tiling.lengthwise, tiling.staged)) else unrolled
        unrolled = max(unrolled, run)
        parts = script.split(rolled[-1], "o", i=tiling.chunk // unrolled, q=unrolled // run, u=run)
        perfect = [loop.var for loop in chain(self.nest.hot[0]) if self.nest.exact(loop)]
        whole = rolled[:-1] == perfect[: len(rolled) - 1] and len(chain(self.nest.hot[0])) >= len(rolled)
        steps = script.fuse([*rolled[:-1], parts["o"]]) if whole else parts["o"]
        for part in "qu":
            script.mark(parts.get(part), "unroll")
        nested = [*(parts | {"o": steps}).values()]
        for ref, along in tiling.staged.items():
            nearest = [] if along is None else [*pieces.get(along, parts).values()][-1:]
            copy = script.stage(ref.buffer, steps, "shared", *nearest, named=True)
            if len(parts) > 1 and not ref.written:
                script.stage(copy, nested[-2 if tiling.lengthwise(ref) else -1], "local")
        if tiling.steps > 2 and not all(ref.written for ref in tiling.staged):
            script.add("pipeline", steps, 2)

    def _held(self, tiling: Tiling, streaming: bool) -> list[Buffer]:
        """The inputs that a tile loads ahead of its arithmetic: once, or in each turn of the long loop."""
        inner, held = tiling.inner, dict[Buffer, bool]()
        for ref in self.nest.references:
            fixed = all(var in inner.unrolled or not ref.strides[var] for var in ref.loops)
            small = 1 < tiling.elements(ref) <= (MOST_KEPT if inner.long and not streaming else MOST_HELD)
            plain = tiling.held and ref.affine and not ref.written and ref not in tiling.staged and self.nest.regular
            timely = inner.streams(ref) if streaming else fixed
            held[ref.buffer] = held.get(ref.buffer, True) and small and plain and timely and not ref.checked
        return [buffer for buffer, chosen in held.items() if chosen]

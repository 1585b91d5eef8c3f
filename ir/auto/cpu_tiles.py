"""A CPU's vector lanes along one independent loop, a register tile across the others, and packed operands."""

from collections.abc import Callable, Iterator
from functools import partial
from math import ceil, inf, prod

from ..nodes import For, Var
from ..target import Target
from ..walk import breaks, loops
from .nest import Nest
from .references import Reference
from .script import Script
from .search import Point, ladder, power_below, ranked
from .tiles import Inner, accumulated, align_stores, arithmetic, border_share, partial_sums, unrollable

FIRST_LEVEL, SECOND_LEVEL = 24 << 10, 600 << 10  # bytes of each cache that an operand may fill
LEAST_REUSE = 12  # tiles that read an element, for packing to pay
TASK = 20_000  # operations, below which starting a block is felt
STRETCH = 256  # elements that a block takes along each row that it transposes
PAGE = 4096  # bytes in which the cache's prefetcher follows one stream
LONG_SUM, CHUNKS = 1 << 15, 8  # iterations of a sum that too few tiles share out, and its parts for each core
LONGEST_BODY = 700  # instructions in one unrolled stretch


def cpu_lanes(nest: Nest, target: Target, extent: int) -> int:
    widest = max((ref.bytes for ref in nest.references if ref.buffer.dtype.is_float), default=4)
    return min(16, target.vector_bytes // max(widest, 4), power_below(extent))


def lane_of(nest: Nest) -> For:
    return next((loop for loop in nest.axes if nest.trips(loop) >= 4), nest.axes[0])


class CpuTiles:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target = nest, target
        lane = lane_of(nest)
        self.loops = [lane, *(loop for loop in nest.axes if loop is not lane)]
        self.axes = [loop.var for loop in self.loops]
        self.lanes = cpu_lanes(nest, target, nest.trips(lane))
        self.registers = 32 if target.vector_bytes >= 64 else 16
        self.inners = [Inner.of(nest, depth) for depth in range(len(unrollable(nest)) + 1)]

    def options(self) -> Iterator[Callable[[Script], None]]:
        nest, count = self.nest, len(self.axes)
        most = {var: 1 if var in nest.irregular else 16 for var in self.axes}
        across = ceil(nest.trips(self.axes[0]) / self.lanes)
        counts = ladder(across, min(most[self.axes[0]], 8), True, (3,))
        ladders = [[n for n in counts if n in (1, across) or n * self.target.vector_bytes % 64 == 0]]  # cache lines
        ladders += [ladder(nest.trips(x), most[x.var], nest.exact(x) is not None, (3, 6, 12)) for x in self.loops[1:]]
        ladders.append(list(range(len(self.inners) if nest.fused else 1, len(self.inners) + 1)))
        starts = [(*(*tile, *[1] * count)[:count], depth) for tile in ((1,), (4, 6)) for depth in {1, len(self.inners)}]
        for point in ranked(ladders, starts, self.cost):
            yield partial(self.write, dict(zip(self.axes, point, strict=False)), self.inners[point[-1] - 1])

    def placement(self, ref: Reference, cells: dict[Var, int], inner: Inner) -> str | None:
        """Where an operand is packed: once for the whole nest, for each tile, or not at all."""
        nest, lane = self.nest, self.axes[0]
        alone = self._one_copy(ref) or nest.telling(ref, (var for var in self.axes if cells[var] > 1))
        if (
            ref.written
            or not ref.affine
            or not alone
            or ref.windowed
            or not nest.regular
            or not ref.loops
            or nest.fused
        ):
            return None
        gathered = ref.strides[lane] not in (0, 1)
        if not inner.streams(ref):
            return "local" if gathered and inner.long and inner.repeats(ref) == 1 else None
        assert inner.long
        reuse = prod(ceil(nest.trips(var) / cells[var]) for var in self.axes if not ref.strides[var])
        reuse *= prod(nest.trips(x) for x in inner.rolled if gathered and ref.strides.get(x.var) == 0)
        strided = abs(ref.strides[inner.long.var]) > ref.footprint({**cells, **inner.unrolled})[1] * 2 + 8
        ragged = ref.strides[lane] == 1 and nest.sizes.alignment(self.loops[0].stop - self.loops[0].start) % cells[lane]
        narrow = ref.buffer.dtype.is_float and ref.bytes < 4
        return (
            "global"
            if reuse >= (2 if gathered else LEAST_REUSE) and (gathered or strided or ragged or narrow)
            else None
        )

    def _one_copy(self, ref: Reference) -> bool:
        """Whether every use of a tensor moves alike with the band, so that one packed copy serves them all."""
        uses = (other for other in self.nest.references if other.buffer is ref.buffer)
        return all(other.affine and all(other.strides[x] == ref.strides[x] for x in self.axes) for other in uses)

    def cost(self, point: Point) -> float:
        nest, lane = self.nest, self.axes[0]
        vectors, inner = dict(zip(self.axes, point, strict=False)), self.inners[point[-1] - 1]
        cells = vectors | {lane: vectors[lane] * self.lanes}
        area, available = prod(vectors.values()), self.registers
        turns = prod(nest.trips(loop) for loop in nest.hot if loop.var not in inner.unrolled)
        border = border_share(nest, cells)
        cut = border if any(vectors[var] > 1 for var in nest.bordered) else border / 4
        work = arithmetic(nest, vectors) * (1 + 2 * cut)
        loading, streamed, operands = 0.0, 0.0, list[float]()
        for ref in nest.references:
            packed, stride = self.placement(ref, cells, inner), ref.strides[lane]
            elements, run = ref.footprint({**cells, **inner.unrolled})
            count: float = ref.footprint({**vectors, **inner.unrolled})[0]
            count += (
                ref.count * prod(n for v, n in {**vectors, **inner.unrolled}.items() if ref.strides.get(v)) - count
            ) * (1 if ref.windowed and stride not in (0, 1) else cut)  # no two gathers share a load
            each = 1 if packed or not stride else self._load_cost(ref)
            loading += inner.repeats(ref) * count * each
            if inner.streams(ref):
                operands.append(ref.footprint(vectors)[0])
                panel = elements * ref.bytes * inner.repeats(ref)
                resident = stride and panel <= SECOND_LEVEL
                streamed += panel * (0 if nest.traffic(ref) < FIRST_LEVEL else 1 / 36 if resident else 1 / 9)
                loading += inner.repeats(ref) * max(elements / run - 8, 0) * (not packed)  # rows that share a cache set
            elif packed and count <= available / 4:
                operands += [count] * 2
            elif packed:  # which the compiler leaves on the stack
                loading += count * turns / 2
            else:
                streamed += (
                    elements * ref.bytes * (1 + 32 / (run * ref.bytes) * (stride != 1)) / 16
                    + max(elements / run - 12, 0) * 4
                    + max(elements / run - 2, 0) * 8 * (ref.written and stride == 1 and not nest.hot)  # rows at once
                ) * (1.5 if self._interleaves(ref, vectors) else 1)
        registers = (nest.state * area if inner.long or nest.fused else area) + sum(sorted(operands)[:-1])
        lean = work <= 1.3 * area * prod(map(nest.trips, nest.hot))  # a multiply-add needs no temporary
        registers += 2 if lean else 4
        stretch = (work + loading) / turns
        if area > 1 and (registers > 2 * available or stretch > LONGEST_BODY * 2):
            return inf
        spilled = max(registers - available, 0) * turns * 2
        latency = 4 * prod(map(nest.trips, nest.hot)) if inner.long else 0
        time = (max(work / 2, latency) ** 4 + (loading / 2) ** 4 + streamed**4) ** 0.25 + spilled + turns / 2 + 3
        tiles = prod(ceil(nest.trips(var) / cells[var]) for var in self.axes)
        apart = sum(n for n, var in enumerate(self.axes) if vectors[var] > 1)  # nearer axes share more of the cache
        return float(time * ceil(tiles / self.target.units) * (1 + stretch / LONGEST_BODY / 10 + apart / 200))

    def _load_cost(self, ref: Reference) -> float:
        """Of a vector that is not packed: gathered, aligned, or across two cache lines now and then."""
        if ref.strides[self.axes[0]] != 1:
            return self.lanes * 1.5
        return 1.7 if ref.alignment % self.lanes else 1

    def _interleaves(self, ref: Reference, vectors: dict[Var, int]) -> bool:
        """Whether a tile walks along several rows of one page, and so back and forth in it."""
        row = self.nest.trips(self.axes[0])
        near = any(vectors[var] > 1 and row <= ref.strides[var] < PAGE / ref.bytes for var in self.axes[1:])
        return near and row >= 64 and not self.nest.hot and self.nest.bytes > 8 * SECOND_LEVEL

    def _rows_of_sums(self, inner: Inner) -> Iterator[For]:
        """Inner loops that make one long sum after another. Several at a time fill the registers that a tile leaves."""
        for loop in self.nest.inner.values() if self.nest.regular else ():
            inside = list(loops(loop.body))
            if loop.independent and loop.kind == "serial" and loop.span and len(inside) == 1:
                even = loop.var not in inside[0].start.free | inside[0].stop.free and not breaks(inside[0].body)
                if even and not inside[0].independent and inner.unrolled.keys().isdisjoint([loop.var, inside[0].var]):
                    yield loop

    def write(self, vectors: dict[Var, int], inner: Inner, script: Script) -> None:
        nest, lane = self.nest, self.axes[0]
        cells = vectors | {lane: vectors[lane] * self.lanes}
        places = {ref: place for ref in nest.references if (place := self.placement(ref, cells, inner))}
        order = self.axes[::-1]
        large = (ref for ref in nest.references if nest.traffic(ref) >= FIRST_LEVEL)
        if any(inner.streams(ref) and ref.strides[lane] and 0 in map(ref.strides.get, self.axes) for ref in large):
            order = [lane, *order[:-1]]  # the other loops pass over one panel, which stays in the cache
        across = [ref for ref in nest.references if not ref.loops and abs(ref.strides[lane]) >= STRETCH]
        if turned := next((var for ref in across for var in order if ref.strides[var] == 1), None):
            order = [*(var for var in order if var is not turned), turned]  # a block is a patch of both tensors
        tiles = {var: ceil(nest.trips(var) / cells[var]) for var in order}
        work = 1 + arithmetic(nest, vectors) + 4 * len(nest.references) * prod(vectors.values())
        left = max(1, min(TASK / work, prod(tiles.values()) / (8 * self.target.units)))
        left = 1e9 if prod(tiles.values()) * work < TASK * 4 else left
        pieces = {}
        align_stores(nest, lane, script)
        for var in order[::-1]:
            each = tiles[var] if tiles[var] <= left * 1.5 else power_below(left)
            each = min(each, STRETCH // cells[var]) if var is turned else each
            left = max(left / each, 1) if each == tiles[var] or var is turned else 1
            pieces[var] = script.split(var, s=each, v=vectors[var], i=self.lanes if var is lane else 1)
        blocks, serial = ([pieces[var][part] for var in order if part in pieces[var]] for part in "bs")
        first = inner.rolled[0] if inner.rolled else None
        starved = first and prod(tiles.values()) < CHUNKS * self.target.units and nest.trips(first) >= LONG_SUM
        sums = partial_sums(nest, first) if first and starved else []
        if first and sums:  # sharing it out also keeps each running sum short, and so more exact
            blocks.insert(0, script.chunks(first.var, nest.trips(first), CHUNKS * self.target.units))
        tile = [pieces[var]["v"] for var in self.axes[::-1] if "v" in pieces[var]]
        vector = [pieces[lane]["i"]] if "i" in pieces[lane] else []
        script.reorder(blocks + serial + tile + vector)
        script.bind_blocks(blocks)
        for var in tile:
            script.add("bind", var, "vthread")
        for var in vector:
            script.add("vectorize", var)
        inner.unroll(script)
        for loop in self._rows_of_sums(inner):
            together = power_below(min(self.registers // 2 // prod(vectors.values()), nest.trips(loop) // 4))
            script.mark(script.split(loop.var, "o", v=together).get("v"), "vthread")
        innermost = (blocks + serial)[-1]
        for buffer in nest.fused:
            script.add("compute_at", buffer, innermost)
        for buffer in dict.fromkeys([*accumulated(nest), *sums]):
            script.stage(buffer, innermost, "local")
        copies = {ref.buffer if self._one_copy(ref) else ref: (ref, place) for ref, place in places.items()}
        for ref, place in copies.values():
            along = None if self._one_copy(ref) else nest.telling(ref, (var for var in self.axes if cells[var] > 1))
            script.stage(
                ref.buffer,
                blocks[0] if place == "global" else innermost,
                place,
                *([*pieces[along].values()][-1:] if along else ()),
            )

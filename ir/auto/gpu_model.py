"""What a way of tiling a nest costs on a GPU. The constants are those of NVIDIA's Hopper."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd, inf, prod

from ..nodes import Var
from ..target import Target
from .references import LINE, Reference
from .tiles import Inner, arithmetic, border_share

WARP = 32
REGISTERS = 65536  # of a multiprocessor
SHARED_BYTES = 48 << 10  # of a block
CACHE_RATE, MEMORY_RATE = 26, 16  # bytes a cycle for a multiprocessor
SCRAMBLED = 3  # cycles in which shared memory serves a warp at random places
ATOMIC = 16  # loads that take as long as one
LAUNCH = 4000  # cycles
LONGEST_BODY = 2200  # instructions in one unrolled stretch


def shared_pool(target: Target) -> int:
    """The shared memory that the blocks on one multiprocessor divide."""
    return (227 if target.vendor == "nvidia" else 64) << 10


@dataclass
class Tiling:
    inner: Inner
    threads: dict[Var, int]  # along each axis, the lanes' first
    cells: dict[Var, int]  # of a thread's register tile
    vector: int
    chunk: int  # iterations of the long loop between two barriers
    parts: int  # blocks that share one reduction
    staged: dict[Reference, Var | None]  # in shared memory, each with the axis that is made contiguous there
    held: bool
    background: bool  # the target can copy into shared memory without registers

    @property
    def lane(self) -> Var:
        return next(iter(self.threads))

    @property
    def chunked(self) -> bool:
        return bool(self.inner.long and self.staged)

    @property
    def steps(self) -> int:
        trips = [self.inner.nest.trips(loop) for loop in self.inner.rolled]
        return prod(trips[:-1]) * ceil(trips[-1] / self.chunk / self.parts) if trips else 1

    @cached_property
    def tile(self) -> dict[Var, int]:
        return {**self.cells, **self.inner.unrolled}

    @cached_property
    def block(self) -> dict[Var, int]:
        box = {var: count * self.cells[var] for var, count in self.threads.items()} | dict(self.inner.unrolled)
        long = self.inner.long
        return box | {long.var: min(self.chunk, self.inner.nest.trips(long))} if long else box

    @cached_property
    def warp(self) -> dict[Var, int]:
        box, left = {}, WARP
        for var, count in self.threads.items():
            box[var], left = min(count, left), max(left // count, 1)
        return box

    def lengthwise(self, ref: Reference) -> bool:
        """Whether a shared copy keeps its rows along the long loop, so that a thread reads four steps at once."""
        return ref in self.staged and not self.staged[ref] and self.can_lie_lengthwise(ref)

    def can_lie_lengthwise(self, ref: Reference) -> bool:
        plain = self.background and ref.bytes == 4 and not ref.written and self.inner.nest.alone(ref)
        along = self.inner.long is not None and ref.strides.get(self.inner.long.var) == 1 and ref.alignment % 4 == 0
        return plain and along and not ref.strides[self.lane] and len(self.threads) > 1 and self.chunk % 4 == 0

    @cached_property
    def interleaved(self) -> set[Var]:
        """The axes along which neighbouring threads take neighbouring rows of a lengthwise copy, in different banks."""
        return {var for ref in self.staged if self.lengthwise(ref) for var in self.threads if ref.strides[var]}

    def resident(self, ref: Reference) -> int:
        """The bytes of the rows that a block gathers from so often that they should lie in shared memory, if any."""
        nest = self.inner.nest
        if ref.affine or ref.written or nest.fused or not nest.alone(ref) or ref.most_lines(self.warp) <= 2 * SCRAMBLED:
            return 0
        box = nest.everything | {var: count * self.cells[var] for var, count in self.threads.items()}
        elements, reads = ref.footprint(box)[0], prod(box[var] for var in ref.strides) * ref.turns
        return elements * ref.bytes if 8 * elements <= reads and elements * ref.bytes <= SHARED_BYTES / 2 else 0

    def elements(self, ref: Reference) -> int:
        """How many a thread's tile touches. Along the lanes, only the cells of one vector are neighbours."""
        if not ref.strides[self.lane]:
            return ref.footprint(self.tile)[0]
        return ref.footprint(self.tile | {self.lane: self.vector})[0] * self.cells[self.lane] // self.vector


@dataclass
class Usage:
    issue: float  # instructions of a thread
    registers: float
    loading: float = 0  # cycles of the load unit for a warp
    cache: float = 0  # bytes between a block and the second-level cache
    shared: float = 0  # bytes
    waiting: float = 0  # bytes that a block has on their way at once

    def add(self, ref: Reference, tiling: Tiling) -> None:
        inner, size = tiling.inner, prod(tiling.threads.values())
        elements, near = tiling.elements(ref), ref.footprint(tiling.tile | {tiling.lane: tiling.vector})[1]
        copied, run = ref.footprint(tiling.block)
        visits = inner.repeats(ref) / (tiling.parts if inner.streams(ref) else 1)
        rounds = visits / tiling.block[inner.long.var] if inner.long and inner.streams(ref) else visits
        repeats = visits * ref.turns
        step = abs(ref.strides[tiling.lane]) * tiling.vector  # from one thread to the next
        rows = prod(count for var, count in tiling.warp.items() if var is not tiling.lane and ref.strides[var])
        lanes = tiling.warp[tiling.lane] if step else 1
        if ref in tiling.staged:
            along, lengthwise = tiling.staged[ref], tiling.lengthwise(ref)
            direct = tiling.background and (not along or ref.strides[along] == 1)
            fours = lengthwise or (along and tiling.cells.get(along, 4) % 4 == 0) or step == tiling.vector == 4
            wide = 4 if fours else 1
            each = ceil(copied / size / 4) * 4 if run % 4 == 0 else ceil(copied / size)
            spread = rows * lanes * (tiling.vector if step else 1) * ref.bytes / 128
            self.loading += repeats * elements / wide * max(wide / 2, spread) + rounds * each * (1 if direct else 2.5)
            self.issue += repeats * elements / wide + rounds * (each * (3 if gcd(run, ref.alignment) % 4 else 1) + 16)
            self.registers += each / 2 * tiling.chunked * (not direct) + min(elements, 16) * (4 if lengthwise else 2)
            self.shared += copied * ref.bytes * (2.2 if tiling.chunked else 1.1)
        else:
            across = 0 if step > tiling.vector and near >= step else ref.alignment  # a run may span several rows
            wide = gcd(16 // ref.bytes, step, across) if near * 4 > step and not ref.scattered(tiling.lane) else 1
            moves = elements / near * ceil(near / wide + (near > step > 0) / 2)
            lines = rows * min(lanes, ceil(lanes * step * ref.bytes / LINE) + (ref.alignment % 32 > 0) / 2 or 1)
            resident = tiling.resident(ref)
            lines = SCRAMBLED if resident else min(lines, ref.most_lines(tiling.warp))
            self.shared += resident
            self.loading += repeats * moves * lines * (ATOMIC if inner.nest.is_atomic(ref) else 1)
            self.issue += repeats * moves * 1.5
            self.registers += 0 if ref.written and inner.nest.hot else elements * (0.5 if ref.written else 1)
        gaps = (
            min(step / wide, 8) if ref.written and ref not in tiling.staged else 1
        )  # such stores fill a sector in several goes
        self.cache += rounds * copied * ref.bytes * (max(gaps, 1) + (16 if tiling.chunked else 96) / (run * ref.bytes))
        if not ref.written:
            ahead = 4 / tiling.block[inner.long.var] if inner.long and not tiling.chunked else 1
            self.waiting += copied * ref.bytes * ahead


def _most_registers(target: Target) -> int:
    """Of a thread's 256. Other compilers than that of PTX hoist more, or allocate a full file badly."""
    return 128 if target.vendor != "nvidia" else 168 if target.language == "glsl" else 232


def busiest(*times: float) -> float:
    return float(sum(time**3 for time in times) ** (1 / 3))


def cycles(tiling: Tiling, target: Target) -> float:
    """From the busiest of a multiprocessor's issue slots, load unit and shares of the cache and of memory."""
    inner, nest = tiling.inner, tiling.inner.nest
    size, area = prod(tiling.threads.values()), prod(tiling.cells.values())
    guarded = sum(tiling.cells[var] > 1 for var in nest.bordered)  # with two such axes, each cell has its own test
    cut = border_share(nest, tiling.cells) * (0.25, 0.5, 8)[min(guarded, 2)]
    work = arithmetic(nest, tiling.cells) * (1 + cut) / tiling.parts
    usage = Usage(work + 30, 22 + nest.state * area * bool(nest.hot))
    for ref in nest.references:
        usage.add(ref, tiling)
    stretch = usage.issue * tiling.parts / prod(map(nest.trips, inner.rolled))
    if area > 1 and (usage.registers > _most_registers(target) or stretch > LONGEST_BODY):
        return inf
    warps = ceil(size / WARP)
    blocks = prod(ceil(nest.trips(var) / tiling.block[var]) for var in tiling.threads) * tiling.parts
    turns = ceil(blocks / target.units)
    by_registers = REGISTERS // (min(usage.registers, 255) * warps * WARP)
    resident = min(32, turns, 64 // warps, by_registers, shared_pool(target) // max(usage.shared, 1))
    if resident < 1 or usage.shared > min(SHARED_BYTES, target.shared_bytes):
        return inf
    busy = resident * warps
    stalls = (1 + (0.7 + 6 / min(area * nest.state, 8)) / busy) * (1 + 0.1 * bool(tiling.staged) / resident)
    latency = 500 * tiling.steps * tiling.chunked * ceil(turns / resident)  # of copies that nothing hides
    compute = busiest(turns * (busiest(usage.issue * warps / 4, usage.loading * warps * 1.4) * stalls + 40), latency)
    compute *= 0.8 + 0.2 * ceil(turns / resident) * resident / turns  # the last wave may be nearly empty
    moving = busiest(nest.bytes / MEMORY_RATE / target.units, turns * usage.cache / CACHE_RATE)
    moving *= 1 + (0 if tiling.chunked and resident > 1 else 3000) / (resident * max(usage.waiting, size * 4))
    moving *= 1 + 0.3 * resident / turns + max(0, 24 - busy) / 55 * (not tiling.chunked)
    combining = 3 * LAUNCH + nest.points * tiling.parts * nest.state * 20 / CACHE_RATE / target.units + 8 * tiling.parts
    doubts = stretch / 20000 + 0.01 * (tiling.chunk != 16 and not tiling.chunked)
    doubts += 0.08 * (size > 256) + 0.1 * (size < WARP) + 0.04 * (resident == 1 < turns)
    doubts += 0.06 * max(sum(count > 1 for var, count in tiling.cells.items() if var is not tiling.lane) - 1, 0)
    reused = (ref for ref in nest.references if inner.streams(ref) and ref.affine and ref not in tiling.staged)
    doubts += 0.35 * any(count > 1 and not ref.strides[var] for ref in reused for var, count in tiling.threads.items())
    return (busiest(compute, moving) + combining * (tiling.parts > 1)) * (1 + doubts)

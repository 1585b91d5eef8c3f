"""Lanes along the inner loops: each point of the band is a row, which threads or vectors sweep together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product as combinations
from math import ceil, gcd, log2

from ..analysis.classes import LoopClass
from ..build import product
from ..directives.copies import lanes_for
from ..nodes import Body, Buffer, For, Var
from ..target import Target
from ..walk import bodies, expressions, is_static, loops
from .cpu_tiles import TASK, cpu_lanes
from .nest import Nest, chain
from .script import Script

LARGEST_BINS = 16 << 10  # bytes of a scatter's private copy
MOST_HELD = 64  # elements of a row in one thread


@dataclass(frozen=True)
class Sweep:
    """Nested loops that the lanes run over as one."""

    loops: list[For]
    found: LoopClass
    trips: int


def sweeps(nest: Nest, body: Body) -> list[Sweep]:
    """In each inner nest, the loop with the cheapest strides among those that need not run in order."""
    found: list[Sweep] = []
    for stmt in body:
        deeper = [sweep for part in bodies(stmt) for sweep in sweeps(nest, part)]
        if (
            not isinstance(stmt, For)
            or stmt.kind not in ("serial", "parallel")
            or not stmt.span
            or nest.trips(stmt) < 2
        ):
            found += deeper
            continue
        own = nest.loop_class(stmt)
        if own.kind == "ordered":
            found += deeper
        elif (
            len(deeper) == 1
            and deeper[0].trips < 2048
            and chain(stmt)[1:2] == deeper[0].loops[:1]
            and _joinable(nest, stmt, own, deeper[0])
        ):
            found.append(Sweep([stmt, *deeper[0].loops], own, nest.trips(stmt) * deeper[0].trips))
        elif deeper and all(
            _rank(nest, sweep.loops[-1].var, sweep.trips) < _rank(nest, stmt.var, nest.trips(stmt)) for sweep in deeper
        ):
            found += deeper
        else:
            found.append(Sweep([stmt], own, nest.trips(stmt)))
    return found


def _rank(nest: Nest, var: Var, trips: int) -> float:
    return (nest.lane_cost(var) + sum(map(nest.traffic, nest.references)) + 1) * max(1, 32 / trips)


def _joinable(nest: Nest, outer: For, own: LoopClass, inner: Sweep) -> bool:
    """Whether two loops do the same thing, over memory that runs on from one to the other."""
    first = inner.loops[0]
    extent = nest.exact(first)
    alike = own.kind == inner.found.kind and (own.reductions, own.scatters, own.scans) == (
        inner.found.reductions,
        inner.found.scatters,
        inner.found.scans,
    )
    regular = all(is_static(end) and outer.var not in end.free for end in expressions(first))
    moving = [ref for ref in nest.references if first.var in ref.strides and ref.affine]
    dense = all(ref.strides[outer.var] == ref.strides[first.var] * (extent or nest.trips(first)) for ref in moving)
    return alike and regular and (dense or own.kind == "parallel")


class Rows:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target = nest, target
        self.sweeps = sweeps(nest, nest.body)
        if target.language == "glsl" and "shaderInt64" not in target.features:  # splitting these needs 64 bits
            self.sweeps = [sweep for sweep in self.sweeps if all(map(is_static, expressions(sweep.loops[0])))]
        self.longest = max((sweep.trips for sweep in self.sweeps), default=1)
        self.variables = {sweep.loops[-1].var for sweep in self.sweeps}

    @property
    def cost(self) -> float:
        """As `Nest.lane_cost`."""
        return sum(map(self.nest.lane_cost, self.variables))

    def options(self) -> Iterator[Callable[[Script], None]]:
        if self.target.kind == "cpu":
            together = (
                self.nest.regular
                and self.nest.points >= 16 * self.target.units
                and not any(s.found.scans for s in self.sweeps)
            )
            for rows in ((4, 2, 1, 8) if len(self.sweeps) == 1 else (1, 2)) if together else (1,):
                yield partial(self._write_cpu, rows)
            return
        vector = max(self._width(sweep) for sweep in self.sweeps) if self.sweeps else 1
        vectors, most = max(self.longest // vector, 1), min(self.target.max_threads, 1024)
        busy = self.target.units * 1024 / self.nest.points  # lanes a row at which the device is full
        lanes = min(512 if self.nest.points < 64 else 256, most, max(vectors / 4, min(vectors, busy), 1))
        lanes = max(lanes, min(most, self.longest / 32)) if self._held(most) else lanes
        choices = combinations(
            [1 << n for n in range(1, most.bit_length()) if 1 << n < 2 * vectors] or [1], (128, 256, 64), (4, 8, 2, 16)
        )

        def distance(choice: tuple[int, ...]) -> float:
            return abs(log2(choice[0] / lanes)) + abs(log2(choice[1] / 128)) * 1.1 + abs(log2(choice[2] / 4)) * 1.2

        for choice in sorted(choices, key=distance):
            yield partial(self._write_gpu, choice[0], min(choice[1], most), choice[2])

    def _width(self, sweep: Sweep) -> int:
        var, nest = sweep.loops[-1].var, self.nest
        refs = [ref for ref in nest.references if ref.strides.get(var) == 1]
        if not refs or any(True for _ in loops(sweep.loops[-1].body)):
            return 1
        starts = (
            [ref.alignment for ref in refs]
            if len(sweep.loops) == 1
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
        small = (
            b for b in sweep.found.scatters if 0 < (sizes.exact(product(b.shape)) or 0) * b.dtype.bytes <= LARGEST_BINS
        )
        return sorted((b for b in small if sizes.count(b) * 16 <= sweep.trips), key=lambda buffer: buffer.name)

    def _outermost(self, sweep: Sweep) -> bool:
        """Whether a sweep can be shared among blocks without making the loops around it the host's."""
        return any(sweep.loops[0] is inner for stmt in self.nest.body for inner in chain(stmt)[:1]) and all(
            is_static(end) and end.free.isdisjoint(x.var for x in self.nest.band) for end in expressions(sweep.loops[0])
        )

    def _write_gpu(self, lanes: int, threads: int, depth: int, script: Script) -> None:
        nest = self.nest
        blocks = [loop.var for loop in nest.axes[::-1]]
        wanted = self.target.units * depth * 512 // max(lanes, threads)  # blocks that fill the device
        spread = (
            nest.points * lanes < self.target.units * 256
            and self.longest >= lanes * 64
            and all(map(self._outermost, self.sweeps))
        )
        together = all(map(self._outermost, self.sweeps)) or (
            len(self.sweeps) == 1 and self.sweeps[0].loops[0] in nest.body
        )
        rows = min(threads // lanes, nest.trips(blocks[-1])) if blocks and together and not spread else 1
        row = blocks[-1:]
        if rows > 1:
            parts = script.split(blocks[-1], t=rows)
            blocks[-1], row = parts["b"], [parts["t"]]
            script.add("bind", parts["t"], "thread.y")
        script.bind_blocks(blocks)
        held = [] if spread else self._held(lanes)
        for sweep in self.sweeps:
            width = self._width(sweep)
            var = script.fuse([loop.var for loop in sweep.loops])
            turns = ceil(sweep.trips / (lanes * width))
            if sweep.found.scans:  # a thread takes a few vectors in a row, and a block a few such turns
                own, unrolled = (
                    min(n, 1 << turns.bit_length() - 1) for n in {2: (2, 1), 4: (2, 2), 8: (1, 4), 16: (4, 1)}[depth]
                )
                unrolled = share = min(unrolled, max(turns // own, 1))
            else:
                own, share = 1, ceil(turns * nest.points / wanted) if spread else turns
                plain = not held and not any(loops(sweep.loops[-1].body))
                unrolled = min(depth, 1 << share.bit_length() - 1) if plain else 1
            steps = ceil(share / unrolled) if spread else 1
            parts = script.split(var, "b" if spread else "o", s=steps, u=unrolled, t=lanes, v=own, i=width)
            kinds = {"b": "block.x", "t": "thread.x", "i": "vectorize", "u": "unroll", "v": "unroll"}
            for part, kind in (kinds | {"o": "unroll"} if held else kinds).items():
                script.mark(parts.get(part), kind)
            for ref in nest.references if sweep.found.scans and spread else ():
                if ref.strides.get(sweep.loops[-1].var) == 1 and not ref.written and nest.alone(ref):
                    script.stage(ref.buffer, parts["b"], "local")
            for bins in self._bins(sweep) if spread else ():
                script.stage(bins, parts["b"], "shared")
        for buffer in held if row else ():
            script.stage(buffer, row[0], "local")

    def _write_cpu(self, rows: int, script: Script) -> None:
        nest, units = self.nest, self.target.units
        blocks = [loop.var for loop in nest.axes[::-1]]
        work = nest.sizes.work(nest.body)
        spread = nest.points < 2 * units and work > 8 * TASK and all(map(self._outermost, self.sweeps))
        if blocks:
            each = 1 << int(max(1, min(TASK / work / rows, nest.points / rows / (8 * units)))).bit_length() - 1
            parts = script.split(blocks[-1], s=each, v=rows)
            blocks[-1] = parts["b"]
            if "v" in parts:
                script.add("bind", parts["v"], "vthread")
        script.bind_blocks(blocks)
        for sweep in self.sweeps:
            var = (
                script.fuse([loop.var for loop in sweep.loops])
                if len(sweep.loops) > 1 and (sweep.found.kind != "parallel" or spread)
                else sweep.loops[-1].var
            )
            refs = [ref for ref in nest.references if sweep.loops[-1].var in ref.loops]
            scalar = sweep.found.scatters or not all(ref.affine for ref in refs)
            lanes = 1 if scalar or sweep.trips < 8 else cpu_lanes(nest, self.target, sweep.trips)
            share = 1 << max(sweep.trips * nest.points // (8 * units * lanes), 1).bit_length() - 1 if spread else 1
            parts = script.split(var, "b" if spread else "o", s=min(share, 1 << 20), i=lanes)
            if "i" in parts:
                script.add("vectorize", parts["i"])
            if spread:
                script.add("bind", parts["b"], "block.x")
                for bins in sorted(sweep.found.scatters, key=lambda buffer: buffer.name):
                    if nest.sizes.count(bins) * 4 <= share:
                        script.stage(bins, parts["b"], "local")

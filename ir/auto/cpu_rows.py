"""A CPU's vector lanes along the inner loops, with a few rows side by side."""

from collections.abc import Iterator
from functools import partial
from math import ceil, prod

from ..nodes import Buffer, Var
from ..walk import by_name, loops
from .cpu_tiles import SECOND_LEVEL, TASK, cpu_lanes
from .rows import Rows, Sweep
from .script import Option, Script
from .search import power_below

CHAINS = 4  # vectors of partial results that a reduction takes in turns, to hide the latency of each
GATHER = 8  # operations on each gathered element, at which vectors repay loading their lanes one by one


class CpuRows(Rows):
    def options(self) -> Iterator[Option]:
        together = (
            self.nest.regular
            and self.nest.points >= 16 * self.target.units
            and not any(s.found.scans for s in self.sweeps)
        )
        for rows in ((4, 2, 1, 8) if len(self.sweeps) == 1 else (1, 2)) if together else (1,):
            yield partial(self._write, rows)

    def _write(self, rows: int, script: Script) -> None:
        nest, units = self.nest, self.target.units
        blocks = [loop.var for loop in nest.axes[::-1]]
        work = nest.sizes.work(nest.body)
        spread = nest.points < 2 * units and work > 8 * TASK and all(map(self.outermost, self.sweeps))
        if blocks:
            each = power_below(min(TASK / work / rows, nest.points / rows / (8 * units)))
            parts = script.split(blocks[-1], s=each, v=rows)
            blocks[-1] = parts["b"]
            if "v" in parts:
                script.add("bind", parts["v"], "vthread")
        script.bind_blocks(blocks)
        for sweep in self.sweeps:
            variables = [loop.var for loop in sweep.loops]
            joined = (sweep.dense and (sweep.found.kind != "parallel" or spread)) or bool(
                spread and sweep.found.scatters
            )
            var, last = script.fuse(variables) if joined else variables[-1], variables[-1]
            scalar = sweep.found.scatters or self._mostly_gathers(last)
            length = sweep.trips if joined else nest.trips(last)
            lanes = 1 if scalar or sweep.trips < 8 or length < 4 else cpu_lanes(nest, self.target, length)
            if spread and not joined:
                script.mark(script.split(var, "o", i=lanes).get("i"), "vectorize")
                script.mark(variables[0], "block.x")
                continue
            share = power_below(sweep.trips * nest.points // (8 * units * lanes)) if spread else 1
            private, share = self._private_bins(sweep, share) if spread else ([], share)
            plain = sweep.found.kind == "reduction" and not sweep.found.ties and not any(loops(sweep.loops[-1].body))
            chains = max(CHAINS // rows, 1) if plain and lanes > 1 and sweep.trips >= 8 * CHAINS * lanes else 1
            unrolled = 4 if sweep.found.scatters and share >= 64 and not any(loops(sweep.loops[-1].body)) else 1
            steps = min(ceil(share / chains / unrolled), 1 << 20)
            parts = script.split(var, "b" if spread else "o", s=steps, u=unrolled, v=chains, i=lanes)
            script.mark(parts.get("u"), "unroll")  # the speed of so short a loop would hang on its address
            script.mark(parts.get("v"), "vthread")
            script.mark(parts.get("i"), "vectorize")
            if spread:
                script.add("bind", parts["b"], "block.x")
                for bins in private:
                    script.stage(bins, parts["b"], "local")

    def _mostly_gathers(self, lane: Var) -> bool:
        nest = self.nest
        gathered = (ref for ref in nest.references if ref.scattered(lane))
        loads = sum(ref.count * ref.turns * prod(map(nest.trips, ref.loops)) for ref in gathered)
        return GATHER * loads > sum(cost for _, cost in nest.operations)

    def _private_bins(self, sweep: Sweep, share: int) -> tuple[list[Buffer], int]:
        """What each block should scatter into a copy of, and a share that dwarfs the atomics which merge those."""
        sizes, most = self.nest.sizes, ceil(sweep.trips * self.nest.points / self.target.units)
        each = sizes.runs(loops(sweep.loops[-1].body))
        counts = {bins: sizes.count(bins) for bins in by_name(sweep.found.scatters)}
        cached = {bins for bins, count in counts.items() if count * bins.dtype.bytes <= SECOND_LEVEL}
        private = [bins for bins, count in counts.items() if 2 * count <= (most if bins in cached else share) * each]
        return private, max(share, min(16 * sum(counts[bins] for bins in cached.intersection(private)) // each, most))

"""A CPU's vector lanes across several problems, whose slices are interleaved in a copy so that each step is plain."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import dropwhile

from ..nodes import Buffer, For
from ..walk import breaks
from .cpu_tiles import SECOND_LEVEL, TASK, cpu_lanes
from .script import Option, Script
from .search import power_below
from .steps import Steps


class CpuSteps(Steps):
    @cached_property
    def _lanes(self) -> int:
        return cpu_lanes(self.nest, self.target, self.nest.trips(self.nest.axes[0]) // self.target.units)

    @cached_property
    def _copied(self) -> list[Buffer]:
        lane = self.nest.axes[0].var
        strided = {ref.buffer for ref in self.nest.references if ref.strides[lane] not in (0, 1)}
        return [buffer for buffer in self.slices if buffer in strided]

    @cached_property
    def _held(self) -> float:
        """The bytes that one vector of problems works in."""
        return (sum(self.slices[buffer] for buffer in self._copied) + sum(self.arrays)) * self._lanes

    @cached_property
    def _summed(self) -> int:
        """The length of the busiest loop, if it is a sum."""
        return sum(self.trips(loop) for loop in self.nest.hot[-1:] if len(self.nest.loop_class(loop).reductions) == 1)

    @property
    def suits(self) -> bool:
        """Whether the time goes into ordered loops that come back to their data, and that fits in the cache."""
        if not self.nest.band or not all(isinstance(loop, For) and not breaks(loop.body) for loop in self.ordered):
            return False
        return (
            bool(self.ordered)
            and self._lanes >= 4
            and self.share(self.ordered) > 1 / 3
            and 0 < self._held <= SECOND_LEVEL
        )

    @property
    def wins(self) -> bool:
        """A long sum is better off with the lanes along it, and so is any very long row of each step."""
        stepped = dropwhile(lambda loop: self.kinds[loop.var] != "ordered", self.nest.hot)
        rows = (loop for loop in stepped if self.kinds[loop.var] != "ordered" and self.nest.sizes.is_fixed(loop))
        return self._summed < 128 and all(self.trips(loop) < 1024 for loop in rows)

    def options(self) -> Iterator[Option]:
        """A sum takes several vectors in turn, to hide the latency of each."""
        room = min(SECOND_LEVEL / self._held, self.nest.trips(self.nest.axes[0]) / self._lanes / self.target.units / 2)
        return (partial(self._write, n) for n in ((4, 2, 1) if self._summed >= 32 else (1,)) if n <= max(room, 1))

    def _write(self, vectors: int, script: Script) -> None:
        nest, lanes = self.nest, self._lanes
        most = min(TASK / nest.sizes.work(nest.body), nest.points / lanes / (8 * self.target.units)) / vectors
        parts = script.split(nest.axes[0].var, s=power_below(most), v=vectors, i=lanes)
        blocks = [*(loop.var for loop in nest.axes[:0:-1]), parts["b"]]
        script.reorder([*blocks[:-1], *parts.values()])
        script.bind_blocks(blocks)
        script.mark(parts.get("v"), "vthread")
        script.mark(parts["i"], "vectorize")
        self.unroll_exponents(script)
        for buffer in self._copied:
            script.stage(buffer, parts.get("s", parts["b"]), "local", parts["i"])

"""A CPU's vector lanes across several problems, whose slices are interleaved in a copy so that each step is plain."""

from collections.abc import Iterator

from ..nodes import Buffer, For
from ..walk import breaks
from .cpu_tiles import SECOND_LEVEL, TASK, cpu_lanes
from .script import Option, Script
from .steps import Steps


class CpuSteps(Steps):
    @property
    def _lanes(self) -> int:
        return cpu_lanes(self.nest, self.target, self.nest.trips(self.nest.axes[0]) // self.target.units)

    @property
    def _copied(self) -> list[Buffer]:
        lane = self.nest.axes[0].var
        strided = {ref.buffer for ref in self.nest.references if ref.strides[lane] not in (0, 1)}
        return [buffer for buffer in self.slices if buffer in strided]

    @property
    def suits(self) -> bool:
        """Whether the time goes into ordered loops that come back to their data, and that fits in the cache."""
        counted = all(isinstance(loop, For) and not breaks(loop.body) for loop in self.ordered)
        if not self.ordered or not counted or not self.nest.band or self._lanes < 4 or self.share(self.ordered) < 1 / 3:
            return False
        held = sum(self.slices[buffer] for buffer in self._copied) + sum(self.arrays)
        return 0 < held * self._lanes <= SECOND_LEVEL

    @property
    def wins(self) -> bool:
        """A long sum is better off with the lanes along it, or with several results at once."""
        return not any(self.kinds[loop.var] == "reduction" and self.trips(loop) >= 128 for loop in self.nest.hot[-1:])

    def options(self) -> Iterator[Option]:
        yield self._write

    def _write(self, script: Script) -> None:
        nest, lanes = self.nest, self._lanes
        most = min(TASK / nest.sizes.work(nest.body), nest.points / lanes / (8 * self.target.units))
        parts = script.split(nest.axes[0].var, s=1 << int(max(most, 1)).bit_length() - 1, i=lanes)
        order = [*(loop.var for loop in nest.axes[:0:-1]), *parts.values()]
        script.reorder(order)
        script.bind_blocks(order[: len(nest.band)])
        script.mark(parts["i"], "vectorize")
        self.unroll_exponents(script)
        for buffer in self._copied:
            script.stage(buffer, order[-2], "local", parts["i"])

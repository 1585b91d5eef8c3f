"""A CPU's cores along a long outer sum whose vector lanes are better spent on the loops inside it."""

from collections.abc import Iterator
from functools import partial

from ..nodes import Buffer, For
from ..walk import by_name
from .cpu_rows import CpuRows
from .cpu_tiles import SECOND_LEVEL, TASK
from .script import Option, Script

TURNS = 4  # chunks for each core, which even out a triangle


class CpuChunks(CpuRows):
    """For a nest without a band. Each chunk has its own copy of what they all add to."""

    def options(self) -> Iterator[Option]:
        nest, chunks = self.nest, TURNS * self.target.units
        loop, swept = nest.body[0], {x.var for sweep in self.sweeps for x in sweep.loops}
        if isinstance(loop, For) and loop.kind == "serial" and loop.var not in swept and nest.trips(loop) >= 2 * chunks:
            found = nest.loop_class(loop)
            sums = found.reductions | found.scatters
            held = sum(map(nest.sizes.exact_bytes, found.scatters))
            worth = nest.sizes.work(nest.body) >= chunks * (TASK + 8 * sum(map(nest.sizes.count, sums)))
            if found.kind in ("reduction", "scatter") and not found.ties and held <= SECOND_LEVEL and worth:
                yield from (partial(self._chunked, loop, by_name(found.scatters), x) for x in super().options())
        yield from super().options()

    def _chunked(self, loop: For, bins: list[Buffer], inside: Option, script: Script) -> None:
        chunk = script.chunks(loop.var, self.nest.trips(loop), TURNS * self.target.units)
        script.mark(chunk, "block.x")
        inside(script)
        for buffer in bins:
            script.stage(buffer, chunk, "local")

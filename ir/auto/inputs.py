"""Making plain what a nest reads, and over what ranges, before its loops are arranged."""

from collections.abc import Iterator
from functools import partial

from ..analysis.accesses import accesses
from ..directives.absorb import prelude
from ..directives.cap import along_a_row
from ..directives.tabulate import DEAR, repeated
from ..directives.unfuse import divisors
from ..facts import extent_of, loops_on
from ..nodes import Op, tensors_of
from ..walk import is_static, loops, subexpressions
from .arrange import Move, Moves
from .nest import COSTS
from .script import Script

LEAST_REPEATED = 1 << 24  # operations that are worth one more launch
MOST_COPIED = 256  # statements that a loop may be expanded into


class Inputs(Moves):
    def lookups(self) -> Iterator[Move]:
        """Offsets and positions that a short loop takes from a table are worth knowing as constants."""
        for loop, _ in self.arranged.free_loops():
            if self.sizes.work((loop,)) <= MOST_COPIED and all(map(extent_of, loops([loop]))):
                tables = accesses(loop.body, lambda buffer: bool(buffer.values) and buffer.dtype.is_integer)
                if any(access.load.free == {access.buffer, loop.var} for access in tables):
                    yield Move("expand", (loop.var,), grows=True)

    def flattenings(self) -> Iterator[Move]:
        """A loop that works out a row and a column from its one variable is two loops."""
        for loop, around in self.arranged.free_loops():
            if isinstance(loop.stop, Op) and any(d.free for d in divisors(loop, self.facts.along(around))):
                yield Move("unfuse", (loop.var,), write=partial(Script.unfuse, loop=loop.var))

    def tables(self) -> Iterator[Move]:
        """A value is looked up if working it out each time would take longer than moving the kernel's tensors."""
        state, sizes = self.arranged.state, self.sizes
        least = max(LEAST_REPEATED, 16 * sum(map(sizes.count, tensors_of(state.kernel.params))))
        long = {loop.var for loop, _ in self.arranged.free_loops() if self.sizes.is_long(loop)}
        for var, found in repeated(state.body, long):
            nodes = subexpressions(found.value)
            cost = sizes.work(found.work) + sum(COSTS.get(x.op, 1) for x in nodes if isinstance(x, Op) and x.op in DEAR)
            if self.arranged.repeats(found) >= 16 and cost * sizes.runs(loops_on(found.path)) >= least:
                yield Move("tabulate", (var,), grows=True)

    def operands(self) -> Iterator[Move]:
        """A product that updates a tensor by other parts of it gets tiles like any other, once those are copies."""
        state, sizes = self.arranged.state, self.sizes
        free = {loop.var for loop, _ in self.arranged.free_loops() if loop.independent and sizes.is_long(loop)}
        for var, found in repeated(state.body, free, state.facts):
            long = [loop for loop in found.around if sizes.is_long(loop)]
            if found.spared and len(long) >= 3 and self.arranged.repeats(found) >= 16:
                yield Move("tabulate", (var,), grows=True)

    def paddings(self) -> Iterator[Move]:
        """If each element of a ragged row is used many times, a GPU gains more from tiles than padding wastes."""
        for loop, around in self.arranged.free_loops() if self.target.kind == "gpu" else ():
            if not is_static(loop.stop) and any(x.var in loop.stop.free for x in around) and any(loops(loop.body)):
                rows = (a for a in along_a_row(loop) if not a.write and len(a.load.indices) > 2)
                if any(self.sizes.runs([*around, loop, *a.loops]) >= 8 * self.sizes.count(a.buffer) for a in rows):
                    yield Move("cap", (loop.var,))

    def preludes(self) -> Iterator[Move]:
        """Cheap variables between two loops go inside, and the driver's compiler takes them out again."""
        for loop, around in self.arranged.free_loops():
            if around and loop.independent and around[-1].body[-1] is loop and (found := prelude(around[-1].body)):
                parts = (part for value in found.values() for part in subexpressions(value))
                if all(COSTS.get(part.op, 1) <= COSTS["div"] for part in parts if isinstance(part, Op)):
                    yield Move("absorb", (loop.var,))

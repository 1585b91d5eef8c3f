"""Separating a nest's results from each other, so that each has independent loops of its own."""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile

from ..analysis.accesses import accesses, accesses_to, placed
from ..analysis.reductions import reduction_in
from ..directives.subtotal import steady_update
from ..facts import loops_on
from ..linear import linear
from ..nodes import Store, Var
from ..walk import declared, is_static, loops, writes
from .arrange import Move, Moves, distributed
from .cpu_tiles import SECOND_LEVEL
from .nest import Nest, chain
from .script import Script


class Results(Moves):
    def crossings(self) -> Iterator[Move]:
        """Where results lie along each of two nested loops, neither is free until each result has a nest of its own."""
        for loop, around in self.arranged.free_loops():
            nested = list(takewhile(lambda x: x.independent, around[::-1]))  # which lie between the two
            outer = around[-1 - len(nested)] if len(nested) < len(around) else None
            if outer and not loop.independent and self.sizes.is_long(loop):
                own = declared(outer.body) - declared(loop.body)
                cells = [a.load.free for a in accesses(loop.body) if a.write and not a.load.checked]
                across = any(loop.var in cell and outer.var not in cell for cell in cells)
                along = any(loop.var not in cell and not cell.isdisjoint({outer.var, *own}) for cell in cells)
                if across and along and "ordered" not in map(self.arranged.kind, (loop, outer)):
                    write = partial(_uncross, [x.var for x in (*nested, outer)], loop.var)
                    yield Move("duplicate", (outer.var, loop.var), 2 + len(nested), True, write)

    def fluxes(self) -> Iterator[Move]:
        """A loop that adds to a few neighbours runs once for each, which is cheaper than a CPU's atomics."""
        for loop, around in self.arranged.free_loops() if self.target.kind == "cpu" else ():
            cells = {a.load for a in accesses(loop.body, lambda b: bool(b.shape)) if a.write and not loop.independent}
            plain = all(loop.var in cell.free and all(map(is_static, cell.indices)) for cell in cells)
            if 1 < len(cells) <= 8 and plain and not any(loops(loop.body)) and self.arranged.kind(loop) == "scatter":
                write = partial(_uncross, [around[-1].var], loop.var) if around and not around[-1].independent else None
                yield Move("duplicate", (loop.var,), frees=1, write=write)

    def subtotals(self) -> Iterator[Move]:
        """A sum goes to a variable if no tile could hold its element: data chooses it, or others are used beside it."""
        for loop, around in self.arranged.free_loops():
            for cell in (found.cells[0] for stmt in loop.body if around and (found := steady_update(stmt, loop))):
                others = (a.load for a in accesses_to(cell.buffer, around[-1].body))
                if self.sizes.trips[loop.var] >= 4 and (cell.checked or any(other != cell for other in others)):
                    yield Move("subtotal", (loop.var,))

    def bins(self) -> Iterator[Move]:
        """A core reads each row once, and adds it to its own copy of a few bins, if the scatter goes outermost."""
        sizes, units = self.sizes, self.target.units
        for loop, band in self.arranged.free_loops() if self.target.kind == "cpu" else ():
            if not band or chain(band[0])[len(band) :] != [loop] or not all(x.independent for x in band):
                continue
            nest, bins = Nest(band, (loop,), self.facts, sizes), writes(loop.body) - declared(loop.body)
            held = sum(map(sizes.exact_bytes, bins))
            few = held <= SECOND_LEVEL and sizes.runs([*band, loop]) >= 8 * units * held
            rows = nest.points >= 8 and not nest.lane_cost(nest.axes[0].var)
            if few and rows and sizes.is_fixed(loop) and self.arranged.kind(loop) == "scatter":
                yield Move("reorder", (loop.var, *(x.var for x in band)))

    def gatherings(self) -> Iterator[Move]:
        """Loops that add to element `2 * i + k` become an independent loop over the elements, and a sum over `k`."""
        for loop, around in self.arranged.free_loops():
            own = (stmt for stmt, path in placed(loop.body) if not loops_on(path))
            for store in (stmt for stmt in own if isinstance(stmt, Store) and reduction_in(stmt)):
                for steps in (linear(index).terms for index in store.target.indices):
                    pair = [x for x in (*around, loop) if x.var in steps]
                    if len(pair) == 2 and not pair[0].independent and all(map(self.sizes.is_fixed, pair)):
                        long, short = sorted((x.var for x in pair), key=lambda v: (-steps[v], -self.sizes.trips[v]))
                        if steps[short] == 1 and self.sizes.trips[short] > steps[long]:  # or none overlap
                            yield Move("skew", (long, short), write=partial(_gather, long, short, steps[long]))


def _gather(long: Var, short: Var, step: int, script: Script) -> None:
    turns = script.split(short, "o", i=step)["o"]
    script.reorder([turns, long])
    script.add("skew", turns, long, 1)


def _uncross(outer: list[Var], inner: Var, script: Script) -> None:
    script.add("duplicate", inner)
    distributed(outer, script)

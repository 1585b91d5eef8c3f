"""Separating a nest's results from each other, so that each has independent loops of its own."""

from collections.abc import Iterator
from functools import partial

from ..analysis.accesses import accesses, accesses_to
from ..analysis.reductions import reduction_in
from ..directives.subtotal import steady_update
from ..linear import linear
from ..nodes import Store, Var
from ..walk import declared, is_static, loops
from .arrange import Move, Moves
from .script import Script


class Results(Moves):
    def crossings(self) -> Iterator[Move]:
        """Where results lie along each of two nested loops, neither is free until each result has a nest of its own."""
        for loop, around in self.arranged.free_loops():
            if around and not loop.independent and not (outer := around[-1]).independent and self.sizes.is_long(loop):
                own = declared(outer.body) - declared(loop.body)
                cells = [a.load.free for a in accesses(loop.body) if a.write and not a.load.checked]
                across = any(loop.var in cell and outer.var not in cell for cell in cells)
                along = any(loop.var not in cell and not cell.isdisjoint({outer.var, *own}) for cell in cells)
                if across and along and "ordered" not in map(self.arranged.kind, (loop, outer)):
                    yield Move("duplicate", (outer.var, loop.var), 2, True, partial(_uncross, outer.var, loop.var))

    def fluxes(self) -> Iterator[Move]:
        """A loop that adds to a few neighbours runs once for each, which is cheaper than a CPU's atomics."""
        for loop, around in self.arranged.free_loops() if self.target.kind == "cpu" else ():
            cells = {a.load for a in accesses(loop.body, lambda b: bool(b.shape)) if a.write and not loop.independent}
            plain = all(loop.var in cell.free and all(map(is_static, cell.indices)) for cell in cells)
            if 1 < len(cells) <= 8 and plain and not any(loops(loop.body)) and self.arranged.kind(loop) == "scatter":
                write = partial(_uncross, around[-1].var, loop.var) if around and not around[-1].independent else None
                yield Move("duplicate", (loop.var,), frees=1, write=write)

    def subtotals(self) -> Iterator[Move]:
        """A sum goes to a variable if no tile could hold its element: data chooses it, or others are used beside it."""
        for loop, around in self.arranged.free_loops():
            for cell in (found.cells[0] for stmt in loop.body if around and (found := steady_update(stmt, loop))):
                others = (a.load for a in accesses_to(cell.buffer, around[-1].body))
                if self.sizes.trips[loop.var] >= 4 and (cell.checked or any(other != cell for other in others)):
                    yield Move("subtotal", (loop.var,))

    def gatherings(self) -> Iterator[Move]:
        """Loops that add to element `2 * i + k` become an independent loop over the elements, and a sum over `k`."""
        for loop, around in self.arranged.free_loops():
            for store in (stmt for stmt in loop.body if isinstance(stmt, Store) and reduction_in(stmt)):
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


def _uncross(outer: Var, inner: Var, script: Script) -> None:
    script.add("duplicate", inner)
    script.add("distribute", outer)

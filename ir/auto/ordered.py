"""Finding parallel work in and around the loops that must run in order."""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile

from ..analysis.dependence import conflicts
from ..directives.settle import is_exponent
from ..nodes import Body, For, Var
from ..simplify import holds
from ..target import Target
from ..walk import breaks, declared, expressions, is_static, loops, reads, writes
from .arrange import Move, Moves, fused
from .nest import Nest
from .script import Script
from .search import power_below

LONG_STEP = 1 << 24  # statements, beside which a launch is not felt
LARGE_OPERAND = 64 << 10  # bytes
LONG_CHAIN = 8192  # statements in a row, which take a thread longer than a few more launches
RELAYED = 256  # statements in one part of a relay
MOST_RELAYED = 12  # variables, each of which takes several launches and repeats the work of those before it
PANEL = 32  # steps, or twice as many of a long loop
TILE = 32  # of a wavefront that is too wide for one block


def worth_a_launch(target: Target) -> int:
    """In statements. CUDA replays a loop's launches from a graph, at about a microsecond each."""
    return 150_000 if target.kind == "cpu" else 8000 if target.language == "cuda" else 12_000


class Ordered(Moves):
    def inspections(self) -> Iterator[Move]:
        """Where data decides whether iterations meet, a pass over the indices can make the loop independent."""
        arranged, target = self.arranged, self.target
        done = {loop.span for loop in loops(arranged.state.body) if loop.promised}
        for loop, around in arranged.free_loops():
            if (
                loop.independent
                or loop.span in done
                or self.sizes.runs(x for x in around if x.independent) >= target.units
            ):
                continue
            if any(not is_static(end) for inner in loops(loop.body) for end in expressions(inner)):
                yield Move("segments", (loop.var,), frees=1)
            blind = writes(loop.body) - reads(loop.body) and self.sizes.trips[loop.var] >= 256
            if target.kind == "gpu" and blind and arranged.kind(loop) == "ordered":
                yield Move("claim", (loop.var,), frees=1, grows=True)

    def relays(self) -> Iterator[Move]:
        """A long loop that only a `break` or its variables keep in order is shared out, by passes that go before it."""
        arranged, sizes, target = self.arranged, self.sizes, self.target
        for loop, around in arranged.free_loops() if target.kind == "gpu" else ():
            points, work = sizes.runs(x for x in around if x.independent), sizes.work(loop.body)
            trips = sizes.trips[loop.var]
            if loop.independent or points > 8 * target.units or trips < 64 or trips * work < LONG_CHAIN:
                continue
            if breaks(loop.body):
                if self._follows_data(loop, around):
                    yield Move("seek", (loop.var,), unorders=True)
            elif arranged.kind(loop) == "ordered" and _carried(loop) <= MOST_RELAYED:
                extent = power_below(max(min(RELAYED // work, trips // 64), 1))
                yield Move("relay", (loop.var, extent), grows=True, unorders=True)

    def _follows_data(self, loop: For, around: list[For]) -> bool:
        """Whether a loop is no longer than a tensor. Other ranges may be far too long to search in full."""
        state, sizes, extent = self.arranged.state, self.sizes, loop.stop - loop.start
        if (trips := sizes.value(extent)) is not None:
            return trips <= self.arranged.largest_tensor
        return any(holds(extent <= size, state.facts.along(around)) for size in state.kernel.sizes)

    def updates_in_place(self) -> Iterator[Move]:
        """A loop that only reads elements before they are overwritten can read them all, and then write them all."""
        arranged, target = self.arranged, self.target
        for loop, around in arranged.free_loops() if target.kind == "gpu" else ():
            few = self.sizes.runs(x for x in around if x.independent) < 64 * target.units
            if not few or loop.independent or self.sizes.trips[loop.var] < 64 or any(loops(loop.body)):
                continue
            if not any(conflicts(loop, self.facts.along(around), pairs=lambda earlier, _: earlier.write)):
                yield Move("distribute", (loop.var,), frees=1, grows=True)

    def wavefronts(self) -> Iterator[Move]:
        """Where two nested loops are both ordered, the cells of a column or a diagonal may still be independent."""
        arranged, trips, target = self.arranged, self.sizes.trips, self.target
        work = self.sizes.work
        for inner, around in arranged.free_loops() if target.kind == "gpu" else ():
            if not around or inner.independent or (outer := around[-1]).independent:
                continue
            points = self.sizes.runs(x for x in around if x.independent)
            shortest = min(trips[outer.var], trips[inner.var])
            if shortest < 16 or points >= target.units * 256 or 2 * work((inner,)) < work(outer.body):
                continue
            if not arranged.kind(outer) == arranged.kind(inner) == "ordered":
                continue
            yield Move("reorder", (inner.var, outer.var), frees=2)
            if not any(self.sizes.is_long(x) and arranged.kind(x) != "reduction" for x in loops(inner.body)):
                if points < target.units / 4 and shortest >= 8 * TILE:
                    yield Move("tile", (outer.var, inner.var), frees=1, write=partial(_tiled, outer.var, inner.var))
                yield from (Move("skew", (outer.var, inner.var, factor), frees=1) for factor in (1, 2))

    def panels(self) -> Iterator[Move]:
        """A large triangular problem spends most of its time in products, once its steps go in panels."""
        arranged, sizes = self.arranged, self.sizes
        for loop, around in arranged.free_loops() if self.target.kind == "cpu" else ():
            trips, problems = sizes.trips[loop.var], sizes.runs(x for x in around if x.independent)
            if loop.independent or trips < 8 * PANEL or problems >= self.target.units:
                continue
            nest, work = Nest([], (loop,), self.facts.along(around), sizes), sizes.runs(around) * sizes.work((loop,))
            streams = work <= 4 * arranged.largest_tensor and not nest.lane_cost(nest.hot[-1].var)  # with no reuse
            if work >= LONG_STEP / 2 and not streams and arranged.kind(loop) == "ordered":
                yield Move("panel", (loop.var, PANEL if trips < 16 * PANEL else 2 * PANEL), grows=True)

    def steps_outside(self) -> Iterator[Move]:
        """A band goes inside an ordered loop if it is too small for the device, or its points share a large operand."""
        state, sizes = self.arranged.state, self.sizes
        for loop, around in self.arranged.free_loops():
            band = [x for x in around if x.independent]
            if not band or not around[-1].independent or loop.independent or band != around[-len(band) :]:
                continue
            points, work = sizes.runs(band), sizes.work(loop.body)
            if not any(x.independent for x in loops(loop.body)) or self.arranged.kind(loop) != "ordered":
                continue
            gpu = state.target.kind == "gpu"
            enough = worth_a_launch(state.target) * launches(loop.body)
            few = points < state.target.units / (4 if gpu else 1) and work >= enough
            if few or (
                gpu and points * work >= LONG_STEP and self._shares_an_operand(band, loop, around[: -len(band)])
            ):
                self.arranged.outside.add(loop.var)
                yield Move("reorder", (loop.var, *(x.var for x in band)), grows=True)

    def seesaws(self) -> Iterator[Move]:
        """Where one loop halves from step to step as the one inside it doubles, no tile suits both: they become one."""
        for loop, around in self.arranged.free_loops() if self.target.kind == "gpu" else ():
            if len(around) > 1 and loop.independent and around[-1].independent and loop in around[-1].body:
                steps = [x for x in takewhile(lambda x: not x.independent, around) if x.var in loop.stop.free]
                if any(x.var in around[-1].stop.free and is_exponent(x) for x in steps):
                    yield Move("fuse", (around[-1].var, loop.var), write=partial(fused, [around[-1], loop]))

    def _shares_an_operand(self, band: list[For], loop: For, around: list[For]) -> bool:
        nest = Nest(band, (loop,), self.facts.along(around), self.sizes)
        common = (ref for ref in nest.references if not any(ref.strides[x.var] for x in (*band, loop)))
        return any(nest.traffic(ref) >= LARGE_OPERAND for ref in common)


def launches(body: Body) -> int:
    """About how many a loop on the host makes in each iteration of this body."""
    return max(sum(any(loops([stmt])) for stmt in body), 1)


def _tiled(rows: Var, columns: Var, script: Script) -> None:
    """The tiles of a diagonal go to blocks, and the cells of a tile's diagonal to threads."""
    down, across = (script.split(var, "o", i=TILE) for var in (rows, columns))
    script.reorder([down["o"], across["o"], down["i"], across["i"]])
    for part in "io":
        script.add("skew", down[part], across[part], 1)


def _carried(loop: For) -> int:
    """How many variables from outside it a loop changes."""
    return sum(not buffer.shape for buffer in writes(loop.body) - declared(loop.body))

"""Bringing the independent loops of each nest outermost, whatever order they were written in."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise, takewhile

from ..analysis.accesses import accesses
from ..limits import LARGEST_FACTOR
from ..nodes import Alloc, Buffer, Const, For, Op, Stmt, Var
from ..walk import declared, expressions, is_static, loops, uses, writes
from .arrange import Move, Moves, fused
from .gpu_rows import LARGEST_BINS
from .nest import Nest, chain
from .script import Script
from .search import power_below

LONGEST_ROW = 1 << 14  # elements


class Bands(Moves):
    def moves(self) -> Iterator[Move]:
        for loop, around in self.arranged.free_loops():
            nested = chain(loop)
            inner = [stmt for stmt in loop.body if any(loops([stmt]))]
            if self._fills_few_bins(nested, around):
                yield Move("fuse", tuple(x.var for x in nested), write=partial(fused, nested))
            if not loop.independent and loop.var not in self.arranged.outside:
                yield from (
                    Move("reorder", (other.var, *(x.var for x in nested[:n])), frees=1)
                    for n, other in enumerate(nested)
                    if other.independent and other.kind == "serial" and not self._is_too_few_lanes(other, loop)
                )
                if len(inner) > 1 and not any(step.independent for step in around):
                    if self._is_light_stencil(inner[0]):
                        yield Move("alternate", (loop.var, 2), grows=True)
                    yield Move("alternate", (loop.var,))
            elif (
                loop.independent
                and nested[1:]
                and nested[1].independent
                and any(is_static(e) and loop.var in e.free for e in expressions(nested[1]))
            ):
                yield Move("reorder", (nested[1].var, loop.var), frees=1)  # makes a triangle a guarded rectangle
            yield from self._sorting(nested, around)
            if len(loop.body) < 2 or self._is_a_batch(loop, around):
                continue
            if any(map(self._is_band, inner)) or self._is_narrow(loop, around):
                yield Move("distribute", (loop.var,), grows=self.arranged.kind(loop) != "ordered")
            elif self._computes_then_scatters(loop) or self._has_a_chain(loop, around):
                yield Move("distribute", (loop.var,), frees=1, grows=True)
            elif not loop.independent and self.sizes.is_long(loop) and any(map(self.sizes.is_long, loops(loop.body))):
                alone = self.sizes.runs(around) < 8 * self.target.units and self.target.kind == "gpu"
                pays = alone or self._shares_a_matrix(loop, around)
                yield Move("distribute", (loop.var,), frees=2, grows=pays and self.arranged.kind(loop) != "ordered")

    def _sorting(self, nested: list[For], around: list[For]) -> Iterator[Move]:
        """Loops of one class go from the longest stride to the shortest, where their order has any effect."""
        first = nested[0]
        run = list(takewhile(lambda x: x.independent == first.independent and x.kind == "serial" and x.span, nested))
        if len(run) < 2 or not all(map(self.sizes.is_fixed, run)):
            return
        expands = any(loops(run[-1].body)) and any(isinstance(s, Alloc) for s in run[-1].body)
        earlier = takewhile(lambda stmt: stmt is not first, self.arranged.state.body if not around else ())
        merges = not any(loops(run[-1].body)) and not all(x.independent for x in loops(earlier))
        if first.independent and not (expands or merges):
            return  # a band is sorted later, but new arrays and merged nests would keep this order
        nest = Nest([*around, *run], run[-1].body, self.facts, self.sizes)
        order = sorted((x.var for x in run), key=nest.spread, reverse=True)
        if order != [x.var for x in run] and all(self.arranged.kind(x) not in ("ordered", "scan") for x in run):
            yield Move("reorder", tuple(order))

    def mergers(self) -> Iterator[Move]:
        """Nests that stream over the same rows, and sum along them, take each row while it is still at hand."""
        for loop, around in self.arranged.free_loops():
            body = around[-1].body if around else self.arranged.state.body
            work = [stmt for stmt in body if not isinstance(stmt, Alloc)]
            for other in (b for a, b in pairwise(work) if a is loop and isinstance(b, For) and b.span != a.span):
                both = (loop, other)
                if not any(x.independent for x in around) and all(self._streams_rows(x, around) for x in both):
                    common = (s for s in uses((loop,)) & uses((other,)) if isinstance(s, Buffer) and s.shape)
                    if any(common) and not all(x.independent for x in loops(both)):
                        yield Move("merge", (loop.var, other.var), frees=1, grows=True)

    def _streams_rows(self, loop: For, around: list[For]) -> bool:
        """Whether a loop goes over many rows that each fit in a cache, and does little with each element."""
        if not loop.independent or self.sizes.trips[loop.var] < 4 * self.target.units:
            return False
        nest = Nest([loop], loop.body, self.facts.along(around), self.sizes)
        largest = max((nest.traffic(ref) // ref.bytes for ref in nest.references), default=0)
        along = all(
            nest.lane_cost(var) <= nest.lane_cost(loop.var) and self.arranged.kind(x) != "ordered"
            for var, x in nest.inner.items()
        )
        along = along and (not nest.hot or self.sizes.runs(nest.hot) >= 16)
        return along and nest.regular and self.sizes.runs([loop, *nest.hot]) <= largest <= nest.points * LONGEST_ROW

    def divisions(self) -> Iterator[Move]:
        """A loop that updates element `i // 8` is independent in steps of 8."""
        for loop, _ in self.arranged.free_loops():
            for access in () if loop.independent else accesses(loop.body):
                for index in access.load.indices if access.write else ():
                    match index:
                        case Op("floordiv", (whole, Const(int(by)))) if whole is loop.var and by > 1:
                            yield Move("split", (loop.var, by), frees=1, write=partial(_divide, loop.var, by))

    def portions(self) -> Iterator[Move]:
        """A band whose points' own arrays would fill the device is launched a part at a time."""
        for loop, around in self.arranged.free_loops():
            nest = Nest.of(loop, self.facts.along(around), self.sizes)
            if nest.overflows and (extent := int(min(nest.room * nest.trips(loop) // nest.points, LARGEST_FACTOR))) > 1:
                yield Move("split", (loop.var, extent), write=partial(_divide, loop.var, power_below(extent)))

    def _fills_few_bins(self, nested: list[For], around: list[For]) -> bool:
        """Whether rows are scattered into so few elements that a block should have its own, as for a histogram."""
        loop = nested[0]
        if self.target.kind != "gpu" or around or len(nested) != 2 or loop.independent or not nested[1].independent:
            return False
        bins = writes(loop.body) - declared(loop.body)
        held = sum(map(self.sizes.exact_bytes, bins))
        crowded = held <= LARGEST_BINS and self.sizes.runs(nested) >= 64 * held
        return crowded and self.sizes.is_fixed(nested[1]) and self.arranged.kind(loop) == "scatter"

    def _is_light_stencil(self, step: Stmt) -> bool:
        """Whether a GPU would rather compute a step again around each tile than write it out and read it back."""
        nest = Nest.of(step, self.facts, self.sizes)
        if self.target.kind != "gpu" or len(nest.band) > 2 or nest.inner or nest.points < 1 << 16:
            return False
        near = all(ref.affine and spread <= 2 for ref in nest.references for _, spread, _ in ref.axes)
        return near and sum(cost for _, cost in nest.operations) <= 12

    def _is_too_few_lanes(self, loop: For, summing: For) -> bool:
        """Whether a CPU is better off with chunks of a long sum than with a tiny triangle of results outside it."""
        tiny = self.target.kind == "cpu" and self.sizes.trips[loop.var] < 8 and self.sizes.trips[summing.var] >= 4096
        return tiny and any(loop.var in end.free for x in loops(loop.body) for end in expressions(x))

    def _is_band(self, stmt: Stmt) -> bool:
        """Whether an inner nest has independent work that is worth a launch of its own."""
        return any(loop.independent for loop in chain(stmt)) and sum(map(self.sizes.is_long, loops([stmt]))) > 1

    def _is_a_batch(self, loop: For, around: list[For]) -> bool:
        """Whether many problems each spend their time in one ordered loop, and so are best kept whole."""
        band, work = [*around, loop], self.sizes.work
        if not all(x.independent for x in band) or self.sizes.runs(band) < self.target.units:
            return False
        steps = (x for x in loop.body if isinstance(x, For) and 2 * work((x,)) > work(loop.body))
        return any(
            any(inner.independent for inner in loops(x.body)) and self.arranged.kind(x) == "ordered" for x in steps
        )

    def _computes_then_scatters(self, loop: For) -> bool:
        """Whether most of a loop's work only sets its own variables, and the rest keeps it from being independent."""
        own, work = declared(loop.body), self.sizes.work
        free = work(tuple(stmt for stmt in loop.body if isinstance(stmt, For) and writes([stmt]) <= own))
        heavy = not loop.independent and self.sizes.is_long(loop) and free >= max(64, work(loop.body) * 0.75)
        deep = sum(map(self.sizes.is_long, loops(loop.body))) > 1 and any(any(loops(x.body)) for x in loops(loop.body))
        return heavy and (deep or self.arranged.kind(loop) != "reduction")

    def _shares_a_matrix(self, loop: For, around: list[For]) -> bool:
        """Whether many rows go through the same weights, so that each inner loop would be a product of matrices."""
        rows = {x.var for x in around if x.independent and self.sizes.is_long(x)}
        reads = (a for a in accesses(loop.body) if not a.write and loop.var in a.load.free and rows - a.load.free)
        shared = {x.var for a in reads for x in a.loops if x.var in a.load.free and self.sizes.is_long(x)}
        stored = any(a.write and loop.var in a.load.free for a in accesses(loop.body))  # so the sums cost little more
        deep = stored and self.target.kind == "gpu" and any(self.sizes.trips[var] >= 32 for var in shared)
        return (len(shared) > 1 or deep) and self.sizes.is_fixed(loop)

    def _has_a_chain(self, loop: For, around: list[For]) -> bool:
        """Whether each point has a long loop that one lane must run, and then another that many could share."""
        long = [stmt for stmt in loop.body if isinstance(stmt, For) and self.sizes.trips[stmt.var] >= 256]
        if not all(x.independent for x in (*around, loop)) or any(any(loops(x.body)) for x in long):
            return False
        own = declared(loop.body)
        shared = any(x.independent and own.isdisjoint(writes([x]) - declared([x])) for x in long)
        return (
            shared and not any(buffer.shape for buffer in own) and any(self.arranged.kind(x) == "ordered" for x in long)
        )

    def _is_narrow(self, loop: For, around: list[For]) -> bool:
        """Whether a few columns are each summed several times over, so that the sums must be shared out."""
        target, inner = self.target, [stmt for stmt in loop.body if isinstance(stmt, For)]
        long = [x for x in inner if self.sizes.trips[x.var] >= 256]
        if target.kind != "gpu" or len(long) < 2 or not all(x.independent for x in (*around, loop)):
            return False
        nest = Nest([*around, loop], loop.body, self.facts, self.sizes)
        across = nest.lane_cost(nest.axes[0].var) < sum(nest.lane_cost(x.var) for x in long)
        return across and nest.points < target.units * 16 and nest.bytes > 1 << 22


def _divide(var: Var, extent: int, script: Script) -> None:
    script.split(var, "o", i=extent)

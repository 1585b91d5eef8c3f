"""Bringing the independent loops of each nest outermost, whatever order they were written in."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise, takewhile

from ..analysis.accesses import accesses, accesses_to
from ..analysis.reductions import reduction_in
from ..directives.absorb import prelude
from ..directives.cap import along_a_row
from ..directives.subtotal import steady_update
from ..directives.tabulate import DEAR, repeated
from ..directives.unfuse import divisors
from ..facts import extent_of, loops_on
from ..limits import LARGEST_FACTOR
from ..linear import linear
from ..nodes import Alloc, Buffer, Const, For, Op, Stmt, Store, Var, tensors_of
from ..walk import declared, expressions, is_static, loops, subexpressions, uses, writes
from .arrange import Arrangement, Move, fused
from .gpu_rows import LARGEST_BINS
from .nest import COSTS, Nest, chain
from .script import Script
from .search import power_below

LONGEST_ROW = 1 << 14  # elements
LEAST_REPEATED = 1 << 24  # operations that are worth one more launch
MOST_COPIED = 256  # statements that a loop may be expanded into


class Bands:
    def __init__(self, arranged: Arrangement) -> None:
        self.arranged, self.sizes = arranged, arranged.sizes
        self.target, self.facts = arranged.state.target, arranged.state.facts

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
            elif not loop.independent and self._is_long(loop) and any(map(self._is_long, loops(loop.body))):
                alone = self.sizes.runs(around) < 8 * self.target.units and self.target.kind == "gpu"
                pays = alone or self._shares_a_matrix(loop, around)
                yield Move("distribute", (loop.var,), frees=2, grows=pays and self.arranged.kind(loop) != "ordered")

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
        long = {loop.var for loop, _ in self.arranged.free_loops() if self._is_long(loop)}
        for var, found in repeated(state.body, long):
            nodes = subexpressions(found.value)
            cost = sizes.work(found.work) + sum(COSTS.get(x.op, 1) for x in nodes if isinstance(x, Op) and x.op in DEAR)
            if self.arranged.repeats(found) >= 16 and cost * sizes.runs(loops_on(found.path)) >= least:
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

    def crossings(self) -> Iterator[Move]:
        """Where results lie along each of two nested loops, neither is free until each result has a nest of its own."""
        for loop, around in self.arranged.free_loops():
            if around and not loop.independent and not (outer := around[-1]).independent and self._is_long(loop):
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

    def _is_long(self, loop: For) -> bool:
        return self.sizes.trips[loop.var] >= 16

    def _is_band(self, stmt: Stmt) -> bool:
        """Whether an inner nest has independent work that is worth a launch of its own."""
        return any(loop.independent for loop in chain(stmt)) and sum(map(self._is_long, loops([stmt]))) > 1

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
        heavy = not loop.independent and self._is_long(loop) and free >= max(64, work(loop.body) * 0.75)
        deep = sum(map(self._is_long, loops(loop.body))) > 1 and any(any(loops(x.body)) for x in loops(loop.body))
        return heavy and (deep or self.arranged.kind(loop) != "reduction")

    def _shares_a_matrix(self, loop: For, around: list[For]) -> bool:
        """Whether many rows go through the same weights, so that each inner loop would be a product of matrices."""
        rows = {x.var for x in around if x.independent and self._is_long(x)}
        reads = (a for a in accesses(loop.body) if not a.write and loop.var in a.load.free and rows - a.load.free)
        shared = {x.var for a in reads for x in a.loops if x.var in a.load.free and self._is_long(x)}
        return len(shared) > 1 and self.sizes.is_fixed(loop)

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


def _gather(long: Var, short: Var, step: int, script: Script) -> None:
    turns = script.split(short, "o", i=step)["o"]
    script.reorder([turns, long])
    script.add("skew", turns, long, 1)


def _uncross(outer: Var, inner: Var, script: Script) -> None:
    script.add("duplicate", inner)
    script.add("distribute", outer)


def _divide(var: Var, extent: int, script: Script) -> None:
    script.split(var, "o", i=extent)

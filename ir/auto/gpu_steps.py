"""A block for each point of the band, whose threads share the work inside ordered loops, in shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product as combinations
from math import ceil, gcd
from typing import NamedTuple

from ..analysis.accesses import accesses
from ..nodes import Alloc, Body, Buffer, For, If, Load, Stmt, Var
from ..target import Target
from ..walk import bodies, declared, expressions, is_static, loops
from .gpu_model import WARP, shared_pool
from .nest import Nest, chain
from .references import reference
from .rows import can_split
from .script import Option, Script
from .steps import Steps

ISSUE = 6  # instructions in a statement, besides its accesses
LATENCY = 24  # cycles that a thread takes over a statement, and again over its accesses outside shared memory
MEETING = 2  # what a barrier costs, in statements
COMBINING = 8  # and a reduction across a warp
OVERLAP = 3  # iterations that a thread has under way, where they do not wait for each other
HELD = 300  # bytes of a slice that a thread can keep in registers


class Cost(NamedTuple):
    """Of one thread, with the loops that it shares with others."""

    waiting: float = 0  # cycles
    issue: float = 0  # cycles in which its warp keeps a quarter of a multiprocessor busy
    shared: tuple[tuple[tuple[For, ...], str], ...] = ()

    def plus(self, other: "Cost", times: float = 1) -> "Cost":
        return Cost(self.waiting + other.waiting * times, self.issue + other.issue * times, self.shared + other.shared)


@dataclass(frozen=True)
class Team:
    threads: int
    resident: tuple[Buffer, ...]
    crowd: float  # warps that take turns on a quarter of a multiprocessor

    def time(self, cost: Cost) -> float:
        return cost.waiting + cost.issue * self.crowd

    def lanes(self, axis: str) -> int:
        return {"thread": self.threads, "thread.x": WARP, "thread.y": self.threads // WARP}[axis]


class GpuSteps(Steps):
    def __init__(self, nest: Nest, target: Target) -> None:
        super().__init__(nest, target)
        self.known: dict[tuple[int, Var | None, tuple[Buffer, ...]], Cost] = {}
        self._declared = declared(nest.body)
        free = [loop for step in self.ordered for loop in loops(step.body) if self._is_free(loop)]
        self.suits = bool(free) and self.share(free) > 1 / 3

    @cached_property
    def _own(self) -> float:
        """The shared memory that the body's own arrays will take."""
        return sum(size for size in self.arrays if size <= self.target.shared_bytes / 2)

    def _is_free(self, loop: For) -> bool:
        free = self.kinds[loop.var] != "ordered" and loop.kind in ("serial", "parallel") and bool(loop.span)
        return free and can_split(loop, self.target)

    def _fitting(self, room: float) -> tuple[Buffer, ...]:
        chosen: list[Buffer] = []
        for buffer, size in self.slices.items() if self.nest.band else ():
            if self._own + size + sum(map(self.slices.__getitem__, chosen)) <= room:
                chosen.append(buffer)
        return tuple(chosen)

    @cached_property
    def _strides(self) -> dict[int, dict[Load, dict[Var, int]]]:
        """Of the elements that each statement touches."""
        nest, found = self.nest, dict[int, dict[Load, dict[Var, int]]]()
        for access in accesses(nest.body, lambda buffer: bool(buffer.shape)):
            strides = reference([access], nest.band, access.write, nest.sizes, nest.influences).strides
            found.setdefault(id(access.stmt), {})[access.load] = strides
        return found

    def _alone(self, body: Body, lane: Var | None, resident: tuple[Buffer, ...]) -> Cost:
        """Of a body that one thread runs, when its neighbours have the next values of `lane`."""
        total = Cost()
        for stmt in body:
            if (key := (id(stmt), lane, resident)) not in self.known:
                cost = self._statement(stmt, lane, resident)
                for part in bodies(stmt):
                    cost = cost.plus(self._alone(part, lane, resident), self.trips(stmt))
                overlaps = isinstance(stmt, For) and not any(loops(stmt.body)) and self.kinds[stmt.var] != "ordered"
                self.known[key] = (
                    cost._replace(waiting=cost.waiting / min(self.trips(stmt), OVERLAP)) if overlaps else cost
                )
            total = total.plus(self.known[key])
        return total

    def _statement(self, stmt: Stmt, lane: Var | None, resident: tuple[Buffer, ...]) -> Cost:
        if bodies(stmt) or isinstance(stmt, Alloc):
            return Cost()
        far, lines = False, 0.0
        for load, strides in self._strides.get(id(stmt), {}).items():
            step = abs(strides.get(lane, 0)) if lane else 0
            if load.buffer in self._declared:  # whose rows are not padded, so lanes may meet in a bank
                lines += gcd(step or 1, WARP) if lane in self.nest.inner else 1
            else:
                far |= load.buffer not in resident
                lines += 1 if load.buffer in resident else min(max(step * load.dtype.bytes / 4, 1), WARP)
        return Cost(LATENCY * (1 + far), max(ISSUE + lines, 4 * lines))

    def _together(self, body: Body, team: Team, row: Var | None) -> Cost:
        """The cheapest way for a block to run a body, or for a warp if the loop `row` has given each its own."""
        total = Cost()
        for stmt in body:
            cost = self._statement(stmt, None, team.resident)
            steady = isinstance(stmt, For) and all(is_static(e) and row not in e.free for e in expressions(stmt))
            if row and not (steady or isinstance(stmt, If)):
                cost = self._alone((stmt,), None, team.resident)  # no barrier can stand in it
            else:
                for part in bodies(stmt):
                    cost = cost.plus(self._together(part, team, row), self.trips(stmt))
            ways = self._shares(stmt, team, row) if isinstance(stmt, For) and self._is_free(stmt) else ()
            total = total.plus(min([cost, *ways], key=team.time))
        return total

    def _shares(self, loop: For, team: Team, row: Var | None) -> Iterator[Cost]:
        nested = [loop]
        while True:
            last, kind = nested[-1], self.kinds[loop.var]
            each = self._alone(last.body, last.var, team.resident)
            waits = MEETING + COMBINING * (kind != "parallel") * (1 if row or team.threads == WARP else 2)
            yield self._turns(nested, "thread.x" if row else "thread", team, each, waits)
            by_warps = not row and kind == "parallel" and team.threads > WARP and last is loop
            if by_warps and (each := self._together(last.body, team, loop.var)).shared:
                yield self._turns(nested, "thread.y", team, each, MEETING)
            following = chain(last)[1:2]
            if not following or not (
                kind == self.kinds[following[0].var] == "parallel" and self._is_free(following[0])
            ):
                return
            if not {x.var for x in nested}.isdisjoint(following[0].start.free | following[0].stop.free):
                return
            nested.append(following[0])

    def _turns(self, nested: list[For], axis: str, team: Team, each: Cost, waits: int) -> Cost:
        share = self.nest.sizes.runs(nested) / team.lanes(axis)
        turns = ceil(share) if len(nested) > 1 or self.nest.exact(nested[0]) else max(share + 0.5, 1)
        dividing = Cost(0, ISSUE * (len(nested) - 1))
        start = Cost(waits * LATENCY, waits * ISSUE, ((tuple(nested), axis),))
        busy = min(max(share, WARP / team.threads), 1)  # the other warps only wait
        return start.plus(each.plus(dividing)._replace(issue=(each.issue + dividing.issue) * busy), turns)

    @cached_property
    def ranked(self) -> list[tuple[float, Team, Cost]]:
        nest, target, found = self.nest, self.target, []
        blocks = ceil(nest.points / target.units)
        rooms = dict.fromkeys(self._fitting(room) for room in (target.shared_bytes * 0.85, 24 << 10, 0))
        counts = (n for n in (32, 64, 128, 256, 512, 1024) if n <= target.max_threads)
        for threads, resident in combinations(counts, rooms):
            copied = sum(map(self.slices.__getitem__, resident))
            at_once = max(min(blocks, 32, 2048 // threads, shared_pool(target) // (self._own + copied + 1)), 1)
            team = Team(threads, resident, at_once * threads / WARP / 4)
            cost = self._together(nest.body, team, None)
            copying = Cost(LATENCY * 2, ISSUE * 2)
            if cost.shared:
                found.append((team.time(cost.plus(copying, copied / 4 / threads)) * blocks / at_once, team, cost))
        return sorted(found, key=lambda entry: entry[0])

    @property
    def wins(self) -> bool:
        return bool(self.ranked) and self.ranked[0][0] < self._cycles_apart

    @property
    def _cycles_apart(self) -> float:
        """With a thread for each point."""
        nest = self.nest
        held = tuple(buffer for buffer, size in self.slices.items() if size <= HELD)
        cost = self._alone(nest.body, nest.axes[0].var if nest.band else None, held)
        spilled = 1 + 2 * (self._own > 512) + 8 * (self._own > 16 << 10)
        return (cost.waiting + cost.issue * ceil(nest.points / WARP / self.target.units) / 4) * spilled

    def options(self) -> Iterator[Option]:
        return (partial(self._write, team, cost) for _, team, cost in self.ranked)

    def _write(self, team: Team, cost: Cost, script: Script) -> None:
        nest, taken = self.nest, set[Var]()
        blocks = [loop.var for loop in nest.axes[::-1]]
        script.bind_blocks(blocks)
        for nested, axis in cost.shared:
            variables = [loop.var for loop in nested]
            taken.update(variables)
            parts = script.split(script.fuse(variables), "o", t=team.lanes(axis))
            script.mark(parts["t"], axis)
        self.unroll_exponents(script, taken)
        for buffer in team.resident:
            script.stage(buffer, nest.band[-1].var, "shared")

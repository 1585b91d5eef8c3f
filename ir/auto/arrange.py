"""Bringing the independent loops of each nest outermost, whatever order they were written in."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import permutations

from ..analysis.accesses import accesses, placed
from ..analysis.classes import mark_independent
from ..build import product
from ..directives.apply import Scheduling
from ..directives.bind import is_block, is_thread
from ..errors import CompileError
from ..nodes import Buffer, Const, For, Op, Stmt, Store, Var
from ..schedule import Directive
from ..walk import declared, expressions, is_static, loops
from .estimates import Estimates
from .matrix_rows import MatrixRows
from .nest import Nest, chain
from .script import Script

MOST_REWRITES = 200
LARGEST_EXPANDED = 256 << 20  # bytes


def bound_by_hand(stmt: Stmt) -> bool:
    return any(is_block(loop) or is_thread(loop) for loop in loops([stmt]))


@dataclass(frozen=True)
class Move:
    directive: str
    arguments: tuple[Var | Buffer | int, ...]
    frees: int = 0  # it must leave an independent loop among this many outermost ones of a nest that it changes
    grows: bool = False  # it may turn a loop's variables into arrays


@dataclass
class Arrangement:
    state: Scheduling
    sizes: Estimates
    directives: list[Directive] = field(default_factory=list)

    def attempt(self, move: Move) -> bool:
        """Applies a directive if it is accepted, needs little new memory and has the wanted effect."""
        script, trial = Script.about(self.state.body), replace(self.state)
        match move.arguments:
            case (Var() as loop, int(extent)):
                script.split(loop, "o", i=extent)
            case _:
                script.add(move.directive, *move.arguments)
        try:
            trial.apply(script.directives[0])
        except CompileError:
            return False
        trial.body = mark_independent(trial.body, trial.facts)
        known = {loop.var for loop in loops(self.state.body)}
        changed = [loop for loop in loops(trial.body) if loop.var not in known or loop.var is move.arguments[0]]
        if move.frees and not any(x.independent for loop in changed for x in chain(loop)[: move.frees]):
            return False
        grown = [buffer for buffer in declared(trial.body) - declared(self.state.body) if buffer.shape]
        if grown and not (move.grows and all(map(self._affordable, grown))):
            return False
        self.state = trial
        self.directives += script.directives
        self.sizes.trips.clear()
        self.sizes.note(trial.body)
        return True

    def _affordable(self, buffer: Buffer) -> bool:
        """Whether an array of what were a loop's own variables is no larger than an argument, or surely small."""
        tensors = [p.symbol for p in self.state.kernel.params if isinstance(p.symbol, Buffer)]
        count, exact = self.sizes.value(product(buffer.shape)), self.sizes.exact(product(buffer.shape))
        if exact is not None and exact * buffer.dtype.bytes <= LARGEST_EXPANDED:
            return True
        return count is not None and count <= max(map(self.sizes.count, tensors), default=0)

    def arrange(self) -> None:
        tried: set[Move] = set()
        for moves in (self._moves, self._divisions):
            while len(self.directives) < MOST_REWRITES:
                for move in (move for move in moves() if move not in tried):
                    tried.add(move)
                    if self.attempt(move):
                        break
                else:
                    break
        self.state.make_zeros_explicit()
        self.sizes.note(self.state.body)

    def _free_loops(self) -> Iterator[tuple[For, list[For]]]:
        """The loops that nobody has scheduled, each with those around it."""
        for loop, path in placed(self.state.body):
            around = [step for step in path if isinstance(step, For)]
            if not isinstance(loop, For) or loop.kind != "serial":
                continue
            if not bound_by_hand(outermost := (*around, loop)[0]) and not self.takes_a_unit(outermost):
                yield loop, around

    def takes_a_unit(self, outermost: For) -> bool:
        found = MatrixRows.of(Nest.of(outermost, self.state.facts, self.sizes), self.state.target)
        return bool(found and any(found.options()))

    def _moves(self) -> Iterator[Move]:
        for loop, around in self._free_loops():
            nested = chain(loop)
            inner = [stmt for stmt in loop.body if any(loops([stmt]))]
            if not loop.independent:
                yield from (
                    Move("reorder", (other.var, loop.var), frees=1)
                    for other in nested[1:]
                    if other.independent and other.kind == "serial"
                )
                if len(inner) > 1 and not any(step.independent for step in around):
                    yield Move("alternate", (loop.var,))
            elif (
                nested[1:]
                and nested[1].independent
                and any(is_static(e) and loop.var in e.free for e in expressions(nested[1]))
            ):
                yield Move("reorder", (nested[1].var, loop.var), frees=1)  # makes a triangle a guarded rectangle
            if len(loop.body) < 2:
                continue
            if not inner and self._sums_both_ways(loop, around):
                yield Move("distribute", (loop.var,), frees=1)
            elif any(map(self._is_band, inner)) or self._is_narrow(loop, around):
                yield Move("distribute", (loop.var,), grows=loop.independent)
            elif not loop.independent and self._is_long(loop) and any(map(self._is_long, loops(loop.body))):
                yield Move("distribute", (loop.var,), frees=2)

    def _divisions(self) -> Iterator[Move]:
        """A loop that updates element `i // 8` is independent in steps of 8."""
        for loop, _ in self._free_loops():
            for access in () if loop.independent else accesses(loop.body):
                for index in access.load.indices if access.write else ():
                    match index:
                        case Op("floordiv", (whole, Const(int(by)))) if whole is loop.var and by > 1:
                            yield Move("split", (loop.var, by), frees=1)

    def _is_long(self, loop: For) -> bool:
        return self.sizes.trips[loop.var] >= 16

    def _is_band(self, stmt: Stmt) -> bool:
        """Whether an inner nest has independent work that is worth a launch of its own."""
        return any(loop.independent for loop in chain(stmt)) and sum(map(self._is_long, loops([stmt]))) > 1

    def _sums_both_ways(self, loop: For, around: list[For]) -> bool:
        """Whether one statement sums along a loop and another along the loop around it, so that neither is free."""
        if not around or loop.independent or around[-1].independent:
            return False
        cells = [stmt.target.free for stmt in loop.body if isinstance(stmt, Store)]
        return all(any(a.var in c and b.var not in c for c in cells) for a, b in permutations((loop, around[-1])))

    def _is_narrow(self, loop: For, around: list[For]) -> bool:
        """Whether a few columns are each summed several times over, so that the sums must be shared out."""
        target, inner = self.state.target, [stmt for stmt in loop.body if isinstance(stmt, For)]
        long = [x for x in inner if self.sizes.trips[x.var] >= 256]
        if target.kind != "gpu" or len(long) < 2 or not all(x.independent for x in (*around, loop)):
            return False
        nest = Nest([*around, loop], loop.body, self.state.facts, self.sizes)
        across = nest.lane_cost(nest.axes[0].var) < sum(nest.lane_cost(x.var) for x in long)
        return across and nest.points < target.units * 16 and nest.bytes > 1 << 22

"""Bringing the independent loops of each nest outermost, whatever order they were written in."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..analysis.accesses import accesses_to, among, map_loops, placed
from ..analysis.classes import mark_independent
from ..directives.apply import Scheduling
from ..directives.bind import is_block, is_thread
from ..directives.producers import inline, producer_of
from ..directives.refusal import Refusal
from ..errors import CompileError
from ..nodes import Alloc, Body, Buffer, For, Stmt, Var
from ..schedule import Directive
from ..walk import declared, expressions, is_static, loops, statements, uses
from .nest import Estimates, Nest, chain
from .script import Script

MOST_REWRITES = 200
CHEAP = 80  # statements that a fused producer may run for each of its elements, repeats included


def bound_by_hand(stmt: Stmt) -> bool:
    return any(is_block(loop) or is_thread(loop) for loop in loops([stmt]))


@dataclass
class Arrangement:
    state: Scheduling
    sizes: Estimates
    directives: list[Directive] = field(default_factory=list)
    fused: list[Buffer] = field(default_factory=list)  # to be computed in the tiles of their readers

    def attempt(self, directive: str, *arguments: Var | Buffer, outermost: Var | None = None) -> bool:
        """Applies a directive if it is accepted and leaves the loop `outermost` independent."""
        script, trial = Script.about(self.state.body), replace(self.state)
        script.add(directive, *arguments)
        try:
            trial.apply(script.directives[0])
        except CompileError:
            return False
        trial.body = mark_independent(trial.body, trial.facts)
        grown = {b.name for b in declared(trial.body) - declared(self.state.body) if b.shape}
        if grown or not all(loop.independent for loop in loops(trial.body) if loop.var is outermost):
            return False
        self.state = trial
        self.directives += script.directives
        self.sizes.trips.clear()
        self.sizes.note(trial.body)
        return True

    def arrange(self) -> None:
        tried: set[tuple[object, ...]] = set()
        while len(self.directives) < MOST_REWRITES:
            for move in (move for move in self._moves() if move not in tried):
                tried.add(move)
                name, *chosen = move
                if self.attempt(name, *chosen, outermost=chosen[0] if name == "reorder" else None):
                    break
            else:
                break
        self.state.make_zeros_explicit()
        self.sizes.note(self.state.body)
        for buffer in [s.buffer for s in statements(self.state.body) if isinstance(s, Alloc) and s.buffer.shape][::-1]:
            self._fuse(buffer)

    def _moves(self) -> Iterator[tuple[str, *tuple[Var, ...]]]:
        for loop, path in placed(self.state.body):
            around = [step for step in path if isinstance(step, For)]
            if not isinstance(loop, For) or loop.kind != "serial" or any(map(bound_by_hand, (*around[:1], loop))):
                continue
            nested = chain(loop)
            inner = [stmt for stmt in loop.body if any(loops([stmt]))]
            if not loop.independent:
                yield from (
                    ("reorder", other.var, loop.var)
                    for other in nested[1:]
                    if other.independent and other.kind == "serial"
                )
                if len(inner) > 1 and not any(step.independent for step in around):
                    yield "alternate", loop.var
            elif (
                nested[1:]
                and nested[1].independent
                and any(is_static(e) and loop.var in e.free for e in expressions(nested[1]))
            ):
                yield "reorder", nested[1].var, loop.var  # makes a triangle a guarded rectangle
            if len(loop.body) > 1 and any(self._is_band(stmt) for stmt in inner):
                yield "distribute", loop.var

    def _is_band(self, stmt: Stmt) -> bool:
        """Whether an inner nest has independent work that is worth a launch of its own."""
        long = [loop for loop in loops([stmt]) if self.sizes.trips[loop.var] >= 16]
        return any(loop.independent for loop in chain(stmt)) and len(long) > 1

    def _fuse(self, buffer: Buffer) -> None:
        body, sizes = self.state.body, self.sizes
        try:
            producer = producer_of(buffer.name, body)
        except Refusal:
            return
        read = [
            access
            for access in accesses_to(buffer, body)
            if not any(loop.var in producer.variables for loop in access.loops)
        ]
        if not read or len({access.position for access in read}) > 1 or any(map(bound_by_hand, body)):
            return
        if any(other in uses(producer.body) for other in self.fused):
            return
        outer = len(
            [
                loop
                for loop in accesses_to(buffer, body)[0].loops
                if loop.var not in producer.variables and loop in read[0].loops
            ]
        )
        repeats = sum(self._runs(access.loops[outer:]) for access in {a.load: a for a in read}.values()) / sizes.count(
            buffer
        )
        cost = sizes.work(producer.body)
        if repeats <= 1.05 or (len(producer.body) == 1 and not any(loops(producer.body)) and repeats <= 3):
            self.attempt("inline", buffer)
        elif repeats * cost <= CHEAP and all(sizes.exact(loop.stop - loop.start) for loop in loops(producer.body)):
            self.fused.append(buffer)

    def _runs(self, around: list[For]) -> int:
        total = 1
        for loop in around:
            total *= self.sizes.trips[loop.var]
        return total

    def as_fused(self, nest: Nest) -> Nest:
        """The nest as it runs once its producers are computed inside it."""
        for buffer in (buffer for buffer in self.fused if buffer in uses(nest.body)):
            producer = producer_of(buffer.name, self.state.body)
            body: Body = inline(nest.body, nest.facts.along(nest.band), producer)
            fresh = {loop.var for loop in loops(body)} - nest.inner.keys()
            body = map_loops(body, nest.facts, among(fresh), lambda loop, _: (replace(loop, kind="unroll"),))
            self.sizes.note(body)
            nest = Nest(nest.band, body, nest.facts, nest.sizes, [*nest.fused, buffer])
        return nest

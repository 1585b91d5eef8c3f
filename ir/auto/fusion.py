"""Choosing the scratch tensors that are computed where they are read, and never stored whole."""

from dataclasses import dataclass, field, replace

from ..analysis.accesses import accesses_to, among, map_loops, placed
from ..directives.producers import inline, producer_of
from ..directives.refusal import Refusal
from ..linear import linear
from ..nodes import Alloc, Body, Buffer
from ..walk import declared, loops, statements, uses, writes
from .arrange import Arrangement, Move, bound_by_hand
from .nest import Nest

CHEAP = 80  # statements that a fused producer may run for each of its elements, repeats included


@dataclass
class Fusion:
    arranged: Arrangement
    fused: list[Buffer] = field(default_factory=list)  # to be computed in the tiles of their readers

    def choose(self) -> None:
        scratch = [s.buffer for s in statements(self.arranged.state.body) if isinstance(s, Alloc) and s.buffer.shape]
        for buffer in scratch[::-1]:
            self._fuse(buffer)
        self.fused = list(filter(self._has_producer, self.fused))
        self.fused = [buffer for buffer in self.fused if self._made_with(buffer) <= set(self.fused)]

    def _has_producer(self, buffer: Buffer) -> bool:
        """What was inlined into a producer may have brought inputs that change too soon."""
        try:
            producer_of(buffer.name, self.arranged.state.body)
        except Refusal:
            return False
        return True

    def _made_with(self, buffer: Buffer) -> set[Buffer]:
        """All that the nest of a tensor's producer writes."""
        body = self.arranged.state.body
        made = [stmt for stmt, _ in placed(body)][producer_of(buffer.name, body).position]
        return writes([made]) - declared([made])

    def _fuse(self, buffer: Buffer) -> None:
        body, sizes = self.arranged.state.body, self.arranged.sizes
        try:
            producer = producer_of(buffer.name, body)
        except Refusal:
            return
        read = [
            access
            for access in accesses_to(buffer, body)
            if not access.write and not any(loop.var in producer.variables for loop in access.loops)
        ]
        if not read or len({access.position for access in read}) > 1 or any(map(bound_by_hand, body)):
            return
        if any(other in uses(producer.body) for other in self.fused):
            return
        if len(made := self._made_with(buffer)) > 1 and (any(loops(producer.body)) or not made <= declared(body)):
            return  # the nest would run all the same
        common = [
            x for x in accesses_to(buffer, body)[0].loops if x.var not in producer.variables and x in read[0].loops
        ]
        if common and self.arranged.takes_a_unit(common[0]):
            return
        runs = sum(sizes.runs(access.loops[len(common) :]) for access in {a.load: a for a in read}.values())
        repeats = runs / sizes.count(buffer)
        cost = sizes.work(producer.body)
        even = all(linear(index).stride(x.var) for a in read for index in a.load.indices for x in a.loops)  # a window
        apart = not any(loop.independent for loop in common)  # the producer is a nest of its own
        if repeats <= 1.05 or (len(producer.body) == 1 and not any(loops(producer.body)) and repeats <= 3):
            self.arranged.attempt(Move("inline", (buffer,)))
        elif (
            even
            and apart
            and repeats * cost <= CHEAP
            and all(sizes.exact(x.stop - x.start) for x in loops(producer.body))
        ):
            self.fused.append(buffer)

    def as_fused(self, nest: Nest) -> Nest:
        """The nest as it runs once its producers are computed inside it."""
        for buffer in (buffer for buffer in self.fused if buffer in uses(nest.body)):
            producer = producer_of(buffer.name, self.arranged.state.body)
            body: Body = inline(nest.body, nest.facts.along(nest.band), producer)
            fresh = {loop.var for loop in loops(body)} - nest.inner.keys()
            body = map_loops(body, nest.facts, among(fresh), lambda loop, _: (replace(loop, kind="unroll"),))
            nest.sizes.note(body)
            nest = Nest(nest.band, body, nest.facts, nest.sizes, [*nest.fused, buffer])
        return nest

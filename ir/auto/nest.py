"""A loop nest in numbers: its arithmetic, its traffic, and what each loop would cost as the lanes' axis."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from math import inf, prod

from ..analysis.accesses import Access, accesses, accesses_to, placed
from ..analysis.classes import LoopClass, classify
from ..build import conjuncts, product
from ..directives.tabulate import DEAR
from ..facts import Facts, Path, loops_on
from ..linear import linear
from ..nodes import Body, Buffer, Expr, For, If, Op, Stmt, Var, While
from ..target import Target
from ..walk import breaks, declared, expressions, is_static, loops, reads, statements, writes
from .estimates import TYPICAL_TRIPS, Estimates
from .references import Influences, Reference, reference

ON_CHIP = 16 << 10  # bytes of an array that needs no global memory
MOST_SCRATCH = 1 << 30  # bytes of the other arrays in one launch
COSTS = {
    "div": 8,
    "sqrt": 8,
    "rsqrt": 2,
    "floordiv": 8,
    "mod": 8,
    "pow": 40,
    "neg": 0,
    "abs": 0.2,
    "cast": 0.5,
    "mul": 0.5,
}
COSTS |= dict.fromkeys(DEAR - {"pow"}, 14)


@dataclass
class Nest:
    """A band of independent loops, which may be empty, and the body that they surround."""

    band: list[For]
    body: Body
    facts: Facts  # outside the band
    sizes: Estimates
    fused: list[Buffer] = field(default_factory=list)  # to be computed in a thread's tile

    @staticmethod
    def of(stmt: Stmt, facts: Facts, sizes: Estimates) -> Nest:
        band: list[For] = []
        body: Body = (stmt,)
        for loop in takewhile(lambda loop: loop.independent and _extends(band, loop), chain(stmt)):
            band.append(loop)
            body = loop.body
        return Nest(band, body, facts, sizes)

    def widened(self, target: Target) -> Nest:
        """The band also takes loops that seldom combine their iterations, or that scatter whole rows."""
        band, shared, scattered = list(self.band), set[Buffer](), set[Buffer]()
        for loop in chain(self.body[0]) if len(self.body) == 1 else ():
            found = self.loop_class(loop)
            if found.kind in ("ordered", "scan") or found.ties or not _extends(band, loop):
                break
            if found.scatters and target.kind == "cpu":
                break
            band.append(loop)
            shared |= found.reductions | found.scatters
            scattered |= found.scatters
        if not (added := band[len(self.band) :]):
            return self
        wide = Nest(band, added[-1].body, self.facts, self.sizes)
        long = [loop for loop in wide.inner.values() if self.sizes.is_long(loop)]
        seldom = long and shared.isdisjoint(writes(long)) and self.points < target.units * 256
        by_rows = self.band and scattered and wide.axes[0].independent
        held = wide.points * sum(map(self.sizes.count, shared - scattered))
        starved = (
            long and self.points * max(map(self.trips, long)) < target.units * 256 and wide.points >= 64 * self.points
        )
        return wide if seldom or by_rows or (starved and target.kind == "gpu" and held <= 1 << 24) else self

    def trips(self, loop: For | Var) -> int:
        return self.sizes.trips[loop if isinstance(loop, Var) else loop.var]

    def exact(self, loop: For) -> int | None:
        return self.sizes.exact(loop.stop - loop.start)

    @cached_property
    def inner(self) -> dict[Var, For]:
        return {loop.var: loop for loop in loops(self.body)}

    @cached_property
    def points(self) -> int:
        return prod(map(self.trips, self.band))

    @cached_property
    def room(self) -> float:
        """How many of the band's points can have their own arrays at one time."""
        sizes = ((self.sizes.count(b) * b.dtype.bytes, self.sizes.exact(product(b.shape))) for b in declared(self.body))
        each = sum(size for size, exact in sizes if exact is None or size > ON_CHIP)
        return MOST_SCRATCH // each if each else inf

    @property
    def overflows(self) -> bool:
        return bool(self.band) and self.band[0].kind == "serial" and self.points > max(self.room, 1)

    def loop_class(self, loop: For) -> LoopClass:
        path = next(path for stmt, path in placed(self.body) if stmt is loop)
        return classify(loop, self.facts.along([*self.band, *path]))

    @cached_property
    def influences(self) -> Influences:
        return Influences(self.body)

    @cached_property
    def irregular(self) -> frozenset[Var]:
        """The band's loops along which neighbours run different inner iterations, and so share no register tile."""
        if any(isinstance(s, While) or (isinstance(s, For) and breaks(s.body)) for s in statements(self.body)):
            return frozenset(self.everything)
        ends = [end for loop in self.inner.values() for end in expressions(loop) if not is_static(end)]
        held = any(not end.free.isdisjoint(self.influences.known) for end in ends)
        return frozenset(self.everything) if held else self.influences.of(*ends)

    @cached_property
    def regular(self) -> bool:
        """Whether no inner loop's length depends on data."""
        return not self.irregular and all(is_static(end) for x in self.inner.values() for end in expressions(x))

    @cached_property
    def references(self) -> list[Reference]:
        own, written = declared(self.body), writes(self.body)
        groups: dict[object, list[Access]] = {}
        for access in accesses(self.body, lambda buffer: buffer not in own and buffer.scope != "constant"):
            shape = tuple(frozenset(linear(index).terms.items()) for index in access.load.indices)
            groups.setdefault((access.buffer, shape, *(loop.var for loop in access.loops)), []).append(access)
        return [
            reference(found, self.band, found[0].buffer in written, self.sizes, self.influences)
            for found in groups.values()
        ]

    @cached_property
    def hot(self) -> list[For]:
        """The inner loops around the statement that runs most often. One that reads nothing counts for half."""

        def weight(found: tuple[Stmt, Path]) -> int:
            reading = any(isinstance(symbol, Buffer) for symbol in reads(found[:1]))
            return self.sizes.runs(loops_on(found[1])) * (1 + reading)

        return list(loops_on(max(placed(self.body), key=weight)[1])) if self.body else []

    @cached_property
    def operations(self) -> list[tuple[frozenset[Var], float]]:
        """The arithmetic for one point, by the band's variables that it depends on."""
        axes, own = frozenset(loop.var for loop in self.band), declared(self.body)
        costs: Counter[frozenset[Var]] = Counter()
        for stmt, path in placed(self.body):
            around = [step for step in path if not isinstance(step, Expr)]
            pending = [] if isinstance(stmt, For) else [e for e in expressions(stmt)[-1:] if not is_static(e)]
            seen: set[Expr] = set()
            while pending:
                if isinstance(node := pending.pop(), Op) and node not in seen and not is_static(node):
                    seen.add(node)
                    pending += node.args
                    used = axes & node.free if node.free.isdisjoint(own) else axes
                    runs = prod(self.trips(step) if isinstance(step, For) else TYPICAL_TRIPS for step in around)
                    costs[used] += COSTS.get(node.op, 0.75) * runs * (2 if node.dtype.bits == 64 else 1)  # type: ignore[assignment]
        return list(costs.items())

    @cached_property
    def state(self) -> int:
        """The registers that one point keeps while its hottest loops run."""
        if not self.hot:
            return 1
        kept = {a.load: a.buffer for a in accesses(self.hot[0].body) if a.write and self.hot[0].var not in a.load.free}
        inside = declared(self.hot[-1].body)
        own = declared(self.body)
        return max(
            1,
            sum(
                (self.sizes.count(b) if b in own else 1) * max(b.dtype.bytes // 4, 1)
                for b in kept.values()
                if b not in inside
            ),
        )

    @cached_property
    def bordered(self) -> set[Var]:
        """The band's variables that a guard in the hottest loops depends on."""
        axes = {loop.var for loop in self.band}
        tests = (
            part for stmt in statements(self.hot[:1]) if isinstance(stmt, If) for part in conjuncts(stmt.condition)
        )
        return {var for test in tests if is_static(test) for var in axes & test.free}

    @cached_property
    def everything(self) -> dict[Var, int]:
        return {var: self.trips(var) for var in (*(loop.var for loop in self.band), *self.inner)}

    def telling(self, one: Reference, choices: Iterable[Var]) -> Var | None:
        """The first of some loops that moves a reference, and no other reference to its tensor."""
        others = [ref for ref in self.references if ref.buffer is one.buffer and ref is not one]
        return next((v for v in choices if one.strides.get(v) and not any(ref.strides.get(v) for ref in others)), None)

    def alone(self, one: Reference) -> bool:
        return sum(ref.buffer is one.buffer for ref in self.references) == 1

    def is_atomic(self, ref: Reference) -> bool:
        return ref.written and not ref.affine and not all(loop.independent for loop in self.band)

    def slice_bytes(self, buffer: Buffer) -> float:
        """Of the part of a tensor that one point touches."""
        changing, found = {*self.inner, *writes(self.body)}, accesses_to(buffer, self.body)
        columns = ({access.load.indices[axis] for access in found} for axis in range(len(buffer.shape)))
        kept = (
            n
            for n, column in zip(buffer.shape, columns, strict=True)
            if len(column) > 1 or any(x.free & changing for x in column)
        )
        return self.sizes.exact_bytes(replace(buffer, shape=tuple(kept)))

    def traffic(self, ref: Reference) -> int:
        """The bytes that must come from memory, or go to it."""
        return min(ref.footprint(self.everything)[0], self.sizes.count(ref.buffer)) * ref.bytes

    @cached_property
    def bytes(self) -> int:
        return sum({ref.buffer: self.traffic(ref) for ref in sorted(self.references, key=self.traffic)}.values())

    def lane_cost(self, var: Var) -> float:
        """How badly memory is used if neighbouring lanes take neighbouring values of a loop."""
        return sum(
            self.traffic(ref) * (min(abs(stride), 8) - 1) * (1.5 if ref.written else 1)
            for ref in self.references
            if (stride := ref.strides.get(var, 0))
        )

    def spread(self, var: Var) -> float:
        """How far a step of one of the band's loops moves the accesses."""
        return sum(abs(ref.strides[var]) * self.traffic(ref) * (2 if ref.written else 1) for ref in self.references)

    @cached_property
    def axes(self) -> list[For]:
        """The band, from the loop that suits the lanes best to the one that suits them least."""

        def rank(loop: For) -> tuple[float, float]:
            return self.lane_cost(loop.var) if self.trips(loop) > 1 else float("inf"), self.spread(loop.var)

        return sorted(self.band, key=rank, reverse=True)[::-1]  # a tie goes to the inner loop


def _extends(band: list[For], loop: For) -> bool:
    rectangular = not band or all(is_static(e) and e.free.isdisjoint(x.var for x in band) for e in expressions(loop))
    return rectangular and loop.kind in ("serial", "parallel") and loop.span is not None


def chain(stmt: Stmt) -> list[For]:
    """The loops that are perfectly nested at a statement, looking through static guards."""
    match stmt:
        case For(body=(only,)):
            return [stmt, *chain(only)]
        case For():
            return [stmt]
        case If(condition, (only,), ()) if is_static(condition):
            return chain(only)
    return []

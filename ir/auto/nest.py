"""A loop nest in numbers: how often each loop runs, and how each access moves with it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import gcd, prod

from ..analysis.accesses import Access, accesses, placed
from ..analysis.classes import LoopClass, classify
from ..build import conjuncts, constant
from ..facts import Facts
from ..linear import linear
from ..nodes import Body, Buffer, Const, Expr, For, If, Kernel, Op, Stmt, Var, While
from ..simplify import simplify
from ..specialise import Sizes
from ..walk import breaks, declared, expressions, is_static, loops, statements, substitute, writes

TYPICAL_SIZE = 1024
TYPICAL_TRIPS = 24  # of a loop whose length depends on data
SCATTERED = 1 << 12  # the stride of an index that is not affine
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
COSTS |= dict.fromkeys("exp exp2 expm1 log log2 log1p sin cos tan asin acos atan2 tanh erf".split(), 14)
Extents = Mapping[Var, int]


class Estimates:
    """Numbers for a kernel's symbols: exact where sizes are fixed, and typical elsewhere."""

    def __init__(self, kernel: Kernel, sizes: Sizes) -> None:
        self.exact_values: dict[Var, Expr] = {
            v: Const(sizes.fixed[v.name]) for v in kernel.sizes if v.name in sizes.fixed
        }
        self.multiples: dict[Var, Expr] = {
            v: v * sizes.multiples.get(v.name, 1) for v in kernel.sizes
        } | self.exact_values
        self.values: dict[Var, Expr] = {
            v: Const(sizes.hints.get(v.name, TYPICAL_SIZE)) for v in kernel.sizes
        } | self.exact_values
        self.trips: dict[Var, int] = {}
        self.note(kernel.body)

    def note(self, body: Body) -> None:
        for loop, path in placed(body):
            if isinstance(loop, For) and loop.var not in self.trips:
                trips = self.value(loop.stop - loop.start)
                if trips is None:  # the outer iterations may share out a tensor between them
                    runs = prod(self.trips[step.var] for step in path if isinstance(step, For))
                    indexed = [a.buffer for a in accesses(loop.body) if a.load.indices == (loop.var,)]
                    trips = (self.value(indexed[0].shape[0]) or 0) // runs if indexed else TYPICAL_TRIPS
                self.trips[loop.var] = max(trips, 1)
                self.values[loop.var] = Const((self.value(loop.start) or 0) + trips // 2)

    def value(self, expr: Expr) -> int | None:
        return constant(simplify(substitute(expr, self.values), Facts()))

    def exact(self, expr: Expr) -> int | None:
        return constant(simplify(substitute(expr, self.exact_values), Facts()))

    def alignment(self, expr: Expr) -> int:
        return linear(simplify(substitute(expr, self.multiples), Facts())).alignment

    def count(self, buffer: Buffer) -> int:
        return prod(max(self.value(extent) or 1, 1) for extent in buffer.shape)

    def work(self, body: Body) -> int:
        """How many statements run."""
        return sum(
            prod(
                self.trips.get(s.var, 1) if isinstance(s, For) else TYPICAL_TRIPS
                for s in path
                if not isinstance(s, Expr)
            )
            for stmt, path in placed(body)
            if not isinstance(stmt, For | While | If)
        )


@dataclass(frozen=True, eq=False)
class Reference:
    """The accesses to a tensor that differ only by constant offsets."""

    buffer: Buffer
    axes: tuple[tuple[dict[Var, int], int, int], ...]  # each loop's step, the spread of the offsets, the extent
    strides: dict[Var, int]
    loops: tuple[Var, ...]  # the inner loops around it
    written: bool
    affine: bool
    alignment: int  # of the start of its rows, in elements
    count: int = 1

    def footprint(self, extents: Extents) -> tuple[int, int]:
        """How many elements a box of iterations touches, and how many of them lie in a row."""
        total, run, dense = 1, 1, True
        for steps, spread, size in self.axes:
            points, span = min(spread + 1, self.count), spread + 1
            for var, step in steps.items():
                if (extent := extents.get(var, 1)) > 1:
                    points *= extent
                    span += step * (extent - 1)
            total *= (touched := min(points, span, size) if self.affine else points)
            if dense:
                run *= touched if span <= points else 1
                dense = touched >= size
        return total, run

    @property
    def bytes(self) -> int:
        return self.buffer.dtype.bytes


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
        for loop in chain(stmt):
            regular = not band or all(
                is_static(end) and end.free.isdisjoint(x.var for x in band) for end in expressions(loop)
            )
            if not (loop.independent and loop.kind in ("serial", "parallel") and regular and loop.span):
                break
            band.append(loop)
            body = loop.body
        return Nest(band, body, facts, sizes)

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

    def loop_class(self, loop: For) -> LoopClass:
        path = next(path for stmt, path in placed(self.body) if stmt is loop)
        return classify(loop, self.facts.along([*self.band, *path]))

    @cached_property
    def regular(self) -> bool:
        """Whether neighbouring points run the same inner iterations, so that they can share a register tile."""
        return not any(
            isinstance(stmt, While)
            or (isinstance(stmt, For) and (breaks(stmt.body) or not all(map(is_static, expressions(stmt)))))
            for stmt in statements(self.body)
        )

    @cached_property
    def references(self) -> list[Reference]:
        own, written = declared(self.body), writes(self.body)
        groups: dict[object, list[Access]] = {}
        for access in accesses(self.body, lambda buffer: buffer not in own and buffer.scope != "constant"):
            shape = tuple(frozenset(linear(index).terms.items()) for index in access.load.indices)
            groups.setdefault((access.buffer, shape, *(loop.var for loop in access.loops)), []).append(access)
        return [self._reference(found, found[0].buffer in written, own | written) for found in groups.values()]

    def _reference(self, found: list[Access], written: bool, changing: set[Buffer]) -> Reference:
        first, sizes = found[0], self.sizes
        around = [*self.band, *first.loops]
        variables = [loop.var for loop in around]
        axes, strides, row, affine, alignment = [], dict.fromkeys(variables, 0), 1, True, 0
        for n, extent in reversed(list(enumerate(first.buffer.shape))):
            index, steps = first.load.indices[n], {}
            for var in variables:
                stride = linear(index).stride(var) if index.free.isdisjoint(changing) else None
                step = SCATTERED if stride is None else sizes.value(stride.expr)
                affine &= stride is not None
                for loop in first.loops:  # which is taken to start where it last ended
                    if loop.var in index.free and var in loop.start.free and not is_static(loop.start):
                        step = self.trips(loop)
                if step != 0:
                    steps[var] = abs(step or SCATTERED)
                    strides[var] += (step or SCATTERED) * row
            offsets = [linear(access.load.indices[n]).const for access in found]
            size = max(sizes.value(extent) or 1, 1)
            axes.append((steps, max(offsets) - min(offsets), size))
            if row == 1:
                starts = (sizes.alignment(loop.start) for loop in around if loop.var in steps)
                alignment = gcd(sizes.alignment(extent) if n else 0, *starts, *(offsets if written else ()))
            row *= size
        count = len({access.load for access in found})
        return Reference(
            first.buffer, tuple(axes), strides, tuple(x.var for x in first.loops), written, affine, alignment, count
        )

    @cached_property
    def hot(self) -> list[For]:
        """The inner loops around the statement that runs most often."""
        paths = ([step for step in path if isinstance(step, For)] for _, path in placed(self.body))
        return max(paths, key=lambda path: prod(map(self.trips, path)), default=[])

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

    def telling(self, reference: Reference, choices: Iterable[Var]) -> Var | None:
        """The first of some loops that moves a reference, and no other reference to its tensor."""
        others = [ref for ref in self.references if ref.buffer is reference.buffer and ref is not reference]
        return next(
            (v for v in choices if reference.strides.get(v) and not any(ref.strides.get(v) for ref in others)), None
        )

    def alone(self, reference: Reference) -> bool:
        return sum(ref.buffer is reference.buffer for ref in self.references) == 1

    def traffic(self, reference: Reference) -> int:
        """The bytes that must come from memory, or go to it."""
        return min(reference.footprint(self.everything)[0], self.sizes.count(reference.buffer)) * reference.bytes

    @cached_property
    def bytes(self) -> int:
        return sum({ref.buffer: self.traffic(ref) for ref in self.references}.values())

    def lane_cost(self, var: Var) -> float:
        """How badly memory is used if neighbouring lanes take neighbouring values of a loop."""
        return sum(
            self.traffic(ref) * (min(abs(stride), 8) - 1) * (1.5 if ref.written else 1)
            for ref in self.references
            if (stride := ref.strides.get(var, 0))
        )

    @cached_property
    def axes(self) -> list[For]:
        """The band, from the loop that suits the lanes best to the one that suits them least."""

        def rank(loop: For) -> tuple[float, float]:
            spread = sum(
                abs(ref.strides[loop.var]) * self.traffic(ref) * (2 if ref.written else 1) for ref in self.references
            )
            return self.lane_cost(loop.var) if self.trips(loop) > 1 else float("inf"), spread

        return sorted(self.band, key=rank, reverse=True)[::-1]  # a tie goes to the inner loop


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

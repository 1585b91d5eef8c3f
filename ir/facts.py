"""What is known at one place in a kernel, and the inequalities that follow from it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, prod

from .build import conjuncts, constant, product
from .linear import Linear, factors, linear
from .nodes import Const, Expr, For, Kernel, Load, Op, Var, While
from .types import I64
from .walk import is_static

Interval = tuple[float, float]  # `inf` stands for a size: large, but too small to overflow
Path = tuple[For | While | Expr, ...]  # the loops and conditions around a place, outermost first
ANY = I64.limits
EFFORT = 60  # steps of elimination in one proof


@dataclass(frozen=True)
class Range:
    low: Linear
    high: Linear | None
    interval: Interval
    depth: int = 0


@dataclass(frozen=True)
class Facts:
    ranges: Mapping[Var, Range] = field(default_factory=dict)
    known: tuple[Linear, ...] = ()  # each is at least zero
    path: Path = ()
    intervals: dict[Expr, Interval] = field(default_factory=dict, repr=False)
    simplified: dict[Expr, Expr] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(kernel: Kernel) -> Facts:
        facts = Facts({size: Range(Linear({}), None, (0, inf)) for size in kernel.sizes})
        return facts.along(require.condition for require in kernel.requires if require.error == "argument")

    @property
    def outermost(self) -> Facts:
        """Only what is known of the sizes."""
        return Facts({var: entry for var, entry in self.ranges.items() if not entry.depth})

    @property
    def loops(self) -> list[For]:
        """Those around the place, outermost first."""
        return loops_on(self.path)

    def inside(self, loop: For) -> Facts:
        low, high = self.interval(loop.start)[0], self.interval(loop.stop)[1] - 1
        start, stop = (Linear({bound: 1}) if self.may_wrap(bound) else linear(bound) for bound in bounds(loop))
        known = self.known
        if (extent := stop - start).terms:
            known += self._with_factors(extent - 1)
        entry = Range(start, stop - 1, (low, inf if low >= 0 and high >= 2**62 else high), len(self.path) + 1)
        return Facts({**self.ranges, loop.var: entry}, known, (*self.path, loop))

    def assuming(self, condition: Expr) -> Facts:
        margins = (margin for part in conjuncts(condition) if is_static(part) for margin in self.margins(part))
        known = [fact for margin in margins for fact in (*self._with_factors(margin), *self._undivided(margin))]
        return Facts(self.ranges, (*self.known, *known), (*self.path, condition), self.intervals)

    def _undivided(self, fact: Linear) -> Iterator[Linear]:
        """`a // 8 < n` says that `a < 8 * n`."""
        for atom, coefficient in fact.terms.items():
            match atom:
                case Op("floordiv", (a, Const(int(d)))) if coefficient == -1 and d > 0 and not self.may_wrap(a):
                    yield (fact + Linear({atom: 1}) + 1) * d - linear(a) - 1

    def _with_factors(self, fact: Linear) -> tuple[Linear, ...]:
        """A fact and, if it makes a multiple of a size positive, that the size is."""
        top = [factors(atom) for atom, coefficient in fact.terms.items() if coefficient > 0]
        if all(len(parts) == 1 for parts in top) or self.lowest(fact.where(lambda _, c: c > 0) - fact) <= 0:
            return (fact,)
        common = (part for part in top[0] if all(part in others for others in top) and self.interval(part)[0] >= 0)
        return fact, *(linear(part) - 1 for part in common)

    def along(self, path: Iterable[For | While | Expr]) -> Facts:
        facts = self
        for step in path:
            if isinstance(step, While):
                facts = Facts(facts.ranges, facts.known, (*facts.path, step), facts.intervals)
            else:
                facts = facts.inside(step) if isinstance(step, For) else facts.assuming(step)
        return facts

    def margins(self, condition: Expr) -> list[Linear]:
        """Forms that are all at least zero just when a comparison holds; none for other conditions."""
        match condition:
            case Op("lt" | "le" | "eq" as op, (a, b)) if a.dtype == I64 and not (self.may_wrap(a) or self.may_wrap(b)):
                gap = linear(b) - linear(a)
                return [gap, gap * -1] if op == "eq" else [gap - (op == "lt")]
        return []

    def may_wrap(self, expr: Expr) -> bool:
        return isinstance(expr, Op) and expr.op in ("add", "sub", "mul", "neg") and self.interval(expr) == ANY

    def interval(self, expr: Expr) -> Interval:
        """The least and greatest value of an integer."""
        if (found := self.intervals.get(expr)) is None:
            least, most = expr.dtype.limits
            found = low, high = self._interval(expr)
            unbounded = inf if expr.dtype.name == "i64" else None
            if (low < least and -low != unbounded) or (high > most and high != unbounded):
                found = least, most
            self.intervals[expr] = found
        return found

    def _interval(self, expr: Expr) -> Interval:
        match expr:
            case Const(value):
                return value, value
            case Var() if expr in self.ranges:
                return self.ranges[expr].interval
            case Load(table) if table.values:
                return min(0, *table.values), max(0, *table.values)  # a bad index reads 0
            case Op(op, args) if op == "select" or not any(arg.dtype.is_float for arg in args):
                spans = [self.interval(arg) for arg in (args[1:] if op == "select" else args)]
                return _combine(op, spans) or expr.dtype.limits
        return expr.dtype.limits

    def lowest(self, form: Linear) -> float:
        total: float = form.const
        for atom, coefficient in form.terms.items():
            total += coefficient * self.interval(atom)[coefficient < 0]
        return total

    def nonnegative(self, form: Linear) -> bool:
        """Whether `form >= 0` is certain, by replacing one atom after another with a bound on it."""
        return self._search(form, [EFFORT])

    def _search(self, form: Linear, effort: list[int]) -> bool:
        if self.lowest(form) >= 0:
            return True
        if not form.terms or effort[0] <= 0 or self.lowest(form * -1) > 0:
            return False
        effort[0] -= 1
        for fact in self.known:
            for atom in fact.terms.keys() & form.terms.keys():
                mine, theirs = form.terms[atom], fact.terms[atom]
                if mine * theirs > 0 and self.lowest(form * abs(theirs) - fact * abs(mine)) > -abs(theirs):
                    return True
        atom = max(form.terms, key=self._depth)
        return any(all(self._search(f, effort) for f in option) for option in self._without(atom, form))

    def _depth(self, atom: Expr) -> tuple[int, bool]:
        depths = (self.ranges[s].depth for s in atom.free if isinstance(s, Var) and s in self.ranges)
        return max(depths, default=0), not isinstance(atom, Var)

    def _without(self, atom: Expr, form: Linear) -> Iterator[list[Linear]]:
        """Ways to prove `form >= 0` from forms that lack `atom`."""
        coefficient = form.terms[atom]
        rest, upper = form - Linear({atom: coefficient}), coefficient < 0
        if not any(map(self.may_wrap, atom.operands)):
            match atom:
                case Var() if atom in self.ranges:
                    if (bound := self.ranges[atom].high if upper else self.ranges[atom].low) is not None:
                        yield [rest + bound * coefficient]
                    return
                case Op("floordiv", (a, Const(int(d)))) if d > 0:
                    yield [rest * d + (linear(a) - (0 if upper else d - 1)) * coefficient + (d - 1)]
                case Op("floordiv", (a, b)) if coefficient == -1 and self.nonnegative(linear(b) - 1):
                    yield [(rest + 1) * linear(b) - linear(a) - 1]
                case Op("mod", (_, b)) if upper and self.nonnegative(linear(b) - 1):
                    yield [rest + (linear(b) - 1) * coefficient]
                case Op("min" | "max" as op, args):
                    forms = [rest + linear(arg) * coefficient for arg in args]
                    yield from ([[form] for form in forms] if (op == "min") == upper else [forms])
                case Op("mul") if all(self.interval(part)[0] >= 0 for part in factors(atom)):
                    *others, last = sorted(factors(atom), key=self._depth)
                    if isinstance(last, Var) and (span := self.ranges.get(last)) and span.high is not None:
                        yield [rest + linear(product(others)) * (span.high if upper else span.low) * coefficient]
        if abs(limit := self.interval(atom)[upper]) != inf:
            yield [rest + coefficient * int(limit)]


def loops_on(path: Path) -> list[For]:
    return [step for step in path if isinstance(step, For)]


def guards_on(path: Path) -> list[Expr]:
    return [part for step in path if isinstance(step, Expr) for part in conjuncts(step)]


def bounds(loop: For) -> tuple[Expr, Expr]:
    return loop.start, loop.stop


def extent_of(loop: For) -> int | None:
    """The number of iterations, if it is a constant."""
    form = linear(loop.stop) - linear(loop.start)
    return None if form.terms else max(form.const, 0)


def size_of(shape: Iterable[Expr]) -> int | None:
    extents = [constant(extent) for extent in shape]
    return None if None in extents else prod(n or 0 for n in extents)


def _combine(op: str, spans: list[Interval]) -> Interval | None:
    if not spans:
        return None
    (a, b), (c, d) = spans[0], spans[-1]
    match op:
        case "cast":
            return a, b
        case "add" | "sub":
            c, d = (c, d) if op == "add" else (-d, -c)
            huge = inf in (-a, b, -c, d) and any(2**62 <= abs(x) < inf for x in (a, b, c, d))
            return None if huge else (a + c, b + d)
        case "neg":
            return -b, -a
        case "abs":
            return 0, max(-a, b)
        case "mul":
            corners = [x * y if x and y else 0 for x in (a, b) for y in (c, d)]
            huge = any(2**30 <= abs(x) < inf for x in (a, b, c, d)) and inf in map(abs, corners)
            return None if huge else (min(corners), max(corners))
        case "min":
            return min(a, c), min(b, d)
        case "max":
            return max(a, c), max(b, d)
        case "lanes" | "shuffle":
            return a, b
        case "select" | "pack" | "broadcast":
            return min(low for low, _ in spans), max(high for _, high in spans)
        case "floordiv" if c == d > 0:
            return a // c if a > -inf else a, b // c if b < inf else b
        case "floordiv" | "shr" if a >= 0 and c >= 0:
            return 0, int(b) >> int(c) if op == "shr" and b < inf else b
        case "shl" if a >= 0 and 0 <= c <= d < 63 and b * 2**d < 2**63:
            return int(a) << int(c), int(b) << int(d)
        case "pow" if a >= 1 and 0 <= c <= d < 63 and b <= 16:
            return a**c, b**d
        case "clz" if 0 <= a < 2**31 and b == inf:
            return 2, 64
        case "mod" if c >= 0:
            return 0, min(max(d - 1, 0), b if a >= 0 else inf)
        case "bitand" if a >= 0 or c >= 0:
            return 0, min(b if a >= 0 else inf, d if c >= 0 else inf)
        case "bitor" | "bitxor" if a >= 0 and c >= 0 and max(b, d) < inf:
            return 0, (1 << int(max(b, d)).bit_length()) - 1
    return None


def extreme(expr: Expr, loops: Iterable[For], upper: bool, facts: Facts) -> Expr | None:
    """A bound on `expr` over all iterations of `loops` (outermost first), if it is monotonic in them."""
    for loop in reversed(list(loops)):
        if (found := _extreme(expr, loop, upper, facts)) is None:
            return None
        expr = found
    return expr


def _extreme(expr: Expr, loop: For, upper: bool, facts: Facts) -> Expr | None:
    if loop.var not in expr.free:
        return expr
    total = form = linear(expr)
    for atom, coefficient in form.depending_on({loop.var}).terms.items():
        up = upper == (coefficient > 0)
        bound: Expr | None = None
        match atom:
            case Var():
                bound = loop.stop - 1 if up else loop.start
            case Op("mod", (_, d)) if loop.var not in d.free and facts.interval(d)[0] > 0:
                bound = d - 1 if up else Const(0)
            case Load(table) | Op("cast", (Load(table),)) if table.values:
                bound = Const(int(facts.interval(atom)[up]))
            case Op("floordiv" | "mul" | "min" | "max" as op, args):
                parts = [part for arg in args if (part := _extreme(arg, loop, up, facts)) is not None]
                if len(parts) == 2 and _grows(op, args, parts, loop.var, facts):
                    bound = Op(op, tuple(parts), I64)
        if bound is None:
            return None
        total += (linear(bound) - Linear({atom: 1})) * coefficient
    return total.expr


def _grows(op: str, args: Sequence[Expr], ends: Sequence[Expr], var: Var, facts: Facts) -> bool:
    """Whether an operator grows with each operand that holds `var`, between those operands and their `ends`."""
    steady = [var not in arg.free and facts.interval(arg)[0] >= 0 for arg in args]
    if op == "mul":
        return any(steady) or all(facts.interval(value)[0] >= 0 for value in (*args, *ends))
    return steady[1] or op != "floordiv"

"""Which iterations of a loop touch the same element."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from ..build import product
from ..evaluate import evaluate
from ..facts import Facts, extent_of, extreme
from ..limits import MOST_PAIRS
from ..linear import Linear, factors, linear
from ..nodes import Buffer, Const, Expr, For, Op, Var
from ..printer import show
from ..simplify import simplify
from ..walk import declared, is_static, substitute, writes
from .accesses import Access, accesses
from .polyhedra import System, sizes_in, too_hard


@dataclass(frozen=True)
class Conflict:
    """`first` and, in a later iteration of `loop`, `second` may touch one element, which one of them writes."""

    loop: For
    facts: Facts
    first: Access
    second: Access
    backward: Var | None = None
    assumed: bool = False  # there were too many pairs to compare

    def _system(self) -> tuple[System, dict[Expr, str], dict[Expr, str]]:
        indexing = frozenset(v for v in self.first.load.free | self.second.load.free if isinstance(v, Var))
        system = System(self.facts, writes(self.loop.body), indexing)
        outer = system.enter(self.facts.path)
        system.exact = not self.assumed
        a, b = (system.enter((self.loop, *access.path), outer) for access in (self.first, self.second))
        for x, y in zip(self.first.load.indices, self.second.load.indices, strict=True):
            system.constraints.append(f"{system.term(x, a)} = {system.term(y, b)}")
            system.constraints += [f"{system.term(x, a)} >= 0"] * self.first.load.checked  # or it is not made
        system.constraints.append(f"{a[self.loop.var]} < {b[self.loop.var]}")
        if self.backward is not None:
            system.constraints.append(f"{a[self.backward]} > {b[self.backward]}")
        return system, a, b

    @property
    def possible(self) -> bool:
        if not self.first.load.indices and not any(self.loop.var in g.free for g in self.first.guards):
            return True
        try:
            return not self._system()[0].points().is_empty()
        except too_hard():
            return True

    @property
    def certain(self) -> bool:
        """Whether it happens for some sizes, whatever the data."""
        return self._system()[0].exact

    def __str__(self) -> str:
        system, *scopes = self._system()
        try:
            values = system.example(system.points()) if system.exact else {}
        except too_hard():
            values = {}
        parts: list[str] = []
        for access, scope in zip((self.first, self.second), scopes, strict=True):
            known = {var: Const(values[name]) for var, name in scope.items() if values and isinstance(var, Var)}
            known |= {size: Const(value) for size, value in (sizes_in(system, values) if values else {}).items()}
            named = [
                f"{loop.var.name} = {show(simplify(substitute(loop.shown or loop.var, known), Facts()))}"
                for loop in (self.loop, *access.loops)
                if values and (loop is self.loop or loop.var in access.load.free or loop.var is self.backward)
            ]
            place = f" (line {access.load.span.line})" if access.load.span else ""
            verb = "writes" if access.write else "reads"
            who = ", ".join(named) or ("a later one" if parts else f"one iteration of {self.loop.var.name}")
            parts.append(f"{who} {verb} {show(access.load)}{place}")
            indices = [substitute(index, known) for index in access.load.indices]
        element = "which may be the same element"
        if values and indices and not any(index.free for index in indices):
            element = f"both {self.first.buffer.name}[{', '.join(str(evaluate(index, {})) for index in indices)}]"
        return f"{parts[0]} and {parts[1]}" + (f", {element}" if indices else "")


def conflicts(
    loop: For,
    facts: Facts,
    only: Callable[[Buffer], bool] = lambda _: True,
    pairs: Callable[[Access, Access], bool] = lambda _a, _b: True,
    backward: Var | None = None,
) -> Iterator[Conflict]:
    """At most one for each buffer. With `backward`, only where that inner loop's variable falls."""
    written = writes(loop.body)
    carried = {buffer for buffer in written - declared(loop.body) if only(buffer) and extent_of(loop) != 1}
    groups: dict[Buffer, dict[object, Access]] = defaultdict(dict)
    for access in accesses(loop.body, carried.__contains__):
        groups[access.buffer].setdefault((access.load, access.write, access.position, *map(id, access.path)), access)
    inside = facts.inside(loop)
    for group in groups.values():
        ordered = sorted(group.values(), key=lambda access: not access.write)
        if (ends := _envelope(ordered)) and not _equal(*ends, loop, inside, written, True).isdisjoint(
            (loop.var, backward)
        ):
            continue
        apart: dict[object, bool] = {}
        compared = ((a, b) for a in ordered for b in ordered[::-1] if (a.write or b.write) and pairs(a, b))
        for n, (a, b) in enumerate(compared):
            if n >= MOST_PAIRS:
                yield Conflict(loop, facts, a, b, backward, assumed=True)
                break
            key = frozenset((x.load, *map(id, x.loops)) for x in (a, b))
            if key not in apart:
                apart[key] = not _equal(a, b, loop, inside, written).isdisjoint((loop.var, backward))
            if not apart[key] and (conflict := Conflict(loop, facts, a, b, backward)).possible:
                yield conflict
                break


def may_meet(a: Access, b: Access, facts: Facts, written: Collection[Buffer]) -> bool:
    """Whether two accesses of one body can be to the same element, in any iterations of the loops inside it."""
    system = System(facts, written)
    outer = system.enter(facts.path)
    first, second = (system.enter(access.path, outer) for access in (a, b))
    pairs = zip(a.load.indices, b.load.indices, strict=True)
    try:
        return not system.points(*[f"{system.term(x, first)} = {system.term(y, second)}" for x, y in pairs]).is_empty()
    except too_hard():
        return True


def _envelope(found: list[Access]) -> tuple[Access, Access] | None:
    """The lowest and highest corners of accesses that differ by constants alone."""
    first = found[0]
    columns = [[linear(index) for index in axis] for axis in zip(*(a.load.indices for a in found), strict=True)]
    if len({tuple(map(id, a.loops)) for a in found}) > 1 or any(x.terms != c[0].terms for c in columns for x in c):
        return None
    low, high = (
        replace(first, load=first.buffer[tuple(end(column, key=lambda x: x.const).expr for column in columns)])
        for end in (min, max)
    )
    return low, high


def _equal(
    a: Access, b: Access, loop: For, facts: Facts, written: Collection[Buffer], corners: bool = False
) -> set[Expr]:
    """Terms that have one value wherever two accesses meet, reading indices as mixed-radix numbers.

    This settles most questions without isl, and some that it cannot express, such as `i * N + j`.
    With `corners`, the two stand for all the accesses between them.
    """
    changing: set[Var | Buffer] = {loop.var, *(inner.var for inner in a.loops + b.loops), *written}
    facts = facts.along(x for x in a.loops + b.loops if x.stop.free and changing.isdisjoint(x.start.free | x.stop.free))
    pending = [(linear(x), linear(y)) for x, y in zip(a.load.indices, b.load.indices, strict=True)]
    equal: set[Expr] = set()
    joined: set[Expr] = set()  # the remainders whose quotients are equal too

    def below(x: Linear, first: Access, y: Linear, second: Access) -> bool:
        """Whether `x` is less than `y` at any two iterations."""
        if not all(is_static(atom) for form in (x, y) for atom in form.depending_on(changing).terms):
            return False
        most = extreme(x.expr, [loop, *first.loops], True, facts)
        least = extreme(y.expr, [loop, *second.loops], False, facts)
        if most is None or least is None or not changing.isdisjoint(most.free | least.free):
            return False
        return facts.nonnegative(linear(least) - linear(most) - 1)

    def exceeds(step: Linear, x: Linear, y: Linear) -> bool:
        return below(x, a, y + step, b) and below(y, b, x + step, a)

    while pending and loop.var not in equal:
        x, y = pending.pop()
        if facts.may_wrap(x.expr) and any(abs(c) > 2**24 for c in x.terms.values()):
            continue
        if equal and x != y and not corners and (below(x, a, y, b) or below(y, b, x, a)):
            return {loop.var}  # they never meet
        digits = [
            f for atom in x.depending_on(changing).terms for f in factors(atom) if not f.free.isdisjoint(changing)
        ]
        for digit in dict.fromkeys(digits):
            part = Linear({atom: c for atom, c in x.terms.items() if factors(atom).count(digit) == 1})
            step = Linear({})
            for atom, c in part.terms.items():
                step += linear(product(f for f in factors(atom) if f != digit)) * c
            if not is_static(digit) or step.depending_on(changing).terms or not part.terms.items() <= y.terms.items():
                continue
            if digit in equal or any(exceeds(step * sign, x - part, y - part) for sign in (1, -1)):
                equal.add(digit)
                pending.append((x - part, y - part))
                for whole, by in [term.operands for term in equal - joined if getattr(term, "op", "") == "mod"]:
                    paired = whole // by in equal | _nested(equal) and by.free.isdisjoint(changing)
                    if paired and facts.along(a.path).nonnegative(linear(by) - 1):
                        joined.add(whole % by)
                        pending.append((linear(whole), linear(whole)))
                break
    return equal


def _nested(equal: set[Expr]) -> set[Expr]:
    """`f // (c * d)` as `f // c // d`, for each `f // c % d` that it may pair with."""
    found = set()
    for term in equal:
        match term:
            case Op("mod", (Op("floordiv", (whole, Const(int(c)))) as inner, Const(int(d)))):
                found |= {inner // d} if whole // (c * d) in equal else set()
    return found

"""Taking guards and clamps out of inner loops: a tile far from any border gets a version that has none."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf

from ..analysis.accesses import accesses, map_inside, placed
from ..build import all_of, joined_by, negate, select, within
from ..directives.bind import TILES
from ..facts import Facts, extreme, loops_on
from ..linear import linear
from ..nodes import FALSE, TRUE, ZERO, Body, Const, Expr, For, If, Op, Stmt, Store, Var
from ..simplify import holds, renew_buffers, simplify, simplify_body
from ..target import Target
from ..types import BOOL
from ..walk import is_static, replace_expressions
from .collectives import communicates
from .guards import hoist_guards, static_tests
from .registers import roll_up
from .widths import LIMIT

HALO = 16  # how far an index may leave its range, for wrapping around to count as rare


def version(body: Body, facts: Facts, target: Target, clamps: list[Expr]) -> Body:
    def visit(stmts: Body, here: Facts, kinds: tuple[str, ...]) -> Body:
        result: list[Stmt] = []
        for stmt in stmts:
            tile = isinstance(stmt, For) and stmt.kind in kinds and not communicates(stmt)
            if isinstance(stmt, For) and tile and (sure := _sure(stmt, here, clamps, target.kind == "cpu")):
                full = simplify(all_of(condition for _, condition in sure.values()), here)
                fast = simplify_body(replace_expressions((stmt,), {old: new for old, (new, _) in sure.items()}), here)
                slow = visit(
                    renew_buffers(roll_up(stmt) if target.kind == "cpu" else (stmt,)),
                    here,
                    ("vectorize",) if stmt.kind != "vectorize" and target.kind == "cpu" else (),
                )
                result += fast if full == TRUE else (If(full, fast, slow),)
            else:
                result.append(map_inside(stmt, here, lambda inner, there: visit(inner, there, kinds)))
        return tuple(result)

    return hoist_guards(visit(hoist_guards(body, facts), facts, TILES), facts)


def clamps_in(body: Body) -> list[Expr]:
    """The outermost `min`, `max`, `abs` and `%` of each index, in the order of their first use."""
    atoms = (atom for access in accesses(body) for index in access.load.indices for atom in linear(index).terms)
    return [atom for atom in dict.fromkeys(atoms) if isinstance(atom, Op) and atom.op in ("min", "max", "abs", "mod")]


def _unclamped(expr: Expr, moving: set[Var], facts: Facts, tile: Sequence[For] = ()) -> tuple[Expr, list[Expr]]:
    """What an index usually equals, and the conditions for that."""
    match expr:
        case Op("min" | "max" as op, (a, b)) if a.free.isdisjoint(moving) != b.free.isdisjoint(moving):
            a, b = (b, a) if a.free.isdisjoint(moving) else (a, b)
            a, conditions = _unclamped(a, moving, facts)
            return a, [*conditions, a <= b if op == "min" else b <= a]
        case Op("abs", (a,)) if _is_rare(a < 0, facts):
            return a, [a >= 0]
        case Op("mod", (a, b)) if b.free.isdisjoint(moving) and not a.free.isdisjoint(moving):
            for index in (a, linear(a - b).expr):  # `(x + N - 1) % N` is mostly `x - 1`
                if facts.interval(b)[1] > 2 * HALO and holds(within([index + HALO], [b + 2 * HALO]), facts):
                    return index, [index >= 0, index < b]
            least = extreme(a, tile, False, facts) if tile and facts.interval(b)[1] > 16 * HALO else None
            if least and not LIMIT < facts.interval(linear(a - least).expr)[1] < inf:  # a hash's steps would overflow
                index = linear(a - least + least % b).expr  # a tile seldom spans the end of a long ring
                index += select(least < 2**62, ZERO, b) if facts.may_wrap(a) else 0  # or that of the integers
                return index, [index >= 0, index < b]
    return expr, []


def _likely(guard: Expr, facts: Facts) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
    """The comparisons in a guard, each with the value that it mostly has, and a condition for that."""
    for test in joined_by("or", guard):
        match test:
            case Op("eq" | "ne" as op, (a, b)):
                sides = [side for side in (a < b, b < a) if _is_rare(negate(side), facts)]
                yield from ((test, Const(op == "ne", BOOL), [side]) for side in sides[:1])
            case _ if _is_rare(test, facts):
                yield test, FALSE, [negate(test)]
            case _ if test is guard or _is_rare(negate(test), facts):
                yield test, TRUE, [test]


def _is_rare(test: Expr, facts: Facts) -> bool:
    """Whether a comparison holds only in a narrow border."""
    for margin in facts.margins(test):
        inside, outside = -facts.lowest(margin * -1), -facts.lowest(margin)  # how far it can be from changing
        if inside < inf:
            return outside > 16 * max(inside, 1)
        return outside > HALO and facts.nonnegative(margin * -1 + HALO)
    return False


def _sure(loop: For, facts: Facts, clamps: list[Expr], gathers: bool) -> dict[Expr, tuple[Expr, Expr]]:
    """The guards and clamps that vary over a tile, each with a simpler value and when it always has that.

    `gathers` says that lanes pay dearly for elements that are not known to lie side by side.
    """
    found: dict[tuple[Expr, Expr], list[Expr]] = defaultdict(list)
    for stmt, path in placed((loop,)):
        around = loops_on(path)
        moving = {inner.var for inner in around if inner.kind in TILES}
        guards = (test for test in static_tests(stmt) if not test.free.isdisjoint(moving))
        cases = [case for guard in guards for case in _likely(guard, facts.along(path))]
        if clamps and isinstance(stmt, Store):
            cases += [
                (c, *_unclamped(c, moving, facts.along(path), around * gathers))
                for c in clamps_in((stmt,))
                if c in clamps
            ]
        for old, new, tests in cases:
            for test in tests:
                margins = [] if test.free.isdisjoint(moving) else facts.along(around).margins(test)
                least = extreme(margins[0].expr, around, False, facts) if len(margins) == 1 else None
                usable = least is not None and is_static(least)
                found[old, new].append(simplify(_at_least_zero(least), facts) if least and usable else FALSE)
    return {old: (new, all_of(parts)) for (old, new), parts in found.items() if FALSE not in parts}


def _at_least_zero(value: Expr) -> Expr:
    form = linear(value)
    below = form.where(lambda _, c: c < 0) * -1 + max(-form.const, 0)
    return below.expr <= (form + below).expr

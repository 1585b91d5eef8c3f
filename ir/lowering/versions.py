"""Taking guards and clamps out of inner loops: a tile far from any border gets a version that has none."""

from collections import defaultdict
from dataclasses import replace

from ..analysis.accesses import accesses, map_inside, placed
from ..build import all_of, conjuncts, guarded, maximum, minimum, within
from ..facts import Facts, extent_of, extreme, loops_on
from ..linear import linear
from ..nodes import FALSE, TRUE, ZERO, Body, Expr, For, If, Op, Stmt, Store, Var
from ..plan import Barrier
from ..simplify import divide, holds, renew_buffers, simplify, simplify_body
from ..target import Target
from ..walk import expressions, is_static, replace_expressions, statements, subexpressions, substitute

TILES = ("unroll", "vthread", "vectorize")
HALO = 16  # how far an index may leave its range, for wrapping around to count as rare


def version(body: Body, facts: Facts, target: Target, clamps: set[Expr]) -> Body:
    def visit(stmts: Body, here: Facts, kinds: tuple[str, ...]) -> Body:
        result: list[Stmt] = []
        for stmt in stmts:
            tile = isinstance(stmt, For) and stmt.kind in kinds and not communicates(stmt)
            if isinstance(stmt, For) and tile and (sure := _sure(stmt, here, clamps)):
                full = simplify(all_of(condition for _, condition in sure.values()), here)
                fast = simplify_body(replace_expressions((stmt,), {old: new for old, (new, _) in sure.items()}), here)
                slow = visit(
                    renew_buffers((stmt,)),
                    here,
                    ("vectorize",) if stmt.kind != "vectorize" and target.kind == "cpu" else (),
                )
                result += fast if full == TRUE else (If(full, fast, slow),)
            else:
                result.append(map_inside(stmt, here, lambda inner, there: visit(inner, there, kinds)))
        return tuple(result)

    return _hoist(visit(_hoist(body, facts), facts, TILES), facts)


def communicates(loop: For) -> bool:
    """Whether all the threads must run the loop together."""
    return any(
        isinstance(stmt, Barrier)
        or any(getattr(n, "op", "").startswith(("shuffle", "@")) for e in expressions(stmt) for n in subexpressions(e))
        for stmt in statements(loop.body)
    )


def _tests(stmt: Stmt) -> list[Expr]:
    selects = (
        node.args[0]
        for e in expressions(stmt)
        for node in subexpressions(e)
        if isinstance(node, Op) and node.op == "select"
    )
    return [
        part
        for test in (*([stmt.condition] if isinstance(stmt, If) else []), *selects)
        for part in conjuncts(test)
        if is_static(part)
    ]


def clamps_in(body: Body) -> set[Expr]:
    """The outermost `min`, `max` and `%` of each index."""
    atoms = (atom for access in accesses(body) for index in access.load.indices for atom in linear(index).terms)
    return {atom for atom in atoms if isinstance(atom, Op) and atom.op in ("min", "max", "mod")}


def _unclamped(expr: Expr, moving: set[Var], facts: Facts) -> tuple[Expr, list[Expr]]:
    """What an index usually equals, and the conditions for that."""
    match expr:
        case Op("min" | "max" as op, (a, b)) if a.free.isdisjoint(moving) != b.free.isdisjoint(moving):
            a, b = (b, a) if a.free.isdisjoint(moving) else (a, b)
            a, conditions = _unclamped(a, moving, facts)
            return a, [*conditions, a <= b if op == "min" else b <= a]
        case Op("mod", (a, b)) if b.free.isdisjoint(moving) and not a.free.isdisjoint(moving):
            if facts.interval(b)[1] > 2 * HALO and holds(within([a + HALO], [b + 2 * HALO]), facts):
                return a, [a >= 0, a < b]
    return expr, []


def _sure(loop: For, facts: Facts, clamps: set[Expr]) -> dict[Expr, tuple[Expr, Expr]]:
    """The guards and clamps that vary over a tile, each with a simpler value and when it always has that."""
    found: dict[tuple[Expr, Expr], list[Expr]] = defaultdict(list)
    for stmt, path in placed((loop,)):
        around = loops_on(path)
        moving = {inner.var for inner in around if inner.kind in TILES}
        cases: list[tuple[Expr, Expr, list[Expr]]] = [(test, TRUE, [test]) for test in _tests(stmt)]
        if clamps and isinstance(stmt, Store):
            cases += [(c, *_unclamped(c, moving, facts.along(around))) for c in clamps_in((stmt,)) & clamps]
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


def _hoist(body: Body, facts: Facts) -> Body:
    """Moves a guard that is the whole body of a loop out of it, or into its bounds."""
    result: list[Stmt] = []
    for stmt in body:
        stmt = map_inside(stmt, facts, _hoist)
        if isinstance(stmt, For) and stmt.kind == "vectorize":
            stmt = _same_for_all_lanes(stmt, facts)
        match stmt:
            case For(var, body=(If(condition, yes, no),)) if is_static(condition) and var not in condition.free:
                both = (replace(stmt, body=yes),), renew_buffers((replace(stmt, body=no),)) if no else ()
                result.append(If(condition, *both) if not no or stmt.kind == "vectorize" else stmt)
            case For(var, body=(If(condition, yes, ()),)):
                outside, inside = [], []
                for part in conjuncts(condition):
                    if is_static(part) and var not in part.free:
                        outside.append(part)
                    elif shorter := _shortened(stmt, part, facts):
                        stmt = shorter
                    else:
                        inside.append(part)
                result += guarded(outside, (replace(stmt, body=guarded(inside, yes)),))
            case _:
                result.append(stmt)
    return tuple(result)


def _shortened(loop: For, test: Expr, facts: Facts) -> For | None:
    margins = facts.inside(loop).margins(test) if is_static(test) and loop.kind == "serial" else []
    if len(margins) != 1 or (stride := margins[0].stride(loop.var)) is None or stride.terms or not stride.const:
        return None
    limit = divide(margins[0] - linear(loop.var) * stride.const, abs(stride.const), facts)[0]
    if stride.const < 0:
        return replace(loop, stop=simplify(minimum(loop.stop, (limit + 1).expr), facts))
    return replace(loop, start=simplify(maximum(loop.start, (limit * -1).expr), facts))


def _same_for_all_lanes(loop: For, facts: Facts) -> For:
    """Frees of the lane the guards that cannot cut a vector in two, and turns their selects into branches."""
    inside, lane = facts.inside(loop), loop.var
    same: dict[Expr, Expr] = {}
    for test in (test for stmt in statements(loop.body) for test in _tests(stmt) if lane in test.free):
        if (
            len(margins := inside.margins(test)) == 1
            and lane not in divide(margins[0], extent_of(loop) or 1, inside)[0].expr.free
        ):
            same[test] = simplify(substitute(test, {lane: ZERO}), facts)
    match replace_expressions(loop.body, same):
        case (Store(target, Op("select", (condition, yes, no))),) if (
            is_static(condition) and lane not in condition.free
        ):
            return replace(loop, body=(If(condition, (Store(target, yes),), (Store(target, no),)),))
        case body:
            return replace(loop, body=body)

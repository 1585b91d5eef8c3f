"""Keeps running sums into `f16` and `bf16` in `f32`, so that they are rounded once.

The sum moves to a wider home: for a variable, the variable itself; for a tensor's element, a variable around the
loops that keep adding to it or, where those loops move from element to element, a copy of the tensor. Plain
assignments to that home, and reads of it, still round.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

from tkc.ir.nodes import ZERO, Alloc, Body, Buffer, Const, Expr, For, If, Load, Op, Param, Stmt, Store, Var
from tkc.ir.types import F32
from tkc.ir.walk import (
    bodies,
    breaks,
    evaluated,
    is_static,
    loops,
    map_bodies,
    map_own,
    statements,
    with_operands,
    writes,
)

from .values import cast

Path = tuple[Stmt, ...]  # the statements around another, outermost first
Monomial = tuple[int, tuple[Expr, ...]]  # a number times some sizes


def widen_sums(body: Body, params: tuple[Param, ...], rounded: list[Store]) -> Body:
    """`rounded` are the stores whose rounding the author did not write."""
    # A target's span outlives the rebuilding of its store.
    sums = {(s.target.buffer, s.target.span) for s in rounded if _adds(s.value, s.target)}
    for buffer in dict.fromkeys(store.target.buffer for store in rounded):
        if any(owner is buffer for owner, _ in sums):
            zeros = any(param.symbol is buffer and param.mode == "out" for param in params)
            body = _Widener(buffer, lambda s: (s.target.buffer, s.target.span) in sums).scope(body, zeros)
    return body


def _adds(expr: Expr, old: Load) -> bool:
    """Whether `old` is one of the terms that `expr` adds up."""
    if isinstance(expr, Op) and expr.dtype.is_float and expr.op in ("cast", "add", "sub"):
        return any(_adds(arg, old) for arg in expr.args[: 2 if expr.op == "add" else 1])
    return expr == old


class _Widener:
    def __init__(self, buffer: Buffer, is_sum: Callable[[Store], bool]) -> None:
        self.buffer, self.is_sum = buffer, is_sum

    def scope(self, body: Body, zeros: bool) -> Body:
        """Widens the sums of a body that holds every use of the buffer. `zeros`: it starts as zeros."""
        buffer = self.buffer
        own = next((s for s in body if isinstance(s, Alloc) and s.buffer is buffer), None)
        if not own and buffer.scope != "global":
            return tuple(map_bodies(stmt, lambda inner: self.scope(inner, False)) for stmt in body)
        if own and not buffer.shape:
            wide = replace(buffer, dtype=F32)
            body = self._move(body, lambda load: replace(load, buffer=wide, dtype=F32))
            return tuple(replace(own, buffer=wide) if stmt == own else stmt for stmt in body)
        result: list[Stmt] = []
        zeros = own.zeroed if own else zeros
        for stmt in body:
            hoisted = self._hoist(stmt, ())
            result += self._shadow(stmt, zeros) if hoisted is None else hoisted
            zeros = zeros and buffer not in writes([stmt])
        return tuple(result)

    def _sums(self, stmt: Stmt, path: Path = ()) -> Iterator[tuple[Load, Path]]:
        if isinstance(stmt, Store) and stmt.target.buffer is self.buffer and self.is_sum(stmt):
            yield stmt.target, path
        for inner in bodies(stmt):
            for child in inner:
                yield from self._sums(child, (*path, stmt))

    def _hoist(self, stmt: Stmt, outer: Path) -> Body | None:
        """Gives each sum a variable around the outermost loop that repeats it, or None if that cannot be."""
        sums = list(self._sums(stmt))
        if not sums or isinstance(stmt, Store):
            return (stmt,)
        if isinstance(stmt, If) or all(_once(stmt, target, path) for target, path in sums):
            parts = [[self._hoist(child, (*outer, stmt)) for child in inner] for inner in bodies(stmt)]
            if any(None in part for part in parts):
                return None
            new = iter(parts)
            return (map_bodies(stmt, lambda _: tuple(s for part in next(new) for s in part or ())),)
        varying = writes([stmt]) | {loop.var for loop in loops([stmt])}
        touched = [s.target for s in statements([stmt]) if isinstance(s, Store)]
        touched += [expr for expr in evaluated([stmt]) if isinstance(expr, Load)]
        for target, path in sums:
            if any(index.free & varying for index in target.indices) or not _safe(target, outer, path):
                return None
            if not all(other == target or _apart(other, target) for other in touched):
                return None
        held = {target: Load(Buffer(f"{self.buffer.name}_sum", F32), (), F32, target.span) for target, _ in sums}
        before = [
            s for old, new in held.items() for s in (Alloc(new.buffer, span=new.span), Store(new, cast(old, F32)))
        ]
        return (*before, *self._move((stmt,), held.get), *(Store(o, cast(new, o.dtype)) for o, new in held.items()))

    def _shadow(self, stmt: Stmt, zeros: bool) -> Body:
        buffer, span = self.buffer, next(self._sums(stmt))[0].span
        wide = replace(buffer, dtype=F32, scope="auto" if buffer.scope == "global" else buffer.scope)

        def copy(to: Buffer, source: Buffer) -> Stmt:
            at = tuple(Var(f"{buffer.name}_{axis}") for axis in range(len(buffer.shape)))
            nest: Stmt = Store(Load(to, at, to.dtype, span), cast(Load(source, at, source.dtype, span), to.dtype))
            for var, extent in reversed(list(zip(at, buffer.shape, strict=True))):
                nest = For(var, ZERO, extent, (nest,), span=span)
            return nest

        moved = self._move((stmt,), lambda load: replace(load, buffer=wide, dtype=F32))
        return (Alloc(wide, zeros, span), *([] if zeros else [copy(wide, buffer)]), *moved, copy(buffer, wide))

    def _move(self, body: Body, home: Callable[[Load], Load | None]) -> Body:
        """Redirects the accesses for which `home` gives a wide element."""

        def moved(load: Load) -> Load | None:
            return home(replace(load, indices=tuple(map(read, load.indices)))) if load.buffer is self.buffer else None

        def read(expr: Expr) -> Expr:
            if self.buffer not in expr.free:
                return expr
            if isinstance(expr, Load) and (wide := moved(expr)):
                return cast(wide, expr.dtype)
            return with_operands(expr, tuple(map(read, expr.operands)))

        def total(expr: Expr, old: Load, new: Load) -> Expr:
            if not isinstance(expr, Op) or not _adds(expr, old):
                return read(expr)
            if expr.args == (old,):
                return cast(new, expr.dtype)
            return with_operands(expr, tuple(total(arg, old, new) for arg in expr.args))

        def visit(stmt: Stmt) -> Stmt:
            if isinstance(stmt, Store) and (wide := moved(stmt.target)):
                if self.is_sum(stmt):
                    return Store(wide, cast(total(stmt.value.operands[0], stmt.target, wide), F32))
                return Store(wide, cast(read(stmt.value), F32))
            return map_bodies(map_own(stmt, read), lambda inner: tuple(map(visit, inner)))

        return tuple(map(visit, body))


def _apart(a: Load, b: Load) -> bool:
    pairs = zip(a.indices, b.indices, strict=False)
    return a.buffer is not b.buffer or any(isinstance(i, Const) and isinstance(j, Const) and i != j for i, j in pairs)


def _safe(target: Load, outer: Path, path: Path) -> bool:
    """Whether reading the element ahead of `path` adds no bad access: it is plainly inside, or read anyway."""
    ranges = {loop.var: (loop.start, loop.stop) for loop in outer if isinstance(loop, For)}

    def inside(index: Expr, extent: Expr) -> bool:
        if isinstance(index, Const):
            return isinstance(extent, Const) and 0 <= index.value < extent.value
        return isinstance(index, Var) and ranges.get(index) == (ZERO, extent)

    def regular(stmt: Stmt) -> bool:
        if not isinstance(stmt, For) or breaks(stmt.body):
            return False
        return all(is_static(bound) and bound.free.isdisjoint(ranges) for bound in (stmt.start, stmt.stop))

    return all(map(inside, target.indices, target.buffer.shape)) or all(map(regular, path))


def _once(loop: Stmt, target: Load, path: Path) -> bool:
    """Whether different iterations of `loop` plainly add to different elements, as in `T[i]` or `T[i * N + j]`."""
    if not isinstance(loop, For):
        return False
    inner = {stmt.var: stmt for stmt in path if isinstance(stmt, For)}
    varying = writes([loop]) | inner.keys()
    for index in target.indices:
        terms = [term for term in _terms(index) if any(factor.free & varying for factor in term[1])]
        digits = [(v, (abs(n), tuple(f for f in fs if f is not v))) for n, fs in terms for v in fs if v in inner]
        digits.sort(key=lambda digit: (len(digit[1][1]), digit[1][0]))
        plain = len(digits) == len(terms) and not any(f.free & varying for _, (_, fs) in digits for f in fs)
        if plain and all(n for _, (n, _) in digits) and [v for v, _ in digits].count(loop.var) == 1:
            steps = pairwise(digits)
            if all(isinstance(v, Var) and _covers(high, low, inner[v]) for (v, low), (_, high) in steps):
                return True
    return False


def _covers(high: Monomial, low: Monomial, loop: For) -> bool:
    """Whether the stride `high` steps over all that `loop` reaches with the stride `low`."""
    (n, factors), *others = _terms(loop.stop)
    return loop.start == ZERO and not others and high[0] >= low[0] * n and Counter(high[1]) == Counter(low[1] + factors)


def _terms(expr: Expr) -> list[Monomial]:
    if isinstance(expr, Const):
        return [(int(expr.value), ())]
    if isinstance(expr, Op) and expr.op in ("add", "sub", "mul"):
        left, right = map(_terms, expr.args)
        if expr.op != "mul":
            return left + [(-n if expr.op == "sub" else n, factors) for n, factors in right]
        if min(len(left), len(right)) == 1:
            return [(m * n, fs + gs) for m, fs in left for n, gs in right]
    return [(1, (expr,))]

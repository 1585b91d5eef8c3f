"""`distribute`: one loop becomes several in a row, and its variables become arrays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..analysis.accesses import Access, placed
from ..analysis.classes import commutes
from ..analysis.dependence import conflicts
from ..build import conjuncts, guarded, maximum, negate, variable
from ..facts import Facts, extreme
from ..nodes import ZERO, Alloc, Body, Buffer, Expr, For, If, Load, Stmt, Store, Var
from ..simplify import simplify
from ..walk import breaks, is_static, loads, loops, redirect, substitute_in, uses, writes
from .refusal import Dependence, Refusal

Item = tuple[tuple[Expr, ...], Stmt]


@dataclass(frozen=True)
class Piece:
    """A copy of the loop. Where `alone` is set, its body is that one statement under `guards`."""

    loop: For
    alone: Stmt | None = None
    guards: tuple[Expr, ...] = ()


def distribute(loop: For, facts: Facts, apart: Callable[[For], bool], singly: bool = False) -> tuple[Body, list[Piece]]:
    """Gives each statement that holds an `apart` loop a copy of `loop`, and the runs between them one each."""

    def wanted(stmt: Stmt) -> bool:
        return any(map(apart, loops([stmt])))

    def opened(stmt: If) -> bool:
        """A guard around everything, as a ragged split leaves, keeps no statements together."""
        return wanted(stmt) or (singly and len(loop.body) == 1 and is_static(stmt.condition) and not stmt.orelse)

    if breaks(loop.body):
        raise Refusal(f"cannot move {loop.var.name}: it has a `break`")
    items = list(_open(loop.body, (), opened, {loop.var, *writes(loop.body)}))
    groups: list[list[Item]] = []
    for item in (item for item in items if not isinstance(item[1], Alloc)):
        if groups and not singly and not wanted(item[1]) and not wanted(groups[-1][0][1]):
            groups[-1].append(item)
        else:
            groups.append([item])
    used = [uses(_close(group)) for group in groups]
    arrays: dict[Buffer, Buffer] = {}
    hoisted: list[Stmt] = []
    inner: list[list[Stmt]] = [[] for _ in groups]
    for alloc in (stmt for _, stmt in items if isinstance(stmt, Alloc)):
        users = [n for n, symbols in enumerate(used) if alloc.buffer in symbols]
        if len(users) == 1 and not wanted(groups[users[0]][0][1]):
            inner[users[0]].append(alloc)
        elif users:
            shape = _with_axis(loop, alloc.buffer.shape, largest_extent(loop, facts))
            arrays[alloc.buffer] = replace(alloc.buffer, shape=shape)
            hoisted.append(replace(alloc, buffer=arrays[alloc.buffer]))
    position = loop.var if loop.start == ZERO else loop.var - loop.start

    def widen(load: Load) -> Load:
        return replace(load, buffer=arrays[load.buffer], indices=_with_axis(loop, load.indices, position))

    pieces = []
    for group, allocs in zip(groups, inner, strict=True):
        body = redirect(_close(group), arrays, widen)
        copy = replace(loop, body=(*allocs, *body))
        if not wanted(group[0][1]):
            pieces.append(Piece(copy))
        elif group[0][0] and isinstance(body[0], If):
            pieces.append(Piece(copy, body[0].body[0], tuple(conjuncts(body[0].condition))))
        else:
            pieces.append(Piece(copy, body[0]))
    if not loop.independent and len(pieces) > 1:
        _check(loop, facts, pieces)
    return tuple(hoisted), pieces


def separate(loop: For, facts: Facts) -> tuple[Body, list[For]]:
    """A loop for each inner loop and each run of other statements, or for each statement if there is no inner loop."""
    if singly := not any(loops(loop.body)):
        loop = replace(loop, body=tuple(part for stmt in loop.body for part in _read_then_write(stmt, loop, facts)))
    inner = {id(stmt) for stmt, path in placed(loop.body) if not any(isinstance(step, For) for step in path)}
    hoisted, pieces = distribute(loop, facts, lambda other: id(other) in inner, singly)
    copies = [replace(piece.loop, var=Var(loop.var.name), shown=None) for piece in pieces]
    return hoisted, [replace(copy, body=substitute_in(copy.body, {loop.var: copy.var})) for copy in copies]


def _read_then_write(stmt: Stmt, loop: For, facts: Facts) -> Body:
    """A store that reads what it overwrites later, and nothing that it wrote earlier, is two statements."""
    if loop.independent or not isinstance(stmt, Store) or not is_static(loop.stop - loop.start):
        return (stmt,)

    def meets(write_first: bool) -> bool:
        def pair(a: Access, b: Access) -> bool:
            return a.stmt is b.stmt is stmt and a.write == write_first != b.write

        return any(conflicts(loop, facts, lambda buffer: buffer is stmt.target.buffer, pair))

    if not meets(write_first=False) or meets(write_first=True):
        return (stmt,)
    value, setup = variable(f"{stmt.target.buffer.name}_new", stmt.value)
    return (*setup, Store(stmt.target, value[()]))


def _with_axis(loop: For, others: tuple[Expr, ...], new: Expr) -> tuple[Expr, ...]:
    return (*others, new) if loop.kind == "vectorize" else (new, *others)


def largest_extent(loop: For, facts: Facts) -> Expr:
    """A bound on the number of iterations that depends on sizes alone."""
    most = extreme(simplify(loop.stop - loop.start, facts), facts.loops, True, facts)
    if most is None or not is_static(most):
        raise Refusal(f"the extent of {loop.var.name} depends on data, so its variables cannot become arrays")
    return simplify(maximum(most, 0), facts.outermost)


def _open(
    body: Body, guards: tuple[Expr, ...], wanted: Callable[[If], bool], changing: set[Var | Buffer]
) -> Iterator[Item]:
    """The statements of a body and of its `if`s that hold a wanted one, each with its conditions."""
    for stmt in body:
        if not isinstance(stmt, If) or not wanted(stmt):
            yield guards, stmt
            continue
        condition = stmt.condition
        if any(not load.free.isdisjoint(changing) for load in loads(condition)):
            flag, setup = variable("taken", condition)
            yield from ((guards, part) for part in setup)
            condition = flag[()]
        yield from _open(stmt.body, (*guards, *conjuncts(condition)), wanted, changing)
        yield from _open(stmt.orelse, (*guards, negate(condition)), wanted, changing)


def _close(items: list[Item]) -> Body:
    runs: list[tuple[tuple[Expr, ...], list[Stmt]]] = []
    for guards, stmt in items:
        if not runs or runs[-1][0] != guards:
            runs.append((guards, []))
        runs[-1][1].append(stmt)
    return tuple(stmt for guards, run in runs for stmt in guarded(guards, tuple(run)))


def _check(loop: For, facts: Facts, pieces: list[Piece]) -> None:
    joined = replace(loop, body=tuple(stmt for piece in pieces for stmt in piece.loop.body))
    owner = [n for n, piece in enumerate(pieces) for _ in piece.loop.body]
    for conflict in conflicts(
        joined,
        facts,
        lambda buffer: not commutes(joined.body, buffer),
        lambda a, b: owner[a.position] > owner[b.position],
    ):
        raise Dependence(f"cannot run the statements of {loop.var.name} as separate loops", conflict)

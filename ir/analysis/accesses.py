"""Every read and write in a body, with the loops and conditions around it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from ..build import conjuncts, negate
from ..facts import Facts, Path, guards_on, loops_on
from ..nodes import Body, Buffer, Expr, For, If, Load, Op, Stmt, Store, Var, While
from ..plan import Atomic
from ..walk import declared, expressions, is_static, loops, summary, transform, uses


@dataclass(frozen=True, eq=False)
class Access:
    load: Load
    write: bool
    path: Path
    stmt: Stmt
    position: int  # of the statement around it in the body that was searched

    @property
    def buffer(self) -> Buffer:
        return self.load.buffer

    @property
    def loops(self) -> list[For]:
        return loops_on(self.path)

    @property
    def guards(self) -> list[Expr]:
        return guards_on(self.path)


def branches(stmt: Stmt) -> list[tuple[For | While | Expr, Body]]:
    """Each body of a statement, with the step that leads into it."""
    if isinstance(stmt, For | While):
        return [(stmt, stmt.body)]
    if isinstance(stmt, If):
        return [(stmt.condition, stmt.body), *([(negate(stmt.condition), stmt.orelse)] if stmt.orelse else [])]
    return []


def placed(body: Body, path: Path = ()) -> Iterator[tuple[Stmt, Path]]:
    """Every statement at any depth, with the way to it."""
    for stmt in body:
        yield stmt, path
        for step, inner in branches(stmt):
            yield from placed(inner, (*path, step))


def operand_paths(expr: Expr) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Each operand, with the condition under which it is evaluated, if any."""
    match expr:
        case Op("select", (condition, yes, no)):
            yield from ((condition, ()), (yes, (condition,)), (no, (negate(condition),)))
        case Op("and" | "or" as op, (first, second)):
            yield from ((first, ()), (second, (first if op == "and" else negate(first),)))
        case _:
            yield from ((operand, ()) for operand in expr.operands)


def always_evaluated(expr: Expr) -> Iterator[Expr]:
    """An expression, and those of its parts that no condition can skip."""
    yield expr
    yield from (x for operand, conditions in operand_paths(expr) if not conditions for x in always_evaluated(operand))


def accesses(body: Body, only: Callable[[Buffer], bool] = lambda _: True) -> list[Access]:
    """In the order in which one run through the body makes them."""
    found: list[Access] = []

    def read(expr: Expr, path: Path, stmt: Stmt, position: int) -> None:
        if any(isinstance(symbol, Buffer) and only(symbol) for symbol in expr.free):
            for operand, extra in operand_paths(expr):
                read(operand, path + extra, stmt, position)
            if isinstance(expr, Load) and only(expr.buffer):
                found.append(Access(expr, False, path, stmt, position))

    for position, top in enumerate(body):
        if not any(isinstance(symbol, Buffer) and only(symbol) for symbol in summary(top).reads | summary(top).writes):
            continue
        for stmt, path in placed((top,)):
            for expr in expressions(stmt):
                read(expr, path, stmt, position)
            if isinstance(stmt, Store | Atomic) and only(stmt.target.buffer):
                found.append(Access(stmt.target, True, path, stmt, position))
    return found


def accesses_to(buffer: Buffer, body: Body) -> list[Access]:
    return accesses(body, lambda other: other is buffer)


def has_checks(body: Body) -> bool:
    """Whether any read or write is tested on the device."""
    return any(access.load.checked for access in accesses(body))


def by_buffer(found: Iterable[Access]) -> defaultdict[Buffer, list[Access]]:
    grouped: defaultdict[Buffer, list[Access]] = defaultdict(list)
    for access in found:
        grouped[access.buffer].append(access)
    return grouped


def map_inside(stmt: Stmt, facts: Facts, change: Callable[[Body, Facts], Body]) -> Stmt:
    """Changes the bodies of a statement, each with what is known in it."""
    if isinstance(stmt, For | While):
        return replace(stmt, body=change(stmt.body, facts.along([stmt])))
    if isinstance(stmt, If):
        orelse = stmt.orelse and change(stmt.orelse, facts.assuming(negate(stmt.condition)))
        return If(stmt.condition, change(stmt.body, facts.assuming(stmt.condition)), orelse)
    return stmt


def among(variables: Collection[Var]) -> Callable[[For], bool]:
    return lambda loop: loop.var in variables


def of_kind(*kinds: str) -> Callable[[For], bool]:
    return lambda loop: loop.kind in kinds


def map_loops(body: Body, facts: Facts, chosen: Callable[[For], bool], change: Callable[[For, Facts], Body]) -> Body:
    """Replaces the chosen loops, innermost first."""

    def visit(stmts: Body, path: Path) -> Body:
        result: list[Stmt] = []
        for stmt in stmts:
            if not any(map(chosen, loops((stmt,)))):
                result.append(stmt)
                continue
            if isinstance(stmt, For | While):
                if (inner := visit(stmt.body, (*path, stmt))) is not stmt.body:
                    stmt = replace(stmt, body=inner)
            elif isinstance(stmt, If):
                yes = visit(stmt.body, (*path, stmt.condition))
                no = stmt.orelse and visit(stmt.orelse, (*path, negate(stmt.condition)))
                stmt = stmt if yes is stmt.body and no is stmt.orelse else If(stmt.condition, yes, no)
            result += change(stmt, facts.along(path)) if isinstance(stmt, For) and chosen(stmt) else (stmt,)
        unchanged = len(result) == len(stmts) and all(new is old for new, old in zip(result, stmts, strict=True))
        return stmts if unchanged else tuple(result)

    return visit(body, ())


def scratch_only_in(loop: Var, body: Body) -> set[Buffer]:
    """The scratch that is declared outside a loop and used nowhere else."""
    rest = transform(body, lambda stmt: () if isinstance(stmt, For) and stmt.var is loop else (stmt,))
    alone = sum(other.var is loop for other in loops(body)) == 1
    return declared(rest) - uses(rest) if alone else set()


def footprint(access: Access, needed: frozenset[object]) -> Path:
    """The part of an access's path that decides which values the `needed` loop variables take."""
    inner = {loop.var for loop in access.loops}
    wanted = set(needed)
    for loop in access.loops[::-1]:
        if loop.var in wanted:
            wanted |= loop.start.free | loop.stop.free
    path: list[For | Expr] = []
    for step in access.path:
        if isinstance(step, For):
            path += [step] * (step.var in wanted)
        elif isinstance(step, Expr):
            path += [part for part in conjuncts(step) if is_static(part) and part.free & inner <= wanted]
    return tuple(path)


def nest(path: Path, body: Body) -> Body:
    """`body` inside copies of the loops and conditions of a path."""
    for step in path[::-1]:
        body = (If(step, body),) if isinstance(step, Expr) else (replace(step, body=body),)
    return body

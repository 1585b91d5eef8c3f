"""From loops over a block's threads to the code that each of them runs."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..analysis.accesses import branches, map_loops
from ..build import all_of, cast, guarded, negate, variable
from ..directives.bind import THREAD_AXES, is_thread, thread_axes
from ..directives.refusal import Refusal
from ..directives.split import strip
from ..facts import Facts, extent_of
from ..nodes import ZERO, Alloc, Body, Buffer, Const, Expr, For, If, Op, Stmt, Var, While
from ..plan import Barrier
from ..target import Target
from ..types import I32, I64
from ..walk import breaks, expressions, is_static, loads, loops, statements, substitute_in, writes
from .collectives import Lanes, across_threads
from .partials import privatise


@dataclass(frozen=True)
class Threads:
    """The threads of a block. `thread` numbers them all, and the other axes are its digits."""

    sizes: dict[str, int]
    variables: dict[str, Var]

    @staticmethod
    def of(body: Body, target: Target) -> Threads:
        sizes = thread_axes(body)
        bound = list(filter(is_thread, loops(body)))
        if sizes["thread"] > target.max_threads:
            raise Refusal(
                f"a block of {sizes['thread']} threads is {sizes['thread'] - target.max_threads} more than "
                f"this device's limit of {target.max_threads}",
                "split the loop, and bind only its inner part to threads",
                bound[-1],
            )
        names = {loop.kind: loop.var.name for loop in bound[::-1]} | {"thread": "thread"}
        return Threads(sizes, {axis: Var(names[axis]) for axis in sizes})

    @property
    def count(self) -> int:
        return self.sizes["thread"]

    @property
    def axes(self) -> frozenset[str]:
        """Those along which there is more than one thread."""
        return frozenset([axis for axis in THREAD_AXES if self.sizes.get(axis, 1) > 1] or ["thread"] * (self.count > 1))

    def covered(self, step: object) -> frozenset[str]:
        """The axes that a step of a path runs over."""
        if not isinstance(step, For) or not is_thread(step):
            return frozenset()
        return self.axes if step.kind == "thread" else self.axes & {step.kind}

    def stride(self, axis: str) -> int:
        stride = 1
        for lower in THREAD_AXES[: THREAD_AXES.index(axis) if axis in THREAD_AXES else 0]:
            stride *= self.sizes.get(lower, 1)
        return stride

    @property
    def ranges(self) -> list[For]:
        return [For(var, ZERO, Const(self.sizes[axis]), ()) for axis, var in self.variables.items()]

    @property
    def ids(self) -> list[tuple[Var, Expr]]:
        thread = self.variables["thread"]
        digits = [(v, thread // self.stride(a) % self.sizes[a]) for a, v in self.variables.items() if v is not thread]
        return [(thread, cast(Op("thread_id", (), I32), I64)), *digits]


def is_collective(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and is_thread(stmt) and not stmt.independent


def fit_threads(body: Body, facts: Facts, threads: Threads, target: Target) -> Body:
    """Gives a loop over more threads than the block has several turns."""
    return map_loops(
        body,
        facts,
        lambda loop: loop.kind == "thread" and (extent_of(loop) or 0) > threads.count,
        lambda loop, here: privatise((strip(loop, here, threads.count, "serial", "thread"),), here, target),
    )


def per_thread(body: Body, threads: Threads, target: Target) -> Body:
    """Thread loops become guards. Every thread reaches every barrier, so guards are cut around those."""
    varying: set[Var | Buffer] = set(threads.variables.values())
    varying |= {b for loop in loops(body) if is_thread(loop) for b in writes(loop.body) if b.scope == "local"}
    varying -= {
        buffer
        for loop in loops(body)
        if is_collective(loop) and threads.covered(loop) == threads.axes
        for buffer in writes(loop.body[-1:])
    }

    def meets(stmt: Stmt) -> bool:
        return any(isinstance(inner, Barrier) or is_collective(inner) for inner in statements([stmt]))

    def convert(stmts: Body, guards: list[Expr], repeated: bool) -> Body:
        result: list[Stmt] = []
        run: Body = ()
        if guards and any(map(meets, stmts)):
            result += [stmt for stmt in stmts if isinstance(stmt, Alloc)]
            stmts = tuple(stmt for stmt in stmts if not isinstance(stmt, Alloc))
        for stmt in stmts:
            if guards and not meets(stmt):
                run += statement(stmt, [], repeated)
            else:
                result += guarded(guards, run) + statement(stmt, guards, repeated)
                run = ()
        return (*result, *guarded(guards, run))

    def statement(stmt: Stmt, guards: list[Expr], repeated: bool) -> Body:
        match stmt:
            case For() if is_thread(stmt):
                var, size = threads.variables[stmt.kind], threads.sizes[stmt.kind]
                inner = substitute_in(stmt.body, {stmt.var: var})
                own = [var < stmt.stop] * ((extent_of(stmt) or 0) < size)
                if is_collective(stmt):
                    lanes = Lanes(threads.variables["thread"], threads.count, threads.stride(stmt.kind), size)
                    return across_threads(inner, guards, own, lanes, target, repeated)
                return convert(inner, guards + own, repeated)
            case If(condition, yes, no) if meets(stmt) and (guards or not condition.free.isdisjoint(varying)):
                setup: Body = ()
                if not is_static(condition):
                    flag, setup = variable("taken", all_of([*guards, condition]))
                    varying.add(flag)
                    condition = flag[()]
                return (
                    setup
                    + convert(yes, [*guards, condition], repeated)
                    + convert(no, [*guards, negate(condition)], repeated)
                )
            case If(condition, yes, no):
                return (If(condition, convert(yes, [], repeated), convert(no, [], repeated)),)
            case For() | While():
                if meets(stmt) and not _uniform(stmt, varying, bool(guards)):
                    raise Refusal(
                        "a loop needs a barrier, but the threads of a block run it different numbers of times",
                        "move the loops that are bound to threads outside it",
                        next(filter(is_thread, loops(body))),
                    )
                return (replace(stmt, body=convert(stmt.body, guards, True)),)
        return (stmt,)

    return convert(body, [], False)


def _uniform(loop: For | While, varying: set[Var | Buffer], guarded: bool) -> bool:
    def exits(body: Body) -> list[Expr]:
        tests = [stmt for stmt in body if isinstance(stmt, If) and breaks((stmt,))]
        return [c for test in tests for c in (test.condition, *(e for _, part in branches(test) for e in exits(part)))]

    deciding = [*expressions(loop), *exits(loop.body)]
    unsafe = breaks(loop.body) or any(load.indices for expr in deciding for load in loads(expr))
    return all(expr.free.isdisjoint(varying) for expr in deciding) and not (guarded and unsafe)

"""`tabulate`: what is dear to work out, and the same in every iteration of a loop, goes into a table beforehand."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ..analysis.accesses import Access, accesses_to, always_evaluated, nest, operand_paths, placed
from ..analysis.classes import needed_for
from ..analysis.dependence import may_meet
from ..build import guarded, unused_name, within
from ..facts import Facts, Path, loops_on
from ..nodes import Alloc, Body, Buffer, Expr, For, Load, Op, Stmt, Store, Var
from ..simplify import holds, remove_dead, renew, without
from ..walk import (
    breaks,
    declared,
    evaluated,
    is_static,
    loops,
    reads,
    replace_expressions,
    replace_statement,
    subexpressions,
    summary,
    writes,
)
from .distribute import largest_extent
from .refusal import Refusal

DEAR = frozenset("pow exp exp2 expm1 log log2 log1p sin cos tan asin acos atan2 tanh erf".split())


@dataclass(frozen=True)
class Repeated:
    """A value at a place in a kernel. If it is a variable, `work` gives it that value."""

    stmt: Stmt
    path: Path
    value: Expr
    work: Body = ()
    spared: frozenset[Var] = frozenset()  # loops that write its tensor, but never what it reads, which is in bounds

    @cached_property
    def free(self) -> set[Var | Buffer]:
        return (reads(self.work) | self.value.free) - declared(self.work) - {loop.var for loop in loops(self.work)}

    @cached_property
    def around(self) -> list[For]:
        """The innermost loops that leave its inputs alone, and run in full over a rectangle."""
        around: list[For] = []
        harmless = is_static(self.value) or bool(self.spared)
        for step in (step for step in self.path[::-1] if not (harmless and isinstance(step, Expr))):
            if not isinstance(step, For) or breaks(step.body) or self.free & declared([step]):
                break
            if self.free & writes([step]) and step.var not in self.spared:
                break
            if step.kind != "serial" or not (is_static(step.start) and is_static(step.stop)):
                break
            if any(step.var in loop.start.free | loop.stop.free for loop in around):
                break
            around.insert(0, step)
        return around

    def table(self, suffix: str, facts: Facts, taken: Collection[str] = ()) -> tuple[Load, Body]:
        """The element that stands for it, and the statements that set that. Axes keep their order in its reads."""
        nodes = (*subexpressions(self.value), *evaluated(self.work))
        read = sorted((x for x in nodes if isinstance(x, Load)), key=lambda load: -len(load.indices))
        indices, around = [index for load in read[:1] for index in load.indices], self.around

        def axis(loop: For) -> int:
            return max((n for n, index in enumerate(indices) if loop.var in index.free), default=-1)

        own = sorted((loop for loop in around if loop.var in self.free), key=axis)
        outside = facts.along(self.path[: self.path.index(around[0])])
        name = unused_name(f"{read[0].buffer.name if read else 'value'}_{suffix}", taken)  # `stage` goes by names
        buffer = Buffer(name, self.value.dtype, tuple(largest_extent(loop, outside) for loop in own))
        cell = buffer[tuple(loop.var - loop.start for loop in own)]
        running = [loop.start < loop.stop for loop in around if loop not in own]
        free = tuple(replace(loop, independent=True, promised=False) for loop in own)
        return cell, (Alloc(buffer), *renew(guarded(running, nest(free, (*self.work, Store(cell, self.value))))))


def tabulate(body: Body, facts: Facts, chosen: Collection[Var]) -> Body:
    before = body
    while found := next((found for _, found in repeated(body, chosen, facts)), None):
        (cell, filling), outer = found.table("table", facts, {b.name for b in declared(body)}), found.around[0]
        if found.work:
            unset = without((outer,), declared(found.work) & found.value.free)
            rest = remove_dead(replace_expressions(unset, {found.value: cell}))
        else:
            rest = replace_statement((outer,), found.stmt, replace_expressions((found.stmt,), {found.value: cell}))
        body = replace_statement(body, outer, (*filling, *rest))
    if body is before:
        raise Refusal(
            "that loop repeats no sum, function such as `exp`, or read of what it updates that can go before it"
        )
    return body


def repeated(body: Body, chosen: Collection[Var], facts: Facts | None = None) -> Iterator[tuple[Var, Repeated]]:
    """What does not change with one of some loops, and can be moved out of it.

    With `facts`, that includes the operands of updates in place, each of which takes a proof.
    """
    for stmt, path in placed(body):
        variables = [loop.var for loop in loops_on(path) if loop.var in chosen]
        sums = list(_sums(stmt, path)) if variables else []
        operands = list(_operands(stmt, path, facts, variables)) if variables and facts else []
        for var in variables:
            values = _dear(stmt.value, var) if isinstance(stmt, Store) else ()
            for found in (*sums, *operands, *(Repeated(stmt, path, value) for value in values)):
                if var not in found.free and any(loop.var is var for loop in found.around):
                    yield var, found


def _operands(stmt: Stmt, path: Path, facts: Facts, variables: list[Var]) -> Iterator[Repeated]:
    """What an update in place reads of its own tensor, outside the part that it changes."""
    if not isinstance(stmt, Store):
        return
    buffer = stmt.target.buffer
    for load in dict.fromkeys(x for x in always_evaluated(stmt.value) if isinstance(x, Load) and x.buffer is buffer):
        plain = load != stmt.target and not load.checked and all(map(is_static, load.indices))
        if not plain or load.free.issuperset(variables):
            continue
        spared = set[Var]()
        for n, loop in reversed([(n, step) for n, step in enumerate(path) if isinstance(step, For)]):
            read, outside = Access(load, False, tuple(loops_on(path[n:])), stmt, 0), facts.along(path[:n])
            changes = (access for access in accesses_to(buffer, (loop,)) if access.write)
            safe = holds(within(load.indices, buffer.shape), outside.along(read.path))
            if not safe or any(may_meet(change, read, outside, writes([loop])) for change in changes):
                break
            spared.add(loop.var)
        yield from [Repeated(stmt, path, load, spared=frozenset(spared))] * bool(spared)


def _dear(value: Expr, var: Var) -> Iterator[Expr]:
    """The largest parts that hold a dear function, and depend on no more than it does."""
    dear = [node for node in subexpressions(value) if isinstance(node, Op) and node.op in DEAR and var not in node.free]
    if any(_variables(node) == _variables(value) for node in dear):
        yield value
    elif dear:
        yield from (x for part, path in operand_paths(value) if is_static(part) or not path for x in _dear(part, var))


def _variables(value: Expr) -> set[Var | Buffer]:
    return {symbol for symbol in value.free if isinstance(symbol, Var) or not symbol.shape}


def _sums(stmt: Stmt, path: Path) -> Iterator[Repeated]:
    """A variable that a loop works out, and that nothing reads until it is complete."""
    if isinstance(stmt, Alloc) and not stmt.buffer.shape and isinstance(loop := path[-1], For):
        if (variable := stmt.buffer) not in writes(summary(loop).loops):
            return
        last = max(n for n, other in enumerate(loop.body) if variable in writes([other]))
        setting = tuple(other for other in loop.body[: last + 1] if other is not stmt)
        work = (stmt, *needed_for(setting, {variable}))
        if writes(work) <= declared(work) and variable not in reads(without(setting, {variable})):
            yield Repeated(stmt, path, variable[()], work)

"""The class of a loop: what kind of dependence its iterations have on each other."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..build import cast, constant
from ..facts import Facts
from ..nodes import Body, Buffer, For, If, Load, Stmt, Store, Var
from ..simplify import remove_dead, without
from ..types import I64
from ..walk import bodies, breaks, declared, expressions, reads, statements, writes
from .accesses import Access, accesses_to, map_loops, placed
from .dependence import Conflict, conflicts
from .reductions import Reduction, Update, reduction_in, tangled

ATOMIC = ("add", "mul", "min", "max", "fmin", "fmax", "bitand", "bitor", "bitxor")


@dataclass
class LoopClass:
    """The buffers that carry a dependence, by what can be done about it."""

    reductions: set[Buffer] = field(default_factory=set)  # every iteration updates the same elements
    scatters: set[Buffer] = field(default_factory=set)  # the updated element varies
    scans: set[Buffer] = field(default_factory=set)  # a reduction whose running value is read
    ties: Conflict | None = None  # of an arg-min that relies on its order
    ordered: Conflict | None = None
    breaks: bool = False

    @property
    def kind(self) -> str:
        if self.ordered or self.breaks:
            return "ordered"
        return "scan" if self.scans else "scatter" if self.scatters else "reduction" if self.reductions else "parallel"

    @property
    def why(self) -> str:
        if self.breaks:
            return "it has a `break`"
        if self.ordered:
            return str(self.ordered)
        kinds = {"keeps a running": self.scans, "scatters into": self.scatters, "reduces into": self.reductions}
        parts = [f"{verb} {', '.join(sorted(b.name for b in buffers))}" for verb, buffers in kinds.items() if buffers]
        return "it " + " and ".join(parts) if parts else "no iteration touches what another writes"


class Reductions(NamedTuple):
    """How a body writes a buffer. There are no `members` unless all its writes are reductions of one sort."""

    members: list[Reduction]
    statements: list[Stmt]  # of each member
    read: bool  # by other statements

    @property
    def alone(self) -> bool:
        """Whether the body does nothing else with the buffer."""
        return bool(self.members) and not self.read

    @property
    def cells(self) -> list[Load]:
        return [cell for reduction in self.members for cell in reduction.cells]


def reductions_of(body: Body, buffer: Buffer) -> Reductions:
    members: list[Reduction] = []
    stmts: list[Stmt] = []
    read = False
    pending = list(body[::-1])
    while pending:
        stmt = pending.pop()
        reduction = reduction_in(stmt) if isinstance(stmt, If) or writes([stmt]) == {buffer} else None
        if reduction and any(cell.buffer is buffer for cell in reduction.cells):
            members.append(reduction)
            stmts.append(stmt)
        elif isinstance(stmt, Store) and stmt.target.buffer is buffer:
            return Reductions([], [], read)
        else:
            read |= any(buffer in expr.free for expr in expressions(stmt))
            pending += [inner for part in bodies(stmt) for inner in part][::-1]
    sorts = {(r.op, *(cell.buffer for cell in r.cells)) for r in members}
    alike = len(sorts) == 1 and not tangled(members)
    return Reductions(members, stmts, read) if alike else Reductions([], [], read)


def commutes(body: Body, buffer: Buffer) -> bool:
    """Whether the body's accesses to a buffer give the same result in any order."""
    found = reductions_of(body, buffer)
    if not found.alone or found.members[0].in_order:
        return False
    return all(reductions_of(body, cell.buffer).alone for cell in found.members[0].cells[1:])


def classify(loop: For, facts: Facts) -> LoopClass:
    result = LoopClass(breaks=breaks(loop.body))
    if loop.independent or result.breaks:
        return result
    changing: set[Var | Buffer] = {loop.var, *writes(loop.body)}
    doubtful = []
    for conflict in conflicts(loop, facts):
        buffer = conflict.first.buffer
        found = reductions_of(loop.body, buffer)
        steady = bool(found.members) and _steady(loop.body, found.cells, changing)
        if found.alone and all(reductions_of(loop.body, cell.buffer).alone for cell in found.cells):
            if steady:
                result.reductions.update(cell.buffer for cell in found.cells)
                result.ties = conflict if _ties(found.members[0], loop) else result.ties
                continue
            if found.members[0].op in ATOMIC and buffer.dtype.bits >= 32:
                result.scatters.add(buffer)
                continue
        elif steady and isinstance(found.members[0], Update) and _one_cell(loop.body, buffer):
            result.scans.add(buffer)
        doubtful.append(conflict)
    for conflict in doubtful:
        buffer = conflict.first.buffer
        if not (totals_only(loop.body, result.scans) if buffer in result.scans else _appends(loop, buffer, result)):
            result.ordered = conflict
            break
    return result


def _ties(reduction: Reduction, loop: For) -> bool:
    return reduction.in_order or (len(reduction.cells) > 2 and loop.var not in list(reduction.operands)[1].free)


def _steady(body: Body, cells: list[Load], changing: set[Var | Buffer]) -> bool:
    """Whether every iteration goes through the same elements, chosen by inner loops of fixed bounds."""
    needed = {symbol for cell in cells for index in cell.indices for symbol in index.free}
    for stmt in reversed(list(statements(body))):
        if isinstance(stmt, For) and stmt.var in needed:
            needed |= stmt.start.free | stmt.stop.free
            if any(isinstance(symbol, Buffer) for symbol in stmt.start.free | stmt.stop.free):
                return False
    return needed.isdisjoint(changing) and not any(cell.checked for cell in cells)


def _one_cell(body: Body, buffer: Buffer) -> bool:
    found = accesses_to(buffer, body)
    return all(a.load == found[0].load and a.load.free.isdisjoint(loop.var for loop in a.loops) for a in found)


def needed_for(body: Body, wanted: set[Buffer]) -> Body:
    """A loop's body cut down to what gives some buffers their values, in this iteration or a later one."""
    others = writes(body) - declared(body) - wanted
    cut = remove_dead(without(body, others))
    return needed_for(body, wanted | more) if (more := others & reads(cut)) else cut


def totals_only(body: Body, carries: set[Buffer]) -> Body | None:
    """The body cut down to its updates of `carries`, unless they depend on what the loop writes."""
    cut = needed_for(body, carries)
    alone = all(reductions_of(cut, carry).alone for carry in carries)
    return cut if alone and writes(cut) - declared(cut) <= carries else None


def _appends(loop: For, buffer: Buffer, result: LoopClass) -> bool:
    """Whether a buffer is only written at a running count, which steps up beside each write."""
    found = accesses_to(buffer, loop.body)
    return any(
        len({id(access.path[-1]) if access.path else 0 for access in found}) == 1 and _counts(loop.body, counter, found)
        for counter in result.scans
    )


def _counts(body: Body, counter: Buffer, found: list[Access]) -> bool:
    updates, stmts, _ = reductions_of(body, counter)
    if len(updates) != 1 or updates[0].op != "add" or counter.dtype.bits < 32 or counter.dtype.is_float:
        return False
    update, order = updates[0], {id(s): (n, path) for n, (s, path) in enumerate(placed(body))}
    position, path = order[id(stmts[0])]
    step = update.operands[0]
    step = step.operands[0] if step.operands and not step.free else step
    return (
        (constant(step) or 0) > 0
        and all(access.write and access.path == path for access in found)
        and len({order[id(access.stmt)][0] < position for access in found}) == 1
        and any(
            all(x == cast(update.cells[0], I64) for x in column)
            for column in zip(*(a.load.indices for a in found), strict=True)
        )
    )


def is_independent(loop: For, facts: Facts) -> bool:
    return loop.independent or not (breaks(loop.body) or any(conflicts(loop, facts)))


def mark_independent(body: Body, facts: Facts) -> Body:
    """Records which loops are independent, so that the directives can carry the fact along."""
    return map_loops(
        body,
        facts,
        lambda loop: not loop.independent,
        lambda loop, at: (replace(loop, independent=is_independent(loop, at)),),
    )

"""Trying directives that rearrange a kernel's loops, and keeping those that have the wanted effect."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from ..analysis.accesses import placed
from ..analysis.classes import mark_independent
from ..build import product
from ..directives.apply import Scheduling
from ..directives.bind import is_block, is_thread
from ..directives.tabulate import Repeated
from ..errors import CompileError
from ..facts import loops_on
from ..nodes import Buffer, For, Stmt, Var, tensors_of
from ..schedule import Directive
from ..walk import declared, loops
from .estimates import Estimates
from .matrix_rows import MatrixRows
from .nest import Nest, chain
from .script import Option, Script

MOST_REWRITES = 200
LARGEST_EXPANDED = 256 << 20  # bytes


def bound_by_hand(stmt: Stmt) -> bool:
    return any(is_block(loop) or is_thread(loop) for loop in loops([stmt]))


def fused(nested: list[For], script: Script) -> None:
    script.fuse([loop.var for loop in nested])


def distributed(chosen: Iterable[Var], script: Script) -> None:
    for var in chosen:
        script.add("distribute", var)


@dataclass(frozen=True)
class Move:
    directive: str
    arguments: tuple[Var | Buffer | int, ...]
    frees: int = 0  # it must leave an independent loop among this many outermost ones of a nest that it changes
    grows: bool = False  # it may turn a loop's variables into arrays
    write: Option | None = field(default=None, compare=False)  # where it takes more than that one directive
    unorders: bool = False  # what becomes of its loop must need no order


@dataclass
class Arrangement:
    state: Scheduling
    sizes: Estimates
    directives: list[Directive] = field(default_factory=list)
    outside: set[Var] = field(default_factory=set)  # ordered loops that were put outside a band on purpose

    def attempt(self, move: Move) -> bool:
        """Applies a directive if it is accepted, needs little new memory and has the wanted effect."""
        script, trial = Script.about(self.state.body), replace(self.state)
        (move.write or (lambda script: script.add(move.directive, *move.arguments)))(script)
        try:
            for directive in script.directives:
                trial.apply(directive)
        except CompileError:
            return False
        trial.body = mark_independent(trial.body, trial.facts)
        known = {loop.var for loop in loops(self.state.body)}
        changed = [
            loop for loop in loops(trial.body) if loop.span and (loop.var not in known or loop.var is move.arguments[0])
        ]
        if move.frees and not any(x.independent for loop in changed for x in chain(loop)[: move.frees]):
            return False
        heirs = (x for x in changed if any(y.var is move.arguments[0] for y in loops([x])))
        if move.unorders and (heir := next(heirs, None)) and replace(self, state=trial).kind(heir) == "ordered":
            return False
        grown = [buffer for buffer in declared(trial.body) - declared(self.state.body) if buffer.shape]
        if grown and not (move.grows and all(map(self._affordable, grown))):
            return False
        if grown and move.directive == "distribute" and self._orders(changed, trial, move.arguments[0]):
            return False
        self.state = trial
        self.directives += script.directives
        self.sizes.trips.clear()
        self.sizes.note(trial.body)
        return True

    def _orders(self, copies: list[For], trial: Scheduling, old: object) -> bool:
        """Whether a loop that needed no order has a copy that does, now that its variables are arrays."""
        free = all(self.kind(loop) != "ordered" for loop in loops(self.state.body) if loop.var is old)
        return free and any(replace(self, state=trial).kind(loop) == "ordered" for loop in copies)

    def _affordable(self, buffer: Buffer) -> bool:
        """Whether an array of what were a loop's own variables is no larger than an argument, or surely small."""
        count, exact = self.sizes.value(product(buffer.shape)), self.sizes.exact(product(buffer.shape))
        if exact is not None and exact * buffer.dtype.bytes <= LARGEST_EXPANDED:
            return True
        bounded = (self.sizes.growth(buffer) <= self.sizes.growth(x) for x in tensors_of(self.state.kernel.params))
        return count is not None and count <= self.largest_tensor and any(bounded)

    @property
    def largest_tensor(self) -> int:
        """How many elements the largest argument has."""
        return max(map(self.sizes.count, tensors_of(self.state.kernel.params)), default=0)

    def arrange(self, *phases: Callable[[], Iterator[Move]]) -> None:
        """Makes the moves of each phase in turn, until none is left that helps."""
        tried: set[Move] = set()
        for moves in phases:
            while len(self.directives) < MOST_REWRITES:
                for move in (move for move in moves() if move not in tried):
                    tried.add(move)
                    if self.attempt(move):
                        break
                else:
                    break

    def free_loops(self) -> Iterator[tuple[For, list[For]]]:
        """The loops that nobody has scheduled, each with those around it."""
        free = False
        for loop, path in placed(self.state.body):
            if isinstance(loop, For):
                around = loops_on(path)
                free = free if around else not bound_by_hand(loop) and not self.takes_a_unit(loop)
                if free and loop.kind == "serial":
                    yield loop, around

    def repeats(self, found: Repeated) -> int:
        """How often each element of its table would be read. Inside an independent loop, each thread would fill one."""
        around = found.around
        if any(loop.independent and loop not in around for loop in loops_on(found.path)):
            return 1
        return self.sizes.runs(loop for loop in around if loop.var not in found.free)

    def takes_a_unit(self, outermost: For) -> bool:
        found = MatrixRows.of(Nest.of(outermost, self.state.facts, self.sizes), self.state.target)
        return bool(found and any(found.options()))

    def kind(self, loop: For) -> str:
        return Nest([], self.state.body, self.state.facts, self.sizes).loop_class(loop).kind


class Moves:
    """A family of moves, each a method that proposes them for the kernel as it now stands."""

    def __init__(self, arranged: Arrangement) -> None:
        self.arranged, self.sizes = arranged, arranged.sizes
        self.target, self.facts = arranged.state.target, arranged.state.facts

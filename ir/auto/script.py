"""Writing directives about loops, without spelling out their names."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import ceil

from ..build import unused_name
from ..limits import LARGEST_FACTOR
from ..nodes import Body, Buffer, Var
from ..schedule import Argument, Directive, Name
from ..walk import loops, uses


@dataclass
class Script:
    """Keeps track of which loops exist, so that each directive names just one."""

    alive: list[Var]
    taken: set[str]
    directives: list[Directive] = field(default_factory=list)

    @staticmethod
    def about(body: Body) -> "Script":
        alive = list(dict.fromkeys(loop.var for loop in loops(body)))
        return Script(alive, {symbol.name for symbol in (*alive, *uses(body))})

    def add(self, directive: str, *arguments: Var | Buffer | str | int, results: Iterable[str] = ()) -> None:
        self.directives.append(Directive(directive, tuple(map(self._argument, arguments)), tuple(results)))

    def _argument(self, value: Var | Buffer | str | int) -> Argument:
        if isinstance(value, Var):
            namesakes = [var for var in self.alive if var.name == value.name]
            return Name(value.name, namesakes.index(value) if len(namesakes) > 1 else None)
        return Name(value.name) if isinstance(value, Buffer) else Name(value) if isinstance(value, str) else value

    def _fresh(self, stem: str) -> str:
        name = unused_name(stem, self.taken)
        self.taken.add(name)
        return name

    def _replace(self, old: Iterable[Var], new: Iterable[Var]) -> None:
        self.alive = [var for var in self.alive if var not in set(old)] + list(new)

    def split(self, loop: Var, outer: str = "b", **parts: int) -> dict[str, Var]:
        """Splits into the named parts, outermost first. Those of extent 1 are left out."""
        parts = {suffix: extent for suffix, extent in parts.items() if extent > 1}
        if not parts:
            return {outer: loop}
        made = {suffix: Var(self._fresh(f"{loop.name}_{suffix}")) for suffix in (outer, *parts)}
        self.add("split", loop, *parts.values(), results=(var.name for var in made.values()))
        self._replace([loop], made.values())
        return made

    def chunks(self, loop: Var, trips: int, count: int) -> Var:
        """Cuts a long loop into about `count` runs, and gives the loop over those."""
        return self.split(loop, r=min(ceil(trips / count), LARGEST_FACTOR))["b"]

    def mark(self, loop: Var | None, kind: str) -> None:
        """Gives a loop a kind, if there is one."""
        if loop is not None and kind in ("unroll", "vectorize"):
            self.add(kind, loop)
        elif loop is not None:
            self.add("bind", loop, kind)

    def fuse(self, chain: list[Var]) -> Var:
        if len(chain) == 1:
            return chain[0]
        fused = Var(self._fresh("_".join(var.name for var in chain)))
        self.add("fuse", *chain, results=[fused.name])
        self._replace(chain, [fused])
        return fused

    def unfuse(self, loop: Var) -> None:
        made = [Var(self._fresh(f"{loop.name}_{suffix}")) for suffix in ("row", "column")]
        self.add("unfuse", loop, results=(var.name for var in made))
        self._replace([loop], made)

    def distribute(self, loop: Var, statements: int) -> list[Var]:
        """A copy of an innermost loop for each of its statements."""
        if statements == 1:
            return [loop]
        self.add("distribute", loop)
        self._replace([loop], copies := [Var(loop.name) for _ in range(statements)])
        return copies

    def reorder(self, order: list[Var]) -> None:
        if len(order) > 1:
            self.add("reorder", *order)

    def bind_blocks(self, order: list[Var]) -> None:
        for n, var in enumerate(order):
            self.add("bind", var, f"block.{'xyz'[min(len(order) - 1 - n, 2)]}")

    def stage(self, tensor: Buffer | str, at: Var, scope: str, *along: Var, named: bool = False) -> str:
        name = self._fresh(f"{tensor if isinstance(tensor, str) else tensor.name}_{scope}") if named else ""
        self.add("stage", tensor, at, scope, *along, results=[name] * named)
        return name


Option = Callable[[Script], None]  # writes one way of scheduling a nest

"""Schedules as data: what people, the automatic scheduler and the tuner all produce."""

from dataclasses import dataclass, field

from .errors import Span
from .target import Target


@dataclass(frozen=True)
class Name:
    """A loop, a tensor or a word such as `shared` or `block.x`. `y[1]` has `index` 1."""

    text: str
    index: int | None = None

    def __str__(self) -> str:
        return self.text if self.index is None else f"{self.text}[{self.index}]"


@dataclass(frozen=True)
class Tune:
    """The tuner's choices for one integer, the first being the default."""

    choices: tuple[int, ...]

    def __str__(self) -> str:
        return f"tune({', '.join(map(str, self.choices))})"


Argument = Name | int | Tune | tuple[int | Tune, ...]


@dataclass(frozen=True)
class Directive:
    """`results = name(arguments)`."""

    name: str
    arguments: tuple[Argument, ...]
    results: tuple[str, ...] = ()
    span: Span | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        shown = (f"[{', '.join(map(str, a))}]" if isinstance(a, tuple) else str(a) for a in self.arguments)
        call = f"{self.name}({', '.join(shown)})"
        return f"{', '.join(self.results)} = {call}" if self.results else call


Directives = tuple[Directive, ...]


@dataclass(frozen=True)
class Schedule:
    name: str
    kernel: str
    on: str | None
    directives: Directives
    span: Span | None = field(default=None, repr=False, compare=False)

    def fits(self, target: Target) -> bool:
        return self.on in (None, target.kind, target.language, target.arch)

    def __str__(self) -> str:
        head = f"schedule {self.name} for {self.kernel}{f' on {self.on}' if self.on else ''}:"
        return "\n    ".join([head, *map(str, self.directives or ["pass"])]) + "\n"

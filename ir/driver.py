"""The way from a typed kernel to a plan."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from .nodes import Kernel
from .plan import Plan
from .schedule import Directive
from .target import Target

Directives = tuple[Directive, ...]


@dataclass(frozen=True)
class Sizes:
    """What is known of a kernel's sizes, by name. Those not `fixed` stay symbolic."""

    fixed: Mapping[str, int] = field(default_factory=dict)
    multiples: Mapping[str, int] = field(default_factory=dict)  # promised divisors, which the plan requires
    hints: Mapping[str, int] = field(default_factory=dict)  # typical values, which only steer the scheduler


@dataclass(frozen=True)
class Compiled:
    directives: Directives
    scheduled: Kernel
    plan: Plan
    warnings: tuple[str, ...]


def prove(kernel: Kernel) -> Kernel:
    """Proves bounds and checks in-place annotations, for every size. The rest takes a proved kernel."""
    raise NotImplementedError


def schedule(kernel: Kernel, directives: Directives) -> Kernel:
    """Applies directives for every size and no particular target, or refuses one."""
    raise NotImplementedError


def build(kernel: Kernel, target: Target, sizes: Sizes, directives: Directives | None) -> Compiled:
    """Schedules (automatically, without `directives`) and lowers. `tune(...)` takes its default."""
    raise NotImplementedError


def candidates(kernel: Kernel, target: Target, sizes: Sizes) -> Iterator[Directives]:
    """The automatic scheduler's proposals, the most promising first. `build` may refuse some."""
    raise NotImplementedError


def classify(kernel: Kernel) -> list["LoopReport"]:
    """Each loop of a proved kernel, in the order written."""
    raise NotImplementedError


@dataclass(frozen=True)
class LoopReport:
    name: str
    depth: int
    line: int
    column: int
    kind: str  # parallel, reduction, scan, scatter or ordered
    why: str

"""What the register tiles of CPUs and GPUs have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from ..analysis.classes import reductions_of
from ..analysis.reductions import Update
from ..nodes import Body, Buffer, For, Var
from ..walk import by_name
from .nest import Nest
from .references import Reference
from .script import Script

LONGEST_UNROLLED = 16  # iterations of one inner loop
LONGEST_WINDOW = 40  # of one whose accesses overlap those of the next point
MOST_UNROLLED = 64  # iterations of all of them


def unrollable(nest: Nest) -> list[For]:
    """The innermost of the hottest loops that are short enough to unroll, innermost first."""
    found: list[For] = []
    for loop in (loop for loop in nest.hot[::-1] if loop.kind != "unroll"):
        extent = nest.exact(loop)
        slides = any(loop.var in steps and len(steps) > 1 for ref in nest.references for steps, *_ in ref.axes)
        if (
            not nest.regular
            or extent is None
            or extent > (LONGEST_WINDOW if slides else LONGEST_UNROLLED)
            or prod(map(nest.trips, [*found, loop])) > MOST_UNROLLED
        ):
            break
        found.append(loop)
    return found


@dataclass(frozen=True)
class Inner:
    """A way to run a nest's inner loops: some are unrolled, and the last of the others is the long one."""

    nest: Nest
    unrolled: Mapping[Var, int]
    long: For | None

    @staticmethod
    def of(nest: Nest, depth: int) -> "Inner":
        chosen = [
            *unrollable(nest)[:depth],
            *(loop for loop in nest.inner.values() if loop.kind == "unroll" or not loop.span),
        ]
        unrolled = {loop.var: nest.trips(loop) for loop in chosen}
        return Inner(nest, unrolled, next((loop for loop in nest.hot[::-1] if loop.var not in unrolled), None))

    @cached_property
    def rolled(self) -> list[For]:
        return [loop for loop in self.nest.hot if loop.var not in self.unrolled]

    def repeats(self, ref: Reference) -> int:
        """How often a tile makes an access, given that those that do not move are hoisted."""
        rolled = [var for var in ref.loops if var not in self.unrolled]
        while rolled and not ref.strides[rolled[-1]]:
            rolled.pop()
        return prod(map(self.nest.trips, rolled))

    def streams(self, ref: Reference) -> bool:
        return self.long is not None and bool(ref.strides.get(self.long.var))

    def unroll(self, script: Script) -> None:
        for var in self.unrolled:
            if (loop := self.nest.inner[var]).kind == "serial" and loop.span:
                script.add("unroll", var)


def arithmetic(nest: Nest, tile: Mapping[Var, int]) -> float:
    return sum(cost * prod(tile[var] for var in used) for used, cost in nest.operations)


def align_stores(nest: Nest, lane: Var, script: Script) -> None:
    """Starts the lanes' loop where a row of the result starts, if it is only a few elements into it."""
    stores = [ref for ref in nest.references if ref.written and ref.affine and ref.strides[lane] == 1]
    early = stores[0].shift % gcd(stores[0].alignment, 16) if stores else 0
    if 0 < early * 16 <= nest.trips(lane) and all(loop.kind == "serial" for loop in nest.band):
        script.add("pad", lane, early)


def border_share(nest: Nest, tile: Mapping[Var, int]) -> float:
    """The share of tiles in which a guard may be false."""
    return 1 - prod(max(0.0, 1 - 2 * max(tile[var], 2) / nest.trips(var)) for var in nest.bordered)


def accumulated(nest: Nest) -> list[Buffer]:
    """The tensors that inner loops write again and again, at places that only the band and short loops choose."""
    found: dict[Buffer, tuple[bool, bool]] = {}
    walks: dict[Buffer, list[int]] = {}  # parts that move apart would have no small copy
    for ref in (ref for ref in nest.references if ref.written):
        walk = [ref.strides[loop.var] for loop in nest.band]
        moving = prod(nest.trips(var) for var in ref.loops if ref.strides[var])
        fixed = all(nest.exact(nest.inner[var]) for var in ref.loops if ref.strides[var])
        repeated, small = found.get(ref.buffer, (False, True))
        found[ref.buffer] = (
            repeated or any(not ref.strides[var] for var in ref.loops),
            small and ref.affine and fixed and moving <= MOST_UNROLLED and walks.setdefault(ref.buffer, walk) == walk,
        )
    chosen = [buffer for buffer, (repeated, small) in found.items() if repeated and small]
    apart = all(loop.independent for loop in nest.band)
    return [buffer for buffer in chosen if apart or _only_updated(nest.body, buffer)]


def _only_updated(body: Body, buffer: Buffer) -> bool:
    """Whether a copy of it can start from the identity, and be merged at the end."""
    return any(isinstance(member, Update) for member in reductions_of(body, buffer).members)


def partial_sums(nest: Nest, loop: For) -> list[Buffer]:
    """What a loop reduces into, if it can be cut into parts that run apart."""
    found = nest.loop_class(loop) if nest.regular and loop.kind == "serial" else None
    if (
        found is None
        or found.kind != "reduction"
        or any(not e.free.isdisjoint(x.var for x in nest.band) for e in (loop.start, loop.stop))
    ):
        return []
    return by_name(found.reductions) if all(_only_updated(loop.body, b) for b in found.reductions) else []

"""Lanes along the inner loops: each point of the band is a row, which threads or vectors sweep together."""

from dataclasses import dataclass

from ..analysis.classes import LoopClass
from ..nodes import Body, For
from ..target import Target
from ..walk import bodies, expressions, is_static
from .nest import Nest, chain


@dataclass(frozen=True)
class Sweep:
    """Nested loops that the lanes run over as one."""

    loops: list[For]
    found: LoopClass
    trips: int
    dense: bool = True  # its memory runs on from each loop to the next


def sweeps(nest: Nest, body: Body, lanes: float) -> list[Sweep]:
    """In each inner nest, the loop that suits so many lanes best, among those that need not run in order."""
    found: list[Sweep] = []
    for stmt in body:
        deeper = [sweep for part in bodies(stmt) for sweep in sweeps(nest, part, lanes)]
        if (
            not isinstance(stmt, For)
            or stmt.kind not in ("serial", "parallel")
            or not stmt.span
            or nest.trips(stmt) < 2
        ):
            found += deeper
            continue
        own = Sweep([stmt], nest.loop_class(stmt), nest.trips(stmt))
        if own.found.kind == "ordered":
            found += deeper
        elif len(deeper) == 1 and (joined := _joined(nest, stmt, own.found, deeper[0])):
            found.append(joined)
        elif deeper and all(_rank(nest, sweep, lanes) < _rank(nest, own, lanes) for sweep in deeper):
            found += deeper
        else:
            found.append(own)
    return found


def _rank(nest: Nest, sweep: Sweep, lanes: float) -> float:
    """Grows with wasted memory traffic, idle lanes, and the share of a reduction that is spent combining."""
    traffic = nest.lane_cost(sweep.loops[-1].var) + sum(map(nest.traffic, nest.references)) + 1
    return traffic * max(1, lanes / sweep.trips) * (1 + 16 / sweep.trips * bool(sweep.found.reductions))


def _joined(nest: Nest, outer: For, own: LoopClass, inner: Sweep) -> Sweep | None:
    """One sweep for two nested loops that do the same thing, unless the inner one is enough for the lanes."""
    first = inner.loops[0]
    if chain(outer)[1:2] != [first] or (inner.trips >= 2048 and nest.points >= 2048):
        return None
    extent = nest.exact(first)
    alike = own.kind == inner.found.kind and (own.reductions, own.scatters, own.scans) == (
        inner.found.reductions,
        inner.found.scatters,
        inner.found.scans,
    )
    regular = all(is_static(end) and outer.var not in end.free for end in expressions(first))
    moving = [ref for ref in nest.references if first.var in ref.strides and ref.affine]
    dense = all(ref.strides[outer.var] == ref.strides[first.var] * (extent or nest.trips(first)) for ref in moving)
    if not (alike and regular and (dense or own.kind == "parallel" or (nest.points < 2048 and inner.trips >= 32))):
        return None
    return Sweep([outer, *inner.loops], own, nest.trips(outer) * inner.trips, dense and inner.dense)


def can_split(loop: For, target: Target) -> bool:
    """Splitting a loop whose bounds come from data needs 64 bits."""
    return target.language != "glsl" or "shaderInt64" in target.features or all(map(is_static, expressions(loop)))


class Rows:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target = nest, target
        lanes = max(32, target.units * 128 / nest.points) if target.kind == "gpu" else 32
        self.sweeps = [sweep for sweep in sweeps(nest, nest.body, lanes) if can_split(sweep.loops[0], target)]
        self.longest = max((sweep.trips for sweep in self.sweeps), default=1)
        self.variables = {sweep.loops[-1].var for sweep in self.sweeps}

    @property
    def cost(self) -> float:
        """As `Nest.lane_cost`."""
        return sum(map(self.nest.lane_cost, self.variables))

    def outermost(self, sweep: Sweep) -> bool:
        """Whether a sweep can be shared among blocks without making the loops around it the host's."""
        return any(sweep.loops[0] is inner for stmt in self.nest.body for inner in chain(stmt)[:1]) and all(
            is_static(end) and end.free.isdisjoint(x.var for x in self.nest.band) for end in expressions(sweep.loops[0])
        )

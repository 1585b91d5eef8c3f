"""Choosing, for each nest of a kernel, between tiles, rows and a loop on the host."""

from collections.abc import Iterator
from itertools import count, islice

from ..analysis.accesses import branches
from ..directives.apply import Scheduling
from ..facts import Facts
from ..nodes import Body, For, Kernel, Stmt, While
from ..schedule import Directive
from ..specialise import Sizes
from ..target import Target
from ..walk import loops, writes
from .arrange import Arrangement, bound_by_hand
from .cpu_rows import CpuRows
from .cpu_tiles import CpuTiles
from .gpu_rows import GpuRows
from .gpu_tiles import GpuTiles
from .matrix_tiles import MatrixTiles
from .nest import Estimates, Nest
from .script import Option, Script

WORTH_A_LAUNCH = {"gpu": 20_000, "cpu": 150_000}  # statements
MOST_PROPOSALS = 400


def proposals(kernel: Kernel, target: Target, sizes: Sizes) -> Iterator[tuple[Directive, ...]]:
    """The first takes the best guess for every nest, the second the next best, and so on."""
    arranged = Arrangement(Scheduling(kernel, target), Estimates(kernel, sizes))
    arranged.arrange()
    body = arranged.state.body
    nests = [
        nest
        for nest in _nests(body, arranged.state.facts, arranged.sizes, target)
        if writes(nest.body).isdisjoint(arranged.fused)
    ]
    streams = [_with_matrix_units(arranged.as_fused(nest), target, kernel.fast_math) for nest in nests]
    best: list[Option] = []
    seen: set[tuple[Directive, ...]] = set()
    for turn in count():
        drawn = [next(stream, None) for stream in streams]
        if turn >= MOST_PROPOSALS or (turn and not any(drawn)):
            return
        best = best or [option or (lambda _: None) for option in drawn]
        script = Script.about(body)
        for option, first in zip(drawn, best, strict=True):
            (option or first)(script)
        if (directives := (*arranged.directives, *script.directives)) not in seen:
            seen.add(directives)
            yield directives


def plain(kernel: Kernel, sizes: Sizes, target: Target) -> tuple[Directive, ...]:
    """Only spreads the outer independent loops over the device."""
    script = Script.about(kernel.body)
    for nest in _nests(kernel.body, Facts.of(kernel), Estimates(kernel, sizes), target):
        for loop in nest.band:
            script.add("parallel", loop.var)
    return tuple(script.directives)


def _nests(body: Body, facts: Facts, sizes: Estimates, target: Target) -> Iterator[Nest]:
    for stmt in body:
        if bound_by_hand(stmt) or not any(loop.span for loop in loops([stmt])):
            continue
        nest = Nest.of(stmt, facts, sizes) if isinstance(stmt, For | While) else None
        if nest and (nest.band or not _on_host(stmt, nest, target)):
            yield nest
        else:
            for step, inner in branches(stmt):
                yield from _nests(inner, facts.along([step]), sizes, target)


def _on_host(stmt: Stmt, nest: Nest, target: Target) -> bool:
    """Whether a loop runs in order around enough parallel work to launch it anew each time."""
    ((_, body),) = branches(stmt)
    if isinstance(stmt, For) and nest.loop_class(stmt).kind != "ordered" and nest.trips(stmt) >= 16:
        return False
    return nest.sizes.work(body) >= WORTH_A_LAUNCH[target.kind]


def _with_matrix_units(nest: Nest, target: Target, finite: bool) -> Iterator[Option]:
    others, matrix = _options(nest, target), MatrixTiles.of(nest, target, finite)
    for turn, option in enumerate(islice(matrix.options(), 60) if matrix else ()):
        yield option
        yield from islice(others, turn % 12 == 1)
    yield from others


def _options(nest: Nest, target: Target) -> Iterator[Option]:
    rows = (CpuRows if target.kind == "cpu" else GpuRows)(nest, target)
    if not nest.band:
        yield from rows.options()
        return
    tiles = (CpuTiles if target.kind == "cpu" else GpuTiles)(nest, target).options()
    if not rows.sweeps or nest.fused or rows.longest < 4:
        yield from tiles
        return
    traffic = nest.bytes
    reused = (
        nest.points * nest.sizes.work(tuple(nest.hot[:1])) * 4 >= 6 * traffic
        and nest.points >= 64
        and len(rows.sweeps) == 1
    )
    few = nest.points < (target.units * 2 if target.kind == "cpu" else 64) and rows.longest > nest.points
    across = nest.lane_cost(nest.axes[0].var) + traffic * (not nest.regular)
    sweeping = few or (
        not reused and rows.longest >= 12 and rows.cost + traffic * max(0, 16 / rows.longest - 1) < across
    )
    first, second = (rows.options(), tiles) if sweeping else (tiles, rows.options())
    for turn, option in enumerate(first):
        yield option
        if turn % 6 == 2 and (other := next(second, None)):
            yield other
    yield from second

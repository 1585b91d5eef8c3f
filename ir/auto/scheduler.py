"""Choosing, for each nest of a kernel, between tiles, rows and a loop on the host."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from math import prod

from ..analysis.accesses import branches
from ..directives.apply import Scheduling
from ..facts import Facts
from ..nodes import Body, For, Kernel, Stmt, While
from ..schedule import Directive
from ..specialise import Sizes, assuming
from ..target import Target
from ..walk import loops, writes
from .arrange import Arrangement, bound_by_hand
from .bands import Bands
from .cpu_chunks import CpuChunks
from .cpu_rows import CpuRows
from .cpu_steps import CpuSteps
from .cpu_tiles import CpuTiles, lane_of
from .estimates import Estimates
from .fusion import Fusion
from .gpu_model import LAUNCH, MEMORY_RATE
from .gpu_rows import GpuRows
from .gpu_steps import GpuSteps
from .gpu_tiles import GpuTiles
from .inputs import Inputs
from .matrix_moves import MatrixMoves
from .matrix_rows import MatrixRows
from .matrix_tiles import MatrixTiles
from .nest import Nest
from .ordered import Ordered, launches, worth_a_launch
from .results import Results
from .rows import Rows
from .script import Option, Script
from .tiles import partial_sums

SMALL = 1 << 22  # statements that take a GPU less time than a launch
SHORT_ROW = 256  # bytes that a thread reads as well by itself
MOST_PROPOSALS = 400


def proposals(kernel: Kernel, target: Target, sizes: Sizes) -> Iterator[tuple[Directive, ...]]:
    """The first takes the best guess for every nest, the second the next best, and so on."""
    arranged = _arranged(kernel, target, sizes)
    fusion = Fusion(arranged)
    fusion.choose()
    arranged.arrange(Bands(arranged).portions)
    body = arranged.state.body
    nests = [
        nest
        for nest in _nests(body, arranged.state.facts, arranged.sizes, target)
        if writes(nest.body).isdisjoint(fusion.fused)
    ]
    streams = [_with_matrix_units(fusion.as_fused(nest), target, kernel.fast_math) for nest in nests]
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


def _arranged(kernel: Kernel, target: Target, sizes: Sizes) -> Arrangement:
    arranged = Arrangement(Scheduling(kernel, target), Estimates(kernel, sizes))
    inputs, results = Inputs(arranged), Results(arranged)
    bands, ordered, matrices = Bands(arranged), Ordered(arranged), MatrixMoves(arranged)
    arranged.arrange(inputs.lookups, inputs.flattenings)
    arranged.state.kernel = assuming(arranged.state.kernel, sizes)  # `cap` must know that a row is not empty
    arranged.arrange(inputs.paddings)
    arranged.state = replace(arranged.state, kernel=replace(arranged.state.kernel, requires=kernel.requires))
    arranged.arrange(
        inputs.preludes,
        inputs.tables,
        ordered.inspections,
        results.gatherings,
        results.crossings,
        results.fluxes,
        ordered.panels,
        bands.moves,
        matrices.packings,
        matrices.isolations,
        bands.mergers,
        bands.divisions,
        ordered.relays,
        ordered.updates_in_place,
        ordered.wavefronts,
        ordered.steps_outside,
        results.subtotals,
    )
    if arranged.outside or any(
        directive.name in ("split", "relay", "seek", "panel") for directive in arranged.directives
    ):
        arranged.arrange(bands.moves)
    arranged.arrange(inputs.operands, ordered.seesaws, results.bins)
    arranged.state.kernel = assuming(arranged.state.kernel, sizes)  # so that it has the zeros that the sizes need
    arranged.state.make_zeros_explicit()
    arranged.sizes.note(arranged.state.body)
    return arranged


def plain(kernel: Kernel, sizes: Sizes, target: Target) -> tuple[Directive, ...]:
    """Only spreads the outer independent loops over the device."""
    script = Script.about(kernel.body)
    for nest in _nests(kernel.body, Facts.of(kernel), Estimates(kernel, sizes), target):
        for loop in (loop for loop in nest.band if loop.independent):
            script.add("parallel", loop.var)
    return tuple(script.directives)


def _nests(body: Body, facts: Facts, sizes: Estimates, target: Target) -> Iterator[Nest]:
    for stmt in body:
        if bound_by_hand(stmt) or not any(loop.span for loop in loops([stmt])):
            continue
        nest = Nest.of(stmt, facts, sizes).widened(target) if isinstance(stmt, For | While) else None
        if nest and not (_in_portions(nest, target) if nest.band else _on_host(stmt, nest, target)):
            yield nest
        else:
            for step, inner in branches(stmt):
                yield from _nests(inner, facts.along([step]), sizes, target)


def _in_portions(nest: Nest, target: Target) -> bool:
    return nest.overflows and not MatrixRows.of(nest, target)


def _on_host(stmt: Stmt, nest: Nest, target: Target) -> bool:
    """Whether a loop runs in order around enough parallel work to launch it anew each time."""
    ((_, body),) = branches(stmt)
    if isinstance(stmt, For) and nest.loop_class(stmt).kind != "ordered" and nest.sizes.is_long(stmt):
        return False
    return nest.sizes.work(body) >= worth_a_launch(target) * launches(body)


def _with_matrix_units(nest: Nest, target: Target, finite: bool) -> Iterator[Option]:
    others, matrix = _options(nest, target), MatrixTiles.of(nest, target, finite) or MatrixRows.of(nest, target)
    for turn, option in enumerate(islice(matrix.options(), 60) if matrix else ()):
        yield option
        yield from islice(others, turn % 12 == 1)
    yield from others


def _options(nest: Nest, target: Target) -> Iterator[Option]:
    steps = (CpuSteps if target.kind == "cpu" else GpuSteps)(nest, target)
    if not steps.suits:
        return _rows_and_tiles(nest, target)
    if steps.wins:
        return _mixed(steps.options(), _rows_and_tiles(nest, target))
    return _mixed(_rows_and_tiles(nest, target, apart=target.kind == "gpu"), steps.options())


def _mixed(first: Iterator[Option], second: Iterator[Option]) -> Iterator[Option]:
    """A short search sees a few of the second kind too."""
    for turn, option in enumerate(first):
        yield option
        yield from islice(second, turn % 6 == 2)
    yield from second


def _rows_and_tiles(nest: Nest, target: Target, apart: bool = False) -> Iterator[Option]:
    """With `apart`, each point is known to be best off with a thread of its own."""
    rows = (GpuRows if target.kind == "gpu" else CpuRows if nest.band else CpuChunks)(nest, target)
    if not nest.band:
        yield from rows.options()
        return
    tiles = (CpuTiles if target.kind == "cpu" else GpuTiles)(nest, target)
    if not rows.sweeps or nest.fused or rows.longest < 4 or apart:
        yield from tiles.options()
        return
    wins = _sweeps_win(nest, rows, target)
    if isinstance(rows, GpuRows) and isinstance(tiles, GpuTiles):
        wins = _unless_far_dearer(wins, rows, tiles)
    yield from _mixed(rows.options(), tiles.options()) if wins else _mixed(tiles.options(), rows.options())


def _unless_far_dearer(sweeps_win: bool, rows: GpuRows, tiles: GpuTiles) -> bool:
    """The two cost models are too rough to settle a close case, so they only overrule the strides in a clear one."""
    sweeping = rows.cycles() + 2 * LAUNCH
    if not sweeps_win:
        return rows.longest >= 16 and (1.2 if rows.by_columns else 2) * sweeping < tiles.cycles()
    at_the_limit = sweeping < 4 * LAUNCH + 2 * rows.nest.bytes / MEMORY_RATE / rows.target.units
    return at_the_limit or sweeping < 2 * tiles.cycles()


def _sweeps_win(nest: Nest, rows: Rows, target: Target) -> bool:
    """Whether lanes belong on the inner loops rather than on the band."""
    gpu, traffic, lane = target.kind == "gpu", nest.bytes, (nest.axes[0] if target.kind == "gpu" else lane_of(nest)).var
    across = nest.lane_cost(lane) + traffic * (lane in nest.irregular)
    if nest.points < (64 if gpu else target.units * 2) and rows.longest > nest.points and (gpu or rows.cost <= across):
        return True
    if gpu and rows.longest >= 32 and nest.points < target.units * 256:  # the band alone cannot fill the device
        small = nest.points * nest.sizes.work(nest.body) < SMALL
        if small or len(rows.sweeps) > 1 or not partial_sums(nest, nest.hot[0]):
            return True
    even = nest.regular and all(ref.affine for ref in nest.references)
    busy = gpu or nest.sizes.work(nest.body) * nest.points >= 2 * traffic  # so that gathering the row is not felt
    if even and busy and nest.points >= target.units * 1024 and traffic <= SHORT_ROW * nest.points:
        return False
    swept = [ref for ref in nest.references if any(ref.strides.get(var) for var in rows.variables)]
    heaviest = None if nest.irregular else max(swept, key=nest.traffic, default=None)
    if heaviest and len(rows.sweeps) == 1 and nest.points >= 64 and not any(map(heaviest.scattered, heaviest.strides)):
        reads = nest.points * prod(map(nest.trips, heaviest.loops)) * heaviest.bytes
        gathered = not gpu and heaviest.windowed and abs(heaviest.strides[lane]) >= 16  # and cannot be packed
        gathered |= not gpu and any(
            ref.written and abs(ref.strides[lane]) > 1 for ref in swept if ref.strides.get(nest.hot[-1].var)
        )
        if reads >= 6 * nest.traffic(heaviest) and not gathered:  # which a register tile makes use of
            return False
    return rows.longest >= 12 and rows.cost + traffic * max(0, 16 / rows.longest - 1) < across

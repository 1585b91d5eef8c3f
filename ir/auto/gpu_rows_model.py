"""What it costs a GPU to sweep a nest's rows, in the units of `gpu_model`."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil, log2, prod

from ..analysis.accesses import placed
from ..facts import loops_on
from ..nodes import Buffer, For, Store, Var
from ..target import Target
from .gpu_model import CACHE_RATE, MEMORY_RATE, WARP, busiest
from .nest import Nest
from .references import LINE, Reference
from .rows import Sweep
from .tiles import arithmetic

NEAR = 64 << 10  # bytes of a tensor that stay in the first-level cache
WAIT = 120  # cycles for each turn of a loop, with a few loads in flight


@dataclass(frozen=True)
class Layout:
    """How a block's threads take the rows."""

    lanes: int  # along one row
    rows: int  # in a block
    depth: int  # about as many vectors as a thread has in flight
    turned: bool  # neighbouring threads take neighbouring rows
    blocks: int  # that fill the device, if each row is spread over several; else 0
    held: list[Buffer]  # kept in registers from sweep to sweep
    cells: dict[Var, int]  # rows that one thread takes side by side, along each axis of the band


@dataclass
class RowsModel:
    nest: Nest
    target: Target
    layout: Layout
    sweeps: list[tuple[Sweep, int]]  # each with the width of its vectors

    def _sweep(self, around: Iterable[Var]) -> tuple[Sweep, int] | None:
        return next((found for found in self.sweeps if found[0].loops[-1].var in around), None)

    def _turns(self, around: list[Var]) -> float:
        """How often one thread runs the body of these loops."""
        runs = prod(map(self.nest.trips, around))
        if not (found := self._sweep(around)):
            fill = prod(self.nest.trips(var) for var in around if not self.nest.inner[var].span)  # which lanes share
            return runs / fill * ceil(fill / self.layout.lanes)
        sweep, width = found
        return runs / sweep.trips * ceil(sweep.trips / self.layout.lanes / width) * width

    def _loads(self, ref: Reference) -> tuple[float, float]:
        """The instructions of a thread, and the cache lines that a warp's lanes meet in each."""
        layout, moving = self.layout, list(ref.loops)
        found = self._sweep(moving)
        while moving and not ref.strides[moving[-1]]:
            moving.pop()
        step = abs(ref.strides[found[0].loops[-1].var]) if found else 0
        width = found[1] if found and step == 1 else 1
        along = abs(ref.strides[self.nest.axes[0].var]) if self.nest.band else 0
        near = min(layout.rows if layout.turned else layout.lanes, WARP)
        first, second = (along, step) if layout.turned else (step * width, along)
        lines = min(near, ceil(near * first * ref.bytes / LINE) or 1) * (WARP / near if second else 1)
        lanes = int(WARP / near) if layout.turned else near
        warp = {x.var: WARP // lanes for x in self.nest.axes[:1]} | ({found[0].loops[-1].var: lanes} if found else {})
        moves = self._turns(moving) * ref.turns * ref.footprint(layout.cells)[0] / width
        return moves, min(lines, ref.most_lines(warp))

    def cycles(self) -> float:
        nest, layout, units = self.nest, self.layout, self.target.units
        paths = [[x.var for x in loops_on(path)] for stmt, path in placed(nest.body) if isinstance(stmt, Store)]
        turns = sum(map(self._turns, paths))
        cells = dict.fromkeys((loop.var for loop in nest.band), 1) | layout.cells
        area = prod(cells.values())
        issue = 30 + arithmetic(nest, cells) * turns / max(sum(prod(map(nest.trips, path)) for path in paths), 1)
        for stmt, path in placed(nest.body):
            for sweep, _ in self.sweeps if isinstance(stmt, For) else ():
                if sweep.loops[0] is stmt:
                    combined = len(sweep.found.reductions | sweep.found.scans) * area
                    issue += nest.sizes.runs(loops_on(path)) * (6 + combined * 3 * log2(layout.lanes))
        tiles, loading, cache = nest.points / area, 0.0, 0.0
        for ref in nest.references:
            moves, lines = self._loads(ref)
            issue, loading = issue + 1.5 * moves, loading + moves * lines
            block = {var: nest.trips(var) for var in nest.inner} | cells
            block |= {loop.var: cells[loop.var] * layout.rows for loop in nest.axes[:1]}
            touched, run = ref.footprint(block)
            cache += (nest.traffic(ref) > NEAR) * tiles / layout.rows * touched * max(ref.bytes, 32 / run)
        warps = tiles * ceil(layout.lanes * layout.rows / WARP) / layout.rows
        waiting = 0 if layout.blocks else WAIT * turns / len(paths or [0]) / 4
        blocks = layout.blocks or tiles / layout.rows
        compute = busiest(issue / 4, loading) * warps / blocks * ceil(blocks / units)
        return busiest(compute, waiting, cache / CACHE_RATE / units, nest.bytes / MEMORY_RATE / units)

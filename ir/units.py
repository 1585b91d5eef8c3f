"""The matrix units of each target: their shapes, and which lane holds which element."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import NamedTuple

from .evaluate import evaluate
from .nodes import Const, Expr
from .target import Target
from .types import BF16, F16, I8, DType

ROW, COLUMN, DEPTH = MATRIX_AXES = ("matrix.row", "matrix.column", "matrix.depth")
LINE = 128  # bytes across all the banks of NVIDIA's shared memory
Shape = tuple[int, int, int]  # rows, columns and depth
Layout = Callable[[Expr, Expr], tuple[Expr, Expr]]  # from a lane and an element of its fragment to a place in a tile


class Rows(NamedTuple):
    held: int  # those that one lane has a part of
    step: int  # from one of those to the next
    partners: tuple[int, ...]  # the bits of a lane's number that do not change its rows


@dataclass(frozen=True)
class Unit:
    """One instruction, which `lanes` threads run together to add `A @ B` to a tile of sums.

    `operands` places the elements of A's fragments by row and depth, and those of B's by column and depth. A unit
    without them reads shared memory itself.
    """

    name: str
    dtype: DType  # of the operands
    lanes: int
    shape: Shape
    sums: Layout
    run: int = 1  # a lane holds this many sums side by side
    operands: tuple[Layout, Layout] | None = None
    held: int = 0  # elements of an operand in each lane
    chains: bool = False  # a tile of sums is laid out as the first operand of another product must be
    opaque: bool = False  # the driver hides its layout: `sums` only shares out a tile that is in shared memory

    @property
    def count(self) -> int:
        """The sums in each lane."""
        return self.shape[0] * self.shape[1] // self.lanes

    @cached_property
    def rows(self) -> "Rows | None":
        """How the lanes share the rows of the sums, if that is known."""

        def row(lane: int, element: int) -> int:
            return int(evaluate(self.sums(Const(lane), Const(element))[0], {}))

        own = sorted({row(0, element) for element in range(self.count)})
        partners = tuple(1 << n for n in range(self.lanes.bit_length() - 1) if row(1 << n, 0) == 0)
        return None if self.opaque else Rows(len(own), gcd(*own), partners)

    @property
    def asynchronous(self) -> bool:
        return not self.operands and not self.opaque


def nvidia_generation(target: Target) -> int:
    """The compute capability, times ten, of a target that takes PTX; otherwise 0."""
    return int(target.arch[3:] or 0) if target.language == "cuda" or "ptx" in target.features else 0


def copies_in_background(target: Target) -> bool:
    """Whether a copy into shared memory can bypass the registers."""
    return nvidia_generation(target) >= 80


def cooperative_feature(dtype: DType, shape: Shape) -> str:
    """How a Vulkan device's features name one kind of cooperative matrix."""
    return f"cooperativeMatrix {dtype} {' '.join(map(str, shape))}"


def units(target: Target, dtype: DType) -> Iterator[Unit]:
    """The fastest first."""
    if target.kind == "gpu" and dtype in (F16, BF16, I8):
        yield from {"hip": _amd, "glsl": _cooperative}.get(target.language, _nvidia)(target, dtype)


def unit_for(target: Target, dtype: DType, tile: Shape) -> Unit | None:
    """The fastest that can cover a tile. An asynchronous one reads rows of 128 bytes."""
    for unit in units(target, dtype):
        steps = (*unit.shape[:2], 64 if unit.asynchronous else unit.shape[2])
        if all(extent and extent % step == 0 for extent, step in zip(tile, steps, strict=True)):
            return unit
    return None


def _nvidia(target: Target, dtype: DType) -> Iterator[Unit]:
    each = 4 // dtype.bytes  # elements in a register

    def sums(lane: Expr, e: Expr) -> tuple[Expr, Expr]:
        return lane // 32 * 16 + e // 2 % 2 * 8 + lane % 32 // 4, e // 4 * 8 + lane % 4 * 2 + e % 2

    def a(lane: Expr, e: Expr) -> tuple[Expr, Expr]:
        return e // each % 2 * 8 + lane // 4, (e // (2 * each) * 4 + lane % 4) * each + e % each

    def b(lane: Expr, e: Expr) -> tuple[Expr, Expr]:
        return e // (2 * each) * 8 + lane // 4, (e // each % 2 * 4 + lane % 4) * each + e % each

    if target.language == "cuda" and nvidia_generation(target) == 90 and dtype.is_float:
        yield from (Unit("wgmma", dtype, 128, (64, n, 16), sums, 2, None, 8, chains=True) for n in (256, 192, 128, 64))
    if nvidia_generation(target) >= 80:  # two instructions side by side, so that each operand is one `ldmatrix`
        yield Unit("mma", dtype, 32, (16, 16, 8 * each), sums, 2, (a, b), 4 * each, chains=each == 2)


def _amd(target: Target, dtype: DType) -> Iterator[Unit]:
    def unit(name: str, lanes: int, depth: int, held: int, row: Callable[[Expr, Expr], Expr]) -> Unit:
        def operand(lane: Expr, e: Expr) -> tuple[Expr, Expr]:
            return lane % 16, lane // 16 * held % depth + e

        def sums(lane: Expr, e: Expr) -> tuple[Expr, Expr]:
            return row(lane // 16, e), lane % 16

        return Unit(name, dtype, lanes, (16, 16, depth), sums, 1, (operand, operand), held)

    if target.arch.startswith("gfx11"):
        yield unit("wmma", 32, 16, 16, lambda group, e: e * 2 + group)
    elif target.arch.startswith("gfx12"):
        yield unit("wmma", 32, 16, 8, lambda group, e: group * 8 + e)
    elif target.arch in ("gfx90a", "gfx942"):
        depth = 32 if dtype == I8 and target.arch == "gfx942" else 16
        yield unit("mfma", 64, depth, depth // 4, lambda group, e: group * 4 + e)


def _cooperative(target: Target, dtype: DType) -> Iterator[Unit]:
    lanes, prefix = target.subgroup, f"cooperativeMatrix {dtype} "
    shapes = (map(int, name.removeprefix(prefix).split()) for name in target.features if name.startswith(prefix))
    for rows, columns, depth in sorted(map(tuple, shapes), reverse=True):
        count = rows * columns // lanes
        run = min(count, 4)

        def sums(lane: Expr, e: Expr, run: int = run, columns: int = columns) -> tuple[Expr, Expr]:
            place = (e // run * lanes + lane) * run + e % run
            return place // columns, place % columns

        aligned = all(extent * dtype.bytes % 16 == 0 for extent in (rows, columns, depth))
        if lanes > 1 and aligned and count.bit_count() == 1:
            yield Unit("cooperative", dtype, lanes, (rows, columns, depth), sums, run, opaque=True)

"""The operands of a matrix unit: how their tiles lie in shared memory, and how lanes load fragments of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd

from ..build import cast, constant, flat_index, loop_over
from ..facts import size_of
from ..linear import Linear, linear
from ..nodes import ZERO, Body, Buffer, Const, Expr, Load, Op, Store, Var
from ..plan import instruction
from ..types import DTYPES, I64, U32
from ..units import LINE, Layout, Unit
from ..walk import substitute

CHUNK = 16  # bytes that are moved together, and so stay together


@dataclass(frozen=True)
class Tile:
    """A shared array, laid out so that eight rows' chunks lie in different banks.

    Rows are either padded, or cut into panels of a line at most whose chunks are permuted by the row's number.
    The latter is the layout that NVIDIA's units and copy engine expect.
    """

    old: Buffer
    new: Buffer
    swizzled: bool

    @staticmethod
    def of(old: Buffer, padded: bool) -> "Tile | None":
        if old.scope != "shared" or len(old.shape) < 2 or not size_of(old.shape):
            return None
        *rows, last = old.shape
        width, chunk = constant(last) or 0, CHUNK // old.dtype.bytes
        if width % chunk:
            return None
        if padded:
            return Tile(old, replace(old, shape=(*rows, Const(width + chunk * (width // chunk % 2 == 0)))), False)
        panel = gcd(width, LINE // old.dtype.bytes)
        return Tile(old, replace(old, shape=(Const(width // panel), *rows, Const(panel))), True)

    @property
    def pitch(self) -> int:
        return constant(self.new.shape[-1]) or 0

    def move(self, load: Load) -> Load:
        if not self.swizzled:
            return replace(load, buffer=self.new)
        *rows, column = load.indices
        chunk = CHUNK // self.old.dtype.bytes
        chunks = self.pitch // chunk
        turn = flat_index(rows, self.old.shape[:-1]) // (LINE // CHUNK // chunks) % chunks
        place = Op("bitxor", (column % self.pitch // chunk, turn), I64) * chunk + column % chunk
        return replace(load, buffer=self.new, indices=(column // self.pitch, *rows, place))


@dataclass(frozen=True)
class Operand:
    """A factor, as a function of its row or column (`across`) and of the depth."""

    value: Expr
    across: Var
    depth: Var
    tile: Tile | None

    def at(self, across: Expr, depth: Expr) -> Expr:
        return substitute(self.value, {self.across: across, self.depth: depth})

    def chunk(self, across: Expr, depth: Expr, elements: int = 0) -> Load:
        load = self.at(across, depth)
        assert isinstance(load, Load)
        return replace(load, dtype=load.dtype.vector(elements or CHUNK // load.dtype.bytes))

    def runs_along(self, var: Var, aligned: int = 0) -> bool:
        """Whether the factor is a block of its tile, with `var` along the rows, and starts on a chunk.

        With `aligned`, it starts on such a multiple of elements along the rows, and on every eighth row.
        """
        if not self.tile or not isinstance(load := self.value, Load):
            return False
        other = self.depth if var is self.across else self.across
        row = linear(flat_index(load.indices[:-1], load.buffer.shape[:-1])) - linear(other)
        column = linear(load.indices[-1]) - linear(var)
        fixed = all(form.depending_on({var, other}) == Linear({}) for form in (row, column))
        steps = (aligned, 8) if aligned else (CHUNK // load.dtype.bytes, 1)
        return fixed and not column.alignment % steps[0] and not row.alignment % steps[1]

    def load(self, unit: Unit, layout: Layout, words: Load, lane: Var, across: Expr, depth: Expr) -> Body:
        """Fills the words that start at `words` with a lane's part of the fragment at (`across`, `depth`)."""
        each = 4 // unit.dtype.bytes
        count, deep = unit.held // each, self.runs_along(self.depth)

        def word(n: Expr, lanes: int = 1) -> Load:
            return Load(words.buffer, (*words.indices[:-1], n), U32.vector(lanes))

        if unit.name == "mma" and (deep or (each == 2 and self.runs_along(self.across))):
            i, k = layout(ZERO, lane // 8 * each)  # each eight lanes name the rows of one register's block
            source = self.chunk(across + i + (lane % 8 if deep else 0), depth + k + (0 if deep else lane % 8))
            return (instruction(f"ldmatrix{'' if deep else '_turned'}", word(ZERO, 4), source),)
        n = Var("word")
        if unit.name != "mma" and deep and count > 1:
            step = min(count, 4)
            i, k = layout(lane, n * (step * each))
            copy = Store(word(n * step, step), self.chunk(across + i, depth + k, step * each))
            return loop_over(n, count // step, (copy,), "unroll")

        def element(e: Expr) -> Expr:
            i, k = layout(lane, e)
            return self.at(across + i, depth + k)

        return packed(unit, words, element)


def packed(unit: Unit, words: Load, element: Callable[[Expr], Expr]) -> Body:
    """Fills the words that start at `words` with the elements of a fragment, one by one."""
    n, each, fields = Var("word"), 4 // unit.dtype.bytes, []
    for part in range(each):
        bits = Op("bitcast", (element(n * each + part),), DTYPES[f"u{unit.dtype.bits}"])
        fields.append(Op("shl", (cast(bits, U32), Const(part * unit.dtype.bits, U32)), U32))
    word = reduce(lambda a, b: Op("bitor", (a, b), U32), fields)
    return loop_over(n, unit.held // each, (Store(words.buffer[*words.indices[:-1], n], word),), "unroll")

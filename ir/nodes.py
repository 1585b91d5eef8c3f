"""The IR: an immutable loop tree that means what it does when run in order.

Every conversion is written out, so the operands of an operator have one type. Values of the narrow
types (8 and 16 bits) are only loaded, stored, cast, bitcast and selected. Sizes, loop variables and
indices are `i64` until lowering. A variable is a buffer of rank 0. `Var` and `Buffer` are symbols:
they compare by identity, and their names need not be unique.

Operators, with the meaning that the language gives them:

    add sub mul neg abs min max floordiv mod pow    integers (which wrap) and floats
    bitand bitor bitxor                             integers and bool
    invert shl shr popcount clz                     integers
    div fmin fmax fma sqrt rsqrt exp exp2 expm1 log log2 log1p
    sin cos tan asin acos atan2 tanh erf floor ceil round isnan isinf       floats
    lt le eq ne                                     give bool
    and or not select                               the side not taken is not evaluated
    cast bitcast                                    to the node's type; bitcast keeps the width

`plan.py` has the nodes and operators that only lowering makes.
"""

from __future__ import annotations

from dataclasses import Field, dataclass, field
from functools import cached_property
from typing import ClassVar, Literal

from .errors import Span
from .types import BOOL, I64, DType

Number = bool | int | float
Scope = Literal["global", "constant", "shared", "local", "auto"]
OFF_CHIP = ("global", "auto")  # for a buffer that a block uses and does not declare: arguments, and scratch


class Expr:
    """A pure value. Python's operators build nodes, and take plain numbers as constants."""

    dtype: DType
    __dataclass_fields__: ClassVar[dict[str, Field[object]]]

    @cached_property
    def _key(self) -> tuple[object, ...]:
        raise NotImplementedError

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self._hash == other._hash and self._key == other._key)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:  # cached hashes hold in one process only
        return type(self), tuple(getattr(self, name) for name in self.__dataclass_fields__)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def free(self) -> frozenset[Var | Buffer]:
        """The variables and buffers that the value depends on."""
        return frozenset().union(*(operand.free for operand in self.operands))

    @cached_property
    def size(self) -> int:
        """The number of nodes, when it is written out."""
        return 1 + sum(operand.size for operand in self.operands)

    @cached_property
    def depth(self) -> int:
        return 1 + max((operand.depth for operand in self.operands), default=0)

    def like(self, other: Expr | Number) -> Expr:
        return other if isinstance(other, Expr) else Const(other, self.dtype)

    def __add__(self, other: Expr | Number) -> Expr:
        return Op("add", (self, self.like(other)), self.dtype)

    def __sub__(self, other: Expr | Number) -> Expr:
        return Op("sub", (self, self.like(other)), self.dtype)

    def __mul__(self, other: Expr | Number) -> Expr:
        return Op("mul", (self, self.like(other)), self.dtype)

    def __floordiv__(self, other: Expr | Number) -> Expr:
        return Op("floordiv", (self, self.like(other)), self.dtype)

    def __mod__(self, other: Expr | Number) -> Expr:
        return Op("mod", (self, self.like(other)), self.dtype)

    def __lt__(self, other: Expr | Number) -> Expr:
        return Op("lt", (self, self.like(other)), BOOL)

    def __le__(self, other: Expr | Number) -> Expr:
        return Op("le", (self, self.like(other)), BOOL)

    def __gt__(self, other: Expr | Number) -> Expr:
        return self.like(other) < self

    def __ge__(self, other: Expr | Number) -> Expr:
        return self.like(other) <= self

    def equals(self, other: Expr | Number) -> Expr:
        return Op("eq", (self, self.like(other)), BOOL)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: Number
    dtype: DType = I64

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return float(self.value).hex() if self.dtype.is_float else self.value, self.dtype


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """A size, a scalar parameter or a loop variable. It never changes while it is in scope."""

    name: str
    dtype: DType = I64

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return (id(self),)

    @cached_property
    def free(self) -> frozenset[Var | Buffer]:
        return frozenset([self])


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense row-major tensor, whose shape depends on sizes alone.

    Parameters are `global`, tables `constant`, and scratch is `auto` unless its author chose.
    """

    name: str
    dtype: DType
    shape: tuple[Expr, ...] = ()
    scope: Scope = "auto"
    values: tuple[Number, ...] = ()  # of a table, flattened

    def __getitem__(self, indices: Expr | tuple[Expr, ...]) -> Load:
        return Load(self, indices if isinstance(indices, tuple) else (indices,), self.dtype)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """One element or, with a vector type, the run of elements that starts there."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    dtype: DType
    span: Span | None = field(default=None, repr=False)
    checked: bool = False  # not proved in bounds, so tested on the device

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return self.buffer, self.indices, self.dtype, self.checked

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.indices

    @cached_property
    def free(self) -> frozenset[Var | Buffer]:
        return frozenset([self.buffer]).union(*(index.free for index in self.indices))


@dataclass(frozen=True, eq=False)
class Op(Expr):
    op: str
    args: tuple[Expr, ...]
    dtype: DType
    exact: bool = False  # set by lowering: it cannot overflow, and `//` or `%` has a >= 0 and b > 0

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return self.op, self.args, self.dtype, self.exact

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args


@dataclass(frozen=True)
class Stmt:
    """A statement. A body is a tuple of them."""

    def __getstate__(self) -> dict[str, object]:  # without what `walk.summary` keeps here
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


Body = tuple[Stmt, ...]


@dataclass(frozen=True)
class Alloc(Stmt):
    """Declares a buffer, to the end of the body. Unless `zeroed`, every read follows a write."""

    buffer: Buffer
    zeroed: bool = False
    span: Span | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Store(Stmt):
    """`x += e` is the store of `x + e`, with the old value as the first operand."""

    target: Load
    value: Expr


@dataclass(frozen=True)
class For(Stmt):
    """Counts from `start` up to `stop` in ones. The body writes nothing that the bounds read.

    `kind` is `serial`, `parallel`, `unroll`, `vectorize`, `vthread`, `block.x/y/z`, `thread.x/y/z`,
    `thread` for all of a block's threads in a row, or `matrix.row/column/depth` for a matrix unit's tile.
    """

    var: Var
    start: Expr
    stop: Expr
    body: Body
    kind: str = "serial"
    span: Span | None = field(default=None, repr=False, compare=False)
    shown: Expr | None = None  # for messages: the author's variable in terms of `var`, if it has a step
    independent: bool = False  # known: no iteration touches what another writes
    promised: bool = False  # independent only on its author's word
    ahead: int = 0  # its first statement fills shared memory that is not read until this many iterations later


@dataclass(frozen=True)
class While(Stmt):
    """Repeats until a `Break`."""

    body: Body
    span: Span | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Break(Stmt):
    """Leaves the innermost loop."""


@dataclass(frozen=True)
class If(Stmt):
    condition: Expr
    body: Body
    orelse: Body = ()


@dataclass(frozen=True)
class Require:
    """A condition on sizes and scalars, tested at the call."""

    condition: Expr
    message: str
    span: Span | None = field(default=None, repr=False, compare=False)
    error: Literal["argument", "bounds", "limit"] = "argument"  # `limit`: code for these very sizes would run


@dataclass(frozen=True)
class Param:
    """A tensor (`in`, `out` or `inout`) or a `scalar`. An `out` tensor starts as zeros."""

    name: str
    symbol: Buffer | Var
    mode: Literal["in", "out", "inout", "scalar"]
    default: Number | None = None


def tensors_of(params: tuple[Param, ...]) -> list[Buffer]:
    return [param.symbol for param in params if isinstance(param.symbol, Buffer)]


def scalars_of(params: tuple[Param, ...]) -> dict[str, Var]:
    return {param.name: param.symbol for param in params if isinstance(param.symbol, Var)}


@dataclass(frozen=True)
class Kernel:
    name: str
    params: tuple[Param, ...]
    sizes: tuple[Var, ...]
    requires: tuple[Require, ...]
    body: Body
    fast_math: bool = False
    doc: str = ""
    span: Span | None = field(default=None, repr=False, compare=False)


ZERO, ONE = Const(0), Const(1)
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)

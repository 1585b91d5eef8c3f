"""A lowered kernel: device functions, and the host steps that launch them.

In a function every buffer has rank 0 or 1, and loops are `serial` or `unroll` (a request to the
driver's compiler). `local` and `shared` buffers have constant extents; `shared` ones are declared at
the top of the body. Indices are `i32` or `i64`. Tables are not parameters: they are found by their loads.

A load or store with a vector type moves 2, 4, 8 or 16 consecutive elements. On a `gpu` target it spans
at most 16 bytes, is aligned to its own size unless the buffer is `local`, and only occurs as the plain
copy `Store(Load, Load)`. On a `cpu` target it needs no alignment and every operator takes vectors:
then both sides of `select`, `and` and `or` are evaluated. Global buffers start on a multiple of 16
bytes on a `gpu` target, and a buffer that is written overlaps no other.

Operators that only lowering makes:

    block_id(axis), thread_id()    i32; blocks form a grid of two axes, and their threads one row
    shuffle(x, lane)               `x` of that lane of the sub-group, all of which is active; 32 or 64 bits
    rough_div(a, b), rough_sqrt(x) of `f32`, within two units in the last place (NVIDIA)
    watch(load)                    the element as it is now, although another block may be writing it
    masked(v, mask)                of a global vector load or a stored value: only those lanes move (cpu)
    broadcast(x), pack(x, ...)     a vector from one scalar, or from one scalar a lane (cpu)
    lanes(v, n, ...)               the given constant lanes of `v`, as a scalar or a vector (cpu)
    any(mask)                      whether some lane is true (cpu)
    tensor_map(load, n, ...)       one of the function's `maps`: that of the load's buffer, for boxes of that shape

Host steps are `Fill`, `Launch`, `Read`, `For`, `While`, `Break` and `If`. Their expressions hold no
loads, and only `HOST_OPERATORS` on integers and bools.
"""

from dataclasses import dataclass

from .nodes import ZERO, Body, Buffer, Const, Expr, Load, Op, Param, Require, Stmt, Store, Var, tensors_of
from .target import Target
from .types import I32, DType

HOST_OPERATORS = frozenset(
    "add sub mul neg abs floordiv mod min max shl shr clz cast lt le eq ne and or not select".split()
)


@dataclass(frozen=True)
class Let(Stmt):
    """Names a value, to the end of the body."""

    var: Var
    value: Expr


@dataclass(frozen=True)
class Barrier(Stmt):
    """Waits for the block's threads, and orders their shared (and, if asked, global) accesses."""

    fences_global: bool = False


@dataclass(frozen=True)
class Sync(Stmt):
    """Starts, closes or awaits a group of background copies or products. A wait may leave the latest `pending`."""

    name: str
    pending: int = 0


@dataclass(frozen=True, eq=False)
class Fragment(DType):
    """The type of a cooperative matrix, whose layout only the driver knows."""

    rows: int = 0
    columns: int = 0
    use: str = ""

    @staticmethod
    def of(element: DType, rows: int, columns: int, use: str) -> "Fragment":
        return Fragment(element.name, element.kind, element.bits, 1, rows, columns, use)


def instruction(name: str, target: Load, *inputs: Expr) -> Store:
    """A step of a matrix unit or a background copy. Its loads stand for places: it does the reading itself."""
    return Store(target, Op(f"@{name}", inputs, target.dtype))


def is_instruction(stmt: Stmt, prefix: str) -> bool:
    return isinstance(stmt, Store) and isinstance(stmt.value, Op) and stmt.value.op.startswith(f"@{prefix}")


@dataclass(frozen=True)
class TensorMap:
    """What the host tells NVIDIA's bulk copy engine of a tensor of 16-bit elements, which is never empty.

    A copy moves one `box`, with zeros for what is outside the tensor, into swizzled lines of 128 bytes.
    """

    buffer: Buffer
    box: tuple[int, ...]

    @property
    def expr(self) -> Op:
        box = (Const(extent, I32) for extent in self.box)
        return Op("tensor_map", (self.buffer[(ZERO,) * len(self.box)], *box), self.buffer.dtype)

    @staticmethod
    def of(expr: Expr) -> "TensorMap | None":
        match expr:
            case Op("tensor_map", (Load(buffer), *box)):
                return TensorMap(buffer, tuple(int(extent.value) for extent in box if isinstance(extent, Const)))
        return None


@dataclass(frozen=True)
class Atomic(Stmt):
    """`target = op(target, value)` in one step, on 32 or 64 bits of global or shared memory.

    `op` is `add`, `mul`, `min`, `max`, `fmin`, `fmax`, `bitand`, `bitor` or `bitxor`.
    """

    target: Load
    op: str
    value: Expr


@dataclass(frozen=True, eq=False)
class Function:
    """What one thread does. It takes `buffers`, then `scalars`, then `maps`."""

    name: str
    buffers: tuple[Buffer, ...]  # of the plan: parameters in order, then scratch, then the error flag
    written: frozenset[Buffer]
    scalars: tuple[Var, ...]
    threads: int
    shared_bytes: int
    body: Body
    maps: tuple[TensorMap, ...] = ()

    def dynamic_shared_bytes(self, target: Target) -> int:
        """The shared memory that a launch must ask for. CUDA allows only 48 KiB to be declared."""
        return self.shared_bytes if target.language == "cuda" and self.shared_bytes > 48 * 1024 else 0


@dataclass(frozen=True)
class Launch(Stmt):
    """Runs after every earlier step. A grid with no blocks does nothing."""

    function: Function
    grid: tuple[Expr, Expr]
    arguments: tuple[Expr, ...]  # one for each of the function's scalars, to be converted to its type


@dataclass(frozen=True)
class Fill(Stmt):
    """Sets a whole buffer to zero."""

    buffer: Buffer


@dataclass(frozen=True)
class Read(Stmt):
    """Waits for the device and names the one integer in `buffer`, to the end of the body."""

    var: Var
    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything that a runtime or an exported program needs to run a kernel.

    The buffers of `params` keep their shapes, although functions index them flat. The caller tests
    `requires` and allocates `scratch` and the `out` tensors, with any contents. `error`, if there is
    one, is an `i32` that starts as zero: a function that meets a bad index leaves `n` there, meaning
    `faults[n - 1]`.
    """

    name: str
    target: Target
    params: tuple[Param, ...]
    sizes: tuple[Var, ...]  # those that were left symbolic
    requires: tuple[Require, ...]
    scratch: tuple[Buffer, ...]
    error: Buffer | None
    faults: tuple[str, ...]
    functions: tuple[Function, ...]
    steps: Body
    fast_math: bool = False
    doc: str = ""

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """In the order of a batch's arguments, which is also that of GLSL's bindings."""
        return (*tensors_of(self.params), *self.scratch, *([self.error] if self.error else []))


@dataclass(frozen=True)
class Source:
    """A plan's device code."""

    units: tuple[str, ...]  # compiled one by one: a single text, or in GLSL one for each function
    entries: tuple[str, ...]  # the entry point of each of the plan's functions
    options: tuple[str, ...]  # for the driver's compiler
    features: frozenset[str]  # that the device must have

    @property
    def text(self) -> str:
        return "\n".join(self.units)

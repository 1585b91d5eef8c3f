"""Device functions. A dialect adds how memory is declared and reached."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from tkc.ir.analysis.accesses import accesses
from tkc.ir.build import cast
from tkc.ir.nodes import Alloc, Body, Buffer, Const, Expr, Load, Op, Stmt, Store
from tkc.ir.plan import Atomic, Barrier, Function, Let, Plan, Source, Sync
from tkc.ir.types import BOOL, I32, U32, DType
from tkc.ir.walk import statements, uses

from .expressions import BINARY, Code, apply, bitcast, constant, stored, unsigned
from .library import render
from .names import fresh
from .statements import Statements, passed


def extent(buffer: Buffer) -> int:
    """The number of elements in a local or shared buffer."""
    size = constant(buffer.shape[0]) if buffer.shape else 1
    assert size is not None
    return max(int(size), 1)


def position(load: Load) -> Expr:
    return load.indices[0] if load.indices else Const(0, I32)


def offset(index: Expr, by: int) -> Expr:
    if isinstance(index, Const):
        return Const(index.value + by, index.dtype)
    if isinstance(index, Op) and index.op == "add" and index.exact and isinstance(index.args[1], Const):
        return offset(index.args[0], int(index.args[1].value) + by)
    return apply("add", index, by, exact=True) if by else index


def carrier(dtype: DType) -> DType:
    """The type that moves a vector in one access: narrow elements travel as words."""
    return dtype if dtype.bits >= 32 else U32.vector(dtype.lanes * dtype.bits // 32)


def _joined(parts: Sequence[Expr]) -> Expr:
    """Narrow elements in one word, the first lowest."""
    fields = (apply("shl", cast(bitcast(x, unsigned(x.dtype)), U32), n * x.dtype.bits) for n, x in enumerate(parts))
    return reduce(lambda word, field: apply("bitor", word, field), fields)


class Printer(Statements):
    """Prints the functions of one plan."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.target, plan.fast_math)
        self.plan = plan
        self.names: dict[Buffer, str] = {}
        self.tables: dict[Buffer, str] = {}
        self.globals: tuple[Buffer, ...] = ()
        self.fenced = False  # whether the function's threads talk through global memory
        self.packed: set[Buffer] = set()  # a thread's arrays of narrow elements that only ever move as words

    @abstractmethod
    def source(self) -> Source: ...

    @abstractmethod
    def array(self, buffer: Buffer, name: str) -> None:
        """Declares a local or shared array."""

    @abstractmethod
    def place(self, buffer: Buffer, index: Expr, dtype: DType) -> Code:
        """The global or shared memory from that element on, as an assignable `dtype`."""

    @abstractmethod
    def atomic(self, stmt: Atomic) -> str | None:
        """The call that does the update, if the device has one."""

    @abstractmethod
    def compare_and_swap(self, cell: Load, old: Code, new: Code) -> str:
        """A call on the unsigned bits of an element, which gives those that it found."""

    @abstractmethod
    def pack(self, parts: Sequence[Expr], dtype: DType) -> Code:
        """A vector of the given components."""

    @abstractmethod
    def instruction(self, name: str, target: Load, inputs: Sequence[Expr]) -> None:
        """A step of a matrix unit, or a background copy."""

    def component(self, vector: Code, lane: int) -> Code:
        return Code(f"{vector}.{'xyzw'[lane]}", vector.dtype.scalar)

    def peek(self, cell: Load) -> Expr:
        """A recent value of an element that other threads update, as unsigned bits."""
        return self.place(cell.buffer, position(cell), unsigned(cell.dtype))

    @abstractmethod
    def watch(self, cell: Load) -> Code:
        """Reads an element anew each time."""

    def operation(self, node: Op) -> Expr:
        if node.op == "watch" and isinstance(cell := node.args[0], Load):
            return self.watch(cell)
        return super().operation(node)

    def enter(self, function: Function) -> list[Code]:
        """Starts a function by naming its buffers and scalars. Returns the scalars as they are passed."""
        self.lines, self.taken, self.values, self.globals = [], set(), {}, function.buffers
        self.names = {buffer: self.name(buffer.name) for buffer in function.buffers}
        self.fenced = any(isinstance(s, Barrier) and s.fences_global for s in statements(function.body))
        narrow = accesses(function.body, lambda b: b.scope == "local" and b.dtype.bits < 32)
        split = {access.buffer for access in narrow if access.load.dtype.lanes * access.load.dtype.bits < 32}
        self.packed = {access.buffer for access in narrow if self.target.kind == "gpu"} - split
        scalars = [Code(self.name(var.name), passed(var.dtype)) for var in function.scalars]
        self.values = {var: cast(code, var.dtype) for var, code in zip(function.scalars, scalars, strict=True)}
        return scalars

    def table_rows(self) -> list[tuple[str, str, list[str]]]:
        """The type, name and values of each table that was read."""
        rows = []
        for buffer in self.tables:
            dtype = stored(BOOL) if buffer.dtype == BOOL else buffer.dtype
            values = [self.literal(value, dtype).text for value in buffer.values or (0,)]
            rows.append((self.type(dtype), self.label(buffer), values))
        return rows

    # Memory

    def is_private(self, buffer: Buffer) -> bool:
        """Whether the buffer is a thread's own, or a table: memory that is only ever indexed."""
        return buffer.scope != "shared" and buffer not in self.globals

    def is_variable(self, buffer: Buffer) -> bool:
        return not buffer.shape and buffer.scope != "constant" and self.is_private(buffer)

    def label(self, buffer: Buffer) -> str:
        if buffer.scope != "constant":
            return self.names[buffer]
        if buffer not in self.tables:
            self.tables[buffer] = fresh(buffer.name, self.tables.values())
        return f"{self.tables[buffer].rstrip('_')}_table"

    def element(self, buffer: Buffer, index: Expr) -> Code:
        """One assignable element, of the stored type."""
        return Code(f"{self.label(buffer)}[{self.code(index)}]", stored(buffer.dtype))

    def read(self, buffer: Buffer, index: Expr, dtype: DType) -> Expr:
        """Elements as their stored type."""
        return self.element(buffer, index) if dtype.lanes == 1 else self.place(buffer, index, dtype)

    def write(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        self.line(f"{self.read(buffer, index, value.dtype)} = {self.code(value)};")

    def load(self, load: Load) -> Expr:
        if self.is_variable(load.buffer):
            return Code(self.names[load.buffer], load.dtype)
        value = self.read(load.buffer, position(load), stored(load.dtype))
        return cast(value, load.dtype) if load.dtype.kind == "bool" else bitcast(value, load.dtype)

    def store(self, target: Load, value: Expr) -> None:
        if update := self.update(target, value):
            self.line(update)
        elif self.is_variable(target.buffer):
            self.line(f"{self.names[target.buffer]} = {self.code(value)};")
        else:
            convert = cast if value.dtype.kind == "bool" else bitcast
            self.write(target.buffer, position(target), convert(value, stored(value.dtype)))

    def update(self, target: Load, value: Expr) -> str | None:
        """The store as `x += ...`, if it is one."""
        if not (isinstance(value, Op) and value.op in ("add", "sub", "mul", "bitand", "bitor", "bitxor")):
            return None
        if value.args[0] != target or value.dtype.kind == "bool" or (self.overflows(value) and value.dtype.lanes > 1):
            return None
        place = self.load(target)
        step = self.modular(value.args[1]) if self.overflows(value) else value.args[1]
        return f"{place} {BINARY[value.op][0]}= {self.code(step)};" if isinstance(place, Code) else None

    def moves_whole(self, access: Load) -> bool:
        """Whether a vector goes to or from this place in one access."""
        return not self.is_private(access.buffer) and access.dtype.lanes * access.dtype.bits >= 32

    def copy(self, target: Load, source: Expr) -> None:
        """Moves a vector: whole in global and shared memory, and by words or components in registers."""
        assert isinstance(source, Load)
        dtype, lanes = stored(target.dtype), range(target.dtype.lanes)
        whole, each = carrier(dtype) if dtype.lanes * dtype.bits >= 32 else dtype, max(32 // dtype.bits, 1)

        def word(load: Load, k: int) -> Code:
            index = apply("floordiv", offset(position(load), k), each, exact=True)
            return Code(f"{self.label(load.buffer)}[{self.code(index)}]", U32)

        words: list[Expr] = []
        if source.buffer in self.packed:
            words = [word(source, k) for k in lanes[::each]]
        elif self.moves_whole(source):
            vector = self.place(source.buffer, position(source), whole)
            if self.moves_whole(target):
                return self.line(f"{self.place(target.buffer, position(target), whole)} = {vector};")
            vector = self.define(f"{source.buffer.name}_run", vector)
            words = [self.component(vector, k) if whole.lanes > 1 else vector for k in range(whole.lanes)]
        parts = words
        if not words:
            parts = [self.read(source.buffer, offset(position(source), k), dtype.scalar) for k in lanes]
            words = parts if each == 1 else [_joined(parts[k : k + each]) for k in lanes[::each]]
        elif each > 1:
            parts = [cast(apply("shr", words[k // each], k % each * dtype.bits), dtype.scalar) for k in lanes]
        if self.moves_whole(target):
            value = self.pack(words, whole) if whole.lanes > 1 else self.code(words[0])
            return self.line(f"{self.place(target.buffer, position(target), whole)} = {value};")
        for k in lanes[::each] if target.buffer in self.packed else lanes:
            if target.buffer in self.packed:
                self.line(f"{word(target, k)} = {self.code(words[k // each])};")
            else:
                self.write(target.buffer, offset(position(target), k), parts[k])
        return None

    def retry(self, stmt: Atomic) -> None:
        """An atomic update as a compare-and-swap loop."""
        dtype = stmt.target.dtype
        with self.block():
            cell = stmt.target.buffer[self.define("at", position(stmt.target))]
            value = self.define("operand", stmt.value)
            seen = self.define("seen", self.peek(cell), "")
            with self.block("while (true)"):
                old = self.define("before", seen)
                new = self.define("after", bitcast(apply(stmt.op, bitcast(old, dtype), value), old.dtype))
                self.line(f"if ({new} == {old}) break;")
                self.line(f"{seen} = {self.compare_and_swap(cell, old, new)};")
                self.line(f"if ({seen} == {old}) break;")

    # Statements

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        outer = dict(self.names)
        with super().block(head):
            yield
        self.names = outer

    def body(self, body: Body) -> None:
        waiting: dict[Buffer, None] = {}  # variables that their first store may yet declare
        for stmt in body:
            if isinstance(stmt, Alloc) and self.is_variable(stmt.buffer) and not stmt.zeroed:
                waiting[stmt.buffer] = None
            elif isinstance(stmt, Store) and stmt.target.buffer in waiting and stmt.value.free.isdisjoint(waiting):
                del waiting[stmt.target.buffer]
                self.names[stmt.target.buffer] = self.define(stmt.target.buffer.name, stmt.value, "").text
            else:
                needed = uses((stmt,)) if waiting else set()
                for buffer in [buffer for buffer in waiting if buffer in needed]:
                    del waiting[buffer]
                    self.allocate(buffer)
                self.statement(stmt)

    def allocate(self, buffer: Buffer) -> None:
        name = self.names[buffer] = self.name(buffer.name)
        if self.is_variable(buffer):
            self.line(f"{self.type(buffer.dtype)} {name};")
            return
        words = (Const(extent(buffer) * buffer.dtype.bytes // 4, I32),)
        self.array(replace(buffer, dtype=U32, shape=words) if buffer in self.packed else buffer, name)

    def statement(self, stmt: Stmt) -> None:
        match stmt:
            case Let():
                self.values[stmt.var] = self.define(stmt.var.name, stmt.value)
            case Store(target, Op(op, inputs)) if op.startswith("@"):
                self.instruction(op[1:], target, [value for value in inputs if value != target])
            case Sync(name, pending):
                self.line(render(f"matrix/{name}", pending=pending).strip())
            case Store() if stmt.target.dtype.lanes > 1 and self.target.kind == "gpu":
                self.copy(stmt.target, stmt.value)
            case Store():
                self.store(stmt.target, stmt.value)
            case Alloc(buffer, zeroed=False):  # scheduling has turned the others into stores
                self.allocate(buffer)
            case Barrier():
                self.line(self.dialect.barriers[stmt.fences_global])
            case Atomic():
                if call := self.atomic(stmt):
                    self.line(f"{call};")
                else:
                    self.retry(stmt)
            case _:
                super().statement(stmt)

"""A plan's host steps, as the body of a C function."""

import re
from collections.abc import Mapping
from dataclasses import replace

from tkc.ir.build import cast
from tkc.ir.nodes import Buffer, Const, Expr, Load, Require, Stmt, Var, tensors_of
from tkc.ir.plan import Fill, Function, Launch, Plan, Read
from tkc.ir.types import BOOL, DTYPES, I64, DType

from .cuda import CUDA
from .expressions import Code, apply
from .statements import Statements, passed

C = replace(
    CUDA,
    templates=("host", "common"),
    types={name: f"{t.kind}{t.bits}_t" for name, t in DTYPES.items()}
    | {"bool": "bool", "f16": "uint16_t", "bf16": "uint16_t", "f32": "float", "f64": "double"},
    functions={key: name for key, name in CUDA.functions.items() if not re.match(r"rsqrt|.*integer", key)},
    inline="static inline ",
)


def c_string(text: str) -> str:
    """A literal that means `text` in UTF-8, whatever is in it. A second `?` could make a trigraph."""
    data = text.encode(errors="replace").decode("latin-1")
    escaped = re.sub(r'[^ -~]|["\\]|(?<=\?)\?', lambda match: f"\\{ord(match[0]):03o}", data)
    return '"' + escaped.replace("\\012", "\\n") + '"'


def without_strings(code: str) -> str:
    return "".join(code.split('"')[::2])


def requirements(plan: Plan) -> list[Require]:
    """The plan's own, after those that a Python call meets by having real arrays."""
    sizes = [Require(size >= 0, f"{size.name} is negative") for size in plan.sizes]
    extents = {e: t.name for t in tensors_of(plan.params) for e in t.shape if not isinstance(e, Const | Var)}
    return [*sizes, *plan.requires, *(Require(e >= 0, f"{name} has a negative extent") for e, name in extents.items())]


def map_extents(function: Function) -> list[Expr]:
    """Those of each tensor map in turn, with the fastest axis first."""
    return [extent for tensor in function.maps for extent in tensor.buffer.shape[::-1]]


class Host(Statements):
    """The calls that it prints are to the functions of `export.j2`, whose names begin `tk__`."""

    dialect = C

    def __init__(self, plan: Plan, numbers: Mapping[Function, int], flag: int) -> None:
        super().__init__(plan.target, fast_math=False)
        self.plan, self.numbers, self.flag = plan, numbers, flag
        self.depth, self.taken = 1, {"module"}
        self.symbols = [*(param.symbol for param in plan.params), *plan.sizes]
        self.labels = {symbol: self.name(symbol.name) for symbol in self.symbols}
        for symbol, label in self.labels.items():
            if isinstance(symbol, Var):
                self.values[symbol] = cast(Code(label, symbol.dtype.widened), symbol.dtype)

    def load(self, load: Load) -> Expr:
        raise AssertionError("the host reads no tensor")

    def reinterpret(self, value: Code, dtype: DType) -> Code:
        return self.call(f"tk_bits_{value.dtype}_{dtype}", dtype, value)

    def parameters(self, handle: str) -> list[str]:
        types = (handle if isinstance(symbol, Buffer) else self.type(symbol.dtype.widened) for symbol in self.symbols)
        return [f"{kind} {self.labels[symbol]}" for kind, symbol in zip(types, self.symbols, strict=True)]

    def size(self, buffer: Buffer) -> str:
        """In bytes."""
        text = str(buffer.dtype.bytes)
        for extent in buffer.shape:
            text = f"tk__times({text}, {self.code(extent)})"
        return text

    def attempt(self, function: str, *arguments: object) -> None:
        self.line(f"TK_TRY(tk__{function}({', '.join(map(str, ['module', *arguments]))}));")

    def function_body(self) -> str:
        plan = self.plan
        for require in requirements(plan):
            status = "TK_BOUNDS_ERROR" if require.error == "bounds" else "TK_ARGUMENT_ERROR"
            self.line(f"if ({self.code(apply('not', require.condition))})")
            self.line(f"    return tk__fail(module, {status}, {c_string(plan.name)}, {c_string(require.message)});")
        for param in plan.params:
            if isinstance(buffer := param.symbol, Buffer):
                where, written = plan.buffers.index(buffer), self.code(Const(param.mode != "in", BOOL))
                self.attempt("bind", where, self.labels[buffer], self.size(buffer), written, c_string(param.name))
        for slot, buffer in enumerate(plan.scratch):
            self.attempt("scratch", plan.buffers.index(buffer), slot, self.size(buffer))
        if plan.error:
            self.attempt("scratch", plan.buffers.index(plan.error), self.flag, 4)
        self.attempt("begin", len(plan.buffers))
        self.body(plan.steps)
        self.line("return tk__end(module);")
        used = set(re.findall(r"\w+", without_strings("\n".join(self.lines))))
        return "\n".join([*(f"    (void){label};" for label in self.labels.values() if label not in used), *self.lines])

    def statement(self, stmt: Stmt) -> None:
        match stmt:
            case Launch(function, grid, arguments):
                values = [cast(cast(a, var.dtype), passed(var.dtype)) for a, var in zip(arguments, function.scalars)]
                values += map_extents(function)
                fields = ", ".join(f"{{.{value.dtype} = {self.code(value)}}}" for value in values)
                blocks = (self.code(cast(extent, I64)) for extent in grid)
                self.attempt(
                    "run", self.numbers[function], *blocks, f"(tk__scalar[]){{{fields}}}" if fields else "NULL"
                )
            case Fill(buffer):
                self.attempt("clear", self.plan.buffers.index(buffer))
            case Read(var, buffer):
                name = self.name(var.name)
                self.line(f"{self.type(buffer.dtype)} {name};")
                self.attempt("read", self.plan.buffers.index(buffer), f"&{name}", f"sizeof {name}")
                self.values[var] = cast(Code(name, buffer.dtype), var.dtype)
            case _:
                super().statement(stmt)

"""OpenCL C 1.2."""

import re
from collections.abc import Sequence

from tkc.ir.nodes import Buffer, Expr, Load
from tkc.ir.plan import Atomic
from tkc.ir.types import F32, F64, DType
from tkc.ir.units import LINE

from .expressions import MATHS, UNARY, Code, Dialect, stored, unsigned
from .pointers import PointerPrinter
from .printer import extent, position

OPENCL = Dialect(
    templates=("opencl", "ptx", "common", "maths", "matrix"),
    types={"bool": "bool", "f16": "ushort", "bf16": "ushort", "f32": "float", "f64": "double"}
    | {"i8": "char", "i16": "short", "i32": "int", "i64": "long"}
    | {"u8": "uchar", "u16": "ushort", "u32": "uint", "u64": "ulong"},
    suffixes={"u32": "u", "i64": "L", "u64": "UL", "f32": "f"},
    functions={f"{op}.float": op for op in f"{MATHS} isnan isinf".split() if op != "atan2"}  # PoCL's underflows
    | {f"{op}.integer": op for op in ("min", "max", "popcount", "clz")}
    | {"abs.float": "fabs", "round.float": "rint", "fmod.float": "fmod"},
    fast_functions={f"{op}.f32": f"native_{op}" for op in "exp exp2 log log2 sin cos tan sqrt rsqrt".split()}
    | {"div.f32": "native_divide", "min.float": "fmin", "max.float": "fmax"},
    block_id=("(int)get_group_id(0)", "(int)get_group_id(1)"),
    thread_id="(int)get_local_id(0)",
    barriers=("barrier(CLK_LOCAL_MEM_FENCE);", "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"),
    inline="static inline ",
)
_EXTENSIONS = {
    "cl_khr_fp64": re.compile(r"\bdouble\d*\b"),
    "cl_khr_int64_base_atomics": re.compile(r"\batom_(add|cmpxchg)\("),
    "cl_khr_int64_extended_atomics": re.compile(r"\batom_(min|max|and|or|xor)\("),
    "cl_khr_subgroup_shuffle": re.compile(r"\bsub_group_shuffle\("),
}


class OpenCL(PointerPrinter):
    dialect = OPENCL
    restrict = "restrict"
    alignment = 16

    def space(self, buffer: Buffer) -> str:
        if buffer in self.globals:
            return "__global "
        return {"shared": "__local ", "constant": "__constant "}.get(buffer.scope, "")

    def reinterpret(self, value: Code, dtype: DType) -> Code:
        return self.call(f"as_{self.type(dtype)}", dtype, value)

    def pack(self, parts: Sequence[Expr], dtype: DType) -> Code:
        return Code(self.call(f"({self.type(dtype)})", dtype, *parts).text, dtype, UNARY)

    def array(self, buffer: Buffer, name: str) -> None:
        aligned = buffer.scope == "shared" or self.target.kind == "cpu"
        # Background copies are slow into a tile that starts inside a line.
        tile = "ptx" in self.target.features and extent(buffer) * buffer.dtype.bytes % LINE == 0
        attribute = f" __attribute__((aligned({LINE if tile else self.alignment})))" if aligned else ""
        self.line(f"{self.space(buffer)}{self.type(stored(buffer.dtype))} {name}[{extent(buffer)}]{attribute};")

    def atomic(self, stmt: Atomic) -> str | None:
        buffer, dtype = stmt.target.buffer, stmt.target.dtype
        if dtype.is_integer and stmt.op != "mul":
            function = f"{'atomic' if dtype.bits == 32 else 'atom'}_{stmt.op.removeprefix('bit')}"
        elif dtype in (F32, F64) and stmt.op == "add" and "ptx" in self.target.features:
            function = f"tk_add_{'global' if buffer in self.globals else 'shared'}_{dtype}"
        else:
            return None
        return self.call(function, dtype, self.address(buffer, position(stmt.target)), stmt.value).text

    def compare_and_swap(self, cell: Load, old: Code, new: Code) -> str:
        function = "atomic_cmpxchg" if old.dtype.bits == 32 else "atom_cmpxchg"
        return f"{function}({self.address(cell.buffer, position(cell), old.dtype)}, {old}, {new})"

    def peek(self, cell: Load) -> Expr:
        if self.target.vendor in ("nvidia", "amd", "pocl"):  # whose aligned loads are atomic
            return super().peek(cell)
        zero = self.literal(0, unsigned(cell.dtype))
        return Code(self.compare_and_swap(cell, zero, zero), zero.dtype)

    def features(self, code: str) -> frozenset[str]:
        return frozenset(name for name, use in _EXTENSIONS.items() if use.search(code))

    def function(self, op: str, dtype: DType) -> str | None:
        if op == "div" and dtype.name == "f32" and not self.fast_math and "inexact_division" in self.target.features:
            return f"tk_div_{dtype}"
        return super().function(op, dtype)

    def options(self) -> tuple[str, ...]:
        exact = "inexact_division" not in self.target.features and not self.fast_math
        return "-w", "-cl-denorms-are-zero", *(["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else [])

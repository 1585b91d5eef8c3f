"""OpenCL C for processors, where every operator takes vectors.

A vector of `bool` is a vector of `int`, with all of a lane's bits set for true. The OpenCL compilers
for processors are all built on Clang, whose built-ins are quicker than their libraries.
"""

from dataclasses import replace

from tkc.ir.build import cast
from tkc.ir.nodes import Const, Expr, Load, Number, Op
from tkc.ir.types import BOOL, I32, DType

from .expressions import ATOM, Code, apply, constant, signed, stored
from .opencl import OPENCL, OpenCL
from .printer import position

_LIBRARY = "min.integer max.integer popcount.integer clz.integer isnan.float isinf.float fma.float".split()
_MASKS = {"and": "bitand", "or": "bitor", "bitand": "bitand", "bitor": "bitor", "bitxor": "bitxor"}


class CpuOpenCL(OpenCL):
    dialect = replace(
        OPENCL,
        templates=("opencl", "cpu", "maths", "common"),
        functions={key: OPENCL.functions[key] for key in _LIBRARY} | {"pow.f64": "pow"},
        fast_functions={},
        inline="static inline __attribute__((always_inline)) ",
    )
    alignment = 64

    def type(self, dtype: DType) -> str:
        return super().type(I32.vector(dtype.lanes) if dtype.kind == "bool" and dtype.lanes > 1 else dtype)

    def pointee(self, dtype: DType) -> str:
        return f"tk_unaligned_{dtype}" if dtype.lanes > 1 else self.type(dtype)

    def literal(self, value: Number, dtype: DType) -> Code:
        if dtype.lanes == 1:
            return super().literal(value, dtype)
        return self.pack([Const(-int(value), I32) if dtype.kind == "bool" else Const(value, dtype.scalar)], dtype)

    def convert(self, value: Code, dtype: DType) -> Code:
        if dtype.lanes == 1:
            return super().convert(value, dtype)
        if value.dtype.kind == "bool":
            value = self.binary("bitand", value.typed(I32.vector(dtype.lanes)), Code("1", I32))
        if self.type(value.dtype) == self.type(dtype):
            return value.typed(dtype)
        if value.dtype.is_integer and dtype.is_integer and value.dtype.bits == dtype.bits:
            return self.reinterpret(value, dtype)
        return Code(f"__builtin_convertvector({value}, {self.type(dtype)})", dtype)

    def mask(self, condition: Code, dtype: DType) -> Code:
        if condition.dtype.lanes == 1:
            return condition
        source, to = (I32.vector(t.lanes) if t.kind == "bool" else signed(t) for t in (condition.dtype, dtype))
        return self.convert(condition.typed(source), to)

    def store(self, target: Load, value: Expr) -> None:
        if not (isinstance(value, Op) and value.op == "masked" and target.buffer in self.globals):
            return super().store(target, value)
        place = self.address(target.buffer, position(target))
        return self.line(f"{self.call(f'tk_store_where_{value.dtype}', BOOL, place, *value.args)};")

    def operation(self, node: Op) -> Expr:
        op, args, dtype = node.op, node.args, node.dtype
        if op in ("broadcast", "pack"):
            parts = [apply("neg", cast(arg, I32), exact=True) for arg in args] if dtype.kind == "bool" else args
            return self.pack(parts, dtype)
        if not args or args[0].dtype.lanes == 1:
            return super().operation(node)
        operand = args[0].dtype
        match op:
            case "masked" if isinstance(load := args[0], Load):
                return self.call(f"tk_load_where_{dtype}", dtype, self.address(load.buffer, position(load)), args[1])
            case "lanes":
                chosen = "".join(f"{int(constant(lane) or 0):x}" for lane in args[1:])
                text = f"{self.code(args[0]).at(ATOM)}.s{chosen}"
                return cast(Code(text, I32), BOOL) if dtype == BOOL else Code(text, dtype)
            case "any":
                return self.call(f"tk_any_{operand}", BOOL, *args)
            case "isinf":
                return Op("eq", (apply("abs", args[0]), Const(float("inf"), operand)), dtype)
            case "isnan":
                return apply("not", Op("le", (apply("abs", args[0]), Const(float("inf"), operand)), dtype))
            case "not":
                return apply("invert", args[0])
            case "lt" | "le" | "eq" | "ne" if operand.kind != "bool":
                return self.mask(self.binary(op, args[0], args[1], signed(stored(operand))), dtype).typed(dtype)
            case _ if operand.kind == "bool" and op in _MASKS:
                return self.binary(_MASKS[op], args[0], args[1])
        return super().operation(node)

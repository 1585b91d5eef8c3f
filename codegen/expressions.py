"""Expressions, in the syntax that all dialects share and with the language's exact meaning."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tkc.ir.build import cast
from tkc.ir.nodes import Const, Expr, Load, Number, Op, Var
from tkc.ir.target import Target
from tkc.ir.types import BF16, BOOL, DTYPES, F16, F32, F64, I32, U8, U16, DType

CHOICE, OR, AND, BITS, COMPARE, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(10)

BINARY = {
    "or": ("||", OR),
    "and": ("&&", AND),
    "bitor": ("|", BITS),
    "bitxor": ("^", BITS),
    "bitand": ("&", BITS),
    "eq": ("==", COMPARE),
    "ne": ("!=", COMPARE),
    "lt": ("<", COMPARE),
    "le": ("<=", COMPARE),
    "shl": ("<<", SHIFT),
    "shr": (">>", SHIFT),
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "rem": ("%", PRODUCT),
}
_PREFIX = {"neg": "-", "not": "!", "invert": "~"}
_LOGICAL = {"bitand": "and", "bitor": "or", "bitxor": "ne"}
_WRAPPING = frozenset(["add", "sub", "mul", "neg"])

# The float functions that C, and so OpenCL C and CUDA, know by the language's own names.
MATHS = "fmin fmax fma sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tan asin acos atan2 tanh erf floor ceil pow"


class Code(Expr):
    """Printed text, which can stand wherever an expression can."""

    def __init__(self, text: str, dtype: DType, precedence: int = ATOM, operator: str = "") -> None:
        self.text, self.dtype, self.precedence, self.operator = text, dtype, precedence, operator

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return self.text, self.dtype

    def __str__(self) -> str:
        return self.text

    def at(self, precedence: int) -> str:
        """The text, in parentheses unless it binds at least that tightly."""
        return self.text if self.precedence >= precedence else f"({self.text})"

    def typed(self, dtype: DType) -> "Code":
        return Code(self.text, dtype, self.precedence, self.operator)


@dataclass(frozen=True)
class Dialect:
    """How a language spells things. An operator that it has no function for becomes a helper from its templates."""

    templates: tuple[str, ...]  # the first holds the file's layout; a helper comes from the first that has it
    types: Mapping[str, str]
    suffixes: Mapping[str, str]  # of literals
    functions: Mapping[str, str]  # by `operator.type`, `operator.float` or `operator.integer`
    fast_functions: Mapping[str, str]
    block_id: tuple[str, str]
    thread_id: str
    barriers: tuple[str, str]  # without and with a global fence
    inline: str  # what precedes a helper
    unroll: str = "#pragma unroll"
    constant: str = "const "  # what precedes a named value
    precise: str = ""  # what precedes a variable whose arithmetic must be done as written
    wraps: bool = False  # whether signed overflow is defined


def unsigned(dtype: DType) -> DType:
    return DTYPES[f"u{dtype.bits}"].vector(dtype.lanes)


def signed(dtype: DType) -> DType:
    return DTYPES[f"i{dtype.bits}"].vector(dtype.lanes)


def stored(dtype: DType) -> DType:
    """The type that stands for `dtype` in memory."""
    return {"bool": U8, "f16": U16, "bf16": U16}.get(dtype.name, dtype).vector(dtype.lanes)


def bitcast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else Op("bitcast", (value,), dtype)


def apply(op: str, first: Expr, *others: Expr | Number, exact: bool = False) -> Op:
    return Op(op, (first, *map(first.like, others)), first.dtype, exact)


def constant(expr: Expr) -> Number | None:
    """The value of a constant, or of every lane of a broadcast one."""
    if isinstance(expr, Op) and expr.op == "broadcast":
        expr = expr.args[0]
    return expr.value if isinstance(expr, Const) else None


def _half_bits(value: float, dtype: DType) -> int:
    with np.errstate(over="ignore"):
        if dtype == F16:
            return int(np.float16(value).view(np.uint16))
        bits = int(np.float32(value).view(np.uint32))
    return 0x7FC0 if math.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


class Expressions(ABC):
    """Prints values. `f16` and `bf16` values are held as their bits."""

    dialect: Dialect

    def __init__(self, target: Target, fast_math: bool) -> None:
        self.target, self.fast_math = target, fast_math
        self.values: dict[Var, Expr] = {}

    @abstractmethod
    def load(self, load: Load) -> Expr:
        """What reading an element, or a run of them, comes to."""

    @abstractmethod
    def reinterpret(self, value: Code, dtype: DType) -> Code:
        """The same 32 or 64 bits, between a float and an integer."""

    def type(self, dtype: DType) -> str:
        return self.dialect.types[dtype.name] + (str(dtype.lanes) if dtype.lanes > 1 else "")

    def convert(self, value: Code, dtype: DType) -> Code:
        """The dialect's own conversion."""
        return Code(f"({self.type(dtype)}){value.at(UNARY)}", dtype, UNARY)

    def mask(self, condition: Code, dtype: DType) -> Code:
        """A condition in the form that chooses between values of `dtype`."""
        return condition

    def code(self, expr: Expr) -> Code:
        while not isinstance(expr, Code):
            if isinstance(expr, Op):
                expr = self.operation(expr)
            elif isinstance(expr, Const):
                expr = self.literal(expr.value, expr.dtype)
            elif isinstance(expr, Load):
                expr = self.load(expr)
            else:
                assert isinstance(expr, Var)
                expr = self.values[expr]
        return expr

    def call(self, function: str, dtype: DType, *args: Expr) -> Code:
        return Code(f"{function}({', '.join(self.code(arg).text for arg in args)})", dtype)

    def literal(self, value: Number, dtype: DType) -> Code:
        if dtype == BOOL:
            return Code("true" if value else "false", dtype)
        if dtype in (F16, BF16):
            return Code(f"{_half_bits(value, dtype):#06x}{self.dialect.suffixes.get('u16', '')}", dtype)
        suffix = self.dialect.suffixes.get(dtype.name, "")
        if dtype.is_float:
            with np.errstate(over="ignore"):
                number = np.float32(value) if dtype == F32 else np.float64(value)
            if not np.isfinite(number):  # the one spelling that every compiler takes as a constant
                return Code(f"({0.0 if np.isnan(number) else np.sign(number)}{suffix} / 0.0{suffix})", dtype)
            text = str(number) if type(number)(float(str(number))) == number else repr(float(number))
        else:
            least, most = dtype.limits
            value = (int(value) - least) % (most - least + 1) + least
            if value == least and least < -(2**16):  # its magnitude is no literal of the type
                return Code(f"{value + 1}{suffix} - 1", dtype, SUM)
            text = f"{value:#x}" if dtype.kind == "uint" and value >= 2**16 - 1 else str(value)
        return Code(text + suffix, dtype, UNARY if text[0] == "-" else ATOM)

    def binary(self, op: str, left: Expr, right: Expr, dtype: DType | None = None) -> Code:
        symbol, level = BINARY[op]
        a, b = self.code(left), self.code(right)
        if level in (BITS, SHIFT):  # few readers know how these bind, so they get parentheses all the same
            first, second = a.text if a.operator == op else a.at(UNARY), b.at(UNARY)
        elif level == OR:
            first, second = a.text if a.operator == op else a.at(AND + 1), b.at(AND + 1)
        elif level == COMPARE:
            first, second = a.at(SUM), b.at(SUM)
        else:
            first, second = a.at(level), b.at(level + 1)
        return Code(f"{first} {symbol} {second}", dtype or a.dtype, level, op)

    def function(self, op: str, dtype: DType) -> str | None:
        """The dialect's function for an operator on that type, if it has a faithful one."""
        specific, general = f"{op}.{dtype.name}", f"{op}.{'float' if dtype.is_float else 'integer'}"
        tables = [self.dialect.fast_functions] * self.fast_math + [self.dialect.functions]
        return next((table[key] for table in tables for key in (specific, general) if key in table), None)

    def overflows(self, expr: Expr) -> bool:
        """Whether printing the operator as it is would risk undefined behaviour."""
        risky = isinstance(expr, Op) and expr.op in _WRAPPING and not expr.exact and expr.dtype.kind == "int"
        return risky and not self.dialect.wraps

    def modular(self, expr: Expr) -> Expr:
        """A signed value's bits, computed in unsigned arithmetic."""
        dtype = unsigned(expr.dtype)
        if (value := constant(expr)) is not None:
            return Const(value, dtype)
        if isinstance(expr, Op) and self.overflows(expr):
            return Op(expr.op, tuple(map(self.modular, expr.args)), dtype)
        return bitcast(expr, dtype)

    def operation(self, node: Op) -> Expr:
        """One step towards text: the text itself, or a simpler expression."""
        op, args, dtype = node.op, node.args, node.dtype
        match op:
            case "block_id":
                return Code(self.dialect.block_id[int(constant(args[0]) or 0)], I32, UNARY)
            case "thread_id":
                return Code(self.dialect.thread_id, I32, UNARY)
            case "cast":
                return self.cast(args[0], dtype)
            case "bitcast":
                return self.bitcast(args[0], dtype)
            case "select":
                condition, yes, no = map(self.code, args)
                test = self.mask(condition, dtype)  # Clang warns of a bare `a & b ? ...`, even when told not to
                return Code(f"{test.at(UNARY if test.precedence == BITS else OR)} ? {yes.at(OR)} : {no}", dtype, CHOICE)
        operand = args[0].dtype
        if operand.kind == "bool" and op in _LOGICAL:
            return Op(_LOGICAL[op], args, dtype)
        if self.overflows(node):
            return bitcast(self.modular(node), dtype)
        if op in ("floordiv", "mod") and operand.is_integer and (plain := self.division(node)):
            return plain
        if op in ("shl", "shr"):
            return self.shift(node)
        if op == "abs" and operand.kind == "uint":
            return args[0]
        if op in ("popcount", "clz") and dtype != operand:
            return cast(Op(op, args, operand), dtype)
        if op in _PREFIX:
            value = self.code(args[0])
            return Code(_PREFIX[op] + value.at(ATOM if value.text[0] == "-" else UNARY), dtype, UNARY)
        if function := self.function(op, operand):
            return self.call(function, dtype, *args)
        if op in BINARY:
            return self.binary(op, args[0], args[1], dtype)
        return self.call(f"tk_{op}_{operand}", dtype, *args)

    def division(self, node: Op) -> Expr | None:
        """Integer `//` or `%` as the dialect's own operators, where these give the same."""
        (a, b), divisor, quotient = node.args, int(constant(node.args[1]) or 0), node.op == "floordiv"
        if divisor > 0 and divisor.bit_count() == 1:
            return apply("shr", a, divisor.bit_length() - 1) if quotient else apply("bitand", a, divisor - 1)
        if node.exact or (divisor and node.dtype.kind == "uint"):
            left, right = bitcast(a, unsigned(a.dtype)), self.modular(b) if divisor else bitcast(b, unsigned(b.dtype))
            return bitcast(self.binary("div" if quotient else "rem", left, right), node.dtype)
        return None

    def shift(self, node: Op) -> Expr:
        (value, count), dtype = node.args, node.dtype
        known = constant(count)
        if known is None or not 0 <= known < dtype.bits:
            return self.call(f"tk_{node.op}_{dtype}", dtype, value, count)
        if node.op == "shl" and dtype.kind == "int" and not (node.exact or self.dialect.wraps):
            return bitcast(apply("shl", self.modular(value), known), dtype)
        return self.binary(node.op, value, Code(str(known), I32)) if known else value

    def cast(self, value: Expr, dtype: DType) -> Expr:
        source, single = value.dtype, F32.vector(dtype.lanes)
        if source == dtype:
            return value
        if source.is_float and source.bits == 16:
            return cast(self.call(f"tk_widen_{source}", single, value), dtype)
        if dtype.kind == "bool":
            value = cast(value, source.widened) if source.lanes > 1 else value
            return Op("ne", (value, value.like(0)), dtype)
        if dtype.is_float and dtype.bits == 16:
            twice = source.scalar == F64 or (source.is_integer and source.bits >= 32 and dtype.scalar == BF16)
            value = self.call(f"tk_sticky_{source}", single, value) if twice else cast(value, single)
            return self.call(f"tk_round_to_{dtype}", dtype, value)
        if source.is_float and dtype.is_integer:
            return self.call(f"tk_saturate_{source}_{dtype}", dtype, value)
        return self.convert(self.code(value), dtype)

    def bitcast(self, value: Expr, dtype: DType) -> Expr:
        source, code = stored(value.dtype), self.code(value)
        if source == stored(dtype):
            return code.typed(dtype)
        if source.is_float or stored(dtype).is_float:
            return self.reinterpret(code, dtype)
        return self.convert(code.typed(source), stored(dtype)).typed(dtype)

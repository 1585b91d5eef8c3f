"""The typing rules: promotion, conversion and each operator, with constants folded.

Errors raised here have no span; the caller adds that of the expression.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from tkc.ir.errors import CompileError
from tkc.ir.evaluate import converter, evaluate, integer_operators
from tkc.ir.nodes import FALSE, TRUE, Const, Expr, Number, Op
from tkc.ir.types import BOOL, DTYPES, F64, I64, U64, DType

from . import limits

_FLOAT_UNARY = "sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tan asin acos tanh erf isnan isinf".split()
_ON_FLOATS = {*_FLOAT_UNARY, "div", "atan2"}
_ON_INTEGERS = {"bitand", "bitor", "bitxor", "invert", "shl", "shr", "popcount", "clz"}
_LARGEST_PRODUCT = 8  # the highest power that is multiplied out

# The built-in functions, and how many arguments each takes; 0 is two or more.
FUNCTIONS = {
    **dict.fromkeys([*_FLOAT_UNARY, "abs", "floor", "ceil", "round", "popcount", "clz"], 1),
    **dict.fromkeys(["min", "max", "fmin", "fmax"], 0),
    "atan2": 2, "bitcast": 2, "clamp": 3, "fma": 3,
}  # fmt: skip


class Type(NamedTuple):
    """`weak` is the type of a literal, which is held as `i64` or `f64` until it meets another operand."""

    dtype: DType
    weak: bool = False


@dataclass(frozen=True)
class Value:
    expr: Expr
    weak: bool = False

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def type(self) -> Type:
        return Type(self.expr.dtype, self.weak)


def literal(number: Number) -> Value:
    if isinstance(number, bool):
        return Value(Const(number, BOOL))
    if isinstance(number, int) and number.bit_length() > limits.LITERAL_BITS:
        raise CompileError(_TOO_LARGE)
    return Value(Const(number, F64 if isinstance(number, float) else I64), weak=True)


_TOO_LARGE = f"this constant has more than {limits.LITERAL_BITS} bits"


def fold(op: str, *args: Expr, dtype: DType | None = None) -> Expr:
    """The operator's node, or its value where constants decide it."""
    first = args[0]
    if isinstance(first, Const) and op == "select":
        return args[1] if first.value else args[2]
    if isinstance(first, Const) and op in ("and", "or"):
        return args[1] if bool(first.value) == (op == "and") else first
    node = Op(op, args, dtype or args[-1].dtype)
    return Const(evaluate(node, {}), node.dtype) if all(isinstance(arg, Const) for arg in args) else node


def negate(condition: Expr) -> Expr:
    return condition.args[0] if isinstance(condition, Op) and condition.op == "not" else fold("not", condition)


def cast(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype == dtype:
        return expr
    if expr.dtype.widened not in (expr.dtype, dtype):
        expr = cast(expr, expr.dtype.widened)
    if dtype == BOOL:
        return fold("ne", expr, Const(converter(expr.dtype)(0), expr.dtype), dtype=BOOL)
    return fold("cast", expr, dtype=dtype)


def _misfits(value: Value, dtype: DType) -> list[Number]:
    """The literals that the value may be and an integer type cannot hold."""
    expr = value.expr
    if not (value.weak and dtype.is_integer):
        return []
    if isinstance(expr, Op) and expr.op == "select":
        return [number for side in expr.args[1:] for number in _misfits(Value(side, True), dtype)]
    return [expr.value] if isinstance(expr, Const) and not dtype.limits[0] <= expr.value <= dtype.limits[1] else []


@dataclass(frozen=True)
class Rules:
    """The rules of one kernel, in which a float with no other operand has the type `real`."""

    real: DType

    def settled(self, type: Type) -> DType:
        return self.real if type.weak and type.dtype.is_float else type.dtype.widened

    def settle(self, value: Value) -> Expr:
        """The value as it is with no other operand."""
        return self.operand(value, self.settled(value.type))

    def promote(self, left: Type, right: Type) -> Type:
        if BOOL in (left.dtype, right.dtype):
            other = right if left.dtype == BOOL else left
            return Type(other.dtype.widened, other.weak)
        if left.weak and right.weak:
            return left if left.dtype.is_float else right
        if left.weak or right.weak:
            weak, (dtype, _) = (left, right) if left.weak else (right, left)
            return Type(self.real if weak.dtype.is_float and not dtype.is_float else dtype.widened)
        low, high = sorted((left.dtype, right.dtype), key=lambda t: (t.is_float, t.bits, t.kind))
        if not high.is_float and low.kind != high.kind and "uint" in (low.widened.kind, high.widened.kind):
            unsigned, signed = (low, high) if low.kind == "uint" else (high, low)
            raise CompileError(
                f"`{unsigned}` and `{signed.widened}` have no common type",
                hint=f"cast one of them, as in `{unsigned}(x)` or `i64(x)`",
            )
        return Type(high.widened)

    def common(self, values: Sequence[Value]) -> Type:
        return reduce(self.promote, [value.type for value in values[1:] or values], values[0].type)

    def convert(self, value: Value, dtype: DType) -> Expr:
        """What the cast `dtype(value)` gives."""
        expr = value.expr
        if not value.weak:
            return cast(expr, dtype)
        if isinstance(expr, Const):
            return fold("cast", expr, dtype=dtype)
        if isinstance(expr, Op) and expr.op == "select":
            sides = (self.convert(Value(side, True), dtype) for side in expr.args[1:])
            return Op("select", (expr.args[0], *sides), dtype)
        if isinstance(expr, Op) and expr.op == "cast":
            return cast(expr.args[0], dtype)
        if isinstance(expr, Op) and expr.dtype.is_float:
            inner = dtype.widened if dtype.is_float else self.real
            expr = Op(expr.op, tuple(self.convert(Value(arg, True), inner) for arg in expr.args), inner)
        return cast(expr, dtype)

    def operand(self, value: Value, dtype: DType) -> Expr:
        """Converts to the type that promotion chose, which a literal must fit."""
        for number in _misfits(value, dtype):
            wide = "u64" if number > I64.limits[1] else "i64"
            hint = f"write `{dtype}({number})` to wrap it, or work in `{wide}`"
            raise CompileError(f"{number} does not fit `{dtype}`", hint=hint)
        return self.convert(value, dtype)

    def assign(self, value: Value, dtype: DType) -> Expr:
        """Converts a value that is written to something of a stated type."""
        if value.dtype.is_float and dtype.is_integer:
            hint = f"write `{dtype}(...)`, which truncates, or use `//` to divide integers"
            raise CompileError(f"a float is not converted to `{dtype}` silently", hint=hint)
        return self.convert(value, dtype)

    def truth(self, value: Value) -> Expr:
        return self.convert(value, BOOL)

    def unify(self, values: Sequence[Value], type: Type | None = None) -> tuple[list[Expr], Type]:
        type = type or self.common(values)
        if type.weak and not type.dtype.is_float:
            return [cast(value.expr, I64) for value in values], type
        return [self.operand(value, type.dtype) for value in values], type

    def select(self, condition: Expr, yes: Value, no: Value) -> Value:
        sides, type = self.unify([yes, no])
        return Value(fold("select", condition, *sides), type.weak)

    def apply(self, op: str, *values: Value) -> Value:
        """An operator or built-in function, by its name in the IR."""
        if op == "clamp":
            return self.apply("min", self.apply("max", *values[:2]), values[2])
        type = self.common(values)
        if type.dtype == BOOL and op == "invert":
            return Value(negate(values[0].expr))
        if type.dtype == BOOL and op not in ("bitand", "bitor", "bitxor"):
            type = Type(I64, weak=True)
        if type.dtype.is_float and op in _ON_INTEGERS:
            raise CompileError("this needs integers, not floats", hint="a power is written `**`" * (op == "bitxor"))
        if op == "pow" and (power := self._power(values[0], values[1], type)):
            return power
        if not type.dtype.is_float:
            if op in _ON_FLOATS:
                type = Type(F64, weak=True) if type.weak else Type(self.real)
            elif op == "fma":
                return self.apply("add", self.apply("mul", *values[:2]), values[2])
            elif op in ("floor", "ceil", "round"):
                op = "pos"
            elif op in ("fmin", "fmax"):
                op = op[1:]
        constant = all(isinstance(value.expr, Const) for value in values)
        if type.weak and (op in ("popcount", "clz") or (op in ("isnan", "isinf") and not constant)):
            type = Type(self.settled(type))
        args, _ = self.unify(values, type)
        if op == "pos":
            return Value(args[0], type.weak)
        if op in ("isnan", "isinf"):
            return Value(fold(op, *args, dtype=BOOL))
        if type.weak and not type.dtype.is_float:
            if constant:
                return _exactly(op, *[int(arg.value) for arg in args if isinstance(arg, Const)])
            args = [self.operand(Value(arg, True), I64) for arg in args]
        return Value(fold(op, *args), type.weak)

    def _power(self, base: Value, exponent: Value, type: Type) -> Value | None:
        """A power whose constant exponent needs no `pow`."""
        if not isinstance(exponent.expr, Const):
            return None
        n = exponent.expr.value
        if n < 0 and not type.dtype.is_float:
            if not type.weak:
                raise CompileError("an integer has no negative powers", hint="make the base a float, as in `f32(x)`")
            return self.apply("pow", base, literal(converter(F64)(n)))
        if isinstance(base.expr, Const) or not abs(n) <= _LARGEST_PRODUCT or n != int(n):
            return None
        (x, one), _ = self.unify([base, literal(1)], type)

        def product(count: int) -> Expr:
            if count < 2:
                return x if count else one
            half = product(count // 2)
            return half * half * x if count % 2 else half * half

        return Value(product(int(n)) if n >= 0 else fold("div", one, product(int(-n))), type.weak)

    def compare(self, symbol: str, left: Value, right: Value) -> Expr:
        if symbol in (">", ">="):
            return self.compare(symbol.replace(">", "<"), right, left)
        op = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne"}[symbol]
        if left.weak and right.weak and isinstance(left.expr, Const) and isinstance(right.expr, Const):
            return fold(op, *self.unify([left, right])[0], dtype=BOOL)
        if left.dtype.is_integer and right.dtype.is_integer:
            left, right = self._comparable(left, right), self._comparable(right, left)
            kinds = {value.dtype.widened.kind for value in (left, right) if not value.weak}
            if len(kinds) == 2:
                return _compare_signs(op, left.expr, right.expr)
        type = self.promote(left.type, right.type)
        dtype = DTYPES["i32"] if type.dtype == BOOL and op in ("lt", "le") else self.settled(type)
        return fold(op, self.operand(left, dtype), self.operand(right, dtype), dtype=BOOL)

    def _comparable(self, value: Value, other: Value) -> Value:
        """A literal is compared by its value, even with a type that cannot hold it."""
        if not _misfits(value, other.dtype.widened):
            return value
        return Value(self.operand(value, U64 if _misfits(value, I64) else I64))

    def bitcast(self, value: Value, dtype: DType) -> Value:
        if BOOL in (dtype, value.dtype):
            raise CompileError("a `bool` has no bits to reinterpret", hint="use a cast, such as `i32(x)`")
        if not value.dtype.is_float:
            bits = self.convert(value, DTYPES[f"u{dtype.bits}"] if dtype.is_float else dtype)
            return Value(fold("bitcast", bits, dtype=dtype) if dtype.is_float else bits)
        expr = value.expr
        if value.weak and dtype.bits >= 32:
            expr = self.convert(value, DTYPES[f"f{dtype.bits}"])
        elif expr.dtype.bits != dtype.bits:
            expr = self.settle(value)
        if expr.dtype.bits != dtype.bits:
            hint = f"`bitcast(x, u{expr.dtype.bits})` keeps every bit; or cast the float first"
            raise CompileError(f"`{expr.dtype}` and `{dtype}` differ in width", hint=hint)
        return Value(expr if expr.dtype == dtype else fold("bitcast", expr, dtype=dtype))


def _exactly(op: str, *numbers: int) -> Value:
    """Integer literals are folded as Python would, without wrapping."""
    if op == "pow":
        if (abs(numbers[0]).bit_length() - 1) * numbers[1] > limits.LITERAL_BITS:
            raise CompileError(_TOO_LARGE)
        return literal(numbers[0] ** numbers[1])
    if op == "shl" and numbers[0] and numbers[1] > limits.LITERAL_BITS:
        raise CompileError(_TOO_LARGE)
    return literal(integer_operators(2 * limits.LITERAL_BITS)[op](*numbers))


def _compare_signs(op: str, left: Expr, right: Expr) -> Expr:
    """Compares a signed with an unsigned integer by their values."""
    if U64 not in (left.dtype, right.dtype):
        return fold(op, cast(left, I64), cast(right, I64), dtype=BOOL)
    signed = right if left.dtype == U64 else left
    negative = fold("lt", cast(signed, I64), Const(0), dtype=BOOL)
    then = op == "ne" or (op != "eq" and signed is left)
    return fold("select", negative, TRUE if then else FALSE, fold(op, cast(left, U64), cast(right, U64), dtype=BOOL))

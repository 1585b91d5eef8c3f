"""What each operator means on scalars, for constant folding, host conditions and the interpreter.

Values are Python numbers. A float holds exactly a value of its type, and an integer is within its type's limits.
"""

import math
import operator
import struct
from collections.abc import Callable, Mapping
from functools import cache

from .nodes import Const, Expr, Number, Op, Var
from .types import BF16, F32, F64, DType

Function = Callable[..., Number]

_FLOATS = {bits: struct.Struct(code) for bits, code in ((16, "<e"), (32, "<f"), (64, "<d"))}


def evaluate(expr: Expr, values: Mapping[Var, Number]) -> Number:
    """The value of an expression that holds no loads."""
    if isinstance(expr, Const):
        return converter(expr.dtype)(expr.value) if expr.dtype.is_float else expr.value
    if isinstance(expr, Var):
        return converter(expr.dtype)(values[expr]) if expr.dtype.is_float else values[expr]
    assert isinstance(expr, Op), "a load has no value here"
    args = expr.args
    match expr.op:
        case "and":
            return all(evaluate(arg, values) for arg in args)
        case "or":
            return any(evaluate(arg, values) for arg in args)
        case "select":
            return evaluate(args[1] if evaluate(args[0], values) else args[2], values)
    return meaning(expr.op, args[0].dtype, expr.dtype)(*[evaluate(arg, values) for arg in args])


@cache
def meaning(op: str, operand: DType, result: DType) -> Function:
    """The function that an operator computes. `and`, `or` and `select` are left to the caller, being lazy."""
    fit = converter(result)
    if op == "cast":
        return _saturating(result) if operand.is_float and result.is_integer else fit
    if op == "bitcast":
        return lambda x: _from_bits(_to_bits(x, operand), result)
    if op in COMPARISONS:
        return COMPARISONS[op]
    if op == "fma":
        return lambda a, b, c: fit(_fma(a, b, c, result))
    exact = FLOAT_OPERATORS[op] if operand.is_float else integer_operators(operand.bits)[op]
    return lambda *args: fit(exact(*args))


@cache
def converter(dtype: DType) -> Function:
    """Rounds a number to a float type, or wraps an integer to an integer type."""
    if dtype.kind == "bool":
        return bool
    if dtype.is_integer:
        low, high = dtype.limits
        return lambda x: (x - low) % (high - low + 1) + low
    pack, unpack = _FLOATS[dtype.bits].pack, _FLOATS[dtype.bits].unpack
    wide, brain = dtype == F64, dtype == BF16

    def rounded(x: Number) -> float:
        try:
            if wide:
                return float(x)
            if isinstance(x, int):
                x = _sticky(x)
            return _bfloat(x) if brain else float(unpack(pack(x))[0])
        except OverflowError:
            return math.inf if x > 0 else -math.inf

    return rounded


def _sticky(n: int) -> float:
    """Rounds to odd, so that rounding again to a narrower type is right."""
    excess = max(abs(n).bit_length() - 53, 0)
    return math.ldexp(n >> excess | (n % (1 << excess) != 0), excess)


def _bfloat(x: float) -> float:
    if not math.isfinite(x):
        return x
    unit = max(math.frexp(x)[1] - 8, -133)
    size = math.ldexp(round(math.ldexp(abs(x), -unit)), unit)
    return math.copysign(size if size < 2.0**128 else math.inf, x)


def _saturating(dtype: DType) -> Function:
    low, high = dtype.limits
    return lambda x: 0 if x != x else int(min(max(x, low), high))


def _to_bits(x: Number, dtype: DType) -> int:
    if dtype == BF16:
        return _to_bits(x, F32) >> 16
    return int.from_bytes(_FLOATS[dtype.bits].pack(x), "little") if dtype.is_float else int(x) % (1 << dtype.bits)


def _from_bits(bits: int, dtype: DType) -> Number:
    if dtype == BF16:
        return _from_bits(bits << 16, F32)
    if dtype.is_float:
        return float(_FLOATS[dtype.bits].unpack(bits.to_bytes(dtype.bytes, "little"))[0])
    return converter(dtype)(bits)


@cache
def integer_operators(bits: int) -> dict[str, Function]:
    """The operators on integers of this width, before their results wrap."""
    size = 1 << bits
    return {
        **_SHARED,
        "min": min,
        "max": max,
        "floordiv": lambda a, b: a // b if b else 0,
        "mod": lambda a, b: a % b if b else 0,
        "pow": lambda a, b: pow(a, b, size) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0,
        "not": operator.not_,
        "bitand": operator.and_,
        "bitor": operator.or_,
        "bitxor": operator.xor,
        "invert": operator.invert,
        "shl": lambda a, b: a << b if 0 <= b < bits else 0,
        "shr": lambda a, b: a >> (b if 0 <= b < bits else bits),
        "popcount": lambda a: (a % size).bit_count(),
        "clz": lambda a: bits - (a % size).bit_length(),
    }


def _total(function: Callable[[float], float], pole: float = math.nan) -> Callable[[float], float]:
    """A `math` function with IEEE's results in place of Python's exceptions."""

    def total(x: float) -> float:
        try:
            return function(x)
        except OverflowError:
            return math.inf
        except ValueError:
            return -math.inf if x == pole else math.nan

    return total


def _integral(function: Callable[[float], int]) -> Function:
    return lambda x: math.copysign(function(x), x) if math.isfinite(x) else x


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _power(a: float, b: float) -> float:
    try:
        return math.pow(a, b)
    except (OverflowError, ValueError):
        if a < 0 and b % 1:
            return math.nan
        return math.copysign(math.inf, a) if b % 2 == 1 else math.inf


def _fma(a: float, b: float, c: float, dtype: DType) -> float:
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    (p, q), (r, s), (t, u) = a.as_integer_ratio(), b.as_integer_ratio(), c.as_integer_ratio()
    top, bottom = p * r * u + t * q * s, q * s * u
    try:
        return top / bottom if dtype == F64 else _sticky(top) / bottom
    except OverflowError:
        return math.inf if top > 0 else -math.inf


COMPARISONS: dict[str, Function] = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}

_SHARED: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": operator.abs,
}

_sqrt = _total(math.sqrt)

FLOAT_OPERATORS: dict[str, Function] = {
    **_SHARED,
    **{name: _total(getattr(math, name)) for name in "exp exp2 expm1 sin cos tan asin acos tanh erf".split()},
    **dict.fromkeys(("div", "rough_div"), _divide),
    "floordiv": lambda a, b: a // b if b else _divide(a, b),
    "mod": lambda a, b: a % b if b else math.nan,
    "pow": _power,
    "min": lambda a, b: a if a <= b or a != a else b,
    "max": lambda a, b: a if a >= b or a != a else b,
    "fmin": lambda a, b: a if a <= b or b != b else b,
    "fmax": lambda a, b: a if a >= b or b != b else b,
    **dict.fromkeys(("sqrt", "rough_sqrt"), _sqrt),
    "rsqrt": lambda x: _divide(1.0, _sqrt(x)),
    "log": _total(math.log, pole=0),
    "log2": _total(math.log2, pole=0),
    "log1p": _total(math.log1p, pole=-1),
    "atan2": math.atan2,
    "floor": _integral(math.floor),
    "ceil": _integral(math.ceil),
    "round": _integral(round),
    "isnan": math.isnan,
    "isinf": math.isinf,
}

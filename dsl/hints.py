"""Advice for what people bring from Python, NumPy and C."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from tkc.ir.errors import Span
from tkc.ir.types import DTYPES

# NumPy's and C's names for the element types.
TYPE_NAMES = {
    **{f"{t.kind}{t.bits}": t.name for t in DTYPES.values() if t.name not in ("bool", "bf16")},
    "bfloat16": "bf16", "half": "f16", "float": "f32", "double": "f64", "int": "i32", "long": "i64",
    "uint": "u32", "short": "i16", "char": "i8", "uchar": "u8", "size_t": "i64",
}  # fmt: skip

_RESPELT = {
    **TYPE_NAMES,
    "true": "True", "false": "False", "minimum": "min", "maximum": "max", "clip": "clamp", "fabs": "abs",
    "arcsin": "asin", "arccos": "acos", "arctan2": "atan2", "rint": "round", "prange": "parallel",
    "pow": "x ** y", "power": "x ** y", "atan": "atan2(x, 1)", "log10": "log(x) / log(10)",
    "sinh": "(expm1(x) - expm1(-x)) / 2", "cosh": "(exp(x) + exp(-x)) / 2", "sigmoid": "1 / (1 + exp(-x))",
    "sign": "(x > 0) - (x < 0)", "divmod": "x // y, x % y",
    "where": "a if condition else b", "INFINITY": "inf", "NAN": "nan", "M_PI": "pi", "arange": "range",
}  # fmt: skip

_ADVICE = {
    ("len", "shape", "size"): "name the extent in the tensor's type, as in `X: f32[N]`, and use `N`",
    ("sum", "dot", "mean", "prod", "any", "all", "argmin", "argmax"): "write the loop; tkc finds the reduction",
    ("zeros", "empty", "zeros_like"): "declare a scratch tensor, which starts as zeros: `T: f32[M, N]`",
    ("fmod",): "write `x % y`, which takes the sign of `y` as in Python",
    ("reversed",): "count down with `range(N - 1, -1, -1)`",
    ("enumerate", "zip"): "loop over the indices: `for i in range(N):`",
    ("print", "printf"): "a kernel cannot print; write the value to an `out` tensor",
    ("threadIdx", "blockIdx", "get_global_id"): "write the loop over all elements; tkc spreads it over the threads",
}

# The first pattern that matches a line with a syntax error gives the hint. `§` stands where the error is.
_HABITS = (
    (r"\x00", "the file is not UTF-8 text; save it as UTF-8"),
    (r"^\s*(import|from)\b", "nothing is imported: `exp`, `sqrt` and the other functions are built in"),
    (r"^\s*§?(//|/\*)", "comments start with `#`"),
    (r"^\s*§?for\s*\(.*;", "write `for i in range(N):`"),
    (r"^\s*else\s+§if\b", "write `elif`"),
    (r"^\s*§else\b", "`else` goes with an `if` at the same indentation; loops have none"),
    (r"&§&", "write `and`"),
    (r"\|§\|", "write `or`"),
    (r"§!", "write `not`"),
    (r"§\?", "write `a if condition else b`"),
    (r"(\+\+|--)\s*§", "write `x += 1` or `x -= 1`"),
    (r"§[{}]", "a block is a `:` and then indented lines"),
    (r"\S\s*§@", "there are no whole-tensor operations; write the loops"),
    (r"^\s*§def", "a kernel is written `kernel name(...):`, and its one decorator is `@fast_math`"),
    (r"^\s*@.*§", "`@fast_math` goes on its own line above a `kernel`"),
    (r"^(kernel|def)\b.*(\[§:|\]§\[)", "a shape names each extent in one pair of brackets: `A: f32[M, N]`"),
    (r"^(kernel|def)\b.*§in\b", "an input needs no marker: `X: f32[N]`"),
    (r"\[[^\]]*§:", "there are no slices; loop over the elements"),
    (r"[\[(].*§for\b", "there are no comprehensions; write the loop"),
    (r"^\s*(if|elif|while)\b.*§=", "compare with `==`"),
    (r"\(.*\w\s*§=", "arguments are passed by position"),
    (r"\blambda\b", "write a `def` at the top of the file"),
    (r"§(is|in)\b|§not\s+in\b", "compare with `==`, `!=`, `<` or `<=`"),
    (r"^\s*(const|float|double|int|auto|let|var|[fiu]\d+)\s", "declare a variable as `x = 0.0` or `x: f32 = 0`"),
    (r"^kernel\b.*§->", "a kernel returns its `out` parameters, as in `out Y: f32[N]`"),
    (r"->\s*\w+\s*\[.*§", "a `def` returns one type, or several as `-> (f32, i32)`"),
    (r"^(kernel|def)\b.*§\.", "types are written `f32`, `i32`, `f16` and so on"),
)


def for_syntax(span: Span) -> str:
    cut = span.column - 1
    line = f"{span.text[:cut][-200:]}§{span.text[cut:][:200]}"
    return next((hint for pattern, hint in _HABITS if re.search(pattern, line)), "")


def for_literal(text: str) -> str:
    if match := re.fullmatch(r"([\d.]+(?:[eE][+-]?\d+)?)[fFuUlL]+", text[:100]):
        return f"write `{match[1]}`: a literal takes the type of the other operand"
    return ""


def for_name(name: str, known: Iterable[str]) -> str:
    if name in _RESPELT:
        return f"write `{_RESPELT[name]}`"
    return next((advice for names, advice in _ADVICE.items() if name in names), "") or nearest(name, known)


def nearest(name: str, known: Iterable[str]) -> str:
    words = sorted(known)
    close = [word for word in words if word.lower() == name.lower()] or get_close_matches(name[:100], words, 1)
    return f"did you mean `{close[0]}`?" if close else ""

"""Every operator and cast against NumPy over edge values: at run time on each device, and folded."""

import math
import re
from fractions import Fraction
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from harness import NUMPY

import tkc
from tkc import dsl
from tkc.ir.nodes import Const


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def edges(name):
    """No subnormals, which a device may flush."""
    dtype = NUMPY[name]
    if name == "bool":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        near = [0, 1, 2, 3, 7, 31, 32, 63, 64, -1, -2, -7, 257, 2049, 65520, 2**24 + 2**16 + 1, 2**62 + 2**38 + 1]
        return np.array(sorted({low, low + 1, high - 1, high, *(n for n in near if low <= n <= high)}), dtype)
    limits = ml_dtypes.finfo(dtype)
    sizes = [0, 1, 2, 3, 7, 0.1, 0.5, 1.5, 2.5, 1e-4, 0.9999, math.pi, 41, 80, 255.9, 1e5, 2**31, 2**63, 1e20, math.inf]
    sizes += [1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30, 65519, 65520, float(limits.max), 4 * float(limits.tiny)]
    return np.array([*sizes, *(-float(size) for size in sizes), math.nan]).astype(dtype)


def each(function):
    return lambda a, b: np.array([function(x, y) for x, y in zip(a.tolist(), b.tolist())], object)


def bits(a):
    return a.view(f"u{a.itemsize}")


def fused(a, b, c):
    if not 1e-30 < abs(a * b) < 1e30:
        return a * b + c
    return float(Fraction(float(a)) * Fraction(float(b)) + int(c))


def int_power(a, b):
    return np.where(b >= 0, a ** np.maximum(b, 0), np.where(abs(a) == 1, a ** (b & 1), 0))


# The text is also the NumPy expression, unless another is given.
BOTH = {
    **dict.fromkeys(["a + b", "a - b", "a * b", "-a", "abs(a)", "a < b", "a <= b", "a > b", "a >= b", "a == b"]),
    **dict.fromkeys(["a != b", "a // b", "a % b", "a ** 2", "a // 3", "a % 3"]),
    "min(a, b)": np.minimum,
    "max(a, b)": np.maximum,
    "fmin(a, b)": np.fmin,
    "fmax(a, b)": np.fmax,
    "clamp(a, 1, b)": lambda a, b: np.minimum(np.maximum(a, a.dtype.type(1)), b),
    "a if b else 5": lambda a, b: np.where(b, a, 5),
    "not a": lambda a, b: np.logical_not(a),
}
INTEGER = {
    **BOTH,
    **dict.fromkeys(["a & b", "a | b", "a ^ b", "~a", "a << b", "a >> b", "a // 4", "a % 4", "a >> 3", "a ** 5"]),
    "a ** b": int_power,
    "a + 1 > a": lambda a, b: a != np.iinfo(a.dtype).max,
    "popcount(a)": lambda a, b: each(lambda x, _: x.bit_count())(bits(a), b),
    "clz(a)": lambda a, b: 8 * a.itemsize - each(lambda x, _: x.bit_length())(bits(a), b),
}
FLOAT = {
    **BOTH,
    **dict.fromkeys(["floor(a)", "ceil(a)", "round(a)", "isnan(a)", "isinf(a)", "0 * a"]),
}
# The errors that OpenCL allows, in units in the last place.
ULPS = {
    "a / b": 2.5, "sqrt(a)": 3, "rsqrt(a)": 2, "exp(a)": 3, "exp2(a)": 3, "expm1(a)": 3, "log(a)": 3,
    "log2(a)": 3, "log1p(a)": 2, "sin(a)": 4, "cos(a)": 4, "tan(a)": 5, "asin(a)": 4, "acos(a)": 4,
    "atan2(a, b)": 6, "tanh(a)": 5, "erf(a)": 16, "a ** b": 16, "fma(a, b, -1)": 0.5,
}  # fmt: skip
FUNCTIONS = {
    **{name: getattr(np, name) for name in "floor ceil round isnan isinf sqrt exp exp2 expm1 log log2 log1p".split()},
    **{name: getattr(np, name) for name in "sin cos tan tanh".split()},
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan2": np.arctan2,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "erf": lambda a: np.array([math.erf(x) for x in a]),
    "fma": np.vectorize(fused, [np.longdouble]),
}


def operators(name):
    return FLOAT | dict.fromkeys(ULPS) if name[0] == "f" else INTEGER


def check(text, got, a, b):
    oracle = operators(a.dtype.kind).get(text)
    inexact = a.dtype.kind == "f" and text in ULPS
    x, y = (a.astype(np.longdouble), b.astype(np.longdouble)) if inexact else (a, b)
    if inexact and text == "a ** b":  # the C library's long double version goes wrong at infinity
        oracle = lambda x, y: np.where(np.isinf(x), a**b, x**y)  # noqa: E731
    exact = oracle(x, y) if oracle else eval(text, {"a": x, "b": y, **FUNCTIONS})
    want = exact.astype(a.dtype)
    right = got == want
    if a.dtype.kind == "f":
        limits = np.finfo(a.dtype)
        right |= (np.isnan(got) & np.isnan(want)) | ((got == 0) & (abs(want) <= limits.tiny))
        if "//" in text:  # among floats this large, the floor is the quotient, with its rounding
            right |= (abs(want) > 2.0 ** (limits.nmant - 1)) & np.isclose(got, want, 3 * limits.eps)
        if inexact:
            unit = np.spacing(np.minimum(abs(want), limits.max / 1.5))
            right |= np.isfinite(want) & (abs(got - exact) <= (ULPS[text] + 0.01) * unit)
    wrong = [f"a={a[i]!r}, b={b[i]!r} gives {got[i]!r}, not {want[i]!r}" for i in np.flatnonzero(~right)]
    return [f"{text}: {len(wrong)} wrong; {'; '.join(wrong[:3])}"] if wrong else []


def pairs(name):
    a, b = np.meshgrid(edges(name), edges(name))
    return a.ravel(), b.ravel()


WIDE = ["i32", "u32", "i64", "u64", "f32", "f64"]


@pytest.mark.parametrize("name", WIDE)
def test_operators(name, device):
    texts = list(operators(name))
    head = f"kernel k(A: {name}[N], B: {name}[N], out Y: {name}[{len(texts)}, N]):\n for i in range(N):\n"
    body = "".join(f"  Y[{n}, i] = {text}\n" for n, text in enumerate(texts))
    a, b = pairs(name)
    results = tkc.parse(f"{head}  a, b = A[i], B[i]\n{body}").k.on(device)(a, b)
    assert not [fault for text, got in zip(texts, results) for fault in check(text, got, a, b)]


def spelt(value, name):
    return f"{name}({float(value) if name in ('f16', 'bf16', 'f32', 'f64') else int(value)})"


def folded(texts, name):
    """The constant that the front end makes of each expression."""
    body = "".join(f" y = {text}\n" for text in texts)
    stores = dsl.parse(f"kernel k(out y: {name}):\n{body}").kernels["k"].body
    assert all(isinstance(store.value, Const) for store in stores)
    return np.array([store.value.value for store in stores], NUMPY[name])


@pytest.mark.parametrize("name", WIDE)
def test_folded_operators(name):
    random, faults = np.random.default_rng(0), []
    for text in operators(name):
        a = edges(name)
        b = random.permutation(a)
        b = np.maximum(b, 0) if text == "a ** b" and name[0] == "i" else b  # a negative constant is refused
        texts = [re.sub(r"\b[ab]\b", lambda m, p=p: spelt(p[m[0] == "b"], name), text) for p in zip(a, b)]
        faults += check(text, folded(texts, name), a, b)
    assert not faults


def test_literals_fold_as_in_python():
    numbers = ["7", "(-7)", "2", "(-2)", "2.5", "(-0.5)", "2 ** 70"]
    texts = [f"{a} {op} {b}" for a, b in product(numbers, numbers) for op in "+ - * / // % < ==".split()]
    texts += [
        "2 ** -2",
        "-2 ** 2",
        "2 ** 3 ** 2",
        "(1 << 80) >> 78",
        "~5 & 0xF0 | 0b11 ^ 0o7",
        "True + True",
        "1_0.0e-1",
    ]
    assert folded(texts, "f64").tolist() == [float(eval(text)) for text in texts]


def converted(values, to):
    """What a cast gives, by exact arithmetic."""
    exact = values.tolist() if values.dtype.kind in "iub" else values.astype(float).tolist()
    if to == "bool":
        return np.array([x != 0 for x in exact])
    if to[0] in "iu":
        low, high = np.iinfo(NUMPY[to]).min, np.iinfo(NUMPY[to]).max
        wrapped = [(x - low) % (high - low + 1) + low if isinstance(x, int) else x for x in exact]
        return np.array([0 if x != x else int(min(max(x, low), high)) for x in wrapped], NUMPY[to])
    # NumPy reaches bf16 by way of f32, rounding twice, so round to the right number of bits first.
    digits = ml_dtypes.finfo(NUMPY[to]).nmant + 1
    units = [Fraction(2) ** (math.frexp(x)[1] - digits) if x and math.isfinite(x) else None for x in exact]
    rounded = [round(Fraction(x) / unit) * unit if unit else x for x, unit in zip(exact, units)]
    return np.array([math.inf * (1 if x > 0 else -1) if abs(x) >= 2**1024 else float(x) for x in rounded]).astype(
        NUMPY[to]
    )


def assert_converted(got, values, source, to):
    want = converted(values, to)
    if to[0] == "f" or to == "bf16":
        got, want = (
            np.where(abs(x) < ml_dtypes.finfo(NUMPY[to]).tiny, 0, x) for x in (got.astype(float), want.astype(float))
        )
    np.testing.assert_array_equal(got, want, f"{to}({source}) of {values[got != want]}")


@pytest.mark.parametrize("sources", ["f16 bf16 f32 f64", "bool i8 u8 i16 u16 i32 u32 i64 u64"])
def test_casts(sources, device):
    sources = sources.split()
    params = [f"from_{s}: {s}[N]" for s in sources] + [f"out to_{t}: {t}[{len(sources)}, N]" for t in NUMPY]
    body = "".join(f"  to_{t}[{n}, i] = {t}(from_{s}[i])\n" for n, s in enumerate(sources) for t in NUMPY)
    kernel = tkc.parse(f"kernel k({', '.join(params)}):\n for i in range(N):\n{body}").k.on(device)
    inputs = [np.resize(edges(source), 64) for source in sources]
    for to, results in zip(NUMPY, kernel(*inputs)):
        for source, values, got in zip(sources, inputs, results):
            assert_converted(got, values, source, to)


@pytest.mark.parametrize("to", NUMPY)
def test_folded_casts(to):
    for source in "bf16", "f32", "f64", "i8", "i64", "u64":
        values = edges(source)
        assert_converted(folded([f"{to}({spelt(x, source)})" for x in values], to), values, source, to)


def test_promotion_is_numpys():
    for left, right in product([name for name in NUMPY if name != "bool"], repeat=2):
        a, b = (NUMPY[n if n[-2:] in ("32", "64") else "f32" if "f" in n else "i32"] for n in (left, right))
        text = f"kernel k(a: {left}, b: {right}):\n x = a + b"
        if {a.kind, b.kind} == {"i", "u"} and {left[0], right[0]} == {"i", "u"}:
            with pytest.raises(tkc.CompileError, match="no common type"):
                dsl.parse(text)
            continue
        same = [dtype for dtype in (a, b) if dtype.kind == max(a.kind, b.kind, key="iuf".index)]
        assert NUMPY[dsl.parse(text).kernels["k"].body[0].buffer.dtype.name] == np.result_type(*same), text


def test_mixed_signs_compare_by_value(device):
    kernel = tkc.parse("""
kernel k(S: i64[M], U: u64[N], out Y: bool[M, N, 6]):
    for i, j in grid(M, N):
        Y[i, j, 0], Y[i, j, 1], Y[i, j, 2] = S[i] < U[j], U[j] <= S[i], S[i] == U[j]
        Y[i, j, 3], Y[i, j, 4], Y[i, j, 5] = i32(S[i]) < u32(U[j]), U[j] != -1, i32(S[i]) < 2**40
""").k.on(device)
    s, u = edges("i64"), edges("u64")
    rows = zip(s.tolist(), s.astype(np.int32).tolist())
    want = [[[a < b, b <= a, a == b, low < b % 2**32, True, True] for b in u.tolist()] for a, low in rows]
    assert kernel(s, u).tolist() == want


def test_bitcasts_and_exact_quotients(device):
    kernel = tkc.parse("""
kernel k(W: u32[N], out F: f32[3, N], out I: i64[6, N]):
    for i in range(N):
        F[0, i], F[1, i], F[2, i] = bitcast(W[i], f32), bitcast(W[i], f16), bitcast(W[i], bf16)
        x = f32(i + 1)
        I[0, i], I[1, i], I[2, i] = bitcast(x, u32), bitcast(f16(x), u16), bitcast(-x, i32)
        I[3, i], I[4, i], I[5, i] = i32(f32(W[i] % 999 + 1) * x / x), i32(floor(x / 7)), x / 10 == f32((i + 1) // 10)
""").k.on(device)
    words = np.random.default_rng(0).integers(0, 2**32, 2000, np.uint32) | 0x00800480  # normal in each format
    floats, ints = kernel(words)
    low, x = words.astype(np.uint16), np.arange(1, 2001, dtype=np.float32)
    views = [words.view(np.float32), low.view(np.float16), low.view(ml_dtypes.bfloat16)]
    np.testing.assert_array_equal(floats, [view.astype(np.float32) for view in views])
    np.testing.assert_array_equal(ints[:3], [bits(x), bits(x.astype(np.float16)), (-x).view(np.int32)])
    np.testing.assert_array_equal(ints[3:], [words % 999 + 1, x // 7, x % 10 == 0])


def test_remainders_of_floats_are_exact_in_every_lane():
    text = "kernel f(A: T[N], B: T[N], out Y: T[N]):\n    for i in range(N):\n        Y[i] = A[i] % B[i]\nT = f32\n"
    random = np.random.default_rng(0)
    for name, dtype in ("f32", np.float32), ("f64", np.float64):
        b = random.normal(size=1 << 16).astype(dtype)
        a = b * (2 ** random.uniform(0, 22, b.shape)).round().astype(dtype)  # as near a whole quotient as can be
        a[:3], b[20:23] = (np.inf, np.nan, 1e30), (np.inf, 0, -np.inf)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(tkc.parse(text, T=name).f.on("opencl")(a, b), a % b)

"""Every operator and conversion, as each dialect prints it, against `evaluate` on edge and random values."""

import itertools
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import toolchains
from plans import BLOCK, array, index, plan_of, run

from tkc.codegen import emit
from tkc.codegen.targets import target_for
from tkc.ir.evaluate import evaluate
from tkc.ir.nodes import Const, Load, Op, Store, Var
from tkc.ir.plan import Let
from tkc.ir.types import BOOL, DTYPES, F32, F64, I32, I64, U32, U64
from tkc.ir.walk import rewrite
from tkc.runtime.memory import host_type

COUNT = 1024
ULPS = {"sqrt": 3, "rsqrt": 2, "exp": 3, "exp2": 3, "expm1": 3, "log": 3, "log2": 3, "log1p": 2, "sin": 4, "cos": 4}
ULPS |= {"tan": 5, "asin": 4, "acos": 4, "atan2": 6, "tanh": 5, "erf": 16, "pow": 16}
GROUPS = {
    "integers": lambda: [case for t in (I32, U32, I64, U64) for case in integer_cases(t)] + bool_cases(),
    "floats": lambda: float_cases(F32) + float_cases(F64),
    "casts": lambda: cast_cases(),
}


@cache
def operands(dtype):
    return tuple(Var(f"{name}_{dtype}", dtype) for name in "abc")


def op(name, *args, dtype=None):
    first = next(arg for arg in args if not isinstance(arg, int | float))
    result = BOOL if name in ("lt", "le", "eq", "ne", "isnan", "isinf") else first.dtype
    return Op(name, tuple(map(first.like, args)), dtype or result)


def shared_cases(t):
    a, b, c = operands(t)
    cases = [op(name, a, b) for name in "add sub mul min max floordiv mod pow lt le eq ne".split()]
    choice = Op("select", (op("and", a < b, op("not", b < c)), a, Op("select", (a.equals(c), b, c), t)), t)
    return [*cases, op("neg", a), op("abs", a), op("neg", op("neg", a)), a - (b - c), a * 0, choice]


def integer_cases(t):
    a, b, c = operands(t)
    cases = [op(name, a, b) for name in "bitand bitor bitxor shl shr".split()]
    cases += [op(name, a) for name in "invert popcount clz".split()]
    cases += [op(name, a, n) for name in ("floordiv", "mod", "shl", "shr") for n in (0, 1, 7, 8, 64)]
    cases += [op("bitand", a + b, op("bitor", b, c)), a * b + c, a + 1 > a, *(a + limit for limit in t.limits)]
    return shared_cases(t) + cases


def bool_cases():
    a, b, _ = operands(BOOL)
    return [op(name, a, b) for name in "and or bitand bitor bitxor eq ne".split()]


def float_cases(t):
    a, b, c = operands(t)
    cases = [
        op(name, a) for name in [*ULPS, "floor", "ceil", "round", "isnan", "isinf"] if name not in ("pow", "atan2")
    ]
    cases += [op(name, a, b) for name in ("div", "fmin", "fmax", "atan2")] + [op("fma", a, b, c)]
    cases += [Op("select", (a < b, Const(x, t), a), t) for x in (-math.inf, math.nan, -0.0, 1e-20, math.pi, 1e30)]
    return shared_cases(t) + cases


def cast_cases():
    pairs = list(itertools.permutations(DTYPES.values(), 2))
    cases = [op("cast", operands(a)[0], dtype=b) for a, b in pairs]
    cases += [op("bitcast", operands(a)[0], dtype=b) for a, b in pairs if a.bits == b.bits and BOOL not in (a, b)]
    narrow = [(t, Const(1.7 if t.is_float else t.limits[0], t)) for t in DTYPES.values() if t.bits < 32]
    return cases + [Op("select", (operands(BOOL)[0], operands(t)[0], value), t) for t, value in narrow]


@cache
def samples(dtype, count=COUNT):
    """Three columns: every pair of edge values, then random ones of every magnitude."""
    random = np.random.default_rng(dtype.bits)
    if dtype.is_float:
        edges = [
            0.0,
            -0.0,
            1,
            -1,
            0.5,
            -2.5,
            3,
            41,
            1e5,
            2.0**31,
            -(2.0**63),
            3e38,
            1e-30,
            math.inf,
            -math.inf,
            math.nan,
        ]
        spread = 10 ** random.uniform(-1, 1, (3, count)) ** random.choice([1, 3, 5], (3, count))
        power = random.choice([1, 1, 1, 2.5, 6, 37 if dtype.bits < 64 else 300], (3, count))
        rest = random.choice([-1, 1], (3, count)) * spread**power
        rest[0, -4:] = 1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 65520, 3 * 2**-25  # at or just past a tie in 16 bits
    else:
        low, high = dtype.limits
        edges = sorted({min(max(n, low), high) for n in (low, low + 1, -7, -2, -1, 0, 1, 2, 7, 31, 32, 63, 64, high)})
        rest = random.integers(low, high, (3, count), "u8" if low == 0 else "i8", endpoint=True)
        rest >>= random.integers(0, dtype.bits if high > 1 else 1, (3, count)).astype(rest.dtype)
        if dtype.bits >= 32:
            rest[0, -1] = 2**30 + 2**22 + 1  # just past a tie in bf16
    pairs = np.array(list(itertools.product(edges, edges)), rest.dtype).T
    rest[:2, : pairs.shape[1]] = pairs
    with np.errstate(over="ignore"):
        return rest.astype(host_type(dtype))


@cache
def expected(group, count=COUNT):
    """Each case with its results."""
    rows = []
    for case in GROUPS[group]():
        columns = {v: samples(v.dtype, count)[operands(v.dtype).index(v)] for v in case.free}
        lists = [(c.astype("f8") if v.dtype.is_float else c).tolist() for v, c in columns.items()]
        rows.append((case, [evaluate(case, dict(zip(columns, values))) for values in zip(*lists)], columns))
    return rows


def table_plan(target, cases, lanes=1, count=COUNT):
    """Reads three columns of each type, and writes a row of a table for each case."""
    used = sorted({var.dtype for case in cases for var in case.free}, key=str)
    inputs = {t: array(f"in_{t}", t, 3 * count) for t in used}
    outputs = {t: array(f"out_{t}", t, len(cases) * count) for t in sorted({case.dtype for case in cases}, key=str)}
    wide = {var: Var(var.name, t.vector(lanes)) for t in used for var in operands(t)}

    def at(buffer, row):
        return Load(buffer, (index(BLOCK, lanes, row * count),), buffer.dtype.vector(lanes))

    def widen(expr):
        if isinstance(expr, Const):
            return Op("broadcast", (expr,), expr.dtype.vector(lanes)) if lanes > 1 else expr
        return wide[expr] if isinstance(expr, Var) else replace(expr, dtype=expr.dtype.vector(lanes))

    body = [Let(wide[var], at(inputs[t], row)) for t in used for row, var in enumerate(operands(t))]
    body += [Store(at(outputs[case.dtype], row), rewrite(case, widen)) for row, case in enumerate(cases)]
    return plan_of(target, [*inputs.values(), *outputs.values()], body, count // lanes), inputs, outputs


def errors(case, got, want):
    """How far off each result is, in units of the last place."""
    if not case.dtype.is_float:
        return (got != np.array(want, got.dtype)).astype(float)
    with np.errstate(all="ignore"):
        got, want = got.astype("f8"), np.array(want, "f8")
        least = np.finfo("f8" if case.dtype == F64 else "f4").tiny
        distance = abs(got - want) / np.spacing(abs(want).astype("f8" if case.dtype == F64 else "f4"))
        flushed = (abs(want) <= least) & (abs(got) <= least) & (want != 0)
        same = (got == want) & ((np.signbit(got) == np.signbit(want)) | case.op.endswith(("min", "max")))
        distance = np.where((distance == 0) | np.isnan(distance), np.inf, distance)
        return np.where(same | flushed | (np.isnan(got) & np.isnan(want)), 0, distance)


def check(device, target, group, lanes=1, count=COUNT):
    rows = expected(group, count)
    plan, inputs, outputs = table_plan(target, [case for case, _, _ in rows], lanes, count)
    empty = [np.zeros((len(rows), count), host_type(t)) for t in outputs]
    results = dict(zip(outputs, run(device, plan, [*(samples(t, count) for t in inputs), *empty])[len(inputs) :]))
    failures = []
    for row, (case, want, columns) in enumerate(rows):
        got = results[case.dtype][row]
        off = errors(case, got, want)
        if case.op == "bitcast" and case.args[0].dtype.is_float:  # a NaN has many encodings
            off[np.isnan(columns[case.args[0]].astype("f8"))] = 0
        worst = int(np.argmax(off))
        if off[worst] > (ULPS.get(case.op, 0) if case.dtype.is_float else 0):
            given = {var.name: column[worst] for var, column in columns.items()}
            failures.append(f"{case.op} to {case.dtype} of {given}: {got[worst]}, not {want[worst]} ({off[worst]} ulp)")
    assert not failures, "\n".join(failures)


@pytest.mark.devices("opencl", "vulkan", "hip", "cuda")
@pytest.mark.parametrize("group", GROUPS)
def test_scalars(device, group):
    check(device, device.target, group)


@pytest.mark.parametrize("group", GROUPS)
def test_scalars_as_printed_for_a_modest_opencl_gpu(gpu_like, group):
    check(gpu_like, replace(gpu_like.target, features=gpu_like.target.features | {"inexact_division"}), group)


@pytest.mark.devices("opencl")
@pytest.mark.parametrize(("group", "lanes"), [*((group, 16) for group in GROUPS), ("floats", 8), ("casts", 2)])
def test_vectors(device, group, lanes):
    if device.target.kind != "cpu":
        pytest.skip("only processors compute on vectors")
    check(device, device.target, group, lanes)


@pytest.mark.devices("vulkan")
def test_narrow_types_packed_into_words(device):
    features = frozenset(name for name in device.target.features if "BitAccess" not in name)
    check(device, replace(device.target, features=features), "casts")


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "gfx1100", "gfx942"])
@pytest.mark.parametrize("fast_math", [False, True])
def test_real_compilers_accept_every_operator(arch, fast_math):
    language = "cuda" if arch.startswith("sm") else "hip"
    cases = float_cases(F32) if fast_math else [case for cases in GROUPS.values() for case in cases()]
    plan = replace(table_plan(target_for(language, arch), cases)[0], fast_math=fast_math)
    source = emit(plan)
    assert toolchains.binary(language, source.text, source.options, arch).startswith(b"\x7fELF")

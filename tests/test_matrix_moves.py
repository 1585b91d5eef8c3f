"""Products that reach a matrix unit only once their factors are packed, or their loops are distributed."""

import numpy as np
import pytest
from conftest import opens
from test_matrix_units import INSTRUCTIONS, device_for
from test_scheduler import CPU, GPU, RANDOM, build, check, numbers, used

import tkc
from tkc.codegen.targets import target_for
from tkc.ir import driver
from tkc.ir.plan import Fill

HEAD = "kernel f(A: {}[M, K], B: {}[K, N], rows: i32[M], out C: f32[M, N]):\n    for i, j in grid(M, N):\n"
SUM = "s = 0.0\nfor k in range(K):\n    {}\nC[i, j] = s"
CASES = {
    "named": ("f16 f16", SUM.format("x = A[i, k]\n    s += x * B[k, j]"), lambda a, b, rows: a @ b),
    "subtracted": ("f16 f16", SUM.format("s -= A[i, k] * B[k, j]"), lambda a, b, rows: -a @ b),
    "gathered": ("f16 f16", SUM.format("s += A[rows[i], k] * B[k, j]"), lambda a, b, rows: a[rows] @ b),
    "mixed": ("f16 i8", SUM.format("s += min(max(A[i, k], 0), 3) * B[k, j]"), lambda a, b, rows: a.clip(0, 3) @ b),
    "rounded": ("f32 f32", SUM.format("s += f16(A[i, k]) * f16(B[k, j])"), lambda a, b, rows: a @ b),
    "beside a sum": (
        "f16 f16",
        "t = 0.0\n" + SUM.format("s += A[i, k] * B[k, j]\n    t += A[i, k]") + " * t",
        lambda a, b, rows: a @ b * a.sum(1, keepdims=True),
    ),
    "two loops": (
        "f16 f16",
        SUM.format("s += A[i, k] * B[k, j]") + "\nfor k in range(1, K):\n    C[i, j] += A[i, k - 1] * B[k, j]",
        lambda a, b, rows: a @ b + a[:, :-1] @ b[1:],
    ),
}
TYPES = {"f16": np.float16, "f32": np.float32, "i8": np.int8}


def kernel(types, body, schedule=""):
    text = HEAD.format(*types.split()) + "".join(f"        {line}\n" for line in body.split("\n"))
    return tkc.parse(text + f"schedule s for f:\n    {schedule}\n" * bool(schedule)).f


def arguments(types, m=37, k=136, n=40):
    random = np.random.default_rng(0)
    a, b = (random.integers(-4, 5, shape).astype(TYPES[t]) for shape, t in zip([(m, k), (k, n)], types.split()))
    return a, b, random.integers(0, m, m).astype(np.int32)


@pytest.mark.parametrize("name", CASES)
def test_a_product_is_brought_to_the_unit(name):
    where = "cuda" if opens("cuda") else "sm_90"
    types, body, expected = CASES[name]
    f, (a, b, rows) = kernel(types, body), arguments(types)
    assert INSTRUCTIONS.search(f.source("cuda", arch="sm_90", M=37, K=136, N=40))
    np.testing.assert_array_equal(f.on(device_for(where))(a, b, rows), expected(a.astype("f4"), b.astype("f4"), rows))


@pytest.mark.parametrize(
    ("types", "product"),
    [
        ("f16 f32", "A[i, k] * B[k, j]"),
        ("f16 f16", "(A[i, k] + 1) * B[k, j]"),
        ("f16 f16", "max(A[i, k], 0.1) * B[k, j]"),
    ],
)
def test_a_factor_that_the_narrow_type_would_round_stays_off_the_unit(types, product):
    body = SUM.format(f"s += {product}")
    assert not INSTRUCTIONS.search(kernel(types, body).source("cuda", arch="sm_90", M=64, K=256, N=64))


@pytest.mark.parametrize("product", ["(A[i, k] + 1) * B[k, j]", "max(A[i, k], 0.1) * B[k, j]"])
def test_such_a_factor_is_packed_in_the_type_of_the_sum(product):
    types, body = "f16 f16", SUM.format(f"s += {product}")
    a, b, rows = arguments(types, 3, 5, 2)
    a, b = a / 7, b / 7
    packed, plain = (kernel(types, body, line).on("opencl")(a, b, rows) for line in ("pack(k)", "pass"))
    np.testing.assert_allclose(packed, plain, rtol=1e-6, atol=1e-6)


def test_plain_reads_are_not_packed():
    with pytest.raises(tkc.CompileError, match="no product of factors that are more than reads"):
        kernel("f16 f32", SUM.format("s += A[i, k] * B[k, j]"), "pack(k)").source("cuda")


NIBBLES = """
kernel f(X: T[M, K], W: u8[N, K // 2], scale: f32[N], out Y: f32[M, N]):
    assert K % 2 == 0
    for i, j, k in grid(M, N, K):
        q = W[j, k // 2] >> 4 * (k % 2) & 15
        w = T((q - 8) * scale[j])
        Y[i, j] += X[i, k] * w
"""


@pytest.mark.parametrize(("dtype", "target"), [("f16", GPU), ("f16", CPU), ("f32", GPU), ("f32", CPU)])
def test_weights_are_unpacked_once_if_many_rows_use_them(dtype, target):
    text = NIBBLES.replace("T", dtype)
    compiled, thin = (build(text, target, M=rows, N=2048, K=2048) for rows in (2048, 8))
    many, few = used(compiled), used(thin)
    assert "pack" in many - few and ("tensorize" in many) == (dtype == "f16" and target is GPU)
    if "tensorize" not in many:
        arrays = {"X": numbers(3, 6).astype(TYPES[dtype]), "W": RANDOM.integers(0, 256, (5, 3), np.uint8)}
        check(text, compiled, **arrays, scale=numbers(5))


def test_a_packed_gather_is_checked_only_where_the_loops_make_it():
    types, body, _ = CASES["gathered"]
    packed = kernel(types, body, "pack(k)").on("opencl")
    a, b, rows = arguments(types, 5, 3, 2)
    assert packed(a, b[:, :0].copy(), rows + 5).shape == (5, 0)
    with pytest.raises(tkc.BoundsError):
        packed(a, b, rows + 5)


def test_a_small_product_gets_no_scratch():
    f = kernel(*CASES["gathered"][:2])
    assert not driver.build(
        f.ir, target_for("cuda", "sm_90"), driver.Sizes({"M": 64, "K": 16, "N": 8}), None
    ).plan.scratch


@pytest.mark.parametrize(
    "loops",
    [
        "for j in range(min(i + 1, N)):\n            for k in range(K):",
        "if rows[i] > 0:\n            for j, k in grid(N, K):",
    ],
    ids=["triangle", "condition"],
)
def test_no_thread_packs_a_factor_for_itself(loops):
    head = HEAD.format("f16", "f16").replace("i, j in grid(M, N)", "i in range(M)")
    f = tkc.parse(f"{head}        {loops}\n                C[i, j] += A[rows[i], k] * abs(B[k, j])\n").f
    sizes = driver.Sizes({"M": 4096, "K": 4096, "N": 4096})
    assert not driver.build(f.ir, target_for("cuda", "sm_90"), sizes, None).plan.scratch


def test_a_thin_product_is_fetched_in_whole_lines_and_starts_from_no_tensor_of_zeros():
    text = """
kernel f(A: f16[M, K], B: f16[N, T, K], out C: f32[N, M]):
    for n, m, t in grid(N, M, T):
        s = 0.0
        for k in range(K):
            s += A[m, k] * B[n, t, k]
        C[n, m] = max(C[n, m], s)
"""
    compiled = build(text, fixed={"M": 32, "N": 5001, "T": 180, "K": 128})
    assert "tensorize" in used(compiled) and not any(isinstance(step, Fill) for step in compiled.plan.steps)
    assert any(str(directive).endswith("split(k, 64)") for directive in compiled.directives)


def test_scores_that_are_stored_beside_their_maximum_are_a_product():
    text = """
kernel f(Q: f16[B, T, 64], K: f16[B, T, 64], out Y: f32[B, T, T], out top: f32[B, T]):
    for b, i, j in grid(B, T, T):
        dot = 0.0
        for d in range(64):
            dot += Q[b, i, d] * K[b, j, d]
        Y[b, i, j] = dot / 8 - abs(i - j)
        top[b, i] = max(top[b, i], Y[b, i, j])
"""
    assert "tensorize" in used(build(text, B=64, T=512))


def test_only_the_dear_factor_is_packed():
    text = NIBBLES.replace("X: T", "X: f16").replace("T", "f32")
    scratch = build(text, M=4096, N=64, K=2048).plan.scratch
    assert [buffer.name for buffer in scratch if "packed" in buffer.name] == ["W_packed"]


def test_code_for_unknown_sizes_has_no_table_that_could_outgrow_every_argument():
    text = """
kernel f(x: f32[M], y: f32[K], V: f32[K, N], out Y: f32[M, N]):
    for i, j, k in grid(M, N, K):
        d = x[i] - y[k]
        Y[i, j] += 1 / (1 + 2 * d * d + abs(d)) * V[k, j]
"""
    assert "pack" not in used(build(text))
    assert "pack" in used(build(text, M=1024, N=1024, K=1024))

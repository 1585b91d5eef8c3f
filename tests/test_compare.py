"""Random inputs, chosen sizes, counted work, and what counts as the same result."""

import numpy as np
import pytest

import tkc
from tkc import compare, inputs, work
from tkc.screen import Screen

MODULE = """
kernel matmul(A: f32[M, K], B: f32[K, N], out C: f32[M, N]):
    for i, j, k in grid(M, N, K):
        C[i, j] += A[i, k] * B[k, j]

kernel spmv(start: i32[R + 1], column: i32[Z], value: f32[Z], x: f32[C], out y: f32[R]):
    for r in range(R):
        for p in range(start[r], start[r + 1]):
            at = column[p]
            y[r] += value[p] * x[at]

kernel pairs(at: i64[N], x: f32[M], out y: f32[N]):
    for i in range(N):
        y[i] = x[2 * at[i] + 1]

kernel picky(x: f32[N], w: f32[K], out y: f32[N - K], shift: i32):
    assert N % 3 == 0 and 2 * K < N and shift > 4
    for i in range(N - K):
        y[i] = x[i] + shift

kernel lower(A: f32[N, N], out y: f32[N]):
    for i in range(N):
        for j in range(i):
            y[i] += A[i, j]

kernel total(x: f32[N], out y: f32):
    for i in range(N):
        y += x[i]
"""


@pytest.fixture(scope="module")
def module():
    return tkc.parse(MODULE)


def test_sizes_fill_the_budget_and_keep_those_given(module):
    assert inputs.choose(module.matmul.ir, {}, 3e5) == {"M": 64, "K": 64, "N": 64}
    assert inputs.choose(module.matmul.ir, {"K": 1}, 3e5) == {"M": 512, "K": 1, "N": 512}
    assert inputs.choose(module.matmul.ir, {}, 3e5, {"M": 5, "K": 999, "N": 999}) == {"M": 5, "K": 128, "N": 128}


def test_sizes_and_scalars_meet_assertions(module):
    chosen = inputs.choose(module.picky.ir, {}, 1e4)
    assert chosen["N"] % 3 == 0 and 2 * chosen["K"] < chosen["N"] and chosen["shift"] > 4
    with pytest.raises(tkc.ArgumentError, match="no values of K, shift"):
        inputs.choose(module.picky.ir, {"N": 4}, 1e4)


def test_indices_stay_inside_and_row_starts_are_sorted(module):
    made = inputs.generate(module.spmv.ir, {"R": 50, "Z": 400, "C": 7})
    assert (np.diff(made["start"]) >= 0).all() and 300 < made["start"][-1] <= 400
    assert set(made["column"]) == set(range(7))


def test_indices_shrink_until_they_fit(module):
    arguments, got = compare.run_random(module.pairs.on("interp"), {"N": 40, "M": 20}, {})
    assert arguments["at"].max() == 9
    np.testing.assert_array_equal(got["y"], arguments["x"][2 * arguments["at"] + 1])


def test_work_is_counted(module):
    def count(kernel, **sizes):
        return work.count(kernel.ir, work.symbols(kernel.ir, sizes))

    assert count(module.matmul, M=2, K=3, N=5) == work.Work(steps=30, flops=60, chain=3, traffic=4 * 31)
    assert count(module.lower, N=101).flops == 101 * 100 / 2
    assert count(module.spmv, R=1, Z=1, C=1).guessed


def test_a_reordered_sum_passes_and_a_short_one_fails(module):
    kernel, x = module.total.on("opencl"), np.random.default_rng(0).random(1 << 20, np.float32)
    arguments = {"x": x, "N": len(x)}
    assert "one thread of opencl:0" in compare.check(kernel, arguments, {"y": x.sum()})
    with pytest.raises(compare.Mismatch, match="1 of 1 elements differ"):
        compare.check(kernel, arguments, {"y": x[:-16384].sum()})


@pytest.mark.parametrize("fault", [1e-3, np.nan, np.inf])
def test_one_wrong_element_is_named(module, fault):
    arguments, got = compare.run_random(module.matmul.on("interp"), {"M": 9, "K": 30, "N": 7}, {})
    got["C"][8, 2] += fault
    with pytest.raises(compare.Mismatch, match=r"1 of 63 elements .*C\[8, 2\]"):
        compare.check(module.matmul.on("interp"), arguments, got)


@pytest.mark.devices("opencl", "vulkan", "cuda")
@pytest.mark.parametrize("dtype", ["f32", "u8"])
def test_the_screen_passes_equal_results_and_counts_wrong_ones(device, dtype):
    text = "T = f32\nSKIP = 0\nkernel k(x: T[N], out y: T[N]):\n    for i in range(N - SKIP):\n        y[i] = x[i]\n"
    right, wrong = (tkc.parse(text, T=dtype, SKIP=skip).k.on(device) for skip in (0, 2))
    x = np.arange(1, 201).astype("f4" if dtype == "f32" else "u1")
    if dtype == "f32":
        x[:3] = np.nan, np.inf, -np.inf
    screen = Screen(right, {"x": device.array(x), "N": len(x)})
    screen.trust(right)
    screen.test(right)
    with pytest.raises(compare.Mismatch, match="wrong in 2 of the 200"):
        screen.test(wrong)

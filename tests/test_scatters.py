"""Gathers and scatters as gradients and statistics are written, which the automatic scheduler must spread well."""

import numpy as np
import pytest
from test_scheduler import CPU, GPU, RANDOM, build, check, numbers, threads, used

from tkc.ir.plan import Atomic, Fill
from tkc.ir.walk import statements

PADDED = """
kernel f(X: f32[C, H, W], K: f32[C, O, 3, 3], out Y: f32[O, STEP * H, STEP * W]):
    for c, y, x in grid(C, H, W):
        for o, r, s in grid(O, 3, 3):
            row, column = STEP * y + r - 1, STEP * x + s - 1
            if row < 0 or row >= STEP * H or column < 0 or column >= STEP * W:
                continue
            Y[o, row, column] += X[c, y, x] * K[c, o, r, s]
"""


def has_atomics(compiled):
    return any(isinstance(s, Atomic) for function in compiled.plan.functions for s in statements(function.body))


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_padded_convolution_that_scatters_becomes_a_sum_for_each_element(target, step):
    text = PADDED.replace("STEP", str(step))
    compiled = build(text, target, C=16, O=256, H=200, W=200)
    assert "skew" in used(compiled) and not has_atomics(compiled)
    assert any(str(directive).startswith("stage(Y") for directive in compiled.directives)
    assert step > 1 or not any(isinstance(launch, Fill) for launch in compiled.plan.steps)
    check(text, compiled, X=numbers(2, 3, 5), K=numbers(2, 3, 3, 3))


def test_the_threads_of_a_block_share_a_scatter_that_follows_its_zeros():
    text = """
kernel f(X: f32[C, H, W], out Y: f32[C, H, W]):
    for c, y, x in grid(C, H // 2, W // 2):
        best, down, across = -inf, 0, 0
        for r, s in grid(2, 2):
            if X[c, 2 * y + r, 2 * x + s] > best:
                best, down, across = X[c, 2 * y + r, 2 * x + s], r, s
        Y[c, 2 * y + down, 2 * x + across] += best
"""
    sizes = {"C": 1024, "H": 112, "W": 112}
    compiled = build(text, **sizes)
    assert threads(compiled, **sizes)[-1] >= 100_000
    check(text, compiled, X=numbers(2, 5, 6))


MOMENTS = """
kernel f(X: f32[N, 16], label: i32[N], out Y: f32[6, 16, 16]):
    for LOOPS:
        Y[label[i], a, b] += X[i, a] * X[i, b]
"""


@pytest.mark.parametrize("loops", ["i, a, b in grid(N, 16, 16)", "b, a, i in grid(16, 16, N)"])
def test_rows_that_scatter_into_a_few_matrices_are_shared_out(loops):
    text = MOMENTS.replace("LOOPS", loops)
    on_gpu, on_cpu = (build(text, target, N=1_000_000) for target in (GPU, CPU))
    assert threads(on_gpu, N=1_000_000)[-1] >= 100_000
    assert "stage(Y, i_b, local)" in map(str, on_cpu.directives)
    for compiled in (on_gpu, on_cpu):
        check(text, compiled, X=numbers(5, 16), label=RANDOM.integers(0, 6, 5, np.int32))


@pytest.mark.parametrize(("value", "vectors"), [("X[at[i]]", False), ("log(1 + exp(X[at[i]]))", True)])
def test_a_cpu_gathers_into_vectors_if_there_is_enough_to_do_with_them(value, vectors):
    text = f"kernel f(X: f32[V], at: i32[N], out Y: f32):\n    for i in range(N):\n        Y += {value}\n"
    assert ("vectorize" in used(build(text, CPU, N=1_000_000))) == vectors


@pytest.mark.parametrize("order", ["i, k, j", "k, j, i", "j, i, k"])
def test_two_gradients_of_one_product_become_two_products_in_any_order(order):
    text = f"""
kernel f(X: f32[N, N], W: f32[N, N], G: f32[N, N], out Y: f32[N, N]):
    D: f32[N, N]
    for {order} in grid(N, N, N):
        Y[i, k] += G[i, j] * W[k, j]
        D[k, j] += G[i, j] * X[i, k]
    for a, b in grid(N, N):
        Y[a, b] -= 2 * D[a, b]
"""
    compiled = build(text, N=1024)
    assert sum(str(directive).startswith("pipeline") for directive in compiled.directives) == 2
    check(text, compiled, X=numbers(3, 3), W=numbers(3, 3), G=numbers(3, 3))


def test_a_cpu_sweeps_long_rows_beside_an_element_that_an_earlier_sweep_chose():
    text = """
kernel f(X: f32[B, 2048], out Y: f32[B, 2048]):
    for b in range(B):
        last = 0
        for s in range(3):
            best, pick = -1.0, 0
            for i in range(2048):
                Y[b, i] += abs(X[b, i] - X[b, last])
                if Y[b, i] > best:
                    best, pick = Y[b, i], i
            last = pick
"""
    compiled = build(text, CPU, B=1024)
    assert [str(d) for d in compiled.directives if d.name == "vectorize"] == ["vectorize(i_i)"]
    check(text, compiled, X=numbers(1, 2048))

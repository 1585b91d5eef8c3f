"""Products with work between them, such as attention, whose sums stay in a matrix unit's registers."""

from pathlib import Path

import numpy as np
import pytest
from conftest import opens
from test_matrix_units import INSTRUCTIONS, device_for, pytest_generate_tests  # noqa: F401
from test_scheduler import build

import tkc
from tkc.ir import driver, units
from tkc.ir.types import F16

NETWORKS = tkc.load(Path(__file__).parent.parent / "examples/breadth/networks.tk")
LAYERS = tkc.parse("""
kernel layers(X: f16[N, 32], U: f16[32, 64], W: f16[64, 16], out Y: f32[N, 16], out peak: f32[N]):
    for n in range(N):
        hidden: f32[64]
        active: f16[64]
        result: f32[16]
        for h, c in grid(64, 32):
            hidden[h] += X[n, c] * U[c, h]
        top = -inf
        for h in range(64):
            top = max(top, hidden[h])
        for h in range(64):
            active[h] = max(hidden[h] - top + 40, 0)
        for h, o in grid(64, 16):
            result[o] += active[h] * W[h, o]
        for o in range(16):
            Y[n, o] = result[o] + top
        peak[n] = top
""").layers


def on_the_unit(kernel, place, **sizes):
    device = device_for(place)
    compiled, source = kernel.lower(device.target, driver.Sizes(sizes), None)
    if any(unit.rows for unit in units.units(device.target, F16)):
        assert INSTRUCTIONS.search(source.text) and not compiled.plan.scratch
    return kernel.on(device)


@pytest.mark.parametrize(("length", "width"), [(192, 64), (100, 32), (70, 80)])
def test_attention_keeps_its_scores_on_the_chip(place, length, width):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, length, width)).astype(np.float16)
    weights = np.exp(q.astype(float) @ k.astype(float).swapaxes(2, 3) / width**0.5)
    found = on_the_unit(NETWORKS.attention, place, B=1, H=2, S=length, D=width)(q, k, v)
    np.testing.assert_allclose(found, weights / weights.sum(3, keepdims=True) @ v, atol=2e-3)


def test_two_layers_with_a_value_for_each_row(place):
    random = np.random.default_rng(1)
    x, u, w = (random.integers(-3, 4, shape).astype(np.float16) for shape in [(75, 32), (32, 64), (64, 16)])
    hidden = x.astype(float) @ u
    top = hidden.max(1, keepdims=True)
    found, peak = on_the_unit(LAYERS, place, N=75)(x, u, w)
    np.testing.assert_array_equal(found, np.maximum(hidden - top + 40, 0) @ w + top)
    np.testing.assert_array_equal(peak, top[:, 0])


def test_the_exp_of_cuda_holds_over_its_whole_range():
    kernel = tkc.parse("kernel f(X: f32[N], out Y: f32[N]):\n    for i in range(N):\n        Y[i] = exp(X[i])\n").f
    ends = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e9, -1e9, 200, 88.73, -200, 0]
    x = np.concatenate([ends, np.linspace(-87.3, 88.72, 4000)]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(kernel.on(device_for("cuda" if opens("cuda") else "sm_90"))(x), expected, 3.6e-7)


def test_a_small_product_does_not_keep_a_large_one_beside_it_off_the_unit():
    text = """
kernel f(X: f16[M, 512], W: f16[N, 512], A: f16[16, 512], B: f16[N, 16], out Y: f32[M, N]):
    for i in range(M):
        low: f32[16]
        for r, k in grid(16, 512):
            low[r] += X[i, k] * A[r, k]
        for j in range(N):
            for k in range(512):
                Y[i, j] += X[i, k] * W[j, k]
            for r in range(16):
                Y[i, j] += low[r] * B[j, r]
"""
    directives = build(text, M=4096, N=1024).directives
    assert sum(directive.name == "tensorize" for directive in directives) == 2

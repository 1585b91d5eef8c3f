"""The `kompute` device. `kp` must be built from source, so these run only with `--device kompute`."""

from pathlib import Path

import handmade
import numpy as np
import pytest

import tkc
from tkc.runtime.device import Dispatch, Slot

pytestmark = pytest.mark.devices("kompute")
EXAMPLES = Path(__file__).parents[1] / "examples"
rng = np.random.default_rng(0)


@pytest.mark.parametrize(("m", "k", "n"), [(64, 64, 64), (37, 19, 43), (1, 1, 1), (5, 0, 3), (0, 4, 4)])
def test_the_founding_matmul(device, m, k, n):
    a, b, c = (rng.standard_normal(shape, np.float32) for shape in [(m, k), (k, n), (m, n)])
    expected = 0.5 * a @ b + 2 * c
    tkc.load(EXAMPLES / "schedules" / "vec4.tk").sgemm.on(device, "vec4")(a, b, c, alpha=0.5, beta=2.0)
    np.testing.assert_allclose(c, expected, atol=1e-4)


def test_launches_that_depend_on_each_other_and_narrow_types(device):
    text = """
kernel smooth(X: u8[N], out Y: f16[N], out total: f32, steps: i32):
    T: f32[N]
    for t in range(steps):
        for i in range(N):
            T[i] = Y[N - 1 - i] + X[i]
        for i in range(N):
            Y[i] = T[i] / 2
    for i in range(N):
        total += X[i]
"""
    smooth, x = tkc.parse(text).smooth, rng.integers(0, 256, 1001, np.uint8)
    for found, expected in zip(smooth.on(device)(x, 3), smooth.on("interp")(x, 3), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_push_constants_keep_every_bit(device):
    text = """#version 450
    layout(binding = 0) buffer Found { uint found[]; };
    layout(push_constant) uniform Scalars { uint bits; };
    void main() { found[0] = bits; }
    """
    found, batch = (
        device.empty(1, "u32"),
        handmade.load(device, text, 1, "u32", 1).prepare([Dispatch(0, (1, 1), (0,), (Slot(1),))]),
    )
    for bits in 0x7F800001, 1, 0xFFFFFFFF:  # as floats: a signalling NaN, a subnormal and a quiet NaN
        batch(found.handle, bits)
        assert found.numpy()[0] == bits


@pytest.mark.parametrize("fault", [lambda data: np.lib.stride_tricks.as_strided(data, strides=(0,)), np.zeros_like])
def test_a_build_that_misreads_arrays_is_refused(device, monkeypatch, fault):
    import kp

    data = kp.Tensor.data
    monkeypatch.setattr(kp.Tensor, "data", lambda tensor: fault(data(tensor)))
    with pytest.raises(tkc.DeviceError, match="this build of kp returns wrong data"):
        type(device)(device.adapter, "kompute:0")


def test_a_feature_that_kp_cannot_enable_is_refused_by_name(device):
    twice = tkc.parse("kernel twice(inout X: f64[N]):\n    for i in range(N):\n        X[i] *= 2\n").twice
    with pytest.raises(tkc.DeviceError, match="needs shaderFloat64, which kp cannot enable"):
        twice.on(device)(np.ones(3))

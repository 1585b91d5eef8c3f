"""The `hip` device through the real hip-python, and whether the host shim under it notices faults."""

import handmade
import hip_shim
import numpy as np
import pytest
import toolchains

from tkc.ir.errors import DeviceError
from tkc.runtime.device import Dispatch, Slot

REVERSE = """
extern "C" __global__ void f(float *a) {
    __shared__ float tile[64];
    tile[threadIdx.x] = a[threadIdx.x];
    __syncthreads();
    a[threadIdx.x] = tile[63 - threadIdx.x];
}"""


def shim(arch="gfx1100"):
    try:
        return hip_shim.device(arch)
    except (DeviceError, ImportError) as error:
        toolchains.missing(str(error))


def run(device, text, data, grid=(1, 1), scalars="", values=()):
    array = device.array(data)
    slots = tuple(Slot(1 + n) for n in range(len(values)))
    handmade.load(device, text, 1, scalars).prepare([Dispatch(0, grid, (0,), slots)])(array.handle, *values)
    return array.numpy()


def test_a_barrier_orders_shared_memory():
    data = np.arange(64, dtype=np.float32)
    assert np.array_equal(run(shim(), REVERSE, data), data[::-1])


def test_a_missing_barrier_is_noticed():
    data = np.arange(64, dtype=np.float32)
    assert np.isnan(run(shim(), REVERSE.replace("__syncthreads();", ""), data)).sum() == 32


def test_a_barrier_under_a_guard_is_noticed():
    with pytest.raises(DeviceError, match="LaunchFailure"):
        run(shim(), REVERSE.replace("__sync", "if (threadIdx.x < 40) __sync"), np.zeros(64, np.float32))


def test_a_write_past_a_buffer_is_noticed():
    with pytest.raises(DeviceError, match="IllegalAddress"):
        run(shim(), 'extern "C" __global__ void f(float *a) { a[threadIdx.x + 1] = 0; }', np.zeros(64, np.float32))


@pytest.mark.parametrize(("arch", "wave"), [("gfx1100", 32), ("gfx1201", 32), ("gfx90a", 64), ("gfx942", 64)])
def test_each_of_several_devices_has_its_own_architecture_and_wave(arch, wave):
    device = shim(arch)
    assert (device.target.arch, device.target.subgroup, device.target.shared_bytes) == (arch, wave, 65536)
    text = 'extern "C" __global__ void f(int *a) { a[threadIdx.x] = __shfl((int)threadIdx.x, 3); }'
    assert np.array_equal(run(device, text, np.zeros(64, np.int32)), np.arange(64) // wave * wave + 3)
    assert device.call("GetDevice") == device.ordinal
    assert shim()._call("GetDevice") == 0  # the caller's choice is put back


def test_scalars_of_mixed_widths_and_both_axes_of_the_grid():
    text = """extern "C" __global__ void f(double *a, int i, long long big, float x, double y) {
        atomicAdd(&a[blockIdx.y * gridDim.x + blockIdx.x], (double)big + i + x + y);
    }"""
    found = run(shim(), text, np.zeros(6), (3, 2), "i32 i64 f32 f64", (-1, 2**40, 0.5, 0.25))
    assert np.array_equal(found, np.full(6, 64 * (2**40 - 0.25)))


def test_running_out_of_memory_is_an_error_and_the_next_call_works():
    device = shim()
    held = device.empty(3 << 30, "u8")
    with pytest.raises(DeviceError, match="out of memory"):
        device.empty(3 << 30, "u8")
    del held
    assert device.array(np.arange(3)).numpy().tolist() == [0, 1, 2]


def test_no_launch_within_the_targets_limits_passes_hips_limit_on_threads():
    target = shim().target
    assert target.max_blocks * target.max_threads < 2**32

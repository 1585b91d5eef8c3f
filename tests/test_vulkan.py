"""The `vulkan` device on hand-written shaders. The validation layer watches every test for a missing barrier."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import handmade
import numpy as np
import pytest
import toolchains

from tkc.ir.errors import DeviceError
from tkc.runtime.device import Clear, Dispatch, Slot

pytestmark = pytest.mark.devices("vulkan")

STEP = """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer From { uint from[]; };
layout(binding = 1) writeonly buffer To { uint to[]; };
layout(push_constant) uniform Scalars { uint step; };
void main() { to[gl_LocalInvocationIndex] = from[63u - gl_LocalInvocationIndex] + step; }
"""


def step(source, destination, amount):
    return Dispatch(0, (1, 1), (source, destination), (amount,))


class Patched:
    """Vulkan's library with some functions replaced."""

    def __init__(self, lib, **functions):
        vars(self).update(functions, lib=lib)

    def __getattr__(self, name):
        return getattr(self.lib, name)


def test_each_command_sees_the_one_before_across_many_submissions(device):
    program = handmade.load(device, STEP, 2, "u32")
    a, b = device.array(np.arange(64, dtype=np.uint32)), device.empty(64, "u32")
    there_and_back = program.prepare([Clear(1, 255), step(0, 1, Slot(2)), step(1, 0, 1)])
    for n in range(300):
        there_and_back(a.handle, b.handle, n)
    assert np.array_equal(a.numpy(), np.arange(64) + sum(range(300)) + 300)


def test_more_combinations_of_buffers_than_there_are_descriptor_sets(device, monkeypatch):
    monkeypatch.setattr("tkc.runtime.vulkan_pipeline.SETS", 7)
    device.wait()
    device.descriptors.clear()
    batch = handmade.load(device, STEP, 2, "u32").prepare([step(0, 1, 1)])
    arrays = [device.array(np.zeros(64, np.uint32)) for _ in range(30)]
    for source, destination in zip(arrays, arrays[1:]):  # noqa: RUF007
        batch(source.handle, destination.handle)
    assert [array.numpy()[0] for array in arrays] == list(range(30))


def test_a_freed_buffer_and_a_dropped_program_leave_nothing_behind(device):
    for n in range(3):
        a, b = device.array(np.full(64, n, np.uint32)), device.empty(64, "u32")
        handmade.load(device, STEP, 2, "u32").prepare([step(0, 1, 5)])(a.handle, b.handle)
        gc.collect()
        assert device.dead  # while its work may still be running
        assert b.numpy()[0] == n + 5
        assert not device.dead
        handles = {a.handle, b.handle}
        del a, b
        device.pool.trim(keep=0)
        assert not handles & device.buffers.keys()


def test_transfers_larger_than_the_staging_buffer_and_of_odd_lengths(device):
    rng = np.random.default_rng(0)
    data = [rng.integers(0, 256, size, np.uint8) for size in (1, 3, (10 << 20) + 1, 10 << 20, (33 << 20) + 5, 7)]
    arrays = [device.array(device.array(part)) for part in data]
    assert all(np.array_equal(array.numpy(), part) for array, part in zip(arrays, data))


def test_push_constants_are_naturally_aligned(device):
    text = """#version 450
    layout(binding = 0) buffer Found { double found[]; };
    layout(push_constant) uniform Scalars { int a; double b; float c; double d; uint e; };
    void main() { found[0] = a; found[1] = b; found[2] = c; found[3] = d; found[4] = e; }
    """
    program = handmade.load(device, text, 1, "i32 f64 f32 f64 u32", 1, {"shaderFloat64"})
    found = device.empty(5, "f64")
    program.prepare([Dispatch(0, (1, 1), (0,), (-1, Slot(1), 0.5, 1e300, Slot(2)))])(found.handle, 0.1, 2**32 - 1)
    assert found.numpy().tolist() == [-1, 0.1, 0.5, 1e300, 2**32 - 1]


def test_consecutive_threads_share_a_subgroup_of_the_promised_size(device):
    size = device.target.subgroup
    text = """#version 450
    #extension GL_KHR_shader_subgroup_shuffle : require
    layout(local_size_x = 128) in;
    layout(binding = 0) buffer Found { uint found[]; };
    void main() { found[gl_LocalInvocationIndex] = subgroupShuffle(gl_LocalInvocationIndex, LASTu); }
    """.replace("LAST", str(size - 1))
    if size == 1:
        pytest.skip("this device promises no sub-groups")
    found = device.empty(128, "u32")
    handmade.load(device, text, 1, threads=128).prepare([Dispatch(0, (1, 1), (0,), ())])(found.handle)
    assert np.array_equal(found.numpy(), np.arange(128) | size - 1)


def test_timestamps_surround_the_work(device):
    batch = handmade.load(device, STEP, 2, "u32").prepare([step(0, 1, 9)])
    a, b = device.array(np.zeros(64, np.uint32)), device.empty(64, "u32")
    assert device.time(lambda: batch(a.handle, b.handle)) > 0
    assert b.numpy()[0] == 9


def test_limits_are_refused_by_name(device):
    with pytest.raises(DeviceError, match="maxStorageBufferRange"):
        device.empty(device.max_bytes + 1, "u8")
    with pytest.raises(DeviceError, match="maxPushConstantsSize"):
        handmade.load(device, STEP, 2, "u32 " * 2000)
    with pytest.raises(DeviceError, match="maxComputeWorkGroupCount"):
        handmade.load(device, STEP, 2, "u32").prepare([Dispatch(0, (1, 2**32), (0, 1), (0,))])
    with pytest.raises(DeviceError, match="needs shaderTelepathy"):
        handmade.load(device, STEP, 2, "u32", features={"shaderTelepathy"})


def test_an_allocation_larger_than_its_heap_never_reaches_the_driver(device, monkeypatch):
    memory = device.adapter.memory
    for index in range(memory.memoryHeapCount):
        monkeypatch.setattr(memory.memoryHeaps[index], "size", 1 << 20)
    with pytest.raises(DeviceError, match="out of device memory: no heap"):
        device.allocate(2 << 20)


def test_a_submission_that_finds_no_memory_loses_no_earlier_work(device, monkeypatch):
    from tkc.runtime.vulkan_driver import lib

    array = device.array(np.zeros(64, np.uint32))
    device.wait()
    array.write(np.arange(64, dtype=np.uint32))
    with monkeypatch.context() as patch:
        failing = Patched(lib, vkQueueSubmit=lambda *_: lib.VK_ERROR_OUT_OF_DEVICE_MEMORY)
        patch.setattr("tkc.runtime.vulkan_queue.lib", failing)
        with pytest.raises(DeviceError, match="out of device memory"):
            device.wait()
    assert np.array_equal(device.array(array).numpy(), np.arange(64))


def test_a_memory_model_without_device_scope_is_left_off(device, monkeypatch):
    """With it, no shader could use an ordinary atomic."""
    from tkc.runtime.vulkan_driver import NULL, ffi, lib

    def without_scope(adapter, features):
        lib.vkGetPhysicalDeviceFeatures2(adapter, features)
        model = ffi.cast("VkPhysicalDeviceVulkanMemoryModelFeatures*", features.pNext)
        if model.sType == lib.VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES:
            model.vulkanMemoryModelDeviceScope = False

    monkeypatch.setattr("tkc.runtime.vulkan_driver.lib", Patched(lib, vkGetPhysicalDeviceFeatures2=without_scope))
    handle, features = device.adapter.open()
    lib.vkDestroyDevice(handle, NULL)
    assert "vulkanMemoryModel" not in features


def test_the_validation_layer_would_notice_a_missing_barrier(device, monkeypatch, capfd):
    from tkc.runtime.vulkan_driver import NULL, lib

    if not toolchains.PREFIX.exists():
        toolchains.missing(toolchains.HINT)
    nothing = (
        lib.VK_PIPELINE_STAGE_TOP_OF_PIPE_BIT,
        lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT,
        0,
        0,
        NULL,
        0,
        NULL,
        0,
        NULL,
    )
    monkeypatch.setattr("tkc.runtime.vulkan.AFTER_DISPATCHES", nothing)
    a, b = device.empty(64, "u32"), device.empty(64, "u32")
    handmade.load(device, STEP, 2, "u32").prepare([step(0, 1, 0), step(1, 0, 0)])(a.handle, b.handle)
    device.wait()
    assert "Validation Error: [ SYNC-HAZARD" in capfd.readouterr().out


def open_with(drivers):
    script = "from tkc.runtime.registry import survey; print(survey())"
    environment = {**os.environ, "VK_DRIVER_FILES": str(drivers), "VK_INSTANCE_LAYERS": ""}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)


def test_without_a_driver_it_says_what_to_install(device, tmp_path):
    assert "install your GPU's Vulkan driver" in open_with(tmp_path / "none.json").stdout


def test_debian_12s_lavapipe_is_refused(device):
    driver = Path("/usr/share/vulkan/icd.d/lvp_icd.x86_64.json")
    if not driver.exists() or "bookworm" not in Path("/etc/os-release").read_text():
        toolchains.missing("this needs Debian 12's mesa-vulkan-drivers")
    assert "silently ends loops after 65,535 iterations" in open_with(driver).stdout

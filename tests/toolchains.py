"""The drivers and compilers that `make toolchains` installs, and what a test does without one."""

import ctypes
import os
from pathlib import Path

import pytest

PREFIX = Path(__file__).parents[1] / ".toolchains"
HINT = "`make toolchains` installs lavapipe, the validation layers, shaderc and hiprtc; without them their tests skip"


def missing(reason):
    """Skips the test, or in CI fails it."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def activate():
    """Points this process and its children at the toolchains, with Vulkan's validation on."""
    if not PREFIX.exists():
        return
    prefix = PREFIX.resolve()
    # LD_LIBRARY_PATH is read when a process starts, so this one loads by full path what is later asked for by name.
    for name in "libstdc++.so.6", "libvulkan.so.1", "libshaderc.so.1", "libVkLayer_khronos_validation.so":
        ctypes.CDLL(str(prefix / "lib" / name))
    os.environ.update(
        LD_LIBRARY_PATH=os.pathsep.join(filter(None, [str(prefix / "lib"), os.environ.get("LD_LIBRARY_PATH")])),
        PATH=os.pathsep.join([os.environ["PATH"], str(prefix / "bin")]),
        VK_LAYER_PATH=str(prefix / "share/vulkan/explicit_layer.d"),
        VK_INSTANCE_LAYERS="VK_LAYER_KHRONOS_validation",
        VK_KHRONOS_VALIDATION_VALIDATE_SYNC="true",
        VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC="true",
        VK_KHRONOS_VALIDATION_CHECK_SHADERS_CACHING="false",
        VK_KHRONOS_VALIDATION_REPORT_FLAGS="error",
    )
    has_gpu = os.path.exists("/dev/dri") or os.path.exists("/dev/nvidiactl")
    os.environ["VK_ADD_DRIVER_FILES" if has_gpu else "VK_DRIVER_FILES"] = str(prefix / "share/vulkan/icd.d")
    if not os.path.exists("/dev/kfd"):  # where there is an AMD GPU, its own ROCm is used
        os.environ["ROCM_PATH"] = str(prefix)


def binary(language, text, options=(), arch=""):
    """`compile_binary`, except that a compiler that is not installed is `missing`."""
    from tkc.ir.errors import DeviceError
    from tkc.runtime.compilers import compile_binary

    try:
        return compile_binary(language, text, options, arch)
    except DeviceError as error:
        if ": install " in str(error):
            missing(str(error))
        raise

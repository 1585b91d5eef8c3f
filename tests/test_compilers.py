"""Binaries without a GPU."""

import pytest
from code_object import resources
from toolchains import binary

from tkc.ir.errors import DeviceError
from tkc.runtime import compilers

SHADER = "#version 450\n// größe\nvoid main() {}"
KERNEL = '// größe\nextern "C" __global__ void f(float *a) { a[threadIdx.x] = 1; }'


@pytest.mark.parametrize("with_shaderc", [True, False])
def test_glsl_becomes_spirv_for_vulkan_1_1(with_shaderc, monkeypatch):
    if not with_shaderc:
        monkeypatch.setattr(compilers, "_shaderc", lambda: None)
    assert binary("glsl", SHADER)[:8] == bytes.fromhex("03022307 00030100")
    with pytest.raises(DeviceError, match="undeclared identifier"):
        binary("glsl", SHADER.replace("{}", "{ x = 1; }"))


def test_without_a_glsl_compiler_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(compilers, "_shaderc", lambda: None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DeviceError, match="install libshaderc or glslang"):
        compilers.compile_binary("glsl", SHADER)


@pytest.mark.parametrize(("language", "arch", "machine"), [("hip", "gfx1100", 224), ("cuda", "sm_90", 190)])
def test_hip_and_cuda_become_elf_files(language, arch, machine):
    built = binary(language, KERNEL, arch=arch)
    assert (built[:4], built[18]) == (b"\x7fELF", machine)
    with pytest.raises(DeviceError, match="nowhere"):
        binary(language, KERNEL.replace("= 1", "= nowhere"), arch=arch)


@pytest.mark.parametrize(
    ("language", "arch"), [("hip", "gfx9999"), ("hip", ""), ("hip", "sm_90"), ("cuda", "sm_1"), ("cuda", "gfx942")]
)
def test_a_bad_architecture_is_an_error(language, arch):
    with pytest.raises(DeviceError, match="architecture"):
        binary(language, KERNEL, arch=arch)


def test_opencl_has_no_binary():
    with pytest.raises(DeviceError, match="use glsl, hip or cuda"):
        compilers.compile_binary("opencl", "")


def test_the_note_of_a_code_object_shows_spills_and_shared_memory():
    text = """
    extern "C" __global__ void light(float *a) {
        __shared__ float tile[64];
        tile[threadIdx.x] = a[0];
        __syncthreads();
        a[threadIdx.x] = tile[63 - threadIdx.x];
    }
    extern "C" __global__ void heavy(volatile float *a) {
        float held[300];
        #pragma unroll
        for (int n = 0; n < 300; n++) held[n] = a[threadIdx.x + 64 * n];
        #pragma unroll
        for (int n = 0; n < 300; n++) a[threadIdx.x] = held[n];
    }"""
    found = resources(binary("hip", text, arch="gfx1100"))
    assert (found["light"].spills, found["light"].private_bytes, found["light"].shared_bytes) == (0, 0, 256)
    assert found["light"].registers < 16 < found["heavy"].registers
    assert found["heavy"].spills > 0
    assert found["heavy"].private_bytes > 0

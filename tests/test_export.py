"""C programs built against exported kernels, and the manifest."""

import ctypes
import json
import os
import re
import subprocess
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import hip_shim
import numpy as np
import pytest
import toolchains
from hip_shim import nvidia

import tkc
from tkc.codegen.export import export
from tkc.codegen.targets import target_for
from tkc.dsl import parse
from tkc.ir import driver

HERE = Path(__file__).parent / "export"
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


def plans(target, kernels=None, **sizes):
    kernels = kernels or tkc.load(HERE / "kernels.tk").kernels
    return [driver.build(kernel.ir, target, driver.Sizes(sizes), None).plan for kernel in kernels.values()]


def write(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")


def compiler(*arguments):
    done = subprocess.run([*map(str, arguments)], capture_output=True, text=True)
    if header := re.search(r"(CL/cl|vulkan/vulkan)\.h: No such file", done.stderr):
        toolchains.missing(f"{header[0]} (Debian: apt install ocl-icd-opencl-dev libvulkan-dev)")
    assert done.returncode == 0, done.stderr


def check_program(folder, host, *libraries, more=(), **environment):
    sources = HERE / "main.c", folder / "kernels.c"
    options = "-std=c99", *STRICT, "-fsanitize=undefined", f"-I{folder}", f"-I{HERE}", f'-DHOST="on_{host}.h"'
    compiler("gcc", *options, *sources, *libraries, "-lm", "-o", folder / "main")
    compiler("g++", *STRICT, f"-I{HERE}", "-fsyntax-only", "-xc++", folder / "kernels.h")
    done = subprocess.run([folder / "main"], capture_output=True, text=True, env=os.environ | environment, timeout=300)
    assert done.returncode == 0 and "runtime error" not in done.stderr, done.stderr
    expected = [
        "create: 0 ",
        *(f"{name}: right" for name in 4 * ["matmul"] + 3 * ["center"] + 3 * ["spread"] + ["shrink", "rounds"]),
        "outside: 2 bad index: .*module.*",
        "gather: right",
        "negative: 1 matmul: K is negative",
        "assert: 1 center: .*gain > 0.*",
        "overlap: 1 C: the buffer overlaps another, and one of them is written",
        "null: 1 B: the buffer is null",
        *more,
    ]
    assert re.fullmatch("\n".join(expected) + "\n", done.stdout), done.stdout


@pytest.mark.parametrize("arch", ["cpu", "gpu"])
def test_opencl(tmp_path, arch):
    write(tmp_path, export(plans(target_for("opencl", arch)), "kernels", None))
    bundled = Path(find_spec("pyopencl").origin).parent.glob(".libs/libpocl*.so")
    environment = dict(zip(["OCL_ICD_VENDORS"], map(str, bundled)))
    more = [
        "write-only: 1 C: the buffer is written, so it must be CL_MEM_READ_WRITE",
        "read-only: 1 C: the buffer is written, so it must be CL_MEM_READ_WRITE",
        "unreadable: 1 A: the buffer is CL_MEM_WRITE_ONLY",
        "unaligned: 1 A: the host memory does not start on a multiple of 16 bytes",
        "readable: 0 ",
    ]
    check_program(tmp_path, "opencl", "-lOpenCL", more=more, POCL_CACHE_DIR=str(tmp_path), **environment)


@pytest.mark.devices("vulkan")
def test_vulkan_with_no_optional_feature(tmp_path, device):
    files = export(plans(target_for("glsl", "vulkan1.1")), "kernels", partial(toolchains.binary, "glsl"))
    assert not any(kernel["features"] for kernel in json.loads(files["kernels.json"])["kernels"])
    write(tmp_path, files)
    check_program(tmp_path, "vulkan", "-lvulkan")


@pytest.mark.devices("vulkan")
def test_vulkan_without_the_drivers_bounds_checks(tmp_path, device):
    write(tmp_path, export(plans(target_for("glsl", "vulkan1.1")), "kernels", partial(toolchains.binary, "glsl")))
    check_program(tmp_path, "vulkan", "-lvulkan", "-DTKC_PIPELINE_ROBUSTNESS")


@pytest.mark.devices("vulkan")
def test_a_vulkan_module_can_be_destroyed_whichever_step_failed(tmp_path, device):
    kernels = tkc.parse("kernel nothing():\n    pass\n").kernels
    target, source = target_for("glsl", "vulkan1.1"), HERE / "failing_vulkan.c"
    write(tmp_path, export(plans(target, kernels), "kernels", partial(toolchains.binary, "glsl")))
    compiler("gcc", f"-I{tmp_path}", source, "-lvulkan", "-lm", "-o", tmp_path / "main")
    names = re.findall(r"#define (vk\w+)", source.read_text())
    done = subprocess.run([tmp_path / "main", *names], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.splitlines()) == (0, [f"{name} failed with error -1" for name in names])


def test_hip_on_the_shim(tmp_path):
    def image(text, options):
        return hip_shim.image(text, re.findall(r"__launch_bounds__\(\d+\) (\w+)", text))

    write(tmp_path, export(plans(target_for("hip")), "kernels", image))
    check_program(tmp_path, "hip", hip_shim.library())


STEPS = """
kernel steps(A: f16[M, 64], B: f16[64, 64], out C: f32[M, 64], count: i32):
    for t in range(count):
        for i, j, k in grid(M, 64, 64):
            C[i, j] += A[i, k] * B[k, j]

schedule staged for steps:
    bx, ii = split(i, 64)
    ko, ki = split(k, 64)
    reorder(bx, ko, ii, j, ki)
    bind(bx, block.x)
    stage(C, bx, local)
    stage(A, ko, shared)
    stage(B, ko, shared)
    tensorize(ii, j, ki)
    pipeline(ko, 2)
"""


def test_cuda_passes_tensor_maps_and_replays_a_call_that_repeats(tmp_path):
    def image(text, options):
        return hip_shim.image(nvidia.modelled(text), re.findall(r"__launch_bounds__\(\d+\) (\w+)", text))

    package = find_spec("nvidia")
    headers = [
        h
        for path in (package.submodule_search_locations if package else ())
        for h in Path(path).glob("*/include/cuda.h")
    ]
    if not headers:
        toolchains.missing("cuda.h: pip install nvidia-cuda-runtime")
    device, program = nvidia.device("sm_90"), parse(STEPS)
    plan = driver.build(
        driver.prove(program.kernels["steps"]), device.target, driver.Sizes(), program.schedules[0].directives
    ).plan
    write(tmp_path, files := export([plan], "kernels", image))
    manifest = json.loads(files["kernels.json"])
    maps = [entry for function in manifest["kernels"][0]["functions"] for entry in function["tensor_maps"]]
    assert manifest["version"] == 2 and {"binding": 0, "box": [64, 64]} in maps
    options = "-fPIC", f"-isystem{headers[0].parent}", f"-I{HERE}"
    compiler("gcc", "-std=c99", *STRICT, *options, "-c", tmp_path / "kernels.c", "-o", tmp_path / "kernels.o")
    parts = hip_shim.HERE / "cuda.cpp", tmp_path / "kernels.o", hip_shim.library()
    compiler("g++", "-shared", "-Wl,-Bsymbolic", *options, *parts, "-o", tmp_path / "kernels.so")
    library, module = ctypes.CDLL(tmp_path / "kernels.so"), ctypes.c_void_p()
    capturing, replayed, graphs = (ctypes.c_int.in_dll(library, name) for name in ("capturing", "replayed", "graphs"))
    values = np.random.default_rng(0).integers(-4, 5, (2, 64, 64)).astype(np.float16)
    arrays, result = [device.array(value) for value in values], device.empty((64, 64))

    def replays(first, rows, count):
        before, handles = replayed.value, (arrays[first].handle, arrays[1].handle, result.handle)
        assert not library.kernels_steps(module, *map(ctypes.c_void_p, handles), count, ctypes.c_int64(rows))
        np.testing.assert_array_equal(result.numpy()[:rows], count * (values[first, :rows].astype("f4") @ values[1]))
        return replayed.value - before

    assert not library.kernels_create(ctypes.byref(module), None)
    calls = [(0, 64, 4), (0, 64, 4), (1, 64, 4), (0, 40, 4), (0, 64, 5), (0, 64, 4), (0, 64, 1), (0, 64, 1)]
    assert [replays(*call) for call in calls] == [0, 1, 0, 0, 0, 1, 0, 0]
    capturing.value = 1
    assert not replays(0, 64, 4)
    library.kernels_destroy(module)
    assert not graphs.value


def test_cuda_holds_a_cubin_for_each_kernel():
    files = export(plans(target_for("cuda", "sm_90")), "kernels", partial(toolchains.binary, "cuda", arch="sm_90"))
    assert len(re.findall(r"\{\n    0x\w*464c457f,", files["kernels.c"])) == 5


def test_given_sizes_leave_the_signature():
    files = export(plans(target_for("opencl"), M=8, K=4)[:1], "kernels", None)
    assert "kernels_matmul(kernels_module* module, cl_mem A, cl_mem B, cl_mem C, int64_t N);" in files["kernels.h"]


def test_any_name_and_condition_make_valid_c(tmp_path):
    kernels = tkc.parse(
        "kernel create(int: f32[NULL], out tk__fail: f32[NULL - 1], x: f64, cl_mem: i8, n: u64, unused: bf16):\n"
        '    """??/\\n#error \\" tk_nothing"""\n'
        "    assert rsqrt(x) < exp(max(x, 1)) % 3 and popcount(n) > n // 3 and i32(x) >> cl_mem != 0,"
        ' "\\" ??/ tk_x é"\n'
        "    for i in range(NULL - 1):\n"
        "        tk__fail[i] = int[i]\n"
        "kernel nothing():\n"
        "    pass\n"
    ).kernels
    files = export(plans(target_for("opencl"), kernels), "../3 d*/é", None)
    assert all(re.fullmatch(r"\w+\.\w+", name, re.ASCII) for name in files)
    write(tmp_path, files)
    compiler("gcc", "-std=c99", *STRICT, "-c", *tmp_path.glob("*.c"), "-o", tmp_path / "object.o")


def test_the_manifest_describes_the_plan():
    files = export(plans(target_for("glsl"), N=100000), "kernels", lambda text, options: b"")
    manifest = json.loads(files["kernels.json"])
    assert (manifest["format"], manifest["version"], manifest["language"]) == ("tkc-export", 1, "glsl")
    matmul, center, spread, shrink, gather = manifest["kernels"]
    assert matmul["bindings"][1] == {"name": "B", "role": "in", "type": "f32", "shape": ["K", 100000]}
    assert center["scalars"][0] == {"name": "gain", "type": "f16", "default": 1.0}
    assert "scratch" in [binding["role"] for binding in center["bindings"]]
    assert "launch" in [inner["do"] for step in spread["steps"] if step["do"] == "for" for inner in step["steps"]]
    assert "read" in [inner["do"] for step in shrink["steps"] if step["do"] == "repeat" for inner in step["steps"]]
    assert gather["bindings"][-1]["role"] == "error" and gather["faults"]
    for function in (function for kernel in manifest["kernels"] for function in kernel["functions"]):
        shader = files[function["file"]]
        assert f"local_size_x = {function['threads']})" in shader
        assert set(map(int, re.findall(r"binding = (\d+)", shader))) <= set(function["bindings"])

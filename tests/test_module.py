"""Loading files, choosing schedules and code, the cache, and other processes."""

import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tkc
from tkc import cache, variants
from tkc.ir import driver
from tkc.ir.nodes import Require
from tkc.ir.target import Target

SOURCE = """
GAIN = 2
T = f32

kernel scale(X: T[N], out Y: T[N], offset: T = 0):
    for i in range(N):
        Y[i] = GAIN * X[i] + offset
"""
SCHEDULES = """
schedule wide for scale on gpu:
    a, b = split(i, 64)
    bind(a, block.x)
    bind(b, thread.x)

schedule narrow for scale:
    a, b = split(i, 4)
    unroll(b)
"""
X = np.arange(5, dtype="f4")
SCRIPT = """
import sys, numpy, tkc
print(tkc.load(sys.argv[1]).scale.on("opencl")(numpy.ones(2, "f4")).tolist())
print(sorted({"lark", "jinja2", "islpy"} & set(sys.modules)))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("TKC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "code"


@pytest.fixture
def builds(folder, monkeypatch):
    """The sizes of each compilation."""
    seen, build = [], driver.build
    monkeypatch.setattr(driver, "build", lambda *args: seen.append(args[2]) or build(*args))
    return seen


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "my kernels.tk").write_text(SOURCE)
    return path


def python(script, *args, cwd=None, **environment):
    command = [sys.executable, "-c", script, *map(str, args)]
    done = subprocess.run(command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_module_names_its_kernels(path):
    mod = tkc.load(path)
    assert mod.scale is mod["scale"] and list(mod) == ["scale"] and "scale" in dir(mod)
    with pytest.raises(AttributeError, match="no kernel 'scales'; it has scale"):
        _ = mod.scales


def test_a_file_as_windows_saves_it(path):
    path.write_text(SOURCE, encoding="utf-8-sig", newline="\r\n")
    assert_array_equal(tkc.load(path).scale.on("interp")(X), 2 * X)
    path.write_text(SOURCE, encoding="utf-16")
    with pytest.raises(tkc.CompileError, match="not UTF-8"):
        tkc.load(path)


@pytest.mark.parametrize(
    ("text", "line"),
    [(SOURCE.replace("X[i]", "X[i + 1]"), 7), (SOURCE + SCHEDULES.replace("unroll(b)", "unroll(c)"), 16)],
)
def test_errors_come_at_load(text, line):
    with pytest.raises(tkc.CompileError) as caught:
        tkc.parse(text)
    assert caught.value.line == line


def test_which_schedule_is_in_force():
    kernel, gpu, cpu = tkc.parse(SOURCE + SCHEDULES).scale, Target("cuda"), Target("opencl", "cpu")

    def label(kernel, target, tuned=None):
        return kernel.choose(target, tuned)[0]

    assert [label(kernel, gpu), label(kernel, cpu), label(kernel, gpu, "unroll(i)")] == ["wide", "narrow", "tuned"]
    assert [label(kernel.on(schedule=name), gpu) for name in ("auto", "narrow")] == ["auto", "narrow"]
    assert label(tkc.parse(SOURCE).scale, gpu) == "auto"
    bound = tkc.parse(SOURCE.replace("range(N)", "bind(N, block.x)")).scale
    assert [label(bound, gpu), label(bound.on(schedule="auto"), gpu)] == ["in place", "auto"]
    assert_array_equal(kernel.on("interp")(X, schedule="narrow"), 2 * X)


def test_source_needs_no_device():
    kernel = tkc.parse(SOURCE).scale
    assert "#version" in kernel.source("glsl")
    assert "12345" in kernel.source("hip", arch="gfx1100", N=12345)
    with pytest.raises(tkc.ArgumentError, match="no size M"):
        kernel.source("glsl", M=1)


def test_a_slow_kernel_warns_from_the_cache_too(folder):
    text = "kernel slow(inout X: f32[N]):\n    for i in range(1, N):\n        X[i] = sin(X[i - 1])\n"
    for _ in range(2):
        with pytest.warns(tkc.PerformanceWarning) as caught:
            tkc.parse(text).slow.on("opencl")(np.zeros(1 << 22, "f4"))
        assert caught[0].filename == __file__


def test_500_shapes_compile_a_handful_of_times(builds):
    scale = tkc.parse(SOURCE).scale.on("opencl")
    for n in range(500):
        assert_array_equal(scale(np.arange(n, dtype="f4"), n), 2 * np.arange(n) + n)
    assert [sizes.fixed for sizes in builds[:3]] == [{"N": 0}, {"N": 1}, {"N": 2}]
    assert len(builds) <= 6


def test_general_code_keeps_what_has_not_changed():
    promises = []
    executable = type("Executable", (), {"steering": frozenset(), "prepare": lambda self, values: None})
    found = variants.Variants(lambda promise: promises.append(promise) or executable(), lambda sizes: False)
    for m, n in [(32, 7), (64, 7), (96, 7), (128, 7), (160, 7), (40, 7), (48, 7), (48, 9), (32, 11)]:
        found.prepare({"M": m, "N": n}, {})
    general = [(promise.fixed, promise.multiples) for promise in promises[3:]]
    assert general == [({"N": 7}, {"M": 16}), ({"N": 7}, {"M": 8}), ({}, {"M": 8})]


def test_sizes_can_be_left_to_run_time_from_the_start(builds):
    scale = tkc.parse(SOURCE).scale.on("opencl")
    scale.variants.all_vary = True
    scale.precompile({"N": 24})
    assert_array_equal(scale(np.ones(24, "f4")), np.full(24, 2))
    assert builds == [driver.Sizes({}, {"N": 8}, {"N": 24})]


def test_sizes_past_the_limits_of_general_code_get_their_own(builds, monkeypatch):
    def build(*args, build=driver.build):
        compiled = build(*args)
        limits = tuple(Require(size < 10, "too large", error="limit") for size in compiled.plan.sizes)
        return replace(compiled, plan=replace(compiled.plan, requires=compiled.plan.requires + limits))

    monkeypatch.setattr(driver, "build", build)
    monkeypatch.setattr(variants, "EXACT_SHAPES", 0)
    scale = tkc.parse(SOURCE).scale.on("opencl")
    for n in (5, 7, 11):
        assert_array_equal(scale(np.ones(n, "f4")), np.full(n, 2))
    assert [sizes.fixed for sizes in builds] == [{"N": 5}, {}, {"N": 11}]


def test_any_change_recompiles_and_nothing_else_does(builds, gpu_like):
    def compiles(kernel, x=X, gain=2, offset=0):
        before = len(builds)
        assert_array_equal(kernel(x, offset), gain * x + offset)
        return len(builds) > before

    def scale(text=SOURCE + SCHEDULES, device="opencl", schedule="auto", **constants):
        return tkc.parse(text, **constants).scale.on(device, schedule)

    assert compiles(scale())
    assert not compiles(scale(), offset=3)
    assert compiles(scale(GAIN=3), gain=3)
    assert compiles(scale(T="i32"), X.astype("i4"))
    assert compiles(scale(SOURCE.replace("GAIN = 2", "GAIN = 4")), gain=4)
    assert compiles(scale(), X[:4])
    assert compiles(scale(schedule="narrow"))
    assert compiles(scale(device=gpu_like)) or tkc.device("opencl").is_gpu


def test_a_warm_process_imports_no_compiler_until_the_compiler_changes(folder, path, tmp_path):
    shutil.copytree(Path(tkc.__file__).parent, tmp_path / "tkc", ignore=shutil.ignore_patterns("__pycache__"))
    cold = python(SCRIPT, path, cwd=tmp_path)
    assert "'jinja2', 'lark'" in cold[1]
    assert python(SCRIPT, path, cwd=tmp_path) == ["[2.0, 2.0]", "[]"]
    with open(next((tmp_path / "tkc/codegen/templates").rglob("*.*")), "a") as template:
        template.write("\n")
    assert python(SCRIPT, path, cwd=tmp_path) == cold


def test_a_damaged_cache_heals(builds, folder):
    def call():
        assert_array_equal(tkc.parse(SOURCE).scale.on("opencl")(X), 2 * X)

    call()
    for n, entry in enumerate(folder.iterdir()):
        data = entry.read_bytes()
        entry.write_bytes([data[: len(data) // 2], b"", data[:-9] + b"?" * 9][n % 3])
    call()
    call()
    assert len(builds) == 2


def test_a_home_that_cannot_be_written(path):
    assert python(SCRIPT, path, HOME=str(path), XDG_CACHE_HOME="", TKC_CACHE_DIR="")[0] == "[2.0, 2.0]"


def test_the_cache_drops_what_is_least_used(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    monkeypatch.setattr(cache, "SWEEP_EVERY", 1)
    for age, key in enumerate("abc"):
        cache.remember(key, lambda: bytes(1000))
        os.utime(folder / key, (age, age))
    assert cache.remember("a", lambda: None) == bytes(1000)
    cache.remember("d", lambda: bytes(1000))
    assert sorted(os.listdir(folder)) == ["a", "c", "d"]


def test_processes_share_a_cache(folder):
    script = """
from tkc import cache
cache.MAX_BYTES, cache.SWEEP_EVERY = 500_000, 1
for n in range(300):
    assert cache.remember(str(n % 7), lambda: bytes([n % 7]) * 100_000) == bytes([n % 7]) * 100_000
"""
    workers = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)]
    assert [worker.wait() for worker in workers] == [0, 0, 0]


def test_pickling(path):
    mod = tkc.load(path, GAIN=5)
    path.unlink()
    kernel = mod.scale.on("interp", "auto")
    copies = pickle.loads(pickle.dumps((mod, kernel, kernel.device.array(X))))
    assert (copies[1].device, copies[1].schedule) == (kernel.device, "auto")
    assert_array_equal(copies[1](copies[2]), 5 * X)
    assert_array_equal(copies[0].scale.on("interp")(X), 5 * X)


def test_a_forked_child_is_refused_and_does_not_hang():
    script = """
import os, tkc
device = tkc.device("opencl")
if os.fork() == 0:
    try:
        device.synchronize()
    except tkc.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "spawn" in python(script)[0]


@pytest.mark.parametrize(("name", "message"), [("metal", "use one of cuda"), ("interp:1", "the last is interp:0")])
def test_a_device_that_is_not_there(name, message):
    with pytest.raises(tkc.DeviceError, match=message):
        tkc.device(name)


def test_the_environment_chooses_the_default_device(monkeypatch):
    monkeypatch.setenv("TKC_DEVICE", "interp")
    assert tkc.parse(SOURCE).scale.device is tkc.device("interp") in tkc.devices()


def test_pocl_without_a_linker_is_an_error(tmp_path):
    if not tkc.device("opencl").host_memory:
        pytest.skip("not PoCL")
    script = "import tkc.runtime.registry as r; print(r.survey()[1]['opencl:0'])"
    assert "binutils" in python(script, PATH=str(tmp_path))[0]


def test_a_killed_process_leaves_no_folder_for_good(tmp_path):
    script = "import os, tkc; tkc.device('opencl')"
    python(script + "; os._exit(0)", TMPDIR=str(tmp_path))
    (left,) = tmp_path.glob("tkc-kernels-*")
    os.utime(left, (0, 0))
    python(script, TMPDIR=str(tmp_path))
    assert not list(tmp_path.glob("tkc-kernels-*"))

"""The cuda device against the stand-in driver. `test_cuda.py` runs this in a process of its own."""

import ctypes
import gc
import threading
from dataclasses import replace

import numpy as np
import pytest

import tkc
from tkc.ir.nodes import Buffer, Const, Param, Var
from tkc.ir.plan import Fill, Function, Launch, Plan, Source
from tkc.ir.types import F32, I32
from tkc.runtime import dlpack
from tkc.runtime.cuda import LaunchConfig
from tkc.runtime.runner import Runner

LIBRARY = ctypes.CDLL("libcuda.so.1")
SOURCE = 'extern "C" __global__ void scale(float *y, int n, float a) { y[n] *= a; }'


@pytest.fixture
def log():
    """The launches of `scale`, and the waits of one stream for another."""
    seen = []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(LaunchConfig), ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, parameters):
        kinds, c = (ctypes.c_uint64, ctypes.c_int32, ctypes.c_float), config.contents
        values = [kind.from_address(parameters[n]).value for n, kind in enumerate(kinds)]
        seen.append((list(c.grid), list(c.block), c.shared_bytes, c.stream or 0, values))

    @ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)
    def on_order(first, then):
        seen.append((first, then))

    hooks = {"on_launch": on_launch, "on_order": on_order}
    for name, hook in hooks.items():
        ctypes.c_void_p.in_dll(LIBRARY, name).value = ctypes.cast(hook, ctypes.c_void_p).value
    yield seen
    for name in hooks:
        ctypes.c_void_p.in_dll(LIBRARY, name).value = None


def scale(device, shared_bytes=0, times=1):
    n, a = Var("N"), Var("a", F32)
    y = Buffer("Y", F32, (n,), "global")
    function = Function("scale", (y,), frozenset([y]), (Var("n", I32), Var("a", F32)), 64, shared_bytes, ())
    steps = Fill(y), *[Launch(function, (n, Const(2)), (n - 1, a))] * times
    params = Param("Y", y, "inout"), Param("a", a, "scalar")
    plan = Plan("scale", device.target, params, (n,), (), (), None, (), (function,), steps)
    code = Source((SOURCE,), ("scale",), (), frozenset())
    return Runner(device, plan, code, device.compile(plan, code)).prepare({"N": 5, "a": 0.0}).batch


def test_it_is_the_default_and_describes_itself():
    device = tkc.device()
    assert (device.name, device.description) == ("cuda:0", "Stub 0")
    wanted = {"arch": "sm_90", "units": 132, "max_threads": 1024, "shared_bytes": 232448, "subgroup": 32}
    assert device.target == replace(device.target, **wanted)


@pytest.mark.parametrize("name", ["cuda:0", "cuda:1"])
@pytest.mark.parametrize(("shared", "dynamic"), [(49152, 0), (49153, 49153)])
def test_launch(log, name, shared, dynamic):
    device = tkc.device(name)
    y = device.array(np.ones(5, "f4"))
    batch = scale(device, shared)
    batch(y.handle, 1.5)
    with device.using(77):
        batch(y.handle, -2.0)
    assert log == [([5, 2, 1], [64, 1, 1], dynamic, s, [y.handle, 4, a]) for s, a in [(0, 1.5), (77, -2.0)]]
    assert not device.array(y).numpy().any()


def test_many_launches_become_a_graph_once_their_arguments_repeat(log):
    device, replayed = tkc.device("cuda"), ctypes.c_int.in_dll(LIBRARY, "replayed")
    y, batch = device.empty(5), scale(device, times=6)
    for a in (1.0, 2.0, 2.0, 2.0, 3.0):
        batch(y.handle, a)
    assert [(stream, values[2]) for *_, stream, values in log[::6]] == [(0, 1.0), (0, 2.0), (99, 2.0), (0, 3.0)]
    assert replayed.value == 12


def test_a_new_thread_needs_no_context(log):
    device = tkc.device("cuda")
    y, batch = device.empty(5), scale(device)
    thread = threading.Thread(target=batch, args=(y.handle, 1.0))
    thread.start()
    thread.join()
    assert len(log) == 1


def test_dead_code_is_unloaded_at_a_wait():
    device, unloads = tkc.device("cuda"), ctypes.c_int.in_dll(LIBRARY, "unloads")
    batch = scale(device)
    gc.collect()
    device.synchronize()
    before = unloads.value
    del batch
    gc.collect()
    device.synchronize()
    assert unloads.value == before + 1


def test_time():
    assert tkc.device("cuda").time(lambda: None) == 0.25


def test_out_of_memory():
    device = tkc.device("cuda")
    with pytest.raises(tkc.DeviceError, match="out of memory"):
        device.empty(1 << 32)
    assert device.array(np.arange(3)).numpy().tolist() == [0, 1, 2]


def test_export_orders_the_consumers_stream(log):
    array = tkc.device("cuda:1").empty((2, 3), "bf16")
    memory = dlpack.unpack(array.__dlpack__(stream=77, max_version=(1, 0)))
    assert (memory.place, memory.address, memory.shape, memory.dtype) == ((2, 1), array.handle, (2, 3), array.dtype)
    assert log == [(0, 77)]


def test_memory_lent_to_another_stream_is_reused_only_after_a_wait(monkeypatch):
    device, waits = tkc.device("cuda"), []
    monkeypatch.setattr(device, "wait", lambda: waits.append(1))
    handle = dlpack.unpack(device.empty(12345).__dlpack__(stream=77)).address
    assert (device.empty(12345).handle, waits) == (handle, [1])


def test_a_kernel_from_source():
    text = "kernel fill(out Y: f32[N]):\n    for i in range(N):\n        Y[i] = 1\n"
    assert tkc.parse(text).fill(N=1000).shape == (1000,)

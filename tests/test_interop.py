"""PyTorch, JAX, CuPy and Dask. The tests that take `cuda` need an NVIDIA GPU."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tkc
from tkc import operands
from tkc.runtime import dlpack

torch = pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[1] / "examples"
SOURCE = """
T = f32

kernel flip(X: T[N], out Y: T[N], gain: f32 = 1.0):
    for i in range(N):
        Y[i] = gain * X[N - 1 - i]

kernel gather(X: f32[N], index: i32[K], out Y: f32[K]):
    for k in range(K):
        Y[k] = X[index[k]]

kernel staged(X: f32[N], out Y: f32[N]):
    total = 0.0
    for i in range(N):
        total += X[i]
    for i in range(N):
        Y[i] = X[i] - total

kernel twice(inout X: f32[N]):
    for i in range(N):
        X[i] *= 2

kernel product(X: f32[N + 1], W: f32[N], out Y: f32[N], gain: f32 = 1.0):
    for i in range(N):
        Y[i] = gain * X[i + 1] * W[i]

kernel product_backward(dY: f32[N], X: f32[N + 1], W: f32[N], gain: f32, out dX: f32[N + 1], out dW: f32[N]):
    for i in range(N):
        dX[i + 1] = gain * dY[i] * W[i]
        dW[i] = gain * dY[i] * X[i + 1]
"""
X = np.arange(8, dtype="f4")


@pytest.fixture(scope="module")
def mod():
    return tkc.parse(SOURCE)


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return tkc.device("cuda")


def check_torch(kernel, where):
    """Enough calls of each kind to reach the shortcut."""
    x = torch.arange(17.0, device=where)
    for view in [x[:8]] * 4 + [x[1:9], x[:16:2], x[3:4].expand(8)]:
        result = kernel(view, 2.0)
        assert result.device == x.device and torch.equal(result, 2 * view.flip(0))
    for offset in (8, 8, 8, 8, 0, 4, 1):
        y = x.clone()
        storage, version = y[offset : offset + 8], y._version
        assert kernel(y[:8], Y=storage) is storage and y._version > version
        assert torch.equal(y, torch.cat([x[:offset], x[:8].flip(0), x[offset + 8 :]]))
    kernel(x[:8], Y=(y := x.clone())[:16:2])
    assert torch.equal(y[:16:2], x[:8].flip(0)) and torch.equal(y[1::2], x[1::2])
    for bad, message in [(x[:8].clone().requires_grad_(), "requires a gradient"), (x[:8].double(), "holds float64")]:
        with pytest.raises(tkc.ArgumentError, match=message):
            kernel(bad, 2.0)


def test_torch_on_the_host(mod, device):
    check_torch(mod.flip.on(device), "cpu")


@pytest.mark.devices("hip")
def test_torch_as_if_on_the_gpu(mod, device, monkeypatch):
    """The HIP shim's memory is the host's, so tensors on the host can stand in for those on a GPU."""
    if device.is_gpu:
        pytest.skip("not the shim")
    unpack, call, streams = dlpack.unpack, device.call, set()
    monkeypatch.setattr(dlpack, "unpack", lambda capsule: unpack(capsule)._replace(place=dlpack.place(device)))
    monkeypatch.setattr(operands.Torch, "stream", lambda self, place: 77)
    monkeypatch.setattr(operands.Torch, "is_capturing", lambda self, place: False)
    monkeypatch.setattr(device, "launcher", lambda *a, real=device.launcher: streams.add(a[-1]) or real(*a))
    check_torch(tkc.parse(SOURCE).flip.on(device), "cpu")
    assert streams == {77} and device.stream == 0

    waits = []
    monkeypatch.setattr(
        device, "call", lambda name, *a: (name == "StreamWaitEvent" and waits.append(a[0])) or call(name, *a)
    )
    assert_array_equal(mod.flip.on(device)(torch.arange(8.0), Y=device.empty(8)), X[::-1])
    assert waits == [77, 0]


def test_bf16_and_empty_tensors():
    flip, x = tkc.parse(SOURCE, T="bf16").flip.on("interp"), torch.arange(8).bfloat16()
    assert torch.equal(flip(x), x.flip(0)) and flip(x).dtype == x.dtype
    assert flip(x[:0]).shape == (0,)


def test_device_arrays_export_themselves(device):
    array = device.array(X)
    tensor = torch.from_dlpack(array if device.is_gpu or device.host_memory else dlpack.OnHost(array))
    if device.host_memory:
        assert tensor.data_ptr() == array.handle
    del array
    device.array(-X)
    assert_array_equal(tensor.cpu(), X)


def test_jax(mod):
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(X)
    result = mod.flip(x)
    assert isinstance(result, jax.Array) and result.device == x.device
    assert_array_equal(result, X[::-1])
    with pytest.raises(tkc.ArgumentError, match="cannot be changed"):
        mod.twice(x)


def check_operator(mod, where, backend):
    operator = tkc.torch_op(mod.product, mod.product_backward)

    def ours(x, w):
        return operator(x.sin(), w, gain=3.0).sum()

    def theirs(x, w):
        return (3 * x.sin()[1:] * w).sum()

    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
    for n in (5, 9):
        inputs = [torch.linspace(0, 1, size, device=where, requires_grad=True) for size in (n + 1, n)]
        wanted, *found = [(y := f(*inputs), *torch.autograd.grad(y, inputs)) for f in (theirs, ours, compiled)]
        torch.testing.assert_close(found, [wanted, wanted])


def test_operator_under_autograd_and_compile(mod):
    check_operator(mod, "cpu", "aot_eager")


def test_operator_in_place(mod):
    twice, x = tkc.torch_op(mod.twice.on("interp")), torch.ones(3)
    torch.compile(lambda x: twice(x), backend="aot_eager", fullgraph=True)(x)
    assert x.tolist() == [2, 2, 2]


def test_a_backward_that_does_not_match(mod):
    with pytest.raises(tkc.ArgumentError, match="as the backward of flip it can take X, Y, gain, dY, but not W"):
        tkc.torch_op(mod.flip, mod.product_backward)


def test_the_training_example():
    first, last = runpy.run_path(str(EXAMPLES / "train.py"))["train"](steps=100)
    assert last < first / 5


def test_the_dask_example():
    pytest.importorskip("distributed")
    example = runpy.run_path(str(EXAMPLES / "dask_stencil.py"))
    image = np.random.default_rng(0).random((64, 96), "f4")
    assert_allclose(example["on_a_cluster"](image, chunk=32), example["with_numpy"](image), rtol=1e-5)


@pytest.mark.parametrize("name", ["cuda", "opencl"])
def test_torch_on_the_gpu(mod, cuda, name):
    check_torch(mod.flip.on(name), "cuda")


def test_the_callers_stream(mod, cuda):
    x, resident = torch.zeros(1 << 20, device="cuda"), cuda.empty(1 << 20)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for value in range(1, 6):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            assert (mod.flip(x) == value).all()
            torch.cuda._sleep(20_000_000)
            x.fill_(-value)
            assert (mod.flip(x, Y=resident).numpy() == -value).all()
            assert (torch.from_dlpack(mod.flip(resident, 2.0)) == -2 * value).all()


def test_a_bad_index_in_a_torch_tensor(mod, cuda):
    x, index = torch.ones(4, device="cuda"), torch.tensor([4], dtype=torch.int32, device="cuda")
    for _ in range(4):
        with pytest.raises(tkc.BoundsError):
            mod.gather(x, index)


def test_cuda_graphs(mod, cuda):
    staged, gather = tkc.torch_op(mod.staged), tkc.torch_op(mod.gather)
    x, index = torch.zeros(1 << 16, device="cuda"), torch.arange(9, dtype=torch.int32, device="cuda")
    gather(staged(x), index)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [gather(staged(x), index) for _ in range(3)]
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert all((y == value - value * len(x)).all() for y in results)


def test_operator_on_the_gpu(mod, cuda):
    check_operator(mod, "cuda", "inductor")


@pytest.mark.parametrize("name", ["cuda", "opencl"])
def test_cupy(mod, cuda, name):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.arange(17, dtype="f4")
        for view in x[:8], x[1:9], x[:16:2], x[7::-1]:
            result = mod.flip.on(name)(view)
            assert isinstance(result, cupy.ndarray) and (result == view[::-1]).all()
        mod.twice.on(name)(x[::2])
        assert x.get()[:4].tolist() == [0, 1, 4, 3]

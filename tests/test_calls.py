"""Calling kernels from Python: arguments, results and errors."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from harness import PROGRAMS
from numpy.testing import assert_array_equal

import tkc
from tkc.runtime import opencl

SOURCE = """
kernel flip(X: f32[M, N], out Y: f32[M, N], gain: f32 = 1.0):
    "Mirrors each row."
    for i, j in grid(M, N):
        Y[i, j] = gain * X[i, N - 1 - j]

kernel accumulate(X: f32[M, N], inout S: f32[M, N]):
    for i, j in grid(M, N):
        S[i, j] += X[i, N - 1 - j]

kernel split(X: i32[N], out low: i32[N], out total: i32):
    for i in range(N):
        low[i] = X[i] & 15
        total += X[i]

kernel gather(X: f32[N], index: i32[K], out Y: f32[K]):
    for k in range(K):
        Y[k] = X[index[k]]

kernel pick(X: f32[N], at: i64, out y: f32):
    assert at != 1
    y = X[at]

kernel iota(out Y: i32[N], start: i32 = 0):
    for i in range(N):
        Y[i] = start + i32(i)

kernel scalars(a: u8, b: bool, c: f16, d: u64, out Y: f32[3], out z: u64):
    Y[0] = f32(a)
    Y[1] = 1.0 if b else 0.0
    Y[2] = c
    z = d

kernel halve(X: bf16[N], out Y: bf16[N]):
    for i in range(N):
        Y[i] = X[i] * 0.5

kernel two(inout A: f32[N], inout B: f32[N]):
    for i in range(N):
        A[i], B[i] = B[i], A[i]

kernel shaped(starts: i32[R + 1], Q: u8[R, W // 2], out Y: u8[R - 1, W]):
    for i, j in grid(R - 1, W):
        Y[i, j] = 1
"""
X = np.arange(12, dtype="f4").reshape(3, 4)
X.flags.writeable = False


@pytest.fixture(scope="module")
def mod():
    return tkc.parse(SOURCE)


def misaligned(array, offset):
    copy = np.zeros(array.nbytes + offset, "u1")[offset:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


VIEWS = {
    "dense": lambda a: a.copy(),
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "transposed": lambda a: a.T.copy().T,
    "every other": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "from element 1": lambda a: misaligned(a, 4),
    "from byte 1": lambda a: misaligned(a, 1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides_as_input_and_output(mod, device, view):
    for _ in range(3):  # so that the calls are warm
        mod.flip.on(device)(X, Y=mod.flip.on(device)(X))
    assert_array_equal(mod.flip.on(device)(view(X)), X[:, ::-1])
    storage = view(X * 0 + 7)
    assert mod.flip.on(device)(X, Y=storage) is storage
    assert_array_equal(storage, X[:, ::-1])
    mod.accumulate.on(device)(X, storage)
    assert_array_equal(storage, 2 * X[:, ::-1])


def test_a_broadcast_input(mod, device):
    rows = np.broadcast_to(X[0], (3, 4))
    assert_array_equal(mod.flip.on(device)(rows), rows[:, ::-1])


def test_a_broadcast_output_is_as_in_numpy(mod, device):
    row = np.zeros(4, "f4")
    with pytest.raises(tkc.ArgumentError, match="read-only"):
        mod.flip.on(device)(X, Y=np.broadcast_to(row, (3, 4)))
    mod.flip.on(device)(X, Y=np.lib.stride_tricks.as_strided(row, (3, 4), (0, 4)))
    assert_array_equal(row, X[-1, ::-1])


def test_a_strided_output_leaves_the_rest_alone(mod, device):
    whole = np.full((3, 8), -1, "f4")
    mod.flip.on(device)(X, Y=whole[:, ::2])
    assert (whole[:, 1::2] == -1).all()


def test_an_input_that_overlaps_an_output_is_read_as_it_was(mod, device):
    flip, same, flat = mod.flip.on(device), X.copy(), np.arange(14, dtype="f4")
    for _ in range(3):  # so that the call is warm
        flip(same, Y=X.copy())
    assert_array_equal(flip(same, Y=same), X[:, ::-1])
    assert_array_equal(flip(flat[:12].reshape(3, 4), Y=flat[2:].reshape(3, 4)), X[:, ::-1])
    resident, other = device.array(X), device.array(X)
    for _ in range(3):
        flip(resident, Y=other)
    assert_array_equal(flip(resident, Y=resident).numpy(), X[:, ::-1])


def test_outputs_may_interleave_but_not_overlap(mod):
    two, data = mod.two.on("interp"), np.arange(4, dtype="f4")
    two(data[::2], data[1::2])
    assert data.tolist() == [1, 0, 3, 2]
    with pytest.raises(tkc.ArgumentError, match="A and B are both written"):
        two(data[:3], data[1:])


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty_tensors(mod, device, shape):
    flip, empty = mod.flip.on(device), np.empty(shape, "f4")
    assert flip(empty).shape == flip(device.array(empty)).numpy().shape == shape


def test_results_are_none_one_or_a_tuple(mod, device):
    assert mod.accumulate.on(device)(X, X.copy()) is None
    low, total = mod.split.on(device)(np.array([17, 34, 3], "i4"))
    assert (low.tolist(), total.shape, total) == ([1, 2, 3], (), 54)
    assert mod.split.on(device)(np.empty(0, "i4"), total=total)[1] == 0


def test_results_stay_valid_while_they_live(mod, device):
    flip = mod.flip.on(device)
    rows = [flip(X, gain)[0] for gain in range(5)]
    gc.collect()
    assert_array_equal(rows, np.outer(range(5), X[0, ::-1]))


def test_warm_calls_on_device_arrays_see_each_change(mod, device):
    flip, first, second, storage = mod.flip.on(device), device.array(X), device.array(-X), device.empty((3, 4))
    for gain in (1.0, 2.0, 3, np.float32(4), 5.0, 1e300):
        with np.errstate(all="ignore"):
            wanted = np.float32(gain) * X[:, ::-1]
        results = flip(first, gain), flip(second, gain=gain), flip(gain=gain, X=first), flip(first, gain, Y=storage)
        assert_array_equal([result.numpy() for result in results], [wanted, -wanted, wanted, wanted])
        assert_array_equal(flip(first).numpy(), X[:, ::-1])
    for args, keywords in [((first, "1"), {}), ((device.array(X.astype("i4")), 1.0), {}), ((first,), {"gian": 1.0})]:
        flip(first, 1.0)
        with pytest.raises(tkc.ArgumentError):
            flip(*args, **keywords)


def test_numpy_and_device_arrays_mix(mod, device):
    total = device.array(X)
    mod.accumulate(X, total)  # goes to the array's device
    assert_array_equal(total, X + X[:, ::-1])


def test_an_array_of_another_device_is_refused(mod):
    with pytest.raises(tkc.ArgumentError, match="X is on interp:0, but the call runs on opencl:0"):
        mod.flip.on("opencl")(tkc.device("interp").array(X))


def test_a_bad_index_is_raised_by_the_call_or_the_next_wait(mod, device):
    gather, good, bad = mod.gather.on(device), np.array([3, 0], "i4"), np.array([0, 4], "i4")
    with pytest.raises(tkc.BoundsError):
        gather(X[0], bad)
    for _ in range(4):
        assert gather(device.array(X[0]), device.array(good)).numpy().tolist() == [3, 0]
        with pytest.raises(tkc.BoundsError):
            gather(device.array(X[0]), device.array(bad))
            device.synchronize()
    assert gather(X[0], good).tolist() == [3, 0]


def test_conditions_on_scalars_hold_for_warm_calls(mod, device):
    pick, row = mod.pick.on(device), device.array(X[1])
    assert [pick(row, at).numpy() for at in (0, 0, 0, 2, 3, 0)] == [4, 4, 4, 6, 7, 4]
    for at, error in [(1, tkc.ArgumentError), (4, tkc.BoundsError), (-1, tkc.BoundsError)]:
        with pytest.raises(error):
            pick(row, at).numpy()


def test_scalars_take_their_types(mod, device):
    values, z = mod.scalars.on(device)(255, True, 0.1, 2**64 - 1)
    assert (values.tolist(), int(z)) == ([255, 1, float(np.float16(0.1))], 2**64 - 1)


def test_bf16(mod, device):
    result = mod.halve.on(device)(np.array([1, -3, 2**100], "f4").astype(ml_dtypes.bfloat16))
    assert (result.dtype, result.astype("f4").tolist()) == (ml_dtypes.bfloat16, [0.5, -1.5, 2**99])


def test_sizes_come_from_shapes_keywords_and_storage(mod):
    starts, packed = np.zeros(4, "i4"), np.zeros((3, 5), "u1")
    assert mod.shaped.solve(starts, packed) == {"R": 3, "W": 10}
    assert mod.shaped.solve(starts, packed, W=11) == {"R": 3, "W": 11}
    assert mod.shaped.solve(starts, packed, Y=np.zeros((2, 11), "u1")) == {"R": 3, "W": 11}
    assert mod.iota.on("interp")(5, N=3).tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("name", "args", "keywords", "message"),
    [
        ("flip", (X.astype("f8"),), {}, r"X must be f32\[M, N\] \(float32\), but it holds float64"),
        ("flip", (X[0],), {}, "X must be .* of rank 2"),
        ("flip", (X.tolist(),), {}, "X: it must be an array, not list"),
        ("flip", (np.ma.array(X),), {}, "X: it is a masked array"),
        ("flip", (), {}, "the argument X is missing"),
        ("flip", (X, 1.0, X), {}, "pass the storage for Y by keyword"),
        ("flip", (X,), {"X": X}, "X is given twice"),
        ("flip", (X,), {"gian": 1}, "no parameter or size gian"),
        ("flip", (X, "2"), {}, "gain must be a number"),
        ("flip", (X,), {"Y": X}, "Y is written, but the array is read-only"),
        ("flip", (X,), {"N": 5}, r"X has the shape \(3, 4\).*N = 5 as given"),
        ("flip", (X,), {"schedule": "fast"}, "no schedule 'fast'"),
        ("accumulate", (X, X[:2].copy()), {}, r"S has the shape \(2, 4\).*M = 3 from X"),
        ("iota", (), {}, "no argument fixes the size N"),
        ("iota", (), {"N": -1}, "N = -1 is negative"),
        ("iota", (), {"N": 2.0}, "N must be an integer"),
        ("iota", (1.0,), {"N": 2}, "start must be an integer"),
        ("iota", (2**31,), {"N": 2}, "does not fit i32"),
        ("shaped", (np.zeros(1, "i4"), np.zeros((0, 1), "u1")), {}, "Y.*negative"),
        ("shaped", (np.zeros(0, "i4"), np.zeros((0, 1), "u1")), {}, "starts has the shape"),
    ],
)
def test_bad_arguments(mod, name, args, keywords, message):
    with pytest.raises(tkc.ArgumentError, match=message):
        mod[name].on("interp")(*args, **keywords)


def test_threads(mod, device):
    flip, resident = mod.flip.on(device), device.array(X)

    def work(gain):
        return all((np.asarray(flip(x, gain)) == gain * X[:, ::-1]).all() for x in [X, resident] * 10)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, map(float, range(16))))


@pytest.mark.devices("opencl", "cuda")
def test_many_calls_leave_memory_flat(mod, device):
    psutil = pytest.importorskip("psutil")
    flip, resident = mod.flip.on(device), device.array(X)

    def usage(calls):
        for n in range(calls):
            flip(resident if n % 16 else X, float(n))
        device.synchronize()
        return np.array([psutil.Process().memory_info().rss, device.pool.held])

    before = usage(5_000)
    assert (usage(100_000) - before < [2 << 20, 1024]).all()


@pytest.mark.devices("opencl", "vulkan", "cuda")
def test_offsets_past_32_bits_reach_the_last_row_or_are_refused(device):
    fill = tkc.load(PROGRAMS / "pitfalls.tk").offsets_past_32_bits.on(device)
    if device.max_bytes <= 2**31:
        with pytest.raises(tkc.DeviceError, match=f"holds at most {device.max_bytes:,} bytes"):
            fill()
    else:
        assert fill(Y=np.zeros((65537, 32768), "u1"))[[0, 65535, 65536]].all()


def test_out_of_memory_is_an_error_and_the_next_call_works(mod, device):
    with pytest.raises(tkc.DeviceError):
        mod.iota.on(device)(N=1 << 45)
    assert_array_equal(mod.flip.on(device)(X), X[:, ::-1])


@pytest.mark.devices("opencl")
def test_the_cpu_copies_nothing(mod, device):
    if not device.host_memory:
        pytest.skip("not a CPU")
    flip, large = mod.flip.on(device), np.ones((512, 1024), "f4")
    place = flip(large).ctypes.data
    tracemalloc.start()
    assert flip(large).ctypes.data == place and place % 64 == 0
    flip(large, Y=flip(large))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes // 8


def test_opencl_with_memory_of_its_own(mod):
    device = opencl.find()[0]("opencl:0")
    device.host_memory = False
    total = VIEWS["transposed"](X)
    mod.accumulate.on(device)(mod.flip.on(device)(device.array(device.array(X))), total)
    assert_array_equal(total, 2 * X)
    assert mod.split.on(device)(np.arange(5, dtype="i4"))[1] == 10

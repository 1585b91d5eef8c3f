"""The plan runner and the pool, on plans built by hand."""

import numpy as np
import pytest

from tkc import cache
from tkc.ir.errors import DeviceError
from tkc.ir.nodes import ONE, ZERO, Break, Buffer, For, If, Param, Var, While
from tkc.ir.plan import Fill, Function, Launch, Plan, Read, Source
from tkc.ir.types import I32, I64
from tkc.runtime import memory, runner

pytestmark = pytest.mark.devices("opencl")

SOURCE = """
kernel void add(global long *total, global int *count, long amount) { *total += amount; *count += 1; }
"""
N, STEP, T, SEEN = Var("N"), Var("step"), Var("t"), Var("seen", I32)
TOTAL, COUNT = Buffer("total", I64, (), "global"), Buffer("count", I32, (), "global")
ADD = Function("add", (TOTAL, COUNT), frozenset([TOTAL, COUNT]), (Var("amount"),), 1, 0, ())


def add(amount, blocks=ONE):
    return Launch(ADD, (blocks, ONE), (amount,))


def load(device, *steps):
    params = Param("total", TOTAL, "out"), Param("step", STEP, "scalar")
    plan = Plan("add", device.target, params, (N,), (), (COUNT,), None, (), (ADD,), (Fill(TOTAL), Fill(COUNT), *steps))
    code = Source((SOURCE,), ("add",), (), frozenset())
    binary = cache.remember(cache.digest(SOURCE, device.identity), lambda: device.compile(plan, code))
    return runner.Runner(device, plan, code, binary)


def total(device, run, step=0):
    result, count = device.empty((), "i64"), memory.Array(*run.scratch)
    run.batch(result.handle, count.handle, step)
    return int(result.numpy())


@pytest.mark.parametrize("n", [0, 1, 7, 8, 9, 100])
def test_a_host_loop_of_any_length(device, monkeypatch, n):
    monkeypatch.setattr(runner, "BATCH", 4)
    run = load(device, For(T, ZERO, N, (add(T * T),))).prepare({"N": n, "step": 0})
    assert [total(device, run) for _ in range(2)] == [sum(t * t for t in range(n))] * 2


def test_a_scalar_that_is_only_passed_on_needs_no_new_run(device):
    loaded = load(device, add(STEP), add(N), add(STEP))
    run = loaded.prepare({"N": 100, "step": 0})
    assert not loaded.steering
    assert [total(device, run, step) for step in (1, -(2**40))] == [102, 100 - 2**41]


def test_a_scalar_that_the_host_computes_with_steers(device):
    loaded = load(device, add(STEP + 1), add(N, blocks=STEP - 3))
    assert loaded.steering == {"step"}
    assert [total(device, loaded.prepare({"N": 100, "step": step}), step) for step in (2, 3, 4)] == [3, 4, 105]


@pytest.mark.parametrize("blocks", [2**31, 2**32 + 5])
def test_more_blocks_than_a_32_bit_number_counts_are_refused(device, blocks):
    loaded = load(device, add(N, blocks=N))
    loaded.prepare({"N": 2**31 - 1, "step": 0})
    with pytest.raises(DeviceError, match=f"add launches {blocks:,} blocks"):
        loaded.prepare({"N": blocks, "step": 0})


def test_a_loop_that_ends_on_what_the_device_computed(device):
    loop = While((Read(SEEN, COUNT), If(SEEN >= 5, (Break(),)), add(STEP)))
    run = load(device, loop, add(N)).prepare({"N": 100, "step": 0})
    assert [total(device, run, step) for step in (1, 2)] == [105, 110]


def test_the_pool_reuses_memory_and_gives_back_what_is_idle(device):
    handle = device.empty(1000).handle
    assert device.empty(1001).handle == handle
    kept = device.array(np.arange(1000))
    before = device.pool.held
    device.pool.trim(keep=0)
    assert kept.nbytes <= device.pool.held < before
    assert kept.numpy().tolist() == list(range(1000))


def test_idle_memory_is_bounded(device):
    if not device.host_memory:
        pytest.skip("untouched memory is free only on the host")
    arrays = [device.empty(device.pool.idle_bytes // 2, "u8") for _ in range(4)]
    before = device.pool.held
    del arrays
    device.synchronize()
    assert device.pool.held <= before - device.pool.idle_bytes

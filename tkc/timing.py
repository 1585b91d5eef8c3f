"""Timing calls, and measuring what a device can do at best."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tkc
from tkc.runtime.device import Device

ROUNDS, CHAINS = 512, [f"x{n}" for n in range(12)]
PROBES = f"""
LANES = 16

kernel copy(X: f32[N], out Y: f32[N]):
    for i in range(N):
        Y[i] = X[i]

kernel multiply_add(X: f32[N], out Y: f32[N], gain: f32 = 0.5, offset: f32 = 0.25):
    for i in range(N):
        {", ".join(CHAINS)} = {", ".join(f"X[i] + {n}" for n in range(len(CHAINS)))}
        for repeat in range({ROUNDS}):
            {", ".join(CHAINS)} = {", ".join(f"{x} * gain + offset" for x in CHAINS)}
        Y[i] = {" + ".join(CHAINS)}

schedule lanes for multiply_add on cpu:
    block, lane = split(i, LANES)
    reorder(block, repeat, lane)
    parallel(block)
    vectorize(lane)

schedule threads for multiply_add on gpu:
    group, item = split(i, 128)
    bind(group, block.x)
    bind(item, thread.x)
    outer, inner = split(repeat, 16)
    unroll(inner)
"""


def batch(call: Callable[[], object], wait: Callable[[], object], count: int = 1) -> float:
    """The seconds a call of `count` made back to back."""
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def measure(call: Callable[[], object], wait: Callable[[], object], seconds: float, span: float = 0.01) -> float:
    """The median seconds a call, which is warm, over at least three batches and about `seconds`.

    A batch lasts `span` or more, so that the cost of its one wait vanishes.
    """
    deadline = time.perf_counter() + seconds
    count, times = 1, [batch(call, wait)]
    while count * times[0] < span:
        count = max(2 * count, int(1.1 * span / times[0]))
        times = [batch(call, wait, count)]
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(batch(call, wait, count))
    return statistics.median(times)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"


class Roofline(NamedTuple):
    bandwidth: float  # bytes a second that a large copy reads and writes
    flops: float  # `f32` operations a second, a multiply-add being two


def roofline(device: Device) -> Roofline:
    probes = tkc.parse(PROBES, LANES=min(device.target.vector_bytes // 4, 16))  # so that the chains fit in registers

    def rate(name: str, elements: int) -> float:
        kernel, data = probes[name].on(device), device.array(np.ones(elements, np.float32))
        kernel(data)
        return elements / measure(lambda: kernel(data), device.synchronize, 0.2)

    copied = min(1 << 26 if device.is_gpu else 1 << 25, device.max_bytes // 4)
    threads = device.target.units << (13 if device.is_gpu else 15)
    return Roofline(8 * rate("copy", copied), 2 * ROUNDS * len(CHAINS) * rate("multiply_add", threads))

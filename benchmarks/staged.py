"""The founding `staged` schedule against the same schedule written by hand: `python -m benchmarks.staged`."""

import statistics
from functools import partial
from pathlib import Path

import click
import numpy as np
import pyopencl as cl
import pyopencl.array

import tkc
from tkc import timing

HERE = Path(__file__).parent


def compare(device: tkc.Device, size: int, seconds: float = 0.1) -> dict[str, float]:
    """The seconds a call of each, after checking both against float64."""
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    queue = cl.CommandQueue(device.context)
    options = [f"-D{name}={size}" for name in "MNK"]
    by_hand = cl.Program(device.context, (HERE / "staged.cl").read_text()).build(options, cache_dir=False).staged
    A, B, C = (pyopencl.array.to_device(queue, x) for x in (a, b, np.full_like(a, np.nan)))
    by_hand.set_args(A.data, B.data, C.data)
    launch = partial(cl.enqueue_nd_range_kernel, queue, by_hand, (size // 8, size // 8), (8, 8))
    kernel = tkc.load(HERE.parent / "examples/schedules/staged.tk").sgemm_tn.on(device, schedule="staged")
    call = partial(kernel, device.array(a), device.array(b))

    launch()
    for result in C.get(), call().numpy():
        np.testing.assert_allclose(result, a.T.astype(np.float64) @ b, atol=1e-4 * size**0.5)
    contenders = {"by hand": (launch, queue.finish), "tkc": (call, device.synchronize)}
    rounds = [{name: timing.measure(*pair, seconds) for name, pair in contenders.items()} for _ in range(3)]
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


@click.command()
@click.option("--device", default="opencl", help="An OpenCL device, which should be a GPU.")
@click.option("--size", default=2048, help="M, N and K: a multiple of 64.")
def main(device: str, size: int) -> None:
    if not device.startswith("opencl") or size <= 0 or size % 64:
        raise click.UsageError("the hand-written kernel needs an OpenCL device, and a size that 64 divides")
    times = compare(tkc.device(device), size)
    for name, seconds in times.items():
        print(f"{name:8} {timing.duration(seconds):>10} {2 * size**3 / seconds / 1e9:10,.0f} GFLOP/s")
    print(f"tkc takes {times['tkc'] / times['by hand']:.3f} of the hand-written kernel's time on {tkc.device(device)}")


if __name__ == "__main__":
    main()

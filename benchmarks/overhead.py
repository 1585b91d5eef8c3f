"""What a call and a new process cost on a device: `python -m benchmarks.overhead [DEVICE]`."""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable

import numpy as np

import tkc

SOURCE = """
kernel axpy(X: f32[N], Y: f32[N], out Z: f32[N], a: f32 = 2.0):
    for i in range(N):
        Z[i] = a * X[i] + Y[i]
"""
BURST = 200  # calls
OPEN = "import numpy, tkc; device = tkc.device({device!r})"
FIRST_RESULT = OPEN + "; x = numpy.ones(1024, 'f4'); tkc.parse({source!r}).axpy.on(device)(x, x)"


def host_times(calls: Iterable[Callable[[int], object]], wait: Callable[[], object]) -> list[float]:
    """The median microseconds to issue each call. They take turns, in bursts too short to fill the driver's queue."""

    def burst(call: Callable[[int], object]) -> float:
        wait()
        start = time.perf_counter()
        for n in range(BURST):
            call(n)
        return (time.perf_counter() - start) / BURST * 1e6

    return [statistics.median(samples) for samples in zip(*(list(map(burst, calls)) for _ in range(51)))]


def start_up(device: str, repeats: int) -> tuple[float, float]:
    """The median milliseconds, in a new process, to open the device and to get a first result from a warm cache."""

    def milliseconds(script: str) -> float:
        timed = f"import time; start = time.perf_counter(); {script}; print(time.perf_counter() - start)"
        command = [sys.executable, "-c", timed.format(device=device, source=SOURCE)]
        bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}  # as an installed package has
        return float(subprocess.check_output(command, env=os.environ | bytecode)) * 1e3

    with tempfile.TemporaryDirectory() as folder:
        milliseconds(FIRST_RESULT)
        opened, first = zip(*[(milliseconds(OPEN), milliseconds(FIRST_RESULT)) for _ in range(repeats)])
    return statistics.median(opened), statistics.median(first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?")
    parser.add_argument("--processes", type=int, default=5, help="how many times to measure start-up")
    options = parser.parse_args()
    device = tkc.device(options.device)
    axpy, host = tkc.parse(SOURCE).axpy.on(device), np.ones(1024, "f4")
    x, y, z = (device.array(host) for _ in range(3))
    calls: dict[str, Callable[[int], object]] = {
        "device arrays": lambda n: axpy(x, y),
        "device arrays, storage given": lambda n: axpy(x, y, Z=z),
        "device arrays, a changing scalar": lambda n: axpy(x, y, n * 0.5),
        "NumPy arrays, waiting for the result": lambda n: axpy(host, host),
    }
    if device.name.startswith("cuda") and importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            tensor, operator = torch.ones(1024, device=device.name), tkc.torch_op(axpy)
            calls["PyTorch tensors"] = lambda n: axpy(tensor, tensor)
            calls["PyTorch tensors, as an operator"] = lambda n: operator(tensor, tensor)
            calls["torch.add, for comparison"] = lambda n: torch.add(tensor, tensor, alpha=2.0)
    print(device)
    for label, microseconds in zip(calls, host_times(calls.values(), device.synchronize)):
        print(f"{label:40}{microseconds:8.1f} us")
    if options.processes:
        opened, first = start_up(device.name, options.processes)
        print(f"{'importing NumPy and opening the device':40}{opened:8.0f} ms")
        print(f"{'the first result':40}{first:8.0f} ms ({first / opened:.2f}x)")


if __name__ == "__main__":
    main()

"""Exported C against the Python call, on one device and the same buffers: `python -m benchmarks.exported`."""

import ctypes
import shlex
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import click
import numpy as np

import tkc
from tkc import timing
from tkc.codegen.export import export
from tkc.ir import driver
from tkc.runtime.compilers import compile_binary

KERNELS = """
kernel tiny(X: f32[N, N], out Y: f32[N, N]):
    for i, j in grid(N, N):
        Y[i, j] = 2 * X[i, j]

kernel matmul(X: f32[N, N], out Y: f32[N, N]):
    for i, j, k in grid(N, N, N):
        Y[i, j] += X[i, k] * X[k, j]

kernel stages(X: f32[N, N], out Y: f32[N, N]):
    Sum: f32[N]
    for i, j in grid(N, N):
        Sum[j] += X[i, j]
    for i, j in grid(N, N):
        Y[i, j] = X[i, j] - Sum[i] / N

kernel steps(X: f32[N, N], out Y: f32[N, N]):
    T: f32[N, N]
    for t in range(50):
        for i, j in grid(N - 2, N):
            T[i + 1, j] = 0.5 * (Y[i, j] + Y[i + 2, j]) + X[i, j]
        for i, j in grid(N - 2, N):
            Y[i + 1, j] = 0.5 * (T[i, j] + T[i + 2, j])
"""


def build(kernel: tkc.Kernel, size: int, folder: Path, flags: list[str]) -> ctypes.CDLL:
    """The kernel's export for this size, as a shared library."""
    target = kernel.device.target
    plan = driver.build(kernel.ir, target, driver.Sizes({"N": size}), None).plan
    for name, text in export([plan], "bench", partial(compile_binary, target.language, arch=target.arch)).items():
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    library = folder / f"{kernel.name}.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", folder / "bench.c", *flags, "-lm", "-o", library], check=True)
    loaded = ctypes.CDLL(str(library))
    loaded.bench_message.restype = ctypes.c_char_p
    return loaded


def compare(kernel: tkc.Kernel, size: int, library: ctypes.CDLL, seconds: float) -> dict[str, float]:
    """The seconds a call of each, after checking that they agree. The export's include a ctypes call."""
    device, module = kernel.device, ctypes.c_void_p()
    X = device.array(np.random.default_rng(0).standard_normal((size, size), np.float32))
    Y = device.empty((size, size))
    if device.target.language == "opencl":
        queue, handles = device.queue.int_ptr, [device.buffers[array.handle].int_ptr for array in (X, Y)]
    else:
        queue, handles = device.stream, [X.handle, Y.handle]

    def checked(call: Callable[[], int]) -> None:
        if call():
            raise click.ClickException(library.bench_message(module).decode())

    call = partial(library[f"bench_{kernel.name}"], module, *map(ctypes.c_void_p, handles))
    try:
        checked(partial(library.bench_create, ctypes.byref(module), ctypes.c_void_p(queue)))
        checked(call)
        np.testing.assert_allclose(Y.numpy(), kernel(X).numpy(), rtol=1e-4, atol=1e-3)
        contenders = {"python": partial(kernel, X, Y=Y), "exported": call}
        rounds = [{n: timing.measure(c, device.synchronize, seconds) for n, c in contenders.items()} for _ in range(3)]
    finally:
        library.bench_destroy(module)
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


@click.command()
@click.option("--device", "name", default="cuda", help="An OpenCL, CUDA or HIP device.")
@click.option("--size", default=1024, help="The side of the matrices.")
@click.option("--seconds", default=0.1, help="For each of a contender's three turns.")
@click.option("--flags", default="", help="For the C compiler, such as -I/usr/local/cuda/include.")
def main(name: str, size: int, seconds: float, flags: str) -> None:
    device = tkc.device(name)
    libraries = {"opencl": "-l:libOpenCL.so.1", "cuda": "-l:libcuda.so.1", "hip": "-lamdhip64"}
    if device.target.language not in libraries or name == "interp":
        raise click.UsageError("this needs an OpenCL, CUDA or HIP device")
    options = [*shlex.split(flags), libraries[device.target.language]]
    print(f"{device}\n{'':8} {'python':>10} {'exported':>10}  ratio")
    with tempfile.TemporaryDirectory() as folder, getattr(device, "current", nullcontext)():
        for kernel in (kernel.on(device, "auto") for kernel in tkc.parse(KERNELS).kernels.values()):
            side = 16 if kernel.name == "tiny" else size
            python, exported = compare(kernel, side, build(kernel, side, Path(folder), options), seconds).values()
            times = " ".join(f"{timing.duration(each):>10}" for each in (python, exported))
            print(f"{kernel.name:8} {times} {exported / python:6.2f}")


if __name__ == "__main__":
    main()

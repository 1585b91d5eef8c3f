"""Exported C and `tkc bench` against the Python call, on the same inputs: `python -m benchmarks.exported`."""

import ctypes
import shlex
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from click.testing import CliRunner

import tkc
from tkc import cli, timing
from tkc.codegen.export import export
from tkc.ir import driver
from tkc.ir.nodes import Param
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


SCALARS = {"f32": ctypes.c_float, "f64": ctypes.c_double, "i32": ctypes.c_int32, "u32": ctypes.c_uint32}
Case = tuple[Path, str, list[np.ndarray | float], dict[str, int]]  # a file, its kernel, arguments and further sizes


def cases(suite: str | None, size: int, scale: str, folder: Path) -> Iterator[Case]:
    if suite:
        from .catalogue import SUITES

        for workload in SUITES[suite].values():
            arguments = [a if np.isscalar(a) else a.numpy() for a in workload.arguments(scale)]
            yield workload.path, workload.name, arguments, workload.sizes(scale)
        return
    (path := folder / "kernels.tk").write_text(KERNELS)
    for name in tkc.load(path).kernels:
        yield path, name, [np.random.default_rng(0).standard_normal([16 if name == "tiny" else size] * 2, "f4")], {}


def build(kernel: tkc.Kernel, sizes: dict[str, int], folder: Path, flags: list[str]) -> ctypes.CDLL:
    """The kernel's export for these sizes, as a shared library."""
    target = kernel.device.target
    plan = driver.build(kernel.ir, target, driver.Sizes(sizes), None).plan
    for name, text in export([plan], "bench", partial(compile_binary, target.language, arch=target.arch)).items():
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    library = folder / f"{kernel.name}.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", folder / "bench.c", *flags, "-lm", "-o", library], check=True)
    loaded = ctypes.CDLL(str(library))
    loaded.bench_message.restype = ctypes.c_char_p
    return loaded


def compare(kernel: tkc.Kernel, given: dict[str, Any], library: ctypes.CDLL, seconds: float) -> list[float]:
    """The seconds a call in Python and in C, after checking that they agree. The export's include a ctypes call."""
    device, module, params = kernel.device, ctypes.c_void_p(), kernel.ir.params
    ours, theirs = ({n: device.array(a) if isinstance(a, np.ndarray) else a for n, a in given.items()} for _ in "12")
    made = kernel(**ours)
    for param, array in zip((p for p in params if p.mode == "out"), made if isinstance(made, tuple) else [made]):
        ours[param.name], theirs[param.name] = array, device.empty(array.shape, array.dtype)
    opencl = device.target.language == "opencl"

    def in_c(param: Param) -> object:
        if param.mode == "scalar":
            return SCALARS[param.symbol.dtype.name](theirs[param.name])
        handle = theirs[param.name].handle
        return ctypes.c_void_p(device.buffers[handle].int_ptr if opencl else handle)

    def checked(call: Callable[[], int]) -> None:
        if call():
            raise click.ClickException(library.bench_message(module).decode())

    call = partial(library[f"bench_{kernel.name}"], module, *map(in_c, params))
    queue = ctypes.c_void_p(device.queue.int_ptr if opencl else device.stream)
    try:
        checked(partial(library.bench_create, ctypes.byref(module), queue))
        checked(call)
        for name in (param.name for param in params if param.mode in ("out", "inout")):
            wanted = ours[name].numpy()
            np.testing.assert_allclose(theirs[name].numpy(), wanted, atol=1e-4 * float(abs(wanted).max()))
        contenders = partial(kernel, **ours), call
        rounds = [[timing.measure(each, device.synchronize, seconds) for each in contenders] for _ in range(3)]
    finally:
        library.bench_destroy(module)
    return [statistics.median(times) for times in zip(*rounds)]


def command_line(path: Path, kernel: tkc.Kernel, given: dict[str, Any], folder: Path, seconds: float) -> float:
    """The seconds that `tkc bench` prints for the same inputs."""
    options = ["-k", kernel.name, "-d", kernel.device.name, "--schedule", "auto", "--seconds", str(seconds)]
    for name, value in given.items():
        if isinstance(value, np.ndarray):
            np.save(file := folder / f"{name}.npy", value)
        known = name in (param.name for param in kernel.ir.params)
        options += ["-i" if known else "--size", f"{name}={file if isinstance(value, np.ndarray) else value}"]
    printed = CliRunner().invoke(cli.main, ["bench", str(path), *options], catch_exceptions=False).output
    number, unit = printed.partition("  time ")[2].split()[:2]
    return float(number) * {"s": 1, "ms": 1e-3, "us": 1e-6}[unit]


@click.command()
@click.option("--device", "name", default="cuda", help="An OpenCL, CUDA or HIP device.")
@click.option("--suite", help="A suite of the benchmarks, such as held-out, in place of four small kernels.")
@click.option("--size", default=1024, help="The side of the four kernels' matrices.")
@click.option("--seconds", default=0.1, help="For each of a contender's three turns.")
@click.option("--flags", default="", help="For the C compiler, such as -I/usr/local/cuda/include.")
def main(name: str, suite: str | None, size: int, seconds: float, flags: str) -> None:
    device = tkc.device(name)
    libraries = {"opencl": "-l:libOpenCL.so.1", "cuda": "-l:libcuda.so.1", "hip": "-lamdhip64"}
    if device.target.language not in libraries or name == "interp":
        raise click.UsageError("this needs an OpenCL, CUDA or HIP device")
    options = [*shlex.split(flags), libraries[device.target.language]]
    print(f"{device}\n{'':20} {'python':>10} {'exported':>10} {'tkc bench':>10}  over python")
    with tempfile.TemporaryDirectory() as place, getattr(device, "current", nullcontext)():
        for path, title, arguments, sizes in cases(suite, size, "gpu" if device.is_gpu else "cpu", Path(place)):
            kernel = tkc.load(path)[title].on(device, "auto")
            given = dict(zip((param.name for param in kernel.ir.params if param.mode != "out"), arguments)) | sizes
            library = build(kernel, dict(kernel.solve(**given)), Path(place), options)
            times = [*compare(kernel, given, library, seconds), command_line(path, kernel, given, Path(place), seconds)]
            ratios = (f"{each / times[0]:5.2f}" for each in times[1:])
            print(f"{title:20}", *(f"{timing.duration(each):>10}" for each in times), *ratios)


if __name__ == "__main__":
    main()

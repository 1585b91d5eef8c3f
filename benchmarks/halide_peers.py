"""Halide peers. Halide has no build for this Python, so an older one compiles them into libraries for ctypes."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from ctypes import POINTER, c_int32, c_uint8, c_uint16, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

from .torch_peers import INVERSE

ABSENT = "Halide is not among the peers: set HALIDE_PYTHON to a Python that has it."


@cache
def interpreter() -> str | None:
    """The Python that `HALIDE_PYTHON` names, or else the first on the path that has Halide."""
    named = os.environ.get("HALIDE_PYTHON")
    for python in filter(None, map(shutil.which, [named] if named else [sys.executable, "python3.13", "python3.12"])):
        if subprocess.run([python, "-c", "import halide"], capture_output=True).returncode == 0:
            return python
    if named:
        sys.exit(f"HALIDE_PYTHON is {named}, which is not a Python that can import halide")
    return None


class Buffer(ctypes.Structure):
    """`halide_buffer_t`."""

    _fields_ = (
        ("device", c_uint64),
        ("device_interface", c_void_p),
        ("host", c_void_p),
        ("flags", c_uint64),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("dimensions", c_int32),
        ("dim", POINTER(c_int32 * 4)),  # of each: the least index, the extent, the stride and flags
        ("padding", c_void_p),
    )


def layout(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "strides": [s // array.itemsize for s in array.strides]}


def buffer(array):
    axes = [(0, extent, stride, 0) for extent, stride in zip(array.shape, layout(array)["strides"], strict=True)]
    dim = (c_int32 * 4 * array.ndim)(*axes[::-1])
    return Buffer(0, None, array.ctypes.data, 0, "iuf".index(array.dtype.kind), 8 * array.itemsize, 1, array.ndim, dim)


def compiled(name, args, sizes, like, scheduler):
    """A C function of a `Buffer` for each array among `args`, and one for a result laid out as `like`."""
    layouts = [layout(a) for a in (*args, like) if isinstance(a, np.ndarray)]
    known = {**sizes, "scalars": [a for a in args if not isinstance(a, np.ndarray)], "inverse": INVERSE}
    if name == "spmv":
        known["longest"] = int(np.diff(args[0]).max())
    request = json.dumps({"name": name, "scheduler": scheduler, "layouts": layouts, "known": known})
    script = Path(__file__).with_name("halide_build.py")
    done = subprocess.run([interpreter(), "-P", script, request], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Halide failed: {done.stderr}")
    function = ctypes.CDLL(done.stdout.splitlines()[-1]).peer  # which aborts on an error
    function.argtypes = [POINTER(Buffer)] * len(layouts)
    return function


def peer(name, args, sizes, shape, dtype, scheduler):
    """A function of no arguments that runs the workload on `args` and returns its result."""
    spare = np.empty(shape, dtype)
    kernel = compiled(name, args, sizes, spare[1:-1, 1:-1] if name == "jacobi" else spare, scheduler)
    inputs, result = [buffer(a) for a in args if isinstance(a, np.ndarray)], buffer(spare)

    def call():
        out = np.empty(shape, dtype)
        result.host = out.ctypes.data
        kernel(*inputs, result)
        return out

    def sgemm():  # a Halide output may not alias an input
        args[2][:] = call()
        return args[2]

    def jacobi():
        U, steps = args
        grids = U, U.copy()
        whole, inside = [buffer(grid) for grid in grids], [buffer(grid[1:-1, 1:-1]) for grid in grids]
        for step in range(steps):
            kernel(whole[step % 2], inside[1 - step % 2])
        if steps % 2:
            U[:] = grids[1]
        return U

    return {"sgemm": sgemm, "jacobi": jacobi}.get(name, call)

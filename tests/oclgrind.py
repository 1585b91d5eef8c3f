"""Runs kernels under Oclgrind, which reports races, stray accesses and divergent barriers. It needs its own process."""

import os
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

DRIVER = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")


def start(folder):
    (folder / "oclgrind.icd").write_text(f"{DRIVER}\n")
    os.environ.update(
        OCL_ICD_VENDORS=str(folder),
        OCLGRIND_BUILD_OPTIONS="-cl-opt-disable",  # a load that LLVM hoists out of its guard would look like a race
        OCLGRIND_DATA_RACES="1",
        OCLGRIND_LOG=str(folder / "log"),
        OCLGRIND_NUM_THREADS="1",
        OCLGRIND_MAX_ERRORS="200",
    )


@cache
def _device():
    from tkc.ir.target import Target
    from tkc.runtime import memory, opencl

    padded = memory.Layout.__init__

    def exact(layout, device, shape, dtype):
        """A buffer has no slack, in which a stray access would go unseen."""
        padded(layout, device, shape, dtype)
        layout.capacity = max(layout.nbytes, 4)
        layout.shelf = device.pool.shelves.setdefault(layout.capacity, [])

    memory.Layout.__init__ = exact
    (driver,) = (driver for driver in opencl._found if driver.platform.name == "Oclgrind")
    device = opencl.OpenCLDevice(driver, "opencl:oclgrind")
    device.target = replace(Target("opencl", units=4), features=device.target.features)
    device.host_memory = False
    return device


def run(path, name, schedule, sizes, removed=""):
    """Checks the result against `interp`, and returns Oclgrind's report. `removed` is a statement to leave out."""
    import tkc
    from tkc import compare, inputs

    device, log = _device(), Path(os.environ["OCLGRIND_LOG"])
    kernel, compile_, before = tkc.load(path)[name].on(device, schedule), device.compile, log.stat().st_size

    def compile_without(plan, code):
        assert removed in code.units[0]
        return compile_(plan, replace(code, units=(code.units[0].replace(removed, "", 1),)))

    with (
        warnings.catch_warnings(action="ignore", category=tkc.PerformanceWarning),
        mock.patch.multiple(device, compile=compile_without, identity=device.identity + removed),
    ):
        arguments, results = compare.run_random(kernel, inputs.choose(kernel.ir, sizes, 1e4), {})
    report = log.read_bytes()[before:].decode(errors="replace")
    if not report:
        compare.check(kernel, arguments, results)
    return report

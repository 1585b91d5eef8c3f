"""Comparing a scheduled kernel with its loops run in order."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from tkc.ir import driver, walk
from tkc.ir.errors import BoundsError, CompileError, DeviceError, Error, PerformanceWarning
from tkc.ir.nodes import Buffer, Kernel, Number, Op
from tkc.ir.types import BF16, F16, F32, F64, DType
from tkc.runtime import registry
from tkc.runtime.device import Device
from tkc.runtime.interp import interpret
from tkc.runtime.memory import Array, HostArray, host_type
from tkc.runtime.runner import shape_of

from . import inputs, work

if TYPE_CHECKING:
    from .kernel import Kernel as Runnable

Arguments = Mapping[str, Number | HostArray | Array]  # sizes, scalars and tensors, by name
Results = Mapping[str, HostArray | Array]

INTERP_STEPS = 1e5  # what takes a fraction of a second on `interp`,
CPU_STEPS, GPU_STEPS = 3e8, 5e6  # and about a second on one thread of a device
PROMISE_STEPS = 2e7
ROUNDING = {BF16: 2**-7, F16: 2**-10, F32: 2**-23, F64: 2**-52}
TIES = 1e-4  # the share of integer results that may differ when floats decide them


class Mismatch(Error):
    """Two ways to run a kernel that gave different results."""


def numbers(arguments: Arguments) -> dict[str, Number]:
    return {name: value for name, value in arguments.items() if isinstance(value, int | float)}


def describe(kernel: Kernel, values: Mapping[str, object]) -> str:
    return ", ".join(f"{size.name}={values[size.name]}" for size in kernel.sizes)


def results(kernel: Runnable, arguments: Arguments) -> dict[str, HostArray | Array]:
    """Calls the kernel on copies of what it updates, and returns every tensor that it writes."""
    written = {}
    for name in (p.name for p in kernel.ir.params if p.mode == "inout"):
        value = arguments[name]
        written[name] = kernel.device.array(value) if isinstance(value, Array) else np.array(value)
    returned = kernel(**{**arguments, **written})
    kernel.device.synchronize()
    outs = [p.name for p in kernel.ir.params if p.mode == "out"]
    return written | dict(zip(outs, returned if isinstance(returned, tuple) else [returned]))


def run_random(
    kernel: Runnable, values: Mapping[str, Number], given: Mapping[str, HostArray], seed: int = 0
) -> tuple[Arguments, dict[str, HostArray | Array]]:
    """Runs on the `given` tensors and random others, drawing smaller indices if one leaves its tensor."""
    drawn = [p.symbol for p in kernel.ir.params if p.mode in ("in", "inout") and p.name not in given]
    for reach in [1, 1 / 2, 1 / 16, 0] if any(symbol.dtype.is_integer for symbol in drawn) else [1]:
        arguments = {**values, **inputs.generate(kernel.ir, values, reach, seed), **given}
        try:
            return arguments, results(kernel, arguments)
        except BoundsError as error:
            failure = error
    hint = "the inputs were random; give real ones, or sizes that fit each other"
    raise BoundsError(f"{failure}\nhint: {hint}") if drawn else failure


def tolerances(kernel: Kernel, values: Mapping[str, Number], dtype: DType) -> tuple[float, float]:
    """How far a float may be off, as a share of its size plus the mean size; and the share that may be further.

    Summing `n` terms in another order moves the total by about `sqrt(n)` roundings, and a long sum in order drifts.
    """
    floats = {e.dtype for e in walk.evaluated(kernel.body) if isinstance(e, Op) and e.dtype.is_float}
    if not floats or not dtype.is_float:
        return 0, TIES if floats else 0
    chain = work.count(kernel, work.symbols(kernel, values)).chain
    roundings = (1024 if kernel.fast_math else 64) + 16 * math.sqrt(chain) + chain / 256
    arithmetic, storage = max(ROUNDING[t.widened] for t in floats), max(ROUNDING[t] for t in floats)
    return min(arithmetic * roundings, 0.01) + 2 * storage, 0


def _differing(got: HostArray, wanted: HostArray, relative: float) -> HostArray:
    if got.dtype.kind in "biu":
        return np.asarray(got != wanted)
    wide: type[np.floating] = np.float64 if wanted.itemsize == 8 else np.float32
    a, b = got.astype(wide, copy=False), wanted.astype(wide, copy=False)
    finite = np.abs(b[np.isfinite(b)])
    floor = relative * float(finite.mean(dtype=np.float64)) if finite.size else 0.0
    subnormal = 2.0 ** (-1022 if b.itemsize == 8 else -126)  # these may be flushed
    with np.errstate(all="ignore"):
        return np.asarray(~np.isclose(a, b, relative, floor + subnormal, equal_nan=True))


def _agree(kernel: Kernel, arguments: Arguments, got: Results, wanted: Results, other: str) -> str:
    ties = 0
    for param in (p for p in kernel.params if p.name in got):
        a, b = np.asarray(got[param.name]), np.asarray(wanted[param.name])
        relative, spare = tolerances(kernel, numbers(arguments), param.symbol.dtype)
        wrong = _differing(a, b, relative)
        if (count := int(np.count_nonzero(wrong))) > spare * a.size:
            at = tuple(map(int, np.unravel_index(np.argmax(wrong), a.shape)))
            example = f"{param.name}{list(at) or ''} is {a[at]}, not {b[at]}"
            raise Mismatch(f"{count:,} of {a.size:,} elements differ from those of {other}: {example}")
        ties += count
    return f"matches {other}" + (f", but for {ties} integers that rounding may decide" if ties else "")


def _interpret(kernel: Kernel, arguments: Arguments) -> dict[str, HostArray]:
    known = work.symbols(kernel, arguments)
    arrays = {
        tensor: np.zeros(shape_of(tensor, known), host_type(tensor.dtype))
        if p.mode == "out"
        else np.array(arguments[p.name], host_type(tensor.dtype), order="C")
        for p in kernel.params
        if isinstance(tensor := p.symbol, Buffer)
    }
    interpret(kernel, known, arrays)
    return {tensor.name: array for tensor, array in arrays.items()}


def judge(device: Device) -> tuple[Device, float]:
    """The device on which to run loops in order when `device` is being checked, and how many steps it can afford."""
    if device.target.kind != "cpu":
        device = next((d for d in registry.devices() if d.target.kind == "cpu" and d.name != "interp:0"), device)
    return device, CPU_STEPS if device.target.kind == "cpu" else GPU_STEPS


def check(kernel: Runnable, arguments: Arguments, got: Results) -> str:
    """Compares results with the unscheduled kernel's, however long that takes. Says what it did, or raises."""
    ir, values = kernel.ir, numbers(arguments)
    steps = work.count(ir, work.symbols(ir, values)).steps
    wanted: Results
    if steps <= 4 * INTERP_STEPS:
        wanted, where = _interpret(ir, arguments), "interp"
    else:
        device = judge(kernel.device)[0]
        with warnings.catch_warnings(action="ignore", category=PerformanceWarning):
            wanted, where = results(kernel.on(device, schedule=()), arguments), f"one thread of {device.name}"
    return _agree(ir, arguments, got, wanted, f"the unscheduled kernel on {where}")


def check_smaller(kernel: Runnable, values: Mapping[str, Number], steps: float) -> str:
    """Checks the kernel's directives on random inputs, with its sizes cut down to about `steps`."""
    ir = kernel.ir
    sizes = {size.name: int(values[size.name]) for size in ir.sizes}
    smaller = inputs.choose(ir, {name: value for name, value in values.items() if name not in sizes}, steps, sizes)
    report = check(kernel, *run_random(kernel, smaller, {}))
    return f"{report}, with random inputs{f' at {describe(ir, smaller)}' if sizes else ''}"


def _check_rival(kernel: Runnable, own: driver.Directives, arguments: Arguments, got: Results) -> Iterator[str]:
    sizes = driver.Sizes(kernel.solve(**arguments))
    for directives in filter(own.__ne__, driver.candidates(kernel.ir, kernel.device.target, sizes)):
        with suppress(CompileError, DeviceError):
            wanted = results(kernel.on(schedule=directives), arguments)
            yield _agree(kernel.ir, arguments, got, wanted, "a second schedule") + ", at full size"
            return


def audit(kernel: Runnable, arguments: Arguments, got: Results, seconds: float) -> Iterator[str]:
    """Checks a call's results as directly as about `seconds` allow, and says what was compared."""
    ir, target, sizes = kernel.ir, kernel.device.target, kernel.solve(**arguments)
    directives = kernel.choose(target, kernel.tuned(sizes))[1]
    steps, rate = work.count(ir, work.symbols(ir, arguments)).steps, judge(kernel.device)[1]
    scheduled = driver.schedule(ir, directives) if directives else ir
    if any(loop.promised for loop in walk.loops(scheduled.body)):
        if steps > PROMISE_STEPS:
            yield "the promise of `parallel` was NOT tested, since these sizes are too large for interp"
        else:
            _interpret(scheduled, arguments)
            yield "the promise of `parallel` holds for these inputs"
    if steps <= seconds * rate or not sizes:
        yield check(kernel, arguments, got)
        return
    if directives is None:
        directives = driver.build(ir, target, driver.Sizes(sizes), None).directives
    smaller = check_smaller(kernel.on(schedule=directives), numbers(arguments), rate)
    yield f"these sizes are too large to run in order; the same schedule {smaller}"
    yield from _check_rival(kernel, directives, arguments, got)

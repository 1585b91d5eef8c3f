"""Comparing the results of two schedules without taking them off the device."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np

import tkc
from tkc.ir.nodes import Buffer, Number
from tkc.ir.types import DType
from tkc.runtime.device import Device
from tkc.runtime.memory import Array

from . import compare

FLOATS = """
T = f32
kernel magnitude(wanted: T[N], out total: f32):
    for i in range(N):
        total += f32(abs(wanted[i])) / N if abs(wanted[i]) < 1e38 else 0

kernel differing(got: T[N], wanted: T[N], out count: i32, relative: f32, floor: f32):
    for i in range(N):
        a, b = got[i], wanted[i]
        close = abs(b) < inf and abs(a - b) <= relative * abs(b) + floor
        count += i32(not (a == b or close or (isnan(a) and isnan(b))))

kernel spoil(wanted: T[N], out other: T[N]):
    for i in range(N):
        other[i] = 0 if isnan(wanted[i]) else nan
"""
INTEGERS = """
T = i32
kernel differing(got: T[N], wanted: T[N], out count: i32, relative: f32, floor: f32):
    for i in range(N):
        count += i32(got[i] != wanted[i])

kernel spoil(wanted: T[N], out other: T[N]):
    for i in range(N):
        other[i] = T(wanted[i] == 0)
"""


@cache
def _helpers(device: Device, dtype: DType) -> dict[str, tkc.Kernel]:
    module = tkc.parse(FLOATS if dtype.is_float else INTEGERS, T=dtype.name)
    return {name: kernel.on(device, schedule="auto") for name, kernel in module.kernels.items()}


def _reshaped(array: object, shape: tuple[int, ...] | None = None) -> Array:
    """A copy, which is flat unless `shape` is given."""
    assert isinstance(array, Array)
    copy = array.device.empty(math.prod(array.shape) if shape is None else shape, array.dtype)
    with array.device.lock:
        array.device.copy(copy.handle, array.handle, array.nbytes)
    return copy


class Screen:
    """Holds the results of a trusted schedule on device arguments, and tests other schedules against them."""

    def __init__(self, trusted: tkc.Kernel, arguments: compare.Arguments) -> None:
        self.arguments = arguments
        self.params = {p.name: p for p in trusted.ir.params if isinstance(p.symbol, Buffer)}
        self.wanted: dict[str, tuple[Array, tuple[int, ...], Mapping[str, Number], float]] = {}
        for name, array in compare.results(trusted, arguments).items():
            if array.nbytes:
                dtype, flat = self.params[name].symbol.dtype, _reshaped(array)
                relative, spare = compare.tolerances(trusted.ir, compare.numbers(arguments), dtype)
                size = float(np.asarray(_helpers(trusted.device, dtype)["magnitude"](flat))) if relative else 0.0
                self.wanted[name] = flat, array.shape, {"relative": relative, "floor": relative * size}, spare

    def test(self, kernel: tkc.Kernel) -> None:
        """Raises `Mismatch`. Results start out wrong everywhere, since pooled memory may still hold right ones."""
        helpers = {name: _helpers(kernel.device, self.params[name].symbol.dtype) for name in self.wanted}
        storage = {
            name: _reshaped(helpers[name]["spoil"](wanted), shape)
            for name, (wanted, shape, _, _) in self.wanted.items()
            if self.params[name].mode == "out"
        }
        got = compare.results(kernel, {**self.arguments, **storage})
        for name, (wanted, _, limits, spare) in self.wanted.items():
            count = int(np.asarray(helpers[name]["differing"](_reshaped(got[name]), wanted, **limits)))
            if count > spare * wanted.shape[0]:
                raise compare.Mismatch(f"wrong in {count:,} of the {wanted.shape[0]:,} elements of {name}")

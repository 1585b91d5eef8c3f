"""Comparing the results of two schedules without taking them off the device."""

import math

import numpy as np

import tkc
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


def _reshaped(array: object, shape: tuple[int, ...] | None = None) -> Array:
    """A copy, which is flat unless `shape` is given."""
    assert isinstance(array, Array)
    copy = array.device.empty(math.prod(array.shape) if shape is None else shape, array.dtype)
    with array.device.lock:
        array.device.copy(copy.handle, array.handle, array.nbytes)
    return copy


class Screen:
    """Tests schedules of one kernel on device arguments. The first is trusted, and the rest must agree with it."""

    def __init__(self, kernel: tkc.Kernel, arguments: compare.Arguments) -> None:
        self.ir, self.arguments = kernel.ir, arguments
        shapes = kernel.shapes(kernel.solve(**arguments))
        self.params = {p.name: p for p in self.ir.params if p.mode in ("out", "inout") and all(shapes[p.name])}
        self.shapes = {name: shapes[name] for name in self.params}
        self.helpers: dict[str, dict[str, tkc.Kernel]] = {}
        for name, param in self.params.items():
            module = tkc.parse(FLOATS if param.symbol.dtype.is_float else INTEGERS, T=param.symbol.dtype.name)
            self.helpers[name] = {k.name: k.on(kernel.device, schedule="auto") for k in module.kernels.values()}
        self.wanted: dict[str, tuple[Array, dict[str, float], float]] = {}

    def needs(self) -> list[tuple[tkc.Kernel, dict[str, int]]]:
        """The kernels that it will call, with their sizes, so that they can be built in advance."""
        return [(k, {"N": math.prod(self.shapes[n])}) for n, helpers in self.helpers.items() for k in helpers.values()]

    def trust(self, kernel: tkc.Kernel) -> None:
        results = compare.results(kernel, self.arguments)
        for name, param in self.params.items():
            flat = _reshaped(results[name])
            relative, spare = compare.tolerances(self.ir, compare.numbers(self.arguments), param.symbol.dtype)
            size = float(np.asarray(self.helpers[name]["magnitude"](flat))) if relative else 0.0
            self.wanted[name] = flat, {"relative": relative, "floor": relative * size}, spare

    def test(self, kernel: tkc.Kernel) -> None:
        """Raises `Mismatch`. Results start out wrong everywhere, since pooled memory may still hold right ones."""
        storage = {
            name: _reshaped(self.helpers[name]["spoil"](self.wanted[name][0]), self.shapes[name])
            for name, param in self.params.items()
            if param.mode == "out"
        }
        got = compare.results(kernel, {**self.arguments, **storage})
        for name, (wanted, limits, spare) in self.wanted.items():
            count = int(np.asarray(self.helpers[name]["differing"](_reshaped(got[name]), wanted, **limits)))
            if count > spare * wanted.shape[0]:
                raise compare.Mismatch(f"wrong in {count:,} of the {wanted.shape[0]:,} elements of {name}")

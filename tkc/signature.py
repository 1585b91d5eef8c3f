"""Matches the arguments of a call to a kernel's parameters, and solves its sizes from their shapes."""

import bisect
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from .ir.errors import ArgumentError
from .ir.evaluate import converter, evaluate
from .ir.nodes import Buffer, Expr, Kernel, Number, Param, Var
from .ir.types import DType
from .runtime.memory import HostType, Shape, host_type
from .runtime.runner import check, shape_of

MAX_SIZE = 1 << 62


class Equation(NamedTuple):
    tensor: str
    axis: int
    expr: Expr
    extent: int


class Signature:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.params = {p.name: p for p in kernel.params}
        self.positional = [p.name for p in kernel.params if p.mode != "out"]
        self.results = [p.name for p in kernel.params if p.mode == "out"]
        self.written = frozenset(p.name for p in kernel.params if p.mode in ("out", "inout"))
        self.tensors = {p.name: p.symbol for p in kernel.params if isinstance(p.symbol, Buffer)}
        self.sizes = {var.name: var for var in kernel.sizes}
        self.converters = {p.name: self._converter(p) for p in kernel.params if p.mode == "scalar"}

    def error(self, message: str) -> ArgumentError:
        return ArgumentError(f"{self.kernel.name}: {message}")

    def match(self, args: tuple[object, ...], keywords: Mapping[str, object]) -> dict[str, object]:
        """Every argument by name, defaults included."""
        if len(args) > len(self.positional):
            hint = f"; pass the storage for {self.results[0]} by keyword" if self.results else ""
            raise self.error(f"takes {', '.join(self.positional) or 'no arguments'}, but got {len(args)}{hint}")
        given = dict(zip(self.positional, args))
        for name, value in keywords.items():
            if name in given:
                raise self.error(f"{name} is given twice")
            if name not in self.params and name not in self.sizes:
                raise self.error(f"has no parameter or size {name}; it has {', '.join([*self.params, *self.sizes])}")
            if value is not None or name in self.positional:
                given[name] = value
        for name in self.positional:
            if name not in given:
                if (default := self.params[name].default) is None:
                    raise self.error(f"the argument {name} is missing")
                given[name] = default
        return given

    def _converter(self, param: Param) -> Callable[[object], Number]:
        """Checks a scalar, and rounds it to its type."""
        dtype = param.symbol.dtype
        plain, (low, high) = plain_range(dtype)

        def convert(value: object) -> Number:
            item = value.item() if isinstance(value, np.generic | np.ndarray) and not value.shape else value
            if dtype.is_float and isinstance(item, numbers.Real):
                return converter(dtype)(item if isinstance(item, int) else float(item))
            if dtype.is_float or not isinstance(item, int):
                wanted = "a number" if dtype.is_float else "a bool" if plain is bool else "an integer"
                raise self.error(f"{param.name} must be {wanted} ({dtype}), not {type(value).__name__}")
            if not low <= item <= high:
                raise self.error(f"{param.name} = {item} does not fit {dtype}")
            return bool(item) if plain is bool else int(item)

        return convert

    def given_sizes(self, given: Mapping[str, object]) -> dict[str, int]:
        sizes = {}
        for name in filter(given.__contains__, self.sizes):
            try:
                sizes[name] = operator.index(given[name])  # type: ignore[arg-type]
            except TypeError:
                raise self.error(f"the size {name} must be an integer, not {type(given[name]).__name__}") from None
            if not 0 <= sizes[name] <= MAX_SIZE:
                raise self.error(f"the size {name} = {sizes[name]} is {'negative' if sizes[name] < 0 else 'too large'}")
        return sizes

    def fixed_sizes(self, given: Mapping[str, object]) -> dict[str, int]:
        """Sizes to compile for, tested against the conditions that they alone decide."""
        sizes = self.given_sizes(given)
        values = {self.sizes[name]: size for name, size in sizes.items()}
        check((r for r in self.kernel.requires if r.condition.free <= values.keys()), values)
        return sizes

    def solve(self, tensors: Mapping[str, tuple[Shape, HostType]], known: Mapping[str, int]) -> dict[str, int]:
        """All the sizes, given some of them and the shapes and types of some tensors."""
        equations: list[Equation] = []
        for name, (shape, dtype) in tensors.items():
            buffer = self.tensors[name]
            if dtype != (wanted := host_type(buffer.dtype)):
                raise self.error(f"{name} must be {self._declared(name)} ({wanted}), but it holds {dtype}")
            if len(shape) != len(buffer.shape):
                raise self.error(f"{name} must be {self._declared(name)}, of rank {len(buffer.shape)}, not {shape}")
            equations += [Equation(name, axis, *pair) for axis, pair in enumerate(zip(buffer.shape, shape))]
        values: dict[Var, Number] = {self.sizes[name]: value for name, value in known.items()}
        sources = dict.fromkeys(values, "as given")
        while found := _next_size(equations, values):
            var, values[var], equation = found
            sources[var] = f"from {equation.tensor}"
        if unknown := [name for name, var in self.sizes.items() if var not in values]:
            raise self.error(f"no argument fixes the size {unknown[0]}: pass it by keyword, as {unknown[0]}=...")
        for name, _, expr, extent in equations:
            if evaluate(expr, values) != extent:
                used = frozenset().union(*(e.free for e in self.tensors[name].shape))
                why = ", ".join(f"{var.name} = {values[var]} {sources[var]}" for var in values if var in used)
                wanted_shape = f"{shape_of(self.tensors[name], values)}{f' ({why})' if why else ''}"
                raise self.error(
                    f"{name} has the shape {tensors[name][0]}, but {self._declared(name)} is {wanted_shape}"
                )
        return {name: int(values[var]) for name, var in self.sizes.items()}

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, Shape]:
        values = {var: sizes[name] for name, var in self.sizes.items()}
        shapes = {name: shape_of(buffer, values) for name, buffer in self.tensors.items()}
        for name, shape in shapes.items():
            if min(shape, default=0) < 0:
                raise self.error(f"{name}: {self._declared(name)} would have a negative extent, {shape}")
        return shapes

    def _declared(self, name: str) -> str:
        from .ir.printer import describe

        return describe(self.tensors[name])


def plain_range(dtype: DType) -> tuple[type, tuple[float, float]]:
    """The Python values that a device takes for a scalar of this type as they are."""
    if dtype.is_float:
        return float, {32: (-3.4e38, 3.4e38), 64: (-math.inf, math.inf)}.get(dtype.bits, (0.0, 0.0))
    return bool if dtype.kind == "bool" else int, dtype.limits


def _next_size(equations: list[Equation], values: Mapping[Var, Number]) -> tuple[Var, int, Equation] | None:
    """A size that stands alone, or else the least value that gives all the extents in which it is the one unknown."""
    groups: dict[Var, list[Equation]] = {}
    for equation in equations:
        match [var for var in equation.expr.free if var not in values]:
            case [Var() as var] if var is equation.expr:
                return var, equation.extent, equation
            case [Var() as var]:
                groups.setdefault(var, []).append(equation)
    options = []
    for var, group in groups.items():
        value, equation = max(((_least(e, var, values), e) for e in group), key=lambda pair: pair[0])
        ambiguous = all(evaluate(e.expr, {**values, var: value + 1}) == e.extent for e in group)
        options.append((ambiguous, (var, value, equation)))
    return min(options, key=lambda option: option[0])[1] if options else None


def _least(equation: Equation, var: Var, values: Mapping[Var, Number]) -> int:
    """The first value at which the expression reaches the extent, from whichever side it starts, or else 0."""

    def gap(value: int) -> int:
        return int(evaluate(equation.expr, {**values, var: value})) - equation.extent

    start = gap(0)
    for bound in (1 << bits for bits in range(48)):
        if gap(bound) * start <= 0:
            return bisect.bisect_left(range(bound), True, key=lambda value: gap(value) * start <= 0)
    return 0

"""Generated Python for a call that keeps recurring: a few guards, and then the driver.

It covers device arrays, NumPy arrays on the CPU and PyTorch tensors on the GPU. No name or value of the user's
enters the source: they are all bound as globals.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import CodeType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .ir.nodes import Number
from .operands import Operand, Tensor, Torch
from .runtime import dlpack
from .runtime.device import Device
from .runtime.memory import Array, Layout, address, view
from .runtime.streams import StreamDevice
from .signature import Signature, plain_range

if TYPE_CHECKING:
    from .calls import Prepared

# Takes a call's arguments and keywords. One that it does not cover goes to the fallback or, if a third argument is
# false, gives `NotImplemented`.
Call = Callable[..., Tensor]


class Case(NamedTuple):
    """A call that has worked."""

    signature: Signature
    device: Device
    positional: int
    keywords: Mapping[str, object]
    tensors: Mapping[str, Operand]
    scalars: Mapping[str, Number]
    prepared: Prepared


def kind(signature: Signature, args: tuple[object, ...], keywords: Mapping[str, object]) -> object:
    """Tells apart calls that need different shortcuts. Their guards have the last word."""
    shaped = np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray)
    values: tuple[Tensor, ...] = (*args, *keywords.values())
    sizes = [size for name, size in keywords.items() if name in signature.sizes and type(size) is int]
    return (
        *keywords,
        *sizes,
        *[v.layout if type(v) is Array else (type(v), v.shape) if isinstance(v, shaped) else None for v in values],
    )


def steered(steering: frozenset[str], scalars: Mapping[str, Number]) -> tuple[Number, ...]:
    return tuple([value for name, value in scalars.items() if name in steering])


def make(case: Case, fallback: Call) -> Call | None:
    tensors = case.tensors.values()
    if case.device.host_memory and all(type(tensor.value) is np.ndarray and tensor.nbytes for tensor in tensors):
        return _NumPyWriter(case).function(fallback)
    if tensors and all(type(tensor.value) is Array for tensor in tensors):
        return _Writer(case).function(fallback)
    on_device = all(t.host is None and t.memory and t.memory.place == dlpack.place(case.device) for t in tensors)
    if tensors and on_device and all(isinstance(tensor.library, Torch) for tensor in tensors):
        return _TorchWriter(case).function(fallback)
    return None


@lru_cache(256)
def _compile(source: str) -> CodeType:
    return compile(source, "<tkc shortcut>", "exec")


class _Writer:
    """For device arrays."""

    def __init__(self, case: Case) -> None:
        self.case, self.globals = case, dict[str, object]()

    def bind(self, value: object) -> str:
        self.globals[name := f"g{len(self.globals)}"] = value
        return name

    def fits(self, var: str, name: str) -> str:
        return f"type({var}) is {self.bind(Array)} and {var}.layout is {self.bind(self.case.prepared.layouts[name])}"

    def apart(self, first: tuple[str, Layout], second: tuple[str, Layout]) -> str:
        return f"{first[0]} is not {second[0]}" if first[1] is second[1] else "True"

    def allocate(self, layout: Layout) -> str:
        return f"{self.bind(Array)}({self.bind(layout)})"

    def handle(self, var: str, given: bool) -> str:
        return f"{var}.handle"

    def result(self, var: str, layout: Layout) -> str:
        return var

    def launch(self, handles: str, scalars: str, written: list[str]) -> list[str]:
        return [
            "if scratch or flag:",
            f"    kept = [{self.bind(Array)}(layout) for layout in scratch]",
            f"    with {(lock := self.bind(self.case.device.lock))}:",
            f"        batch({handles} *[a.handle for a in kept], *([flag.handle] if flag else []), {scalars})",
            f"        if flag: {self.bind(self.case.device.flags)}[flag] = faults",
            "else:",
            f"    with {lock}: batch({handles} {scalars})",
        ]

    def accepts(self) -> str:
        """A last guard, on the `Run`."""
        return "run"

    def function(self, fallback: Call) -> Call:
        case, bind = self.case, self.bind
        signature, layouts = case.signature, case.prepared.layouts
        variables = {name: f"v{n}" for n, name in enumerate([*signature.params, *signature.sizes])}
        positional = signature.positional[: case.positional]
        present = [f"len(args) == {case.positional}", f"len(keywords) == {len(case.keywords)}"]
        present += [f"{bind(name)} in keywords" for name in case.keywords]
        unpack = [f"[{', '.join(variables[name] for name in positional)}] = args"]
        unpack += [f"{variables[name]} = keywords[{bind(name)}]" for name in case.keywords]

        guards, converting = [], []
        for name, var in variables.items():
            given = name in positional or name in case.keywords
            if name in case.tensors:
                guards.append(self.fits(var, name))
            elif name in case.scalars and not given:
                variables[name] = bind(case.scalars[name])
            elif name in case.scalars:
                plain, (low, high) = plain_range(signature.params[name].symbol.dtype)
                convert = f"{var} = {bind(signature.converters[name])}({var})"
                as_it_is = f"type({var}) is {bind(plain)} and {bind(low)} <= {var} <= {bind(high)}"
                converting.append(f"if not ({as_it_is}): {convert}")
            elif given:  # a size, or `None`
                value = bind(case.keywords[name] and case.prepared.sizes[name])
                guards.append(f"type({var}) is type({value}) and {var} == {value}")
        for n, name in enumerate(names := list(case.tensors)):
            others = [other for other in names[:n] if signature.written & {name, other}]
            guards += [self.apart((variables[name], layouts[name]), (variables[o], layouts[o])) for o in others]

        steering = "".join(f"{variables[name]}, " for name in case.scalars if name in case.prepared.steering)
        scalars = ", ".join(variables[name] for name in case.scalars)
        made = [name for name in signature.tensors if name not in case.tensors]
        body = ["batch, scratch, flag, faults, _ = run"]
        body += [f"{variables[name]} = {self.allocate(layouts[name])}" for name in made]
        body += self.launch(
            "".join(f"{self.handle(variables[name], name not in made)}, " for name in signature.tensors),
            scalars,
            [variables[name] for name in case.tensors if name in signature.written],
        )
        results = (self.result(variables[n], layouts[n]) if n in made else variables[n] for n in signature.results)
        body.append(f"return {', '.join(results)}")
        lines = [
            "def shortcut(args, keywords, falls_back=True):",
            f"    if {' and '.join(present)}:",
            *(f"        {line}" for line in unpack),
            f"        if {' and '.join(guards) or True}:",
            *(f"            {line}" for line in converting),
            f"            run = {bind(case.prepared.runs.get)}(({steering}))",
            f"            if {self.accepts()} and (not run.admits or run.admits({scalars})):",
            *(f"                {line}" for line in body),
            f"    return {bind(fallback)}(args, keywords) if falls_back else NotImplemented",
        ]
        exec(_compile("\n".join(lines)), self.globals)
        shortcut = self.globals["shortcut"]
        assert callable(shortcut)
        return shortcut


class _AddressWriter(_Writer):
    """For tensors whose guard leaves their address in `{var}_at`."""

    def apart(self, first: tuple[str, Layout], second: tuple[str, Layout]) -> str:
        return f"not {-second[1].nbytes} < {second[0]}_at - {first[0]}_at < {first[1].nbytes}"


class _NumPyWriter(_AddressWriter):
    """For NumPy arrays that the device uses where they lie."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.spans: list[tuple[int, str]] = []

    def fits(self, var: str, name: str) -> str:
        bind, layout = self.bind, self.case.prepared.layouts[name]
        self.spans.append((layout.nbytes, var))
        flags = ["c_contiguous", "aligned", *(["writeable"] if name in self.case.signature.written else [])]
        return (
            f"type({var}) is {bind(np.ndarray)} and {var}.shape == {bind(layout.shape)} "
            f"and {var}.dtype == {bind(layout.dtype)} and {' and '.join(f'{var}.flags.{flag}' for flag in flags)} "
            f"and ({var}_at := {bind(address)}({var}))"
        )

    def handle(self, var: str, given: bool) -> str:
        return f"{var}_at" if given else f"{var}.handle"

    def result(self, var: str, layout: Layout) -> str:
        return f"{self.bind(view)}({var}, {var}.handle, {self.bind(layout.shape)}, {self.bind(layout.dtype)})"

    def launch(self, handles: str, scalars: str, written: list[str]) -> list[str]:
        device, spans = self.bind(self.case.device), (f"{var}_at: {nbytes}" for nbytes, var in sorted(self.spans))
        return [
            f"with {device}.lock, {device}.borrow({{{', '.join(spans)}}}):",
            "    try:",
            *(f"        {line}" for line in super().launch(handles, scalars, written)),
            f"    finally: {device}.synchronize()",
        ]


class _TorchWriter(_AddressWriter):
    """For PyTorch tensors on the device. PyTorch allocates, and the work goes to its current stream."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        model = next(iter(case.tensors.values()))
        assert isinstance(model.library, Torch) and isinstance(case.device, StreamDevice)
        self.library, self.torch, self.ordinal = model.library, model.library.module, case.device.ordinal
        self.where = self.bind(model.value.device)

    def fits(self, var: str, name: str) -> str:
        bind, layout = self.bind, self.case.prepared.layouts[name]
        return (
            f"isinstance({var}, {bind(self.torch.Tensor)}) and {var}.shape == {bind(layout.shape)} "
            f"and {var}.dtype is {bind(self.library.element_type(layout.dtype))} and {var}.device == {self.where} "
            f"and not ({var}.requires_grad and {bind(self.torch.is_grad_enabled)}()) "
            f"and {var}.layout is {bind(self.torch.strided)} and {var}.is_contiguous() and not {var}.is_neg() "
            f"and not ({var}_at := {var}.data_ptr()) & 15"
        )

    def allocate(self, layout: Layout) -> str:
        dtype = self.bind(self.library.element_type(layout.dtype))
        return f"{self.bind(self.torch.empty)}({self.bind(layout.shape)}, dtype={dtype}, device={self.where})"

    def handle(self, var: str, given: bool) -> str:
        return f"{var}_at" if given else f"{var}.data_ptr()"

    def accepts(self) -> str:
        return "run and not run.flag"

    def launch(self, handles: str, scalars: str, written: list[str]) -> list[str]:
        bind, device = self.bind, self.bind(self.case.device)
        empty = f"{bind(self.torch.empty)}(layout.nbytes, dtype={bind(self.torch.uint8)}, device={self.where})"
        return [
            f"kept = scratch and [{empty} for layout in scratch]",
            f"with {bind(self.case.device.lock)}:",
            f"    {device}.stream = {bind(self.library.stream)}({bind(dlpack.place(self.case.device))})",
            f"    try: batch({handles} *(kept and [tensor.data_ptr() for tensor in kept]), {scalars})",
            f"    finally: {device}.stream = 0",
            *(f"{bind(self.library.changed)}({var})" for var in written),
        ]

"""Calls. The first of its kind is checked in full, and leaves behind what makes the next one cheap."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from . import shortcuts
from .ir.errors import ArgumentError
from .ir.nodes import Number, Var
from .operands import Operand, Tensor, operand
from .runtime import dlpack, registry
from .runtime.device import Device
from .runtime.memory import Array, Layout, host_type
from .runtime.runner import Run, check
from .signature import Signature
from .staging import execute
from .variants import Variants

KEPT = 1024  # kinds of call
Keywords = dict[str, object]


class Arguments(NamedTuple):
    device: Device
    sizes: dict[str, int]
    scalars: dict[str, Number]
    tensors: dict[str, Tensor]  # those that were given


class Prepared(NamedTuple):
    """What calls with the same shapes and types share."""

    sizes: dict[str, int]
    layouts: dict[str, Layout]
    steering: frozenset[str]  # the scalars that decide the launches
    runs: dict[tuple[Number, ...], Run]  # by their values


class Caller:
    def __init__(
        self,
        signature: Signature,
        device: Device | None,
        variants: Callable[[Device], Variants],
        lock: threading.RLock,
        with_schedule: Callable[[object], Caller],
    ) -> None:
        self.signature, self._device, self._variants = signature, device, variants
        self._lock, self._with_schedule = lock, with_schedule
        self.forget()

    def forget(self) -> None:
        self.latest: shortcuts.Call = self._search
        self._shortcuts: dict[object, shortcuts.Call | None] = {}  # `None`: seen once
        self._prepared: dict[object, Prepared] = {}

    def _search(self, args: tuple[object, ...], keywords: Keywords) -> Tensor:
        """Takes a call that differs from the one before."""
        signature = self.signature
        key = shortcuts.kind(signature, args, keywords)
        if shortcut := self._shortcuts.get(key):
            self.latest = shortcut
            if (result := shortcut(args, keywords, False)) is not NotImplemented:
                return result
        if "schedule" in keywords and "schedule" not in signature.params and "schedule" not in signature.sizes:
            rest = {name: value for name, value in keywords.items() if name != "schedule"}
            return self._with_schedule(keywords["schedule"]).latest(args, rest)

        device, tensors, known, scalars = self._examine(args, keywords)
        prepared, run = self._prepare(device, tensors, known, scalars)
        result = execute(signature, device, run, tensors, prepared.layouts, scalars.values())
        if key not in self._shortcuts:
            _store(self._shortcuts, key, None)
        elif shortcut is None:
            case = shortcuts.Case(signature, device, len(args), keywords, tensors, scalars, prepared)
            self._shortcuts[key] = shortcuts.make(case, self._search)
        return result

    def _examine(
        self, args: tuple[object, ...], keywords: Keywords
    ) -> tuple[Device, dict[str, Operand], dict[str, int], dict[str, Number]]:
        signature = self.signature
        given, tensors = signature.match(args, keywords), {}
        for name in filter(given.__contains__, signature.tensors):
            try:
                tensors[name] = operand(given[name])
            except ArgumentError as error:
                raise signature.error(f"cannot take {name}: {error}") from None
        scalars = {name: convert(given[name]) for name, convert in signature.converters.items()}
        return self._place(tensors), tensors, signature.given_sizes(given), scalars

    def _place(self, tensors: dict[str, Operand]) -> Device:
        device = self._device
        for name, tensor in tensors.items():
            if isinstance(tensor.value, Array):
                device = device or tensor.value.device
                if tensor.value.device is not device:
                    where = f"is on {tensor.value.device.name}, but the call runs on {device.name}"
                    raise self.signature.error(f"{name} {where}; copy it there with device.array({name})")
        for tensor in tensors.values():
            if not device and tensor.memory and (backend := dlpack.BACKENDS.get(tensor.memory.place[0])):
                device = registry.device(f"{backend}:{tensor.memory.place[1]}")
        return device or registry.device()

    def bind(self, args: tuple[object, ...], keywords: Keywords) -> Arguments:
        device, tensors, known, scalars = self._examine(args, keywords)
        sizes = self.signature.solve({name: (t.shape, t.dtype) for name, t in tensors.items()}, known)
        self._require(sizes, scalars)
        self.signature.shapes(sizes)
        return Arguments(device, sizes, scalars, {name: tensor.value for name, tensor in tensors.items()})

    def _require(self, sizes: dict[str, int], scalars: dict[str, Number]) -> None:
        kernel = self.signature.kernel
        values: dict[Var, Number] = {var: sizes[var.name] for var in kernel.sizes}
        values.update({p.symbol: scalars[p.name] for p in kernel.params if isinstance(p.symbol, Var)})
        check(sorted(kernel.requires, key=lambda require: require.error), values)

    def _prepare(
        self, device: Device, tensors: dict[str, Operand], known: dict[str, int], scalars: dict[str, Number]
    ) -> tuple[Prepared, Run]:
        signature = self.signature
        forms = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        key = device, *forms.items(), *known.items()
        prepared = self._prepared.get(key)
        run = prepared and prepared.runs.get(shortcuts.steered(prepared.steering, scalars))
        if prepared and run and (not run.admits or run.admits(*scalars.values())):
            return prepared, run
        sizes = prepared.sizes if prepared else signature.solve(forms, known)
        shapes = signature.shapes(sizes)
        self._require(sizes, scalars)
        layouts = {name: device.pool.layout(shapes[name], host_type(b.dtype)) for name, b in signature.tensors.items()}
        with self._lock:
            run, steering = self._variants(device).prepare(sizes, scalars)
            if not prepared or not steering <= prepared.steering:
                steering |= prepared.steering if prepared else frozenset()
                _store(self._prepared, key, prepared := Prepared(sizes, layouts, steering, {}))
            _store(prepared.runs, shortcuts.steered(prepared.steering, scalars), run, 16)
        return prepared, run


def _store[K, V](table: dict[K, V], key: K, value: V, limit: int = KEPT) -> None:
    if len(table) >= limit:
        table.clear()
    table[key] = value

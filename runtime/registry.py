"""Finding and opening devices.

A back end is a module of this package with a function `find() -> Sequence[Callable[[str], Device]]`. It lists
the back end's devices, the best first, each as a function that opens it under a given name. Where there are
none it raises a `DeviceError` that says what is missing and how to install it. It is called for the default
device too, so it should give up before any slow import.
"""

import importlib
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import NoReturn

from tkc.ir.errors import DeviceError

from .device import Device

Opener = Callable[[str], Device]

BACKENDS = {  # the module of each
    "cuda": "cuda",
    "hip": "hip",
    "opencl": "opencl",
    "vulkan": "vulkan",
    "kompute": "kompute",
    "interp": "reference",
}
DEFAULTS = ("cuda", "hip", "opencl", "vulkan")
HINTS = {"opencl": "pip install pyopencl", "kompute": "docs/backends.md says how to build it"}

_opened: dict[str, Device] = {}
_lock = threading.RLock()


@cache
def _find(backend: str) -> Sequence[Opener]:
    try:
        openers: Sequence[Opener] = importlib.import_module(f".{BACKENDS[backend]}", __package__).find()
    except ImportError as error:
        hint = HINTS.get(backend, f"install tkc with its `{backend}` extra: pip install '.[{backend}]'")
        raise DeviceError(f"{error}; {hint}") from error
    return openers


def device(name: str | Device | None = None) -> Device:
    """The device called `opencl`, `opencl:1` and so on. The default is `TKC_DEVICE`, or else the best one."""
    if isinstance(name, Device):
        return name
    name = name or os.environ.get("TKC_DEVICE")
    if not name:
        return _best()
    backend, colon, number = str(name).partition(":")
    if backend not in BACKENDS or (colon and not number.isdecimal()):
        raise DeviceError(f"no device is called {name!r}: use one of {', '.join(BACKENDS)}, or a name like opencl:1")
    index = int(number or 0)
    name = f"{backend}:{index}"
    with _lock:
        if name not in _opened:
            try:
                openers = _find(backend)
            except DeviceError as error:
                raise DeviceError(f"{backend} is not available: {error}") from error
            if index >= len(openers):
                raise DeviceError(f"there is no device {name}: the last is {backend}:{len(openers) - 1}")
            _opened[name] = openers[index](name)
        return _opened[name]


@cache
def _best() -> Device:
    reasons = []
    for backend in DEFAULTS:
        try:
            return device(backend)
        except DeviceError as error:
            reasons.append(str(error))
    raise DeviceError("\n  ".join(["no device can run kernels:", *reasons]))


def survey() -> tuple[list[Device], dict[str, str]]:
    """Every device that opens, and for each back end or device that does not, the reason."""
    found, absent = [], {}
    for backend in BACKENDS:
        try:
            with _lock:
                names = [f"{backend}:{index}" for index in range(len(_find(backend)))]
        except DeviceError as error:
            absent[backend] = str(error)
            continue
        for name in names:
            try:
                found.append(device(name))
            except DeviceError as error:
                absent[name] = str(error)
    return found, absent


def devices() -> list[Device]:
    """Every device that works on this machine."""
    return survey()[0]


def _disown() -> None:
    """A driver's threads do not survive a fork, so a child that used its parent's device would hang."""

    def refuse(*_: object) -> NoReturn:
        raise DeviceError("a device does not survive a fork: start processes with the `spawn` method")

    for inherited in _opened.values():
        if inherited.name != "interp:0":
            vars(inherited).update(dict.fromkeys(("compile", "load", "allocate", "write", "read", "wait"), refuse))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)

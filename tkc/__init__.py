"""A small tensor compiler: plain loops in, fast GLSL, OpenCL, HIP and CUDA out."""

from importlib import import_module
from typing import TYPE_CHECKING

from .ir.errors import ArgumentError, BoundsError, CompileError, DeviceError, Error, PerformanceWarning

if TYPE_CHECKING:
    from .kernel import Kernel
    from .module import Module, load, parse
    from .pytorch import torch_op
    from .runtime.device import Device
    from .runtime.memory import Array
    from .runtime.registry import device, devices

__all__ = [
    "ArgumentError",
    "Array",
    "BoundsError",
    "CompileError",
    "Device",
    "DeviceError",
    "Error",
    "Kernel",
    "Module",
    "PerformanceWarning",
    "device",
    "devices",
    "load",
    "parse",
    "torch_op",
]

_HOMES = {
    "Array": "runtime.memory",
    "Device": "runtime.device",
    "Kernel": "kernel",
    "Module": "module",
    "device": "runtime.registry",
    "devices": "runtime.registry",
    "load": "module",
    "parse": "module",
    "torch_op": "pytorch",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tkc' has no attribute {name!r}")
        globals()[name] = found = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: object) -> None:
    """`%load_ext tkc` adds the `%%tk` cell magic."""
    import_module(".magic", __name__).load_ipython_extension(shell)

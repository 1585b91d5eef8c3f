"""`interp`: the device that runs a kernel's loops in order, in Python."""

from collections.abc import Callable, Mapping

import numpy as np

from tkc.ir.errors import DeviceError
from tkc.ir.nodes import Kernel, Number, scalars_of, tensors_of
from tkc.ir.plan import Plan, Source
from tkc.ir.target import Target

from .device import Binary, Device, Program
from .memory import Handle, HostArray, address, host_block, host_type, view
from .runner import Run, check, shape_of


def find() -> list[Callable[[str], Device]]:
    return [ReferenceDevice]


class ReferenceDevice(Device):
    host_memory = True

    def __init__(self, name: str) -> None:
        super().__init__(name, "the reference interpreter", Target("opencl", "cpu", "interp", units=1), "", 1 << 33)
        self._blocks: dict[Handle, HostArray] = {}

    def compile(self, plan: Plan, code: Source) -> Binary:
        raise DeviceError("interp runs kernels, not generated code")

    def load(self, plan: Plan, code: Source, binary: Binary) -> Program:
        raise DeviceError("interp runs kernels, not generated code")

    def allocate(self, nbytes: int) -> Handle:
        block = host_block(nbytes)
        self._blocks[address(block)] = block
        return address(block)

    def free(self, handle: Handle) -> None:
        del self._blocks[handle]

    def write(self, handle: Handle, data: HostArray) -> None:
        self._blocks[handle][: data.size] = data

    def read(self, handle: Handle, data: HostArray) -> None:
        np.copyto(data, self._blocks[handle][: data.size])

    def wait(self) -> None:
        """Calls finish before they return."""


class Interpreted:
    """What `Runner` is to the other devices."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.scalars = scalars_of(kernel.params)
        self.steering = frozenset(self.scalars)

    def prepare(self, named: Mapping[str, Number]) -> Run:
        from .interp import interpret

        kernel = self.kernel
        values = {var: named[var.name] for var in kernel.sizes}
        check(kernel.requires, values | {var: named[name] for name, var in self.scalars.items()})
        tensors = tensors_of(kernel.params)

        def batch(*arguments: int) -> None:
            arrays = {b: view(None, at, shape_of(b, values), host_type(b.dtype)) for b, at in zip(tensors, arguments)}
            interpret(kernel, values | dict(zip(self.scalars.values(), arguments[len(tensors) :])), arrays)

        return Run(batch)

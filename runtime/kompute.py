"""The `kompute` device: the same SPIR-V, run through Kompute's `kp`.

`kp` enables no optional feature of a device and puts no barrier between dispatches, so its target is plain
Vulkan 1.1 and every command is submitted and waited for alone. It does not report a device's limits: the
loader is asked for those.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import kp
import numpy as np

from tkc.ir.errors import DeviceError
from tkc.ir.plan import Plan, Source

from .compilers import compile_binary, require_glsl_compiler
from .device import Batch, Binary, Clear, Command, Device, Dispatch, Program, Slot, scalar_format
from .memory import Handle, HostArray
from .vulkan import VulkanDevice
from .vulkan_driver import Adapter, adapters
from .vulkan_pipeline import push_format, refuse_excess, refuse_grid


def find() -> Sequence[Callable[[str], Device]]:
    found = adapters()
    require_glsl_compiler()
    return [partial(KomputeDevice, adapter) for adapter in found]


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(f"kp failed: {error}") from error


class KomputeDevice(Device):
    max_bytes_name = VulkanDevice.max_bytes_name

    def __init__(self, adapter: Adapter, name: str) -> None:
        if adapter.is_lavapipe:
            VulkanDevice(adapter, name)  # which refuses one that cuts loops short
        target = adapter.target(frozenset(), "vulkan1.1")
        super().__init__(name, adapter.description, target, adapter.identity, adapter.max_bytes)
        self.adapter, self.is_gpu = adapter, adapter.is_gpu
        with _reported():
            self.manager = kp.Manager(adapter.index)
            self.sequence = self.manager.sequence()
        self.tensors: dict[Handle, kp.Tensor] = {}
        self.handles = itertools.count(1)
        self._refuse_wrong_data()

    def compile(self, plan: Plan, code: Source) -> Binary:
        return tuple(compile_binary("glsl", unit) for unit in code.units)

    def load(self, plan: Plan, code: Source, binary: Binary) -> Program:
        if code.features:
            needed = ", ".join(sorted(code.features))
            raise DeviceError(f"{plan.name} needs {needed}, which kp cannot enable: use the vulkan device")
        return KomputeProgram(self, plan, binary)

    def allocate(self, nbytes: int) -> Handle:
        handle = next(self.handles)
        with _reported():
            self.tensors[handle] = self.manager.tensor_t(np.zeros(nbytes // 4, np.uint32))
        return handle

    def free(self, handle: Handle) -> None:
        self.tensors.pop(handle).destroy()

    def write(self, handle: Handle, data: HostArray) -> None:
        self.tensors[handle].data().view(np.uint8)[: len(data)] = data
        self.run(kp.OpTensorSyncDevice([self.tensors[handle]]))

    def read(self, handle: Handle, data: HostArray) -> None:
        self.run(kp.OpTensorSyncLocal([self.tensors[handle]]))
        data[:] = self.tensors[handle].data().view(np.uint8)[: len(data)]

    def wait(self) -> None:
        """Every command has finished already."""

    def run(self, operation: kp.OpBase) -> None:
        with _reported():
            self.sequence.eval(operation)

    def _refuse_wrong_data(self) -> None:
        """A `kp` built with a pybind11 older than NumPy 2 misreads its arrays and reports nothing."""
        sent = np.arange(64, dtype=np.uint32)
        try:
            intact = np.array_equal(self.array(sent).numpy(), sent)
        except ValueError:  # its view of a tensor has the wrong strides
            intact = False
        if not intact:
            raise DeviceError(
                f"this build of kp returns wrong data with NumPy {np.__version__}: "
                "build it with a current pybind11, as docs/backends.md says"
            )


class KomputeProgram(Program):
    def __init__(self, device: KomputeDevice, plan: Plan, binary: Binary) -> None:
        self.device, self.name, self.binary = device, plan.name, binary
        self.formats = [push_format(scalar_format(function)) for function in plan.functions]
        self.algorithms: dict[int, tuple[object, kp.Algorithm]] = {}  # each function's last, with what it was made for
        buffers = len(plan.buffers)
        refuse_excess(device.adapter, plan.name, buffers, max((pushed.size for pushed in self.formats), default=0))

    def prepare(self, commands: Sequence[Command]) -> Batch:
        def batch(*arguments: Handle) -> None:
            for command in commands:
                if isinstance(command, Clear):
                    self.device.write(arguments[command.buffer], np.zeros(command.nbytes, np.uint8))
                else:
                    self._dispatch(command, arguments)

        return batch

    def _dispatch(self, dispatch: Dispatch, arguments: tuple[Handle, ...]) -> None:
        """An algorithm fixes its grid and its tensors, which it binds in order and without gaps."""
        device, function = self.device, dispatch.function
        scalars = [arguments[s.position] if isinstance(s, Slot) else s for s in dispatch.scalars]
        pushed = np.frombuffer(self.formats[function].pack(*scalars), np.float32)  # copied bit for bit
        handles = arguments[: max(dispatch.buffers) + 1]
        made_for, algorithm = self.algorithms.get(function, (None, None))
        if made_for != (handles, dispatch.grid):
            refuse_grid(device.adapter, self.name, dispatch.grid)
            tensors, spirv = [device.tensors[handle] for handle in handles], self.binary[function]
            with _reported():
                algorithm = device.manager.algorithm(tensors, spirv, (*dispatch.grid, 1), pushed[:0], pushed)
            self.algorithms[function] = (handles, dispatch.grid), algorithm
        device.run(kp.OpAlgoDispatch(algorithm, pushed.view(np.uint32)))

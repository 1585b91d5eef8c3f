"""OpenCL devices, through pyopencl."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from tkc.ir.errors import DeviceError
from tkc.ir.plan import Plan, Source
from tkc.ir.target import Target

from . import pocl
from .device import Batch, Binary, Clear, Command, Device, Dispatch, Program, Slot, scalar_format
from .memory import Handle, HostArray, address, host_block

IN_FLIGHT = 1024  # commands; a caller that gets twice as far ahead waits, so that the queue's memory is bounded
_AnyBytes = ctypes.c_char * (1 << 46)


def _drivers() -> list[cl.Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    found: list[cl.Device] = []
    for platform in platforms:
        try:
            found += [d for d in platform.get_devices() if d.available and d.compiler_available]
        except cl.Error:  # a driver whose hardware is absent
            continue
    return found


with pocl.starting():
    import pyopencl as cl
    from pyopencl import _cl

    _found = _drivers()


def find() -> list[Callable[[str], Device]]:
    if not _found:
        raise DeviceError("no OpenCL driver: install your GPU's, or for the CPU: pip install 'pyopencl[pocl]'")

    def rank(device: cl.Device) -> tuple[object, ...]:
        if device.type & cl.device_type.GPU:
            return 2, not device.host_unified_memory
        is_pocl = device.platform.name == pocl.NAME
        return int(is_pocl), [int(number) for number in re.findall(r"\d+", device.driver_version)[:2]]

    return [partial(OpenCLDevice, device) for device in sorted(_found, key=rank, reverse=True)]


def _describe(device: cl.Device) -> Target:
    features = frozenset(device.extensions.split())
    if not device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        features |= {"inexact_division"}
    vendors = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel"}
    vendor = "pocl" if device.platform.name == pocl.NAME else vendors.get(device.vendor_id, "")
    cpu = bool(device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU)
    arch, subgroup = "", 1
    if vendor == "nvidia" and "cl_nv_device_attribute_query" in features:
        arch, subgroup = f"sm_{device.compute_capability_major_nv}{device.compute_capability_minor_nv}", 32
        features |= {"ptx"}
    elif vendor == "amd" and device.name.startswith("gfx"):
        arch = device.name.partition(":")[0]
    return Target(
        "opencl",
        "cpu" if cpu else "gpu",
        arch,
        vendor,
        units=device.max_compute_units,
        max_threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        shared_bytes=device.local_mem_size,
        subgroup=subgroup,
        vector_bytes=max(16, 4 * device.native_vector_width_float) if cpu else 16,
        features=features,
    )


class OpenCLDevice(Device):
    """On PoCL a buffer is the host's own memory, so nothing is copied."""

    def __init__(self, device: cl.Device, name: str) -> None:
        target = _describe(device)
        identity = f"{device.platform.version} | {device.name} | {device.version} | {device.driver_version}"
        super().__init__(name, device.name.strip(), target, identity, device.max_mem_alloc_size)
        self.host_memory = target.vendor == "pocl" and target.kind == "cpu"
        self.is_gpu = self.is_gpu and not device.type & cl.device_type.CPU
        if self.host_memory:
            pocl.require_linker()
        self.device = device
        self.buffers: dict[Handle, cl.Buffer] = {}
        self.enqueued = 0
        self._milestone: cl.Event | None = None
        with self.errors():
            self.context = cl.Context([device])
            self.queue = cl.CommandQueue(self.context)

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            raise self.failure(error) from None

    def failure(self, error: cl.Error) -> DeviceError:
        return DeviceError(f"{self}: {'out of memory: ' * isinstance(error, cl.MemoryError)}{error}")

    def compile(self, plan: Plan, code: Source) -> Binary:
        if missing := code.features - self.target.features:
            raise DeviceError(f"{self} lacks {', '.join(sorted(missing))}, which this kernel needs")
        with self.errors():
            program = _cl._Program(self.context, code.units[0])
            try:
                program._build(" ".join(code.options).encode(), [self.device])
            except cl.Error:
                log = program.get_build_info(self.device, cl.program_build_info.LOG)
                raise DeviceError(f"{self} could not compile the kernel:\n{log}") from None
            binaries = program.get_info(cl.program_info.BINARIES)
        assert isinstance(binaries, list)
        return (bytes(binaries[0]),)

    def load(self, plan: Plan, code: Source, binary: Binary) -> Program:
        with self.errors():
            program = _cl._Program(self.context, [self.device], list(binary))
            program._build(" ".join(code.options).encode(), [self.device])
            return OpenCLProgram(self, plan, [cl.Kernel(program, entry) for entry in code.entries])

    def allocate(self, nbytes: int) -> Handle:
        if self.pool.held + nbytes > self.device.global_mem_size:
            raise DeviceError(f"{self}: out of memory: {self.pool.held:,} bytes are in use and {nbytes:,} more wanted")
        with self.errors():
            if self.host_memory:
                block = host_block(nbytes)
                handle, buffer = address(block), cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, hostbuf=block)
            else:
                buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
                handle = buffer.int_ptr
                _cl._enqueue_fill_buffer(self.queue, buffer, bytes(4), 0, 4)  # drivers allocate at the first use
        self.buffers[handle] = buffer
        return handle

    def free(self, handle: Handle) -> None:
        self.buffers.pop(handle).release()

    @contextmanager
    def borrow(self, spans: Mapping[int, int]) -> Iterator[None]:
        new = [start for start in spans if start not in self.buffers]
        try:
            for start in new:
                memory = _AnyBytes.from_address(start)
                self.buffers[start] = cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, spans[start], memory)
            yield
        except cl.Error as error:
            raise self.failure(error) from None
        finally:
            for start in new:
                self.buffers.pop(start, None)

    def write(self, handle: Handle, data: HostArray) -> None:
        with self.errors():
            _cl._enqueue_write_buffer(self.queue, self.buffers[handle], data)

    def read(self, handle: Handle, data: HostArray) -> None:
        with self.errors():
            _cl._enqueue_read_buffer(self.queue, self.buffers[handle], data)

    def copy(self, destination: Handle, source: Handle, nbytes: int) -> None:
        with self.errors():
            _cl._enqueue_copy_buffer(self.queue, self.buffers[source], self.buffers[destination], nbytes)

    def wait(self) -> None:
        self.enqueued, self._milestone = 0, None
        try:
            self.queue.finish()
        except cl.Error as error:
            raise self.failure(error) from None

    def throttle(self, latest: cl.Event) -> None:
        previous, self._milestone, self.enqueued = self._milestone, latest, 0
        if previous is not None:
            previous.wait()


class OpenCLProgram(Program):
    def __init__(self, device: OpenCLDevice, plan: Plan, kernels: list[cl.Kernel]) -> None:
        self.device, self.functions, self.kernels = device, plan.functions, kernels

    def prepare(self, commands: Sequence[Command]) -> Batch:
        """A kernel keeps its arguments, so each launch sets only those that differ from the one before."""
        device, buffers, queue = self.device, self.device.buffers, self.device.queue
        latest: dict[int, Dispatch] = {}

        def step(command: Command) -> Callable[[tuple[int, ...]], cl.Event]:
            if isinstance(command, Clear):
                position, nbytes = command
                zero = bytes(min(nbytes & -nbytes, 16))
                return lambda arguments: _cl._enqueue_fill_buffer(queue, buffers[arguments[position]], zero, 0, nbytes)

            kernel, function = self.kernels[command.function], self.functions[command.function]
            before, latest[command.function] = latest.get(command.function), command
            tensors = [] if before else list(enumerate(command.buffers))
            constants, slots = [], []
            for n, (code, scalar) in enumerate(zip(scalar_format(function), command.scalars, strict=True)):
                if before and repr(before.scalars[n]) == repr(scalar):
                    continue
                if isinstance(scalar, Slot):
                    slots.append((len(command.buffers) + n, struct.Struct(code).pack, scalar.position))
                else:
                    constants.append((len(command.buffers) + n, struct.pack(code, scalar)))
            set_buffer, set_bytes = kernel.set_arg, kernel._set_arg_buf  # type: ignore[attr-defined]
            threads, block = (command.grid[0] * function.threads, command.grid[1]), (function.threads, 1)
            enqueue = cl.enqueue_nd_range_kernel

            def launch(arguments: tuple[int, ...]) -> cl.Event:
                for index, position in tensors:
                    set_buffer(index, buffers[arguments[position]])
                for index, data in constants:
                    set_bytes(index, data)
                for index, pack, position in slots:
                    set_bytes(index, pack(arguments[position]))
                return enqueue(queue, kernel, threads, block)

            return launch

        steps = [step(command) for command in commands]

        def batch(*arguments: int) -> None:
            try:
                for launch in steps:
                    event = launch(arguments)
                device.enqueued += len(steps)
                if device.enqueued >= IN_FLIGHT:
                    device.throttle(event)
            except cl.Error as error:
                raise device.failure(error) from None

        return batch

"""The `vulkan` device: buffers in device-local memory, reached through one staging buffer."""

from __future__ import annotations

import atexit
import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from operator import itemgetter

import numpy as np

from tkc.ir.errors import DeviceError
from tkc.ir.plan import Plan, Source

from .compilers import compile_binary, require_glsl_compiler
from .device import Batch, Binary, Clear, Command, Device, Dispatch, Program, Slot, scalar_format
from .memory import Handle, HostArray
from .vulkan_driver import NULL, Adapter, CData, adapters, check, create, ffi, lib, new
from .vulkan_pipeline import (
    STAGE,
    Descriptors,
    Interface,
    Shader,
    build_pipelines,
    destroy_pipelines,
    push_format,
    refuse_excess,
    refuse_grid,
)
from .vulkan_queue import AFTER_DISPATCHES, AROUND_TRANSFER, BEFORE_HOST_READ, LONGEST_BATCH, Queue

STAGING_BYTES = 16 << 20
USAGE = (
    lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
MAPPED = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
LONG_LOOP = """#version 450
layout(binding = 0) buffer Count { uint count; };
void main() {
    uint steps = 0u;
    for (uint i = 0u; i < count; i++) steps = (steps + 1u) % 1000003u;
    count = steps;
}
"""

Recorder = Callable[[tuple[Handle, ...]], None]  # records one command, given a batch's arguments


def find() -> Sequence[Callable[[str], Device]]:
    found = adapters()
    require_glsl_compiler()
    return [partial(VulkanDevice, adapter) for adapter in found]


class VulkanDevice(Device):
    max_bytes_name = "maxStorageBufferRange"

    def __init__(self, adapter: Adapter, name: str) -> None:
        self.adapter = adapter
        self.handle, features = adapter.open()
        super().__init__(name, adapter.description, adapter.target(features), adapter.identity, adapter.max_bytes)
        self.is_gpu = adapter.is_gpu
        self.queue = Queue(self.handle, adapter.family)
        self.descriptors = Descriptors(self.handle, self.queue)
        self.buffers: dict[Handle, CData] = {}
        self.memories: dict[Handle, CData] = {}
        self.handles = itertools.count(1)
        self.staged = 0  # bytes of the staging buffer that the queue may still read
        self.dead: list[CData] = []  # pipelines to destroy when the queue is next empty
        if adapter.is_lavapipe:
            self._refuse_short_loops()
        atexit.register(self._finish)

    def compile(self, plan: Plan, code: Source) -> Binary:
        """Each function's SPIR-V, and then the driver's cache of their pipelines."""
        modules = [compile_binary("glsl", unit) for unit in code.units]
        pipelines, cache = build_pipelines(self.handle, self.shaders(plan, code, modules), b"")
        destroy_pipelines(self.handle, pipelines)
        return (*modules, cache)

    def load(self, plan: Plan, code: Source, binary: Binary) -> Program:
        return VulkanProgram(self, plan, code, binary)

    def allocate(self, nbytes: int) -> Handle:
        return self._allocate(nbytes, lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0)

    def free(self, handle: Handle) -> None:
        self.descriptors.clear()
        lib.vkDestroyBuffer(self.handle, self.buffers.pop(handle), NULL)
        lib.vkFreeMemory(self.handle, self.memories.pop(handle), NULL)

    def write(self, handle: Handle, data: HostArray) -> None:
        staging, mapped = self._staging
        for start in range(0, len(data), STAGING_BYTES):
            part = data[start : start + STAGING_BYTES]
            if self.staged + len(part) > STAGING_BYTES:
                self.wait()
            offset, self.staged = self.staged, self.staged + -(-len(part) // 256) * 256
            mapped[offset : offset + len(part)] = part
            self._copy(handle, start, staging, offset, len(part))

    def read(self, handle: Handle, data: HostArray) -> None:
        staging, mapped = self._staging
        for start in range(0, len(data), STAGING_BYTES):
            part = data[start : start + STAGING_BYTES]
            self._copy(staging, 0, handle, start, len(part))
            lib.vkCmdPipelineBarrier(self.queue.commands(), *BEFORE_HOST_READ)
            self.wait()
            part[:] = mapped[: len(part)]

    def copy(self, destination: Handle, source: Handle, nbytes: int) -> None:
        self._copy(destination, 0, source, 0, nbytes)
        self.queue.recorded_more(1)

    def wait(self) -> None:
        self.queue.wait()
        self.staged = 0
        destroy_pipelines(self.handle, self.dead)

    def time(self, work: Callable[[], object]) -> float:
        if not self.adapter.timestamp_bits:
            return super().time(work)
        with self.lock:
            self.wait()
            self.queue.hold()
            try:
                lib.vkCmdResetQueryPool(self.queue.commands(), self._queries, 0, 2)
                self._stamp(0)
                work()
                self._stamp(1)
            finally:
                self.wait()
            ticks, flags = ffi.new("uint64_t[2]"), lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT
            check(lib.vkGetQueryPoolResults(self.handle, self._queries, 0, 2, 16, ticks, 8, flags), "read timestamps")
        elapsed = (ticks[1] - ticks[0]) % (1 << self.adapter.timestamp_bits)
        return float(elapsed * self.adapter.limits.timestampPeriod * 1e-9)

    def shaders(self, plan: Plan, code: Source, modules: Sequence[bytes]) -> list[Shader]:
        """What each function's pipeline is made from, or a refusal."""
        features, subgroup = self.target.features, self.target.subgroup
        if missing := code.features - features:
            raise DeviceError(f"{plan.name} needs {', '.join(sorted(missing))}, which {self} lacks")
        bindings = {buffer: n for n, buffer in enumerate(plan.buffers)}
        shaders = []
        for function, text, spirv in zip(plan.functions, code.units, modules, strict=True):
            pushed = push_format(scalar_format(function)).size
            refuse_excess(self.adapter, plan.name, len(function.buffers), pushed)
            interface = self.descriptors.interface(tuple(bindings[b] for b in function.buffers), pushed)
            shader = Shader(spirv, interface, unchecked="pipelineRobustness" in features)
            if "GL_KHR_shader_subgroup" in text or "coopmat<" in text:  # made for one of a driver's sub-group sizes
                stated = function.threads <= subgroup * self.adapter.requirable_subgroups()
                full = "computeFullSubgroups" in features and function.threads % subgroup == 0
                shader = shader._replace(subgroup=subgroup if stated else 0, full=full)
            shaders.append(shader)
        return shaders

    def transfer(self, command: Callable[..., None], *arguments: object) -> None:
        """Records a copy or a fill, after all earlier work and before all later work."""
        commands = self.queue.commands()
        lib.vkCmdPipelineBarrier(commands, *AROUND_TRANSFER)
        command(commands, *arguments)
        lib.vkCmdPipelineBarrier(commands, *AROUND_TRANSFER)

    def dispatcher(
        self, pipeline: CData, interface: Interface, dispatch: Dispatch, pack: Callable[..., bytes]
    ) -> Recorder:
        """This is the cost of a warm call, so all that can be is looked up beforehand."""
        barrier, bind_pipeline, bind_set = lib.vkCmdPipelineBarrier, lib.vkCmdBindPipeline, lib.vkCmdBindDescriptorSets
        push, launch, compute = lib.vkCmdPushConstants, lib.vkCmdDispatch, lib.VK_PIPELINE_BIND_POINT_COMPUTE
        recording, layout, sets, (x, y) = self.queue.commands, interface.layout, interface.sets, dispatch.grid
        handles, scalars = itemgetter(*dispatch.buffers), dispatch.scalars
        varying = any(isinstance(scalar, Slot) for scalar in scalars)
        fixed = b"" if varying else pack(*scalars)

        def record(arguments: tuple[Handle, ...]) -> None:
            if (found := sets.get(handles(arguments))) is None:
                buffers = [self.buffers[arguments[position]] for position in dispatch.buffers]
                found = self.descriptors.make(interface, handles(arguments), buffers)
            data = pack(*[arguments[s[0]] if type(s) is Slot else s for s in scalars]) if varying else fixed
            commands = recording()
            barrier(commands, *AFTER_DISPATCHES)
            bind_pipeline(commands, compute, pipeline)
            bind_set(commands, compute, layout, 0, 1, found, 0, NULL)
            if data:
                push(commands, layout, STAGE, 0, len(data), data)
            launch(commands, x, y, 1)

        return record

    def _allocate(self, nbytes: int, *wishes: int) -> Handle:
        if len(self.buffers) >= (most := self.adapter.limits.maxMemoryAllocationCount):
            raise DeviceError(f"out of device memory: {self} holds at most {most:,} arrays (maxMemoryAllocationCount)")
        buffer = create(self.handle, "Buffer", size=nbytes, usage=USAGE)
        needs, memory = new("MemoryRequirements"), ffi.new("VkDeviceMemory*")
        lib.vkGetBufferMemoryRequirements(self.handle, buffer, needs)
        try:
            kind = self.adapter.memory_type(needs, *wishes)
            info = new("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=kind)
            check(lib.vkAllocateMemory(self.handle, info, NULL, memory), f"allocate {nbytes:,} bytes")
        except DeviceError:
            lib.vkDestroyBuffer(self.handle, buffer, NULL)
            raise
        handle = next(self.handles)
        self.buffers[handle], self.memories[handle] = buffer, memory[0]
        if (result := lib.vkBindBufferMemory(self.handle, buffer, memory[0], 0)) < 0:
            self.wait()
            self.free(handle)
            check(result, f"bind {nbytes:,} bytes")
        return handle

    @cached_property
    def _staging(self) -> tuple[Handle, HostArray]:
        handle = self._allocate(STAGING_BYTES, MAPPED | lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, MAPPED)
        address = ffi.new("void**")
        check(lib.vkMapMemory(self.handle, self.memories[handle], 0, STAGING_BYTES, 0, address), "map memory")
        return handle, np.frombuffer(ffi.buffer(address[0], STAGING_BYTES), np.uint8)

    def _copy(self, destination: Handle, to: int, source: Handle, start: int, nbytes: int) -> None:
        region = ffi.new("VkBufferCopy*", (start, to, nbytes))
        self.transfer(lib.vkCmdCopyBuffer, self.buffers[source], self.buffers[destination], 1, region)

    @cached_property
    def _queries(self) -> CData:
        return create(self.handle, "QueryPool", queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=2)

    def _stamp(self, query: int) -> None:
        lib.vkCmdWriteTimestamp(self.queue.commands(), lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._queries, query)

    def _refuse_short_loops(self) -> None:
        """Some releases of lavapipe end a shader's loops early and report nothing, so a long one is tried."""
        count, interface = self.array(np.array(100_000, np.uint32)), self.descriptors.interface((0,), 0)
        pipelines, _ = build_pipelines(self.handle, [Shader(compile_binary("glsl", LONG_LOOP), interface)], b"")
        self.dispatcher(pipelines[0], interface, Dispatch(0, (1, 1), (0,), ()), bytes)((count.handle,))
        steps = int(count.numpy())
        destroy_pipelines(self.handle, pipelines)
        if steps != 100_000:
            raise DeviceError(
                f"this lavapipe, {self.description}, silently ends loops after {steps:,} iterations, "
                "which gives wrong results: use a newer Mesa or a GPU's driver"
            )

    def _finish(self) -> None:
        """A driver may crash if it is unloaded while it works."""
        if self.lock.acquire(timeout=1):
            lib.vkDeviceWaitIdle(self.handle)
            self.lock.release()


class VulkanProgram(Program):
    def __init__(self, device: VulkanDevice, plan: Plan, code: Source, binary: Binary) -> None:
        self.device, self.name = device, plan.name
        self.formats = [push_format(scalar_format(function)) for function in plan.functions]
        shaders = device.shaders(plan, code, binary[:-1])
        self.interfaces = [shader.interface for shader in shaders]
        self.pipelines, _ = build_pipelines(device.handle, shaders, binary[-1])
        weakref.finalize(self, device.dead.extend, self.pipelines)

    def prepare(self, commands: Sequence[Command]) -> Batch:
        recorders = [self._recorder(command) for command in commands]
        parts = [recorders[start : start + LONGEST_BATCH] for start in range(0, len(recorders), LONGEST_BATCH)]

        def batch(*arguments: Handle) -> None:
            for part in parts:
                for record in part:
                    record(arguments)
                self.device.queue.recorded_more(len(part))  # `self` also keeps the pipelines alive

        return batch

    def _recorder(self, command: Command) -> Recorder:
        device = self.device
        if isinstance(command, Clear):
            nbytes = -(-command.nbytes // 4) * 4
            return lambda handles: device.transfer(
                lib.vkCmdFillBuffer, device.buffers[handles[command.buffer]], 0, nbytes, 0
            )
        refuse_grid(device.adapter, self.name, command.grid)
        index = command.function
        return device.dispatcher(self.pipelines[index], self.interfaces[index], command, self.formats[index].pack)

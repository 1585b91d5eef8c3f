"""Vulkan compute pipelines, and the descriptor sets that give them buffers."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tkc.ir.errors import DeviceError

from .vulkan_driver import NULL, Adapter, CData, check, create, ffi, lib, new
from .vulkan_queue import Queue

STAGE = lib.VK_SHADER_STAGE_COMPUTE_BIT
STORAGE = lib.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
NO_CHECKS = lib.VK_PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_DISABLED_EXT
SETS, DESCRIPTORS = 4096, 32768  # made before all are dropped


def push_format(codes: str) -> struct.Struct:
    """Push constants in order, each on a multiple of its size."""
    text = "<"
    for code in codes:
        text += "x" * (-struct.calcsize(text) % struct.calcsize(f"<{code}")) + code
    return struct.Struct(text)


def refuse_excess(adapter: Adapter, name: str, buffers: int, push_bytes: int) -> None:
    counted = "maxPerStageDescriptorStorageBuffers", "maxDescriptorSetStorageBuffers", "maxPerStageResources"
    for limit, needed in {**dict.fromkeys(counted, buffers), "maxPushConstantsSize": push_bytes}.items():
        if needed > (allowed := getattr(adapter.limits, limit)):
            raise DeviceError(f"{name} needs a {limit} of {needed}, and that of {adapter.description} is {allowed}")


def refuse_grid(adapter: Adapter, name: str, grid: tuple[int, int]) -> None:
    for blocks, allowed in zip(grid, adapter.limits.maxComputeWorkGroupCount):
        if blocks > allowed:
            raise DeviceError(
                f"{name} launches {blocks:,} blocks on an axis whose maxComputeWorkGroupCount is {allowed:,}"
            )


class Interface(NamedTuple):
    """The layouts for some bindings and some bytes of push constants."""

    set_layout: CData  # an array of one
    layout: CData
    template: CData
    sets: dict[object, CData]  # those made so far, by the handles of their buffers


class Descriptors:
    """Buffers come from a pool and so recur, and a set made for them once serves every later call."""

    def __init__(self, device: CData, queue: Queue) -> None:
        self.device, self.queue = device, queue
        size = new("DescriptorPoolSize", type=STORAGE, descriptorCount=DESCRIPTORS)
        self.pool = create(device, "DescriptorPool", maxSets=SETS, poolSizeCount=1, pPoolSizes=size)
        self.request = new("DescriptorSetAllocateInfo", descriptorPool=self.pool, descriptorSetCount=1)
        self.interfaces: dict[tuple[tuple[int, ...], int], Interface] = {}
        self.sets = self.descriptors = 0

    def interface(self, bindings: tuple[int, ...], push_bytes: int) -> Interface:
        if found := self.interfaces.get((bindings, push_bytes)):
            return found
        kind, stride = {"descriptorType": STORAGE, "descriptorCount": 1}, ffi.sizeof("VkDescriptorBufferInfo")
        slots = [{"binding": binding, "stageFlags": STAGE, **kind} for binding in bindings]
        set_layout = create(self.device, "DescriptorSetLayout", bindingCount=len(slots), pBindings=slots)
        layout = create(
            self.device,
            "PipelineLayout",
            setLayoutCount=1,
            pSetLayouts=[set_layout],
            pushConstantRangeCount=int(push_bytes > 0),
            pPushConstantRanges=new("PushConstantRange", stageFlags=STAGE, size=push_bytes),
        )
        entries = [{"dstBinding": b, "offset": n * stride, "stride": stride, **kind} for n, b in enumerate(bindings)]
        template = create(
            self.device,
            "DescriptorUpdateTemplate",
            descriptorUpdateEntryCount=len(entries),
            pDescriptorUpdateEntries=entries,
            descriptorSetLayout=set_layout,
        )
        made = Interface(ffi.new("VkDescriptorSetLayout[]", [set_layout]), layout, template, {})
        return self.interfaces.setdefault((bindings, push_bytes), made)

    def make(self, interface: Interface, key: object, buffers: Sequence[CData]) -> CData:
        """A new set, as an array of one. This may wait for the queue."""
        if self.sets == SETS or self.descriptors + len(buffers) > DESCRIPTORS:
            self.queue.wait()
            self.clear()
        made = ffi.new("VkDescriptorSet*")
        self.request.pSetLayouts = interface.set_layout
        check(lib.vkAllocateDescriptorSets(self.device, self.request, made), "allocate a descriptor set")
        whole = ffi.new("VkDescriptorBufferInfo[]", [(buffer, 0, 2**64 - 1) for buffer in buffers])
        lib.vkUpdateDescriptorSetWithTemplate(self.device, made[0], interface.template, whole)
        self.sets += 1
        self.descriptors += len(buffers)
        interface.sets[key] = made
        return made

    def clear(self) -> None:
        """Drops every set. The queue must be empty."""
        for interface in list(self.interfaces.values()):  # a compiling thread may add one
            interface.sets.clear()
        lib.vkResetDescriptorPool(self.device, self.pool, 0)
        self.sets = self.descriptors = 0


class Shader(NamedTuple):
    spirv: bytes
    interface: Interface
    subgroup: int = 0  # the size of sub-group to insist on, if any
    full: bool = False  # whether to insist that none is partly empty
    unchecked: bool = False  # whether to decline the bounds checks that NVIDIA's driver adds unasked


def build_pipelines(device: CData, shaders: Iterable[Shader], cached: bytes) -> tuple[list[CData], bytes]:
    """The pipelines, and the driver's cache of them. A driver ignores a cache that is not its own."""
    cache = create(device, "PipelineCache", initialDataSize=len(cached), pInitialData=cached)
    pipelines: list[CData] = []
    try:
        for shader in shaders:
            pipelines.append(_pipeline(device, shader, cache))
        size = ffi.new("size_t*")
        check(lib.vkGetPipelineCacheData(device, cache, size, NULL), "measure a pipeline cache")
        data = ffi.new("char[]", size[0])
        check(lib.vkGetPipelineCacheData(device, cache, size, data), "read a pipeline cache")
        return pipelines, ffi.unpack(data, size[0])
    except DeviceError:
        destroy_pipelines(device, pipelines)
        raise
    finally:
        lib.vkDestroyPipelineCache(device, cache, NULL)


def destroy_pipelines(device: CData, pipelines: list[CData]) -> None:
    while pipelines:
        lib.vkDestroyPipeline(device, pipelines.pop(), NULL)


def _pipeline(device: CData, shader: Shader, cache: CData) -> CData:
    module = create(device, "ShaderModule", codeSize=len(shader.spirv), pCode=shader.spirv)
    size = new("PipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=shader.subgroup)
    stage = new(
        "PipelineShaderStageCreateInfo",
        pNext=size if shader.subgroup else NULL,
        flags=lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if shader.full else 0,
        stage=STAGE,
        module=module,
        pName=b"main",
    )
    checks = new("PipelineRobustnessCreateInfoEXT", storageBuffers=NO_CHECKS) if shader.unchecked else NULL
    layout = shader.interface.layout
    info = new("ComputePipelineCreateInfo", pNext=checks, stage=stage[0], layout=layout, basePipelineIndex=-1)
    pipeline = ffi.new("VkPipeline*")
    result = lib.vkCreateComputePipelines(device, cache, 1, info, NULL, pipeline)
    lib.vkDestroyShaderModule(device, module, NULL)
    check(result, "build a pipeline")
    return pipeline[0]

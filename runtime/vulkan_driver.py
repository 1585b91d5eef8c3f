"""The Vulkan loader, reached through the `vulkan` package's declarations, and what each of its devices offers."""

import os
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from tkc.ir.errors import DeviceError
from tkc.ir.target import Target
from tkc.ir.types import F16, I8
from tkc.ir.units import cooperative_feature

try:
    from vulkan._vulkan import ffi, lib
except OSError:
    raise DeviceError("the Vulkan loader is not installed (Debian: apt install libvulkan1)") from None

__all__ = ["NULL", "Adapter", "CData", "adapters", "check", "create", "ffi", "lib", "new"]

type CData = Any
NULL = ffi.NULL
VULKAN_1_1, VULKAN_1_2, VULKAN_1_3, NEVER = (1 << 22 | minor << 12 for minor in (1, 2, 3, 1023))
VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel"}
MESA = 0x10005  # the vendor of lavapipe

CORE_FEATURES = ("shaderInt16", "shaderInt64", "shaderFloat64")
MEMORY_MODEL = ("vulkanMemoryModel", "vulkanMemoryModelDeviceScope")
MATRIX_TYPES = {F16: ("FLOAT16", "FLOAT32", "shaderFloat16"), I8: ("SINT8", "SINT32", "shaderInt8")}
FEATURES = (  # a structure, its extension, the version that absorbed that, and the members to enable
    ("16BitStorageFeatures", "", VULKAN_1_1, "storageBuffer16BitAccess"),
    ("8BitStorageFeatures", "VK_KHR_8bit_storage", VULKAN_1_2, "storageBuffer8BitAccess"),
    ("ShaderFloat16Int8Features", "VK_KHR_shader_float16_int8", VULKAN_1_2, "shaderFloat16 shaderInt8"),
    (
        "ShaderAtomicInt64Features",
        "VK_KHR_shader_atomic_int64",
        VULKAN_1_2,
        "shaderBufferInt64Atomics shaderSharedInt64Atomics",
    ),
    (
        "ShaderSubgroupExtendedTypesFeatures",
        "VK_KHR_shader_subgroup_extended_types",
        VULKAN_1_2,
        "shaderSubgroupExtendedTypes",
    ),
    (
        "SubgroupSizeControlFeatures",
        "VK_EXT_subgroup_size_control",
        VULKAN_1_3,
        "subgroupSizeControl computeFullSubgroups",
    ),
    (
        "ShaderAtomicFloatFeaturesEXT",
        "VK_EXT_shader_atomic_float",
        NEVER,
        " ".join(f"shader{s}Float{b}Atomic{o}" for s in ("Buffer", "Shared") for b in (32, 64) for o in ("s", "Add")),
    ),
    ("VulkanMemoryModelFeatures", "VK_KHR_vulkan_memory_model", VULKAN_1_2, " ".join(MEMORY_MODEL)),
    ("CooperativeMatrixFeaturesKHR", "VK_KHR_cooperative_matrix", NEVER, "cooperativeMatrix"),
    ("PipelineRobustnessFeaturesEXT", "VK_EXT_pipeline_robustness", NEVER, "pipelineRobustness"),
)

_PREFIX = "VK_STRUCTURE_TYPE_"
_TYPES = {name.removeprefix(_PREFIX).replace("_", ""): name for name in dir(lib) if name.startswith(_PREFIX)}
_pointees: weakref.WeakKeyDictionary[CData, list[CData]] = weakref.WeakKeyDictionary()


def new(name: str, **members: object) -> CData:
    """A pointer to a `Vk` structure, which keeps alive what it points to. A list or `bytes` becomes an array."""
    made, kept = ffi.new(f"Vk{name}*"), []
    types = dict(ffi.typeof(made).item.fields)
    if "sType" in types:
        made.sType = getattr(lib, _TYPES[name.upper()])
    for member, value in members.items():
        kept.append(value)
        if isinstance(value, bytes):
            kept.append(ffi.new("char[]", value))
            value = ffi.cast(types[member].type, kept[-1])
        elif isinstance(value, list):
            kept.append(value := ffi.new(ffi.getctype(types[member].type.item, "[]"), value))
        setattr(made, member, value)
    _pointees[made] = kept
    return made


def check(result: int, action: str) -> None:
    if result < 0:
        reason = "out of device memory: " if result == lib.VK_ERROR_OUT_OF_DEVICE_MEMORY else ""
        raise DeviceError(f"{reason}Vulkan could not {action} ({ffi.string(ffi.cast('VkResult', result))})")


def create(owner: CData, name: str, **members: object) -> CData:
    """Calls `vkCreateName` with a `VkNameCreateInfo`."""
    made = ffi.new(f"Vk{name}*")
    result = getattr(lib, f"vkCreate{name}")(owner, new(f"{name}CreateInfo", **members), NULL, made)
    check(result, f"create a Vk{name}")
    return made[0]


def _listed(item: str, function: Callable[..., int | None], *arguments: CData) -> CData:
    count = ffi.new("uint32_t*")
    check(function(*arguments, count, NULL) or 0, f"count each {item}")
    items = ffi.new(f"{item}[]", count[0])
    check(function(*arguments, count, items) or 0, f"list each {item}")
    return items


def _extensions(function: Callable[..., int], *arguments: CData) -> set[str]:
    listed = _listed("VkExtensionProperties", function, *arguments, NULL)
    return {ffi.string(extension.extensionName).decode() for extension in listed}


def _enabling(extensions: set[str]) -> dict[str, object]:
    names = [ffi.new("char[]", name.encode()) for name in sorted(extensions)]
    return {"enabledExtensionCount": len(names), "ppEnabledExtensionNames": names}


class Adapter:
    """A physical device."""

    def __init__(self, instance: CData, handle: CData, index: int) -> None:
        self.instance, self.handle, self.index = instance, handle, index
        self.properties = new("PhysicalDeviceProperties")
        lib.vkGetPhysicalDeviceProperties(handle, self.properties)
        self.limits = self.properties.limits
        self.description: str = ffi.string(self.properties.deviceName).decode(errors="replace")
        self.is_gpu: bool = self.properties.deviceType != lib.VK_PHYSICAL_DEVICE_TYPE_CPU
        self.is_lavapipe: bool = self.properties.vendorID == MESA and not self.is_gpu
        self.identity = f"{self.properties.driverVersion} {bytes(self.properties.pipelineCacheUUID).hex()}"
        self.extensions = _extensions(lib.vkEnumerateDeviceExtensionProperties, handle)
        families = _listed("VkQueueFamilyProperties", lib.vkGetPhysicalDeviceQueueFamilyProperties, handle)
        computing = [n for n, family in enumerate(families) if family.queueFlags & lib.VK_QUEUE_COMPUTE_BIT]
        # On a queue that can also draw, NVIDIA gives a multiprocessor's blocks only 48 KiB of shared memory in all.
        computing.sort(key=lambda n: families[n].queueFlags & lib.VK_QUEUE_GRAPHICS_BIT)
        self.usable = bool(computing) and self.properties.apiVersion >= VULKAN_1_1
        self.family = computing[0] if computing else 0
        self.timestamp_bits: int = families[self.family].timestampValidBits
        self.memory = new("PhysicalDeviceMemoryProperties")
        lib.vkGetPhysicalDeviceMemoryProperties(handle, self.memory)

    def offers(self, extension: str, version: int = NEVER) -> bool:
        return extension in self.extensions or self.properties.apiVersion >= version

    def query(self, name: str) -> CData:
        found = new(f"PhysicalDevice{name}")
        lib.vkGetPhysicalDeviceProperties2(self.handle, new("PhysicalDeviceProperties2", pNext=found))
        return found

    @property
    def max_bytes(self) -> int:
        """Passing any of these limits is undefined, where running out of memory is only an error."""
        limits = [self.limits.maxStorageBufferRange, self.query("Maintenance3Properties").maxMemoryAllocationSize]
        if self.offers("VK_KHR_maintenance4", VULKAN_1_3):
            limits.append(self.query("Maintenance4Properties").maxBufferSize)
        return int(min(limits)) // 256 * 256

    def open(self) -> tuple[CData, frozenset[str]]:
        """A logical device with one queue, and the features enabled on it."""
        offered = new("PhysicalDeviceFeatures")
        lib.vkGetPhysicalDeviceFeatures(self.handle, offered)
        features = [name for name in CORE_FEATURES if getattr(offered, name)]
        core = new("PhysicalDeviceFeatures", **dict.fromkeys(features, True))
        chain, extensions = NULL, {"VK_KHR_portability_subset", "VK_KHR_shader_float_controls"}
        for structure, extension, version, members in FEATURES:
            if self.offers(extension, version):
                offered = new(f"PhysicalDevice{structure}")
                lib.vkGetPhysicalDeviceFeatures2(self.handle, new("PhysicalDeviceFeatures2", pNext=offered))
                present = [name for name in members.split() if getattr(offered, name)]
                if "vulkanMemoryModel" in present and "vulkanMemoryModelDeviceScope" not in present:
                    continue  # alone, it forbids the scope that GLSL's atomics have
                chain = new(f"PhysicalDevice{structure}", pNext=chain, **dict.fromkeys(present, True))
                features += present
                extensions.add(extension)
        if self.offers("VK_KHR_shader_float_controls", VULKAN_1_2):
            controls = self.query("FloatControlsProperties")
            names = (f"shaderSignedZeroInfNanPreserveFloat{bits}" for bits in (16, 32, 64))
            features += [name for name in names if getattr(controls, name)]
        if {"cooperativeMatrix", *MEMORY_MODEL} <= set(features):
            features += self._matrices(features)
        queue = new("DeviceQueueCreateInfo", queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=[1.0])
        device = create(
            self.handle,
            "Device",
            pNext=chain,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            pEnabledFeatures=core,
            **_enabling(extensions & self.extensions),
        )
        return device, frozenset(features)

    def _matrices(self, features: list[str]) -> list[str]:
        """A feature for each kind of cooperative matrix that multiplies narrow operands into wide sums."""
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query, count = (
            ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(self.instance, name.encode())),
            ffi.new("uint32_t*"),
        )
        check(query(self.handle, count, NULL), "count the cooperative matrices")
        kinds = ffi.new("VkCooperativeMatrixPropertiesKHR[]", [new("CooperativeMatrixPropertiesKHR")[0]] * count[0])
        check(query(self.handle, count, kinds), "list the cooperative matrices")
        found = []
        for dtype, (*types, needed) in MATRIX_TYPES.items():
            narrow, wide = (getattr(lib, f"VK_COMPONENT_TYPE_{kind}_KHR") for kind in types)
            for m in kinds if needed in features else ():
                plain = m.scope == lib.VK_SCOPE_SUBGROUP_KHR and not m.saturatingAccumulation
                if plain and (m.AType, m.BType, m.CType, m.ResultType) == (narrow, narrow, wide, wide):
                    found.append(cooperative_feature(dtype, (m.MSize, m.NSize, m.KSize)))
        return found

    def target(self, features: frozenset[str], arch: str = "") -> Target:
        threads = min(self.limits.maxComputeWorkGroupInvocations, self.limits.maxComputeWorkGroupSize[0], 1024)
        return Target(
            "glsl",
            arch=arch,
            vendor=VENDORS.get(self.properties.vendorID, ""),
            units=self._units(),
            max_threads=threads,
            max_blocks=min(self.limits.maxComputeWorkGroupCount[0], 2**31 - 1),
            shared_bytes=self.limits.maxComputeSharedMemorySize,
            subgroup=self._subgroup(features, threads),
            features=features,
        )

    def _units(self) -> int:
        if self.offers("VK_NV_shader_sm_builtins"):
            return int(self.query("ShaderSMBuiltinsPropertiesNV").shaderSMCount)
        if self.offers("VK_AMD_shader_core_properties2"):
            return int(self.query("ShaderCoreProperties2AMD").activeComputeUnitCount)
        return 32 if self.is_gpu else os.cpu_count() or 1

    def _subgroup(self, features: frozenset[str], threads: int) -> int:
        """Vulkan leaves open which invocations share a sub-group. These vendors take consecutive ones."""
        groups = self.query("SubgroupProperties")
        if not (
            (self.properties.vendorID in VENDORS or self.is_lavapipe)
            and "subgroupSizeControl" in features
            and groups.supportedStages & lib.VK_SHADER_STAGE_COMPUTE_BIT
            and groups.supportedOperations & lib.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        ):
            return 1
        size = int(groups.subgroupSize)
        fixed = self.query("SubgroupSizeControlProperties").minSubgroupSize == size
        return size if fixed or threads <= size * self.requirable_subgroups() else 1

    def requirable_subgroups(self) -> int:
        """How many sub-groups a block may have where it states their size; none where it cannot."""
        control = self.query("SubgroupSizeControlProperties")
        possible = control.requiredSubgroupSizeStages & lib.VK_SHADER_STAGE_COMPUTE_BIT
        return int(control.maxComputeWorkgroupSubgroups) if possible else 0

    def memory_type(self, needs: CData, *wishes: int) -> int:
        """The first type that meets a buffer's needs and has all the flags of the first wish that can be met."""
        for wish in wishes:
            for index in range(self.memory.memoryTypeCount):
                kind = self.memory.memoryTypes[index]
                fits = needs.size <= self.memory.memoryHeaps[kind.heapIndex].size
                if fits and needs.memoryTypeBits >> index & 1 and kind.propertyFlags & wish == wish:
                    return index
        raise DeviceError(f"out of device memory: no heap of {self.description} holds {needs.size:,} bytes")


@cache
def adapters() -> list[Adapter]:
    """The devices that can compute: discrete GPUs, then the others, then CPUs."""
    portability = _extensions(lib.vkEnumerateInstanceExtensionProperties) & {"VK_KHR_portability_enumeration"}
    info = new(
        "InstanceCreateInfo",
        flags=lib.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability else 0,
        pApplicationInfo=new("ApplicationInfo", pEngineName=b"tkc", apiVersion=VULKAN_1_3),
        **_enabling(portability),
    )
    instance = ffi.new("VkInstance*")
    try:
        check(lib.vkCreateInstance(info, NULL, instance), "start")
        handles = _listed("VkPhysicalDevice", lib.vkEnumeratePhysicalDevices, instance[0])
    except DeviceError as error:
        raise DeviceError(f"{error}: install your GPU's Vulkan driver") from None
    found = [adapter for n, handle in enumerate(handles) if (adapter := Adapter(instance[0], handle, n)).usable]
    if not found:
        raise DeviceError("no device offers compute with Vulkan 1.1: install your GPU's Vulkan driver")
    discrete = lib.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
    return sorted(found, key=lambda a: (not a.is_gpu, a.properties.deviceType != discrete, -a.properties.apiVersion))

"""What to assume of a device that is named rather than opened."""

from dataclasses import replace

from tkc.ir.errors import ArgumentError
from tkc.ir.target import Language, Target

KIB = 1024

OPENCL_FEATURES = frozenset(["cl_khr_fp64", "cl_khr_int64_base_atomics", "cl_khr_int64_extended_atomics"])
VULKAN_FEATURES = frozenset(
    """shaderInt64 shaderFloat64 storageBuffer8BitAccess storageBuffer16BitAccess
    shaderBufferInt64Atomics shaderSharedInt64Atomics""".split()
)


def _nvidia(arch: str, units: int, shared_kib: int) -> Target:
    return Target("cuda", "gpu", arch, "nvidia", units, 1024, shared_bytes=shared_kib * KIB, subgroup=32)


def _amd(arches: str, units: int, wave: int) -> list[Target]:
    blocks = 2**22 - 1  # HIP limits a launch to 2^32 threads along an axis
    return [Target("hip", "gpu", arch, "amd", units, 1024, blocks, 64 * KIB, wave) for arch in arches.split()]


_CUDA = [
    _nvidia("sm_70", 80, 96),
    _nvidia("sm_72", 8, 96),
    _nvidia("sm_75", 40, 64),
    _nvidia("sm_80", 108, 163),
    _nvidia("sm_86", 82, 99),
    _nvidia("sm_87", 16, 163),
    _nvidia("sm_89", 128, 99),
    _nvidia("sm_90", 132, 227),
    _nvidia("sm_100", 148, 227),
    _nvidia("sm_103", 148, 227),
    _nvidia("sm_110", 20, 227),
    _nvidia("sm_120", 170, 99),
    _nvidia("sm_121", 48, 99),
]
_HIP = [
    *_amd("gfx908 gfx90a", 104, 64),
    *_amd("gfx942", 304, 64),
    *_amd("gfx1030 gfx1031 gfx1032 gfx1034 gfx1035 gfx1036", 60, 32),
    *_amd("gfx1100 gfx1101 gfx1102", 96, 32),
    *_amd("gfx1103 gfx1150 gfx1151 gfx1152", 16, 32),
    *_amd("gfx1200 gfx1201", 64, 32),
]
_NVIDIA_OPENCL = OPENCL_FEATURES | {"ptx"}

_TARGETS: dict[Language, dict[str, Target]] = {
    "opencl": {
        "gpu": Target("opencl", features=OPENCL_FEATURES),
        "cpu": Target("opencl", "cpu", units=8, max_threads=1, vector_bytes=64, features=OPENCL_FEATURES),
        **{t.arch: replace(t, language="opencl", shared_bytes=48 * KIB, features=_NVIDIA_OPENCL) for t in _CUDA},
    },
    "glsl": {
        "gpu": Target("glsl", max_blocks=65535, features=VULKAN_FEATURES),
        "vulkan1.1": Target("glsl", "gpu", "vulkan1.1", "", 8, 128, 65535, 16 * KIB),
    },
    "cuda": {t.arch: t for t in _CUDA},
    "hip": {t.arch: t for t in _HIP},
}
_DEFAULTS = {"opencl": "gpu", "glsl": "gpu", "cuda": "sm_80", "hip": "gfx1100"}


def target_for(language: str, arch: str | None = None) -> Target:
    """A typical device of that architecture, or of the language's default one."""
    for known, arches in _TARGETS.items():
        if known == language:
            if target := arches.get(arch or _DEFAULTS[known]):
                return target
            raise ArgumentError(f"unknown architecture {arch!r} for {language}: choose from {', '.join(arches)}")
    raise ArgumentError(f"unknown target {language!r}: choose from {', '.join(_TARGETS)}")

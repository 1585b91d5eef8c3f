"""What the scheduler, the lowering and the printer know about a device."""

from dataclasses import dataclass
from typing import Literal

Language = Literal["opencl", "glsl", "hip", "cuda"]


@dataclass(frozen=True)
class Target:
    language: Language
    kind: Literal["cpu", "gpu"] = "gpu"  # `cpu`: blocks of one thread and vector arithmetic; OpenCL only
    arch: str = ""  # `sm_90`, `gfx1100`, `vulkan1.1`, or empty
    vendor: str = ""  # `nvidia`, `amd`, `intel`, `pocl`, or empty
    units: int = 64  # multiprocessors or cores
    max_threads: int = 256  # in a block
    max_blocks: int = 2**31 - 1  # along the first axis of a launch
    shared_bytes: int = 32768  # in a block
    subgroup: int = 1  # consecutive threads that can `shuffle`; 1 where that is not certain
    vector_bytes: int = 16  # the widest load
    features: frozenset[str] = frozenset()  # optional abilities, named by the language's dialect

"""What each kernel of an AMD code object uses, from its ELF note."""

import io
from typing import NamedTuple

import msgpack
from elftools.elf.elffile import ELFFile

AMDGPU_METADATA = 32


class Resources(NamedTuple):
    registers: int  # vector registers of a lane
    spills: int  # vector registers kept in memory
    private_bytes: int  # of a thread's scratch memory, for spills and for arrays that did not become registers
    shared_bytes: int


def resources(binary):
    notes = ELFFile(io.BytesIO(binary)).get_section_by_name(".note").iter_notes()
    (metadata,) = (note["n_descdata"] for note in notes if note["n_type"] == AMDGPU_METADATA)
    keys = ".vgpr_count", ".vgpr_spill_count", ".private_segment_fixed_size", ".group_segment_fixed_size"
    kernels = msgpack.unpackb(metadata)["amdhsa.kernels"]
    return {kernel[".name"]: Resources(*(kernel[key] for key in keys)) for kernel in kernels}

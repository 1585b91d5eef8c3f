"""HIP without an AMD GPU: g++ builds the generated source for the host, and the real hip-python launches it."""

import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

from tkc.ir.errors import DeviceError
from tkc.runtime import hip

HERE = Path(__file__).parent
ARCHITECTURES = ("gfx1100", "gfx1201", "gfx90a", "gfx942")  # the stand-in's devices, in order


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="tkc-hip-shim-")


def build(text, output, *flags):
    """Compiles C++ to a shared library."""
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", f"-I{HERE}", *flags, "-xc++", "-", "-o", str(output)]
    try:
        done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
    except FileNotFoundError:
        raise DeviceError("the HIP shim needs g++") from None
    if done.returncode:
        raise DeviceError(f"g++ could not compile for the HIP shim:\n{done.stderr}")


@cache
def library():
    """The stand-in for libamdhip64, where ROCm would keep it."""
    path = Path(_folder().name, "lib", "libamdhip64.so")
    path.parent.mkdir(exist_ok=True)
    build((HERE / "runtime.cpp").read_text(), path, "-O1")
    return path


def image(text, entries, arch="gfx1100"):
    """What the stand-in takes in place of a code object."""
    handle, path = tempfile.mkstemp(".so", dir=_folder().name)
    os.close(handle)
    exports = "".join(f"SHIM_ENTRY({entry})\n" for entry in entries)
    wave = 64 if arch.startswith("gfx9") else 32
    flags = "-O1", "-w", "-fno-strict-aliasing", "-Wl,-Bsymbolic", f"-DSHIM_WAVE={wave}", f"-D__{arch}__"
    build(f'#include "prelude.h"\n#line 1\n{text}\n{exports}', path, *flags)
    return os.fsencode(path) + b"\0"


class ShimDevice(hip.HipDevice):
    def __init__(self, ordinal, count, name):
        super().__init__(ordinal, count, name)
        self.identity += f" in {_folder().name}"  # an image is of use to this process alone
        self.is_gpu = False

    def compile(self, plan, code):
        return (image(code.units[0], code.entries, self.target.arch),)


@cache
def device(arch="gfx1100"):
    with (
        mock.patch.dict(os.environ, ROCM_PATH=str(library().parents[1])),
        mock.patch.multiple(hip, HipDevice=ShimDevice, DRIVER_FILES=[HERE]),
    ):
        ordinal = ARCHITECTURES.index(arch)
        return hip.find()[ordinal](f"hip:{ordinal}")

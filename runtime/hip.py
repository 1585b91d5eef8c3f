"""AMD GPUs, through hip-python and hiprtc."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tkc.ir.errors import DeviceError
from tkc.ir.plan import Function
from tkc.ir.target import Target

from .device import Device
from .streams import Step, StreamDevice

RENAMED = {  # where HIP's name is not CUDA's
    "MemAlloc": "Malloc",
    "MemFree": "Free",
    "CtxSynchronize": "DeviceSynchronize",
    "EventCreate": "EventCreateWithFlags",
}
DRIVER_FILES = ("/dev/kfd", "/dev/dxg")  # on Linux, and on Linux under Windows
MAX_THREADS_ON_AXIS = 2**32 - 1  # of a whole launch


def find() -> list[Callable[[str], Device]]:
    """Asks the library itself, which is much quicker than importing its bindings."""
    if sys.platform == "linux" and not any(map(os.path.exists, DRIVER_FILES)):
        raise DeviceError("no AMD driver (/dev/kfd): it needs an AMD GPU and ROCm")
    from rocm.bindings.util.paths import get_library_path

    try:
        library = ctypes.CDLL(os.fsdecode(get_library_path("amdhip64")))
    except OSError:
        raise DeviceError("ROCm's libamdhip64 is missing: install ROCm 6 or later, or set ROCM_PATH") from None
    count = ctypes.c_int()
    if library.hipGetDeviceCount(ctypes.byref(count)) or not count.value:
        raise DeviceError("ROCm finds no AMD GPU")
    return [partial(HipDevice, ordinal, count.value) for ordinal in range(count.value)]


class HipDevice(StreamDevice):
    dlpack_type = 10

    def __init__(self, ordinal: int, count: int, name: str) -> None:
        from rocm.bindings import hip

        self.ordinal, self._alone, self._hip = ordinal, count == 1, hip
        self._images: dict[int | bytes, int | bytes] = {}  # of each module, since HIP does not promise to copy it
        properties = self._call("GetDeviceProperties", ordinal)
        arch = properties.gcnArchName.partition(":")[0]  # code built without its options runs under all of them
        target = Target(
            "hip",
            arch=arch,
            vendor="amd",
            units=properties.multiProcessorCount,
            max_threads=properties.maxThreadsPerBlock,
            max_blocks=MAX_THREADS_ON_AXIS // properties.maxThreadsPerBlock,
            shared_bytes=properties.sharedMemPerBlock,
            subgroup=properties.warpSize,
        )
        identity = f"HIP {self._call('RuntimeGetVersion')}"
        super().__init__(name, properties.name, target, identity, properties.totalGlobalMem)

    @contextmanager
    def current(self) -> Iterator[None]:
        previous = self._call("GetDevice")
        self._call("SetDevice", self.ordinal)
        try:
            yield
        finally:
            self._call("SetDevice", previous)

    def call(self, name: str, *arguments: int | bytes) -> int:
        with self.current():
            result = int(self._call(RENAMED.get(name, name), *arguments))
        if name == "ModuleLoadData":
            self._images[result] = arguments[0]
        elif name == "ModuleUnload":
            del self._images[arguments[0]]
        return result

    def elapsed(self, start: int, stop: int) -> float:
        return float(self._call("EventElapsedTime", start, stop)) / 1000

    def entry(self, module: int, name: str, function: Function) -> int:
        return self.call("ModuleGetFunction", module, name.encode())

    def launcher(self, entry: int, function: Function, grid: tuple[int, int], parameters: int, stream: int) -> Step:
        """The default stream is that of the thread's device, so among several devices a launch looks first."""
        launch = partial(
            self._hip.hipModuleLaunchKernel, entry, *grid, 1, function.threads, 1, 1, 0, stream, parameters, None
        )
        if self._alone:
            return lambda: launch()[0]
        return lambda: self._hip.hipGetDevice()[1] != self.ordinal or launch()[0]

    def fail(self, status: object) -> None:
        self._raise("ModuleLaunchKernel", status)

    def _call(self, name: str, *arguments: object) -> Any:
        try:
            status, *results = getattr(self._hip, f"hip{name}")(*arguments)
        except RuntimeError as error:  # the library is too old to have this function
            raise DeviceError(f"hip{name}: {error}") from None
        if status:
            self._raise(name, status)
        return results[0] if results else 0

    def _raise(self, name: str, status: object) -> None:
        self._hip.hipGetLastError()  # clears it, or PyTorch would take it for its own
        reason = self._hip.hipError_t(status).name
        raise DeviceError(f"hip{name} failed: {'out of memory' if reason == 'hipErrorOutOfMemory' else reason}")

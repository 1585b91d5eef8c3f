"""NVIDIA GPUs, through cuda-bindings and NVRTC, in the primary context that PyTorch and CuPy also use."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType

from tkc.ir.errors import DeviceError
from tkc.ir.plan import Function
from tkc.ir.target import Target

from .device import Device
from .streams import Step, StreamDevice


class LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise DeviceError("no NVIDIA driver (libcuda): it needs an NVIDIA GPU and the driver for it") from None


@cache
def _driver() -> ModuleType:
    _library()
    from cuda.bindings import driver

    module: ModuleType = driver
    return module


def _call(name: str, *arguments: object) -> object:
    try:
        status, *results = getattr(_driver(), f"cu{name}")(*arguments)
    except RuntimeError as error:  # the driver is too old to have this function
        raise DeviceError(f"cu{name}: {error}") from None
    if int(status):
        raise DeviceError(f"cu{name} failed: {status.name.removeprefix('CUDA_ERROR_').replace('_', ' ').lower()}")
    return results[0] if results else 0


def _number(name: str, *arguments: object) -> int:
    number: int = int(_call(name, *arguments))  # type: ignore[call-overload]
    return number


def find() -> list[Callable[[str], Device]]:
    _call("Init", 0)
    if not (count := _number("DeviceGetCount")):
        raise DeviceError("the NVIDIA driver finds no GPU")
    return [partial(CudaDevice, ordinal) for ordinal in range(count)]


def _compiler_version(capability: int) -> tuple[int, int]:
    from cuda.bindings import nvrtc

    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:
        raise DeviceError("NVRTC is missing; install tkc with its `cuda` extra: pip install '.[cuda]'") from None
    if capability not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise DeviceError(f"NVRTC {major}.{minor} makes no code for this GPU (sm_{capability}): use opencl or vulkan")
    return major, minor


class CudaDevice(StreamDevice):
    dlpack_type = 2

    def __init__(self, ordinal: int, name: str) -> None:
        self.ordinal = ordinal
        device = _call("DeviceGet", ordinal)

        def attribute(what: str) -> int:
            code = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{what}")
            return _number("DeviceGetAttribute", code, device)

        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        compiler, driver = _compiler_version(capability), _number("DriverGetVersion") // 1000
        if compiler[0] > driver:
            raise DeviceError(f"the driver runs CUDA {driver}, not NVRTC {compiler[0]}'s code: update the driver")
        target = Target(
            "cuda",
            arch=f"sm_{capability}",
            vendor="nvidia",
            units=attribute("MULTIPROCESSOR_COUNT"),
            max_threads=attribute("MAX_THREADS_PER_BLOCK"),
            max_blocks=attribute("MAX_GRID_DIM_X"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            subgroup=32,
            features=frozenset({"ptx"}),
        )
        model = _call("DeviceGetName", 256, device)
        assert isinstance(model, bytes)
        description = model.partition(b"\0")[0].decode(errors="replace")
        super().__init__(name, description, target, f"NVRTC {compiler}", _number("DeviceTotalMem", device))
        self._context = _call("DevicePrimaryCtxRetain", device)

    @contextmanager
    def current(self) -> Iterator[None]:
        if self.ordinal == 0 and not _number("CtxGetCurrent"):
            _call("CtxSetCurrent", self._context)  # what CUDA's runtime would choose too, so it can stay
        _call("CtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("CtxPopCurrent")

    def call(self, name: str, *arguments: int | bytes) -> int:
        with self.current():
            return _number(name, *arguments)

    def elapsed(self, start: int, stop: int) -> float:
        with self.current():
            milliseconds = _call("EventElapsedTime", start, stop)
        assert isinstance(milliseconds, float)
        return milliseconds / 1000

    def entry(self, module: int, name: str, function: Function) -> int:
        entry = self.call("ModuleGetFunction", module, name.encode())
        if dynamic := function.dynamic_shared_bytes(self.target):
            limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call("FuncSetAttribute", entry, limit, dynamic)
        return entry

    def launcher(self, entry: int, function: Function, grid: tuple[int, int], parameters: int, stream: int) -> Step:
        """Calls the library itself, with arguments that need no conversion. In another context the call fails."""
        config = LaunchConfig((*grid, 1), (function.threads, 1, 1), function.dynamic_shared_bytes(self.target), stream)
        pointer = ctypes.c_void_p.from_param
        return partial(_library().cuLaunchKernelEx, ctypes.byref(config), pointer(entry), pointer(parameters), None)

    def map_encoder(self) -> Callable[..., int]:
        return _library().cuTensorMapEncodeTiled

    def record(self, steps: Callable[[int], list[Step]]) -> Step:
        """A graph, whose launches follow each other sooner than a stream's, and cost the host next to nothing."""
        driver = _driver()
        with self.current():
            stream = _number("StreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
            try:
                _call("StreamBeginCapture", stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
                failed = next((status for step in steps(stream) if (status := step())), None)
                graph = _call("StreamEndCapture", stream)
            finally:
                _call("StreamDestroy", stream)
            try:
                if failed:
                    self.fail(failed)
                ready = _number("GraphInstantiate", graph, 0)
            finally:
                _call("GraphDestroy", graph)
        handle = ctypes.c_void_p(ready)
        weakref.finalize(handle, _library().cuGraphExecDestroy, ctypes.c_void_p(ready)).atexit = False
        return partial(_library().cuGraphLaunch, handle, None)

    def fail(self, status: object) -> None:
        raise DeviceError(f"{self}: a launch failed: {_driver().CUresult(status).name}")

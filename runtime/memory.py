"""Arrays on a device, and the pool that their memory comes from."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tkc.ir.errors import ArgumentError, DeviceError
from tkc.ir.types import DTYPES, DType

if TYPE_CHECKING:
    from .device import Device

Handle = int
type HostArray = NDArray[np.generic]
type HostType = np.dtype[np.generic]
Shape = tuple[int, ...]

IDLE_BYTES = 1 << 30  # a pool keeps this much unused memory, or an eighth of the largest tensor if that is more
NUMPY_NAMES = {t: "bool" if t.kind == "bool" else f"{t.kind}{t.bits}" for t in DTYPES.values()}
NUMPY_NAMES[DTYPES["bf16"]] = "bfloat16"
HUGE_PAGE = 1 << 21
_offsets = itertools.cycle(range(0, 16 * 4352, 4352))


@cache
def host_type(dtype: DType) -> HostType:
    if dtype.name == "bf16":
        import ml_dtypes

        bfloat: HostType = np.dtype(ml_dtypes.bfloat16)
        return bfloat
    return np.dtype(NUMPY_NAMES[dtype])


def storable(dtype: object) -> HostType:
    """The NumPy type, in native byte order, for a type of the language or of NumPy."""
    if isinstance(dtype, DType) or (isinstance(dtype, str) and dtype in DTYPES):
        return host_type(DTYPES[str(dtype)])
    try:
        found: HostType = np.dtype(dtype)  # type: ignore[call-overload]
    except TypeError:
        raise ArgumentError(f"{dtype!r} is not a type") from None
    if found.name not in NUMPY_NAMES.values():
        raise ArgumentError(f"a device array cannot hold {found}")
    return found if found.isnative else found.newbyteorder("=")


def dense(array: HostArray) -> HostArray:
    """The array itself if it is contiguous, aligned and in native byte order, or else such a copy."""
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def raw(array: HostArray) -> HostArray:
    """The bytes of a dense array."""
    return array.reshape(-1).view(np.uint8)


def address(array: HostArray) -> int:
    pointer: int = array.__array_interface__["data"][0]
    return pointer


class _Borrowed:
    def __init__(self, owner: object, interface: dict[str, object]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def view(owner: object, start: int, shape: Shape, dtype: HostType, strides: Shape | None = None) -> HostArray:
    """The memory at an address as a NumPy array, which keeps `owner` alive."""
    if 0 in shape:
        return np.empty(shape, dtype)
    plain = "<u2" if dtype.kind == "V" else dtype.str  # NumPy cannot spell bf16
    interface = {"version": 3, "data": (start, False), "shape": shape, "typestr": plain, "strides": strides}
    array: HostArray = np.asarray(_Borrowed(owner, interface))
    return array.view(dtype) if dtype.kind == "V" else array


def host_block(nbytes: int) -> HostArray:
    """Aligned bytes. A large block lies in huge pages, which NumPy asks for, at an offset that varies.

    Blocks that all began a page would compete for the same cache sets.
    """
    alignment, offset = (HUGE_PAGE, next(_offsets)) if nbytes >= HUGE_PAGE else (128, 0)
    try:
        block = np.empty(-(-(nbytes + offset) // alignment) * alignment + alignment, np.uint8)
    except MemoryError:
        raise DeviceError(f"out of memory: cannot allocate {nbytes:,} bytes") from None
    return block[-address(block) % alignment + offset :][:nbytes]


class Layout:
    """A device, shape and type. There is one object for each, so a call checks an argument by identity."""

    __slots__ = ("__weakref__", "capacity", "device", "dtype", "nbytes", "shape", "shelf")

    def __init__(self, device: Device, shape: Shape, dtype: HostType) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        if self.nbytes > device.max_bytes:
            limit = f"{device.max_bytes:,} bytes" + (f" ({device.max_bytes_name})" if device.max_bytes_name else "")
            raise DeviceError(f"{device} holds at most {limit} in one tensor, not {self.nbytes:,}")
        step = max(256, 1 << self.nbytes.bit_length() >> 4)  # eight sizes to an octave
        self.capacity = -(-max(self.nbytes, 1) // step) * step
        if self.capacity > device.max_bytes:
            self.capacity = -(-self.nbytes // 256) * 256
        self.shelf = device.pool.shelves.setdefault(self.capacity, [])


class Pool:
    """Keeps the memory of dead arrays for new ones. Work runs in order, so it is reused without a wait."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.shelves: dict[int, list[Handle]] = {}  # unused buffers by capacity, the latest to have grown last
        self.returned: list[Array] = []  # dead, but another library's stream may still be using them
        self.idle_bytes = max(IDLE_BYTES, device.max_bytes // 8)
        self.held = 0  # bytes, used or not
        self._layouts: weakref.WeakValueDictionary[tuple[Shape, HostType], Layout] = weakref.WeakValueDictionary()

    def layout(self, shape: int | Sequence[int], dtype: HostType) -> Layout:
        extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if any(extent < 0 for extent in extents):
            raise ArgumentError(f"the shape {extents} has a negative extent")
        with self.device.lock:
            if (layout := self._layouts.get((extents, dtype))) is None:
                layout = self._layouts[extents, dtype] = Layout(self.device, extents, dtype)
        return layout

    def grow(self, capacity: int) -> Handle:
        with self.device.lock:
            if count := len(self.returned):
                self.device.wait()
                del self.returned[:count]
                with suppress(IndexError):
                    return self.shelves[capacity].pop()
            self.trim()
            try:
                handle = self.device.allocate(capacity)
            except DeviceError:
                self.trim(keep=0)
                handle = self.device.allocate(capacity)
            self.held += capacity
            self.shelves[capacity] = self.shelves.pop(capacity)
        return handle

    def trim(self, keep: int | None = None) -> None:
        """Gives unused memory back to the driver, the oldest sizes first, until `keep` bytes of it remain."""
        keep = self.idle_bytes if keep is None else keep
        if self.held <= keep:
            return
        with self.device.lock:
            shelves = list(self.shelves.items())
            idle = sum(capacity * len(shelf) for capacity, shelf in shelves)
            for capacity, shelf in shelves:
                while idle > keep:
                    try:
                        handle = shelf.pop()
                    except IndexError:
                        break
                    self.device.wait()
                    self.device.free(handle)
                    idle -= capacity
                    self.held -= capacity


class Array:
    """A dense row-major tensor on a device. `Device.array`, `Device.empty` and kernels make them."""

    __slots__ = ("__weakref__", "handle", "layout")
    layout: Layout
    handle: Handle

    def __init__(self, layout: Layout) -> None:
        try:
            self.handle = layout.shelf.pop()
        except IndexError:
            self.handle = layout.device.pool.grow(layout.capacity)
        self.layout = layout

    def __del__(self) -> None:
        try:
            self.layout.shelf.append(self.handle)
        except AttributeError:  # the allocation failed
            return

    @property
    def device(self) -> Device:
        return self.layout.device

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> HostType:
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def write(self, data: HostArray) -> None:
        """Replaces the contents by those of a NumPy array of the same shape and type."""
        data = dense(data)
        if data.shape != self.shape or data.dtype != self.dtype:
            raise ArgumentError(f"cannot write {data.dtype}{list(data.shape)} to {self}")
        if self.nbytes:
            with self.device.lock:
                self.device.write(self.handle, raw(data))

    def numpy(self) -> HostArray:
        """Waits for the device and returns a copy of the contents."""
        data = np.empty(self.shape, self.dtype)
        with self.device.lock:
            self.device.synchronize()
            if self.nbytes:
                self.device.read(self.handle, raw(data))
        return data

    def __array__(self, dtype: HostType | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("reading a device array makes a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        from .dlpack import place

        return place(self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        from .dlpack import export

        return export(self, stream, max_version, dl_device, copy)

    def __reduce__(self) -> tuple[Callable[[HostArray], Array], tuple[HostArray]]:
        return self.device.array, (self.numpy(),)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device.name}>"

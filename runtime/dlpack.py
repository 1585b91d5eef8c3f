"""DLPack capsules, read and made."""

import ctypes
from typing import NamedTuple

import numpy as np

from tkc.ir.errors import ArgumentError
from tkc.ir.types import DTYPES

from .device import Device
from .memory import Array, HostType, Shape, host_type, view
from .streams import StreamDevice

Place = tuple[int, int]  # the kind of memory and the device's number
CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST = 1, 2, 3, 10, 11
HOST: Place = (CPU, 0)
BACKENDS = {CUDA: "cuda", ROCM: "hip"}
BFLOAT = 4
TYPES = {
    (BFLOAT if t.name == "bf16" else {"int": 0, "uint": 1, "float": 2, "bool": 6}[t.kind], t.bits): t
    for t in DTYPES.values()
}


class _Tensor(ctypes.Structure):
    """`DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor(capsule: object) -> _Tensor:
    name = _capsule_name(capsule)
    return _Tensor.from_address(_capsule_pointer(capsule, name) + (32 if name == b"dltensor_versioned" else 0))


class Memory(NamedTuple):
    """What a capsule describes. It is valid while `owner` lives."""

    owner: object
    place: Place
    address: int
    shape: Shape
    strides: Shape | None  # in bytes
    dtype: HostType


def unpack(capsule: object) -> Memory:
    """Leaves the capsule unconsumed, so that it frees the tensor when it dies."""
    tensor = _tensor(capsule)
    if tensor.lanes != 1 or (dtype := TYPES.get((tensor.code, tensor.bits))) is None:
        raise ArgumentError("its element type is none of the language's")
    place = HOST if tensor.device_type in (CPU, CUDA_HOST, ROCM_HOST) else (tensor.device_type, tensor.device_id)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    steps = tensor.strides[: tensor.ndim] if tensor.strides else ()
    strides = tuple(ctypes.c_int64(n * dtype.bytes).value for n in steps) or None  # CuPy's negative ones wrap
    return Memory(capsule, place, tensor.data + tensor.byte_offset, shape, strides, host_type(dtype))


def place(device: Device) -> Place:
    """Arrays that other libraries cannot reach are offered to them as copies on the host."""
    return (device.dlpack_type, device.ordinal) if isinstance(device, StreamDevice) else HOST


class _Loan:
    """An array in use on another stream, whose memory must not be reused before a wait."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __del__(self) -> None:
        self.array.device.pool.returned.append(self.array)


def export(
    array: Array, stream: int | None, max_version: tuple[int, int] | None, wanted: Place | None, copy: bool | None
) -> object:
    """NumPy makes the capsule, with a deleter written in C, and never reads the memory. Then it is corrected."""
    device = array.device
    where = place(device) if wanted is None else (int(wanted[0]), int(wanted[1]))
    if where not in (place(device), HOST):
        raise BufferError(f"{array} cannot be exported to the DLPack device {where}")
    if where == HOST and not device.host_memory:
        if copy is False:
            raise BufferError(f"{array} cannot reach the host without a copy")
        data = array.numpy()
    else:
        array = device.array(array) if copy else array
        if where == HOST or device.flags:
            device.synchronize()
        elif isinstance(device, StreamDevice) and stream and stream > 1:  # 0 and 1 are the default stream
            device.order(0, stream)
        owner = array if where == HOST or stream in (None, 0, 1) else _Loan(array)
        data = view(owner, array.handle, array.shape, array.dtype)
    bfloat = data.dtype.kind == "V"
    plain = data.view(np.dtype(np.uint16 if bfloat else data.dtype.str))
    capsule = plain.__dlpack__(max_version=max_version)
    tensor = _tensor(capsule)
    tensor.device_type, tensor.device_id = where
    if bfloat:
        tensor.code = BFLOAT
    if where != HOST:
        tensor.data = array.handle
    return capsule


class OnHost:
    """Offers an array to a library that cannot reach its device."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __dlpack_device__(self) -> Place:
        return HOST

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: object) -> object:
        return export(self.array, None, max_version, HOST, None)

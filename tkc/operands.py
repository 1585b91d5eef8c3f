"""The tensors that a call is given: NumPy's, tkc's own, and other libraries' through DLPack."""

from __future__ import annotations

import math
import sys
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from .ir.errors import ArgumentError
from .runtime import dlpack
from .runtime.dlpack import HOST, Place
from .runtime.memory import Array, HostArray, HostType, Shape, address, view

Tensor = Any  # of a library that may not be installed


class Operand(NamedTuple):
    value: Tensor  # as it was given
    shape: Shape
    dtype: HostType  # in native byte order
    host: HostArray | None = None  # its memory, if that is the host's
    memory: dlpack.Memory | None = None  # if it is another library's
    library: Library | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def address(self) -> int:
        return self.memory.address if self.memory else self.value.handle if self.host is None else address(self.host)

    def span(self) -> tuple[int, int]:
        """The addresses from its first byte to just after its last."""
        strides = self.host.strides if self.host is not None else self.memory and self.memory.strides
        start = self.address
        if not strides or not self.nbytes:
            return start, start + self.nbytes
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, strides)]
        return start + sum(r for r in reaches if r < 0), start + sum(r for r in reaches if r > 0) + self.dtype.itemsize

    def is_dense(self) -> bool:
        """Of another library's tensor on a device."""
        assert self.memory
        layout = view(None, self.address, self.shape, self.dtype, self.memory.strides)  # never read
        return layout.flags.c_contiguous and self.address % 16 == 0


def operand(value: object) -> Operand:
    if isinstance(value, np.ndarray | np.generic):
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
            raise ArgumentError("it is a masked array, whose mask would be ignored")
        dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder("=")
        return Operand(value, value.shape, dtype, np.asarray(value))
    if isinstance(value, Array):
        return Operand(value, value.shape, value.dtype)
    if not hasattr(value, "__dlpack__"):
        raise ArgumentError(f"it must be an array, not {type(value).__name__}")
    library = library_of(value)
    try:
        memory = dlpack.unpack(library.capsule(value))
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(str(error)) from error
    host = (
        view(memory.owner, memory.address, memory.shape, memory.dtype, memory.strides) if memory.place == HOST else None
    )
    return Operand(value, memory.shape, memory.dtype, host, memory, library)


def _offer(array: Array, like: Tensor) -> object:
    return array if tuple(like.__dlpack_device__()) == dlpack.place(array.device) else dlpack.OnHost(array)


class Library:
    """What DLPack leaves to each library. This base is for those that tkc knows nothing else about."""

    mutable = False
    streams = False  # it allocates, copies and frees in the order of a stream that tkc can join

    def __init__(self, module: Any) -> None:
        self.module = module

    def capsule(self, tensor: Tensor) -> object:
        """The tensor, ready for work on `stream`."""
        return tensor.__dlpack__()

    def stream(self, place: Place) -> int:
        return 0

    def is_capturing(self, place: Place) -> bool:
        """Whether work is being recorded into a graph, so that nothing may wait for it."""
        return False

    def wrap(self, array: Array, like: Tensor) -> Tensor:
        """One of the library's arrays, with the contents of `array` and on the device of `like`."""
        return self.module.from_dlpack(_offer(array, like)) if hasattr(self.module, "from_dlpack") else array

    def empty(self, shape: Shape, dtype: HostType, like: Tensor) -> Tensor:
        raise NotImplementedError

    def copy(self, tensor: Tensor) -> Tensor:
        """A dense copy."""
        raise ArgumentError("it must be contiguous and start on a multiple of 16 bytes")

    def to_host(self, tensor: Tensor) -> Tensor:
        return np.asarray(tensor)

    def changed(self, tensor: Tensor) -> None:
        """Called after a kernel has written to it."""


class Torch(Library):
    mutable = streams = True

    def capsule(self, tensor: Tensor) -> object:
        if tensor.requires_grad and self.module.is_grad_enabled():
            raise ArgumentError("it requires a gradient, which a plain call would lose: use tkc.torch_op or detach()")
        if tensor.is_neg() or tensor.layout is not self.module.strided:
            raise ArgumentError("it is not stored as plain values: use resolve_neg() or to_dense()")
        return self.module.utils.dlpack.to_dlpack(tensor)

    def stream(self, place: Place) -> int:
        stream: int = self.module._C._cuda_getCurrentRawStream(place[1])
        return stream

    def is_capturing(self, place: Place) -> bool:
        return bool(self.module.cuda.is_current_stream_capturing())

    def wrap(self, array: Array, like: Tensor) -> Tensor:
        return self.module.from_dlpack(_offer(array, like)).to(like.device)

    def element_type(self, dtype: HostType) -> object:
        return getattr(self.module, dtype.name)

    def empty(self, shape: Shape, dtype: HostType, like: Tensor) -> Tensor:
        return self.module.empty(shape, dtype=self.element_type(dtype), device=like.device)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=self.module.contiguous_format)

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def changed(self, tensor: Tensor) -> None:
        self.module.autograd.graph.increment_version(tensor)


class CuPy(Library):
    mutable = streams = True

    def capsule(self, tensor: Tensor) -> object:
        with tensor.device:
            return tensor.__dlpack__(stream=-1)

    def stream(self, place: Place) -> int:
        return int(self.module.cuda.get_current_stream(place[1]).ptr)

    def is_capturing(self, place: Place) -> bool:
        return bool(self.module.cuda.get_current_stream(place[1]).is_capturing())

    def wrap(self, array: Array, like: Tensor) -> Tensor:
        with like.device:
            return self.module.asarray(array.numpy())

    def empty(self, shape: Shape, dtype: HostType, like: Tensor) -> Tensor:
        with like.device:
            return self.module.empty(shape, dtype)

    def copy(self, tensor: Tensor) -> Tensor:
        with tensor.device:
            return tensor.copy(order="C")

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor.get()


class Jax(Library):
    def capsule(self, tensor: Tensor) -> object:
        return tensor.block_until_ready().__dlpack__()

    def wrap(self, array: Array, like: Tensor) -> Tensor:
        if array.dtype.itemsize == 8 and not self.module.config.jax_enable_x64:
            raise ArgumentError(f"JAX would narrow a {array.dtype} result: set jax_enable_x64")
        return self.module.device_put(self.module.dlpack.from_dlpack(_offer(array, like)), like.device)


LIBRARIES: dict[str, type[Library]] = {"torch": Torch, "cupy": CuPy, "jax": Jax, "jaxlib": Jax}
_by_type: dict[type, Library] = {}


def library_of(tensor: Tensor) -> Library:
    if (kind := type(tensor)) not in _by_type:
        packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
        package = next(filter(LIBRARIES.__contains__, packages), packages[0])
        _by_type[kind] = LIBRARIES.get(package, Library)(import_module(package.replace("jaxlib", "jax")))
    return _by_type[kind]

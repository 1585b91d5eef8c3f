"""The abstract device. A back end supplies the methods marked abstract, and may improve on the defaults.

A device has one queue, on which work runs in the order given. Callers hold `lock` around every method of a
back end except `compile`. A failure is a `DeviceError`, and no size or grid that reaches a back end is zero.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tkc.ir.errors import BoundsError
from tkc.ir.nodes import Number
from tkc.ir.plan import Function, Plan, Source
from tkc.ir.target import Target

from .memory import Array, Handle, HostArray, HostType, Pool, dense, storable

Binary = tuple[bytes, ...]


class Slot(NamedTuple):
    """A scalar that differs from call to call: its position among a batch's arguments."""

    position: int


class Dispatch(NamedTuple):
    """A launch of `plan.functions[function]`."""

    function: int
    grid: tuple[int, int]  # in blocks
    buffers: tuple[int, ...]  # positions among the batch's arguments, which are also the GLSL bindings
    scalars: tuple[Number | Slot, ...]  # each fits its code in `scalar_format`
    shapes: tuple[tuple[int, ...], ...] = ()  # of the tensor of each of the function's `maps`


class Clear(NamedTuple):
    """Zeroes the start of a buffer. Rounding `nbytes` up to 4 stays inside memory from `allocate`."""

    buffer: int
    nbytes: int


Command = Dispatch | Clear

# Enqueues its commands, each after the one before, and does not wait. Its arguments are the handles of the
# plan's tensor parameters, scratch and error flag, in that order, and then the scalars that a `Slot` can name.
Batch = Callable[..., None]


def scalar_format(function: Function) -> str:
    """The `struct` code of each scalar as the function takes it."""
    codes = {"bool": "i", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f", "f64": "d"}
    return "".join(codes[scalar.dtype.widened.name] for scalar in function.scalars)


class Program(ABC):
    """The functions of a plan, loaded on a device."""

    @abstractmethod
    def prepare(self, commands: Sequence[Command]) -> Batch:
        """Does all that can be done before the arguments are known. The batch may be called once or many times."""


class Device(ABC):
    """A place where kernels run and arrays live."""

    host_memory = False  # handles are addresses in this process
    max_bytes_name = ""  # what the driver calls `max_bytes`, for messages

    def __init__(self, name: str, description: str, target: Target, identity: str, max_bytes: int) -> None:
        self.name = name  # what `tkc.device` takes, such as `opencl:0`
        self.description = description  # the hardware, for people
        self.target = target
        self.identity = identity  # all else that a binary depends on: versions of the driver and its compiler
        self.max_bytes = max_bytes  # of one buffer
        self.is_gpu = target.kind == "gpu"  # false where a CPU only acts as one
        self.lock = threading.RLock()
        self.pool = Pool(self)
        self.flags: dict[Array, tuple[str, ...]] = {}  # error flags to read at the next wait, with their meanings

    @abstractmethod
    def compile(self, plan: Plan, code: Source) -> Binary:
        """Builds what `load` takes, in this process or a later one. Several threads may call it at once."""

    @abstractmethod
    def load(self, plan: Plan, code: Source, binary: Binary) -> Program:
        """The plan's functions may come without their bodies. Refuses features that the device lacks."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Handle:
        """A multiple of 256 bytes, with any contents. The handle is any number that names no other live buffer."""

    @abstractmethod
    def free(self, handle: Handle) -> None:
        """Called only while the queue is empty."""

    @abstractmethod
    def write(self, handle: Handle, data: HostArray) -> None:
        """Copies a flat array of bytes to the start of a buffer. `data` may change as soon as this returns."""

    @abstractmethod
    def read(self, handle: Handle, data: HostArray) -> None:
        """Waits for earlier work, then fills a flat array of bytes from the start of a buffer."""

    @abstractmethod
    def wait(self) -> None:
        """Returns once the queue is empty."""

    def copy(self, destination: Handle, source: Handle, nbytes: int) -> None:
        """Enqueues a copy from one buffer to another."""
        data = np.empty(nbytes, np.uint8)
        self.read(source, data)
        self.write(destination, data)

    def borrow(self, spans: Mapping[int, int]) -> AbstractContextManager[None]:
        """With `host_memory`: makes the caller's addresses valid handles for a while, given the bytes at each."""
        return nullcontext()

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on what `work` enqueues."""
        with self.lock:
            self.wait()
            start = time.perf_counter()
            work()
            self.wait()
            return time.perf_counter() - start

    def synchronize(self) -> None:
        """Waits for all calls so far, and raises `BoundsError` if one of them met a bad index."""
        with self.lock:
            self.wait()
            self.pool.trim()
            messages = []
            while self.flags:
                flag, faults = self.flags.popitem()
                if fault := self.integer(flag.handle, flag.dtype):
                    self.write(flag.handle, np.zeros(flag.nbytes, np.uint8))
                    messages.append(faults[fault - 1])
            if messages:
                raise BoundsError(messages[-1])

    def integer(self, handle: Handle, dtype: HostType) -> int:
        """Waits for the one integer in a buffer."""
        data = np.empty(dtype.itemsize, np.uint8)
        self.read(handle, data)
        return int(data.view(dtype)[0])

    def empty(self, shape: int | Sequence[int], dtype: object = "f32") -> Array:
        """An array with any contents. The type is NumPy's or a name such as `bf16`."""
        return Array(self.pool.layout(shape, storable(dtype)))

    def array(self, data: ArrayLike | Array) -> Array:
        """A copy of `data` on this device."""
        if isinstance(data, Array) and data.device is self:
            copy = Array(data.layout)
            with self.lock:
                if data.nbytes:
                    self.copy(copy.handle, data.handle, data.nbytes)
            return copy
        host = dense(np.asarray(data))
        array = self.empty(host.shape, host.dtype)
        array.write(host)
        return array

    def __repr__(self) -> str:
        return f"{self.name} ({self.description})"

    def __reduce__(self) -> tuple[Callable[[str], Device], tuple[str]]:
        from .registry import device

        return device, (self.name,)

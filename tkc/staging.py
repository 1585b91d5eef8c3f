"""The general way to run a call: it brings every tensor within the device's reach, copying only where it must."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np

from .ir.errors import ArgumentError
from .ir.nodes import Number
from .operands import Operand, Tensor, operand
from .runtime import dlpack
from .runtime.device import Device
from .runtime.memory import Array, Handle, HostArray, Layout, address, dense, raw, view
from .runtime.runner import Run
from .runtime.streams import StreamDevice
from .signature import Signature

_captured: set[Array] = set()  # error flags that a graph may write at any time


def _overlap(a: Operand, b: Operand) -> bool:
    """Exact on the host. Elsewhere, tensors that only interleave may count as overlapping."""
    if isinstance(a.value, Array) and isinstance(b.value, Array):
        return a.value is b.value and a.nbytes > 0
    if a.host is not None and b.host is not None:
        return bool(np.may_share_memory(a.host, b.host))
    (a_start, a_stop), (b_start, b_stop) = a.span(), b.span()
    return _space(a) == _space(b) and max(a_start, b_start) < min(a_stop, b_stop)


def _space(tensor: Operand) -> object:
    """What the tensor's address is an address in."""
    if tensor.host is not None:
        return dlpack.HOST
    if tensor.memory:
        return tensor.memory.place
    device = tensor.value.device
    return dlpack.place(device) if device.host_memory or isinstance(device, StreamDevice) else device


def aliased(signature: Signature, tensors: Mapping[str, Operand]) -> set[str]:
    """The inputs that the call would overwrite. Refuses storage that cannot be written."""
    inputs = set()
    for name in filter(signature.written.__contains__, tensors):
        output = tensors[name]
        if (output.library and not output.library.mutable) or isinstance(output.value, np.generic):
            raise signature.error(f"{name} is written, but a {type(output.value).__name__} cannot be changed")
        if output.host is not None and not output.host.flags.writeable:
            raise signature.error(f"{name} is written, but the array is read-only")
        for other, tensor in tensors.items():
            if other == name or not _overlap(output, tensor):
                continue
            if other not in signature.written:
                inputs.add(other)
            elif np.shares_memory(_outline(output), _outline(tensor)):
                raise signature.error(f"{name} and {other} are both written, so they must not overlap")
    return inputs


def _outline(tensor: Operand) -> HostArray:
    """An array that has the tensor's addresses, and must not be read."""
    if tensor.host is not None:
        return tensor.host
    return view(None, tensor.address, tensor.shape, tensor.dtype, tensor.memory and tensor.memory.strides)


class Staging:
    """One call. Its results are of the kind of `model`: a device array, another library's, or else NumPy's."""

    def __init__(self, device: Device, tensors: Iterable[Operand]) -> None:
        self.device = device
        self.model = max(
            tensors, key=lambda t: (isinstance(t.value, Array), t.host is None, bool(t.library)), default=None
        )
        self.library = self.model and self.model.library
        self.joins = bool(self.library and self.library.streams and self.model and self._reaches(self.model))
        self.waits = not (self.joins or (self.model and isinstance(self.model.value, Array)))
        self.streams: set[int] = set()  # on which the tensors are used
        self.borrowed: dict[int, int] = {}
        self.kept: list[object] = []  # until the work is enqueued
        self.afterwards: list[Callable[[], object]] = []

    def _reaches(self, tensor: Operand) -> bool:
        return tensor.host is None and tensor.memory is not None and tensor.memory.place == dlpack.place(self.device)

    def given(self, tensor: Operand, reads: bool, writes: bool, copy: bool) -> Handle:
        if writes and tensor.library:
            self.afterwards.append(partial(tensor.library.changed, tensor.value))
        if isinstance(tensor.value, Array):
            return self._keep(self.device.array(tensor.value) if copy else tensor.value)
        if tensor.host is not None:
            return self._from_host(tensor.host, reads, writes, copy)
        library, value = tensor.library, tensor.value
        assert library and tensor.memory
        if not self._reaches(tensor):
            array = self.device.array(np.asarray(operand(library.to_host(value)).host))
            if writes:
                self.waits = True
                self.afterwards.append(lambda: value.__setitem__(..., library.wrap(array, value)))
            return self._keep(array)
        self.streams.add(library.stream(tensor.memory.place))
        self.waits |= not library.streams  # it might free the tensor while the kernel runs
        if copy or not tensor.is_dense():
            tensor = operand(library.copy(value))
            if writes:
                self.afterwards.append(partial(value.__setitem__, ..., tensor.value))
        self.kept.append(tensor)
        return tensor.address

    def _from_host(self, host: HostArray, reads: bool, writes: bool, copy: bool) -> Handle:
        data = dense(host) if reads or self.device.host_memory else host
        if self.device.host_memory and data.size:
            data = data.copy() if copy and data is host else data
            start = address(data)
            self.borrowed[start] = max(data.nbytes, self.borrowed.get(start, 0))
            self.kept.append(data)
            self.waits = True
            if writes and data is not host:
                self.afterwards.append(partial(np.copyto, host, data))
            return start
        array = self.device.array(data) if reads else self.device.empty(host.shape, host.dtype)
        if writes:
            self.waits = True
            self.afterwards.append(partial(self._download, array, host))
        return self._keep(array)

    def _download(self, array: Array, host: HostArray) -> None:
        if host.size and host.flags.c_contiguous and host.dtype.isnative:
            with self.device.lock:
                self.device.read(array.handle, raw(host))
        else:
            np.copyto(host, array.numpy())

    def _keep(self, array: Array) -> Handle:
        self.streams.add(0)
        self.kept.append(array)
        return array.handle

    def fresh(self, layout: Layout) -> tuple[Handle, Tensor]:
        """New storage, from the caller's library if the call runs on its stream."""
        if self.joins and self.library and self.model:
            made = operand(self.library.empty(layout.shape, layout.dtype, self.model.value))
            self.kept.append(made)
            return made.address, made.value
        array = Array(layout)
        return self._keep(array), array

    def run(self, run: Run, handles: list[Handle], scalars: Iterable[Number]) -> None:
        device = self.device
        handles = [*handles, *(self.fresh(layout)[0] for layout in run.scratch)]
        if run.flag:
            handles.append(run.flag.handle)
        with device.lock, ExitStack() as stack:
            if self.borrowed:
                stack.enter_context(device.borrow(self.borrowed))
            if isinstance(device, StreamDevice) and self.streams - {0}:
                stream = max(self.streams)
                stack.enter_context(device.using(stream))
                for other in self.streams:
                    device.order(other, stream)
                    stack.callback(device.order, stream, other)
            try:
                run.batch(*handles, *scalars)
                if run.flag:
                    device.flags[run.flag] = run.faults
                    if self.joins and self.library and self.library.is_capturing(dlpack.place(device)):
                        _captured.add(run.flag)
                    elif self.joins:  # the library's own waits would never look at the flag
                        self.waits = True
                if self.waits:
                    device.synchronize()
            except BaseException:
                if self.borrowed:
                    device.wait()
                raise
        for action in self.afterwards:
            action()

    def result(self, made: Tensor) -> Tensor:
        """What the caller gets for storage from `fresh`."""
        if self.joins or (self.model and isinstance(self.model.value, Array)):
            return made
        if self.library and self.model:
            return self.library.wrap(made, self.model.value)
        return view(made, made.handle, made.shape, made.dtype) if self.device.host_memory else made.numpy()


def execute(
    signature: Signature,
    device: Device,
    run: Run,
    tensors: Mapping[str, Operand],
    layouts: Mapping[str, Layout],
    scalars: Iterable[Number],
) -> Tensor:
    staging, copied = Staging(device, tensors.values()), aliased(signature, tensors)
    handles, made = [], {}
    for name in signature.tensors:
        if name in tensors:
            reads, writes = name not in signature.results, name in signature.written
            try:
                handles.append(staging.given(tensors[name], reads, writes, name in copied))
            except ArgumentError as error:
                raise signature.error(f"cannot take {name}: {error}") from None
        else:
            handle, made[name] = staging.fresh(layouts[name])
            handles.append(handle)
    staging.run(run, handles, scalars)
    results = [staging.result(made[name]) if name in made else tensors[name].value for name in signature.results]
    return tuple(results) if len(results) > 1 else results[0] if results else None

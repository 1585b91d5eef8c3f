"""What CUDA and HIP have in common: buffers are addresses, code comes in modules, and work goes to a stream."""

from __future__ import annotations

import ctypes
import struct
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

from tkc.ir.plan import Function, Plan, Source, TensorMap

from .device import Batch, Binary, Clear, Command, Device, Dispatch, Program, Slot, scalar_format
from .memory import Handle, HostArray, Shape
from .tensor_maps import EncodedMap

Step = Callable[[], object]  # a driver call with its arguments bound, which gives a false value if it succeeds
WORTH_RECORDING = 4  # commands
RECORDINGS = 16  # of one batch


class StreamDevice(Device):
    """A back end supplies the abstract methods here.

    The driver's objects are passed around as integers. Work goes to `stream`, which is the legacy default
    stream except inside `using`.
    """

    stream = 0
    dlpack_type: int  # DLPack's code for the kind of memory
    ordinal: int  # the driver's number for the device

    @abstractmethod
    def call(self, name: str, *arguments: int | bytes) -> int:
        """Calls the driver with this device current, and gives what it returns besides the status, or 0.

        The names are CUDA's without the `cu`, and so is the order of the arguments: MemAlloc, MemFree,
        MemcpyHtoDAsync, MemcpyDtoHAsync, MemcpyDtoDAsync, MemsetD8Async, StreamSynchronize, StreamWaitEvent,
        CtxSynchronize, ModuleLoadData, ModuleUnload, EventCreate, EventRecord and EventDestroy.
        """

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Makes this the thread's device for a while."""

    @abstractmethod
    def elapsed(self, start: int, stop: int) -> float:
        """The seconds between two events that have happened."""

    @abstractmethod
    def entry(self, module: int, name: str, function: Function) -> int:
        """Looks up a function in a module, and makes it ready to launch."""

    @abstractmethod
    def launcher(self, entry: int, function: Function, grid: tuple[int, int], parameters: int, stream: int) -> Step:
        """A launch whose arguments are found through the array of pointers at `parameters`.

        A step that gives a true value is tried once more inside `current`, and then passed to `fail`.
        """

    @abstractmethod
    def fail(self, status: object) -> None:
        """Raises the `DeviceError` for what a step gave."""

    def record(self, steps: Callable[[int], list[Step]]) -> Step | None:
        """One step on the default stream that repeats others as they are now, if the back end can make it."""
        return None

    def map_encoder(self) -> Callable[..., int]:
        """The library's `cuTensorMapEncodeTiled`, on a device whose functions can take tensor maps."""
        raise NotImplementedError

    @cached_property
    def retired(self) -> list[int]:
        """Modules to unload once their last launches have run."""
        return []

    def compile(self, plan: Plan, code: Source) -> Binary:
        from .compilers import compile_binary

        return (compile_binary(self.target.language, code.units[0], code.options, self.target.arch),)

    def load(self, plan: Plan, code: Source, binary: Binary) -> Program:
        return StreamProgram(self, plan, code, binary)

    def allocate(self, nbytes: int) -> Handle:
        return self.call("MemAlloc", nbytes)

    def free(self, handle: Handle) -> None:
        self.call("MemFree", handle)

    def write(self, handle: Handle, data: HostArray) -> None:
        self.call("MemcpyHtoDAsync", handle, data.ctypes.data, data.nbytes, self.stream)
        self.call("StreamSynchronize", self.stream)

    def read(self, handle: Handle, data: HostArray) -> None:
        self.call("MemcpyDtoHAsync", data.ctypes.data, handle, data.nbytes, self.stream)
        self.call("StreamSynchronize", self.stream)

    def copy(self, destination: Handle, source: Handle, nbytes: int) -> None:
        self.call("MemcpyDtoDAsync", destination, source, nbytes, self.stream)

    def wait(self) -> None:
        retired = len(self.retired)
        self.call("CtxSynchronize")
        for _ in range(retired):
            self.call("ModuleUnload", self.retired.pop(0))

    def time(self, work: Callable[[], object]) -> float:
        with self.lock, self._event() as start, self._event() as stop:
            self.call("EventRecord", start, self.stream)
            work()
            self.call("EventRecord", stop, self.stream)
            self.wait()
            return self.elapsed(start, stop)

    def order(self, first: int, then: int) -> None:
        """Makes later work on the stream `then` wait for the work so far on the stream `first`."""
        if first != then:
            with self.lock, self._event() as event:
                self.call("EventRecord", event, first)
                self.call("StreamWaitEvent", then, event, 0)

    @contextmanager
    def using(self, stream: int) -> Iterator[None]:
        with self.lock:
            previous, self.stream = self.stream, stream
            try:
                yield
            finally:
                self.stream = previous

    @contextmanager
    def _event(self) -> Iterator[int]:
        event = self.call("EventCreate", 0)
        try:
            yield event
        finally:
            self.call("EventDestroy", event)


class StreamProgram(Program):
    def __init__(self, device: StreamDevice, plan: Plan, code: Source, binary: Binary) -> None:
        self.device, self.functions = device, plan.functions
        module = device.call("ModuleLoadData", binary[0])
        self.finalizer = weakref.finalize(self, device.retired.append, module)
        self.entries = [device.entry(module, *pair) for pair in zip(code.entries, plan.functions, strict=True)]

    def prepare(self, commands: Sequence[Command]) -> Batch:
        """Every launch points into one block of 8-byte cells, so a call only has to write its arguments there."""
        device = self.device
        codes: dict[int, str] = {}  # of the arguments that are used, by position
        cells: dict[bytes, int] = {}  # constants, counted back from the start of the arguments
        lists: list[list[int]] = []
        for command in commands:
            if isinstance(command, Clear):
                codes[command.buffer] = "Q"
                lists.append([])
                continue
            codes.update(dict.fromkeys(command.buffers, "Q"))
            lists.append(list(command.buffers))
            for code, scalar in zip(scalar_format(self.functions[command.function]), command.scalars, strict=True):
                if isinstance(scalar, Slot):
                    codes[scalar.position] = code
                    lists[-1].append(scalar.position)
                else:
                    lists[-1].append(cells.setdefault(struct.pack(code, scalar).ljust(8, b"\0"), -1 - len(cells)))
        count, start = max(codes, default=-1) + 1, 8 * len(cells)
        block = (ctypes.c_uint64 * (len(cells) + count))()
        ctypes.memmove(block, b"".join(reversed(cells)), start)
        used = (codes.get(position, "d") for position in range(count))  # any number packs as a double
        pack = struct.Struct("".join(code + "x" * (8 - struct.calcsize(code)) for code in used)).pack_into
        base = ctypes.addressof(block) + start
        maps: dict[tuple[TensorMap, Shape], EncodedMap] = {}

        def maps_of(command: Dispatch) -> Iterator[int]:
            function = self.functions[command.function]
            for tensor, shape in zip(function.maps, command.shapes, strict=True):
                if (tensor, shape) not in maps:
                    position = command.buffers[function.buffers.index(tensor.buffer)]
                    cell = ctypes.c_void_p.from_buffer(block, start + 8 * position)
                    maps[tensor, shape] = EncodedMap(device.map_encoder(), tensor, shape, cell)
                yield maps[tensor, shape].place

        places = (
            [*(base + 8 * n for n in own), *(maps_of(command) if isinstance(command, Dispatch) else ())]
            for command, own in zip(commands, lists, strict=True)
        )
        pointers = [(ctypes.c_void_p * max(len(own), 1))(*own) for own in places]

        def step(command: Command, parameters: int, stream: int) -> Step:
            if isinstance(command, Clear):
                cell = len(cells) + command.buffer
                return lambda: device.call("MemsetD8Async", block[cell], 0, command.nbytes, stream)
            entry, function = self.entries[command.function], self.functions[command.function]
            return device.launcher(entry, function, command.grid, parameters, stream)

        def steps_on(stream: int) -> list[Step]:
            pairs = zip(commands, map(ctypes.addressof, pointers), strict=True)
            return [*maps.values(), *(step(*pair, stream) for pair in pairs)]

        streams: dict[int, list[Step]] = {}
        recordings: dict[bytes, Step | None] = {}  # by the arguments, once they have come twice
        long = len(commands) >= WORTH_RECORDING

        def recorded() -> list[Step] | None:
            if (key := bytes(block)) in recordings:
                recordings[key] = recordings[key] or device.record(steps_on)
            elif len(recordings) >= RECORDINGS:
                return None
            return [replay] if (replay := recordings.setdefault(key, None)) else None

        def batch(*arguments: object) -> None:
            pack(block, start, *arguments[:count])
            if (steps := streams.get(device.stream)) is None:
                if device.stream:  # the launches may be captured in a graph, which can outlive this program
                    self.finalizer.detach()
                if len(streams) > 64:
                    streams.clear()
                steps = streams[device.stream] = steps_on(device.stream)
            if long and not device.stream:
                steps = recorded() or steps
            for launch in steps:
                if launch():
                    with device.current():
                        if status := launch():
                            device.fail(status)

        return batch

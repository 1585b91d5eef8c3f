"""Runs a plan on any device. Its host steps are resolved once, into batches of launches that are ready to go."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from tkc.ir.errors import ArgumentError, BoundsError, DeviceError, Error
from tkc.ir.evaluate import converter, evaluate
from tkc.ir.nodes import Body, Break, Buffer, Expr, For, If, Number, Op, Require, Var, While, scalars_of
from tkc.ir.plan import Fill, Launch, Plan, Read, Source
from tkc.ir.walk import expressions, statements

from .device import Batch, Binary, Clear, Command, Device, Dispatch, Slot
from .memory import Array, Layout, Shape, host_type

BATCH = 4096  # commands
KEPT_BATCHES = 8  # a longer run is resolved again at each call
MOST_BLOCKS = 2**31 - 1  # along an axis: device code numbers them in an `i32`
Values = dict[Var, Number]


class LimitError(DeviceError):
    """The sizes are beyond this code, although code made for them might run."""


class Run(NamedTuple):
    """A kernel, ready for certain sizes.

    `batch` takes the handles of the tensor parameters, then those of `scratch`, then that of `flag` if there is
    one, and then the scalar parameters. Afterwards the caller enters `flag` in `Device.flags`.
    """

    batch: Batch
    scratch: tuple[Layout, ...] = ()
    flag: Array | None = None
    faults: tuple[str, ...] = ()
    admits: Callable[..., bool] | None = None  # whether other values of the scalars meet the conditions on them


class Executable(Protocol):
    steering: frozenset[str]  # the scalars that a `Run` holds for one value only

    def prepare(self, named: Mapping[str, Number]) -> Run:
        """Takes every size and scalar by name."""


def check(requires: Iterable[Require], values: Mapping[Var, Number]) -> None:
    errors: dict[str, type[Error]] = {"argument": ArgumentError, "bounds": BoundsError, "limit": LimitError}
    for require in requires:
        if not evaluate(require.condition, values):
            place = f"{require.span.file}:{require.span.line}: " if require.span else ""
            given = ", ".join(f"{var.name} = {values[var]}" for var in values if var in require.condition.free)
            raise errors[require.error](place + require.message + (f" (here {given})" if given else ""))


def shape_of(buffer: Buffer, values: Mapping[Var, Number]) -> Shape:
    return tuple(int(evaluate(extent, values)) for extent in buffer.shape)


def _passed_on(argument: Expr) -> Expr:
    """The argument without a cast that only widens a narrow type, as packing it does anyway."""
    if isinstance(argument, Op) and argument.op == "cast" and argument.args[0].dtype.widened == argument.dtype:
        return argument.args[0]
    return argument


class Runner:
    """A plan, loaded on a device."""

    def __init__(self, device: Device, plan: Plan, code: Source, binary: Binary) -> None:
        self.device, self.plan = device, plan
        self.scalars = scalars_of(plan.params)
        order = [*plan.buffers, *self.scalars.values()]
        self.positions: dict[object, int] = {symbol: position for position, symbol in enumerate(order)}
        self.functions = {function: index for index, function in enumerate(plan.functions)}

        steps = list(statements(plan.steps))
        computed: list[Expr] = [extent for buffer in plan.scratch for extent in buffer.shape]
        for step in steps:
            if isinstance(step, Launch):
                pairs = zip(step.arguments, step.function.scalars, strict=True)
                computed += [*step.grid, *(argument for argument, var in pairs if not self._slot(argument, var))]
            else:
                computed += expressions(step)
        self.steering = frozenset(name for name, var in self.scalars.items() if any(var in e.free for e in computed))
        self.reads = any(isinstance(step, Read) for step in steps)

        with device.lock:
            self.program = device.load(plan, code, binary)
        self.flag = device.array(np.zeros((), np.int32)) if plan.error else None

    def prepare(self, named: Mapping[str, Number]) -> Run:
        plan, device = self.plan, self.device
        values: Values = {var: named[var.name] for var in plan.sizes}
        values.update({var: named[name] for name, var in self.scalars.items()})
        check(plan.requires, values)
        shapes = ([max(extent, 0) for extent in shape_of(buffer, values)] for buffer in plan.scratch)
        scratch = tuple(device.pool.layout(s, host_type(b.dtype)) for s, b in zip(shapes, plan.scratch, strict=True))
        variables = list(self.scalars.values())
        conditions = [r.condition for r in plan.requires if not r.condition.free.isdisjoint(variables)]

        def admits(*scalars: Number) -> bool:
            others = values | dict(zip(variables, scalars))
            return all(evaluate(condition, others) for condition in conditions)

        return Run(self._batch(values), scratch, self.flag, plan.faults, admits if conditions else None)

    def _batch(self, values: Values) -> Batch:
        known: dict[tuple[object, ...], Command | None] = {}
        if not self.reads:
            parts = list(itertools.islice(self._parts(dict(values), known, ()), KEPT_BATCHES + 1))
            if len(parts) <= KEPT_BATCHES:
                with self.device.lock:
                    batches = [self.program.prepare(part) for part in parts]

                def in_order(*arguments: Number) -> None:
                    for batch in batches:
                        batch(*arguments)

                return batches[0] if len(batches) == 1 else in_order

        prepared = lru_cache(64 if self.reads else 2)(self.program.prepare)

        def step_by_step(*arguments: Number) -> None:
            for part in self._parts(dict(values), known, arguments):
                prepared(part)(*arguments)

        return step_by_step

    def _parts(
        self, values: Values, known: dict[tuple[object, ...], Command | None], arguments: tuple[Number, ...]
    ) -> Iterator[tuple[Command, ...]]:
        """The commands in groups. Each must be enqueued before the next is asked for."""
        part: list[Command] = []
        for step in self._walk(self.plan.steps, values):
            if not isinstance(step, Read):
                free = (var for e in expressions(step) for var in e.free if isinstance(var, Var))
                key = (id(step), *(values[var] for var in free))
                if key not in known:
                    if len(known) >= BATCH:
                        known.clear()
                    known[key] = self._command(step, values)
                if command := known[key]:
                    part.append(command)
            if part and (isinstance(step, Read) or len(part) == BATCH):
                yield tuple(part)
                part = []
            if isinstance(step, Read):
                handle = int(arguments[self.positions[step.buffer]])
                values[step.var] = self.device.integer(handle, host_type(step.buffer.dtype))
        if part:
            yield tuple(part)

    def _walk(self, body: Body, values: Values) -> Generator[Launch | Fill | Read, None, bool]:
        """Follows the host's control flow, and returns whether it met a `Break`."""
        for step in body:
            match step:
                case Launch() | Fill() | Read():
                    yield step
                case If():
                    if (yield from self._walk(step.body if evaluate(step.condition, values) else step.orelse, values)):
                        return True
                case For():
                    for index in range(int(evaluate(step.start, values)), int(evaluate(step.stop, values))):
                        values[step.var] = index
                        if (yield from self._walk(step.body, values)):
                            break
                case While():
                    while not (yield from self._walk(step.body, values)):
                        continue
                case _:
                    assert isinstance(step, Break), step
                    return True
        return False

    def _command(self, step: Launch | Fill, values: Values) -> Command | None:
        if isinstance(step, Fill):
            count = math.prod(max(extent, 0) for extent in shape_of(step.buffer, values))
            return Clear(self.positions[step.buffer], count * step.buffer.dtype.bytes) if count else None
        x, y = (int(evaluate(extent, values)) for extent in step.grid)
        if x <= 0 or y <= 0:
            return None
        if max(x, y) > MOST_BLOCKS:
            raise DeviceError(f"{self.plan.name} launches {x * y:,} blocks, and an axis holds at most {MOST_BLOCKS:,}")
        scalars = tuple(
            self._slot(argument, var) or converter(var.dtype)(evaluate(argument, values))
            for argument, var in zip(step.arguments, step.function.scalars, strict=True)
        )
        buffers = tuple(self.positions[buffer] for buffer in step.function.buffers)
        shapes = tuple(shape_of(tensor.buffer, values) for tensor in step.function.maps)
        return Dispatch(self.functions[step.function], (x, y), buffers, scalars, shapes)

    def _slot(self, argument: Expr, var: Var) -> Slot | None:
        """Where the argument is, if it is a scalar parameter that the function takes as it is."""
        source = _passed_on(argument)
        if source in self.positions and source.dtype.widened == var.dtype.widened:
            return Slot(self.positions[source])
        return None

"""Kernels as Python sees them. The compiler is imported only when the cache has no answer."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from . import cache, tunings
from .calls import Arguments, Caller
from .ir import nodes
from .ir.errors import DeviceError, PerformanceWarning
from .ir.plan import Launch, Plan, Source
from .ir.schedule import Directive, Directives, Schedule
from .ir.target import Target
from .ir.walk import loops, transform
from .runtime import registry
from .runtime.device import Binary, Device
from .runtime.memory import Shape
from .runtime.reference import Interpreted, ReferenceDevice
from .runtime.runner import Executable, Runner
from .signature import Signature
from .variants import Promise, Variants

if TYPE_CHECKING:
    from .ir.driver import Compiled, Sizes
    from .module import Origin
    from .tuner import Tuning

Choice = str | Directives | None  # a schedule's name, "auto", the directives themselves, or no preference


class Definition(NamedTuple):
    ir: nodes.Kernel  # proved
    schedules: tuple[Schedule, ...]
    digest: str  # of what the kernel computes, wherever it is written
    key: str  # of all that its code depends on, besides the schedule, the sizes and the device
    origin: Origin


class Kernel:
    """A kernel of a module. Call it with the parameters that are not `out`, and it returns those that are."""

    def __init__(self, definition: Definition, device: Device | None = None, schedule: Choice = None) -> None:
        self._definition, self._device, self.schedule = definition, device, schedule
        self.ir, self.schedules, self.digest = definition.ir, definition.schedules, definition.digest
        self.name, self.__name__, self.__doc__ = self.ir.name, self.ir.name, self.ir.doc
        self.path: Path | None = definition.origin.path
        self.signature = Signature(self.ir)
        names = [schedule.name for schedule in self.schedules]
        if isinstance(schedule, str) and schedule not in (*names, "auto"):
            raise self.signature.error(f"has no schedule {schedule!r}; it has {', '.join([*names, 'auto'])}")
        self._lock = threading.RLock()
        self._relatives: dict[tuple[Device | None, Choice], Kernel] = {(device, schedule): self}
        self._variants: dict[Device, Variants] = {}
        self._warned: set[str] = set()
        self._caller = Caller(self.signature, device, self._variants_on, self._lock, self._with_schedule)

    def __call__(self, /, *args: object, **keywords: object) -> Any:
        return self._caller.latest(args, keywords)

    @cached_property
    def device(self) -> Device:
        """Where it runs. Without `on`, device arrays among the arguments take a call to their device."""
        return registry.device(self._device)

    @property
    def variants(self) -> Variants:
        """Its code on its device."""
        with self._lock:
            return self._variants_on(self.device)

    @property
    def key(self) -> str:
        """The same in every process for the same kernel, schedule and choice of device."""
        return cache.digest(self._definition.key, self._device and self._device.name, self.schedule)

    def on(self, device: Device | str | None = None, schedule: str | Iterable[Directive] | None = None) -> Kernel:
        """The same kernel on another device, with another schedule, or both."""
        choice = schedule if schedule is None or isinstance(schedule, str) else tuple(schedule)
        key = self._device if device is None else registry.device(device), self.schedule if choice is None else choice
        if isinstance(key[1], tuple):
            return Kernel(self._definition, *key)
        if key not in self._relatives:
            relative = Kernel(self._definition, *key)
            relative._relatives = self._relatives
            self._relatives.setdefault(key, relative)
        return self._relatives[key]

    def source(self, language: str, /, arch: str | None = None, schedule: Choice = None, **sizes: int) -> str:
        """The generated code, in `glsl`, `opencl`, `hip` or `cuda`. Sizes that are not given stay symbolic."""
        from .codegen.targets import target_for
        from .ir.driver import Sizes

        if unknown := [name for name in sizes if name not in self.signature.sizes]:
            raise self.signature.error(f"has no size {unknown[0]}; it has {', '.join(self.signature.sizes) or 'none'}")
        target, known = target_for(language, arch), Sizes(self.signature.fixed_sizes(sizes))
        _, directives = self.on(schedule=schedule).choose(target)
        return self.lower(target, known, directives)[1].text

    def tune(self, /, *args: object, seconds: float = 60, **keywords: object) -> Tuning:
        """Searches for the fastest schedule for these arguments, which it leaves untouched, and stores it."""
        from . import tuner

        kernel = self.on(self.bind(*args, **keywords).device)
        try:
            return tuner.tune(kernel, args, keywords, seconds)
        finally:
            for relative in (self, *self._relatives.values()):
                with relative._lock:
                    relative._variants.clear()
                    relative._caller.forget()

    def bind(self, /, *args: object, **keywords: object) -> Arguments:
        """Checks the arguments of a call, and finds its sizes and its device."""
        return self._caller.bind(args, keywords)

    def solve(self, /, *args: object, **keywords: object) -> dict[str, int]:
        return self.bind(*args, **keywords).sizes

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, Shape]:
        return self.signature.shapes(sizes)

    def precompile(self, sizes: Mapping[str, int]) -> None:
        """Builds the code for exactly these sizes. Other processes then find it in the cache."""
        self._build(self.device, self.variants.promise({name: sizes[name] for name in self.signature.sizes}))

    def tuned(self, sizes: Mapping[str, int], device: Device | None = None) -> str | None:
        """The stored tuning result that a call with these sizes would use."""
        if self.schedule is not None or len(sizes) < len(self.signature.sizes):
            return None
        return tunings.lookup(self.path, self.digest, tunings.device_key(device or self.device), sizes)

    def choose(self, target: Target, tuned: str | None = None) -> tuple[str, Directives | None]:
        """What to call the schedule in force, and its directives unless it is the automatic one."""
        if isinstance(self.schedule, tuple):
            return "given", self.schedule
        if tuned is not None:
            return "tuned", tunings.directives(tuned)
        named = [schedule for schedule in self.schedules if self.schedule in (None, schedule.name)]
        for schedule in [s for s in named if s.fits(target)] or (named if self.schedule else []):
            return schedule.name, schedule.directives
        bound = any(loop.kind.startswith(("block", "thread", "vthread")) for loop in loops(self.ir.body))
        return ("in place", ()) if bound and self.schedule is None else ("auto", None)

    def lower(self, target: Target, sizes: Sizes, directives: Directives | None) -> tuple[Compiled, Source]:
        from .codegen import emit
        from .ir import driver

        compiled = driver.build(self.ir, target, sizes, directives)
        return compiled, emit(compiled.plan)

    def _with_schedule(self, schedule: object) -> Caller:
        if not isinstance(schedule, str | None):
            raise self.signature.error(f"schedule must be a name, not {type(schedule).__name__}")
        return self.on(schedule=schedule)._caller

    def _variants_on(self, device: Device) -> Variants:
        if device not in self._variants:
            self._variants[device] = Variants(
                lambda promise: self._build(device, promise),
                lambda sizes: isinstance(self.schedule, tuple) or self.tuned(sizes, device) is not None,
            )
        return self._variants[device]

    def _build(self, device: Device, promise: Promise) -> Executable:
        target = device.target
        if isinstance(device, ReferenceDevice):
            return self._interpreted(target)
        tuned = self.tuned(promise.fixed, device)
        place = replace(target, features=frozenset()), sorted(target.features), device.identity

        def generate() -> tuple[Plan, Source, tuple[str, ...]]:
            from .ir.driver import Sizes

            sizes = Sizes(*promise)
            compiled, source = self.lower(target, sizes, self.choose(target, tuned)[1])
            return _without_bodies(compiled.plan), source, compiled.warnings

        key = cache.digest(self._definition.key, self.schedule, tuned, promise, place)
        plan, code, messages = cache.remember(key, generate)
        for message in messages:
            if message not in self._warned:
                warnings.warn(message, PerformanceWarning, stacklevel=_callers_level())
                self._warned.add(message)
        key = cache.digest(code.units, code.entries, code.options, place)
        binary: Binary = cache.remember(key, lambda: device.compile(plan, code))
        try:
            return Runner(device, plan, code, binary)
        except DeviceError:  # a driver may refuse what it built before an update that its version does not show
            return Runner(device, plan, code, cache.remember(key, lambda: device.compile(plan, code), anew=True))

    def _interpreted(self, target: Target) -> Executable:
        if self.schedule is None:
            return Interpreted(self.ir)
        from .ir import driver

        _, directives = self.choose(target)
        return Interpreted(self.ir if directives is None else driver.schedule(self.ir, directives))

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self._definition.origin, self.name, self._device and self._device.name, self.schedule)

    def __repr__(self) -> str:
        where = f" on {self._device.name}" if self._device else ""
        return f"<kernel {self.name}({', '.join(self.signature.positional)}){where}>"


@lru_cache(256)
def _restore(origin: Origin, name: str, device: str | None, schedule: Choice) -> Kernel:
    """A worker that is sent a kernel again and again keeps its code."""
    return Kernel(origin.define()[name], registry.device(device) if device else None, schedule)


def _without_bodies(plan: Plan) -> Plan:
    bare = {function: replace(function, body=()) for function in plan.functions}
    steps = transform(plan.steps, lambda s: (replace(s, function=bare[s.function]) if isinstance(s, Launch) else s,))
    return replace(plan, functions=tuple(bare.values()), steps=steps)


def _callers_level() -> int:
    """The `stacklevel` of the nearest frame outside this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    return level

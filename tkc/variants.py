"""Specialisation that stops: which code a kernel runs for which sizes."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from .ir.errors import CompileError
from .ir.nodes import Number
from .runtime.runner import Executable, LimitError, Run

EXACT_SHAPES = 3  # that get code of their own before sizes become run-time values
MULTIPLE = 16  # the largest divisor that general code relies on
GROWTH = 32  # general code is scheduled again for sizes this many times those that it was meant for
KEPT = 256  # exact variants


class Promise(NamedTuple):
    """What code may assume of the sizes, in the form of `driver.Sizes`."""

    fixed: dict[str, int]
    multiples: dict[str, int]
    hints: dict[str, int]

    def covers(self, sizes: Mapping[str, int]) -> bool:
        return (
            self.fixed.items() <= sizes.items()
            and all(sizes[name] % multiple == 0 for name, multiple in self.multiples.items())
            and all(sizes[name] <= GROWTH * hint for name, hint in self.hints.items())
        )


class Variants:
    """The code of one kernel on one device. Promises only ever get weaker, so there are few of them."""

    def __init__(self, build: Callable[[Promise], Executable], wants_exact: Callable[[dict[str, int]], bool]) -> None:
        self._build, self._wants_exact = build, wants_exact
        self.all_vary = False  # set before the first call, it leaves every size to run time from the start
        self._exact: dict[tuple[int, ...], Executable] = {}
        self._general: list[tuple[Promise, Executable | None]] = []  # `None`: the schedule needs fixed sizes
        self._seen: dict[str, tuple[int, int, int]] = {}  # of each size: the least, the greatest and a divisor

    def promise(self, sizes: dict[str, int]) -> Promise:
        """That of the code which is made for one set of sizes."""
        if self.all_vary:
            return Promise({}, {name: math.gcd(size, MULTIPLE) for name, size in sizes.items()}, sizes)
        return Promise(sizes, {}, {})

    def exact(self, sizes: dict[str, int]) -> Executable:
        if (key := tuple(sizes.values())) not in self._exact:
            executable = self._build(self.promise(sizes))
            if len(self._exact) >= KEPT:
                self._exact.popitem()
            self._exact[key] = executable
        return self._exact[key]

    def prepare(self, sizes: dict[str, int], scalars: Mapping[str, Number]) -> tuple[Run, frozenset[str]]:
        """The run, and the scalars whose values it depends on."""
        for name, size in sizes.items():
            least, greatest, divisor = self._seen.get(name, (size, size, MULTIPLE))
            self._seen[name] = min(least, size), max(greatest, size), math.gcd(divisor, size)
        values = {**sizes, **scalars}
        exact = len(self._exact) < EXACT_SHAPES or tuple(sizes.values()) in self._exact or self._wants_exact(sizes)
        if not exact and (general := self._general_for(sizes)):
            with suppress(LimitError):
                return general.prepare(values), general.steering
        executable = self.exact(sizes)
        return executable.prepare(values), executable.steering

    def _general_for(self, sizes: dict[str, int]) -> Executable | None:
        for promise, executable in self._general:
            if promise.covers(sizes):
                return executable
        promise = Promise({}, {}, {})
        for name, (least, greatest, divisor) in self._seen.items():
            if least == greatest:
                promise.fixed[name] = least
            else:
                promise.hints[name] = max(sizes[name], greatest // 2, 1)
                if divisor > 1:
                    promise.multiples[name] = divisor
        try:
            executable = self._build(promise)
        except CompileError:
            executable = None
        self._general.append((promise, executable))
        return executable

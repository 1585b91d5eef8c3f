"""A time-boxed search for the fastest schedule of a kernel, on one device and at one set of sizes.

Workers build candidates into the disk cache, and this process times them. The schedule in force goes first. It is
compared with the unscheduled kernel at sizes where that is quick, and every candidate that beats the best so far
is compared with it in full, on the caller's arguments.
"""

import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, combinations, islice, product, zip_longest
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tkc.ir import driver
from tkc.ir.driver import Directives
from tkc.ir.errors import ArgumentError, BoundsError, CompileError, DeviceError, Error, PerformanceWarning
from tkc.ir.schedule import Argument, Tune
from tkc.runtime.device import Device
from tkc.runtime.memory import Array

from . import compare, timing, tunings
from .kernel import Kernel
from .operands import operand
from .screen import Screen
from .workers import Pool, WorkerError, cores

LOSER = 1.5  # a candidate this many times slower than the best gets one run
LEADERS = 4  # timed again, in turns, before one is chosen
GRACE = 2.0  # seconds past the box that a build under way may take
PRELUDE = 60.0  # seconds for the checks' own work, which only a large kernel of constant shapes comes near
FIRST_CALL = 2.0  # seconds that a driver may add to it
SPAN = 0.002  # seconds of calls in one timing
UNVERIFIED = "could not be compared with the unscheduled kernel, which rejects random inputs or takes too long"


@dataclass
class Trial:
    directives: Directives
    seconds: float = math.inf  # a call
    failure: str | None = None
    checked: bool = False


@dataclass
class Tuning:
    """What a search found. The first trial is the schedule that was in force, stored tunings aside."""

    trials: list[Trial] = field(repr=False)
    best: Trial
    verdict: str  # how the first trial compares with the unscheduled kernel
    interrupted: bool = False
    path: Path | None = None  # where the best was stored

    def __str__(self) -> str:
        before, after = self.trials[0].seconds, self.best.seconds
        failed = sum(trial.failure is not None for trial in self.trials)
        tried = f"{len(self.trials)} candidate{'s' * (len(self.trials) > 1)}"
        tried += f", {failed} of them refused, failed or cut short" if failed else ""
        return f"{timing.duration(before)} -> {timing.duration(after)} ({before / after:.2f}x) after {tried}"


def variants(directives: Directives) -> Iterator[Directives]:
    """Every choice of the `tune(...)` values, those nearest to the defaults first."""
    flat = (x for d in directives for a in d.arguments for x in (a if isinstance(a, tuple) else [a]))
    knobs = [x.choices for x in flat if isinstance(x, Tune)]

    def fill(argument: Argument, values: Iterator[int]) -> Argument:
        if isinstance(argument, tuple):
            return tuple(next(values) if isinstance(x, Tune) else x for x in argument)
        return next(values) if isinstance(argument, Tune) else argument

    for count in range(len(knobs) + 1):
        for changed in combinations(range(len(knobs)), count):
            for choice in product(*(knob[1:] if n in changed else knob[:1] for n, knob in enumerate(knobs))):
                values = iter(choice)
                yield tuple(replace(d, arguments=tuple(fill(a, values) for a in d.arguments)) for d in directives)


def candidates(kernel: Kernel, sizes: Mapping[str, int]) -> Iterator[Directives]:
    """The schedule in force, any stored tuning, and then the written and the automatic schedules in turns."""
    target, known = kernel.device.target, driver.Sizes(dict(sizes))
    label, written = kernel.choose(target)
    first = kernel.lower(target, known, None)[0].directives if written is None else written
    sources = [variants(first)]
    if kernel.schedule is None:
        sources += [variants(schedule.directives) for schedule in kernel.schedules if schedule.fits(target)]
    if kernel.schedule == "auto" or (kernel.schedule is None and label != "in place"):
        sources.insert(1, driver.candidates(kernel.ir, target, known))
    stored = tunings.lookup(kernel.path, kernel.digest, tunings.device_key(kernel.device), sizes)
    opening = [
        next(sources[0]),
        *([] if stored is None or kernel.schedule not in (None, "auto") else [tunings.directives(stored)]),
    ]
    seen = set()
    for directives in chain(opening, chain.from_iterable(zip_longest(*sources))):
        if directives is not None and directives not in seen:
            seen.add(directives)
            yield directives


def _build(kernel: Kernel, sizes: dict[str, int]) -> float:
    warnings.simplefilter("ignore")
    kernel.device.synchronize()  # opening the device is no part of what a build costs
    start = time.monotonic()
    kernel.precompile(sizes)
    return time.monotonic() - start


def _verify(kernel: Kernel, values: dict[str, int | float]) -> str:
    warnings.simplefilter("ignore")
    try:
        return compare.check_smaller(kernel, values, compare.INTERP_STEPS)
    except compare.Mismatch as error:
        raise compare.Mismatch(
            f"nothing was stored, since the schedule in force is wrong at small sizes: {error}"
        ) from None
    except (ArgumentError, BoundsError, CompileError):
        return UNVERIFIED


class _Search:
    def __init__(self, kernel: Kernel, arguments: compare.Arguments, sizes: dict[str, int]) -> None:
        self.kernel, self.arguments, self.sizes = kernel, arguments, sizes
        self.trials: list[Trial] = []
        self.best: Trial | None = None
        self.screen = Screen(kernel, arguments)
        self.verifying: Future[str] = Future()

    def scheduled(self, directives: Directives) -> Kernel:
        return self.kernel.on(self.kernel.device, schedule=directives)

    def caller(self, kernel: Kernel) -> Callable[[], object]:
        """A warm call, on copies of what it updates."""
        updated = (p.name for p in kernel.ir.params if p.mode == "inout")
        call = partial(kernel, **{**self.arguments, **{n: kernel.device.array(self.arguments[n]) for n in updated}})
        call()
        return call

    def attempt(self, directives: Directives) -> None:
        kernel, synchronize = self.scheduled(directives), self.kernel.device.synchronize
        kernel.precompile(self.sizes)
        start, record = time.perf_counter(), self.best.seconds if self.best else math.inf
        call = self.caller(kernel)
        synchronize()
        trial = Trial(directives, time.perf_counter() - start)
        if trial.seconds < LOSER * record + FIRST_CALL:
            trial.seconds = timing.batch(call, synchronize, 1 + int(SPAN / record))
        if trial.seconds < LOSER * record:
            trial.seconds = timing.measure(call, synchronize, 4 * SPAN, SPAN)
        if trial.seconds < record:
            (self.screen.test if self.best else self.screen.trust)(kernel)
            self.best, trial.checked = trial, True
        self.trials.append(trial)

    def explore(self, pool: Pool, queue: Iterator[Directives], deadline: float, report: Callable[[], None]) -> None:
        """On a CPU, builds and timings take turns, since they need the same cores."""
        overlap, first = self.kernel.device.is_gpu, next(queue)
        pending: dict[Future[float], Directives] = {}
        builds = [0.0]

        def refill(workers: int) -> None:
            if (left := deadline - time.monotonic()) > statistics.median_high(builds):
                for directives in islice(queue, max(workers - len(pending), 0)):
                    build = partial(_build, self.scheduled(directives), self.sizes)
                    pending[pool.submit(build, left + GRACE)] = directives

        self.verifying = pool.submit(partial(_verify, self.scheduled(first), compare.numbers(self.arguments)), PRELUDE)
        helpers: list[Future[Any]] = [pool.submit(partial(_build, *need), PRELUDE) for need in self.screen.needs()]
        refill(pool.size if overlap else 0)
        self.scheduled(first).precompile(self.sizes)
        for task in helpers if overlap else [*helpers, self.verifying]:
            task.exception()
        self.attempt(first)
        while True:
            report()
            refill(pool.size)
            if not pending:
                return
            for future in wait(pending, return_when=FIRST_COMPLETED if overlap else ALL_COMPLETED).done:
                directives = pending.pop(future)
                try:
                    builds.append(future.result())
                    if overlap:
                        refill(pool.size)
                    if time.monotonic() < deadline + GRACE:
                        self.attempt(directives)
                except Error as error:
                    self.reject(Trial(directives), error)

    def reject(self, trial: Trial, error: Error) -> None:
        trial.seconds, trial.failure = math.inf, str(error)
        if trial not in self.trials:
            self.trials.append(trial)
        if isinstance(error, compare.Mismatch):
            lines = "; ".join(map(str, trial.directives))
            warnings.warn(f"dropped a schedule that is {error}: {lines}", RuntimeWarning, stacklevel=2)

    def decide(self, seconds: float) -> None:
        """Times the leaders again, in turns, because the least of many timings is partly luck."""
        assert self.best
        close = (t for t in self.trials if t.seconds < 1.15 * self.best.seconds)
        leaders = sorted(close, key=lambda trial: trial.seconds)[:LEADERS]
        if len(leaders) < 2 or 10 * len(leaders) * self.best.seconds > seconds + GRACE:
            return
        kernels = [self.scheduled(trial.directives) for trial in leaders]
        calls, synchronize = list(map(self.caller, kernels)), self.kernel.device.synchronize
        rounds = [[timing.measure(call, synchronize, min(seconds / 12, 0.2), SPAN) for call in calls] for _ in range(3)]
        for n, trial in enumerate(leaders):
            trial.seconds = statistics.median(times[n] for times in rounds)
        for trial, kernel in sorted(zip(leaders, kernels), key=lambda pair: pair[0].seconds):
            try:
                if not trial.checked:
                    self.screen.test(kernel)
            except compare.Mismatch as error:
                self.reject(trial, error)
            else:
                self.best, trial.checked = trial, True
                return


def _copy(tensor: object, device: Device) -> Array:
    given = operand(tensor)
    if given.host is None and given.library:
        given = operand(given.library.to_host(tensor))
    return device.array(given.value if given.host is None else given.host)


def default_jobs(is_gpu: bool) -> int:
    """Each worker opens the device, which takes a few hundred megabytes of a GPU's memory."""
    return max(1, min(cores() - is_gpu, 8))


def search(
    kernel: Kernel, args: tuple[object, ...], keywords: Mapping[str, object], seconds: float, pool: Pool, progress: bool
) -> Tuning:
    """Stores nothing. Ctrl-C ends the search early, once there is a best."""
    start, device = time.monotonic(), kernel.device
    if device.name.startswith("interp"):
        raise ArgumentError("interp runs every schedule in order, so there is nothing to tune")
    bound = kernel.bind(*args, **keywords)
    read = (p.name for p in kernel.ir.params if p.mode in ("in", "inout"))
    arguments = {**bound.sizes, **bound.scalars, **{name: _copy(bound.tensors[name], device) for name in read}}
    state, queue = _Search(kernel, arguments, dict(bound.sizes)), candidates(kernel, bound.sizes)
    columns = TextColumn("tuning {task.description}"), BarColumn(), TextColumn("{task.fields[status]}")
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not progress)
    task = bar.add_task(kernel.name, total=seconds, status="")

    def report() -> None:
        best = f", best {timing.duration(state.best.seconds)}" if state.best else ""
        bar.update(task, completed=time.monotonic() - start, status=f"{len(state.trials)} tried{best}")

    interrupted = False
    with bar, warnings.catch_warnings(action="ignore", category=PerformanceWarning):
        try:
            state.explore(pool, queue, start + 0.93 * seconds, report)
            with suppress(DeviceError):  # a candidate may have lost the device, but the best is still good
                state.decide(0.07 * seconds)
        except KeyboardInterrupt:
            if state.best is None:
                raise
            interrupted = True
    assert state.best
    verdict = UNVERIFIED
    with suppress(WorkerError):
        verdict = state.verifying.result()
    return Tuning(state.trials, state.best, verdict, interrupted)


def tune(
    kernel: Kernel,
    args: tuple[object, ...],
    keywords: Mapping[str, object],
    seconds: float,
    progress: bool | None = None,
    jobs: int | None = None,
) -> Tuning:
    """Searches, and stores the best for later calls at these sizes on this hardware."""
    if not 0 < seconds < 1e6:
        raise ArgumentError(f"cannot tune for {seconds} seconds")
    path, device = tunings.destination(kernel.path), kernel.device
    with Pool(jobs or default_jobs(device.is_gpu)) as pool:
        tuning = search(kernel, args, keywords, seconds, pool, sys.stderr.isatty() if progress is None else progress)
    sizes, best = dict(kernel.bind(*args, **keywords).sizes), tuning.best
    microseconds, lines = round(best.seconds * 1e6, 2), list(map(str, best.directives))
    tunings.store(
        path, tunings.Entry(kernel.name, kernel.digest, tunings.device_key(device), sizes, microseconds, lines)
    )
    return replace(tuning, path=path)

"""Random kernels, sizes and schedules: each is refused, or gives the unscheduled kernel's result.

python tests/random_cases.py 10000                            on the simulator, on every core
python tests/random_cases.py 2000 --seed 50000 --device cuda,opencl,vulkan --seconds 120
python tests/random_cases.py 1 --seed 1234 --show             one case in full
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from random import Random

from conftest import open_device  # isort: skip  (it finds the toolchains, which must come first)

import numpy as np
from random_kernels import TABLE, draw_kernel
from random_schedules import draw_schedule
from simulator import simulate, uses_matrix_units

from tkc import work
from tkc.codegen import emit
from tkc.codegen.targets import target_for
from tkc.dsl import parse
from tkc.ir import driver
from tkc.ir.errors import BoundsError, CompileError, Error
from tkc.ir.evaluate import evaluate
from tkc.ir.nodes import Buffer, Var
from tkc.ir.schedule import Schedule
from tkc.ir.target import Target
from tkc.ir.verify import verify
from tkc.ir.walk import declared
from tkc.runtime.interp import interpret
from tkc.runtime.memory import host_type
from tkc.runtime.runner import Runner

AUTHORS = ("automatic", "candidate", "drawn", "drawn", "drawn")  # of the schedules of each kernel
TARGETS = [
    Target("opencl", units=2),
    Target("cuda", arch="sm_80", vendor="nvidia", units=2, subgroup=4),
    Target("glsl", units=2, subgroup=8, max_blocks=3),
    Target("opencl", "cpu", units=2, vector_bytes=32),
]
REAL_TARGETS = [target_for("cuda", "sm_90"), target_for("opencl", "cpu")]  # for the automatic scheduler
SMALL = [0, 1, 2, 3, 4, 4, 5, 5, 7, 7, 8, 8, 9, 12, 13]
LARGE = [16, 17, 31, 32, 35, 64, 67, 128, 130, 257, 1024, 1100, 4096, 9001]
PATIENCE = 120  # seconds for one case


@lru_cache(1)
def kernel_for(number):
    text = draw_kernel(Random(number))
    try:
        return text, driver.prove(parse(text).kernels["f"])
    except CompileError:
        if not any(f"in {kind}(" in text for kind in ("parallel", "unroll", "vectorize")):
            raise
        return kernel_for(-abs(number) - 10**9)


def interpreted(kernel, numbers, arrays):
    variables = [*kernel.sizes, *(p.symbol for p in kernel.params if isinstance(p.symbol, Var))]
    tensors = {p.symbol: arrays[p.name].copy() for p in kernel.params if isinstance(p.symbol, Buffer)}
    interpret(kernel, {var: numbers[var.name] for var in variables}, tensors)
    return {p.name: tensors[p.symbol] for p in kernel.params if p.mode in ("out", "inout")}


def on_device(device, plan, numbers, arrays):
    source = emit(plan)
    run = Runner(device, plan, source, device.compile(plan, source)).prepare(numbers)
    held = {name: device.array(array) for name, array in arrays.items()}
    scratch = [device.array(np.full(layout.shape, 90, layout.dtype)) for layout in run.scratch]
    flags = [run.flag] * (run.flag is not None)
    with device.lock:
        run.batch(
            *(array.handle for array in (*held.values(), *scratch, *flags)),
            *(numbers[p.name] for p in plan.params if p.mode == "scalar"),
        )
    device.synchronize()
    if any(flag.numpy() for flag in flags):
        raise BoundsError
    return {name: array.numpy() for name, array in held.items()}


class Case:
    """A seed gives the same kernel everywhere, and the same sizes and schedule for the same target."""

    def __init__(self, seed, device=None):
        self.seed, self.random, self.device = seed, Random(seed), device
        pick = self.random.choice
        self.text, self.kernel = kernel_for(seed // len(AUTHORS))
        self.author = AUTHORS[seed % len(AUTHORS)]
        self.target = pick(TARGETS if self.author == "drawn" else TARGETS + REAL_TARGETS * 2)
        self.target = device.target if device else self.target
        self.numbers = {name: pick(SMALL) for name in "MNK"} | {"gain": 2, "steps": pick([-1, 3, 100])}
        for _ in range(pick([0, 0, 1, 2] if self.author == "drawn" else [0, 2, 4, 6])):
            if self.affordable(larger := self.numbers | {pick("MNK"): pick(LARGE)}):
                self.numbers = larger
        known = {name: pick(["fixed", "fixed", "multiple", "symbolic"]) for name in "MNK"}
        self.sizes = driver.Sizes(
            {name: self.numbers[name] for name in known if known[name] == "fixed"},
            {
                name: min(self.numbers[name] & -self.numbers[name] or 4, 16)
                for name in known
                if known[name] == "multiple"
            },
        )
        self.hints = {name: pick([self.numbers[name], 64, 1000, 4096, 2**20]) for name in "MNK"}
        self.directives = ()

    def __str__(self):
        schedule = Schedule("s", "f", None, self.directives)
        return f"seed {self.seed}, {self.author}: {self.numbers}\n{self.sizes}\n{self.target}\n{self.text}\n{schedule}"

    def affordable(self, numbers):
        numbers = numbers | {name: max(numbers[name], 1) for name in "MNK"}  # empty loops take time too
        counted = work.count(self.kernel, work.symbols(self.kernel, numbers))
        return counted.steps <= (3e4 if self.device else 4e3) and counted.traffic <= (4e6 if self.device else 2e5)

    def arrays(self):
        values, random = {size: self.numbers[size.name] for size in self.kernel.sizes}, np.random.default_rng(self.seed)
        arrays = {
            p.name: random.integers(
                *((0, TABLE) if p.name[0] == "I" else (-3, 4)), [evaluate(n, values) for n in p.symbol.shape]
            ).astype(host_type(p.symbol.dtype))
            for p in self.kernel.params
            if isinstance(p.symbol, Buffer)
        }
        for name, array in arrays.items():
            if array.size and self.seed % 7 == 0 and (array.dtype.kind == "f" or name[0] == "I"):
                odd = [np.nan, np.inf, -np.inf] if array.dtype.kind == "f" else [-1, TABLE, TABLE + 1]
                array.flat[random.integers(array.size)] = random.choice(odd)
        return arrays

    def build(self):
        """Nothing, if the schedule is refused. The automatic scheduler must always find one."""
        if self.author == "automatic":
            hints = {name: hint for name, hint in self.hints.items() if name not in self.sizes.fixed}
            self.sizes = replace(self.sizes, hints=hints)
            self.directives = next(driver.candidates(self.kernel, self.target, self.sizes))
            return driver.build(self.kernel, self.target, self.sizes, None)
        if self.author == "candidate":
            proposals = driver.candidates(self.kernel, self.target, driver.Sizes(hints=self.hints))
            *_, self.directives = islice(proposals, self.random.choice([1, 1, 1, 2, 3, 4, 6, 10, 20]))
        else:
            self.directives = draw_schedule(self.random, self.kernel, self.target)
        try:
            return driver.build(self.kernel, self.target, self.sizes, self.directives)
        except CompileError as error:
            self.refusal = error.message
            return None

    def check(self):
        """`refused`, `accepted`, or `unchecked` if it is accepted but there is no result to compare."""
        try:
            if not (compiled := self.build()):
                return "refused"
            self.directives = compiled.directives
            verify(compiled.scheduled)
            arrays, runs = self.arrays(), self.runs(compiled)
            wanted = outcome(interpreted, self.kernel, self.numbers, arrays)
            if wanted == "a false promise" or not runs:
                return "unchecked"
            for what, run in runs.items():
                got = outcome(run, self.numbers, arrays)
                if wanted == "a bad index" and not isinstance(got, str):  # right only if that read has no effect
                    for index in range(TABLE):
                        agree(got, outcome(interpreted, self.kernel, self.numbers, mended(arrays, index)), what)
                else:
                    agree(got, wanted, what)
            return "accepted"
        except Exception as error:
            error.add_note(str(self))
            raise

    def runs(self, compiled):
        """The ways to run it. Python would take too long over the tails of very large tiles."""
        if self.device:
            return {"the device": partial(on_device, self.device, compiled.plan)}
        steps, runs = work.count(compiled.scheduled, work.symbols(compiled.scheduled, self.numbers)).steps, {}
        if steps <= 3e4:
            runs["the scheduled kernel"] = partial(interpreted, compiled.scheduled)
        shapes = (extent for buffer in declared(compiled.scheduled.body) for extent in buffer.shape)
        sized = all(extent.free <= {*compiled.scheduled.sizes} for extent in shapes)  # as the language requires
        if steps <= 3e4 and self.seed % 3 == 0 and 0 not in self.sizes.fixed.values() and sized:
            runs["the printed kernel"] = partial(interpreted, driver.prove(parse(compiled.text()).kernels["f"]))
        if steps <= 2e6 and not uses_matrix_units(compiled.plan):
            runs["the plan"] = partial(simulate, compiled.plan)
        return runs


def mended(arrays, index):
    return {n: np.where((a < 0) | (a >= TABLE), index, a) if n[0] == "I" else a for n, a in arrays.items()}


def agree(got, wanted, what):
    if isinstance(got, str) or isinstance(wanted, str):
        assert got == wanted, f"{what} changes the outcome"
        return
    for name, array in wanted.items():
        np.testing.assert_array_equal(got[name], array, f"{what} changes {name}")


def outcome(run, *arguments):
    try:
        with np.errstate(over="ignore"):
            return run(*arguments)
    except BoundsError:
        return "a bad index"
    except Error as error:
        if "not independent" not in str(error):
            raise
        return "a false promise"


def verdict(seed, name):
    """What `check` says or else `faulty`, a line about the fault, and the whole story."""
    try:
        case = Case(seed, None if name == "simulator" else open_device(name))
        return case.check(), "", str(case)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        line = f"{type(error).__name__}: {' '.join(str(error).split())[:170]} ({place.name})"
        return "faulty", line, traceback.format_exc(-8)


def serve(pipe):
    with suppress(EOFError):
        while True:
            pipe.send(verdict(*pipe.recv()))


class Worker:
    """A process that is replaced after it crashes, hangs or upsets its device."""

    process = None

    def ask(self, seed, name):
        if not self.process:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=serve, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        self.pipe.send((seed, name))
        try:
            answer = self.pipe.recv() if self.pipe.poll(PATIENCE) else ("faulty", "DeviceError: no answer", "")
        except (EOFError, OSError):
            answer = "faulty", "DeviceError: the process died", ""
        if answer[1].startswith("DeviceError"):
            self.process.kill()
            self.process = None
        return answer


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int, help="the number of cases, which the devices take in turns")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--device", default="simulator", metavar="NAME[,NAME]")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    parser.add_argument("--show", action="store_true", help="print every case in full")
    options = parser.parse_args()
    names, deadline = options.device.split(","), time.monotonic() + options.seconds
    seeds = range(options.seed, options.seed + options.count)
    kernels = iter([seeds[n : n + len(AUTHORS)] for n in range(0, len(seeds), len(AUTHORS))])

    def run(name):
        worker, results = Worker(), []
        for seed in (seed for group in kernels for seed in group):
            if time.monotonic() > deadline:
                break
            word, line, story = worker.ask(seed, name)
            results.append((name, AUTHORS[seed % len(AUTHORS)], word))
            if line or options.show:
                print(f"--seed {seed} --device {name}: {word} {line}", *[story] * options.show, sep="\n", flush=True)
        return results

    with ThreadPoolExecutor(jobs := max(options.jobs, len(names))) as pool:
        counts = Counter(result for results in pool.map(run, (names * jobs)[:jobs]) for result in results)
    for name, author in sorted({key[:2] for key in counts}):
        totals = (f"{counts[name, author, word]} {word}" for word in ("accepted", "unchecked", "refused", "faulty"))
        print(f"{name}, {author} schedules: {', '.join(totals)}")
    return any(word == "faulty" for *_, word in counts)


if __name__ == "__main__":
    sys.exit(main())

"""A random schedule of a random kernel is refused, or gives the unscheduled kernel's result.

`python tests/test_random_schedules.py FIRST LAST` runs more seeds on the simulator.
"""

import sys
from collections import Counter
from functools import lru_cache, partial
from itertools import islice
from random import Random

import numpy as np
import pytest
from random_kernels import TABLE, draw_kernel
from random_schedules import draw_schedule
from simulator import simulate

from tkc.codegen import emit
from tkc.dsl import parse
from tkc.ir import driver
from tkc.ir.errors import BoundsError, CompileError, Error
from tkc.ir.evaluate import evaluate
from tkc.ir.nodes import Buffer, Var
from tkc.ir.schedule import Schedule
from tkc.ir.target import Target
from tkc.ir.verify import verify
from tkc.runtime.device import Code
from tkc.runtime.interp import interpret
from tkc.runtime.memory import host_type
from tkc.runtime.runner import Runner

SCHEDULES = 5  # of each kernel
TARGETS = [
    Target("opencl", units=2),
    Target("cuda", units=2, subgroup=4),
    Target("glsl", units=2, subgroup=8, max_blocks=3),
    Target("opencl", "cpu", units=2, vector_bytes=32),
]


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
    code = Code(source.units, source.entries, source.options, source.features)
    run = Runner(device, plan, code, device.compile(plan, code)).prepare(numbers)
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
    def __init__(self, seed, target=None):
        self.seed, self.random = seed, Random(seed)
        self.text, self.kernel = kernel_for(seed // SCHEDULES)
        self.target = target or self.random.choice(TARGETS)
        self.numbers = {name: self.random.choice([0, 1, 2, 3, 4, 4, 5, 5, 7, 7, 8, 8, 9, 12, 13]) for name in "MNK"}
        if self.text.count(" for ") <= 2 or self.random.random() < 0.1:
            self.numbers[self.random.choice("MNK")] = self.random.choice([16, 17, 31, 32, 35])
        known = {name: self.random.choice(["fixed", "fixed", "multiple", "symbolic"]) for name in "MNK"}
        self.sizes = driver.Sizes(
            {name: n for name, n in self.numbers.items() if known[name] == "fixed"},
            {name: min(n & -n or 4, 4) for name, n in self.numbers.items() if known[name] == "multiple"},
        )
        self.numbers |= {"gain": 2, "steps": self.random.choice([-1, 3, 100])}
        self.directives = ()

    def __str__(self):
        schedule = Schedule("s", "f", None, self.directives)
        return f"seed {self.seed}: {self.numbers}\n{self.sizes}\n{self.target}\n{self.text}\n{schedule}"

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

    def schedule(self):
        if self.seed % SCHEDULES:
            return draw_schedule(self.random, self.kernel, self.target)
        hints = {name: self.random.choice([self.numbers[name], 64, 1000, 2**16]) for name in "MNK"}
        proposals = driver.candidates(self.kernel, self.target, driver.Sizes(hints=hints))
        return list(islice(proposals, self.random.choice([1, 1, 2, 4, 8])))[-1]

    def check(self, device=None):
        """Whether the schedule is accepted."""
        try:
            self.directives = self.schedule()
            try:
                compiled = driver.build(self.kernel, self.target, self.sizes, self.directives)
            except CompileError as error:
                self.refusal = error.message
                return False
            verify(compiled.scheduled)
            arrays, run = self.arrays(), partial(on_device, device) if device else simulate
            wanted = outcome(interpreted, self.kernel, self.numbers, arrays)
            if wanted != "a false promise":
                agree(outcome(interpreted, compiled.scheduled, self.numbers, arrays), wanted, "the scheduled kernel")
                agree(outcome(run, compiled.plan, self.numbers, arrays), wanted, "the plan")
            return True
        except Exception as error:
            error.add_note(str(self))
            raise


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


def agree(got, wanted, what):
    if isinstance(got, str) or isinstance(wanted, str):
        assert got == wanted, f"{what} changes the outcome"
        return
    for name, array in wanted.items():
        np.testing.assert_array_equal(got[name], array, f"{what} changes {name}")


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_a_schedule_is_refused_or_changes_nothing(first):
    assert sum(Case(seed).check() for seed in range(first, first + 100)) >= 60


@pytest.mark.devices("opencl", "vulkan", "hip", "cuda")
@pytest.mark.parametrize("part", range(4))
def test_a_device_gives_the_same(device, part, request):
    """Devices that are asked for by name get more cases."""
    count = 60 if request.config.getoption("device") else 15 if device.target.language == "glsl" else 4
    assert sum(Case(seed, device.target).check(device) for seed in range(part * 1000, part * 1000 + count * 3, 3))


if __name__ == "__main__":
    print(Counter("accepted" if Case(seed).check() else "refused" for seed in range(*map(int, sys.argv[1:]))))

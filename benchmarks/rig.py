"""Checking and timing one contender on one workload. This runs in worker processes, which may crash."""

import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial

import numpy as np
import torch
from torch import Tensor

import tkc
from tkc import timing, tuner
from tkc.ir.driver import Directives
from tkc.runtime.memory import raw
from tkc.workers import Pool

from . import halide_peers
from .catalogue import WORKLOADS
from .suite import SUITE, Scale

HALIDE = {"halide-adams2019": "Adams2019", "halide-mullapudi": "Mullapudi2016", "halide-li2018": "Li2018"}
TOO_SLOW = {("sgemm_tn", "halide-mullapudi"), ("sgemm_tn", "halide-li2018")}  # right, but many seconds a call

TURNS = {True: (0.03, 0.01), False: (0.15, 0)}  # on a GPU or not: the seconds of a turn, and of a batch

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers are the parallelism
warnings.filterwarnings("ignore", module="torch|benchmarks.torch_peers")
torch.set_float32_matmul_precision("highest")
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


@dataclass(frozen=True)
class Setup:
    workload: str
    scale: Scale
    place: str  # where PyTorch runs: `cuda` or `cpu`


@dataclass(frozen=True)
class Contender:
    label: str
    device: str | None = None  # for tkc; a peer has none
    schedule: str | Directives = "auto"
    form: int = 0  # which of the workload's ways to write it in PyTorch
    general: bool = False  # tkc's code is that of a kernel whose sizes have all varied


def peers(setup: Setup, which: str) -> list[Contender]:
    workload, labels = WORKLOADS[setup.workload], []
    if which != "none" and not workload.rows:
        labels.append("torch")
    if which in ("torch", "all") and workload.compiles:
        labels.append("torch.compile")
    found = [Contender(f"{label}{'*' * n}", form=n) for label in labels for n in range(len(workload.peers))]
    if which == "all" and setup.place == "cpu" and setup.workload in SUITE:
        labels = ["numba", *(HALIDE if halide_peers.interpreter() else ())]
        found += [Contender(label) for label in labels if (setup.workload, label) not in TOO_SLOW]
    return found


def absent_peers(setups: list[Setup], which: str) -> list[str]:
    """A sentence for each peer that was asked for and is not installed."""
    wanted = any(who.label == "numba" for setup in setups for who in peers(setup, which))  # wherever Halide is
    return [halide_peers.ABSENT] if wanted and not halide_peers.interpreter() else []


def kernel_on(setup: Setup, who: Contender) -> tkc.Kernel:
    workload = WORKLOADS[setup.workload]
    kernel = tkc.load(workload.path)[workload.name].on(who.device, schedule=who.schedule)
    kernel.variants.all_vary = who.general
    return kernel


def settle() -> None:
    """Returns once this process is idle: thread pools spin for a while after their work."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return


class Case:
    """A workload's inputs and reference, shared by all its contenders."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.workload = setup, WORKLOADS[setup.workload]
        self.arguments = self.workload.arguments(setup.scale, setup.place)
        self.sizes = self.workload.sizes(setup.scale)
        self.checked: dict[Contender, tuple[Callable[[], object], Callable[[], object], float]] = {}
        self.resident: dict[str, list[object]] = {}

    @cached_property
    def reference(self) -> Tensor:
        reference = self.workload.reference(self.arguments)
        torch.cuda.empty_cache()
        return reference

    @cached_property
    def on_host(self) -> list[object]:
        if self.setup.place == "cpu":
            return [a.numpy() if isinstance(a, Tensor) else a for a in self.arguments]
        return [
            self.host_tensor(a.shape, a.dtype).copy_(a).numpy() if isinstance(a, Tensor) else a for a in self.arguments
        ]

    def host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=self.setup.place == "cuda")

    def as_tensor(self, result: object) -> Tensor:
        if not isinstance(result, tkc.Array):
            return torch.as_tensor(result)
        host = self.host_tensor(result.shape, getattr(torch, result.dtype.name))
        result.device.read(result.handle, raw(host.numpy()))
        return host

    def fresh(self, arguments: list[object], copy: Callable[..., object]) -> list[object]:
        return [copy(a) if n == self.workload.updates else a for n, a in enumerate(arguments)]

    def for_tkc(self, name: str) -> list[object]:
        """Device arrays on a GPU, and NumPy arrays on the CPU."""
        if not (device := tkc.device(name)).is_gpu:
            return self.fresh(self.on_host, np.array)
        if name not in self.resident:
            device.pool.trim(keep=0)  # of the workload before
            self.resident[name] = [device.array(a) if isinstance(a, np.ndarray) else a for a in self.on_host]
        return self.fresh(self.resident[name], device.array)

    def prepare(self, who: Contender) -> tuple[Callable[[], object], Callable[[], object], list[object]]:
        """The public call, the way to wait for it, and its arguments."""
        name, wait = self.setup.workload, torch.cuda.synchronize if self.setup.place == "cuda" else lambda: None
        if who.device:
            kernel, arguments = kernel_on(self.setup, who), self.for_tkc(who.device)
            return partial(kernel, *arguments, **self.sizes), kernel.device.synchronize, arguments
        if who.label.startswith("torch"):
            function, arguments = self.workload.peers[who.form], self.fresh(list(self.arguments), torch.clone)
            if who.label.startswith("torch.compile"):
                options = {"coordinate_descent_tuning": self.setup.place == "cuda"}
                compiled = torch.compile(self.workload.step or function, dynamic=False, options=options)
                function = partial(function, step=compiled) if self.workload.step else compiled
            return partial(function, *arguments), wait, arguments
        arguments = self.fresh(self.on_host, np.array)
        shape, dtype = tuple(self.reference.shape), np.float32 if self.reference.is_floating_point() else np.int32
        if who.label in HALIDE:
            return halide_peers.peer(name, arguments, self.sizes, shape, dtype, HALIDE[who.label]), wait, arguments
        from . import numba_peers

        function = getattr(numba_peers, name)

        def call() -> object:
            if self.workload.updates is not None:
                return function(*arguments)
            function(*arguments, result := np.empty(shape, dtype))
            return result

        return call, wait, arguments

    def check(self, who: Contender) -> tuple[Callable[[], object], Callable[[], object], float]:
        """The call, the wait and the error of a first call. A peer may be ten times less accurate than tkc."""
        if who not in self.checked:
            call, wait, arguments = self.prepare(who)
            result = call()
            wait()
            if self.workload.updates is not None and not isinstance(result, Tensor):
                result = arguments[self.workload.updates]
            error = self.workload.error(self.as_tensor(result), self.reference, self.arguments)
            if not error <= self.workload.tolerance * (1 if who.device else 10):
                raise tkc.Error(f"wrong result: off by {error:.2g} of the largest value")
            self.checked[who] = call, wait, error
        return self.checked[who]


@lru_cache(1)
def case(setup: Setup) -> Case:
    return Case(setup)


def open_device(name: str) -> tuple[str, bool]:
    """Its description, and whether it is a GPU."""
    device = tkc.device(name)
    return device.description, device.is_gpu


def warm(setup: Setup, who: Contender) -> None:
    """Fills the disk cache of the contender's compiler."""
    if who.device:
        workload, kernel = WORKLOADS[setup.workload], kernel_on(setup, who)
        shaped = [
            np.broadcast_to(torch.empty((), dtype=a.dtype).numpy(), a.shape) if isinstance(a, Tensor) else a
            for a in workload.arguments(setup.scale, "meta")
        ]
        kernel.precompile(kernel.solve(*shaped, **workload.sizes(setup.scale)))
    else:
        call, wait, _ = Case(setup).prepare(who)
        call()
        wait()
        del call, _
        torch.cuda.empty_cache()


def sample(setup: Setup, who: Contender) -> tuple[float, float]:
    """The median time of a call, and the error of its result."""
    call, wait, error = case(setup).check(who)
    if setup.place == "cpu":
        settle()
    call()
    return timing.measure(call, wait, *TURNS[setup.scale == "gpu"]), error


def traffic(setup: Setup) -> int:
    """The bytes that a workload bound by memory must move, and 0 for any other."""
    shared = case(setup)
    read = sum(a.nbytes for a in shared.arguments if isinstance(a, Tensor))
    return shared.workload.passes * (read + shared.workload.width * shared.reference.numel())


def copy_bandwidth(place: str) -> float:
    """The bytes a second that PyTorch reads and writes in a large copy."""
    source = torch.rand(1 << 28 if place == "cuda" else 1 << 26, device=place)
    copy = partial(source.clone().copy_, source)
    return 2 * source.nbytes / timing.measure(copy, torch.cuda.synchronize if place == "cuda" else lambda: None, 0.2)


def healthy(place: str, devices: list[str]) -> None:
    """Raises if a fault has cost this process a device."""
    torch.ones(1, device=place).item()
    for device in map(tkc.device, devices):
        device.array(np.ones(1, np.float32)).numpy()


@cache
def builders(jobs: int, devices: tuple[str, ...]) -> Pool:
    """The tuner's workers, kept for the whole run and started before any time box."""
    pool = Pool(jobs)  # a worker opens the devices that it is sent
    for opened in [pool.submit(partial(list, list(map(tkc.device, devices))), 120) for _ in range(jobs)]:
        opened.result()
    return pool


def tune(setup: Setup, device: str, seconds: float, jobs: int, devices: tuple[str, ...]) -> tuner.Tuning:
    shared, pool = case(setup), builders(jobs, devices)
    kernel = kernel_on(setup, Contender(device, device))
    return tuner.search(kernel, tuple(shared.for_tkc(device)), shared.sizes, seconds, pool, False)

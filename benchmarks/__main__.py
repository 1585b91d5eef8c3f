"""Runs the suite. Everything that touches a device happens in a worker, so a crash or a hang costs one result."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import as_completed
from functools import partial
from pathlib import Path

import click
import torch

import tkc
from tkc.workers import Pool, Worker, cores

from . import report, rig
from .catalogue import SUITES, WORKLOADS
from .rig import Contender, Setup

ROUNDS = 3  # contenders take turns, so that a slow spell of the machine falls on all of them
STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


class Run:
    def __init__(self, worker: Worker, jobs: int, limit: float) -> None:
        self.worker, self.jobs, self.limit = worker, jobs, limit
        self.record = {"version": 1, "torch": torch.__version__, "devices": {}, "workloads": {}, "failures": []}
        self.place = "cpu"
        self.failed: set[tuple[str, str]] = set()

    def fail(self, workload: str, label: str, error: Exception) -> None:
        self.failed.add((workload, label))
        self.record["failures"].append({"workload": workload, "contender": label, "error": str(error)})
        say(f"FAILED {workload} {label}: {str(error)[-600:]}")

    def attempt(self, workload: str, label: str, task: Callable[[], object], extra: float = 0) -> object:
        """The task's result, or None. The worker is replaced only if the failure has cost it a device."""
        if (workload, label) in self.failed:
            return None
        try:
            return self.worker.call(task, self.limit + extra)
        except tkc.Error as error:
            self.fail(workload, label, error)
        try:
            self.worker.call(partial(rig.healthy, self.place, list(self.record["devices"])), self.limit)
        except tkc.Error:
            self.worker.stop()
        return None

    def warm(self, contenders: list[tuple[Setup, Contender]]) -> None:
        """Compiles in parallel what will be timed, the slowest compilers first."""
        slow = [(setup, who) for setup, who in contenders if who.label.rstrip("*") != "torch"]
        slow.sort(key=lambda pair: (pair[1].device is not None, pair[0].workload != "jacobi", pair[1].label))
        say(f"compiling {len(slow)} programs in {self.jobs} processes")
        with Pool(self.jobs) as pool:
            tasks = {pool.submit(partial(rig.warm, *pair), self.limit): pair for pair in slow}
            for task in as_completed(tasks):
                if "out of time" in str(error := task.exception()):  # other failures get a second chance
                    self.fail(tasks[task][0].workload, tasks[task][1].label, error)

    def tuned(self, setup: Setup, device: str, seconds: float, row: dict) -> list[Contender]:
        if (setup.workload, device) in self.failed:
            return []
        label, task = (
            f"{device} tuned",
            partial(rig.tune, setup, device, seconds, self.jobs, tuple(self.record["devices"])),
        )
        if not (tuning := self.attempt(setup.workload, label, task, 2 * seconds)):
            return []
        say(f"  {setup.workload} {label}: {tuning}")
        row["trials"][device] = [
            {
                **vars(trial),
                "directives": list(map(str, trial.directives)),
                "seconds": None if trial.failure else trial.seconds,
                "best": trial is tuning.best,
            }
            for trial in tuning.trials
        ]
        return [Contender(label, device, tuning.best.directives)]

    def measure(self, setup: Setup, contenders: list[Contender], tune: float) -> None:
        name = setup.workload
        row = {"file": WORKLOADS[name].path.name, "peers": {}, "tkc": {}, "errors": {}, "trials": {}}
        row["bytes"] = self.attempt(name, "reference", partial(rig.traffic, setup))
        for device in self.record["devices"] if tune else ():
            contenders = contenders + self.tuned(setup, device, tune, row)
        samples: dict[Contender, list[float]] = {who: [] for who in contenders}
        for _ in range(ROUNDS):
            fastest = min((min(times) for who, times in samples.items() if times and not who.device), default=0)
            for who, times in samples.items():
                if times and not who.device and times[0] > 3 * fastest:
                    continue  # it will not be the best peer
                task = partial(rig.sample, setup, who)
                if found := self.attempt(name, who.label, task):
                    times.append(found[0])
                    row["errors"][who.label] = found[1]
        for who, times in samples.items():
            if (name, who.label) not in self.failed:
                row["tkc" if who.device else "peers"][who.label] = statistics.median(times)
        self.record["workloads"][name] = row
        cells = zip(["", "peer ", *(f"{c} " for c in self.record["columns"])], report.line(self.record, name))
        say(" | ".join(title + text for title, text in cells if text))


@click.command(context_settings={"show_default": True})
@click.option("--device", "devices", default="", help="Devices of one piece of hardware, such as cuda,opencl,vulkan.")
@click.option("--suite", type=click.Choice(list(SUITES)), default="main")
@click.option("--only", default="", help="Workloads, such as blur,jacobi.")
@click.option("--tune", default=0.0, metavar="SECONDS", help="Also tune each kernel on each device for this long.")
@click.option("--general", is_flag=True, help="Also time the code that serves any sizes.")
@click.option("--peers", type=click.Choice(["all", "torch", "eager", "none"]), default="all",
              help="`torch` is eager PyTorch and torch.compile; `all` adds Halide and Numba on the CPU.")  # fmt: skip
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="build/benchmarks")
@click.option("--scale", type=click.Choice(["small", "odd", "cpu", "gpu"]), help="Sizes; by default the device's.")
@click.option("--jobs", type=click.IntRange(1), default=max(2, min(cores() - 2, 16)), help="Processes that compile.")
@click.option("--limit", default=300.0, metavar="SECONDS", help="The longest that one compile or timing may take.")
def main(
    devices: str,
    suite: str,
    only: str,
    tune: float,
    general: bool,
    peers: str,
    out: Path,
    scale: str | None,
    jobs: int,
    limit: float,
) -> None:
    """Check every workload against a float64 reference, and time tkc and its peers on it.

    Writes results.md, results.json and benchmark.png. Exits with 1 if tkc failed anywhere.
    """
    names = only.split(",") if only else list(SUITES[suite])
    if unknown := set(names) - set(WORKLOADS):
        raise click.BadParameter(f"no {', '.join(unknown)} among {', '.join(WORKLOADS)}", param_hint="--only")
    out.mkdir(parents=True, exist_ok=True)
    with Worker() as worker:
        run, kinds = Run(worker, jobs, limit), set()
        for device in devices.split(",") if devices else [tkc.device().name]:
            if found := run.attempt("device", device, partial(rig.open_device, device)):
                run.record["devices"][device] = found[0]
                kinds.add(found[1])
                say(f"{device}: {found[0]}")
        if len(kinds) != 1:
            raise click.ClickException("the devices must be all GPUs or all CPUs" if kinds else "no device works")
        if kinds == {True} and torch.cuda.is_available():
            run.place = "cuda"
        elif kinds == {True} and peers != "none":
            raise click.ClickException("PyTorch cannot use this GPU: pass --peers none")
        extras = ["", *[" tuned"] * bool(tune), *[" general"] * general]
        columns = [f"{device}{extra}" for device in run.record["devices"] for extra in extras]
        run.record |= {"scale": scale or ("gpu" if True in kinds else "cpu"), "columns": columns, "tune": tune}
        ours = [Contender(device, device) for device in run.record["devices"]]
        ours += [Contender(f"{who.label} general", who.device, general=True) for who in ours if general]
        setups = [Setup(name, run.record["scale"], run.place) for name in names]
        contenders = {setup: rig.peers(setup, peers) + ours for setup in setups}
        run.warm([(setup, who) for setup in setups for who in contenders[setup]])
        run.record["copy_bandwidth"] = run.attempt("copy", "torch", partial(rig.copy_bandwidth, run.place)) or 0
        for setup in setups:
            run.measure(setup, contenders[setup], tune)
            (out / "results.json").write_text(json.dumps(run.record, indent=1))
    print(f"\n{report.table(run.record)}", flush=True)
    report.write(run.record, out)
    sys.exit(any(label in columns or workload == "device" for workload, label in run.failed))


if __name__ == "__main__":
    main()

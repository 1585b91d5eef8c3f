"""What the commands do."""

__lazy_modules__ = ["tkc", "tkc.ir"]  # from Python 3.15, a command loads only the parts that it uses

import io
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tokenize import TokenError

import click
import numpy as np

from . import compare, files, inputs, timing, work
from .ir import driver
from .ir.errors import ArgumentError, DeviceError, PerformanceWarning
from .ir.nodes import Number
from .ir.plan import Plan
from .ir.schedule import Schedule
from .ir.target import Target
from .kernel import Kernel
from .module import load
from .runtime import registry
from .runtime.device import Device
from .runtime.memory import Array, HostArray, dense, host_type
from .runtime.runner import check
from .signature import Signature

RUN_STEPS, BENCH_STEPS = 2e8, 2e9  # the work to aim at where sizes are ours to choose
PATIENCE = 8  # `--check` runs the loops in order for up to about this many seconds
PRINTED = 64  # elements of a result, past which it is abridged
LEXERS = {"glsl": "glsl", "opencl": "c", "hip": "cuda", "cuda": "cuda"}


@dataclass(frozen=True)
class Request:
    """The options that the commands share."""

    file: Path
    name: str | None
    sizes: dict[str, int]
    schedule: str | None
    constants: dict[str, str]
    device: str | None
    target: str | None = None
    arch: str | None = None
    given: dict[str, str] = field(default_factory=dict)
    seed: int = 0

    def kernels(self) -> list[Kernel]:
        found = load(self.file, **self.constants).kernels
        if not found or self.name not in (None, *found):
            wanted = f" {self.name!r}; it has {', '.join(found)}" if found else ""
            raise ArgumentError(f"{self.file} has no kernel{wanted}")
        chosen = [kernel for name, kernel in found.items() if self.name in (None, name)]
        _known("size", self.sizes, [size for kernel in chosen for size in kernel.signature.sizes])
        owners = [kernel for kernel in chosen if any(s.name == self.schedule for s in kernel.schedules)] or chosen
        return [kernel.on(schedule=self.schedule) if kernel in owners else kernel for kernel in chosen]

    def kernel(self) -> Kernel:
        if len(kernels := self.kernels()) > 1:
            raise ArgumentError(
                f"{self.file} has several kernels: choose with -k from {', '.join(k.name for k in kernels)}"
            )
        return kernels[0]

    def place(self) -> tuple[Target, Device | None]:
        """What to compile for: a named target, or else a device."""
        from .codegen.targets import target_for

        if self.target and self.device:
            raise ArgumentError("give either --target or --device")
        if self.target:
            return target_for(self.target, self.arch), None
        if self.arch:
            raise ArgumentError("--arch needs --target")
        if (device := registry.device(self.device)).name.startswith("interp"):
            raise ArgumentError("interp runs no generated code: name another device, or a target with -t")
        return device.target, device

    def build(self, kernel: Kernel) -> tuple[str, driver.Compiled]:
        """The name of the schedule in force, and what it gives."""
        target, device = self.place()
        sizes = kernel.signature.fixed_sizes(self.sizes)
        if len(sizes) == len(kernel.ir.sizes):
            kernel.shapes(sizes)
        label, directives = kernel.choose(target, kernel.tuned(sizes, device) if device else None)
        return label, driver.build(kernel.ir, target, driver.Sizes(sizes), directives)

    def call(self, kernel: Kernel, steps: float) -> tuple[compare.Arguments, dict[str, HostArray | Array]]:
        """Runs the kernel once, and gives its arguments and results."""
        signature = kernel.signature
        _known("input", self.given, signature.positional)
        tensors = {n: _read(Path(path), signature, n) for n, path in self.given.items() if n in signature.tensors}
        scalars = {n: signature.converters[n](_number(n, text)) for n, text in self.given.items() if n not in tensors}
        sizes = signature.given_sizes(self.sizes)
        used = {var.name for name in tensors for extent in signature.tensors[name].shape for var in extent.free}
        solver = Signature(replace(kernel.ir, sizes=tuple(s for s in kernel.ir.sizes if s.name in {*used, *sizes})))
        sizes = solver.solve({name: (array.shape, array.dtype) for name, array in tensors.items()}, sizes)
        values = inputs.choose(
            kernel.ir, {**sizes, **scalars}, steps if kernel.device.name != "interp:0" else compare.INTERP_STEPS
        )
        check(kernel.ir.requires, work.symbols(kernel.ir, values))
        for name, shape in kernel.shapes({name: int(values[name]) for name in signature.sizes}).items():
            kernel.device.pool.layout(shape, host_type(signature.tensors[name].dtype))  # refuses one that is too large
        chosen = ", ".join(f"{name}={_brief(values[name])}" for name in [*signature.sizes, *signature.converters])
        click.echo(f"{click.style(kernel.name, bold=True)}({chosen}) on {kernel.device}")
        return compare.run_random(kernel, values, tensors, self.seed)


def _known(kind: str, given: Mapping[str, object], names: list[str]) -> None:
    if unknown := [name for name in given if name not in names]:
        raise ArgumentError(
            f"there is no {kind} {unknown[0]}; the {kind}s are: {', '.join(dict.fromkeys(names)) or 'none'}"
        )


def _number(name: str, text: str) -> Number:
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    raise ArgumentError(f"{name} is a scalar, and {text!r} is not a number")


def _brief(number: Number) -> Number:
    """Without the digits that rounding to `f32` adds."""
    return float(f"{number:.7g}") if isinstance(number, float) else number


def _read(path: Path, signature: Signature, name: str) -> HostArray:
    with path.open("rb") as file:
        try:
            array: HostArray = np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, SyntaxError, OverflowError, TypeError, TokenError) as error:
            raise ArgumentError(f"{path} is not a .npy file of numbers: {error}") from None
    if array.dtype == "V2" and (dtype := signature.tensors[name].dtype).name == "bf16":  # as NumPy saves that type
        return array.view(host_type(dtype))
    return dense(array)


def _npy(array: HostArray | Array) -> bytes:
    np.save(file := io.BytesIO(), np.asarray(array), allow_pickle=False)
    return file.getvalue()


def _show(text: str, language: str = "tk") -> None:
    if sys.stdout.isatty():
        from pygments import highlight
        from pygments.formatters import TerminalFormatter
        from pygments.lexers import get_lexer_by_name

        from .highlight import TkLexer

        text = highlight(
            text, get_lexer_by_name(LEXERS[language]) if language in LEXERS else TkLexer(), TerminalFormatter()
        )
    click.echo(text.rstrip("\n"))


def _warn(compiled: driver.Compiled) -> None:
    for message in compiled.warnings:
        warnings.warn(message, PerformanceWarning, stacklevel=1)


def run(request: Request, outputs: Mapping[str, Path], checked: bool) -> None:
    kernel = request.kernel().on(registry.device(request.device))
    _known("result", outputs, [p.name for p in kernel.ir.params if p.mode in ("out", "inout")])
    arguments, results = request.call(kernel, compare.judge(kernel.device)[1] if checked else RUN_STEPS)
    for name, array in results.items():
        values = np.asarray(array)
        if values.ndim > 2 and values.size > PRINTED:  # only its first and last rows
            values = values.reshape(-1, values.shape[-1])
        shown = np.array2string(values, 110, 5, threshold=PRINTED, edgeitems=3)
        declared = f"{kernel.signature.tensors[name].dtype}{list(array.shape) or ''}"
        click.echo(f"{name}: {declared} ={chr(10) if array.ndim > 1 else ' '}{shown}")
    if checked:
        for line in compare.audit(kernel, arguments, results, PATIENCE):
            click.echo(f"{click.style('check:', fg='green', bold=True)} {line}")
    files.write({path: _npy(results[name]) for name, path in outputs.items()})


def bench(request: Request, seconds: float) -> None:
    kernel = request.kernel().on(device := registry.device(request.device))
    arguments, results = request.call(kernel, BENCH_STEPS)
    resident = {name: device.array(a) if isinstance(a, np.ndarray) else a for name, a in arguments.items()}
    call = partial(kernel, **resident)
    call()
    taken = timing.measure(call, device.synchronize, seconds)
    counted = work.count(kernel.ir, work.symbols(kernel.ir, arguments))
    sizes = kernel.solve(**resident)
    label = kernel.choose(device.target, kernel.tuned(sizes))[0]
    click.echo(f"  time      {click.style(timing.duration(taken), bold=True)} with the schedule {label}")
    if device.name.startswith("interp") or not any(result.nbytes for result in results.values()):
        return
    roof = timing.roofline(device)
    moved, done = counted.traffic / taken, counted.flops / taken
    click.echo(f"  memory    {moved / 1e9:,.1f} GB/s, where a copy reaches {roof.bandwidth / 1e9:,.1f}")
    if counted.guessed:
        done = 0
        click.echo("  compute   not counted, since data decides how long some loops run")
    else:
        click.echo(f"  compute   {done / 1e9:,.1f} GFLOP/s, where f32 multiply-adds reach {roof.flops / 1e9:,.1f}")
    share, bound = max((moved / roof.bandwidth, "memory"), (done / roof.flops, "compute"))
    click.echo(f"  roofline  {click.style(f'{share:.0%}', bold=True)} of the bound set by {bound}")


def tune(request: Request, seconds: float, jobs: int | None) -> None:
    from . import tuner

    kernel = request.kernel().on(registry.device(request.device))
    tuning = tuner.tune(kernel, (), request.call(kernel, BENCH_STEPS)[0], seconds, jobs=jobs)
    _show(str(Schedule("tuned", kernel.name, kernel.device.target.kind, tuning.best.directives)))
    click.echo(f"{'interrupted: ' * tuning.interrupted}{click.style(str(tuning), bold=True)}")
    click.echo(f"the best gives the first schedule's results, and that one {tuning.verdict}")
    click.echo(f"stored in {tuning.path}")


def explain(request: Request) -> None:
    from .explain import explain

    kernel, (target, device) = request.kernel(), request.place()
    at = f"at {', '.join(f'{name}={n}' for name, n in request.sizes.items())} " if request.sizes else ""
    place = f"on {device}" if device else f"for {target.language} {target.arch or target.kind}"
    _show(explain(kernel.ir, *request.build(kernel), at + place))


def compile_(request: Request, form: str, output: Path | None) -> None:
    from .codegen import emit

    _, compiled = request.build(request.kernel())
    _warn(compiled)
    if form == "binary":
        _write_binaries(compiled.plan, output)
        return
    text = compiled.text() if form == "tk" else emit(compiled.plan).text
    if output:
        files.write({output: text.encode()})
    else:
        _show(text, "tk" if form == "tk" else compiled.plan.target.language)


def _write_binaries(plan: Plan, output: Path | None) -> None:
    from .codegen import emit
    from .runtime.compilers import compile_binary

    source, target = emit(plan), plan.target
    binaries = [compile_binary(target.language, unit, source.options, target.arch) for unit in source.units]
    if not binaries:
        raise ArgumentError(f"{plan.name} launches nothing, so it has no binary")
    if output and len(binaries) > 1:
        paths = [output.parent / f"{output.stem}.{n}{output.suffix}" for n in range(len(binaries))]
        files.write(dict(zip(paths, binaries)))
        click.echo(f"wrote one file for each shader: {', '.join(map(str, paths))}", err=True)
    elif output:
        files.write({output: binaries[0]})
    elif len(binaries) > 1 or sys.stdout.isatty():
        raise ArgumentError("name a file for the binary with -o")
    else:
        click.echo(binaries[0], nl=False)


def export(request: Request, folder: Path) -> None:
    from .codegen.export import export
    from .runtime.compilers import compile_binary

    plans = []
    for kernel in request.kernels():
        _warn(compiled := request.build(kernel)[1])
        plans.append(compiled.plan)
    made = export(
        plans, request.file.stem, partial(compile_binary, plans[0].target.language, arch=plans[0].target.arch)
    )
    folder.mkdir(parents=True, exist_ok=True)
    files.write({folder / name: text.encode() if isinstance(text, str) else text for name, text in made.items()})
    click.echo(f"wrote {', '.join(made)} in {folder}")


def devices() -> None:
    from .explain import size

    found, absent = registry.survey()
    default = None
    with suppress(DeviceError):
        default = registry.device()
    for device in found:
        facts = [device.description]
        if device.name != "interp:0":
            facts += [device.target.arch, f"{device.target.units} {'units' if device.is_gpu else 'cores'}"]
            facts.append(f"tensors up to {size(device.max_bytes)}")
        mark = click.style(" (default)", fg="green") if device is default else ""
        click.echo(f"{click.style(f'{device.name:10}', bold=True)} {', '.join(filter(None, facts))}{mark}")
    for name, why in absent.items():
        click.echo(f"{click.style(f'{name:10}', dim=True)} absent: {why}")

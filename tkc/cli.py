"""The `tkc` command: its options and its errors. The work is in `commands.py`, which loads only when needed."""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from .ir.errors import CompileError, Error

type Command = Callable[..., None]
type Option = Callable[[Command], Command]


class Assignments(click.ParamType):  # type: ignore[type-arg]
    """`NAME=VALUE`, or for sizes several with commas between them."""

    name = "name=value"

    def __init__(self, sizes: bool = False) -> None:
        self.sizes = sizes

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, object]:
        pairs: dict[str, object] = {}
        for item in value.split(",") if self.sizes else [value]:
            name, equals, text = item.partition("=")
            if not equals or not name.strip() or not text:
                self.fail(f"expected NAME=VALUE, not {item!r}", param, ctx)
            pairs[name.strip()] = (
                click.IntRange(0).convert(click.INT(text, param, ctx), param, ctx) if self.sizes else text
            )
        return pairs


def _merged(_context: click.Context, _param: click.Parameter, given: tuple[dict[str, object], ...]) -> object:
    return {name: value for pairs in given for name, value in pairs.items()}


def _assignments(*names: str, metavar: str, help: str, sizes: bool = False) -> Option:
    return click.option(*names, type=Assignments(sizes), multiple=True, callback=_merged, metavar=metavar, help=help)


def _complete_kernel(context: click.Context, _param: click.Parameter, start: str) -> list[CompletionItem]:
    from .module import load

    try:
        kernels = load(context.params.get("file") or context.args[0]).kernels
    except (Error, OSError, IndexError):
        return []
    return [CompletionItem(name) for name in kernels if name.startswith(start)]


def _complete_device(_context: click.Context, _param: click.Parameter, start: str) -> list[str]:
    from .runtime.registry import BACKENDS

    return [name for name in BACKENDS if name.startswith(start)]


def _options(*options: Option) -> Option:
    def decorate(function: Command) -> Command:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


PATH = click.Path(path_type=Path, readable=False)

define: Option = _assignments("-D", "constants", metavar="NAME=VALUE", help="Override a constant, as in -D Half=bf16.")
subject: Option = _options(
    click.argument("file", type=PATH),
    click.option("-k", "--kernel", "name", metavar="NAME", shell_complete=_complete_kernel,
                 help="The kernel, if the file has several."),
    _assignments("--size", "sizes", sizes=True, metavar="M=64,N=64", help="Fix sizes."),
    click.option("--schedule", metavar="NAME", help="A schedule of the file, or `auto`.  [default: a stored tuning, "
                 "else the first that fits, else `auto`]"),
    define,
    click.option("-d", "--device", metavar="NAME", shell_complete=_complete_device,
                 help="One that `tkc devices` lists, such as cuda or opencl:1."),
)  # fmt: skip
target: Option = _options(
    click.option("-t", "--target", type=click.Choice(["glsl", "opencl", "hip", "cuda"]),
                 help="The language; no device is needed.  [default: that of the device]"),
    click.option("--arch", metavar="NAME", help="With -t: gfx1100, sm_90, vulkan1.1, cpu and so on."),
)  # fmt: skip
arguments: Option = _options(
    _assignments("-i", "--input", "given", metavar="NAME=VALUE",
                 help="A tensor's .npy file or a scalar's value.  [default: random]"),
    click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Of the random inputs."),
)  # fmt: skip


def complain(text: str, word: str = "error:", colour: str = "red") -> None:
    click.echo(text.replace(word, click.style(word, fg=colour, bold=True), 1), err=True)


def message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"error: {error.filename}: {error.strerror}"
    return str(error) if isinstance(error, CompileError) else f"error: {str(error) or 'out of memory'}"


class Main(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}", "warning:", "yellow")
            try:
                return super().invoke(ctx)
            except BrokenPipeError:  # click knows what to do
                raise
            except (Error, OSError, MemoryError) as error:
                complain(message(error))
                ctx.exit(1)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group("tkc", cls=Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tkc")
def main() -> None:
    """Compile plain loops in .tk files to fast GLSL, OpenCL, HIP and CUDA, and run them.

    \b
      tkc run matmul.tk --check
      tkc bench matmul.tk --size M=1024,K=1024,N=1024
      tkc compile matmul.tk -t hip --arch gfx1100

    \b
    For completion, put this in your shell's start-up file (or zsh_source, fish_source):
      eval "$(_TKC_COMPLETE=bash_source tkc)"
    """


@main.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=PATH)
@define
def check(files: tuple[Path, ...], constants: dict[str, str]) -> None:
    """Check types, bounds and schedules, without a device."""
    from .module import load

    failed = False
    for file in files:
        try:
            kernels = load(file, **constants).kernels.values()
        except (Error, OSError) as error:
            complain(message(error))
            failed = True
        else:
            counts = {"kernel": len(kernels), "schedule": sum(len(kernel.schedules) for kernel in kernels)}
            click.echo(f"{file}: ok, " + " and ".join(f"{n} {word}{'s' * (n != 1)}" for word, n in counts.items()))
    sys.exit(int(failed))


@main.command()
@subject
@arguments
@_assignments("-o", "--output", "outputs", metavar="NAME=FILE", help="Save a result as .npy.")
@click.option("--check", is_flag=True, help="Compare with the kernel's loops run in order.")
def run(outputs: dict[str, str], check: bool, **options: Any) -> None:
    """Run a kernel and print its results.

    Inputs that are not given are random, and sizes that nothing fixes are chosen.
    """
    from . import commands

    commands.run(commands.Request(**options), {name: Path(path) for name, path in outputs.items()}, check)


@main.command()
@subject
@arguments
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1, metavar="S", help="Of timing.  [default: 1]")
def bench(seconds: float, **options: Any) -> None:
    """Time a kernel against the device's roofline.

    Prints the median time of a call on device arrays, its GB/s and GFLOP/s, and their share of what a copy and a
    loop of multiply-adds reach on the device.
    """
    from . import commands

    commands.bench(commands.Request(**options), seconds)


@main.command()
@subject
@arguments
@click.option("--seconds", type=float, default=60, metavar="S", help="The time box.  [default: 60]")
@click.option("-j", "--jobs", type=click.IntRange(1, 256), metavar="N", help="Processes that compile.")
def tune(seconds: float, jobs: int | None, **options: Any) -> None:
    """Search for the fastest schedule, and store it.

    Tries the automatic scheduler's candidates and the tune(...) values of the file's schedules, or only those of
    --schedule. The best goes to NAME.tuned.json beside the file, for later calls at these sizes on this hardware.
    Ctrl-C keeps the best so far.
    """
    from . import commands

    commands.tune(commands.Request(**options), seconds, jobs)


@main.command()
@subject
@target
def explain(**options: Any) -> None:
    """Show a kernel's schedule, loops, checks, launches and memory.

    All but the schedule is comments, so the output can be appended to the file.
    """
    from . import commands

    commands.explain(commands.Request(**options))


@main.command("compile")
@subject
@target
@click.option("--emit", type=click.Choice(["source", "tk", "binary"]), default="source",
              help="Source code, the scheduled kernel as .tk, or SPIR-V, a code object or a cubin.")  # fmt: skip
@click.option("-o", "--output", type=PATH, help="The file to write.  [default: standard output]")
def compile_(emit: str, output: Path | None, **options: Any) -> None:
    """Generate a kernel's code. Sizes that are not given stay symbolic."""
    from . import commands

    commands.compile_(commands.Request(**options), emit, output)


@main.command()
@subject
@target
@click.option("-o", "--output", type=PATH, required=True, metavar="FOLDER", help="Where the files go.")
def export(output: Path, **options: Any) -> None:
    """Write kernels as C that needs no Python.

    Gives a header and source with one function a kernel, the device code and a JSON manifest. Without -k it takes
    every kernel of the file.
    """
    from . import commands

    commands.export(commands.Request(**options), output)


@main.command()
def devices() -> None:
    """List the devices, and say how to get those that are absent."""
    from . import commands

    commands.devices()


@main.command()
@click.option("--stdio", is_flag=True, hidden=True, expose_value=False)  # some editors pass it
def lsp() -> None:
    """Serve editors errors and hovers, on standard input and output."""
    try:
        from .lsp import serve
    except ImportError as error:
        raise Error(f"{error}; install tkc with its `lsp` extra: pip install '.[lsp]'") from None
    serve()

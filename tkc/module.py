"""From a file or a text to its kernels."""

import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from . import cache
from .ir import nodes
from .ir.errors import CompileError
from .ir.schedule import Schedule
from .kernel import Definition, Kernel

MAX_READ = 1 << 26  # characters; the parser refuses far fewer


class Origin(NamedTuple):
    """All that a module is made from."""

    text: str
    file: str  # for messages
    path: Path | None
    constants: bytes  # pickled

    def define(self) -> dict[str, Definition]:
        key = cache.digest(cache.compiler_digest(), self.text, self.file, self.constants)
        return {
            kernel.name: Definition(kernel, schedules, digest, cache.digest(key, kernel.name), self)
            for kernel, schedules, digest in cache.remember(key, self._check)
        }

    def _check(self) -> list[tuple[nodes.Kernel, tuple[Schedule, ...], str]]:
        from . import dsl
        from .ir import driver, printer

        program = dsl.parse(self.text, self.file, pickle.loads(self.constants))
        checked = []
        for name, kernel in program.kernels.items():
            proved = driver.prove(kernel)
            schedules = tuple(schedule for schedule in program.schedules if schedule.kernel == name)
            for schedule in schedules:
                driver.schedule(proved, schedule.directives)
            checked.append((proved, schedules, cache.digest(printer.show(kernel))))
        return checked


class Module:
    """The kernels of one file, as attributes and by name."""

    def __init__(self, text: str, file: str, path: Path | None, constants: Mapping[str, object]) -> None:
        try:
            origin = Origin(text, file, path, pickle.dumps(dict(sorted(constants.items()))))
        except (pickle.PicklingError, TypeError, AttributeError):
            raise CompileError("a constant must be a number, a type or a table") from None
        self._file = file
        self.kernels = {name: Kernel(definition) for name, definition in origin.define().items()}

    def __getitem__(self, name: str) -> Kernel:
        if name not in self.kernels:
            raise KeyError(self._missing(name))
        return self.kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        if "kernels" not in vars(self):  # while it is being unpickled
            raise AttributeError(name)
        if name not in self.kernels:
            raise AttributeError(self._missing(name))
        vars(self)[name] = self.kernels[name]
        return self.kernels[name]

    def _missing(self, name: str) -> str:
        return f"{self._file} has no kernel {name!r}; it has {', '.join(self.kernels) or 'none'}"

    def __iter__(self) -> Iterator[str]:
        return iter(self.kernels)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self.kernels})

    def __repr__(self) -> str:
        return f"<module {self._file}: {', '.join(self.kernels)}>"


def parse(text: str, /, **constants: object) -> Module:
    """Checks the kernels and schedules in `text`. Keywords override its constants."""
    return Module(text, "<string>", None, constants)


def load(path: str | os.PathLike[str], /, **constants: object) -> Module:
    """Checks the kernels and schedules in a `.tk` file. Keywords override its constants."""
    try:
        with open(path, encoding="utf-8") as file:
            text = file.read(MAX_READ)
    except UnicodeDecodeError as error:
        raise CompileError(f"{os.fspath(path)} is not UTF-8 text: {error.reason} at byte {error.start}") from None
    return Module(text, os.fspath(path), Path(path).absolute(), constants)

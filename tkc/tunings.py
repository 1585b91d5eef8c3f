"""The files in which tuning results are kept: `NAME.tuned.json` beside `NAME.tk`, or one in the cache folder."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from tkc.ir.errors import Error, PerformanceWarning

from . import cache

if TYPE_CHECKING:
    from tkc.ir.schedule import Directives
    from tkc.runtime.device import Device

VERSION = 1


@dataclass(frozen=True)
class Entry:
    kernel: str
    digest: str  # of the kernel's content, so that an edit retires the entry
    device: str
    sizes: dict[str, int]
    microseconds: float
    schedule: list[str]

    def __post_init__(self) -> None:
        lines = isinstance(self.schedule, list) and all(isinstance(line, str) for line in self.schedule)
        if not lines or not isinstance(self.sizes, dict):
            raise TypeError("an entry needs a table of sizes and a list of directives")

    @property
    def key(self) -> tuple[str, str, dict[str, int]]:
        return self.digest, self.device, self.sizes


def device_key(device: Device) -> str:
    """The same on every machine with this hardware, whatever its driver's version."""
    return f"{device.name.partition(':')[0]}: {device.description}"


def paths(origin: Path | None) -> list[Path]:
    """Where the tunings of the kernels from the file `origin` may be, in order of precedence."""
    return [*([origin.with_suffix(".tuned.json")] if origin else []), cache.directory() / "tunings.json"]


def read(path: Path) -> tuple[Entry, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return _read(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(32)
def _read(path: Path, _state: object) -> tuple[Entry, ...]:
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != VERSION:
            raise Error(f"{path} has version {content['version']}, which needs a later tkc")
        return tuple(Entry(*(entry[field.name] for field in fields(Entry))) for entry in content["tunings"])
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise Error(f"cannot read the tunings in {path} ({type(error).__name__}: {error})") from None


def lookup(origin: Path | None, digest: str, device: str, sizes: Mapping[str, int]) -> str | None:
    """The stored directives, one a line."""
    for path in paths(origin):
        try:
            for entry in read(path):
                if entry.key == (digest, device, sizes):
                    return "\n".join(entry.schedule)
        except Error as error:
            warnings.warn(f"{error}; going on without them", PerformanceWarning, stacklevel=2)
    return None


def destination(origin: Path | None) -> Path:
    """The file that new results go to. One that cannot be read is refused, never replaced."""
    *beside, shared = paths(origin)
    path = next((path for path in beside if os.access(path.parent, os.W_OK)), shared)
    read(path)
    return path


def store(path: Path, entry: Entry) -> None:
    """Adds an entry, in place of any for the same kernel, device and sizes."""
    from filelock import FileLock

    from . import files

    try:
        cache.directory().mkdir(parents=True, exist_ok=True)
        with FileLock(cache.directory() / "tunings.lock"):
            entries = [*(old for old in read(path) if old.key != entry.key), entry]
            entries.sort(key=lambda e: (e.kernel, e.device, list(e.sizes.values())))
            content = {"version": VERSION, "tunings": [asdict(e) for e in entries]}
            files.write({path: f"{json.dumps(content, indent=2, ensure_ascii=False)}\n".encode()})
    except OSError as error:
        raise Error(f"cannot store the tuning in {path}: {error}") from None


def directives(text: str) -> Directives:
    from tkc.dsl import parse

    block = "".join(f"    {line}\n" for line in [*text.splitlines(), "pass"])
    return parse(f"schedule tuned for k:\n{block}kernel k():\n    pass\n", "<stored tuning>").schedules[0].directives

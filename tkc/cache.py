"""The cache on disk: a file for each entry, named by a hash of all that the entry depends on.

A file is written under another name and then renamed, so processes need no lock. It starts with a checksum, so a
damaged one is only a miss. Where nothing can be written, everything is compiled anew.
"""

__lazy_modules__ = ["tempfile"]

import hashlib
import itertools
import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

MAX_BYTES = 512 << 20
SWEEP_EVERY = 64  # writes, starting with a process's first
_writes = itertools.count()


def directory() -> Path:
    if chosen := os.environ.get("TKC_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("tkc")


def write_atomically(path: Path, data: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def digest(*parts: object) -> str:
    """The parts must have a `repr` that is complete, and the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@cache
def compiler_digest() -> str:
    """A hash of tkc's own code, grammar and templates."""
    total = hashlib.sha256()
    root = os.path.dirname(__file__)
    folders = [root]
    if not os.path.isdir(os.path.join(root, "ir")):  # a checkout without links, where the folders lie beside `tkc`
        folders += [os.path.join(root, os.pardir, name) for name in ("codegen", "dsl", "ir", "runtime")]
    for folder in folders:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name == "__pycache__" or entry.name.startswith("."):
                continue
            if entry.is_dir():
                folders.append(entry.path)
            else:
                with open(entry.path, "rb") as file:
                    total.update(os.fsencode(entry.name) + b"\0" + file.read())
    return total.hexdigest()


def remember[T](key: str, make: Callable[[], T], anew: bool = False) -> T:
    """What an earlier `make` gave for this key, in any process, or else what it gives now."""
    path = directory() / "code" / key
    with suppress(OSError):
        data = path.read_bytes()
        if not anew and data[:32] == hashlib.sha256(key.encode() + data[32:]).digest():
            with suppress(OSError):
                os.utime(path)
            stored: T = pickle.loads(data[32:])
            return stored
    made = make()
    with suppress(OSError, RecursionError):
        data = pickle.dumps(made)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(key.encode() + data).digest() + data)
        if next(_writes) % SWEEP_EVERY == 0:
            _sweep(path.parent)
    return made


def _sweep(folder: Path) -> None:
    """Removes the entries that have gone unused for longest, until the rest fit."""
    entries = []
    for path in folder.iterdir():
        with suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES:
            with suppress(OSError):
                path.unlink()

"""Sets up PoCL, the OpenCL driver for CPUs. It takes its settings from the environment, where the user's own win."""

import atexit
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tkc.ir.errors import DeviceError

NAME = "Portable Computing Language"
PREFIX = "tkc-kernels-"
THREAD_COUNTS = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")  # its name before PoCL 4, and since


def require_linker() -> None:
    """PoCL would end the process at the first launch."""
    if not shutil.which("ld"):
        raise DeviceError("PoCL needs the linker `ld` on the PATH: install binutils (Debian: apt install binutils)")


@contextmanager
def starting() -> Iterator[None]:
    """Goes around the first use of OpenCL in a process."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    settings = {"PYOPENCL_NO_CACHE": "1"}  # its cache needs a writable home
    if cores and os.environ.keys().isdisjoint(THREAD_COUNTS):
        settings |= dict.fromkeys(THREAD_COUNTS, str(len(cores)))  # PoCL would count cores that are not ours
        if cores[-1] == len(cores) - 1:  # this puts thread n on core n; else threads that wake together share a core
            settings["POCL_AFFINITY"] = "1"
    if "POCL_CACHE_DIR" not in os.environ and (folder := _private_folder()):
        settings["POCL_CACHE_DIR"] = folder
    settings = {name: value for name, value in settings.items() if name not in os.environ}
    # With this a binary holds the machine code that launches will ask for. It is read later, so it stays.
    os.environ.setdefault("POCL_BINARY_SPECIALIZE_WG", "1-1-1-goffs0-smallgrid")
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]


def _private_folder() -> str | None:
    """PoCL's own cache grows without bound and ends the process when it is damaged, so it lasts for one run.

    A process holds a lock on its folder. An unlocked one was left by a process that was killed.
    """
    with suppress(OSError, ImportError):
        import fcntl

        parent, now = Path(tempfile.gettempdir()), time.time()
        if os.statvfs(parent).f_flag & getattr(os, "ST_NOEXEC", 0):
            return None
        for old in parent.glob(f"{PREFIX}*"):
            with suppress(OSError):
                status = old.lstat()
                if status.st_uid == os.getuid() and status.st_mtime < now - 60:
                    with open(old / "lock") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(old)
        folder = tempfile.mkdtemp(prefix=PREFIX)
        atexit.register(_remove, folder, os.getpid())
        fcntl.flock(os.open(Path(folder, "lock"), os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX)
        return folder
    return None


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)

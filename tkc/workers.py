"""Worker processes that may crash or be cut short without harming the others.

`multiprocessing` would run the caller's script again in each worker, and its pools cannot stop one task.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Self, cast

from tkc.ir.errors import Error

_START = "import sys; sys.path[:] = sys.argv[1:]; from tkc.workers import serve; serve()"


class WorkerError(Error):
    """A task that killed its process, ran out of time or met an internal fault."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Worker:
    """A process that starts at the first call, and again after it has been stopped."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def call[T](self, task: Callable[[], T], timeout: float) -> T:
        """Runs a picklable function, and raises here the `tkc.Error` that it raises there."""
        request = pickle.dumps(task)
        if self._process is None:  # in a process group of its own, so that Ctrl-C reaches only the caller
            command = [sys.executable, "-c", _START, *sys.path]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        process = self._process
        assert process.stdin and process.stdout
        alarm = threading.Timer(timeout, process.kill)
        alarm.start()
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            late = alarm.finished.wait(0.01)
            self.stop()
            raise WorkerError("ran out of time" if late else f"crashed with status {process.returncode}") from None
        finally:
            alarm.cancel()
        if isinstance(result, Error):
            raise result
        return cast(T, result)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError), process:  # closes the pipes and waits
                pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._workers = [Worker() for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size)

    def submit[T](self, task: Callable[[], T], timeout: float) -> Future[T]:
        def run() -> T:
            worker = self._idle.get()
            try:
                return worker.call(task, timeout)
            finally:
                self._idle.put(worker)

        return self._threads.submit(run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop()
        self._threads.shutdown()
        for worker in self._workers:  # any that a task was just starting
            worker.stop()


def serve() -> None:
    """The worker's side: answers tasks until the caller goes away."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what drivers print must not end up among the answers
    with suppress(EOFError, BrokenPipeError):
        while request := pickle.load(sys.stdin.buffer):
            try:
                answer = pickle.dumps(pickle.loads(request)())
            except Error as error:
                answer = pickle.dumps(error)
            except Exception:
                answer = pickle.dumps(WorkerError(traceback.format_exc(-4).strip()))
            answers.write(answer)
            answers.flush()

"""A supervised process pool, in which a task that hangs or crashes affects no other task.

The pools of joblib and `concurrent.futures` abort all their work when one worker dies, and cannot
stop one that hangs. Here each worker is a single process, supervised by the thread that uses it.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any
lazy from multiprocessing import forkserver

from simstudy.core.errors import SimstudyError
from simstudy.runner.worker import StepCounter, TaskHandler, kill_process_tree, serve_tasks

_POLL_INTERVAL = 0.1
_START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
_START_LOCK = threading.Lock()


@dataclass
class WorkerStoppedError(Exception):
    """A worker exceeded the time limit or died."""

    step: int
    """The step that it was in, or 0 if it was between steps."""
    seconds: float
    timed_out: bool
    cause: str
    was_reused: bool
    """Whether it had completed a task, and so may have exited while idle."""


def start_fork_server() -> None:
    """Start importing the workers' libraries in the background, where workers are forked."""
    if _START_METHOD == "forkserver":
        forkserver.set_forkserver_preload(["simstudy.runner.preload"])
        forkserver.ensure_running()


@contextmanager
def _allow_child_processes() -> Iterator[None]:
    with _START_LOCK, ExitStack() as restore:
        # A daemon, such as a Dask worker, may not have children. Workers exit with their parent.
        process = multiprocessing.current_process()
        restore.callback(setattr, process, "daemon", process.daemon)
        process.daemon = False
        # A child would run the user's script again, which would then need a __main__ guard.
        restore.callback(sys.modules.update, __main__=sys.modules["__main__"])
        sys.modules["__main__"] = ModuleType("__main__")
        yield


class _Worker:
    def __init__(self, create_handler: Callable[[], TaskHandler], idle_timeout: float | None):
        self._connection, child_connection = multiprocessing.Pipe()
        self._counter, self._was_reused = StepCounter(), False
        arguments = self._counter.path, dict(os.environ), create_handler, idle_timeout
        context: Any = multiprocessing.get_context(_START_METHOD)
        self._process = context.Process(
            target=serve_tasks, args=(child_connection, *arguments), daemon=True
        )
        with child_connection, _allow_child_processes():
            start_fork_server()
            self._process.start()

    def run_task(self, task: object, time_limit: float) -> Iterator[Any]:
        step, seconds, timed_out = 0, 0.0, False
        with suppress(EOFError, OSError):
            self._connection.send(task)
            while not timed_out:
                poll_start = time.monotonic()
                if self._connection.poll(_POLL_INTERVAL):
                    if (message := self._connection.recv()) is None:
                        self._was_reused = True
                        return
                    if isinstance(message, SimstudyError):
                        raise message
                    yield message
                    continue
                if not self._process.is_alive():
                    break
                # Time for which the machine slept, or this process was suspended, does not count.
                elapsed = min(time.monotonic() - poll_start, 10 * _POLL_INTERVAL)
                current_step = self._counter.get_step()
                step, seconds = current_step, seconds + elapsed if current_step == step else 0.0
                timed_out = step > 0 and seconds >= time_limit
        self._process.join(0 if timed_out else 1)
        code = self._process.exitcode or 0
        cause = f"exit code {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"
        step = step if timed_out else self._counter.get_step()
        raise WorkerStoppedError(step, seconds, timed_out, cause, self._was_reused)

    def close(self) -> None:
        if self._process.is_alive():
            kill_process_tree(self._process.pid)
        self._process.join()
        self._counter.unlink_file()


class WorkerPool:
    """Worker processes, one for each thread that is running a task.

    Parameters
    ----------
    create_handler
        Called once in each worker. It returns a function of a task and `set_step` that yields the
        task's results, and calls `set_step` with a new positive number before each timed step.
    time_limit
        The seconds after which a step is stopped.
    idle_timeout
        The seconds without a task after which a worker exits. By default, never.
    """

    def __init__(
        self,
        create_handler: Callable[[], TaskHandler],
        time_limit: float,
        idle_timeout: float | None = None,
    ) -> None:
        self._create_handler = create_handler
        self._time_limit, self._idle_timeout = time_limit, idle_timeout
        self._idle_workers: list[_Worker] = []
        self._workers: set[_Worker] = set()
        self._lock = threading.Lock()
        self._is_closed = False

    def run_task(self, task: object) -> Iterator[Any]:
        """Yield the results of `task`. Raise `WorkerStoppedError` if its worker hangs or dies."""
        with self._lock:
            self._check_open()
            if not self._idle_workers:
                self._idle_workers.append(_Worker(self._create_handler, self._idle_timeout))
            self._workers.add(worker := self._idle_workers.pop())
        try:
            yield from worker.run_task(task, self._time_limit)
        except BaseException:
            with self._lock:
                self._check_open()
                self._workers.remove(worker)
                worker.close()
            raise
        self._idle_workers.append(worker)

    def close(self) -> None:
        """Kill all workers."""
        with self._lock:
            self._is_closed = True
            for worker in self._workers:
                worker.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise SimstudyError("The run has been stopped.")

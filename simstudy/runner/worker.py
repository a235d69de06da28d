"""The main loop of a worker process, and what it shares with its supervisor."""

import mmap
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import psutil
lazy from threadpoolctl import threadpool_limits

from simstudy.core.errors import InputError, SimstudyError
from simstudy.core.machine_faults import raise_if_machine_fault
lazy from simstudy.plugins.references import describe_error

type SetStep = Callable[[int], None]
type TaskHandler = Callable[[Any, SetStep], Iterable[Any]]

_THREAD_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")
WORKER_ENVIRONMENT = {
    "SIMSTUDY_WORKER": "1",
    **{f"{library}_NUM_THREADS": "1" for library in _THREAD_LIBRARIES},
    "VECLIB_MAXIMUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # else importing pyarrow starts a thread
}


class StepCounter:
    """The number of the step that a worker is in, or 0, in memory shared with its supervisor.

    It survives a crash, and can be read while compiled code holds the worker's interpreter lock.
    """

    def __init__(self, path: str | None = None) -> None:
        if path is None:
            with tempfile.NamedTemporaryFile(prefix="simstudy-", delete=False) as new_file:
                new_file.write(bytes(8))
            path = new_file.name
        self.path = path
        with Path(path).open("r+b") as file:
            self._memory = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")

    def get_step(self) -> int:
        return self._memory[0]

    def set_step(self, step: int) -> None:
        self._memory[0] = step

    def unlink_file(self) -> None:
        """Delete the file. The memory stays shared."""
        with suppress(OSError):
            Path(self.path).unlink()


def serve_tasks(
    connection: Connection,
    counter_path: str,
    environment: Mapping[str, str],
    create_handler: Callable[[], TaskHandler],
    idle_timeout: float | None,
) -> None:
    """Answer each task with its results and then None or an error, until `idle_timeout`."""
    counter = StepCounter(counter_path)
    counter.unlink_file()
    _configure_process(environment)
    handler: TaskHandler | None = None
    with suppress(EOFError, ConnectionError):
        while connection.poll(idle_timeout):
            task, failure = connection.recv(), None
            try:
                handler = handler or create_handler()
                for result in handler(task, counter.set_step):
                    connection.send(result)
            except Exception as error:
                failure = _convert_error(error)
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            connection.send(failure)


def kill_process_tree(pid: int) -> None:
    """Kill a worker and the programs that its estimator has started."""
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        if pid != os.getpid():
            worker.suspend()  # or it might start another, or report its child's exit as a failure
        for process in [*worker.children(recursive=True), worker]:
            with suppress(psutil.Error):
                process.kill()


def _convert_error(error: Exception) -> SimstudyError:
    """Return an error that the supervisor can unpickle and show."""
    try:
        raise_if_machine_fault(error)
    except SimstudyError as fault:
        return fault
    if isinstance(error, SimstudyError):
        return (InputError if isinstance(error, InputError) else SimstudyError)(str(error))
    return SimstudyError(f"A worker could not run the study: {describe_error(error)}")


def _configure_process(environment: Mapping[str, str]) -> None:
    """Compute on one thread, leave Ctrl-C to the supervisor, and exit when it does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    multiprocessing.current_process().daemon = False  # an estimator may start processes
    os.environ.clear()  # the fork server has the environment of the first run in this process
    os.environ.update({**environment, **WORKER_ENVIRONMENT})
    tempfile.tempdir = None
    np.random.seed()  # noqa: NPY002, or every fork would draw the same global stream
    threadpool_limits(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        kill_process_tree(os.getpid())

"""The back end for a Dask cluster.

A Dask worker passes each batch to a supervised child process, so that an estimator which hangs or
crashes does not stop the Dask worker.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any

from simstudy.core.errors import SimstudyError, import_extra
from simstudy.runner.batch import BatchPool, BatchResult, FitBatch, WorkerConfig
from simstudy.runner.manifest import get_build_id

_IDLE_TIMEOUT = 60.0  # after which the child processes of a disconnected client exit
_MIN_SUBMITTED_BATCHES = 8  # enough for an adaptive cluster to see demand
_WORKER_COUNT_INTERVAL = 5.0
_POOLS: dict[str, BatchPool] = {}


class DaskBackend:
    """Keeps each thread of a cluster supplied with batches, as workers join and leave."""

    min_batch_seconds = 1.0

    def __init__(self, config: WorkerConfig, scheduler: Any, notify: Callable[[str], None]) -> None:
        self._dask = import_extra("distributed", "dask")
        self._config = config
        self._owns_client = not isinstance(scheduler, self._dask.Client)
        self._client = self._connect(scheduler) if self._owns_client else scheduler
        self.worker_count = sum(self._client.nthreads().values())
        if not self.worker_count:
            notify("The cluster has no workers yet. Waiting for them.")

    def run_batches(self, batches: Iterable[FitBatch]) -> Generator[BatchResult]:
        batches, last_count_time = iter(batches), monotonic()
        submitted: set[Any] = set()
        completed = self._dask.as_completed(loop=self._client.loop)
        try:
            while True:
                if monotonic() - last_count_time > _WORKER_COUNT_INTERVAL:
                    self.worker_count = sum(self._client.nthreads().values())
                    last_count_time = monotonic()
                capacity = max(_MIN_SUBMITTED_BATCHES, 3 * self.worker_count) - len(submitted)
                for batch in islice(batches, max(capacity, 0)):
                    arguments = self._config, batch, get_build_id(), _IDLE_TIMEOUT
                    future = self._client.submit(_run_batch, *arguments, pure=False)
                    submitted.add(future)
                    completed.add(future)
                if not submitted:
                    return
                submitted.remove(future := next(completed))
                yield future.result()
        except SimstudyError:
            raise
        except Exception as error:
            raise SimstudyError(
                f"The Dask cluster failed: {type(error).__name__}: {error}\nFinished fits are "
                "saved. Check that the scheduler is up and that it and every worker have "
                "simstudy. Then run the same command again."
            ) from None
        finally:
            with suppress(Exception):
                self._client.cancel(list(submitted))

    def close(self) -> None:
        with suppress(Exception):  # unreachable processes exit after the idle timeout
            self._client.run(_close_pool, self._config.run_id, on_error="ignore")
        if self._owns_client:
            self._client.close()

    def _connect(self, scheduler: Any) -> Any:
        is_file = isinstance(scheduler, str | Path) and str(scheduler).endswith(".json")
        if is_file and not Path(scheduler).is_file():
            raise SimstudyError(f"There is no scheduler file '{scheduler}'. Has Dask started?")
        location = {"scheduler_file": str(scheduler)} if is_file else {"address": scheduler}
        try:
            return self._dask.Client(**location, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SimstudyError(
                f"No Dask scheduler answers at '{scheduler}': {error}. "
                "Give the address that it printed, such as tcp://127.0.0.1:8786."
            ) from None


def _run_batch(
    config: WorkerConfig, batch: FitBatch, build_id: str, idle_timeout: float
) -> BatchResult:
    if build_id != get_build_id():
        raise SimstudyError(
            f"A Dask worker has {get_build_id()}, but this machine has {build_id}. They could give "
            "different numbers. Install the same on both, and restart the workers."
        )
    return _POOLS.setdefault(config.run_id, BatchPool(config, idle_timeout)).run_batch(batch)


def _close_pool(run_id: str) -> None:
    if pool := _POOLS.pop(run_id, None):
        pool.close()

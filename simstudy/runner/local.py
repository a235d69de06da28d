"""The back end for one machine."""

import threading
import warnings
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from joblib import Parallel, ParallelBackendBase, cpu_count, delayed

from simstudy.runner.batch import BatchPool, BatchResult, FitBatch, WorkerConfig


def get_job_count(jobs: int | None) -> int:
    """Return the number of workers. As in joblib, -1 is all usable cores and -2 all but one."""
    if jobs is None:
        return int(cpu_count())
    return jobs if jobs > 0 else max(1, int(cpu_count()) + 1 + jobs)


class _ThreadBackend(ParallelBackendBase):  # type: ignore[misc]
    """Unlike joblib's threading back end, this has no named semaphores for a kill to leak."""

    supports_retrieve_callback = uses_threads = supports_sharedmem = True

    def __init__(self, executor: ThreadPoolExecutor) -> None:
        super().__init__(nesting_level=0)
        self._executor = executor

    def effective_n_jobs(self, n_jobs: int) -> int:
        return n_jobs

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], None]) -> Future[Any]:
        future = self._executor.submit(func)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()


class LocalBackend:
    """joblib dispatches the batches, and each is fitted in a supervised process."""

    min_batch_seconds = 0.25
    """The duration of a batch for which the cost of sending it is negligible."""

    def __init__(self, config: WorkerConfig, job_count: int) -> None:
        self.worker_count = job_count
        self._pool = BatchPool(config)
        self._slots = threading.Semaphore(job_count)
        # The spare thread holds the next batch, so no worker waits while results are saved.
        self._threads = ThreadPoolExecutor(job_count + 1)

    def run_batches(self, batches: Iterable[FitBatch]) -> Generator[BatchResult]:
        parallel = Parallel(
            self.worker_count + 1,
            backend=_ThreadBackend(self._threads),
            return_as="generator_unordered",
            batch_size=1,
            pre_dispatch="n_jobs",
        )
        results = parallel(delayed(self._run_batch)(batch) for batch in batches)
        try:
            for result in results:  # noqa: UP028, since `yield from` would close it unguarded
                yield result
        finally:
            with warnings.catch_warnings(action="ignore"):  # joblib warns of cancelled batches
                results.close()

    def close(self) -> None:
        self._pool.close()
        self._threads.shutdown()

    def _run_batch(self, batch: FitBatch) -> BatchResult:
        with self._slots:
            return self._pool.run_batch(batch)

"""Running batches of a study's fits on a local or a Dask back end."""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cache, cached_property
from itertools import product
from typing import Any

from simstudy.core.errors import InputError
from simstudy.plugins import serialize_for_workers
from simstudy.plugins.dependencies import Dependencies, add_dependencies
from simstudy.plugins.estimands import fit_with_estimands
from simstudy.plugins.serialization import is_built_in
from simstudy.results.fit_store import FitRecord
from simstudy.runner.batch import BatchResult, FitBatch, WorkerConfig, simulate_cohort
from simstudy.runner.plan import PendingFits
from simstudy.runner.progress import Display
from simstudy.study.study import Study, create_estimator_rng
lazy from simstudy.runner.cluster import DaskBackend
lazy from simstudy.runner.local import LocalBackend, get_job_count

type FitId = tuple[str, int]
"""A scenario's name and a replicate."""

_SECONDS_PER_WORKER = 0.02  # so that a large cluster asks for at most 50 saves a second
_FIRST_BATCH_SIZE, _MAX_BATCH_SIZE = 4, 2000


class FitExecutor:
    """Starts workers on first use, and keeps them until it is closed."""

    def __init__(self, study: Study, jobs: int | None, scheduler: Any, display: Display) -> None:
        self.study, self._jobs, self._scheduler, self.display = study, jobs, scheduler, display
        self.dependencies: list[Dependencies] = [{} for _ in study.estimators]
        """What each estimator's fits have depended on. A change raises `SimstudyError`."""
        self.declined: dict[tuple[str, str], str] = {}
        """The reason why an estimator does not target an estimand, by the names of both."""
        self._scenarios = {scenario.name: scenario for scenario in study.scenarios}
        self._pack_scenario = cache(lambda name: serialize_for_workers(self._scenarios[name], name))
        self._validate_options = cache(lambda: _validate_options(study))
        self._seconds_per_replicate: dict[str, float] = {}
        self._latest_seconds = math.inf

    def run_pending(self, pending: Sequence[PendingFits]) -> Generator[BatchResult]:
        """Yield the results of the pending fits, in batches sized by the speed so far."""
        batches = (batch for group in pending for batch in self._split_fits(group))
        with closing(self.run_batches(batches)) as results:
            for result in results:
                replicate_count = len({record.replicate for record in result.records})
                self._latest_seconds = max(result.seconds, 1e-6) / replicate_count
                self._seconds_per_replicate[result.scenario_name] = self._latest_seconds
                yield result

    def refit(self, index: int, fit_ids: Iterable[FitId]) -> dict[FitId, FitRecord]:
        """Return new fits by the estimator at `index`, without storing them."""
        batches = (self.create_batch(name, [(replicate, index)]) for name, replicate in fit_ids)
        return {
            (result.scenario_name, record.replicate): record
            for result in self.run_batches(batches)
            for record in result.records
        }

    def hash_dependencies(self, names: Sequence[str]) -> Mapping[str, str]:
        """Return the current digests of dependencies, as a worker sees them."""
        if not names:
            return {}
        (result,) = self.run_batches([FitBatch("", b"", False, [], [], names)])
        return result.digests

    def create_batch(
        self, scenario_name: str, fits: Sequence[tuple[int, int]], cells: Sequence[int] = ()
    ) -> FitBatch:
        """Return a batch. Without `cells`, each record's cell is its estimator's index."""
        has_user_generator = not is_built_in(self._scenarios[scenario_name].generator)
        packed_scenario = self._pack_scenario(scenario_name)
        cells = cells or range(len(self.study.estimators))
        truths = self.study.get_estimand_truths(self._scenarios[scenario_name])
        return FitBatch(
            scenario_name, packed_scenario, has_user_generator, cells, fits, estimand_truths=truths
        )

    def run_batches(self, batches: Iterable[FitBatch]) -> Generator[BatchResult]:
        with closing(self._backend.run_batches(batches)) as results:
            for result in results:
                for index, dependencies in result.dependencies:
                    add_dependencies(self.dependencies[index], dependencies)
                self.declined |= result.declined
                if any(record.reason.startswith("InputError") for record in result.records):
                    self._validate_options()
                yield result

    def close(self) -> None:
        if "_backend" in vars(self):
            self._backend.close()

    def _split_fits(self, pending: PendingFits) -> Generator[FitBatch]:
        """Size batches so that dispatch is cheap and an interruption loses little work."""
        backend, name = self._backend, pending.scenario_name
        start, size = 0, _FIRST_BATCH_SIZE // 2
        while start < len(pending.replicates):
            target = max(backend.min_batch_seconds, _SECONDS_PER_WORKER * backend.worker_count)
            seconds = self._seconds_per_replicate.get(name, self._latest_seconds)
            # Growth is gradual because a new scenario may be far slower than the last.
            size = max(1, min(int(target / seconds), 2 * size, _MAX_BATCH_SIZE))
            yield self.create_batch(name, pending.list_fits(start, size), pending.cells)
            start += size

    @cached_property
    def _backend(self) -> LocalBackend | DaskBackend:
        for name in self._scenarios:  # here, since starting a worker hides the __main__ module
            self._pack_scenario(name)
        config = WorkerConfig.from_study(self.study)
        if self._scheduler is None:
            return LocalBackend(config, get_job_count(self._jobs))
        return DaskBackend(config, self._scheduler, self.display.print_message)


def _validate_options(study: Study) -> None:
    """Raise `InputError` for built-in options that suit no scenario, such as a misspelt column."""
    if not is_built_in([scenario.generator for scenario in study.scenarios]):
        return
    seed, first = study.settings.seed, study.scenarios[0]
    errors = {name: "" for name, estimator in study.estimators.items() if is_built_in(estimator)}
    for scenario, replicate in [(first, 2), (first, 3), *product(study.scenarios, [1])]:
        cohort = simulate_cohort(seed, scenario, replicate)
        for name in list(errors):
            try:
                rng = create_estimator_rng(seed, scenario, replicate)
                fit_with_estimands(study.estimators[name], study.settings.estimands, cohort, rng)
            except InputError as error:
                errors[name] = str(error)
                continue
            except Exception:  # the run records it
                pass
            del errors[name]
        if not errors:
            return
    raise InputError("\n".join(f"estimators.{name}: {error}" for name, error in errors.items()))

"""Batches of fits: how a worker computes them, and recovery if it hangs or dies."""

import json
import pickle
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from secrets import token_hex
from typing import Self

import numpy as np

from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, SimstudyError
from simstudy.core.estimands import ESTIMAND_PREFIX, Estimand, EstimandTruth, LinearContrast
from simstudy.core.fit import Fit
from simstudy.core.fitted_parameters import FittedParameters
from simstudy.core.machine_faults import raise_if_machine_fault
from simstudy.core.protocols import Estimator, Generator
from simstudy.core.shared_results import SharedResults
from simstudy.plugins import serialize_for_workers
from simstudy.plugins.dependencies import Dependencies, DependencyRecorder, hash_dependency
from simstudy.plugins.estimands import TargetedFit, fit_with_estimands
from simstudy.plugins.estimators import Plugin
from simstudy.plugins.parameter_names import check_parameter_names, qualify_parameter_names
from simstudy.plugins.references import describe_error
from simstudy.plugins.serialization import is_built_in
from simstudy.results.fit_store import FitRecord
from simstudy.runner.pool import WorkerPool, WorkerStoppedError
from simstudy.runner.worker import SetStep
from simstudy.study.schema import StudySettings
from simstudy.study.study import Scenario, Study, create_cohort_rng, create_estimator_rng
lazy from simstudy.estimators.formulas import FormulaOptions

TIME_LIMIT, WORKER_DIED = "time limit", "worker died"
_MAX_DEATHS_OUTSIDE_FITS = 3
_MAX_REASON_LENGTH = 100
_MAX_DETAIL_LENGTH = 2000


@dataclass(frozen=True)
class WorkerConfig:
    """The configuration that all batches of one run share."""

    settings: StudySettings
    study_directory: Path
    estimator_names: Sequence[str]
    packed_estimators: Sequence[bytes]
    built_in_indices: frozenset[int]
    run_id: str = field(default_factory=token_hex)

    @classmethod
    def from_study(cls, study: Study) -> Self:
        settings, names = study.settings, list(study.estimators)
        packed = [serialize_for_workers(study.estimators[name], name) for name in names]
        indices = frozenset(np.flatnonzero([*map(is_built_in, study.estimators.values())]).tolist())
        return cls(settings, study.directory.resolve(), names, packed, indices)


@dataclass(frozen=True)
class FitBatch:
    """Some fits of one scenario."""

    scenario_name: str
    packed_scenario: bytes
    has_user_generator: bool
    cells: Sequence[int]
    """The storage key of each estimator's fits."""
    fits: Sequence[tuple[int, int]]
    """Each fit's replicate and estimator index, in order of replicate."""
    requested_digests: Sequence[str] = ()
    """The names of dependencies to hash on the worker's machine."""
    estimand_truths: Mapping[str, EstimandTruth] = field(default_factory=dict)


@dataclass
class BatchResult:
    """A batch's fits, and the seconds that simulating and fitting its cohorts took."""

    scenario_name: str
    records: list[FitRecord] = field(default_factory=list)
    seconds: float = 0.0
    dependencies: list[tuple[int, Dependencies]] = field(default_factory=list)
    """Pairs of an estimator index and what its fits in one worker have depended on."""
    digests: Dependencies = field(default_factory=dict)
    declined: dict[tuple[str, str], str] = field(default_factory=dict)
    """The reason why an estimator does not target an estimand, by the names of both."""


class BatchFitter:
    """The task handler of a run's workers."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._estimators: dict[int, Estimator] = {}
        self._estimator_dependencies: list[Dependencies] = [{} for _ in config.packed_estimators]
        self._generator_dependencies: Dependencies = {}
        self._packed_scenario: bytes | None = None

    def __call__(self, batch: FitBatch, set_step: SetStep) -> Iterator[BatchResult]:
        self._batch = batch
        indices = sorted({index for _, index in batch.fits})
        if indices and batch.packed_scenario != self._packed_scenario:
            with self._record_generator():
                self._scenario: Scenario = pickle.loads(batch.packed_scenario)
            self._packed_scenario = batch.packed_scenario
            self._layouts: dict[tuple[int, tuple[str, ...]], str] = {}
        for index in indices:
            if index not in self._estimators:
                self._load_estimator(index)
        self._result = result = BatchResult(batch.scenario_name)
        start_time, current_replicate = time.perf_counter(), 0
        for step, (replicate, index) in enumerate(batch.fits, 1):
            if replicate != current_replicate:
                cohort, current_replicate = self._simulate_cohort(replicate), replicate
                shared = SharedResults(cohort)
            set_step(step)
            # User code could modify a shared result, so it gets results of its own.
            results = shared if index in self._config.built_in_indices else SharedResults(cohort)
            with results.activate():
                record = self._fit_cohort(cohort, replicate, index, set_step)
            result.records.append(record._replace(seconds=record.seconds + results.saved_seconds))
        result.seconds = time.perf_counter() - start_time
        result.dependencies = [(index, self._collect_dependencies(index)) for index in indices]
        for name in batch.requested_digests:
            result.digests[name] = hash_dependency(name, self._config.study_directory)
        yield result

    @cached_property
    def _recorder(self) -> DependencyRecorder:
        """Created on first use, so that a study of built-ins has no audit hook."""
        return DependencyRecorder(self._config.study_directory)

    def _record_generator(self) -> AbstractContextManager[None]:
        if not self._batch.has_user_generator:
            return nullcontext()
        return self._recorder.record(self._generator_dependencies)

    def _record_estimator(self, index: int) -> AbstractContextManager[None]:
        if index in self._config.built_in_indices:
            return nullcontext()
        return self._recorder.record(self._estimator_dependencies[index])

    def _collect_dependencies(self, index: int) -> Dependencies:
        is_plug_in = isinstance(self._estimators[index], Plugin)
        imported = self._recorder.imported if is_plug_in or self._batch.has_user_generator else {}
        return imported | self._generator_dependencies | self._estimator_dependencies[index]

    def _load_estimator(self, index: int) -> None:
        with self._record_estimator(index):
            self._estimators[index] = pickle.loads(self._config.packed_estimators[index])
        if index in self._config.built_in_indices:
            # Load or compile the kernels now, so that this counts towards no fit's time.
            cohort = self._simulate_cohort(self._batch.fits[0][0])
            with suppress(Exception):  # the timed fit reports it
                self._run_estimator(index, cohort, np.random.default_rng(0))

    def _run_estimator(self, index: int, cohort: Cohort, rng: np.random.Generator) -> TargetedFit:
        estimands = self._config.settings.estimands
        return fit_with_estimands(self._estimators[index], estimands, cohort, rng)

    def _simulate_cohort(self, replicate: int) -> Cohort:
        with self._record_generator():
            return simulate_cohort(self._config.settings.seed, self._scenario, replicate)

    def _fit_cohort(
        self, cohort: Cohort, replicate: int, index: int, set_step: SetStep
    ) -> FitRecord:
        rng = create_estimator_rng(self._config.settings.seed, self._scenario, replicate)
        cell = self._batch.cells[index]
        with self._record_estimator(index):
            start_time = time.perf_counter()
            try:
                fit, declined = self._run_estimator(index, cohort, rng)
                if not fit.converged:
                    raise FitError(fit.reason or "not converged", " ".join(fit.notes))
            except BaseException as error:  # sys.exit() in an estimator is one failed fit too
                seconds = time.perf_counter() - start_time
                reason, detail = _describe_failure(error)
                return FitRecord(cell, replicate, seconds, reason=reason, detail=detail)
            finally:
                set_step(0)
            seconds = time.perf_counter() - start_time
        for name, reason in declined.items():
            self._result.declined[self._config.estimator_names[index], name] = reason
        numbers = np.array([fit.estimate, fit.se, fit.lower, fit.upper], "<f8").T.tobytes()
        return FitRecord(cell, replicate, seconds, self._get_layout(index, fit, cohort), numbers)

    def _get_layout(self, index: int, fit: Fit, cohort: Cohort) -> str:
        parameters = tuple(fit.parameters)
        if (index, parameters) not in self._layouts:
            config, estimator = self._config, self._estimators[index]
            find_truths = partial(
                get_truths,
                self._scenario.generator,
                estimator=estimator,
                estimands=config.settings.estimands,
                estimand_truths=self._batch.estimand_truths,
            )
            with self._record_generator():
                truths = find_truths(parameters)
            markers = list(cohort.model.markers) if cohort.model else []
            markers, stored_names = markers if len(markers) > 1 else [], list(parameters)
            if index not in config.built_in_indices:
                name, scored = config.estimator_names[index], config.settings.parameters
                covariates = [*cohort.covariates, *cohort.covariate_paths]
                check_parameter_names(parameters, name, find_truths, scored, covariates, markers)
            elif markers and isinstance(estimator, FormulaOptions):
                # Otherwise separate fits of two markers would both be stored as `assoc.value`.
                marker, *others = estimator.resolve_model(cohort.model).markers
                stored_names = (
                    stored_names if others else qualify_parameter_names(parameters, marker)
                )
            pairs = [
                [stored_name, float(truths.get(name, np.nan))]
                for stored_name, name in zip(stored_names, parameters, strict=True)
            ]
            self._layouts[index, parameters] = json.dumps(pairs)
        return self._layouts[index, parameters]


class BatchPool(WorkerPool):
    """A pool whose workers fit the batches of one run."""

    def __init__(self, config: WorkerConfig, idle_timeout: float | None = None) -> None:
        super().__init__(partial(BatchFitter, config), config.settings.time_limit, idle_timeout)

    def run_batch(self, batch: FitBatch) -> BatchResult:
        """Return every fit of `batch`, with those that hung or crashed as failures."""
        total = BatchResult(batch.scenario_name)
        pending, death_count = [batch.fits], 0
        crashed_fits: set[tuple[int, int]] = set()
        while pending:
            fits = pending.pop()
            try:
                (result,) = self.run_task(replace(batch, fits=fits))
            except WorkerStoppedError as stop:
                if not stop.step:
                    death_count += not stop.was_reused
                    _check_death_count(death_count, batch, stop)
                    pending.append(fits)
                    continue
                fit = replicate, index = fits[stop.step - 1]
                pending += filter(None, [fits[stop.step :], fits[: stop.step - 1]])
                if stop.timed_out or fit in crashed_fits:
                    total.records.append(self._create_failure(batch.cells[index], replicate, stop))
                    total.seconds += stop.seconds
                else:  # something else may have killed the worker, so the fit is tried again
                    crashed_fits.add(fit)
                    pending.append([fit])
            else:
                total.records += result.records
                total.seconds += result.seconds
                total.dependencies += result.dependencies
                total.digests |= result.digests
                total.declined |= result.declined
        return total

    def _create_failure(self, cell: int, replicate: int, stop: WorkerStoppedError) -> FitRecord:
        record = FitRecord(cell, replicate, stop.seconds)
        if not stop.timed_out:
            return record._replace(reason=WORKER_DIED, detail=f"Twice, last with: {stop.cause}.")
        detail = f"Stopped after {self._time_limit:g} s. A larger time_limit tries it again."
        return record._replace(reason=TIME_LIMIT, detail=detail, time_limit=self._time_limit)


def _check_death_count(death_count: int, batch: FitBatch, stop: WorkerStoppedError) -> None:
    if death_count >= _MAX_DEATHS_OUTSIDE_FITS:
        raise SimstudyError(
            f"{death_count} workers died ({stop.cause}) while loading the study or simulating "
            f"scenario '{batch.scenario_name}'. If memory is short, use fewer jobs; otherwise try "
            "`simstudy replay`."
        )


def get_truths(
    generator: Generator,
    parameters: Sequence[str],
    estimator: Estimator,
    estimands: Mapping[str, Estimand],
    estimand_truths: Mapping[str, EstimandTruth],
) -> Mapping[str, float]:
    """Return the true values of `parameters`, as `estimator` defines them, and of `estimands`."""
    estimand_parameters = {ESTIMAND_PREFIX + name for name in estimands}
    own_parameters = [name for name in parameters if name not in estimand_parameters]
    truths = dict(generator.truth(FittedParameters(own_parameters, estimator)))
    for name, estimand in estimands.items():
        if name in estimand_truths:
            truths[ESTIMAND_PREFIX + name] = estimand_truths[name].value
        elif isinstance(estimand, LinearContrast):
            # An estimator may return the contrast itself, without all of its terms.
            names = [*dict.fromkeys([*own_parameters, *estimand.weights])]
            terms = generator.truth(FittedParameters(names, estimator))
            if terms.keys() >= estimand.weights.keys():
                truths[ESTIMAND_PREFIX + name] = sum(
                    weight * terms[term] for term, weight in estimand.weights.items()
                )
    return truths


def simulate_cohort(seed: int, scenario: Scenario, replicate: int) -> Cohort:
    """Return a replicate's cohort. An error stops the study: skipping it would bias the rest."""
    try:
        cohort = scenario.generator.simulate(create_cohort_rng(seed, scenario, replicate))
        if not isinstance(cohort, Cohort):
            raise InputError(f"simulate must return a Cohort, not {type(cohort).__name__}.")
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, SimstudyError) else describe_error(error)
        raise InputError(
            f"The generator failed on replicate {replicate} of scenario '{scenario.name}': {cause}"
        ) from None
    return cohort


def _describe_failure(error: BaseException) -> tuple[str, str]:
    """Return a failed fit's reason, which similar failures share, and its detail."""
    raise_if_machine_fault(error)
    if isinstance(error, FitError):
        reason, detail = str(error.reason) or "failed", str(error.detail)
    else:
        message = re.sub(r"\b\d[\d.e+-]*", "#", str(error).strip().partition("\n")[0])
        reason = f"{type(error).__name__}: {message}".removesuffix(": ")
        detail = describe_error(error)
    return _truncate_text(reason, _MAX_REASON_LENGTH), _truncate_text(detail, _MAX_DETAIL_LENGTH)


def _truncate_text(text: str, max_length: int) -> str:
    return text[:max_length].encode(errors="replace").decode()

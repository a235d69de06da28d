"""Refitting a sample of stored fits, to test whether the current code reproduces them."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simstudy.plugins.serialization import is_built_in
from simstudy.results.fit_store import FitRecord, FitStore
from simstudy.runner.batch import TIME_LIMIT, WORKER_DIED
from simstudy.runner.executor import FitExecutor, FitId

BUILT_IN_TOLERANCE = 0.01
"""In standard errors. It equals the Monte Carlo SE of a bias from 10,000 replicates."""
PLUG_IN_TOLERANCE = 1e-6
"""In standard errors. It allows for rounding on another processor."""
_MACHINE_DEPENDENT_REASONS = (TIME_LIMIT, WORKER_DIED, "timed out")
_FITS_PER_SECOND = 100  # caps the sample of a fast estimator, whose cohorts take time too
_MAX_REASONS_PER_CELL = 3
_REPEAT_COUNT = 5
_NOISE_FACTOR = 20
_OUTCOME = ("", "outcome")
_COLUMNS = ("truth", "estimate", "se", "lower", "upper")

type _Entry = tuple[str, str]
"""A parameter and a column."""


def sample_fits(
    store: FitStore, cells: Mapping[str, int], seconds: float, *, include_failures: bool
) -> dict[FitId, FitRecord]:
    """Select stored fits from `cells`, which maps scenario names to cell keys.

    The sample has a success and the first failures of each scenario, the first and last success of
    all, and further evenly spaced successes that take about `seconds` to refit.
    """
    successes = {
        name: replicates
        for name, cell in cells.items()
        if len(replicates := store.list_replicates(cell, include_failures=False))
    }
    fit_ids: list[FitId] = []
    for order, (name, replicates) in enumerate(successes.items()):
        cost = max(store.get_record(cells[name], replicates[-1]).seconds, 1 / _FITS_PER_SECOND)
        size = max(int(seconds / cost / len(successes)), 2 if order == len(successes) - 1 else 1)
        indices = np.linspace(0, len(replicates) - 1, min(size, len(replicates))).astype(int)
        fit_ids += [(name, replicate) for replicate in replicates[indices].tolist()]
    for name, cell in cells.items() if include_failures else ():
        failures = store.find_first_failures(cell).items()
        examples = [first for reason, first in failures if reason not in _MACHINE_DEPENDENT_REASONS]
        fit_ids += [(name, replicate) for replicate in examples[:_MAX_REASONS_PER_CELL]]
    return {(name, number): store.get_record(cells[name], number) for name, number in fit_ids}


def is_reproduced(stored: FitRecord, refit: FitRecord, tolerance: float) -> bool:
    """Return whether two fits have the same outcome and numbers, to `tolerance` SEs."""
    return not _find_differences(_flatten_record(stored), _flatten_record(refit), tolerance)


class FitVerifier:
    """Compares stored fits with new fits by one estimator of a study."""

    def __init__(self, executor: FitExecutor, index: int) -> None:
        self._executor, self._index = executor, index
        estimator = list(executor.study.estimators.values())[index]
        self._tolerance = BUILT_IN_TOLERANCE if is_built_in(estimator) else PLUG_IN_TOLERANCE
        self._refits: dict[FitId, FitRecord] = {}
        self.random_entries: set[_Entry] = set()
        """The results that have varied between fits of one cohort with one seed."""

    def refit(self, fit_ids: Sequence[FitId]) -> list[FitRecord]:
        """Return a new fit for each of `fit_ids`. Each is computed once."""
        if missing := [fit_id for fit_id in fit_ids if fit_id not in self._refits]:
            self._refits |= self._executor.refit(self._index, missing)
        return [self._refits[fit_id] for fit_id in fit_ids]

    def find_mismatch(
        self, sample: Mapping[FitId, FitRecord], *, ignore_random: bool = False
    ) -> FitId | None:
        """Return a fit of `sample` that is not reproduced, if there is one.

        A difference is accepted if repeated fits show that the estimator's own randomness explains
        it. With `ignore_random`, any difference of an estimator that varies is accepted.
        """
        explained: set[_Entry] = set()
        for (fit_id, record), refit in zip(sample.items(), self.refit(list(sample)), strict=True):
            if refit.reason in _MACHINE_DEPENDENT_REASONS or (ignore_random and refit.reason):
                continue
            stored, first = _flatten_record(record), _flatten_record(refit)
            differences = _find_differences(stored, first, self._tolerance) - explained
            if not differences:
                continue
            refits = (self._executor.refit(self._index, [fit_id]) for _ in range(_REPEAT_COUNT - 1))
            repeats = [first, *(_flatten_record(records[fit_id]) for records in refits)]
            varying = set().union(*(_find_differences(first, other, 0) for other in repeats))
            self.random_entries |= varying
            if ignore_random and varying:
                return None
            if differences - {key for key in varying if _is_within_noise(key, stored, repeats)}:
                return fit_id
            explained |= varying
        return None


def _flatten_record(record: FitRecord) -> dict[_Entry, Any]:
    pairs = [] if record.reason else json.loads(record.layout)
    rows = np.frombuffer(record.numbers, "<f8").reshape(-1, 4).tolist()
    entries: dict[_Entry, Any] = {_OUTCOME: (record.reason, sorted(name for name, _ in pairs))}
    for (name, truth), row in zip(pairs, rows, strict=False):
        entries |= {(name, key): value for key, value in zip(_COLUMNS, [truth, *row], strict=True)}
    return entries


def _find_differences(
    expected: Mapping[_Entry, Any], actual: Mapping[_Entry, Any], tolerance: float
) -> set[_Entry]:
    if expected[_OUTCOME] != actual[_OUTCOME]:
        return {_OUTCOME}
    differences = set()
    for name, column in expected.keys() - {_OUTCOME}:
        se, estimate = expected[name, "se"], expected[name, "estimate"]
        scale = se if 0 < se < math.inf else abs(estimate) / 10
        old, new = expected[name, column], actual[name, column]
        is_equal = old == new or (math.isnan(old) and math.isnan(new))
        if not (is_equal or abs(old - new) <= tolerance * scale):
            differences.add((name, column))
    return differences


def _is_within_noise(
    entry: _Entry, stored: Mapping[_Entry, Any], repeats: Sequence[Mapping[_Entry, Any]]
) -> bool:
    """Return whether `repeats` explain a stored value. An `extra.` one may be a timing."""
    if entry == _OUTCOME or entry not in stored or entry[0].startswith("extra."):
        return True
    values = np.array([repeat[entry] for repeat in repeats if entry in repeat])
    return not abs(stored[entry] - np.median(values)) > _NOISE_FACTOR * np.ptp(values)

"""The dry run: each scenario's event and dropout rates, and the expected duration."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from simstudy.results.fit_store import open_store
from simstudy.results.run_directory import list_shard_directories
from simstudy.runner.batch import simulate_cohort
from simstudy.runner.executor import FitExecutor
from simstudy.runner.local import get_job_count
from simstudy.runner.manifest import create_manifest
from simstudy.runner.plan import PendingFits, Shard, drop_duplicates, find_pending_fits
from simstudy.runner.progress import Display
from simstudy.runner.running import get_output_directory, prepare_study, validate_job_count
from simstudy.runner.versions import VersionTracker
from simstudy.study.load import StudySource
from simstudy.study.study import Scenario, Study

_PATIENTS_PER_SCENARIO = 10_000  # which estimates a proportion to within 1 percentage point
_MAX_TOTAL_PATIENTS = 1_000_000
_MAX_COHORTS = 50
_RATE_COLUMNS = ("patients", "visits", "events", "dropout")
_TIMING_SECONDS = 2.0
_SECONDS_PER_SCENARIO = 0.1


@dataclass(frozen=True, eq=False)
class RunForecast:
    """The size and expected duration of a run."""

    study: Study
    scenarios: pd.DataFrame
    """`scenario`; a cohort's mean `patients` and `visits`; the proportions with `events`
    and `dropout`; the `fits` still to do, and their `seconds` on one core."""
    jobs: int
    stored_count: int
    failures: Mapping[str, str]
    """The reason, for each estimator that failed in every trial fit."""

    @property
    def seconds(self) -> float:
        """The expected time of the fits, on `jobs` workers."""
        return float(self.scenarios["seconds"].sum()) / min(self.jobs, get_job_count(None))


def dry_run(
    study: StudySource,
    out: str | Path | None = None,
    *,
    replicates: int | None = None,
    jobs: int | None = None,
    shard: str | tuple[int, int] | None = None,
) -> RunForecast:
    """Simulate and time a few replicates, without writing any file.

    Parameters
    ----------
    study, out, replicates, jobs, shard
        As for `run`. Fits that are stored in `out` are not counted as pending.

    Returns
    -------
    RunForecast
        The table of `scenarios`, the expected `seconds`, and any `failures`.

    Raises
    ------
    InputError
        If the study is invalid or its generator fails.
    """
    study = prepare_study(study, replicates=replicates)
    validate_job_count(jobs)
    run_shard, root = (
        Shard() if shard is None else Shard.parse(shard),
        get_output_directory(study, out),
    )
    directories = list_shard_directories(root) if shard is None else [run_shard.get_directory(root)]
    manifest = create_manifest(study)
    with (
        open_store(None) as store,
        closing(FitExecutor(study, 1, None, Display(False))) as executor,
    ):
        versions = VersionTracker(store, manifest, executor)
        versions.select_versions(None, [root, *directories], run_shard, retry_failed=False)
        entries = run_shard.select_scenarios(manifest)
        pending = drop_duplicates(find_pending_fits(store, manifest, entries, run_shard))
        unfinished = [group for group in pending if group.fit_count]
        seconds_per_fit, failures = _time_trial_fits(executor, unfinished)
    patient_count = min(_PATIENTS_PER_SCENARIO, _MAX_TOTAL_PATIENTS // len(study.scenarios))
    table = pd.DataFrame(
        _estimate_rates(study, scenario, patient_count) for scenario in study.scenarios
    )
    fits = {group.scenario_name: group.fit_count for group in pending}
    table["fits"] = [fits.get(name, 0) for name in table["scenario"]]
    seconds = table["scenario"].map(seconds_per_fit) * table["fits"]
    visit_counts = table["visits"] * table["fits"]
    # Scenarios that were not timed are assumed to have the same cost per visit.
    per_visit = seconds.sum() / max(visit_counts[seconds.notna()].sum(), 1)
    table["seconds"] = seconds.fillna(per_visit * visit_counts).astype(float)
    stored_count = sum(group.stored_count for group in pending)
    return RunForecast(study, table, get_job_count(jobs), stored_count, failures)


def _estimate_rates(study: Study, scenario: Scenario, patient_count: int) -> dict[str, object]:
    totals, cohort_count = np.zeros(4), 0
    while totals[0] < patient_count and cohort_count < _MAX_COHORTS:
        cohort_count += 1
        cohort = simulate_cohort(study.settings.seed, scenario, cohort_count)
        dropouts = 0 if cohort.dropout is None else cohort.dropout.sum()
        totals += np.r_[len(cohort), len(cohort.visit_time), (cohort.status > 0).sum(), dropouts]
    rates = [*totals[:2] / cohort_count, *totals[2:] / max(totals[0], 1)]
    return {"scenario": scenario.name, **dict(zip(_RATE_COLUMNS, rates, strict=True))}


def _time_trial_fits(
    executor: FitExecutor, pending: Sequence[PendingFits]
) -> tuple[dict[str, float], dict[str, str]]:
    """Return the seconds per fit in some scenarios, and the estimators that always failed."""
    seconds_per_fit: dict[str, float] = {}
    names = list(executor.study.estimators)
    reasons: dict[str, list[str]] = {name: [] for name in names}

    def time_batch(group: PendingFits, replicate_count: int) -> float:
        batch = executor.create_batch(group.scenario_name, group.list_fits(0, replicate_count))
        (result,) = executor.run_batches([batch])
        for record in result.records:
            reasons[names[record.cell]].append(record.reason)
        seconds_per_fit[group.scenario_name] = result.seconds / len(batch.fits)
        return result.seconds

    if pending:
        time_batch(pending[0], 1)  # a first fit may import libraries
    deadline = time.monotonic() + _TIMING_SECONDS
    for index in np.random.default_rng(0).permutation(len(pending)):
        size = math.floor(_SECONDS_PER_SCENARIO / max(time_batch(pending[index], 1), 1e-3))
        if size > 1:
            time_batch(pending[index], size)
        if time.monotonic() > deadline:
            break
    return seconds_per_fit, {name: log[0] for name, log in reasons.items() if log and all(log)}

"""Running or resuming a study."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from textwrap import fill
from typing import Any

from simstudy.core.errors import InputError, format_list
from simstudy.core.limits import MAX_FITS, MAX_JOBS, check_limit
from simstudy.results.run_directory import Manifest, list_shard_directories, write_manifest
from simstudy.runner.executor import FitExecutor
from simstudy.runner.manifest import create_manifest
from simstudy.runner.output_directory import lock_output_directory, replace_manifest
from simstudy.runner.outputs import ResultsCallback, StudyRun, write_outputs
from simstudy.runner.plan import PendingFits, Shard, drop_duplicates, find_pending_fits
from simstudy.runner.pool import start_fork_server
from simstudy.runner.precision import describe_precision, increase_replicate_counts
from simstudy.runner.progress import Display, format_count, format_duration
from simstudy.runner.versions import VersionTracker
from simstudy.study.load import StudySource, load_study
from simstudy.study.study import Study

_MESSAGE_WIDTH = 100  # columns


def run(
    study: StudySource,
    out: str | Path | None = None,
    *,
    replicates: int | None = None,
    jobs: int | None = None,
    seed: int | None = None,
    time_limit: float | None = None,
    scheduler: Any = None,
    shard: str | tuple[int, int] | None = None,
    retry_failed: bool = False,
    summary: bool = True,
    report: bool = True,
    progress: bool = True,
    show: ResultsCallback | None = None,
) -> StudyRun:
    """Run a study, or finish it. Only the fits that `out` does not hold are computed.

    Parameters
    ----------
    study
        A shipped study's name, a file, a dict with a file's keys, or a `Study`.
    out
        The output directory. By default, outputs/ and the study's name.
    replicates, seed, time_limit
        Override the study's values.
    jobs
        The number of worker processes. By default, one for each core.
    scheduler
        A Dask scheduler's address or file, or a `Client`, to use in place of local jobs.
    shard
        "3/10" runs the third of ten parts, for `merge` to combine.
    retry_failed
        Refit the failed fits, as after installing a library that was missing.
    summary, report
        Whether to write summary.csv and report.html.
    progress
        Whether to show the progress bar and messages.
    show
        Called with the scored results before the report is drawn.

    Returns
    -------
    StudyRun
        The run's `directory`, `estimates`, `summary` and `failures`.

    Raises
    ------
    SimstudyError
        If the study is invalid, the machine fails, or an estimator changes during the run.
    """
    if scheduler is None:
        start_fork_server()
    study = prepare_study(study, replicates=replicates, seed=seed, time_limit=time_limit)
    validate_job_count(jobs, scheduler)
    run_shard = Shard() if shard is None else Shard.parse(shard)
    root = get_output_directory(study, out)
    directory = root if shard is None else run_shard.get_directory(root)
    manifest = create_manifest(study) | {"shard": None if shard is None else str(run_shard)}
    display = Display(progress)
    with lock_output_directory(directory, display.print_message) as store:
        with closing(FitExecutor(study, jobs, scheduler, display)) as executor:
            versions = VersionTracker(store, manifest, executor)
            other_directories = list_shard_directories(root) if shard is None else [root]
            versions.select_versions(
                directory, other_directories, run_shard, retry_failed=retry_failed
            )
            replace_manifest(
                directory, store, manifest, versions.copied_cells, display.print_message
            )
            fit_count = _compute_fits(directory, versions, run_shard, retry_failed)
            if fit_count or shard:
                versions.verify_unchanged(directory)
        result = StudyRun(directory, manifest, fit_count, study.measures)
        if shard is None:
            write_outputs(result, store, summary=summary, report=report, show=show)
    return result


def prepare_study(source: StudySource, **settings: Any) -> Study:
    """Load a study, override its `settings`, and check its size against the limit on fits."""
    study = load_study(source).with_settings(**settings)
    goal = study.settings.precision
    max_replicates = goal.max_replicates if goal else study.settings.replicates
    fit_count = max_replicates * len(study.scenarios) * len(study.estimators)
    check_limit(
        MAX_FITS, fit_count, "fits", "Use fewer replicates or scenarios, or split the study."
    )
    return study


def validate_job_count(jobs: int | None, scheduler: Any = None) -> None:
    if jobs is None:
        return
    if not isinstance(jobs, int) or jobs == 0 or jobs > MAX_JOBS:
        raise InputError(f"jobs: give 1 to {MAX_JOBS}, or -1 for every core, not {jobs!r}.")
    if scheduler is not None:
        raise InputError("Give jobs or a scheduler, not both: a cluster has its own workers.")


def get_output_directory(study: Study, out: str | Path | None) -> Path:
    return Path("outputs", study.name) if out is None else Path(out).expanduser()


def _compute_fits(directory: Path, versions: VersionTracker, shard: Shard, retry: bool) -> int:
    """Compute and store the missing fits, in rounds under a precision goal. Return their number."""
    store, manifest, display = versions.store, versions.manifest, versions.executor.display
    start_time, first, fit_count, failure_count = time.monotonic(), 1, 0, 0
    scenarios = shard.select_scenarios(manifest)
    while scenarios:
        pending = drop_duplicates(
            find_pending_fits(store, manifest, scenarios, shard, first=first, retry_failed=retry)
        )
        pending_count, size = sum(group.fit_count for group in pending), scenarios[0]["replicates"]
        if first == 1:
            display.print_message(_describe_run(manifest, pending))
        elif pending_count:
            subject = format_count(len(scenarios), "scenario")
            display.print_message(f"Taking {subject} to {size:,} replicates.")
        if pending_count:
            results = versions.executor.run_pending(pending)
            with display.track_progress(pending_count) as advance, closing(results):
                for result in results:
                    versions.save_dependencies()
                    store.add_records(result.records)
                    failures = sum(bool(record.reason) for record in result.records)
                    failure_count += failures
                    advance(len(result.records), failures)
        fit_count, first = fit_count + pending_count, size + 1
        if scenarios := increase_replicate_counts(directory, manifest, scenarios):
            write_manifest(directory, manifest)
    if fit_count:
        # A count of 0 is omitted, since the tables also count fits that lack a parameter as failed.
        duration = format_duration(time.monotonic() - start_time)
        note = f"; {failure_count:,} raised an error or did not converge" if failure_count else ""
        display.print_message(f"Made {format_count(fit_count, 'fit')} in {duration}{note}.")
    for message in _describe_declined_estimands(versions.executor.declined):
        display.print_message(message)
    if manifest["study"]["precision"] and not manifest["shard"]:
        display.print_message(describe_precision(manifest))
    return fit_count


def _describe_declined_estimands(reasons: Mapping[tuple[str, str], str]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for (estimator, estimand), reason in sorted(reasons.items()):
        groups.setdefault((estimator, reason), []).append(estimand)
    return [
        fill(f"{estimator} is not scored on {format_list(estimands)}. {reason}", _MESSAGE_WIDTH)
        for (estimator, reason), estimands in groups.items()
    ]


def _describe_run(manifest: Manifest, pending: Sequence[PendingFits]) -> str:
    study = manifest["study"]
    qualifier = "at least " if study["precision"] else ""
    text = (
        f"{study['name']}: {format_count(len(manifest['scenarios']), 'scenario')} x "
        f"{qualifier}{format_count(study['replicates'], 'replicate')} x "
        f"{format_count(len(manifest['estimators']), 'estimator')}"
    )
    text += f", shard {manifest['shard']}." if manifest["shard"] else "."
    if stored_count := sum(group.stored_count for group in pending):
        pending_count = sum(group.fit_count for group in pending)
        text += f" Resuming: {format_count(stored_count, 'fit')} saved, {pending_count:,} to do."
    return text

"""`simstudy run`."""

import sys
from pathlib import Path

lazy import pandas as pd

from simstudy.cli.flags import INTERRUPTED_EXIT_CODE, Flag
from simstudy.cli.summarize import print_headline
lazy from simstudy.cli.terminal import print_lines, print_table
lazy from simstudy.core.shell import format_command
lazy from simstudy.results.run_directory import ESTIMATES, REPORT, SUMMARY
lazy from simstudy.runner.dry_run import RunForecast
lazy from simstudy.runner.dry_run import dry_run as forecast_run
lazy from simstudy.runner.pool import start_fork_server
lazy from simstudy.runner.progress import format_count, format_duration
lazy from simstudy.runner.running import get_output_directory, prepare_study, run


def execute_command(
    study: str,
    /,
    *,
    out: Path | None = None,
    replicates: int | None = None,
    jobs: int | None = None,
    seed: int | None = None,
    time_limit: float | None = None,
    dry_run: Flag = False,
    scheduler: str | None = None,
    shard: str | None = None,
    retry_failed: Flag = False,
    no_report: Flag = False,
    quiet: Flag = False,
) -> None:
    """Run a simulation study. The same command resumes it, and computes only what is new.

    Parameters
    ----------
    study
        A study file, or the name of a shipped study such as cf-quick.
    out
        The output directory. By default, outputs/ and the study's name.
    replicates
        Overrides the study's number of replicates.
    jobs
        Worker processes. By default, one for each core.
    seed
        Overrides the study's seed.
    time_limit
        Seconds after which one fit is stopped and counted as failed. By default, 600.
    dry_run
        List the scenarios, their event and dropout rates and the expected time. Writes nothing.
    scheduler
        A Dask scheduler's address, such as tcp://127.0.0.1:8786, or its .json file.
    shard
        Run one part of the study, such as 3/10. `simstudy merge` combines the parts.
    retry_failed
        Repeat the failed fits, as after installing a library that was missing.
    no_report
        Skip report.html.
    quiet
        Print nothing but errors.
    """
    try:
        if scheduler is None:
            start_fork_server()  # first, so that its imports overlap with those of this process
        loaded_study = prepare_study(study, replicates=replicates, seed=seed, time_limit=time_limit)
        if dry_run:
            _print_forecast(forecast_run(loaded_study, out, jobs=jobs, shard=shard))
            return
        result = run(
            loaded_study,
            out,
            jobs=jobs,
            scheduler=scheduler,
            shard=shard,
            retry_failed=retry_failed,
            report=not no_report,
            progress=not quiet,
            show=None if quiet else print_headline,
        )
    except KeyboardInterrupt:
        command = format_command(["simstudy", *sys.argv[1:]])
        hint = "" if dry_run else f" Finished fits are saved. To resume, run:\n  {command}"
        print(f"\nStopped.{hint}", file=sys.stderr)
        sys.exit(INTERRUPTED_EXIT_CODE)
    if quiet:
        return
    if shard:
        command = format_command(["simstudy", "merge", get_output_directory(loaded_study, out)])
        print(f"Shard {shard} is finished. When all are, run: {command}")
    else:
        print_outputs(result.directory)


def print_outputs(directory: Path) -> None:
    names = [name for name in (REPORT, SUMMARY, ESTIMATES) if (directory / name).exists()]
    print(f"Results are in {directory}: {', '.join(names)}")
    print(f"For the other tables, run: {format_command(['simstudy', 'summarize', directory])}")


def _print_forecast(forecast: RunForecast) -> None:
    rows, study = forecast.scenarios, forecast.study
    columns = {
        "No.": range(1, len(rows) + 1),
        "Scenario": rows["scenario"],
        "Patients": rows["patients"].map("{:,.0f}".format),
        "Visits": rows["visits"].map("{:,.0f}".format),
        "Events": rows["events"].map("{:.0%}".format),
        "Dropout": rows["dropout"].map("{:.0%}".format),
        "Fits to do": rows["fits"].map("{:,}".format),
        "On one core": rows["seconds"].map(format_duration),
    }
    print_table(pd.DataFrame(columns), study.settings.title or study.name, labels=2)
    saved = f" ({forecast.stored_count:,} are saved already)" if forecast.stored_count else ""
    print_lines(
        f"{format_count(int(rows['fits'].sum()), 'fit')} to do{saved}. Expected time: about "
        f"{format_duration(forecast.seconds)} with {format_count(forecast.jobs, 'job')}."
    )
    if precision := study.settings.precision:
        print_lines(
            f"That is for the first {study.settings.replicates:,} replicates. Reaching the "
            f"precision may take up to {precision.max_replicates:,}."
        )
    for name, reason in forecast.failures.items():
        print_lines(f"{name} failed in every trial fit: {reason}")

"""`simstudy sample-size`."""

import sys
from pathlib import Path

from simstudy.cli.flags import INTERRUPTED_EXIT_CODE, Flag, RepeatedFlag, apply_settings
lazy from simstudy.cli.terminal import print_lines, print_table
lazy from simstudy.rendering.style import save_figure
lazy from simstudy.report.sample_size import POWER_CURVE_FILE, SAMPLE_SIZE_FILE
lazy from simstudy.runner.sample_size import estimate_sample_size

_FIGURE_FILE = "power-curve.png"


def execute_command(
    study: str,
    /,
    *,
    estimand: str | None = None,
    estimator: str | None = None,
    scenario: str | None = None,
    power: float = 0.8,
    alpha: float = 0.05,
    null: RepeatedFlag = None,
    replicates: int = 2000,
    max_patients: int = 20_000,
    size_key: str = "patients",
    out: Path | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    quiet: Flag = False,
) -> None:
    """Search by simulation for the number of patients that gives a power.

    The same command resumes the search.

    Parameters
    ----------
    study
        A study file, or the name of a shipped study such as cf-trial.
    estimand
        One of the study's estimands, or a parameter. Needed if the study has several.
    estimator
        One of the study's estimators, or a built-in. Needed if the study has several.
    scenario
        Its name, its number from 1, or factor=level parts. Needed if the study has several.
    power
        The target power.
    alpha
        The two-sided significance level.
    null
        A scenario key of the null hypothesis, as KEY=VALUE. Can be repeated. By default, the
        coefficients of the arm or of the parameter are set to 0.
    replicates
        The total for the power curve. The type I error gets half as many.
    max_patients
        The largest size to search.
    size_key
        The generator's option that holds the number of patients.
    out
        The output directory. By default, outputs/NAME-sample-size.
    seed
        Overrides the study's seed.
    jobs
        Worker processes. By default, one for each core.
    scheduler
        A Dask scheduler's address or its .json file.
    quiet
        Print no progress.
    """
    try:
        result = estimate_sample_size(
            study,
            estimand,
            estimator=estimator,
            scenario=scenario,
            power=power,
            alpha=alpha,
            null=apply_settings({}, null),
            replicates=replicates,
            max_patients=max_patients,
            size_key=size_key,
            out=out,
            seed=seed,
            jobs=jobs,
            scheduler=scheduler,
            progress=not quiet,
        )
    except KeyboardInterrupt:
        print("\nStopped. Finished fits are saved, and the same command resumes.", file=sys.stderr)
        sys.exit(INTERRUPTED_EXIT_CODE)
    save_figure(result.plot(), result.directory / _FIGURE_FILE)
    table = result.format_curve()
    print_table(table.cells, f"Power in scenario '{result.scenario}'. {table.caption}", labels=0)
    files = ", ".join([SAMPLE_SIZE_FILE, POWER_CURVE_FILE, _FIGURE_FILE])
    print_lines(*result.describe(), f"Results are in {result.directory}: {files}")

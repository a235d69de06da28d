"""`simstudy cross-validate`: the accuracy of dynamic predictions on one cohort."""

from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter
lazy import pandas as pd

from simstudy.cli.fit_flags import EstimatorFlags, LayoutFlags
from simstudy.cli.flags import (
    Flag,
    RepeatedFlag,
    parse_marker_numbers,
    parse_marker_values,
    parse_typed_value,
    split_comma_separated,
)
from simstudy.core.model import Model
lazy from simstudy.analysis.cross_validation import cross_validate
lazy from simstudy.cli.fit_output import report_writing
lazy from simstudy.cli.terminal import print_lines, print_table, show_progress
lazy from simstudy.io.cohorts.records import (
    expand_table_paths,
    find_recurrent_events_path,
    find_time_varying_path,
)
lazy from simstudy.io.files import validate_output_paths
lazy from simstudy.io.tables import write_csv
lazy from simstudy.rendering.style import save_figure

_VALIDATION = Parameter(group=Group("Validation", sort_key=0))
_MODEL = Parameter(group=Group("Model", sort_key=1))
_OUTPUT = Parameter(group=Group("Output", sort_key=4))


def execute_command(
    visits: Path,
    patients: Path | None = None,
    /,
    *,
    now: Annotated[str, _VALIDATION],
    horizons: Annotated[str, _VALIDATION] = "1,2",
    estimator: Annotated[str, _VALIDATION] = "joint,landmark",
    folds: Annotated[int, _VALIDATION] = 5,
    resamples: Annotated[int, _VALIDATION] = 200,
    level: Annotated[float, _VALIDATION] = 0.95,
    seed: Annotated[int, _VALIDATION] = 0,
    marker: Annotated[list[str], _MODEL, Parameter(negative="")],
    hazard: Annotated[str | None, _MODEL] = None,
    random: Annotated[RepeatedFlag, _MODEL] = None,
    centre: Annotated[RepeatedFlag, _MODEL] = None,
    family: Annotated[RepeatedFlag, _MODEL] = None,
    time_varying: Annotated[Path | None, _MODEL] = None,
    recurrent_events: Annotated[Path | None, _MODEL] = None,
    options: EstimatorFlags | None = None,
    layout: LayoutFlags | None = None,
    out: Annotated[Path | None, _OUTPUT] = None,
    predictions: Annotated[Path | None, _OUTPUT] = None,
    plot: Annotated[Path | None, _OUTPUT] = None,
    overwrite: Annotated[Flag, _OUTPUT] = False,
) -> int:
    """Cross-validate dynamic predictions of risk: the AUC, the Brier score and calibration.

    The tables and the model are given as for simstudy fit. The exit code is 1 when an estimator
    fails in some fold while another does not, and 2 when there is no result.

    Parameters
    ----------
    visits
        A row for each visit, one long table, or a directory of tables.
    patients
        A row for each patient: id, time, event and covariates.
    now
        The landmark times of prediction, with commas.
    horizons
        Times ahead of --now, with commas.
    estimator
        Any of joint, joint_bayes and landmark, with commas.
    folds
        The number of folds of patients.
    resamples
        The number of bootstrap samples for the intervals.
    level
        The coverage of the intervals.
    seed
        For the folds and the bootstrap.
    marker
        The marker's formula, such as "fev1 ~ time*severe + age_c". Repeat it for each marker.
    hazard
        The hazard's covariates, such as "age_c + severe".
    random
        The random effects beside the intercept (time). For one marker, bmi=1. Can be repeated.
    centre
        The marker's value at which the baseline hazard applies (0). Can be repeated.
    family
        The marker's distribution (gaussian). For one marker, infected=binomial. Can be repeated.
    time_varying
        A table of time-varying covariates.
    recurrent_events
        A table of recurrent events.
    out
        Write the scores and their differences as CSV.
    predictions
        Write every patient's out-of-fold risks as CSV.
    plot
        Write the calibration plot, as .pdf, .svg or .png.
    overwrite
        Replace existing files.
    """
    inputs = [*expand_table_paths(visits, patients), time_varying, recurrent_events]
    inputs += [find_time_varying_path(visits), find_recurrent_events_path(visits)]
    validate_output_paths(inputs, [out, predictions, plot], overwrite)
    marker_names = Model(tuple(marker)).markers
    with show_progress():
        result = cross_validate(
            visits,
            patients,
            now=[parse_typed_value(x) for x in split_comma_separated(now)],
            horizons=[parse_typed_value(x) for x in split_comma_separated(horizons)],
            estimators=split_comma_separated(estimator),
            folds=folds,
            resamples=resamples,
            level=level,
            seed=seed,
            marker=marker,
            hazard=hazard,
            random=parse_marker_values("--random", random, marker_names),
            centre=parse_marker_numbers("--centre", centre, marker_names),
            family=parse_marker_values("--family", family, marker_names),
            time_varying=time_varying,
            recurrent_events=recurrent_events,
            **(layout or LayoutFlags()).to_options(),
            **(options or EstimatorFlags()).to_options(marker_names),
        )
    for title, table in result.format_tables().items():
        print_lines(title, style="bold")
        print_table(table, labels=1)
        print()
    print_lines(*result.notes)
    if out:
        with report_writing(out):
            write_csv(pd.concat([result.scores, result.differences]), out)
    if predictions:
        with report_writing(predictions):
            write_csv(result.predictions, predictions)
    if plot:
        with report_writing(plot):
            save_figure(result.plot(), plot)
    return int(bool(result.failures))

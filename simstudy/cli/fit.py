"""`simstudy fit`: one estimator, or several side by side, on one cohort."""

from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from simstudy.cli.fit_flags import EstimatorFlags, LayoutFlags
from simstudy.cli.flags import (
    Flag,
    RepeatedFlag,
    parse_marker_numbers,
    parse_marker_values,
    split_comma_separated,
)
from simstudy.core.errors import InputError
from simstudy.core.model import Model
lazy from simstudy.analysis.comparison import DEFAULT_ESTIMATORS, fit_estimators
lazy from simstudy.analysis.diagnostics import diagnose
lazy from simstudy.analysis.fits import load_cohort, load_estimators
lazy from simstudy.cli import fit_output
lazy from simstudy.cli.terminal import print_lines, show_progress
lazy from simstudy.core.hazard_ratios import check_contrast
lazy from simstudy.io.cohorts.records import (
    expand_table_paths,
    find_recurrent_events_path,
    find_time_varying_path,
)
lazy from simstudy.io.files import validate_output_paths
lazy from simstudy.io.tables import write_csv
lazy from simstudy.prediction.saved import save_fit
lazy from simstudy.study.from_fit import study_from_fit

_JOINT_ESTIMATORS = ("joint", "joint_bayes")
_MODEL = Parameter(group=Group("Model", sort_key=1))
_OUTPUT = Parameter(group=Group("Output", sort_key=4))


def execute_command(
    visits: Path,
    patients: Path | None = None,
    /,
    *,
    marker: Annotated[RepeatedFlag, _MODEL] = None,
    hazard: Annotated[str | None, _MODEL] = None,
    random: Annotated[RepeatedFlag, _MODEL] = None,
    centre: Annotated[RepeatedFlag, _MODEL] = None,
    family: Annotated[RepeatedFlag, _MODEL] = None,
    time_varying: Annotated[Path | None, _MODEL] = None,
    recurrent_events: Annotated[Path | None, _MODEL] = None,
    estimator: Annotated[str, _MODEL] = "joint",
    keep: Annotated[str, _MODEL, Parameter(show_default=False)] = "",
    seed: Annotated[int, _MODEL] = 0,
    options: EstimatorFlags | None = None,
    layout: LayoutFlags | None = None,
    contrast: Annotated[RepeatedFlag, _OUTPUT] = None,
    json: Annotated[Flag, _OUTPUT] = False,
    check: Annotated[Flag, _OUTPUT] = False,
    by: Annotated[str, _OUTPUT, Parameter(show_default=False)] = "",
    html: Annotated[Path | None, _OUTPUT] = None,
    out: Annotated[Path | None, _OUTPUT] = None,
    save: Annotated[Path | None, _OUTPUT] = None,
    study: Annotated[Path | None, _OUTPUT] = None,
    overwrite: Annotated[Flag, _OUTPUT] = False,
) -> int:
    """Fit a model to a cohort.

    Tables are CSV, xlsx (book.xlsx#sheet for one of several) or Parquet. The exit code is 1 when
    a fit fails or does not converge, and 2 when the input cannot be used.

    Parameters
    ----------
    visits
        A row for each visit: id, time and the markers. Alone, it is one long table with
        everything, or a directory with visits.csv, patients.csv and any time_varying.csv and
        recurrent_events.csv.
    patients
        A row for each patient: id, time, event and covariates.
    marker
        The marker's formula, such as "fev1 ~ time*severe + age_c". Repeat it for each marker.
        Every estimator but cox needs one.
    hazard
        The hazard's covariates, such as "age_c + severe".
    random
        The random effects beside the intercept (time). 1 gives the intercept alone. For one
        marker, bmi=1. Can be repeated.
    centre
        The marker's value at which the baseline hazard applies (0). For one marker, bmi=21.
        Can be repeated.
    family
        gaussian, student_t, binomial, poisson or negative_binomial (gaussian). For one marker,
        infected=binomial. Can be repeated.
    time_varying
        A table of time-varying covariates: id, time and values that hold until the next row.
    recurrent_events
        A table of recurrent events, such as exacerbations: id, time and an optional end.
    estimator
        joint, joint_bayes, two_stage, regression_calibration, multiple_imputation, last_value,
        landmark, separate, cox, mixed, mmrm, weighted_gee or file.py:name. For several side by
        side, list them with commas; all is joint,two_stage,last_value,separate.
    keep
        Further columns that must be present and complete, for your own estimator.
    seed
        For an estimator that draws random numbers.
    contrast
        The difference in the marker that hazard ratios are for. By default, a power of ten near
        its SD: 10 for percent predicted. For one marker, bmi=2. Can be repeated.
    json
        Print JSON.
    check
        Print diagnostics too. This refits the model several times.
    by
        The columns by which diagnostics group patients (the model's covariates).
    html
        Write a self-contained page with the fit and its diagnostics.
    out
        Write the estimates as CSV.
    save
        Write the joint model as JSON, for simstudy predict. It holds no patients.
    study
        Write a study file whose truth is this joint fit, with the same contrast.
    overwrite
        Replace existing files.
    """
    requested = split_comma_separated(estimator)
    names = {
        name: name
        for item in requested
        for name in (DEFAULT_ESTIMATORS if item == "all" else [item])
    }
    marker_names = Model(tuple(marker)).markers if marker else {}
    contrasts = parse_marker_numbers("--contrast", contrast, marker_names)
    check_contrast(contrasts)
    inputs = [*expand_table_paths(visits, patients), time_varying, recurrent_events]
    inputs += [find_time_varying_path(visits), find_recurrent_events_path(visits)]
    validate_output_paths(inputs, [html, out, save, study], overwrite)
    if (save or study) and names.keys().isdisjoint(_JOINT_ESTIMATORS):
        raise InputError("--save and --study need a joint model. Give --estimator joint.")
    estimators = load_estimators(names, (options or EstimatorFlags()).to_options(marker_names))
    group_columns = split_comma_separated(by)
    cohort_options = (layout or LayoutFlags()).to_options()
    cohort_options |= {
        "marker": marker,
        "hazard": hazard,
        "random": parse_marker_values("--random", random, marker_names),
        "centre": parse_marker_numbers("--centre", centre, marker_names),
        "family": parse_marker_values("--family", family, marker_names),
        "time_varying": time_varying,
        "recurrent_events": recurrent_events,
    }
    cohort_options = {name: value for name, value in cohort_options.items() if value is not None}
    cohort_options["keep"] = split_comma_separated(keep) + group_columns
    with show_progress():
        cohort = load_cohort(list(estimators.values()), visits, patients, cohort_options)
        results = fit_estimators(estimators, cohort, seed)
    if not results.fits:
        fit_output.print_failures(results, json)
        return 1

    first_fit = next(iter(results.fits.values()))
    joint_fit = next(filter(None, map(results.fits.get, _JOINT_ESTIMATORS)), None)
    diagnostics = None
    if check or html:
        with show_progress():
            diagnostics = diagnose(joint_fit or first_fit, by=group_columns or None)
            diagnostics.compute_tables()  # computed and cached while progress is shown
    print_output = fit_output.print_json if json else fit_output.print_results
    print_output(results, contrasts, diagnostics if check else None)

    if out:
        with fit_output.report_writing(out):
            write_csv(results.summary.reset_index(), out)
    if html and diagnostics:
        with fit_output.report_writing(html):
            diagnostics.write_html(html, contrast=contrasts, comparison=results, overwrite=True)
    if save and joint_fit:
        with fit_output.report_writing(save):
            save_fit(joint_fit, save, overwrite=True)
    if study and joint_fit:
        with fit_output.report_writing(study):
            study_from_fit(joint_fit, study, overwrite=True, contrast=contrasts)
    for path in filter(None, () if joint_fit else (save, study)):
        print_lines(f"Did not write {path}: the joint fit failed.", stderr=True)
    return int(bool(results.failures))

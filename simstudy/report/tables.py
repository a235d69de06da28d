"""Formatted tables of performance measures, each value with its Monte Carlo SE in brackets."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import pandas as pd

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import format_list
from simstudy.metrics.measures import MEASURES, Measure, get_measure
from simstudy.rendering.rounding import (
    EMPTY_CELL,
    choose_decimal_count,
    format_cell,
    format_with_mcse,
)
from simstudy.rendering.tables import FormattedTable
from simstudy.report.results import Estimates, Results, read_results

_MAX_LISTED_LEVELS = 8
_DEFAULT_MEASURES = ("bias", "relative_bias", "empirical_se", "model_se", "rmse", "coverage")
_MEASURES_WITHOUT_TRUTH = ("mean", "empirical_se", "model_se")
HAZARD_RATIO_MEASURES = ("hr_truth", "hr_mean", "hr_relative_bias", "hr_log_rmse", "hr_coverage")
PAIRED_MEASURES = (
    "mean_difference",
    "rmse_difference",
    "coverage_difference",
    "relative_precision_percent",
)
FURTHER_MEASURES = (
    "mean",
    "median_bias",
    "mse",
    "se_error_percent",
    "bias_eliminated_coverage",
    "interval_width",
)
SATURATED_POWER = 0.99
"""Power is reported only if it is below this value in some scenario."""
MCSE_NOTE = "Monte Carlo SEs are in brackets."
TYPE_I_ERROR = "type_i_error"
"""The name, in tables, of the measure `power` in a scenario whose truth is 0."""
NO_TRUTH, FAILED = "no truth", "failed"
_MEASURES_WITH_TRUTH = re.compile(r".*(bias|mse|coverage|truth)(_difference)?")
_ROW_KEY = ["scenario", "estimator"]
_STATISTICS = ["value", "mcse", "n"]


def get_table_measure(name: str) -> Measure:
    """Return the measure `name`, which may also be `TYPE_I_ERROR`."""
    if name == TYPE_I_ERROR:
        return replace(get_measure("power"), label="Type I error")
    return get_measure(name)


def separate_type_i_error(scores: pd.DataFrame) -> pd.DataFrame:
    """Rename the measure `power` to `TYPE_I_ERROR` in the rows of one parameter with truth 0."""
    null_rows = scores[(scores["measure"] == "truth") & (scores["value"] == 0)]
    if null_rows.empty:
        return scores
    keys = pd.MultiIndex.from_frame(scores[_ROW_KEY])
    is_null = keys.isin(pd.MultiIndex.from_frame(null_rows[_ROW_KEY]))
    is_type_i_error = is_null & (scores["measure"] == "power")
    return scores.assign(measure=scores["measure"].mask(is_type_i_error, TYPE_I_ERROR))


def expand_power(names: Sequence[str], scores: pd.DataFrame) -> list[str]:
    """Replace `power` in `names` by those of power and type I error that `scores` has."""
    defined = [name for name in ("power", TYPE_I_ERROR) if (scores["measure"] == name).any()]
    return [part for name in names for part in (defined if name == "power" else [name])]


def find_missing_reasons(scores: pd.DataFrame, measure: str) -> dict[tuple[str, str], str]:
    """Map each scenario and estimator that cannot have `measure` to `FAILED` or `NO_TRUTH`."""
    scenario, estimator, measures = (scores[name].to_numpy() for name in (*_ROW_KEY, "measure"))
    keys = {
        name: set(zip(scenario[measures == name], estimator[measures == name], strict=True))
        for name in ("failures", "mean", "truth")
    }
    needs_truth = _MEASURES_WITH_TRUTH.fullmatch(measure)
    reasons = dict.fromkeys(keys["mean"] - keys["truth"] if needs_truth else (), NO_TRUTH)
    return reasons | dict.fromkeys(keys["failures"] - keys["mean"], FAILED)


def format_heading(name: str) -> str:
    """Return the label of the measure `name`, with its unit."""
    measure = get_table_measure(name)
    return f"{measure.label}, %" if measure.unit in ("proportion", "percent") else measure.label


def get_display_scale(measure: Measure) -> float:
    """Return the multiplier for display: proportions are shown as percentages."""
    return 100.0 if measure.unit == "proportion" else 1.0


def format_level(value: object) -> str:
    """Format a factor level with up to 12 significant digits."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and value == value
    return f"{value:.12g}" if is_number else format_cell(value)


def build_scenario_labels(results: Results) -> pd.DataFrame:
    """Return the varying factors as text, or the scenario names if the factors are not unique."""
    text = results.factors.astype(object).map(format_level)
    varying = text.loc[:, text.nunique() > 1]
    if len(text) > 1 and (varying.empty or varying.duplicated().any()):
        return text.index.to_frame(name="Scenario")
    return varying


def join_words(words: Sequence[str], conjunction: str = "and") -> str:
    """Join one or more words as in "a, b and c"."""
    *initial, last = words
    return f"{', '.join(initial)} {conjunction} {last}" if initial else last


def describe_condition(labels: pd.DataFrame, names: Collection[str]) -> str:
    """Return the factor levels that select exactly the scenarios `names`, or "" if none do."""
    subset = labels[labels.index.isin(names)]
    if len(subset) == len(labels):
        return ""
    levels = {name: subset[name].unique().tolist() for name in labels.columns}
    if labels.isin(levels).all(axis=1).sum() > len(subset):
        return ""
    return " and ".join(
        _describe_levels(name, values, labels[name].unique().tolist())
        for name, values in levels.items()
        if len(values) < labels[name].nunique()
    )


def _describe_levels(factor: str, levels: list[str], all_levels: list[str]) -> str:
    """List `levels` or, if there are too many, the other levels of `factor`."""
    if len(levels) <= _MAX_LISTED_LEVELS:
        return f"{factor} is {join_words(levels, 'or')}"
    other_levels = [level for level in all_levels if level not in levels]
    if len(other_levels) <= _MAX_LISTED_LEVELS:
        return f"{factor} is not {join_words(other_levels, 'or')}"
    return f"{factor} is {format_list(levels, 6)}"


def select_measures(results: Results, parameter: str) -> list[str]:
    """Return the default measures that are defined and informative for `parameter`."""
    minima = results.get_scores(parameter).groupby("measure")["value"].min()
    names = list(_DEFAULT_MEASURES if "bias" in minima else _MEASURES_WITHOUT_TRUTH)
    if minima.get("power", 1) < SATURATED_POWER or has_null_truth(results, parameter):
        names.append("power")
    names += [name for name in minima.index if name not in MEASURES]
    return [name for name in names if name in minima] or ["failure_rate"]


def has_null_truth(results: Results, parameter: str) -> bool:
    """Return whether the true value of `parameter` is 0 in some scenario."""
    scores = results.get_scores(parameter)
    return bool((scores.loc[scores["measure"] == "truth", "value"] == 0).any())


def has_low_power(results: Results, parameter: str) -> bool:
    """Ignore scenarios with a truth of 0, where the rejection rate is 1 minus the coverage."""
    scores = separate_type_i_error(results.get_scores(parameter))
    return bool((scores.loc[scores["measure"] == "power", "value"] < SATURATED_POWER).any())


def find_unscored_parameters(results: Results) -> list[str]:
    """Return the primary parameters with neither truth nor intervals, if there are at least two."""
    names = [
        name
        for name in results.primary_parameters
        if not {"bias", "power"} & results.get_measure_names(name)
    ]
    return names if len(names) > 1 else []


def performance_table(
    source: Estimates, parameter: str | None = None, measures: Sequence[str] | None = None
) -> FormattedTable:
    """Tabulate performance measures, with a row per scenario and estimator.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    parameter
        The name of the parameter; by default, the study's first primary parameter.
    measures
        The measures to show as columns; by default, bias, SEs, RMSE and coverage.

    Returns
    -------
    FormattedTable
        The measures with their Monte Carlo SEs, and the counts of scored and failed replicates.

    Raises
    ------
    InputError
        If `parameter` is unknown, or a measure is not defined for it.
    """
    results = read_results(source)
    parameter = results.resolve_parameter(parameter)
    names = list(measures or select_measures(results, parameter))
    for name in set(names) - results.get_measure_names(parameter):
        results.get_measure_rows(name, parameter)  # raises InputError, with a suggestion
    scores = separate_type_i_error(results.get_scores(parameter))
    names = expand_power(names, scores)
    if all(map(_is_paired, names)):
        scores = scores[scores["estimator"] != results.scoring.reference]
    keys = scores[_ROW_KEY].drop_duplicates(ignore_index=True)
    rows_by_measure = _pivot_measures(scores, [*names, "failures", "outliers"])
    n = pd.concat([rows_by_measure[name]["n"] for name in names], axis=1).max(axis=1).fillna(0)
    cells: dict[str, list[str]] = {}
    values: dict[str, FloatArray] = {}
    for name in names:
        heading, rows = format_heading(name), rows_by_measure[name]
        cells[heading] = format_measure_column(rows, name, n)
        if rows["value"].isna().any():
            reasons = find_missing_reasons(scores, name)
            cells[heading] = list(
                map(reasons.get, map(tuple, keys.to_numpy()), cells[heading], strict=True)
            )
        values |= get_unrounded_columns(rows, name, heading)
    counts = {"Scored": n, "Failed": rows_by_measure["failures"]["value"]}
    if (outlier_counts := rows_by_measure["outliers"]["value"]).sum():
        counts["Outliers"] = outlier_counts
    cells |= {heading: _format_counts(column) for heading, column in counts.items()}
    values |= {heading: column.to_numpy(float) for heading, column in counts.items()}
    caption = f"{_describe_subject(results, parameter, names)}. {MCSE_NOTE}"
    caption += describe_scoring(results)
    return build_scenario_table(
        results, keys.join(pd.DataFrame(cells)), caption, 1, keys.join(pd.DataFrame(values))
    )


def _pivot_measures(scores: pd.DataFrame, names: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Return each measure's rows, one for each scenario and estimator in order of appearance."""
    row_index = scores.groupby(_ROW_KEY, sort=False).ngroup().to_numpy()
    measures, numbers = scores["measure"].to_numpy(), scores[_STATISTICS].to_numpy(float)
    rows_by_measure = {}
    for name in names:
        matrix = np.full((row_index.max(initial=-1) + 1, len(_STATISTICS)), np.nan)
        matrix[row_index[measures == name]] = numbers[measures == name]
        rows_by_measure[name] = pd.DataFrame(matrix, columns=_STATISTICS)
    return rows_by_measure


def describe_scoring(results: Results) -> str:
    """Return the sentence that a caption needs, after a space, if replicates are excluded."""
    return (
        " Only replicates in which every estimator succeeded are scored." * results.scoring.common
    )


def get_unrounded_columns(rows: pd.DataFrame, name: str, heading: str) -> dict[str, FloatArray]:
    """Return the values of a measure and their Monte Carlo SEs, in the units of `heading`."""
    scale = get_display_scale(get_table_measure(name))
    return {
        heading: scale * rows["value"].to_numpy(float),
        f"{heading} (Monte Carlo SE)": scale * rows["mcse"].to_numpy(float),
    }


def _format_counts(counts: pd.Series[float]) -> list[str]:
    return [EMPTY_CELL if math.isnan(count) else f"{count:,.0f}" for count in counts]


def _is_paired(measure: str) -> bool:
    return measure in PAIRED_MEASURES or measure.endswith("_difference")


def build_scenario_table(
    results: Results,
    rows: pd.DataFrame,
    caption: str,
    label_count: int,
    values: pd.DataFrame | None = None,
) -> FormattedTable:
    """Format `rows`, replacing `scenario` by its factors. `label_count` label columns follow.

    `values` has the unrounded numbers, if `rows` is already formatted.
    """
    labels = build_scenario_labels(results).loc[rows["scenario"]].set_axis(rows.index)

    def insert_labels(table: pd.DataFrame) -> pd.DataFrame:
        table = table.drop(columns="scenario").rename(columns={"estimator": "Estimator"})
        names = {name: f"scenario.{name}" for name in table}
        return pd.concat([labels.rename(columns=names), table], axis=1)

    cells, group_count = insert_labels(rows), labels.shape[1]
    if values is None:
        table = FormattedTable.from_frame(cells, caption, group_count + label_count)
        return replace(table, group_count=group_count)
    values = insert_labels(values)
    return FormattedTable(cells, caption, group_count + label_count, group_count, values)


def _describe_subject(results: Results, parameter: str, names: Sequence[str]) -> str:
    scores = results.get_scores(parameter)
    subject = describe_estimates(parameter)
    truths = scores.loc[scores["measure"] == "truth", "value"].unique()
    if all(name.startswith("hr_") for name in names):
        subject = describe_hazard_ratio(results, parameter)
    elif len(truths) == 1:
        is_partial = NO_TRUTH in find_missing_reasons(scores, "truth").values()
        subject += f" (truth {format_cell(truths[0])}{', where there is one' * is_partial})"
    if any(map(_is_paired, names)):
        subject += f", paired with {results.scoring.reference}"
    return subject


def describe_estimates(parameter: str) -> str:
    """Return a caption's subject. A table with no `parameter` column has one, named `estimate`."""
    return "Estimates" if parameter == "estimate" else f"Estimates of {parameter}"


def describe_hazard_ratio(results: Results, parameter: str) -> str:
    """Return the kind and the contrast of the hazard ratio that is derived from `parameter`."""
    if parameter in results.marginal_hazard_ratios:
        return f"Marginal hazard ratio (HR), from {parameter}"
    contrast = results.get_measure_rows("hr_contrast", parameter)["value"].iloc[0]
    source = "" if parameter == "estimate" else f", from {parameter}"
    return f"Adjusted hazard ratio (HR) for a contrast of {contrast:+g}{source}"


def format_measure_column(rows: pd.DataFrame, name: str, row_counts: pd.Series[float]) -> list[str]:
    """Format a measure with a common precision, appending `n` where it is below `row_counts`."""
    measure = get_table_measure(name)
    values, errors = (
        rows[column].to_numpy(float) * get_display_scale(measure) for column in ("value", "mcse")
    )
    if measure.unit == "count":
        return _format_counts(rows["value"])
    positive_errors = errors[np.isfinite(errors) & (errors > 0)]
    if measure.unit != "number":
        cells = [
            format_with_mcse(value, mcse, 1) for value, mcse in zip(values, errors, strict=True)
        ]
    elif len(positive_errors):
        decimals = choose_decimal_count(2 * float(np.median(positive_errors)))
        cells = [
            format_with_mcse(value, mcse, None if 0 < mcse < 0.5 * 10.0**-decimals else decimals)
            for value, mcse in zip(values, errors, strict=True)
        ]
    else:
        cells = [format_cell(value, 3) for value in values]
    return [
        f"{cell} [n={n:,.0f}]" if n < count else cell
        for cell, n, count in zip(cells, rows["n"], row_counts, strict=True)
    ]

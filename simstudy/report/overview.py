"""Tables that aggregate over scenarios or parameters: ranges, means, failures and outliers."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from simstudy.metrics.measures import MEASURES
from simstudy.rendering.rounding import (
    EMPTY_CELL,
    choose_decimal_count,
    format_cell,
    format_with_mcse,
)
from simstudy.rendering.tables import FormattedTable
from simstudy.report import tables
from simstudy.report.results import Estimates, Results, read_results
from simstudy.report.tables import MCSE_NOTE, build_scenario_table

_MAX_LISTED_REASONS = 4


def format_measure_range(rows: pd.DataFrame, name: str, unit: str = "") -> str:
    """Format the range of the measure `name` in `rows`, rounded by the median Monte Carlo SE."""
    values = rows["value"]
    return _format_range(values.min(), values.max(), rows["mcse"].dropna().median(), name, unit)


def _format_range(minimum: float, maximum: float, mcse: float, name: str, unit: str = "") -> str:
    if math.isnan(minimum):
        return EMPTY_CELL
    measure = tables.get_table_measure(name)
    limits = [limit * tables.get_display_scale(measure) for limit in (minimum, maximum)]
    decimals = 1
    if measure.unit == "number":
        decimals = choose_decimal_count(mcse) if 0 < mcse < 1e7 else 8
    is_fixed_point = decimals < 8 and max(map(abs, limits)) < 1e7
    texts = [f"{x:z.{decimals}f}" if is_fixed_point else format_cell(x, 3) for x in limits]
    return " to ".join(f"{text}{unit}" for text in dict.fromkeys(texts))


def build_range_table(
    source: Estimates, *parameters: str, measures: Sequence[str] = ()
) -> FormattedTable:
    """Tabulate each measure's range over the scenarios, with a row per parameter and estimator."""
    results = read_results(source)
    names = [*map(results.resolve_parameter, parameters)] or [results.resolve_parameter()]
    scores = pd.concat(
        tables.separate_type_i_error(results.get_scores(name)).assign(parameter=name)
        for name in names
    )
    measures = tables.expand_power(measures or _select_range_measures(results, names), scores)
    key = ["parameter", "estimator"]
    failures = scores[scores["measure"] == "failures"].groupby(key)[["value", "n"]].sum()
    index = pd.MultiIndex.from_product([names, results.estimators], names=key)
    failures = failures.reindex(index).dropna()
    cells = failures.index.to_frame(index=False).rename(columns=str.capitalize)
    values, scenario_count = cells.copy(), len(results.factors)
    for name in measures:
        groups = scores[scores["measure"] == name].groupby(key)
        statistics = (
            groups["value"].agg(["min", "max", "count"]).assign(mcse=groups["mcse"].median())
        )
        statistics = statistics.reindex(failures.index)
        heading = tables.format_heading(name)
        cells[heading] = [
            _format_range_cell(*row, name=name, total=scenario_count)
            for row in statistics.to_numpy().tolist()
        ]
        if scenario_count == 1:
            rows = statistics.rename(columns={"min": "value"})
            values = values.assign(**tables.get_unrounded_columns(rows, name, heading))
        else:
            scale = tables.get_display_scale(tables.get_table_measure(name))
            values[f"{heading} (minimum)"] = scale * statistics["min"].to_numpy()
            values[f"{heading} (maximum)"] = scale * statistics["max"].to_numpy()
            values[f"{heading} (scenarios)"] = statistics["count"].to_numpy()
    cells["Failed"] = [f"{failed:,.0f} of {total:,.0f}" for failed, total in failures.to_numpy()]
    values[["Failed", "Fits"]] = failures.to_numpy()
    suffix = f". {MCSE_NOTE}"
    if scenario_count > 1:
        suffix = f": the range of each measure over {scenario_count:,} scenarios"
        is_partial = (values.filter(like="(scenarios)") < scenario_count).any(axis=None)
        suffix += ", or over the number in [ ] for which it is defined." if is_partial else "."
    suffix += tables.describe_scoring(results)
    if len(names) == 1:
        caption = tables.describe_estimates(names[0]) + suffix
        return FormattedTable(cells.iloc[:, 1:], caption, 1, values=values)
    return FormattedTable(cells, f"Estimates{suffix}", 2, 1, values)


def _select_range_measures(results: Results, parameters: Sequence[str]) -> list[str]:
    defaults = {x for name in parameters for x in tables.select_measures(results, name)}
    defaults -= {"model_se"} if len(parameters) == 1 else {"model_se", "empirical_se", "power"}
    return [name for name in (*MEASURES, *results.scoring.custom_measures) if name in defaults]


def _format_range_cell(
    minimum: float, maximum: float, count: float, mcse: float, *, name: str, total: int
) -> str:
    """Format a range over `count` of `total` scenarios, or a single scenario's value."""
    if total > 1:
        suffix = f" [{count:,.0f}]" if count < total else ""
        return _format_range(minimum, maximum, mcse, name) + suffix
    measure = tables.get_table_measure(name)
    scale, decimals = tables.get_display_scale(measure), None if measure.unit == "number" else 1
    return format_with_mcse(minimum * scale, mcse * scale, decimals)


def build_means_table(source: Estimates, parameters: Sequence[str]) -> FormattedTable:
    """Tabulate the means of `parameters` without a truth, such as prediction scores, by column."""
    results, key = read_results(source), ["scenario", "estimator"]
    fits = results.fits.set_index(key)
    success_count = fits["fits"] - fits["failed"]
    is_shown = (success_count == 0).to_numpy()
    cells = values = fits.index.to_frame(index=False)
    for name in parameters:
        scores = results.get_scores(name)
        means = scores[scores["measure"] == "mean"].set_index(key).reindex(fits.index)
        cells = cells.assign(**{name: tables.format_measure_column(means, "mean", success_count)})
        values = values.assign(**tables.get_unrounded_columns(means, "mean", name))
        is_shown = is_shown | means["n"].notna().to_numpy()
    failed = (fits["failed"] + fits["incomplete"]).to_numpy()
    cells = cells.assign(Failed=[*map(format_cell, failed)])[is_shown]
    values = values.assign(Failed=failed)[is_shown]
    caption = f"Means over the replicates. {MCSE_NOTE}{tables.describe_scoring(results)}"
    return build_scenario_table(results, cells, caption, 1, values)


def build_failure_summary(source: Estimates) -> FormattedTable:
    """Tabulate each estimator's failure count, failure reasons and mean time per fit."""
    results = read_results(source)
    totals = results.fits.groupby("estimator")[["fits", "failed", "incomplete"]].sum()
    totals = totals.reindex(results.estimators, fill_value=0)
    failures = results.failures[
        results.failures["parameter"].isin(["", *results.primary_parameters])
    ]
    columns: dict[str, list[Any]] = {
        "Estimator": results.estimators,
        "Reasons": [
            _list_reasons(failures[failures["estimator"] == name]) for name in totals.index
        ],
        "Failed": (totals["failed"] + totals["incomplete"]).tolist(),
        "Fits": totals["fits"].tolist(),
    }
    if times := _compute_mean_milliseconds(results):
        columns["Milliseconds per fit"] = [
            float(f"{times.get(name, math.nan):.3g}") for name in totals.index
        ]
    caption = "Failed fits and their reasons, over all scenarios."
    return FormattedTable.from_frame(pd.DataFrame(columns), caption, 2)


def _format_reasons(failures: pd.DataFrame) -> pd.Series[str]:
    """Append the parameter's name to the reason, where only that estimate is missing."""
    reason, parameter = failures["reason"].astype(str), failures["parameter"].astype(str)
    return reason.where(parameter == "", reason + " of " + parameter)


def _list_reasons(failures: pd.DataFrame) -> str:
    counts = failures["failed"].groupby(_format_reasons(failures)).sum()
    counts = counts.sort_values(ascending=False, kind="stable")
    texts = [f"{reason} ({count:,})" for reason, count in counts.head(_MAX_LISTED_REASONS).items()]
    if other_count := counts.iloc[_MAX_LISTED_REASONS:].sum():
        texts.append(f"others ({other_count:,})")
    return "; ".join(texts) or "none"


def _compute_mean_milliseconds(results: Results) -> dict[str, float]:
    summary = results.summary
    rows = summary[summary["measure"] == "seconds"].drop_duplicates(["scenario", "estimator"])
    total_seconds = (rows["value"] * rows["n"]).groupby(rows["estimator"]).sum()
    return dict(1000 * total_seconds / rows.groupby("estimator")["n"].sum())


def build_failure_table(results: Results, max_rows: int | None = None) -> FormattedTable:
    """Tabulate failures by scenario, estimator and reason, keeping the `max_rows` most frequent."""
    rows = results.failures
    caption = "Failed fits by scenario and reason, each with the first replicate that failed."
    if max_rows is not None and len(rows) > max_rows:
        caption += f" These are the {max_rows} most frequent of {len(rows):,} rows."
        rows = rows.nlargest(max_rows, "failed").sort_index()
    rows = rows.assign(reason=_format_reasons(rows)).astype({"replicate": str})
    headings = {name: name.capitalize() for name in ("reason", "failed", "fits", "replicate")}
    rows = rows[["scenario", "estimator", *headings]].rename(columns=headings)
    return build_scenario_table(results, rows, caption, 2)


def build_outlier_table(results: Results, max_rows: int | None = None) -> FormattedTable:
    """Tabulate at most `max_rows` outliers, giving priority to the primary parameters."""
    rows, caption = results.outliers, "Outliers. They count in every measure."
    if max_rows is not None and len(rows) > max_rows:
        caption += f" These are {max_rows} of {len(rows):,}."
        is_primary = rows["parameter"].isin(results.primary_parameters)
        rows = pd.concat([rows[is_primary], rows[~is_primary]]).head(max_rows).sort_index()
    headings = {name: name.capitalize() for name in ("parameter", "replicate", "truth", "estimate")}
    rows = rows.astype({"replicate": str}).rename(columns=headings | {"se": "SE"})
    return build_scenario_table(results, rows, caption, 2)

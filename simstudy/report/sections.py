"""The tables and figures of each report section, shared by the HTML page and the export."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched

from matplotlib.figure import Figure

from simstudy.core.errors import format_list
from simstudy.metrics.measures import get_measure
from simstudy.rendering.tables import FormattedTable
from simstudy.report import plots, tables
from simstudy.report.ademp import build_estimand_table, build_factor_table
from simstudy.report.headline import MAX_DETAILED_PARAMETERS
from simstudy.report.overview import (
    build_failure_summary,
    build_failure_table,
    build_means_table,
    build_outlier_table,
    build_range_table,
)
from simstudy.report.plots.intervals import count_forest_rows, uses_forest_layout
from simstudy.report.plots.layout import MAX_LABELLED_SCENARIOS
from simstudy.report.plots.replicates import VIOLIN_SCENARIO_COUNT, select_scenarios
from simstudy.report.results import Results

# Limits on the length of the page. Past them, content is collapsed, aggregated or only exported.
MAX_PARAMETERS = 60
_MAX_EXPANDED_SCENARIOS, _MAX_HEAT_MAP_SCENARIOS = 12, 600
_INTERVAL_NOTE = "Bars are 95% Monte Carlo intervals."


@dataclass(frozen=True)
class FigureItem:
    """A figure that is drawn on demand. `name` is the stem of its exported file."""

    name: str
    caption: str
    draw: Callable[[], Figure]
    is_in_page: bool = True


@dataclass(frozen=True)
class TableItem:
    """A table that is built on demand. With a `collapsed_title`, the page shows it collapsed."""

    name: str
    build: Callable[[], FormattedTable]
    collapsed_title: str = ""
    has_scenario_rows: bool = True


type ReportItem = FigureItem | TableItem


def list_overview_items(results: Results) -> Iterator[ReportItem]:
    """Yield the items that compare the primary parameters, if the study has many."""
    if without_truth := tables.find_unscored_parameters(results):
        title = "Means in every scenario" if len(results.factors) > _MAX_EXPANDED_SCENARIOS else ""
        yield TableItem("means", partial(build_means_table, results, without_truth), title)
    parameters = [
        name for name in results.primary_parameters if "bias" in results.get_measure_names(name)
    ]
    if len(parameters) > MAX_DETAILED_PARAMETERS:
        scenario = results.get_measure_rows("bias", parameters[0])["scenario"].iloc[0]
        scores = results.get_scores(parameters[0])
        available = set(scores.loc[scores["scenario"] == scenario, "measure"])
        names = [name for name in ("relative_bias", "coverage") if name in available] or ["bias"]
        condition = f" where {scenario}" if len(results.factors) > 1 else ""
        caption = f"{_join_labels(*names)} of the primary parameters{condition}. {_INTERVAL_NOTE}"
        row_count = count_forest_rows(len(results.estimators))
        for index, batch in enumerate(
            batched(parameters[:MAX_PARAMETERS], row_count, strict=False)
        ):
            draw = partial(plots.parameter_plot, results, names, batch, scenario)
            yield FigureItem(f"parameters-{index + 1}" if index else "parameters", caption, draw)
        build = partial(build_range_table, results, *parameters)
        yield TableItem("parameters", build, has_scenario_rows=False)


def list_parameter_items(results: Results, parameter: str) -> Iterator[ReportItem]:
    """Yield the figures and tables of the performance measures of one primary parameter."""
    available, rank = (
        results.get_measure_names(parameter),
        results.primary_parameters.index(parameter),
    )
    build_table = partial(tables.performance_table, results, parameter)
    if "mean" not in available:
        yield TableItem(parameter, build_table)
        return
    is_detailed = rank < MAX_DETAILED_PARAMETERS
    plotted = ["bias" if "bias" in available else "mean", *available & {"coverage"}]
    if tables.has_low_power(results, parameter):
        plotted.append("power")
    for names in [plotted] if uses_forest_layout(results) else [[name] for name in plotted]:
        caption = f"{_join_labels(*names)} of {parameter}. {_INTERVAL_NOTE}"
        if any(get_measure(name).ideal is not None for name in names):
            caption += " Dashed: the target value."
        if "power" in names and tables.has_null_truth(results, parameter):
            caption += " Where the truth is 0, the rate shown is the type I error."
        caption += _describe_missing_values(results, parameter, names[0])
        draw = partial(plots.measure_plot, results, names, parameter)
        is_in_page = is_detailed and (rank == 0 or names != ["power"])
        yield FigureItem("-".join([parameter, *names]), caption, draw, is_in_page)

    is_small_grid = len(results.factors) <= _MAX_EXPANDED_SCENARIOS
    if not is_small_grid:
        build = partial(build_range_table, results, parameter)
        yield TableItem(f"{parameter}-range", build, has_scenario_rows=False)
    is_expanded = (
        is_small_grid and is_detailed and parameter not in tables.find_unscored_parameters(results)
    )
    yield TableItem(parameter, build_table, "" if is_expanded else f"{parameter} in every scenario")
    for suffix, title, measures in (
        (
            "hazard-ratio",
            "" if is_expanded and not rank else "Hazard ratio",
            tables.HAZARD_RATIO_MEASURES,
        ),
        ("paired", f"Paired differences from {results.scoring.reference}", tables.PAIRED_MEASURES),
        ("further", "Further measures", tables.FURTHER_MEASURES if "bias" in available else ()),
    ):
        if is_detailed and (names := [name for name in measures if name in available]):
            yield TableItem(f"{parameter}-{suffix}", partial(build_table, names), title)


def list_diagnostic_items(results: Results) -> Iterator[FigureItem]:
    """Yield plots of the whole grid and of individual replicates, for the first parameter."""
    if not results.primary_parameters or "mean" not in (available := results.get_measure_names()):
        return
    parameter, scenario_count = results.primary_parameters[0], len(results.factors)

    def create_item(
        suffix: str, plot: Callable[..., Figure], caption: str, is_in_page: bool = True
    ) -> FigureItem:
        draw = partial(plot, results, parameter=parameter)
        return FigureItem(f"{parameter}-{suffix}", caption, draw, is_in_page)

    has_coverage = "coverage" in available
    # These two plots have a panel per estimator and scenario, so one scenario fills a figure.
    worst_scenario = select_scenarios(results, parameter, 1)
    panel_note = ""
    if scenario_count > 1:
        rule = "that of the lowest mean coverage" if has_coverage else "the first"
        panel_note = f" Of the {scenario_count:,} scenarios, this is {rule}."

    if scenario_count > 1:
        is_large_grid = scenario_count > _MAX_EXPANDED_SCENARIOS
        measure = "rmse" if "rmse" in available else "mean"
        caption = (
            f"{_join_labels(measure)} of {parameter} through the whole grid: a nested-loop plot."
        )
        caption += _describe_missing_values(results, parameter, measure)
        plot = partial(plots.nested_loop_plot, measure=measure)
        yield create_item("nested-loop", plot, caption, is_large_grid)
        measure = "coverage" if "coverage" in available else measure
        caption = f"{_join_labels(measure)} of {parameter}."
        if measure == "coverage":
            caption += " The darker, the further from 95%; orange is below it."
        caption += _describe_missing_values(results, parameter, measure)
        # In a smaller grid, the interval plot shows the same values legibly.
        is_in_page = MAX_LABELLED_SCENARIOS < scenario_count <= _MAX_HEAT_MAP_SCENARIOS
        yield create_item("heat-map", partial(plots.heat_map, measure=measure), caption, is_in_page)
    note = "Dots are medians and bars are interquartile ranges."
    note += " Dashed: the truth." if "bias" in available else ""
    if scenario_count > VIOLIN_SCENARIO_COUNT:
        rule = "from the lowest mean coverage to the highest" if has_coverage else "evenly spaced"
        note += f" The panels are a selection from the {scenario_count:,} scenarios, {rule}."
    if "hr_mean" in available:
        caption = f"{tables.describe_hazard_ratio(results, parameter)}. {note}"
        yield create_item("hazard-ratio", plots.hazard_ratio_plot, caption)
    else:
        caption = f"{parameter} in each replicate. {note}"
        yield create_item("estimates", plots.estimate_plot, caption)
    if "coverage" in available:
        caption = (
            f"Zip plot: the 95% intervals for {parameter}, ranked by their distance from the truth "
            "(solid line). The dark ones at the top miss it, and should fill just the part above "
            "the dashed line. Each panel gives its coverage."
        )
        plot = partial(plots.zip_plot, scenarios=worst_scenario)
        yield create_item("zip", plot, caption + panel_note)
    if "model_se" in available:
        caption = f"Reported SE against the estimate of {parameter}. Dashed: the empirical SE."
        if "bias" in available:
            caption += " Inside the wedge, a Wald interval covers the truth."
        plot = partial(plots.se_plot, scenarios=worst_scenario)
        yield create_item("se", plot, caption + panel_note)


def list_design_items(results: Results) -> Iterator[TableItem]:
    """Yield the tables of secondary parameters, the design and failures, which have fixed names."""
    secondary = [name for name in results.parameters if name not in results.primary_parameters]
    if secondary:
        build = partial(build_range_table, results, *secondary[:MAX_PARAMETERS])
        yield TableItem("secondary", build, "Secondary parameters", has_scenario_rows=False)
    if results.factors.shape[1]:
        yield TableItem("factors", partial(build_factor_table, results), has_scenario_rows=False)
    if results.parameters:
        yield TableItem(
            "estimands", partial(build_estimand_table, results), has_scenario_rows=False
        )


def list_failure_items(results: Results, max_rows: int | None = None) -> Iterator[TableItem]:
    """Yield the tables of failures and outliers, the long ones cut to `max_rows`."""
    create_item = partial(TableItem, has_scenario_rows=False)
    yield create_item("failures", partial(build_failure_summary, results))
    if len(results.failures):
        yield create_item("failures-by-scenario", partial(build_failure_table, results, max_rows))
    if outlier_count := len(results.outliers):
        title = f"Estimates that are flagged as outliers, and kept: {outlier_count:,}"
        yield create_item("outliers", partial(build_outlier_table, results, max_rows), title)


def _describe_missing_values(results: Results, parameter: str, measure: str) -> str:
    """Explain the labels that stand in a plot for its missing values."""
    explanations = {
        tables.NO_TRUTH: "the model has no true value there, so its estimates are not scored",
        tables.FAILED: "every fit failed",
    }
    reasons = tables.find_missing_reasons(results.get_scores(parameter), measure)
    text = ""
    for reason, explanation in explanations.items():
        if names := dict.fromkeys(name for (_, name), found in reasons.items() if found == reason):
            text += f' "{reason.capitalize()}" ({format_list(names)}): {explanation}.'
    return text


def _join_labels(*measures: str) -> str:
    first, *others = (get_measure(name).label for name in measures)
    return tables.join_words([first, *(label[0].lower() + label[1:] for label in others)])

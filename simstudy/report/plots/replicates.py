"""Plots of the individual replicates of selected scenarios."""

import math
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from simstudy.core.errors import InputError
from simstudy.core.inference import Z_95
from simstudy.rendering.colours import TEXT_COLOUR, assign_colours
from simstudy.rendering.style import COLUMN_WIDTH, PAGE_WIDTH, apply_style, create_figure
from simstudy.report.plots import layout
from simstudy.report.plots.grid import FactorGrid, select_estimators
from simstudy.report.results import Estimates, Results, read_results

type ScenarioNames = str | Sequence[str] | None

# Default scenario counts, for plots with a panel per estimator and with a violin per estimator.
_PANEL_SCENARIO_COUNT, VIOLIN_SCENARIO_COUNT = 2, 4
# Limits on the drawing time and the file size.
_MAX_INTERVALS, _MAX_POINTS, _MAX_PANELS = 400, 2000, 60
_VIOLIN_SHAPE: layout.Properties = {"orientation": "horizontal", "widths": 0.8, "points": 60}
_PANEL_LIMIT_MESSAGE = f"The plot would have over {_MAX_PANELS} panels. Pass fewer `scenarios`."


@apply_style
def zip_plot(
    source: Estimates, parameter: str | None = None, scenarios: ScenarioNames = None
) -> Figure:
    """Plot each replicate's 95% interval, ranked by its standardised distance from the truth.

    Intervals that exclude the truth are coloured. At nominal coverage they are the top 5%.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    parameter
        The name of the parameter; by default, the study's first primary parameter.
    scenarios
        The names of the scenarios; by default two, spanning the range of mean coverage.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    InputError
        If a name is unknown, or the results have no values to plot.

    References
    ----------
    Morris, White and Crowther (2019). Using simulation studies to evaluate statistical methods.
    Statistics in Medicine 38, 2074-2102.
    """
    results = read_results(source)
    parameter = results.resolve_parameter(parameter)
    rows = _read_rows(results, parameter, scenarios, required=("truth", "lower", "upper"))
    x_label = f"95% interval for {parameter}"
    return _draw_estimator_panels(results, rows, _draw_zip_panel, x_label, "Centile of |z|")


@apply_style
def se_plot(
    source: Estimates, parameter: str | None = None, scenarios: ScenarioNames = None
) -> Figure:
    """Plot each replicate's SE against its estimate.

    The dashed line is the empirical SE. Inside the wedge, a Wald interval covers the truth.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    parameter
        The name of the parameter; by default, the study's first primary parameter.
    scenarios
        The names of the scenarios; by default two, spanning the range of mean coverage.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    InputError
        If a name is unknown, or the results have no values to plot.
    """
    results = read_results(source)
    parameter = results.resolve_parameter(parameter)
    rows = _read_rows(results, parameter, scenarios, required=("se",))
    x_label = f"Estimate of {parameter}"
    return _draw_estimator_panels(results, rows, _draw_se_panel, x_label, "Reported SE")


@apply_style
def hazard_ratio_plot(
    source: Estimates, parameter: str | None = None, scenarios: ScenarioNames = None
) -> Figure:
    """Plot the distribution of the adjusted hazard ratio on a log scale, with the truth dashed.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    parameter
        The name of the parameter; by default, the study's first primary parameter.
    scenarios
        The names of the scenarios; by default four, spanning the range of mean coverage.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    InputError
        If a name is unknown, or the results have no values to plot.
    """
    results = read_results(source)
    parameter = results.resolve_parameter(parameter)
    contrast = results.get_measure_rows("hr_contrast", parameter)["value"].iloc[0]
    rows = _read_rows(results, parameter, scenarios, VIOLIN_SCENARIO_COUNT)
    rows[["estimate", "truth"]] *= contrast
    x_label = f"Adjusted hazard ratio for a contrast of {contrast:+g}"
    if parameter in results.marginal_hazard_ratios:
        x_label = "Marginal hazard ratio"
    figure = _draw_violin_plot(results, rows, x_label)
    for axes in figure.axes:
        low, high = np.clip(axes.get_xlim(), -600, 600)  # exp overflows at 710
        ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(math.exp(low), math.exp(high))
        if high - low > 1.2:
            ticks = [float(f"{tick:.1g}") for tick in np.exp(np.linspace(low, high, 7))]
        ticks = sorted({tick for tick in ticks if tick > 0 and low <= math.log(tick) <= high})
        is_spaced = np.diff(np.log(ticks), append=math.inf) > (high - low) / 9
        ticks = list(compress(ticks, is_spaced))
        axes.set_xticks(np.log(ticks), [f"{tick:g}" for tick in ticks])
    return figure


@apply_style
def estimate_plot(
    source: Estimates, parameter: str | None = None, scenarios: ScenarioNames = None
) -> Figure:
    """Plot the distribution of the estimates, with the truth dashed if it is known.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    parameter
        The name of the parameter; by default, the study's first primary parameter.
    scenarios
        The names of the scenarios; by default four, spanning the range of mean coverage.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    InputError
        If a name is unknown, or the results have no values to plot.
    """
    results = read_results(source)
    parameter = results.resolve_parameter(parameter)
    rows = _read_rows(results, parameter, scenarios, VIOLIN_SCENARIO_COUNT)
    return _draw_violin_plot(results, rows, parameter)


def select_scenarios(results: Results, parameter: str, max_count: int) -> list[str]:
    """Return all scenarios or else `max_count`, evenly spaced by increasing mean coverage."""
    scores = results.get_scores(parameter)
    names: list[str] = scores.loc[scores["measure"] == "mean", "scenario"].unique().tolist()
    if len(names) <= max_count:
        return names
    coverage = scores[scores["measure"] == "coverage"].groupby("scenario", sort=False)["value"]
    ranked = coverage.mean().sort_values(kind="stable").index.tolist() or names
    ranks = np.linspace(0, len(ranked) - 1, max_count).round().astype(int)
    return [ranked[rank] for rank in np.unique(ranks)]


def _read_rows(
    results: Results,
    parameter: str,
    scenarios: ScenarioNames,
    default_count: int = _PANEL_SCENARIO_COUNT,
    required: Sequence[str] = (),
) -> pd.DataFrame:
    """Return the scored estimates that have the `required` columns, with an `outlier` flag."""
    names = [scenarios] if isinstance(scenarios, str) else scenarios
    names = names or select_scenarios(results, parameter, default_count)
    rows = results.read_scored_estimates(names, parameter).dropna(subset=list(required))
    ranks = {name: rank for rank, name in enumerate(names)}
    rows = rows.sort_values("scenario", key=lambda x: x.map(ranks), kind="stable")
    if rows.empty:
        condition = f" with {' and '.join(required)}" if required else ""
        raise InputError(f"These scenarios have no estimates of {parameter}{condition} to draw.")
    # Filter by replicate first, since building a MultiIndex of all rows is slow.
    is_outlier = rows["replicate"].isin(results.outliers["replicate"]).to_numpy(copy=True)
    key = ["scenario", "estimator", "parameter", "replicate"]
    candidates = pd.MultiIndex.from_frame(rows[is_outlier][key])
    is_outlier[is_outlier] = candidates.isin(pd.MultiIndex.from_frame(results.outliers[key]))
    return rows.assign(outlier=is_outlier)


def _annotate_outlier_count(axes: Axes, rows: pd.DataFrame) -> None:
    if count := rows["outlier"].sum():
        background = {"color": "white", "alpha": 0.8, "pad": 1}
        text = axes.text(0.98, 0.02, f"{count:,} off the scale", size=6.5, bbox=background)
        text.set(transform=axes.transAxes, ha="right", va="bottom", in_layout=False)


def _subsample_rows(rows: pd.DataFrame, max_count: int) -> pd.DataFrame:
    return rows.iloc[np.linspace(0, len(rows) - 1, min(len(rows), max_count)).round().astype(int)]


def _draw_estimator_panels(
    results: Results,
    rows: pd.DataFrame,
    draw_panel: Callable[[Axes, pd.DataFrame, str], None],
    x_label: str,
    y_label: str,
) -> Figure:
    """Draw a subfigure per scenario, and call ``draw_panel(axes, rows, colour)`` per estimator."""
    grid, colours = FactorGrid(results), assign_colours(results.estimators)
    estimators, scenarios = select_estimators(results, rows), rows["scenario"].unique()
    if len(scenarios) * len(estimators) > _MAX_PANELS and len(scenarios) > 1:
        raise InputError(_PANEL_LIMIT_MESSAGE)
    column_count = layout.choose_column_count(len(estimators), 5)
    row_count = math.ceil(len(estimators) / column_count)
    width = PAGE_WIDTH if column_count > 1 else COLUMN_WIDTH
    figure = create_figure(width, (1.75 * row_count + 0.5) * len(scenarios) + 0.35)
    subfigures = figure.subfigures(len(scenarios), squeeze=False)[:, 0]
    for subfigure, scenario in zip(subfigures, scenarios, strict=True):
        title = layout.wrap_label(grid.format_levels(scenario), width - 0.4)
        subfigure.suptitle(title, size=9)
        subfigure.subplots(row_count, column_count, sharex=True, sharey=True)
        panels = subfigure.axes
        for axes, name in zip(panels, estimators, strict=False):
            panel_rows = rows[(rows["scenario"] == scenario) & (rows["estimator"] == name)]
            layout.set_panel_title(axes, layout.wrap_label(name, width / column_count - 0.2))
            if len(panel_rows):
                draw_panel(axes, panel_rows, colours[name])
            _annotate_outlier_count(axes, panel_rows)
        for axes in panels[len(estimators) :]:
            axes.remove()
        panels[0].xaxis.set_major_locator(layout.NonOverlappingLocator())
        subfigure.supxlabel(layout.wrap_label(x_label, width - 1))
        subfigure.supylabel(y_label)
    return figure


def _draw_zip_panel(axes: Axes, rows: pd.DataFrame, colour: str) -> None:
    truth = rows["truth"].mean()
    limits = rows[["lower", "upper"]].sub(rows["truth"] - truth, axis=0)
    error = rows["truth"] - rows["estimate"]
    margin = rows["upper"].where(error > 0, rows["lower"]) - rows["estimate"]
    is_miss = (rows["truth"] < rows["lower"]) | (rows["truth"] > rows["upper"])
    ranked = limits.assign(is_miss=is_miss, z=(error / margin).abs(), outlier=rows["outlier"])
    ranked = ranked.sort_values(["is_miss", "z"])
    ranked["centile"] = (np.arange(len(ranked)) + 0.5) * 100 / len(ranked)
    sample = _subsample_rows(ranked, _MAX_INTERVALS)
    inlier_limits = sample.loc[~sample["outlier"], ["lower", "upper"]].to_numpy()
    extent = np.r_[inlier_limits[np.isfinite(inlier_limits)], truth]
    for fill, mask in ((layout.LIGHT_GREY, ~sample["is_miss"]), (colour, sample["is_miss"])):
        edges = np.add.outer(sample["centile"][mask].to_numpy(), np.array([-50, 50]) / len(sample))
        bounds = sample.loc[mask, ["lower", "upper"]].to_numpy().clip(extent.min(), extent.max())
        axes.fill_betweenx(edges.ravel(), *bounds.repeat(2, axis=0).T, color=fill, linewidth=0)
    axes.axvline(truth, color=TEXT_COLOUR, linewidth=0.7)
    axes.axhline(95, **layout.REFERENCE_LINE)
    axes.set(ylim=(0, 100), yticks=[5, 50, 95])
    axes.grid(False)
    layout.set_panel_title(axes, f"{axes.get_title()}\n{100 * (1 - is_miss.mean()):.1f}% cover")


def _draw_se_panel(axes: Axes, rows: pd.DataFrame, colour: str) -> None:
    sample = _subsample_rows(rows[~rows["outlier"]], _MAX_POINTS)
    x, y = sample["estimate"].to_numpy(), sample["se"].to_numpy()
    size, alpha = (2.2, 0.5) if len(sample) > 100 else (3, 0.8)
    axes.plot(x, y, "o", color=colour, ms=size, mew=0, alpha=alpha, rasterized=len(sample) > 500)
    if len(rows) > 1 and not rows["outlier"].any():
        errors = rows["estimate"] - rows["truth"].fillna(rows["truth"].mean()).fillna(0)
        axes.axhline(errors.std(), **layout.REFERENCE_LINE)
    if rows["truth"].nunique() == 1:
        top = 100 * y.max()
        wedge = rows["truth"].mean() + Z_95 * np.array([-top, 0, top])
        axes.add_artist(Line2D(wedge, [top, 0, top], color=TEXT_COLOUR, linewidth=0.5))
    axes.yaxis.set_major_locator(layout.NonOverlappingLocator())


def _draw_violin_plot(results: Results, rows: pd.DataFrame, x_label: str) -> Figure:
    """Draw a panel per scenario, with a violin per estimator."""
    grid, colours = FactorGrid(results), assign_colours(results.estimators)
    estimators, scenarios = select_estimators(results, rows), rows["scenario"].unique()
    if len(scenarios) > _MAX_PANELS:
        raise InputError(_PANEL_LIMIT_MESSAGE)
    column_count = min(len(scenarios), 2)
    row_count = math.ceil(len(scenarios) / column_count)
    height = max(0.27 * len(estimators), 0.7) + 0.6
    figure = create_figure(
        PAGE_WIDTH if column_count > 1 else COLUMN_WIDTH, height * row_count + 0.3
    )
    figure.subplots(row_count, column_count, sharex=rows["truth"].nunique() <= 1)
    for index, (axes, scenario) in enumerate(zip(figure.axes, scenarios, strict=False)):
        subset = rows[rows["scenario"] == scenario]
        _draw_violins(axes, subset[~subset["outlier"]], estimators, colours)
        for truth in subset.groupby("estimator")["truth"].mean().dropna().round(12).unique():
            axes.axvline(truth, **(layout.REFERENCE_LINE | {"zorder": 3}))
        axes.set_yticks(
            range(len(estimators)), [layout.wrap_label(name, 1.5) for name in estimators]
        )
        axes.set(ylim=(len(estimators) - 0.4, -0.6), xlabel="", ylabel="")
        axes.tick_params(left=False, labelleft=index % column_count == 0, labelbottom=True)
        axes.xaxis.set_major_locator(layout.NonOverlappingLocator())
        axes.grid(False, axis="y")
        title = layout.wrap_label(grid.format_levels(scenario), 2.2)
        layout.set_panel_title(axes, title)
        _annotate_outlier_count(axes, subset)
    for axes in figure.axes[len(scenarios) :]:
        axes.remove()
    figure.supxlabel(layout.wrap_label(x_label, figure.get_figwidth() - 0.7))
    return figure


def _draw_violins(
    axes: Axes, rows: pd.DataFrame, estimators: list[str], colours: dict[str, str]
) -> None:
    """Draw each estimator's density, interquartile range and median."""
    groups = rows.sort_values("estimate").groupby("estimator")
    for name, group in groups:
        estimates = _subsample_rows(group, _MAX_POINTS)["estimate"].to_numpy()
        parts: layout.Properties = axes.violinplot(
            estimates, [estimators.index(str(name))], showextrema=False, **_VIOLIN_SHAPE
        )
        parts["bodies"][0].set(facecolor=colours[str(name)], alpha=0.6, linewidth=0)
    quartiles = groups["estimate"].quantile(np.array([0.25, 0.5, 0.75])).unstack()
    lower, median, upper = quartiles.reindex(estimators).to_numpy().T
    y = np.arange(len(estimators))
    axes.hlines(y, lower, upper, TEXT_COLOUR, linewidth=1.6)
    axes.plot(median, y, "o", color="white", mec=TEXT_COLOUR, ms=3.5, mew=0.7)

"""Plots of measures with 95% Monte Carlo intervals. The layout depends on the size of the grid."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import InputError
from simstudy.rendering.colours import EstimatorStyles, assign_styles
from simstudy.rendering.style import (
    COLUMN_WIDTH,
    PAGE_HEIGHT,
    PAGE_WIDTH,
    apply_style,
    create_figure,
)
from simstudy.report.plots import layout
from simstudy.report.plots.grid import FactorGrid, MeasureMatrix
from simstudy.report.plots.nested_loop import draw_strip_plot
from simstudy.report.results import Estimates, Results, read_results

# The limits at which a layout is still legible on one page.
_MAX_FACET_ROWS, _MAX_X_LEVELS = 4, 12
_FOREST_MARGIN = 0.7  # inches, for the x axis
_STRIPE_COLOUR = "#F3F5F8"


def bias_plot(source: Estimates, parameter: str | None = None) -> Figure:
    """Plot the bias in each scenario, with 95% Monte Carlo intervals.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    parameter
        The name of the parameter; by default, the study's first primary parameter.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    InputError
        If a name is unknown, or the results have no values to plot.
    """
    return measure_plot(source, "bias", parameter)


def coverage_plot(source: Estimates, parameter: str | None = None) -> Figure:
    """Plot the coverage in each scenario, with 95% Wilson intervals.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    parameter
        The name of the parameter; by default, the study's first primary parameter.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    InputError
        If a name is unknown, or the results have no values to plot.
    """
    return measure_plot(source, "coverage", parameter)


@apply_style
def measure_plot(
    source: Estimates,
    measures: str | Sequence[str] = ("bias", "coverage"),
    parameter: str | None = None,
) -> Figure:
    """Plot measures in each scenario, with 95% Monte Carlo intervals.

    A small grid gives a forest plot with a row per scenario. A medium grid gives a facet per
    combination of all factors but one, and a large grid gives a panel per estimator.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    measures
        The names of the performance measures.
    parameter
        The name of the parameter; by default, the study's first primary parameter.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    InputError
        If a name is unknown, or the results have no values to plot.
    """
    results = read_results(source)
    parameter, grid = results.resolve_parameter(parameter), FactorGrid(results)
    names = [measures] if isinstance(measures, str) else measures
    matrices = [MeasureMatrix.from_grid(results, grid, name, parameter) for name in names]
    if uses_forest_layout(results):
        return _draw_forest_plot(results, matrices, _format_row_labels(grid))
    if _choose_x_factor(grid, len(results.estimators)):
        return _draw_facet_plot(results, grid, matrices)
    return draw_strip_plot(results, grid, matrices)


@apply_style
def parameter_plot(
    source: Estimates,
    measures: Sequence[str] = ("relative_bias", "coverage"),
    parameters: Sequence[str] | None = None,
    scenario: str | None = None,
) -> Figure:
    """Plot measures of several parameters in one scenario, as a forest plot.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    measures
        The names of the performance measures.
    parameters
        The parameters to plot; by default, the study's primary parameters.
    scenario
        The name of the scenario; by default, the first.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    InputError
        If a name is unknown, or the results have no values to plot.
    """
    results = read_results(source)
    names = [results.resolve_parameter(name) for name in parameters or results.primary_parameters]
    rows = results.summary[results.summary["scenario"] == results.resolve_scenario(scenario)]
    rows = rows[rows["parameter"].isin(names)]
    if missing := [name for name in measures if name not in set(rows["measure"])]:
        raise InputError(f"These parameters have no measure '{missing[0]}' in this scenario.")
    measure_rows = (rows[rows["measure"] == measure] for measure in measures)
    matrices = [MeasureMatrix(results, subset, names, "parameter") for subset in measure_rows]
    labels = [layout.wrap_label(name, 2.4) for name in names]
    return _draw_forest_plot(results, matrices, labels)


def uses_forest_layout(results: Results) -> bool:
    """Return whether `measure_plot` draws a row per scenario, with the measures side by side."""
    grid, estimator_count = FactorGrid(results), len(results.estimators)
    if len(grid.scenarios) > count_forest_rows(estimator_count):
        return len(grid.scenarios) == 1
    has_trend = len(grid.numeric_levels.get(_choose_x_factor(grid, estimator_count), ())) > 2
    line_count = layout.count_lines(_format_row_labels(grid))
    return not has_trend and len(grid.scenarios) <= count_forest_rows(estimator_count, line_count)


def count_forest_rows(estimator_count: int, label_line_count: int = 1) -> int:
    """Return the number of rows of a forest plot that fit on a page, and at least 1."""
    row_height = _compute_row_height(max(estimator_count, 2), label_line_count)
    return max(1, int((PAGE_HEIGHT - _FOREST_MARGIN - 0.4) / row_height))


def _compute_row_height(estimator_count: int, label_line_count: int) -> float:
    return max(0.14 * label_line_count + 0.08, 0.09 * estimator_count + 0.1)


def _format_row_labels(grid: FactorGrid) -> list[str]:
    return layout.wrap_labels_uniformly([*map(grid.format_levels, grid.scenarios)], 2.1)


def _choose_x_factor(grid: FactorGrid, estimator_count: int) -> str:
    """Return the factor for the x axis of a facet plot, or "" if no facet plot is legible."""
    ranks = {}
    for name, levels in grid.levels.items():
        facet_count = grid.encode_combinations(list(grid.levels.keys() - {name})).max() + 1
        max_facets = _MAX_FACET_ROWS * _count_facet_columns(len(levels), estimator_count)
        if len(levels) <= _MAX_X_LEVELS and facet_count <= max_facets:
            ranks[name] = len(levels), name in grid.numeric_levels
    is_crowded = estimator_count > layout.MAX_ESTIMATORS_PER_PANEL
    return "" if is_crowded else max(ranks, key=ranks.__getitem__, default="")


def _count_facet_columns(level_count: int, estimator_count: int) -> int:
    """Return the number of facets in a row that leaves each marker its own width."""
    return min(4, int((PAGE_WIDTH - 0.7) / (0.055 * level_count * (estimator_count + 1))))


def _select_styles(results: Results, matrices: Sequence[MeasureMatrix]) -> EstimatorStyles:
    plotted = {name for matrix in matrices for name in matrix.estimators}
    return {
        name: style for name, style in assign_styles(results.estimators).items() if name in plotted
    }


def _draw_forest_plot(
    results: Results, matrices: Sequence[MeasureMatrix], labels: list[str]
) -> Figure:
    styles, is_single_row = _select_styles(results, matrices), labels == [""]
    row_height = _compute_row_height(len(styles), layout.count_lines(labels))
    height = 0.27 * len(styles) + 0.3 if is_single_row else row_height * len(labels)
    x_labels = [layout.wrap_label(matrix.label, 4.6 / len(matrices)) for matrix in matrices]
    height += _FOREST_MARGIN + 0.15 * (layout.count_lines(x_labels) - 1)
    figure = create_figure(height=height)
    panels = figure.subplots(1, len(matrices), sharey=True, squeeze=False)[0]
    figure.set_layout_engine("constrained", wspace=0.05)
    y = np.arange(len(labels))
    offsets = (np.arange(len(styles)) - (len(styles) - 1) / 2) * 0.8 / len(styles)
    for axes, matrix, x_label in zip(panels, matrices, x_labels, strict=True):
        for offset, (name, style) in zip(offsets, styles.items(), strict=True):
            if name in matrix.estimators:
                value, lower, upper = matrix.get_intervals(name)
                axes.hlines(y + offset, lower, upper, style["color"], lw=1.2)
                axes.plot(value, y + offset, linestyle="", **style)
                _label_missing_rows(axes, y + offset, matrix.missing_reasons[name], name)
        for row in y[1::2]:
            axes.axhspan(row - 0.5, row + 0.5, color=_STRIPE_COLOUR, linewidth=0, zorder=0)
        layout.draw_target_line(axes, matrix.target, horizontal=False)
        axes.set(xlabel=x_label, ylim=(len(y) - 0.5, -0.5))
        axes.tick_params(left=False)
        axes.grid(False, axis="y")
    if is_single_row:
        panels[0].set_yticks(offsets, [layout.wrap_label(name, 1.9) for name in styles])
    else:
        panels[0].set_yticks(y, labels)
        layout.add_legend(figure, styles)
    return figure


def _label_missing_rows(axes: Axes, y: FloatArray, reasons: Iterable[str], estimator: str) -> None:
    for position, reason in zip(y, reasons, strict=True):
        if reason:
            text = axes.text(0.02, position, f"{estimator}: {reason}", **layout.MISSING_LABEL)
            text.set(transform=axes.get_yaxis_transform(), va="center", clip_on=True)
            text.set_bbox({"color": "white", "pad": 0, "linewidth": 0})


def _draw_facet_plot(
    results: Results, grid: FactorGrid, matrices: Sequence[MeasureMatrix]
) -> Figure:
    styles = _select_styles(results, matrices)
    x_factor = _choose_x_factor(grid, len(results.estimators))
    max_columns = _count_facet_columns(len(grid.levels[x_factor]), len(styles))
    facet_factors = [name for name in grid.levels if name != x_factor]
    facet_index = grid.encode_combinations(facet_factors)
    facet_count = facet_index.max() + 1
    # If the innermost factor has three levels, each level gets a column.
    has_triples = facet_count % 3 == 0 and len(grid.levels[facet_factors[-1]]) == 3
    column_count = layout.choose_column_count(facet_count, max_columns)
    if has_triples and max_columns >= 3 and facet_count <= 3 * _MAX_FACET_ROWS:
        column_count = 3
    row_count, width = math.ceil(facet_count / column_count), (PAGE_WIDTH - 0.7) / column_count
    scenarios = facet_index.drop_duplicates().sort_values().index
    phrases = [grid.format_levels(scenario, facet_factors) for scenario in scenarios]
    titles = layout.wrap_labels_uniformly(phrases, width - 0.1)
    height = (1.35 if row_count > 1 else 2.2) + 0.14 * layout.count_lines(titles)
    is_narrow = facet_count == 1 and max_columns > 2
    figure_width = COLUMN_WIDTH if is_narrow else PAGE_WIDTH
    width = min(width, figure_width - 0.7)
    tick_label_height = 0.04 * max(map(len, grid.levels[x_factor]))
    figure = create_figure(
        figure_width, height * row_count * len(matrices) + 0.5 + tick_label_height
    )
    panels = figure.subplots(row_count * len(matrices), column_count, squeeze=False)
    ticks = _compute_level_positions(grid, x_factor)
    offsets = (np.arange(len(styles)) - (len(styles) - 1) / 2) * min(0.12, 0.66 / len(styles))
    for matrix, block in zip(matrices, np.split(panels, len(matrices)), strict=True):
        for axes in block.flat[facet_count:]:
            axes.remove()
        for index, axes in enumerate(block.flat[:facet_count]):
            axes.sharey(block[0, 0])
            is_in_facet = facet_index.eq(index).to_numpy()
            positions = ticks[grid.codes[x_factor][is_in_facet]]
            reasons = np.array(matrix.merge_missing_reasons(matrix.estimators))[is_in_facet]
            layout.label_missing_values(axes, positions, reasons)
            for offset, (name, style) in zip(offsets, styles.items(), strict=True):
                if name in matrix.estimators:
                    x = positions + offset
                    value, lower, upper = matrix.get_intervals(name)[:, is_in_facet]
                    axes.vlines(x, lower, upper, style["color"], lw=1)
                    axes.plot(x, value, lw=0.7 * (x_factor in grid.numeric_levels), ms=3.5, **style)
            layout.draw_target_line(axes, matrix.target)
            _set_level_ticks(axes, ticks, grid.levels[x_factor], width)
            is_last_in_column = index + column_count >= facet_count
            axes.tick_params(labelbottom=is_last_in_column, labelleft=index % column_count == 0)
            layout.set_panel_title(axes, titles[index])
        if len(matrices) == 1:
            figure.supylabel(layout.wrap_label(matrix.label, height * row_count - 0.3))
        for axes in block[:, 0] if len(matrices) > 1 else ():
            axes.set_ylabel(layout.wrap_label(matrix.label, height - 0.4))
    figure.supxlabel(layout.wrap_label(x_factor, 6))
    layout.add_legend(figure, styles)
    return figure


def _compute_level_positions(grid: FactorGrid, factor: str) -> FloatArray:
    """Space numeric levels in proportion to their values, unless their labels would overlap."""
    uniform = np.arange(len(grid.levels[factor]), dtype=float)
    if (values := grid.numeric_levels.get(factor)) is None:
        return uniform
    proportional = (values - values[0]) / np.ptp(values) * uniform[-1]
    return proportional if np.diff(proportional).min() > 0.65 else uniform


def _set_level_ticks(axes: Axes, ticks: FloatArray, levels: list[str], inches: float) -> None:
    has_overlap = len(levels) * (max(map(len, levels)) + 1) > inches * layout.CHARACTERS_PER_INCH
    rotation: layout.Properties = layout.ROTATED_TEXT | {"ha": "right"} if has_overlap else {}
    axes.set_xticks(ticks, [layout.wrap_label(level, 1.4) for level in levels], **rotation)
    axes.set_xlim(-0.45, ticks[-1] + 0.45)
    axes.grid(False, axis="x")

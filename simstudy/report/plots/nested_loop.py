"""Plots with all scenarios on the x axis and the factor levels as step functions below."""

import math
from collections.abc import Sequence
from itertools import batched

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import format_list
from simstudy.rendering.colours import GREY, assign_styles
from simstudy.rendering.style import PAGE_HEIGHT, apply_style, create_figure
from simstudy.report.plots import layout
from simstudy.report.plots.grid import FactorGrid, MeasureMatrix
from simstudy.report.results import Estimates, Results, read_results

# Lengths are in inches. The panel width excludes the widest axis labels.
_PANEL_WIDTH, _MIN_PANEL_HEIGHT, _STEP_HEIGHT, _LINE_HEIGHT = 5.8, 0.45, 0.18, 0.13
_SMALL_CHARACTERS_PER_INCH = 16
_MAX_VECTOR_POINTS = 1000  # more are rasterised, to limit the file size


@apply_style
def nested_loop_plot(
    source: Estimates, measure: str = "bias", parameter: str | None = None
) -> Figure:
    """Plot one measure through all scenarios, as one step function per estimator.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    measure
        The name of the performance measure.
    parameter
        The name of the parameter; by default, the study's first primary parameter.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    InputError
        If a name is unknown, or the results have no values to plot.

    References
    ----------
    Rücker and Schwarzer (2014).
    """
    results = read_results(source)
    parameter, grid = results.resolve_parameter(parameter), FactorGrid(results)
    matrix = MeasureMatrix.from_grid(results, grid, measure, parameter)
    all_styles = assign_styles(results.estimators)
    styles = {name: all_styles[name] for name in matrix.estimators}
    panel_size = layout.choose_column_count(len(styles), layout.MAX_ESTIMATORS_PER_PANEL)
    groups = list(batched(styles, panel_size, strict=False))
    figure, panels = _create_panels(grid, len(groups), max(2.2, 3 / len(groups)))
    x = np.arange(len(grid.scenarios))
    marker_interval = math.ceil(len(x) / layout.MAX_LABELLED_SCENARIOS)
    for axes, names in zip(panels, groups, strict=True):
        for name in names:
            values = matrix.value[name].to_numpy()
            axes.plot(*_compute_steps(values), linewidth=0.9, color=styles[name]["color"])
            axes.plot(x, values, linestyle="", ms=3.5, markevery=marker_interval, **styles[name])
        if len(x) <= layout.MAX_LABELLED_SCENARIOS:
            layout.label_missing_values(axes, x, matrix.merge_missing_reasons(names))
        axes.sharey(panels[0])
        layout.draw_target_line(axes, matrix.target)
        axes.set_ylabel(layout.wrap_label(matrix.label, 1.8))
    layout.add_legend(figure, styles, "-")
    return figure


def draw_strip_plot(
    results: Results, grid: FactorGrid, matrices: Sequence[MeasureMatrix]
) -> Figure:
    """Draw a panel per measure and estimator, with a point and an interval per scenario."""
    styles = assign_styles(results.estimators)
    panel_count = sum(len(matrix.estimators) for matrix in matrices)
    figure, panels = _create_panels(grid, panel_count, max(0.95, 2.6 / panel_count))
    x = np.arange(len(grid.scenarios))
    marker_size, is_dense = float(np.clip(250 / len(x), 1, 3.5)), len(x) > _MAX_VECTOR_POINTS
    for matrix in matrices:
        first_panel = panels[0]
        for name in matrix.estimators:
            axes, style = panels.pop(0), styles[name]
            value, lower, upper = matrix.get_intervals(name)
            axes.vlines(x, lower, upper, style["color"], lw=marker_size / 3, rasterized=is_dense)
            axes.plot(x, value, linestyle="", ms=marker_size, rasterized=is_dense, **style)
            if len(x) <= layout.MAX_LABELLED_SCENARIOS:
                layout.label_missing_values(axes, x, matrix.missing_reasons[name])
            axes.sharey(first_panel)
            label = layout.wrap_label(name, 0.8)
            axes.set_ylabel(label, fontsize=8, rotation=0, ha="right", va="center")
            layout.draw_target_line(axes, matrix.target)
        first_panel.set_title(layout.wrap_label(matrix.label, 5), loc="left")
    return figure


def _compute_steps(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return x and y with a horizontal segment per value, so that one between two NaNs is drawn."""
    return np.repeat(np.arange(len(values) + 1) - 0.5, 2)[1:-1], np.repeat(values, 2)


class _FactorSteps:
    """The step function of one factor's levels, with each step named beneath it if names fit."""

    def __init__(self, grid: FactorGrid, factor: str) -> None:
        levels, self.codes = grid.levels[factor], grid.codes[factor].to_numpy()
        edges = np.r_[0, np.flatnonzero(np.diff(self.codes)) + 1, len(self.codes)]
        self.centres = (edges[:-1] + edges[1:] - 1) / 2
        self.labels = [levels[code] for code in self.codes[edges[:-1]]]
        step_width = _PANEL_WIDTH * np.diff(edges).min() / len(self.codes)
        label_width = (max(map(len, levels)) + 1) / _SMALL_CHARACTERS_PER_INCH
        self.title = factor
        self.rotation = 0 if label_width <= step_width else 90
        self.label_height = label_width if self.rotation else _LINE_HEIGHT
        if step_width < _PANEL_WIDTH / layout.MAX_LABELLED_SCENARIOS:
            self.title += f", from the lowest step up: {format_list(levels, 60)}"
            self.labels, self.label_height = [], 0
        self.title = layout.wrap_label(self.title, _PANEL_WIDTH - 0.5)

    @property
    def total_height(self) -> float:
        """In inches, with the title, the labels and padding."""
        title_height = _LINE_HEIGHT * layout.count_lines([self.title])
        return title_height + _STEP_HEIGHT + self.label_height + 0.15

    def draw(self, axes: Axes) -> None:
        axes.plot(*_compute_steps(self.codes), color=GREY, linewidth=0.8)
        axes.set_axis_off()
        axes.set_title(self.title, loc="left", pad=2, fontsize=8)
        for centre, label in zip(self.centres, self.labels, strict=False):
            text = axes.text(centre, -0.15, label, size=7, rotation=self.rotation)
            text.set(transform=axes.get_xaxis_transform(), ha="center", va="top")


def _create_panels(
    grid: FactorGrid, panel_count: int, panel_height: float
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its empty panels, above the factors' steps.

    A panel is `panel_height` inches tall, or less if the figure would not fit on a page.
    """
    factors = [_FactorSteps(grid, name) for name in grid.levels]
    margin = sum(factor.total_height for factor in factors) + 0.4
    panel_height = max(_MIN_PANEL_HEIGHT, min(panel_height, (PAGE_HEIGHT - margin) / panel_count))
    figure = create_figure(height=panel_height * panel_count + margin)
    figure.set_layout_engine("constrained", hspace=0)
    ratios = [panel_height] * panel_count + [_STEP_HEIGHT] * len(factors)
    figure.subplots(len(ratios), height_ratios=ratios)
    panels = figure.axes[:panel_count]
    breaks = np.flatnonzero(np.diff(grid.encode_combinations(list(grid.levels)[:1]))) + 0.5
    for axes in figure.axes:
        axes.set(xlim=(-0.5, len(grid.scenarios) - 0.5), xticks=[])
    for axes in panels if len(breaks) < layout.MAX_LABELLED_SCENARIOS else ():
        transform = axes.get_xaxis_transform()
        axes.vlines(breaks, 0, 1, layout.LIGHT_GREY, lw=0.4, zorder=0, transform=transform)
    for axes, factor in zip(figure.axes[panel_count:], factors, strict=True):
        factor.draw(axes)
    return figure, panels

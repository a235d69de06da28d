"""Heat maps of one measure over all scenarios."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize, TwoSlopeNorm
from matplotlib.figure import Figure
lazy import seaborn as sns

from simstudy.core.arrays import FloatArray
from simstudy.metrics.measures import get_measure
from simstudy.rendering.rounding import choose_decimal_count
from simstudy.rendering.style import PAGE_HEIGHT, apply_style, create_figure
from simstudy.report.plots import layout
from simstudy.report.plots.grid import FactorGrid, MeasureMatrix
from simstudy.report.results import Estimates, read_results

_MAX_ROW_LABELS, _MAX_COLUMN_LABELS = 12, 40
_MAX_VECTOR_CELLS = 1000  # more are rasterised, to limit the file size

# Seaborn's tick labels and colour bar would each render the whole figure.
_CELLS_ONLY = {"cbar": False, "xticklabels": False, "yticklabels": False}


@apply_style
def heat_map(source: Estimates, measure: str = "coverage", parameter: str | None = None) -> Figure:
    """Plot one measure as colour: white at its target value, and grey where it is undefined.

    Up to 56 scenarios are rows, with a column per estimator. A larger grid has a panel per
    estimator, with the factors divided between the two axes.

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
    """
    results = read_results(source)
    parameter, grid = results.resolve_parameter(parameter), FactorGrid(results)
    matrix = MeasureMatrix.from_grid(results, grid, measure, parameter)
    is_small = len(grid.scenarios) <= layout.MAX_LABELLED_SCENARIOS
    figure = _draw_annotated_map(grid, matrix) if is_small else _draw_faceted_map(grid, matrix)
    panels = list(figure.axes)
    for axes in panels:
        axes.set_facecolor(layout.LIGHT_GREY)
        axes.tick_params(length=0)
        axes.grid(False)
    shrink = min(1, 2.8 / figure.get_figheight())
    colour_bar = figure.colorbar(panels[0].collections[0], ax=panels, shrink=shrink, pad=0.02)
    colour_bar.ax.set_yscale("linear")
    colour_bar.ax.grid(False)
    colour_bar.set_label(layout.wrap_label(matrix.label, 2.6))
    return figure


def _choose_colour_scale(matrix: MeasureMatrix) -> layout.Properties:
    """Return `cmap` and `norm`. The scale extends at least 6 Monte Carlo SEs, so noise is pale."""
    minimum, maximum, target = matrix.value.min().min(), matrix.value.max().max(), matrix.target
    if target is None:
        return {"cmap": "mako_r", "norm": Normalize(minimum, maximum)}
    min_radius = 6 * np.nan_to_num(matrix.mcse.median().median())
    radius = max(target - minimum, maximum - target, min_radius) or 1.0
    if get_measure(matrix.name).ideal != 0.95:
        return {"cmap": "PuOr", "norm": Normalize(target - radius, target + radius)}
    # Coverage is at most 5 points above its target, so the upper half of the palette is truncated.
    stops = np.r_[np.linspace(0, 0.5, 128), np.linspace(0.5, 0.5 + min(2.5 / radius, 0.5), 128)]
    palette = sns.blend_palette(sns.color_palette("PuOr", as_cmap=True)(stops), as_cmap=True)
    return {"cmap": palette, "norm": TwoSlopeNorm(target, max(target - radius, 0), 100)}


def _draw_annotated_map(grid: FactorGrid, matrix: MeasureMatrix) -> Figure:
    labels = [layout.wrap_label(grid.get_levels(name).values(), 3, 3) for name in grid.scenarios]
    text_height = 0.13 * layout.count_lines(labels)
    row_height = np.clip((PAGE_HEIGHT - 1.2) / len(labels), text_height, text_height + 0.05)
    figure = create_figure(height=max(2.4, len(labels) * row_height + 1.2))
    axes = figure.subplots()
    mcse = matrix.mcse.median().median()
    number_format = f"z.{choose_decimal_count(mcse)}f" if 1e-6 < mcse < 1e4 else ".3g"
    label_length = max(len(line) for label in labels for line in label.split("\n"))
    cell_width = (6.2 - label_length / layout.CHARACTERS_PER_INCH) / len(matrix.estimators)
    sns.heatmap(
        matrix.value,
        annot=cell_width > 0.26,
        fmt=number_format if get_measure(matrix.name).unit == "number" else "z.1f",
        annot_kws={"fontsize": 7.5 if cell_width > 0.5 else 6.5, "in_layout": False},
        ax=axes,
        linewidths=0.4,
        **_choose_colour_scale(matrix),
        **_CELLS_ONLY,
    )
    for (row, column), reason in np.ndenumerate(matrix.missing_reasons.to_numpy()):
        if reason:
            text = axes.text(column + 0.5, row + 0.5, reason, ha="center", va="center")
            text.set(size=6.5 if cell_width > 0.45 else 5.5, in_layout=False)
    names = [layout.wrap_label(name, 1.5) for name in matrix.estimators]
    has_overlap = max(map(len, names)) + 1 > cell_width * layout.CHARACTERS_PER_INCH
    rotation: layout.Properties = layout.ROTATED_TEXT | {"ha": "left"} if has_overlap else {}
    axes.xaxis.tick_top()
    axes.set_xticks(np.arange(len(names)) + 0.5, names, **rotation)
    axes.set_yticks(np.arange(len(labels)) + 0.5, labels)
    axes.set(xlabel="", ylabel=layout.wrap_label(grid.levels, figure.get_figheight() - 1))
    return figure


def _draw_faceted_map(grid: FactorGrid, matrix: MeasureMatrix) -> Figure:
    # Divide the factors so that a panel has about four times as many columns as rows.
    factors, target_row_count = list(grid.levels), math.sqrt(len(grid.scenarios) / 4)
    row_counts = [grid.encode_combinations(factors[:end]).max() + 1 for end in range(len(factors))]
    split = int(np.argmin([abs(math.log(count / target_row_count)) for count in row_counts]))
    y_factors, x_factors = factors[:split], factors[split:]
    rows, columns = grid.encode_combinations(y_factors), grid.encode_combinations(x_factors)
    panel_height = 0.125 * min(rows.max() + 1, _MAX_ROW_LABELS) + 0.35
    figure = create_figure(height=max(panel_height * len(matrix.estimators), 2) + 1.3)
    panels = figure.subplots(len(matrix.estimators), squeeze=False)[:, 0]
    options = _choose_colour_scale(matrix) | _CELLS_ONLY
    for axes, name in zip(panels, matrix.estimators, strict=True):
        cells = np.full((rows.max() + 1, columns.max() + 1), np.nan)
        cells[rows, columns] = matrix.value[name]
        is_dense = cells.size > _MAX_VECTOR_CELLS
        sns.heatmap(cells, ax=axes, rasterized=is_dense, linewidths=0.4 * (not is_dense), **options)
        axes.set_yticks(*_select_ticks(grid, rows, y_factors, _MAX_ROW_LABELS), fontsize=7)
        layout.set_panel_title(axes, layout.wrap_label(name, 5), loc="left")
    x_ticks = _select_ticks(grid, columns, x_factors, _MAX_COLUMN_LABELS)
    panels[-1].set_xticks(*x_ticks, fontsize=7, rotation=90)
    panels[-1].set_xlabel(layout.wrap_label(x_factors, 5))
    figure.supylabel(layout.wrap_label(y_factors, 3))
    return figure


def _select_ticks(
    grid: FactorGrid, positions: pd.Series[int], factors: Sequence[str], max_count: int
) -> tuple[FloatArray, list[str]]:
    """Return the coordinates and labels of at most `max_count` evenly spaced `positions`."""
    ticks = positions.drop_duplicates().sort_values()
    ticks = ticks.iloc[:: math.ceil(len(ticks) / max_count)]
    levels = (grid.get_levels(scenario, factors).values() for scenario in ticks.index)
    return np.add(ticks.to_numpy(), 0.5), [layout.wrap_label(phrases, 4, 1) for phrases in levels]

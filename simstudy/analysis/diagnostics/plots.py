"""The diagnostics as figures. Each draws the table of the same name."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.special import ndtri

from simstudy.analysis.diagnostics.bins import assign_bins, compute_bin_means
from simstudy.analysis.diagnostics.checks import MAX_PLAUSIBLE_AIC_CHANGE
from simstudy.analysis.diagnostics.summaries import count_at_risk, estimate_survival
from simstudy.core.arrays import BoolArray, FloatArray
from simstudy.core.inference import Z_95
from simstudy.models.longitudinal import MixedModel
from simstudy.models.processes import RECURRENT, VISITS
from simstudy.rendering.colours import BLUE, GREY, RED, TEXT_COLOUR
from simstudy.rendering.style import apply_style, create_figure

type _GroupCurves = list[tuple[Axes, dict[str, Any], pd.DataFrame]]

_MAX_POINT_COUNT = 3000
_MAX_PANEL_COUNT = 9
_GROUP_MARKERS = "os^DvPX"  # coprime with the six colours, so that a pair repeats after 42 groups
_MARKER_SPACING = (0.1, 0.15)  # the offset and interval, as proportions of the panel's diagonal
_DASHED_CURVE: dict[str, Any] = {"linestyle": "--", "markevery": [-1], "markerfacecolor": "white"}
_LEGEND_OPTIONS: dict[str, Any] = {
    "loc": "lower center",
    "bbox_to_anchor": (0.5, 0.98),
    "fontsize": 7.5,
    "handlelength": 1.4,
    "handletextpad": 0.4,
    "columnspacing": 1,
}


def _plot_points_and_means(axes: Axes, x: FloatArray, y: FloatArray) -> None:
    rows = np.random.default_rng(0).choice(len(x), min(len(x), _MAX_POINT_COUNT), replace=False)
    alpha, size = (0.25, 3) if len(rows) > 1000 else (0.5, 5)
    axes.plot(x[rows], y[rows], ".", color=GREY, alpha=alpha, ms=size, mew=0, rasterized=True)
    axes.axhline(0, color=TEXT_COLOUR, lw=0.7)
    codes = assign_bins(x)
    means = compute_bin_means(codes, y)
    se = np.sqrt(compute_bin_means(codes, (y - means[codes]) ** 2) / np.bincount(codes))
    centres = compute_bin_means(codes, x)
    axes.errorbar(centres, means, Z_95 * se, fmt="o-", color=RED, ms=2.5, lw=1, zorder=3)


@apply_style
def plot_marker_residuals(table: pd.DataFrame, markers: Sequence[MixedModel]) -> Figure:
    figure = create_figure(height=2.6 * len(markers))
    panels = figure.subplots(len(markers), 3, sharey="row", squeeze=False)
    for row, marker in zip(panels, markers, strict=True):
        _plot_residual_row(row, table[table["marker"] == marker.response], marker)
    return figure


def _plot_residual_row(panels: Sequence[Axes], table: pd.DataFrame, marker: MixedModel) -> None:
    by_level, by_time, normal = panels
    error = table["drawn_residual"].to_numpy()
    _plot_points_and_means(by_level, table["drawn"].to_numpy(), error)
    _plot_points_and_means(by_time, table["time"].to_numpy(), error)
    is_standardised = marker.family.name == "gaussian" and not table["censored"].any()
    by_level.set(
        xlabel=f"Fitted {_format_latent_name(marker)}",
        ylabel="Residual (SDs)" if is_standardised else "Quantile residual",
    )
    by_time.set(xlabel="Time")
    tail = np.geomspace(1, len(error) / 2, 300).astype(int) - 1  # dense in the tails
    ranks = np.union1d(tail, len(error) - 1 - tail)
    quantiles = ndtri((ranks + 0.5) / len(error))
    normal.axline((0, 0), slope=1, color=TEXT_COLOUR, lw=0.7)
    normal.plot(quantiles, np.sort(error)[ranks], ".", color=BLUE, ms=3, rasterized=True)
    normal.set(xlabel="Normal quantile")


def _format_latent_name(marker: MixedModel) -> str:
    if marker.family.has_sigma:
        return marker.response
    return f"log {'odds' if marker.family.name == 'binomial' else 'mean'} of {marker.response}"


@apply_style
def plot_variogram(table: pd.DataFrame, markers: Sequence[MixedModel]) -> Figure:
    ncols = min(len(markers), 3)
    nrows = math.ceil(len(markers) / ncols)
    figure = create_figure(4.8 if ncols == 1 else 7.2, 2.6 * nrows)
    for index, (marker, rows) in enumerate(table.groupby("marker", sort=False), 1):
        axes = figure.add_subplot(nrows, ncols, index)
        margin = rows["upper"] - rows["observed"]
        axes.errorbar(rows["lag"], rows["observed"], margin, fmt="o", color=BLUE, ms=3, lw=0.8)
        axes.plot(rows["lag"], rows["fitted"], "--", color=TEXT_COLOUR, lw=1)
        axes.set(xlabel="Time between two visits", ylabel=f"Semivariance of {marker}")
        axes.set_xlim(left=0)
        axes.set_ylim(0, 1.15 * max(1, rows["upper"].max()))
    return figure


def _create_panels(tables: Mapping[str, pd.DataFrame]) -> tuple[Figure, _GroupCurves]:
    """Create a panel for each table and grouping column, with the table's key as the y label.

    Return each group's axes, line properties and rows.
    """
    columns = list(next(iter(tables.values()))["by"].unique())
    ncols, nrows = min(len(columns), 2), math.ceil(len(columns) / 2)
    figure = create_figure(3.6 * ncols + 1.2 * (ncols == 1), 3.2 * nrows * len(tables))
    curves: _GroupCurves = []
    for (block, (label, table)), (index, by) in product(
        enumerate(tables.items()), enumerate(columns)
    ):
        position = nrows * len(tables), ncols, block * nrows * ncols + index + 1
        axes = figure.add_subplot(*position, sharey=curves[-1][0] if index else None)
        axes.set(xlabel="Time", ylabel=label * (index % 2 == 0))
        groups = table[table["by"] == by].groupby("group", sort=False)
        styles = [_get_group_style(k) for k in range(len(groups))]
        curves += [(axes, style, rows) for style, (_, rows) in zip(styles, groups, strict=True)]
        lines = [Line2D([], [], **style) for style in styles]
        names = [str(name)[:30] for name, _ in groups]
        legend_width = 3 if max(map(len, names)) < 15 else 2
        axes.legend(lines, names, title=by, ncols=legend_width, **_LEGEND_OPTIONS)
    return figure, curves


def _get_group_style(index: int) -> dict[str, Any]:
    marker = _GROUP_MARKERS[index % len(_GROUP_MARKERS)]
    return {"color": f"C{index}", "marker": marker, "markersize": 3.5}


@apply_style
def plot_marker_curves(table: pd.DataFrame, markers: Sequence[MixedModel]) -> Figure:
    figure, curves = _create_panels(
        {f"Mean {name}": rows for name, rows in table.groupby("marker", sort=False)}
    )
    for axes, style, rows in curves:
        margin = rows["upper"] - rows["observed"]
        axes.errorbar(rows["time"], rows["observed"], margin, ls="", lw=0.8, **style)
        axes.plot(rows["time"], rows["fitted"], color=style["color"])
        axes.plot(rows["time"], rows["population"], lw=0.9, **style, **_DASHED_CURVE)
    return figure


@apply_style
def plot_event_curves(table: pd.DataFrame, markers: Sequence[MixedModel]) -> Figure:
    figure, curves = _create_panels({"Proportion without an event": table})
    for axes, style, rows in curves:
        limits = rows["time"], rows["lower"], rows["upper"]
        axes.fill_between(*limits, step="post", color=style["color"], alpha=0.12, lw=0)
        axes.step(
            rows["time"], rows["observed"], where="post", lw=1, markevery=_MARKER_SPACING, **style
        )
        axes.plot(rows["time"], rows["fitted"], **style, **_DASHED_CURVE)
        axes.set_ylim(0, 1.02)
    return figure


@apply_style
def plot_recurrence_curves(table: pd.DataFrame, markers: Sequence[MixedModel]) -> Figure:
    figure, curves = _create_panels({"Cumulative events a patient": table})
    for axes, style, rows in curves:
        axes.fill_between(
            rows["time"], rows["lower"], rows["upper"], color=style["color"], alpha=0.12, lw=0
        )
        axes.plot(rows["time"], rows["observed"], lw=1, markevery=_MARKER_SPACING, **style)
        axes.plot(rows["time"], rows["fitted"], **style, **_DASHED_CURVE)
    return figure


@apply_style
def plot_event_residuals(table: pd.DataFrame, markers: Sequence[MixedModel]) -> Figure:
    processes = table.groupby("process", sort=False)
    ncols = min(1 + len(markers), 3)
    nrows = math.ceil((1 + len(markers)) / ncols)  # for each process
    figure = create_figure(height=2.7 * nrows * len(processes))
    panels = figure.subplots(nrows * len(processes), ncols).reshape(len(processes), -1)
    for (first, *others), (process, rows) in zip(panels, processes, strict=True):
        residual, events = rows["cox_snell"].to_numpy(), rows["events"].to_numpy()
        suffix = f": {process}" * (len(processes) > 1)
        levels = rows.filter(like="drawn_at_entry").to_numpy().T
        for axes, marker, level in zip(others, markers, levels, strict=False):
            _plot_points_and_means(axes, level, events - residual)
            axes.set_xlabel(f"Latent {_format_latent_name(marker)} at entry")
            axes.set_ylabel(f"Martingale residual{suffix}")
        for axes in others[len(markers) :]:
            axes.remove()
        if process in (VISITS, RECURRENT):  # with several events, no residual is a waiting time
            first.remove()
        else:
            _plot_cox_snell(first, residual, events > 0)
            first.set(xlabel="Cox-Snell residual", ylabel=f"Cumulative hazard{suffix}")
    return figure


def _plot_cox_snell(axes: Axes, residual: FloatArray, has_event: BoolArray) -> None:
    start, time = np.zeros_like(residual), np.unique(residual[has_event])
    time = time[(count_at_risk(start, residual, time) >= 5) & (time > 0) & (time < residual.max())]
    time = np.append(0, time[:: 1 + len(time) // 500])
    hazard, high, low = -np.log(estimate_survival(start, residual, has_event, time))
    axes.axline((0, 0), slope=1, color=TEXT_COLOUR, lw=0.7)
    axes.fill_between(time, low, high, step="post", color=BLUE, alpha=0.15, lw=0)
    axes.step(time, hazard, where="post", color=BLUE)


@apply_style
def plot_sensitivity(table: pd.DataFrame, markers: Sequence[MixedModel]) -> Figure:
    labels = (table["change"] + ": " + table["to"]).str.removeprefix("nothing: ")
    names, parameters = list(labels.unique()), list(table["parameter"].unique()[:_MAX_PANEL_COUNT])
    ncols, nrows = min(len(parameters), 3), math.ceil(len(parameters) / 3)
    figure = create_figure(min(7.2, 3.4 + 1.9 * ncols), nrows * (0.7 + 0.2 * len(names)))
    for index, parameter in enumerate(parameters):
        axes = figure.add_subplot(nrows, ncols, index + 1)
        rows = table[table["parameter"] == parameter]
        y = labels[rows.index].map(names.index)
        axes.axvline(rows["estimate"].iloc[0], color=TEXT_COLOUR, lw=0.7)
        margin = Z_95 * rows["se"]
        axes.hlines(y, rows["estimate"] - margin, rows["estimate"] + margin, color=BLUE, lw=1)
        faces = np.where(rows["aic_change"] < MAX_PLAUSIBLE_AIC_CHANGE, BLUE, "white")
        axes.scatter(rows["estimate"], y, 16, faces, edgecolors=BLUE, zorder=3)
        for row in y[rows["failure"] != ""]:
            axes.text(rows["estimate"].iloc[0], row, " failed", va="center", color=RED, size=8)
        axes.set_yticks(range(len(names)), names if index % ncols == 0 else [""] * len(names))
        axes.set(xlabel=parameter, ylim=(len(names) - 0.4, -0.6))
        axes.locator_params(axis="x", nbins=3)
    return figure


PLOTS: dict[str, Callable[[pd.DataFrame, Sequence[MixedModel]], Figure]] = {
    "marker_residuals": plot_marker_residuals,
    "marker_curves": plot_marker_curves,
    "variogram": plot_variogram,
    "recurrence_curves": plot_recurrence_curves,
    "event_curves": plot_event_curves,
    "event_residuals": plot_event_residuals,
    "sensitivity": plot_sensitivity,
}

"""The calibration and coverage plots of a validation."""

import math

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from simstudy.rendering.colours import BLUE, GREY, SKY_BLUE, TEXT_COLOUR, assign_styles
from simstudy.rendering.style import PAGE_WIDTH, apply_style, create_figure

_MAX_POINT_COUNT = 4000
_MAX_COLUMN_COUNT = 3


@apply_style
def plot_validation(rows: pd.DataFrame, marker: str, level: float) -> Figure:
    """Plot agreement, means over time and the coverage of the `level` intervals in `rows`."""
    figure = create_figure(height=2.9)
    agreement, trend, coverage = figure.subplots(1, 3)

    sample = rows.iloc[:: 1 + len(rows) // _MAX_POINT_COUNT]
    agreement.plot(
        sample["mean"], sample["observed"], ".", color=SKY_BLUE, ms=2, alpha=0.4, rasterized=True
    )
    decile = pd.qcut(rows["mean"], 10, labels=False, duplicates="drop")
    decile_means = rows.groupby(decile)[["mean", "observed"]].mean()
    agreement.axline((rows["mean"].mean(),) * 2, slope=1, color=GREY, lw=0.8)
    agreement.plot(*decile_means.to_numpy().T, "o", color=TEXT_COLOUR, ms=3, label="Mean by decile")
    agreement.set(xlabel=f"Predicted {marker}", ylabel=f"Observed {marker}")
    agreement.legend(loc="upper left", handletextpad=0, borderaxespad=0)

    means = rows.groupby("period")[["time", "mean", "observed"]].mean()
    trend.plot(means["time"], means["mean"], color=BLUE, label="Predicted")
    trend.plot(means["time"], means["observed"], "o", color=TEXT_COLOUR, label="Observed")
    trend.set(xlabel="Time", ylabel=f"Mean {marker}")
    trend.legend(loc="upper right")

    is_covered = rows["observed"].between(rows["lower"], rows["upper"])
    proportion_covered = is_covered.groupby(rows["period"]).mean()
    coverage.axhline(level, color=GREY, lw=0.8)
    coverage.plot(means["time"], proportion_covered, "o-", color=BLUE)
    coverage.set(xlabel="Time", ylabel=f"Inside the {100 * level:g}% interval")
    coverage.set_ylim(min(proportion_covered.min(), level) - 0.05, 1.002)
    coverage.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


@apply_style
def plot_calibration(table: pd.DataFrame) -> Figure:
    """Plot `observed` against `predicted` risk, with a panel for each landmark and horizon."""
    keys = ["now", "horizon", "cause"]
    panels = table.groupby(keys, sort=False)
    column_count = 2 if len(panels) == 4 else min(len(panels), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(panels) / column_count)
    size = PAGE_WIDTH / max(column_count, 2)
    figure = create_figure(size * column_count, size * row_count + 0.3)
    styles = assign_styles(table["estimator"].unique())
    for index, (_, panel) in enumerate(panels, 1):
        now, horizon, cause = panel[keys].iloc[0]
        axes = figure.add_subplot(row_count, column_count, index)
        axes.axline((0, 0), slope=1, color=GREY, lw=0.8)
        for name, rows in panel.groupby("estimator", sort=False):
            points = rows["predicted"], rows["observed"]
            axes.plot(*points, label=name, ms=4, lw=1, clip_on=False, **styles[str(name)])
        limits = 0, 1.08 * panel[["predicted", "observed"]].max().max()
        prefix = f"{cause}: " if table["cause"].nunique() > 1 else ""
        axes.set(xlim=limits, ylim=limits, xlabel="Predicted risk", ylabel="Observed risk")
        axes.set_title(f"{prefix}time {now:g} to {now + horizon:g}", parse_math=False)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=len(styles))
    return figure

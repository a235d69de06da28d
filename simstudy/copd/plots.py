"""One patient's predicted FEV1 and GOLD grades."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from simstudy.copd.grades import GRADES
from simstudy.copd.patients import CopdPatients
from simstudy.models.marker_forecast import Target
from simstudy.rendering.colours import BLUE, GREY, ORANGE, RED, TEXT_COLOUR
from simstudy.rendering.style import apply_style, create_figure

type SmokingCases = Sequence[tuple[str, pd.DataFrame]]
"""For each smoking behaviour, its label and its rows of the prediction by year."""

_SMOKING_COLOURS = {"continuous": RED, "intermittent": ORANGE, "sustained": BLUE}
_SMOKING_LINES = {"intermittent": "-.", "sustained": "--"}
_MIN_PANEL_WIDTH = 2.0  # inches
_GRADE_COLOURS = ("#CFE5F2", "#F3C969", RED, "#5B1A18")  # darker is worse, in greyscale too


@apply_style
def plot_fan_chart(
    cases: SmokingCases, patient: CopdPatients, interval: Target, level: float, width: float
) -> Figure:
    figure = create_figure(width, 3.1)
    axes = figure.subplots()
    bounds = ["latent_" * (interval == "latent") + end for end in ("lower", "upper")]
    for name, rows in cases:
        smoking = rows["smoking"].iloc[0]
        colour, line_style = _SMOKING_COLOURS.get(smoking, GREY), _SMOKING_LINES.get(smoking, "-")
        axes.fill_between(rows["year"], *rows[bounds].T.to_numpy(), color=colour, alpha=0.14, lw=0)
        axes.plot(rows["year"], rows[bounds], color=colour, lw=0.6, ls=line_style)
        axes.plot(rows["year"], rows["mean"], color=colour, lw=2, ls=line_style, label=name)
    axes.plot(
        patient.visit_time, patient.visit_fev1, "o", color=TEXT_COLOUR, ms=5, label="Measured"
    )
    target_label = "the latent FEV1" if interval == "latent" else "a measurement"
    axes.legend(loc="lower left")
    axes.set_title(f"Mean and {100 * level:g}% interval for {target_label}", loc="left")
    axes.set(xlabel="Years from baseline", ylabel="FEV1, litres")
    axes.xaxis.set_major_locator(MaxNLocator(14, integer=True))
    axes.margins(x=0.02)
    return figure


@apply_style
def plot_grade_bars(cases: SmokingCases, width: float) -> Figure:
    is_stacked = width < _MIN_PANEL_WIDTH * max(len(cases), 2)
    row_count, column_count = (len(cases), 1) if is_stacked else (1, len(cases))
    figure = create_figure(width, 0.8 + 1.9 * row_count)
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    for axes, (name, rows) in zip(panels, cases, strict=True):
        year, bottom = rows["year"].to_numpy(), np.zeros(len(rows))
        bar_width = 0.86 * min(np.diff(year), default=1)
        for grade, colour in reversed(list(zip(GRADES, _GRADE_COLOURS, strict=True))):
            axes.bar(year, rows[grade], bar_width, bottom, color=colour, lw=0, label=GRADES[grade])
            bottom = bottom + rows[grade].to_numpy()
        axes.set_title(name, loc="left")
        axes.set(xlabel="Years from baseline", ylim=(0, 1))
        axes.xaxis.set_major_locator(MaxNLocator(12 // column_count + 1, integer=True))
        axes.margins(x=0.01)
        axes.grid(False)
    figure.supylabel("Probability")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    handles, labels = panels[0].get_legend_handles_labels()
    legend_columns = 2 if is_stacked else len(GRADES)
    figure.legend(handles[::-1], labels[::-1], loc="outside lower center", ncols=legend_columns)
    return figure

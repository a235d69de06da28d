"""Layout that the plots share: label wrapping, legends, ticks and reference lines."""

import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from simstudy.rendering.colours import TEXT_COLOUR, EstimatorStyles

type Properties = dict[str, Any]
"""Keyword arguments for a matplotlib artist."""

REFERENCE_LINE: Properties = {"color": TEXT_COLOUR, "lw": 0.7, "ls": (0, (4, 3)), "zorder": 1.8}
ROTATED_TEXT: Properties = {"rotation": 40, "rotation_mode": "anchor"}
LIGHT_GREY = "#C9CCD1"
ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
CHARACTERS_PER_INCH = 15  # of 8-point text
MISSING_LABEL: Properties = {"size": 6.5, "color": "#5B616B", "in_layout": False}
MAX_ESTIMATORS_PER_PANEL = 6
MAX_LABELLED_SCENARIOS = 56
_MAX_LABEL_LINES = 8
_TICK_STEPS = [1, 2, 5, 10]


def wrap_label(
    phrases: str | Iterable[str], inches: float, max_lines: int = _MAX_LABEL_LINES
) -> str:
    """Wrap text to a width of `inches`, breaking lines between `phrases` where possible."""
    width = max(8, int(inches * CHARACTERS_PER_INCH))
    lines: list[str] = []
    for phrase in [phrases] if isinstance(phrases, str) else phrases:
        if lines and len(lines[-1]) + len(phrase) + 2 <= width:
            lines[-1] += f", {phrase}"
        else:
            # A name that is longer than a line breaks after its last punctuation that fits.
            long_name = rf"(?<!\S)(?=\S{{{width + 1}}})(\S{{1,{width - 1}}}[_.:])"
            phrase = re.sub(long_name, r"\1 ", phrase)
            lines += textwrap.wrap(phrase, width, max_lines=max_lines, placeholder=ELLIPSIS)
    return "\n".join(lines[:max_lines]).replace(",\n%", ", %")  # no line has only the unit


def wrap_labels_uniformly(labels: Sequence[Sequence[str]], inches: float) -> list[str]:
    """Return one line per label or, if any label is wider than `inches`, one line per phrase."""
    texts = [wrap_label(phrases, inches) for phrases in labels]
    if count_lines(texts) == 1:
        return texts
    return [
        "\n".join(wrap_label(phrase, inches) for phrase in phrases[:_MAX_LABEL_LINES])
        for phrases in labels
    ]


def count_lines(labels: Iterable[str]) -> int:
    """Return the maximum line count of `labels`."""
    return max(label.count("\n") + 1 for label in labels)


def choose_column_count(panel_count: int, max_columns: int) -> int:
    """Return the column count that fills the minimum number of rows evenly."""
    return math.ceil(panel_count / math.ceil(panel_count / max_columns))


def add_legend(figure: Figure, styles: EstimatorStyles, linestyle: Literal["", "-"] = "") -> None:
    """Add a legend of the estimators above the panels, and make the figure taller by its height."""
    names = [wrap_label(name, 3) for name in styles]
    entry_width = max(map(len, names)) / CHARACTERS_PER_INCH + 0.5
    column_count = choose_column_count(len(names), max(1, int(figure.get_figwidth() / entry_width)))
    handles = [Line2D([], [], linestyle=linestyle, **style) for style in styles.values()]
    spacing: Properties = {
        "loc": "outside upper center",
        "handletextpad": 0.3,
        "columnspacing": 1.2,
    }
    figure.legend(handles, names, ncols=column_count, **spacing)
    figure.set_figheight(figure.get_figheight() + 0.19 * math.ceil(len(names) / column_count))


def label_missing_values(axes: Axes, x: Iterable[float], reasons: Iterable[str]) -> None:
    """Write each nonempty reason upwards from the bottom of `axes`, at its `x` coordinate."""
    alignment: Properties = {"rotation": 90, "ha": "center", "va": "bottom"}
    for position, reason in zip(x, reasons, strict=True):
        if reason:
            transform = axes.get_xaxis_transform()
            axes.text(position, 0.03, reason, transform=transform, **alignment, **MISSING_LABEL)


def draw_target_line(axes: Axes, target: float | None, *, horizontal: bool = True) -> None:
    """Draw a dashed line at a measure's `target` value, and set the ticks of the value axis."""
    (axes.yaxis if horizontal else axes.xaxis).set_major_locator(NonOverlappingLocator())
    if target is not None:
        (axes.axhline if horizontal else axes.axvline)(target, **REFERENCE_LINE)


class NonOverlappingLocator(MaxNLocator):
    """Locates as many round ticks as have space for their labels at the final size of the axes."""

    def __init__(self) -> None:
        super().__init__(steps=_TICK_STEPS)

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        if not isinstance(self.axis, Axis):
            return super().tick_values(vmin, vmax)
        is_horizontal = isinstance(self.axis, XAxis)
        box = self.axis.axes.bbox
        inches = (box.width if is_horizontal else box.height) / self.axis.axes.figure.dpi
        return _select_ticks(vmin, vmax, round(inches, 3), is_horizontal)


@lru_cache(maxsize=256)
def _select_ticks(vmin: float, vmax: float, inches: float, is_horizontal: bool) -> Sequence[float]:
    """The cache serves the several calls of each draw, for each panel that shares the axis."""
    for bin_count in (8, 5, 3, 2):
        ticks = MaxNLocator(bin_count, steps=_TICK_STEPS).tick_values(vmin, vmax)
        label_length = max(len(f"{tick:.6g}") for tick in np.round(ticks, 12)) + 2.5
        min_spacing = max(label_length / CHARACTERS_PER_INCH, 0.3) if is_horizontal else 0.2
        if (ticks[1] - ticks[0]) * inches >= min_spacing * abs(vmax - vmin):
            return ticks
    visible = [tick for tick in ticks if vmin <= tick <= vmax]
    alternate = [tick for tick in visible if round(tick / (ticks[1] - ticks[0])) % 2 == 0]
    return alternate if len(alternate) > 1 else visible[:: max(len(visible) - 1, 1)]


def set_panel_title(axes: Axes, title: str, loc: Literal["left", "center"] = "center") -> None:
    """Set the title of one of several panels."""
    axes.set_title(title, pad=4, fontsize=8, loc=loc)

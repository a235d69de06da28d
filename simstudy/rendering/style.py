"""The shared figure style. It uses no pyplot state and leaves the user's rcParams unchanged."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib.style
from cycler import cycler
from matplotlib.figure import Figure

from simstudy.core.errors import InputError
from simstudy.rendering.colours import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY_BLUE, TEXT_COLOUR
lazy from simstudy.rendering.fonts import apply_reduced_font

PAGE_WIDTH = 7.2
"""Inches: two columns of a journal, 183 mm."""
COLUMN_WIDTH = 3.5
"""Inches: one column of a journal, 89 mm."""
PAGE_HEIGHT = 8.8
"""Inches: the height of a figure that leaves space for its caption on A4 and on US Letter."""
FIGURE_FORMATS = ("pdf", "svg", "png")
_PRINT_DPI = 300
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "pdf": {"metadata": {"CreationDate": None}},
    "svg": {"metadata": {"Date": None}},
    "png": {"pil_kwargs": {"compress_level": 2}},
}

_STYLE: dict[str, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": TEXT_COLOUR,
    "axes.linewidth": 0.7,
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, RED, PINK, SKY_BLUE]),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # automatic positioning is slow
    "figure.labelsize": 9,
    "figure.titlesize": 10,
    "font.size": 9,
    "grid.color": "#E8EAED",
    "grid.linewidth": 0.6,
    "legend.fontsize": 8.5,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "savefig.dpi": 200,
    "svg.hashsalt": "simstudy",
    "text.color": TEXT_COLOUR,
    "text.parse_math": False,  # a $ in a user's name is a $; log axes need a plain formatter
    "xtick.color": GREY,
    "xtick.labelcolor": TEXT_COLOUR,
    "xtick.labelsize": 8,
    "ytick.color": GREY,
    "ytick.labelcolor": TEXT_COLOUR,
    "ytick.labelsize": 8,
}


apply_style = matplotlib.style.context(["default", _STYLE])
"""A decorator that applies the style while a function builds or renders a figure."""


class StyledFigure(Figure):
    """A figure that applies the style on rendering too, when matplotlib creates the ticks."""

    draw = apply_style(Figure.draw)
    savefig = apply_style(Figure.savefig)

    def _repr_png_(self) -> bytes:
        """Return a PNG image, for a notebook that has not imported pyplot."""
        image = BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


def create_figure(width: float = PAGE_WIDTH, height: float = 3.6) -> Figure:
    """Return an empty figure, sized in inches. Call it in a function with `apply_style`."""
    return StyledFigure(figsize=(width, height), layout="constrained")


@apply_style
def serialize_figure(figure: Figure, formats: Sequence[str] = FIGURE_FORMATS) -> dict[str, bytes]:
    """Return the file content for each of `formats`. The layout is computed once, and frozen."""
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            if not axis.get_label_text():
                axis.set_label_coords(0, 0)  # or each draw measures the ticks to position it
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)
    apply_reduced_font(figure)
    files = {}
    for suffix in formats:
        content = BytesIO()
        figure.savefig(content, format=suffix, dpi=_PRINT_DPI, **_SAVE_OPTIONS[suffix])
        files[suffix] = content.getvalue()
    return files


def save_figure(figure: Figure, path: str | Path) -> None:
    """Write a figure to a file, replacing it if it exists.

    Parameters
    ----------
    figure
        The figure to write.
    path
        The output file. Its suffix selects the format: .pdf, .svg or .png (300 dpi).

    Raises
    ------
    InputError
        If `path` has another suffix.
    """
    if Path(path).suffix.lower().removeprefix(".") not in FIGURE_FORMATS:
        raise InputError(f"A figure's path must end in .pdf, .svg or .png; got '{path}'.")
    figure.savefig(path, dpi=_PRINT_DPI)

"""One colour-blind-safe colour and one marker for each estimator."""

from collections.abc import Iterable
from typing import Any
from zlib import crc32

# From the palettes of Okabe and Ito, and of Paul Tol.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PINK, SKY_BLUE, TEXT_COLOUR, GREY = "#CC79A7", "#56B4E9", "#222222", "#8A8F98"

type EstimatorStyles = dict[str, dict[str, Any]]

_BUILT_IN_STYLES = {
    "joint": (BLUE, "o"),
    "two_stage": (GREEN, "s"),
    "last_value": (RED, "^"),
    "separate": (ORANGE, "D"),
    "mixed": (PINK, "v"),
    "oracle": ("#444444", "X"),
    "regression_calibration": ("#117733", "open s"),
    "multiple_imputation": ("#AA4499", "*"),
    "landmark": ("#999933", ">"),
    "cox": ("#CC6677", "open ^"),
    "mmrm": (SKY_BLUE, "P"),
    "weighted_gee": ("#882255", "<"),
    "joint_bayes": ("#332288", "open o"),
}
_CUSTOM_STYLES = (
    (SKY_BLUE, "P"),
    ("#882255", "<"),
    ("#999933", ">"),
    ("#332288", "open o"),
    ("#CC6677", "open ^"),
)
_COLOURS, _MARKERS = zip(*_BUILT_IN_STYLES.values(), strict=True)
_ALL_STYLES = [
    (colour, _MARKERS[index - shift])
    for shift in range(len(_MARKERS))
    for index, colour in enumerate(_COLOURS)
]


def assign_styles(names: Iterable[str]) -> EstimatorStyles:
    """Return each estimator's `Line2D` properties. `names` must be all those of a study.

    A custom estimator gets the first unused style, searching from the hash of its name. Markers
    distinguish the estimators in greyscale. Past 13 estimators, colours and markers are recombined.
    """
    names = list(names)
    styles = {name: _BUILT_IN_STYLES[name] for name in names if name in _BUILT_IN_STYLES}
    for name in sorted(set(names) - set(styles)):
        start = crc32(name.encode()) % len(_CUSTOM_STYLES)
        choices = (*_CUSTOM_STYLES[start:], *_CUSTOM_STYLES[:start], *_ALL_STYLES)
        styles[name] = min(choices, key=list(styles.values()).count)
    return {name: _get_line_properties(*styles[name]) for name in names}


def _get_line_properties(colour: str, marker: str) -> dict[str, Any]:
    """At 4 points, an open circle is distinct from a circle, and a pentagon is not."""
    face_colour = "white" if marker.startswith("open") else colour
    return {"color": colour, "marker": marker[-1], "markerfacecolor": face_colour}


def assign_colours(names: Iterable[str]) -> dict[str, str]:
    """Return the colours of `assign_styles`."""
    return {name: style["color"] for name, style in assign_styles(names).items()}

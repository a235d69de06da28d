"""Conversion of a saved fit from format 1 to format 2."""

import re
from collections.abc import Iterable
from typing import Any

from simstudy.formula.migration import migrate_design

# Format 1 has no read options, but its notes record those that define the time scale.
_TIME_SCALE_NOTES = (
    re.compile(r"Time is counted( in (?P<unit>\w+))? from '(?P<origin>.*)'\."),
    re.compile(r"The time scale is age: '(?P<entry_age>.*)' is added to every time\."),
)


def migrate_format_1(document: dict[str, Any]) -> dict[str, Any]:
    """Return the document in format 2. Its `training` has read options, and no ranges."""
    return document | {
        "format": 2,
        "model": _migrate_model(_migrate_designs(document["model"])),
        "training": {"read_options": _recover_read_options(document["notes"])},
        "ratio_context": None,
        "posterior_draws": None,
    }


def _migrate_model(model: dict[str, Any]) -> dict[str, Any]:
    """Make the model's one marker a list of markers."""
    marker = {key: model.pop(key) for key in ("response", "fixed", "random", "centre")}
    marker |= {"family": "gaussian", "offset": "", "has_variability": False}
    marker["has_serial_errors"] = False
    model["has_frailty"] = False
    for hazard in model["hazards"]:
        hazard["is_gap_time"] = False
        hazard["links"] = [entry | {"marker": 0} for entry in hazard["links"]]
    return model | {"markers": [marker], "is_block_diagonal": False, "time_varying": []}


def _migrate_designs(node: Any) -> Any:
    if isinstance(node, list):
        return [_migrate_designs(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "formula" in node:
        return migrate_design(node)
    return {key: _migrate_designs(value) for key, value in node.items()}


def _recover_read_options(notes: Iterable[str]) -> dict[str, str]:
    matches = (pattern.fullmatch(note) for note in notes for pattern in _TIME_SCALE_NOTES)
    return {
        option: value
        for match in filter(None, matches)
        for option, value in match.groupdict().items()
        if value
    }

"""The inputs of the COPD equations: their names, units and spellings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.defects import DefectList
from simstudy.core.errors import InputError, format_list
from simstudy.io.cells import normalize_label
from simstudy.io.tables import match_name, parse_numbers

MAX_YEARS = 40

# Wide enough for any patient, and narrow enough to catch another unit.
VALID_RANGES = {
    "fev1": (0.2, 8.0, "in litres, not mL or percent"),
    "age": (20.0, 100.0, "in years"),
    "weight": (25.0, 300.0, "in kg"),
    "height": (1.2, 2.3, "in metres, not cm or feet"),
    "oconnor": (-1000.0, 100.0, "in percent of FEV1 per mg/mL of methacholine"),
    "jump": (-1.0, 1.0, "in litres, not mL"),
    "time": (-MAX_YEARS, MAX_YEARS, "in years from baseline"),
}
_MISSING_CODE, _INVALID_CODE = -1, -2
_NO_YES = [("no", "n", "false", "0"), ("yes", "y", "true", "1")]
# Each category's spellings, in the order of its codes. Sex as 0/1 or 1/2 could mean either.
_CATEGORIES: dict[str, Sequence[tuple[str, ...]]] = {
    "sex": [("female", "f", "woman"), ("male", "m", "man")],
    "male": _NO_YES,
    "ipratropium": _NO_YES,
    "smoking": [
        ("continuous", "continuous_smoker", "smoker", "current", "current_smoker", "active"),
        ("intermittent", "intermittent_quitter"),
        (
            *("sustained", "sustained_quitter", "quitter", "quit", "quits"),
            *("former", "former_smoker", "ex", "ex_smoker", "exsmoker", "past", "past_smoker"),
        ),
    ],
    "ethnicity": [
        ("white", "caucasian"),
        ("black", "african_american"),
        ("mexican_american",),
        ("other",),
    ],
}
_HEADER_ALIASES = {
    "id": ("patient", "patient id", "subject", "subject id"),
    "fev1": ("fev1 (L)", "fev1_l", "baseline fev1"),
    "age": ("age (years)", "age_years"),
    "sex": ("gender",),
    "weight": ("weight (kg)", "weight_kg"),
    "height": ("height (m)", "height_m"),
    "oconnor": ("o'connor", "o'connor slope", "oconnor_slope"),
    "smoking": ("smoking_status",),
    "ethnicity": ("race", "ethnic_group"),
    "time": ("year", "years", "time (years)"),
}
ID_HEADERS = ("id", *_HEADER_ALIASES["id"])
INPUT_NAMES = tuple(name for name in (*VALID_RANGES, *_CATEGORIES) if name != "time")


def find_input_column(headers: tuple[str, ...], name: str) -> str | None:
    """Return the header in `headers` that denotes the input `name`, or None."""
    matches = (match_name(headers, alias) for alias in (name, *_HEADER_ALIASES.get(name, ())))
    return next(filter(None, matches), None)


@dataclass
class InputTable:
    """A table whose columns are validated as they are read. Defects are added to `defects`."""

    frame: pd.DataFrame
    defects: DefectList = field(default_factory=DefectList)
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Values that hold for every row."""

    def find_column(self, name: str) -> str | None:
        return find_input_column(tuple(self.frame.columns), name)

    def has_input(self, name: str) -> bool:
        return name in self.constants or self.find_column(name) is not None

    def read_numbers(self, name: str) -> FloatArray:
        values = np.full(1, np.nan)
        with self.defects.collect_errors():
            values = parse_numbers(self._get_cells(name))
        low, high, unit = VALID_RANGES[name]
        if (invalid := (values < low) | (values > high)).any():
            examples = format_list((f"{value:g}" for value in pd.unique(values[invalid])[:4]), 3)
            message = f"{name} must be {unit} ({low:g} to {high:g}), but is {examples}"
            self.add_defect(invalid, message)
        return np.broadcast_to(values, len(self.frame))

    def read_codes(self, name: str) -> IntArray:
        indices, distinct = pd.factorize(self._get_cells(name))
        code_by_label = {
            label: code for code, labels in enumerate(_CATEGORIES[name]) for label in labels
        }
        labels = [
            re.sub(r"[\s-]+", "_", (normalize_label(cell) or "").strip().lower())
            for cell in distinct
        ]
        # The appended empty label serves the index -1, which `factorize` gives to missing cells.
        code_by_label[""] = _MISSING_CODE
        codes = np.array([code_by_label.get(label, _INVALID_CODE) for label in (*labels, "")])
        if (is_invalid := codes == _INVALID_CODE).any():
            examples = format_list((repr(str(cell)) for cell in distinct[is_invalid[:-1]]), 3)
            *first, last = (labels[0] for labels in _CATEGORIES[name])
            message = f"{name} must be {', '.join(first)} or {last}, but is {examples}"
            self.add_defect(is_invalid[indices], message)
        return np.broadcast_to(codes[indices], len(self.frame))

    def add_defect(self, rows: BoolArray, message: str, remedy: str = "") -> None:
        """Add a defect that names the ids or row numbers of `rows`, if there are any."""
        if not rows.any():
            return
        id_header = self.find_column("id")
        if len(rows) < len(self.frame) or (len(rows) == 1 and not id_header):
            location = ""
        elif id_header and self.frame[id_header][rows].notna().all():
            location = f" (id {format_list(self.frame[id_header][rows].unique())})"
        else:
            location = f" (data row {format_list(np.flatnonzero(rows) + 1)})"
        self.defects.add(f"{message}{location}. {remedy}".strip())

    def _get_cells(self, name: str) -> pd.Series[Any]:
        if (header := self.find_column(name)) is None:
            return pd.Series([self.constants.get(name, np.nan)], name=name)
        if name in self.constants:
            raise InputError(f"{name} is given, and is also the column '{header}'. Remove one.")
        return self.frame[header]

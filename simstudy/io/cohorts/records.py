"""A cohort's tables joined on id, from a visits and a patients table or from one long table."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core import limits
from simstudy.core.arrays import BoolArray, Column, FloatArray, IntArray
from simstudy.core.defects import DefectList
from simstudy.core.errors import InputError, format_list, suggest_choice
from simstudy.io.cells import normalize_label
from simstudy.io.cohorts.columns import is_empty
from simstudy.io.cohorts.histories import (
    History,
    collapse_intervals,
    find_episode_names,
    find_patient_intervals,
    find_time_names,
)
from simstudy.io.cohorts.layout import CohortLayout, format_option
from simstudy.io.cohorts.missing_codes import (
    ValueKind,
    can_have_codes,
    detect_missing_codes,
    format_code,
)
from simstudy.io.cohorts.table import CohortTable
from simstudy.io.tables import TableColumn, TableSource, convert_to_series, match_name

_LEADING_ZEROS = re.compile(r"0(?<!\d0)0*(?=\d)")
_PADDING = re.compile(r" (?:(?<!\d )|(?!\d))")  # a space between digits separates two numbers
_LABEL_LIKE_ID = re.compile(r"\0[^\d\0]*\0|[ (]")


def expand_table_paths(
    visits: TableSource, patients: TableSource | None
) -> tuple[TableSource, TableSource | None]:
    """Expand a directory to the two files that `simstudy simulate` writes in it."""
    if patients is None and isinstance(visits, str | Path) and Path(visits).is_dir():
        return Path(visits, "visits.csv"), Path(visits, "patients.csv")
    return visits, patients


def find_time_varying_path(visits: TableSource) -> Path | None:
    """Return the third file that `simstudy simulate` can write, if `visits` is its directory."""
    return _find_file(visits, "time_varying.csv")


def find_recurrent_events_path(visits: TableSource) -> Path | None:
    """Return the fourth file that `simstudy simulate` can write, if `visits` is its directory."""
    return _find_file(visits, "recurrent_events.csv")


def _find_file(directory: TableSource, name: str) -> Path | None:
    path = Path(directory, name) if isinstance(directory, str | Path) else None
    return path if path and path.is_file() else None


class Records:
    """The joined tables, and the defects that have been found in them.

    For one long table, `patients` is `visits`. The `check_*` methods add to `defects` and return,
    so that one pass finds all defects.
    """

    ids: Column
    """Each patient's id."""
    patient_index: IntArray
    """For each visit, the index of its patient in `ids`; -1 if its id is empty or unknown."""

    histories: tuple[History, ...] = ()
    """The tables that can hold time-varying covariates."""
    intervals: History | None = None
    """The patients table as given, if it has intervals. `patients` then has one row a patient."""
    recurrent_events: History | None = None

    def __init__(self, visits: CohortTable, patients: CohortTable, layout: CohortLayout) -> None:
        self.visits, self.patients, self.is_long = visits, patients, patients is visits
        self.defects = DefectList()
        self.notes: list[str] = []
        self.is_complete = True
        """Whether every column read so far could be parsed, and has no empty cell."""
        self.layout = self.given_layout = layout
        """`layout` also names the columns that `intervals` implies."""
        limits.check_limit(limits.MAX_VISITS, len(visits.frame), "visits", "Fit a sample.")
        if not len(self.patients.frame):
            raise InputError(f"The {self.patients.title} table has no rows.")
        self.visit_ids = visits.get_cells(layout.visit_id or layout.id, "id")
        if self.is_long:
            self.patient_index = self._factorize_ids(visits, convert_to_series(self.visit_ids))
            return
        if interval_names := find_patient_intervals(patients, layout):
            self._collapse_intervals(interval_names)
        else:
            _check_patient_count(len(patients.frame))
            self.ids = _normalize_ids(patients.get_cells(layout.id, "id"))
            if _has_label_like_id(self.ids):
                patients.check_summary_rows()
        self.patient_index = self._join_ids(self.visit_ids)

    def _factorize_ids(self, table: CohortTable, cells: pd.Series[Any]) -> IntArray:
        """Set `ids` from a table with several rows a patient, and return each row's index."""
        codes, distinct = pd.factorize(cells)
        _check_patient_count(len(distinct))
        ids = _normalize_ids(distinct)
        merged, self.ids = pd.factorize(ids)  # " 7" and "7" are one id
        if codes.min() < 0 or _has_label_like_id(ids):
            table.check_summary_rows()
        self._check_id_spellings(cells.name)
        return np.asarray(np.append(merged, -1)[codes])

    def _collapse_intervals(self, names: tuple[str, ...]) -> None:
        table = self.patients
        limits.check_limit(limits.MAX_VISITS, len(table.frame), "intervals", "Fit a sample.")
        patient_index = self._factorize_ids(table, table.get_column(self.layout.id, "id"))
        self._report_empty_ids(table, np.flatnonzero(patient_index < 0))
        if not len(self.ids):
            self.defects.raise_if_any()
        self.intervals = History(table, patient_index, names)
        self.histories = (self.intervals,)
        self.patients, self.layout, defects = collapse_intervals(self.intervals, self.layout)
        for defect, indices in defects.items():
            self.check_patients(np.isin(np.arange(len(self.ids)), indices), defect)
        self.notes.append(f"The patients table is read as ({format_list(names)}] intervals.")

    def add_time_varying(self, table: CohortTable) -> None:
        """Join the `time_varying` table, which may be `visits`."""
        if table is self.visits:
            self.histories += (History(table, self.patient_index, (self.layout.time,)),)
            return
        patient_index = self._join_table(table, "time_varying rows")
        names = find_time_names(table, patient_index, self.layout)
        self.histories += (History(table, patient_index, names),)

    def add_recurrent_events(self, table: CohortTable) -> None:
        """Join the `recurrent_events` table."""
        patient_index = self._join_table(table, "recurrent events")
        names = find_episode_names(table, self.layout)
        self.recurrent_events = History(table, patient_index, names)

    def _join_table(self, table: CohortTable, subject: str) -> IntArray:
        """Return `History.patient_index`, and report the unknown ids. Rows are `subject`."""
        limits.check_limit(limits.MAX_VISITS, len(table.frame), subject, "Fit a sample.")
        cells = table.get_cells(table.id_name or self.layout.id, "id")
        patient_index = self._join_ids(cells)
        if (is_unknown := patient_index < 0).any():
            is_unknown[is_unknown] = table.frame[is_unknown].notna().any(axis="columns")
        if is_unknown.any():
            self._report_unknown_ids(table, cells, is_unknown, subject)
        return patient_index

    @property
    def timed_histories(self) -> tuple[History, ...]:
        """`histories` and `recurrent_events`, whose times all share the cohort's scale."""
        return (*self.histories, self.recurrent_events) if self.recurrent_events else self.histories

    @property
    def tables(self) -> list[CohortTable]:
        """The distinct tables."""
        histories = [history.table for history in self.timed_histories]
        return list(dict.fromkeys([self.patients, self.visits, *histories]))

    def _join_ids(self, cells: TableColumn) -> IntArray:
        """Return the index in `ids` of each of `cells`, and report empty or repeated `ids`."""
        patient_count = len(self.ids)
        rows: IntArray | slice = slice(None)
        if self.ids.dtype.kind == "i" and _has_integer_dtype(cells):
            listed, visited = self.ids, np.asarray(cells.values)
            if (patient_index := _join_dense_ids(listed, visited)) is not None:
                return patient_index
        else:
            rows, distinct = pd.factorize(convert_to_series(cells))
            listed = self.ids if self.ids.dtype == object else _format_ids(self.ids)
            visited = _format_ids([*distinct.tolist(), None])
        codes = pd.factorize(np.concatenate([listed, visited]))[0]  # in order of first appearance
        listed_codes, visited_codes = codes[:patient_count], codes[patient_count:]
        if listed_codes[-1] != patient_count - 1:
            self._report_invalid_ids(listed, listed_codes < 0)
        index_of_code = np.full(len(codes) + 1, -1)
        index_of_code[listed_codes] = np.arange(patient_count)
        index_of_code[-1] = -1
        return index_of_code[visited_codes][rows]

    def _report_empty_ids(self, table: CohortTable, row_indices: IntArray) -> None:
        if len(row_indices):
            rows = format_list(row_indices + 1)
            self.defects.add(f"The {table.title} table has no id in data rows {rows}.")

    def _report_invalid_ids(self, ids: Column, is_missing: BoolArray) -> None:
        self._report_empty_ids(self.patients, np.flatnonzero(is_missing))
        if len(repeated := ids[pd.Index(ids).duplicated() & ~is_missing]):
            self.defects.add(
                "The patients table must have one row a patient, but repeats these ids: "
                f"{format_list(pd.unique(repeated))}. Give the visits table first. If its rows "
                f"are intervals, name their columns as {format_option('start')} and "
                f"{format_option('stop')}."
            )

    def _check_id_spellings(self, name: object) -> None:
        if self.ids.dtype != object or len(set(keys := _compute_id_keys(self.ids))) == len(keys):
            return
        spellings = defaultdict(list)
        for key, label in zip(keys, self.ids, strict=True):
            spellings[key].append(repr(label))
        variants = (" and ".join(labels) for labels in spellings.values() if len(labels) > 1)
        self.defects.add(
            f"The column '{name}' has ids that differ only in letter case, spaces "
            f"or leading zeros: {format_list(variants, 5)}. Spell each patient's id in one way or, "
            "if they are different patients, give a patients table that lists them all."
        )

    def check_known_patients(self, is_used: BoolArray) -> None:
        """Report the visits whose id is empty or unknown, and clear them in `is_used`."""
        if np.minimum.reduce(self.patient_index, initial=0) >= 0:
            return
        if not (is_unknown := (self.patient_index < 0) & is_used).any():
            return
        self._report_unknown_ids(self.visits, self.visit_ids, is_unknown, "visits")
        is_used &= ~is_unknown

    def _report_unknown_ids(
        self, table: CohortTable, cells: TableColumn, is_unknown: BoolArray, subject: str
    ) -> None:
        table.check_summary_rows()
        ids = _format_ids(convert_to_series(cells)[is_unknown])
        self._report_empty_ids(table, np.flatnonzero(is_unknown)[is_empty(ids)])
        if len(unknown_ids := pd.unique(ids[~is_empty(ids)])):
            self.defects.add(
                f"The {self.patients.title} table lacks these ids, which have {subject}: "
                f"{format_list(unknown_ids)}. Add those patients or remove their {subject}. Ids "
                "must match exactly, letter case and leading zeros included."
            )

    def format_patients(self, patients: BoolArray | IntArray) -> str:
        """Return these patients' ids as a phrase for a message."""
        ids = pd.unique(self.ids[patients])
        return f"patient{'s' * (len(ids) > 1)} {format_list(ids)}"

    def _format_cells(self, is_selected: BoolArray, is_per_visit: bool) -> str:
        index = self.patient_index[is_selected] if is_per_visit else is_selected
        return self.format_patients(index)

    def suggest_column(self, name: str) -> str:
        """Return a sentence with the column of any table that is nearest to `name`."""
        return suggest_choice(name, (str(label) for table in self.tables for label in table.names))

    def check_patients(self, has_defect: BoolArray, defect: str) -> None:
        """Report `defect` for the patients that the mask selects, if any."""
        if np.count_nonzero(has_defect):
            patients = self.format_patients(has_defect)
            self.defects.add(f"{defect} for {patients}. Correct or remove them.")

    def check_numbers(
        self,
        values: FloatArray,
        name: object,
        is_used: BoolArray | None = None,
        kind: ValueKind = "number",
    ) -> None:
        """Apply `check_filled` and `check_codes`, unless the extremes show that both pass."""
        minimum = float(np.minimum.reduce(values, initial=np.inf))
        maximum = float(np.maximum.reduce(values, initial=-np.inf))
        is_all_used = is_used is None or np.count_nonzero(is_used) == len(values)
        is_filled = math.isfinite(minimum) and math.isfinite(maximum)
        if not (is_all_used and is_filled) or can_have_codes(minimum, maximum, kind):
            self.check_filled(values, name, is_used)
            self.check_codes(values, name, is_used, kind)

    def check_filled(self, values: Column, name: object, is_used: BoolArray | None = None) -> None:
        """Report empty or infinite `values`: one per patient, or one per visit with `is_used`."""
        is_filled = np.isfinite(values) if values.dtype.kind == "f" else ~is_empty(values)
        if np.count_nonzero(is_filled) == len(values):
            return
        is_invalid = ~is_filled if is_used is None else ~is_filled & is_used
        self.is_complete &= not is_invalid.any()
        if is_used is None:
            is_invalid &= ~is_empty(self.ids)  # a row without an id has been reported
        if is_invalid.any():
            state = "empty" if is_empty(values[is_invalid]).any() else "infinite"
            patients = self._format_cells(is_invalid, is_used is not None)
            self.defects.add(
                f"The column '{name}' is {state} for {patients}. Correct or remove them."
            )

    def is_extreme_allowed(self, name: object) -> bool:
        allowed = self.layout.allow_extreme
        return any(match_name((str(name),), allowed_name) for allowed_name in allowed)

    def check_codes(
        self,
        values: FloatArray,
        name: object,
        is_used: BoolArray | None = None,
        kind: ValueKind = "number",
        patient_index: IntArray | None = None,
    ) -> None:
        """Report undeclared codes in `values`.

        There is one per patient, one per visit with `is_used`, or one per `patient_index`.
        """
        is_all_used = is_used is None or np.count_nonzero(is_used) == len(values)
        used_values = values if is_all_used else values[is_used]
        codes = detect_missing_codes(used_values, kind)
        if not codes or self.is_extreme_allowed(name):
            return
        is_code = np.isin(values, codes) & (True if is_used is None else is_used)
        others = used_values[~np.isin(used_values, codes) & np.isfinite(used_values)]
        labels = [format_code(code, kind) for code in codes]
        patients = (
            self._format_cells(is_code, is_used is not None)
            if patient_index is None
            else self.format_patients(patient_index[is_code])
        )
        in_python = labels if kind == "date" else f"[{', '.join(labels)}]"
        self.defects.add(
            f"The column '{name}' holds {format_list(labels)} for "
            f"{patients}, but otherwise runs from "
            f"{format_code(others.min(), kind)} to {format_code(others.max(), kind)}: probably a "
            f"missing-value code. Declare it with missing={{{name!r}: {in_python}}} "
            f'(--missing "{name}={",".join(labels)}") or, if it is a real value, give '
            f"{format_option('allow_extreme', name)}."
        )

    def collapse_visits(self, values: Column) -> tuple[Column, IntArray]:
        """Return a visits column as one value per patient, and the patients for whom it varies."""
        rows = ~is_empty(values) & (self.patient_index >= 0)
        patient_index, filled = self.patient_index[rows], values[rows]
        collapsed = np.full(len(self.ids), None if values.dtype == object else np.nan, values.dtype)
        collapsed[patient_index] = filled
        return collapsed, patient_index[collapsed[patient_index] != filled]

    def get_patient_values(self, values: Column, name: object) -> Column:
        """Return a patient-level column, which a long table may repeat or fill in once."""
        if not self.is_long:
            return values
        collapsed, varying = self.collapse_visits(values)
        if len(varying):
            raise InputError(
                f"'{name}' must have one value a patient, but changes for "
                f"{self.format_patients(varying)}. In one long table, repeat each patient's "
                "outcome and dates on all their rows."
            )
        return collapsed


def _check_patient_count(count: int) -> None:
    limits.check_limit(limits.MAX_PATIENTS, count, "patients", "Fit a sample of them.")


def _has_integer_dtype(ids: Any) -> bool:
    return isinstance(ids.dtype, np.dtype) and ids.dtype.kind == "i"


def _join_dense_ids(ids: IntArray, visited: IntArray) -> IntArray | None:
    """Return the index in `ids` of each of `visited`, or -1; or None if `ids` are sparse or repeat.

    A lookup table joins several times faster than hashing.
    """
    low, high = int(np.minimum.reduce(ids)), int(np.maximum.reduce(ids))
    if high - low > 20 * len(ids):
        return None
    base = np.int64(low - 1)
    table = np.zeros(high - low + 3, np.int64) - 1  # both ends stay -1, for ids outside the range
    table[ids - base] = np.arange(len(ids))
    if np.count_nonzero(table >= 0) < len(ids):
        return None
    return table.take(visited - base, mode="clip")


def _has_label_like_id(ids: Column) -> bool:
    """Return whether any id is empty, has no digit or has several words, as "Total" would."""
    if ids.dtype != object:
        return False
    return bool(_LABEL_LIKE_ID.search("\0".join(["", *(label or "" for label in ids), ""])))


def _normalize_ids(cells: Any) -> Column:
    return np.array(cells.values) if _has_integer_dtype(cells) else _format_ids(cells.values)


def _format_ids(cells: Any) -> Column:
    """Return ids as text. If all end in .0, they are integers that were stored as floats."""
    ids = [
        cell if type(cell) is str and cell.isascii() and cell.isalnum() else normalize_label(cell)
        for cell in np.asarray(cells, dtype=object).tolist()
    ]
    if all(label.endswith(".0") for label in ids if label):
        ids = [label and label.removesuffix(".0") for label in ids]
    return np.array(ids, dtype=object)


def _compute_id_keys(ids: Column) -> list[str]:
    """Return text ids without letter case, spaces, leading zeros or a final .0."""
    joined = "\0".join([*(label.replace("\0", "") for label in ids.tolist()), ""])
    joined = _PADDING.sub("", " ".join(joined.casefold().split())).replace(".0\0", "\0")
    return _LEADING_ZEROS.sub("", joined).split("\0")[:-1]

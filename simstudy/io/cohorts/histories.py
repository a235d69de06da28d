"""Tables with several rows a patient: changes of covariates, intervals or recurrent events."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.errors import InputError, format_list
from simstudy.io.cohorts.columns import (
    EMPTY_SPELLINGS,
    fold_text,
    is_empty,
    parse_binary,
    parse_labels,
)
from simstudy.io.cohorts.dates import contains_dates, parse_dates, parse_times
from simstudy.io.cohorts.layout import CohortLayout, format_option
from simstudy.io.cohorts.table import CohortTable
from simstudy.io.tables import match_name

_GENERIC_NAMES = ("start", "stop")
"""These can also be covariates, such as the start and stop of a treatment."""
_STATA_NAMES = ("_t0", "_t")
_INTERVAL_NAMES = (("tstart", "tstop"), _STATA_NAMES, _GENERIC_NAMES)
_EPISODE_END_NAMES = ("end", "stop", "end_time", "end_date", "stop_time", "stop_date")
FILLER_STATUSES = frozenset({"0", "no", "n", "false", "none", "censor", "censored", "alive"})
"""The values of an event column in an interval that ends without an event."""


@dataclass(frozen=True, eq=False)
class History:
    """A table whose rows each give a patient's covariates from one time on, or an event."""

    table: CohortTable
    patient_index: IntArray
    """For each row, the index of its patient; -1 if its id is empty or unknown."""
    time_names: tuple[str, ...]
    """The column with the time of a row, or those with the start and stop of an interval."""


@lru_cache(maxsize=256)
def _find_interval_names(
    columns: tuple[str, ...], start: str | None, stop: str | None
) -> tuple[str, ...]:
    pairs = [(start, stop)] * bool(start and stop) + list(_INTERVAL_NAMES)
    return next(
        ((a, b) for a, b in pairs if a and b and match_name(columns, a) and match_name(columns, b)),
        (),
    )


def find_time_names(
    table: CohortTable, patient_index: IntArray, layout: CohortLayout
) -> tuple[str, ...]:
    """Return `History.time_names` for a `time_varying` table."""
    if layout.start and not layout.stop and table.find_name(layout.start):
        return (layout.start,)
    time_name = next(filter(table.find_name, (layout.time, "time")), None)
    names = _find_interval_names(table.names, layout.start, layout.stop)
    if names == _GENERIC_NAMES and time_name and not layout.stop:
        start_codes = pd.factorize(table.get_column(names[0]))[0]
        if not _find_changes(start_codes, patient_index).any():
            return (time_name,)
    if not (names or time_name):
        raise InputError(
            f"The time_varying table has no column '{layout.time}', nor tstart and tstop. Name the "
            f"column with the time of a change as {format_option('start')} and, if its rows are "
            f"intervals, the column with their end as {format_option('stop')}."
        )
    return names or (str(time_name),)


def find_episode_names(table: CohortTable, layout: CohortLayout) -> tuple[str, ...]:
    """Return `History.time_names` for a `recurrent_events` table."""
    time_name = layout.recurrent_time or table.find_first_name((layout.time, "time")) or layout.time
    table.get_cells(time_name, "recurrent_time")
    if not (end_name := layout.recurrent_end or table.find_first_name(_EPISODE_END_NAMES)):
        return (time_name,)
    table.get_cells(end_name, "recurrent_end")
    return (time_name,) if table.find_name(time_name) == end_name else (time_name, end_name)


def find_patient_intervals(table: CohortTable, layout: CohortLayout) -> tuple[str, ...]:
    """Return the start and stop columns if the patients table consists of intervals, or ()."""
    if not (names := _find_interval_names(table.names, layout.start, layout.stop)):
        return ()
    end_names = (layout.event_time, "time", "event_time", layout.time)
    end_name = next((name for name in end_names if name and table.find_name(name)), None)
    if names[1] == layout.stop or not end_name:
        return names
    if table.get_column(layout.id, "id").dropna().duplicated().any():
        return names
    # With one row a patient and another end of follow-up, they are ordinary columns.
    end, stop = (parse_labels(table.get_column(name), ()) for name in (end_name, names[1]))
    return names if names != _GENERIC_NAMES and np.array_equal(end, stop) else ()


def _find_changes(codes: IntArray, patient_index: IntArray) -> BoolArray:
    """Return a mask of the rows whose code differs from one of their patient's; -1 is empty."""
    is_filled = (codes >= 0) & (patient_index >= 0)
    reference = np.full(patient_index.max(initial=0) + 1, -1)
    reference[patient_index[is_filled]] = codes[is_filled]
    return np.asarray(is_filled & (codes != reference[patient_index]))


def _parse_start_times(history: History, layout: CohortLayout) -> FloatArray:
    start, stop = map(history.table.get_column, history.time_names)
    if contains_dates(start):
        return parse_dates({"start": start, "stop": stop}, layout.dates)["start"]
    return parse_times(start, layout.unit)


def collapse_intervals(
    history: History, layout: CohortLayout
) -> tuple[CohortTable, CohortLayout, dict[str, IntArray]]:
    """Reduce a patients table of intervals to each patient's last row, with their first start.

    Returns
    -------
    table
        One row a patient.
    layout
        `layout` with the columns that hold the entry, the end of follow-up and the event.
    defects
        The indices of the patients who have each defect.
    """
    table, patient_index = history.table, history.patient_index
    start_name, stop_name = history.time_names
    start_times = _parse_start_times(history, layout)
    order = np.lexsort((start_times, patient_index))[np.count_nonzero(patient_index < 0) :]
    offsets = np.flatnonzero(np.diff(patient_index[order], prepend=-1, append=-1))
    first_rows, last_rows = order[offsets[:-1]], order[offsets[1:] - 1]

    defaults = {"event_time": stop_name}
    if start_times[first_rows].any() and not table.find_name("entry"):
        defaults["entry"] = start_name
    if history.time_names == _STATA_NAMES and table.find_name("_d") and not layout.censored:
        defaults["event"] = "_d"  # the original event column ignores stset's exit()
    given = layout.model_dump(exclude_unset=True, exclude_none=True)
    layout = layout.model_copy(update={k: v for k, v in defaults.items() if k not in given})

    source_rows = {table.find_name(start_name): first_rows}
    defects = {}
    constant_names = (
        *(layout.event_time, layout.entry or "entry", layout.origin, layout.entry_age),
        *(layout.dropout_time or "dropout_time", layout.dropout_event),
        *(["dropout"] if layout.dropout_time or table.find_name("dropout_time") else []),
    )
    labels = dict.fromkeys(table.find_name(name) for name in constant_names if name)
    for label in labels:
        if label and label not in map(table.find_name, history.time_names):
            codes = pd.factorize(table.get_column(label))[0]
            defect = f"'{label}' must have one value a patient, but changes"
            defects[defect] = patient_index[_find_changes(codes, patient_index)]
            filled_rows = order[codes[order] >= 0]
            source_rows[label] = last_rows.copy()
            source_rows[label][patient_index[filled_rows]] = filled_rows
    if table.find_name(layout.event):
        is_early = _find_early_events(table.get_column(layout.event), history, last_rows, layout)
        names = format_list(history.time_names)
        defect = f"'{layout.event}' has an event before the last ({names}] interval"
        defects[defect] = patient_index[is_early]
    return table.select_rows(last_rows, source_rows), layout, defects


def _find_early_events(
    column: pd.Series[Any], history: History, last_rows: IntArray, layout: CohortLayout
) -> BoolArray:
    """Return a mask of the rows, other than `last_rows`, that end in an event."""
    labels = parse_labels(column, EMPTY_SPELLINGS)
    codes, distinct = pd.factorize(labels)
    is_early = ~is_empty(labels) & (history.patient_index >= 0)
    is_early[last_rows] = False
    if not _find_changes(codes, history.patient_index).any():  # the outcome is on every row
        return np.zeros_like(is_early)
    if not layout.censored and (values := parse_binary(column, EMPTY_SPELLINGS)) is not None:
        return np.asarray(is_early & (values == 1))
    non_events = FILLER_STATUSES.union(map(fold_text, layout.censored))
    is_event = np.array([fold_text(label) not in non_events for label in distinct])
    return np.asarray(is_early & is_event[codes])

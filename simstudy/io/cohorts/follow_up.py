"""Visit times, entry, dropout and the end of follow-up, converted to one time scale."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray
from simstudy.core.errors import InputError
from simstudy.io.cohorts.dates import DAYS_PER_UNIT, contains_dates, parse_dates, parse_times
from simstudy.io.cohorts.histories import History
from simstudy.io.cohorts.layout import FIRST_VISIT, NO_ENTRY, format_option
from simstudy.io.cohorts.missing_codes import ValueKind
from simstudy.io.cohorts.records import Records
from simstudy.io.tables import TableColumn, convert_to_series, parse_numbers

_RELATIVE_TOLERANCE = 1e-12
"""Covers the rounding error of adding an age to, or subtracting an origin from, two equal times."""
TABLE_TOLERANCE = 2e-7
"""Covers the relative rounding error of a time that one table stores in single precision."""
_MIN_SERIAL_DATE = 10_000
"""A spreadsheet's serial number of a day in 1927."""
_KEYWORDS = {"entry": (FIRST_VISIT, NO_ENTRY), "origin": (FIRST_VISIT,)}
"""The values of an option that need not name a column."""


@dataclass(frozen=True)
class FollowUp:
    """`visit_time` has a value for each row of the visits table; the others, for each patient."""

    visit_time: FloatArray
    first_visit: FloatArray
    last_visit: FloatArray
    """Of the visits with a marker; NaN for a patient who has none."""
    is_sorted: bool
    """Whether those visits are in order of patient and time, without ties."""
    end: FloatArray
    entry: FloatArray | None
    dropout_time: FloatArray | None
    """NaN where the table's cell is empty."""
    end_name: str | None
    """The column that `end` comes from, or None if follow-up ends at the last visit."""
    is_from_dates: bool
    history_times: Mapping[History, list[FloatArray]]
    """The columns that `History.time_names` names."""


def is_later(time: FloatArray, reference: FloatArray) -> BoolArray:
    """Return whether `time` exceeds `reference` by more than rounding error between tables."""
    with np.errstate(invalid="ignore"):  # an open-ended interval stops at infinity
        return np.asarray(time - reference > TABLE_TOLERANCE * np.abs(reference))


def find_end_column(records: Records) -> str | None:
    """Return the column with the end of follow-up, if it is named or has a default name."""
    defaults = ("event_time",) if records.is_long else ("time", "event_time", records.layout.time)
    return records.layout.event_time or next(filter(records.patients.find_name, defaults), None)


def read_follow_up(records: Records, is_measured: BoolArray, has_end: bool) -> FollowUp | None:
    """Read the time columns onto one scale. Return None if they have a defect."""
    layout = records.layout
    defect_count = len(records.defects.messages)
    columns = _get_time_columns(records, has_end)
    history_keys = {
        history: [f"{history.table.title}.{name}" for name in history.time_names]
        for history in records.timed_histories
    }
    for history, keys in history_keys.items():
        columns.update(zip(keys, map(history.table.get_cells, history.time_names), strict=True))
    times, is_from_dates = _parse_times(records, columns)
    history_times = {
        history: [times.pop(key) for key in keys if key in times]
        for history, keys in history_keys.items()
    }
    kind: ValueKind = "date" if is_from_dates else "time"
    for key in times:
        name, is_used = columns[key].name, is_measured if key == "time" else None
        if key != "time":
            times[key] = records.get_patient_values(times[key], name)
        if key == "dropout_time":
            records.check_codes(times[key], name, kind=kind)
        else:
            records.check_numbers(times[key], name, is_used, kind)
    entry_age = None
    if layout.entry_age:
        ages = parse_numbers(records.patients.get_column(layout.entry_age, "entry_age"))
        entry_age = records.get_patient_values(ages, layout.entry_age)
        records.check_numbers(entry_age, layout.entry_age)
    visit_time = times.pop("time")
    for key in ("origin", "entry"):
        if getattr(layout, key) == FIRST_VISIT and key not in times:
            times[key] = summarize_visits(records, visit_time, is_measured)[0]
            records.check_patients(np.isnan(times[key]), f"{key}='{FIRST_VISIT}' finds no visit")
    if len(records.defects.messages) > defect_count:
        return None

    for history, history_columns in history_times.items():
        if history is records.recurrent_events:
            _check_episode_codes(records, history, history_columns, kind)
        else:
            _check_start_codes(records, history, history_columns[0], times, kind)

    if "origin" in times:
        origin, scale = times.pop("origin"), DAYS_PER_UNIT[layout.unit] if is_from_dates else 1.0
        visit_time = (visit_time - origin[records.patient_index]) / scale
        times = {key: (values - origin) / scale for key, values in times.items()}
        for history, values in history_times.items():
            history_times[history] = [(x - origin[history.patient_index]) / scale for x in values]
        unit = f" in {layout.unit}" * is_from_dates
        records.notes.append(f"Time is counted{unit} from '{layout.origin}'.")
    if "entry" in times and "entry" not in columns:  # the first visit may be a screening visit
        times["entry"] = np.maximum(times["entry"], 0.0)
    if entry_age is not None:
        visit_time = visit_time + entry_age[records.patient_index]
        times = {"entry": entry_age} | {key: values + entry_age for key, values in times.items()}
        for history, values in history_times.items():
            history_times[history] = [x + entry_age[history.patient_index] for x in values]
        records.notes.append(f"The time scale is age: '{layout.entry_age}' is added to every time.")
    first, last, is_sorted = summarize_visits(records, visit_time, is_measured)
    if not has_end:
        times["event_time"] = np.fmax(last, times.get("entry", 0.0))
        if events := records.recurrent_events:  # a patient is alive at each of their events
            is_known = events.patient_index >= 0
            event_times = history_times[events][0][is_known]
            np.fmax.at(times["event_time"], events.patient_index[is_known], event_times)

    entry = times.get("entry")
    if entry is not None and entry.any():
        records.notes.append("Entry is delayed: patients are at risk from their entry time on.")
    else:
        entry = None
    end_name = str(columns["event_time"].name) if has_end else None
    end, dropout_time = times["event_time"], times.get("dropout_time")
    return FollowUp(
        visit_time,
        first,
        last,
        is_sorted,
        end,
        entry,
        dropout_time,
        end_name,
        is_from_dates,
        history_times,
    )


def _check_start_codes(
    records: Records,
    history: History,
    start: FloatArray,
    patient_times: Mapping[str, FloatArray],
    kind: ValueKind,
) -> None:
    """Report missing-value codes among the `start` times that are not after follow-up."""
    is_relevant = history.patient_index >= 0
    if "event_time" in patient_times:
        is_relevant &= start <= patient_times["event_time"][history.patient_index]
    records.check_codes(
        start[is_relevant],
        history.time_names[0],
        kind=kind,
        patient_index=history.patient_index[is_relevant],
    )


def _check_episode_codes(
    records: Records, events: History, columns: list[FloatArray], kind: ValueKind
) -> None:
    """Report missing-value codes and infinite values among the times of recurrent events."""
    is_known = events.patient_index >= 0
    patient_index = events.patient_index[is_known]
    for name, time in zip(events.time_names, columns, strict=True):
        records.check_codes(time[is_known], name, kind=kind, patient_index=patient_index)
        if len(patients := patient_index[np.isinf(time[is_known])]):
            raise InputError(
                f"The recurrent_events table has an infinite '{name}' for "
                f"{records.format_patients(patients)}. Correct or remove those rows."
            )


def summarize_visits(
    records: Records, time: FloatArray, is_measured: BoolArray
) -> tuple[FloatArray, FloatArray, bool]:
    """Return `FollowUp.first_visit`, `FollowUp.last_visit` and `FollowUp.is_sorted`."""
    patient_index = records.patient_index
    if np.count_nonzero(is_measured) < len(time):
        patient_index, time = patient_index[is_measured], time[is_measured]
    is_boundary = np.empty(len(time) + 1, bool)
    is_boundary[0] = is_boundary[-1] = True
    is_new_patient = np.not_equal(patient_index[1:], patient_index[:-1], out=is_boundary[1:-1])
    offsets = is_boundary.nonzero()[0]
    first_rows = offsets[:-1]
    visited = patient_index[first_rows]
    is_in_order = (time[1:] > time[:-1]) | is_new_patient
    is_sorted = bool(
        np.count_nonzero(is_in_order) == len(is_in_order)
        and not np.count_nonzero(visited[1:] < visited[:-1])
    )
    if is_sorted and len(visited) == len(records.ids):
        return time[first_rows], time[offsets[1:] - 1], True
    first, last = np.full((2, len(records.ids)), np.nan)
    if is_sorted:
        first[visited], last[visited] = time[first_rows], time[offsets[1:] - 1]
    else:
        np.fmin.at(first, patient_index, time)
        np.fmax.at(last, patient_index, time)
    return first, last, is_sorted


def _get_time_columns(records: Records, has_end: bool) -> dict[str, TableColumn]:
    layout = records.layout
    patients = records.patients
    names = {"entry": layout.entry or patients.find_name("entry"), "origin": layout.origin}
    if has_end:
        end_name = find_end_column(records)
        if records.is_long and not end_name:
            raise InputError(
                "Give the patients table too. Or, if this one table holds everything, name its "
                f"column with the end of follow-up as {format_option('event_time')}."
            )
        dropout_name = layout.dropout_time or patients.find_name("dropout_time")
        names = {"event_time": end_name or "time", **names, "dropout_time": dropout_name}
    columns = {"time": records.visits.get_cells(layout.time, "time")}
    for key, name in names.items():
        if name and (name not in _KEYWORDS.get(key, ()) or patients.find_name(name)):
            columns[key] = patients.get_cells(name, key)
    return columns


def _parse_times(
    records: Records, columns: dict[str, TableColumn]
) -> tuple[dict[str, FloatArray], bool]:
    """Return the columns that can be parsed, as numbers or days, and whether they are dates."""
    layout = records.layout
    dated = {key: column for key, column in columns.items() if contains_dates(column)}
    if not dated:
        times = {}
        for key, column in columns.items():
            with records.defects.collect_errors():
                times[key] = parse_times(column, layout.unit)
        if "time" not in times:
            raise InputError(records.defects.messages[-1])
        if layout.origin and np.fmin.reduce(times["time"], initial=np.nan) > _MIN_SERIAL_DATE:
            raise InputError(
                f"'{columns['time'].name}' seems to hold a spreadsheet's serial numbers. "
                "Format the cells as dates, and save the file again."
            )
        return times, False
    dated_name = next(iter(dated.values())).name
    series = {key: convert_to_series(column) for key, column in columns.items()}
    filled = {key: column for key, column in series.items() if column.notna().any()}
    for key, column in filled.items():
        if column.dtype.kind in "fium" and key not in dated:
            raise InputError(
                f"'{dated_name}' holds dates but '{column.name}' holds numbers (in the "
                f"{_get_table_title(records, next(iter(dated)))} table and the "
                f"{_get_table_title(records, key)} table). Make all the times dates, or all "
                "numbers. A column called entry is one of them, unless you give "
                f"{format_option('entry', NO_ENTRY)}."
            )
    if not layout.origin:
        raise InputError(
            f"'{dated_name}' holds dates. Name the column with the date of time 0, such as "
            f"enrolment or birth, as {format_option('origin')}, or give origin='{FIRST_VISIT}'."
        )
    if layout.entry_age and layout.unit != "years":
        raise InputError("With entry_age, unit must be 'years'.")
    empty = {key: np.full(len(column), np.nan) for key, column in series.items()}
    return empty | parse_dates(filled, layout.dates), True


def _get_table_title(records: Records, key: str) -> str:
    """Return the title of the table that has the time column `key`."""
    title, is_history, _ = key.partition(".")
    return title if is_history else "visits" if key == "time" else records.patients.title


def check_time_order(records: Records, follow_up: FollowUp, is_time_centred: bool) -> None:
    """Report patients without 0 <= entry <= dropout <= end. Centred time has no lower bound."""
    entry, end, dropout_time = follow_up.entry, follow_up.end, follow_up.dropout_time
    if entry is not None and not is_time_centred:
        records.check_patients(entry < 0, "Entry is before time 0, where the hazard starts,")
    start = entry if entry is not None else -np.inf if is_time_centred else 0.0
    records.check_patients(end < start, "Follow-up ends before it starts")
    if dropout_time is not None:
        is_outside = (dropout_time < start) | (dropout_time > end)
        records.check_patients(is_outside, "Dropout is outside follow-up")


def select_visits(
    records: Records, follow_up: FollowUp, is_measured: BoolArray
) -> tuple[FollowUp, BoolArray]:
    """Return the times and a mask of the visits to use: those up to the end of follow-up.

    A visit that is past the end by no more than rounding error is moved onto it.
    """
    time, dropout_time = follow_up.visit_time, follow_up.dropout_time
    stop = follow_up.end if dropout_time is None else np.fmin(dropout_time, follow_up.end)
    if not np.count_nonzero(follow_up.last_visit > stop):
        return follow_up, is_measured
    stop = stop.take(records.patient_index)
    is_late = (time > stop + _RELATIVE_TOLERANCE * np.abs(stop)) & is_measured
    if is_late.any() and records.layout.trim:
        records.notes.append(
            "Visits left out because they are after the event, censoring or dropout: "
            f"{is_late.sum():,}."
        )
    elif is_late.any():
        records.defects.add(
            "There are visits after the event, censoring or dropout for "
            f"{records.format_patients(records.patient_index[is_late])}. Check that all times "
            f"have one unit and origin, or exclude such visits with {format_option('trim', True)}."
        )
    follow_up = replace(follow_up, visit_time=np.minimum(time, stop), is_sorted=False)
    return follow_up, is_measured & ~is_late

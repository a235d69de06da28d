"""The event status, cause and dropout of each patient. Ambiguous codes are refused."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from simstudy.core.arrays import BoolArray, Column, FloatArray, IntArray
from simstudy.core.errors import InputError, format_list
from simstudy.io.cohorts.columns import (
    EMPTY_SPELLINGS,
    check_level_spellings,
    fold_text,
    is_empty,
    parse_binary,
    parse_labels,
)
from simstudy.io.cohorts.follow_up import FollowUp
from simstudy.io.cohorts.layout import format_option
from simstudy.io.cohorts.records import Records
from simstudy.io.tables import TableColumn

_MAX_CAUSES = 10
_EMPTY_STATUSES = EMPTY_SPELLINGS | {"none", "unknown", "unk", "missing", "not known", "nk"}
_CENSORING_LABEL = re.compile(r"alive|living|censor.*|lost.*|ltfu|withdr[ae]w.*|no( event)?")


def read_status(records: Records, is_subset: bool) -> tuple[IntArray, tuple[str, ...]]:
    """Return the status (0 if censored, k for the kth cause) and the causes' names.

    With `is_subset`, a `censored` code need not occur in the table.
    """
    layout = records.layout
    column = records.patients.get_cells(layout.event, "event")
    cause: Column | None = None
    if layout.censored:
        empty_spellings = _EMPTY_STATUSES - set(map(fold_text, layout.censored))
        cause = records.get_patient_values(parse_labels(column, empty_spellings), column.name)
        records.check_filled(cause, column.name)
        has_event = _find_events(records, cause, str(column.name), is_subset)
    else:
        remedy = f"Name the codes that mean no event, as {format_option('censored')}."
        has_event = _read_indicator(records, column, remedy)
    if layout.cause:
        cause = _read_causes(records, layout.cause, has_event)
    elif cause is None and records.patients.find_name("cause"):
        with suppress(InputError):  # without the option, the column can have another meaning
            cause = _read_causes(records, "cause", has_event)
    if cause is None:
        return has_event.astype(np.int64), ("event",)
    codes, names = pd.factorize(cause[has_event], sort=True)
    status = np.zeros(len(has_event), np.int64)
    status[has_event] = codes + 1
    return status, tuple(names) if len(names) > 1 else ("event",)


def _read_indicator(records: Records, column: TableColumn, remedy: str) -> BoolArray:
    values = parse_binary(column, _EMPTY_STATUSES)
    if values is None:
        codes = sorted(set(parse_labels(column, _EMPTY_STATUSES)) - {None})
        raise InputError(
            f"The column '{column.name}' holds {format_list(codes)}, and not just 0 and 1, or no "
            f"and yes. {remedy}"
        )
    values = records.get_patient_values(values, column.name)
    records.check_filled(values, column.name)
    return np.asarray(values == 1)


def _find_events(records: Records, labels: Column, name: str, is_subset: bool) -> BoolArray:
    """Return a mask of the `labels` that are filled and not in `layout.censored`."""
    layout = records.layout
    counts = pd.Series(labels).value_counts().sort_index()
    present = [str(label) for label in counts.index]
    absent = [code for code in layout.censored if fold_text(code) not in map(fold_text, present)]
    if absent and not is_subset:
        raise InputError(
            f"censored names {format_list(absent)}, but the column '{name}' holds "
            f"{format_list(present)}."
        )
    censored = set(map(fold_text, layout.censored))
    events = [label for label in present if fold_text(label) not in censored]
    _check_cause_names(events, name)
    ambiguous = [label for label in events if _CENSORING_LABEL.fullmatch(fold_text(label))]
    if ambiguous and not (layout.cause and records.patients.find_name(layout.cause) == name):
        raise InputError(
            f"The column '{name}' holds {format_list(map(repr, ambiguous))} for "
            f"{records.format_patients(np.isin(labels, ambiguous))}, which would count as an "
            f"event. Add it to {format_option('censored')} or, if it is a cause, give "
            f"{format_option('cause', name)}."
        )
    has_event = np.isin(labels, events)
    if all(label.removeprefix("-").isdecimal() for label in events):
        records.check_codes(np.where(has_event, labels, 0).astype(float), name)
    summary = format_list(f"{label} ({counts[label]:,})" for label in events) or "none"
    records.notes.append(f"The events in '{name}' are: {summary}.")
    return has_event


def _read_causes(records: Records, name: str, has_event: BoolArray) -> Column:
    labels = parse_labels(records.patients.get_column(name, "cause"), EMPTY_SPELLINGS)
    cause = records.get_patient_values(labels, name)
    if (lacks_cause := has_event & is_empty(cause)).any():
        raise InputError(
            f"The column '{name}' is empty for {records.format_patients(lacks_cause)}, who had an "
            "event. Give each event a cause, such as other."
        )
    names = sorted(set(cause[has_event]))
    _check_cause_names(names, name)
    if (is_contradicted := np.isin(cause, names) & ~has_event).any():
        raise InputError(
            f"'{name}' gives a cause for {records.format_patients(is_contradicted)}, who had no "
            f"event. Correct that, or read the events from it alone with "
            f"{format_option('event', name)} and censored."
        )
    return cause


def _check_cause_names(names: list[str], column_name: str) -> None:
    if len(names) > _MAX_CAUSES:
        raise InputError(
            f"The column '{column_name}' has {len(names):,} causes, past the limit of "
            f"{_MAX_CAUSES}: {format_list(names)}. Group them."
        )
    check_level_spellings(names, column_name)


def read_dropout(
    records: Records, follow_up: FollowUp, status: IntArray
) -> tuple[FloatArray | None, BoolArray | None]:
    """Return the end of each patient's longitudinal follow-up, and whether it is a dropout."""
    time, end = follow_up.dropout_time, follow_up.end
    name = records.layout.dropout_event or (
        time is not None and records.patients.find_name("dropout")
    )
    if name:
        column = records.patients.get_column(name, "dropout_event")
        dropout = _read_indicator(records, column, "Recode it.")
        if time is None:
            time, needs_time = end, dropout & (status > 0)
        else:
            needs_time = dropout & is_empty(time)
        if needs_time.any():
            raise InputError(
                f"When did {records.format_patients(needs_time)} drop out? Give the time of "
                f"dropout in a column, named by {format_option('dropout_time')}."
            )
    elif time is None:
        return None, None
    else:
        dropout = ~is_empty(time) if is_empty(time).any() else time < end
    time = np.fmin(time, end)
    return time, censor_events_at_entry(records, dropout, time, follow_up, "Dropouts")


def censor_events_at_entry(
    records: Records, status: Column, time: FloatArray, follow_up: FollowUp, subject: str
) -> Column:
    """Return `status` without the events whose risk interval (entry, time] is empty."""
    is_at_entry = time == (0.0 if follow_up.entry is None else follow_up.entry)
    if count := np.count_nonzero(status[is_at_entry]):
        records.notes.append(
            f"{subject} left out because they come at the very start of follow-up: {count:,}. "
            "To count them, give them a short time at risk, such as half a day."
        )
        return np.asarray(status * ~is_at_entry)
    return status

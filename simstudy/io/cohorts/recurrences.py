"""Validating the table of recurrent events, such as exacerbations."""

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.cohort import Recurrences
from simstudy.core.errors import format_list
from simstudy.io.cells import factorize_labels
from simstudy.io.cohorts.columns import fold_text
from simstudy.io.cohorts.follow_up import FollowUp, is_later
from simstudy.io.cohorts.histories import FILLER_STATUSES, History
from simstudy.io.cohorts.layout import format_option
from simstudy.io.cohorts.records import Records
from simstudy.io.cohorts.time_scale import check_recurrence_times

_OTHER_STATUSES = FILLER_STATUSES | {"dead", "death", "died"}
"""The values of a status column in a row that is no recurrent event."""


def read_recurrences(
    records: Records, history: History, follow_up: FollowUp, is_subset: bool
) -> Recurrences:
    """Return the events within follow-up, and report the table's defects to `records`.

    With `is_subset`, the check of the time scale, which needs a whole cohort, is skipped.
    """
    _check_status_column(records, history)
    time, *ends = follow_up.history_times[history]
    rows = _select_dated_rows(records, history, time)
    rows = rows[np.lexsort((time[rows], history.patient_index[rows]))]
    patient_index, time = history.patient_index[rows], time[rows]
    end = _complete_ends(records, history, follow_up, rows, time) if ends else time
    if follow_up.end_name and not is_subset:
        check_recurrence_times(records, follow_up, history.time_names[0], patient_index, time)
    _check_episodes(records, patient_index, time, end)

    is_kept = _select_within_follow_up(records, follow_up, patient_index, time, end)
    patient_index, time, end = patient_index[is_kept], time[is_kept], end[is_kept]
    is_instant = end == time
    time = np.minimum(time, follow_up.end[patient_index])  # removes rounding error
    return Recurrences(patient_index, time, np.where(is_instant, time, end))


def _report_defect(records: Records, patient_index: IntArray, defect: str, remedy: str) -> None:
    if len(patient_index):
        patients = records.format_patients(patient_index)
        records.defects.add(f"The recurrent_events table has {defect} for {patients}. {remedy}")


def _check_status_column(records: Records, history: History) -> None:
    """Report a table in counting-process form, whose censoring rows would count as events."""
    table, patient_index = history.table, history.patient_index
    for name in filter(None, dict.fromkeys(map(table.find_name, (records.layout.event, "status")))):
        codes, labels = factorize_labels(table.get_column(name))
        is_other = np.array([fold_text(label) in _OTHER_STATUSES for label in labels])
        _report_defect(
            records,
            patient_index[is_other[codes] & (patient_index >= 0)],
            f"rows whose '{name}' is {format_list(np.array(labels)[is_other])}",
            "Each row counts as a recurrent event, so remove those rows or, if they are such "
            "events, that column.",
        )


def _select_dated_rows(records: Records, history: History, time: FloatArray) -> IntArray:
    """Return the rows with a known id and a time. A row with only an id is no event."""
    is_known = history.patient_index >= 0
    undated = np.flatnonzero(is_known & np.isnan(time))
    if len(undated):
        is_id_only = history.table.frame.iloc[undated].notna().sum(axis="columns").to_numpy() == 1
        is_only_row = (
            np.bincount(history.patient_index[is_known])[history.patient_index[undated]] == 1
        )
        _report_defect(
            records,
            history.patient_index[undated[~(is_id_only & is_only_row)]],
            f"an empty '{history.time_names[0]}'",
            "Correct or remove those rows.",
        )
        records.notes.append(
            f"Rows of recurrent_events with only an id, read as no event: {len(undated):,}."
        )
    return np.flatnonzero(is_known & ~np.isnan(time))


def _complete_ends(
    records: Records, history: History, follow_up: FollowUp, rows: IntArray, time: FloatArray
) -> FloatArray:
    """Return the end of the episode in each of `rows`, which is its `time` if the cell is empty."""
    time_name, end_name = history.time_names
    patient_index = history.patient_index[rows]
    end = follow_up.history_times[history][1][rows]
    _report_defect(
        records,
        patient_index[is_later(time, end)],
        f"an '{end_name}' before its '{time_name}'",
        "Give the time at which the episode ends, and not its duration.",
    )
    if empty_count := np.count_nonzero(np.isnan(end)):
        records.notes.append(
            f"Recurrent events with an empty '{end_name}', read as having no duration: "
            f"{empty_count:,}."
        )
    return np.fmax(time, end)


def _check_episodes(
    records: Records, patient_index: IntArray, time: FloatArray, end: FloatArray
) -> None:
    """Report each of the sorted events that is not after the end of its predecessor."""
    is_same_patient = patient_index[1:] == patient_index[:-1]
    is_duplicate = is_same_patient & (time[1:] == time[:-1])
    is_overlap = is_same_patient & (time[1:] <= end[:-1]) & ~is_duplicate
    _report_defect(
        records,
        patient_index[1:][is_duplicate],
        "duplicate events, with one id and time,",
        "Keep one row for each event.",
    )
    _report_defect(
        records,
        patient_index[1:][is_overlap],
        "overlapping episodes",
        "An event must come after the end of the previous episode. Merge them into one row.",
    )


def _select_within_follow_up(
    records: Records,
    follow_up: FollowUp,
    patient_index: IntArray,
    time: FloatArray,
    end: FloatArray,
) -> BoolArray:
    """Return a mask of the events in (entry, end of follow-up], and report the others."""
    entry = np.zeros(len(time)) if follow_up.entry is None else follow_up.entry[patient_index]
    is_early = is_later(entry, time)
    is_late = is_later(time, follow_up.end[patient_index])
    is_at_entry = ~is_early & ~is_later(time, entry)
    _report_defect(
        records,
        patient_index[(is_early | is_at_entry) & is_later(end, entry)],
        "an episode that is under way at entry",
        "Such a patient is not at risk until it ends. Remove the row, and give that time as their "
        f"{format_option('entry')}.",
    )
    if count := np.count_nonzero(is_at_entry):
        records.notes.append(
            "Recurrent events left out because they come at the very start of follow-up: "
            f"{count:,}."
        )
    for position, is_outside in (("before its start", is_early), ("after its end", is_late)):
        if not records.layout.trim:
            _report_defect(
                records,
                patient_index[is_outside],
                f"events outside follow-up, {position},",
                "Check that all times have one unit and origin, or exclude such events with "
                f"{format_option('trim', True)}.",
            )
        elif count := np.count_nonzero(is_outside):
            records.notes.append(
                f"Recurrent events left out because they are outside follow-up, {position}: "
                f"{count:,}."
            )
    return ~(is_early | is_at_entry | is_late)

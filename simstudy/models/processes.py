"""The counting processes that can have a hazard, and each patient's history in them."""

from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort, Recurrences
from simstudy.core.errors import InputError
from simstudy.core.step_function import StepFunction

COMPOSITE = "event"
"""The one terminal process when causes are pooled. Parameter names leave it out."""
RECURRENT, DROPOUT, VISITS = "recurrent", "dropout", "visits"


class EventHistory(NamedTuple):
    """Patients are at risk on (start, end], so no event counts at the instant of entry.

    The recurrent process is also not at risk until the times of `build_renewal_path`.
    """

    start: FloatArray
    end: FloatArray
    event_patient: IntArray
    event_time: FloatArray


def get_event_history(process: str, cohort: Cohort) -> EventHistory:
    """Extract the times at risk and the events of `process`, which may be a cause's name."""
    start = np.zeros(len(cohort)) if cohort.entry is None else cohort.entry
    end = cohort.time
    if process in (DROPOUT, VISITS) and cohort.dropout_time is not None:
        end = np.maximum(cohort.dropout_time, start)
    if process == VISITS:
        counted = cohort.visit_time > start[cohort.visit_patient]
        return EventHistory(start, end, cohort.visit_patient[counted], cohort.visit_time[counted])
    if process == RECURRENT:
        events = _get_recurrences(cohort)
        patient_index, time = events.patient_index, events.time
        counted = (time > start[patient_index]) & (time <= end[patient_index])
        return EventHistory(start, end, patient_index[counted], time[counted])
    if process == DROPOUT:
        if cohort.dropout is None:
            raise InputError(
                "Modelling dropout needs the patients' columns `dropout` (0 or 1) and "
                "`dropout_time`."
            )
        has_event = cohort.dropout
    elif process == COMPOSITE:
        has_event = cohort.status > 0
    else:
        code = cohort.causes.index(process) + 1 if process in cohort.causes else -1
        has_event = cohort.status == code
    patient_index = np.flatnonzero(has_event & (end > start))
    return EventHistory(start, end, patient_index, end[patient_index])


def build_renewal_path(cohort: Cohort) -> StepFunction:
    """Return the end of the latest episode that began before a time, or else the time of entry.

    A patient is at risk of a recurrent event after that renewal, and gap time counts from it.
    """
    events = _get_recurrences(cohort)
    first_rows = np.searchsorted(events.patient_index, np.arange(len(cohort)))
    return StepFunction(
        np.insert(events.patient_index, first_rows, np.arange(len(cohort))),
        np.insert(events.time, first_rows, -np.finfo(float).max),
        np.insert(events.end, first_rows, cohort.entry_times),
        is_left_continuous=True,
    )


def _get_recurrences(cohort: Cohort) -> Recurrences:
    if cohort.recurrences is None:
        raise InputError(
            "A model of recurrent events needs the table `recurrent_events` (--recurrent-events), "
            "with the columns id and time. It is empty if no patient has had one."
        )
    return cohort.recurrences

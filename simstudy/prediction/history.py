"""Patients' histories, truncated at a landmark time."""

from dataclasses import replace

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort, Recurrences
from simstudy.core.errors import InputError, format_list
from simstudy.formula.functions import get_column
from simstudy.io.cells import normalize_label
from simstudy.prediction.future import ROUNDING_FACTOR, hold_covariates
from simstudy.prediction.training import FittedModel

Now = float | str | None
"""A time, a column of the patients that holds one, or None for the last visit or event."""


def find_patient_index(cohort: Cohort, patient: object) -> int:
    """Return the index of the id `patient`, which may be given as text or as a number."""
    ids = [normalize_label(label) for label in cohort.ids.tolist()]
    if patient is None and len(ids) == 1:
        return 0
    if normalize_label(patient) not in ids:
        raise InputError(
            f"Give one of the patients' ids as patient= (--patient): {format_list(ids)}."
        )
    return ids.index(normalize_label(patient))


def get_prediction_times(cohort: Cohort, now: Now) -> FloatArray:
    """Return each patient's landmark time: `now`, or else their entry or their latest record."""
    if now is None:
        latest = cohort.entry_times.copy()
        np.maximum.at(latest, cohort.visit_patient, cohort.visit_time)
        if cohort.recurrences:
            np.maximum.at(latest, cohort.recurrences.patient_index, cohort.recurrences.time)
        return latest
    if isinstance(now, str) and now in {*cohort.measurements, *cohort.covariate_paths}:
        raise InputError(f"now='{now}' must name a column with one value per patient.")
    values = np.asarray(get_column(cohort.covariates, now) if isinstance(now, str) else now)
    if values.dtype.kind not in "fiu" or values.shape not in ((), (len(cohort),)):
        raise InputError("now must be a time, or the name of a column of times.")
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InputError("now must be finite and not negative.")
    return np.broadcast_to(values, len(cohort)).astype(float)


def build_histories(model: FittedModel, cohort: Cohort, now: Now) -> Cohort:
    """Select the patients at risk at their landmark time, and truncate their follow-up there."""
    landmarks = get_prediction_times(cohort, now)
    has_entered = cohort.entry is None or cohort.entry <= landmarks
    is_at_risk = has_entered & ((cohort.status == 0) | (cohort.time > landmarks))
    if not is_at_risk.any():
        raise InputError(
            f"No patient is at risk at `now`: every patient (id {format_list(cohort.ids)}) had an "
            "event by then, or entered later. Give another value of `now`."
        )
    indices = np.flatnonzero(is_at_risk)
    return truncate_history(model, cohort.select_patients(indices), landmarks[indices])


def truncate_history(model: FittedModel, cohort: Cohort, now: float | FloatArray) -> Cohort:
    """Return only what is known at each patient's `now`, and the cohort's planned covariates."""
    history = truncate_follow_up(cohort, now)
    return hold_covariates(model, history, history.time)


def truncate_follow_up(cohort: Cohort, now: float | FloatArray) -> Cohort:
    """Discard the visits and events after each patient's `now`, and censor every patient there."""
    now = np.full(len(cohort), now, dtype=float)
    observation_end = cohort.time if cohort.dropout_time is None else cohort.dropout_time
    has_dropped_out = np.zeros(len(cohort), bool) if cohort.dropout is None else cohort.dropout
    if events := cohort.recurrences:
        landmarks = now[events.patient_index]
        is_past = events.time <= landmarks * ROUNDING_FACTOR
        time = np.minimum(events.time, landmarks)
        events = Recurrences(events.patient_index[is_past], time[is_past], events.end[is_past])
    return replace(
        cohort.select_visits(cohort.visit_time <= now[cohort.visit_patient] * ROUNDING_FACTOR),
        time=now,
        recurrences=events,
        status=np.zeros(len(cohort), np.int64),
        dropout_time=np.minimum(observation_end, now),
        dropout=has_dropped_out & (observation_end <= now),
    )

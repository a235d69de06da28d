"""Simulation of recurrent events, each by inverting the cumulative hazard since the last."""

from collections.abc import Callable

import numpy as np

from simstudy.core import limits
from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Recurrences
from simstudy.core.errors import InputError
from simstudy.simulation.hazard import HazardProcess
from simstudy.simulation.patients import PatientSample
from simstudy.simulation.scenario import RecurrentSpec

type _Inverse = Callable[[IntArray, FloatArray, FloatArray], FloatArray]
"""Maps patient indices, the times at which they become at risk and cumulative hazards since then
to the times at which those are reached."""

_MAX_EVENTS_PER_PATIENT = 10_000
_REMEDY = "Lower baseline.recurrent.rate, sd.frailty or the associations under assoc.recurrent."


def draw_recurrences(
    spec: RecurrentSpec,
    process: HazardProcess,
    patients: PatientSample,
    end: FloatArray,
    rng: np.random.Generator,
) -> Recurrences:
    """Draw the events between entry and `end`. No patient is in an episode at entry."""
    bind_inverse = _bind_gap_inverse if spec.time_scale == "gap" else _bind_calendar_inverse
    invert = bind_inverse(process, patients, end)
    patient, start = patients.indices, patients.entry
    rounds, event_count = [], 0
    for _ in range(_MAX_EVENTS_PER_PATIENT):
        time = invert(patient, start, rng.standard_exponential(len(patient)))
        time = np.maximum(time, np.nextafter(start, np.inf))
        has_event = time <= end[patient]
        patient, time = patient[has_event], time[has_event]
        episode_end = time + _draw_durations(spec, patients, patient, rng)
        rounds.append((patient, time, episode_end))
        event_count += len(patient)
        limits.check_limit(limits.MAX_VISITS, event_count, "recurrent events", _REMEDY)
        is_at_risk = episode_end < end[patient]
        patient, start = patient[is_at_risk], episode_end[is_at_risk]
        if not len(patient):
            break
    else:
        raise InputError(
            f"A patient has over {_MAX_EVENTS_PER_PATIENT:,} recurrent events. {_REMEDY}"
        )
    patient, time, episode_end = map(np.concatenate, zip(*rounds, strict=True))
    order = np.argsort(patient, kind="stable")
    return Recurrences(patient[order], time[order], episode_end[order])


def _bind_calendar_inverse(
    process: HazardProcess, patients: PatientSample, end: FloatArray
) -> _Inverse:
    cumulative = process.integrate_hazard(patients, patients.entry, end)

    def invert(patient: IntArray, start: FloatArray, target: FloatArray) -> FloatArray:
        return cumulative.invert(patient, cumulative.evaluate(patient, start) + target)

    return invert


def _bind_gap_inverse(process: HazardProcess, patients: PatientSample, end: FloatArray) -> _Inverse:
    integrate = process.bind_gap_integral(patients)

    def invert(patient: IntArray, start: FloatArray, target: FloatArray) -> FloatArray:
        cumulative = integrate(patient, start, end[patient], target)
        return start + cumulative.invert(np.arange(len(patient)), target)

    return invert


def _draw_durations(
    spec: RecurrentSpec, patients: PatientSample, patient: IntArray, rng: np.random.Generator
) -> FloatArray:
    if spec.duration is None:
        return np.zeros(len(patient))
    durations = patients.draw_for_rows(spec.duration, "recurrent.duration", patient, rng)
    if (durations < 0).any():
        raise InputError("recurrent.duration: use a non-negative distribution.")
    return durations

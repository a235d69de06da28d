"""Simulation of visit times, marker measurements and missed visits."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from simstudy.core import limits
from simstudy.core.arrays import BoolArray, Columns, FloatArray, IntArray
from simstudy.core.errors import InputError
from simstudy.numerics.jit import compile_kernel
from simstudy.simulation.distributions import validate_array
from simstudy.simulation.hazard import Measurements
from simstudy.simulation.mechanism import Mechanism
from simstudy.simulation.patients import PatientSample
from simstudy.simulation.scenario import LOG_SIGMA, MissedVisitSpec, ScheduleSpec, VisitSpec


def draw_measurements(
    mechanism: Mechanism, patients: PatientSample, end: FloatArray, rng: np.random.Generator
) -> Measurements:
    """Draw the attended visits up to `end`. No visit depends on a later event."""
    scenario = mechanism.scenario
    schedules = {name: x.schedule for name, x in scenario.measurement.items() if x.schedule}
    patient, time = _draw_visits(mechanism, patients, end, rng)
    values: dict[str, FloatArray] = {}
    for name in mechanism.trajectories.markers:
        if name not in schedules:
            values |= _draw_columns(mechanism, name, patients, patient, time, rng)
    measured = Measurements(patient, time, values)
    if scenario.missed is not None and scenario.missed.probability:
        measured = measured.select_rows(_draw_attendance(scenario.missed, patients, measured, rng))
    if not scenario.measurement:
        return measured
    parts = [measured]
    for name, schedule in schedules.items():
        patient, time = _draw_scheduled_visits(
            schedule, scenario.follow_up, patients.entry, end, rng
        )
        values = _draw_columns(mechanism, name, patients, patient, time, rng)
        parts.append(Measurements(patient, time, values).select_rows(time <= end[patient]))
    markers = list(mechanism.trajectories.markers)
    merged = _merge_visits(parts, [*markers, *mechanism.exposure_columns.values()])
    return merged.select_rows(~np.isnan([merged.values[name] for name in markers]).all(axis=0))


def mark_censored_values(mechanism: Mechanism, measured: Measurements) -> Columns:
    """Return -1 for values at a lower detection limit, 1 at an upper one, and 0 for others."""
    censoring = {}
    for name, spec in mechanism.scenario.measurement.items():
        lower, upper = spec.limits
        values = measured.values[name]
        signs = (values == upper).astype(np.int8) - (values == lower)
        if signs.any():
            censoring[name] = signs
    return censoring


def _draw_columns(
    mechanism: Mechanism,
    name: str,
    patients: PatientSample,
    patient: IntArray,
    time: FloatArray,
    rng: np.random.Generator,
) -> dict[str, FloatArray]:
    """Draw the measurements of the marker `name`, with NaN if missing, and any exposures."""
    marker, spec = mechanism.trajectories.markers[name], mechanism.scenario.measurement.get(name)
    latent = patients.compute_latent(name, patient, time)
    columns = {}
    if spec and spec.exposure:
        key = f"measurement.{name}.exposure"
        exposure = patients.draw_for_rows(spec.exposure, key, patient, rng)
        if (exposure <= 0).any():
            raise InputError(f"{key}: use a positive distribution.")
        columns[mechanism.exposure_columns[name]] = exposure
        latent = latent + np.log(exposure)
    if marker.family.is_continuous:
        errors = marker.family.draw_errors(rng, patient, time, latent, marker.centre)
        if marker.log_sigma_sd is not None:
            errors *= np.exp(patients.compute_feature(name, LOG_SIGMA, patient, time))
        values = latent + errors
    else:
        values = marker.family.draw_discrete(rng, latent)
    if spec and spec.has_limits:
        values = np.clip(values, *spec.limits)
    if spec and spec.missing:
        values[rng.random(len(time)) < spec.missing] = np.nan
    if spec and spec.absent:
        values[(rng.random(len(patients)) < spec.absent)[patient]] = np.nan
    return {name: values} | columns


def _merge_visits(parts: Sequence[Measurements], columns: Iterable[str]) -> Measurements:
    """Merge the rows that have the same patient and time."""
    keys = [part.patient + 1j * part.time for part in parts]
    other_keys = np.setdiff1d(np.concatenate(keys), keys[0])
    merged_keys = np.sort(np.append(keys[0], other_keys))
    _check_visit_count(len(merged_keys))
    values = {name: np.full(len(merged_keys), np.nan) for name in columns}
    for part, part_keys in zip(parts, keys, strict=True):
        # A visit plug-in may repeat a time, and each repeat keeps its own row.
        repeat_index = np.arange(len(part_keys)) - np.searchsorted(part_keys, part_keys)
        rows = np.searchsorted(merged_keys, part_keys) + repeat_index
        for name, column in part.values.items():
            values[name][rows] = column
    return Measurements(merged_keys.real.astype(np.int64), merged_keys.imag, values)


def _draw_visits(
    mechanism: Mechanism, patients: PatientSample, end: FloatArray, rng: np.random.Generator
) -> tuple[IntArray, FloatArray]:
    visits, follow_up = mechanism.scenario.visits, mechanism.scenario.follow_up
    if not isinstance(visits, VisitSpec):
        patient, time = _call_visit_plugin(visits, patients, rng)
    elif mechanism.has_schedule:
        patient, time = _draw_scheduled_visits(visits, follow_up, patients.entry, end, rng)
    else:
        patient, time = patients.indices, patients.entry
    parts = [(patient, time)]
    if mechanism.final_visit:
        parts.append((patients.indices, patients.end))
    if "visits" in mechanism.processes:
        parts.append(_draw_random_visits(mechanism, patients, end, rng))
    if len(parts) > 1:
        patient, time = map(np.concatenate, zip(*parts, strict=True))
        # Complex keys sort by patient, then time; a stable sort merges the sorted runs.
        order = np.argsort(patient + 1j * time, kind="stable")
        patient, time = patient[order], time[order]
    mask = time <= end[patient]
    if isinstance(visits, VisitSpec) and visits.most:
        mask &= _expand_counts(np.bincount(patient))[1] < visits.most
    return patient[mask], time[mask]


def _draw_scheduled_visits(
    visits: ScheduleSpec, span: float, entry: FloatArray, end: FloatArray, rng: np.random.Generator
) -> tuple[IntArray, FloatArray]:
    if visits.times is not None:
        times = np.unique([0.0, *visits.times])
        counts = np.searchsorted(times, (end - entry) * (1 + 1e-9), side="right")
        patient, rank = _expand_counts(counts)
        return patient, entry[patient] + times[rank]
    due = np.floor((end - entry) / visits.gap + visits.jitter) + 1
    patient, rank = _expand_counts(np.minimum(due, np.ceil(span / visits.gap * (1 - 1e-12))))
    jitter = rng.uniform(-visits.jitter, visits.jitter, len(rank)) * (rank > 0)
    return patient, entry[patient] + visits.gap * (rank + jitter)


def _draw_random_visits(
    mechanism: Mechanism, patients: PatientSample, end: FloatArray, rng: np.random.Generator
) -> tuple[IntArray, FloatArray]:
    """Draw a Poisson process, whose points are uniform on the cumulative intensity scale."""
    cumulative = mechanism.processes["visits"].integrate_hazard(patients, patients.entry, end)
    first, last = (cumulative.evaluate(patients.indices, time) for time in (patients.entry, end))
    expected = np.maximum(last - first, 0)
    _check_visit_count(expected.sum())
    patient, _ = _expand_counts(rng.poisson(expected))
    fraction = np.sort(patient + rng.random(len(patient))) - patient
    time = cumulative.invert(patient, first[patient] + fraction * expected[patient])
    return patient, np.maximum(time, patients.entry[patient])


def _call_visit_plugin(
    plugin: Callable[..., object], patients: PatientSample, rng: np.random.Generator
) -> tuple[IntArray, FloatArray]:
    """Call the plug-in with the planned end of follow-up, which does not reveal event times."""
    result = plugin(rng, patients.entry.copy(), patients.end.copy())
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError("visits must return two arrays: each visit's patient index and time.")
    patient, time = (validate_array(array, (np.size(result[0]),), "visits") for array in result)
    if not np.isin(patient, patients.indices).all():
        raise InputError(f"visits must number the patients from 0 to {len(patients) - 1}.")
    order = np.lexsort((time, patient))
    position, time = patient[order].astype(np.int64), time[order]
    if (time < patients.entry[position]).any():
        raise InputError("visits returned a time before the patient's entry.")
    return position, time


def _expand_counts(counts: IntArray | FloatArray) -> tuple[IntArray, IntArray]:
    """Return each visit's patient index and within-patient rank, given the visit `counts`."""
    _check_visit_count(float(counts.sum()))
    counts = counts.astype(np.int64)
    patient = np.repeat(np.arange(len(counts)), counts)
    return patient, np.arange(len(patient)) - (np.cumsum(counts) - counts)[patient]


def _check_visit_count(count: float) -> None:
    remedy = "Widen visits.gap, weaken visits.strength or have fewer patients."
    limits.check_limit(limits.MAX_VISITS, count, "visits", remedy)


def _draw_attendance(
    missed: MissedVisitSpec, patients: PatientSample, rows: Measurements, rng: np.random.Generator
) -> BoolArray:
    patient, time, values = rows
    marker = patients.trajectories.first_marker
    log_odds = math.log(missed.probability / (1 - missed.probability))
    margin = rng.logistic(size=len(time)) - log_odds
    margin[np.diff(patient, prepend=-1) > 0] = np.inf
    for structure, strength in missed.association.items():
        if structure == "observed":
            centred = values[marker] - patients.trajectories.markers[marker].centre
            attended = np.empty(len(margin), np.bool_)
            _resolve_attendance(margin, strength * centred, attended)
            return attended
        margin -= strength * patients.compute_feature(marker, structure, patient, time)
    return margin > 0


@compile_kernel
def _resolve_attendance(margin: FloatArray, effect: FloatArray, attended: BoolArray) -> None:
    """Decide attendance sequentially: only an attended visit's value affects later visits."""
    last_effect = 0.0
    for index in range(len(margin)):
        attended[index] = margin[index] > last_effect
        if margin[index] == math.inf:  # a patient's first visit
            last_effect = 0.0
        if attended[index] and not math.isnan(effect[index]):
            last_effect = effect[index]

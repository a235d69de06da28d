"""Scenario keys estimated from a cohort's covariates, visits and follow-up."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
lazy from lifelines import KaplanMeierFitter

from simstudy.core.arrays import BoolArray, Column, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.models.longitudinal import (
    LongitudinalSubmodel,
    evaluate_response,
    get_censoring,
    select_measured_visits,
)

_PROBABILITIES = np.linspace(0, 1, 21)
_EPISODE_VALUE_COUNT = 50
_MAX_DISCRETE_VALUES = 10
_MAX_SCHEDULED_VARIATION = 0.6
"""The coefficient of variation of the gaps above which visit times count as random."""


def estimate_distribution(column: Column, is_category: bool = False) -> dict[str, Any]:
    values, counts = np.unique(column, return_counts=True)
    weights = _round_values(counts / len(column))
    if column.dtype == object:
        return {"distribution": "categorical", "levels": values.tolist(), "weights": weights}
    if values.tolist() == [0, 1]:
        return {"distribution": "bernoulli", "p": weights[1]}
    if is_category or len(values) <= _MAX_DISCRETE_VALUES:
        return {"distribution": "discrete", "values": values.tolist(), "weights": weights}
    # The tails are trimmed, or one outlier would distort 5% of the simulated patients.
    probabilities = np.clip(_PROBABILITIES, _PROBABILITIES[1] / 4, 1 - _PROBABILITIES[1] / 4)
    return {
        "distribution": "quantiles",
        "values": _round_values(np.quantile(column, probabilities)),
    }


def estimate_design(
    cohort: Cohort, modelled: Collection[str], names: Mapping[str, str]
) -> dict[str, Any]:
    """Return the keys of the processes that are not `modelled`. `names` renames covariates."""
    entry = cohort.entry_times
    duration = cohort.time - entry
    last_contact = cohort.time if cohort.dropout_time is None else cohort.dropout_time
    is_dropout = np.zeros(len(cohort), bool) if cohort.dropout is None else cohort.dropout
    ends_follow_up = bool(is_dropout.any() and (last_contact == cohort.time)[is_dropout].all())
    censored = (cohort.status == 0) & ~(is_dropout & ends_follow_up)
    quantiles = _round_values(
        _estimate_censoring_quantiles(duration[duration > 0], censored[duration > 0])
    )
    keys: dict[str, Any] = {"patients": len(cohort), "follow_up": quantiles[-1]}
    if entry.any():
        keys |= {"entry": estimate_distribution(entry), "conditional_on_entry": True}
        for name, new_name in names.items():
            if np.array_equal(cohort.covariates.get(name, ()), entry):
                keys["entry"] = {"distribution": "formula", "value": new_name}
    keys |= {"censoring.rate": 0, "censoring.quantiles": quantiles}
    person_time = (last_contact - entry).sum()
    if is_dropout.any():
        keys["dropout.ends"] = "follow_up" if ends_follow_up else "spirometry"
        if "dropout" not in modelled:
            keys["dropout.rate"] = _round_values([is_dropout.sum() / person_time])[0]
    return keys | (
        {} if "visits" in modelled else _estimate_visit_schedule(cohort, entry, person_time)
    )


def estimate_measurement(cohort: Cohort, marker: LongitudinalSubmodel) -> dict[str, Any]:
    """Return the keys under `measurement`: missingness, median detection limits and exposure."""
    measured = select_measured_visits(marker.response, cohort)
    keys: dict[str, Any] = _estimate_missingness(cohort, measured)
    if (signs := get_censoring(marker.response, measured)) is not None:
        values = evaluate_response(marker.response, measured)
        for key, sign in (("lower_limit", -1), ("upper_limit", 1)):
            if (signs == sign).any():
                keys[key] = float(np.median(values[signs == sign]))
    if marker.offset:
        keys["exposure"] = estimate_distribution(np.exp(marker.evaluate_offset(measured)))
    return keys


def _estimate_missingness(cohort: Cohort, measured: Cohort) -> dict[str, float]:
    """Return the proportions of patients without a `measured` visit, and of the others' visits."""
    visit_counts, measured_counts = np.diff(cohort.visit_offsets), np.diff(measured.visit_offsets)
    proportions = {
        "absent": np.mean(measured_counts[visit_counts > 0] == 0),
        "missing": 1 - measured_counts.sum() / visit_counts[measured_counts > 0].sum(),
    }
    return {key: _round_values([value])[0] for key, value in proportions.items() if value}


def estimate_recurrence_duration(cohort: Cohort) -> dict[str, Any]:
    """Return the key `duration` of the recurrent events, if any has one."""
    events = cohort.recurrences
    if events is None or not (events.end > events.time).any():
        return {}
    return {"duration": estimate_distribution(np.array(_round_values(events.end - events.time)))}


def estimate_episode(cohort: Cohort, name: str) -> dict[str, Any]:
    """Return the start and duration of the 0/1 time-varying covariate `name`.

    Both are Kaplan-Meier estimates, because follow-up can end before either is observed.
    """
    path, entry = cohort.covariate_paths[name], cohort.entry_times
    patient_index, time = path.list_changes()
    is_at_risk = (time > entry[patient_index]) & (time < cohort.time[patient_index])
    patient_index = np.append(np.arange(len(cohort)), patient_index[is_at_risk])
    time = np.append(entry, time[is_at_risk])
    values = path.evaluate(patient_index, time)
    is_start = values == 1
    if not (is_start | (values == 0)).all() or np.bincount(patient_index, is_start).max() > 1:
        raise InputError(
            f"A scenario cannot reproduce the time-varying covariate '{name}': it must be 0 or 1, "
            "with at most one episode of 1 for each patient. Recode it, or write a generator."
        )
    is_stop = ~is_start & (time > entry[patient_index])
    start, stop = cohort.time.copy(), cohort.time.copy()
    start[patient_index[is_start]], stop[patient_index[is_stop]] = time[is_start], time[is_stop]
    has_started = np.bincount(patient_index, is_start) > 0
    times, incidence = _estimate_incidence(start - entry, has_started)
    keys = {
        "start": _tabulate_quantiles(times, incidence / (incidence[-1] or 1)),
        "probability": _round_values(incidence[-1:])[0],
    }
    if is_stop.any():
        duration, has_stopped = (stop - start)[has_started], (stop < cohort.time)[has_started]
        times, incidence = _estimate_incidence(duration, has_stopped)
        # The remaining episodes outlast any follow-up.
        max_duration = (cohort.time - entry).max()
        keys["duration"] = _tabulate_quantiles(
            np.append(times, max_duration), np.append(incidence, 1)
        )
    return keys


def estimate_delay(delay: FloatArray, is_observed: BoolArray, never: float) -> dict[str, Any]:
    """Return the Kaplan-Meier distribution of `delay`, with its remaining mass at `never`."""
    earliest = delay.min()  # it is negative for an onset before entry
    times, incidence = _estimate_incidence(delay - earliest, is_observed)
    table = _tabulate_quantiles(times + earliest, incidence / incidence[-1])
    if incidence[-1] < 1:
        table["values"] += _round_values([never])
        table["weights"] += _round_values([_EPISODE_VALUE_COUNT * (1 / incidence[-1] - 1)])
    return table


def _tabulate_quantiles(times: FloatArray, incidence: FloatArray) -> dict[str, Any]:
    """Return equally likely values. Interpolation would blur the mass at entry."""
    probabilities = (np.arange(_EPISODE_VALUE_COUNT) + 0.5) / _EPISODE_VALUE_COUNT
    index = np.minimum(np.searchsorted(incidence, probabilities), len(times) - 1)
    values, counts = np.unique(_round_values(times[index]), return_counts=True)
    return {"distribution": "discrete", "values": values.tolist(), "weights": counts.tolist()}


def _estimate_incidence(duration: FloatArray, is_observed: Any) -> tuple[FloatArray, FloatArray]:
    """Return the times of the Kaplan-Meier curve, and 1 minus its values."""
    curve = KaplanMeierFitter().fit(duration, is_observed).survival_function_
    return curve.index.to_numpy(), 1 - curve.to_numpy()[:, 0]


def _estimate_censoring_quantiles(duration: FloatArray, censored: Any) -> FloatArray:
    """Return quantiles of the reverse Kaplan-Meier curve, truncated at the last time."""
    times, incidence = _estimate_incidence(duration, censored)
    index = np.searchsorted(incidence, np.maximum(_PROBABILITIES - 1e-12, 1e-9))
    return np.asarray(times[np.minimum(index, len(times) - 1)])


def _estimate_visit_schedule(
    cohort: Cohort, entry: FloatArray, person_time: float
) -> dict[str, Any]:
    gaps = np.diff(cohort.visit_time)[np.diff(cohort.visit_patient) == 0]
    if not gaps.any():
        return {"visits.times": []}
    visit_count = np.count_nonzero(cohort.visit_time > entry[cohort.visit_patient])
    if (variation := gaps.std() / gaps.mean()) > _MAX_SCHEDULED_VARIATION:
        return {
            "visits.timing": "random",
            "visits.gap": _round_values([person_time / visit_count])[0],
        }
    # Follow-up ends about half a gap after each patient's last visit.
    gap, jitter = _round_values(
        [person_time / (visit_count + len(cohort) / 2), min(variation * 1.5**0.5, 0.5)]
    )
    return {"visits.gap": gap, "visits.jitter": jitter}


def _round_values(values: Any) -> list[float]:
    return [float(f"{value:.6g}") for value in values]

"""Sampling of cohorts. Event times are drawn by inverting the cumulative hazard."""

from dataclasses import replace

import numpy as np

from simstudy.core.arrays import Columns, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.estimands import DISCONTINUED
from simstudy.simulation.distributions import (
    RandomEffectsSpec,
    draw_covariates,
    sample_quantiles,
    validate_array,
)
from simstudy.simulation.hazard import HazardProcess, Measurements
from simstudy.simulation.measurement import draw_measurements, mark_censored_values
from simstudy.simulation.mechanism import Mechanism
from simstudy.simulation.patients import PatientSample, concatenate_samples
from simstudy.simulation.recurrence import draw_recurrences
from simstudy.simulation.scenario import DISCONTINUATION, RECURRENT
from simstudy.simulation.switches import compute_fixed_columns, draw_intervals

type _Events = tuple[FloatArray, IntArray]
"""The time and cause index of each patient's first event."""
type _Entrants = tuple[PatientSample, FloatArray, IntArray]
"""Patients who are event-free at entry, followed by their `_Events`."""

_MIN_ENTRY_PROPORTION = 0.01
_MIN_CANDIDATE_COUNT = 10_000
"""The number of draws after which the proportion who enter is checked."""
_MAX_BATCH_SIZE = 50_000
_MIN_BATCH_SIZE = 200


def draw_patients(mechanism: Mechanism, rng: np.random.Generator, size: int) -> PatientSample:
    """Draw patients at time 0, including those who will have an event before entry."""
    scenario = mechanism.scenario
    covariates = draw_covariates(mechanism.covariates, rng, size)
    u = _draw_random_effects(mechanism, rng, size, covariates)
    entry = np.zeros(size)
    if scenario.entry is not None:
        entry = validate_array(scenario.entry(rng, size, covariates), (size,), "entry")
        if entry.min() < 0:
            raise InputError("entry returned a time below 0. Use a non-negative distribution.")
    end = entry + scenario.follow_up
    if visits := mechanism.final_visit:
        end += visits.gap * rng.uniform(-visits.jitter, visits.jitter, size)
    if scenario.recruitment:
        end -= scenario.recruitment * rng.random(size)
    if quantiles := scenario.censoring.quantiles:
        end = np.minimum(end, entry + sample_quantiles(sorted(quantiles), rng, size))
    intervals = draw_intervals(scenario.time_varying, rng, covariates, entry)
    if mechanism.trajectories.discontinuation:
        intervals[DISCONTINUED] = np.full((size, 2), np.inf)
    patients = PatientSample(mechanism.trajectories, covariates, intervals, u, entry, end)
    return _draw_discontinuation(mechanism, patients, rng)


def _draw_discontinuation(
    mechanism: Mechanism, patients: PatientSample, rng: np.random.Generator
) -> PatientSample:
    """Return `patients`, who are still on treatment, with their times of discontinuation."""
    if not mechanism.trajectories.discontinuation:
        return patients
    process = mechanism.processes[DISCONTINUATION]
    start = _draw_loss_times(process, patients, patients.end, None, rng)
    return patients.replace_discontinuation(start)


def _draw_random_effects(
    mechanism: Mechanism, rng: np.random.Generator, size: int, covariates: Columns
) -> FloatArray:
    sampler, trajectories = mechanism.scenario.random_effects, mechanism.trajectories
    shape = size, len(trajectories.effects)
    if isinstance(sampler, RandomEffectsSpec):
        effects = sampler.draw_standardised(rng, *shape) @ trajectories.covariance_factor
    else:
        effects = validate_array(sampler(rng, size, covariates), shape, "random_effects")
    if trajectories.frailty_sd is None:
        return effects
    return np.column_stack([effects, trajectories.frailty_sd * rng.standard_normal(size)])


def draw_entrants(mechanism: Mechanism, rng: np.random.Generator, size: int) -> _Entrants:
    """Draw patients given their covariates and entry, with their first event's time and cause.

    Random effects and events are drawn again until the patient survives to entry, which is how the
    likelihood of a left-truncated cohort conditions.
    """
    patients = draw_patients(mechanism, rng, size)
    u = patients.random_effects.copy()
    discontinuation_time = patients.discontinuation_time.copy()
    time, cause = _draw_events(mechanism, patients, rng)
    draw_count = size
    while len(pending := np.flatnonzero(time <= patients.entry)):
        if draw_count > _MIN_CANDIDATE_COUNT:
            check_entry_proportion(size / draw_count)
        # Several candidates each, so that the last few patients do not need many rounds.
        index = np.tile(pending, max(1, _MIN_BATCH_SIZE // len(pending)))
        candidates = patients.select_patients(index)
        new_u = _draw_random_effects(mechanism, rng, len(index), candidates.covariates)
        candidates = replace(candidates, random_effects=new_u).replace_discontinuation(np.inf)
        candidates = _draw_discontinuation(mechanism, candidates, rng)
        new_time, new_cause = _draw_events(mechanism, candidates, rng)
        survivors = np.flatnonzero(new_time > candidates.entry)
        accepted, first = np.unique(index[survivors], return_index=True)
        rows = survivors[first]
        u[accepted], time[accepted], cause[accepted] = new_u[rows], new_time[rows], new_cause[rows]
        discontinuation_time[accepted] = candidates.discontinuation_time[rows]
        draw_count += len(index)
    entrants = replace(patients, random_effects=u).replace_discontinuation(discontinuation_time)
    return entrants, time, cause


def draw_cohort(
    mechanism: Mechanism, rng: np.random.Generator, size: int
) -> tuple[Cohort, PatientSample]:
    """Draw the observed data of `size` patients. Also return their latent values."""
    patients, event_time, cause = _recruit_patients(mechanism, rng, size)
    # Each process has its own latent time, and the earliest is observed.
    time = np.minimum(event_time, patients.end)
    censoring, processes = mechanism.processes["censoring"], mechanism.processes
    if not censoring.observed:
        time = np.minimum(time, _draw_loss_times(censoring, patients, time, None, rng))
    measured = draw_measurements(mechanism, patients, time, rng)
    if censoring.observed:
        time = np.minimum(time, _draw_loss_times(censoring, patients, time, measured, rng))
    last_time, dropout = time, None
    if mechanism.dropout is not None:
        dropout_time = _draw_loss_times(processes["dropout"], patients, time, measured, rng)
        last_time, dropout = np.minimum(time, dropout_time), dropout_time < time
        if mechanism.dropout.ends == "follow_up":
            time = last_time
    if censoring.observed or dropout is not None:
        measured = measured.select_rows(measured.time <= last_time[measured.patient])
    recurrences = None
    if mechanism.recurrent is not None:
        process = processes[RECURRENT]
        recurrences = draw_recurrences(mechanism.recurrent, process, patients, time, rng)
    hidden = mechanism.hidden_covariates
    covariates = {n: v for n, v in patients.covariates.items() if n not in hidden}
    paths = {name: path.truncate(time) for name, path in patients.paths.items()}
    covariates |= compute_fixed_columns(mechanism.scenario.time_varying, paths, patients.entry)
    cohort = Cohort(
        ids=patients.indices + 1,
        time=time,
        status=np.where(event_time <= time, cause + 1, 0),
        covariates=covariates,
        covariate_paths=paths,
        visit_patient=measured.patient,
        visit_time=measured.time,
        measurements=measured.values,
        causes=mechanism.causes,
        entry=None if mechanism.scenario.entry is None else patients.entry,
        dropout_time=None if dropout is None else last_time,
        dropout=dropout,
        recurrences=recurrences,
        censoring=mark_censored_values(mechanism, measured),
    )
    return cohort, patients


def _draw_events(
    mechanism: Mechanism, patients: PatientSample, rng: np.random.Generator
) -> _Events:
    thresholds = rng.standard_exponential((len(mechanism.causes), len(patients)))
    start, times = np.zeros(len(patients)), np.empty_like(thresholds)
    for index, (cause, threshold) in enumerate(zip(mechanism.causes, thresholds, strict=True)):
        process = mechanism.processes[cause]
        cumulative = process.integrate_hazard(patients, start, patients.end, threshold=threshold)
        times[index] = cumulative.invert(patients.indices, threshold)
    return times.min(axis=0), times.argmin(axis=0)


def _recruit_patients(mechanism: Mechanism, rng: np.random.Generator, size: int) -> _Entrants:
    """Draw patients who are event-free at entry (left truncation), by rejection sampling."""
    if mechanism.scenario.entry is None:
        patients = draw_patients(mechanism, rng, size)
        return patients, *_draw_events(mechanism, patients, rng)
    if mechanism.scenario.conditional_on_entry:
        return draw_entrants(mechanism, rng, size)
    batches, draw_count, entry_count = [], 0, 0
    while entry_count < size:
        required = (size - entry_count) * (draw_count + 1.5) / (entry_count + 1)
        patients = draw_patients(mechanism, rng, min(int(1.1 * required) + 20, _MAX_BATCH_SIZE))
        time, cause = _draw_events(mechanism, patients, rng)
        entrants = np.flatnonzero(time > patients.entry)
        kept = entrants[: size - entry_count]
        batches.append((patients.select_patients(kept), time[kept], cause[kept]))
        draw_count, entry_count = draw_count + len(patients), entry_count + len(entrants)
        if draw_count > _MIN_CANDIDATE_COUNT:
            check_entry_proportion(entry_count / draw_count)
    samples, times, causes = zip(*batches, strict=True)
    return concatenate_samples(samples), np.concatenate(times), np.concatenate(causes)


def check_entry_proportion(proportion: float) -> None:
    if proportion < _MIN_ENTRY_PROPORTION:
        raise InputError(
            "Fewer than 1% of patients are event-free at entry. The marker and hazard start"
            " at time 0, so lower baseline.rate, slow the decline or use earlier entry "
            "times."
        )


def _draw_loss_times(
    process: HazardProcess,
    patients: PatientSample,
    end: FloatArray,
    measured: Measurements | None,
    rng: np.random.Generator,
) -> FloatArray:
    if process.is_zero:
        return np.full(len(patients), np.inf)
    cumulative = process.integrate_hazard(patients, patients.entry, end, measured)
    at_entry = cumulative.evaluate(patients.indices, patients.entry)
    time = cumulative.invert(patients.indices, at_entry + rng.standard_exponential(len(patients)))
    return np.maximum(time, np.nextafter(patients.entry, np.inf))

"""True values of comparisons between arms.

The same patients are simulated in both arms, and each contributes exact probabilities instead of
an event time. An estimand is a function of means over those patients, and its Monte Carlo SE comes
from independent batches of them.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
lazy from scipy import integrate, optimize

from simstudy.core.arrays import Column, Columns, FloatArray
from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.estimands import (
    ArmLevel,
    EstimandTruth,
    MarginalHazardRatio,
    MeanDifference,
    RiskDifference,
    RmstDifference,
    TrialEstimand,
    UnsupportedEstimandError,
)
from simstudy.simulation.discontinuation import fill_level, validate_arm
from simstudy.simulation.mechanism import Mechanism
from simstudy.simulation.patients import PatientSample
from simstudy.simulation.sampling import draw_patients
from simstudy.simulation.scenario import DISCONTINUATION, CensoringSpec

_BATCH_COUNT = 25
_BATCH_SIZE = 2000
_TIME_GRID = np.linspace(0, 1, 49) ** 2
"""As proportions of the estimand's time. It is finest near 0, where a hazard can be infinite."""
_INTEGRATION_TOLERANCE = 1e-8
"""A smaller value is integration error, in a scenario without a treatment effect."""
_MAX_LOG_HAZARD_RATIO = 50.0


def compute_estimand_truth(mechanism: Mechanism, estimand: TrialEstimand) -> EstimandTruth:
    """Return the value of `estimand` in an infinite trial without dropout or censoring."""
    _validate_estimand(mechanism, estimand)
    arms = [_assign_arm(mechanism, estimand, level) for level in estimand.levels]
    batches = np.array(
        [[_summarise_batch(arm, estimand, seed) for arm in arms] for seed in range(_BATCH_COUNT)]
    )
    value = _compare_arms(estimand, *batches.mean(axis=0))
    batch_values = [_compare_arms(estimand, *batch) for batch in batches]
    mcse = float(np.std(batch_values, ddof=1)) / math.sqrt(_BATCH_COUNT)
    return EstimandTruth(*(x if abs(x) > _INTEGRATION_TOLERANCE else 0.0 for x in (value, mcse)))


def _validate_estimand(mechanism: Mechanism, estimand: TrialEstimand) -> None:
    for level in estimand.levels:
        validate_arm(mechanism.covariates, estimand.treatment, level)
    markers, causes = mechanism.trajectories.markers, mechanism.causes
    match estimand:
        case MeanDifference(marker=None) if len(markers) > 1:
            raise InputError(f"marker: this key is required. Choose from {', '.join(markers)}.")
        case MeanDifference(marker=str(name)) if name not in markers:
            raise InputError(f"There is no marker '{name}'. {suggest_choice(name, markers)}")
        case MarginalHazardRatio(cause=str(name)) | RiskDifference(cause=str(name)):
            if name not in causes:
                raise InputError(f"There is no cause '{name}'. {suggest_choice(name, causes)}")
    if mechanism.scenario.entry is not None:
        raise UnsupportedEstimandError(
            "With delayed entry, no population is randomised at time 0. Remove `entry`."
        )


def _assign_arm(mechanism: Mechanism, estimand: TrialEstimand, level: ArmLevel) -> Mechanism:
    """Return the mechanism with every patient in one arm, followed to the estimand's time."""
    design = {"follow_up": estimand.time, "recruitment": 0.0, "censoring": CensoringSpec()}
    processes = dict(mechanism.processes)
    if estimand.strategy == "hypothetical" and DISCONTINUATION in processes:
        processes[DISCONTINUATION] = processes[DISCONTINUATION].shift_log_rate(-math.inf)
    covariates = mechanism.remove_clustering().covariates
    return replace(
        mechanism,
        scenario=mechanism.scenario.model_copy(update=design),
        covariates={**covariates, estimand.treatment: partial(_draw_level, level)},
        processes=processes,
        final_visit=None,
    )


def _draw_level(level: ArmLevel, rng: object, size: int, covariates: Columns) -> Column:
    return fill_level(level, size)


def _summarise_batch(mechanism: Mechanism, estimand: TrialEstimand, seed: int) -> FloatArray:
    """Return the two means, or mean curves, from which `_compare_arms` computes `estimand`."""
    patients = draw_patients(mechanism, np.random.default_rng(seed), _BATCH_SIZE)
    if isinstance(estimand, MeanDifference):
        marker = estimand.marker or mechanism.trajectories.first_marker
        latent = patients.compute_latent(marker, patients.indices, patients.end)
        weight = np.ones(_BATCH_SIZE)
        if estimand.strategy == "while_alive":
            cumulative = _integrate_causes(mechanism, patients, np.array([estimand.time]))
            weight = np.exp(-cumulative.sum(axis=(0, 2)))
        return np.array([np.mean(weight * latent), weight.mean()])
    cumulative = _integrate_causes(mechanism, patients, estimand.time * _TIME_GRID)
    total = cumulative.sum(axis=0)
    survival = np.exp(-total)
    probabilities = -np.diff(survival)
    if cause := getattr(estimand, "cause", None):
        increments = np.diff(cumulative[mechanism.causes.index(cause)])
        probabilities *= np.clip(increments / np.maximum(np.diff(total), 1e-300), 0, 1)
    incidence = np.cumulative_sum(probabilities.mean(axis=0), include_initial=True)
    return np.array([survival.mean(axis=0), incidence])


def _integrate_causes(
    mechanism: Mechanism, patients: PatientSample, times: FloatArray
) -> FloatArray:
    """Return the cumulative hazard by cause, patient and time."""
    processes = (mechanism.processes[cause] for cause in mechanism.causes)
    integrals = (x.integrate_hazard(patients, patients.entry, patients.end) for x in processes)
    return np.array([integral.evaluate(patients.indices[:, None], times) for integral in integrals])


def _compare_arms(estimand: TrialEstimand, control: FloatArray, treated: FloatArray) -> float:
    match estimand:
        case MeanDifference():
            if not (control[1] and treated[1]):
                raise UnsupportedEstimandError(f"Nobody survives to time {estimand.time:g}.")
            return float(treated[0] / treated[1] - control[0] / control[1])
        case RiskDifference():
            return float(treated[1, -1] - control[1, -1])
        case RmstDifference():
            return float(integrate.simpson(treated[0] - control[0], x=estimand.time * _TIME_GRID))
    return _solve_cox_limit(control, treated)


def _solve_cox_limit(control: FloatArray, treated: FloatArray) -> float:
    """Return the root of the expected Cox score, given each arm's survival and incidence curve."""
    control_at_risk, treated_at_risk = (arm[0, 1:] + arm[0, :-1] for arm in (control, treated))
    control_events, treated_events = np.diff(control[1]), np.diff(treated[1])

    def compute_score(log_ratio: float) -> float:
        treated_weight = math.exp(log_ratio) * treated_at_risk
        total_weight = np.maximum(control_at_risk + treated_weight, 1e-300)
        terms = treated_events * control_at_risk - control_events * treated_weight
        return float(np.sum(terms / total_weight))

    bound = _MAX_LOG_HAZARD_RATIO
    if not compute_score(-bound) > 0 > compute_score(bound):
        raise UnsupportedEstimandError("An arm has no events, so there is no hazard ratio.")
    return float(optimize.brentq(compute_score, -bound, bound))

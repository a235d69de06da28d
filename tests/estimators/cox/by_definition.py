"""Small cohorts with known trajectories, and the partial likelihood by its definition."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from simstudy.core.cohort import Cohort
from simstudy.core.model import Model


def simulate_cohort(seed, n=120, *, deviation=None, tied=False, delayed=False):
    """`deviation(patient, time)` is added to straight lines. Events need not follow any model."""
    rng = np.random.default_rng(seed)
    level, slope = rng.normal(80, 15, n), rng.normal(-3, 2, n)
    age, severe = rng.uniform(-9, 15, n), (rng.random(n) < 0.4) * 1.0
    entry = rng.uniform(0, 3, n) * (rng.random(n) < 0.7) if delayed else np.zeros(n)
    duration = rng.exponential(4, n) * np.exp(0.04 * (level - 80) - 0.5 * severe)
    time = entry + np.minimum(duration, 5)
    if tied:
        entry, time = np.floor(entry * 2) / 2, np.ceil(time * 2) / 2
    status = (duration < 5) * rng.choice([0, 1, 2], n, p=[0.1, 0.5, 0.4])

    def evaluate_latent(patient, time):
        return (
            level[patient] + slope[patient] * time + (deviation(patient, time) if deviation else 0)
        )

    grid = entry[:, None] + np.arange(0, 5.1, 0.5)
    patient, column = np.nonzero(grid <= time[:, None])
    visit_time = grid[patient, column]
    fev1 = evaluate_latent(patient, visit_time) + rng.normal(0, 6, len(patient))
    centre = rng.choice(np.array(["north", "south", "west"], dtype=object), n)
    return Cohort(
        np.arange(n),
        time,
        status,
        {"age": age, "severe": severe, "centre": centre},
        patient,
        visit_time,
        {"fev1": fev1},
        causes=("transplant", "death"),
        entry=entry if delayed else None,
        model=Model("fev1 ~ time*severe + age", "age + severe"),
        truth=SimpleNamespace(latent=evaluate_latent),
    )


def build_last_value_marker(cohort, name="fev1"):
    """Return a function that gives the latest measurement strictly before a time, or NaN."""

    def evaluate_marker(patients, time):
        before = (cohort.visit_time < time) & np.isfinite(cohort.measurements[name])
        latest = np.full(len(cohort), np.nan)
        latest[cohort.visit_patient[before]] = cohort.measurements[name][before]
        return latest[patients]

    return evaluate_marker


@dataclass
class ReferenceLikelihood:
    loglik: float
    scores: np.ndarray
    information: np.ndarray


def compute_reference_likelihood(cohort, marker, theta, is_event=None, strata=False):
    """Efron's partial likelihood, summed over all patients and times.

    The columns are age, severe, and the one or more that `marker` returns.
    """
    is_event = cohort.status > 0 if is_event is None else is_event
    entry = np.zeros(len(cohort)) if cohort.entry is None else cohort.entry
    group = cohort.covariates["centre"] if strata else np.zeros(len(cohort))
    result = ReferenceLikelihood(
        0.0, np.zeros((len(cohort), len(theta))), np.zeros((len(theta),) * 2)
    )
    for stratum, time in set(zip(group[is_event], cohort.time[is_event], strict=True)):
        patient = np.flatnonzero((group == stratum) & (entry < time) & (time <= cohort.time))
        fixed = [cohort.covariates[name][patient] for name in ("age", "severe")]
        x = np.column_stack([*fixed, marker(patient, np.array(time))])
        is_complete = np.isfinite(x).all(axis=1)
        patient, x = patient[is_complete], x[is_complete]
        has_event = is_event[patient] & (cohort.time[patient] == time)
        for tie_rank in range(has_event.sum()):
            weight = np.exp(x @ theta) * (1 - has_event * tie_rank / has_event.sum())
            probability = weight / weight.sum()
            centred = x - probability @ x
            result.loglik += (x[has_event] @ theta).mean() - np.log(weight.sum())
            result.scores[patient] += (has_event / has_event.sum() - probability)[:, None] * centred
            result.information += (centred.T * probability) @ centred
    return result


def assert_is_maximum(estimator, cohort, marker):
    """The fit has zero score, and the likelihood and both SEs of the definition."""
    fit, robust = (estimator.model_copy(update={"robust": r}).fit(cohort) for r in (False, True))
    expected = compute_reference_likelihood(
        cohort, marker, fit.estimate[-fit.df :], strata=bool(estimator.strata)
    )
    covariance = np.linalg.inv(expected.information)
    se = np.sqrt(covariance.diagonal())
    assert np.abs(covariance @ expected.scores.sum(axis=0) / se).max() < 1e-7
    assert abs(fit.loglik - expected.loglik) < 1e-8
    np.testing.assert_allclose(fit.se[-fit.df :], se, rtol=2e-4)
    influence = expected.scores @ covariance
    np.testing.assert_allclose(robust.se[-fit.df :], np.sqrt((influence**2).sum(axis=0)), rtol=4e-4)

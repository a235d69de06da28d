"""Multiple imputation: its draws, its outcome columns and Rubin's rules."""

from dataclasses import replace

import numpy as np
import pytest
from estimators.cox.by_definition import simulate_cohort
from estimators.cox.cohorts import simulate_registry
from scipy import stats

from simstudy.core.fit import Fit
from simstudy.estimators.cox import MultipleImputation, Oracle
from simstudy.estimators.cox.columns import Intervals
from simstudy.estimators.cox.imputation import (
    ImputationModel,
    compute_nelson_aalen,
    pool_estimates,
)
from simstudy.estimators.cox.risk_sets import EventTimes
from simstudy.estimators.mixed import Mixed
from simstudy.likelihood.mixed import estimate_random_effects


def test_pooling_follows_rubins_rules():
    template = Fit(("assoc.value",), *np.zeros((4, 1)))
    fit = pool_estimates(template, np.array([[1.0], [2.0], [3.0], [6.0]]), np.array([[2.0]]))
    between = 1.25 * 14 / 3
    df = 3 * (1 + 2 / between) ** 2
    assert (fit.estimate[0], fit.se[0] ** 2) == pytest.approx((3, 2 + between))
    assert fit.upper[0] == pytest.approx(3 + stats.t.ppf(0.975, df) * fit.se[0])
    assert fit.contrast({"assoc.value": 2}).upper == pytest.approx(2 * fit.upper[0])


def test_nelson_aalen_matches_definition_with_entry_strata_and_ties():
    cohort = simulate_cohort(1, 60, tied=True, delayed=True)
    entry, end, has_event = cohort.entry, cohort.time, cohort.status > 0
    stratum = cohort.covariates["severe"].astype(np.int64)
    expected = np.zeros(len(cohort))
    for patient in np.flatnonzero(has_event):
        is_at_risk = (stratum == stratum[patient]) & (entry < end[patient]) & (end[patient] <= end)
        expected += is_at_risk / is_at_risk.sum()
    actual = compute_nelson_aalen(EventTimes(entry, end, has_event, stratum))
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_draws_have_posterior_moments_of_model_with_auxiliary_terms():
    cohort = simulate_cohort(2, 300)
    estimator = MultipleImputation(marker="fev1 ~ time")
    marginal = Mixed(marker=estimator.marker).fit(cohort).model
    imputation = ImputationModel(estimator, marginal, cohort, 1.0 * cohort.status[None])
    patients, time = np.arange(len(cohort)), np.full(len(cohort), 3.0)
    draws = np.array(
        [
            column.bind(Intervals(patients, 0 * time))(patients, time)
            for column in imputation.draw_columns(100, np.random.default_rng(0))
        ]
    )
    cohort = replace(cohort, covariates={"code": 1.0 * cohort.status})
    model = Mixed(marker="fev1 ~ time*code").fit(cohort).model
    effects, covariances = estimate_random_effects(model, cohort)
    mean = model.compute_trajectory(cohort.covariates, patients, time, effects)
    standardized = (draws - mean) / np.sqrt(covariances @ [1, 3] @ [1, 3])
    assert np.sqrt(np.mean(standardized.mean(axis=0) ** 2)) < 0.13  # 0.1 from 100 draws
    assert standardized.std() == pytest.approx(1.02, abs=0.04)  # with the parameters' uncertainty


@pytest.mark.parametrize(
    "options", [{"strata": "centre"}, {"competing": True, "cluster": "site", "hazard": "C(severe)"}]
)
def test_estimates_equal_oracle_without_measurement_error(options):
    cohort = simulate_registry(3, delayed=True)
    patient, time = np.arange(len(cohort)).repeat(3), np.tile([-2.0, -1.0, 0.0], len(cohort))
    noise = 1e-3 * np.random.default_rng(0).standard_normal((2, len(time)))
    measurements = {
        name: cohort.truth.latent(patient, time, name) + errors
        for name, errors in zip(("fev1", "bmi"), noise, strict=True)
    }
    latent = cohort.truth.latent
    cohort.truth.latent = lambda i, t, name: (
        latent(i, 0 * t, name) + t * (latent(i, 0 * t, name) - latent(i, 0 * t - 1, name))
    )
    cohort = replace(cohort, visit_patient=patient, visit_time=time, measurements=measurements)
    options = options | {"marker": ("fev1 ~ time + severe", "bmi ~ time")}
    fit = MultipleImputation(imputations=3, **options).fit(cohort, np.random.default_rng(0))
    expected = Oracle(**options).fit(cohort)
    assert fit.parameters == expected.parameters
    assert np.abs((fit.estimate - expected.estimate) / expected.se).max() < 0.01
    np.testing.assert_allclose(fit.se, expected.se, rtol=0.01)


def test_fit_depends_only_on_its_generator_when_every_patient_has_the_event():
    cohort = simulate_cohort(4, 80)
    cohort = replace(cohort, status=np.ones(len(cohort), np.int64))
    first, same, other = (
        MultipleImputation(imputations=2).fit(cohort, np.random.default_rng(seed)).estimate
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, same)
    assert (first != other).all()

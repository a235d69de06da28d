"""The mixed model against dense linear algebra and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from joint_by_definition import build_arbitrary_cohort
from scipy.stats import multivariate_normal

from simstudy import FitError
from simstudy.core.model import MarkerFormula
from simstudy.estimators.formulas import reduce_visits
from simstudy.estimators.mixed import Mixed
from simstudy.likelihood.mixed import ProfiledMixedModel, estimate_random_effects
from simstudy.models.markers import MarkerSet

RANDOM_FORMULAS = ["1", "time", "time + I(time**2)", "time + I(time**2) + x"]


@pytest.mark.parametrize(
    ("terms", "random"),
    [("time*group + ns(x, 2):dose", "time"), ("0 + group + time:x:dose", "0 + x + I(time*x)")],
)
def test_reduced_visits_match_dense_design_matrix(terms, random):
    cohort, rng = build_arbitrary_cohort(0, patient_count=50), np.random.default_rng(0)
    group = rng.choice(np.array(["a", "b", "c"], dtype=object), len(cohort))
    group[7] = "never measured"
    y = np.where(cohort.visit_patient == 7, np.nan, cohort.measurements["y"])
    measurements = {"y": y, "dose": rng.normal(size=len(y))}
    covariates = {**cohort.covariates, "group": group}
    cohort = replace(cohort, covariates=covariates, measurements=measurements)
    statistics = reduce_visits(cohort, MarkerFormula(f"y ~ {terms}", random, 0))

    visits = cohort.select_visits(~np.isnan(y))
    columns = statistics.marker.stack_columns(visits)
    beta = np.linalg.lstsq(columns[2:-1].T, columns[-1])[0]
    columns[-1] -= beta @ columns[2:-1]
    membership = visits.visit_patient[:, None] == np.arange(len(cohort))
    np.testing.assert_allclose(statistics.beta, beta)
    np.testing.assert_allclose(statistics.total, columns[2:] @ columns[2:].T, atol=1e-8)
    expected = (columns[:2, None] * columns) @ membership
    np.testing.assert_allclose(statistics.by_patient, expected, atol=1e-8)
    assert statistics.patient_count == membership.any(axis=0).sum()


@given(st.integers(0, 2**32 - 1), st.sampled_from(RANDOM_FORMULAS), st.booleans())
def test_derivatives_match_finite_differences(seed, random, reml):
    data = reduce_visits(build_arbitrary_cohort(seed), MarkerFormula("y ~ time + x", random, 0))
    random_effects = MarkerSet((data.marker,), (0,)).random_effects
    theta = np.random.default_rng(seed).normal(size=len(random_effects.keys))

    def evaluate_likelihood(entries):
        return ProfiledMixedModel(
            data, random_effects.to_cholesky(entries), reml
        ).compute_derivatives()

    state = evaluate_likelihood(theta)
    for index, step in enumerate(1e-5 * np.eye(len(theta))):
        upper, lower = (evaluate_likelihood(theta + sign * step) for sign in (1, -1))
        assert state.gradient[index] == pytest.approx(
            (upper.value - lower.value) / 2e-5, 1e-4, 1e-5
        )
        differences = (upper.gradient - lower.gradient) / 2e-5
        np.testing.assert_allclose(state.hessian[index], differences, rtol=1e-4, atol=1e-4)


@given(st.integers(0, 2**32 - 1), st.sampled_from(RANDOM_FORMULAS[:3]))
@example(238, RANDOM_FORMULAS[2])  # the final Newton step is long, in a nearly flat direction
def test_likelihood_and_random_effects_match_dense_multivariate_normal(seed, random):
    cohort = build_arbitrary_cohort(seed, patient_count=60)
    fit = Mixed(marker="y ~ time + x", random=random, reml=False).fit(cohort)
    model, patient_index, t = fit.model, cohort.visit_patient, cohort.visit_time
    z = np.vander(t, len(model.cholesky), increasing=True)
    d = model.cholesky @ model.cholesky.T
    covariance = (patient_index[:, None] == patient_index) * (
        z @ d @ z.T
    ) + model.sigma**2 * np.eye(len(t))
    x = np.column_stack([np.ones(len(t)), t, cohort.covariates["x"][patient_index]])
    residual = cohort.measurements["y"] - x @ model.beta
    assert fit.loglik == pytest.approx(
        multivariate_normal(cov=covariance).logpdf(residual), abs=1e-5
    )
    for patient, mean in enumerate(estimate_random_effects(model, cohort)[0][:5]):
        expected = d @ (z.T * (patient_index == patient)) @ np.linalg.solve(covariance, residual)
        np.testing.assert_allclose(mean, expected, atol=1e-9)


def test_fit_retains_precision_with_large_offsets():
    cohort = build_arbitrary_cohort(0, patient_count=200)
    shifted_cohort = replace(
        cohort,
        covariates={"x": cohort.covariates["x"] + 2015},
        measurements={"y": cohort.measurements["y"] + 1e6},
    )
    original, shifted = (
        Mixed(marker="y ~ time + x").fit(data) for data in (cohort, shifted_cohort)
    )
    np.testing.assert_allclose(shifted.estimate[1:], original.estimate[1:], rtol=1e-5)


def test_fit_raises_fit_error_for_zero_residual_variance():
    cohort = build_arbitrary_cohort(0, patient_count=100)
    exact = cohort.covariates["x"][cohort.visit_patient] * (1 + cohort.visit_time)
    with pytest.raises(FitError):
        Mixed(marker="y ~ time").fit(replace(cohort, measurements={"y": exact}))

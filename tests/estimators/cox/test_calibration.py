"""Regression calibration against its definition, and its SEs against numerical derivatives."""

from dataclasses import replace

import numpy as np
import pytest
from estimators.cox.by_definition import compute_reference_likelihood, simulate_cohort
from estimators.cox.cohorts import simulate_registry

from simstudy.estimators.cox import RegressionCalibration, calibration
from simstudy.estimators.cox.first_stage import FirstStage
from simstudy.estimators.mixed import Mixed


def build_calibrated_marker(model, cohort):
    """Condition each patient's dense normal distribution on the visits before a time."""
    measured = cohort.select_visits(np.isfinite(cohort.measurements[model.response]))
    z, x, y = np.split(model.stack_columns(measured).T, [2, -1], axis=1)
    covariance = model.cholesky @ model.cholesky.T

    def evaluate_marker(patients, time):
        effects = np.zeros((len(cohort), 2))
        for patient in patients:
            rows = (measured.visit_patient == patient) & (measured.visit_time < time)
            variance = z[rows] @ covariance @ z[rows].T + model.sigma**2 * np.eye(rows.sum())
            residuals = y[rows, 0] - x[rows] @ model.beta
            effects[patient] = covariance @ z[rows].T @ np.linalg.solve(variance, residuals)
        covariates = cohort.get_covariates(left_limits=True)
        return model.compute_trajectory(covariates, patients, time, effects)

    return evaluate_marker


@pytest.mark.parametrize("tied", [False, True])
def test_estimate_maximises_reference_likelihood(tied):
    cohort = simulate_registry(1, 70, tied=tied, delayed=True)
    fit = RegressionCalibration(hazard="age + severe", strata="centre").fit(cohort)
    markers = [build_calibrated_marker(model, cohort) for model in fit.model]
    expected = compute_reference_likelihood(
        cohort,
        lambda i, t: np.column_stack([marker(i, t) for marker in markers]),
        fit.estimate[-4:],
        strata=True,
    )
    step = np.linalg.solve(expected.information, expected.scores.sum(axis=0))
    assert np.abs(step / fit.se[-4:]).max() < 1e-6
    assert fit.loglik == pytest.approx(expected.loglik, abs=1e-7)


def shift_parameters(model, shift):
    """Move beta, the lower triangle of the relative covariance, and log sigma^2."""
    first, cross, second, log_variance = shift[-4:]
    relative = model.cholesky @ model.cholesky.T / model.sigma**2
    relative += np.array([[first, cross], [cross, second]])
    sigma = model.sigma * np.exp(log_variance / 2)
    cholesky = sigma * np.linalg.cholesky(relative)
    return replace(model, beta=model.beta + shift[:-4], cholesky=cholesky, sigma=sigma)


def test_first_stage_influence_matches_dense_scores_and_information():
    cohort = simulate_cohort(2, 40, delayed=True)
    model = Mixed(marker="fev1 ~ time").fit(cohort).model
    influence, information = np.zeros((6, len(cohort))), np.zeros((6, 6))
    for patient in range(len(cohort)):
        rows = cohort.visit_patient == patient
        z = np.c_[np.ones(rows.sum()), cohort.visit_time[rows]]
        variance = z @ model.cholesky @ model.cholesky.T @ z.T + model.sigma**2 * np.eye(len(z))
        precision = np.linalg.inv(variance)
        weighted = precision @ (cohort.measurements["fev1"][rows] - z @ model.beta)
        directions = np.array([[[1, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 1]]])
        derivatives = np.array([*(model.sigma**2 * z @ directions @ z.T), variance])
        scaled = precision @ derivatives
        influence[:2, patient] = z.T @ weighted
        influence[2:, patient] = (weighted @ derivatives @ weighted - np.linalg.trace(scaled)) / 2
        information[:2, :2] += z.T @ precision @ z
        information[2:, 2:] += np.einsum("aij,bji->ab", scaled, scaled) / 2
    expected = np.linalg.solve(information, influence)
    np.testing.assert_allclose(FirstStage(model, cohort).compute_influence(), expected, atol=1e-9)


@pytest.mark.parametrize(("tied", "competing"), [(False, False), (True, True)])
def test_covariance_adds_delta_method_term_of_first_stage(tied, competing, monkeypatch):
    cohort = simulate_cohort(3, 150, tied=tied, delayed=True)
    estimator = RegressionCalibration(marker="fev1 ~ time + age", competing=competing)
    (mixed,) = Mixed(marker=estimator.marker).fit_markers(cohort)
    fit = estimator.fit(cohort)
    rows = slice(-fit.df, None)

    def fit_shifted(shift):
        shifted = replace(mixed, model=shift_parameters(mixed.model, shift))
        monkeypatch.setattr(calibration, "fit_mixed_models", lambda *_: [shifted])
        return estimator.fit(cohort)

    steps = 1e-4 * np.eye(7)
    differences = [fit_shifted(x).estimate[rows] - fit_shifted(-x).estimate[rows] for x in steps]
    influence = FirstStage(mixed.model, cohort).compute_influence().T @ differences / 2e-4
    monkeypatch.setattr(FirstStage, "compute_influence", lambda _: np.zeros((7, len(cohort))))
    added = (fit.covariance - fit_shifted(np.zeros(7)).covariance)[rows, rows]
    expected = influence.T @ influence
    scale = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    np.testing.assert_allclose(added / scale, expected / scale, atol=2e-3)


def test_constant_trajectory_gives_finite_cluster_se():
    cohort = simulate_registry(4, 80)
    fit = RegressionCalibration(marker="bmi ~ 1", random="1", cluster="site").fit(cohort)
    assert fit.counts["clusters"] == 9
    assert (fit.se[-fit.df :] > 0).all()

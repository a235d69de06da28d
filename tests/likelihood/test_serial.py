"""Serial errors against dense covariance matrices, finite differences and R's nlme."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from finite_differences import assert_derivatives_match
from joint_by_definition import build_arbitrary_cohort

import simstudy
from simstudy.core.model import MarkerFormula
from simstudy.estimators.formulas import reduce_visits
from simstudy.estimators.mixed import Mixed
from simstudy.likelihood.mixed import ProfiledSerialModel, estimate_random_effects
from simstudy.likelihood.serial import SerialFilter
from simstudy.models.serial_errors import SerialErrors

VISITS_PATH = Path(__file__).parents[1] / "data" / "serial" / "visits.csv"
# The output of write_expected.R beside it: loglik, estimates, SEs and one patient's effects.
NLME_FITS = {
    "REML": (
        -981.671167,
        [50.376753, -1.088101, 3.038374, 1.748171, 0.706957, 0.257541, 3.947183, 1.206321, -0.1022],
        [0.750708, 0.178188, 1.100700],
        [1.757022, 0.156403],
    ),
    "ML": (
        -982.17315,
        [50.378351, -1.08734, 3.029147, 1.749372, 0.706265, 0.259193, 3.863183, 1.1913, -0.097083],
        [0.737472, 0.176374, 1.081330],
        [1.747980, 0.157601],
    ),
}


def build_correlation(cohort, serial, time_range):
    patient, time = cohort.visit_patient, cohort.visit_time
    decay = (patient[:, None] == patient) * np.exp(-np.abs(time[:, None] - time) / time_range)
    return serial * decay + (1 - serial) * np.eye(len(time))


def build_filter(seed):
    """Return a filter of random columns, with tied times and a patient who has no visit."""
    cohort = build_arbitrary_cohort(seed, patient_count=37)
    cohort = replace(cohort, visit_time=cohort.visit_time.round(1))
    cohort = cohort.select_visits(~np.isin(cohort.visit_patient, [0, 5, 36]))
    stacked = np.random.default_rng(seed).normal(size=(5, len(cohort.visit_time)))
    serial_filter = SerialFilter(stacked, 2, cohort)
    assert (serial_filter.lags == 0).any()
    return serial_filter


@pytest.mark.parametrize(("serial", "time_range"), [(0.6, 1), (0, 1), (0.99, 1e4), (0.5, 1e-4)])
def test_sums_match_dense_correlation_matrix(serial, time_range):
    serial_filter = build_filter(1)
    sums = serial_filter.compute_sums(SerialErrors.from_reported(serial, time_range), by_visit=True)
    cohort = serial_filter.cohort
    root = np.linalg.cholesky(build_correlation(cohort, serial, time_range))
    whitened = np.linalg.solve(root, serial_filter.stacked.T).T
    membership = cohort.visit_patient[:, None] == np.arange(len(cohort))
    expected = [
        (whitened[:2, None] * whitened) @ membership,
        whitened[2:] @ whitened[2:].T,
        2 * np.log(root.diagonal()) @ membership,
        whitened,
    ]
    for jet, value in zip(sums, expected, strict=True):
        np.testing.assert_allclose(jet[0], value, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("theta", [(0.7, 0.2), (0.0, -1.0), (-2.0, 2.0)])
def test_jets_match_finite_differences(theta):
    serial_filter = build_filter(1)

    def compute_jets(step):
        errors = SerialErrors(*(np.array(theta) + step))
        return *serial_filter.compute_sums(errors, True), serial_filter.compute_penalty(errors)

    for step, derivatives in zip(1e-6 * np.eye(2), ([1, 3, 4], [2, 4, 5]), strict=True):
        for jet, upper, lower in zip(*map(compute_jets, (0, step, -step)), strict=True):
            expected = (upper - lower)[:3] / 2e-6
            np.testing.assert_allclose(jet[derivatives], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("random", ["1", "time + I(time**2)"])
def test_profile_derivatives_match_finite_differences(random, reml):
    cohort = build_filter(1).cohort
    statistics = reduce_visits(cohort, MarkerFormula("y ~ time + x", random, 0), True)
    serial_filter = SerialFilter.from_marker(statistics.marker, cohort, statistics.beta)
    factor = np.tril(np.random.default_rng(0).normal(size=(len(statistics.grams),) * 2))
    profile = ProfiledSerialModel(statistics, factor, reml, serial_filter, SerialErrors(0.9, 0.3))
    likelihood = SimpleNamespace(evaluate=lambda x: profile.move_to(x).compute_derivatives())
    assert_derivatives_match(likelihood, profile.theta)


def fit_serial(visits, **options):
    options = {"marker": "y ~ time + x", "serial": "exponential"} | options
    return simstudy.fit(visits, estimator="mixed", **options)


@pytest.mark.parametrize("method", NLME_FITS)
def test_fit_matches_nlme(method):
    loglik, estimate, se, effects = NLME_FITS[method]
    fit = fit_serial(VISITS_PATH, reml=method == "REML")
    assert fit.parameters[3:6] == ("sigma", "errors.serial", "errors.range")
    assert fit.loglik == pytest.approx(loglik, abs=1e-5)
    np.testing.assert_allclose((fit.estimate - estimate) / fit.se, 0, atol=0.002)
    np.testing.assert_allclose(fit.se[:3], se, rtol=1e-4)
    means, _ = estimate_random_effects(fit.model, fit.cohort)
    np.testing.assert_allclose(means[0], effects, atol=1e-3)


def test_fit_is_equivariant_in_the_unit_of_time():
    visits = pd.read_csv(VISITS_PATH)
    years, days = fit_serial(visits), fit_serial(visits.assign(time=365 * visits.time))
    units = np.array([1, 1 / 365, 1, 1, 1, 365, 1, 1 / 365, 1])
    np.testing.assert_allclose(days.summary / units[:, None], years.summary, rtol=1e-5)


def test_posterior_and_standard_errors_match_dense_covariance():
    visits = pd.read_csv(VISITS_PATH)
    fit = fit_serial(visits, reml=False)
    cohort, count = fit.cohort, len(visits)
    patient = cohort.visit_patient
    design = np.column_stack([np.ones(count), cohort.visit_time, cohort.covariates["x"][patient]])
    random, residuals = design[:, :2], cohort.measurements["y"] - design @ fit.model.beta

    def build_covariance(sigma, serial, time_range, intercept_sd, slope_sd, correlation):
        sd = np.array([intercept_sd, slope_sd])
        prior = np.outer(sd, sd) * [[1, correlation], [correlation, 1]]
        errors = sigma**2 * build_correlation(cohort, serial, time_range)
        return prior, errors + (patient[:, None] == patient) * (random @ prior @ random.T)

    prior, covariance = build_covariance(*fit.estimate[3:])
    precision = np.linalg.inv(covariance)
    loadings = prior @ (random.T * (patient == 3))
    means, variances = estimate_random_effects(fit.model, cohort)
    np.testing.assert_allclose(means[3], loadings @ precision @ residuals)
    np.testing.assert_allclose(variances[3], prior - loadings @ precision @ loadings.T)

    scores = (patient % 10 == np.arange(10)[:, None]) @ (design.T * (precision @ residuals)).T
    influence = scores @ np.linalg.inv(design.T @ precision @ design)
    cohort = replace(cohort, covariates={**cohort.covariates, "site": np.arange(60) % 10})
    clustered = Mixed(serial="exponential", reml=False, cluster="site").fit(cohort)
    np.testing.assert_allclose(clustered.se[:3] ** 2, 10 / 9 * (influence**2).sum(axis=0))

    # A step along a column of the inverse information loses half its variance in log-likelihood.
    def compute_loglik(values):
        root = np.linalg.cholesky(build_covariance(*values)[1])
        whitened = np.linalg.solve(root, np.column_stack([design, residuals]))
        squares = np.linalg.lstsq(whitened[:, :3], whitened[:, 3])[1][0]
        return -squares / 2 - np.log(root.diagonal()).sum() - count / 2 * np.log(2 * np.pi)

    for step in (0.01 * fit.covariance[3:, 3:] / fit.se[3:, None])[:3]:
        loss = 2 * fit.loglik - sum(compute_loglik(fit.estimate[3:] + x) for x in (step, -step))
        assert loss == pytest.approx(0.01**2, rel=0.01)


def build_visits(times, draw_errors):
    rng, shape = np.random.default_rng(0), (100, len(times))
    y = 3 * rng.normal(size=(100, 1)) + draw_errors(rng.normal(size=shape))
    patient, time = np.meshgrid(np.arange(100), times, indexing="ij")
    return pd.DataFrame({"id": patient.ravel(), "time": time.ravel(), "y": y.ravel()})


@pytest.mark.parametrize(
    ("draw_errors", "random", "expected_note", "without_se"),
    [
        (lambda e: e - 0.3 * np.roll(e, 1, axis=1), "1", "boundary of 0", ["serial", "range"]),
        (lambda e: sum(np.roll(e, k, axis=1) for k in range(3)), "1", "boundary of 1", ["serial"]),
        (lambda e: e - 0.3 * np.roll(e, 1, axis=1), "0 + time", "0 or infinity", ["range"]),
    ],
)
def test_boundary_fit_converges_with_note(draw_errors, random, expected_note, without_se):
    fit = fit_serial(build_visits(np.arange(20.0), draw_errors), marker="y ~ time", random=random)
    assert any(expected_note in note for note in fit.notes)
    assert [x for x in ("serial", "range") if np.isnan(fit.summary.se[f"errors.{x}"])] == without_se
    assert np.isfinite(fit.se[:3]).all()


@pytest.mark.parametrize(
    ("times", "random"), [([0, 1], "1"), ([0, 1, 2], "1"), ([0, 1, 2], "time")]
)
def test_design_with_too_few_lags_is_refused(times, random):
    with pytest.raises(simstudy.FitError, match="cannot separate the serial errors"):
        fit_serial(build_visits(times, lambda e: e), marker="y ~ time", random=random)


def test_unbounded_likelihood_of_repeated_rows_is_refused():
    cohort = fit_serial(VISITS_PATH).cohort
    rows = np.arange(len(cohort.visit_time)).repeat(2)
    repeated = replace(
        cohort,
        visit_patient=cohort.visit_patient[rows],
        visit_time=cohort.visit_time[rows],
        measurements={"y": cohort.measurements["y"][rows]},
    )
    with pytest.raises(simstudy.FitError, match="repeats a patient's time and value"):
        Mixed(serial="exponential").fit(repeated)

"""Dynamic predictions against sums over a dense grid, with independently coded hazards."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simstudy
from simstudy.core.model import Model
from simstudy.io.cohorts.reader import read_cohort
from simstudy.likelihood.posterior import compute_posterior_moments

MARKER_VALUES = {
    "marker.intercept": 82,
    "marker.time": -3.2,
    "sigma": 6,
    "sd.intercept": 15,
    "sd.time": 2,
    "corr.intercept.time": 0.2,
}
EXPONENTIAL_HAZARD = {"baseline.intercept": -2.5, "assoc.value": -0.045}
HISTORY = pd.DataFrame({"time": [0.0, 0.7, 1.5], "fev1": [66.0, 58.0, 61.0]})
HORIZONS = [0.5, 1.0, 3.0]


def build_fit(values, **options):
    return simstudy.stated_model(MARKER_VALUES | values, marker="fev1 ~ time", centre=70, **options)


class PosteriorGrid:
    """The posterior on a grid of intercepts and slopes. A hazard is f(time, value, slope)."""

    def __init__(
        self, visits, now, hazards, break_points=(), log_evidence=lambda grid: 0.0, is_dense=False
    ):
        v = np.stack(
            np.meshgrid(np.linspace(-7, 7, 201 if is_dense else 71), np.linspace(-6, 6, 37))
        ).reshape(2, -1, 1)
        self.intercept, self.slope = 82 + 15 * v[0], -3.2 + 2 * (0.2 * v[0] + 0.96**0.5 * v[1])
        self.now, self.hazards, self.break_points = now, hazards, break_points
        self.edge_count = 150 if is_dense or len(hazards) > 1 else 40
        errors = visits["fev1"].to_numpy() - self.compute_trajectory(visits["time"].to_numpy())
        log_density = (
            -(v**2).sum(axis=(0, 2)) / 2 - (errors**2).sum(axis=1) / 72 + log_evidence(self)
        )
        log_density -= sum(self.integrate_hazard(hazard, 0, now).sum(axis=1) for hazard in hazards)
        self.weights = (
            np.exp(log_density - log_density.max()) / np.exp(log_density - log_density.max()).sum()
        )

    def compute_trajectory(self, time):
        return self.intercept + self.slope * time

    def integrate_hazard(self, hazard, start, end):
        """Return the cumulative hazard of hazard short interval, by a two-point rule in t^(1/6)."""
        edges = np.linspace(start ** (1 / 6), end ** (1 / 6), self.edge_count)
        edges = np.union1d(
            edges, [point ** (1 / 6) for point in self.break_points if start < point < end]
        )
        roots = (
            edges[:-1] + fraction * np.diff(edges) for fraction in (0.5 - 12**-0.5, 0.5 + 12**-0.5)
        )
        rates = (
            hazard(r**6, self.compute_trajectory(r**6), self.slope) * 3 * r**5
            for r in roots
            if end > 0
        )
        return sum(rates, np.zeros((len(self.intercept), 1))) * np.diff(edges)

    def compute_risks(self, horizon):
        """Return the risks by (cause, grid point)."""
        increments = np.array(
            [self.integrate_hazard(hazard, self.now, self.now + horizon) for hazard in self.hazards]
        )
        total = increments.sum(axis=0)
        event_probability = np.exp(total - total.cumsum(axis=1)) * -np.expm1(-total)
        return (increments / total * event_probability).sum(axis=2)

    def compute_expected_risks(self):
        return np.array([self.compute_risks(horizon) @ self.weights for horizon in HORIZONS])


def build_weibull(intercept, alpha, log_time=0.0):
    return lambda t, m, _: np.exp(intercept + alpha * (m - 70)) * t**log_time


def predict_risks(fit, visits, now, **options):
    return simstudy.predict_risk(fit, visits, now=now, horizons=HORIZONS, **{"draws": 0} | options)


@settings(max_examples=15)
@given(
    alpha=st.floats(-0.19, 0.05),
    log_time=st.floats(-0.6, 1.5),
    now=st.sampled_from([0.0, 0.01, 1.5, 4.0]),
    shift=st.floats(-35, 25),
)
def test_risk_matches_brute_force(alpha, log_time, now, shift):
    visits = HISTORY.assign(fev1=HISTORY["fev1"] + shift)
    values = {"baseline.intercept": -2.5, "baseline.log_time": log_time, "assoc.value": alpha}
    expected = PosteriorGrid(
        visits[visits["time"] <= now], now, [build_weibull(-2.5, alpha, log_time)]
    ).compute_expected_risks()
    np.testing.assert_allclose(
        predict_risks(build_fit(values), visits, now)["risk"], expected[:, 0], atol=1e-5
    )


@pytest.mark.parametrize("now", [0.0, 2.0])
def test_risk_without_measurements_under_strong_association(now):
    visits = HISTORY.assign(time=HISTORY["time"] + 5)
    expected = PosteriorGrid(
        visits[:0], now, [build_weibull(-2.5, -0.186)]
    ).compute_expected_risks()
    actual = predict_risks(build_fit(EXPONENTIAL_HAZARD | {"assoc.value": -0.186}), visits, now)
    np.testing.assert_allclose(actual["risk"], expected[:, 0], atol=1e-5)


def test_risk_with_nearly_singular_hazard_at_zero():
    values = {"baseline.intercept": -4, "baseline.log_time": -0.85, "assoc.value": 0}
    for now in (0, 1.5):
        cumulative = np.exp(-4) * ((now + np.array(HORIZONS)) ** 0.15 - now**0.15) / 0.15
        actual = predict_risks(build_fit(values), HISTORY, now)["risk"]
        np.testing.assert_allclose(actual, -np.expm1(-cumulative), atol=1e-5)


def test_risk_with_piecewise_baseline_and_slope_and_lagged_associations():
    def compute_hazard(t, m, slope):
        lagged = m - slope * np.minimum(t, 1.8)
        return np.exp(
            np.select([t <= 1, t <= 2.2], [-3, -1.5], -2.5) - 0.1 * slope + 3.5 - lagged / 20
        )

    values = {"baseline.piece1": -3, "baseline.piece2": -1.5, "baseline.piece3": -2.5}
    values |= {"assoc.slope": -0.1, "assoc.lagged": -0.05}
    fit = build_fit(
        values, baseline="piecewise", knots=[1, 2.2], association="slope,lagged", lag=1.8
    )
    expected = PosteriorGrid(
        HISTORY, 1.5, [compute_hazard], break_points=(1, 1.8, 2.2)
    ).compute_expected_risks()
    np.testing.assert_allclose(predict_risks(fit, HISTORY, None)["risk"], expected[:, 0], atol=1e-6)


@pytest.mark.parametrize("shift", [0, -30])
def test_competing_risks_match_brute_force(shift):
    values = {"baseline.transplant.intercept": -4, "baseline.transplant.log_time": 0.5}
    values |= {"baseline.death.intercept": -3, "baseline.death.log_time": -0.2}
    values |= {"assoc.transplant.value": -0.186, "assoc.death.value": -0.03}
    visits = HISTORY.assign(fev1=HISTORY["fev1"] + shift)
    actual = predict_risks(build_fit(values, causes=["transplant", "death"]), visits, None)
    expected = PosteriorGrid(
        visits, 1.5, [build_weibull(-4, -0.186, 0.5), build_weibull(-3, -0.03, -0.2)]
    ).compute_expected_risks()
    assert actual["cause"].tolist() == ["transplant", "death", "any"] * 3
    np.testing.assert_allclose(
        actual["risk"], np.c_[expected, expected.sum(axis=1)].ravel(), atol=1e-5
    )


def test_posterior_conditions_on_modelled_dropout_and_visits():
    values = EXPONENTIAL_HAZARD | {"baseline.dropout.intercept": -1, "baseline.dropout.log_time": 0}
    values |= {"assoc.dropout.value": -0.08, "baseline.visits.intercept": 0.5}
    fit = build_fit(values | {"assoc.visits.value": -0.03}, dropout=True, visits=True)
    outcome = {"time": 9, "event": 0, "dropout_time": 1.7, "dropout": 1}

    def compute_log_evidence(grid):
        log_rates = -0.08 * grid.compute_trajectory(1.7) - 0.03 * (
            grid.compute_trajectory(0.7) + grid.compute_trajectory(1.5)
        )
        rates = build_weibull(-1, -0.08), build_weibull(0.5, -0.03)
        return log_rates[:, 0] - sum(
            grid.integrate_hazard(rate, 0, 1.7).sum(axis=1) for rate in rates
        )

    expected = PosteriorGrid(
        HISTORY, 2, [build_weibull(-2.5, -0.045)], log_evidence=compute_log_evidence
    ).compute_expected_risks()
    actual = predict_risks(fit, HISTORY, 2, patients=pd.DataFrame([outcome]))
    np.testing.assert_allclose(actual["risk"], expected[:, 0], atol=1e-6)


def test_posterior_conditions_on_survival_to_delayed_entry():
    visits = HISTORY.assign(time=HISTORY["time"] + 3)
    actual = predict_risks(
        build_fit(EXPONENTIAL_HAZARD), visits, None, patients=pd.DataFrame({"entry": [3]})
    )
    expected = PosteriorGrid(visits, 4.5, [build_weibull(-2.5, -0.045)]).compute_expected_risks()
    np.testing.assert_allclose(actual["risk"], expected[:, 0], atol=1e-6)


@pytest.mark.parametrize(("alpha", "now"), [(-0.045, 1.5), (-0.15, 4.0)])
def test_risk_limits_are_posterior_quantiles(alpha, now):
    grid = PosteriorGrid(HISTORY, now, [build_weibull(-2.5, alpha)], is_dense=True)
    actual = predict_risks(
        build_fit(EXPONENTIAL_HAZARD | {"assoc.value": alpha}), HISTORY, now, draws=8000, level=0.8
    )
    for row in actual.itertuples():
        patient_risk = grid.compute_risks(row.horizon)[0]
        tails = grid.weights @ (patient_risk < row.lower), grid.weights @ (patient_risk > row.upper)
        assert tails == pytest.approx((0.1, 0.1), abs=0.012)


def test_intervals_include_parameter_uncertainty():
    fit = build_fit(EXPONENTIAL_HAZARD | {"sd.intercept": 0, "sd.time": 0, "assoc.value": 0})
    variances = {"baseline.intercept": 0.09, "marker.time": 0.25}
    covariance = np.diag([variances.get(name, 0.0) for name in fit.parameters])
    fit = replace(fit, model=replace(fit.model, covariance=covariance))
    row = predict_risks(fit, HISTORY, None, draws=4096).iloc[1]
    expected = -np.expm1(-np.exp(-2.5 + 1.96 * 0.3 * np.array([0, -1, 1])))
    np.testing.assert_allclose(row[["risk", "lower", "upper"]].astype(float), expected, rtol=3e-3)
    row = simstudy.predict_marker(fit, HISTORY, horizons=2.5, draws=4096).iloc[0]
    assert row["latent_upper"] - row["mean"] == pytest.approx(1.96 * 0.5 * 4, rel=3e-3)


def test_predict_marker_conditions_on_survival():
    grid = PosteriorGrid(HISTORY, 4.0, [build_weibull(-2.5, -0.15)], is_dense=True)
    fit = build_fit(EXPONENTIAL_HAZARD | {"assoc.value": -0.15})
    for row in simstudy.predict_marker(fit, HISTORY, now=4, horizons=[0, 2]).itertuples():
        trajectory = grid.compute_trajectory(row.time)[:, 0]
        variance = grid.weights @ (trajectory - row.mean) ** 2
        assert row.mean == pytest.approx(grid.weights @ trajectory, abs=1e-4)
        assert row.mean - row.latent_lower == pytest.approx(1.959964 * variance**0.5, abs=1e-3)
        assert row.upper - row.mean == pytest.approx(1.959964 * (variance + 36) ** 0.5, abs=1e-3)


def test_posterior_conditions_on_observed_event():
    patients = pd.DataFrame({"id": [1], "time": [2.0], "event": [1]})
    cohort = read_cohort(HISTORY.assign(id=1), patients, model=Model("fev1 ~ time"))
    mean, covariance, _ = compute_posterior_moments(build_fit(EXPONENTIAL_HAZARD).model, cohort)
    grid = PosteriorGrid(
        HISTORY,
        2,
        [build_weibull(-2.5, -0.045)],
        log_evidence=lambda g: -0.045 * g.compute_trajectory(2)[:, 0],
    )
    u = np.hstack([grid.intercept - 82, grid.slope + 3.2])
    np.testing.assert_allclose(mean[0], grid.weights @ u, atol=1e-5)
    expected = np.cov(u.T, aweights=grid.weights, ddof=0)
    np.testing.assert_allclose(covariance[0], expected, rtol=1e-5)


def test_risk_is_invariant_to_redundant_random_effects():
    values = {
        name: v for name, v in (MARKER_VALUES | EXPONENTIAL_HAZARD).items() if "sd.time" not in name
    }
    del values["corr.intercept.time"]
    options = {"marker": "fev1 ~ time", "centre": 70}
    reduced = simstudy.stated_model(values, random="1", **options)
    values |= {"sd.intercept": 10, "sd.z": 5, "sd.time": 0, "corr.intercept.z": 1}
    values |= {"corr.intercept.time": 0, "corr.time.z": 0}
    redundant = simstudy.stated_model(values, random="time + z", **options)
    expected, actual = (
        predict_risks(fit, HISTORY.assign(z=1), 2, draws=4096) for fit in (reduced, redundant)
    )
    np.testing.assert_allclose(expected["risk"], actual["risk"], atol=1e-7)
    np.testing.assert_allclose(expected["upper"], actual["upper"], rtol=0.02)

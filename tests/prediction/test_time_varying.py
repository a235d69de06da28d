"""Predictions with two markers and time-varying covariates, against a brute-force integral."""

from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pandas as pd
import pytest

import simstudy
from simstudy import Cohort, InputError
from simstudy.core.step_function import StepFunction

COVARIANCE = np.array([[225, 6, 18], [6, 4, 1.8], [18, 1.8, 9]])
"""Of the intercept and slope of fev1, and the intercept of bmi."""
NOW, HORIZONS = 2.0, [0.5, 3.0]
VISITS = pd.DataFrame(
    {
        "id": 1,
        "time": [0, 0.7, 1.5, 2, 2.6],
        "fev1": [66, np.nan, 61, 64, 80],
        "bmi": [19, 18.5, np.nan, 18, 25],
        "severe": 1,
    }
)


def build_fit(term="modulator", marker_term=None, dropout=False):
    """Return the model that `integrate` computes, with `term` as the treatment indicator."""
    marker_term = marker_term or term
    values = {
        "marker.fev1.intercept": 82,
        "marker.fev1.time": -3.2,
        f"marker.fev1.{marker_term}": 9,
        "marker.bmi.intercept": 21,
        "marker.bmi.time": 0.1,
        "sigma.fev1": 6,
        "sigma.bmi": 1.5,
        "sd.fev1.intercept": 15,
        "sd.fev1.time": 2,
        "sd.bmi.intercept": 3,
        "corr.fev1.intercept.fev1.time": 0.2,
        "corr.fev1.intercept.bmi.intercept": 0.4,
        "corr.fev1.time.bmi.intercept": 0.3,
        "baseline.intercept": -2.5,
        f"hazard.{term}": -0.7,
        "hazard.severe:time": 0.1,
        "assoc.fev1.value": -0.045,
        "assoc.bmi.value": -0.1,
    }
    options = {}
    if dropout:
        association = {"fev1": "value, observed", "bmi": []}
        options["dropout"] = {"baseline": "exponential", "association": association}
        values |= {"baseline.dropout.intercept": -1, "assoc.dropout.fev1.value": -0.05}
        values["assoc.dropout.fev1.observed"] = -0.08
    return simstudy.stated_model(
        values,
        marker=[f"fev1 ~ time + {marker_term}", "bmi ~ time"],
        random={"bmi": "1"},
        centre={"fev1": 70, "bmi": 20},
        hazard=f"{term} + severe:time",
        time_varying=["modulator"] if term == "modulator" else [],
        **options,
    )


def integrate(visits, start, stop=np.inf, dropout=False):
    """Return the risks, and the markers' means and SDs, for treatment from `start` to `stop`."""
    axis = np.linspace(-6, 6, 49), np.linspace(-6, 6, 21), np.linspace(-6, 6, 49)
    standard = np.stack(np.meshgrid(*axis)).reshape(3, -1)
    u = (np.linalg.cholesky(COVARIANCE) @ standard)[..., None]
    visits = visits[visits["time"] <= NOW]
    time = visits["time"].to_numpy()

    def compute_markers(t):
        fev1 = 82 + u[0] + (u[1] - 3.2) * t + 9 * ((start <= t) & (t < stop))
        return fev1, 21 + u[2] + 0.1 * t

    def compute_hazard(t):
        fev1, bmi = compute_markers(t)
        covariates = -0.7 * ((start <= t) & (t < stop)) + 0.1 * t
        return np.exp(-2.5 + covariates - 0.045 * (fev1 - 70) - 0.1 * (bmi - 20))

    def compute_dropout_hazard(t):
        measured = visits.dropna(subset="fev1")
        observed = measured["fev1"].to_numpy()[np.searchsorted(measured["time"], t) - 1]
        return np.exp(-1 - 0.05 * (compute_markers(t)[0] - 70) - 0.08 * (observed - 70))

    def integrate_hazard(hazard, low, high):
        nodes, weights = np.polynomial.legendre.leggauss(4)
        edges = pairwise(np.unique(np.clip([low, high, start, stop, 1.5], low, high)))
        return sum(hazard(a + (b - a) * (nodes + 1) / 2) @ weights * (b - a) / 2 for a, b in edges)

    log_density = -(standard**2).sum(axis=0) / 2 - integrate_hazard(compute_hazard, 0, NOW)
    if dropout:
        log_density -= integrate_hazard(compute_dropout_hazard, 0, NOW)
    for name, mean, sigma in zip(("fev1", "bmi"), compute_markers(time), (6, 1.5), strict=True):
        log_density -= np.nansum(((visits[name].to_numpy() - mean) / sigma) ** 2, axis=1) / 2
    weights = np.exp(log_density) / np.exp(log_density).sum()
    risks = [-np.expm1(-integrate_hazard(compute_hazard, NOW, NOW + x)) @ weights for x in HORIZONS]
    values = np.stack(compute_markers(NOW + np.array(HORIZONS)), axis=-1).reshape(len(weights), -1)
    means = weights @ values
    return risks, means, np.sqrt(weights @ (values - means) ** 2)


def assert_predictions(expected, fit, visits, **options):
    options |= {"now": NOW, "horizons": HORIZONS, "draws": 0}
    risk = simstudy.predict_risk(fit, visits, **options)
    marker = simstudy.predict_marker(fit, visits, **options)
    assert marker[["horizon", "marker"]].to_numpy().tolist() == [
        list(pair) for pair in product(HORIZONS, ["fev1", "bmi"])
    ]
    np.testing.assert_allclose(risk["risk"], expected[0], atol=1e-5)
    np.testing.assert_allclose(marker["mean"], expected[1], atol=1e-4)
    sd = (marker["latent_upper"] - marker["mean"]) / 1.959964
    np.testing.assert_allclose(sd, expected[2], atol=1e-4)


def build_path(times, values):
    return pd.DataFrame({"id": 1, "time": times, "modulator": values})


def build_cohort(times, values):
    path = StepFunction(np.zeros(len(times), int), np.array(times, float), np.array(values, float))
    return Cohort(
        np.array([1]),
        np.array([6.0]),
        np.array([0]),
        {"severe": np.ones(1)},
        np.zeros(len(VISITS), int),
        VISITS["time"].to_numpy(),
        {name: VISITS[name].to_numpy() for name in ("fev1", "bmi")},
        covariate_paths={"modulator": path},
    )


@pytest.mark.parametrize(("change", "start"), [(1.1, 1.1), (2, 2), (2.3, np.inf)])
def test_covariate_is_held_at_landmark(change, start):
    fit, expected, path = build_fit(), integrate(VISITS, start), ([0, change, 3], [0, 1, 0])
    assert_predictions(expected, fit, build_cohort(*path))
    assert_predictions(expected, fit, VISITS, time_varying=build_path(*path))


def test_change_between_last_visit_and_landmark_is_used():
    visits, path = VISITS[:3], build_path([0, 1.8], [0, 1])
    assert_predictions(integrate(visits, 1.8), build_fit(), visits, time_varying=path)


@pytest.mark.parametrize("missing", [["fev1"], ["bmi"], ["fev1", "bmi"]])
def test_patient_may_lack_a_marker(missing):
    visits = VISITS.assign(modulator=0, **dict.fromkeys(missing, np.nan))
    assert_predictions(integrate(visits, np.inf), build_fit(), visits)


def test_observed_dropout_is_evidence():
    expected = integrate(VISITS, np.inf, dropout=True)
    assert_predictions(expected, build_fit(dropout=True), VISITS.assign(modulator=0))


def test_future_covariates_are_followed(tmp_path):
    fit, cohort = build_fit(), build_cohort([0, 2.1], [0, 1])
    build_path([0, 2.3, 4], [0, 1, 0]).to_csv(tmp_path / "future.csv", index=False)
    expected = integrate(VISITS, 2.3, 4)
    assert_predictions(expected, fit, cohort, future_covariates=tmp_path / "future.csv")
    # A change that is planned for the landmark does not explain the visit at that time.
    future = pd.DataFrame({"time": [NOW], "modulator": [1]})
    assert_predictions(integrate(VISITS, NOW + 1e-9), fit, cohort, future_covariates=future)


@pytest.mark.parametrize(
    ("recorded", "planned", "start"),
    [(1.1, None, 1.1), (2.3, None, np.inf), (999, None, np.inf), (2.3, 3.1, 3.1)],
)
def test_change_time_after_landmark_needs_a_plan(recorded, planned, start):
    future = planned and pd.DataFrame({"id": [1], "start": planned})
    fit, visits = build_fit("I(time > start)"), VISITS.assign(start=recorded)
    assert_predictions(integrate(VISITS, start), fit, visits, future_covariates=future)


@pytest.mark.parametrize(
    ("term", "value", "start"),
    [
        ("I(time > x + 1)", 1.3, 2.3),
        ("I(time > x + 1)", 2.3, np.inf),
        ("I(x + time > 18)", 15.7, 2.3),
        ("I(time + 2020 > x)", 2021.1, 1.1),
        ("I(time > x / 12)", 13.2, 1.1),
    ],
)
def test_break_point_that_is_known_at_landmark_is_followed(term, value, start):
    assert_predictions(integrate(VISITS, start), build_fit(term), VISITS.assign(x=value))


def test_product_that_is_zero_before_a_change_time_is_held():
    fit = build_fit("I(1 * (time > start)):I(time - start)")
    assert_predictions(integrate(VISITS, np.inf), fit, VISITS.assign(start=2.3))


def test_term_that_anticipates_a_change_time_is_refused():
    fit = build_fit("I(time > start)", marker_term="start")
    with pytest.raises(InputError, match="'start' is after the landmark time for patient 1"):
        simstudy.predict_risk(fit, VISITS.assign(start=3))


@pytest.mark.parametrize(
    ("future", "message"),
    [
        (build_path([1], [1]), "changes 'modulator' before the landmark time for patient 1"),
        (build_path([3, 3], [1, 0]), "two values at once"),
        (build_path([np.nan], [1]), "must be finite"),
        (build_path(["2024-01-31"], [1]), "not dates"),
        (build_path([3], [1]).assign(id=7), "not among the patients: 7"),
        (build_path([3], [1]).assign(severe=0), r"\(modulator\); got severe"),
    ],
)
def test_invalid_future_covariates_are_refused(future, message):
    with pytest.raises(InputError, match=message):
        simstudy.predict_risk(build_fit(), build_cohort([0], [0]), future_covariates=future)


def test_covariate_without_a_known_history_is_refused():
    with pytest.raises(InputError, match="no value at or before the landmark"):
        simstudy.predict_risk(build_fit(), build_cohort([2.3], [1]), now=NOW)
    with pytest.raises(InputError, match="no value at or before the landmark"):
        simstudy.predict_risk(build_fit(), VISITS[2:], now=1, time_varying=build_path([1.5], [1]))
    with pytest.raises(InputError, match="time_varying"):
        simstudy.predict_risk(build_fit(), VISITS.assign(modulator=[0, 0, 1, 1, 1]))
    cohort = build_cohort([0, 3], [0, 1])
    paths = dict.fromkeys(["modulator", "severe"], cohort.covariate_paths["modulator"])
    with pytest.raises(InputError, match="'severe' is fixed in time in the fit"):
        simstudy.predict_risk(build_fit(), replace(cohort, covariates={}, covariate_paths=paths))


@pytest.mark.parametrize("term", ["modulator", "I(time > start)"])
def test_each_panel_is_the_prediction_at_its_own_landmark(term):
    fit, cohort = build_fit(term), build_cohort([0, 1.1], [0, 1])
    cohort = replace(cohort, covariates={**cohort.covariates, "start": np.array([1.1])})
    figure = simstudy.plot_prediction(fit, cohort, horizon=3, panels=2, draws=0)
    lines = [x for axes in figure.axes for x in axes.lines if x.get_label()[:4] in ("Fore", "Risk")]
    actual = np.reshape([line.get_ydata()[-1] for line in lines], (3, 2))
    never_treated = VISITS.assign(modulator=0, start=99)
    for column, data, now in zip(actual.T, (never_treated, cohort), (0, 2.6), strict=True):
        marker = simstudy.predict_marker(fit, data, now=now, horizons=3, draws=0)
        risk = simstudy.predict_risk(fit, data, now=now, horizons=3, draws=0)
        np.testing.assert_allclose(column, [*marker["mean"], *risk["risk"]], atol=1e-5)

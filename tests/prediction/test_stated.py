"""The worked examples of the cystic fibrosis model, through the public API."""

import math

import numpy as np
import pandas as pd
import pytest

import simstudy

REFERENCE_VALUES = {
    "marker.intercept": 82,
    "marker.time": -3.2,
    "marker.age_c": -0.6,
    "marker.severe": -8.0,
    "marker.time:severe": -1.1,
    "sigma": 6,
    "sd.intercept": 15,
    "sd.time": 2,
    "corr.intercept.time": 0.2,
    "baseline.intercept": math.log(0.08),
    "hazard.age_c": 0.035,
    "hazard.severe": 0.55,
    "assoc.value": -0.045,
}
FORMULAS = {"marker": "fev1 ~ time*severe + age_c", "hazard": "age_c + severe", "centre": 70}


def build_fit(**changes):
    return simstudy.stated_model(REFERENCE_VALUES | changes, **FORMULAS)


def build_visits(first_fev1, second_fev1, age):
    return pd.DataFrame(
        {"time": [0, 1], "fev1": [first_fev1, second_fev1], "age_c": age - 15, "severe": 1}
    )


def test_trajectory_matches_worked_example():
    covariates, u = {"age_c": np.array([2.0]), "severe": np.array([1.0])}, np.array([[-3, -0.5]])
    assert build_fit().model.marker.compute_trajectory(covariates, 0, 2.0, u) == pytest.approx(60.2)
    forecast = simstudy.predict_marker(build_fit(sigma=1e-4), build_visits(69.8, 65, 17))
    assert forecast.loc[0, ["time", "mean"]].tolist() == pytest.approx([2, 60.2], abs=1e-4)


def test_hazard_ratios_match_worked_examples():
    ratio = simstudy.hazard_ratio(-0.045, 0.018, 10)
    assert (ratio.estimate, ratio.lower, ratio.upper) == pytest.approx(
        (0.638, 0.448, 0.907), abs=5e-4
    )
    assert build_fit().hazard_ratio(10).estimate == pytest.approx(0.638, abs=5e-4)
    assert build_fit(**{"assoc.value": -0.03}).hazard_ratio(5).estimate == pytest.approx(
        0.861, abs=5e-4
    )


def test_hazard_and_risk_with_constant_fev1():
    risk = simstudy.predict_risk(build_fit(sigma=1e-4), build_visits(55, 55, 20), horizons=1)
    assert risk.loc[0, ["risk", "lower", "upper"]].tolist() == pytest.approx([0.277] * 3, abs=5e-4)
    assert -math.log1p(-risk.loc[0, "risk"]) == pytest.approx(0.324, abs=5e-4)


def test_six_month_risk_with_constant_hazard():
    values = {"baseline.intercept": math.log(0.2), "assoc.value": 0, "hazard.severe": 0}
    risk = simstudy.predict_risk(build_fit(**values), build_visits(70, 60, 15), horizons=0.5)
    assert risk.loc[0, "risk"] == pytest.approx(0.0952, abs=5e-5)


def test_stated_model_has_parameter_keys():
    fit = build_fit()
    assert fit.keys == fit.model.specification.keys

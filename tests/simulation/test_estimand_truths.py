"""Discontinuation and the truths of estimands, compared with closed forms and simulated trials."""

import math

import numpy as np
import pytest
from scipy import integrate, optimize

from simstudy import InputError, LungHealthStudy, simulate
from simstudy.core.estimands import (
    EstimandTruth,
    MarginalHazardRatio,
    MeanDifference,
    RiskDifference,
    RmstDifference,
    UnsupportedEstimandError,
)

ARM = {"covariates.treated.distribution": "arm"}
HOMOGENEOUS = ARM | {"covariates.age_c": False, "covariates.severe": False, "assoc.value": 0}


def compute_truth(keys, estimand):
    return simulate(patients=2, **keys).truth.generator.compute_estimand_truth(estimand)


@pytest.mark.parametrize("effect", ["lost", "kept"])
def test_discontinuation_ends_the_effects_on_marker_and_hazard(effect):
    keys = HOMOGENEOUS | {
        "marker.time:treated": 2,
        "hazard.treated": -1,
        "baseline.rate": 1e-9,
        "censoring.rate": 0,
        "discontinuation": {"rate": 0.3, "effect": effect},
    }
    cohort = simulate(patients=100, **keys)
    stop = np.full(100, np.inf)
    patient_index, time = cohort.covariate_paths["discontinued"].list_changes()
    stop[patient_index] = time
    intercept, slope = cohort.truth.random_effects.T
    treated = cohort.covariates["treated"]
    years_of_effect = np.minimum(stop, 3) if effect == "kept" else 3 * (stop > 3)
    expected = 82 + intercept + (slope - 3.2) * 3 + 2 * treated * years_of_effect
    assert cohort.truth.latent(np.arange(100), 3.0) == pytest.approx(expected)
    expected = 1e-9 * (3 - treated * np.minimum(stop, 3) * (1 - math.exp(-1)))
    assert cohort.truth.risk(np.arange(100), 0, 3) == pytest.approx(expected, rel=1e-6, abs=0)
    assert "discontinued" not in cohort.model.marker + cohort.model.hazard


def test_discontinuation_depends_on_accepted_random_effects_of_entrants():
    keys = ARM | {
        "entry": {"distribution": "uniform", "low": 8, "high": 8},
        "discontinuation": {"rate": 0.1, "depends_on": "slope", "strength": -1},
        "patients": 3000,
    }
    cohorts = [simulate(**keys, conditional_on_entry=flag) for flag in (True, False)]
    actual, expected = (x.covariate_paths["discontinued"].values.sum() / 3000 for x in cohorts)
    assert actual == pytest.approx(expected, abs=0.04)


def test_mean_differences_match_closed_forms():
    keys = ARM | {"marker.time:treated": 2, "discontinuation.rate": 0.2}
    hypothetical = compute_truth(keys, MeanDifference(time=3, strategy="hypothetical"))
    assert (hypothetical.value, hypothetical.mcse) == (pytest.approx(6), 0)
    for effect, expected in (("lost", 6 * math.exp(-0.6)), ("kept", -10 * math.expm1(-0.6))):
        actual = compute_truth(keys | {"discontinuation.effect": effect}, MeanDifference(time=3))
        assert abs(actual.value - expected) < 4 * actual.mcse < 0.08


def test_while_alive_mean_matches_integral_over_random_intercept():
    keys = HOMOGENEOUS | {
        "marker": {"intercept": 70, "time": 0, "treated": 5},
        "sd.time": False,
        "assoc.value": -0.045,
    }
    intercept = np.linspace(-120, 120, 2001)

    def compute_survivor_mean(shift):
        survival = np.exp(-4 * 0.08 * np.exp(-0.045 * (intercept + shift)))
        return np.average(intercept + shift, weights=survival * np.exp(-(intercept**2) / 450))

    actual = compute_truth(keys, MeanDifference(time=4, strategy="while_alive"))
    expected = compute_survivor_mean(5) - compute_survivor_mean(0)
    assert abs(actual.value - expected) < 4 * actual.mcse < 0.02


def test_event_estimands_match_closed_forms_for_competing_causes():
    keys = HOMOGENEOUS | {
        "causes": ["transplant", "death"],
        "baseline.transplant": {"rate": 0.1, "shape": 0.5},
        "baseline.death.rate": 0.2,
        "hazard.death.treated": -0.7,
    }
    rates = np.array([0.2, 0.2 * math.exp(-0.7)])

    def compute_survival(time):
        return np.exp(-0.1 * math.sqrt(time) - rates * time)

    def compute_score(log_ratio, time):
        weights = compute_survival(time) * [1, math.exp(log_ratio)]
        densities = compute_survival(time) * (rates + 0.05 / math.sqrt(time))
        return densities[1] - densities.sum() * weights[1] / weights.sum()

    def integrate_score(log_ratio):
        return integrate.quad(lambda root: root * compute_score(log_ratio, root**2), 0, 2)[0]

    rmst = integrate.quad_vec(compute_survival, 0, 4)[0]
    expected_values = {
        RiskDifference(time=4): -np.diff(compute_survival(4))[0],
        RiskDifference(time=4, cause="death"): np.diff(rates * rmst)[0],
        RmstDifference(time=4): np.diff(rmst)[0],
        MarginalHazardRatio(time=4, cause="death"): -0.7,
        MarginalHazardRatio(time=4): optimize.brentq(integrate_score, -1, 0),
    }
    for estimand, expected in expected_values.items():
        assert compute_truth(keys, estimand).value == pytest.approx(expected, rel=2e-4)


def test_risk_difference_matches_simulated_trial_with_discontinuation():
    keys = ARM | {
        "marker.time:treated": 2,
        "hazard.treated": -0.7,
        "discontinuation": {"rate": 0.3, "depends_on": "latent"},
        "censoring.rate": 0,
        "visits.times": [],
    }
    cohort = simulate(patients=60_000, **keys)
    has_event, treated = (cohort.status > 0) & (cohort.time <= 3), cohort.covariates["treated"] == 1
    actual = compute_truth(keys, RiskDifference(time=3))
    expected = has_event[treated].mean() - has_event[~treated].mean()
    assert actual.value == pytest.approx(expected, abs=0.012)


def test_null_effect_is_exactly_zero_even_if_discontinuation_differs_by_arm():
    keys = ARM | {"marker.time:treated": 0, "hazard.discontinuation.treated": 1}
    assert compute_truth(keys, MeanDifference(time=2, strategy="while_alive")) == EstimandTruth(0)


def test_lhs_has_estimands_and_discontinuation():
    generator = LungHealthStudy(treatment={"slope": 0.015}, discontinuation={"rate": 0.2})
    actual = generator.compute_estimand_truth(MeanDifference(time=2))
    assert actual.value == pytest.approx(0.03 * math.exp(-0.4), abs=4 * actual.mcse)


@pytest.mark.parametrize(
    ("keys", "estimand", "error", "message"),
    [
        ({}, RmstDifference(time=1), InputError, "no fixed covariate 'treated'"),
        (ARM, RmstDifference(time=1, levels=(0, 2)), InputError, "not a level"),
        (ARM, RiskDifference(time=1, cause="death"), InputError, "no cause 'death'"),
        (ARM, MeanDifference(time=1, marker="bmi"), InputError, "no marker 'bmi'"),
        (
            ARM | {"baseline.rate": 0},
            MarginalHazardRatio(time=1),
            UnsupportedEstimandError,
            "no ev",
        ),
        (
            ARM | {"entry": {"distribution": "uniform", "low": 0, "high": 1}},
            MeanDifference(time=1),
            UnsupportedEstimandError,
            "delayed entry",
        ),
    ],
)
def test_undefined_estimands_are_rejected(keys, estimand, error, message):
    with pytest.raises(error, match=message):
        compute_truth(keys, estimand)

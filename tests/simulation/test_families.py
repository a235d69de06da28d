"""Families, detection limits, variability and serial errors, compared with SciPy."""

import math

import numpy as np
import pytest
from scipy import special, stats

from simstudy import InputError, preview, simulate
from simstudy.core.fitted_parameters import FittedParameters

SECOND_MARKER = {
    "response": ["fev1", "y"],
    "marker.y": {"intercept": 0.5, "time": -0.2},
    "sd.y.intercept": 0.7,
    "patients": 300,
}
CONTINUOUS = {"sigma": {"fev1": 6, "y": 0.5}, "centre": {"fev1": 70, "y": 0}}
EXPOSURE = {"measurement.y.exposure": {"distribution": "uniform", "low": 0.5, "high": 3}}


class StubEstimator:
    def __init__(self, **options):
        vars(self).update(options)


def get_latent(cohort, marker):
    return cohort.truth.latent(cohort.visit_patient, cohort.visit_time, marker)


def compute_truths(keys, names, **options):
    generator = simulate(**keys | {"patients": 5}).truth.generator
    return generator.truth(FittedParameters(names, StubEstimator(**options)))


@pytest.mark.parametrize(
    ("keys", "build_distribution"),
    [
        ({"family.y": "binomial"}, lambda eta: stats.bernoulli(special.expit(eta))),
        ({"family.y": "poisson"} | EXPOSURE, lambda eta: stats.poisson(np.exp(eta))),
        (
            {"family.y": "negative_binomial", "errors.y.size": 1.5} | EXPOSURE,
            lambda eta: stats.nbinom(1.5, 1.5 / (1.5 + np.exp(eta))),
        ),
    ],
)
def test_discrete_marker_has_uniform_randomised_quantiles(keys, build_distribution):
    cohort = simulate(**SECOND_MARKER | keys)
    offset = np.log(cohort.measurements.get("y_exposure", 1))
    distribution = build_distribution(get_latent(cohort, "y") + offset)
    values = cohort.measurements["y"]
    quantiles = np.random.default_rng(1).uniform(*distribution.cdf([values - 1, values]))
    assert stats.kstest(quantiles, "uniform").pvalue > 0.001
    marker = cohort.model.markers["y"]
    assert marker.family == keys["family.y"]
    assert marker.formula.endswith("offset(log(y_exposure))") == (marker.family != "binomial")
    assert not cohort.model.markers["fev1"].has_family


def test_student_t_errors_have_scale_sigma():
    cohort = simulate(family="student_t", errors={"df": 1.5})
    errors = cohort.measurements["fev1"] - get_latent(cohort, "fev1")
    assert stats.kstest(errors, stats.t(1.5, scale=6).cdf).pvalue > 0.001


def test_detection_limits_censor_the_values_beyond_them():
    generator = simulate(measurement={"fev1": {"missing": 0.1}}).truth.generator
    limits = {"fev1": {"missing": 0.1, "lower_limit": 50, "upper_limit": 90}}
    exact = generator.simulate(np.random.default_rng(1)).measurements["fev1"]
    cohort = generator.parse({"measurement": limits}).simulate(np.random.default_rng(1))
    assert np.array_equal(cohort.measurements["fev1"], np.clip(exact, 50, 90))
    assert np.array_equal(cohort.censoring["fev1"], 1 * (exact > 90) - (exact < 50))


def test_log_sigma_scales_errors_and_enters_hazard():
    keys = {"sd.log_sigma": 0.5, "corr.intercept.log_sigma": -0.4, "assoc.log_sigma": 0.8}
    cohort = simulate(patients=3000, visits={"gap": 2}, **keys)
    intercept, _, log_sigma = cohort.truth.random_effects.T
    errors = cohort.measurements["fev1"] - get_latent(cohort, "fev1")
    standardised = errors / (6 * np.exp(log_sigma[cohort.visit_patient]))
    assert stats.kstest(standardised, "norm").pvalue > 0.001
    assert log_sigma.std() == pytest.approx(0.5, abs=0.025)
    assert np.corrcoef(intercept, log_sigma)[0, 1] == pytest.approx(-0.4, abs=0.05)
    patient = np.arange(3000)
    covariates = 0.035 * cohort.covariates["age_c"] + 0.55 * cohort.covariates["severe"]
    log_ratio = covariates - 0.045 * (cohort.truth.latent(patient, 2.0) - 70) + 0.8 * log_sigma
    assert cohort.truth.hazard(patient, 2.0) == pytest.approx(0.08 * np.exp(log_ratio))
    assert simulate(patients=5, variability=False, **keys).truth.random_effects.shape == (5, 2)


def test_serial_errors_are_set_by_marker():
    keys = {"serial.y": "exponential", "errors.y.range": 2, "visits.times": [1], "patients": 5000}
    cohort = simulate(**SECOND_MARKER | CONTINUOUS | keys)
    later = np.flatnonzero(cohort.visit_time == 1)
    for marker, expected in (("fev1", 0), ("y", 0.5 * math.exp(-1 / 2))):
        errors = cohort.measurements[marker] - get_latent(cohort, marker)
        actual = np.corrcoef(errors[later], errors[later - 1])[0, 1]
        assert actual == pytest.approx(expected, abs=0.045)


def test_truths_of_several_markers_with_variability_and_serial_errors():
    expected = {
        "sd.y.intercept": 0.7,
        "sd.y.log_sigma": 0.3,
        "corr.y.intercept.y.log_sigma": 0.2,
        "assoc.y.log_sigma": 0.4,
        "errors.fev1.serial": 0.6,
        "errors.fev1.range": 2,
    }
    keys = SECOND_MARKER | CONTINUOUS | expected
    expected |= {"assoc.fev1.value": -0.045, "sd.fev1.log_sigma": 0, "sigma.y": 0.5}
    assert compute_truths(keys, expected) == expected


def test_fit_without_variability_is_scored_on_conditional_coefficients():
    names = ["sigma", "baseline.intercept", "assoc.value"]
    keys = {"variability": True, "assoc.log_sigma": 0.8}
    assert compute_truths(keys, names) == {"assoc.value": -0.045}


def test_truth_of_sigma_is_scale_or_sd_as_the_fitted_family_requires():
    names = ["sigma", "errors.df"]
    by_scale = {"family": "student_t", "errors.df": 3}
    by_sd = {"errors.distribution": "t", "errors.df": 3}
    assert compute_truths(by_scale, names) == {"sigma": 6, "errors.df": 3}
    actual = compute_truths(by_scale, ["sigma"], family="gaussian")
    assert actual["sigma"] == pytest.approx(stats.t(3, scale=6).std())
    actual = compute_truths(by_sd, names, family="student_t")
    assert stats.t(actual["errors.df"], scale=actual["sigma"]).std() == pytest.approx(6)


def test_fit_with_another_link_has_no_truth_on_the_link_scale():
    keys = SECOND_MARKER | {"family.y": "negative_binomial", "assoc.y.value": 0.3}
    expected = {"marker.y.time": -0.2, "assoc.y.value": 0.3, "assoc.fev1.value": -0.045}
    assert compute_truths(keys, [*expected, "errors.y.size"]) == expected | {"errors.y.size": 2}
    assert compute_truths(keys, expected, family={"y": "poisson"}) == expected
    assert compute_truths(keys, expected, family="gaussian") == {}


def test_preview_shows_count_marker_as_rate():
    figure = preview(**SECOND_MARKER | EXPOSURE | {"family.y": "poisson", "baseline.rate": 0})
    measured, latent = figure.axes[3].lines
    expected = math.exp(0.5 + 0.7**2 / 2)
    assert measured.get_ydata()[0] == pytest.approx(expected, rel=0.06)
    assert latent.get_ydata()[0] == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"family.z": "poisson"}, "'z', which is no marker"),
        ({"family.y": "gamma"}, "negative_binomial"),
        ({"family": "poisson"}, "on the log scale"),
        ({"family.y": "binomial"} | CONTINUOUS, "has no sigma"),
        (CONTINUOUS | EXPOSURE, "only a discrete marker"),
        ({"family.y": "poisson", "measurement.y.exposure": 0}, "positive distribution"),
        ({"family.y": "poisson", "measurement.y.lower_limit": 1}, "only a continuous marker"),
        ({"family.y": "poisson", "errors.y.size": 3}, "size has no effect"),
        ({"family.y": "poisson", "variability": ["y"]}, "has no error SD"),
        ({"family.y": "poisson", "serial.y": "exponential"}, "serial has no effect"),
        ({"serial": "exponential", "errors.serial": 0} | CONTINUOUS, "errors.serial is 0"),
        ({"errors.serial": 0.2, "errors.fev1.serial": 0.3} | CONTINUOUS, "Give one"),
        ({"assoc.log_sigma": 1} | CONTINUOUS, "no such association"),
    ],
)
def test_inconsistent_family_keys_are_rejected(keys, message):
    with pytest.raises(InputError, match=message):
        simulate(**SECOND_MARKER | keys)

"""Joint fits with recurrent events, families, variability and serial errors."""

import json
from dataclasses import replace

import numpy as np
import pytest
import reference

import simstudy
from simstudy import InputError
from simstudy.core.parameters import parse_parameter_names
from simstudy.estimators.joint import Joint
from simstudy.estimators.joint.specification import build_stated_model
from simstudy.estimators.mixed import Mixed
from simstudy.likelihood.joint import JointLikelihood
from simstudy.likelihood.rules import RULES, QuadratureRule
from simstudy.models.serialization import deserialize_model, serialize_model
from simstudy.numerics.quadrature import build_sinh_grid, multiply_grids

COUNTS = {
    "response": ["fev1", "y"],
    "family.y": "poisson",
    "marker.y": {"intercept": 0.5, "time": -0.2},
    "sd.y.intercept": 0.7,
}
LIMITS = {"measurement.fev1": {"lower_limit": 50}}


def simulate_cohort(seed=0, patients=150, **scenario):
    generator = simstudy.simulate(patients=patients, **scenario).truth.generator
    return generator.simulate(np.random.default_rng(seed))


@pytest.mark.parametrize(("name", "entry"), [("binary_marker",) * 2, ("recurrent", "frailty")])
def test_fit_matches_reference(name, entry):
    tables = {"recurrent_events": reference.load_recurrent_events()} if name == "recurrent" else {}
    options = reference.JOINT_CASES[name] | tables
    fit = simstudy.fit(*reference.load_tables(name), baseline="weibull", **options)
    expected = reference.load_expected(name)[entry]
    assert fit.loglik == pytest.approx(expected["loglik"], abs=0.005)
    for parameter, target in expected["parameters"].items():
        reference.assert_estimate_matches(fit, parameter, target)


def test_frailty_without_variance_is_a_boundary_fit():
    cohorts = [simulate_cohort(seed, recurrent={"frailty": False}) for seed in range(12)]
    fits = [Joint(baseline="weibull").fit(cohort) for cohort in cohorts]
    assert all(fit.converged and np.isfinite(fit.estimate).all() for fit in fits)
    pairs = zip(fits, cohorts, strict=True)
    at_zero = [(fit, cohort) for fit, cohort in pairs if not fit.summary.estimate["sd.frailty"]]
    assert at_zero
    for fit, cohort in at_zero:
        nested = Joint(baseline="weibull", recurrent={"frailty": False}).fit(cohort)
        assert fit.loglik == pytest.approx(nested.loglik, abs=0.005)
        assert fit.summary.se[["sd.frailty", "assoc.frailty"]].isna().all()
        assert any("frailty" in note for note in fit.notes)
        reference.assert_estimate_matches(fit, "assoc.value", nested.summary.loc["assoc.value"])


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        ({}, {"serial": "exponential"}),
        ({}, {"family": "student_t"}),
        ({}, {"variability": True}),
        (COUNTS, {"family": {"y": "negative_binomial"}}),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_unnecessary_part_converges_and_loses_no_likelihood(scenario, options, seed):
    cohort = simulate_cohort(seed, **scenario)
    fit, nested = (Joint(baseline="weibull", **x).fit(cohort) for x in (options, {}))
    assert fit.converged
    assert nested.loglik - 0.05 < fit.loglik < nested.loglik + 8


def test_fit_covers_heavy_tails_of_the_posterior(monkeypatch):
    scenario = {"visits": {"gap": 1}, "family": "student_t", "errors": {"df": 2.5}}
    maximum = Joint(baseline="weibull").find_maximum(simulate_cohort(**scenario))
    dense = multiply_grids(*(build_sinh_grid(count, is_symmetric=True) for count in (121, 81)))
    monkeypatch.setattr("simstudy.likelihood.joint.build_grid", lambda *_: dense)
    theta = maximum.state.predicted_theta
    expected = JointLikelihood(maximum.likelihood.data, RULES[3], theta).evaluate(theta, 0).value
    assert maximum.log_likelihood == pytest.approx(expected, abs=0.005)


def test_fit_refines_every_axis_that_needs_it():
    """Three count markers and a frailty make four axes far from normal."""
    names = ["a", "b", "c"]
    scenario = {"response": ["fev1", *names], "recurrent": True, "sd.frailty": 0.8}
    for name in names:
        scenario[f"family.{name}"], scenario[f"sd.{name}.intercept"] = "poisson", 1.0
        scenario[f"marker.{name}"] = {"intercept": -1.0}
    cohort = simulate_cohort(patients=96, visits={"gap": 1}, **scenario)
    formulas = {"marker": ["fev1 ~ time", *(f"{name} ~ 1" for name in names)], "random": "1"}
    maximum = Joint(baseline="exponential", correlated=False, **formulas).find_maximum(cohort)
    theta, rule = maximum.state.predicted_theta, QuadratureRule(13, 13, (8, 8, 8, 4), 10)
    expected = JointLikelihood(maximum.likelihood.data, rule, theta).evaluate(theta, 0).value
    assert maximum.log_likelihood == pytest.approx(expected, abs=0.005)


def test_fit_notes_a_serial_range_beyond_follow_up():
    is_beyond = []
    for seed in range(6):
        cohort = simulate_cohort(seed, sigma=15, errors={"serial": 0.9, "range": 6})
        fit = Joint(baseline="weibull", serial="exponential").fit(cohort)
        is_beyond.append(fit.summary.estimate["errors.range"] > cohort.time.max())
        assert any("longer than follow-up" in note for note in fit.notes) == is_beyond[-1]
    assert set(is_beyond) == {False, True}


def test_fit_does_not_depend_on_the_size_of_groups(monkeypatch):
    cohort = simulate_cohort(recurrent={"duration": 0.05}, **LIMITS, **{"sd.frailty": 0.6})
    expected = Joint(baseline="weibull", robust=True).fit(cohort)
    monkeypatch.setattr("simstudy.likelihood.data._MAX_GROUP_SIZE", 20)
    fit = Joint(baseline="weibull", robust=True).fit(cohort)
    assert fit.loglik == pytest.approx(expected.loglik, abs=0.005)
    for name, target in expected.summary.iterrows():
        reference.assert_estimate_matches(fit, name, target)


def test_standard_errors_under_variability_match_a_fine_rule():
    """The scores of a log sigma's correlations are cubic, so three nodes miss their variance."""
    scenario = {"sd.log_sigma": 0.44, "corr.intercept.log_sigma": -0.2, "assoc.log_sigma": 0.84}
    for seed in range(3):
        cohort = simulate_cohort(seed, **scenario)
        maximum = Joint(baseline="weibull", variability=True).find_maximum(cohort)
        theta = maximum.state.theta
        fine = JointLikelihood(maximum.likelihood.data, QuadratureRule(15, 15, (9, 9), 15), theta)
        expected = np.sqrt(fine.evaluate(theta).covariance.diagonal())
        np.testing.assert_allclose(
            np.sqrt(maximum.state.covariance.diagonal()), expected, rtol=0.01
        )


def test_counts_in_the_thousands_converge():
    cohort = simulate_cohort(**COUNTS | {"marker.y": {"intercept": 8.0, "time": -0.2}})
    row = Joint(baseline="weibull").fit(cohort).summary.loc["marker.y.time"]
    assert row["estimate"] == pytest.approx(-0.2, abs=4 * row["se"])


def test_reported_values_and_json_rebuild_the_model():
    scenario = COUNTS | {"recurrent": {"time_scale": "gap"}, "sd.frailty": 0.6}
    cohort = simulate_cohort(patients=80, **scenario)
    joint = Joint(
        marker=["fev1 ~ time", "y ~ time"],
        random="1",
        family={"y": "negative_binomial"},
        hazard="severe",
        centre=0,
        baseline="weibull",
        serial="exponential",
        recurrent={"time_scale": "gap"},
    )
    fit = joint.fit(cohort)
    restored = deserialize_model(json.loads(json.dumps(serialize_model(fit.model))))
    stated = build_stated_model(joint, dict(zip(fit.parameters, fit.estimate, strict=True)))
    assert restored.specification == fit.model.specification
    np.testing.assert_allclose(stated.specification.to_reported(stated.theta)[0], fit.estimate)
    assert parse_parameter_names(fit.parameters) == fit.keys


@pytest.mark.parametrize(
    ("scenario", "estimator", "message"),
    [
        ({}, Joint(recurrent=True), "recurrent_events"),
        ({}, Joint(family="binomial"), "must be 0 or 1"),
        ({}, Joint(family="poisson"), "must be a count"),
        ({}, Joint(family="student_t", serial="exponential"), "gaussian `family`"),
        ({}, Joint(association=["log_sigma"]), "needs `variability`"),
        ({}, Joint(marker="fev1 ~ time + offset(age_c)"), "binary or count"),
        ({}, Joint(variability=["bmi"]), "no marker"),
        (COUNTS, Joint(variability=["y"]), "mean determines its variance"),
        (COUNTS, Mixed(), "only the joint model"),
        (LIMITS, Mixed(), "detection limit"),
        (LIMITS, Joint(family="student_t"), "closed form"),
        (LIMITS, Joint(serial="exponential"), "closed form"),
        (LIMITS, Joint(marker="I(-fev1) ~ time"), "its logarithm"),
    ],
)
def test_fit_refuses_a_part_that_does_not_apply(scenario, estimator, message):
    with pytest.raises(InputError, match=message):
        estimator.fit(simulate_cohort(patients=60, **scenario))


def test_recurrent_false_ignores_the_recurrent_events():
    cohort = simulate_cohort(recurrent=True)
    expected = Joint().fit(replace(cohort, recurrences=None))
    assert Joint(recurrent=False).fit(cohort).loglik == expected.loglik

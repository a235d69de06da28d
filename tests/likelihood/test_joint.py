"""Each variant's likelihood against its definition; derivatives against finite differences."""

import numpy as np
import pytest
from finite_differences import assert_derivatives_match
from hypothesis import given, settings
from hypothesis import strategies as st
from joint_by_definition import build_arbitrary_cohort, compute_log_likelihood

from simstudy.estimators.joint import Joint
from simstudy.estimators.joint.specification import build_joint_data
from simstudy.estimators.reporting import build_fit
from simstudy.likelihood.joint import JointLikelihood
from simstudy.likelihood.kernel import GRADIENT, VALUE
from simstudy.likelihood.rules import RULES

BASE_OPTIONS = {"marker": "y ~ time*group + x", "hazard": "x", "baseline": "weibull", "centre": 0.7}
QUADRATIC_MARKER = "y ~ time + I(time**2) + time:group"
CHANGE_POINT_MARKER = "y ~ time + pmax(time - 2, 0)"
VARIANTS = {
    "weibull": {},
    "exponential": {"baseline": "exponential"},
    "gompertz": {"baseline": "gompertz"},
    "piecewise": {"baseline": "piecewise", "knots": [1.0, 2.5]},
    "spline": {"baseline": "spline", "knots": [0.2, 1.0, 2.5, 6.0]},
    "no association": {"association": []},
    "slope": {"association": ["value", "slope"], "marker": QUADRATIC_MARKER},
    "area": {"association": ["area"], "marker": QUADRATIC_MARKER},
    "lagged": {"association": ["lagged", "value"], "lag": 0.8},
    "shared": {"association": ["shared"]},
    "interaction": {"association": ["value*group", "slope:x"]},
    "change point": {
        "association": ["slope", "area", "lagged"],
        "lag": 0.5,
        "marker": CHANGE_POINT_MARKER,
    },
    "one effect": {"random": "1"},
    "three effects": {"random": "time + I(time**2)", "marker": QUADRATIC_MARKER},
    "four effects": {"random": "time + I(time**2) + time:x"},
    "competing": {"competing": True},
    "strata": {"strata": "group"},
    "dropout": {"dropout": {"association": ["value", "slope"], "hazard": "group"}},
    "visits": {"visits": {"baseline": "gompertz"}},
    "delayed": {"delayed": True},
    "everything": {
        "delayed": True,
        "competing": True,
        "strata": "group",
        "dropout": True,
        "visits": True,
        "baseline": "piecewise",
        "knots": [1.5],
        "association": ["value", "area:x"],
    },
}


def build_likelihood(seed, rule_index, delayed=False, patient_count=21, **options):
    """Return a likelihood, an arbitrary `theta`, the cohort, `theta` by name, and the options."""
    cohort, options = build_arbitrary_cohort(seed, patient_count, delayed), BASE_OPTIONS | options
    data = build_joint_data(Joint(**options), cohort)
    specification, marker = data.specification, data.specification.markers
    theta = np.random.default_rng(seed).uniform(-0.25, 0.25, len(specification.names))
    rows, columns = marker.random_effects.entry_indices
    theta[marker.cholesky_slice] += rows == columns
    theta[marker.cholesky_slice] *= 0.35**rows
    for index, name in enumerate(specification.names):
        theta[index] -= 1.5 * (
            name.startswith("baseline") and ("intercept" in name or "piece" in name)
        )
        theta[index] *= 0.3 if "**2" in name or "area" in name else 1
    fit = build_fit(specification, theta, np.eye(len(theta)), keys=specification.keys)
    values = dict(zip(fit.parameters, fit.estimate, strict=True))
    return JointLikelihood(data, RULES[rule_index], theta), theta, cohort, values, options


@pytest.mark.parametrize("name", VARIANTS)
def test_evaluate_matches_brute_force_integral(name):
    patient_count, node_count = {"three effects": (10, 21), "four effects": (5, 17)}.get(
        name, (21, 41)
    )
    likelihood, theta, cohort, values, options = build_likelihood(
        1, 4, patient_count=patient_count, **VARIANTS[name]
    )
    expected = compute_log_likelihood(cohort, values, node_count, **options)
    assert likelihood.evaluate(theta).value == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("name", VARIANTS)
def test_derivatives_match_finite_differences(name):
    likelihood, theta, *_ = build_likelihood(2, 3, **VARIANTS[name])
    assert_derivatives_match(likelihood, theta)


@settings(max_examples=12)
@given(
    seed=st.integers(0, 2**32 - 1),
    patient_count=st.integers(7, 35),
    baseline=st.sampled_from(["exponential", "weibull", "gompertz", "piecewise", "spline"]),
    association=st.lists(
        st.sampled_from(["value", "slope", "area", "lagged", "shared"]), unique=True
    ),
    flags=st.fixed_dictionaries(
        dict.fromkeys(["delayed", "competing", "dropout", "visits"], st.booleans())
    ),
)
def test_evaluate_matches_brute_force_integral_for_random_options(
    seed, baseline, flags, **other_options
):
    knots = {"knots": [0.3, 1.5, 6.0]} if baseline in ("piecewise", "spline") else {}
    likelihood, theta, cohort, values, options = build_likelihood(
        seed, 4, baseline=baseline, lag=0.6, **knots, **flags, **other_options
    )
    expected = compute_log_likelihood(cohort, values, **options)
    assert likelihood.evaluate(theta).value == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["weibull", "everything"])
def test_evaluate_is_independent_of_derivative_order(name):
    likelihood, theta, *_ = build_likelihood(2, 1, **VARIANTS[name])
    full = likelihood.evaluate(theta)
    likelihood.evaluate(theta + 0.1)
    assert likelihood.evaluate(theta, VALUE).value == full.value
    np.testing.assert_array_equal(likelihood.evaluate(theta, GRADIENT).gradient, full.gradient)


@pytest.mark.parametrize("patient", [0, 4, 17])
def test_compute_scores_matches_finite_differences_per_patient(patient):
    likelihood, theta, cohort, values, options = build_likelihood(3, 4, delayed=True, dropout=True)
    scores = dict(zip(values, likelihood.compute_scores(theta)[patient], strict=True))
    scores["sigma"] /= values["sigma"]
    for name in (name for name in values if not name.startswith(("sd.", "corr."))):
        upper, lower = (
            compute_log_likelihood(
                cohort.select_patients(np.array([patient])),
                values | {name: values[name] + step},
                **options,
            )
            for step in (1e-5, -1e-5)
        )
        assert scores[name] == pytest.approx((upper - lower) / 2e-5, abs=1e-5), name

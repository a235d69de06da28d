"""The coordinates and the prior, against the model's own maps and SciPy's densities."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from finite_differences import assert_derivatives_match
from joint_by_definition import build_arbitrary_cohort
from scipy import stats

from simstudy.core.cohort import Recurrences
from simstudy.core.errors import InputError
from simstudy.estimators.bayes import JointBayes
from simstudy.estimators.bayes.coordinates import PosteriorCoordinates
from simstudy.estimators.bayes.distributions import PriorDistribution
from simstudy.estimators.bayes.posterior import JointPosterior
from simstudy.estimators.bayes.priors import JointPrior
from simstudy.estimators.joint.specification import build_joint_data
from simstudy.numerics.newton import NewtonState

VARIANTS = {
    "frailty": {"recurrent": True, "family": "student_t"},
    "serial": {"serial": "exponential", "variability": True},
    "count": {"marker": ["count ~ time", "y ~ time"], "family": {"count": "negative_binomial"}},
    "blocks": {"marker": ["y ~ time", "count ~ time"], "correlated": False, "variability": ["y"]},
}


@cache
def build_data(name):
    cohort = build_arbitrary_cohort(4, 10, False)
    counts = np.random.default_rng(0).poisson(3, len(cohort.visit_time)).astype(float)
    cohort = replace(
        cohort,
        measurements={"y": cohort.measurements["y"], "count": counts},
        recurrences=Recurrences(np.arange(len(cohort)), cohort.time / 2, cohort.time / 2),
    )
    options = {"marker": "y ~ time", "hazard": "x", "baseline": "weibull", "recurrent": False}
    return build_joint_data(JointBayes(**options | VARIANTS[name]), cohort)


def build_prior(name, given):
    coordinates = PosteriorCoordinates(build_data(name).specification)
    information = np.eye(len(coordinates.specification.keys))
    given = {key: PriorDistribution.parse(text) for key, text in given.items()}
    return coordinates, JointPrior(coordinates, build_data(name), information, given)


@pytest.mark.parametrize("name", VARIANTS)
def test_coordinates_agree_with_the_maps_of_the_model(name):
    specification = build_data(name).specification
    coordinates = PosteriorCoordinates(specification)
    positions = np.random.default_rng(1).uniform(-1, 1, (5, len(specification.keys)))
    for position, theta, values in zip(
        positions, coordinates.to_theta(positions), coordinates.to_reported(positions), strict=True
    ):
        np.testing.assert_allclose(values, specification.to_reported(theta)[0])
        np.testing.assert_allclose(coordinates.to_identified_theta(values), theta)
        theta[specification.markers.cholesky_slice] *= -1
        theta[specification.frailty_indices] *= -1
        actual = coordinates.find_nearby_position(theta, np.full(len(theta), 0.01))
        np.testing.assert_allclose(actual, position)


@pytest.mark.parametrize("name", VARIANTS)
def test_density_is_that_of_the_reported_values_times_the_jacobian(name):
    specification = build_data(name).specification
    choices = {
        "sigma": ("lognormal(0.2, 0.7)", stats.lognorm(0.7, scale=np.exp(0.2))),
        "sd": ("student_t(3, 0, 2)", stats.t(3, 0, 2)),
        "errors": ("gamma(3, 2)", stats.gamma(3, scale=0.5)),
        "serial": ("beta(2, 5)", stats.beta(2, 5)),
    }
    normal = "normal(0.5, 2)", stats.norm(0.5, 2)
    marginals = {
        key.name: choices.get(key.term) or choices.get(key.block, normal)
        for key in specification.keys
        if key.block != "corr"
    }
    given = {key: text for key, (text, _) in marginals.items()}
    coordinates, prior = build_prior(name, given | {"corr": "lkj(1.7)"})
    effects = specification.markers.random_effects

    def compute_expected(position):
        values = dict(zip(specification.names, coordinates.to_reported(position), strict=True))
        steps = 1e-5 * np.eye(len(position))
        jacobian = coordinates.to_reported(position + steps) - coordinates.to_reported(
            position - steps
        )
        cholesky = effects.to_cholesky(
            coordinates.to_theta(position)[specification.markers.cholesky_slice]
        )
        factor = cholesky / np.linalg.norm(cholesky, axis=1, keepdims=True)
        return (
            sum(distribution.logpdf(values[key]) for key, (_, distribution) in marginals.items())
            + 0.7 * np.linalg.slogdet(factor @ factor.T)[1]
            + np.linalg.slogdet(jacobian)[1]
        )

    positions = np.random.default_rng(2).uniform(-1, 1, (4, len(specification.keys)))
    differences = prior.compute_log_density(positions) - list(map(compute_expected, positions))
    assert np.ptp(differences) < 1e-6


def test_default_prior_of_a_marker_is_the_documented_g_prior():
    cohort = build_data("serial").cohort
    coordinates, prior = build_prior("serial", {})
    values = cohort.measurements["y"]
    matrix = np.column_stack([np.ones(len(values)), cohort.visit_time])
    covariance = (2.5 * values.std()) ** 2 * np.linalg.inv(matrix.T @ matrix / len(values))
    positions = np.zeros((5, len(coordinates.specification.keys)))
    positions[:, :2] = np.random.default_rng(3).normal(size=(5, 2))
    expected = stats.multivariate_normal([values.mean(), 0], covariance).logpdf(positions[:, :2])
    assert np.ptp(prior.compute_log_density(positions) - expected) < 1e-9


@pytest.mark.parametrize("name", ["frailty", "serial"])
def test_posterior_derivatives_match_finite_differences(name):
    coordinates, prior = build_prior(name, {})
    position = np.random.default_rng(4).uniform(-0.2, 0.2, len(prior.units))
    root = np.random.default_rng(5).normal(size=(len(position),) * 2)
    hessian = -root @ root.T

    def evaluate_quadratic(theta, order=None):
        return NewtonState(theta, theta @ hessian @ theta / 2, hessian @ theta, hessian)

    likelihood = SimpleNamespace(evaluate=evaluate_quadratic)
    posterior = JointPosterior(likelihood, prior, coordinates)
    assert_derivatives_match(posterior, position)
    gradient, value = posterior.compute_gradient(position)
    np.testing.assert_allclose(gradient, posterior.evaluate(position).gradient)
    assert value == pytest.approx(posterior.compute_log_densities(position[None])[0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"assoc.valeu": "normal(0, 1)"}, "Did you mean 'assoc.value'"),
        ({"assoc.value": "gamma(1, 1)"}, r"outside \(0, inf\)"),
        ({"sigma": "beta(1, 1)"}, r"outside \(0, 1\)"),
        ({"corr.intercept.time": "normal(0, 1)"}, "share one prior"),
        ({"sigma": "lkj(1)"}, "share one prior"),
        ({"sigma": "normal(0)"}, r"normal\(location, scale\)"),
        ({"sigma": "normal(0, 0)"}, "scale must be above 0"),
        ({"sigma": "normal(nan, 1)"}, "location must be finite"),
        ({"sigma": "nromal(0, 1)"}, "Did you mean 'normal'"),
    ],
)
def test_invalid_priors_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        build_prior("serial", given)


def test_nested_keys_of_a_study_file_are_joined():
    options = JointBayes.parse({"priors": {"assoc": {"value": "normal(0, 1)"}}})
    assert options.priors == {"assoc.value": "normal(0, 1)"}

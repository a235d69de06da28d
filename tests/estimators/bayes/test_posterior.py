from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

import simstudy
from simstudy.core.errors import FitError, InputError
from simstudy.estimators.bayes import JointBayes, estimator, sampling
from simstudy.simulation.cf import CysticFibrosis

STANDARD_NORMAL = sampling.NormalApproximation(np.zeros(1), np.eye(1))


@cache
def simulate_cohort():
    scenario = {"patients": 150, "visits": {"gap": 0.5}}
    return CysticFibrosis.parse(scenario).simulate(np.random.default_rng(0))


def fit_posterior(cohort=None, **options):
    options = {"baseline": "weibull", "draws": 1000} | options
    return simstudy.fit(cohort or simulate_cohort(), estimator="joint_bayes", **options)


fit_default_posterior = cache(fit_posterior)


def build_target(compute_density, compute_slope):
    return SimpleNamespace(
        compute_log_densities=lambda positions: compute_density(positions[:, 0]),
        compute_gradient=lambda position: (compute_slope(position), compute_density(position[0])),
        coordinates=SimpleNamespace(to_reported=lambda positions: positions),
    )


LOG_GAMMA = build_target(lambda x: 4 * x - np.exp(x), lambda x: 4 - np.exp(x))


def test_refinement_converges_to_the_variational_approximation():
    approximation = STANDARD_NORMAL
    for _ in range(5):
        approximation = sampling.refine_approximation(LOG_GAMMA, approximation)
    assert approximation.mean.item() == pytest.approx(np.log(4) - 1 / 8, abs=0.002)
    assert approximation.root.item() == pytest.approx(1 / 2, abs=0.002)


@pytest.mark.parametrize("sample", [sampling.sample_by_importance, sampling.sample_by_nuts])
def test_samplers_recover_the_moments_of_a_skewed_target(sample):
    mean, sd = special.digamma(4), np.sqrt(special.polygamma(1, 4))
    result = sample(LOG_GAMMA, STANDARD_NORMAL, 1200, np.random.default_rng(0))
    draws = result.resample(np.random.default_rng(0))
    monte_carlo_se = sd / np.sqrt(result.diagnostics["ess"])
    assert result.weights @ result.positions[:, 0] == pytest.approx(mean, abs=3 * monte_carlo_se)
    assert (draws.mean(), draws.std()) == pytest.approx((mean, sd), abs=3 * monte_carlo_se)


def test_target_far_from_the_proposal_has_a_high_pareto_k():
    target = build_target(lambda x: -((x - 8) ** 2) / 2, None)
    result = sampling.sample_by_importance(target, STANDARD_NORMAL, 1000, np.random.default_rng(0))
    assert result.reason == "Pareto k too high"


def test_chains_in_separate_modes_are_a_failure():
    target = build_target(lambda x: -50 * (abs(x) - 1) ** 2, lambda x: -100 * (x - np.sign(x)))
    result = sampling.sample_by_nuts(target, STANDARD_NORMAL, 100, np.random.default_rng(0))
    assert result.diagnostics["rhat"] > 1.1
    assert result.reason


def test_default_posterior_is_near_the_likelihood():
    actual = fit_default_posterior()
    expected = simstudy.fit(simulate_cohort(), baseline="weibull")
    assert actual.parameters == expected.parameters
    np.testing.assert_array_less(abs(actual.estimate - expected.estimate), 0.5 * expected.se)
    np.testing.assert_allclose(actual.se, expected.se, rtol=0.15)
    draws = np.array([actual.model.posterior[name] for name in actual.parameters])
    assert draws.shape == (len(actual.parameters), 1, 1000)
    np.testing.assert_array_less(abs(draws.mean(axis=(1, 2)) - actual.estimate), 0.1 * actual.se)
    rows = draws[:, 0].T
    tails = np.mean([rows < actual.lower, rows > actual.upper], axis=(1, 2))
    assert tails == pytest.approx(0.025, abs=0.005)
    assert f"Pareto k is {actual.model.diagnostics['pareto_k']:.2f}" in actual.notes[1]


def test_given_prior_combines_with_the_likelihood():
    mean, sd = fit_default_posterior().summary.loc["marker.age_c", ["estimate", "se"]]
    fit = fit_posterior(priors={"marker.age_c": f"normal({mean + 2 * sd}, {sd})"})
    actual = fit.summary.loc["marker.age_c", ["estimate", "se"]]
    assert tuple(actual) == pytest.approx((mean + sd, sd / np.sqrt(2)), abs=0.12 * sd)


def test_default_priors_follow_the_units():
    cohort, expected = simulate_cohort(), fit_default_posterior()
    rescaled = replace(
        cohort,
        time=365 * cohort.time,
        visit_time=365 * cohort.visit_time,
        measurements={"fev1": 1000 * cohort.measurements["fev1"]},
    )
    actual = fit_posterior(rescaled, centre=70_000)
    for name, factor in {"assoc.value": 0.001, "sd.time": 1000 / 365, "hazard.severe": 1}.items():
        row = factor * expected.summary.loc[name].to_numpy()
        np.testing.assert_allclose(actual.summary.loc[name].iloc[:2], row[:2], atol=0.1 * row[1])


def test_unreliable_importance_sample_fails_or_is_replaced_by_nuts(monkeypatch):
    monkeypatch.setattr(estimator, "refine_approximation", lambda _, x: x._replace(root=x.root / 4))
    with pytest.raises(FitError, match="Pareto k too high") as caught:
        fit_posterior(sampler="importance", draws=500)
    assert not caught.value.fit.converged

    def raise_sentinel(*arguments):
        raise FitError("NUTS was called")

    monkeypatch.setattr(estimator, "sample_by_nuts", raise_sentinel)
    with pytest.raises(FitError, match="NUTS was called"):
        fit_posterior(draws=500)


def test_prediction_uses_the_posterior_draws():
    fit = fit_default_posterior()
    patient = simulate_cohort().select_patients(np.flatnonzero(simulate_cohort().status == 0)[:1])
    visits = patient.visits[patient.visits["time"] < 2].merge(
        patient.patients[["id", "age_c", "severe"]]
    )
    shifted = fit.model.posterior_draws.copy()
    shifted[:, fit.get_index("baseline.intercept")] += 1
    risks, shifted_risks = (
        simstudy.predict_risk(replace(fit, model=model), visits, horizons=[1])
        for model in (fit.model, replace(fit.model, posterior_draws=shifted))
    )
    assert shifted_risks["upper"].item() > 1.5 * risks["upper"].item()


def test_saved_fit_keeps_its_estimates_and_draws(tmp_path):
    expected = fit_default_posterior()
    simstudy.save_fit(expected, tmp_path / "fit.json")
    actual = simstudy.load_fit(tmp_path / "fit.json")
    np.testing.assert_array_equal(actual.summary, expected.summary)
    np.testing.assert_array_equal(actual.model.posterior_draws, expected.model.posterior_draws)


@pytest.mark.parametrize("option", [{"robust": True}, {"cluster": "site"}, {"profile": "sigma"}])
def test_frequentist_options_are_refused(option):
    with pytest.raises(InputError, match="no such option"):
        JointBayes.parse(option)

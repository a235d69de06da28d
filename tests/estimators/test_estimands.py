"""Estimands of the mixed and joint models, against their definitions."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.polynomial.hermite_e import hermegauss
from scipy.optimize import brentq
from scipy.stats import t as student_t

import simstudy
from simstudy import (
    InputError,
    LinearContrast,
    MarginalHazardRatio,
    MeanDifference,
    RiskDifference,
    RmstDifference,
    UnsupportedEstimandError,
    estimate_estimand,
)
from simstudy.estimators.joint_estimands import estimate_joint_estimand
from simstudy.plugins.estimands import censor_at_discontinuation

TRIAL = {
    "patients": 300,
    "covariates": {"age_c": False, "treated": {"distribution": "bernoulli", "p": 0.5}},
    "marker": {"age_c": False, "time:treated": 1.5, "time:treated:severe": 1},
    "hazard": {"age_c": False, "treated": -0.5},
}
TIME = 3
EVENT_ESTIMANDS = [
    MeanDifference(time=TIME, strategy="while_alive"),
    RmstDifference(time=TIME),
    RiskDifference(time=TIME),
    RiskDifference(time=TIME, cause="death"),
    MarginalHazardRatio(time=TIME),
    MarginalHazardRatio(time=TIME, cause="death"),
]


def simulate_trial(**changes):
    return simstudy.CysticFibrosis.parse(TRIAL | changes).simulate(np.random.default_rng(1))


@cache
def fit_competing_risks():
    cohort = simulate_trial(causes=["death", "transplant"])
    return simstudy.fit(cohort, baseline="weibull", competing=True)


def evaluate_by_definition(estimand, values, severe_proportion):
    """Integrate the Weibull joint model with the reported parameters `values` on fine grids."""
    nodes, weights = hermegauss(24)
    first, second = (x.ravel() for x in np.meshgrid(nodes, nodes))
    weights = np.outer(weights, weights).ravel() / weights.sum() ** 2
    correlation = values["corr.intercept.time"]
    intercept = values["sd.intercept"] * first
    slope = values["sd.time"] * (correlation * first + np.sqrt(1 - correlation**2) * second)
    edges = TIME * np.linspace(0, 1, 151)[:, None] ** 2
    midpoints = (edges[1:] + edges[:-1]) / 2

    def compute_marker(time, covariates):
        columns = covariates | {"time": time, "intercept": 1}
        return intercept + slope * time + sum_terms("marker.", columns)

    def sum_terms(prefix, columns):
        terms = {
            name.removeprefix(prefix): x for name, x in values.items() if name.startswith(prefix)
        }
        return sum(
            value * np.prod(np.broadcast_arrays(*(columns[x] for x in term.split(":"))), axis=0)
            for term, value in terms.items()
        )

    survival, density, moment = np.zeros((2, 151)), np.zeros((2, 150)), np.zeros(2)
    for treated, severe in np.ndindex(2, 2):
        covariates = {"treated": treated, "severe": severe}
        increments = {}
        for cause in ("death", "transplant"):
            power = 1 + values[f"baseline.{cause}.log_time"]
            log_level = values[f"baseline.{cause}.intercept"] + sum_terms(
                f"hazard.{cause}.", covariates
            )
            log_level += values[f"assoc.{cause}.value"] * (
                compute_marker(midpoints, covariates) - 70
            )
            increments[cause] = np.exp(log_level) * np.diff(edges**power, axis=0) / power
        total = sum(increments.values())
        curve = np.exp(-np.cumsum(np.vstack([0 * total[:1], total]), axis=0))
        proportion = increments.get(getattr(estimand, "cause", None), total) / total
        mass = weights * (severe_proportion if severe else 1 - severe_proportion)
        survival[treated] += curve @ mass
        density[treated] += (-np.diff(curve, axis=0) * proportion) @ mass
        moment[treated] += (compute_marker(TIME, covariates) * curve[-1]) @ mass
    at_risk = (survival[:, 1:] + survival[:, :-1]) / 2

    def compute_score(log_ratio):
        expected = 1 / (1 + at_risk[0] / at_risk[1] / np.exp(log_ratio))
        return density[1].sum() - density.sum(axis=0) @ expected

    by_arm = {
        "mean_difference": moment / survival[:, -1],
        "rmst_difference": at_risk @ np.diff(edges[:, 0]),
        "risk_difference": density.sum(axis=1),
        "marginal_hazard_ratio": [0, brentq(compute_score, -5, 5)],
    }[estimand.type]
    return by_arm[1] - by_arm[0]


@pytest.mark.parametrize("estimand", EVENT_ESTIMANDS, ids=lambda x: x.describe()[:45])
def test_joint_estimand_and_se_match_definition(estimand):
    fit = fit_competing_risks()
    severe = fit.cohort.covariates["severe"]

    def evaluate(estimate=fit.estimate, proportion=None):
        values = dict(zip(fit.parameters, estimate, strict=True))
        return evaluate_by_definition(estimand, values, proportion or severe.mean())

    expected = evaluate()
    actual = estimate_estimand(fit, estimand)
    assert actual.estimate == pytest.approx(expected, abs=0.002 * actual.se)

    # With a covariance of rank 1, the variance is the square of one directional derivative.
    direction = np.linalg.cholesky(fit.model.covariance) @ np.cos(np.arange(len(fit.estimate)))
    model = replace(
        fit.model, covariance=np.outer(direction, direction) + 1e-6 * fit.model.covariance
    )
    shifted, _ = model.specification.to_reported(model.theta + 1e-4 * direction)
    derivative = (evaluate(shifted) - expected) / 1e-4
    by_proportion = (evaluate(proportion=severe.mean() + 1e-4) - expected) / 1e-4
    expected_se = np.sqrt(derivative**2 + by_proportion**2 * severe.var() / len(severe))
    actual_se = estimate_joint_estimand(estimand, model, fit.cohort).se
    assert actual_se == pytest.approx(expected_se, rel=0.005)


def test_joint_estimands_stay_accurate_under_strong_association():
    fit = fit_competing_risks()
    values = dict(zip(fit.parameters, fit.estimate, strict=True)) | {"assoc.death.value": -0.12}
    theta = fit.model.theta.copy()
    theta[fit.get_index("assoc.death.value")] = -0.12
    for estimand in EVENT_ESTIMANDS:
        actual = estimate_joint_estimand(estimand, replace(fit.model, theta=theta), fit.cohort)
        expected = evaluate_by_definition(estimand, values, fit.cohort.covariates["severe"].mean())
        assert actual.estimate == pytest.approx(expected, abs=0.02 * actual.se)


@pytest.mark.parametrize("estimator", ["mixed", "joint"])
def test_mean_difference_is_contrast_averaged_over_covariates(estimator):
    fit = simstudy.fit(simulate_trial(), estimator=estimator)
    severe = fit.cohort.covariates["severe"]
    (interaction,) = (name for name in fit.parameters if name.count(":") == 2)
    contrast = fit.contrast({"marker.time:treated": TIME, interaction: TIME * severe.mean()})
    covariate_variance = (TIME * fit.summary["estimate"][interaction]) ** 2 * severe.var() / 300
    actual = estimate_estimand(fit, {"type": "mean_difference", "time": TIME})
    assert actual.estimate == pytest.approx(contrast.estimate)
    assert actual.se**2 == pytest.approx(contrast.se**2 + covariate_variance)


def test_text_arms_need_levels_and_clusters_give_t_limits():
    cohort = simulate_trial()
    arm = np.where(cohort.covariates["treated"], "drug", "placebo")
    patients = cohort.patients.assign(arm=arm, site=np.arange(300) % 6)
    fit = simstudy.fit(
        cohort.visits, patients, marker="fev1 ~ time + time:arm", estimator="mixed", cluster="site"
    )
    with pytest.raises(InputError, match=r"`levels`.*drug, placebo"):
        estimate_estimand(fit, MeanDifference(time=2, treatment="arm"))
    actual = estimate_estimand(
        fit, MeanDifference(time=2, treatment="arm", levels=["placebo", "drug"])
    )
    assert actual.estimate == pytest.approx(
        -2 * fit.summary["estimate"]["marker.time:arm[placebo]"]
    )
    assert actual.upper - actual.estimate == pytest.approx(student_t.ppf(0.975, 5) * actual.se)


def test_contrast_of_one_parameter_keeps_its_limits():
    fit = simstudy.fit(simulate_trial(), estimator="last_value")
    row = fit.summary.loc["assoc.value"]
    actual = estimate_estimand(fit, LinearContrast(weights={"assoc": {"value": -10}}))
    assert (actual.se, actual.lower) == pytest.approx((10 * row["se"], -10 * row["upper"]))


def test_hypothetical_strategy_uses_only_data_before_discontinuation():
    cohort = simulate_trial(discontinuation={"rate": 0.3}, dropout={"ends": "spirometry"})
    stop = cohort.time_varying.query("discontinued == 1").set_index("id")["time"]
    visits = cohort.visits[~(cohort.visits["time"] >= cohort.visits["id"].map(stop))]
    patients = cohort.patients.drop(columns=["dropout", "dropout_time"])
    stop = patients["id"].map(stop)
    patients = patients.assign(
        time=stop.fillna(patients["time"]), event=patients["event"] * stop.isna()
    )
    formulas = {"marker": cohort.model.marker, "hazard": cohort.model.hazard}
    expected = estimate_estimand(
        simstudy.fit(visits, patients, **formulas), RmstDifference(time=TIME)
    )
    fit = simstudy.fit(cohort)
    actual = estimate_estimand(fit, RmstDifference(time=TIME, strategy="hypothetical"))
    assert actual.estimate == pytest.approx(expected.estimate, abs=0.01 * expected.se)
    policy = estimate_estimand(fit, RmstDifference(time=TIME))
    assert policy.se < 0.9 * actual.se
    censored = censor_at_discontinuation(cohort)
    assert (censored.dropout_time <= censored.time).all()
    assert censored.dropout.sum() < cohort.dropout.sum()


def test_model_of_discontinuation_targets_only_hypothetical_strategy():
    formula = "fev1 ~ time + time:treated + time:treated:discontinued"
    fit = simstudy.fit(simulate_trial(discontinuation=True), marker=formula, estimator="mixed")
    actual = estimate_estimand(fit, MeanDifference(time=2, strategy="hypothetical"))
    assert actual.estimate == pytest.approx(2 * fit.summary["estimate"]["marker.time:treated"])
    with pytest.raises(UnsupportedEstimandError, match="only the hypothetical"):
        estimate_estimand(fit, MeanDifference(time=2))


@pytest.mark.parametrize(
    ("options", "estimand", "message"),
    [
        ({"estimator": "mixed"}, RiskDifference(time=2), "no model of survival"),
        ({"estimator": "last_value"}, RiskDifference(time=2), "only its own parameters"),
        ({"marker": "fev1 ~ time"}, MeanDifference(time=2), "no term in 'treated'"),
        ({"marker": "sqrt(fev1 + 50) ~ time*treated"}, MeanDifference(time=2), "not set"),
        ({"marker": "fev1 ~ time + I(time > 2):treated"}, MeanDifference(time=6), "ends at 5"),
        ({}, RiskDifference(time=2, cause="death"), "no hazard of 'death'"),
        ({}, LinearContrast(weights={"marker.tim": 1}), "Did you mean 'marker.time'"),
        ({}, {"type": "risk_diference", "time": 2}, "Did you mean 'risk_difference'"),
    ],
)
def test_estimate_estimand_refuses_what_the_fit_does_not_estimate(options, estimand, message):
    with pytest.raises(InputError, match=message):
        estimate_estimand(simstudy.fit(simulate_trial(), **options), estimand)

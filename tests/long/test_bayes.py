"""Simulation-based calibration: a truth that is drawn from the prior has a uniform posterior rank.

See Talts, Betancourt, Simpson, Vehtari and Gelman (2018), arXiv:1804.06788. A fit that fails is
left out, which selects on the data alone and so keeps the ranks uniform.
"""

from collections import Counter
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import simstudy
from simstudy.core.errors import FitError

LKJ_SHAPE = 4
FAMILYWISE_LEVEL = 0.01
COMMON_PRIORS = {
    "marker.intercept": ("normal", 75, 4),
    "marker.time": ("normal", -3, 1),
    "marker.age_c": ("normal", -0.5, 0.5),
    "marker.severe": ("normal", -5, 5),
    "marker.time:severe": ("normal", -1, 1),
    "sigma": ("lognormal", 1.8, 0.3),
    "sd.intercept": ("lognormal", 2.6, 0.3),
    "sd.time": ("lognormal", 0.8, 0.4),
    "baseline.intercept": ("normal", -2.2, 0.3),
    "baseline.log_time": ("normal", 0.1, 0.15),
    "hazard.age_c": ("normal", 0, 0.04),
    "hazard.severe": ("normal", 0.4, 0.4),
    "assoc.value": ("normal", -0.04, 0.02),
}
RECURRENT_PRIORS = {
    "baseline.recurrent.intercept": ("normal", -0.5, 0.3),
    "baseline.recurrent.log_time": ("normal", 0, 0.15),
    "hazard.recurrent.age_c": ("normal", 0, 0.02),
    "hazard.recurrent.severe": ("normal", 0.3, 0.3),
    "assoc.recurrent.value": ("normal", -0.02, 0.01),
    "sd.frailty": ("lognormal", -0.4, 0.25),
    "assoc.frailty": ("normal", 0.5, 0.4),
}
ERROR_PRIORS = {
    "sd.log_sigma": ("lognormal", -1, 0.25),
    "assoc.log_sigma": ("normal", 0.5, 0.5),
    "errors.serial": ("beta", 6, 6),
    "errors.range": ("lognormal", -0.7, 0.3),
}


class CalibrationCase(NamedTuple):
    replicate_count: int
    scenario: dict
    priors: dict
    options: dict


SMALL_COHORT = {"patients": 60, "visits.gap": 0.5}
CASES = {
    "one_marker": CalibrationCase(400, SMALL_COHORT, COMMON_PRIORS, {}),
    "recurrent": CalibrationCase(150, SMALL_COHORT, COMMON_PRIORS | RECURRENT_PRIORS, {}),
    "errors": CalibrationCase(
        100,
        {"patients": 60},
        COMMON_PRIORS | ERROR_PRIORS,
        {"variability": True, "serial": "exponential"},
    ),
}


def draw_truths(priors, rng):
    truths = {
        name: getattr(rng, family)(*arguments) for name, (family, *arguments) in priors.items()
    }
    effects = [name for name in ("intercept", "time", "log_sigma") if f"sd.{name}" in priors]
    while True:  # rejection sampling from the definition of the LKJ density
        upper = np.triu(rng.uniform(-1, 1, (len(effects),) * 2), 1)
        eigenvalues = np.linalg.eigvalsh(upper + upper.T + np.eye(len(effects)))
        if eigenvalues[0] > 0 and rng.random() < eigenvalues.prod() ** (LKJ_SHAPE - 1):
            break
    for (row, first), (column, second) in combinations(enumerate(effects), 2):
        truths[f"corr.{first}.{second}"] = upper[row, column]
    return truths


@pytest.mark.parametrize("name", CASES)
def test_posterior_ranks_of_the_truth_are_uniform(name):
    case, rng = CASES[name], np.random.default_rng(list(CASES).index(name))
    priors = {key: f"{family}({a}, {b})" for key, (family, a, b) in case.priors.items()}
    options = {
        "baseline": "weibull",
        "draws": 1500,
        "priors": priors | {"corr": f"lkj({LKJ_SHAPE})"},
    }
    ranks, posterior_sds, outcomes = [], [], Counter()
    for replicate in range(case.replicate_count):
        truths = draw_truths(case.priors, rng)
        cohort = simstudy.simulate(seed=replicate, **case.scenario, **truths)
        try:
            fit = simstudy.fit(
                cohort, estimator="joint_bayes", seed=replicate, **options | case.options
            )
        except FitError as error:
            outcomes[error.reason] += 1
            continue
        outcomes["nuts" if "rhat" in fit.model.diagnostics else "importance"] += 1
        ranks.append({key: np.mean(x < truths[key]) for key, x in fit.model.posterior.items()})
        posterior_sds.append(fit.summary.loc["sigma", "se"] / truths["sigma"])
    ranks = pd.DataFrame(ranks)
    # The folded ranks are sensitive to a wrong SD, and the ranks themselves to a wrong mean.
    p_values = stats.kstest(np.hstack([ranks, abs(2 * ranks - 1)]), "uniform", axis=0).pvalue
    coverage = (abs(ranks - 0.5) < 0.475).mean()
    print(f"\n{name}: {dict(outcomes)}; least of {len(p_values)} p-values {p_values.min():.4f}")
    print(f"coverage {coverage.mean():.3f}, from {coverage.min():.3f} to {coverage.max():.3f}")
    assert len(ranks) > 0.9 * case.replicate_count
    assert p_values.min() > FAMILYWISE_LEVEL / len(p_values)
    assert np.mean(posterior_sds) < 0.15  # the prior, whose ranks are uniform too, has 0.3


def test_nuts_agrees_with_importance_sampling():
    cohort = simstudy.simulate(**SMALL_COHORT)
    actual, expected = (
        simstudy.fit(cohort, estimator="joint_bayes", baseline="weibull", sampler=sampler)
        for sampler in ("nuts", "importance")
    )
    variance = sum(1 / fit.model.diagnostics["ess"] for fit in (actual, expected))
    shifts = (actual.estimate - expected.estimate) / expected.se
    print(f"\nlargest difference of means: {abs(shifts).max():.3f} SD")
    assert abs(shifts).max() < 4 * np.sqrt(variance)
    np.testing.assert_allclose(actual.se, expected.se, rtol=0.1)
    assert actual.model.posterior["sigma"].shape == (4, 1000)


COUNT_MARKER = {"response": ["fev1", "y"], "marker.y.intercept": 0.5, "sd.y.intercept": 0.7}
MODEL_PARTS = {
    "strata": ({}, {"baseline": "piecewise", "strata": "severe", "hazard": "age_c"}),
    "competing": ({"causes": ["transplant", "death"]}, {"competing": True}),
    "dropout": ({"dropout.share": 0.4, "dropout.depends_on": "latent"}, {"dropout": True}),
    "visits": ({"visits.depends_on": "latent"}, {"visit_process": True}),
    "delayed_entry": ({"entry": {"distribution": "uniform", "low": 0, "high": 2}}, {}),
    "binomial": (COUNT_MARKER | {"family.y": "binomial"}, {}),
    "poisson": (COUNT_MARKER | {"family.y": "poisson"}, {}),
    "negative_binomial": (COUNT_MARKER | {"family.y": "negative_binomial"}, {}),
    "student_t": ({"family": "student_t"}, {}),
    "detection_limit": ({"measurement.fev1.upper_limit": 90}, {}),
    "gap_time": ({"recurrent.time_scale": "gap"}, {"recurrent": {"time_scale": "gap"}}),
    "variability": ({"variability": True}, {"variability": True}),
    "serial": ({"serial": "exponential", "visits.gap": 0.25}, {"serial": "exponential"}),
}


@pytest.mark.parametrize("name", MODEL_PARTS)
def test_default_posterior_of_each_model_part_is_near_the_likelihood(name):
    scenario, options = MODEL_PARTS[name]
    cohort = simstudy.simulate(**{"patients": 200, "visits.gap": 0.5} | scenario)
    expected = simstudy.fit(cohort, **options)
    actual = simstudy.fit(cohort, estimator="joint_bayes", draws=1500, **options)
    print(f"\n{name}: {actual.notes[-1]}")
    assert ((actual.lower < expected.estimate) & (expected.estimate < actual.upper)).all()
    is_coefficient = [key.block in ("marker", "hazard", "assoc") for key in actual.keys]
    np.testing.assert_allclose(actual.se[is_coefficient], expected.se[is_coefficient], rtol=0.25)

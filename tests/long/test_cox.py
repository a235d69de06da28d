"""The bias and coverage of the Cox comparators, over many cohorts."""

from pathlib import Path

import numpy as np
import pytest

from simstudy.core.estimands import MarginalHazardRatio, RiskDifference, RmstDifference
from simstudy.estimators.cox import Cox, LastValue, MultipleImputation, RegressionCalibration
from simstudy.study.load import build_generator

COHORT_COUNT = 1000


def summarize_intervals(name, intervals, truth):
    """Return the relative bias and the coverage of rows of (estimate, se, lower, upper)."""
    estimate, se, lower, upper = np.transpose(intervals)
    bias, coverage = estimate.mean() / truth - 1, np.mean((lower < truth) & (truth < upper))
    mcse = estimate.std() / abs(truth) / np.sqrt(len(estimate))
    ratio = se.mean() / estimate.std()
    print(f"{name}: bias {bias:.1%} ({mcse:.1%}), coverage {coverage:.1%}, SE / SD {ratio:.3f}")
    return bias, coverage


def test_corrections_remove_bias_of_last_value_with_noisy_yearly_visits():
    generator = build_generator("cf", {"sigma": 12, "visits": {"gap": 1}}, Path())
    estimators = [LastValue(), RegressionCalibration(), MultipleImputation()]
    intervals = {type(estimator).__name__: [] for estimator in estimators}
    for rng in np.random.default_rng(1).spawn(COHORT_COUNT):
        cohort = generator.simulate(rng)
        for estimator, rows in zip(estimators, intervals.values(), strict=True):
            rows.append(estimator.fit(cohort, rng).summary.loc["assoc.value"].to_numpy())
    last_value, *corrected = [summarize_intervals(*item, -0.045) for item in intervals.items()]
    assert last_value[0] == pytest.approx(-0.38, abs=0.02)
    for bias, coverage in corrected:
        assert abs(bias) < 0.12
        assert coverage >= 0.85


def test_marginal_estimands_are_unbiased_under_non_proportional_treatment_effect():
    scenario = {
        "covariates": {"treated": {"distribution": "arm"}},
        "marker": {"time:treated": 3},
        "hazard": {"treated": -0.1},
        "censoring": {"rate": 0.15},
    }
    generator = build_generator("cf", scenario, Path())
    estimands = [MarginalHazardRatio(time=4), RiskDifference(time=4), RmstDifference(time=4)]
    intervals = {estimand: [] for estimand in estimands}
    for rng in np.random.default_rng(1).spawn(COHORT_COUNT):
        cohort = generator.simulate(rng)
        fit = Cox().fit(cohort)
        for estimand, rows in intervals.items():
            rows.append(list(vars(Cox().estimate_estimand(estimand, fit, cohort)).values()))
    for estimand, rows in intervals.items():
        truth = generator.compute_estimand_truth(estimand).value
        _, coverage = summarize_intervals(estimand.type, rows, truth)
        estimates = np.array(rows)[:, 0]
        assert abs(estimates.mean() - truth) < 3 * estimates.std() / np.sqrt(COHORT_COUNT)
        assert coverage == pytest.approx(0.95, abs=0.021)  # 3 Monte Carlo SEs

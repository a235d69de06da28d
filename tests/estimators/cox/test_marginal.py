"""The marginal estimands of `cox`, against lifelines and the jackknife."""

from dataclasses import replace

import numpy as np
import pytest
from estimators.cox.by_definition import simulate_cohort
from lifelines import CoxPHFitter, NelsonAalenFitter

from simstudy import FitError
from simstudy.core.estimands import (
    MarginalHazardRatio,
    MeanDifference,
    RiskDifference,
    RmstDifference,
    UnsupportedEstimandError,
)
from simstudy.estimators.cox import Cox, marginal
from simstudy.metrics.prediction import estimate_cumulative_incidence

ARMS = {"time": 3.0, "treatment": "severe"}
ESTIMANDS = [MarginalHazardRatio(**ARMS), RiskDifference(**ARMS), RmstDifference(**ARMS)]


def estimate_effect(estimand, cohort, **options):
    return Cox(**options).estimate_estimand(estimand, None, cohort)


def assert_matches_curves(cohort, curves, **options):
    """`curves` are the standardised survival functions of the two arms, as Series."""
    times = np.append(0, np.sort(cohort.time[cohort.time <= 3]))
    difference = curves[1].asof(times).fillna(1).values - curves[0].asof(times).fillna(1).values
    actual = [estimate_effect(x, cohort, **options).estimate for x in ESTIMANDS[1:]]
    assert actual == pytest.approx([-difference[-1], difference @ np.diff(times, append=3)], 1e-5)


def test_unadjusted_differences_match_nelson_aalen_curves_with_ties():
    cohort = simulate_cohort(1, 200, tied=True)
    fitters = [
        NelsonAalenFitter(nelson_aalen_smoothing=True).fit(arm["time"], arm["event"])
        for _, arm in cohort.patients.groupby("severe")
    ]
    curves = [np.exp(-fitter.cumulative_hazard_.iloc[:, 0]) for fitter in fitters]
    assert_matches_curves(cohort, curves, hazard="severe + severe:time")


def test_adjusted_differences_match_standardised_lifelines_curves():
    cohort = simulate_cohort(2, 200)
    table = cohort.patients[["time", "event", "age", "severe"]]
    table = table.assign(event=table.event * (table.time <= 3))
    model = CoxPHFitter().fit(table, "time", "event", strata=["severe"])
    curves = [model.predict_survival_function(table.assign(severe=x)).mean(axis=1) for x in (0, 1)]
    assert_matches_curves(cohort, curves)


def test_cause_specific_risk_difference_is_near_aalen_johansen():
    cohort = simulate_cohort(3, 600)
    control, treated = (
        estimate_cumulative_incidence(arm.time, arm.event, arm.cause == "death", np.array([3.0]))
        for _, arm in cohort.patients.groupby("severe")
    )
    actual = estimate_effect(RiskDifference(cause="death", **ARMS), cohort, hazard="severe")
    assert actual.estimate == pytest.approx((treated - control)[0], abs=0.03 * actual.se)


def test_hazard_ratio_matches_cox_coefficient_of_equal_uncensored_arms():
    cohort = simulate_cohort(4, 600)
    severe = cohort.covariates["severe"]
    cohort = cohort.select_patients(np.r_[*(np.flatnonzero(severe == x)[:200] for x in (0, 1))])
    cohort = replace(cohort, status=1 * (cohort.time <= 3))
    expected = Cox(hazard="severe", robust=True).fit(cohort)
    actual = estimate_effect(ESTIMANDS[0], cohort, hazard="severe")
    assert actual.estimate == pytest.approx(expected.estimate[0], abs=0.03 * actual.se)
    assert actual.se == pytest.approx(expected.se[0], rel=0.01)


@pytest.mark.parametrize(
    "estimand",
    [*ESTIMANDS, RiskDifference(cause="death", **ARMS), MarginalHazardRatio(cause="death", **ARMS)],
)
def test_influence_matches_effect_of_adding_a_patient(estimand, monkeypatch):
    # In 20 copies of a cohort, one more or less of a patient is a small change of their weight.
    cohort = simulate_cohort(5, 100, tied=True)
    cohort = replace(cohort, covariates={**cohort.covariates, "site": cohort.ids % 2})
    copies = np.tile(np.arange(len(cohort)), 20)
    options = {"hazard": "age*severe", "strata": "site"}
    influences = []
    compute_influence = marginal._StandardisedModel.compute_influence
    monkeypatch.setattr(
        marginal._StandardisedModel,
        "compute_influence",
        lambda *arguments: influences.append(compute_influence(*arguments)) or influences[-1],
    )
    se = estimate_effect(estimand, cohort.select_patients(copies), **options).se
    for patient in range(4):
        more, fewer = (
            estimate_effect(estimand, cohort.select_patients(indices), **options).estimate
            for indices in (np.append(copies, patient), np.delete(copies, patient))
        )
        typical = se / np.sqrt(len(copies))
        assert influences[0][patient] == pytest.approx((more - fewer) / 2, abs=0.01 * typical)


@pytest.mark.parametrize("estimand", ESTIMANDS)
def test_binning_of_event_times_has_negligible_effect(estimand, monkeypatch):
    cohort = simulate_cohort(6, 900)
    binned = estimate_effect(estimand, cohort)
    monkeypatch.setattr(marginal, "_MAX_BIN_COUNT", len(cohort))
    exact = estimate_effect(estimand, cohort)
    assert (binned.estimate, binned.se) == pytest.approx(
        (exact.estimate, exact.se), abs=0.01 * exact.se
    )


def test_estimand_is_declined_or_fails_where_it_is_not_identified():
    cohort = simulate_cohort(7)
    for estimand in (
        MeanDifference(**ARMS),
        RiskDifference(time=3),
        RiskDifference(cause="x", **ARMS),
    ):
        with pytest.raises(UnsupportedEstimandError):
            estimate_effect(estimand, cohort)
    with pytest.raises(UnsupportedEstimandError, match="delayed entry"):
        estimate_effect(ESTIMANDS[1], simulate_cohort(7, delayed=True))
    with pytest.raises(FitError, match="horizon past follow-up"):
        estimate_effect(RiskDifference(time=6, treatment="severe"), cohort)

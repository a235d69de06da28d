"""The risk-set sums reproduce the partial likelihood by definition."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from estimators.cox.by_definition import (
    assert_is_maximum,
    build_last_value_marker,
    compute_reference_likelihood,
    simulate_cohort,
)
from hypothesis import given
from hypothesis import strategies as st

from simstudy.estimators.cox import LastValue, Oracle, TwoStage
from simstudy.estimators.cox.risk_sets import count_at_most
from simstudy.likelihood.mixed import estimate_random_effects

CHANGE_TIMES = np.random.default_rng(0).uniform(0, 5, 1000)
DEVIATIONS = {
    "quadratic": lambda patient, t: -0.5 * t**2,
    "steep": lambda patient, t: 30 * (CHANGE_TIMES[patient] - 2.5) * t,
    "change-point": lambda patient, t: -4 * np.maximum(t - 2, 0) * CHANGE_TIMES[patient],
    "individual change-point": lambda patient, t: -8 * np.maximum(t - CHANGE_TIMES[patient], 0),
    "jump": lambda patient, t: 10.0 * (t > CHANGE_TIMES[patient]),
    "short pulses": lambda patient, t: -25.0 * (np.abs(t - CHANGE_TIMES[patient]) < 0.02),
    "root": lambda patient, t: CHANGE_TIMES[patient] * np.sqrt(t),
    "seasons": lambda patient, t: 5 * np.sin(2 * np.pi * (t + CHANGE_TIMES[patient])),
}
given_designs = given(st.integers(0, 10**6), st.booleans(), st.booleans(), st.booleans())


@given_designs
def test_last_value_maximises_reference_likelihood(seed, tied, delayed, strata):
    cohort = simulate_cohort(seed, tied=tied, delayed=delayed)
    assert_is_maximum(
        LastValue(strata="centre" if strata else None), cohort, build_last_value_marker(cohort)
    )


@given_designs
def test_oracle_maximises_reference_likelihood(seed, tied, delayed, strata):
    cohort = simulate_cohort(seed, tied=tied, delayed=delayed)
    assert_is_maximum(Oracle(strata="centre" if strata else None), cohort, cohort.truth.latent)


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("deviation", DEVIATIONS)
def test_curve_marker_is_exact_for_nonsmooth_trajectories(deviation, delayed):
    cohort = simulate_cohort(1, 400, deviation=DEVIATIONS[deviation], delayed=delayed)
    assert_is_maximum(Oracle(), cohort, cohort.truth.latent)


@pytest.mark.parametrize("deviation", ["individual change-point", "jump", "steep"])
def test_curve_marker_is_exact_with_per_row_refinement(deviation, monkeypatch):
    monkeypatch.setattr("simstudy.estimators.cox.panels._MAX_COUNT_TO_REFINE_ALL", 0)
    cohort = simulate_cohort(2, 400, deviation=DEVIATIONS[deviation], delayed=True)
    assert_is_maximum(Oracle(), cohort, cohort.truth.latent)


@pytest.mark.parametrize("breaks", [(2.0,), (0.0, 1.1, 9.0)])
def test_curve_marker_result_is_independent_of_breaks(breaks):
    cohort = simulate_cohort(3, 400, deviation=DEVIATIONS["change-point"])
    cohort.truth.breaks = breaks
    assert_is_maximum(Oracle(), cohort, cohort.truth.latent)


def test_curve_marker_accepts_nan_outside_risk_period():
    cohort = simulate_cohort(4, 200)
    trajectory = cohort.truth.latent
    cohort.truth.latent = lambda patient, t: np.where(
        t <= cohort.time[patient], trajectory(patient, t), np.nan
    )
    assert_is_maximum(Oracle(), cohort, trajectory)


def test_curve_marker_evaluation_count_is_linear_in_patients():
    def count_evaluations(n):
        cohort, sizes = simulate_cohort(5, n), []
        latent = cohort.truth.latent
        cohort.truth.latent = lambda patient, t: (
            sizes.append(np.broadcast(patient, t).size) or latent(patient, t)
        )
        Oracle().fit(cohort)
        return sum(sizes)

    assert count_evaluations(5000) < 11 * count_evaluations(500)


@pytest.mark.parametrize("marker", ["fev1 ~ time*severe + age", "fev1 ~ ns(time, 3) + age"])
def test_two_stage_evaluates_trajectory_at_event_times(marker):
    cohort = simulate_cohort(6, 300, deviation=DEVIATIONS["quadratic"], delayed=True)
    model = TwoStage(marker=marker).fit(cohort).model
    effects, _ = estimate_random_effects(model, cohort)
    curve = partial(model.compute_trajectory, cohort.covariates, effects=effects)
    assert_is_maximum(TwoStage(marker=marker), cohort, curve)


def test_two_stage_carries_fitted_values_forward():
    cohort = simulate_cohort(7)
    model = TwoStage().fit(cohort).model
    effects, _ = estimate_random_effects(model, cohort)
    fitted = model.compute_trajectory(
        cohort.covariates, cohort.visit_patient, cohort.visit_time, effects
    )
    smoothed = replace(cohort, measurements={"fev1": fitted})
    assert_is_maximum(TwoStage(carry_forward=True), cohort, build_last_value_marker(smoothed))


def test_risk_sums_keep_precision_with_dominant_weight():
    cohort = simulate_cohort(8, 300, delayed=True)
    outlier = np.flatnonzero((cohort.status > 0) & (cohort.time > 3))[0]
    fev1 = cohort.measurements["fev1"].copy()
    fev1[cohort.visit_offsets[outlier + 1] - 1] = -1500.0
    others = (cohort.time > cohort.visit_time[cohort.visit_offsets[outlier + 1] - 1]) & (
        cohort.time < cohort.time[outlier]
    )
    cohort = replace(cohort, measurements={"fev1": fev1}, status=cohort.status * ~others)
    assert LastValue().fit(cohort).estimate[-1] * -1500 > 40
    assert_is_maximum(LastValue(), cohort, build_last_value_marker(cohort))


def test_competing_fit_has_cause_specific_coefficients_and_joint_sandwich():
    cohort = simulate_cohort(9, 300, tied=True)
    fit = LastValue(competing=True, robust=True).fit(cohort)
    assert fit.parameters[2:4] == ("assoc.transplant.value", "hazard.death.age")
    parts = [
        compute_reference_likelihood(
            cohort, build_last_value_marker(cohort), theta, is_event=cohort.status == code
        )
        for code, theta in enumerate(fit.estimate.reshape(2, 3), 1)
    ]
    influence = np.hstack([part.scores @ np.linalg.inv(part.information) for part in parts])
    assert np.abs(influence.sum(axis=0) / fit.se).max() < 1e-7
    assert fit.loglik == pytest.approx(sum(part.loglik for part in parts), abs=1e-8)
    size = np.outer(fit.se, fit.se)
    np.testing.assert_allclose(fit.covariance / size, influence.T @ influence / size, atol=1e-3)


@given(st.integers(0, 10**6), st.integers(2, 300))
def test_count_at_most_matches_binary_search(seed, bound_count):
    rng = np.random.default_rng(seed)
    bounds = np.sort(rng.lognormal(0, 2, bound_count))
    neighbours = np.nextafter(bounds, [[0], [np.inf]]).ravel()
    values = np.r_[rng.lognormal(0, 3, 2000), bounds, neighbours, -1, np.inf]
    np.testing.assert_array_equal(
        count_at_most(bounds, values), bounds.searchsorted(values, "right")
    )

"""Edge cases follow the documented rule or raise a `FitError` with its reason."""

from dataclasses import replace

import numpy as np
import pytest
from estimators.cox.by_definition import assert_is_maximum, build_last_value_marker, simulate_cohort
from scipy.optimize import linprog

import simstudy
from simstudy.core.errors import FitError, InputError
from simstudy.core.parameters import ParameterKey
from simstudy.estimators.cox import LastValue, Oracle, Separate, TwoStage
from simstudy.estimators.mixed import Mixed

parametrize_estimators = pytest.mark.parametrize(
    "estimator_class", [Separate, LastValue, TwoStage, Oracle]
)


def add_covariate(cohort, values):
    return replace(cohort, covariates={**cohort.covariates, "extra": values * 1.0})


def select_visits(cohort, rows, **changes):
    parts = {
        "visit_patient": cohort.visit_patient[rows],
        "visit_time": cohort.visit_time[rows],
        "measurements": {"fev1": cohort.measurements["fev1"][rows]},
    }
    return replace(cohort, **parts | changes)


def get_failure_reason(estimator, cohort):
    with pytest.raises(FitError) as error_info:
        estimator.fit(cohort)
    return error_info.value.reason


@pytest.mark.parametrize("estimator_class", [Separate, LastValue, TwoStage])
def test_fit_is_invariant_to_units(estimator_class):
    cohort = simulate_cohort(1, tied=True, delayed=True)
    other = replace(
        cohort,
        time=cohort.time * 365.25,
        entry=cohort.entry * 365.25,
        visit_time=cohort.visit_time * 365.25,
        measurements={"fev1": cohort.measurements["fev1"] * 1000},
        covariates={**cohort.covariates, "age": cohort.covariates["age"] + 2000},
    )
    first, second = (
        estimator_class().fit(cohort).hazard_ratio(10),
        estimator_class().fit(other).hazard_ratio(10_000),
    )
    assert (second.estimate, second.lower) == pytest.approx((first.estimate, first.lower), rel=1e-6)


@parametrize_estimators
def test_fit_reports_failure_reason(estimator_class):
    cohort = simulate_cohort(2)
    age, extra = cohort.covariates["age"], estimator_class(hazard="age + extra")
    assert (
        get_failure_reason(estimator_class(), replace(cohort, status=0 * cohort.status))
        == "no events"
    )
    one_cause = replace(cohort, status=np.minimum(cohort.status, 1))
    assert get_failure_reason(estimator_class(competing=True), one_cause) == "no events"
    assert (
        get_failure_reason(extra, add_covariate(cohort, np.ones(len(cohort))))
        == "constant covariate"
    )
    assert get_failure_reason(extra, add_covariate(cohort, 2 * age + 1)) == "collinear covariates"
    assert get_failure_reason(estimator_class(strata="severe"), cohort) == "constant covariate"
    for separating in (cohort.status > 0, -cohort.time, (cohort.status == 0) & (age > 10)):
        assert get_failure_reason(extra, add_covariate(cohort, separating)) == "infinite estimate"


def test_fit_fails_only_without_finite_maximum():
    failures = 0
    for seed in range(120):
        cohort = simulate_cohort(seed, 8 + seed % 6, tied=seed % 2 == 0)
        differences = []  # between each event's covariates and those of the others at risk
        for patient in np.flatnonzero(cohort.status):
            marker = cohort.truth.latent(cohort.ids, cohort.time[patient])
            x = np.c_[cohort.covariates["age"], cohort.covariates["severe"], marker]
            differences += list(x[patient] - x[cohort.time >= cohort.time[patient]])
        differences = np.array(differences)
        if np.linalg.matrix_rank(differences) < 3:
            assert get_failure_reason(Oracle(), cohort) in (
                "constant covariate",
                "collinear covariates",
            )
        elif (
            linprog(
                -differences.sum(axis=0), -differences, np.zeros(len(differences)), bounds=(-1, 1)
            ).fun
            < -1e-7
        ):
            failures += 1
            assert get_failure_reason(Oracle(), cohort) == "infinite estimate"
        else:
            assert Oracle().fit(cohort).converged
    assert 5 < failures < 115  # both outcomes occurred


def test_fit_error_names_separating_covariate():
    cohort = simulate_cohort(2)
    with pytest.raises(FitError, match=r"infinite estimate: hazard\.extra can separate"):
        LastValue(hazard="age + extra").fit(add_covariate(cohort, cohort.status > 0))


def test_oracle_rejects_constant_or_collinear_trajectory():
    cohort = simulate_cohort(3)
    cohort.truth.latent = lambda patient, time: 80 - 3 * time + np.sin(time) + 0 * patient
    assert get_failure_reason(Oracle(), cohort) == "constant covariate"
    cohort.truth.latent = lambda patient, time: 80 - 3 * time + cohort.covariates["age"][patient]
    assert get_failure_reason(Oracle(), cohort) == "collinear covariates"


def test_last_value_ignores_visit_at_event_time():
    cohort = simulate_cohort(4, tied=True)
    before = cohort.visit_time < cohort.time[cohort.visit_patient]
    assert not before.all()
    fit = LastValue().fit(cohort)
    np.testing.assert_allclose(
        fit.estimate, LastValue().fit(select_visits(cohort, before)).estimate
    )


def test_event_times_are_tied_within_rounding_error():
    cohort = simulate_cohort(4, tied=True)
    noise = 1 + 1e-14 * np.random.default_rng(0).uniform(size=len(cohort))
    perturbed = replace(cohort, time=cohort.time * noise)
    np.testing.assert_allclose(
        LastValue().fit(perturbed).estimate, LastValue().fit(cohort).estimate
    )


@pytest.mark.parametrize("estimator_class", [Separate, LastValue])
def test_fit_averages_tied_measurements(estimator_class):
    cohort = simulate_cohort(5)
    repeated_rows = np.repeat(np.arange(len(cohort.visit_time)), 2)
    offsets = np.random.default_rng(0).normal(0, 9, (len(repeated_rows) // 2, 1)) * [1, -1]
    fev1 = cohort.measurements["fev1"][repeated_rows] + offsets.ravel()
    doubled = estimator_class().fit(
        select_visits(cohort, repeated_rows, measurements={"fev1": fev1})
    )
    np.testing.assert_allclose(doubled.estimate[-3:], estimator_class().fit(cohort).estimate[-3:])


def test_risk_period_starts_at_first_measurement():
    cohort = simulate_cohort(6)
    late = (cohort.visit_patient % 3 == 0) & (cohort.visit_time < 1)
    cohort = select_visits(cohort, ~late & (cohort.visit_patient != 1))
    assert_is_maximum(LastValue(), cohort, build_last_value_marker(cohort))
    is_first = np.diff(cohort.visit_patient, prepend=-1) > 0
    assert_is_maximum(Separate(), cohort, build_last_value_marker(select_visits(cohort, is_first)))
    fit, unmeasured = LastValue().fit(cohort), len(cohort) - is_first.sum()
    assert fit.counts["patients"] == is_first.sum()
    assert f"leaves out {unmeasured} patients" in fit.notes[0]
    assert TwoStage().fit(cohort).counts["patients"] == len(cohort)


@parametrize_estimators
def test_fit_excludes_zero_length_follow_up(estimator_class):
    cohort = simulate_cohort(7)
    is_zero_length = np.arange(len(cohort)) < 5
    kept = ~is_zero_length[cohort.visit_patient] | (cohort.visit_time == 0)
    cohort = select_visits(cohort, kept, time=np.where(is_zero_length, 0.0, cohort.time))
    fit = estimator_class().fit(cohort)
    assert np.isfinite(fit.se[-3:]).all()
    assert fit.counts["events"] == np.count_nonzero(cohort.status[5:])


def test_fit_keys_identify_processes_despite_dots_in_column_names():
    cohort = simulate_cohort(8)
    cohort = replace(
        cohort, covariates={**cohort.covariates, "death.age": cohort.covariates["age"]}
    )
    for competing, process in ((False, ""), (True, "death")):
        fit = TwoStage(hazard="`death.age`", competing=competing).fit(cohort)
        assert tuple(key.name for key in fit.keys) == fit.parameters
        assert fit.keys[-2] == ParameterKey("hazard", "death.age", process=process)


def test_aic_counts_only_cox_coefficients():
    fit = TwoStage().fit(simulate_cohort(8))
    assert fit.aic == pytest.approx(6 - 2 * fit.loglik)


def test_invalid_input_raises_error_with_remedy():
    cohort = simulate_cohort(8)
    with pytest.raises(InputError, match="only a simulated cohort"):
        Oracle().fit(cohort.remove_truth())
    with pytest.raises(InputError, match="Did you mean 'centre'"):
        LastValue(strata="center").fit(cohort)
    with_bmi = replace(cohort, measurements={**cohort.measurements, "bmi": cohort.visit_time**2})
    with pytest.raises(InputError, match="'bmi' changes from visit to visit"):
        TwoStage(marker="fev1 ~ time + bmi").fit(with_bmi)
    with pytest.raises(InputError, match="Give a hazard formula"):
        Separate(first_value=False, hazard="").fit(cohort)


@pytest.mark.parametrize("estimator_class", [Separate, TwoStage])
def test_first_stage_takes_family_and_serial_options(estimator_class):
    cohort = simstudy.simulate("cf-quick", patients=80, errors={"serial": 0.5})
    cohort = replace(cohort, model=replace(cohort.model, family="student_t"))
    options = {"family": "gaussian", "serial": "exponential"}
    expected, fit = Mixed(**options).fit(cohort), estimator_class(**options).fit(cohort)
    assert "errors.range" in fit.parameters
    np.testing.assert_array_equal(fit.estimate[: -fit.df], expected.estimate)

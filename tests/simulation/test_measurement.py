"""Visits, errors and missingness, checked by estimating their parameters from simulated data."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from simstudy import simulate

NO_EVENTS = {"baseline.rate": 0, "censoring.rate": 0}


def compute_errors(cohort):
    return cohort.measurements["fev1"] - cohort.truth.latent(
        cohort.visit_patient, cohort.visit_time
    )


def assert_recovers(outcome, feature, expected, family, **options):
    fit = sm.GLM(outcome, sm.add_constant(feature), family=family, **options).fit()
    assert (np.abs(fit.params - expected) < 3.5 * fit.bse).all(), fit.params


def compute_feature(cohort, dependence, patient, time, last_value):
    if dependence == "slope":
        return cohort.truth.latent(patient, 1.0) - cohort.truth.latent(patient, 0.0)
    return (last_value if dependence == "observed" else cohort.truth.latent(patient, time)) - 70


def test_reference_design_has_documented_distributions():
    cohort = simulate(patients=20_000, **NO_EVENTS)
    times = cohort.visit_time.reshape(20_000, 20)
    assert (times[:, 0] == 0).all()
    jitter = (times - np.arange(20) / 4)[:, 1:].ravel()
    assert stats.kstest(jitter, "uniform", (-0.0625, 0.125)).pvalue > 0.001
    assert stats.kstest(compute_errors(cohort), stats.norm(0, 6).cdf).pvalue > 0.001
    assert stats.kstest(cohort.covariates["age_c"], "uniform", (-9, 24)).pvalue > 0.001
    assert cohort.covariates["severe"].mean() == pytest.approx(0.35, abs=0.012)


@pytest.mark.parametrize("distribution", ["normal", "t", "skewed", "mixture"])
def test_random_effects_have_specified_moments(distribution):
    shape = {"distribution": distribution, "df": 7}
    cohort = simulate(patients=100_000, random_effects=shape, visits={"gap": 9}, **NO_EVENTS)
    u = cohort.truth.random_effects / [15, 2]
    assert u.mean(axis=0) == pytest.approx([0, 0], abs=0.012)
    assert np.cov(u.T) == pytest.approx(np.array([[1, 0.2], [0.2, 1]]), abs=0.025)
    assert (stats.skew(u[:, 0]) < -0.2) == (distribution in ("skewed", "mixture"))
    assert (stats.kurtosis(u[:, 0]) > 1) == (distribution in ("t", "skewed"))


def test_random_effects_allow_singular_covariance():
    u = simulate(**{"corr.intercept.time": 1}).truth.random_effects
    assert u[:, 1] == pytest.approx(u[:, 0] * 2 / 15, abs=1e-6)
    assert not simulate(**{"sd.time": 0}).truth.random_effects[:, 1].any()


def test_serial_errors_have_exponential_correlation():
    keys = {"errors": {"serial": 0.6, "range": 2}, "visits": {"times": [0.5, 3]}}
    errors = compute_errors(simulate(patients=40_000, **keys, **NO_EVENTS)).reshape(-1, 3)
    gaps = np.abs(np.subtract.outer([0, 0.5, 3], [0, 0.5, 3]))
    expected = 0.6 * np.exp(-gaps / 2) + 0.4 * np.eye(3)
    assert np.cov(errors.T) / 36 == pytest.approx(expected, abs=0.025)
    assert abs(np.corrcoef(errors[:-1, 2], errors[1:, 0])[0, 1]) < 0.02


def test_errors_follow_heteroscedastic_t_distribution():
    cohort = simulate(patients=2000, errors={"distribution": "t", "df": 5, "level": 0.02})
    level = cohort.truth.latent(cohort.visit_patient, cohort.visit_time) - 70
    standard = compute_errors(cohort) / (6 * np.exp(0.02 * level) * np.sqrt(3 / 5))
    assert stats.kstest(standard, "t", (5,)).pvalue > 0.001


@pytest.mark.parametrize("dependence", ["observed", "latent", "slope"])
def test_missed_visits_follow_logistic_model(dependence):
    missed = {"probability": 0.3, "depends_on": dependence, "strength": -0.1}
    cohort = simulate(patients=4000, missed=missed, visits={"gap": 1, "jitter": 0}, **NO_EVENTS)
    table = cohort.visits.pivot(index="id", columns="time", values="fev1")
    assert table[0.0].notna().all()
    last = table.ffill(axis=1).to_numpy()[:, :-1]
    patient, time = np.broadcast_arrays(np.arange(4000)[:, None], np.arange(1.0, 5))
    feature = compute_feature(cohort, dependence, patient, time, last).ravel()
    absent = table.isna().to_numpy()[:, 1:].ravel()
    assert_recovers(absent, feature, [np.log(0.3 / 0.7), -0.1], sm.families.Binomial())


@pytest.mark.parametrize("process", ["dropout", "censoring"])
@pytest.mark.parametrize("dependence", ["observed", "latent", "slope"])
def test_dropout_and_censoring_follow_specified_hazards(dependence, process):
    """Estimate the hazard by Poisson regression on intervals of 0.1 years."""
    loss = {"rate": 0.1, "depends_on": dependence, "strength": -0.06}
    keys = {"baseline.rate": 0, "visits": {"gap": 1, "jitter": 0}, "censoring": {"rate": 0}}
    cohort = simulate(patients=3000, **keys | {process: loss})
    assert (cohort.dropout is None) == (process == "censoring")
    patient, step = np.nonzero(np.arange(50) / 10 < cohort.time[:, None])
    exposure = np.minimum(cohort.time[patient] - step / 10, 0.1)
    exits = (cohort.time[patient] < (step + 1) / 10) & (cohort.time[patient] < 5)
    last = cohort.measurements["fev1"][cohort.visit_offsets[patient] + step // 10]
    feature = compute_feature(cohort, dependence, patient, step / 10 + 0.05, last)
    assert_recovers(exits, feature, [np.log(0.1), -0.06], sm.families.Poisson(), exposure=exposure)


def test_visit_rate_depends_on_latent_marker():
    cohort = simulate(patients=3000, visits={"gap": 2, "strength": -0.03}, **NO_EVENTS)
    later = cohort.visit_time > 0
    assert np.count_nonzero(~later) == 3000
    counts = np.zeros((3000, 25))
    np.add.at(counts, (cohort.visit_patient[later], (cohort.visit_time[later] * 5).astype(int)), 1)
    value = cohort.truth.latent(np.arange(3000)[:, None], np.arange(25) / 5 + 0.1) - 70
    assert_recovers(counts.ravel(), value.ravel(), [np.log(0.1), -0.03], sm.families.Poisson())


def test_random_visits_have_exponential_gaps_and_maximum_count():
    visits = {"timing": "random", "gap": 1, "most": 4}
    cohort = simulate(patients=2000, visits=visits, follow_up=50, **NO_EVENTS)
    assert stats.kstest(np.diff(cohort.visit_time.reshape(2000, 4)).ravel(), "expon").pvalue > 0.001


def test_dropout_ends_follow_up_or_spirometry():
    terminal = simulate(dropout={"rate": 0.2})
    assert (terminal.time == terminal.dropout_time).all()
    assert not terminal.status[terminal.dropout].any()
    non_terminal = simulate(dropout={"rate": 0.2, "ends": "spirometry"})
    assert ((non_terminal.dropout_time < non_terminal.time) == non_terminal.dropout).all()
    assert non_terminal.status[non_terminal.dropout].any()


def test_recruitment_is_uniform_and_arms_are_balanced():
    arm = {"covariates.treated": {"distribution": "arm"}, "marker.time:treated": 1}
    cohort = simulate(patients=5000, recruitment=2, **arm, **NO_EVENTS)
    assert stats.kstest(cohort.time, "uniform", (3, 2)).pvalue > 0.001
    assert cohort.covariates["treated"].sum() == 2500
    assert "time:treated" in cohort.model.marker


def test_covariates_can_depend_on_other_covariates():
    covariates = {
        "a": {"distribution": "normal", "mean": "2 * z", "sd": 0.5},
        "z": {"distribution": "discrete", "values": [1, 5], "weights": [3, 1]},
        "old": {"distribution": "formula", "value": "age_c > 0"},
        "severe": {"p": "0.2 + 0.5 * old"},
    }
    drawn = simulate(patients=20_000, covariates=covariates, visits={"gap": 9}).covariates
    assert stats.kstest(drawn["a"] - 2 * drawn["z"], stats.norm(0, 0.5).cdf).pvalue > 0.001
    assert (drawn["z"] == 5).mean() == pytest.approx(0.25, abs=0.012)
    assert drawn["severe"][drawn["age_c"] > 0].mean() == pytest.approx(0.7, abs=0.015)


@given(
    st.fixed_dictionaries(
        {"patients": st.integers(1, 60)},
        optional={
            "entry": st.just({"distribution": "uniform", "low": 0, "high": 4}),
            "recruitment": st.sampled_from([1, 5]),
            "causes": st.just(["transplant", "death"]),
            "baseline.shape": st.floats(0.1, 2),
            "assoc.area": st.floats(-0.02, 0.02),
            "visits.timing": st.sampled_from(["random", "both"]),
            "missed.depends_on": st.sampled_from(["nothing", "observed", "slope"]),
            "censoring.depends_on": st.sampled_from(["observed", "latent"]),
            "dropout.depends_on": st.sampled_from(["nothing", "observed", "latent"]),
            "dropout.ends": st.just("spirometry"),
            "errors.serial": st.floats(0, 1),
        },
    )
)
def test_simulate_gives_consistent_cohort_for_any_options(keys):
    cohort, repeated = simulate(**keys), simulate(**keys)
    assert cohort.visits.equals(repeated.visits)
    assert cohort.patients.equals(repeated.patients)
    entry = np.zeros(len(cohort)) if cohort.entry is None else cohort.entry
    last_time = cohort.time if cohort.dropout is None else cohort.dropout_time
    assert len(cohort) == keys["patients"]
    assert ((entry < last_time) & (last_time <= cohort.time) & (cohort.time <= entry + 5)).all()
    assert (cohort.visit_time[cohort.visit_offsets[:-1]] == entry).all()
    assert (cohort.visit_time <= last_time[cohort.visit_patient]).all()
    same_patient = np.diff(cohort.visit_patient) == 0
    assert (np.diff(cohort.visit_patient) >= 0).all()
    assert (np.diff(cohort.visit_time)[same_patient] > 0).all()
    assert np.isfinite(cohort.measurements["fev1"]).all()


def test_final_visit_ends_follow_up():
    keys = {"baseline.rate": 0, "censoring.rate": 0, "follow_up": 10}
    cohort = simulate(**keys, visits={"gap": 2, "jitter": 0.5, "final": True})
    times = cohort.visit_time.reshape(500, 6)
    assert np.array_equal(times[:, -1], cohort.time)
    deviations = times[:, 1:] - [2, 4, 6, 8, 10]
    assert np.abs(deviations).max() < 1
    assert deviations.std(axis=0) == pytest.approx([3**-0.5] * 5, abs=0.04)

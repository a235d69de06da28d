"""Simulated COPD cohorts, compared with the published tables and equations."""

import pickle

import numpy as np
import pytest

from simstudy import InputError
from simstudy.core.copd_equations import EQUATIONS, IPRATROPIUM_JUMP, LHS_MEAN_AND_SD
from simstudy.estimators.mixed import Mixed
from simstudy.simulation.lhs import LungHealthStudy


def simulate_cohort(**keys):
    return LungHealthStudy.parse(keys).simulate(np.random.default_rng(1))


def get_baseline_fev1(cohort):
    return cohort.measurements["fev1"][cohort.visit_time == 0]


def test_simulate_matches_lung_health_study_table():
    cohort = simulate_cohort(patients=50_000)
    patients = cohort.patients.assign(fev1=get_baseline_fev1(cohort))
    for name in ("age", "weight", "height", "oconnor", "fev1"):
        mean, sd = LHS_MEAN_AND_SD[name]
        assert patients[name].mean() == pytest.approx(mean, abs=0.06 * sd), name
        assert patients[name].std() == pytest.approx(sd, rel=0.03), name
    proportions = patients[["male", "sustained", "intermittent", "continuous"]].mean().tolist()
    assert proportions == pytest.approx([0.63, 0.17, 0.28, 0.55], abs=0.01)
    assert patients["age"].between(35, 60).all()
    assert len(cohort.visit_time) / len(cohort) == pytest.approx(35_046 / 5_594, abs=0.03)
    assert np.unique(cohort.visit_time).tolist() == [0, 1, 2, 3, 4, 5, 11]


@pytest.mark.parametrize(
    ("like", "size", "male", "age", "fev1", "visits"),
    [("euroscop", 542, 0.72, 52.5, 2.56, 13), ("pancan", 940, 0.59, 63, 2.21, 4)],
)
def test_simulate_matches_validation_cohort_tables(like, size, male, age, fev1, visits):
    assert len(simulate_cohort(like=like)) == size
    cohort = simulate_cohort(like=like, patients=50_000)
    assert cohort.covariates["male"].mean() == pytest.approx(male, abs=0.01)
    assert cohort.covariates["age"].mean() == pytest.approx(age, abs=0.15)
    assert get_baseline_fev1(cohort).mean() == pytest.approx(fev1, abs=0.015)
    assert len(np.unique(cohort.visit_time)) == visits and cohort.visit_time.max() == 3
    assert "oconnor" not in cohort.covariates


@pytest.mark.parametrize("name", list(EQUATIONS))
def test_latent_trajectories_follow_equation(name):
    cohort, equation = simulate_cohort(patients=200, equation=name), EQUATIONS[name]
    level, slope, jump = equation.compute_coefficients(cohort.covariates)
    u, time = cohort.truth.random_effects, np.array([[0], [0.5], [11]])
    jump = jump + IPRATROPIUM_JUMP * cohort.covariates["ipratropium"]
    expected = equation.compute_trajectory(level + u[:, 0], slope + u[:, 1], jump, time)
    np.testing.assert_allclose(cohort.truth.latent(np.arange(200), time), expected, atol=1e-12)
    assert len(pickle.loads(pickle.dumps(cohort))) == 200


def test_mixed_fit_recovers_published_values():
    fit = Mixed().fit(simulate_cohort(patients=30_000))
    truth = LungHealthStudy().truth(fit.parameters)
    assert len(truth) == len(fit.parameters) == 27
    assert truth["marker.time:continuous"] == -0.02579
    assert truth["sd.time"] ** 2 == pytest.approx(0.000749)
    assert np.abs((fit.estimate - [truth[name] for name in fit.parameters]) / fit.se).max() < 4


def test_dropout_and_death_follow_specified_hazards():
    """The count of events equals the integrated hazard, among those of low and of high FEV1."""
    cohort = simulate_cohort(patients=30_000, death={"rate": 0.02}, dropout={"strength": -1.0})
    indices, nodes = np.arange(len(cohort))[:, None], (np.arange(50) + 0.5) / 50
    is_low = cohort.truth.latent(indices, np.zeros(1))[:, 0] < 2.75
    death_rate = 0.02 * np.exp(0.08 * (cohort.covariates["age"] - 48.4))
    for end, occurred, rate, strength in [
        (cohort.time, cohort.status, death_rate, -0.7),
        (cohort.dropout_time, cohort.dropout, 0.025, -1.0),
    ]:
        latent = cohort.truth.latent(indices, end[:, None] * nodes)
        expected = rate * end * np.exp(strength * (latent - 2.75)).mean(axis=1)
        for group in (is_low, ~is_low):
            count = expected[group].sum()
            assert occurred[group].sum() == pytest.approx(count, abs=4 * np.sqrt(count))
    assert (cohort.visit_time <= cohort.dropout_time[cohort.visit_patient]).all()


@pytest.mark.parametrize(
    "keys",
    [
        {"male": 1},
        {"sustained": 0},
        {"sustained": 1, "intermittent": 0},
        {"sustained": 0, "intermittent": 1},
        {"sustained": 0.5, "intermittent": 0.5},
        {"ipratropium": 1},
        {"visits": [2]},
        {"visits": [1, 2], "sustained": 1, "intermittent": 0},
    ],
)
def test_default_model_converges_for_any_population(keys):
    assert Mixed().fit(simulate_cohort(patients=400, **keys)).converged


def test_recruiting_fast_decliners_enlarges_a_proportional_effect():
    keys = {"patients": 20_000, "treatment": {"share": 0.25}, "fastest": 0.25}
    cohort, generator = simulate_cohort(**keys), LungHealthStudy.parse(keys)
    change = np.diff(cohort.truth.latent(np.arange(20_000)[:, None], np.array([1e-9, 11]))) / 11
    control, treated = (change[cohort.covariates["treated"] == arm].mean() for arm in (0, 1))
    assert -control == pytest.approx(generator.compute_mean_decline(), abs=0.001)
    assert treated / control == pytest.approx(0.75, abs=0.02)
    assert generator.compute_mean_decline() > LungHealthStudy().compute_mean_decline() + 0.01


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"age": 70}, "No ages from 35 to 60"),
        ({"sustained": 0.9}, "add up to 1"),
        ({"visits": [0]}, "after baseline"),
        ({"treatment": {"slope": 15}}, "treatment.slope"),
        ({"dropuot": {}}, "Did you mean 'dropout'"),
    ],
)
def test_invalid_scenario_raises_specific_error(keys, message):
    with pytest.raises(InputError, match=message):
        LungHealthStudy.parse(keys)

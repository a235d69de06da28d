from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from finite_differences import assert_derivatives_match
from scipy import stats

import simstudy
from simstudy.core.errors import FitError, InputError
from simstudy.core.estimands import MeanDifference, UnsupportedEstimandError
from simstudy.likelihood.unstructured import RepeatedMeasures, UnstructuredLikelihood

GLS_DIRECTORY = Path(__file__).with_name("gls")
FORMULA = "fev1 ~ C(time)*treated"


def fit_mmrm(visits, marker=FORMULA, **options):
    return simstudy.fit(visits, marker=marker, estimator="mmrm", **options)


def simulate_trial(patient_count=40, correlation=0.7, times=(0, 1, 2), dropout=0.0, seed=0):
    rng = np.random.default_rng(seed)
    lags = np.abs(np.subtract.outer(*[np.arange(len(times))] * 2))
    values = rng.normal(size=(patient_count, len(times))) @ np.linalg.cholesky(correlation**lags).T
    stays = rng.random(values.shape) > dropout * 2 * stats.norm.cdf(-np.roll(values, 1, axis=1))
    stays[:, 0] = True
    ids = np.repeat(np.arange(patient_count), len(times))
    columns = {"id": ids, "time": np.tile(times, patient_count) * 1.0, "treated": ids % 2}
    visits = pd.DataFrame(columns | {"fev1": 2500 + 600 * values.ravel()})
    return visits[stays.cumprod(axis=1).ravel() == 1].reset_index(drop=True)


@pytest.mark.parametrize("trial", ["litres_years", "millilitres_weeks"])
def test_fit_matches_gls(trial):
    fit = fit_mmrm(GLS_DIRECTORY / f"{trial}.csv", f"{FORMULA} + age")
    expected = pd.read_csv(GLS_DIRECTORY / "expected.csv", index_col=["trial", "parameter"])
    expected = expected.loc[trial]
    assert fit.loglik == pytest.approx(expected.loc["loglik", "estimate"], abs=0.005)
    expected = expected.drop("loglik")
    assert list(fit.parameters) == list(expected.index)
    np.testing.assert_array_less(abs(fit.estimate - expected["estimate"]), 0.01 * fit.se)
    has_se = expected["se"].notna()
    np.testing.assert_allclose(fit.se[has_se], expected["se"][has_se], rtol=0.001)


def test_derivatives_match_finite_differences():
    rng = np.random.default_rng(1)
    patient, visit = np.nonzero(rng.random((15, 4)) < 0.8)
    matrix = rng.normal(size=(len(visit), 3))
    data = RepeatedMeasures.from_rows(matrix, rng.normal(size=len(visit)), patient, visit)
    entries = (np.eye(4) + 0.2 * rng.normal(size=(4, 4)))[np.tril_indices(4)]
    likelihood = SimpleNamespace(
        evaluate=lambda theta: UnstructuredLikelihood(data, theta).compute_derivatives()
    )
    assert_derivatives_match(likelihood, entries)


def test_complete_data_give_the_two_sample_t_interval():
    visits = simulate_trial(patient_count=12)
    fit = fit_mmrm(visits)
    values = visits.pivot(index=["treated", "id"], columns="time", values="fev1")
    expected = stats.ttest_ind(values[2].loc[1], values[2].loc[0]).confidence_interval()
    contrast = fit.contrast({"marker.treated": 1, "marker.C(time)[2]:treated": 1})
    estimand = fit.method.estimate_estimand(MeanDifference(time=2), fit, fit.cohort)
    for actual in (contrast, estimand):
        assert (actual.lower, actual.upper) == pytest.approx(tuple(expected), rel=1e-3)
    changes = values[2] - values[0]
    expected = stats.ttest_ind(changes.loc[1], changes.loc[0]).confidence_interval()
    actual = fit.summary.loc["marker.C(time)[2]:treated", ["lower", "upper"]]
    assert tuple(actual) == pytest.approx(tuple(expected), rel=1e-3)


def test_satterthwaite_df_match_dense_numerical_derivatives():
    visits = simulate_trial(patient_count=24, dropout=0.25)
    fit = fit_mmrm(visits)
    matrix = fit.model.design.build_matrix(dict(visits), len(visits))
    visit, response = visits["time"].to_numpy(int), visits["fev1"].to_numpy()
    is_same_patient = np.equal.outer(*[visits["id"].to_numpy()] * 2)
    indices = np.tril_indices(3)

    def evaluate_dense(entries):
        covariance = np.zeros((3, 3))
        covariance[indices] = covariance.T[indices] = entries
        precision = np.linalg.inv(covariance[np.ix_(visit, visit)] * is_same_patient)
        beta_covariance = np.linalg.inv(matrix.T @ precision @ matrix)
        residuals = response - matrix @ beta_covariance @ matrix.T @ precision @ response
        log_determinants = np.linalg.slogdet(precision)[1] + np.linalg.slogdet(beta_covariance)[1]
        loglik = (log_determinants - residuals @ precision @ residuals) / 2
        return np.array([loglik, beta_covariance[-1, -1]])

    def differentiate(function):
        steps = 50 * np.eye(6)
        return lambda x: np.array([function(x + step) - function(x - step) for step in steps]) / 100

    estimate = fit.model.visit_covariance[indices]
    gradient = differentiate(evaluate_dense)(estimate)[:, 1]
    information = -differentiate(differentiate(evaluate_dense))(estimate)[..., 0]
    variance = evaluate_dense(estimate)[1]
    expected = 2 * variance**2 / (gradient @ np.linalg.solve(information, gradient))
    assert expected < 20
    assert fit.contrast_df({"marker.C(time)[2]:treated": 1}) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("correlation", [-0.5, 0.9, 0.995, 0.99999])
@pytest.mark.parametrize("seed", range(3))
def test_fit_is_invariant_to_units_and_row_order(correlation, seed):
    visits = simulate_trial(100, correlation, (0, 4, 12, 26, 39, 52), dropout=0.15, seed=seed)
    visits = visits.sample(frac=0.9, random_state=seed)
    in_litres = visits.sort_index().assign(fev1=visits["fev1"] / 1000, time=visits["time"] / 52)
    actual, expected = fit_mmrm(visits), fit_mmrm(in_litres)
    differences = actual.summary.to_numpy()[:12] - 1000 * expected.summary.to_numpy()[:12]
    assert np.abs(differences / actual.se[:12, None]).max() < 0.001  # the optimiser's tolerance


@pytest.mark.parametrize("windows", [1, [0, 1, 2]])
def test_visit_windows_recover_the_schedule(windows):
    scheduled = simulate_trial()
    jitter = np.random.default_rng(0).uniform(0, 0.2, len(scheduled)) * (-1) ** scheduled["time"]
    visits = scheduled.assign(time=scheduled["time"] + jitter)
    with pytest.raises(InputError, match=r"common schedule.*visit_windows"):
        fit_mmrm(visits)
    expected = fit_mmrm(scheduled).summary
    pd.testing.assert_frame_equal(fit_mmrm(visits, visit_windows=windows).summary, expected)

    visits = pd.concat([visits, visits.iloc[[4]].assign(time=1.4, fev1=2000)])
    with pytest.raises(InputError, match=r"id 1 at time 1\..*keep_nearest"):
        fit_mmrm(visits, visit_windows=windows)
    for option in ({"keep_nearest": True}, {"window_radius": 0.3}):
        fit = fit_mmrm(visits, visit_windows=windows, **option)
        pd.testing.assert_frame_equal(fit.summary, expected)
        assert "The visit windows leave out 1 measurement(s)." in fit.notes


def test_one_unscheduled_visit_is_refused():
    visits = simulate_trial()
    visits.loc[4, "time"] = 1.1
    with pytest.raises(InputError, match=r"one patient only: 1\.1\..*visit_windows"):
        fit_mmrm(visits)


def test_two_rows_for_one_visit_are_refused():
    visits = simulate_trial()
    with pytest.raises(InputError, match="two or more for id 1 at time 1"):
        fit_mmrm(pd.concat([visits, visits.iloc[[4]].assign(fev1=2000)]))


def test_times_that_differ_by_rounding_are_one_visit():
    visits = simulate_trial(times=(0, 0.3, 1))
    visits.loc[1, "time"] = 0.1 + 0.2
    assert fit_mmrm(visits).model.times.tolist() == [0, 0.3, 1]


def test_covariance_of_visits_that_no_patient_shares_is_not_identifiable():
    visits = simulate_trial()
    visits = visits[visits["time"] != np.where(visits["id"] < 20, 1, 2)]
    with pytest.raises(FitError, match=r"not identifiable.*\(1, 2\)"):
        fit_mmrm(visits)


@pytest.mark.parametrize("remaining_count", [2, 3, 4])
def test_too_few_patients_at_a_visit_is_a_failure(remaining_count):
    visits = simulate_trial()
    with pytest.raises(FitError, match="at time 2"):
        fit_mmrm(visits[(visits["time"] < 2) | (visits["id"] < remaining_count)])


@pytest.mark.parametrize("options", [{"time": 2, "strategy": "while_alive"}, {"time": 1.5}])
def test_unsupported_estimands_are_declined(options):
    fit = fit_mmrm(simulate_trial())
    with pytest.raises(UnsupportedEstimandError):
        fit.method.estimate_estimand(MeanDifference(**options), fit, fit.cohort)

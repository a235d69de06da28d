from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import simstudy
from simstudy.core.errors import FitError, InputError
from simstudy.core.estimands import MeanDifference, UnsupportedEstimandError

FORMULA = "fev1 ~ C(time)*treated"


def simulate_trial(patient_count, seed=0):
    """Return the tables, and every planned value. Dropout and death depend on the last value."""
    rng = np.random.default_rng(seed)
    times, treated = np.arange(4.0), np.arange(patient_count) % 2
    values = rng.normal(size=(patient_count, 1)) + 0.5 * rng.normal(size=(patient_count, 4))
    values += 0.3 * treated[:, None] * times

    def draw_exit_times(rate):
        waits = rng.exponential(size=values.shape) / (rate * np.exp(-0.6 * values))
        return np.where(waits < 1, times + waits, np.inf).min(axis=1)

    dropout_time, death_time = draw_exit_times(0.2), draw_exit_times(0.1)
    end = np.minimum(death_time, 3)
    patients = pd.DataFrame({"id": np.arange(patient_count), "time": end, "treated": treated})
    patients["event"] = 1 * (death_time < 3)
    patients["dropout"] = 1 * (dropout_time < end)
    patients["dropout_time"] = np.minimum(dropout_time, end)
    ids, visit = np.nonzero(times <= patients[["dropout_time"]].to_numpy())
    return (
        pd.DataFrame({"id": ids, "time": times[visit], "fev1": values[ids, visit]}),
        patients,
        values,
    )


def fit_gee(*tables, marker=FORMULA, **options):
    return simstudy.fit(*tables, marker=marker, estimator="weighted_gee", **options)


def test_given_weights_match_statsmodels():
    visits, patients, _ = simulate_trial(60)
    visits = visits.merge(patients[["id", "treated"]])
    visits["weight"] = np.random.default_rng(1).exponential(size=len(visits))
    actual = fit_gee(visits.sample(frac=1, random_state=0), weights="weight")
    matrix = actual.model.design.build_matrix(dict(visits), len(visits))
    expected = sm.GEE(visits["fev1"], matrix, visits["id"], weights=visits["weight"]).fit()
    np.testing.assert_allclose(actual.estimate, expected.params, rtol=1e-8)
    np.testing.assert_allclose(actual.covariance, expected.cov_params(), rtol=1e-7, atol=1e-12)


def test_dropout_and_intensity_weights_match_statsmodels_cox_models():
    rng = np.random.default_rng(2)
    rows, exits = [], []
    for patient in range(50):
        end = rng.uniform(1, 5)
        times = np.append(0, np.sort(rng.uniform(0, end, rng.poisson(3))))
        rows += [(patient, start, stop, rng.normal()) for start, stop in pairwise([*times, end])]
        exits.append((patient, end, 0, patient % 3 > 0, end))
    rows = pd.DataFrame(rows, columns=["id", "time", "stop", "fev1"])
    patients = pd.DataFrame(exits, columns=["id", "time", "event", "dropout", "dropout_time"])
    patients["event"] = 1 - patients["dropout"]
    is_last = ~rows["id"].duplicated(keep="last")

    def compute_log_hazard(has_event):
        cox = sm.PHReg(rows["stop"], rows[["fev1"]], has_event, entry=rows["time"] + 1e-12).fit()
        return rows["fev1"] * cox.params[0]

    def compute_weights(process):
        tables = rows.drop(columns="stop"), patients
        return fit_gee(*tables, marker="fev1 ~ time", weighting=process).model.weights

    has_dropout = is_last & rows["id"].map(patients["dropout"])
    risk = np.exp(compute_log_hazard(has_dropout)).to_numpy()
    dropout_times = rows.loc[has_dropout, ["stop"]].to_numpy()
    at_risk = (rows["time"].to_numpy() < dropout_times) & (dropout_times <= rows["stop"].to_numpy())
    increments = at_risk * (risk / (at_risk @ risk)[:, None] - 1 / at_risk.sum(axis=1)[:, None])
    excess = pd.Series(increments.sum(axis=0))
    expected = np.exp(excess.groupby(rows["id"]).cumsum() - excess)
    np.testing.assert_allclose(compute_weights("dropout"), expected, rtol=1e-6)

    expected = np.exp(-compute_log_hazard(~is_last)).groupby(rows["id"]).shift()
    ratios = (compute_weights("visits") / expected).dropna()
    np.testing.assert_allclose(ratios, ratios.iloc[0], rtol=1e-6)


@pytest.mark.parametrize("has_exit_dates", [True, False])
def test_weights_remove_the_bias_of_dropout_and_death(has_exit_dates):
    visits, patients, values = simulate_trial(10_000)
    if not has_exit_dates:  # follow-up ends on the day of the last visit
        patients = patients[["id", "treated"]].assign(
            time=visits.groupby("id")["time"].max(), event=0
        )
    weighted = fit_gee(visits, patients, weighting="dropout, event")
    unweighted = fit_gee(weighted.cohort, weighting="none")
    control_mean = {"marker.intercept": 1, "marker.C(time)[3]": 1}
    actual = weighted.contrast(control_mean)
    assert abs(actual.estimate - values[::2, 3].mean()) < 3 * actual.se
    assert unweighted.contrast(control_mean).estimate - values[::2, 3].mean() > 8 * actual.se
    difference = weighted.method.estimate_estimand(
        MeanDifference(time=3), weighted, weighted.cohort
    )
    assert abs(difference.estimate - 0.9) < 3 * difference.se


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("hypothetical", {}),
        ("while_alive", {"weighting": ["dropout", "event"]}),
        ("while_alive", {"marker": f"{FORMULA} + age"}),
    ],
)
def test_strategy_that_the_fit_does_not_target_is_declined(strategy, options):
    visits, patients, _ = simulate_trial(200)
    fit = fit_gee(visits, patients.assign(age=patients["id"] % 7), **options)
    with pytest.raises(UnsupportedEstimandError, match="while_alive"):
        fit.method.estimate_estimand(MeanDifference(time=3, strategy=strategy), fit, fit.cohort)


def test_complete_follow_up_has_unit_weights():
    visits, patients, _ = simulate_trial(100)
    patients = patients[patients["dropout_time"] == 3]
    fit = fit_gee(visits[visits["id"].isin(patients["id"])], patients)
    assert (fit.model.weights == 1).all()


def test_negative_weights_are_refused():
    visits, patients, _ = simulate_trial(30)
    with pytest.raises(InputError, match="at least 0"):
        fit_gee(visits.assign(weight=visits["fev1"]), patients, weights="weight")


def test_coefficient_of_one_measurement_is_a_failure():
    visits, patients, _ = simulate_trial(30)
    with pytest.raises(FitError, match="alone determines"):
        fit_gee(
            visits.drop(visits.index[visits["time"] == 3][1:]), patients, marker="fev1 ~ C(time)"
        )


def test_clusters_match_statsmodels_and_give_t_limits():
    visits, patients, _ = simulate_trial(60)
    visits = visits.merge(patients[["id", "treated"]]).assign(site=visits["id"] % 7, weight=2.0)
    actual = fit_gee(visits, weights="weight", cluster="site")
    matrix = actual.model.design.build_matrix(dict(visits), len(visits))
    expected = sm.GEE(visits["fev1"], matrix, visits["site"]).fit().cov_params() * 7 / 6
    np.testing.assert_allclose(actual.covariance, expected, rtol=1e-7, atol=1e-12)
    estimand = actual.method.estimate_estimand(MeanDifference(time=3), actual, actual.cohort)
    contrast = actual.contrast({"marker.treated": 1, "marker.C(time)[3]:treated": 1})
    assert estimand.upper == pytest.approx(contrast.upper)

"""Landmark Cox and the `prediction` estimator, against lifelines and simulated patients."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
lazy from lifelines import CoxPHFitter

import simstudy
from simstudy import FitError, InputError
from simstudy.prediction.estimator import PredictionEstimator
from simstudy.prediction.landmark import predict_landmark_risks, select_landmark_patients
from simstudy.study.load import build_generator


def simulate_cohort(seed, **values):
    return build_generator("cf", values, Path()).simulate(np.random.default_rng(seed))


def compute_scores(cohort, **options):
    return (
        PredictionEstimator.parse(options).fit(cohort, np.random.default_rng(1)).summary["estimate"]
    )


def test_landmark_risks_agree_with_lifelines():
    def build_table(cohort):
        latest = cohort.visits.query("time <= 2").groupby("id")["fev1"].last()
        rows = cohort.patients.query("time > 2").join(latest, on="id").drop(columns="id")
        return rows.assign(event=rows["event"] * (rows["time"] <= 3.5))

    training, test_cohort = (
        simulate_cohort(1),
        select_landmark_patients(simulate_cohort(2, patients=30), 2),
    )
    rows = build_table(training).assign(time=lambda table: table["time"].clip(upper=3.5))
    expected_survival = (
        CoxPHFitter()
        .fit(rows, "time", "event")
        .predict_survival_function(build_table(test_cohort), [3.5])
    )
    actual = predict_landmark_risks(
        training.model, training, test_cohort, 2, np.array([1.5]), competing=False
    )
    np.testing.assert_allclose(actual.ravel(), 1 - expected_survival.iloc[0], rtol=1e-4)


@pytest.mark.parametrize("method", ["joint", "landmark"])
def test_risks_of_competing_causes_are_calibrated(method):
    values = {"causes": ["transplant", "death"], "assoc.transplant.value": -0.08}
    cohort = simulate_cohort(3, patients=8000, **values)
    result = compute_scores(cohort, method=method, competing=True, patients=12_000, horizons=[3])
    for cause in cohort.causes:  # within about 3 SEs, from both cohorts
        assert result[f"observed_expected.{cause}.3y"] == pytest.approx(1, abs=0.12)
        assert result[f"calibration_slope.{cause}.3y"] == pytest.approx(1, abs=0.2)
        assert result[f"risk_error.{cause}.3y"] < 0.1


def test_joint_risks_use_every_marker_and_hold_the_modulator():
    values = {
        "response": ["fev1", "bmi"],
        "marker": {"modulator": 10, "bmi": {"intercept": 21}},
        "sd.bmi.intercept": 2.5,
        "sigma": {"fev1": 6, "bmi": 0.8},
        "centre": {"fev1": 70, "bmi": 20},
        "assoc.bmi.value": -0.3,
        "hazard.modulator": -1,
        "time_varying.modulator.start": {"distribution": "uniform", "low": -2, "high": 5},
    }
    cohort, options = simulate_cohort(4, patients=1000, **values), {"baseline": "weibull"}
    both = compute_scores(cohort, horizons=[0.25, 2], patients=500, **options)
    one_marker = "fev1 ~ time*severe + age_c + modulator"
    one = compute_scores(cohort, horizons=[0.25], patients=500, marker=one_marker, **options)
    assert both["risk_error.0.25y"] < one["risk_error.0.25y"]
    # The true risks follow the later starts of the modulator, which a prediction cannot know.
    assert both["observed_expected.2y"] < 1


def test_risk_intervals_cover_the_true_risk():
    fit = simstudy.fit(simulate_cohort(4, patients=5000), baseline="weibull")
    test_cohort = simulate_cohort(5, patients=2000)
    risk = simstudy.predict_risk(fit, test_cohort, now=1, horizons=2, draws=128, level=0.9)
    risk = risk.assign(truth=test_cohort.truth.risk(risk["id"].to_numpy() - 1, 1, 2))
    assert risk.eval("lower < truth < upper").mean() == pytest.approx(0.9, abs=0.04)


def test_censoring_methods_agree_under_independent_censoring():
    cohort = simulate_cohort(6, patients=20, **{"censoring.rate": 0.3})
    by_truth, by_ipcw = (
        compute_scores(cohort, method="truth", now=0, patients=30_000, censoring=method)
        for method in ("truth", "weights")
    )
    pd.testing.assert_series_equal(
        by_truth.filter(regex="auc|brier"), by_ipcw.filter(regex="auc|brier"), atol=0.006
    )
    assert by_truth["risk_error.1y"] == 0


def test_true_risks_are_calibrated_under_informative_dropout():
    values = {"dropout.rate": 0.5, "dropout.depends_on": "latent", "dropout.strength": -0.08}
    cohort, options = simulate_cohort(7, patients=20, **values), {"now": 0, "patients": 20_000}
    assert compute_scores(cohort, method="truth", **options)[
        "observed_expected.2y"
    ] == pytest.approx(1, abs=0.04)
    assert (
        compute_scores(cohort, method="truth", censoring="weights", **options)[
            "observed_expected.2y"
        ]
        < 0.9
    )


def test_prediction_estimator_rejects_unscorable_settings():
    with pytest.raises(InputError, match="simulated cohort"):
        compute_scores(simulate_cohort(8).remove_truth())
    with pytest.raises(FitError, match="horizon past follow-up"):
        compute_scores(simulate_cohort(8), now=4)
    with pytest.raises(FitError, match="nobody at risk"):
        compute_scores(simulate_cohort(8), now=6)
    with pytest.raises(InputError, match="`strata` is for method 'joint'"):
        compute_scores(simulate_cohort(8), method="landmark", strata="severe")

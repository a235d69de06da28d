"""`cross_validate` against separate fits, predictions and scores of each fold."""

import numpy as np
import pandas as pd
import pytest

import simstudy
from simstudy import FitError, InputError
from simstudy.cli.app import app

MODEL = {"marker": "fev1 ~ time", "hazard": "severe"}
QUICK = {"folds": 2, "resamples": 20, **MODEL}


@pytest.fixture(scope="module")
def cohort():
    causes = ["transplant", "death"]
    return simstudy.simulate("cf-quick", patients=240, causes=causes, baseline={"rate": 0.15})


@pytest.fixture(scope="module")
def result(cohort):
    options = {"competing": True, "baseline": "weibull", **QUICK}
    return simstudy.cross_validate(cohort, now=[2, 1], horizons=2, **options)


def test_risks_come_from_fits_to_the_other_folds(cohort, result):
    folds = simstudy.cross_validate(cohort, now=0, estimators="landmark", **QUICK).predictions
    is_test = np.isin(cohort.ids, folds.query("fold == 1")["id"])
    training = cohort.select_patients(np.flatnonzero(~is_test))
    test = cohort.select_patients(np.flatnonzero(is_test & (cohort.time > 2)))
    rows = result.predictions.query("fold == 1 and now == 2 and cause == 'death'")
    actual = rows.pivot(index="id", columns="estimator", values="risk").loc[test.ids]

    joint = simstudy.fit(training, competing=True, baseline="weibull", **MODEL)
    expected = simstudy.predict_risk(joint, test, now=2, horizons=2, draws=0)
    np.testing.assert_allclose(actual["joint"], expected.query("cause == 'death'")["risk"], 1e-6)
    options = {"estimator": "landmark", "landmark": 2, "horizon": 2, "competing": True}
    model = simstudy.fit(training, **options, **MODEL).model
    expected = model.compute_risks(test, 2, np.array([2.0]))[:, 0, cohort.causes.index("death")]
    np.testing.assert_allclose(actual["landmark"], expected)


def test_scores_and_differences_match_score_risks(cohort, result):
    selection, expected = "now == 1 and cause == 'transplant'", {}
    scores = result.scores.query(selection).set_index(["estimator", "measure"])
    for name, rows in result.predictions.query(selection).groupby("estimator"):
        outcomes = cohort.patients.set_index("id").loc[rows["id"]]
        expected[name] = simstudy.score_risks(
            rows["risk"].to_numpy(), outcomes["time"], outcomes["cause"], 2, "transplant", now=1
        )
        assert scores.loc[name, "estimate"].to_dict() == pytest.approx(expected[name])
    differences = result.differences.query(selection).set_index("measure")
    assert differences.loc["auc", "estimate"] == pytest.approx(
        expected["landmark"]["auc"] - expected["joint"]["auc"]
    )
    assert differences.loc["brier", "se"] < scores.loc[("joint", "brier"), "se"] / 2  # it is paired


def test_brier_se_matches_that_of_a_mean_without_censoring():
    cohort = simstudy.simulate("cf-quick", patients=150, censoring={"rate": 0})
    options = QUICK | {"resamples": 100, "estimators": "landmark"}
    result = simstudy.cross_validate(cohort, now=1, horizons=3, **options)
    rows = result.predictions
    losses = (rows["event"] * (rows["time"] <= 3) - rows["risk"]) ** 2
    brier = result.scores.set_index("measure").loc["brier"]
    assert brier["estimate"] == pytest.approx(losses.mean())
    assert brier["se"] == pytest.approx(losses.sem(), rel=0.22)  # 3 Monte Carlo SEs


def test_result_is_independent_of_row_order(cohort):
    options = {"now": 1, "horizons": 2, "estimators": "landmark", **QUICK}
    expected = simstudy.cross_validate(cohort.visits, cohort.patients, **options)
    actual = simstudy.cross_validate(cohort.visits[::-1], cohort.patients[::-1], **options)
    pd.testing.assert_frame_equal(actual.scores, expected.scores)


def test_calibration_groups_hold_every_patient(result):
    totals = result.calibration.groupby(["now", "cause", "estimator"])["patients"].sum()
    assert set(totals) == set(result.scores["patients"])
    assert len(result.plot().axes) == 4
    assert "landmark - joint" in result._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"now": 9}, "followed past now=9"),
        ({"horizons": 24}, "before the horizon 24"),
        ({"horizons": 1e-6}, "No event occurs within"),
        ({"now": "visit"}, "now.0"),
        ({"folds": 1}, "folds"),
        ({"estimators": "cox"}, "must predict risks"),
        ({"landmark": 2}, "Remove `landmark`"),
        ({"cluster": "severe"}, "Remove `cluster`"),
    ],
)
def test_invalid_option_is_named(cohort, options, message):
    with pytest.raises(InputError, match=message):
        simstudy.cross_validate(cohort, **QUICK | {"now": 1} | options)


def test_estimator_that_fails_in_a_fold_is_reported_and_not_scored(cohort):
    options = QUICK | {"now": 1, "hazard": "severe + severe:time"}
    result = simstudy.cross_validate(cohort, **options)
    assert result.failures["landmark"].reason == "collinear covariates"
    assert set(result.scores["estimator"]) == {"joint"}
    assert "landmark failed" in repr(result)
    with pytest.raises(FitError, match="landmark, fold 1"):
        simstudy.cross_validate(cohort, estimators="landmark", **options)


def test_command_prints_and_writes_scores(cohort, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cohort.visits.to_csv("visits.csv", index=False)
    cohort.patients.to_csv("patients.csv", index=False)
    command = "cross-validate . --marker fev1~time --now 1 --horizons 2 --estimator landmark"
    with pytest.raises(SystemExit) as exit_info:
        app([*command.split(), "--resamples", "20", "--out", "scores.csv"])
    assert exit_info.value.code == 0
    auc = pd.read_csv("scores.csv").set_index("measure").loc["auc", "estimate"]
    assert f"{auc:.3f} (" in capsys.readouterr().out

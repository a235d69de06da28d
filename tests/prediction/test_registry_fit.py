"""A fit with two markers and a time-varying covariate: saving, input checks and other methods."""

import numpy as np
import pandas as pd
import pytest
import reference

import simstudy
from simstudy import InputError
from simstudy.io.cohorts.reader import read_cohort
from simstudy.prediction.joint import read_histories
from simstudy.prediction.landmark import predict_landmark_risks, select_landmark_patients
from simstudy.prediction.saved import get_training_summary

STORED_FIT = reference.DATA_DIRECTORY / "saved-fit-format-2-two-markers.json"
VISITS = pd.DataFrame({"time": [0, 1, 2], "fev1": [70, 62, 68], "bmi": [20, np.nan, 19.5]})
PATH = pd.DataFrame({"time": [0, 1.5], "modulator": [0, 1]})


def build_tables():
    """Return `cf500`, with a second marker that has gaps and a modulator that raises FEV1."""
    (visits, patients), rng = reference.load_tables("cf500"), np.random.default_rng(1)
    start = pd.Series(rng.uniform(0.1, 8, len(patients)), patients["id"])
    bmi = 14 + visits.groupby("id")["fev1"].mean() / 10 + rng.normal(0, 2, len(patients))
    visits = visits.assign(
        fev1=visits["fev1"] + 8 * (visits["time"] >= visits["id"].map(start)),
        bmi=visits["id"].map(bmi) + rng.normal(0, 1, len(visits)),
    )
    visits.loc[rng.random(len(visits)) < 0.4, "bmi"] = np.nan
    rows = [{"id": start.index, "time": time, "modulator": x} for x, time in enumerate((0, start))]
    return visits, patients, pd.concat(map(pd.DataFrame, rows), ignore_index=True)


def fit_tables(visits, patients, time_varying):
    return simstudy.fit(
        visits,
        patients,
        time_varying=time_varying,
        marker=["fev1 ~ time + modulator", "bmi ~ time"],
        random={"bmi": "1"},
        hazard="modulator",
        baseline="weibull",
    )


@pytest.fixture(scope="module")
def tables():
    return build_tables()


@pytest.fixture(scope="module")
def fit(tables):
    return fit_tables(*tables)


def test_saved_and_stored_fits_predict_as_the_original(fit, tmp_path):
    simstudy.save_fit(fit, tmp_path / "fit.json")
    loaded = simstudy.load_fit(tmp_path / "fit.json")
    pd.testing.assert_frame_equal(loaded.summary, fit.summary)
    pd.testing.assert_frame_equal(loaded.hazard_ratios(), fit.hazard_ratios())
    assert get_training_summary(loaded).ranges.keys() == {"fev1", "bmi", "time", "modulator"}
    for predict in (simstudy.predict_risk, simstudy.predict_marker):
        expected = predict(fit, VISITS, time_varying=PATH)
        pd.testing.assert_frame_equal(predict(loaded, VISITS, time_varying=PATH), expected)
        stored = predict(STORED_FIT, VISITS, time_varying=PATH)
        pd.testing.assert_frame_equal(stored, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"visits": VISITS.assign(bmi=[2000, np.nan, 1950])}, "'bmi' is 2000, 1950 for patient 1"),
        ({"visits": VISITS.assign(fev1=[2.7, 2.5, np.nan])}, "'fev1' is 2.7, 2.5 for patient 1"),
        ({"visits": VISITS.drop(columns="bmi")}, "'bmi' was not measured, add it as an empty"),
        ({"time_varying": None}, "Give the history of 'modulator' in time_varying"),
        ({"time_varying": PATH.assign(modulator=[0, 2])}, "'modulator' is 2 for patient 1"),
        ({"future_covariates": pd.DataFrame({"time": [3], "modulator": 5})}, "'modulator' is 5"),
    ],
)
def test_each_marker_and_path_is_checked(changes, message):
    with pytest.raises(InputError, match=message):
        simstudy.predict_risk(STORED_FIT, **{"visits": VISITS, "time_varying": PATH} | changes)


def test_unused_changes_are_counted_in_a_note(fit):
    for now, count in ((1, 1), (1.5, 0)):
        notes = read_histories(fit, VISITS, None, 1, now, {"time_varying": PATH}).notes
        assert sum("'modulator' after `now`, not used: 1." in note for note in notes) == count


def test_rows_after_the_landmark_change_no_prediction(fit, tables):
    visits, patients, paths = tables
    actual = simstudy.predict_risk(fit, fit.cohort, now=2, draws=0)
    known = {"time_varying": paths.query("time <= 2"), "now": 2, "draws": 0}
    expected = simstudy.predict_risk(fit, visits.query("time <= 2"), patients, **known)
    # A fit's cohort has no covariate rows after the end of follow-up.
    is_followed = actual["id"].isin(patients.query("time > 2")["id"])
    pd.testing.assert_frame_equal(actual[is_followed], expected[is_followed])


def test_mixed_model_holds_covariates_at_the_last_known_visit(tables):
    visits, patients, paths = tables
    options = {"marker": "fev1 ~ time + modulator", "estimator": "mixed"}
    mixed = simstudy.fit(visits, patients, time_varying=paths, **options)
    history, later = VISITS.assign(id=1), PATH.assign(time=[0, 2.5])
    held, planned = (
        simstudy.predict_mixed(mixed, history, times=[3], time_varying=later, future_covariates=x)
        for x in (None, later)
    )
    effect = mixed.summary["estimate"]["marker.modulator"]
    assert (planned["mean"] - held["mean"]).item() == pytest.approx(effect)
    actual = simstudy.validate(mixed, visits, patients, time_varying=paths)
    expected = simstudy.validate(mixed, visits, patients.assign(modulator=0))
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions)


def test_landmark_cox_uses_covariates_at_the_landmark(fit, tables):
    visits, patients, paths = tables
    model = simstudy.Model("bmi ~ time", "modulator")
    treated_ids = paths.query("0 < time <= 3")["id"]
    fixed = patients.assign(modulator=1.0 * patients["id"].isin(treated_ids))
    cohort = read_cohort(visits, fixed, model=model)
    test = select_landmark_patients(cohort, 3)
    varying_test = fit.cohort.select_patients(np.flatnonzero(np.isin(fit.cohort.ids, test.ids)))
    arguments = 3, np.array([1.0]), False
    np.testing.assert_allclose(
        predict_landmark_risks(model, fit.cohort, varying_test, *arguments),
        predict_landmark_risks(model, cohort, test, *arguments),
    )


def test_functions_of_mixed_models_refuse_several_markers(fit):
    with pytest.raises(InputError, match="mixed model"):
        simstudy.predict_mixed(fit, VISITS, times=[3])
    with pytest.raises(InputError, match="mixed model"):
        simstudy.sample_size(1, [0, 1], model=fit)
    with pytest.raises(InputError, match="one marker"):
        simstudy.select_model(fit.cohort, candidates={"a": {"marker": ["fev1 ~ 1", "bmi ~ 1"]}})

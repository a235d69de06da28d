import numpy as np
import pandas as pd
import pytest
import reference

import simstudy
from simstudy import FitError, InputError
from simstudy.estimators.joint import Joint
from simstudy.simulation.cf import CysticFibrosis

VISITS, PATIENTS = reference.load_tables("cf500")
FORMULAS = reference.FORMULAS["cf500"]
EXPECTED = reference.load_expected("cf500")["joint_weibull"]["hazard"]["event"]["value"]


def test_fit_of_long_format_csv_matches_reference(tmp_path):
    table = VISITS.merge(PATIENTS.rename(columns={"time": "Follow-up"}))
    table["event"] = table["event"].map({0: "alive", 1: "décédé"})
    table = table.rename(columns={"id": "Patient", "time": "Years ", "fev1": "FEV1"})
    text = "Spirometry\n\n" + table.to_csv(sep=";", decimal=",", index=False)
    (tmp_path / "clinic.csv").write_text(text, encoding="cp1252", newline="\r\n")
    fit = simstudy.fit(
        tmp_path / "clinic.csv",
        marker="fev1 ~ years*severe + age_c",
        hazard="age_c + severe",
        baseline="weibull",
        id="patient",
        time="years",
        event_time="follow-up",
        censored="alive",
    )
    reference.assert_estimate_matches(fit, "assoc.value", EXPECTED)
    assert fit.notes == ("The events in 'event' are: décédé (232).",)


def test_fit_with_status_column_matches_reference():
    options = {"event": "status", "censored": "alive", "competing": True, "baseline": "weibull"}
    fit = simstudy.fit(*reference.load_tables("pbc2"), **reference.FORMULAS["pbc2"], **options)
    expected = reference.load_expected("pbc2")["joint_weibull_competing"]
    assert fit.cohort.causes == ("dead", "transplanted")
    assert fit.loglik == pytest.approx(expected["loglik"], abs=0.005)


def test_fit_is_equal_for_cohort_and_its_tables():
    scenario = {
        "causes": ["death", "transplant"],
        "entry": {"distribution": "uniform", "low": 0, "high": 2},
        "dropout": {"ends": "spirometry"},
        "visits": {"timing": "random"},
    }
    cohort = CysticFibrosis.parse(scenario).simulate(np.random.default_rng(1))
    options = {"competing": True, "dropout": True, "visit_process": True, "baseline": "weibull"}
    direct = simstudy.fit(cohort, **options)
    read = simstudy.fit(cohort.visits, cohort.patients, **vars(cohort.model), **options)
    assert {"assoc.death.value", "assoc.dropout.value", "assoc.visits.value"} < set(read.parameters)
    pd.testing.assert_frame_equal(read.summary, direct.summary)


def test_fit_reads_columns_named_in_options():
    patients = PATIENTS.assign(
        site=np.where(PATIENTS["id"] % 2, "a", "b"), left=1 - PATIENTS["event"]
    )
    fit = simstudy.fit(
        VISITS,
        patients,
        marker="fev1 ~ time",
        baseline="exponential",
        strata="site",
        association=["value", "value:severe"],
        centre=70,
        dropout={"hazard": "age_c"},
        dropout_event="left",
    )
    expected = {"baseline.intercept[b]", "assoc.value:severe", "hazard.dropout.age_c"}
    assert expected < set(fit.parameters)


def test_fit_arguments_override_estimator_formulas():
    method = Joint(marker=FORMULAS["marker"], hazard="severe", baseline="weibull")
    fit = simstudy.fit(VISITS, PATIENTS, estimator=method, hazard=FORMULAS["hazard"])
    reference.assert_estimate_matches(fit, "assoc.value", EXPECTED)


def test_fit_accepts_function_as_estimator():
    def estimate_mean_age(patients, shift):
        assert list(patients) == ["id", "time", "event", "age_c", "severe"]
        return {"age": (patients["age_c"].mean() + shift, 1.0)}

    visits = VISITS.assign(fev1=VISITS["fev1"].mask(VISITS.index == 3))
    fit = simstudy.fit(
        visits, PATIENTS, marker="fev1 ~ time", estimator=estimate_mean_age, shift=15
    )
    assert fit.summary["estimate"]["age"] == pytest.approx(PATIENTS["age_c"].mean() + 15)
    assert fit.notes == ("Visits left out because the marker is empty: 1.",)
    assert len(fit.cohort) == 500


def test_mixed_fit_needs_no_patients_table():
    single_fit = simstudy.fit(VISITS, marker="fev1 ~ time", estimator="mixed")
    assert (
        single_fit.loglik
        == simstudy.fit(VISITS, PATIENTS, marker="fev1 ~ time", estimator="mixed").loglik
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"marker": None}, "Give the marker's formula"),
        ({"baselin": "weibull"}, "Did you mean 'baseline'"),
        ({"event_tim": "time"}, "Did you mean 'event_time'"),
        ({"estimator": "jiont"}, "Did you mean 'joint'"),
        ({"estimator": "oracle"}, "only a simulated cohort"),
        ({"competing": True, "estimator": "last_value"}, "Competing causes need"),
        ({"dropout": True}, "dropout_time"),
        ({"hazard": "fev1"}, "changes from visit to visit"),
    ],
)
def test_fit_rejects_invalid_option(options, message):
    with pytest.raises(InputError, match=message):
        simstudy.fit(VISITS, PATIENTS, **FORMULAS | options)


def test_compare_passes_applicable_options_to_each_estimator():
    results = simstudy.compare(VISITS, PATIENTS, **FORMULAS, baseline="weibull", carry_forward=True)
    assert list(results.fits) == ["joint", "two_stage", "last_value", "separate"]
    reference.assert_estimate_matches(results.fits["joint"], "assoc.value", EXPECTED)
    single_fit = simstudy.fit(
        VISITS, PATIENTS, **FORMULAS, estimator="two_stage", carry_forward=True
    )
    pd.testing.assert_frame_equal(results.summary.loc["two_stage"], single_fit.summary)
    with pytest.raises(InputError, match="'lags' is not an option of joint, two_stage"):
        simstudy.compare(VISITS, PATIENTS, **FORMULAS, lags=1)


def test_compare_continues_after_failure():
    patients = PATIENTS.assign(event=0)
    results = simstudy.compare(VISITS, patients, **FORMULAS, estimators=["joint", "mixed"])
    assert (list(results.fits), results.failures["joint"].reason) == (["mixed"], "no events")
    with pytest.raises(FitError, match="no events"):
        simstudy.compare(VISITS, patients, **FORMULAS)

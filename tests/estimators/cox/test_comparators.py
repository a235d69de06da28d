"""`cox` and `landmark` against the fits of R's survival package in tmerge/write_comparators.R."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from estimators.cox.by_definition import simulate_cohort
from estimators.cox.cohorts import TMERGE_DIRECTORY, read_tmerge_cohort

import simstudy
from simstudy import FitError, InputError
from simstudy.core.cohort import Recurrences
from simstudy.estimators.cox import Cox, Landmark, LastValue

FEV1 = "fev1 ~ time"
LANDMARKS = {"marker": FEV1, "landmark": [2.5, 0.5, 1.5], "horizon": 2, "strata": "sex"}


@pytest.fixture(scope="module")
def cohort():
    events = pd.read_csv(TMERGE_DIRECTORY / "recurrences.csv")
    recurrences = Recurrences(events.id.to_numpy() - 1, *events[["time", "end"]].to_numpy().T)
    return replace(read_tmerge_cohort(), recurrences=recurrences)


def assert_matches_r(fit, case, se_column, se_factor=1.0):
    expected = pd.read_csv(TMERGE_DIRECTORY / "comparators.csv").query("case == @case")
    assert np.abs((fit.estimate - expected.estimate) / expected.se).max() < 1e-4
    np.testing.assert_allclose(fit.se, expected[se_column] * se_factor, rtol=4e-4)
    if fit.likelihood:
        assert fit.loglik == pytest.approx(expected.loglik.unique().sum(), abs=1e-4)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize(
    ("case", "estimator"),
    [
        ("cox", Cox(hazard="infected + severe", strata="sex", competing=True, recurrent=False)),
        ("landmark", Landmark(hazard="infected + severe", landmark=1.5)),
        (
            "landmark_predicted",
            Landmark(marker=FEV1, hazard="severe", landmark=1.5, value="predicted"),
        ),
    ],
)
def test_fit_matches_coxph(case, estimator, robust, cohort):
    fit = estimator.model_copy(update={"robust": robust}).fit(cohort)
    assert fit.likelihood == "partial"
    assert_matches_r(fit, case, "robust_se" if robust else "se")


def test_andersen_gill_matches_coxph_with_robust_se_by_default(cohort):
    fit = Cox(hazard="infected + severe", strata="sex", terminal=False).fit(cohort)
    assert fit.parameters == ("hazard.recurrent.infected", "hazard.recurrent.severe")
    assert fit.counts["recurrent events"] == len(cohort.recurrences)
    assert_matches_r(fit, "andersen_gill", "robust_se")
    by_site = Cox(recurrent={"hazard": "infected"}, cluster="site", terminal=False).fit(cohort)
    assert_matches_r(by_site, "andersen_gill_sites", "robust_se", np.sqrt(12 / 11))


def test_cox_reports_terminal_and_recurrent_models(cohort):
    parts = [Cox(hazard="severe", **{x: False}).fit(cohort) for x in ("recurrent", "terminal")]
    fit = simstudy.fit(cohort, hazard="severe", estimator="cox")
    pd.testing.assert_frame_equal(fit.summary, pd.concat([part.summary for part in parts]))
    assert fit.hazard_ratios()["parameter"].tolist() == list(fit.parameters)
    no_deaths = replace(cohort, status=0 * cohort.status)
    pd.testing.assert_frame_equal(Cox(hazard="severe").fit(no_deaths).summary, parts[1].summary)


@pytest.mark.parametrize("options", [{"recurrent": True}, {"terminal": False}])
def test_cox_requires_recurrent_events_for_their_options(options):
    with pytest.raises(InputError, match="Give `recurrent_events`"):
        Cox(**options).fit(read_tmerge_cohort())


def test_stacked_landmarks_match_coxph_with_robust_se_by_default(cohort):
    fit = Landmark(hazard="infected + severe*time", competing=True, **LANDMARKS).fit(cohort)
    assert fit.parameters[-2:] == ("hazard.death.severe:time", "assoc.death.value")
    assert_matches_r(fit, "landmarks", "robust_se")


def test_landmark_risks_match_survfit(cohort):
    expected = pd.read_csv(TMERGE_DIRECTORY / "landmark_risks.csv")
    model = Landmark(hazard="infected", **LANDMARKS).fit(cohort).model
    patients = cohort.select_patients(expected.id.unique() - 1)
    risks = model.compute_risks(patients, 1.5, np.array([1.0, 2.0]))
    np.testing.assert_allclose(risks.ravel(), expected.risk, rtol=1e-6)
    with pytest.raises(InputError, match="one of the fit's landmarks"):
        model.compute_risks(patients, 1.0, np.array([1.0]))
    with pytest.raises(InputError, match="Shorten `horizons`"):
        model.compute_risks(patients, 1.5, np.array([2.5]))
    with pytest.raises(InputError, match="needs a measurement"):
        model.compute_risks(cohort, 0.5, np.array([1.0]))


def test_landmark_reports_empty_risk_set(cohort):
    with pytest.raises(FitError, match=r"nobody at risk.*landmark=50"):
        Landmark(hazard="severe", landmark=[1, 50]).fit(cohort)


@pytest.mark.parametrize("estimator", [LastValue(), Landmark()])
def test_measured_value_estimators_refuse_censored_values(estimator):
    cohort = simulate_cohort(1)
    signs = -(cohort.measurements["fev1"] < 50).astype(np.int8)
    with pytest.raises(InputError, match="detection limit"):
        estimator.fit(replace(cohort, censoring={"fev1": signs}))


@pytest.mark.parametrize("value", ["last", "predicted"])
def test_predict_risk_reads_and_checks_tables_for_landmark_fit(value):
    cohort = read_tmerge_cohort()
    tables = cohort.visits, cohort.patients
    options = {"hazard": "infected", "strata": "sex", "competing": True, "value": value}
    options |= {"marker": [FEV1, "bmi ~ time"], "time_varying": cohort.time_varying}
    fit = simstudy.fit(*tables, estimator="landmark", landmark=2, **options)
    patient = fit.cohort.select_patients(np.flatnonzero(fit.cohort.time > 2)[:1])
    expected = fit.model.compute_risks(patient, 2, np.array([1.0]))[0, 0]
    inputs = {"time_varying": patient.time_varying, "horizons": 1}
    table = simstudy.predict_risk(fit, patient.visits, patient.patients[["id", "sex"]], **inputs)
    assert table["cause"].tolist() == [*fit.cohort.causes, "any"]
    np.testing.assert_allclose(table["risk"], [*expected, expected.sum()])
    in_litres = patient.visits.assign(fev1=patient.visits["fev1"] / 30)
    with pytest.raises(InputError, match="'fev1' is"):
        simstudy.predict_risk(fit, in_litres, patient.patients, **inputs)
    with pytest.raises(InputError, match="one of the fit's landmarks"):
        simstudy.predict_risk(fit, patient, now=1)

import numpy as np
import pandas as pd
import pytest

import simstudy
from simstudy import InputError, Model, read_cohort
from tests import reference

MODEL = Model(["fev1 ~ time", "bmi ~ time"])
FEV1, PATIENTS = reference.load_tables("cf500")
FEV1 = FEV1[["id", "time", "fev1"]]
BMI = FEV1[FEV1["id"] % 9 > 0][["id", "time"]].assign(
    time=lambda x: x["time"] * 0.97,
    bmi=lambda x: (20 + np.sin(x["id"]) + np.random.default_rng(0).normal(size=len(x))).round(1),
)


def build_cohort(bmi=BMI, model=MODEL, **options):
    return read_cohort(pd.concat([FEV1, bmi]), PATIENTS, model=model, **options)


def test_each_marker_keeps_its_own_visits():
    cohort = build_cohort(pd.concat([BMI, BMI[:3].assign(bmi=np.nan)]))
    for name, table in {"fev1": FEV1, "bmi": BMI}.items():
        rows = cohort.visits[["id", "time", name]].dropna()
        assert rows.to_numpy().tolist() == table.to_numpy().tolist()
    assert cohort.notes == ("Visits left out because every marker is empty: 3.",)


def test_row_order_does_not_change_the_cohort():
    visits = pd.concat([FEV1, BMI, BMI[:40].assign(bmi=21.05)]).sample(frac=1, random_state=0)
    first, second = (read_cohort(x, PATIENTS, model=MODEL) for x in (visits, visits[::-1]))
    assert first.visits.equals(second.visits)


@pytest.mark.parametrize(
    ("bmi", "message"),
    [
        (BMI.assign(bmi=BMI["bmi"].mask(BMI["id"] == 2, 999)), "'bmi' holds 999 for patient 2"),
        (BMI.assign(bmi=BMI["bmi"].mask(BMI["id"] == 2, np.inf)), "'bmi' is infinite"),
        (pd.concat([BMI, BMI]), "repeat another row's id, time and 'bmi'"),
        (BMI.assign(time=BMI["time"] / 12), "for the marker 'bmi', follow-up ends at"),
        (BMI.assign(bmi=np.nan), "'bmi' is empty"),
        (BMI.assign(bmi=BMI["bmi"] > 20).astype(float), "only 0 and 1"),
        (BMI.rename(columns={"bmi": "bmj"}), "no column 'bmi'"),
    ],
)
def test_guards_apply_to_the_second_marker(bmi, message):
    with pytest.raises(InputError, match=message):
        build_cohort(bmi)


@pytest.mark.parametrize("max_time", [0, 0.5, 1, 3])
def test_short_schedule_of_one_marker_is_accepted(max_time):
    bmi = BMI[BMI["time"] <= max_time]
    assert build_cohort(bmi).visits["bmi"].count() == len(bmi)


def test_visit_covariate_is_required_only_with_its_marker():
    bmi = BMI.assign(fasting=np.arange(len(BMI)) % 2)
    cohort = build_cohort(bmi, Model(["fev1 ~ time", "bmi ~ time + fasting"]))
    assert cohort.visits["fasting"].count() == len(BMI)
    with pytest.raises(InputError, match="'fasting' is empty"):
        build_cohort(bmi, Model(["fev1 ~ time + fasting", "bmi ~ time"]))


def test_time_column_is_renamed_in_every_formula():
    visits = pd.concat([FEV1, BMI]).rename(columns={"time": "years"})
    model = Model(["fev1 ~ years", "bmi ~ years"], "severe:years", {"fev1": "years", "bmi": "1"})
    cohort = read_cohort(
        visits, PATIENTS.rename(columns={"time": "years"}), model=model, time="years"
    )
    assert cohort.model == Model(MODEL.marker, "severe:time", {"fev1": "time", "bmi": "1"})


@pytest.mark.parametrize("estimator", ["joint", "mixed", "two_stage", "last_value"])
def test_subset_of_markers_is_fitted_as_if_read_alone(estimator):
    cohort = build_cohort(model=Model(MODEL.marker, "severe", {"bmi": "1"}, {"fev1": 70}))
    options = {"marker": "bmi ~ time", "estimator": estimator}
    expected = simstudy.fit(BMI, PATIENTS, hazard="severe", random="1", **options)
    assert simstudy.fit(cohort, **options).estimate == pytest.approx(expected.estimate)


def test_cluster_is_read_as_a_category():
    sites = np.where(PATIENTS["id"] % 20, PATIENTS["id"] % 20, 999)
    first, second = (
        simstudy.fit(FEV1, PATIENTS.assign(site=labels), marker="fev1 ~ time", cluster="site")
        for labels in (sites, [f"{site:03}" for site in sites])
    )
    assert first.se == pytest.approx(second.se)


@pytest.mark.parametrize(("case", "marker_count"), [("two_markers", 2), ("three_markers", 3)])
def test_fit_matches_multivariate_reference(case, marker_count):
    expected = reference.load_expected("multivariate")[case]
    names = ["log_bili", "albumin", "log_prothrombin"][:marker_count]
    fit = simstudy.fit(
        *reference.load_tables("multivariate"),
        marker=[f"{name} ~ time" for name in names],
        hazard="dpen + age",
        baseline="weibull",
    )
    assert fit.loglik == pytest.approx(expected["loglik"], abs=0.005)
    for parameter, target in expected["parameters"].items():
        reference.assert_estimate_matches(fit, parameter, target)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Model(MODEL.marker, "bmi"), "'bmi' is a marker, so it cannot be a covariate"),
        (Model(["fev1 ~ time", "FEV1 ~ 1"]), "several formulas for the column 'fev1'"),
        (Model("fev1 + bmi ~ time"), "give one formula each"),
    ],
)
def test_misplaced_marker_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        build_cohort(model=model)

"""Inputs that a fit cannot predict from are rejected, and ordinary ones are not."""

import numpy as np
import pandas as pd
import pytest
import reference

import simstudy
from simstudy import InputError
from simstudy.cli.app import app

VISITS, PATIENTS = reference.load_tables("cf500")
FORMULAS = reference.FORMULAS["cf500"]
FORMAT_1 = reference.DATA_DIRECTORY / "saved-fit-format-1"
PATIENT = pd.DataFrame(
    {"id": "p1", "time": [0, 0.5, 1, 2], "fev1": [74.0, 69, 71, 60], "age_c": 2, "severe": 1}
)
MARKER_DEFECTS = {
    "litres": PATIENT.assign(fev1=[2.9, 2.7, 2.8, 2.4]),
    "litres at one visit": PATIENT.assign(fev1=[74, 69, 2.8, 60]),
    "single visit in litres": PATIENT[:1].assign(fev1=2.9),
    "millilitres": PATIENT.assign(fev1=[2900, 2700, 2800, 2400]),
    "proportion": PATIENT.assign(fev1=PATIENT["fev1"] / 100),
    **{f"code {code}": PATIENT.assign(fev1=[74, code, 71, 60]) for code in (-99, -9, 0, 999)},
}
DEFECTS = {name: (table, "fev1") for name, table in MARKER_DEFECTS.items()} | {
    "days": (PATIENT.assign(time=PATIENT["time"] * 365), "time"),
    "calendar years": (PATIENT.assign(time=PATIENT["time"] + 2020), "time"),
}
DEFECTS_NEEDING_DATA = {
    "months": (PATIENT.assign(time=PATIENT["time"] * 12), "time"),
    "time code": (PATIENT.assign(time=[0, -99, 1, 2]), "time"),
    "age": (PATIENT.assign(age_c=60), "age_c"),
    "age code": (PATIENT.assign(age_c=-99), "age_c"),
    "severe 7": (PATIENT.assign(severe=7), "severe"),
    "severe 2": (PATIENT.assign(severe=2), "severe"),
}
VALID_PATIENTS = {
    "very ill": PATIENT.assign(fev1=[24, 19, 17, 12]),
    "very ill and young": PATIENT.assign(fev1=[15, 14, 13, 12], age_c=-8, severe=0),
    "very well": PATIENT.assign(fev1=[135, 140, 131, 138]),
    "acute fall": PATIENT.assign(fev1=[90, 88, 91, 30]),
    "older than any": PATIENT.assign(age_c=22),
    "followed longer": PATIENT.assign(time=[0, 2, 4, 6.5]),
    "weekly visits": PATIENT.assign(time=[1, 1.02, 1.04, 1.06]),
    "screening visit": PATIENT.assign(time=[-0.04, 0, 1, 2]),
}


@pytest.fixture(scope="module")
def predictors(joint_fit, tmp_path_factory):
    """Each kind of fit, as a function from a table and options to predictions."""
    simstudy.save_fit(joint_fit, path := tmp_path_factory.mktemp("fit") / "fit.json")
    mixed = simstudy.fit(VISITS, PATIENTS, marker=FORMULAS["marker"], estimator="mixed")
    weibull = simstudy.fit(VISITS, PATIENTS, **FORMULAS, baseline="weibull")
    stated = simstudy.stated_model(weibull.summary["estimate"].to_dict(), **FORMULAS)

    def bind_predictor(function, source, **settings):
        return lambda *tables, **options: function(source, *tables, **settings | options)

    return {
        "risk": bind_predictor(simstudy.predict_risk, joint_fit, draws=0),
        "saved": bind_predictor(simstudy.predict_marker, path, draws=0),
        "format 1": bind_predictor(simstudy.predict_risk, FORMAT_1 / "plain.json", draws=0),
        "plot": bind_predictor(simstudy.plot_prediction, path, draws=0, panels=2),
        "mixed": bind_predictor(simstudy.predict_mixed, mixed, times=[3]),
        "stated": bind_predictor(simstudy.predict_risk, stated, draws=0),
    }


@pytest.mark.parametrize("defect", DEFECTS | DEFECTS_NEEDING_DATA)
def test_defect_is_rejected_by_every_predictor(predictors, defect):
    table, column = (DEFECTS | DEFECTS_NEEDING_DATA)[defect]
    for kind, predict in predictors.items():
        if kind != "stated" or defect in DEFECTS:
            with pytest.raises(InputError, match=f"'{column}'.*p1.*--allow-extreme {column}"):
                predict(table)


@pytest.mark.parametrize("case", VALID_PATIENTS)
def test_ordinary_patient_is_accepted(predictors, case):
    for kind in predictors.keys() - {"plot"}:
        assert predictors[kind](VALID_PATIENTS[case]).notna()["id"].all()


def test_new_cohorts_are_accepted_by_a_small_fit():
    small_fit = simstudy.fit(
        VISITS.query("id <= 40"), PATIENTS[:40], **FORMULAS, baseline="weibull"
    )
    for replicate in (1, 2, 3):
        cohort = simstudy.simulate("cf-quick", replicate=replicate)
        assert len(simstudy.predict_marker(small_fit, cohort, horizons=1, draws=0)) > 400


def test_all_defects_are_listed_with_their_patients(predictors):
    tables = [
        MARKER_DEFECTS["litres"].assign(id="a"),
        PATIENT.assign(id="b", age_c=60),
        PATIENT.assign(id="c", severe=7),
        PATIENT.assign(id="d"),
    ]
    with pytest.raises(InputError) as raised:
        predictors["risk"](pd.concat(tables), cause="reason")
    for part in (
        "2.8 and 1 more for patient a,",
        "60 for patient b,",
        "7 for patient c,",
        "reason",
    ):
        assert part in str(raised.value)


def test_allow_extreme_exempts_only_its_columns(predictors):
    old, young = (PATIENT.assign(age_c=age) for age in (60, 2))
    risk = predictors["risk"](old, allow_extreme="age_c")["risk"]
    assert (risk > predictors["risk"](young)["risk"]).all()
    with pytest.raises(InputError, match="'severe' is 7"):
        predictors["risk"](old.assign(severe=7), allow_extreme="age_c")


def test_far_horizon_needs_allow_extreme(predictors):
    for kind, options in {"risk": {"horizons": 36}, "mixed": {"times": [36]}}.items():
        with pytest.raises(InputError, match="--allow-extreme horizons"):
            predictors[kind](PATIENT, **options)
        assert len(predictors[kind](PATIENT, **options, allow_extreme="horizons")) == 1


def test_other_time_unit_is_rejected_even_if_now_excludes_most_visits(predictors):
    with pytest.raises(InputError, match="time unit"):
        predictors["risk"](DEFECTS_NEEDING_DATA["months"][0], now=2)


def test_unknown_event_column_and_summary_row_are_rejected(predictors):
    visits, patients = VISITS.query("id <= 5"), PATIENTS[:5]
    with pytest.raises(InputError, match="dead"):
        predictors["risk"](visits, patients, event="dead")
    total = patients.drop(columns="id").mean().to_frame().T.assign(id="Total")
    with pytest.raises(InputError, match="Total"):
        predictors["risk"](visits, pd.concat([patients, total]))


def test_patient_without_measurements_gets_the_same_prediction_alone(predictors):
    visits, patients = VISITS.query("id == 1"), PATIENTS[["id", "age_c", "severe"]][:2]
    for kind, column in {"risk": "risk", "saved": "mean", "mixed": "mean"}.items():
        expected = predictors[kind](visits, patients).query("id == 2")[column]
        for tables in [(visits[:0], patients[1:]), (patients[1:].assign(time=0, fev1=np.nan),)]:
            np.testing.assert_allclose(predictors[kind](*tables)[column], expected, atol=1e-5)
    assert predictors["plot"](visits[:0], patients[1:]).axes


def test_screening_visit_is_used(predictors):
    screened = pd.concat([PATIENT[:1].assign(time=-1e-9, fev1=50), PATIENT])
    at_baseline = screened.assign(time=screened["time"].clip(0))
    actual, expected, without = map(predictors["risk"], (screened, at_baseline, PATIENT))
    np.testing.assert_allclose(actual["risk"], expected["risk"], atol=1e-6)
    assert (actual["risk"] > without["risk"]).all()
    figure = predictors["plot"](VALID_PATIENTS["screening visit"])
    assert figure.axes[0].get_title() == "At time 0"


def test_category_is_matched_without_case_and_an_unseen_one_is_rejected():
    patients = pd.read_csv(FORMAT_1 / "patients.csv")
    upper = patients.assign(genotype=patients["genotype"].str.upper())
    actual, expected = (
        simstudy.predict_risk(FORMAT_1 / "strata.json", table, draws=0)
        for table in (upper, patients)
    )
    pd.testing.assert_frame_equal(actual, expected)
    with pytest.raises(InputError, match="'genotype' is rare for patient b"):
        simstudy.predict_risk(FORMAT_1 / "strata.json", patients.replace("Other", "rare"))


def test_columns_inside_expressions_are_checked():
    patients = PATIENTS.assign(smoking=np.where(PATIENTS["severe"], "Current", "Former"))
    formulas = {"marker": "log(fev1) ~ time", "hazard": "I(smoking == 'Current')"}
    fit = simstudy.fit(VISITS, patients, **formulas, baseline="weibull")

    def predict_with_columns(**columns):
        return simstudy.predict_risk(fit, PATIENT.assign(**columns), draws=0)

    pd.testing.assert_frame_equal(
        predict_with_columns(smoking="current"), predict_with_columns(smoking="Current")
    )
    with pytest.raises(InputError, match="'smoking' is yes for patient p1"):
        predict_with_columns(smoking="yes")
    with pytest.raises(InputError, match="'fev1' is -9 for patient p1"):
        predict_with_columns(smoking="Former", fev1=[74, -9, 71, 60])


def convert_to_dated_tables(visits, patients):
    """Return the tables with dates, other column names and a status in words."""
    start = pd.Timestamp("2015-01-01")

    def convert_times(table):
        return (start + pd.to_timedelta(np.ceil(table["time"] * 365.25), "D")).dt.date

    status = np.where(patients["event"], "zgon", "żyje")
    visits = visits.assign(seen=convert_times(visits))
    patients = patients.assign(last=convert_times(patients), enrolled=start.date(), status=status)
    return [
        table.drop(columns=["time", "event"], errors="ignore").rename(columns={"id": "pid"})
        for table in (visits, patients)
    ]


def write_polish_csv(tables, directory):
    paths = [directory / name for name in ("visits.csv", "patients.csv")]
    for table, path in zip(tables, paths, strict=True):
        table.to_csv(path, index=False, sep=";", decimal=",", encoding="cp1250")
    return paths


def test_options_of_the_fit_apply_unless_the_file_has_default_columns(tmp_path, capsys):
    options = {"id": "pid", "time": "seen", "event_time": "last", "origin": "enrolled"}
    options |= {"event": "status", "censored": "żyje", "unit": "months"}
    options |= {"decimal": ",", "encoding": "cp1250"}
    paths = write_polish_csv(convert_to_dated_tables(VISITS, PATIENTS), tmp_path)
    fit = simstudy.fit(*paths, **FORMULAS, **options)
    simstudy.save_fit(fit, tmp_path / "fit.json")
    settings = {"now": 24, "horizons": 12, "draws": 0}
    expected = simstudy.predict_risk(fit, fit.cohort, **settings)
    assert len(expected) == len(PATIENTS.query("time > 2 or event == 0"))
    for source in (fit, tmp_path / "fit.json"):
        pd.testing.assert_frame_equal(simstudy.predict_risk(source, *paths, **settings), expected)

    plain = fit.cohort.visits.merge(fit.cohort.patients[["id", "age_c", "severe"]])
    plain[plain["id"] == expected["id"][0]].to_csv(tmp_path / "plain.csv", index=False)
    actual = simstudy.predict_risk(fit, tmp_path / "plain.csv", **settings)
    assert actual["risk"][0] == pytest.approx(expected["risk"][0], abs=1e-5)
    with pytest.raises(InputError, match="unit is 'years', but the fit's times are in months"):
        simstudy.predict_risk(fit, *paths, unit="years")
    with pytest.raises(InputError, match="time unit"):
        simstudy.predict_risk(fit, PATIENT.assign(time=[0, 0.25, 0.5, 0.75]))

    arguments = [tmp_path / "fit.json", *paths, "--now", 24, "--horizons", 12, "--draws", 0]
    arguments += ["--out", tmp_path / "risks.csv"]
    app(["predict", *map(str, arguments)], result_action="return_value")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "risks.csv")["risk"], expected["risk"])


def test_age_scale_is_applied_once():
    path, patient = FORMAT_1 / "delayed-entry.json", PATIENT.assign(age=17)
    by_age = patient.assign(time=patient["time"] + 17)
    expected = simstudy.predict_risk(path, patient, draws=0)
    assert expected["now"][0] == 19
    for table, options in [(by_age.drop(columns="age"), {}), (by_age, {"entry_age": "none"})]:
        actual = simstudy.predict_risk(path, table, draws=0, **options)
        pd.testing.assert_frame_equal(actual, expected)
    with pytest.raises(InputError, match="look like ages"):
        simstudy.predict_risk(path, by_age)
    with pytest.raises(InputError, match="time unit and origin"):
        simstudy.predict_risk(path, PATIENT)

"""Reading and validating the inputs of `predict_copd`."""

import numpy as np
import pandas as pd
import pytest

from simstudy import InputError
from simstudy.copd import predict_copd
from simstudy.copd.reading import parse_measurements

PATIENT = {
    "age": 55,
    "sex": "male",
    "weight": 75,
    "height": 1.7,
    "fev1": 2.75,
    "smoking": "continuous",
}
PATIENTS_CSV = "id,age,sex,weight,height,fev1,smoking\n007,55,male,75,1.7,2.75,continuous\n"
PATIENTS_CSV += "8,48,female,61.5,1.62,2.1,sustained\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"height": 170}, "height must be in metres"),
        ({"height": 5.6}, "height must be in metres"),
        ({"fev1": 2750}, "fev1 must be in litres"),
        ({"fev1": 78}, "fev1 must be in litres"),
        ({"fev1": np.inf}, "fev1 must be in litres"),
        ({"fev1": np.nan}, "fev1 at baseline is empty"),
        ({"fev1": None}, "Give fev1"),
        ({"weight": 75000}, "weight must be in kg"),
        ({"age": 1969}, "age must be in years"),
        ({"age": "old"}, "must hold numbers"),
        ({"age": [50, 60]}, "as a table"),
        ({"jump": 50}, "jump must be in litres"),
        ({"sex": 1}, "sex must be female or male"),
        ({"smoking": "never"}, "continuous, intermittent or sustained"),
        ({"ethnicity": "hispanic"}, "mexican_american or other"),
        ({"hieght": 1.7}, "Did you mean 'height'"),
        ({"measurements": {2019: 2.8}}, "time must be in years from baseline"),
        ({"measurements": {-1: 2800}}, "fev1 must be in litres"),
        ({"measurements": [2.8]}, "years from baseline: litres"),
        ({"years": 0}, "after baseline"),
        ({"years": np.nan}, "after baseline"),
        ({"years": 1e9}, "at most 40"),
        ({"level": 95}, "between 0 and 1"),
        ({"rapid": 0.04}, "mL a year"),
        ({"chances_of": "true"}, "'latent' or 'measurement'"),
    ],
)
def test_predict_copd_names_invalid_input(change, message):
    with pytest.raises(InputError, match=message):
        predict_copd(**PATIENT | change)


def test_predict_copd_lists_defects_with_patient_ids():
    table = pd.DataFrame([PATIENT, PATIENT | {"height": 170}, PATIENT | {"sex": "x"}]).assign(
        id=list("abc")
    )
    with pytest.raises(InputError, match=r"but is 170 \(id b\)\.\nsex .* \(id c\)"):
        predict_copd(table)
    with pytest.raises(InputError, match=r"\(data row 2\)"):
        predict_copd(table.drop(columns="id"))
    with pytest.raises(InputError, match=r"listed twice.*\(id a\)"):
        predict_copd(table.assign(id=list("aba")))


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"age": 61}, "Age is outside"),
        ({"age": 34}, "Age is outside"),
        ({"fev1": 1.6}, "severe COPD"),
        ({"fev1": 3.9}, "percentage of predicted is over 3 SDs"),
        ({"weight": 130}, "Weight is over 3 SDs"),
        ({"oconnor": -200}, "O'Connor slope is over 3 SDs"),
        ({"years": 12}, "only 11 years"),
        ({"measurements": {14: 2.6}}, "only 11 years"),
        ({"age": 75}, "only up to 80"),
    ],
)
def test_predict_copd_flags_extrapolation(change, note):
    result = predict_copd(**PATIENT | change)
    assert result.years["outside_population"].all()
    assert note in result.summary["notes"][0]


def test_other_ethnicity_has_fev1_but_no_grades():
    other, white = (predict_copd(**PATIENT, ethnicity=name).years for name in ("other", "white"))
    assert other["mild"].isna().all()
    assert other["mean"].equals(white["mean"])


def test_baseline_in_either_or_both_tables_counts_once():
    patients = pd.DataFrame([PATIENT]).assign(id="a")
    visits = pd.DataFrame({"id": "a", "time": [0, 1, 2], "fev1": [2.75, 2.6, None]})
    expected = predict_copd(**PATIENT, measurements={1: 2.6}).summary["change_ml_lower"][0]
    for table in (patients, patients.drop(columns="fev1"), patients.set_index("id")):
        actual = predict_copd(table, measurements=visits).summary["change_ml_lower"][0]
        assert actual == pytest.approx(expected)


def test_unmatched_measurements_are_rejected():
    visits = pd.DataFrame({"id": ["a", "b"], "time": 1, "fev1": 2.6})
    with pytest.raises(InputError, match=r"another patient.*id b"):
        predict_copd(**PATIENT, measurements=visits)
    with pytest.raises(InputError, match=r"another patient.*id b"):
        predict_copd(pd.DataFrame([PATIENT]).assign(id="a"), measurements=visits)
    with pytest.raises(InputError, match="need an id column"):
        predict_copd(pd.DataFrame([PATIENT, PATIENT]), measurements=visits)
    with pytest.raises(InputError, match="columns id, time and fev1"):
        predict_copd(pd.DataFrame([PATIENT, PATIENT]), measurements={1: 2.6})


def test_keyword_applies_to_all_rows_and_conflicts_with_column():
    table = pd.DataFrame([PATIENT, PATIENT])
    actual = predict_copd(table.drop(columns="smoking"), smoking="continuous")
    pd.testing.assert_frame_equal(actual.years, predict_copd(table).years)
    with pytest.raises(InputError, match="also the column"):
        predict_copd(table, smoking="sustained")


def test_spreadsheet_export_equals_plain_csv(tmp_path):
    (tmp_path / "clean.csv").write_text(PATIENTS_CSV)
    (tmp_path / "saved.csv").write_text(
        "Clinic list\r\n\r\nID;Age ;Gender;Weight (kg);Height (m);FEV1 (L);Smoking status\r\n"
        "007;55;M;75;1,70;2,75;Current smoker\r\n;;;;;;\r\n8;48;F ;61,5;1,62;2,1;Quit\r\n",
        encoding="utf-8-sig",
        newline="",
    )
    clean, saved = (predict_copd(tmp_path / name).summary for name in ("clean.csv", "saved.csv"))
    pd.testing.assert_frame_equal(saved, clean)
    assert clean["id"].tolist() == ["007", "8"]


def test_parse_measurements_accepts_separators_and_decimal_commas():
    assert parse_measurements(" -1: 2.80, 2:2.6;3:2.5\n") == [(-1, 2.8), (2, 2.6), (3, 2.5)]
    assert parse_measurements("\N{MINUS SIGN}1,5:2,80 2:2,6") == [(-1.5, 2.8), (2, 2.6)]
    with pytest.raises(InputError, match="YEAR:LITRES"):
        parse_measurements("-1:2,2:3")


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"weight": 165}, "weight"),
        ({"age": 95}, "age"),
        ({"measurements": {12: 2.7, 24: 2.6}}, "time"),
        ({"years": 36}, "years"),
    ],
)
def test_far_extrapolation_needs_allow_extreme(change, name):
    with pytest.raises(InputError, match=f"--allow-extreme {name}"):
        predict_copd(**PATIENT | change)
    assert predict_copd(**PATIENT | change, allow_extreme=name).summary["outside_population"].all()


def test_smoking_accepts_former_and_current():
    table = pd.DataFrame([PATIENT] * 4).assign(
        smoking=["Former", "Current", "Ex-smoker", "CURRENT "]
    )
    assert predict_copd(table).summary["smoking"].tolist() == ["sustained", "continuous"] * 2


@pytest.mark.parametrize("row", ["Total,103,,136.5,3.32,4.85,", "Mean,51.5,,68.25,1.66,2.425,"])
def test_summary_row_is_rejected(row, tmp_path):
    (tmp_path / "patients.csv").write_text(f"{PATIENTS_CSV}{row}\n")
    with pytest.raises(InputError, match=row.partition(",")[0]):
        predict_copd(tmp_path / "patients.csv")


def test_unparsable_values_are_listed_with_other_defects():
    inputs = PATIENT | {"age": "old", "height": 170, "years": 30}
    with pytest.raises(InputError) as raised:
        predict_copd(**inputs)
    assert all(part in str(raised.value) for part in ("'old'", "metres", "years is 30"))


def test_repeated_measurement_row_counts_once():
    actual, expected = (
        predict_copd(**PATIENT, measurements=[(1, 2.6)] * count) for count in (2, 1)
    )
    pd.testing.assert_frame_equal(actual.years, expected.years)

"""Saved fits: the round trip, source format's stored files, and damaged files."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import reference

import simstudy
from simstudy import InputError
from simstudy.prediction.saved import get_training_summary

DATA = reference.DATA_DIRECTORY
FORMAT_1 = DATA / "saved-fit-format-1"
"""Fits to variants of `cf500`, and their predictions, as simstudy 0.1.0 wrote them."""
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())
NEW_PATIENTS = pd.read_csv(FORMAT_1 / "patients.csv")
VISITS, PATIENTS = reference.load_tables("cf500")


def test_load_fit_reproduces_saved_fit(joint_fit, saved_path):
    loaded = simstudy.load_fit(saved_path)
    pd.testing.assert_frame_equal(loaded.summary, joint_fit.summary)
    pd.testing.assert_frame_equal(loaded.hazard_ratios(), joint_fit.hazard_ratios())
    assert (loaded.loglik, loaded.bic, loaded.cohort) == (joint_fit.loglik, joint_fit.bic, None)
    assert loaded.keys == joint_fit.keys
    assert get_training_summary(loaded) == get_training_summary(joint_fit)
    actual, expected = (
        simstudy.predict_risk(source, NEW_PATIENTS) for source in (saved_path, joint_fit)
    )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-12, rtol=0)
    with pytest.raises(InputError, match="already exists"):
        simstudy.save_fit(joint_fit, saved_path)


def test_saved_ranges_enclose_the_data_and_hold_no_extreme_value(joint_fit, saved_path):
    floats = []
    ranges = json.loads(
        saved_path.read_text(), parse_float=lambda text: floats.append(text) or text
    )
    ranges = ranges["training"]["ranges"]
    assert len(floats) < 3 * len(joint_fit.parameters) ** 2
    for column in (VISITS["fev1"], PATIENTS["age_c"]):
        low, high = (float(ranges[column.name][bound]) for bound in ("low", "high"))
        assert low < column.min() and column.max() < high
        assert high - low < 1.4 * np.ptp(column)
    assert ranges["severe"] == {"low": "0.0", "high": "1.0", "kind": "binary"}


@pytest.mark.parametrize(
    ("span", "expected"),
    [
        ((0.0, 4.87312), (0, 4.9)),
        ((0.0, 5.0), (0, 5)),
        ((0.00317, 1826.31), (0.0031, 1900)),
        ((6.2719, 63.2144), (6.2, 64)),
        ((60.137, 64.921), (60.1, 65)),
        ((0.0, np.inf), (0, np.inf)),
    ],
)
def test_save_fit_rounds_time_span_outwards(joint_fit, tmp_path, span, expected):
    fit = replace(joint_fit, model=replace(joint_fit.model, first_entry=span[0], follow_up=span[1]))
    for _ in range(2):  # saving a loaded fit must not widen the span again
        simstudy.save_fit(fit, tmp_path / "fit.json", overwrite=True)
        fit = simstudy.load_fit(tmp_path / "fit.json")
        assert (fit.model.first_entry, fit.model.follow_up) == expected


@pytest.mark.parametrize("name", EXPECTED)
def test_format_1_predicts_the_released_numbers(name, tmp_path):
    path = FORMAT_1 / f"{name}.json"
    document, loaded = json.loads(path.read_text()), simstudy.load_fit(path)
    assert loaded.summary.to_dict("index") == document["parameters"]
    assert (loaded.loglik, list(loaded.notes)) == (document["loglik"], document["notes"])
    simstudy.save_fit(loaded, tmp_path / "format-2.json")
    ratios = simstudy.load_fit(tmp_path / "format-2.json").hazard_ratios()
    pd.testing.assert_frame_equal(ratios, loaded.hazard_ratios())
    assert "fev1" in ratios["contrast"][0]
    patients = NEW_PATIENTS.assign(time=NEW_PATIENTS["time"] * (12 if name == "months" else 1))
    for source in (path, tmp_path / "format-2.json"):
        risk = simstudy.predict_risk(source, patients, horizons=2, draws=0)
        marker = simstudy.predict_marker(source, patients, horizons=2, draws=0)
        np.testing.assert_allclose(risk["risk"], EXPECTED[name]["risk"], atol=1e-5)
        np.testing.assert_allclose(marker["mean"], EXPECTED[name]["marker"], atol=1e-3)


def test_format_1_with_slope_association_opens():
    visits = pd.DataFrame({"time": [0, 1], "fev1": [70, 62], "age_c": 2, "severe": 1})
    risk = simstudy.predict_risk(FORMAT_1 / "competing-slope.json", visits, horizons=2, draws=0)
    assert risk["risk"].tolist() == pytest.approx([0.230119, 0.230042, 0.460161], abs=1e-5)


def test_format_1_recovers_its_time_unit():
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(NEW_PATIENTS["time"] * 365.25, "D")
    patients = NEW_PATIENTS.assign(time=dates, enrolled=pd.Timestamp("2020-01-01"))
    risk = simstudy.predict_risk(FORMAT_1 / "months.json", patients, horizons=2, draws=0)
    assert risk["now"].tolist() == pytest.approx([24, 6, 0], abs=0.04)


@pytest.mark.parametrize(
    ("name", "column", "value"),
    [
        ("competing", "severe", 2),
        ("booleans", "treated", 7),
        ("strata", "age_c", 60),
        ("dropout", "age_c", 60),
        ("splines", "age_c", 60),
    ],
)
def test_format_1_infers_ranges_of_hazard_and_spline_covariates(name, column, value):
    with pytest.raises(InputError, match=f"'{column}' is {value} for patients a, b, c"):
        simstudy.predict_risk(FORMAT_1 / f"{name}.json", NEW_PATIENTS.assign(**{column: value}))


def test_stored_format_2_opens():
    loaded = simstudy.load_fit(DATA / "saved-fit-format-2.json")
    assert get_training_summary(loaded).read_options == {"id": "patient"}
    patients = NEW_PATIENTS.rename(columns={"id": "patient"})
    risk = simstudy.predict_risk(loaded, patients, horizons=2, draws=0)
    np.testing.assert_allclose(risk["risk"], EXPECTED["plain"]["risk"], atol=1e-4)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:500], "not a saved fit"),
        (lambda text: "[" * 100_000, "not a saved fit"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "Update simstudy"),
        (lambda text: text.replace('"theta": [', '"theta": [1,'), "damaged"),
        (lambda text: text.replace('"estimate": -', '"estimate": '), "edited"),
        (lambda text: text.replace('"high": 1.0', '"high": -1.0'), "damaged"),
        (lambda text: text.replace('"read_options": {', '"read_options": {"x": 1'), "damaged"),
    ],
)
def test_damaged_file_is_rejected(saved_path, corrupt, message):
    saved_path.write_text(corrupt(saved_path.read_text()))
    with pytest.raises(InputError, match=message):
        simstudy.load_fit(saved_path)


def test_formula_in_a_saved_fit_is_never_executed(tmp_path):
    text = (FORMAT_1 / "plain.json").read_text()
    (tmp_path / "fit.json").write_text(text.replace('"formula": "time"', '"formula": "open(time)"'))
    with pytest.raises(InputError, match="damaged"):
        simstudy.load_fit(tmp_path / "fit.json")

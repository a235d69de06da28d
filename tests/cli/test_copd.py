"""`simstudy copd`."""

import json

import numpy as np
import pandas as pd
import pytest

from simstudy import InputError
from simstudy.cli.app import app
from simstudy.copd import predict_copd

PATIENT = {
    "age": 55,
    "sex": "male",
    "weight": 75,
    "height": 1.7,
    "fev1": 2.75,
    "smoking": "continuous",
}
FLAGS = [word for name, value in PATIENT.items() for word in (f"--{name}", str(value))]
PATIENTS_CSV = "id,age,sex,weight,height,fev1,smoking\n007,55,male,75,1.7,2.75,continuous\n"
PATIENTS_CSV += "8,48,female,61.5,1.62,2.1,sustained\n"


def run_copd(*arguments):
    app(["copd", *map(str, arguments)], result_action="return_value")


def test_command_passes_encoding_and_allow_extreme(capsys, tmp_path):
    source = tmp_path / "patients.csv"
    source.write_text(PATIENTS_CSV.replace("007,55", "Łódź,95"), encoding="cp1250")
    run_copd(source, "--encoding", "cp1250", "--allow-extreme", "age,weight", "--json")
    assert json.loads(capsys.readouterr().out)["patients"][0]["id"] == "Łódź"


def test_json_matches_published_example(capsys):
    run_copd(*FLAGS, "--oconnor", -12.73, "--json")
    output = json.loads(capsys.readouterr().out)
    last = output["years"][-1]
    assert [row["year"] for row in output["years"]] == list(range(12))
    names = ("mean", "lower", "upper", "latent_lower", "latent_upper")
    rates = [1000 * (last[name] - 2.75) / 11 for name in names]
    assert rates == pytest.approx([-70, -132, -7, -128, -11], abs=1)
    assert [case["smoking"] for case in output["alternatives"]] == ["sustained"]


def test_command_prints_table_and_writes_plot(capsys, tmp_path):
    run_copd(*FLAGS, "--measured", "-1:2.8", "--plot", tmp_path / "fan.svg")
    output = capsys.readouterr().out
    last = predict_copd(**PATIENT, measurements={-1: 2.8}).summary.iloc[0]
    assert f"{last['lower']:.2f} to {last['upper']:.2f}" in output
    assert "Quits for good" in output and "For research" in output
    assert (tmp_path / "fan.svg").stat().st_size > 1000


def test_command_writes_csv_and_protects_existing_files(capsys, tmp_path):
    source, out = tmp_path / "patients.csv", tmp_path / "years.csv"
    source.write_text(PATIENTS_CSV.replace("\n8,", "\n=1+1,"))
    run_copd(source, "--out", out)
    assert "0 of 2 patients" in capsys.readouterr().out
    written = pd.read_csv(out, dtype={"id": str})
    np.testing.assert_allclose(written["mean"], predict_copd(source).years["mean"])
    assert written["id"].unique().tolist() == ["007", "'=1+1"]
    with pytest.raises(InputError, match="already exists"):
        run_copd(source, "--out", out)
    with pytest.raises(InputError, match="is an input"):
        run_copd(source, "--out", source, "--overwrite")


def test_json_groups_years_by_patient(capsys, tmp_path):
    source = tmp_path / "patients.csv"
    source.write_text(PATIENTS_CSV + '"a""}",,,,,1.9,\n')
    run_copd(source, "--json", "--compare", "--years", 2)
    patients = json.loads(capsys.readouterr().out)["patients"]
    assert [(patient["id"], len(patient["alternatives"])) for patient in patients] == [
        ("007", 1),
        ("8", 1),
        ('a"}', 0),
    ]
    cases = [case for patient in patients for case in (patient, *patient["alternatives"])]
    means = [year["mean"] for case in cases for year in case["years"]]
    np.testing.assert_allclose(means, predict_copd(source, compare=True, years=2).years["mean"])
    assert patients[2]["mild"] is None and patients[2]["notes"][0].startswith("Grades need")


def test_output_cannot_replace_workbook_of_input_sheet(tmp_path):
    workbook = tmp_path / "clinic.xlsx"
    pd.DataFrame([PATIENT]).to_excel(workbook, sheet_name="patients", index=False)
    with pytest.raises(InputError, match="is an input"):
        run_copd(f"{workbook}#patients", "--out", workbook, "--overwrite")

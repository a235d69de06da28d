"""The commands on a cohort with two markers and a time-varying covariate, against the API."""

import json
import shlex

import pandas as pd
import pytest

import simstudy
from simstudy.cli.app import app

STUDY = """
[scenario]
patients = 150
response = ["fev1", "bmi"]
causes = ["transplant", "death"]
marker.modulator = 5
marker.bmi = { intercept = 21, time = -0.2 }
sd.bmi.intercept = 2.5
sigma = { fev1 = 6, bmi = 0.8 }
centre = { fev1 = 70, bmi = 20 }
hazard.modulator = -0.5
covariates.site = { distribution = "discrete", values = [1, 2, 3, 4, 5, 6, 7, 8] }
time_varying.modulator.start = { distribution = "uniform", low = -2, high = 5 }

[estimators.joint]
baseline = "exponential"
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study.toml").write_text(STUDY)

    def run_command(command_line):
        assert not app(shlex.split(command_line), result_action="return_value", exit_on_error=False)
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def fit_command(run_command):
    return run_command("simulate study.toml").partition("To fit them: simstudy ")[2].strip()


def test_printed_command_with_flags_matches_fit_of_simulated_cohort(run_command, fit_command):
    flags = "--baseline exponential --association fev1=value,slope --no-correlated --cluster site"
    actual = json.loads(run_command(f"{fit_command} {flags} --contrast bmi=2 --json"))
    expected = simstudy.fit(
        simstudy.simulate("study.toml"),
        baseline="exponential",
        association={"fev1": ["value", "slope"]},
        correlated=False,
        cluster="site",
    )
    summary = pd.DataFrame.from_dict(actual["parameters"], orient="index")
    pd.testing.assert_frame_equal(summary, expected.summary, check_names=False, rtol=1e-4)
    assert actual["hazard_ratios"]["assoc.bmi.value"]["contrast"] == "+2 in latent bmi"


def test_fit_and_replay_print_every_parameter_unwrapped(run_command, fit_command):
    names = simstudy.fit(simstudy.simulate("study.toml"), baseline="exponential").parameters
    for command_line in (f"{fit_command} --baseline exponential", "replay study.toml"):
        assert set(names) <= set(run_command(command_line).split())


def test_predict_writes_each_marker_beside_each_cause(run_command, fit_command, tmp_path):
    run_command(f"{fit_command} --baseline exponential --competing --save fit.json")
    tables = {
        "visits": "id,time,fev1,bmi,age_c,severe\nA,0,62,19,0,1\nA,1,55,,0,1\nB,1,90,23,0,0",
        "history": "id,time,modulator\nA,0,0\nB,0,1",
        "future": "id,time,modulator\nA,1.5,1",
    }
    for name, text in tables.items():
        (tmp_path / f"{name}.csv").write_text(text)
    flags = "--time-varying history.csv --future-covariates future.csv --horizons 1,2 --draws 0"
    output = run_command(f"predict fit.json visits.csv {flags} --out out.csv")
    assert all(f"{name}, with 95% intervals" in output for name in ("fev1", "bmi"))

    options = {"time_varying": "history.csv", "future_covariates": "future.csv", "draws": 0}
    forecasts = simstudy.predict_marker("fit.json", "visits.csv", horizons=[1, 2], **options)
    expected = forecasts.pivot(index=["id", "horizon"], columns="marker", values="mean")
    actual = pd.read_csv("out.csv").join(expected, on=["id", "horizon"])
    assert actual["cause"].value_counts().to_dict() == {"transplant": 4, "death": 4, "any": 4}
    for name in ("fev1", "bmi"):
        assert actual[f"marker_{name}_mean"].tolist() == pytest.approx(actual[name].tolist())


def test_overwriting_cohort_removes_stale_time_varying_table(run_command, fit_command, tmp_path):
    assert (tmp_path / "cohort" / "time_varying.csv").exists()
    run_command("simulate cf --patients 10 --overwrite")
    assert not (tmp_path / "cohort" / "time_varying.csv").exists()

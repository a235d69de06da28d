"""The tables, plot and command of dynamic prediction."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import reference

import simstudy
from simstudy import InputError
from simstudy.cli.app import app

TABLE_PATHS = [
    str(reference.DATA_DIRECTORY / "cf500" / f"{name}.csv") for name in ("visits", "patients")
]
VISITS, PATIENTS = (table.query("id <= 12") for table in reference.load_tables("cf500"))
COVARIATES = PATIENTS.drop(columns=["time", "event"])


def assert_predictions_close(actual, expected, atol=1e-5):
    frames = (table.drop(columns="id").reset_index(drop=True) for table in (actual, expected))
    pd.testing.assert_frame_equal(*frames, atol=atol, rtol=0)


def test_predict_risk_is_independent_of_other_patients_and_table_layout(joint_fit):
    expected = simstudy.predict_risk(joint_fit, VISITS, PATIENTS).query("id == 3")
    visits, patient = VISITS.query("id == 3"), COVARIATES.query("id == 3")
    long_table = visits.merge(patient).drop(columns="id")[::-1]
    renamed = long_table.rename(columns={"time": "Years", "fev1": " FEV1"})
    for actual in (
        simstudy.predict_risk(joint_fit, visits.drop(columns="id"), patient),
        simstudy.predict_risk(joint_fit, long_table),
        simstudy.predict_risk(joint_fit, renamed, time="years"),
    ):
        assert_predictions_close(actual[["id", "now", "risk"]], expected[["id", "now", "risk"]])
        assert_predictions_close(actual, expected, atol=1e-3)


def test_several_patients_without_id_column_are_rejected(joint_fit):
    long_table = VISITS.merge(COVARIATES).rename(columns={"id": "person"})
    with pytest.raises(InputError, match="--id"):
        simstudy.predict_risk(joint_fit, long_table)


def test_predict_risk_excludes_later_visits_and_earlier_events(joint_fit):
    risk = simstudy.predict_risk(joint_fit, VISITS, PATIENTS, now=2)
    alive = PATIENTS.query("event == 0 or time > 2")["id"]
    assert risk["id"].unique().tolist() == alive.tolist() != PATIENTS["id"].tolist()
    earlier = VISITS[VISITS["id"].isin(alive)].query("time <= 2")
    patients = COVARIATES[COVARIATES["id"].isin(alive)].assign(today=2)
    assert_predictions_close(risk, simstudy.predict_risk(joint_fit, earlier, patients, now="today"))


def test_horizons_keep_their_order(joint_fit):
    risk = simstudy.predict_risk(joint_fit, VISITS, PATIENTS, horizons=[3, 0, 1, 3], draws=0)[
        "risk"
    ]
    default = (
        simstudy.predict_risk(joint_fit, VISITS, PATIENTS, draws=0)["risk"]
        .to_numpy()
        .reshape(-1, 3)
    )
    expected = np.c_[default[:, 2], np.zeros(len(default)), default[:, 0], default[:, 2]]
    np.testing.assert_allclose(risk, expected.ravel(), atol=1e-5)


def test_modest_extrapolation_is_labelled(joint_fit):
    risk = simstudy.predict_risk(joint_fit, VISITS, COVARIATES, now=3, draws=0)
    assert risk["caution"].tolist() == ["", "", "outside the fitted follow-up"] * 12
    by_age = replace(joint_fit, model=replace(joint_fit.model, first_entry=6, follow_up=50))
    risk = simstudy.predict_risk(by_age, VISITS, COVARIATES, draws=0)
    assert set(risk["caution"]) == {"outside the fitted follow-up"}
    in_ml = VISITS.assign(fev1=VISITS["fev1"] * 35)
    risk = simstudy.predict_risk(joint_fit, in_ml, COVARIATES, now=1, draws=0, allow_extreme="fev1")
    assert set(risk["caution"]) == {"unlike the fitted patients"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizons": [-1]}, "not negative"),
        ({"horizons": []}, "such as"),
        ({"horizons": "1,2"}, "such as"),
        ({"horizons": range(1000)}, "past the limit"),
        ({"now": -1}, "not negative"),
        ({"now": "today"}, "no column 'today'"),
        ({"draws": 3}, "draws must"),
        ({"level": 95}, "between 0 and 1"),
        ({"seed": -1}, "seed must"),
        ({"patients": COVARIATES.drop(columns="severe")}, "no column 'severe'"),
        ({"patients": PATIENTS.assign(event=1), "now": 9}, "No patient is at risk"),
    ],
)
def test_invalid_arguments_raise_input_error(joint_fit, options, message):
    with pytest.raises(InputError, match=message):
        simstudy.predict_risk(joint_fit, VISITS, **{"patients": COVARIATES} | options)


def test_predict_risk_requires_converged_joint_fit(joint_fit):
    with pytest.raises(InputError, match="not converged"):
        simstudy.predict_risk(replace(joint_fit, converged=False), VISITS, PATIENTS)
    with pytest.raises(InputError, match="needs a joint model"):
        simstudy.predict_risk(replace(joint_fit, model=joint_fit.model.marker), VISITS, PATIENTS)


def test_plot_prediction_matches_predict_risk(joint_fit):
    figure = simstudy.plot_prediction(joint_fit, VISITS, PATIENTS, patient="3", panels=3, draws=64)
    visit_times = VISITS.query("id == 3")["time"].tolist()
    for axes, now in zip(figure.axes[3:], visit_times[::6] + visit_times[-1:], strict=False):
        time, risk = axes.lines[0].get_data()
        assert time[0] in visit_times and time[0] >= now
        expected = simstudy.predict_risk(
            joint_fit, VISITS, PATIENTS, now=time[0], horizons=3, draws=0
        )
        assert risk[-1] == pytest.approx(expected.query("id == 3")["risk"].item(), abs=1e-5)
    with pytest.raises(InputError, match="--patient"):
        simstudy.plot_prediction(joint_fit, VISITS, PATIENTS)


def run_predict(*arguments):
    app(["predict", *map(str, arguments)], result_action="return_value", exit_on_error=False)


def test_predict_command_matches_functions(joint_fit, saved_path, tmp_path, capsys):
    csv_path, plot_path = tmp_path / "risks.csv", tmp_path / "plot.svg"
    run_predict(
        saved_path,
        *TABLE_PATHS,
        "--patient",
        3,
        "--now",
        2,
        "--json",
        "--out",
        csv_path,
        "--plot",
        plot_path,
    )
    printed, table = json.loads(capsys.readouterr().out), pd.read_csv(csv_path)
    risk = simstudy.predict_risk(joint_fit, VISITS, PATIENTS, now=2).query("id == 3")["risk"]
    marker = simstudy.predict_marker(joint_fit, VISITS, PATIENTS, now=2).query("id == 3")["lower"]
    np.testing.assert_allclose(
        [[r["risk"] for r in printed["risk"]], table["risk"]], [risk] * 2, atol=1e-5
    )
    np.testing.assert_allclose(table["marker_lower"], marker, atol=1e-3)
    assert "<svg" in plot_path.read_text()
    with pytest.raises(InputError, match="already exists"):
        run_predict(saved_path, *TABLE_PATHS, "--out", csv_path)

    run_predict(saved_path, *TABLE_PATHS, "--now", 2, "--draws", 0)
    captured = capsys.readouterr()
    assert "more rows" in captured.out
    assert "Patients left out" in captured.err

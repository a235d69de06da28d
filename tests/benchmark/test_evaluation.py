import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import simstudy
from simstudy.benchmark import suite
from simstudy.cli.check import _parse_estimator_arguments
from simstudy.cli.verdict import print_verdict
from simstudy.study.study import create_cohort_rng

STUBS = Path(__file__).with_name("stub_estimators.py")

STUDY = {
    "replicates": 20,
    "parameters": ["assoc.value"],
    "scenario": {"patients": 300, "sigma": 12, "visits.gap": 1},
    "grid": {"assoc.value": [0, -0.045, -0.06]},
    "estimators": ["joint", "last_value", "oracle"],
}


@pytest.fixture(scope="module")
def saved_check(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("check")
    return simstudy.check("last_value", suite=STUDY, jobs=1, out=output_directory), output_directory


def test_check_reports_case_and_parameter_of_bias(capsys):
    verdict = simstudy.check("last_value", replicates=20, jobs=1, gates_only=True)
    assert not verdict
    assert ("bias", "noisy sparse", "assoc.value") in [
        (reason.check, reason.case, reason.parameter) for reason in verdict.reasons
    ]
    assert {gate.case for gate in verdict.gates} == set(suite.load_suite().cases[:4])
    print_verdict(verdict)
    output = capsys.readouterr().out
    assert "FAIL: last_value" in output
    assert "assoc.value is biased in 'noisy sparse': by +0.01" in output


def test_gates_only_gives_same_decision(saved_check):
    verdict = simstudy.check("last_value", suite=STUDY, jobs=1, gates_only=True)
    assert (verdict.gates, verdict.reasons) == (saved_check[0].gates, saved_check[0].reasons)
    assert set(verdict.leaderboard["estimator"]) == {"last_value"}
    print_verdict(verdict)
    assert json.loads(verdict.to_json())["differences"] == []


def test_study_as_suite_scales_bias_by_each_truth(saved_check):
    verdict, output_directory = saved_check
    rows = pd.read_parquet(output_directory / "estimates.parquet")
    rows = rows.query("estimator == 'last_value' and parameter == 'assoc.value'")
    bias = (rows["estimate"] - rows["truth"]).groupby(rows["scenario"], sort=False).mean()
    actual = {gate.case: gate.value for gate in verdict.gates if gate.check == "bias"}
    assert actual == pytest.approx((bias / [-0.06, -0.045, -0.06]).to_dict())
    print_verdict(verdict)


def test_study_without_nonzero_truth_is_inconclusive():
    study = STUDY | {"grid": {"assoc.value": [0]}}
    verdict = simstudy.check("last_value", suite=study, jobs=1, gates_only=True)
    assert verdict.status == "inconclusive"
    assert "is 0 in every case" in str(verdict)
    print_verdict(verdict)


@pytest.mark.parametrize(
    ("name", "estimator", "expected"),
    [
        ("trial", "mixed", ["estimand.mean_difference"]),
        ("several_markers", "last_value", ["assoc.fev1.value", "assoc.bmi.value"]),
        ("recurrent_events", "cox", ["hazard.recurrent.severe"]),
    ],
)
def test_suite_judges_what_estimator_targets(name, estimator, expected):
    verdict = simstudy.check(estimator, suite=name, replicates=10, jobs=1, gates_only=True)
    assert verdict.judged == expected
    assert all(clause.passed for clause in verdict.contract)


def test_verdict_tables_match_saved_estimates(saved_check):
    verdict, output_directory = saved_check
    rows = pd.read_parquet(output_directory / "estimates.parquet").query(
        "parameter == 'assoc.value'"
    )
    rows = rows[rows["scenario"] == "assoc.value=-0.045"]
    error = rows.pivot(index="replicate", columns="estimator", values="estimate") + 0.045
    condition = "case == 'assoc.value=-0.045' and parameter == 'assoc.value'"
    leaderboard = verdict.leaderboard.query(condition).set_index("estimator")
    rmse = np.sqrt((error**2).mean()).sort_values()
    assert leaderboard["rmse"].to_dict() == pytest.approx(rmse.to_dict())
    assert leaderboard["rank"].dropna().to_dict() == rmse.drop("oracle").rank().to_dict()
    paired = error["last_value"] - error["joint"]
    difference = verdict.differences.query(condition).iloc[0]
    assert [difference["bias"], difference["bias_mcse"]] == pytest.approx(
        [paired.mean(), paired.sem()]
    )
    assert (output_directory / "report.html").exists()


def test_check_command_prints_only_json_and_exits_3_if_inconclusive(tmp_path):
    command = [sys.executable, "-m", "simstudy", "check", f"{STUBS}:print_to_stdout", "--json"]
    command += ["--replicates", "10", "--jobs", "1", "--reference", "oracle", "--suite", "s.toml"]
    (tmp_path / "s.toml").write_text("parameters = ['assoc.value']\nestimators = ['last_value']")
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    record = json.loads(process.stdout)
    assert (process.returncode, record["status"], record["passed"]) == (3, "inconclusive", False)
    assert (record["reference"], record["suite"]["version"]) == ("oracle", suite.VERSION)
    assert "from C" in process.stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "s.toml"]


def test_check_skips_suite_if_no_fit_succeeds(capsys):
    verdict = simstudy.check("joint", {"hazard": "absent"})
    assert ([reason.check for reason in verdict.reasons], verdict.gates) == (
        ["gives estimates"],
        (),
    )
    print_verdict(verdict)
    assert "absent" in capsys.readouterr().out
    assert json.loads(verdict.to_json())["status"] == "fail"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": "joint"}, "its own reference"),
        ({"reference": "two_stag"}, "Did you mean 'two_stage'"),
        ({"replicates": 3}, "at least 10"),
        ({"replicates": 50, "thorough": True}, "not both"),
        ({"seed": -1}, "seed"),
        ({"suite": "trials"}, "several_markers"),
        ({"suite": {"estimators": ["mixed"]}}, "no `parameters`"),
        ({"options": {"baselin": "weibull"}}, "Did you mean 'baseline'"),
    ],
)
def test_check_rejects_invalid_arguments(arguments, message):
    with pytest.raises(simstudy.InputError, match=message):
        simstudy.check("joint", **arguments)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_check_command_distinguishes_command_from_estimator_name():
    assert (
        _parse_estimator_arguments("sh", ("fit.sh",))
        == _parse_estimator_arguments("sh 'fit.sh'", ())
        == ["sh", "fit.sh"]
    )
    assert _parse_estimator_arguments("/bin/sh", ()) == ["/bin/sh"]
    assert [_parse_estimator_arguments(name, ()) for name in ("sh", "my fit.R")] == [
        "sh",
        "my fit.R",
    ]
    with pytest.raises(simstudy.InputError, match="one estimator at a time"):
        _parse_estimator_arguments("joint", ("last_value",))


def test_one_marker_suite_cohorts_are_unchanged():
    """If this must change, increment suite.VERSION: verdicts are no longer comparable."""
    cohorts = {
        scenario.name: scenario.generator.simulate(create_cohort_rng(suite.SEED, scenario, 1))
        for scenario in suite.load_suite().study.scenarios
    }
    means = {
        name: round(c.measurements["fev1"].mean() + c.time.mean(), 4) for name, c in cohorts.items()
    }
    assert (suite.VERSION, means) == (
        2,
        {
            "easy": 77.8108,
            "no association": 74.8375,
            "noisy sparse": 78.6892,
            "small sample": 77.1599,
            "informative dropout": 78.5284,
            "misspecified": 77.5937,
        },
    )


def test_misspelled_parameter_gives_failed_verdict_without_run():
    verdict = simstudy.check(f"{STUBS}:misspell_parameter", gates_only=True, replicates=10)
    assert (verdict.status, list(verdict.gates)) == ("fail", [])
    assert "Did you mean 'assoc.value'" in str(verdict)

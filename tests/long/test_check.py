"""Full-size checks: valid estimators pass, and faulty ones fail for the expected reason."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from benchmark.synthetic_estimates import simulate_verdicts

import simstudy
from simstudy.benchmark import assert_contract

ROOT = Path(__file__).parents[2]
STUBS = ROOT / "tests" / "benchmark" / "stub_estimators.py"


def run_check_command(*arguments):
    command = [sys.executable, "-m", "simstudy", "check", *arguments, "--json"]
    process = subprocess.run(command, stdout=subprocess.PIPE)
    return process.returncode, json.loads(process.stdout)


def test_joint_passes_quick_mode():
    exit_code, record = run_check_command("joint")
    assert (exit_code, record["reasons"], record["judged"]) == (
        0,
        [],
        ["assoc.value", "marker.time"],
    )


@pytest.mark.parametrize("suite", ["several_markers", "recurrent_events", "trial"])
def test_joint_passes_other_suites(suite):
    verdict = simstudy.check("joint", suite=suite, gates_only=True)
    print(verdict)
    assert verdict


def test_joint_passes_thorough_mode():
    assert simstudy.check("joint", thorough=True, gates_only=True)


def test_last_value_fails_bias_gate():
    exit_code, record = run_check_command("last_value")
    assert exit_code == 1
    assert {reason["check"] for reason in record["reasons"]} == {"bias"}
    assert {"easy", "noisy sparse"} <= {reason["case"] for reason in record["reasons"]}


@pytest.mark.parametrize(
    ("name", "options", "checks", "message"),
    [
        ("fit_joint", {}, set(), "PASS"),
        ("return_only_interval", {}, set(), "PASS"),
        ("fit_joint", {"bias": 1.15}, {"bias"}, "too strong"),
        ("fit_joint", {"bias": 0.85}, {"bias"}, "too weak"),
        ("return_biased_slope", {}, {"bias"}, "marker.time is biased"),
        ("fit_joint", {"se": 0.7}, {"SE"}, "too small"),
        ("fit_joint", {"se": 2}, {"SE"}, "too large"),
        ("return_only_interval", {"width": 2}, {"SE"}, "too large"),
        ("fit_joint", {"failure_rate": 0.2}, {"failures"}, "singular matrix"),
        ("omit_se_of_misses", {}, {"failures", "valid SEs"}, "lack an estimate or its interval"),
        ("modify_input", {}, {"leaves its input alone"}, "cohort.visits"),
    ],
)
def test_check_reports_expected_reason_for_each_fault(name, options, checks, message):
    verdict = simstudy.check(f"{STUBS}:{name}", options, gates_only=True)
    print(verdict)
    assert {reason.check for reason in verdict.reasons} == checks
    assert message in repr(verdict)


def test_joint_passes_with_other_seeds():
    results = [simstudy.check("joint", seed=seed, gates_only=True) for seed in range(2, 22)]
    print(f"{sum(map(bool, results))} of {len(results)} passed")
    assert sum(map(bool, results)) >= 19, results


@pytest.mark.parametrize("example", ["landmark.py", "two_stage.R"])
def test_examples_satisfy_contract(example):
    if example.endswith(".R") and not shutil.which("Rscript"):
        pytest.skip("R is not installed")
    assert_contract(ROOT / "examples" / example)


@pytest.mark.parametrize(
    ("fault", "min_rate", "max_rate"),
    [
        ({}, 0, 0.005),
        ({"bias": 0.05, "se": 0.9, "width": 1.05 / 0.9, "failure_rate": 0.02}, 0, 0.05),
        ({"bias": 0.08}, 0.05, 1),
        ({"bias": 0.10}, 0.9, 1),
        ({"bias": 0.15}, 0.998, 1),
        ({"se": 0.8}, 0.05, 1),
        ({"se": 0.7}, 0.998, 1),
        ({"se": 1.3}, 0.05, 1),
        ({"se": 2}, 0.998, 1),
        ({"width": 0.735}, 0.05, 1),
        ({"failure_rate": 0.05}, 0.05, 1),
        ({"failure_rate": 0.2}, 0.998, 1),
    ],
    ids=str,
)
def test_quick_mode_has_expected_power(fault, min_rate, max_rate):
    rejection_rate = (
        sum(verdict.status == "fail" for verdict in simulate_verdicts(500, seed=1, **fault)) / 500
    )
    print(f"{fault}: {rejection_rate:.1%} of 500 checks fail")
    assert min_rate <= rejection_rate <= max_rate

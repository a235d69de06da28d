"""The search for a sample size, on a normal mean, whose power is known."""

import json
import math

import numpy as np
import pytest
from runner.studies import STUBS
from scipy.stats import norm

import simstudy
from simstudy import InputError, LinearContrast, MeanDifference
from simstudy.cli.sample_size import execute_command
from simstudy.metrics.power_curve import PowerCurve
from simstudy.study.load import vary_generator
from simstudy.study.null_scenario import find_null_values

STUDY = {
    "generator": f"{STUBS}:Normal",
    "scenario": {"mean": -0.15, "patients": 20},
    "parameters": ["mean"],
    "estimators": {"mean": {"use": f"{STUBS}:estimate_mean"}},
}


def test_search_matches_closed_form_and_resumes(tmp_path, capsys):
    options = {"power": 0.9, "alpha": 0.01, "null": {"mean": 0}, "out": tmp_path, "jobs": 1}
    result = simstudy.estimate_sample_size(STUDY, **options)
    expected = ((norm.isf(0.005) + norm.ppf(0.9)) / 0.15) ** 2
    assert result.lower < result.patients < result.upper < 1.2 * result.lower
    assert abs(result.patients - expected) < result.upper - result.lower  # 3.9 Monte Carlo SEs
    assert result.type_1_error == pytest.approx(0.01, abs=3.9 * math.sqrt(0.01 * 0.99 / 1000))
    assert json.loads((tmp_path / "sample-size.json").read_text())["patients"] == result.patients
    capsys.readouterr()

    resumed = simstudy.estimate_sample_size(STUDY, **options)
    assert "Made" not in capsys.readouterr().err
    assert (repr(resumed), resumed.curve.equals(result.curve)) == (repr(result), True)
    assert not list(tmp_path.glob("*/earlier"))


def test_command_counts_failed_fits_as_no_rejection(tmp_path, capsys):
    (tmp_path / "flaky.py").write_text(
        "def fit(cohort, rng):\n"
        "    y = cohort.measurements['y']\n"
        "    return {'mean': (y.mean(), len(y) ** -0.5 / (rng.random() > 0.2 or -1))}\n"
    )
    (tmp_path / "study.toml").write_text(
        f"generator = '{STUBS}:Normal'\nparameters = ['mean']\n"
        "[scenario]\nmean = 0.2\npatients = 100\n[estimators.flaky]\nuse = 'flaky.py:fit'\n"
    )
    execute_command(str(tmp_path / "study.toml"), power=0.5, out=tmp_path / "out", jobs=1)
    assert "The type I error is not estimated" in capsys.readouterr().out
    actual = json.loads((tmp_path / "out" / "sample-size.json").read_text())
    expected = ((norm.isf(0.025) + norm.ppf(0.5 / 0.8)) / 0.2) ** 2
    assert abs(actual["patients"] - expected) < actual["upper"] - actual["lower"]
    assert (tmp_path / "out" / "power-curve.png").stat().st_size


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"grid": {"sd": [1, 2]}}, {}, "Give `scenario`"),
        ({"parameters": []}, {}, "Give `estimand`"),
        ({}, {"power": 80}, "power: .* 0.99"),
        ({}, {"null": {"maen": 0}}, "maen"),
        ({}, {"estimand": "maen"}, "Did you mean 'mean'"),
        ({"scenario": {"mean": 0}}, {}, "is 0 in scenario"),
        ({}, {"max_patients": 30}, "30 patients do not give"),
    ],
)
def test_search_rejects_invalid_request(tmp_path, changes, options, message):
    with pytest.raises(InputError, match=message):
        simstudy.estimate_sample_size(STUDY | changes, out=tmp_path, jobs=1, **options)


def test_power_curve_interval_has_nominal_coverage():
    rng, sizes, trials = (
        np.random.default_rng(0),
        np.array([60, 80, 100, 120, 150]),
        np.full(5, 400),
    )
    power = norm.cdf(0.28 * np.sqrt(sizes) - 1.96)
    expected = ((1.96 + norm.ppf(0.8)) / 0.28) ** 2
    curves = (
        PowerCurve.from_counts(sizes, rng.binomial(trials, power), trials) for _ in range(400)
    )
    _, lower, upper = np.transpose([curve.solve_size(0.8) for curve in curves])
    assert np.mean((lower < expected) & (expected < upper)) == pytest.approx(0.95, abs=0.035)
    assert PowerCurve.from_counts(sizes, trials, trials).solve_size(0.8) is None


def test_default_null_removes_only_the_tested_effect():
    study = simstudy.load_study("cf-trial")
    scenario = study.get_scenario("losses=mar_dropout")
    assert vary_generator(study, scenario, {"patients": 400}) == scenario.generator
    actual = find_null_values(scenario.generator, MeanDifference(time=3))
    assert actual == {"marker.time:treated": 0, "hazard.treated": 0}
    actual = find_null_values(scenario.generator, LinearContrast(weights={"assoc.value": 1}))
    assert actual == {"assoc.value": 0}

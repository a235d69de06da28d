import json
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
import reference

import simstudy
from simstudy import FitError, InputError
from simstudy.analysis.comparison import DEFAULT_ESTIMATORS
from simstudy.cli import terminal
from simstudy.cli.app import app
from simstudy.cli.fit_flags import EstimatorFlags, LayoutFlags
from simstudy.estimators.joint import Joint
from simstudy.io.cohorts.layout import CohortLayout
from simstudy.plugins.registry import ESTIMATORS, get_built_in_estimator

FILES = [reference.get_directory("cf500") / name for name in ("visits.csv", "patients.csv")]
FORMULAS = ["--marker", "fev1 ~ time*severe + age_c", "--hazard", "age_c + severe"]


@pytest.fixture
def run_fit(capsys):
    def run_fit_command(*options, files=FILES):
        arguments = ["fit", *map(str, files), *FORMULAS, *map(str, options)]
        code = app(arguments, result_action="return_value", exit_on_error=False)
        return code, *capsys.readouterr()

    return run_fit_command


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda constant: pytest.fail(f"{constant} is not JSON"))


def test_json_matches_reference_without_slow_imports():
    options = ["--baseline", "weibull", "--association", "value,slope", "--json"]
    arguments = [sys.executable, "-X", "importtime", "-m", "simstudy", "fit", *FILES, *FORMULAS]
    process = subprocess.run([*arguments, *options], capture_output=True, text=True, check=True)
    result, expected = (
        parse_strict_json(process.stdout),
        reference.load_expected("cf500")["joint_weibull_value_slope"],
    )
    assert result["converged"] is True
    assert result["loglik"] == pytest.approx(expected["loglik"], abs=0.005)
    slope = expected["hazard"]["event"]["slope"]
    assert result["parameters"]["assoc.slope"]["se"] == pytest.approx(slope["se"], rel=0.01)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert not imported & {"matplotlib", "lifelines", "seaborn", "scipy.stats", "jinja2"}


def test_output_describes_hazard_ratio(run_fit):
    code, out, _ = run_fit("--baseline", "weibull", "--contrast", "-5")
    assert code == 0
    assert "Adjusted hazard ratio for -5 in latent fev1: 1.25 (95% CI 1.19 to 1.30)" in out
    assert "not a risk ratio, and not a causal effect" in out


def test_estimator_all_compares_default_estimators(run_fit):
    assert ["parameter", *DEFAULT_ESTIMATORS] in [
        line.split() for line in run_fit("--estimator", "all")[1].split("\n")
    ]
    result = parse_strict_json(run_fit("--estimator", "all", "--json", "--check")[1])
    assert tuple(result["estimators"]) == DEFAULT_ESTIMATORS
    assert {row["result"] for row in result["diagnostics"]["checks"]} == {"ok"}


def test_json_has_null_for_missing_values(run_fit, tmp_path):
    (tmp_path / "plugin.py").write_text(
        "def plugin(cohort, unit):\n    return {'assoc.value': unit}\n"
    )
    result = parse_strict_json(
        run_fit("--estimator", f"{tmp_path}/plugin.py:plugin", "--set", "unit=2", "--json")[1]
    )
    assert result["loglik"] is None
    assert result["parameters"]["assoc.value"] == {
        "estimate": 2,
        "se": None,
        "lower": None,
        "upper": None,
    }


def test_failed_fit_reports_reason_and_exit_code(run_fit, tmp_path):
    pd.read_csv(FILES[1]).assign(event=0).to_csv(tmp_path / "p.csv", index=False)
    code, out, errors = run_fit("--json", files=[FILES[0], tmp_path / "p.csv"])
    assert (code, parse_strict_json(out)["converged"], parse_strict_json(out)["reason"]) == (
        1,
        False,
        "no events",
    )
    assert "The fit failed: no events" in errors


@pytest.fixture
def unconverged_joint(monkeypatch):
    fit_joint = Joint.fit
    changes = {"converged": False, "reason": "quadrature did not settle"}
    monkeypatch.setattr(Joint, "fit", lambda *arguments: replace(fit_joint(*arguments), **changes))


def test_unconverged_fit_raises_with_fit_attached(unconverged_joint):
    with pytest.raises(FitError, match="quadrature did not settle") as error_info:
        simstudy.fit(*FILES, **reference.FORMULAS["cf500"])
    fit = error_info.value.fit
    assert (fit.converged, len(fit.cohort)) == (False, 500)
    with pytest.raises(FitError, match="no hazard ratios"):
        fit.hazard_ratio()
    results = simstudy.compare(*FILES, **reference.FORMULAS["cf500"])
    assert list(results.failures) == ["joint"]
    assert "joint" not in set(results.hazard_ratios()["estimator"])


def test_unconverged_fit_exits_with_1_and_writes_no_file(unconverged_joint, run_fit, tmp_path):
    code, output, errors = run_fit("--out", tmp_path / "fit.csv")
    assert (code, output) == (1, "")
    assert all(text in errors for text in ("did not settle", "NOT CONVERGED", "assoc.value"))
    code, output, errors = run_fit(
        "--estimator", "joint,mixed", "--json", "--save", tmp_path / "f.json"
    )
    record = parse_strict_json(output)["estimators"]["joint"]
    assert (code, record["converged"], record["parameters"]) == (1, False, {})
    assert record["last_estimates"]["assoc.value"] < 0
    assert "Did not write" in errors
    assert not list(tmp_path.iterdir())


def test_interaction_labels_match_across_output_formats(run_fit, tmp_path):
    options = "--association", "value*severe", "--baseline", "weibull"
    output = run_fit(*options, "--html", tmp_path / "fit.html")[1]
    ratios = parse_strict_json(run_fit(*options, "--json")[1])["hazard_ratios"]
    assert ratios["assoc.value:severe"]["measure"] == "ratio of hazard ratios"
    severe = ratios["hazard.severe"]
    assert severe["contrast"] == "+1 in severe, where latent fev1 is 73"
    for text in (output, (tmp_path / "fit.html").read_text(encoding="utf-8")):
        assert f"{severe['contrast']}: {severe['hazard_ratio']:.2f}" in text
        assert "ratio of hazard ratios" in text


def test_output_files_require_overwrite_flag(run_fit, tmp_path):
    out, save, html = (tmp_path / name for name in ("fit.csv", "fit.json", "fit.html"))
    run_fit("--out", out, "--save", save, "--html", html, "--study", tmp_path / "study.toml")
    assert simstudy.load_study(tmp_path / "study.toml").scenarios[0].generator.patients == 500
    estimates = pd.read_csv(out)["estimate"]
    assert estimates.tolist() == simstudy.load_fit(save).estimate.tolist()
    assert html.read_text(encoding="utf-8").count("<figure>") == 6
    with pytest.raises(InputError, match="already exists"):
        run_fit("--save", save)
    with pytest.raises(InputError, match="is an input"):
        run_fit("--out", out, "--overwrite", files=[FILES[0], out])


def test_study_keeps_the_contrast(run_fit, tmp_path):
    run_fit("--contrast", "0.1", "--study", tmp_path / "study.toml")
    assert simstudy.load_study(tmp_path / "study.toml").settings.contrast == 0.1


def test_slow_fit_logs_progress(run_fit, monkeypatch):
    monkeypatch.setattr(terminal, "_LOG_INTERVAL_SECONDS", 0)
    _, out, errors = run_fit("--json")
    assert "log-likelihood -22," in errors
    assert parse_strict_json(out)["converged"]


def test_every_option_has_a_flag():
    assert set(LayoutFlags.__dataclass_fields__) == set(CohortLayout.model_fields)
    flags = {
        "marker",
        "hazard",
        "random",
        "centre",
        "family",
        "visits",
        *EstimatorFlags.__dataclass_fields__,
    }
    for name in ESTIMATORS.keys() - {"prediction", "validation"}:  # those are for studies
        assert set(get_built_in_estimator(name).model_fields) <= flags


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ({"knots": "3"}, {"knots": 3}),
        ({"knots": "3,"}, {"knots": [3]}),
        ({"knots": "0.5, 2"}, {"knots": [0.5, 2]}),
        ({"dropout": True, "set": ["dropout.hazard=a + b"]}, {"dropout": {"hazard": "a + b"}}),
        ({"visit_process": True}, {"visits": True}),
        ({"knots": "2.5"}, {"knots": [2.5]}),
        ({"landmark": "1,2", "visit_windows": "0.5"}, {"landmark": [1, 2], "visit_windows": 0.5}),
        ({"serial": ["fev1=exponential"]}, {"serial": {"fev1": "exponential"}}),
        ({"priors": ["assoc.value=normal(0, 1)"]}, {"priors": {"assoc.value": "normal(0, 1)"}}),
    ],
)
def test_flags_become_options(flags, options):
    assert EstimatorFlags(**flags).to_options() == options


def test_plugin_error_is_one_line_with_directory_input(run_fit, tmp_path):
    (tmp_path / "plugin.py").write_text("def plugin(visits):\n    return visits['FVC']\n")
    code, out, _ = run_fit(
        "--estimator", f"{tmp_path}/plugin.py:plugin,mixed", files=[FILES[0].parent]
    )
    assert code == 1
    assert "KeyError: 'FVC' (plugin.py, line 2)" in out
    assert "mixed: 500 patients" in out


def test_memory_error_prints_message():
    code = "from simstudy.cli import app; app.app = lambda: bytearray(2**60); app.main()"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 2
    assert process.stderr.startswith("Error: out of memory.")

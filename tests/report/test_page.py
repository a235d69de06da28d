import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import simstudy
from simstudy import InputError
from simstudy.cli.app import app
from simstudy.report import origin
from simstudy.report.ademp import describe_mechanisms, describe_methods
from simstudy.report.page import write_report
from simstudy.report.results import read_results

STUBS = Path(__file__).parents[1] / "runner" / "stub_estimators.py"
SCRIPT = "<script>document.title='owned'</script>"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    (directory / "measures.py").write_text(
        "def near(rows):\n    return (rows.estimate - rows.truth).abs() < 1"
    )
    study = {
        "title": f"A study {SCRIPT}",
        "question": '<img src="missing.png" onerror="alert(1)">?',
        "replicates": 40,
        "generator": f"{STUBS}:Normal",
        "parameters": ["mean", "other", "othre"],
        "grid": {"mean": [0.0, 2.0], "kind": {SCRIPT: {"sd": 2.0}, "plain": {}}},
        "estimators": {
            "<b>mean": {"use": f"{STUBS}:estimate_mean"},
            "noisy": {"use": f"{STUBS}:estimate_noisy_mean"},
        },
        "measures": {"near": f"{directory / 'measures.py'}:near"},
    }
    return simstudy.run(study, out=directory / "run", jobs=1, progress=False).directory


@pytest.fixture
def copied_run(run_directory, tmp_path):
    return Path(shutil.copytree(run_directory, tmp_path / "run"))


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        app([*map(str, arguments)])
    assert exit_info.value.code == 0
    return capsys.readouterr().out


def test_write_report_orders_findings_before_ademp(run_directory):
    text = (run_directory / "report.html").read_text(encoding="utf-8")
    assert re.findall(r"<h2[^>]*>(.*?)</h2>", text) == [
        "Findings",
        "Aims",
        "Data-generating mechanisms",
        "Estimands",
        "Methods",
        "Performance measures",
        "Failures and outliers",
        "Versions",
    ]
    assert f"numpy {np.__version__}" in text and "<th>near</th>" in text
    assert "unfinished" not in text


def test_describe_mechanisms_lists_each_sentence_with_condition(run_directory):
    assert describe_mechanisms(read_results(run_directory)) == [
        ("Where mean is 0", "Normal with mean 0.0."),
        ("Where mean is 2", "Normal with mean 2.0."),
    ]


def test_describe_mechanisms_keeps_additional_sentence_after_its_subject(run_directory):
    results = read_results(run_directory)
    *others, last = results.origin.manifest["scenarios"]
    for scenario in others:
        scenario["description"] = ["Errors.", "Hazard.", "Visits."]
    last["description"] = ["Errors.", "They are serial.", "Hazard.", "Visits."]
    assert [text for _, text in describe_mechanisms(results)] == last["description"]


def test_describe_methods_removes_docstring_markup(run_directory):
    results = read_results(run_directory)
    entry = results.origin.manifest["estimators"][results.estimators[0]]
    entry["description"] = "Use ``reml=False`` in `mixed`."
    assert describe_methods(results)[0][1] == "Use reml=False in mixed."


def test_notes_suggest_correction_for_unknown_parameter(run_directory):
    assert (
        "No fit has estimated 'othre'. Did you mean 'other'?" in read_results(run_directory).notes
    )


def test_summarize_runs_manifest_code_only_on_request(copied_run, capsys):
    code = copied_run / "untrusted.py"
    code.write_text(f"open({str(copied_run / 'ran')!r}, 'w').close()\nnear = lambda rows: (7, 0)")
    manifest = json.loads((copied_run / "manifest.json").read_text())
    manifest["study"]["measures"]["near"] = f"{code}:near"
    (copied_run / "manifest.json").write_text(json.dumps(manifest))
    assert f"--measure near={code}:near" in run_command(capsys, "summarize", copied_run)
    assert not (copied_run / "ran").exists()
    assert "left out" not in run_command(
        capsys, "summarize", copied_run, "--measure", f"near={code}:near"
    )
    assert (copied_run / "ran").exists()


def test_summarize_is_invariant_to_batch_size_and_source(run_directory, monkeypatch):
    expected = simstudy.summarize(run_directory)
    monkeypatch.setattr(origin, "_MAX_BATCH_FITS", 1)
    pd.testing.assert_frame_equal(simstudy.summarize(run_directory), expected)
    key = ["scenario", "estimator", "parameter", "measure"]
    merged = expected.merge(simstudy.summarize(run_directory / "estimates.parquet"), on=key)
    assert len(merged) == len(expected)
    np.testing.assert_allclose(merged.value_x, merged.value_y, rtol=1e-12)
    saved = pd.read_csv(run_directory / "summary.csv")
    assert list(saved) == ["scenario", "mean", "kind", *key[1:], "value", "mcse", "n"]
    assert "near" in set(saved.measure)
    np.testing.assert_allclose(saved.value[saved.measure != "near"], expected.value, rtol=1e-12)


def test_report_marks_unfinished_run(copied_run, capsys):
    manifest = json.loads((copied_run / "manifest.json").read_text())
    manifest["complete"] = False
    for scenario in manifest["scenarios"][1:]:
        scenario["key"] = "not started"
    (copied_run / "manifest.json").write_text(json.dumps(manifest))
    (copied_run / "estimates.parquet").unlink()
    run_command(capsys, "report", copied_run)
    text = (copied_run / "report.html").read_text(encoding="utf-8")
    assert "unfinished. The report shows the 80 fits" in text

    (copied_run / "fits.sqlite").unlink()
    run_command(capsys, "report", copied_run)
    assert "no fit has finished" in (copied_run / "report.html").read_text(encoding="utf-8")
    assert "unfinished" in run_command(capsys, "summarize", copied_run)


def test_summarize_writes_each_format_without_overwriting(copied_run, capsys, tmp_path):
    for name, start in {
        "s.csv": "scenario,",
        "s.md": "Estimates of mean",
        "s.tex": "% Needs",
    }.items():
        assert "Coverage" in run_command(capsys, "summarize", copied_run, "--out", tmp_path / name)
        assert (tmp_path / name).read_text(encoding="utf-8").startswith(start)
    with pytest.raises(InputError, match="already exists"):
        app(["summarize", str(copied_run), "--out", str(tmp_path / "s.csv")])
    table = str(tmp_path / "e.csv")
    run_command(capsys, "summarize", copied_run, "--export", table)
    with pytest.raises(InputError, match="is an input"):
        app(["summarize", table, "--out", table, "--overwrite"])
    options = "--reference", "noisy", "--show", "mean_difference", "--parameter", "mean"
    assert "paired with noisy" in run_command(capsys, "summarize", table, *options)


def test_report_exports_requested_formats(copied_run, capsys, tmp_path):
    arguments = [
        "report",
        str(copied_run),
        "--export",
        str(tmp_path / "paper"),
        "--formats",
        "tex,pdf",
    ]
    run_command(capsys, *arguments)
    names = {path.name for path in (tmp_path / "paper").iterdir()}
    assert {"mean.tex", "failures.tex", "mean-zip.pdf", "mean-heat-map.pdf"} <= names
    assert {Path(name).suffix for name in names} == {".tex", ".pdf"}
    with pytest.raises(InputError, match="already exists"):
        app(arguments)


EDGE_CASES = {
    "every fit failed": lambda table: table.assign(estimate=np.nan),
    "one replicate": lambda table: table[table.replicate == 1],
    "equal estimates": lambda table: table.assign(estimate=0.0, se=0.0, truth=0.0),
    "scores without truth": lambda table: pd.concat(
        table.assign(truth=np.nan, se=np.nan, parameter=name) for name in ("auc", "brier")
    ),
    "huge and unbounded": lambda table: table.assign(
        estimate=table.estimate.where(table.index > 0, 1e200),
        lower=-np.inf,
        upper=1.0,
        parameter="assoc.value",
    ),
}


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("kind", EDGE_CASES)
def test_write_report_handles_edge_case(simulate_estimates, tmp_path, kind):
    page = write_report(EDGE_CASES[kind](simulate_estimates()), tmp_path / "page.html")
    text = re.sub(r'src="data:[^"]*"', "", page.read_text(encoding="utf-8"))
    assert "Failed fits and their reasons" in text
    assert not re.search(r"\bnan\b", text, re.IGNORECASE)

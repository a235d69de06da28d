import numpy as np
import pandas as pd
import pytest
from runner.studies import create_built_in_study, create_faulty_estimator, create_stub_study, run

import simstudy
from simstudy import InputError
from simstudy.cli.app import app
from simstudy.study.shipped import list_shipped_studies


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        app([*map(str, arguments)])
    printed = capsys.readouterr()
    return exit_info.value.code, printed.out + printed.err


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_run_prints_table_before_it_draws_report(tmp_path, capsys, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "simstudy.runner.outputs.write_study_page",
        lambda *_, **__: seen.append(capsys.readouterr().out),
    )
    assert run_command(capsys, "run", "cf-quick", "--replicates", 3)[0] == 0
    assert "Coverage" in seen[0] and "joint" in seen[0]
    summary = pd.read_csv(tmp_path / "outputs" / "cf-quick" / "summary.csv")
    assert set(summary.query("measure == 'bias'")["n"]) == {3}


def test_run_ends_with_its_summary_and_report(tmp_path):
    study = create_built_in_study(
        grid={}, measures={"largest": lambda rows: rows["estimate"].max()}
    )
    result = simstudy.run(study, replicates=3, jobs=1)
    names = {"manifest.json", "fits.sqlite", "estimates.parquet", "summary.csv", "report.html"}
    assert {path.name for path in (tmp_path / "outputs" / "study").glob("[!.]*")} == names
    largest = result.summary.query("measure == 'largest' and parameter == 'sigma'")["value"]
    assert largest.item() == result.estimates.query("parameter == 'sigma'")["estimate"].max()


def test_replay_gives_runs_estimates(tmp_path):
    result = run(create_stub_study(grid={"mean": [0, 5]}), tmp_path, seed=8)
    again = simstudy.replay(tmp_path, "mean=5", 3)
    assert not again.notes
    rows = result.estimates.query("scenario == 'mean=5' and replicate == 3")
    refitted = np.concatenate([fit.estimate for fit in again.fits.values()])
    np.testing.assert_array_equal(refitted, rows["estimate"])
    with pytest.raises(InputError, match="Say which scenario"):
        simstudy.replay(tmp_path)


def test_replay_shows_traceback(tmp_path, capsys):
    run(create_stub_study(estimators={"odd": create_faulty_estimator("raises", 2)}), tmp_path)
    code, printed = run_command(capsys, "replay", tmp_path, "--replicate", 2)
    assert code == 1 and "Traceback" in printed and "patient 17 is odd" in printed
    code, printed = run_command(capsys, "replay", tmp_path, "--replicate", 1)
    assert code == 0 and "truth" in printed


def test_dry_run_gives_rates_and_writes_nothing(tmp_path):
    grid = {"events": [0.2, 0.6], "dropout": [False, True]}
    study = create_built_in_study(scenario={"patients": 300}, grid=grid, estimators=["mixed"])
    forecast = simstudy.dry_run(study, jobs=1)
    proportions = pd.DataFrame(
        s.generator.compute_proportions() for s in forecast.study.scenarios
    ).fillna(0)
    for column in ("events", "dropout"):
        np.testing.assert_allclose(forecast.scenarios[column], proportions[column], atol=0.02)
    assert forecast.scenarios["fits"].tolist() == [6] * 4 and forecast.seconds > 0
    assert not list(tmp_path.iterdir())


def test_dry_run_counts_stored_fits_and_reports_failing_estimator(tmp_path, capsys):
    path = tmp_path / "s.toml"
    path.write_text("replicates = 4\nscenario.baseline.intercept = -30\n[estimators.mixed]\n")
    run(path, None)
    path.write_text(path.read_text() + "[estimators.last_value]\n")
    code, printed = run_command(capsys, "run", path, "--dry-run")
    assert code == 0 and "4 fits to do (4 are saved already)" in printed
    assert "last_value failed in every trial fit: no events" in printed


def test_studies_lists_and_copies(tmp_path, capsys):
    listing = run_command(capsys, "studies")[1]
    assert all(name in listing for name in list_shipped_studies())
    run_command(capsys, "studies", "cf-quick")
    assert (tmp_path / "cf-quick.toml").read_bytes() == list_shipped_studies()[
        "cf-quick"
    ].read_bytes()
    with pytest.raises(InputError, match="already exists"):
        app(["studies", "cf-quick"])
    with pytest.raises(InputError, match="Did you mean 'cf-quick'"):
        app(["studies", "cf-quik"])

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from runner.studies import (
    assert_estimates_equal,
    create_built_in_study,
    create_stub_study,
    read_estimates,
    run,
)

import simstudy
from simstudy import InputError


@pytest.fixture(scope="module")
def complete_run(tmp_path_factory):
    return run(create_built_in_study(), tmp_path_factory.mktemp("whole"), summary=True)


@pytest.fixture
def directory(complete_run, tmp_path):
    return shutil.copytree(complete_run.directory, tmp_path / "copy")


def test_rows_are_fits_of_seeded_cohort(complete_run):
    study = simstudy.load_study(create_built_in_study())
    fit = study.estimators["mixed"].fit(study.simulate_cohort("assoc.value=0, sigma=3", 4), None)
    table = pd.read_parquet(complete_run.directory / "estimates.parquet")
    chosen = "scenario == 'assoc.value=0, sigma=3' and replicate == 4 and estimator == 'mixed'"
    rows = table.query(chosen).set_index("parameter")
    assert tuple(rows.index) == fit.parameters
    np.testing.assert_array_equal(rows[fit.summary.columns], fit.summary)
    assert rows.loc[["sigma", "marker.time"], "truth"].tolist() == [3, -3.2]
    assert len(table.drop_duplicates(["scenario", "replicate", "estimator"])) == 4 * 6 * 2
    assert not isinstance(table["scenario"].dtype, pd.CategoricalDtype)


def test_manifest_holds_resolved_study_seeds_and_versions(complete_run):
    manifest = json.loads((complete_run.directory / "manifest.json").read_text())
    assert (manifest["format"], manifest["complete"], manifest["study"]["seed"]) == (1, True, 1)
    last = manifest["scenarios"][-1]
    assert last["factors"] == {"assoc.value": -0.045, "sigma": 6}
    assert (last["values"]["patients"], last["values"]["follow_up"]) == (60, 5)
    assert len({scenario["seed"] for scenario in manifest["scenarios"]}) == 4
    assert manifest["estimators"]["mixed"]["options"]["reml"] is True
    assert manifest["versions"]["numpy"] == np.__version__


def test_two_jobs_and_reordered_grid_give_same_estimates(complete_run, tmp_path):
    grid = {"sigma": [6.0, 3], "assoc": {"value": [-0.045, 0]}}
    study = create_built_in_study(grid=grid, estimators=["mixed", "last_value"])
    assert_estimates_equal(run(study, tmp_path, jobs=2), complete_run)


def test_adding_plug_in_does_not_change_built_in_results(complete_run, tmp_path):
    estimators = create_built_in_study()["estimators"] | {"own": lambda cohort: {"n": len(cohort)}}
    rows = read_estimates(run(create_built_in_study(estimators=estimators), tmp_path))
    assert_estimates_equal(rows.query("estimator != 'own'"), complete_run)


def test_second_run_computes_nothing(complete_run, directory):
    again = run(create_built_in_study(), directory)
    assert again.computed == 0
    pd.testing.assert_frame_equal(again.estimates, complete_run.estimates)


@pytest.mark.parametrize(
    ("change", "new"),
    [
        ({"replicates": 8}, 4 * 2 * 2),
        ({"grid": {"assoc.value": [0, -0.045], "sigma": [3, 6, 9]}}, 2 * 6 * 2),
        ({"grid": {"assoc.value": [0, -0.045], "sigma": [3, 6], "patients": [60, 50]}}, 4 * 6 * 2),
        ({"estimators": ["two_stage", "last_value", "mixed"]}, 4 * 6),
    ],
)
def test_additions_compute_only_what_is_new(directory, tmp_path, change, new):
    grown = run(create_built_in_study(**change), directory)
    assert grown.computed == new
    assert_estimates_equal(grown, run(create_built_in_study(**change), tmp_path / "afresh"))
    assert not (directory / "earlier").exists()


@pytest.mark.parametrize(
    ("change", "new"),
    [
        ({"scenario": {"patients": 61}}, 48),
        ({"seed": 2}, 48),
        ({"estimators": {"last_value": {}, "mixed": {"reml": False}}}, 24),
        ({"estimators": ["mixed"]}, 0),
        ({"replicates": 2}, 0),
    ],
)
def test_changed_study_refits_and_archives_results(
    complete_run, directory, tmp_path, capsys, change, new
):
    changed = run(create_built_in_study(**change), directory)
    assert changed.computed == new
    assert_estimates_equal(changed, run(create_built_in_study(**change), tmp_path / "afresh"))
    assert not (directory / "summary.csv").exists()
    earlier = directory / "earlier" / "1"
    assert str(earlier) in capsys.readouterr().err
    assert_estimates_equal(earlier, complete_run)
    assert (earlier / "summary.csv").read_bytes() == (
        complete_run.directory / "summary.csv"
    ).read_bytes()
    restored = run(create_built_in_study(), directory)
    assert restored.computed == 0
    assert_estimates_equal(restored, complete_run)


def test_edit_to_estimator_refits_only_that_one(tmp_path):
    plug_in = tmp_path / "own.py"
    study = create_stub_study(
        estimators=create_stub_study()["estimators"] | {"own": f"{plug_in}:own"}
    )
    for value, fits in [(1, 18), (2, 6)]:
        plug_in.write_text(f"def own(cohort):\n    return {{'mean': {value}}}\n")
        result = run(study, tmp_path / "out")
        assert result.computed == fits
        assert set(result.estimates.query("estimator == 'own'")["estimate"]) == {value}


def test_result_keeps_estimates_when_directory_is_reused(complete_run, directory):
    first = run(create_built_in_study(), directory)
    run(create_built_in_study(seed=2), directory)
    assert_estimates_equal(first, complete_run)


def test_some_scenarios_can_be_read_alone(complete_run):
    names = ["assoc.value=0, sigma=6", "assoc.value=-0.045, sigma=6"]
    rows = complete_run.estimates[complete_run.estimates["scenario"].isin(names)].reset_index(
        drop=True
    )
    pd.testing.assert_frame_equal(complete_run.read(names), rows, check_categorical=False)
    assert complete_run.read([]).empty


def delete_rows(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("DELETE FROM fits WHERE replicate = 2")


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        delete_rows,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"not a database" * 100),
        lambda path: path.write_bytes(path.read_bytes()[:-16384]),
        lambda path: path.write_bytes(path.read_bytes()[:-16384] + b"\xff" * 16384),
    ],
)
def test_results_are_archived_when_store_is_damaged(complete_run, directory, damage, seed):
    damage(directory / "fits.sqlite")
    result = run(create_built_in_study(seed=seed), directory)
    assert_estimates_equal(directory / "earlier" / "1", complete_run)
    assert len(result.estimates) == len(complete_run.estimates)
    assert read_estimates(result).equals(read_estimates(complete_run)) == (seed == 1)


def shift_estimates(directory, se_count):
    with closing(sqlite3.connect(directory / "fits.sqlite")) as connection, connection:
        for cell, replicate, blob in connection.execute(
            "SELECT cell, replicate, numbers FROM fits"
        ).fetchall():
            values = np.frombuffer(blob).reshape(-1, 4).copy()
            values[0, 0] += se_count * values[0, 1]
            update = "UPDATE fits SET numbers = ? WHERE cell = ? AND replicate = ?"
            connection.execute(update, (values.tobytes(), cell, replicate))


@pytest.mark.parametrize(("se_count", "expected_count"), [(0.005, 0), (0.02, 48)])
def test_new_release_keeps_built_in_fits_within_tolerance(
    directory, monkeypatch, se_count, expected_count
):
    shift_estimates(directory, se_count)
    monkeypatch.setattr("simstudy.runner.versions.get_build_id", lambda: "a later release")
    assert run(create_built_in_study(), directory).computed == expected_count
    assert (directory / "earlier").exists() == bool(expected_count)


def test_resuming_built_ins_starts_no_worker(directory, monkeypatch):
    monkeypatch.setattr("simstudy.runner.pool._Worker", None)
    assert run(create_built_in_study(), directory).computed == 0


def test_scenarios_that_differ_only_in_name_are_fitted_once(tmp_path):
    result = run(
        create_built_in_study(grid={"kind": {"usual": {}, "same": {"sigma": 6}}}), tmp_path
    )
    assert result.computed == 12
    default, same = (result.read([f"kind={level}"])["estimate"] for level in ("usual", "same"))
    assert len(default) and default.tolist() == same.tolist()


@pytest.mark.parametrize("name", ["summary.csv", "report.html", "manifest.json"])
def test_run_rejects_directory_with_unrelated_output_files(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="another directory"):
        run(create_built_in_study(), tmp_path)
    assert (tmp_path / name).read_text() == "{}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": 0}, "jobs"),
        ({"replicates": 0}, "replicates"),
        ({"replicates": 10**9}, "past the limit"),
        ({"time_limit": -1}, "time_limit"),
        ({"shard": "0/4"}, "from 1 to N"),
        ({"jobs": 2, "scheduler": "tcp://127.0.0.1:1"}, "not both"),
    ],
)
def test_bad_options_are_rejected_before_any_file_is_made(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run(create_built_in_study(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()

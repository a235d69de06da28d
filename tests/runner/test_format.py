import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runner.studies import assert_estimates_equal, create_built_in_study, read_estimates, run

import simstudy
from simstudy import SimstudyError
from simstudy.results import estimates_table
from simstudy.results.fit_store import FitRecord, get_cell_key, open_store
from simstudy.results.run_directory import read_run

FIRST_RELEASE = Path(__file__).parents[1] / "data" / "run-format-1"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIRST_RELEASE, tmp_path / "run")


@pytest.mark.parametrize("removed", ["estimates.parquet", "fits.sqlite"])
def test_directory_of_format_1_opens(directory, removed):
    (directory / removed).unlink()
    opened = read_run(directory)
    rows = opened.estimates.query("parameter == 'assoc.value'")
    expected = [-0.02411271332783255, -0.021888089962171123, -0.05120486106603327]
    assert rows["estimate"].tolist() == expected
    assert opened.read(["follow_up=0.0001"])["reason"].tolist() == ["no events"] * 3
    bias = simstudy.summarize(directory).query("parameter == 'assoc.value' and measure == 'bias'")
    assert bias["value"].item() == pytest.approx(np.mean(expected) + 0.045)
    assert not (directory / removed).exists()


def test_running_into_directory_of_format_1_keeps_its_results(directory):
    run(create_built_in_study(), directory, replicates=1)
    assert_estimates_equal(directory / "earlier" / "1", FIRST_RELEASE)


@pytest.mark.parametrize("fixture", ["run-format-1", "run-format-1-versions"])
def test_stored_run_resumes_without_losing_fits(tmp_path, fixture):
    source = FIRST_RELEASE.with_name(fixture)
    directory = shutil.copytree(source, tmp_path / "run")
    study = read_run(directory).manifest["study"]["source"]
    resumed = run(study, directory, replicates=4)
    assert resumed.computed == 2
    assert_estimates_equal(read_estimates(resumed).query("replicate <= 3"), source)
    assert run(study, directory, replicates=4).computed == 0
    assert not (directory / "earlier").exists()


@pytest.mark.parametrize(
    ("edit", "expected_count"),
    [(("", ""), 2), (("+ shift", "+ shift + 1e-4"), 5), (("values.sem()", "values.std()"), 5)],
)
def test_plug_in_of_first_release_resumes_only_if_unchanged(tmp_path, edit, expected_count):
    source = FIRST_RELEASE.with_name("run-format-1-plug-in")
    directory = shutil.copytree(source, tmp_path / "copy")
    original = (source / "baseline.py").read_text()
    (directory / "baseline.py").write_text(original.replace(*edit))
    assert run(directory / "study.toml", directory / "run", replicates=4).computed == expected_count
    (directory / "baseline.py").write_text(original)
    restored = run(directory / "study.toml", directory / "run")
    assert restored.computed == 0
    assert_estimates_equal(restored, source / "run")


def test_later_format_is_rejected(directory):
    (directory / "estimates.parquet").unlink()
    with closing(sqlite3.connect(directory / "fits.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(SimstudyError, match="later release"):
        read_run(directory).read()
    (directory / "manifest.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(SimstudyError, match="later release"):
        read_run(directory)


@pytest.mark.parametrize("name", ["manifest.json", "estimates.parquet", "fits.sqlite"])
def test_damaged_file_is_reported(directory, name):
    (directory / "estimates.parquet").unlink()
    (directory / name).write_bytes(b"not what it should be" * 50)
    with pytest.raises(SimstudyError, match=f"{name}.*damaged"):
        read_run(directory).read()


def test_finished_run_without_its_estimates_is_not_read_as_empty(directory):
    for name in ("estimates.parquet", "fits.sqlite"):
        (directory / name).unlink()
    with pytest.raises(SimstudyError, match="is missing"):
        read_run(directory).read()


def test_only_failures_are_ever_replaced(tmp_path):
    success, failure = FitRecord(1, 1, 1.0), FitRecord(1, 1, 2.0, reason="odd")
    short, long = (failure._replace(seconds=limit, time_limit=limit) for limit in (3.0, 4.0))
    for first, second, kept in [
        (success, success._replace(seconds=9.0), success),
        (success, failure, success),
        (failure, success, success),
        (failure, long, failure),
        (short, long, long),
        (long, short, long),
        (short, failure, failure),
    ]:
        with open_store(tmp_path) as store:
            store.add_records([first])
            store.add_records([second])
            assert store.list_records(1, 1, 1) == [kept]


@given(
    st.dictionaries(st.tuples(*[st.sampled_from("ab")] * 2, st.integers(1, 9)), st.integers(1, 3))
)
def test_estimate_tables_match_stored_records(sizes):
    """Fits of several shapes, across the pieces that the table is made in."""
    records, expected = [], []
    for (scenario, estimator, replicate), size in sizes.items():
        pairs = [[f"p{size}{k}", size + k / 2] for k in range(size)]
        values = np.arange(4.0 * size).reshape(size, 4) + 100 * len(records)
        cell = get_cell_key(scenario, estimator)
        records.append(FitRecord(cell, replicate, 0.0, json.dumps(pairs), values.tobytes()))
        rows = zip(pairs, values, strict=True)
        expected += [(scenario, replicate, estimator, *pair, *row) for pair, row in rows]
    scenarios = [{"name": name, "key": name, "replicates": 8} for name in "ab"]
    with open_store(None) as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimates_table, "_FITS_PER_CHUNK", 6)
        store.add_records(records)
        pieces = estimates_table.iter_estimate_tables(
            store, scenarios, {name: {"key": name} for name in "ab"}
        )
        found = [tuple(row.values())[:9] for piece in pieces for row in piece.to_pylist()]
    assert found == sorted(row for row in expected if row[1] <= 8)

"""A run directory never holds fits by two versions of an estimator under one name."""

import os
import random
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from runner.studies import STUBS, create_stub_study, run

import simstudy
from simstudy import SimstudyError
from simstudy.runner.batch import BatchPool

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

PRINT_TABLE = "echo parameter,estimate; echo x,$VALUE"
RETURN_VALUE = "def estimate(cohort):\n    return {'x': VALUE}"


def write_file(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o700)
    shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
    time.sleep(0.03)  # a file that is as new as a command counts as its output


def list_estimates(result, estimator="own"):
    return result.estimates.query("estimator == @estimator")["estimate"].tolist()


def create_study(estimator, **changes):
    return create_stub_study(estimators={"own": estimator}, **changes)


# The estimator's source, the file that holds the value, and that file's template.
PYTHON_CASES = {
    "module on sys.path": (
        "from config_a import VALUE\n" + RETURN_VALUE,
        "config_a.py",
        "VALUE={}",
    ),
    "import in function": (
        "def estimate(cohort):\n    import config_b\n    return {'x': config_b.VALUE}",
        "config_b.py",
        "VALUE={}",
    ),
    "data read in function": (
        "def estimate(cohort):\n    return {'x': float(open('LIB/value').read())}",
        "value",
        "{}",
    ),
    "data read on import": (
        "VALUE = float(open('LIB/value').read())\n" + RETURN_VALUE,
        "value",
        "{}",
    ),
    "data read by compiled code": (
        "import pyarrow.csv\ndef estimate(cohort):\n"
        "    return {'x': pyarrow.csv.read_csv('LIB/value')['x'][0].as_py()}",
        "value",
        "x\n{}\n",
    ),
}
COMMAND_CASES = {
    "absolute path": (f'. "LIB/value.sh"; {PRINT_TABLE}', "value.sh", "VALUE={}"),
    "computed path": (f". LIB/val$(echo ue); {PRINT_TABLE}", "value", "VALUE={}"),
    "script on PATH": (f"VALUE=$(get-value); {PRINT_TABLE}", "get-value", "#!/bin/sh\necho {}"),
}
R_CASE = {
    "R source": (
        'source("LIB/value.R"); cat("parameter,estimate\\nx,", value, "\\n", sep = "")',
        "value.R",
        "value <- {}",
    )
}


@pytest.fixture
def create_case(tmp_path, monkeypatch):
    """Return an estimator, and a function that sets the value which it reports."""
    library = tmp_path / "lib"
    library.mkdir()
    monkeypatch.syspath_prepend(library)
    monkeypatch.setenv("PATH", str(library), prepend=os.pathsep)

    def create(case):
        source, file, template = (PYTHON_CASES | COMMAND_CASES | R_CASE)[case]
        script = (
            tmp_path
            / "study"
            / f"own.{'py' if case in PYTHON_CASES else 'R' if case in R_CASE else 'sh'}"
        )
        write_file(script, source.replace("LIB", str(library)))
        estimator = {"command": ["sh", str(script)]} if case in COMMAND_CASES else str(script)
        return estimator, lambda value: write_file(library / file, template.format(value))

    return create


@pytest.mark.parametrize("case", [*PYTHON_CASES, *COMMAND_CASES, *R_CASE])
def test_changed_value_starts_new_version_and_undo_restores_fits(tmp_path, create_case, case):
    if case in R_CASE and not shutil.which("Rscript"):
        pytest.skip("R is not installed")
    estimator, set_value = create_case(case)
    for value, replicates, expected_count in [(1, 2, 2), (2, 3, 3), (1, 3, 1)]:
        set_value(value)
        result = run(create_study(estimator), tmp_path / "out", replicates=replicates)
        assert (list_estimates(result), result.computed) == ([value] * replicates, expected_count)
    assert list_estimates(simstudy.read_run(tmp_path / "out" / "earlier" / "1")) == [1, 1]


@pytest.fixture
def without_refits(monkeypatch):
    """Simulate a change that affects none of the replicates that are refitted."""
    monkeypatch.setattr("simstudy.runner.versions.sample_fits", lambda *_, **__: {})


@pytest.mark.usefixtures("without_refits")
@pytest.mark.parametrize("case", [*list(PYTHON_CASES)[:4], "absolute path"])
def test_recorded_files_reveal_change_to_each_estimator_that_shares_them(
    tmp_path, create_case, case
):
    estimator, set_value = create_case(case)
    study = create_stub_study(estimators={"first": estimator, "own": estimator})
    for value, replicates in [(1, 2), (2, 4)]:
        set_value(value)
        result = run(study, tmp_path / "out", replicates=replicates)
        assert list_estimates(result) == list_estimates(result, "first") == [value] * replicates


@pytest.mark.usefixtures("without_refits")
@pytest.mark.parametrize("kind", ["variable", "command variable", "closure", "program"])
def test_change_without_named_file_is_found_without_refitting(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for value, replicates, expected_count in [(1, 2, 2), (1, 3, 1), (2, 4, 4)]:
        monkeypatch.setenv("VALUE", str(value))
        write_file(tmp_path / "fit-model", f"#!/bin/sh\necho parameter,estimate; echo x,{value}")
        estimator = {
            "variable": lambda cohort: {"x": float(os.getenv("VALUE"))},
            "command variable": {"command": ["sh", "-c", PRINT_TABLE]},
            "closure": lambda cohort: {"x": value},  # noqa: B023
            "program": {"command": ["fit-model"]},
        }[kind]
        result = run(create_study(estimator), tmp_path / "out", replicates=replicates)
        assert (list_estimates(result), result.computed) == ([value] * replicates, expected_count)


def test_change_in_one_scenario_or_only_in_failures_is_found(tmp_path):
    flag = tmp_path / "flag"  # testing for a file opens nothing, so only a refit can see this

    def change_one_scenario(cohort):
        return {"x": 1 + (flag.exists() and len(cohort) == 6)}

    def fix_one_scenario(cohort):
        return {"x": 1 / (flag.exists() or len(cohort) != 6)}

    estimators = {
        "own": change_one_scenario,
        "fixed": fix_one_scenario,
        "same": f"{STUBS}:estimate_mean",
    }
    study = create_stub_study(estimators=estimators, grid={"patients": [5, 6, 7]})
    run(study, tmp_path / "out", replicates=2)
    flag.touch()
    result = run(study, tmp_path / "out", replicates=3)
    assert list_estimates(result) == [1] * 3 + [2] * 3 + [1] * 3
    assert list_estimates(result, "fixed") == [1] * 9
    assert result.computed == 9 + 9 + 3


@pytest.mark.usefixtures("without_refits")
def test_changed_input_of_scenario_function_refits_built_ins(tmp_path):
    def draw_errors(rng, patient, time, latent):
        return rng.normal(0, float((tmp_path / "sd").read_text()), len(time))

    study = {"scenario": {"patients": 60, "errors": {"use": draw_errors}}, "estimators": ["mixed"]}
    for sd, replicates, expected_count in [(2, 1, 1), (2, 2, 1), (20, 3, 3)]:
        write_file(tmp_path / "sd", str(sd))
        result = run(study, tmp_path / "out", replicates=replicates)
        assert result.computed == expected_count
        sigmas = result.estimates.query("parameter == 'sigma'")["estimate"].tolist()
        assert sigmas == pytest.approx([sd] * replicates, rel=0.2)


@pytest.mark.parametrize(
    "case",
    ["data read in function", "module on sys.path", "computed path", "data read by compiled code"],
)
def test_edit_during_run_stops_it_without_mixing(tmp_path, create_case, monkeypatch, case):
    estimator, set_value = create_case(case)
    set_value(1)
    run_batch = BatchPool.run_batch

    def edit_and_restart_worker(pool, batch):
        result = run_batch(pool, batch)
        set_value(2)
        pool._idle_workers.clear()
        return result

    with monkeypatch.context() as patch:
        patch.setattr("simstudy.runner.batch.BatchPool.run_batch", edit_and_restart_worker)
        with pytest.raises(SimstudyError, match="changed during the run"):
            run(create_study(estimator), tmp_path / "out", replicates=3)
    assert 2 not in list_estimates(simstudy.read_run(tmp_path / "out"))
    assert list_estimates(run(create_study(estimator), tmp_path / "out", replicates=3)) == [2] * 3


@pytest.mark.parametrize(
    "case", ["data read in function", "data read by compiled code", "computed path"]
)
def test_merge_leaves_out_shard_of_another_version(tmp_path, create_case, case):
    estimator, set_value = create_case(case)
    merge = partial(simstudy.merge, tmp_path / "out", summary=False, report=False)
    run_shard = partial(run, create_study(estimator), tmp_path / "out", replicates=4)
    for value in (1, 2):
        set_value(value)
        run_shard(shard=(value, 2))
    merged = merge()
    assert (list_estimates(merged), merged.unfinished_shards) == ([2, 2], ["1/2"])
    run_shard(shard="1/2")
    assert list_estimates(merge()) == [2] * 4
    assert run_shard().computed == 0
    assert not (tmp_path / "out" / "earlier").exists()


def test_unrepeatable_estimator_resumes_until_it_changes(tmp_path, capsys):
    flag = tmp_path / "flag"

    def estimate(cohort):
        return {"x": random.SystemRandom().random() + 1000 * flag.exists()}

    first = list_estimates(run(create_study(estimate), tmp_path / "out", replicates=2))
    assert list_estimates(run(create_study(estimate), tmp_path / "out", replicates=4))[:2] == first
    assert "not repeatable" in capsys.readouterr().err
    flag.touch()
    assert min(list_estimates(run(create_study(estimate), tmp_path / "out"))) > 1000


def test_workers_have_separate_global_random_streams(tmp_path):
    study = create_study(lambda cohort: {"x": np.random.random()})  # noqa: NPY002
    first, second = (list_estimates(run(study, tmp_path / name)) for name in "ab")
    assert not set(first) & set(second)


def test_files_that_estimator_writes_are_not_dependencies(tmp_path):
    log = tmp_path / "log.txt"
    write_file(log, "")

    def estimate(cohort):
        log.write_text(Path(log).read_text() + "fit\n")
        return {"x": 1, "extra.seconds": time.time()}

    write_file(tmp_path / "own.sh", f'echo fit >> "{log}"; VALUE=1; {PRINT_TABLE}')
    for name, estimator in [
        ("python", estimate),
        ("sh", {"command": ["sh", f"{tmp_path}/own.sh"]}),
    ]:
        write_file(log, "")
        counts = [
            run(create_study(estimator), tmp_path / name, replicates=n).computed for n in (4, 5)
        ]
        assert counts == [4, 1]

import errno
import multiprocessing
import os
import re
import resource
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from runner.studies import (
    STUBS,
    assert_estimates_equal,
    count_stored_rows,
    create_built_in_study,
    create_faulty_estimator,
    create_stub_study,
    has_ended,
    read_estimates,
    run,
    start_command,
    wait_until,
    write_stub_study,
)

import simstudy
from simstudy import FitError, InputError, SimstudyError
from simstudy.core.errors import MachineError
from simstudy.results.locking import lock_directory
from simstudy.results.run_directory import read_run
from simstudy.runner.batch import BatchPool, WorkerConfig
from simstudy.runner.executor import FitExecutor
from simstudy.runner.progress import Display


def get_failures(result):
    rows = result.estimates.query("not converged")
    return {row.estimator: (row.replicate, row.reason) for row in rows.itertuples()}


def test_run_isolates_failed_fits(tmp_path):
    estimators = {
        "mean": f"{STUBS}:estimate_mean",
        "raises": create_faulty_estimator("raises", 1),
        "names": create_faulty_estimator("names", 2),
        "exits": create_faulty_estimator("exits", 2),
        "crashes": create_faulty_estimator("crashes", 3),
        "hangs": create_faulty_estimator("hangs", 5),
        "program": create_faulty_estimator("starts a program", 6, marker=str(tmp_path / "pid")),
        "unlucky": create_faulty_estimator("is killed once", 4, marker=str(tmp_path / "killed")),
    }
    study = create_stub_study(estimators=estimators, time_limit=1.5)
    result = run(study, tmp_path / "out", jobs=2)
    assert get_failures(result) == {
        "raises": (1, "ValueError: patient # is odd"),
        "names": (2, "no events"),
        "exits": (2, "SystemExit: #"),
        "crashes": (3, "worker died"),
        "hangs": (5, "time limit"),
        "program": (6, "time limit"),
    }
    rows = read_estimates(result)
    assert len(rows) == 6 * len(estimators) and rows["converged"].sum() == len(rows) - 6
    assert rows.query("not converged")[["parameter", "estimate"]].isna().all(axis=None)
    assert (rows.groupby("replicate")["estimate"].nunique() == 1).all()
    assert (
        "patient 17 is odd (stub_estimators.py, line"
        in rows.query("estimator == 'raises'").detail.iloc[0]
    )
    assert (tmp_path / "killed").exists()
    program = int((tmp_path / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(program) or has_ended(psutil.Process(program)))
    assert run(study, tmp_path / "out").computed == 0


def test_run_retries_failures_with_higher_time_limit_or_retry_failed(tmp_path):
    needed = tmp_path / "needed"
    estimators = {
        "slow": create_faulty_estimator("is slow", 2),
        "needy": create_faulty_estimator("needs a file", 3, marker=str(needed)),
    }
    study, out = create_stub_study(estimators=estimators), tmp_path / "out"
    assert get_failures(run(study, out, time_limit=0.3))["slow"] == (2, "time limit")
    longer = run(study, out, time_limit=60)
    assert (longer.computed, list(get_failures(longer))) == (1, ["needy"])
    needed.touch()
    retried = run(study, out, retry_failed=True)
    assert (retried.computed, get_failures(retried)) == (1, {})


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raises", "replicate . of scenario 'base': ZeroDivisionError"), ("dies", "exit code 7")],
)
def test_broken_generator_stops_study(tmp_path, fault, message):
    with pytest.raises(SimstudyError, match=message):
        run(create_stub_study(scenario={"breaks": fault}, replicates=1), tmp_path)
    assert count_stored_rows(tmp_path) == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_run_stores_no_failure_for_full_disk(tmp_path):
    with pytest.raises(SimstudyError, match="No space left"):
        run(
            create_stub_study(estimators={"writes": create_faulty_estimator("fills the disk", 1)}),
            tmp_path,
        )
    assert read_run(tmp_path).estimates["converged"].all()


def raise_error(error):
    def estimate(cohort):
        raise error

    return estimate


def raise_wrapped_error(cohort):
    try:
        raise OSError(errno.EDQUOT, "Disk quota exceeded")
    except OSError:
        raise FitError("could not write") from None


@pytest.mark.parametrize(
    "estimator",
    [
        *(raise_error(OSError(code, "fault")) for code in (errno.EIO, errno.ESTALE, errno.EMFILE)),
        raise_error(MemoryError()),
        raise_error(MachineError("The machine failed")),
        raise_error(ExceptionGroup("threads", [OSError(errno.ENOSPC, "full")])),
        raise_wrapped_error,
        {"command": ["sh", "-c", "LC_ALL=C cat /etc/passwd > /dev/full"]},
        {"command": ["sh", "-c", "ulimit -f 1; exec head -c 9999 /dev/zero > big"]},
        # The next write to the scratch directory fails, although the command reports success.
        {"command": ["sh", "-c", "echo term,estimate; echo a,1; ln -s /dev/full ../free-space"]},
    ],
)
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_machine_fault_stops_run_and_stores_no_failure(tmp_path, estimator):
    with pytest.raises(MachineError, match="The machine failed"):
        run(create_stub_study(estimators={"affected": estimator}), tmp_path)
    assert count_stored_rows(tmp_path) == 0


def test_misspelt_parameter_stops_run(tmp_path):
    study = create_built_in_study(estimators={"own": lambda cohort: {"assoc.vlaue": (1, 1)}})
    with pytest.raises(InputError, match=r"Did you mean 'assoc\.value'"):
        run(study, tmp_path)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_run_resumes_on_file_system_without_locks(tmp_path, monkeypatch, code):
    def raise_lock_error(*arguments):
        raise OSError(code, os.strerror(code))

    run(create_stub_study(), tmp_path, replicates=2)
    monkeypatch.setattr("fcntl.flock", raise_lock_error)
    monkeypatch.setattr("simstudy.results.locking._LEASE_SECONDS", 0.3)
    with lock_directory(tmp_path), ThreadPoolExecutor(1) as thread:
        marker = (tmp_path / ".lease").read_bytes()
        with pytest.raises(SimstudyError, match="Another run is using"):
            thread.submit(run, create_stub_study(), tmp_path).result()
    (tmp_path / ".lease").write_bytes(marker)  # as a killed run leaves it
    with closing(sqlite3.connect(tmp_path / "fits.sqlite")) as connection:
        connection.execute("BEGIN EXCLUSIVE")  # any use of SQLite's locks now blocks
        assert run(create_stub_study(), tmp_path).computed == 8


def test_workers_that_exit_while_idle_are_replaced():
    study = simstudy.load_study(create_stub_study())
    with closing(FitExecutor(study, 1, None, Display(False))) as executor:
        batch = executor.create_batch("base", [(1, 0)])
    config = WorkerConfig.from_study(study)
    with closing(BatchPool(config, idle_timeout=0.5)) as pool:
        tasks = [pool.run_task(batch) for _ in range(4)]
        expected = [next(task) for task in tasks][-1].records[0].numbers
        assert not any(list(task) for task in tasks)
        wait_until(lambda: not multiprocessing.active_children())
        assert pool.run_batch(batch).records[0].numbers == expected


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_workers_are_forked_from_process_with_one_thread(tmp_path):
    def count_parent_threads(cohort):
        return {"extra.threads": psutil.Process().parent().num_threads()}

    result = run(
        create_stub_study(estimators={"threads": count_parent_threads}), tmp_path, replicates=1
    )
    assert result.estimates["estimate"].tolist() == [1]


def test_options_stop_study_only_if_they_suit_no_scenario(tmp_path):
    study = create_built_in_study(
        grid={}, estimators={"last_value": {"hazard": "male"}}, replicates=1
    )
    with pytest.raises(SimstudyError, match=r"estimators\.last_value: There is no column 'male'"):
        run(study, tmp_path)
    levels = {"no": {}, "yes": {"covariates.male": {"distribution": "bernoulli", "p": 0.5}}}
    rows = read_estimates(run(study | {"grid": {"sex": levels}}, tmp_path))
    assert rows.groupby("scenario")["converged"].all().tolist() == [False, True]


def test_worker_has_one_thread(tmp_path, monkeypatch):
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.setenv(variable, "2")
    result = run(
        create_stub_study(estimators={"threads": f"{STUBS}:count_threads"}), tmp_path, replicates=1
    )
    assert result.estimates["estimate"].tolist() == [1]


@pytest.mark.parametrize("fault", [signal.SIGINT, signal.SIGKILL])
def test_stopped_run_resumes(tmp_path, fault):
    study, out = write_stub_study(tmp_path, replicates=100_000, pause=0.01), tmp_path / "out"
    with start_command("run", study, "--out", out, "--jobs", 2) as first:
        try:
            wait_until(lambda: count_stored_rows(out) > 30)
            workers = psutil.Process(first.pid).children(recursive=True)
            if fault == signal.SIGINT:
                with pytest.raises(SimstudyError, match="Another run is using"):
                    run(study, out)
                os.killpg(first.pid, fault)
            else:
                first.kill()
            errors = first.communicate(timeout=60)[1]
        finally:
            first.kill()
    if fault == signal.SIGINT:
        assert first.returncode == 130
        assert f"simstudy run {study} --out {out} --jobs 2" in errors
    assert "Traceback" not in errors and "Warning" not in errors
    wait_until(lambda: all(map(has_ended, workers)))
    assert not read_run(out).complete
    resumed = run(study, out, replicates=20)
    assert resumed.computed < 80
    assert_estimates_equal(resumed, run(study, tmp_path / "unbroken", replicates=20))


def test_full_disk_gives_clear_error_and_corrupts_nothing(tmp_path):
    study, out = write_stub_study(tmp_path, replicates=600), tmp_path / "out"

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    with start_command("run", study, "--out", out, "--jobs", 1, preexec_fn=limit_file_size) as full:
        errors = full.communicate(timeout=120)[1]
    assert full.returncode == 2 and "free some space" in errors and "Traceback" not in errors
    resumed = run(study, out)
    assert 0 < resumed.computed < 2400
    assert_estimates_equal(resumed, run(study, tmp_path / "unbroken"))


def test_run_does_not_report_zero_failures_for_incomplete_fits(tmp_path, capsys):
    def omit_parameter(cohort):
        is_positive = cohort.measurements["y"][0] > 0
        return {"extra.constant": 1} | ({"mean": 0} if is_positive else {})

    study = create_stub_study(estimators={"incomplete": omit_parameter}, parameters=["mean"])
    assert run(study, tmp_path, replicates=20).results.fits["incomplete"].item() > 0
    assert re.fullmatch(r"Made 20 fits in [\d.]+ s\.", capsys.readouterr().err.splitlines()[-1])

"""The runner under abuse and at scale."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest
from runner.studies import (
    assert_estimates_equal,
    count_stored_rows,
    create_built_in_study,
    create_faulty_estimator,
    create_stub_study,
    run,
    start_command,
    start_dask_cluster,
    wait_until,
    write_stub_study,
)

from simstudy.results.run_directory import read_run

STUDY = """
replicates = 2500
scenario.patients = 100
estimators = ["joint", "last_value"]
[grid]
sigma = [3, 6]
"""


def test_twenty_kills_at_random_moments_change_nothing(tmp_path):
    study, out = tmp_path / "study.toml", tmp_path / "out"
    study.write_text(STUDY)
    run(study, tmp_path / "warm", replicates=1)
    start_time = time.monotonic()
    unbroken = run(study, tmp_path / "unbroken", jobs=2)
    duration = time.monotonic() - start_time
    rng, counts = np.random.default_rng(1), [0]
    for kill in range(20):
        mtime = (out / "manifest.json").stat().st_mtime_ns if kill else 0
        with start_command("run", study, "--out", out, "--jobs", 2) as process:
            # Most of a start is imports, so time each kill from the first touch of the folder.
            wait_until(lambda mtime=mtime: _get_manifest_mtime(out) != mtime)
            if kill % 4:
                wait_until(lambda: count_stored_rows(out) > counts[-1] or read_run(out).complete)
            time.sleep(rng.uniform(0, duration / 40))
            (os.killpg if kill % 2 else os.kill)(process.pid, signal.SIGKILL)
            process.communicate()
        assert process.returncode == -signal.SIGKILL
        counts.append(count_stored_rows(out))
    print("rows after each kill:", counts[1:])
    assert counts == sorted(counts) and len(set(counts)) > 10
    assert_estimates_equal(run(study, out), unbroken)
    assert not (out / "earlier").exists()


def _get_manifest_mtime(out):
    return (out / "manifest.json").stat().st_mtime_ns if (out / "manifest.json").exists() else 0


def test_lost_dask_worker_changes_nothing(tmp_path):
    distributed = pytest.importorskip("distributed")
    study, out = create_built_in_study(replicates=600), tmp_path / "dask"
    with start_dask_cluster() as cluster, ThreadPoolExecutor(1) as background:
        with distributed.Client(cluster, set_as_default=False) as client:
            worker_pid = next(iter(client.run(os.getpid).values()))
        running = background.submit(run, study, out, scheduler=cluster.scheduler_address)
        wait_until(lambda: count_stored_rows(out) > 500, 600)
        assert not running.done()
        os.kill(worker_pid, signal.SIGKILL)
        result = running.result(600)
    assert result.estimates["reason"].isin(["worker died"]).sum() == 0
    assert_estimates_equal(result, run(study, tmp_path / "local", jobs=2))


def test_dask_workers_survive_crashed_and_hung_fits(tmp_path):
    distributed = pytest.importorskip("distributed")
    bad = {
        "crashes": create_faulty_estimator("crashes", 2),
        "hangs": create_faulty_estimator("hangs", 4),
    }
    with (
        start_dask_cluster() as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        before = set(client.nthreads())
        result = run(create_stub_study(estimators=bad, time_limit=1), tmp_path, scheduler=client)
        assert set(client.nthreads()) == before
    failed = result.estimates.query("not converged")[["replicate", "reason"]]
    assert failed.to_numpy().tolist() == [[2, "worker died"], [4, "time limit"]]
    assert len(result.estimates) == 12


@pytest.mark.parametrize("scenarios", [1, 100])
def test_million_fits_take_under_gigabyte_process(tmp_path, scenarios):
    study = write_stub_study(
        tmp_path, 500_000 // scenarios, grid=f"mean = {list(range(scenarios))}"
    )
    out, peaks = tmp_path / "out", {}
    with start_command("run", study, "--out", out, "--jobs", 2) as process:
        store = out / "fits.sqlite"
        wait_until(lambda: store.exists() and store.stat().st_size > 20e6, 1800)
        process.kill()
    peaks["resume"], printed = _measure_peak_memory("run", study, "--out", out, "--jobs", 2)
    assert "Resuming" in printed
    peaks["again"], printed = _measure_peak_memory("run", study, "--out", out, "--no-report")
    assert "1,000,000 fits saved, 0 to do" in printed
    peaks["summarize"], _ = _measure_peak_memory("summarize", out)
    print({step: f"{peak / 1e6:.0f} MB" for step, peak in peaks.items()})
    assert max(peaks.values()) < 1e9
    assert len(list(out.rglob("*"))) < 10
    bias = pd.read_csv(out / "summary.csv").query("parameter == 'mean' and measure == 'bias'")
    assert bias["n"].sum() == 1_000_000
    assert (bias["value"].abs() < 5 * bias["mcse"]).all()


def _measure_peak_memory(*arguments):
    """The most memory that the command or any worker held, and what it said."""
    peak = 0
    with start_command(*arguments, stdout=None) as process:
        main = psutil.Process(process.pid)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                peak = max([peak, *(child.memory_info().rss for child in main.children())])
            time.sleep(0.2)
        errors = process.stderr.read()
    assert ended[1] == 0, errors
    return max(peak, ended[2].ru_maxrss * (1 if psutil.MACOS else 1024)), errors

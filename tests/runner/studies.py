"""Small studies, and ways to run and compare them."""

import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pandas as pd

import simstudy
from simstudy.results.run_directory import MANIFEST, read_run

STUBS = Path(__file__).with_name("stub_estimators.py").as_posix()
KEYS = ["scenario", "replicate", "estimator", "parameter"]


def create_built_in_study(**changes):
    return {
        "replicates": 6,
        "scenario": {"patients": 60},
        "grid": {"assoc.value": [0, -0.045], "sigma": [3, 6]},
        "estimators": {"last_value": {}, "mixed": {}},
    } | changes


def create_stub_study(**changes):
    return {
        "replicates": 6,
        "generator": f"{STUBS}:Normal",
        "estimators": {
            "mean": {"use": f"{STUBS}:estimate_mean"},
            "noisy": {"use": f"{STUBS}:estimate_noisy_mean"},
        },
    } | changes


def write_stub_study(directory, replicates, pause=0.0, grid="mean = [0, 1]"):
    path = directory / "stub.toml"
    path.write_text(
        f"replicates = {replicates}\ngenerator = '{STUBS}:Normal'\n[grid]\n{grid}\n"
        f"[estimators.mean]\nuse = '{STUBS}:estimate_mean'\npause = {pause}\n"
        f"[estimators.noisy]\nuse = '{STUBS}:estimate_noisy_mean'\n"
    )
    return path


def create_faulty_estimator(fault, replicate, **options):
    """An estimator's table, for a stub study without a grid."""
    first = (
        simstudy.load_study(create_stub_study())
        .simulate_cohort(replicate=replicate)
        .measurements["y"][0]
    )
    return {"use": f"{STUBS}:inject_fault", "fault": fault, "trigger": float(first), **options}


def run(study, out, **options):
    defaults = {"jobs": None if "scheduler" in options else 1, "summary": False, "report": False}
    return simstudy.run(study, out, **(defaults | options))


def read_estimates(source):
    """Return the sorted estimates without `seconds`."""
    table = (read_run(source) if isinstance(source, Path) else source).estimates
    table = table.astype(dict.fromkeys(table.select_dtypes("category"), object))
    return table.drop(columns="seconds").sort_values(KEYS, ignore_index=True)


def assert_estimates_equal(first, second):
    first, second = (
        s if isinstance(s, pd.DataFrame) else read_estimates(s) for s in (first, second)
    )
    assert len(first)
    pd.testing.assert_frame_equal(
        first.reset_index(drop=True), second.reset_index(drop=True), check_exact=True
    )


def start_command(*arguments, **options):
    """`simstudy` in a process group of its own, as in a terminal."""
    line = [sys.executable, "-m", "simstudy", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # Tests that a shell runs in the background would pass on its order to ignore Ctrl-C.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        line, start_new_session=True, **pipes | {"preexec_fn": restore_sigint} | options
    )


def start_dask_cluster():
    """Two workers on loopback. Without a dashboard the scheduler still wants a port."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


def count_stored_rows(directory):
    return len(read_run(directory).estimates) if (directory / MANIFEST).exists() else 0


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "condition not met within the timeout"
        time.sleep(0.1)


def has_ended(process):
    import psutil

    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

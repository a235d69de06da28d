"""Plug-ins, external commands and `simstudy check`."""

import pickle
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import simstudy
from benchmarks.cohorts import simulate_cohort
from benchmarks.harness import BenchmarkCase, get_temp_directory, measure_seconds, prepare_command
from simstudy.benchmark import check_contract
from simstudy.plugins import load_estimator, run_estimator
from simstudy.study.settings_hash import hash_settings

EXAMPLES = Path(__file__).parents[2] / "examples"
PLUG_IN_SOURCE = """
import simstudy

def return_constants(cohort, rng):
    return {"assoc.value": (-0.045, 0.005), "marker.time": (-3.2, 0.2)}

def count_rows(visits, patients):
    return {"extra.rows": len(visits) + len(patients)}

def fit_weibull(cohort, rng):
    return simstudy.fit(cohort, baseline="weibull")
"""


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    plug_in_path = get_temp_directory() / "plug_in.py"
    plug_in_path.write_text(PLUG_IN_SOURCE)
    estimators: dict[str, object] = {
        "a plug-in that does nothing": f"{plug_in_path}:return_constants",
        "a plug-in that opens both tables": f"{plug_in_path}:count_rows",
        "a command that does nothing": [sys.executable, "-Sc", "print('term,estimate\\na,1')"],
        "examples/landmark.py": EXAMPLES / "landmark.py",
    }
    if shutil.which("Rscript") and patient_count <= 2000:  # coxph's tt() is quadratic in memory
        estimators["examples/two_stage.R"] = EXAMPLES / "two_stage.R"
    cohort, rng = simulate_cohort(patient_count, is_dense), np.random.default_rng(0)
    for name, spec in estimators.items():
        yield BenchmarkCase(
            f"one fit of {name}", partial(run_estimator, load_estimator(spec), cohort, rng)
        )

    if patient_count == 500 and is_dense:  # the other cases do not depend on the cohort size
        yield from _generate_suite_cases(f"{plug_in_path}:fit_weibull")


def _generate_suite_cases(plug_in: str) -> Iterator[BenchmarkCase]:
    yield BenchmarkCase(
        "load and fingerprint a plug-in", lambda: hash_settings(load_estimator(plug_in), "plug-in")
    )
    yield BenchmarkCase(
        "send a plug-in", lambda: pickle.loads(pickle.dumps(load_estimator(plug_in)))
    )
    yield BenchmarkCase("check_contract('joint')", partial(check_contract, "joint"))
    yield BenchmarkCase("simstudy.check('joint')", partial(simstudy.check, "joint"))
    peers = {"cf-quick": partial(measure_seconds, _run_quick_study, is_warm=True)}
    yield BenchmarkCase("simstudy check joint", prepare_command("check", "joint"), peers)
    yield BenchmarkCase(
        "simstudy check, a joint model as a plug-in", prepare_command("check", plug_in)
    )


def _run_quick_study() -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        prepare_command("run", "cf-quick", "--out", output_directory)()

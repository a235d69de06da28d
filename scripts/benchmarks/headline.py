"""The headline ratios, on the cf500 cohort that the tests also use."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

import simstudy
from benchmarks.cohorts import FORMULAS, create_generator
from benchmarks.cox import prepare_last_value_peers
from benchmarks.harness import SEED, BenchmarkCase, prepare_command
from benchmarks.joint import prepare_jm_peer, prepare_mixed_peers
from simstudy.plugins import load_estimator, run_estimator

CF500 = Path(__file__).parents[2] / "tests" / "data" / "cf500"
FILES = CF500 / "visits.csv", CF500 / "patients.csv"


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    tables = [pd.read_csv(path) for path in FILES]
    fit = partial(simstudy.fit, *tables, **FORMULAS)
    jm = {"R JM": prepare_jm_peer(FILES, repeat_count=2)}
    yield BenchmarkCase("joint fit with SEs", lambda: fit(baseline="weibull").summary, jm)
    yield BenchmarkCase("mixed model", partial(fit, estimator="mixed"), prepare_mixed_peers(FILES))
    cohort = fit(estimator="last_value").cohort
    peers = prepare_last_value_peers(cohort, FILES)
    yield BenchmarkCase("last-value Cox", partial(fit, estimator="last_value"), peers)

    estimators = [load_estimator("joint", {"baseline": "weibull"})]
    estimators += [load_estimator(n, {}) for n in ("separate", "last_value", "two_stage", "oracle")]
    generator, replicate_counter = create_generator(patient_count, is_dense), count()

    def run_replicate() -> None:
        rng = np.random.default_rng([SEED, next(replicate_counter)])
        simulated = generator.simulate(rng)
        for estimator in estimators:
            run_estimator(estimator, simulated, rng)

    yield BenchmarkCase("a new cohort and all five estimators", run_replicate, jm)
    formulas = "--marker", FORMULAS["marker"], "--hazard", FORMULAS["hazard"]
    yield BenchmarkCase(
        "simstudy fit", prepare_command("fit", *FILES, *formulas, "--baseline", "weibull"), jm
    )
    yield BenchmarkCase("simstudy --help", prepare_command("--help"))

"""The posterior of a joint model of two markers, beside JMbayes2 at an equal effective sample size.

It uses the `multivariate` reference cohort if SIMSTUDY_REFERENCE is set, and a simulated one
otherwise.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import simstudy
from benchmarks.cohorts import create_generator, create_multivariate_scenario
from benchmarks.harness import SEED, BenchmarkCase, get_temp_directory
from benchmarks.multivariate import REFERENCE_MARKERS, prepare_jmbayes2_peer


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    if reference_root := os.environ.get("SIMSTUDY_REFERENCE"):
        directory = Path(reference_root).resolve() / "multivariate"
        markers, hazard = REFERENCE_MARKERS[:2], "dpen + age"
    else:
        generator = create_generator(patient_count, is_dense, **create_multivariate_scenario(2))
        cohort = generator.simulate(np.random.default_rng([SEED, patient_count]))
        directory = get_temp_directory()
        cohort.visits.to_csv(directory / "visits.csv", index=False)
        cohort.patients.to_csv(directory / "patients.csv", index=False)
        markers, hazard = list(generator.response), "age_c + severe"
    files = directory / "visits.csv", directory / "patients.csv"
    fit = partial(
        simstudy.fit,
        *map(pd.read_csv, files),
        marker=[f"{marker} ~ time" for marker in markers],
        hazard=hazard,
        baseline="weibull",
        estimator="joint_bayes",
        seed=SEED,
    )
    effective_count = fit().model.diagnostics["ess"]
    peer = prepare_jmbayes2_peer(files, markers, hazard, effective_count)
    yield BenchmarkCase(
        f"2 markers, {effective_count:,.0f} effective draws", fit, {"JMbayes2": peer}
    )

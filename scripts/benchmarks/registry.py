"""A registry with 40 visits a patient, and how the time grows from a tenth of it."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import simstudy
from benchmarks.cohorts import FORMULAS, create_generator
from benchmarks.harness import (
    SEED,
    BenchmarkCase,
    get_temp_directory,
    measure_seconds,
    prepare_command,
)


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    small, large = (
        create_generator(size, is_dense, visits={"gap": 0.086}).simulate(
            np.random.default_rng([SEED, size])
        )
        for size in (patient_count // 10, patient_count)
    )
    for baseline in ("weibull", "spline"):
        fit_small, fit_large = (
            partial(simstudy.fit, cohort.visits, cohort.patients, **FORMULAS, baseline=baseline)
            for cohort in (small, large)
        )
        yield BenchmarkCase(
            f"a tenth of it, {baseline}",
            fit_small,
            {"all of it": partial(measure_seconds, fit_large)},
        )
    files = get_temp_directory() / "visits.csv", get_temp_directory() / "patients.csv"
    large.visits.to_csv(files[0], index=False)
    large.patients.to_csv(files[1], index=False)
    formulas = "--marker", FORMULAS["marker"], "--hazard", FORMULAS["hazard"]
    yield BenchmarkCase(
        f"simstudy fit, {len(large.visits):,} visits", prepare_command("fit", *files, *formulas)
    )

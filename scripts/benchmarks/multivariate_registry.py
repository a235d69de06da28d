"""A registry with 40 visits a patient, two markers and a time-varying covariate."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import simstudy
from benchmarks.cohorts import create_generator, create_multivariate_scenario
from benchmarks.harness import (
    SEED,
    BenchmarkCase,
    get_temp_directory,
    measure_seconds,
    prepare_command,
)

MARKERS = ["fev1 ~ time*severe + age_c + modulator", "y2 ~ time"]
HAZARD = "age_c + severe + modulator"
MODULATOR = {"start": {"distribution": "uniform", "low": -2, "high": 5}, "probability": 0.7}


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    scenario = create_multivariate_scenario(2) | {
        "visits": {"gap": 0.086},
        "time_varying": {"modulator": MODULATOR},
        "hazard": {"modulator": -0.5},
    }
    scenario["marker"]["modulator"] = 5
    small, large = (
        create_generator(size, is_dense, **scenario).simulate(np.random.default_rng([SEED, size]))
        for size in (patient_count // 10, patient_count)
    )
    for baseline in ("weibull", "spline"):
        fit_small, fit_large = (
            partial(
                simstudy.fit,
                cohort.visits,
                cohort.patients,
                time_varying=cohort.time_varying,
                marker=MARKERS,
                hazard=HAZARD,
                baseline=baseline,
            )
            for cohort in (small, large)
        )
        yield BenchmarkCase(
            f"{patient_count // 10:,} patients, {baseline}",
            fit_small,
            {f"{patient_count:,} patients": partial(measure_seconds, fit_large, is_warm=True)},
        )

    # The command has its own process, so its peak memory excludes the generator's.
    large.visits.to_csv(get_temp_directory() / "visits.csv", index=False)
    large.patients.to_csv(get_temp_directory() / "patients.csv", index=False)
    large.time_varying.to_csv(get_temp_directory() / "time-varying.csv", index=False)
    command = prepare_command(
        *("fit", "visits.csv", "patients.csv", "--time-varying", "time-varying.csv"),
        *("--marker", MARKERS[0], "--marker", MARKERS[1], "--hazard", HAZARD),
    )
    yield BenchmarkCase(f"simstudy fit, {len(large.visits):,} visits", command)

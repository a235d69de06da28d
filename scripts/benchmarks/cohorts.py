"""The cohorts that benchmark cases share."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import SEED, get_temp_directory
from simstudy.core.cohort import Cohort
from simstudy.simulation.cf import CysticFibrosis

FORMULAS = {"marker": "fev1 ~ time*severe + age_c", "hazard": "age_c + severe"}


def create_generator(patient_count: int, is_dense: bool, **overrides: object) -> CysticFibrosis:
    """The reference design, with quarterly visits when dense and yearly ones when not."""
    visits = {"gap": 0.25 if is_dense else 1.0}
    return CysticFibrosis.parse({"patients": patient_count, "visits": visits, **overrides})


def create_multivariate_scenario(marker_count: int) -> dict[str, Any]:
    """Return overrides that add markers, each correlated with FEV1 and in the hazard."""
    names = [f"y{index}" for index in range(2, marker_count + 1)]
    terms = "intercept", "time"
    return {
        "response": ["fev1", *names],
        "marker": {name: {"intercept": 21, "time": -0.2} for name in names},
        "sd": {name: {"intercept": 2.5, "time": 0.3} for name in names},
        "corr": {f"fev1.{term}.{name}.{term}": 0.3 for name in names for term in terms},
        "sigma": {"fev1": 6} | dict.fromkeys(names, 0.8),
        "centre": {"fev1": 70} | dict.fromkeys(names, 20),
        "assoc": {name: {"value": -0.1} for name in names},
    }


@cache
def simulate_cohort(patient_count: int, is_dense: bool) -> Cohort:
    return create_generator(patient_count, is_dense).simulate(
        np.random.default_rng([SEED, patient_count])
    )


@cache
def write_cohort_files(patient_count: int, is_dense: bool) -> tuple[Path, Path]:
    """The cohort's visits and patients as CSV."""
    paths = [
        get_temp_directory() / f"{table}-{patient_count}-{is_dense}.csv"
        for table in ("visits", "patients")
    ]
    simulate_cohort(patient_count, is_dense).visits.to_csv(paths[0], index=False)
    simulate_cohort(patient_count, is_dense).patients.to_csv(paths[1], index=False)
    return paths[0], paths[1]

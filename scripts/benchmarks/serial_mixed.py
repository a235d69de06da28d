"""The mixed model with serial errors, beside our plain mixed model and nlme."""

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
    prepare_r_peer,
)

MAX_PEER_PATIENT_COUNT = 500
LME_JOB = f"""
    lme({FORMULAS["marker"]}, v, ~ time | id, control = list(opt = "optim"),
        correlation = corExp(form = ~ time | id, nugget = TRUE))
"""


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    generator = create_generator(patient_count, is_dense, sigma=10, errors={"serial": 0.7})
    cohort = generator.simulate(np.random.default_rng([SEED, patient_count]))
    tables = cohort.visits, cohort.patients
    fit = partial(simstudy.fit, *tables, estimator="mixed", marker=FORMULAS["marker"])
    peers = {"our plain mixed model": partial(measure_seconds, fit)}
    if patient_count <= MAX_PEER_PATIENT_COUNT:
        path = get_temp_directory() / "serial.csv"
        cohort.visits.merge(cohort.patients[["id", "severe", "age_c"]]).to_csv(path, index=False)
        setup = f"v <- read.csv({path.as_posix()!r})"
        peers["nlme"] = prepare_r_peer(["nlme"], setup, LME_JOB, repeat_count=1)
    yield BenchmarkCase("mixed model with serial errors", partial(fit, serial="exponential"), peers)

"""mmrm and weighted_gee on a trial with dropout, beside nlme::gls and the joint fit."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import simstudy
from benchmarks.cohorts import create_generator
from benchmarks.harness import (
    SEED,
    BenchmarkCase,
    get_temp_directory,
    measure_seconds,
    prepare_r_peer,
)

GLS_JOB = """
    fit <- gls(fev1 ~ factor(time) * severe, v, correlation = corSymm(form = ~ visit | id),
        weights = varIdent(form = ~ 1 | visit))
"""


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    visit_count = 10 if is_dense else 5
    visits = {"gap": 5 / visit_count, "jitter": 0}
    generator = create_generator(patient_count, is_dense, visits=visits, dropout={"share": 0.3})
    cohort = generator.simulate(np.random.default_rng([SEED, patient_count]))
    path = get_temp_directory() / "trial.csv"
    cohort.visits.merge(cohort.patients[["id", "severe"]]).to_csv(path, index=False)
    setup = f"v <- read.csv({path.as_posix()!r}); v$visit <- as.integer(factor(v$time))"
    peers = {"our joint fit": partial(measure_seconds, partial(simstudy.fit, cohort))}
    fit = partial(simstudy.fit, cohort, marker="fev1 ~ C(time)*severe")

    yield BenchmarkCase(
        f"mmrm, {visit_count} visits",
        partial(fit, estimator="mmrm"),
        peers | {"gls": prepare_r_peer(["nlme"], setup, GLS_JOB, repeat_count=1)},
    )
    for weighting in ("dropout", "dropout, event, visits"):
        yield BenchmarkCase(
            f"weighted_gee, {visit_count} visits, weights for {weighting}",
            partial(fit, estimator="weighted_gee", weighting=weighting),
            peers,
        )

"""The shipped registry with FEV1, BMI, exacerbations, transplant and death."""

from collections.abc import Iterator

import simstudy
from benchmarks.harness import BenchmarkCase

STUDY = "cf-full-registry"


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    cohort = simstudy.simulate(STUDY, patients=patient_count)
    estimator = simstudy.load_study(STUDY).estimators["joint"]
    yield BenchmarkCase(f"{len(cohort.visit_time):,} visits", lambda: estimator.fit(cohort, None))

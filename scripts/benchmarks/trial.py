"""Estimands, and the search for a sample size."""

import tempfile
from collections.abc import Iterator
from functools import partial

import simstudy
from benchmarks.harness import BenchmarkCase


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    if not is_dense:
        return
    study = simstudy.load_study("cf-trial")
    resized = {"scenario": study.source["scenario"] | {"patients": patient_count}}
    fit = simstudy.fit(simstudy.load_study({**study.source, **resized}).simulate_cohort())
    for name, estimand in study.settings.estimands.items():
        job = partial(simstudy.estimate_estimand, fit, estimand)
        yield BenchmarkCase(f"the estimand '{name}' from a joint fit", job)
    if patient_count == 500:  # a search chooses its own sizes
        for name in ("policy", "rmst"):
            job = partial(_search_sample_size, name)
            yield BenchmarkCase(f"a sample size for '{name}' with the joint model", job)


def _search_sample_size(estimand: str) -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        simstudy.estimate_sample_size(
            "cf-trial",
            estimand,
            estimator="joint",
            scenario=2,
            out=output_directory,
            progress=False,
        )

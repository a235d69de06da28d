"""Joint models with a binary marker, recurrent events or another part, with SEs.

The binary marker's cohort is the `multivariate` reference, so it needs SIMSTUDY_REFERENCE.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import simstudy
from benchmarks.cohorts import create_generator
from benchmarks.harness import SEED, BenchmarkCase, measure_seconds, prepare_r_peer
from benchmarks.multivariate import format_r_read_script

RECURRENT_DIRECTORY = Path(__file__).parents[2] / "tests" / "data" / "recurrent"
PARTS = {
    "serial errors": ({"errors": {"serial": 0.7, "range": 1}}, {"serial": "exponential"}),
    "variability": ({"sd": {"log_sigma": 0.44}}, {"variability": True}),
    "Student-t": ({"family": "student_t", "errors": {"df": 4}}, {"family": "student_t"}),
}
R_MIXED_FIT = 'lme({} ~ time, random = ~ time | id, data = v, control = list(opt = "optim"))'


def create_binary_case(directory: Path) -> BenchmarkCase:
    """JMbayes2 is timed in jm() alone, with its three default chains."""
    files = directory / "visits.csv", directory / "patients.csv"
    setup = f"""{format_r_read_script(files)}
        mixed <- list({R_MIXED_FIT.format("log_bili")}, {R_MIXED_FIT.format("albumin")},
            mixed_model(hepatomegaly ~ time, random = ~ 1 | id, data = v, family = binomial()))
        cox <- coxph(Surv(time, event) ~ dpen + age, p)
    """
    job = 'fit <- jm(cox, mixed, time_var = "time", base_hazard = "weibull", cores = 1L)'
    fit = partial(
        simstudy.fit,
        *map(pd.read_csv, files),
        marker=["log_bili ~ time", "albumin ~ time", "hepatomegaly ~ time"],
        family={"hepatomegaly": "binomial"},
        random={"hepatomegaly": "1"},
        hazard="dpen + age",
        baseline="weibull",
    )
    peer = prepare_r_peer(["JMbayes2"], setup, job, repeat_count=1)
    return BenchmarkCase("binary marker, 312 patients", fit, {"JMbayes2": peer})


def create_recurrent_case() -> BenchmarkCase:
    """JMbayes2 takes a row for each interval at risk, in a stratum for each process."""
    files = RECURRENT_DIRECTORY / "visits.csv", RECURRENT_DIRECTORY / "patients.csv"
    events_path = RECURRENT_DIRECTORY / "recurrent_events.csv"
    setup = f"""{format_r_read_script(files)}
        r <- rbind(cbind(read.csv({events_path.as_posix()!r}), event = 1),
            data.frame(id = p$id, time = p$time, event = 0))
        r <- r[order(r$id, r$time), ]
        r$start <- ave(r$time, r$id, FUN = function(x) c(0, head(x, -1)))
        rows <- rbind(cbind(r[r$time > r$start, ], process = "R"),
            data.frame(id = p$id, time = p$time, event = p$event, start = 0, process = "T"))
        rows <- merge(rows, p[c("id", "severe")])
        rows <- rows[order(rows$id, rows$process, rows$start), ]
        rows$process <- factor(rows$process)
        mixed <- {R_MIXED_FIT.format("fev1")}
        cox <- coxph(Surv(start, time, event) ~ severe:strata(process), rows)
    """
    job = """fit <- jm(cox, mixed, time_var = "time", recurrent = "calendar", cores = 1L,
        functional_forms = ~ value(fev1):process)"""
    fit = partial(
        simstudy.fit,
        *map(pd.read_csv, files),
        recurrent_events=pd.read_csv(events_path),
        marker="fev1 ~ time",
        hazard="severe",
        baseline="weibull",
    )
    peer = prepare_r_peer(["JMbayes2"], setup, job, repeat_count=1)
    return BenchmarkCase("recurrent events, 400 patients", fit, {"JMbayes2": peer})


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    if reference_root := os.environ.get("SIMSTUDY_REFERENCE"):
        yield create_binary_case(Path(reference_root).resolve() / "multivariate")
    yield create_recurrent_case()
    for name, (scenario, options) in PARTS.items():
        generator = create_generator(patient_count, is_dense, **scenario)
        cohort = generator.simulate(np.random.default_rng([SEED, patient_count]))
        fit = partial(
            simstudy.fit,
            cohort.visits,
            cohort.patients,
            marker=cohort.model.marker,
            hazard=cohort.model.hazard,
            baseline="weibull",
        )
        peers = {name: partial(measure_seconds, partial(fit, **options))}
        yield BenchmarkCase(f"a plain fit, beside {name}", fit, peers)

"""The Cox estimators, beside R's coxph and lifelines."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
lazy from lifelines import CoxTimeVaryingFitter

import simstudy
from benchmarks.cohorts import FORMULAS, create_generator, simulate_cohort, write_cohort_files
from benchmarks.harness import SEED, BenchmarkCase, PeerTimer, measure_seconds, prepare_r_peer
from benchmarks.joint import MAX_PEER_PATIENT_COUNT, format_r_read_script
from simstudy.estimators.cox import LastValue, Oracle, Separate, TwoStage

INTERVALS = """
    rows <- tmerge(p[c("id", "age_c", "severe")], p, id = id, died = event(time, event))
    rows <- tmerge(rows, v, id = id, fev1 = tdc(time, fev1))
"""
LAST_VALUE = "coxph(Surv(tstart, tstop, died) ~ age_c + severe + fev1{}, rows)"
TWO_STAGE = """
    lines <- coef(lmer(fev1 ~ time*severe + age_c + (time | id), v))$id
    p$level <- lines[["(Intercept)"]] + lines$severe * p$severe + lines$age_c * p$age_c
    p$slope <- lines$time + lines[["time:severe"]] * p$severe
    coxph(Surv(time, event) ~ age_c + severe + tt(id), p,
          tt = function(id, t, ...) p$level[id] + p$slope[id] * t)
"""


def prepare_lifelines_peer(cohort: simstudy.Cohort) -> PeerTimer:
    def time_peer() -> float:
        rows = cohort.visits.merge(cohort.patients.rename(columns={"time": "end"}), on="id")
        rows["stop"] = rows.groupby("id")["time"].shift(-1).fillna(rows["end"])
        rows["event"] &= rows["stop"] == rows["end"]
        rows = rows.query("time < stop").drop(columns="end")
        return measure_seconds(
            lambda: CoxTimeVaryingFitter().fit(rows, "event", "time", id_col="id")
        )

    return time_peer


def prepare_coxph_peer(files: tuple[Path, Path], setup: str, job: str) -> PeerTimer:
    return prepare_r_peer(
        ["survival", *["lme4"] * ("lmer" in job)], format_r_read_script(*files) + setup, job, 9
    )


def prepare_last_value_peers(
    cohort: simstudy.Cohort, files: tuple[Path, Path]
) -> dict[str, PeerTimer]:
    peers = {
        "coxph": prepare_coxph_peer(files, INTERVALS, LAST_VALUE.format("")),
        "tmerge and coxph": prepare_coxph_peer(files, "", INTERVALS + LAST_VALUE.format("")),
    }
    return peers | (
        {"lifelines": prepare_lifelines_peer(cohort)}
        if len(cohort) <= MAX_PEER_PATIENT_COUNT
        else {}
    )


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    cohort, files = (
        simulate_cohort(patient_count, is_dense),
        write_cohort_files(patient_count, is_dense),
    )
    fit_tables = partial(simstudy.fit, cohort.visits, cohort.patients, **FORMULAS)
    peers, is_small = (
        prepare_last_value_peers(cohort, files),
        patient_count <= MAX_PEER_PATIENT_COUNT,
    )
    yield BenchmarkCase("last_value", partial(LastValue().fit, cohort), peers)
    yield BenchmarkCase(
        "last_value from DataFrames", partial(fit_tables, estimator="last_value"), peers
    )
    clustered = {"coxph": prepare_coxph_peer(files, INTERVALS, LAST_VALUE.format(" + cluster(id)"))}
    yield BenchmarkCase(
        "last_value, sandwich SEs", partial(LastValue(robust=True).fit, cohort), clustered
    )
    yield BenchmarkCase("separate", partial(Separate().fit, cohort))
    two_stage_peers = (
        {"lme4 and coxph": prepare_coxph_peer(files, "", TWO_STAGE)} if is_small else {}
    )
    yield BenchmarkCase("two_stage", partial(TwoStage().fit, cohort), two_stage_peers)
    yield BenchmarkCase(
        "two_stage, carried forward", partial(TwoStage(carry_forward=True).fit, cohort)
    )
    spline_estimator = TwoStage(marker="fev1 ~ ns(time, 3) + severe + age_c")
    yield BenchmarkCase("two_stage, spline trajectory", partial(spline_estimator.fit, cohort))
    joint_fit = partial(fit_tables, baseline="weibull")
    joint_peer = {"the joint fit": lambda: measure_seconds(joint_fit)}
    for name in ("cox", "landmark", "regression_calibration", "multiple_imputation"):
        yield BenchmarkCase(name, partial(fit_tables, estimator=name), joint_peer)
    yield BenchmarkCase("oracle", partial(Oracle().fit, cohort))
    variants = {
        "change-point": {"marker": {"pmax(time - 2, 0)": -4}},
        "delayed entry": {"entry": {"distribution": "uniform", "low": 0, "high": 3}},
    }
    for name, overrides in variants.items():
        variant_cohort = create_generator(patient_count, is_dense, **overrides).simulate(
            np.random.default_rng(SEED)
        )
        yield BenchmarkCase(f"oracle, {name}", partial(Oracle().fit, variant_cohort))

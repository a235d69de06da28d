"""Joint models of several markers, from DataFrames and with SEs.

Two and three markers use the `multivariate` reference cohort if SIMSTUDY_REFERENCE is set,
and a simulated cohort otherwise. Each marker has a random intercept and slope.
"""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import simstudy
from benchmarks.cohorts import create_generator, create_multivariate_scenario
from benchmarks.harness import SEED, BenchmarkCase, PeerTimer, get_temp_directory, prepare_r_peer

REFERENCE_MARKERS = ["log_bili", "albumin", "log_prothrombin"]


def format_r_read_script(files: tuple[Path, Path]) -> str:
    return f"v <- read.csv({files[0].as_posix()!r}); p <- read.csv({files[1].as_posix()!r})"


def prepare_vajointsurv_peer(
    files: tuple[Path, Path], markers: Sequence[str], hazard: str
) -> PeerTimer:
    """Time VAJointSurv's set-up, initial values, optimisation and Hessian.

    Its association excludes the markers' fixed effects, so the log baseline hazard needs a term
    linear in time beside the Weibull's. It also estimates correlations between the markers' errors.
    """
    marker_terms = ", ".join(
        f"""marker_term({marker} ~ 1, id, v, time_fixef = poly_term(time, raw = TRUE),
            time_rng = poly_term(time, raw = TRUE, intercept = TRUE))"""
        for marker in markers
    )
    job = f"""
        model <- joint_ms_ptr(list({marker_terms}), surv_term(Surv(time, event) ~ {hazard}, id, p,
            time_fixef = stacked_term(
                poly_term(time, raw = TRUE, use_log = TRUE), poly_term(time, raw = TRUE))))
        fit <- joint_ms_opt(model, joint_ms_start_val(model))
        se <- sqrt(diag(solve(as.matrix(joint_ms_hess(model, fit$par)$hessian))))
    """
    return prepare_r_peer(["VAJointSurv"], format_r_read_script(files), job, repeat_count=1)


def prepare_jmbayes2_peer(
    files: tuple[Path, Path], markers: Sequence[str], hazard: str, effective_count: float = 0
) -> PeerTimer:
    """Time jm() alone, with its three default chains, excluding the fits that initialise it.

    With `effective_count`, scale the time to that many effective draws of its best association.
    """
    mixed_fits = ", ".join(
        f'lme({marker} ~ time, random = ~ time | id, data = v, control = list(opt = "optim"))'
        for marker in markers
    )
    setup = f"""{format_r_read_script(files)}
        mixed <- list({mixed_fits})
        cox <- coxph(Surv(time, event) ~ {hazard}, p)
    """
    job = 'fit <- jm(cox, mixed, time_var = "time", base_hazard = "weibull", cores = 1L)'
    if effective_count:
        job += f"""
            elapsed <- Sys.time() - start
            scale <- {effective_count} / max(coda::effectiveSize(fit$mcmc$alphas))
            start <- Sys.time() - elapsed * scale
        """
    return prepare_r_peer(["JMbayes2"], setup, job, repeat_count=1)


def create_case(
    source: str, files: tuple[Path, Path], markers: Sequence[str], hazard: str, has_peers: bool
) -> BenchmarkCase:
    visits, patients = map(pd.read_csv, files)
    formulas = [f"{marker} ~ time" for marker in markers]
    fit = partial(
        simstudy.fit, visits, patients, marker=formulas, hazard=hazard, baseline="weibull"
    )
    peers = {
        "VAJointSurv": prepare_vajointsurv_peer(files, markers, hazard),
        "JMbayes2": prepare_jmbayes2_peer(files, markers, hazard),
    }
    return BenchmarkCase(
        f"{len(markers)} markers, {source} cohort of {len(patients):,}",
        lambda: fit().summary,
        peers if has_peers else {},
    )


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    generator = create_generator(patient_count, is_dense, **create_multivariate_scenario(6))
    cohort = generator.simulate(np.random.default_rng([SEED, patient_count]))
    files = get_temp_directory() / "visits.csv", get_temp_directory() / "patients.csv"
    cohort.visits.to_csv(files[0], index=False)
    cohort.patients.to_csv(files[1], index=False)
    create_simulated_case = partial(create_case, "simulated", files, hazard="age_c + severe")

    for marker_count in (2, 3):
        if reference_root := os.environ.get("SIMSTUDY_REFERENCE"):
            directory = Path(reference_root).resolve() / "multivariate"
            reference_files = directory / "visits.csv", directory / "patients.csv"
            markers = REFERENCE_MARKERS[:marker_count]
            yield create_case("reference", reference_files, markers, "dpen + age", has_peers=True)
        else:
            yield create_simulated_case(generator.response[:marker_count], has_peers=True)
    yield create_simulated_case(generator.response, has_peers=False)

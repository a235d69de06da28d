"""Every variant of the joint model, and the mixed model, from DataFrames and with SEs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
lazy from statsmodels.formula.api import mixedlm

import simstudy
from benchmarks.cohorts import FORMULAS, create_generator, simulate_cohort, write_cohort_files
from benchmarks.harness import (
    SEED,
    BenchmarkCase,
    PeerTimer,
    get_temp_directory,
    measure_seconds,
    prepare_r_peer,
)

MAX_PEER_PATIENT_COUNT = 5_000
SLOPE = "derivForm = list(fixed = ~ severe, indFixed = c(2, 5), random = ~ 1, indRandom = 2)"
AREA = """derivForm = list(
    fixed = ~ 0 + time + I(time^2/2) + I(time*severe) + I(time*age_c) + I(severe*time^2/2),
    indFixed = 1:5, random = ~ 0 + time + I(time^2/2), indRandom = 1:2)"""
SPLINE_MARKER = "fev1 ~ ns(time, 2) + severe + age_c"
WEIBULL = {"baseline": "weibull"}


def format_r_read_script(visits: Path, patients: Path) -> str:
    return f"""
        p <- read.csv({patients.as_posix()!r})
        v <- merge(read.csv({visits.as_posix()!r}), p[c("id", "age_c", "severe")])
        v <- v[order(v$id, v$time), ]
    """


def prepare_jm_peer(
    files: tuple[Path, Path],
    arguments: str = "",
    method: str = "weibull",
    marker: str = FORMULAS["marker"],
    random: str = "time",
    cox: str = f"coxph(Surv(time, event) ~ {FORMULAS['hazard']}, p, x = TRUE)",
    repeat_count: int = 1,
) -> PeerTimer:
    """Time jointModel() alone, excluding the two fits that initialise it."""
    setup = f"""{format_r_read_script(*files)}
        mixed <- lme({marker}, random = ~ {random} | id, data = v, control = list(opt = "optim"))
        cox <- {cox}
    """
    extra = f", {arguments}" if arguments else ""
    job = f'jointModel(mixed, cox, timeVar = "time", method = "{method}-PH-aGH"{extra})'
    return prepare_r_peer(["JM"], setup, job, repeat_count)


def prepare_mixed_peers(files: tuple[Path, Path]) -> dict[str, PeerTimer]:
    def time_statsmodels() -> float:
        data = pd.read_csv(files[0]).merge(pd.read_csv(files[1]).drop(columns="time"))
        return measure_seconds(
            lambda: mixedlm(FORMULAS["marker"], data, "~time", groups=data["id"]).fit()
        )

    lmer = f"lmer({FORMULAS['marker']} + (time | id), v)"
    return {
        "lme4": prepare_r_peer(["lme4"], format_r_read_script(*files), lmer, 9),
        "statsmodels": time_statsmodels,
    }


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    data, files = (
        simulate_cohort(patient_count, is_dense),
        write_cohort_files(patient_count, is_dense),
    )
    jm = partial(prepare_jm_peer, files)

    def create_case(
        name: str, peer: PeerTimer | None = None, data=data, **options: object
    ) -> BenchmarkCase:
        run = partial(simstudy.fit, data.visits, data.patients, **FORMULAS | options)
        # On a large cohort each R JM variant takes minutes, so only one is timed.
        has_peer = peer and patient_count <= (MAX_PEER_PATIENT_COUNT if name == "Weibull" else 500)
        return BenchmarkCase(name, run, {"R JM": peer} if has_peer else {})

    def simulate_variant(**overrides: object) -> simstudy.Cohort:
        return create_generator(patient_count, is_dense, **overrides).simulate(
            np.random.default_rng([SEED, patient_count])
        )

    mixed = create_case("mixed model", estimator="mixed")
    yield BenchmarkCase(
        mixed.name,
        mixed.run,
        prepare_mixed_peers(files) if patient_count <= MAX_PEER_PATIENT_COUNT else {},
    )
    yield create_case("Weibull", jm(), **WEIBULL)
    yield create_case("exponential", jm("scaleWB = 1"), baseline="exponential")
    yield create_case("Gompertz", baseline="gompertz")
    yield create_case("piecewise, 6 knots", jm(method="piecewise"), baseline="piecewise", knots=6)
    yield create_case("spline (default)", jm(method="spline"))
    slope_peer = jm(f'parameterization = "both", {SLOPE}')
    yield create_case("value and slope", slope_peer, association="value,slope", **WEIBULL)
    yield create_case(
        "area", jm(f'parameterization = "slope", {AREA}'), association="area", centre=70, **WEIBULL
    )
    yield create_case("lagged", jm("lag = 0.5"), association="lagged", lag=0.5, **WEIBULL)
    yield create_case("shared effects", association="shared", **WEIBULL)
    interacting = jm("interFact = list(value = ~ severe, data = p)")
    yield create_case("value by covariate", interacting, association="value*severe", **WEIBULL)
    yield create_case("one random effect", jm(random="1"), random="1", **WEIBULL)
    yield create_case(
        "spline trajectory", jm(marker=SPLINE_MARKER), marker=SPLINE_MARKER, **WEIBULL
    )
    three_effects = {"marker": SPLINE_MARKER, "random": "ns(time, 2)"}
    yield create_case("three random effects", jm(**three_effects), **three_effects, **WEIBULL)
    yield create_case("four random effects", marker=SPLINE_MARKER, random="ns(time, 3)", **WEIBULL)
    stratified_cox = "coxph(Surv(time, event) ~ age_c + strata(severe), p, x = TRUE)"
    yield create_case(
        "strata", jm(method="spline", cox=stratified_cox), hazard="age_c", strata="severe"
    )

    competing_cohort = simulate_variant(causes=["transplant", "death"])
    competing_files = (
        get_temp_directory() / "split-visits.csv",
        get_temp_directory() / "split-patients.csv",
    )
    competing_cohort.visits.to_csv(competing_files[0], index=False)
    competing_cohort.patients.to_csv(competing_files[1], index=False)
    competing_cox = """coxph(Surv(time, status2) ~ (age_c + severe) * strata + strata(strata),
        long <- crLong(p, "cause", "censored"), x = TRUE)"""
    arguments = "CompRisk = TRUE, interFact = list(value = ~ strata, data = long)"
    peer = prepare_jm_peer(competing_files, arguments, "spline", cox=competing_cox)
    yield create_case("competing causes", peer, competing_cohort, competing=True, cause="cause")

    truncated_cohort = simulate_variant(entry={"distribution": "uniform", "low": 0, "high": 3})
    yield create_case("delayed entry", None, truncated_cohort, entry="entry", **WEIBULL)
    dropout_cohort = simulate_variant(dropout={"depends_on": "latent", "share": 0.3})
    yield create_case(
        "dropout", None, dropout_cohort, dropout=True, dropout_time="dropout_time", **WEIBULL
    )
    poisson_cohort = simulate_variant(visits={"timing": "random", "gap": 0.25 if is_dense else 1.0})
    yield create_case("visit intensity", None, poisson_cohort, visit_process=True, **WEIBULL)
    yield create_case("sandwich SEs", robust=True, **WEIBULL)
    yield create_case("profile interval", profile="assoc.value", **WEIBULL)

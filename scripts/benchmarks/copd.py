"""The COPD equations, their generator, and choosing and validating a model."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness import (
    SEED,
    BenchmarkCase,
    get_temp_directory,
    prepare_command,
    prepare_r_peer,
)
from simstudy.copd import predict_copd, sample_size
from simstudy.estimators.mixed import Mixed
from simstudy.prediction.mixed import predict_mixed
from simstudy.prediction.validation import select_model, validate
from simstudy.simulation.lhs import LungHealthStudy

EXAMPLE_PATIENT = {
    "age": 55,
    "sex": "male",
    "weight": 75,
    "height": 1.7,
    "fev1": 2.75,
    "smoking": "continuous",
}
CANDIDATES = [
    "fev1 ~ time",
    "fev1 ~ time + age + male + height + smoking",
    "fev1 ~ time*(age + male + height + smoking) + I(time^2)",
]


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    times = tuple(np.arange(1, 21) / 4) if is_dense else None
    generator = LungHealthStudy(patients=patient_count, visits=times)
    rng = np.random.default_rng([SEED, patient_count])
    cohort = generator.simulate(rng)
    visits = cohort.visits
    covariates = cohort.patients.drop(columns=["time", "event", "dropout", "dropout_time"])
    # The equations refuse a volume that no patient has, and a normal tail can give one.
    plausible = visits.assign(fev1=visits["fev1"].clip(lower=0.2))
    at_baseline = covariates.assign(fev1=plausible["fev1"][visits["time"] == 0].to_numpy())
    baseline_path, long_path = (
        get_temp_directory() / f"copd-{name}-{patient_count}-{is_dense}.csv"
        for name in ("people", "long")
    )
    at_baseline.to_csv(baseline_path, index=False)
    visits.merge(covariates).to_csv(long_path, index=False)
    fit = Mixed().fit(cohort)

    yield BenchmarkCase("simulate a COPD cohort", lambda: generator.simulate(rng))
    yield BenchmarkCase(
        "predict_copd, one patient", lambda: predict_copd(None, compare=True, **EXAMPLE_PATIENT)
    )
    yield BenchmarkCase("predict_copd, from baseline", lambda: predict_copd(at_baseline))
    yield BenchmarkCase(
        "predict_copd, every visit", lambda: predict_copd(covariates, measurements=plausible)
    )
    options = [
        argument for name, value in EXAMPLE_PATIENT.items() for argument in (f"--{name}", value)
    ]
    yield BenchmarkCase("simstudy copd, one patient", prepare_command("copd", *options))
    yield BenchmarkCase(
        "simstudy copd, a file",
        prepare_command("copd", baseline_path, "--out", "years.csv", "--overwrite"),
    )
    yield BenchmarkCase(
        "predict_mixed", lambda: predict_mixed(fit, visits, covariates, times=range(1, 12))
    )
    lme4 = prepare_r_peer(
        ["lme4"],
        f'data <- read.csv("{long_path.as_posix()}")',
        f"""for (f in c({", ".join(map(repr, CANDIDATES))}))
            AIC(lmer(as.formula(paste(f, "+ (time | id)")), data, REML = FALSE))""",
    )
    yield BenchmarkCase(
        "select_model, 3 candidates",
        lambda: select_model(visits, covariates, candidates=CANDIDATES),
        {"lme4": lme4},
    )
    yield BenchmarkCase("validate, published", lambda: validate("full", cohort).measures)
    yield BenchmarkCase("validate, fitted", lambda: validate(fit, visits, covariates).measures)
    yield BenchmarkCase(
        "sample_size", lambda: sample_size(0.015, generator.get_option("visits"), dropout=0.05)
    )

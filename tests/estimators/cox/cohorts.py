"""Cohorts with several markers and a time-varying covariate."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from estimators.cox.by_definition import simulate_cohort

from simstudy.core.cohort import Cohort
from simstudy.core.model import Model
from simstudy.core.step_function import StepFunction

TMERGE_DIRECTORY = Path(__file__).parent / "tmerge"
MARKERS = ("fev1 ~ time + modulator", "bmi ~ time")


def simulate_registry(seed, n=150, **design):
    """Add BMI, missing cells, sites and a modulator that begins at `start` and raises FEV1."""
    cohort, rng = simulate_cohort(seed, n, **design), np.random.default_rng(seed + 1)
    start = rng.integers(1, 12, n) / 2 if design.get("tied") else rng.uniform(0.1, 6, n)
    level, slope, untreated = rng.normal(21, 3, n), rng.normal(0, 0.6, n), cohort.truth.latent

    def evaluate_latent(patient, time, marker="fev1"):
        if marker == "bmi":
            return level[patient] + slope[patient] * time
        return untreated(patient, time) + 8.0 * (time >= start[patient])

    patient, time = cohort.visit_patient, cohort.visit_time
    fev1 = cohort.measurements["fev1"] + 8.0 * (time >= start[patient])
    bmi = evaluate_latent(patient, time, "bmi") + rng.normal(0, 1, len(time))
    missing = rng.choice(3, len(time), p=[0.5, 0.2, 0.3])
    missing[patient % 20 == 0] = 2
    fev1[missing == 1], bmi[missing == 2] = np.nan, np.nan
    path = StepFunction(
        np.arange(n).repeat(2), np.c_[0 * start, start].ravel(), np.tile([0.0, 1], n)
    )
    cohort.truth.latent = evaluate_latent
    return replace(
        cohort,
        covariates={**cohort.covariates, "start": start, "site": rng.integers(0, 9, n)},
        measurements={"fev1": fev1, "bmi": bmi},
        covariate_paths={"modulator": path},
        model=Model(MARKERS, "age + severe + modulator"),
    )


def read_tmerge_cohort():
    """Read the synthetic cohort that R's stored fits are of."""
    patients, visits, changes = (
        pd.read_csv(TMERGE_DIRECTORY / f"{name}.csv") for name in ("patients", "visits", "changes")
    )
    path = changes.id - 1, changes.time, changes.infected * 1.0
    return Cohort(
        patients.id.to_numpy(),
        patients.time.to_numpy(),
        patients.status.to_numpy(),
        {name: patients[name].to_numpy(float) for name in ("severe", "sex", "site", "start")},
        visits.id.to_numpy() - 1,
        visits.time.to_numpy(),
        {name: visits[name].to_numpy() for name in ("fev1", "bmi")},
        causes=("transplant", "death"),
        entry=patients.entry.to_numpy(),
        covariate_paths={"infected": StepFunction(*(column.to_numpy() for column in path))},
        model=Model(
            ("fev1 ~ time + infected", "bmi ~ time + infected"),
            "infected + severe + I(time > start) + severe:time",
        ),
    )

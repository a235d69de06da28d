"""A cohort with two markers and a time-varying covariate, drawn without `simstudy.simulation`."""

from functools import cache

import numpy as np

import simstudy
from simstudy import Cohort, Model
from simstudy.core.step_function import StepFunction

FORMULAS = ("fev1 ~ time + modulator", "bmi ~ time")


def simulate_cohort(seed=0, size=300, value=(-0.04, -0.4), slope=0.0):
    """Draw events from a hazard that is integrated on a grid with a step of 0.01."""
    rng = np.random.default_rng(seed)
    sds = np.array([15, 2, 1.5, 0.2])
    effects = rng.multivariate_normal(np.zeros(4), 0.4 + 0.6 * np.eye(4), size) * sds
    severe, start = rng.integers(2, size=size).astype(float), rng.uniform(0.5, 9, size)

    def compute_markers(index, time):
        u = effects[index]
        fev1 = 75 + u[..., 0] + (u[..., 1] - 2) * time + 8 * (time >= start[index])
        return fev1, 20 + u[..., 2] + u[..., 3] * time

    index, grid = np.arange(size)[:, None], np.arange(0.005, 8, 0.01)
    fev1, bmi = compute_markers(index, grid)
    log_hazard = value[0] * (fev1 - 75) + value[1] * (bmi - 20) + slope * effects[index, 1]
    log_hazard += -2.6 + 0.5 * severe[index] - 1.2 * (grid > start[index])
    cumulative = np.cumsum(0.01 * np.exp(log_hazard), axis=1)
    step_count = (cumulative < rng.exponential(size=(size, 1))).sum(axis=1)
    time = np.minimum(0.01 * (step_count + rng.random(size)), 8)
    visit_patient, visit_index = np.nonzero(np.arange(8) < time[:, None])
    visit_time = visit_index.astype(float)
    fev1, bmi = compute_markers(visit_patient, visit_time)
    fev1, bmi = rng.normal(fev1, 5), rng.normal(bmi, 0.6)
    bmi[(rng.random(len(bmi)) < 0.3) | (visit_patient % 25 == 0)] = np.nan
    changes = np.column_stack([np.zeros(size), start]).ravel()
    modulator = StepFunction(np.arange(size).repeat(2), changes, np.tile([0.0, 1.0], size))
    return Cohort(
        np.arange(size),
        time,
        (time < 8).astype(np.int64),
        {"severe": severe, "start": start, "site": np.arange(size) % 6.0},
        visit_patient,
        visit_time,
        {"fev1": fev1, "bmi": bmi},
        model=Model(FORMULAS, "severe + modulator"),
        covariate_paths={"modulator": modulator},
    )


COHORT = simulate_cohort()


@cache
def fit_markers(**options):
    return simstudy.fit(COHORT, **{"baseline": "weibull"} | options)

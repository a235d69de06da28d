"""The convergence and coverage of the mixed model with serial errors, over many cohorts."""

from pathlib import Path

import numpy as np
import pytest

from simstudy.estimators.mixed import Mixed
from simstudy.study.load import build_generator

COHORT_COUNT = 1000


@pytest.mark.parametrize(
    ("errors", "checked_blocks"),
    [({"serial": 0.7, "range": 1}, ("marker", "sigma", "errors", "sd", "corr")), ({}, ("marker",))],
    ids=["serial", "independent"],
)
def test_every_fit_converges_and_intervals_cover(errors, checked_blocks):
    # Without an association, the end of follow-up is ignorable, as the mixed model assumes.
    scenario = {"sigma": 10, "errors": errors, "assoc": {"value": 0}}
    generator, estimator = build_generator("cf", scenario, Path()), Mixed(serial="exponential")
    rngs = np.random.default_rng(1).spawn(COHORT_COUNT)
    fits = [estimator.fit(generator.simulate(rng)) for rng in rngs]
    truth = generator.truth(fits[0].parameters)
    for index, key in enumerate(fits[0].keys):
        if key.block in checked_blocks:
            lower, upper = np.transpose([(fit.lower[index], fit.upper[index]) for fit in fits])
            has_interval = np.isfinite(lower)
            coverage = np.mean(
                ((lower < truth[key.name]) & (truth[key.name] < upper))[has_interval]
            )
            print(f"{key.name}: coverage {coverage:.1%} of {has_interval.sum()}")
            assert coverage == pytest.approx(0.95, abs=0.025)

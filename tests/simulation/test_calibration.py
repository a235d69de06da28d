"""Calibrated rates, compared with simulated proportions and a closed form."""

import numpy as np
import pytest

from simstudy import InputError, simulate
from simstudy.simulation.cf import CysticFibrosis


@pytest.mark.parametrize(
    "keys",
    [
        {"events": 0.3, "dropout": {"share": 0.2}},
        {"events": 0.02, "dropout": {"share": 0.6, "depends_on": "observed", "strength": -0.15}},
        {"events": 0.8, "dropout": {"share": 0.3, "strength": -0.1, "ends": "spirometry"}},
        {"events": 0.3, "censoring": {"share": 0.4, "strength": -0.1}, "baseline": {"shape": 0.4}},
        {
            "causes": ["transplant", "death"],
            "events": {"transplant": 0.11, "death": 0.18},
            "assoc": {"transplant": {"value": -0.18}},
            "entry": {"distribution": "uniform", "low": 0, "high": 8},
            "recruitment": 3,
        },
    ],
)
def test_calibrate_rates_matches_target_proportions(keys):
    cohort = simulate(patients=100_000, visits={"gap": 1}, **keys)
    expected = keys["events"]
    if isinstance(expected, dict):
        assert np.bincount(cohort.status)[1:] / 1e5 == pytest.approx([0.11, 0.18], abs=0.007)
    else:
        assert cohort.status.mean() == pytest.approx(expected, abs=0.007, rel=0)
    if "dropout" in keys:
        assert cohort.dropout.mean() == pytest.approx(keys["dropout"]["share"], abs=0.007)
    if "censoring" in keys:
        assert ((cohort.status == 0) & (cohort.time < 5)).mean() == pytest.approx(0.4, abs=0.007)


def test_calibrate_rates_matches_closed_form():
    constant_hazard = {
        "assoc": {"value": 0},
        "hazard": {"age_c": 0, "severe": 0},
        "censoring": {"rate": 0},
    }
    generator = CysticFibrosis(events=0.3, **constant_hazard)
    intercept = generator.truth(["baseline.intercept"])["baseline.intercept"]
    assert intercept == pytest.approx(np.log(-np.log(0.7) / 5), abs=2e-4)
    assert generator.compute_proportions() == pytest.approx(
        {"events": 0.3, "censoring": 0}, abs=1e-4
    )


def test_calibrate_rates_rejects_unattainable_proportions():
    with pytest.raises(InputError, match="No rates give 70% event, 50% dropout"):
        simulate(events=0.7, dropout={"share": 0.5})

"""Recurrent events, compared with hazards that are written out and integrated by SciPy."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

from simstudy import CysticFibrosis, InputError, LungHealthStudy, simulate
from simstudy.cli.simulate import execute_command
from simstudy.core.fitted_parameters import FittedParameters

NO_EVENTS = {"baseline.rate": 0, "censoring.rate": 0}
RECURRENT = {
    "baseline.recurrent": {"rate": 0.6, "shape": 0.7},
    "hazard.recurrent.severe": 0.4,
    "assoc.recurrent.value": -0.02,
    "sd.frailty": 0.6,
    "assoc.frailty": 0.5,
}


class UnitExponentialRng(np.random.Generator):
    """Every exponential draw is 1, so each event occurs at a known cumulative hazard."""

    def standard_exponential(self, size):
        return np.ones(size)


def compute_reference_hazard(time, origin, cohort, index):
    age, severe, start = (cohort.covariates[name][index] for name in ("age_c", "severe", "start"))
    intercept, slope, frailty = cohort.truth.random_effects[index]
    fev1 = 82 - 0.6 * age - 8 * severe + intercept + (-3.2 - 1.1 * severe + slope) * time
    fev1 -= 3 * max(time - 2, 0)
    is_treated = time > cohort.entry[index] + start
    log_ratio = 0.4 * severe - 0.5 * is_treated - 0.02 * (fev1 - 70) + frailty
    return 0.6 * 0.7 * (time - origin) ** -0.3 * math.exp(log_ratio)


@pytest.mark.parametrize("time_scale", ["calendar", "gap"])
def test_recurrent_event_times_invert_cumulative_hazard(time_scale):
    keys = RECURRENT | {
        "recurrent": {"time_scale": time_scale, "duration": 0.2},
        "entry": {"distribution": "uniform", "low": 0, "high": 2},
        "covariates.start": {"distribution": "uniform", "low": 0, "high": 4},
        "time_varying.modulator.start": "start",
        "hazard.recurrent.modulator": -0.5,
        "marker.pmax(time - 2, 0)": -3,
    }
    generator = simulate(patients=40, **keys).truth.generator
    cohort = generator.simulate(UnitExponentialRng(np.random.PCG64(1)))
    events = cohort.recurrences
    assert len(events) > 15
    assert events.end == pytest.approx(events.time + 0.2)
    for index in range(len(cohort)):
        is_own = events.patient_index == index
        starts = [cohort.entry[index], *events.end[is_own]]
        ends = [*events.time[is_own], cohort.time[index]]
        jumps = [2, cohort.entry[index] + cohort.covariates["start"][index]]
        totals = [
            integrate.quad(
                compute_reference_hazard,
                start,
                max(start, end),
                (start if time_scale == "gap" else 0, cohort, index),
                points=[time for time in jumps if start < time < end],
            )[0]
            for start, end in zip(starts, ends, strict=True)
        ]
        assert totals[:-1] == pytest.approx([1] * is_own.sum(), abs=1e-6)
        assert totals[-1] < 1


def test_counts_are_poisson_given_a_normal_frailty():
    cohort = simulate(patients=5000, recurrent={"rate": 2}, **NO_EVENTS)
    frailty = cohort.truth.random_effects[:, -1]
    counts = np.bincount(cohort.recurrences.patient_index, minlength=5000)
    expected = 2 * 5 * np.exp(frailty)
    residuals = (counts - expected) / np.sqrt(expected)
    assert stats.kstest(frailty / 0.8, "norm").pvalue > 0.001
    assert residuals.mean() == pytest.approx(0, abs=0.05)
    assert residuals.var() == pytest.approx(1, abs=0.07)


def test_terminal_hazards_share_the_frailty():
    keys = RECURRENT | {"causes": ["transplant", "death"], "assoc.death.frailty": 1.2}
    truth = simulate(patients=20, **keys).truth
    patient, frailty = np.arange(20), truth.random_effects[:, -1]
    ratio = truth.hazard(patient, 1.0, "death") / truth.hazard(patient, 1.0, "transplant")
    assert np.log(ratio) == pytest.approx((1.2 - 0.5) * frailty)


def test_false_removes_an_effect_with_its_keys():
    cohort = simulate(patients=20, **RECURRENT, recurrent={"frailty": False})
    assert cohort.truth.random_effects.shape == (20, 2)
    assert simulate(patients=20, **RECURRENT, recurrent=False).recurrences is None


def test_truths_follow_the_fitted_frailty_and_time_scale():
    generator = simulate(patients=5, **RECURRENT).truth.generator
    coefficients = {
        "hazard.age_c": 0.035,
        "hazard.severe": 0.55,
        "assoc.value": -0.045,
        "hazard.recurrent.severe": 0.4,
        "assoc.recurrent.value": -0.02,
    }
    frailty = {"sd.frailty": 0.6, "assoc.frailty": 0.5}
    terminal = {"baseline.intercept": math.log(0.08)}
    baseline = {"baseline.recurrent.intercept": math.log(0.42), "baseline.recurrent.log_time": -0.3}
    expected = coefficients | frailty | terminal | baseline
    assert generator.truth(list(expected)) == pytest.approx(expected)
    assert generator.truth([*coefficients, *terminal, *baseline]) == pytest.approx(coefficients)

    class GapTimeEstimator:
        class recurrent:
            time_scale = "gap"

    actual = generator.truth(FittedParameters(expected, GapTimeEstimator))
    assert actual == pytest.approx(coefficients | frailty | terminal)


def test_lhs_exacerbations_have_the_published_rate_and_variance():
    keys = {"patients": 10_000, "visits": [1], "dropout": {"rate": 0}, "recurrent": {"strength": 0}}
    cohort = LungHealthStudy.parse(keys).simulate(np.random.default_rng(1))
    assert len(cohort.recurrences) / 10_000 == pytest.approx(1.42, abs=0.06)
    assert cohort.truth.random_effects[:, -1].var() == pytest.approx(0.686, abs=0.03)
    truths = LungHealthStudy(recurrent=True).truth(["assoc.recurrent.value"])
    litres_per_100_points = 2.75 / 0.785
    assert truths["assoc.recurrent.value"] * litres_per_100_points == pytest.approx(-0.558)


def test_simulate_command_writes_recurrent_events(tmp_path, capsys):
    execute_command(out=tmp_path, patients=20, settings=["recurrent=true"])
    expected = simulate(patients=20, recurrent=True).recurrent_events
    path = tmp_path / "recurrent_events.csv"
    assert pd.read_csv(path).to_numpy() == pytest.approx(expected.to_numpy())
    assert "--recurrent-events" in capsys.readouterr().out
    execute_command(out=tmp_path, patients=20, overwrite=True)
    assert not path.exists()


def test_description_states_recurrent_hazard():
    text = " ".join(simulate(patients=5, **RECURRENT).truth.generator.describe())
    assert "0.42 t^-0.3 exp(0.4 severe - 0.02 (m(t) - 70) + 1 frailty)" in text
    assert "The frailty is normal with SD 0.6" in text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sd": {"frailty": 1}}, "Set recurrent = true"),
        ({"recurrent": True, "sd": {"frailty": -1}}, "not negative"),
        ({"assoc": {"recurrent.frailty": 2}}, "always 1"),
        ({"recurrent": {"timescale": "gap"}}, "time_scale"),
        ({"recurrent": True, "causes": ["recurrent", "death"]}, "has this name"),
        ({"recurrent": {"duration": -1}}, "non-negative"),
        ({"recurrent": {"rate": 1e6}, "patients": 1}, "Lower baseline.recurrent.rate"),
    ],
)
def test_invalid_recurrent_keys_are_rejected(keys, message):
    with pytest.raises(InputError, match=message):
        CysticFibrosis.parse(keys).simulate(np.random.default_rng(1))

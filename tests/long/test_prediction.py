"""Over many fitted cohorts, new patients' risks are calibrated and their intervals cover."""

import numpy as np
import pandas as pd
import pytest
from variants import PART_VARIANTS, build_variant_study

import simstudy
from simstudy.simulation.cf import CysticFibrosis

REPLICATE_COUNT, NOW, HORIZON = 200, 2.0, 2.0


def score_replicate(generator, rng):
    fit = simstudy.fit(generator.simulate(rng), baseline="weibull")
    test_cohort = generator.model_copy(update={"patients": 200}).simulate(rng)
    options = {"now": NOW, "horizons": HORIZON, "draws": 256, "seed": int(rng.integers(2**31))}
    risk = simstudy.predict_risk(fit, test_cohort, **options)
    marker = simstudy.predict_marker(fit, test_cohort, **options)
    is_at_risk = test_cohort.time[risk["id"] - 1] > NOW
    risk, marker = risk[is_at_risk], marker[is_at_risk]
    patient_index = risk["id"].to_numpy() - 1
    true_risk, latent = (
        test_cohort.truth.risk(patient_index, NOW, HORIZON),
        test_cohort.truth.latent(patient_index, NOW + HORIZON),
    )
    measured = latent + rng.normal(0, generator.sigma, len(patient_index))
    return {
        "predicted minus true risk": np.mean(risk["risk"] - true_risk),
        "risk": np.mean((risk["lower"] < true_risk) & (true_risk < risk["upper"])),
        "latent": np.mean((marker["latent_lower"] < latent) & (latent < marker["latent_upper"])),
        "measurement": np.mean((marker["lower"] < measured) & (measured < marker["upper"])),
    }


@pytest.mark.parametrize("association", [-0.045, -0.09])
def test_calibration_and_coverage(association):
    generator = CysticFibrosis.parse({"assoc": {"value": association}})
    rngs = np.random.default_rng(1).spawn(REPLICATE_COUNT)
    results = pd.DataFrame([score_replicate(generator, rng) for rng in rngs]).agg(["mean", "sem"]).T
    print(f"\nassoc.value = {association}\n{results.round(4)}")
    assert (abs(results["mean"] - [0, 0.95, 0.95, 0.95]) < 3 * results["sem"]).all()


def score_part_replicate(variant, replicate):
    study, (_, options) = build_variant_study(variant), PART_VARIANTS[variant]
    fit = simstudy.fit(simstudy.simulate(study, replicate=replicate), baseline="weibull", **options)
    cohort = simstudy.simulate(study, replicate=1000 + replicate, patients=100)
    arguments = {"now": NOW, "horizons": HORIZON, "draws": 128, "seed": replicate}
    risk = simstudy.predict_risk(fit, cohort, **arguments)
    patient_index = risk["id"].to_numpy() - 1
    is_at_risk = cohort.time[patient_index] > NOW
    true_risk = cohort.truth.risk(patient_index, NOW, HORIZON)
    scores = {
        "predicted minus true risk": risk["risk"] - true_risk,
        "coverage - 0.95": (risk["lower"] < true_risk) * (true_risk < risk["upper"]) - 0.95,
    }
    if (events := cohort.recurrences) is not None:
        predicted = simstudy.predict_recurrent_events(fit, cohort, **arguments)
        is_ahead = (events.time > NOW) & (events.time <= NOW + HORIZON)
        counts = np.bincount(events.patient_index, is_ahead, len(cohort))[patient_index]
        scores["predicted minus observed count"] = predicted["expected_count"] - counts
        scores["predicted minus observed, any"] = predicted["probability"] - (counts > 0)
    return pd.DataFrame(scores)[is_at_risk].mean()


@pytest.mark.parametrize("variant", PART_VARIANTS)
def test_calibration_and_coverage_of_each_model_part(variant, monkeypatch):
    scenario, options = PART_VARIANTS[variant]
    # Without censoring, every count up to the horizon is observed.
    monkeypatch.setitem(PART_VARIANTS, variant, (scenario | {"censoring.rate": 0}, options))
    scores = pd.DataFrame([score_part_replicate(variant, index) for index in range(1, 41)])
    results = scores.agg(["mean", "sem"]).T
    print(f"\n{variant}\n{results.round(4)}")
    assert (results["mean"].abs() < 3.5 * results["sem"]).all()  # 24 comparisons in all

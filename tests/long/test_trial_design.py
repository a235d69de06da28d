"""Estimands against the generator's truths, and sample sizes against the closed form."""

import pytest

import simstudy

VISITS = [0, 0.5, 1, 1.5, 2, 2.5, 3]


@pytest.mark.parametrize(("slope", "dropout", "power"), [(0.02, 0.05, 0.8), (0.015, 0.15, 0.9)])
def test_simulated_sample_size_matches_closed_form(tmp_path, slope, dropout, power):
    scenario = dict.fromkeys(["sustained", "intermittent", "ipratropium", "missed"], 0)
    scenario |= {
        "patients": 300,
        "visits": VISITS,
        "dropout.rate": dropout,
        "treatment.slope": slope,
    }
    study = {"generator": "lhs", "scenario": scenario, "estimators": ["mixed"]}
    actual = simstudy.estimate_sample_size(
        study, "marker.time:treated", power=power, replicates=10_000, out=tmp_path
    )
    expected = simstudy.sample_size(slope, VISITS, power=power, dropout=dropout).total
    print(f"{actual}\nClosed form: {expected}")
    assert abs(actual.patients - expected) < 0.75 * (actual.upper - actual.lower)  # 3 SEs
    assert actual.type_1_error == pytest.approx(0.05, abs=3 * actual.type_1_error_mcse)


def test_joint_model_is_calibrated_for_every_estimand(tmp_path):
    tables = {
        "policy": {"type": "mean_difference"},
        "while_alive": {"type": "mean_difference", "strategy": "while_alive"},
        "hazard_ratio": {"type": "marginal_hazard_ratio"},
        "death_hazard_ratio": {"type": "marginal_hazard_ratio", "cause": "death"},
        "risk": {"type": "risk_difference"},
        "death_risk": {"type": "risk_difference", "cause": "death"},
        "rmst": {"type": "rmst_difference"},
    }
    study = {
        "replicates": 500,
        "scenario": {
            "causes": ["transplant", "death"],
            "covariates.treated": {"distribution": "bernoulli", "p": 0.5},
            "marker.time:treated": 1.5,
            "hazard.treated": -0.5,
        },
        "estimands": {name: table | {"time": 4} for name, table in tables.items()},
        "estimators": {"joint": {"competing": True, "baseline": "weibull"}},
    }
    summary = simstudy.run(study, tmp_path, report=False).summary
    summary = summary[summary["parameter"].str.startswith("estimand.")]
    value, mcse = (
        summary.pivot(index="parameter", columns="measure", values=x) for x in ("value", "mcse")
    )
    print(value[["truth", "bias", "se_error_percent", "coverage", "failures"]].to_string())
    assert len(value) == len(tables)
    for measure, expected in {"bias": 0, "se_error_percent": 0, "coverage": 0.95}.items():
        assert ((value[measure] - expected).abs() < 3.3 * mcse[measure]).all(), measure

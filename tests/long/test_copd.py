"""The three COPD studies in full."""

import numpy as np
import pytest

import simstudy
from simstudy.copd import sample_size


def run_and_summarize(name, directory):
    """Return values and Monte Carlo SEs by scenario, estimator, parameter and measure."""
    run = simstudy.run(name, out=directory / name, report=False, progress=False)
    assert run.estimates["converged"].all()
    return run.summary.set_index(["scenario", "estimator", "parameter", "measure"]).sort_index()


def test_refit_recovers_published_equation(tmp_path):
    rows = run_and_summarize("copd-recovery", tmp_path).loc["losses=at_random", "mixed"]
    bias, coverage = (rows.xs(measure, level="measure") for measure in ("bias", "coverage"))
    assert len(bias) == 27
    assert (bias["value"].abs() < 3.5 * bias["mcse"]).all()  # 1% for all 27 together
    assert coverage["value"].between(0.94, 0.96).all()


def test_predictions_are_calibrated_and_match_published_accuracy(tmp_path):
    means = run_and_summarize("copd-validation", tmp_path)["value"].xs("mean", level="measure")
    coverage = means.xs("interval_coverage", level="parameter").unstack("estimator")
    # FEV1 alone is excluded: it ignores age, so it is misspecified for the older cohorts by design.
    assert coverage[["published", "chosen_by_aic"]].stack().between(0.94, 0.96).all()
    actual = means.loc["like=lhs", "published"]
    published = {
        "rmse": 0.24,
        "variance_explained": 0.88,
        "c_statistic": 0.90,
        "c_statistic.1y": 0.92,
        "c_statistic.11y": 0.85,
    }
    assert actual[list(published)].to_dict() == pytest.approx(published, abs=0.02)
    assert means.loc["like=lhs", "chosen_by_aic", "chosen.published"] > 0.99


def test_sample_size_matches_simulated_power(tmp_path):
    rows, study = run_and_summarize("copd-trial", tmp_path), simstudy.load_study("copd-trial")
    for scenario in study.scenarios:
        trial = scenario.generator
        planned = sample_size(
            trial.compute_treatment_effect(),
            [0, *trial.visits],
            per_arm=trial.patients // 2,
            dropout=trial.dropout.rate,
        )
        simulated = rows.loc[scenario.name, "adjusted", "marker.time:treated"]
        mcse = np.sqrt(planned.power * (1 - planned.power) / study.settings.replicates)
        assert simulated["value"]["power"] == pytest.approx(planned.power, abs=3 * mcse), (
            scenario.name
        )
        assert simulated["value"]["model_se"] == pytest.approx(planned.se, rel=0.02), scenario.name

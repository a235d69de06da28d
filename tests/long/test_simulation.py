"""The joint model, on data from the generators. `pytest -s` prints the tables of the docs.

Results are kept in outputs/, so that only what has changed is computed again.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from variants import PART_VARIANTS, VARIANTS, build_variant_study

import simstudy

OUTPUTS = Path(__file__).parents[2] / "outputs"
RECHECK_COUNT = 5000
BOTHWELL = {  # bias, mean SE, empirical SD and coverage, from 500 replicates
    ("joint", "assoc.value"): (0.0081, 0.1014, 0.0977, 0.970),
    ("joint", "marker.time"): (0.0021, 0.0288, 0.0298, 0.944),
    ("two_stage", "assoc.value"): (-0.0091, 0.1072, 0.1013, 0.958),
    ("mixed", "marker.time"): (-0.0279, 0.0278, 0.0285, 0.826),
}


def run_study(study, output_directory):
    return simstudy.run(
        study, OUTPUTS / output_directory, jobs=1, report=False, progress=False
    ).estimates


def summarise_estimates(rows):
    """Compute performance measures independently of simstudy, for each parameter with a truth."""
    fit_count = rows["replicate"].nunique()
    rows = rows[rows["converged"] & rows["truth"].notna()]
    rows = rows.assign(
        error=rows["estimate"] - rows["truth"],
        covers=(rows["lower"] <= rows["truth"]) & (rows["truth"] <= rows["upper"]),
    )
    table = rows.groupby("parameter", observed=True, sort=False).agg(
        truth=("truth", "first"),
        n=("error", "size"),
        bias=("error", "mean"),
        sd=("error", "std"),
        se=("se", "mean"),
        sd_of_se=("se", "std"),
        coverage=("covers", "mean"),
    )
    return table.assign(failed=fit_count - table["n"])


def find_coverage_misses(table, parameters):
    rows = table.loc[parameters]
    outside = (rows["coverage"] - 0.95).abs() > 3 * np.sqrt(0.95 * 0.05 / rows["n"])
    return [f"coverage of {name} {value:.3f}" for name, value in rows["coverage"][outside].items()]


def confirm_misses(find_misses, table, study, scenario, output_directory):
    """Repeat a miss with more replicates, because some of many comparisons miss by chance."""
    if misses := find_misses(table):
        joint = {"joint": study.estimators["joint"]}
        extended = replace(study, scenarios=[scenario], estimators=joint)
        table = summarise_estimates(
            run_study(extended.with_settings(replicates=RECHECK_COUNT), output_directory)
        )
        print(f"\n{scenario.name}: {misses}. With {RECHECK_COUNT} replicates:\n{table.to_string()}")
    return find_misses(table)


def test_core_study_meets_bias_and_coverage_criteria():
    def find_misses(table):
        alpha = table.loc["assoc.value"]
        tolerance = 0.02 * abs(alpha["truth"]) + 3 * alpha["sd"] / np.sqrt(alpha["n"])
        misses = find_coverage_misses(table, ["assoc.value", "marker.time"])
        misses += [f"bias {alpha['bias']:.5f}"] * int(abs(alpha["bias"]) > tolerance)
        converged = alpha["n"] / (alpha["n"] + alpha["failed"])
        return misses + [f"{alpha['failed']:.0f} failures"] * int(converged < 0.999)

    study = simstudy.load_study("cf-core")
    estimates = run_study(study, "cf-core")
    joint, misses = estimates[estimates["estimator"] == "joint"], {}
    for number, scenario in enumerate(study.scenarios, 1):
        table = summarise_estimates(joint[joint["scenario"] == scenario.name])
        print(f"\n{scenario.name}\n{table.loc[['assoc.value', 'marker.time']].to_string()}")
        if scenario.factors["dropout"] != "latent":
            output_directory = f"validation/cf-core-{number}"
            misses[scenario.name] = confirm_misses(
                find_misses, table, study, scenario, output_directory
            )
    assert len(misses) == 24
    assert not any(misses.values()), misses


@cache
def run_variant(variant):
    study = simstudy.load_study(build_variant_study(variant, replicates=1000))
    output_directory = "validation/" + variant.replace(",", "").replace(" ", "-")
    estimates = run_study(study, output_directory)
    tables = {
        name: summarise_estimates(estimates[estimates["estimator"] == name])
        for name in study.estimators
    }
    return study, output_directory, tables


@pytest.mark.parametrize("variant", VARIANTS)
def test_joint_fit_converges_for_each_variant(variant):
    assert run_variant(variant)[2]["joint"]["failed"].max() <= 1


@pytest.mark.parametrize("variant", VARIANTS)
def test_intervals_have_nominal_coverage(variant):
    study, output_directory, tables = run_variant(variant)
    print(f"\n{variant}\n{pd.concat(tables).to_string()}")
    table = tables["joint"]
    checked = [name for name in table.index if name.startswith(("assoc.", "marker.", "hazard."))]
    assert any(name.startswith("assoc.") for name in checked)
    scenario = study.scenarios[0]
    assert not confirm_misses(
        lambda t: find_coverage_misses(t, checked), table, study, scenario, output_directory + "-2"
    )
    if variant.startswith("dropout"):
        assert find_coverage_misses(tables["plain"], ["marker.time"]), (
            "the dropout must be informative"
        )
    if variant == "cluster SEs":
        assert find_coverage_misses(tables["plain"], ["marker.urban"]), "the clusters must matter"


@pytest.mark.parametrize("variant", PART_VARIANTS)
def test_part_converges_and_has_nominal_coverage(variant):
    table = run_variant(variant)[2]["joint"]
    print(f"\n{variant}\n{table.to_string()}")
    assert table["failed"].max() <= 5
    # Every parameter is checked, at a family-wise level of 1%.
    max_distance = stats.norm.isf(0.005 / len(table)) * np.sqrt(0.95 * 0.05 / table["n"])
    assert table[(table["coverage"] - 0.95).abs() > max_distance].empty


@pytest.mark.parametrize("variant", ["binomial", "binomial beside FEV1"])
def test_variance_of_binary_marker_is_unbiased(variant):
    """Approximate EM underestimates it by 15% (Murray 2024)."""
    table = run_variant(variant)[2]["joint"]
    row = table.loc["sd.intercept" if variant == "binomial" else "sd.infection.intercept"]
    mean_variance = (row["truth"] + row["bias"]) ** 2 + row["sd"] ** 2
    print(f"\n{variant}: relative bias of the variance {mean_variance / row['truth'] ** 2 - 1:.4f}")
    assert mean_variance == pytest.approx(row["truth"] ** 2, rel=0.03)


def test_serial_errors_remove_bias_of_association():
    study = simstudy.load_study("cf-misspecified")
    study = replace(
        study,
        scenarios=[study.get_scenario("wrong=serial_errors")],
        estimators={name: study.estimators[name] for name in ("joint", "joint_serial")},
    )
    estimates = run_study(study.with_settings(replicates=1000), "validation/serial-bias")
    relative_bias = {}
    for name in study.estimators:
        row = summarise_estimates(estimates[estimates["estimator"] == name]).loc["assoc.value"]
        print(f"\n{name}\n{row.to_string()}")
        relative_bias[name] = row["bias"] / row["truth"]
    assert relative_bias["joint"] < -0.1
    assert abs(relative_bias["joint_serial"]) < 0.03


def test_results_match_bothwell_study():
    estimates, max_distance = run_study("bothwell-2021", "bothwell-2021"), 0
    for (estimator, parameter), expected in BOTHWELL.items():
        row = summarise_estimates(estimates[estimates["estimator"] == estimator]).loc[parameter]
        actual = row[["bias", "se", "sd", "coverage"]].to_numpy(float)
        variances = [row["sd"] ** 2, row["sd_of_se"] ** 2, row["sd"] ** 2 / 2]
        variances.append(row["coverage"] * (1 - row["coverage"]))
        distance = (actual - expected) / np.sqrt(np.array(variances) * (1 / 500 + 1 / row["n"]))
        print(
            f"\n{estimator} {parameter}: {actual.round(4)}, in Monte Carlo SEs {distance.round(1)}"
        )
        max_distance = max(max_distance, np.abs(distance).max())
    assert max_distance <= 3

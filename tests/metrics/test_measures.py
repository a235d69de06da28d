import math

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

from simstudy import InputError, summarize
from simstudy.metrics import performance
from simstudy.metrics.measures import MEASURES
from simstudy.report.results import read_results

RSIMSUM = {
    "thetamean": "mean",
    "thetamedian": "median",
    "se2mean": "mean_variance",
    "se2median": "median_variance",
    "bias": "bias",
    "rbias": "relative_bias",
    "empse": "empirical_se",
    "mse": "mse",
    "relprec": "relative_precision_percent",
    "modelse": "model_se",
    "relerror": "se_error_percent",
    "cover": "coverage",
    "becover": "bias_eliminated_coverage",
    "power": "power",
}


def simulate_estimates(replicates=60, biases=(("good", 0.0), ("biased", 0.1)), truth=0.5):
    """Return estimates of correlated normal estimators with an SE of about 0.1."""
    rng, tables = np.random.default_rng(1), []
    shared = rng.normal(size=replicates)
    for name, bias in biases:
        table = pd.DataFrame({"replicate": np.arange(1, replicates + 1), "estimator": name})
        table["estimate"] = truth + bias + 0.08 * shared + 0.06 * rng.normal(size=replicates)
        tables.append(table.assign(se=0.1 * np.exp(0.1 * rng.normal(size=replicates)), truth=truth))
    return pd.concat(tables, ignore_index=True)


def summarize_by_measure(table, **options):
    return summarize(table, **options).set_index(["estimator", "measure"]).sort_index()


@pytest.mark.parametrize(("name", "reference_name"), [("misim", "CC"), ("relhaz", "Cox")])
def test_measures_match_rsimsum(name, reference_name):
    data_directory = reference.get_directory("performance")
    expected = pd.read_csv(data_directory / f"{name}-expected.csv").rename(
        columns={"n": "scenario.n"}
    )
    actual = summarize(data_directory / f"{name}.csv", reference=reference_name)
    key = [column for column in expected if column not in ("stat", "est", "mcse")]
    counts = expected[expected.stat == "nsim"].merge(actual, on=key)
    assert (counts.est == counts.n).all()
    expected = expected[
        (expected.stat != "nsim")
        & ((expected.stat != "relprec") | (expected.estimator != reference_name))
    ]
    expected = expected.assign(measure=expected.stat.map(RSIMSUM))
    merged = expected.merge(actual, on=[*key, "measure"], suffixes=("_expected", ""))
    assert len(merged) == len(expected) > 40
    np.testing.assert_allclose(merged.value, merged.est, rtol=0, atol=1e-8)
    with_mcse = merged.dropna(subset="mcse_expected")
    np.testing.assert_allclose(with_mcse.mcse, with_mcse.mcse_expected, rtol=0, atol=1e-8)


def test_measures_match_hand_calculation():
    table = pd.DataFrame(
        {
            "replicate": [1, 2, 3, 4] * 2,
            "estimator": ["a"] * 4 + ["b"] * 4,
            "estimate": [2, 2, 2, 4, 1, 2, 3, 6],
            "se": 1.0,
            "truth": 2.0,
            "seconds": [1, 1, 1, 1, 1, 2, 3, 6],
        }
    )
    expected = {
        "bias": 1,
        "relative_bias": 0.5,
        "median_bias": 0.5,
        "empirical_se": math.sqrt(14 / 3),
        "rmse": math.sqrt(18 / 4),
        "coverage": 0.75,
        "bias_eliminated_coverage": 0.5,
        "power": 0.75,
        "interval_width": 2 * 1.959963984540054,
        "hr_truth": math.exp(-1),
        "hr_mean": np.exp([-0.5, -1, -1.5, -3]).mean(),
        "hr_relative_bias": np.exp([0.5, 0, -0.5, -2]).mean() - 1,
        "hr_log_rmse": math.sqrt(18 / 4) / 2,
        "hr_coverage": 0.75,
        "mean_difference": 0.5,
        "mse_difference": 3.5,
        "rmse_difference": math.sqrt(18 / 4) - 1,
        "coverage_difference": 0,
        "power_difference": -0.25,
        "relative_precision_percent": 100 * (3 / 14 - 1),
        "seconds": 3,
        "failures": 0,
    }
    actual = summarize_by_measure(table, contrast=-0.5).loc["b", "value"]
    assert actual[list(expected)].to_dict() == pytest.approx(expected)


def test_monte_carlo_ses_match_bootstrap():
    """Each resample is a scenario. With 1,000, a bootstrap SE has a relative SE of 2.2%."""
    n, resample_count, rng = 500, 1000, np.random.default_rng(2)
    table = simulate_estimates(replicates=n, biases=(("a", 0.05), ("b", -0.2)))
    table["seconds"] = rng.gamma(4, 0.01, len(table))
    table["converged"] = rng.random(len(table)) > 0.1
    resampled_rows = rng.integers(n, size=(resample_count, 1, n)) + np.array([0, n])[:, None]
    resampled = table.iloc[resampled_rows.ravel()].assign(
        replicate=np.tile(np.arange(n), 2 * resample_count),
        scenario=np.repeat(np.arange(resample_count), 2 * n),
    )
    bootstrap_sd = (
        summarize(resampled, contrast=3).groupby(["estimator", "measure"])["value"].std()["b"]
    )
    reported = summarize(table, contrast=3).set_index(["estimator", "measure"])["mcse"]["b"]
    assert set(reported.index) == set(MEASURES)
    # rsimsum's formulas for these assume normal estimates, or treat the mean as known.
    normal_theory_measures = ["empirical_se", "se_error_percent", "relative_precision_percent"]
    reported = reported.drop([*normal_theory_measures, "bias_eliminated_coverage"])
    assert reported.to_dict() == pytest.approx(
        bootstrap_sd[reported.index].to_dict(), rel=0.1, abs=1e-12
    )


def test_relative_precision_mcse_allows_for_unequal_successes():
    rng, study_count, n = np.random.default_rng(3), 1500, 200
    shared = rng.normal(size=(study_count, 1, n))
    table = pd.DataFrame(
        {
            "scenario": np.repeat(np.arange(study_count), 2 * n),
            "estimator": np.tile(np.repeat(["a", "b"], n), study_count),
            "replicate": np.tile(np.arange(n), 2 * study_count),
            "estimate": (shared + 0.3 * rng.normal(size=(study_count, 2, n))).ravel(),
            "converged": rng.random(study_count * 2 * n) > 0.25,
        }
    ).assign(se=1.0, truth=0.0)
    gain = summarize(table, only=["relative_precision_percent"])
    assert gain.mcse.mean() == pytest.approx(gain.value.std(), rel=0.06)


def test_zero_truth_has_no_relative_bias():
    summary = summarize(pd.concat([simulate_estimates(truth=0), simulate_estimates(truth=0.5)]))
    assert set(summary[summary.measure == "relative_bias"].truth) == {0.5}
    assert set(summary[summary.measure == "bias"].truth) == {0, 0.5}
    assert np.isfinite(summary[["value", "mcse"]]).all(axis=None)


def test_missing_se_counts_for_bias_but_not_coverage():
    table = simulate_estimates()
    table.loc[:9, "se"] = np.nan
    actual, unbiased_rows = (
        summarize_by_measure(table).loc["good"],
        table[table.estimator == "good"],
    )
    assert actual.n[["bias", "rmse", "coverage", "model_se", "power"]].tolist() == [
        60,
        60,
        50,
        50,
        50,
    ]
    assert actual.value["bias"] == pytest.approx(unbiased_rows.estimate.mean() - 0.5)
    assert (
        actual.value["coverage"]
        == ((unbiased_rows.estimate - 0.5).abs() < 1.959964 * unbiased_rows.se).sum() / 50
    )
    assert actual.value["failures"] == 0


def test_reported_limits_override_se():
    table = simulate_estimates().assign(lower=-np.inf, upper=0.4)
    table.loc[table.estimator == "good", ["lower", "upper"]] = np.nan
    actual = summarize_by_measure(table).value
    assert actual["biased", "coverage"] == actual["biased", "power"] == 0
    assert (
        actual["good", "coverage"]
        == summarize_by_measure(simulate_estimates()).value["good", "coverage"]
    )


def test_missing_truth_omits_accuracy_measures():
    measures = set(summarize(simulate_estimates().assign(truth=np.nan)).measure)
    assert {"mean", "empirical_se", "power", "mean_difference"} <= measures
    assert not measures & {"truth", "bias", "rmse", "coverage", "rmse_difference"}


def test_varying_truth_does_not_inflate_empirical_se():
    table = simulate_estimates()
    shift = np.random.default_rng(4).normal(size=61)[table.replicate]
    shifted = summarize_by_measure(
        table.assign(truth=table.truth + shift, estimate=table.estimate + shift)
    )
    names = ["bias", "empirical_se", "se_error_percent", "coverage", "bias_eliminated_coverage"]
    pd.testing.assert_frame_equal(
        shifted.loc["biased"].loc[names], summarize_by_measure(table).loc["biased"].loc[names]
    )


def test_failures_are_counted_by_reason_and_not_scored():
    table = simulate_estimates().assign(converged=True, reason="")
    table.loc[:2, ["estimate", "converged", "reason"]] = 1e9, False, "no events"
    table.loc[3, "estimate"] = np.nan
    table.loc[4, "converged"] = False
    results = read_results(table)
    assert results.failures[["reason", "failed", "fits", "replicate"]].values.tolist() == [
        ["did not converge", 1, 60, 5],
        ["no estimate", 1, 60, 4],
        ["no events", 3, 60, 1],
    ]
    actual = results.summary.set_index(["estimator", "measure"])
    assert actual.value["good", "mean"] == pytest.approx(table.estimate[5:60].mean())
    assert actual.value["good", "failure_rate"] == 5 / 60
    assert actual.value["biased", "failures"] == 0


def test_estimator_without_successes_is_listed_under_every_parameter():
    successful = pd.concat([simulate_estimates().assign(parameter=name) for name in "xy"])
    failed = pd.DataFrame({"replicate": range(60), "estimator": "broken", "converged": False})
    summary = summarize(pd.concat([successful.assign(converged=True), failed]))
    rates = summary.query("estimator == 'broken' and measure == 'failure_rate'")
    assert rates[["parameter", "value", "n"]].values.tolist() == [["x", 1, 60], ["y", 1, 60]]


def test_missing_estimate_fails_only_its_parameter():
    table = pd.concat(
        [simulate_estimates().assign(parameter=name) for name in "xy"], ignore_index=True
    )
    table.loc[0, "estimate"] = np.nan
    results = read_results(table)
    assert results.get_measure_rows("failures", "x").value.tolist() == [1, 0]
    assert results.get_measure_rows("failures", "y").value.tolist() == [0, 0]
    assert results.fits.failed.sum() == 0


def test_common_replicates_match_manual_filtering():
    table = simulate_estimates()
    table.loc[[0, 1, 65], "estimate"] = np.nan
    common, expected = (
        summarize_by_measure(table, common=True),
        summarize_by_measure(table[~table.replicate.isin([1, 2, 6])]),
    )
    assert common.value["good", "failures"] == 2
    assert summarize_by_measure(table).n["good", "bias"] == 58
    fit_level = ["failures", "failure_rate"]
    pd.testing.assert_frame_equal(
        common.drop(fit_level, level=1), expected.drop(fit_level, level=1)
    )


def test_outliers_are_flagged_and_included():
    table = simulate_estimates()
    table.loc[6, "estimate"], table.loc[70, "se"] = 600.0, 1e4
    results = read_results(table)
    flagged = results.outliers[["estimator", "replicate"]]
    assert flagged.values.tolist() == [["good", 7], ["biased", 11]]
    assert results.get_measure_rows("mean").value.iloc[0] == pytest.approx(
        table.estimate[:60].mean()
    )


def test_constant_estimates_give_zero_sd_and_finite_measures():
    actual = summarize_by_measure(simulate_estimates().assign(estimate=0.1, se=0.3)).loc["biased"]
    assert actual.value["empirical_se"] == actual.value["outliers"] == 0
    assert "se_error_percent" not in actual.index
    assert np.isfinite(actual[["value", "mcse"]]).all(axis=None)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([60, 200, 60_000]))
def test_unbalanced_shuffled_tables_match_pandas(seed, block_row_count):
    rng = np.random.default_rng(seed)
    table = pd.MultiIndex.from_product(
        [list("pqr"), list("ab"), list("xy"), range(40)],
        names=["scenario", "estimator", "parameter", "replicate"],
    ).to_frame(index=False)
    table = table.assign(estimate=rng.normal(1e6, 1, len(table)), se=1.0, truth=1e6)
    table = table[table.replicate < table.scenario.map({"p": 40, "q": 9, "r": 21})]
    table = table.sample(frac=0.8, random_state=rng)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(performance, "_BLOCK_ROW_COUNT", block_row_count)
        actual = summarize(table, reference="a")
    actual = actual.set_index(["measure", "scenario", "estimator", "parameter"]).sort_index()
    cells = table.groupby(["scenario", "estimator", "parameter"]).estimate
    np.testing.assert_allclose(actual.value["empirical_se"], cells.std(), rtol=1e-8)
    np.testing.assert_allclose(actual.value["median"], cells.median(), rtol=1e-14)
    np.testing.assert_array_equal(actual.n["bias"], cells.count())
    wide = table.pivot(index=["scenario", "parameter", "replicate"], columns="estimator").estimate
    paired = (wide.b - wide.a).groupby(["scenario", "parameter"]).mean().dropna()
    np.testing.assert_allclose(actual.value["mean_difference"], paired, atol=1e-9)


def test_custom_measures_accept_vector_tuple_and_scalar():
    custom_measures = {
        "per_replicate": lambda rows: rows.estimate - rows.truth,
        "with_mcse": lambda rows: (rows.replicate.max(), 0.25),
        "scalar": lambda rows: rows.estimate.mean() - 0.5,
    }
    actual = summarize_by_measure(simulate_estimates(), measures=custom_measures).loc[
        "biased", ["value", "mcse", "n"]
    ]
    assert actual.loc["per_replicate"].tolist() == pytest.approx(actual.loc["bias"].tolist())
    assert actual.loc["with_mcse"].tolist() == [60, 0.25, 60]
    assert actual.value["scalar"] == pytest.approx(actual.value["bias"])
    assert actual.mcse["scalar"] == pytest.approx(actual.mcse["bias"], rel=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measures": {"odd": lambda rows: rows.nothing}}, "'odd' failed: AttributeError"),
        ({"measures": {"odd": lambda rows: None}}, "'odd' failed"),
        ({"measures": {"odd": lambda rows: [1, 2]}}, "'odd' failed"),
        ({"measures": {"bias": len}}, "built-in"),
        ({"reference": "god"}, "Did you mean 'good'"),
        ({"only": ["bais"]}, "Did you mean 'bias'"),
        ({"contrast": 0}, "contrast"),
    ],
)
def test_summarize_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        summarize(simulate_estimates(), **options)


def test_hazard_ratio_measures_apply_only_to_value_associations():
    names = ["assoc.value", "assoc.death.value", "assoc.slope", "assoc.value:severe", "sigma"]
    summary = summarize(pd.concat(simulate_estimates().assign(parameter=name) for name in names))
    ratios = summary[summary.measure == "hr_truth"]
    assert set(ratios.parameter) == set(names[:2])
    np.testing.assert_allclose(ratios.value, math.exp(5))


def test_monte_carlo_ses_of_spread_match_repeated_studies_with_heavy_tails():
    rng, study_count, replicate_count = np.random.default_rng(1), 300, 1000
    table = pd.MultiIndex.from_product(
        [range(study_count), range(replicate_count), ["a", "b"]],
        names=["scenario", "replicate", "estimator"],
    ).to_frame(index=False)
    scale = np.repeat(rng.choice([1, 4], len(table) // 2, p=[0.9, 0.1]), 2)
    table = table.assign(estimate=scale * rng.normal(size=len(table)), se=1.6, truth=0)
    names = ["empirical_se", "se_error_percent", "relative_precision_percent"]
    measures = summarize(table, only=names).query("estimator == 'b'").groupby("measure")
    # Normal theory gives under half. The SD of 300 studies has a relative SE of 4%.
    np.testing.assert_allclose(measures["mcse"].mean(), measures["value"].std(), rtol=0.15)

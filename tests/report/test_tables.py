from io import StringIO

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from simstudy.cli.summarize import print_summary
from simstudy.report.findings import list_findings
from simstudy.report.overview import build_failure_summary, build_means_table, build_range_table
from simstudy.report.results import read_results
from simstudy.report.tables import describe_condition, performance_table


def capture_summary(table, width=200, **options):
    console = Console(file=StringIO(), width=width)
    print_summary(table, console=console, **options)
    return console.file.getvalue()


def test_performance_table_formats_value_and_mcse(simulate_estimates):
    table = simulate_estimates({"size": [1000, 2000]}, replicates=400)
    rows = table.query("size == 2000 and estimator == 'biased'")
    row = performance_table(table).cells.iloc[-1]
    covered = ((rows.estimate - 0.5).abs() < 1.959964 * rows.se).mean()
    assert row[["size", "Estimator", "Scored", "Failed"]].tolist() == ["2000", "biased", "400", "0"]
    assert row["Bias"] == f"{rows.estimate.mean() - 0.5:.3f} ({rows.estimate.sem():.3f})"
    assert row["Coverage, %"].startswith(f"{100 * covered:.1f} (")


def test_performance_table_appends_reduced_replicate_count(simulate_estimates):
    table = simulate_estimates()
    table.loc[:9, "se"] = np.nan
    row = performance_table(table).cells.iloc[0]
    assert row["Coverage, %"].endswith("[n=50]")
    assert "n=" not in row["Bias"]


def test_performance_table_keeps_scenario_without_successful_fits(simulate_estimates):
    table = simulate_estimates({"size": [1, 2]}).assign(parameter="x")
    table.loc[table["size"] == 2, ["parameter", "estimate"]] = None, np.nan
    assert performance_table(table).cells["Failed"].tolist() == ["0", "0", "60", "60"]
    assert build_range_table(table).cells["Failed"].tolist() == ["60 of 120"] * 2


def test_print_summary_keeps_all_cells_and_strips_control_codes(simulate_estimates):
    table = simulate_estimates({"size": ["[red]\x1b[2Jx", "y"]})
    narrow = capture_summary(table, width=60)
    assert "\x1b" not in narrow and "[red]" in narrow
    assert max(map(len, narrow.splitlines())) <= 60
    assert all(cell in narrow for cell in performance_table(table).cells.iloc[:, 1:].values.flat)


def test_print_summary_shows_ranges_for_large_grid_unless_full(simulate_estimates):
    table = simulate_estimates({"size": range(20)})
    assert "size = 19" not in capture_summary(table) and "--full" in capture_summary(table)
    assert "size = 19" in capture_summary(table, full=True)


@pytest.mark.parametrize("has_empty_rows", [False, True])
def test_omitted_estimate_counts_as_failed_in_every_table(simulate_estimates, has_empty_rows):
    names = "assoc.value", "marker.time", "extra.steps"
    table = pd.concat([simulate_estimates(replicates=20).assign(parameter=name) for name in names])
    table = table.query("parameter != 'extra.steps' or replicate < 5")
    is_omitted = table.eval("estimator == 'good' and parameter == 'assoc.value' and replicate > 12")
    table = table.assign(estimate=table["estimate"].mask(is_omitted))
    results = read_results(table if has_empty_rows else table.dropna())
    assert results.get_measure_rows("failure_rate", "assoc.value")["value"].tolist() == [0.4, 0]
    for build_table in (performance_table, build_failure_summary):
        assert build_table(results).cells["Failed"].tolist() == ["8", "0"]
    assert build_means_table(results, names[:2]).cells["Failed"].tolist() == ["8", "0"]
    assert build_range_table(results).cells["Failed"].tolist() == ["8 of 20", "0 of 20"]
    assert build_failure_summary(results).cells["Reasons"][0] == "no estimate of assoc.value (8)"
    failures = results.failures.query("parameter == 'assoc.value'")
    assert failures[["failed", "fits", "replicate"]].values.tolist() == [[8, 20, 13]]
    assert "8 of 20 fits failed" in list_findings(results, "assoc.value")[0].text


@given(st.integers(0, 10**6))
@settings(max_examples=10)
def test_failure_counts_match_missing_cells_of_pivot_table(seed):
    rng = np.random.default_rng(seed)
    names = ["scenario", "estimator", "replicate", "parameter"]
    levels = [list("pq"), list("ab"), range(12), list("xyz")]
    table = pd.MultiIndex.from_product(levels, names=names).to_frame(index=False)
    table = table.assign(estimate=rng.choice([0, 1, np.nan], len(table)), se=1, truth=0)
    table = table.sample(frac=0.8, random_state=rng)
    is_missing = table.pivot(index=names[:3], columns="parameter", values="estimate").isna()
    results = read_results(table)
    actual = results.summary.query("measure == 'failures'").set_index([*names[:2], "parameter"])
    assert actual["value"].to_dict() == is_missing.groupby(names[:2]).sum().stack().to_dict()
    assert results.fits["failed"].sum() == is_missing.all(axis=1).sum()
    assert results.fits.eval("failed + incomplete").sum() == is_missing.any(axis=1).sum()


@pytest.mark.parametrize("se", [np.inf, 0.0])
def test_stored_interval_from_invalid_se_is_not_scored(simulate_estimates, se):
    table = simulate_estimates()
    table.loc[:9, "se"] = se
    table = table.eval("lower = estimate - 2 * se").eval("upper = estimate + 2 * se")
    assert read_results(table).get_measure_rows("coverage")["n"].tolist() == [50, 60]


def test_tables_distinguish_type_i_error_and_missing_truth(simulate_estimates):
    table = simulate_estimates({"size": [1, 2, 3]}, biases=[("only", 0)])
    table.loc[table["size"] == 1, ["estimate", "truth"]] -= 0.5
    table.loc[table["size"] == 2, "truth"] = np.nan
    results = read_results(table, by="size")
    cells = performance_table(results).cells
    assert (cells["Bias"] == "no truth").tolist() == [False, True, False]
    assert cells["Type I error, %"].str.contains("(", regex=False).tolist() == [True, False, False]
    assert cells["Power, %"].str.contains("(", regex=False).tolist() == [False, True, True]
    assert build_range_table(results).cells["Bias"][0].endswith(" [2]")


def test_performance_table_shows_type_i_error_of_100_percent(simulate_estimates):
    table = simulate_estimates({"truth": [0.0]}, biases=[("only", 1.0)])
    assert performance_table(table).cells["Type I error, %"].tolist() == ["100.0 (0.0)"]


def test_describe_condition_names_excluded_levels_if_many_are_included():
    names = list("abcdefghijkl")
    labels = pd.DataFrame({"kind": names}, index=names)
    assert describe_condition(labels, names[:2]) == "kind is a or b"
    assert describe_condition(labels, names[2:]) == "kind is not a or b"

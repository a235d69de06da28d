import numpy as np

from simstudy.report.overview import build_failure_summary, build_means_table, build_range_table


def test_failure_table_lists_estimators_without_failures(simulate_estimates):
    cells = build_failure_summary(simulate_estimates()).cells
    assert cells.values.tolist() == [["good", "none", "0", "60"], ["biased", "none", "0", "60"]]


def test_range_and_means_tables_match_estimates(simulate_estimates):
    table = (
        simulate_estimates({"truth": [1, 2, 3]})
        .rename(columns={"truth": "size"})
        .assign(truth=np.nan)
    )
    means = table[table.estimator == "good"].groupby("size").estimate.mean()
    assert build_range_table(table).cells["Mean"][0] == f"{means[1]:.3f} to {means[3]:.3f}"
    assert (
        build_means_table(table, ["estimate"]).cells["estimate"][2].startswith(f"{means[2]:.3f} (")
    )

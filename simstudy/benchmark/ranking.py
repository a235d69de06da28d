"""The leaderboard and the paired differences, as wide tables of a summary."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from simstudy.benchmark.gates import SIGNIFICANCE_LEVEL
from simstudy.benchmark.suite import Suite

LEADERBOARD_COLUMNS = {m: m for m in ("bias", "coverage", "rmse", "failure_rate", "seconds")}
DIFFERENCE_COLUMNS = {
    "mean_difference": "bias",
    "coverage_difference": "coverage",
    "rmse_difference": "rmse",
}


def build_leaderboard(summary: pd.DataFrame, suite: Suite) -> pd.DataFrame:
    """Rank estimators by RMSE within each parameter and case that has a truth.

    The oracle is unranked, because it uses the latent marker.
    """
    table = _pivot_measures(summary, LEADERBOARD_COLUMNS, suite)
    has_truth = table.groupby(["parameter", "case"])["rmse"].transform("count") > 0
    table = table[has_truth & (table["rmse"].notna() | (table["failure_rate"] == 1))]
    ranked = table[table["estimator"] != "oracle"]
    rank = ranked.groupby(["parameter", "case"])["rmse"].rank(method="min")
    return table.assign(rank=rank, gated=table["case"].isin(suite.tolerances)).reset_index(
        drop=True
    )


def build_differences(summary: pd.DataFrame, suite: Suite) -> pd.DataFrame:
    """Return one estimator's measures minus the reference's, on the cohorts that both fitted.

    `rmse_is` is "lower" or "higher" only if significant, with a Bonferroni correction.
    """
    table = _pivot_measures(summary, DIFFERENCE_COLUMNS, suite).dropna(
        subset="rmse", ignore_index=True
    )
    critical_value = stdtrit(table["n"] - 1, 1 - SIGNIFICANCE_LEVEL / (2 * max(len(table), 1)))
    is_significant = table["rmse"].abs() > critical_value * table["rmse_mcse"] + 1e-12
    direction = np.where(table["rmse"] < 0, "lower", "higher")
    return table.assign(rmse_is=np.where(is_significant, direction, "unclear"))


def _pivot_measures(
    summary: pd.DataFrame, columns: Mapping[str, str], suite: Suite
) -> pd.DataFrame:
    """Return each measure and its Monte Carlo SE as columns, with the RMSE's sample size as `n`.

    `columns` maps measures to column names. Rows are in the suite's order, and then by RMSE.
    """
    rows = summary[summary["measure"].isin(columns) & summary["parameter"].isin(suite.parameters)]
    rows = rows.set_index(["parameter", "case", "estimator"])
    table = pd.DataFrame(index=rows.index.unique())
    for measure, name in columns.items():
        table[[name, f"{name}_mcse"]] = rows.loc[rows["measure"] == measure, ["value", "mcse"]]
    sizes = rows.loc[rows["measure"].map(columns) == "rmse", "n"].reindex(table.index, fill_value=0)
    order = {name: index for index, name in enumerate([*suite.parameters, *suite.cases])}
    table = table.assign(n=sizes).reset_index().sort_values("rmse", kind="stable")
    return table.sort_values(["parameter", "case"], key=lambda column: column.map(order))

"""Checks of synthetic normal estimates, whose true faults are known exactly."""

import numpy as np
import pandas as pd

from simstudy.benchmark import suite
from simstudy.benchmark.gates import GATE_MEASURES, BiasScales, evaluate_gates
from simstudy.benchmark.verdict import Verdict
from simstudy.report.summarize import summarize

RELATIVE_SD = {"easy": 0.125, "no association": 0.135, "noisy sparse": 0.165, "small sample": 0.25}
"""The joint model's SD for assoc.value, as a proportion of the effect."""


def simulate_summaries(
    check_count,
    replicates=suite.QUICK_REPLICATE_COUNT,
    bias=0.0,
    se=1.0,
    width=1.0,
    failure_rate=0.0,
    seed=0,
):
    """Return `check_count` independent summaries of one estimator."""
    rng = np.random.default_rng(seed)
    levels = [list(RELATIVE_SD), range(check_count), range(replicates)]
    names = ["scenario", "estimator", "replicate"]
    table = pd.MultiIndex.from_product(levels, names=names).to_frame(index=False)
    sd = 0.045 * table["scenario"].map(RELATIVE_SD)
    truth = np.where(table["scenario"] == "no association", 0, -0.045)
    estimate = rng.normal(truth * (1 + bias), sd)
    half_width = 1.959964 * sd * se * width
    table = table.assign(parameter="assoc.value", truth=truth, estimate=estimate, se=se * sd)
    table = table.assign(lower=estimate - half_width, upper=estimate + half_width)
    table["converged"] = rng.random(len(table)) >= failure_rate
    summary = summarize(table, by="scenario", only=GATE_MEASURES)
    return [rows for _, rows in summary.rename(columns={"scenario": "case"}).groupby("estimator")]


def simulate_verdicts(check_count, **faults):
    no_failures = pd.DataFrame({"case": [], "failed": [], "reason": []})
    return [
        Verdict(
            "x",
            "y",
            1,
            0,
            [],
            evaluate_gates(rows, suite.load_suite()),
            failures=no_failures,
            scales=BiasScales.from_summary(rows),
        )
        for rows in simulate_summaries(check_count, **faults)
    ]

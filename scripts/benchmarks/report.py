"""Summaries beside rsimsum, and the report. `patient_count` selects the table's size."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

import simstudy
from benchmarks.harness import (
    SEED,
    BenchmarkCase,
    get_temp_directory,
    prepare_command,
    prepare_r_peer,
)
from simstudy.rendering.latex import format_latex_table
from simstudy.report import plots
from simstudy.report.export import export_estimates
from simstudy.report.page import export_report, write_report
from simstudy.report.results import read_results
from simstudy.report.tables import performance_table

ESTIMATORS = {"joint": 0, "two_stage": 0.1, "last_value": 0.3, "separate": 0.4, "oracle": 0}
SIZES = {100: (1, 1_000), 500: (20, 10_000), 5_000: (200, 1_000)}
"""Scenarios and replicates. With five estimators, the last two are a million estimates."""


def simulate_estimates(scenario_count: int, replicate_count: int) -> pd.DataFrame:
    """Return synthetic estimates over a grid of two factors."""
    rng = np.random.default_rng([SEED, scenario_count])
    grid = itertools.islice(itertools.product(range(1, 41), "abcde"), scenario_count)
    rows = [(*levels, *estimator) for levels in grid for estimator in ESTIMATORS.items()]
    cells = pd.DataFrame(rows, columns=["size", "kind", "estimator", "shrinkage"])
    table = cells.loc[cells.index.repeat(replicate_count)].reset_index(drop=True)
    table["replicate"] = table.index % replicate_count + 1
    table["truth"] = -0.045
    table["se"] = rng.gamma(100, 1e-4, len(table)) / np.sqrt(table["size"])
    table["estimate"] = rng.normal(table["truth"] * (1 - table.pop("shrinkage")), table["se"])
    return table


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    if patient_count not in SIZES or not is_dense:
        return
    scenario_count, replicate_count = SIZES[patient_count]
    table = simulate_estimates(scenario_count, replicate_count)
    size = f"{len(table):,} estimates in {scenario_count} scenarios"
    path = get_temp_directory() / f"estimates-{patient_count}.csv"
    table.to_csv(path, index=False)
    read = f"d <- read.csv('{path.as_posix()}')"
    score = """simsum(d, estvarname = "estimate", se = "se", true = -0.045, ref = "joint",
                      methodvar = "estimator", by = c("size", "kind"))"""
    yield BenchmarkCase(
        f"summarize, {size}",
        partial(simstudy.summarize, table),
        {"rsimsum": prepare_r_peer(["rsimsum"], read, score)},
    )
    yield BenchmarkCase(
        f"simstudy summarize, {size}",
        prepare_command("summarize", path, "--out", "summary.csv", "--overwrite"),
        {"read.csv and rsimsum": prepare_r_peer(["rsimsum"], "", f"{read}; {score}")},
    )
    results = read_results(table, contrast=10)
    yield BenchmarkCase(
        f"write_report, {size}",
        partial(write_report, results, get_temp_directory() / "report.html"),
    )
    yield BenchmarkCase(
        f"LaTeX table, {size}", lambda: format_latex_table(performance_table(results))
    )
    yield BenchmarkCase(
        f"export_estimates, {size}",
        partial(export_estimates, results, get_temp_directory() / "e.csv"),
    )
    if patient_count != 500:
        return
    yield BenchmarkCase(
        f"zip_plot to PDF, {size}",
        lambda: plots.save_figure(plots.zip_plot(results), get_temp_directory() / "zip.pdf"),
    )
    run = simstudy.run(
        "cf-quick", out=get_temp_directory() / "reported", report=False, progress=False
    ).directory
    yield BenchmarkCase("write_report, cf-quick", partial(write_report, run))
    yield BenchmarkCase("simstudy report, cf-quick", prepare_command("report", run))
    yield BenchmarkCase(
        "export_report, cf-quick, all formats",
        partial(export_report, run, get_temp_directory() / "paper", overwrite=True),
    )

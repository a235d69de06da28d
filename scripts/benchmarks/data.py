"""Reading tables and cohorts, the `fit` command, diagnostics and their page."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

import simstudy
from benchmarks.cohorts import FORMULAS, simulate_cohort, write_cohort_files
from benchmarks.harness import (
    BenchmarkCase,
    get_temp_directory,
    measure_seconds,
    prepare_command,
    prepare_r_peer,
)
from benchmarks.joint import MAX_PEER_PATIENT_COUNT, prepare_jm_peer
from simstudy.io.tables import read_table, write_csv

MAX_WORKBOOK_ROW_COUNT = 100_000
SMALL_ROW_COUNT = 500
FLAGS = ("--marker", FORMULAS["marker"], "--hazard", FORMULAS["hazard"], "--baseline", "weibull")


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    yield from generate_table_cases(patient_count, is_dense)
    cohort, files = (
        simulate_cohort(patient_count, is_dense),
        write_cohort_files(patient_count, is_dense),
    )
    read = partial(simstudy.read_cohort, model=simstudy.Model(**FORMULAS))
    yield BenchmarkCase(
        "read_cohort from DataFrames", partial(read, cohort.visits, cohort.patients)
    )
    shuffled = cohort.visits.sample(frac=1, random_state=0)
    yield BenchmarkCase("read_cohort, rows shuffled", partial(read, shuffled, cohort.patients))
    yield BenchmarkCase("read_cohort from CSV", partial(read, *files))
    long = cohort.visits.merge(cohort.patients.rename(columns={"time": "event_time"}))
    start = pd.Timestamp("2010-01-01") + pd.to_timedelta(long["id"] % 3000, "D")
    for name, years in (("start", 0), ("time", long["time"]), ("event_time", long["event_time"])):
        days = pd.to_timedelta(np.ceil(years * 365.25), "D")
        long[name] = (start + days).dt.strftime("%d/%m/%Y")
    yield BenchmarkCase("read_cohort, one table with dates", partial(read, long, origin="start"))

    peers = {"R JM": prepare_jm_peer(files)} if patient_count <= MAX_PEER_PATIENT_COUNT else {}
    yield BenchmarkCase("simstudy fit", prepare_command("fit", *files, *FLAGS), peers)
    yield BenchmarkCase(
        "simstudy fit, all estimators", prepare_command("fit", *files, *FLAGS, "--estimator", "all")
    )
    html_flags = ("--html", "fit.html", "--overwrite")
    yield BenchmarkCase(
        "simstudy fit, with its page", prepare_command("fit", *files, *FLAGS, *html_flags)
    )
    yield BenchmarkCase(
        "compare", partial(simstudy.compare, cohort.visits, cohort.patients, **FORMULAS)
    )

    diagnose = partial(simstudy.diagnose, simstudy.fit(cohort, baseline="weibull"))
    yield BenchmarkCase("diagnose: marker residuals", lambda: diagnose().marker_residuals)
    yield BenchmarkCase("diagnose: event residuals", lambda: diagnose().event_residuals)
    yield BenchmarkCase("diagnose: sensitivity", lambda: diagnose().sensitivity)
    path = get_temp_directory() / "diagnostics.html"
    yield BenchmarkCase("diagnose: the page", lambda: diagnose().write_html(path, overwrite=True))


def generate_table_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    visits, (path, _) = (
        simulate_cohort(patient_count, is_dense).visits,
        write_cohort_files(patient_count, is_dense),
    )
    peers = {
        "pandas": partial(measure_seconds, partial(pd.read_csv, path)),
        "pandas, ids as text": partial(
            measure_seconds, partial(pd.read_csv, path, dtype={"id": str})
        ),
        "R read.csv": prepare_r_peer([], "", f"read.csv({path.as_posix()!r})"),
    }
    yield BenchmarkCase("read_table, CSV", partial(read_table, path, text=["id"]), peers)
    small_path = get_temp_directory() / "small.csv"
    write_csv(visits[:SMALL_ROW_COUNT], small_path)
    yield BenchmarkCase(
        f"read_table, CSV of {SMALL_ROW_COUNT} rows",
        partial(read_table, small_path, text=["id"]),
        {"pandas": partial(measure_seconds, partial(pd.read_csv, small_path))},
    )
    stem = get_temp_directory() / "visits"
    visits.to_csv(stem.with_suffix(".txt"), sep=";", decimal=",", index=False)
    visits.to_parquet(stem.with_suffix(".parquet"))
    visits.to_csv(stem.with_suffix(".gz"), index=False)
    visits.to_stata(stem.with_suffix(".dta"), write_index=False)
    suffixes = {"decimal commas": ".txt", "gzip": ".gz", "Parquet": ".parquet", "Stata": ".dta"}
    if len(visits) <= MAX_WORKBOOK_ROW_COUNT:
        visits.to_excel(stem.with_suffix(".xlsx"), index=False)
        suffixes["xlsx"] = ".xlsx"
    for file_format, suffix in suffixes.items():
        yield BenchmarkCase(
            f"read_table, {file_format}", partial(read_table, stem.with_suffix(suffix), text=["id"])
        )
    output_path = stem.with_suffix(".csv")
    pandas = {"pandas": partial(measure_seconds, partial(visits.to_csv, output_path, index=False))}
    yield BenchmarkCase("write_csv", partial(write_csv, visits, output_path), pandas)

"""Tables for a paper, as files, and estimates for R and Stata."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from simstudy.core.errors import InputError
from simstudy.io.files import write_atomically
from simstudy.io.tables import write_csv
from simstudy.rendering.table_formats import TABLE_FORMATS, serialize_tables
from simstudy.rendering.tables import FormattedTable
from simstudy.report.estimates import NUMERIC_COLUMNS, fill_intervals
from simstudy.report.results import Estimates, read_results

_STATA_MAX_FLOAT = 1e38


def write_tables(tables: FormattedTable | Iterable[FormattedTable], path: str | Path) -> None:
    """Write tables to one file, replacing it if it exists.

    Parameters
    ----------
    tables
        One or more results of `performance_table`.
    path
        The output file. Its suffix selects the format: .md, .tex or .docx; or .csv for the
        unrounded numbers of one table.

    Raises
    ------
    InputError
        If `path` has another suffix, or several tables are given for a CSV file.
    """
    tables = [tables] if isinstance(tables, FormattedTable) else list(tables)
    if (file_format := Path(path).suffix.lower().removeprefix(".")) not in TABLE_FORMATS:
        raise InputError(f"A table's path must end in .csv, .md, .tex or .docx; got '{path}'.")
    if file_format == "csv" and len(tables) != 1:
        raise InputError(f"A CSV file holds one table; got {len(tables)}. Write each separately.")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_tables(tables, file_format))


def export_estimates(source: Estimates, path: str | Path) -> None:
    """Write every estimate with its factors, as CSV that R and Stata read without options.

    Column names are valid in Stata, `converged` is 1 or 0, and missing numbers are empty. Stata
    has no infinity, so an unbounded limit is written as 1e38.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    path
        The output file.

    Raises
    ------
    InputError
        If `path` does not end in .csv.
    """
    if Path(path).suffix.lower() != ".csv":
        raise InputError(f"Estimates are exported as CSV, so end '{path}' in .csv.")
    results = read_results(source)
    rows = fill_intervals(results.origin.read_scenarios(results.factors.index.tolist()))
    columns = ["scenario", "replicate", "estimator", "parameter", *NUMERIC_COLUMNS[:5]]
    table = rows[[*columns, "converged", "reason", "seconds"]].astype({"converged": np.int8})
    table[["lower", "upper"]] = table[["lower", "upper"]].clip(-_STATA_MAX_FLOAT, _STATA_MAX_FLOAT)
    table["estimate"] = table["estimate"].where(np.isfinite(table["estimate"]))
    if results.origin.replicate_names is not None:
        table["replicate"] = results.origin.replicate_names[table["replicate"].to_numpy()]
    output = results.insert_factors(table)
    factors = [name for name in output.columns if name not in table]
    write_csv(output.rename(columns=_create_stata_names(factors, reserved=table.columns)), path)


def _create_stata_names(names: Iterable[str], reserved: pd.Index[str]) -> dict[str, str]:
    renamed: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"^(?![a-z])", "x", re.sub(r"[^a-z0-9]+", "_", name.lower()))[:32]
        choices = (stem, *(f"{stem[:28]}_{number}" for number in range(2, len(renamed) + 3)))
        renamed[name] = next(
            choice for choice in choices if choice not in {*reserved, *renamed.values()}
        )
    return renamed

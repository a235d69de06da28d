"""The summary: every measure of every estimator, parameter and scenario."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from simstudy.io.tables import write_csv
from simstudy.metrics.custom_measures import CustomMeasure
from simstudy.report.estimates import Truth
from simstudy.report.results import Estimates, read_results


def summarize(
    source: Estimates,
    *,
    by: Sequence[str] | str | None = None,
    reference: str | None = None,
    common: bool = False,
    contrast: float | Mapping[str, float] | None = None,
    measures: Mapping[str, CustomMeasure | str] | None = None,
    only: Sequence[str] | None = None,
    columns: Mapping[str, str | None] | None = None,
    truth: Truth | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """Score a run or a table of estimates.

    Parameters
    ----------
    source
        A run or its directory, or a table (or its file) with a row for each estimate.
    by
        A table's grouping columns. By default they are inferred.
    reference
        The reference estimator for paired differences; by default, the first.
    common
        Score only the replicates in which every estimator succeeded.
    contrast
        The marker difference for hazard ratios, or a mapping by marker in which an omitted marker
        has 1. By default the study's, or 10.
    measures
        Custom measures by name, each a function or "file.py:name".
    only
        Compute only these measures.
    columns
        A table's column for each role, as in ``{"estimate": "log_hr"}``; None for no column. The
        names of broom, rsimsum and Stata are recognised without it.
    truth
        The true value for a table without such a column: a number, or one for each parameter name.
    encoding, decimal
        A text file's encoding and decimal mark.

    Returns
    -------
    pandas.DataFrame
        `scenario`, the factors, `estimator`, `parameter`, `measure`, `value`, `mcse` and `n`. An
        undefined measure, such as the relative bias at a truth of 0, has no row.

    Raises
    ------
    InputError
        If an option or the table is invalid. The message lists the table's defects.

    References
    ----------
    Morris, White and Crowther (2019). Using simulation studies to evaluate statistical methods.
    Statistics in Medicine 38, 2074-2102.
    """
    return read_results(
        source,
        by=by,
        reference=reference,
        common=common,
        contrast=contrast,
        measures=measures,
        only=only,
        columns=columns,
        truth=truth,
        encoding=encoding,
        decimal=decimal,
    ).summary


def write_summary(source: Estimates, path: str | Path) -> None:
    """Write the summary as CSV."""
    write_csv(read_results(source).summary, path)

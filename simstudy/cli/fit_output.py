"""The output of `simstudy fit`, as tables or as JSON."""

import json
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from simstudy.analysis.comparison import Comparison
from simstudy.analysis.formatting import (
    HAZARD_RATIO_CAVEAT,
    format_hazard_ratios,
    format_headline,
    format_table,
    merge_notes,
)
from simstudy.cli.terminal import print_lines, print_table, show_progress
from simstudy.core.errors import FitError
from simstudy.core.fit import Fit
from simstudy.core.hazard_ratios import MarkerContrast
from simstudy.core.progress import report_progress
from simstudy.rendering.rounding import EMPTY_CELL
lazy from simstudy.analysis.diagnostics import Diagnostics

# Terminal cells for a parameter's name, and for an estimate with its SE on one line.
_NAME_WIDTH, _ESTIMATE_WIDTH = 26, 21


def print_results(
    results: Comparison, contrast: MarkerContrast, diagnostics: Diagnostics | None
) -> None:
    console = Console()
    is_single = len(results.fits) + len(results.failures) == 1
    for name, fit in results.fits.items():
        print_lines(format_headline(name, fit, is_single), style="bold")
    for name, error in results.failures.items():
        print_lines(f"{name} failed: {error}", style="bold red")
    print()
    if is_single:
        table, title = fit.summary.reset_index(), ""
    else:
        is_narrow = console.width < _NAME_WIDTH + _ESTIMATE_WIDTH * len(results.fits)
        table, title = results.side_by_side("\n" if is_narrow else " "), "Estimate (SE)"
    is_correlation = table["parameter"].isin(_list_marker_correlations(results))
    print_table(table[~is_correlation], title, labels=1, console=console)
    if is_correlation.any():
        correlations = table[is_correlation]
        correlations = correlations.loc[:, (correlations != EMPTY_CELL).any()]
        print_table(correlations, "\nCorrelations of random effects", labels=1)
    sentences = [
        ratio if is_single else f"{name}: {ratio}"
        for name, fit in results.fits.items()
        for ratio in format_hazard_ratios(fit, contrast)
    ]
    if sentences:
        print_lines("", *sentences, HAZARD_RATIO_CAVEAT)
    if notes := merge_notes(results.fits):
        print_lines("", *notes)
    for title, table in _split_diagnostic_tables(diagnostics) if diagnostics else ():
        print_table(format_table(table), f"\n{title}", console=console)


def _list_marker_correlations(results: Comparison) -> list[str]:
    """List the correlations of fits with several markers, whose names are many and long."""
    fits = [fit for fit in results.fits.values() if any(key.marker for key in fit.keys)]
    return [key.name for fit in fits for key in fit.keys if key.block == "corr"]


def _split_diagnostic_tables(diagnostics: Diagnostics) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield titled tables, split to fit a narrow terminal. The checks come last."""
    tables = diagnostics.compute_tables()
    for name, key, title in (
        ("event_counts", "process", "Observed and expected"),
        ("sensitivity", "parameter", "Sensitivity"),
    ):
        for value, rows in tables[name].groupby(key, sort=False) if name in tables else ():
            yield f"{title}: {value}", rows.drop(columns=key)
    yield f"Checks: {diagnostics.fit.estimator}", tables["checks"]


def print_json(
    results: Comparison, contrast: MarkerContrast, diagnostics: Diagnostics | None
) -> None:
    """Print one fit as an object, or several by name under the key `estimators`."""
    records = {name: _serialize_fit(name, fit, contrast) for name, fit in results.fits.items()}
    records |= {name: _serialize_failure(error) for name, error in results.failures.items()}
    record: dict[str, Any]
    record = next(iter(records.values())) if len(records) == 1 else {"estimators": records}
    if diagnostics:
        tables = diagnostics.compute_tables().items()
        record["diagnostics"] = {name: table.to_dict("records") for name, table in tables}
    print(json.dumps(_replace_non_finite(record), indent=2, allow_nan=False))


def _serialize_fit(name: str, fit: Fit, contrast: MarkerContrast) -> dict[str, Any]:
    return {
        "estimator": name,
        "converged": bool(fit.converged),
        "reason": fit.reason or None,
        "loglik": fit.loglik,
        "aic": fit.aic,
        "bic": fit.bic,
        "counts": {label: int(count) for label, count in fit.counts.items()},
        "parameters": fit.summary.to_dict("index"),
        "hazard_ratios": fit.hazard_ratios(contrast).set_index("parameter").to_dict("index"),
        "notes": fit.notes,
    }


def _serialize_failure(error: FitError) -> dict[str, Any]:
    record: dict[str, Any] = {"converged": False, "reason": error.reason, "detail": error.detail}
    record |= {"loglik": None, "parameters": {}}
    if isinstance(error.fit, Fit):
        record["last_estimates"] = error.fit.summary["estimate"].to_dict()
    return record


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_failures(results: Comparison, as_json: bool) -> None:
    """Print each reason when no estimator has a fit, with any estimates that did not converge."""
    if as_json:
        print_json(results, None, None)
    for name, error in results.failures.items():
        subject = "The fit" if len(results.failures) == 1 else name
        print_lines(f"{subject} failed: {error}", stderr=True)
        if isinstance(error.fit, Fit) and not as_json:
            table = error.fit.summary[["estimate"]].reset_index()
            print_table(table, "NOT CONVERGED", console=Console(stderr=True))


@contextmanager
def report_writing(path: Path) -> Iterator[None]:
    """Show progress while the block writes `path`, and then name the file."""
    with show_progress():
        report_progress("Writing")
        yield
    print(f"Wrote {path}", file=sys.stderr)

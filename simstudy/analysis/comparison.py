"""Several estimators on one cohort, side by side."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from simstudy.analysis.fits import (
    CohortFit,
    fit_cohort,
    load_cohort,
    load_estimators,
    split_options,
)
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, SimstudyError
from simstudy.core.hazard_ratios import MarkerContrast
from simstudy.core.progress import report_progress
from simstudy.core.protocols import Estimator
from simstudy.estimators.formulas import FormulaOptions
from simstudy.io.tables import TableSource
from simstudy.plugins.references import describe_error
from simstudy.rendering.rounding import EMPTY_CELL, format_cell
lazy from simstudy.rendering.tables import FormattedTable, render_notebook_html

DEFAULT_ESTIMATORS = ("joint", "two_stage", "last_value", "separate")


@dataclass(frozen=True, repr=False)
class Comparison:
    """Converged `fits` and `failures`, each by the estimator's name."""

    fits: Mapping[str, CohortFit]
    failures: Mapping[str, FitError]

    @property
    def summary(self) -> pd.DataFrame:
        """`estimate`, `se`, `lower` and `upper`, indexed by estimator and parameter."""
        tables = {name: fit.summary for name, fit in self.fits.items()}
        return pd.concat(tables, names=["estimator"])

    def side_by_side(self, separator: str = " ") -> pd.DataFrame:
        """Tabulate each estimator's estimate and SE as text.

        Parameters
        ----------
        separator
            The text between an estimate and its SE.

        Returns
        -------
        DataFrame
            A row for each `parameter`, and a column for each estimator.
        """
        cells = {
            name: {
                parameter: format_cell(x) + f"{separator}({format_cell(se, 3)})" * math.isfinite(se)
                for parameter, x, se in zip(fit.parameters, fit.estimate, fit.se, strict=True)
            }
            for name, fit in self.fits.items()
        }
        return pd.DataFrame(cells).fillna(EMPTY_CELL).rename_axis("parameter").reset_index()

    def hazard_ratios(self, contrast: MarkerContrast = None) -> pd.DataFrame:
        """Concatenate each estimator's hazard ratios.

        Parameters
        ----------
        contrast
            As in `Fit.hazard_ratios`.

        Returns
        -------
        DataFrame
            `estimator`, and the columns of `Fit.hazard_ratios`.
        """
        tables = {name: fit.hazard_ratios(contrast) for name, fit in self.fits.items()}
        return pd.concat(tables, names=["estimator"]).reset_index(0).reset_index(drop=True)

    def _describe_failures(self) -> list[str]:
        return [f"{name} failed: {error}" for name, error in self.failures.items()]

    def _repr_html_(self) -> str:
        table = FormattedTable.from_frame(self.side_by_side(), "Estimates (SEs).", 1)
        return render_notebook_html(table, *self._describe_failures())

    def __repr__(self) -> str:
        return "\n".join([self.side_by_side().to_string(index=False), *self._describe_failures()])


def compare(
    visits: TableSource | Cohort,
    patients: TableSource | None = None,
    *,
    estimators: Iterable[str] | Mapping[str, object] = DEFAULT_ESTIMATORS,
    seed: int = 0,
    **options: Any,
) -> Comparison:
    """Fit several estimators, with the options of `simstudy.fit`.

    Parameters
    ----------
    visits, patients, seed, **options
        As in `simstudy.fit`. Each built-in takes those options that it has.
    estimators
        Names, or a mapping from labels to names, functions or objects.

    Returns
    -------
    Comparison
        The `fits` by name, `side_by_side()` and `hazard_ratios()`. An estimator that fails or does
        not converge is in `failures`.

    Raises
    ------
    FitError
        If every estimator fails.
    """
    if not isinstance(estimators, Mapping):
        estimators = {x: x for x in ([estimators] if isinstance(estimators, str) else estimators)}
    data_options, estimator_options = split_options(options)
    methods = load_estimators(estimators, estimator_options)
    cohort = load_cohort(list(methods.values()), visits, patients, data_options)
    results = fit_estimators(methods, cohort, seed)
    if not results.fits:
        raise next(iter(results.failures.values()))
    return results


def fit_estimators(methods: Mapping[str, Estimator], cohort: Cohort, seed: int) -> Comparison:
    """Fit each estimator, and collect the failures instead of raising them."""
    fits, failures = {}, {}
    for name, method in methods.items():
        report_progress(f"Fitting {name}")
        try:
            fits[name] = fit_cohort(method, cohort, seed)
        except FitError as error:
            failures[name] = error
        except Exception as error:
            if isinstance(method, FormulaOptions) or isinstance(error, SimstudyError):
                raise
            failures[name] = FitError("error in the estimator", describe_error(error))
            failures[name].__cause__ = error
    return Comparison(fits, failures)

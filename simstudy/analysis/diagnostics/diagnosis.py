"""A fit's diagnostics, each computed on first access."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from simstudy.analysis.comparison import Comparison
from simstudy.analysis.diagnostics.checks import (
    check_events,
    check_fit,
    check_residuals,
    check_sensitivity,
)
from simstudy.analysis.diagnostics.event_residuals import EventExpectations
from simstudy.analysis.diagnostics.marker_residuals import (
    MarkerPosterior,
    compute_marker_residuals,
    compute_variogram,
)
from simstudy.analysis.diagnostics.sensitivity import compute_sensitivity
from simstudy.analysis.diagnostics.summaries import PatientGroups
from simstudy.analysis.formatting import render_fit_page
from simstudy.analysis.markers import get_marker_models
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.fit import Fit
from simstudy.core.hazard_ratios import MarkerContrast
from simstudy.core.progress import report_progress
from simstudy.estimators.joint import Joint
from simstudy.formula.parser import parse_formula, split_formula
from simstudy.io.files import check_overwrite, write_atomically
from simstudy.likelihood.mixed import estimate_random_effects
from simstudy.models.joint import JointModel
from simstudy.models.processes import RECURRENT
lazy from simstudy.analysis.diagnostics.plots import PLOTS
lazy from simstudy.rendering.tables import FormattedTable, render_notebook_html

_DEFAULT_GROUPING_COUNT = 4
_MISSING_MODEL = "That diagnostic needs {}, which this fit lacks. Use estimator='joint'."


def diagnose(fit: Fit, by: str | Sequence[str] | None = None, seed: int = 0) -> Diagnostics:
    """Check a result of `simstudy.fit` against its data.

    Parameters
    ----------
    fit
        A fit that holds its cohort.
    by
        The columns to group patients by; by default, the model's first four fixed covariates.
    seed
        The seed of the random effects that are drawn from each patient's posterior.

    Returns
    -------
    Diagnostics
        The `checks`, a table for each diagnostic, `plot(name)` and `write_html(path)`.

    Raises
    ------
    InputError
        If the fit has no cohort, or `by` names no covariate.
    """
    if fit.cohort is None:
        raise InputError("Diagnostics need the data. Give a fit made by simstudy.fit.")
    if by is None:
        by = _list_fixed_covariates(fit.cohort)[:_DEFAULT_GROUPING_COUNT]
    return Diagnostics(fit, fit.cohort, [by] if isinstance(by, str) else by, seed)


def _list_fixed_covariates(cohort: Cohort) -> list[str]:
    """Omit `start` in ``I(time > start)``: whether it is recorded can depend on survival."""
    if (model := cohort.model) is None:
        return []
    formulas = model.hazard, *(split_formula(x.formula)[1] for x in model.markers.values())
    factors = (x for formula in formulas for x in parse_formula(formula).expressions)
    names = (name for x in factors if "time" not in x.variables for name in x.variables)
    return [name for name in dict.fromkeys(names) if name in cohort.covariates]


class Diagnostics:
    """The diagnostic tables and plots of a fit, as `simstudy.diagnose` returns them.

    `checks` applies to any fit, the marker's tables to one with a longitudinal submodel, and the
    others to a joint fit. A table that does not apply raises `InputError`.
    """

    def __init__(self, fit: Fit, cohort: Cohort, by: Sequence[str], seed: int) -> None:
        self.fit, self.cohort, self._seed = fit, cohort, seed
        self._groups, self._marker_models = PatientGroups(cohort, by), get_marker_models(fit)
        self._is_joint = isinstance(fit.model, JointModel)
        self._has_recurrences = (
            isinstance(fit.model, JointModel) and RECURRENT in fit.model.processes
        )
        has_likelihood = not math.isnan(fit.loglik)  # refits are compared by AIC
        estimator = getattr(fit, "method", None)
        self._joint_estimator = (
            estimator if isinstance(estimator, Joint) and has_likelihood else None
        )

    @cached_property
    def checks(self) -> pd.DataFrame:
        """Each `check` with its `result`, ``ok`` or ``WARNING``, and its `finding`."""
        findings = list(check_fit(self.fit, self.cohort))
        if self._marker_models:
            findings += check_residuals(self._marker_models, self._marker_tables)
        findings += [check_events(self.event_counts)] if self._is_joint else []
        findings += check_sensitivity(self.sensitivity) if self._joint_estimator else []
        rows = [finding.format_row() for finding in findings]
        return pd.DataFrame(rows, columns=["check", "result", "finding"])

    @cached_property
    def marker_residuals(self) -> pd.DataFrame:
        """The residuals of the longitudinal submodels, with a row for each measurement."""
        return pd.concat(self._marker_tables, ignore_index=True)

    @cached_property
    def variogram(self) -> pd.DataFrame:
        """The observed and fitted semivariance of each marker's drawn errors, by time lag."""
        pairs = zip(self._marker_models, self._marker_tables, strict=True)
        tables = (
            compute_variogram(model, self.cohort, table["drawn_error"].to_numpy())
            for model, table in pairs
        )
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def _marker_tables(self) -> list[pd.DataFrame]:
        models, rng = self._marker_models, np.random.default_rng([self._seed, 0])
        if not models:
            raise InputError(_MISSING_MODEL.format("a model of the marker"))
        if self._is_joint:
            posteriors = self._expectations.marker_posteriors
        else:
            moments = (estimate_random_effects(model, self.cohort) for model in models)
            posteriors = [MarkerPosterior.from_normal(*pair, rng) for pair in moments]
        pairs = zip(models, posteriors, strict=True)
        return [compute_marker_residuals(model, self.cohort, x, rng) for model, x in pairs]

    @cached_property
    def event_residuals(self) -> pd.DataFrame:
        """Martingale, deviance and Cox-Snell residuals: a row for each patient and process."""
        return self._expectations.tabulate_residuals()

    @cached_property
    def marker_curves(self) -> pd.DataFrame:
        """The observed and fitted mean of each marker over time, by group."""
        return self._groups.compute_marker_curves(self.marker_residuals)

    @cached_property
    def event_curves(self) -> pd.DataFrame:
        """The observed and fitted proportion without an event over time, by group."""
        return self._groups.compute_event_curves(self._expectations)

    @cached_property
    def recurrence_curves(self) -> pd.DataFrame:
        """The observed and expected cumulative number of recurrent events a patient, by group."""
        if not self._has_recurrences:
            raise InputError("That diagnostic needs a joint model with `recurrent_events`.")
        return self._groups.compute_recurrence_curves(self._expectations)

    @cached_property
    def event_counts(self) -> pd.DataFrame:
        """Observed and expected events, by group and period."""
        return self._groups.compute_event_counts(self._expectations)

    @cached_property
    def sensitivity(self) -> pd.DataFrame:
        """The associations under other quadrature, SEs, baselines and trajectories."""
        if self._joint_estimator is None:
            raise InputError(_MISSING_MODEL.format("a joint model's maximum likelihood"))
        return compute_sensitivity(self.fit, self._joint_estimator, self.cohort)

    @cached_property
    def _expectations(self) -> EventExpectations:
        if not isinstance(model := self.fit.model, JointModel):
            raise InputError(_MISSING_MODEL.format("a joint model"))
        return EventExpectations(model, self.cohort, np.random.default_rng([self._seed, 1]))

    def compute_tables(self) -> dict[str, pd.DataFrame]:
        """Compute the summary tables that apply to this fit, by name."""
        names = ["event_counts"] * self._is_joint + ["sensitivity"] * bool(self._joint_estimator)
        return {name: getattr(self, name) for name in ["checks", *names]}

    @property
    def plots(self) -> list[str]:
        """The names of the plots that apply to this fit."""
        names = ["marker_residuals", "marker_curves", "variogram"] if self._marker_models else []
        names += ["event_curves", "event_residuals"] * self._is_joint
        names += ["recurrence_curves"] * self._has_recurrences
        return names + ["sensitivity"] * bool(self._joint_estimator and len(self.sensitivity))

    def plot(self, name: str) -> Figure:
        """Plot one table.

        Parameters
        ----------
        name
            One of `plots`.

        Returns
        -------
        matplotlib.figure.Figure

        Raises
        ------
        InputError
            If the plot is unknown, or does not apply to this fit.
        """
        if name not in PLOTS:
            raise InputError(f"There is no plot '{name}'. {suggest_choice(name, PLOTS)}")
        return PLOTS[name](getattr(self, name), self._marker_models)

    def write_html(
        self,
        path: str | Path,
        *,
        contrast: MarkerContrast = None,
        comparison: Comparison | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write a self-contained page with the fit and its diagnostics.

        Parameters
        ----------
        path
            The output file.
        contrast
            As in `Fit.hazard_ratios`.
        comparison
            A result of `simstudy.compare` to include.
        overwrite
            Whether to replace an existing file.

        Raises
        ------
        InputError
            If `path` exists and `overwrite` is false.
        """
        check_overwrite(path, overwrite=overwrite)
        tables = self.compute_tables()
        report_progress("Drawing")
        figures = {name: self.plot(name) for name in self.plots}
        page = render_fit_page(self.fit, self.cohort, tables, figures, contrast, comparison)
        with write_atomically(path) as temporary:
            temporary.write_text(page, encoding="utf-8")

    def _repr_html_(self) -> str:
        return render_notebook_html(FormattedTable.from_frame(self.checks))

    def __repr__(self) -> str:
        rows = self.checks.itertuples(index=False, name=None)
        return "\n".join(f"{result:<7} {check}: {finding}" for check, result, finding in rows)

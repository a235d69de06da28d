"""Selection among mixed models by AIC."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, format_list
from simstudy.core.fit import Fit
from simstudy.core.model import Model
from simstudy.estimators.mixed import Mixed
from simstudy.formula.expression import Expression
from simstudy.formula.parser import parse_terms, split_formula
from simstudy.io.cohorts.reader import read_cohort
from simstudy.io.tables import TableSource
from simstudy.models.longitudinal import MixedModel
lazy from simstudy.rendering.tables import FormattedTable, render_notebook_html

type Candidates = Mapping[str, str | Mapping[str, str]] | Sequence[str]
"""Marker formulas or, by name, formulas or tables with `marker` and `random`."""


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """Candidate models fitted by maximum likelihood, as `select_model` returns them.

    Attributes
    ----------
    table
        A row for each candidate, by increasing AIC: `parameters`, `loglik`, `aic`, `delta_aic`,
        the Akaike `weight` and `failure`.
    fits
        The converged fits, by candidate name.
    best
        The name of the candidate with the lowest AIC.
    """

    table: pd.DataFrame
    fits: Mapping[str, Fit[MixedModel]]
    best: str

    @property
    def fit(self) -> Fit[MixedModel]:
        """The fit with the lowest AIC."""
        return self.fits[self.best]

    def __repr__(self) -> str:
        return self.table.dropna(axis="columns", how="all").round(3).to_string()

    def _repr_html_(self) -> str:
        table = self.table.dropna(axis="columns", how="all").reset_index()
        return render_notebook_html(FormattedTable.from_frame(table, "Candidates by AIC."))


def select_model(
    visits: Cohort | TableSource,
    patients: TableSource | None = None,
    *,
    candidates: Candidates,
    **layout: Any,
) -> Selection:
    """Fit each candidate to the same visits, and rank them by AIC.

    Restricted likelihoods cannot compare fixed effects, so the fits are by maximum likelihood.

    Parameters
    ----------
    visits, patients
        The cohort's tables, or a `Cohort`. Outcomes are optional.
    candidates
        Marker formulas, or a mapping from names to formulas or to tables with `marker` and
        `random`. The default random effects are an intercept and a slope.
    **layout
        Column options, as in `simstudy.fit`.

    Returns
    -------
    Selection
        The best `fit`, all the `fits`, and a `table` of their AICs.

    Raises
    ------
    InputError
        If the tables have defects, or the candidates differ in their response.
    FitError
        If no candidate converges.
    """
    estimators = build_candidate_estimators(candidates)
    if not isinstance(visits, Cohort):
        factors = [factor for mixed in estimators.values() for factor in _list_factors(mixed)]
        response = str(next(iter(estimators.values())).marker).partition("~")[0]
        visits = read_cohort(
            visits,
            patients,
            model=Model(f"{response} ~ time"),
            keep=[name for factor in factors for name in factor.variables],
            categories=[name for f in factors if f.coding == "C" for name in f.variables],
            need_outcomes=False,
            **layout,
        )
    fits, rows = {}, dict[str, tuple[int | None, float, float, str | None]]()
    for name, estimator in estimators.items():
        try:
            (fit,) = estimator.fit_markers(visits)
            if not fit.converged:
                raise FitError(fit.reason or "not converged")
            fits[name] = replace(fit, cohort=visits)  # for `likelihood_ratio_test`
            rows[name] = (len(fit.parameters), fit.loglik, fit.aic, None)
        except FitError as error:
            rows[name] = (None, np.nan, np.nan, str(error))
    if not fits:
        raise FitError("no candidate fits", " ".join(f"{n}: {row[-1]}" for n, row in rows.items()))
    columns = ["parameters", "loglik", "aic", "failure"]
    table = pd.DataFrame.from_dict(rows, "index", columns=columns).sort_values("aic", kind="stable")
    table.insert(3, "delta_aic", table["aic"] - table["aic"].min())
    relative_likelihood = np.exp(-table["delta_aic"] / 2)
    table.insert(4, "weight", relative_likelihood / np.nansum(relative_likelihood))
    return Selection(table.rename_axis("model"), fits, str(table.index[0]))


def build_candidate_estimators(candidates: Candidates) -> dict[str, Mixed]:
    if isinstance(candidates, str) or not candidates:
        raise InputError("candidates must be a list of formulas, or a mapping from names to them.")
    if not isinstance(candidates, Mapping):
        candidates = {formula: formula for formula in candidates}
    estimators = {}
    for name, candidate in candidates.items():
        parts = {"marker": candidate} if isinstance(candidate, str) else dict(candidate)
        if not isinstance(parts.get("marker", ""), str):
            raise InputError(f"candidates.{name} must have one marker formula, as text.")
        options = {"marker": "", "random": "time", **parts, "reml": False}
        estimators[name] = Mixed.parse(options, f"candidates.{name}")
    responses = {split_formula(str(mixed.marker))[0] for mixed in estimators.values()}
    if len(responses) > 1:
        raise InputError(f"candidates need one response; got {format_list(sorted(responses))}.")
    return estimators


def _list_factors(estimator: Mixed) -> list[Expression]:
    formulas = split_formula(str(estimator.marker))[1], str(estimator.random)
    return [factor for formula in formulas for term in parse_terms(formula) for factor in term]

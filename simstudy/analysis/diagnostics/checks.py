"""Diagnostic checks. Each flags only a departure that is both significant and large."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from simstudy.analysis.diagnostics.bins import assign_bins, compute_bin_means
from simstudy.analysis.diagnostics.summaries import ALL_PATIENTS
from simstudy.analysis.markers import compute_marker_moments
from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import format_list
from simstudy.core.fit import Fit
from simstudy.core.hazard_ratios import list_term_columns
from simstudy.core.parameters import ParameterKey
from simstudy.estimators.formulas import build_hazard_design
from simstudy.models.longitudinal import MixedModel
from simstudy.models.processes import RECURRENT

MAX_PLAUSIBLE_AIC_CHANGE = 4
_SIGNIFICANCE_LEVEL = 0.001  # small, as a fit has over a dozen checks
_NORMAL_MASS_BEYOND_3_SD = 0.0027


class _Remedies(NamedTuple):
    """The advice for residuals with a trend in level, an unequal spread, or outliers."""

    level: str = "Try other covariates or random effects."
    spread: str = "Try other covariates or random effects, and sandwich SEs."
    outliers: str = "Check the data, and use sandwich SEs."


_CONTINUOUS_REMEDIES = _Remedies(
    "Try a transformed marker, such as its log.", "Try a transformed marker, and sandwich SEs."
)
_OVERDISPERSION_REMEDY = "Try family='negative_binomial'."
_REMEDIES_BY_FAMILY = {
    "gaussian": _CONTINUOUS_REMEDIES._replace(
        outliers="Check the data. Then try family='student_t', variability=True or sandwich SEs."
    ),
    "student_t": _CONTINUOUS_REMEDIES,
    "binomial": _Remedies(),
    "poisson": _Remedies(spread=_OVERDISPERSION_REMEDY, outliers=_OVERDISPERSION_REMEDY),
    "negative_binomial": _Remedies(),
}


class Finding(NamedTuple):
    """A row of `Diagnostics.checks`. The thresholds behind `is_flagged` are in the manual."""

    check: str
    is_flagged: bool
    text: str
    remedy: str = ""

    def format_row(self) -> tuple[str, str, str]:
        if self.is_flagged:
            return self.check, "WARNING", f"{self.text} {self.remedy}".strip()
        return self.check, "ok", self.text


def check_fit(fit: Fit, cohort: Cohort) -> Iterator[Finding]:
    """Check the convergence, the SEs and the number of events per coefficient."""
    yield Finding("convergence", not fit.converged, f"{fit.reason or 'Converged'}.".capitalize())
    missing = [name for name, se in zip(fit.parameters, fit.se, strict=True) if not 0 < se < np.inf]
    remedy = "A variance on its boundary has none: try fewer random effects."
    text = f"No SE for {format_list(missing)}." if missing else "Every parameter has an SE."
    yield Finding("missing SEs", bool(missing), text, remedy)

    events = {cause: int((cohort.status == k).sum()) for k, cause in enumerate(cohort.causes, 1)}
    events[""], events["visits"] = int(np.count_nonzero(cohort.status)), len(cohort.visit_time)
    events["dropout"] = 0 if cohort.dropout is None else int(cohort.dropout.sum())
    events[RECURRENT] = len(cohort.recurrences or ())
    keys = [key for key in fit.keys if key.is_hazard_coefficient and key.process in events]
    if not keys:
        return
    sds = _compute_covariate_sds(fit, cohort)
    # The SE of an uncorrelated covariate's coefficient is 1 / (SD sqrt(events)).
    if inflation := {
        key.name: se * sds[term] * math.sqrt(events[key.process])
        for key, se in zip(fit.keys, fit.se, strict=True)
        if key in keys and (term := key._replace(process="")) in sds and math.isfinite(se)
    }:
        name = max(inflation, key=inflation.__getitem__)
        text = f"The SE of {name} is {inflation[name]:.1f} times that of an uncorrelated covariate."
        yield Finding("size of SEs", inflation[name] > 5, text, "It is nearly collinear.")
    ratios = {x: events[x] / count for x, count in Counter(key.process for key in keys).items()}
    process = min(ratios, key=ratios.__getitem__)
    text = f"{ratios[process]:,.0f} for each coefficient{process and f' of {process}'}."
    remedy = "Estimates may be too large and intervals too short. Use fewer terms."
    yield Finding("events", ratios[process] < 10, text, remedy)


def _compute_covariate_sds(fit: Fit, cohort: Cohort) -> dict[ParameterKey, float]:
    if cohort.model is None:
        return {}
    design, matrix = build_hazard_design(cohort, cohort.model.hazard)
    sds, varying = {}, {"time", *cohort.covariate_paths}
    for name, sd in zip(design.names, matrix[: len(cohort)].std(axis=0), strict=True):
        key = ParameterKey("hazard", name)
        # The SD at exit of a column that varies in time is not its SD within the risk sets.
        if all(varying.isdisjoint(column.variables) for column in list_term_columns(key)):
            sds[key] = sd
    for name in (names := cohort.model.markers):
        key = ParameterKey("assoc", "value", marker=name if len(names) > 1 else "")
        sds[key] = compute_marker_moments(fit, cohort, name)[1]
    return sds


def check_residuals(
    models: Sequence[MixedModel], tables: Sequence[pd.DataFrame]
) -> Iterator[Finding]:
    """Check that each marker's drawn residuals are independent and standard normal."""
    for model, residuals in zip(models, tables, strict=True):
        suffix = f" ({model.response})" * (len(models) > 1)
        for finding in _check_marker_residuals(model, residuals):
            yield finding._replace(check=finding.check + suffix)


def _check_marker_residuals(model: MixedModel, residuals: pd.DataFrame) -> Iterator[Finding]:
    error = residuals["drawn_residual"].to_numpy()
    deciles = assign_bins(residuals["drawn"].to_numpy())
    remedies = _REMEDIES_BY_FAMILY[model.family.name]
    for variable, codes, remedy in (
        (
            "time",
            assign_bins(residuals["time"].to_numpy()),
            "Try a nonlinear trajectory: ns(time, 3).",
        ),
        ("fitted values", deciles, remedies.level),
    ):
        means = compute_bin_means(codes, error)
        max_mean = np.abs(means).max()
        is_flagged = _is_significant(means**2 * np.bincount(codes)) and max_mean > 0.1
        text = f"Their mean differs from 0 by up to {max_mean:.2f} SD."
        yield Finding(f"residuals against {variable}", is_flagged, text, remedy)

    variances = compute_bin_means(deciles, error**2)
    low, high = np.sqrt([variances.min(), variances.max()])
    statistics = (variances - np.mean(error**2)) ** 2 * np.bincount(deciles) / np.var(error**2)
    text = f"The SD ranges from {low:.2f} to {high:.2f} times the model's over the fitted values."
    is_flagged = _is_significant(statistics) and high > 1.3 * low
    yield Finding("residual spread", is_flagged, text, remedies.spread)

    if model.family.name == "poisson":  # the other counts and sigma have a parameter for this
        variance = np.mean(error**2)
        is_significant = _is_significant(np.array([(variance - 1) ** 2 * len(error) / 2]))
        text = f"The variance of the residuals is {variance:.2f} times the model's."
        yield Finding("overdispersion", is_significant and variance > 1.1, text, remedies.spread)

    observed, expected = int((np.abs(error) > 3).sum()), _NORMAL_MASS_BEYOND_3_SD * len(error)
    text = f"{observed:,} of {len(error):,} lie beyond 3 SD, where {expected:,.0f} are expected."
    is_flagged = observed > 2 * expected + 4 * math.sqrt(expected) + 1
    yield Finding("outlying residuals", is_flagged, text, remedies.outliers)

    ids = residuals["id"].to_numpy()
    products = (error[1:] * error[:-1])[ids[1:] == ids[:-1]]
    if len(products):
        rho = products.mean() / np.mean(error**2)
        is_flagged = _is_significant(np.array([rho**2 * len(products)])) and abs(rho) > 0.1
        text = f"The residual autocorrelation between successive visits is {rho:z.2f}."
        allows_serial = model.family.name == "gaussian" and not model.has_serial_errors
        remedy = "Try more random effects" + ", or serial='exponential'" * allows_serial
        yield Finding("serial correlation", is_flagged, text, f"{remedy}.")


def _is_significant(squared_z_scores: FloatArray) -> bool:
    return bool(chdtrc(len(squared_z_scores), squared_z_scores.sum()) < _SIGNIFICANCE_LEVEL)


def check_events(counts: pd.DataFrame) -> Finding:
    """Check the observed event count with the largest Pearson residual."""
    counts = counts[counts["expected"] > 0]
    squares = ((counts["observed"] - counts["expected"]) ** 2 / counts["expected"]).to_numpy()
    row = counts.iloc[squares.argmax()]
    is_significant = row["expected"] >= 5 and _is_significant(squares.max(keepdims=True))
    group = "" if row["group"] == ALL_PATIENTS else f"where {row['by']} is {row['group']}, "
    process = "" if row["process"] == "event" else f" ({row['process']})"
    text = f"Largest discrepancy {group}{row['period']}: {row['observed']:,} observed and "
    text += f"{row['expected']:,.1f} expected{process}."
    remedy = "Add that column to the hazard, make its effect nonlinear, or use it as strata."
    return Finding("events by group", is_significant and abs(row["ratio"] - 1) > 0.1, text, remedy)


def check_sensitivity(table: pd.DataFrame) -> Iterator[Finding]:
    """Check the shifts under each change, except those of variants with a much higher AIC."""
    original_se = table[table["change"] == "nothing"].set_index("parameter")["se"].dropna()
    table = table[(table["change"] != "nothing") & table["parameter"].isin(original_se.index)]
    table = table[table["se"].notna() | (table["failure"] != "")]
    for change, rows in table.groupby("change", sort=False):
        fitted, check = rows[rows["failure"] == ""].reset_index(), f"other {change}"
        plausible = fitted[fitted["aic_change"] < MAX_PLAUSIBLE_AIC_CHANGE]
        if fitted.empty:
            yield Finding(check, True, f"No refit succeeded: {rows['failure'].iloc[0]}.")
        elif change == "SEs":
            ratios = (fitted["se"] / fitted["parameter"].map(original_se)).to_numpy()
            ratio = ratios[np.abs(np.log(ratios)).argmax()]
            text = f"The {fitted['to'][0]} SE of an association is {ratio:.2f} times this fit's."
            yield Finding(check, not 2 / 3 < ratio < 3 / 2, text, "Report the larger.")
        elif plausible.empty:
            yield Finding(check, False, "Every alternative has a clearly higher AIC.")
        else:
            row = plausible.iloc[plausible["shift"].abs().argmax()]
            best = plausible.iloc[plausible["aic_change"].argmin()]
            shift, is_better = abs(row["shift"]), bool(best["aic_change"] < -10)
            text = f"{row['parameter']} changes by up to {shift:.2f} SE ({row['to']})."
            text += f" AIC is {-best['aic_change']:,.0f} lower with {best['to']}." * is_better
            is_flagged = is_better or shift > (0.05 if change == "quadrature" else 1)
            yield Finding(check, is_flagged, text, "Prefer that model, or report both.")

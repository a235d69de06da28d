"""Fits as text for the terminal, and as an HTML page that identifies no patient."""

import math
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
lazy from matplotlib.figure import Figure

from simstudy.analysis.comparison import Comparison
from simstudy.core.cohort import Cohort
from simstudy.core.fit import Fit
from simstudy.core.hazard_ratios import MarkerContrast
from simstudy.core.model import Model
from simstudy.core.options import Options
lazy from simstudy.rendering.page import render_page

HAZARD_RATIO_CAVEAT = "A hazard ratio is not a risk ratio, and not a causal effect."


def format_headline(name: str, fit: Fit, show_likelihood: bool) -> str:
    """Format the estimator's name, the counts, the convergence status and optionally the AIC."""
    counts = ", ".join(f"{count:,} {unit}" for unit, count in fit.counts.items())
    parts = [counts, "converged" if fit.converged else f"NOT CONVERGED ({fit.reason})"]
    if show_likelihood and math.isfinite(fit.loglik):
        prefix = "restricted " if "REML" in fit.likelihood else ""
        prefix = "partial " if fit.likelihood == "partial" else prefix
        parts.append(f"{prefix}log-likelihood {fit.loglik:.3f}, AIC {fit.aic:.1f}")
    return f"{name}: {'; '.join(filter(None, parts))}"


def format_hazard_ratios(fit: Fit, contrast: MarkerContrast) -> list[str]:
    """Format a sentence for each association, and for each covariate that interacts with one."""
    definitions = fit.define_hazard_ratios(contrast)
    associations = {name for name, ratio in definitions.items() if ratio.is_association}
    sentences = []
    for definition in definitions.values():
        if not associations.isdisjoint(definition.weights):
            text = str(fit.evaluate_hazard_ratio(definition))
            suffix = f"; {definition.adjustment}" if definition.adjusted_for else ""
            sentences.append(text[0].upper() + text[1:] + suffix)
    return sentences


def merge_notes(fits: Mapping[str, Fit]) -> list[str]:
    """List each note once, prefixed by its estimators' names unless all of them have it."""
    estimators_by_note: dict[str, list[str]] = {}
    for name, fit in fits.items():
        for note in fit.notes:
            estimators_by_note.setdefault(note, []).append(name)
    return [
        note if len(names) == len(fits) else f"{', '.join(names)}: {note}"
        for note, names in estimators_by_note.items()
    ]


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Round a table for display, drop its empty columns and spell out its headings."""
    table = table.round({"shift": 2, "aic_change": 1, "expected": 1, "ratio": 2})
    empty_columns = [name for name in table if len(table) and (table[name] == "").all()]
    headings = {"aic_change": "AIC change", "hazard_ratio": "estimate"}
    return table.drop(columns=empty_columns).rename(columns=headings)


def render_fit_page(
    fit: Fit,
    cohort: Cohort,
    tables: Mapping[str, pd.DataFrame],
    figures: Mapping[str, Figure],
    contrast: MarkerContrast,
    comparison: Comparison | None,
) -> str:
    """Render a fit with its diagnostic `tables` and `figures`, and any other estimators."""
    method = getattr(fit, "method", None)
    settings: dict[str, object] = {}
    if isinstance(method, Options):
        included = {"baseline", "association", *method.model_fields_set}
        settings = method.model_dump(include=included, exclude_none=True)
    if cohort.model:
        settings = _list_formulas(cohort.model) | settings
    if comparison and len(comparison.fits) + len(comparison.failures) == 1:
        comparison = None
    markers = cohort.model.markers if cohort.model else {}
    compared_fits = comparison.fits if comparison else {}
    return render_page(
        Path(__file__).with_name("fit.html"),
        title=f"A model of {' and '.join(markers)}" if markers else "A model of the hazard",
        fit=fit,
        headline=format_headline(fit.estimator, fit, show_likelihood=True),
        settings={name: _format_setting(value) for name, value in settings.items()},
        ratios=format_hazard_ratios(fit, contrast) if fit.converged else [],
        ratio_table=format_table(fit.hazard_ratios(contrast) if fit.converged else pd.DataFrame()),
        caveat=HAZARD_RATIO_CAVEAT,
        notes=merge_notes(compared_fits) if comparison else fit.notes,
        comparison=comparison,
        compared_ratios=[
            f"{name}: {sentence}"
            for name, compared_fit in compared_fits.items()
            for sentence in format_hazard_ratios(compared_fit, contrast)
        ],
        tables={name: format_table(table) for name, table in tables.items()},
        flagged=tables["checks"].query("result != 'ok'").to_dict("records"),
        figures=figures,
    )


def _list_formulas(model: Model) -> dict[str, object]:
    """Return the formulas by option. A mapping by marker includes the markers with defaults."""
    markers, formulas = model.markers, {"marker": model.marker, "hazard": model.hazard}
    by_marker = {
        option: {name: str(getattr(marker, option)) for name, marker in markers.items()}
        if isinstance(value := getattr(model, option), Mapping)
        else value
        for option in ("random", "centre", "family")
        if markers and (option != "family" or any(x.has_family for x in markers.values()))
    }
    return formulas | by_marker


def _format_setting(value: object) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name}: {_format_setting(x)}" for name, x in value.items() if x)
    return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value) or "none"

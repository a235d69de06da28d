"""The default formulas of the estimators for a simulated cohort."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.estimands import DISCONTINUED
from simstudy.core.model import Model
from simstudy.formula.parser import get_formula_variables, split_formula
from simstudy.simulation.mechanism import Mechanism, prefix_errors
from simstudy.simulation.scenario import RECURRENT
from simstudy.simulation.terms import ScenarioTerm


def build_default_model(mechanism: Mechanism) -> Model:
    """Return the true model less its hidden terms; `analysis` overrides it."""
    analysis, trajectories = mechanism.scenario.analysis, mechanism.trajectories
    hidden = mechanism.hidden_covariates
    if trajectories.discontinuation:
        hidden |= {DISCONTINUED}  # the default analysis follows the treatment-policy strategy

    def format_visible(terms: Iterable[ScenarioTerm], has_intercept: bool = True) -> str:
        return _format_terms([t for t in terms if not t.covariates & hidden], has_intercept)

    def format_submodel(terms: Collection[ScenarioTerm]) -> str:
        text = format_visible(terms, ScenarioTerm() in terms)
        return (text if ScenarioTerm() in terms else f"0 + {text}") if text else "1"

    _validate_analysis(mechanism)
    markers = trajectories.markers
    offsets = {name: f" + offset(log({x}))" for name, x in mechanism.exposure_columns.items()}
    formulas = analysis.marker or tuple(
        f"{name} ~ {format_submodel(marker.fixed)}{offsets.get(name, '')}"
        for name, marker in markers.items()
    )
    random, centre, family = {}, {}, {}
    for name, submodel in Model(formulas).markers.items():
        if name in markers and markers[name].family.name != "gaussian":
            family[name] = markers[name].family.name
        # A transformed marker, such as log(bmi), has the defaults of the marker that it reads.
        variable = get_formula_variables(submodel.formula)[0]
        source = markers.get(variable, markers[trajectories.first_marker])
        random[name], centre[name] = format_submodel(source.sd), source.centre
    if isinstance(analysis.random, str):
        random = dict.fromkeys(random, analysis.random)
    else:
        random |= analysis.random or {}
    events = (*mechanism.causes, RECURRENT) if mechanism.recurrent else mechanism.causes
    hazard_terms = [term for name in events for term in mechanism.processes[name].covariates]
    # A term in time alone is part of the baseline hazard.
    hazard = format_visible(term for term in hazard_terms if term.covariates)
    hazard = hazard if analysis.hazard is None else analysis.hazard
    with prefix_errors("analysis"):
        model = Model(formulas, hazard, random, centre)
    return replace(model, family=family) if family else model


def _validate_analysis(mechanism: Mechanism) -> None:
    scenario, hidden = mechanism.scenario, mechanism.hidden_covariates
    columns = [*mechanism.trajectories.markers, "time", *scenario.time_varying]
    columns += [DISCONTINUED] if mechanism.trajectories.discontinuation else []
    columns += mechanism.exposure_columns.values()
    columns += [*mechanism.fixed_columns, *(n for n in mechanism.covariates if n not in hidden)]
    for key, given in scenario.analysis:
        formulas = given.values() if isinstance(given, dict) else given or ()
        with prefix_errors(f"analysis.{key}"):
            for formula in [given] if isinstance(given, str) else formulas:
                if key == "marker":
                    split_formula(formula)
                for name in set(get_formula_variables(formula)) - set(columns):
                    hint = suggest_choice(name, columns)
                    raise InputError(f"there is no column '{name}'. {hint}")


def _format_terms(terms: Collection[ScenarioTerm], has_intercept: bool) -> str:
    """Return a formula with these columns.

    A condition is made numeric where a formula would otherwise add a column for FALSE.
    """
    margins = {frozenset(column.text for column in term.columns) for term in terms}
    margins |= {frozenset()} if has_intercept else set()
    numeric = {
        column.text
        for term in terms
        for column in term.columns
        if frozenset(other.text for other in term.columns) - {column.text} not in margins
        and column.factor.expression.is_logical({})
    } - {column.text for term in terms for column in term.columns if column.label}
    texts = (
        ":".join(f"as.numeric({c.text})" if c.text in numeric else c.text for c in term.columns)
        for term in terms
    )
    return " + ".join(filter(None, dict.fromkeys(texts)))

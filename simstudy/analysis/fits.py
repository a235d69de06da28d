"""`simstudy.fit`: read the tables with `io`, then pass the cohort to the estimator."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from simstudy.analysis.ratio_context import compute_ratio_context
from simstudy.core.cohort import Cohort
from simstudy.core.defects import DefectList
from simstudy.core.errors import FitError, InputError, format_list, suggest_choice
from simstudy.core.fit import Fit
from simstudy.core.hazard_ratios import HazardRatioContext
from simstudy.core.model import HazardOnlyModel, Model
from simstudy.core.parameters import parse_parameter_names
from simstudy.core.protocols import Estimator
from simstudy.estimators.formulas import FormulaOptions
from simstudy.estimators.mixed import Mixed
from simstudy.io.cohorts.families import check_discrete_markers, check_undeclared_families
from simstudy.io.cohorts.layout import CohortLayout, format_option
from simstudy.io.cohorts.reader import read_cohort
from simstudy.io.tables import TableSource
from simstudy.models.joint import JointModel
from simstudy.models.longitudinal import MixedModel
from simstudy.plugins.estimators import create_estimator_input, load_estimator
from simstudy.plugins.registry import ESTIMATORS, get_built_in_estimator
lazy from simstudy.estimators.cox import Cox

_FORMULAS = ("marker", "hazard", "random", "centre", "family")
_GROUP_OPTIONS = ("strata", "cluster")
_ALIASES = {"visit_process": "visits"}  # `visits` is the first argument of `fit`
_TABLES = ("time_varying", "recurrent_events")
_DATA_OPTIONS = frozenset([*_FORMULAS, *_TABLES, *CohortLayout.model_fields, "keep"])


@dataclass(frozen=True, eq=False, repr=False)
class CohortFit(Fit[JointModel | MixedModel | None]):
    """A fit with its `cohort`, and with the estimator as `method`, so that it can be repeated."""

    method: Estimator | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ratio_context is None:
            del vars(self)["ratio_context"]  # the field's default would hide the cached property

    @cached_property  # type: ignore[misc]
    def ratio_context(self) -> HazardRatioContext | None:
        """Computed on first access, so that a fit without hazard ratios does not pay for it."""
        if self.cohort is None:
            return None
        is_built_in = isinstance(self.method, FormulaOptions)
        strata = getattr(self.method, "strata", None) if is_built_in else None
        return compute_ratio_context(self, self.cohort, strata)


def fit(
    visits: TableSource | Cohort,
    patients: TableSource | None = None,
    *,
    marker: str | Sequence[str] | None = None,
    hazard: str | None = None,
    random: str | Mapping[str, str] | None = None,
    family: str | Mapping[str, str] | None = None,
    time_varying: TableSource | None = None,
    recurrent_events: TableSource | None = None,
    estimator: object = "joint",
    seed: int = 0,
    **options: Any,
) -> CohortFit:
    """Fit a model to DataFrames, files or a `Cohort`.

    Parameters
    ----------
    visits, patients
        The two tables, one long table, or a `Cohort`.
    marker
        A formula such as ``"fev1 ~ time*severe + age_c"``, or a list with one for each marker.
        The estimator "cox" needs none, and then the patients table suffices.
    hazard, random
        The right-hand sides of the hazard's covariates and of the random effects. `random`, like
        the option `centre`, may be a mapping by marker.
    family
        "gaussian", "student_t", "binomial", "poisson" or "negative_binomial", or a mapping by
        marker. A marker that holds only 0 and 1 has no default.
    time_varying
        A table of id, time and exogenous covariates, whose values hold until the patient's next
        row; or one of (start, stop] intervals. It may be the visits table.
    recurrent_events
        A table of id, time and, optionally, the end of each episode, such as an exacerbation.
    estimator
        A built-in's name, "file.py:name", a function or an object.
    seed
        For an estimator that draws random numbers.
    **options
        The estimator's, such as ``baseline="weibull"``, `recurrent`, `variability` or `serial`;
        those of `read_cohort`, such as ``id="patient"``; and `keep`, a list of further columns
        to read. The joint model's `visits` option is called `visit_process` here.

    Returns
    -------
    Fit
        A converged fit.

    Raises
    ------
    InputError
        If a table, formula or option cannot be used.
    FitError
        If the data cannot support the model. Its `fit` holds any estimates that did not converge.
    """
    options |= {"marker": marker, "hazard": hazard, "random": random, "family": family}
    options |= {"time_varying": time_varying, "recurrent_events": recurrent_events}
    data_options, estimator_options = split_options(options)
    (method,) = load_estimators({"": estimator}, estimator_options).values()
    if isinstance(method, FormulaOptions) and (formulas := _get_given_formulas(method)):
        method = method.model_copy(update=dict.fromkeys(formulas))
        data_options = formulas | data_options
    cohort = load_cohort([method], visits, patients, data_options)
    return fit_cohort(method, cohort, seed)


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split into the options of the data and those of the estimator, dropping any None."""
    given = {_ALIASES.get(name, name): x for name, x in options.items() if x is not None}
    return {name: given.pop(name) for name in list(given) if name in _DATA_OPTIONS}, given


def load_estimators(
    references: Mapping[str, object], options: Mapping[str, Any]
) -> dict[str, Estimator]:
    """Load estimators. A built-in gets its options, and a plug-in all options if it is alone."""
    if not references:
        raise InputError("Name at least one estimator.")
    accepted: dict[str, Collection[str]] = {}
    for name, reference in references.items():
        if isinstance(reference, str) and reference in ESTIMATORS:
            accepted[name] = _list_option_names(reference)
        else:
            accepted[name] = options if len(references) == 1 else ()
    for key in options:
        if not any(key in names for names in accepted.values()):
            choices = [choice for names in accepted.values() for choice in names]
            hint = suggest_choice(key, [*choices, *sorted(_DATA_OPTIONS)])
            raise InputError(
                f"'{key}' is not an option of {format_list(references.values())}. {hint}"
            )
    return {
        name: load_estimator(
            reference, {key: options[key] for key in options if key in accepted[name]}
        )
        for name, reference in references.items()
    }


@cache
def _list_option_names(built_in_name: str) -> tuple[str, ...]:
    return tuple(get_built_in_estimator(built_in_name).model_fields)


def _get_given_formulas(method: FormulaOptions) -> dict[str, Any]:
    return {name: value for name in _FORMULAS if (value := vars(method).get(name)) is not None}


def load_cohort(
    methods: Sequence[Estimator],
    visits: TableSource | Cohort,
    patients: TableSource | None,
    options: Mapping[str, Any],
) -> Cohort:
    """Read the cohort with its formulas, and with every column that `methods` need."""
    layout = {name: value for name, value in options.items() if name not in _FORMULAS}
    keep = layout.pop("keep", ())
    built_in = [method for method in methods if isinstance(method, FormulaOptions)]
    formulas = FormulaOptions.parse({name: options[name] for name in _FORMULAS if name in options})
    if isinstance(visits, Cohort):
        if patients is not None or layout:
            extra = format_list(layout) or "patients"
            raise InputError(f"A Cohort has been read already, so {extra} cannot apply to it.")
        cohort = replace(visits, model=formulas.resolve_model(visits.model))
        defects = DefectList()
        check_discrete_markers(cohort, defects)
        check_undeclared_families(cohort, defects)
        defects.raise_if_any()
    else:
        variables = [name for method in built_in for name in getattr(method, "variables", ())]
        groups = [vars(method).get(key) for method in built_in for key in _GROUP_OPTIONS]
        cohort = read_cohort(
            visits,
            patients,
            model=_create_model(formulas, methods),
            keep=[*([keep] if isinstance(keep, str) else keep), *variables],
            categories=[name for name in groups if name],
            keep_all=len(built_in) < len(methods),  # a plug-in may read any column
            need_outcomes=any(
                not isinstance(method, Mixed) and getattr(method, "needs_outcomes", True)
                for method in methods
            ),
            check_cohort=check_undeclared_families,
            **layout,
        )
    for method in built_in:
        _check_outcomes(method, cohort)
    return cohort


def _create_model(formulas: FormulaOptions, methods: Sequence[Estimator]) -> Model:
    if formulas.marker is not None:
        return Model(**_get_given_formulas(formulas))
    if not all(isinstance(method, Cox) for method in methods):
        raise InputError(
            "Give the marker's formula, such as marker='fev1 ~ time + age' (--marker)."
        )
    return HazardOnlyModel(hazard=formulas.hazard or "")


def _check_outcomes(method: FormulaOptions, cohort: Cohort) -> None:
    if vars(method).get("competing") and len(cohort.causes) < 2 and cohort.status.any():
        raise InputError(
            f"Competing causes need two or more, and none were found. Name their column as "
            f"{format_option('cause')}; or, if the event column holds them, give "
            f"{format_option('censored')}."
        )
    if vars(method).get("dropout") and cohort.dropout is None:
        raise InputError(f"`dropout` needs dropout times. Give {format_option('dropout_time')}.")


def fit_cohort(method: Estimator, cohort: Cohort, seed: int = 0) -> CohortFit:
    """Run an estimator and attach the cohort. Raise `FitError` unless it converges."""
    is_shared = isinstance(method, FormulaOptions) and cohort.truth is None  # it needs no copy
    estimator_input = cohort if is_shared else create_estimator_input(method, cohort)
    needs_rng = not isinstance(method, FormulaOptions) or method.needs_rng
    rng: Any = np.random.default_rng(seed) if needs_rng else None  # 4% of a mixed model's time
    result = method.fit(estimator_input, rng)
    notes = [*cohort.notes, *result.notes]
    if isinstance(method, FormulaOptions):
        if (model := method.resolve_model(cohort.model)) is not cohort.model:
            cohort = replace(cohort, model=model)
        notes += _describe_unused_outcomes(result, cohort)
    else:  # only the cohort's causes distinguish `hazard.death.age` from a column `death.age`
        result = replace(result, keys=parse_parameter_names(result.parameters, cohort.causes))
    values = {name: getattr(result, name) for name in Fit.__dataclass_fields__}
    values.update(notes=tuple(dict.fromkeys(notes)), cohort=cohort, ratio_context=None)
    cohort_fit = CohortFit(**values, method=method)
    if not result.converged:
        detail = "The estimates did not converge, and must not be reported. Simplify the model."
        reason = result.reason or "not converged"
        raise FitError(reason, " ".join([detail, *result.notes]), cohort_fit)
    return cohort_fit


def _describe_unused_outcomes(result: Fit, cohort: Cohort) -> list[str]:
    notes = []
    if len(cohort.causes) > 1 and any(
        x.is_hazard_coefficient and not x.process for x in result.keys
    ):
        notes.append(
            f"The causes {format_list(cohort.causes)} are pooled as one event. For "
            f"cause-specific hazards, give {format_option('competing', True)}."
        )
    if cohort.recurrences and all(key.process != "recurrent" for key in result.keys):
        notes.append("This model does not use the recurrent events.")
    return notes

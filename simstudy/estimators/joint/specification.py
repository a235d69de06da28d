"""From options to a joint model's specification, on a cohort or on stated values."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from simstudy.core import limits
from simstudy.core.arrays import Columns
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, format_list, suggest_choice
from simstudy.core.model import Model, check_marker_names
from simstudy.estimators.formulas import (
    build_hazard_design,
    reduce_measurements,
    split_marker_formula,
)
from simstudy.estimators.identifiability import check_distinct_markers
from simstudy.estimators.joint.options import HazardOptions, JointOptions, RecurrentOptions
from simstudy.formula.design import Design
from simstudy.formula.parser import get_formula_variables, parse_terms
from simstudy.likelihood.data import JointData
from simstudy.models.associations import ASSOCIATIONS, Variability
from simstudy.models.baselines import BASELINES
from simstudy.models.families import FAMILIES
from simstudy.models.hazard import Association, Hazard
from simstudy.models.joint import JointModel, JointSpecification
from simstudy.models.longitudinal import LongitudinalSubmodel
from simstudy.models.markers import MarkerSet, get_marker_set
from simstudy.models.processes import (
    COMPOSITE,
    DROPOUT,
    RECURRENT,
    VISITS,
    EventHistory,
    build_renewal_path,
    get_event_history,
)


def build_joint_data(options: JointOptions, cohort: Cohort) -> JointData:
    """Specify the model, with its levels and knots from `cohort`."""
    model = options.resolve_model(cohort.model)
    if options.recurrent is None and cohort.recurrences is not None:
        options = options.model_copy(update={"recurrent": RecurrentOptions()})
    variable_markers = _list_variable_markers(options, model)
    serial_markers = options.list_serial_markers(model)
    statistics = tuple(
        reduce_measurements(cohort, formula, name in variable_markers, name in serial_markers)
        for name, formula in model.markers.items()
    )
    submodels = tuple(sums.marker for sums in statistics)
    if len(submodels) > 1:
        check_distinct_markers(list(model.markers), cohort)
    variables = {name for x in submodels for name in (*x.fixed.variables, *x.random.variables)}
    variables.update(options.variables, get_formula_variables(model.hazard))
    for name in variables.intersection(cohort.measurements).difference(
        cohort.covariates, cohort.covariate_paths
    ):
        raise InputError(
            f"'{name}' changes from visit to visit, but a joint model needs its value between "
            "visits too. Pass the visits table as `time_varying` (--time-varying), or model it as "
            "a further `marker`."
        )
    for name in cohort.covariate_paths.keys() & {options.strata, options.cluster}:
        raise InputError(f"`strata` and `cluster` must be fixed in time, and '{name}' varies.")
    if options.competing and len(cohort.causes) < 2:
        raise InputError("Competing causes need a column that gives each event's cause.")
    processes = {}
    for name, formula in _get_hazard_formulas(
        options, model, cohort.causes if options.competing else ()
    ).items():
        history = get_event_history(name, cohort)
        if not len(history.event_time):
            raise FitError("no events", f"No patient has the outcome '{name}' during follow-up.")
        if name == RECURRENT and _is_gap_time(options):  # the times that the baseline's knots suit
            renewals = build_renewal_path(cohort).evaluate(*history[2:])
            history = history._replace(event_time=history.event_time - renewals)
        processes[name] = build_hazard_design(cohort, formula)[0], history
    markers = _build_marker_set(
        options, model, submodels, variables.intersection(cohort.covariate_paths)
    )
    specification = _specify_model(options, markers, cohort.covariates, processes)
    return JointData(specification, cohort, statistics)


def build_stated_model(
    options: JointOptions,
    values: Mapping[str, float],
    causes: Sequence[str] = (),
    time_varying: Iterable[str] = (),
) -> JointModel:
    """Build the model that has `values`, named as in a fit. Its covariates are numeric."""
    model = options.resolve_model(None)
    hazard_formulas = _get_hazard_formulas(options, model, causes)
    parts = [(*split_marker_formula(x), x) for x in model.markers.values()]
    formulas = [formula for _, terms, _, x in parts for formula in (terms, x.random)]
    formulas += hazard_formulas.values()
    if options.strata or any(
        x.needs_data for formula in formulas for term in parse_terms(formula) for x in term
    ):
        raise InputError(
            "A stated model has no data to take levels or knots from. Write categories as 0/1 "
            "columns, and give splines their knots and bounds."
        )
    variables = (name for formula in formulas for name in get_formula_variables(formula))
    columns = {name: np.ones(1) for name in (*options.variables, *variables)}
    no_history = EventHistory(np.empty(0), np.empty(0), np.empty(0, np.int64), np.empty(0))
    processes = {
        name: (Design.from_data(formula, columns, intercept=False), no_history)
        for name, formula in hazard_formulas.items()
    }
    variable_markers = _list_variable_markers(options, model)
    serial_markers = options.list_serial_markers(model)
    submodels = tuple(
        LongitudinalSubmodel(
            response,
            Design.from_data(terms, columns),
            Design.from_data(x.random, columns),
            family=FAMILIES[x.family],
            offset=offset,
            has_variability=response in variable_markers,
            has_serial_errors=response in serial_markers,
        )
        for response, terms, offset, x in parts
    )
    markers = _build_marker_set(options, model, submodels, time_varying)
    specification = _specify_model(options, markers, columns, processes)

    names = specification.names
    for name in set(values) - set(names):
        raise InputError(f"The model has no parameter '{name}'. {suggest_choice(name, names)}")
    if missing := [name for name in names if name not in values]:
        raise InputError(f"Give a value for {format_list(missing, 30)}.")
    reported = np.array([values[name] for name in names], dtype=float)
    if not np.isfinite(reported).all():
        raise InputError("Every value must be a finite number.")
    theta = specification.from_reported(reported)
    return JointModel(specification, theta, np.zeros((len(theta), len(theta))))


def _list_variable_markers(options: JointOptions, model: Model) -> Sequence[str]:
    """Return the markers that have a random log sigma."""
    if not options.variability:
        return ()
    eligible = [name for name, x in model.markers.items() if FAMILIES[x.family].has_sigma]
    names = eligible if options.variability is True else options.variability
    check_marker_names("variability", names, model.markers)
    if not (names and set(names) <= set(eligible)):
        raise InputError(
            "`variability` is a random error SD, which a binary or count marker does not have: its "
            "mean determines its variance. Name only gaussian or student_t markers."
        )
    return names


def _is_gap_time(options: JointOptions) -> bool:
    return isinstance(options.recurrent, RecurrentOptions) and options.recurrent.time_scale == "gap"


def _build_marker_set(
    options: JointOptions,
    model: Model,
    submodels: tuple[LongitudinalSubmodel, ...],
    time_varying: Iterable[str],
) -> MarkerSet:
    centres = tuple(marker.centre for marker in model.markers.values())
    has_frailty = isinstance(options.recurrent, RecurrentOptions) and options.recurrent.frailty
    markers = get_marker_set(
        submodels, centres, not options.correlated, frozenset(time_varying), has_frailty
    )
    limits.check_limit(
        limits.MAX_RANDOM_EFFECTS,
        markers.effect_count,
        "random effects",
        "Shorten `random`.",
    )
    return markers


def _get_hazard_formulas(
    options: JointOptions, model: Model, causes: Sequence[str]
) -> dict[str, str]:
    """Return each process's covariates, with the terminal processes first."""
    for name in {COMPOSITE, RECURRENT, DROPOUT, VISITS}.intersection(causes):
        raise InputError(f"A cause cannot be called '{name}'. Rename it.")
    formulas = dict.fromkeys(causes or [COMPOSITE], model.hazard)
    for name in (RECURRENT, DROPOUT, VISITS):
        if form := getattr(options, name):
            formulas[name] = model.hazard if form.hazard is None else form.hazard
    return formulas


def _specify_model(
    options: JointOptions,
    markers: MarkerSet,
    covariates: Columns,
    processes: Mapping[str, tuple[Design, EventHistory]],
) -> JointSpecification:
    hazards = []
    for name, (design, history) in processes.items():
        form = getattr(options, name) if name in (RECURRENT, DROPOUT, VISITS) else options
        strata, event_count = None, len(history.event_time)
        if options.strata and form is options:
            strata = Design.from_data(f"0 + C(`{options.strata}`)", covariates)
            counts = strata.build_matrix(covariates, len(history.end))[history.event_patient].sum(
                axis=0
            )
            if not (event_count := int(counts.min())):
                level = strata.factors[0].levels[counts.argmin()]
                raise FitError(
                    "no events",
                    f"No patient with {options.strata} = {level} has the outcome '{name}'. "
                    "Merge strata.",
                )
        baseline = BASELINES[form.baseline].from_events(form.knots, history.event_time, event_count)
        associations = _build_associations(form, options.lag or 0.0, markers, covariates)
        is_gap_time = name == RECURRENT and _is_gap_time(options)
        hazards.append(Hazard(name, baseline, design, strata, associations, markers, is_gap_time))
    specification = JointSpecification(markers, tuple(hazards))
    remedy = "Use fewer terms, strata or knots."
    limits.check_limit(limits.MAX_JOINT_PARAMETERS, len(specification.keys), "parameters", remedy)
    remedy = "Use fewer associations, causes or random effects."
    limits.check_limit(
        limits.MAX_QUADRATURE_DIMENSIONS, specification.rank, "dimensions of quadrature", remedy
    )
    return specification


def _build_associations(
    form: HazardOptions, lag: float, markers: MarkerSet, covariates: Columns
) -> tuple[Association, ...]:
    if isinstance(form.association, dict):
        check_marker_names("association", form.association, [x.response for x in markers.submodels])
    associations = []
    for index, marker in enumerate(markers.submodels):
        pairs = form.list_associations(marker.response)
        if marker.has_variability and isinstance(form, JointOptions | RecurrentOptions):
            is_missing = pairs and (Variability.name, "") not in pairs
            pairs += [(Variability.name, "")] if is_missing else []
        for name, formula in pairs:
            # As in a formula, a category keeps all its levels unless the main effect is there too.
            has_all_levels, modifier = (name, "") not in pairs, None
            if formula:
                if (markers.time_varying | {"time"}).intersection(get_formula_variables(formula)):
                    raise InputError(
                        f"In '{name}:{formula}', an association can interact only with patients' "
                        "covariates that are fixed in time."
                    )
                modifier = Design.from_data(
                    "0 + " * has_all_levels + formula, covariates, intercept=has_all_levels
                )
            associations.append(Association(ASSOCIATIONS[name].from_lag(lag), modifier, index))
    return tuple(associations)

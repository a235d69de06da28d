"""Whether one fitted model is a special case of another.

Names cannot decide it: `time` lies in `ns(time, 3)`, and two splines with equal names can have
different knots. So each linear predictor of the smaller model is evaluated on the data, and must
lie in the column space of the larger model's.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
import pandas as pd
lazy from scipy.linalg import block_diag

from simstudy.analysis.markers import get_marker_models, get_marker_names
from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.errors import InputError, format_list
from simstudy.core.fit import Fit
from simstudy.estimators.cox import Landmark, LastValue, RegressionCalibration, Separate, TwoStage
from simstudy.estimators.cox.regression import CoxOptions
from simstudy.estimators.formulas import build_hazard_design
from simstudy.models.hazard import FRAILTY_SD
from simstudy.models.joint import JointModel
from simstudy.models.longitudinal import (
    evaluate_response,
    get_censoring,
    get_visit_columns,
    select_measured_visits,
)
from simstudy.models.markers import FRAILTY, LOG_SIGMA
from simstudy.models.processes import RECURRENT

_RELATIVE_TOLERANCE = 1e-6
_MIN_EVALUATION_COUNT = 4000
_LIMITING_FAMILIES = {"student_t": "gaussian", "negative_binomial": "poisson"}
"""The family that each becomes as its shape goes to infinity."""


class NullHypothesis(NamedTuple):
    """Where the smaller model lies in the parameter space of the larger."""

    is_on_boundary: bool = False
    extra_df: int = 0
    """The further degrees of freedom that cover associations with an effect of no variance."""


def check_nesting(null_fit: Fit, alternative_fit: Fit) -> NullHypothesis:
    """Check that two fits have the same data, and that the first is nested in the second.

    Returns
    -------
    NullHypothesis

    Raises
    ------
    InputError
        Naming the data or terms that differ.
    """
    small, large = _SortedFit(null_fit), _SortedFit(alternative_fit)
    for name in sorted(small.cohort.covariate_paths.keys() & large.cohort.covariate_paths):
        _check_same_table(small.list_changes(name), large.list_changes(name), f"changes of {name}")
    if isinstance(small.method, CoxOptions) and isinstance(large.method, CoxOptions):
        _check_same_table(small.outcomes, large.outcomes, "patients")
        _check_cox_nesting(small, large)
        return NullHypothesis()
    _check_same_visits(small, large)
    if small.marker_models and large.marker_models:
        has_larger_errors = _check_error_nesting(small, large)
        beta_map, effect_map = _map_marker_models(small, large)
        extra_df = 0
        if isinstance(null_fit.model, JointModel):
            _check_same_table(small.outcomes, large.outcomes, "patients")
            if RECURRENT in null_fit.model.processes:
                _check_same_table(small.recurrences, large.recurrences, "recurrent events")
            if small.has_correlated_markers and not large.has_correlated_markers:
                _raise_not_nested("only the smaller model has `correlated` markers")
            _check_hazard_nesting(small, large, beta_map, effect_map)
            extra_df = _count_extra_df(null_fit.model, cast("JointModel", alternative_fit.model))
        has_more_variances = small.variance_count < large.variance_count
        return NullHypothesis(has_larger_errors or has_more_variances, extra_df)
    # A user's estimator exposes only its parameter names.
    _check_same_table(small.outcomes, large.outcomes, "patients")
    if missing := [name for name in null_fit.parameters if name not in alternative_fit.parameters]:
        _raise_not_nested(f"the larger model lacks {format_list(missing)}")
    return NullHypothesis()


class _SortedFit:
    """A fit with an order of its patients and visits that is independent of the input's."""

    def __init__(self, fit: Fit) -> None:
        if (cohort := fit.cohort) is None:
            raise InputError(
                "A likelihood-ratio test checks the data of both fits, and a saved fit has none. "
                "Give two results of simstudy.fit."
            )
        self.fit, self.cohort, self.marker_models = fit, cohort, get_marker_models(fit)
        self.method: Any = getattr(fit, "method", None)
        self.patient_order = np.argsort(cohort.ids.astype(str))
        self.has_association = any(key.block == "assoc" for key in fit.keys)

    @property
    def has_correlated_markers(self) -> bool:
        markers = cast("JointModel", self.fit.model).specification.markers
        return len(markers) > 1 and not markers.is_block_diagonal

    @property
    def variance_count(self) -> int:
        """The number of random effects, with any random log sigma and frailty."""
        return sum(key.block == "sd" for key in self.fit.keys)

    @property
    def recurrences(self) -> pd.DataFrame:
        table = cast("pd.DataFrame", self.cohort.recurrent_events)
        return table.astype({"id": str}).sort_values(["id", "time"])

    @cached_property
    def visits(self) -> list[pd.DataFrame]:
        """Each marker's sorted `id`, `time` and `marker`, indexed by its measured visits."""
        tables = []
        for name in [x.response for x in self.marker_models] or get_marker_names(self.cohort):
            cohort = select_measured_visits(name, self.cohort)
            columns = {
                "id": cohort.ids.astype(str)[cohort.visit_patient],
                "time": cohort.visit_time,
                "marker": evaluate_response(name, cohort),
            }
            if (censoring := get_censoring(name, cohort)) is not None:
                columns["censoring"] = censoring
            tables.append(pd.DataFrame(columns).sort_values(list(columns)))
        return tables

    def list_changes(self, name: str) -> pd.DataFrame:
        """Return a time-varying covariate's value at time 0, and its changes in follow-up."""
        cohort, path = self.cohort, self.cohort.covariate_paths[name]
        patient_index, time = path.list_changes()
        is_within = (time > 0) & (time < cohort.time[patient_index])
        patient_index = np.append(np.arange(len(cohort)), patient_index[is_within])
        time = np.append(np.zeros(len(cohort)), time[is_within])
        ids, values = cohort.ids.astype(str)[patient_index], path.evaluate(patient_index, time)
        return pd.DataFrame({"id": ids, "time": time, "value": values}).sort_values(["id", "time"])

    def sample_times(self, rng: np.random.Generator) -> tuple[IntArray, FloatArray]:
        """Return indices in `patient_order`, and times: each exit, and random earlier ones."""
        patient_count = len(self.cohort)
        rank = np.tile(np.arange(patient_count), max(2, _MIN_EVALUATION_COUNT // patient_count))
        time = self.cohort.time[self.patient_order][rank]
        time[patient_count:] *= rng.random(len(time) - patient_count)
        return rank[time > 0], time[time > 0]

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        cohort, processes = self.cohort, {key.process for key in self.fit.keys}
        columns: dict[str, Any] = {
            "id": cohort.ids.astype(str),
            "entry": cohort.entry_times,
            "time": cohort.time,
            "event": cohort.status > 0,
            "cause": "",
        }
        if processes.intersection(cohort.causes):
            columns["cause"] = np.array(["", *cohort.causes])[cohort.status]
        if processes & {"dropout", "visits"}:
            columns |= {"dropout": cohort.dropout, "dropout_time": cohort.dropout_time}
        return pd.DataFrame(columns).iloc[self.patient_order]

    def evaluate_marker_designs(self, index: int) -> list[FloatArray]:
        """Return the fixed and random design matrices of a marker at its sorted visits."""
        model, order = self.marker_models[index], self.visits[index].index.to_numpy()
        columns = get_visit_columns(select_measured_visits(model.response, self.cohort))
        return [
            design.build_matrix(columns, len(order))[order]
            for design in (model.fixed, model.random)
        ]

    def evaluate_offset(self, index: int) -> FloatArray:
        """Return the offset of a marker at its sorted visits."""
        model, order = self.marker_models[index], self.visits[index].index.to_numpy()
        return model.evaluate_offset(select_measured_visits(model.response, self.cohort)).take(
            order
        )


def _raise_not_nested(cause: str) -> NoReturn:
    raise InputError(f"The models are not nested: {cause}. Compare them by AIC, if at all.")


def _check_same_visits(small: _SortedFit, large: _SortedFit) -> None:
    if len(small.visits) != len(large.visits):
        names = (format_list(get_marker_names(x.cohort)) for x in (small, large))
        raise InputError(f"The fits have different markers: {' against '.join(names)}.")
    for first, second in zip(small.visits, large.visits, strict=True):
        _check_same_table(first, second, "visits")


def _check_same_table(first: pd.DataFrame, second: pd.DataFrame, table_name: str) -> None:
    for name in dict.fromkeys([*first, *second]):
        if not (name in first and name in second and _are_equal(first[name], second[name])):
            raise InputError(
                f"The fits are of different data: `{name}` of the {table_name} differs. "
                "Fit both models to one cohort, with the same `competing`."
            )


def _are_equal(first: pd.Series, second: pd.Series) -> bool:
    if len(first) == len(second) and first.dtype == second.dtype == float:
        return np.allclose(first, second, rtol=1e-10, atol=0)  # a CSV round trip can lose a digit
    return np.array_equal(first, second)


def _project_columns(
    columns: FloatArray, basis: FloatArray, names: Sequence[str], description: str
) -> FloatArray:
    """Solve ``basis @ coefficients = columns``, or raise for the columns outside the span."""
    norms = np.linalg.norm(basis, axis=0)
    norms[norms == 0] = 1.0
    coefficients: FloatArray = np.linalg.lstsq(basis / norms, columns)[0] / norms[:, None]
    residual_norms = np.linalg.norm(columns - basis @ coefficients, axis=0)
    is_outside = residual_norms > _RELATIVE_TOLERANCE * np.linalg.norm(columns, axis=0)
    if is_outside.any():
        outside = format_list(np.array(names)[is_outside])
        _raise_not_nested(f"the larger model cannot reproduce the {description} {outside}")
    return coefficients


def _check_error_nesting(small: _SortedFit, large: _SortedFit) -> bool:
    """Check the distributions of the measurements. Return whether a larger one has more shapes."""
    has_more_parameters = False
    for index, null in enumerate(small.marker_models):
        alternative = large.marker_models[index]
        families = null.family.name, alternative.family.name
        if families[0] not in (families[1], _LIMITING_FAMILIES.get(families[1])):
            _raise_not_nested(
                f"'{null.response}' is {families[0]} in one, and {families[1]} in the other"
            )
        if not np.allclose(small.evaluate_offset(index), large.evaluate_offset(index)):
            _raise_not_nested(f"the offsets of '{null.response}' differ")
        if null.has_serial_errors and not alternative.has_serial_errors:
            _raise_not_nested(f"only the smaller model has `serial` errors in '{null.response}'")
        if null.has_variability and not alternative.has_variability:
            _raise_not_nested(f"only the smaller model has `variability` in '{null.response}'")
        has_more_parameters |= len(null.error_names) < len(alternative.error_names)
    return has_more_parameters


def _count_extra_df(small: JointModel, large: JointModel) -> int:
    """Return `NullHypothesis.extra_df` for an added frailty or random log sigma.

    As the variance of such an effect goes to 0, its associations can grow without bound. So near
    the null it is a special case of a free random effect in each hazard that it enters, and the
    parameters of those effects bound the distribution of the statistic.
    """
    null, alternative = small.specification.markers, large.specification.markers
    if null.has_frailty and not alternative.has_frailty:
        _raise_not_nested("only the smaller model has a `frailty`")
    adds_frailty = alternative.has_frailty and not null.has_frailty
    added_count = len(alternative.log_sigma_effects) - len(null.log_sigma_effects)
    if not (adds_frailty or added_count):
        return 0
    hazard_count = len(large.causes) + (RECURRENT in large.processes)
    extra_df = hazard_count * (hazard_count + 1) // 2 - adds_frailty * hazard_count
    if added_count:  # unlike a frailty, it is correlated with the other effects
        extra_df += hazard_count * (len(alternative.random_effects) - added_count)
    return extra_df


def _map_marker_models(small: _SortedFit, large: _SortedFit) -> tuple[FloatArray, FloatArray]:
    """Return the matrices that map the small model's fixed and random effects to the large's."""
    beta_maps, effect_maps = [], []
    for index, model in enumerate(small.marker_models):
        fixed, random = small.evaluate_marker_designs(index)
        fixed_basis, random_basis = large.evaluate_marker_designs(index)
        prefix = f"{model.response} " * (len(small.marker_models) > 1)
        beta_maps.append(
            _project_columns(fixed, fixed_basis, model.fixed.names, f"{prefix}marker terms")
        )
        effect_maps.append(
            _project_columns(random, random_basis, model.random.names, f"{prefix}random effects")
        )
    return block_diag(*beta_maps), block_diag(*effect_maps)


def _check_hazard_nesting(
    small: _SortedFit, large: _SortedFit, beta_map: FloatArray, effect_map: FloatArray
) -> None:
    """Compare log hazards along the same trajectories, at random times and random effects."""
    rng, model = np.random.default_rng(0), cast("JointModel", small.fit.model)
    beta, effect_count = np.concatenate([x.beta for x in model.markers]), effect_map.shape[1]
    rank, time = small.sample_times(rng)
    # Unlike the fitted covariance, which can be singular, these draws span every direction.
    scales = [
        (marker.sigma if marker.family.has_sigma else 1.0)
        / np.sqrt(np.mean(small.evaluate_marker_designs(index)[1] ** 2, axis=0))
        for index, marker in enumerate(model.markers)
    ]
    effects = rng.standard_normal((len(time), effect_count)) * np.concatenate(scales)

    def evaluate_columns(
        sorted_fit: _SortedFit, process: str, beta: FloatArray, effects: FloatArray
    ) -> tuple[list[str], FloatArray]:
        """Return a process's coefficient names, and the column of the log hazard for each.

        Those of a frailty and of a random log sigma are left out, as the options determine them.
        """
        model, columns = cast("JointModel", sorted_fit.fit.model), []
        index = model.processes.index(process)
        hazard, keys = model.hazards[index], model.specification.keys
        indices = [
            i
            for i in range(len(keys))[model.specification.hazard_slices[index]]
            if keys[i] != FRAILTY_SD
            and not (keys[i].block == "assoc" and keys[i].term in (FRAILTY, LOG_SIGMA))
        ]
        covariates, patient_index = (
            hazard.get_covariates(sorted_fit.cohort),
            sorted_fit.patient_order[rank],
        )
        is_at_risk = np.ones(len(time), bool)
        if process == RECURRENT:
            is_at_risk = time > hazard.get_renewal_times(covariates, patient_index, time)
        arguments = process, covariates, patient_index[is_at_risk], time[is_at_risk]
        for theta in np.eye(len(model.theta))[indices]:
            theta[: len(beta)] = beta
            offsets, loadings = replace(model, theta=theta).compute_log_hazard(*arguments)
            columns.append(
                offsets + np.vecdot(loadings[:, : effects.shape[1]], effects[is_at_risk])
            )
        return [keys[i].name for i in indices], np.transpose(columns)

    for process in model.processes:
        names, columns = evaluate_columns(small, process, beta, effects)
        _, basis = evaluate_columns(large, process, beta_map @ beta, effects @ effect_map.T)
        _project_columns(columns, basis, names, "hazard terms")
        basis = basis / np.linalg.norm(basis, axis=0).clip(1e-300)
        if len(effect_map) > effect_count and np.linalg.matrix_rank(basis, rtol=1e-9) < len(
            basis.T
        ):
            raise InputError(
                "The test has no chi-squared distribution: an association of the larger model is "
                "not identified without its added random effect. Test `random` and "
                "`association` in separate steps."
            )


def _check_cox_nesting(small: _SortedFit, large: _SortedFit) -> None:
    if isinstance(small.method, Landmark) or isinstance(large.method, Landmark):
        raise InputError(
            "A likelihood-ratio test does not apply to `landmark` fits. Use the larger fit's "
            "intervals, or its `contrast` method."
        )
    if not np.array_equal(_encode_strata(small), _encode_strata(large)):
        _raise_not_nested("their `strata` differ")
    if not np.allclose(_get_risk_start(small), _get_risk_start(large), rtol=1e-10, atol=0):
        _raise_not_nested("one starts the time at risk at entry, and one at the first visit")
    if small.has_association:
        _check_same_visits(small, large)
        marker_types = {(type(x.method), _is_step_function(x)) for x in (small, large)}
        if len(marker_types) > 1 or not large.has_association:
            _raise_not_nested("the marker enters their hazards in different ways")
        if isinstance(
            small.method, TwoStage | RegressionCalibration
        ):  # the covariate is the fitted curve
            _map_marker_models(small, large)
            _map_marker_models(large, small)
    sample = small.sample_times(np.random.default_rng(0))
    (names, columns), (_, basis) = (_evaluate_cox_columns(x, *sample) for x in (small, large))
    _project_columns(columns, np.column_stack([np.ones(len(basis)), basis]), names, "hazard terms")


def _is_step_function(sorted_fit: _SortedFit) -> bool:
    """Whether a Cox model's marker is undefined until a patient's first visit."""
    if isinstance(sorted_fit.method, LastValue | Separate):
        return sorted_fit.has_association
    return getattr(sorted_fit.method, "carry_forward", False)


def _get_risk_start(sorted_fit: _SortedFit) -> FloatArray:
    outcomes = sorted_fit.outcomes
    start: FloatArray = outcomes["entry"].to_numpy()
    for visits in sorted_fit.visits if _is_step_function(sorted_fit) else ():
        first_visit = outcomes["id"].map(visits.groupby("id")["time"].min())
        start = np.maximum(start, first_visit.fillna(outcomes["time"]).to_numpy())
    return start


def _encode_strata(sorted_fit: _SortedFit) -> IntArray:
    """Number the strata by first appearance, so that equal partitions have equal codes."""
    if sorted_fit.method.strata is None:
        return np.zeros(len(sorted_fit.cohort), dtype=np.int64)
    values = sorted_fit.cohort.covariates[sorted_fit.method.strata]
    return pd.factorize(values[sorted_fit.patient_order])[0]


def _evaluate_cox_columns(
    sorted_fit: _SortedFit, rank: IntArray, time: FloatArray
) -> tuple[Sequence[str], FloatArray]:
    cohort = sorted_fit.cohort
    design, _ = build_hazard_design(cohort, sorted_fit.method.resolve_model(cohort.model).hazard)
    covariates = cohort.get_covariates(left_limits=True)
    matrix = design.evaluate_over_time(covariates, sorted_fit.patient_order[rank], time)
    # The baseline hazard absorbs the functions of time alone, so they have no coefficient.
    fitted_terms = {key.term for key in sorted_fit.fit.keys if key.block == "hazard"}
    indices = [index for index, name in enumerate(design.names) if name in fitted_terms]
    return [design.names[index] for index in indices], matrix[:, indices]

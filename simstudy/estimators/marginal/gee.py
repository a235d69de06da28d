"""Generalised estimating equations with an independence working correlation and weights."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, field_validator

from simstudy.core.arrays import BoolArray, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, format_list, suggest_choice
from simstudy.core.estimands import Estimand, MeanDifference, UnsupportedEstimandError
from simstudy.core.fit import Fit
from simstudy.core.inference import Interval
from simstudy.estimators.identifiability import check_full_rank
from simstudy.estimators.marginal.design import MarginalModel, MarginalOptions, MarginalRows
from simstudy.estimators.marginal.weights import VisitIntervals
from simstudy.estimators.mixed import ClusterOptions
from simstudy.estimators.standardisation import standardise_linear_predictor
from simstudy.formula.parser import get_formula_variables
from simstudy.models.longitudinal import get_visit_columns

_MIN_EXIT_COUNT = 10  # fewer cannot support a Cox model


def _split_processes(value: Any) -> Any:
    if isinstance(value, str):
        return [] if value == "none" else [name.strip() for name in value.split(",")]
    return value


type _Processes = Annotated[
    tuple[Literal["dropout", "event", "visits"], ...], BeforeValidator(_split_processes)
]


@dataclass(frozen=True, eq=False)
class GeeModel(MarginalModel):
    """A marginal model, with the weights under which it was fitted."""

    weights: FloatArray
    """One for each measurement that was used, in order of patient and time."""


class WeightedGee(MarginalOptions, ClusterOptions):
    """Weighted least squares, with sandwich SEs that treat the weights as known.

    References
    ----------
    Robins, Rotnitzky and Zhao (1995). Journal of the American Statistical Association 90, 106-121.

    Lin, Scharfstein and Rosenheck (2004). Journal of the Royal Statistical Society B 66, 791-813.
    """

    weighting: _Processes | None = None
    """The processes whose weights are estimated and multiplied. The default is "dropout", or none
    if `weights` is given."""
    weights: str | None = None
    """A column of given weights, for each visit or for each patient."""
    weight_covariates: str | None = None
    """The covariates of the Cox models, at the latest visit. The default is the marker and the
    covariates of its formula."""

    @field_validator("weight_covariates")
    @classmethod
    def _validate_weight_covariates(cls, formula: str | None) -> str | None:
        if formula is not None and not get_formula_variables(formula):
            raise ValueError("name a covariate, such as 'fev1 + age', or set weighting='none'.")
        return formula

    @property
    def processes(self) -> tuple[str, ...]:
        """`weighting`, with its default."""
        if self.weighting is None:
            return () if self.weights else ("dropout",)
        return self.weighting

    @property
    def needs_outcomes(self) -> bool:  # type: ignore[override]
        return bool(self.processes)

    @property
    def variables(self) -> tuple[str, ...]:
        """The columns that the options name outside the marker formula."""
        given = [self.weights] if self.weights else []
        return *given, *get_formula_variables(self.weight_covariates or "")

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit[GeeModel]:
        self.check_fixed_in_time(cohort, "cluster")
        rows = self.build_rows(*self.select_rows(cohort))
        weights, notes = self._estimate_weights(rows)
        if self.weights:
            weights *= _read_weights(rows, self.weights)
        weighted_matrix = rows.matrix * weights[:, None]
        gram = weighted_matrix.T @ rows.matrix
        check_full_rank(gram, rows.model.design.names, "marker")
        bread = np.linalg.inv(gram)
        residuals = rows.response - rows.matrix @ rows.least_squares_beta
        correction = bread @ (residuals @ weighted_matrix)
        residuals -= rows.matrix @ correction

        patient = rows.patient
        scores = [np.bincount(patient, x * residuals, len(cohort)) for x in weighted_matrix.T]
        influence = np.column_stack(scores) @ bread
        _check_leverage(rows, weighted_matrix, bread)
        counts = rows.counts
        if self.cluster:
            influence = self.sum_influence(influence, cohort, np.unique(patient))
            counts["clusters"] = len(influence)
        model = GeeModel(rows.model.response, rows.model.design, rows.model.times, weights)
        return Fit.from_covariance(
            [key.name for key in model.keys],
            rows.least_squares_beta + correction,
            influence.T @ influence,
            keys=model.keys,
            estimator="weighted_gee",
            notes=(*rows.notes, *notes),
            counts=counts,
            model=model,
        )

    def estimate_estimand(self, estimand: Estimand, fit: Fit[GeeModel], cohort: Cohort) -> Interval:
        """Estimate a mean difference, under the strategies that the weights correspond to."""
        if isinstance(estimand, MeanDifference):
            self._check_strategy(estimand, fit.model)
        differences = fit.model.compute_differences(estimand, cohort)
        assert fit.covariance is not None
        df = fit.counts.get("clusters", np.inf) - 1
        clusters = cohort.covariates[self.cluster] if self.cluster else None
        return standardise_linear_predictor(differences, fit.estimate, fit.covariance, df, clusters)

    def _check_strategy(self, estimand: MeanDifference, model: GeeModel) -> None:
        is_matched = (estimand.strategy == "while_alive") != ("event" in self.processes)
        if not (is_matched or self.weights):  # given weights may correspond to any strategy
            raise UnsupportedEstimandError(
                "weighted_gee targets 'while_alive' unless `weighting` includes 'event', and the "
                f"other strategies if it does; the estimand has '{estimand.strategy}'."
            )
        covariates = [x for x in model.design.variables if x not in ("time", estimand.treatment)]
        if estimand.strategy == "while_alive" and covariates:
            raise UnsupportedEstimandError(
                "The arms' survivors differ in their covariates, so 'while_alive' needs an "
                f"unadjusted model. Move {format_list(covariates)} from `marker` to "
                "`weight_covariates`."
            )

    def _estimate_weights(self, rows: MarginalRows) -> tuple[FloatArray, list[str]]:
        """Return the product of the processes' weights for each row, and notes on them."""
        if not self.processes:
            return np.ones(len(rows.time)), []
        model = rows.model
        is_column = model.response in rows.measured.measurements
        terms = [f"`{model.response}`" if is_column else model.response]
        terms += [f"`{name}`" for name in model.design.variables if name != "time"]
        intervals = VisitIntervals(rows.measured, self.weight_covariates or " + ".join(terms))
        log_weights = np.zeros(len(rows.is_used))
        notes = []
        for process, has_exit in self._list_exits(rows).items():
            exit_count = intervals.count_exits(has_exit)
            if exit_count >= _MIN_EXIT_COUNT:
                log_weights += intervals.compute_exit_log_weights(process, has_exit)
            elif exit_count:
                notes.append(
                    f"The weights omit {process}: it affects {exit_count} patient(s), and a Cox "
                    f"model needs {_MIN_EXIT_COUNT}."
                )
        if "visits" in self.processes:
            log_weights += intervals.compute_intensity_log_weights()
        weights = np.exp(log_weights[rows.is_used])
        notes.append(f"The estimated weights run from {weights.min():.3g} to {weights.max():.3g}.")
        return weights, notes

    def _list_exits(self, rows: MarginalRows) -> dict[str, BoolArray]:
        """Return the patients whose measurements end early, by each cause that is weighted."""
        cohort = rows.measured
        has_dropout = np.zeros(len(cohort), bool) if cohort.dropout is None else cohort.dropout
        # The end of the study is no exit, and would dilute the coefficients.
        is_incomplete = cohort.time < cohort.visit_time.max()
        is_incomplete[rows.patient[rows.time == rows.time.max()]] = False
        exits = {}
        if "dropout" in self.processes:
            exits["dropout"] = has_dropout
            exits["censoring"] = is_incomplete & ~has_dropout & (cohort.status == 0)
        if "event" in self.processes:
            exits["the event"] = ~has_dropout & (cohort.status > 0)
        return exits


def _read_weights(rows: MarginalRows, name: str) -> FloatArray:
    columns = get_visit_columns(rows.measured)
    if name not in columns:
        raise InputError(f"`weights` names no column '{name}'. {suggest_choice(name, columns)}")
    values = np.asarray(columns[name])[rows.is_used]
    if values.dtype.kind not in "fiub" or not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"The weights '{name}' must be numbers of at least 0 at every visit.")
    if not values.any():
        raise InputError(f"The weights '{name}' are all 0.")
    return values.astype(float)


def _check_leverage(rows: MarginalRows, weighted_matrix: FloatArray, bread: FloatArray) -> None:
    """Raise if a measurement alone determines a coefficient, whose sandwich SE then omits it."""
    leverage = np.vecdot(weighted_matrix @ bread, rows.matrix)
    if leverage.max() > 1 - 1e-8:
        index = leverage.argmax()
        raise FitError(
            "too few measurements",
            f"The visit of id {rows.measured.ids[rows.patient[index]]} at time "
            f"{rows.time[index]:g} alone determines a coefficient, which then has no sandwich SE. "
            "Merge levels, or group visit times with `visit_windows`.",
        )

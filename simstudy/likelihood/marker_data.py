"""One marker's measurements, split into the part of their log density that the kernels integrate
and the part that does not depend on the random effects."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, cast

import numpy as np
lazy from scipy import special

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.likelihood.kernel_parameters import KernelParameters
from simstudy.likelihood.losses import LossFunction
from simstudy.likelihood.serial import SerialFilter, SerialSums
from simstudy.likelihood.sufficient_statistics import SufficientStatistics
from simstudy.models.families import GAUSSIAN, Binomial, NegativeBinomial, Poisson, StudentT
from simstudy.models.longitudinal import (
    LongitudinalSubmodel,
    evaluate_response,
    get_censoring,
    select_measured_visits,
)
from simstudy.models.markers import MarkerSet
from simstudy.models.serial_errors import SerialErrors
from simstudy.numerics.newton import NewtonState


class MeasurementRows(NamedTuple):
    """Measurements that are not normal given the random effects. The patient is the last axis.

    A row adds ``-(weight + shape_weight x shape) x loss(predictor / scale)`` to the log integrand.
    """

    marker_index: int
    loss: LossFunction
    features: FloatArray
    """(features, rows, patients): Z, X and a column with the coefficient 1. A negative binomial
    also has a column of ones, whose coefficient is minus its log size."""
    weights: FloatArray
    shape_weights: FloatArray
    event_sums: FloatArray
    """(features + 2, patients): the part of the log density that is linear in each feature's
    coefficient, in the log scale and in the shape."""


def add_jet(state: NewtonState, pair: slice, jet: FloatArray) -> None:
    """Add a function of the two parameters at `pair`, given its value and derivatives."""
    state.value += jet[0]
    state.gradient[pair] += jet[1:3]
    state.hessian[pair, pair] += (jet[3:5], jet[4:])


@dataclass(frozen=True, eq=False)
class MarkerData:
    """The measurements of the marker at `index`. `statistics` reduces them all, as if normal."""

    markers: MarkerSet
    index: int
    cohort: Cohort
    statistics: SufficientStatistics

    @property
    def marker(self) -> LongitudinalSubmodel:
        return self.markers.submodels[self.index]

    @cached_property
    def _visits(self) -> Cohort:
        return select_measured_visits(self.marker.response, self.cohort)

    @cached_property
    def _is_censored(self) -> BoolArray | None:
        if not self.cohort.censoring:
            return None
        signs = get_censoring(self.marker.response, self._visits)
        if signs is not None and (self.marker.family != GAUSSIAN or self.marker.has_serial_errors):
            raise InputError(
                f"'{self.marker.response}' has values past a detection limit, whose probability "
                "has a closed form only for independent normal errors. Give it the gaussian "
                "`family`, and no `serial` errors."
            )
        return None if signs is None else signs != 0

    @cached_property
    def _exact_visits(self) -> Cohort:
        is_censored = self._is_censored
        return self._visits if is_censored is None else self._visits.select_visits(~is_censored)

    @cached_property
    def _exact_statistics(self) -> SufficientStatistics:
        if self._is_censored is None:
            return self.statistics
        beta = self.statistics.beta
        return SufficientStatistics.from_marker(self.marker, self._exact_visits, beta)

    @cached_property
    def serial_filter(self) -> SerialFilter:
        return SerialFilter.from_marker(self.marker, self._visits, self.statistics.beta)

    @cached_property
    def _filter_visits(self) -> Callable[[float, float, bool], SerialSums]:
        """One evaluation of the likelihood reads the same result twice."""
        compute_sums = self.serial_filter.compute_sums
        return lru_cache(1)(lambda a, b, by_visit: compute_sums(SerialErrors(a, b), by_visit))

    def _compute_serial_sums(self, theta: FloatArray, by_visit: bool = False) -> SerialSums:
        a, b = theta[self.markers.serial_slices[self.index]]
        return self._filter_visits(a, b, by_visit or not self.marker.is_normal)

    def compute_cross_products(self, theta: FloatArray) -> list[FloatArray]:
        """Return the jet of each patient's Z'[Z X y], flattened, if the marker is normal."""
        if not self.marker.is_normal:
            return []
        if self.marker.has_serial_errors:
            sums = self._compute_serial_sums(theta).by_patient.copy()
        else:
            sums = self._exact_statistics.by_patient[None].copy()
        sums[:, :, -1] += self.statistics.beta @ sums[:, :, sums.shape[1] : -1]  # from Z'r to Z'y
        return [sums.reshape(-1, len(self.cohort))]

    def build_rows(self, theta: FloatArray) -> list[MeasurementRows]:
        """Return the measurements that `compute_cross_products` leaves out."""
        if self.marker.is_normal or not self.marker.has_serial_errors:
            return self._independent_rows
        jets = self._compute_serial_sums(theta).whitened.copy()
        jets[:, -1] += self.statistics.beta @ jets[:, len(self.marker.random.names) : -1]
        jets[:, -1] *= -1
        return [self._build_scaled_rows(jets.reshape(-1, jets.shape[-1]))]

    @cached_property
    def _independent_rows(self) -> list[MeasurementRows]:
        rows = [] if self.marker.is_normal else [self._build_exact_rows()]
        if self._is_censored is not None:
            visits = self._visits.select_visits(self._is_censored)
            columns = self.marker.stack_columns(visits)
            columns[-1] *= -1
            columns *= cast("IntArray", get_censoring(self.marker.response, visits))
            rows.append(self._pad_rows(LossFunction.LOG_TAIL, visits, columns))
        return rows

    def _build_exact_rows(self) -> MeasurementRows:
        visits = self._exact_visits
        columns, family = self.marker.stack_columns(visits), self.marker.family
        if family.has_sigma:
            columns[-1] *= -1
            return self._build_scaled_rows(columns)
        columns[-1] = self.marker.evaluate_offset(visits)
        if isinstance(family, NegativeBinomial):  # the weight is count + size
            columns = np.vstack([columns, np.ones(len(self._counts))])
            rows = self._pad_rows(LossFunction.SOFTPLUS, visits, columns, self._counts, 1.0)
        elif isinstance(family, Binomial):
            rows = self._pad_rows(LossFunction.SOFTPLUS, visits, columns)
        else:
            rows = self._pad_rows(LossFunction.EXPONENTIAL, visits, columns)
        for index, column in enumerate(columns * self._counts):
            rows.event_sums[index] = np.bincount(visits.visit_patient, column, len(visits))
        return rows

    def _build_scaled_rows(self, columns: FloatArray) -> MeasurementRows:
        visits = self._exact_visits
        if isinstance(self.marker.family, StudentT):  # the weight is (1 + df) / 2
            rows = self._pad_rows(LossFunction.LOG_SQUARE, visits, columns, 0.5, 0.5)
        else:
            rows = self._pad_rows(LossFunction.SQUARE, visits, columns)
        rows.event_sums[-2] = -np.diff(visits.visit_offsets)
        return rows

    @cached_property
    def _counts(self) -> FloatArray:
        return evaluate_response(self.marker.response, self._visits)

    def _pad_rows(
        self,
        loss: LossFunction,
        visits: Cohort,
        columns: FloatArray,
        weights: FloatArray | float = 1.0,
        shape_weights: float = 0.0,
    ) -> MeasurementRows:
        """Arrange values by visit so that all patients have equally many rows."""
        patient_index = visits.visit_patient
        row_index = np.arange(len(patient_index)) - visits.visit_offsets[patient_index]
        padded = np.zeros((len(columns) + 2, row_index.max(initial=0) + 1, len(visits)))
        padded[:-2, row_index, patient_index] = columns
        padded[-2, row_index, patient_index] = weights
        padded[-1, row_index, patient_index] = shape_weights
        event_sums = np.zeros((len(padded), len(visits)))
        return MeasurementRows(self.index, loss, padded[:-2], padded[-2], padded[-1], event_sums)

    def count_rows(self) -> IntArray | None:
        """Return each patient's number of rows, or None if there are none."""
        if self.marker.is_normal and self._is_censored is None:
            return None
        weights = self._is_censored if self.marker.is_normal else None
        return np.bincount(self._visits.visit_patient, weights, len(self.cohort)).astype(np.int64)

    def add_log_density(self, layout: KernelParameters, total: NewtonState) -> None:
        """Add the part of the log density that does not depend on the random effects."""
        parameters = total.theta
        if self.marker.has_serial_errors:
            log_determinant = self._compute_serial_sums(parameters).log_determinants.sum(axis=1)
            add_jet(total, self.markers.serial_slices[self.index], -log_determinant / 2)
        if not self.marker.is_normal:
            values, slopes, curvatures = self._compute_log_constants(parameters)
            frequencies = self._distinct_values[2]
            total.value += float(frequencies @ values)
            if (index := self.markers.shape_indices.get(self.index)) is not None:
                total.gradient[index] += frequencies @ slopes
                total.hessian[index, index] += frequencies @ curvatures
            return
        statistics, betas = self._exact_statistics, self.markers.beta_slices[self.index]
        sigma, jet = self.markers.sigma_indices[self.index], layout.jet_indices[self.index]
        totals = statistics.total[None]
        if self.marker.has_serial_errors:
            totals = self._compute_serial_sums(parameters).total
        weights = np.append(statistics.beta - parameters[betas], 1.0)
        cross_products, precision = totals @ weights, parameters[jet[0]]
        half_squares, precisions = cross_products @ weights / 2, slice(jet[0], jet[-1] + 1)
        total.value -= statistics.visit_count * (parameters[sigma] + math.log(math.tau) / 2)
        total.value -= precision * half_squares[0]
        total.gradient[sigma] -= statistics.visit_count
        total.gradient[precisions] -= half_squares
        total.gradient[betas] += precision * cross_products[0, :-1]
        total.hessian[betas, betas] -= precision * totals[0, :-1, :-1]
        total.hessian[precisions, betas] += cross_products[:, :-1]
        total.hessian[betas, precisions] += cross_products[:, :-1].T

    def add_scores(
        self, layout: KernelParameters, parameters: FloatArray, scores: FloatArray
    ) -> None:
        """Add each patient's gradient of `add_log_density`."""
        visits, markers = self._exact_visits, self.markers

        def add_by_visit(index: int, values: FloatArray) -> None:
            scores[:, index] += np.bincount(visits.visit_patient, values, len(visits))

        if self.marker.has_serial_errors:
            sums = self._compute_serial_sums(parameters, by_visit=True)
            scores[:, markers.serial_slices[self.index]] -= sums.log_determinants[1:3].T / 2
        if self.marker.family.shape_name:
            slopes = self._compute_log_constants(parameters)[1]
            add_by_visit(markers.shape_indices[self.index], slopes[self._distinct_values[1]])
        if not self.marker.is_normal:
            return
        betas, jet = markers.beta_slices[self.index], layout.jet_indices[self.index]
        weights = np.append(-parameters[betas], 1.0)
        if self.marker.has_serial_errors:
            columns = sums.whitened[:3, -len(weights) :]
            weights[:-1] += self.statistics.beta
        else:
            columns = self.marker.stack_columns(visits)[None, -len(weights) :]
        residuals = weights @ columns
        for beta, column in enumerate(columns[0, :-1], betas.start):
            add_by_visit(beta, parameters[jet[0]] * column * residuals[0])
        add_by_visit(jet[0], -(residuals[0] ** 2) / 2)
        for index, derivative in zip(jet[1:3], residuals[1:], strict=True):
            add_by_visit(index, -residuals[0] * derivative)
        scores[:, markers.sigma_indices[self.index]] -= np.diff(visits.visit_offsets)

    @cached_property
    def _distinct_values(self) -> tuple[FloatArray, IntArray, IntArray]:
        """The distinct counts (or one 0), each visit's index in them, and their frequencies."""
        is_count = isinstance(self.marker.family, Poisson)
        values = self._counts if is_count else np.zeros(len(self._exact_visits.visit_time))
        return np.unique(values, return_inverse=True, return_counts=True)

    def _compute_log_constants(self, parameters: FloatArray) -> FloatArray:
        """Return each distinct value's log constant, and two derivatives in the log shape."""
        counts, family = self._distinct_values[0], self.marker.family
        constants = np.zeros((3, len(counts)))
        if family == GAUSSIAN:
            constants[0] -= math.log(math.tau) / 2
        if isinstance(family, Poisson):
            constants[0] -= special.gammaln(counts + 1)
        if not family.shape_name:
            return constants
        shape = np.exp(parameters[self.markers.shape_indices[self.index]])
        if isinstance(family, StudentT):
            shape, counts = shape / 2, counts + 0.5
            constants[0] -= math.log(math.pi) / 2
        constants[0] += special.gammaln(shape + counts) - special.gammaln(shape)
        constants[1:] += shape * (special.digamma(shape + counts) - special.digamma(shape))
        constants[2] += shape**2 * (special.zeta(2, shape + counts) - special.zeta(2, shape))
        return constants

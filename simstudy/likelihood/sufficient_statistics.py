"""The visits, reduced once to the cross-products that every likelihood needs.

Each column of [Z X y] is a factor that is constant within a patient times one that is not. Few of
the latter are distinct, often only 1, time and y, and only those are evaluated at every visit.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np

from simstudy.core.arrays import Columns, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.formula.design import Design, IndexedColumns, Product, evaluate_products
from simstudy.models.longitudinal import (
    LongitudinalSubmodel,
    MixedModel,
    get_visit_columns,
    select_measured_visits,
)
from simstudy.numerics.jit import compile_kernel
from simstudy.numerics.simd import pad_lanes


@dataclass(frozen=True, eq=False)
class SufficientStatistics:
    """Cross-products of Z, X and the residual r = y - X `beta`, which loses no digits."""

    marker: LongitudinalSubmodel
    beta: FloatArray
    total: FloatArray
    """[X r]'[X r] over all visits."""
    by_patient: FloatArray
    """Z'[Z X r], with the patient as the last axis."""
    random_gram: FloatArray
    """Z'Z over all visits."""
    visit_count: int
    patient_count: int
    """The number of patients who have a visit."""

    @classmethod
    def from_marker(
        cls, marker: LongitudinalSubmodel, cohort: Cohort, beta: FloatArray
    ) -> SufficientStatistics:
        visits = MeasuredVisits.from_cohort(marker.response, cohort)
        return FactoredColumns(marker, visits).reduce_residuals(beta)

    @classmethod
    def from_model(cls, model: MixedModel, cohort: Cohort) -> SufficientStatistics:
        return cls.from_marker(model, cohort, model.beta)

    @cached_property
    def padded_sums(self) -> FloatArray:
        """`by_patient` as the kernels read it."""
        return pad_lanes(self.by_patient)

    @property
    def grams(self) -> FloatArray:
        """Z'Z, with the patient as the last axis."""
        return self.by_patient[:, : len(self.by_patient)]


class MeasuredVisits(NamedTuple):
    """The visits at which a marker is measured, and their columns."""

    cohort: Cohort
    by_visit: Columns
    patient_indices: IntArray
    """The patients who have such a visit."""
    by_patient: Columns
    """Their covariates that are fixed in time."""

    @classmethod
    def from_cohort(cls, response: str, cohort: Cohort) -> Self:
        cohort = select_measured_visits(response, cohort)
        offsets, varying = (
            cohort.visit_offsets,
            {"time", *cohort.measurements, *cohort.covariate_paths},
        )
        patient_indices = (offsets[1:] - offsets[:-1]).nonzero()[0]
        fixed: Columns = {name: x for name, x in cohort.covariates.items() if name not in varying}
        if len(patient_indices) < len(cohort):
            fixed = IndexedColumns(fixed, patient_indices, {})
        return cls(cohort, get_visit_columns(cohort), patient_indices, fixed)


class _ColumnLayout(NamedTuple):
    patient_factors: tuple[Product, ...]
    """One for each column."""
    visit_factors: tuple[Product, ...]
    """The distinct ones, without y."""
    visit_factor_indices: IntArray
    """For each column, the index of its own."""


@lru_cache(maxsize=256)
def _factor_columns(random: Design, fixed: Design, constant_names: frozenset[str]) -> _ColumnLayout:
    patient_factors, indices = [], []
    visit_factors: dict[Product, int] = {}
    for product in (*random.products, *fixed.products):
        constant = tuple(x for x in product if constant_names.issuperset(x[0].expression.variables))
        varying = tuple(x for x in product if x not in constant)
        patient_factors.append(constant)
        indices.append(visit_factors.setdefault(varying, len(visit_factors)))
    return _ColumnLayout(
        (*patient_factors, ()), tuple(visit_factors), np.array([*indices, len(visit_factors)])
    )


class FactoredColumns:
    """A marker's [Z X y], without the array of its size."""

    def __init__(self, marker: LongitudinalSubmodel, visits: MeasuredVisits) -> None:
        self._marker = marker
        self._visits = visits
        layout = _factor_columns(marker.random, marker.fixed, frozenset(visits.by_patient))
        by_patient = np.empty((len(layout.patient_factors), len(visits.patient_indices)))
        for index, values in enumerate(
            evaluate_products(layout.patient_factors, visits.by_patient)
        ):
            by_patient[index] = values
        by_visit = np.empty((len(layout.visit_factors) + 1, len(visits.cohort.visit_time)))
        for index, values in enumerate(evaluate_products(layout.visit_factors, visits.by_visit)):
            by_visit[index] = values
        by_visit[-1] = marker.evaluate_working_response(visits.cohort)
        self._factors = by_patient, by_visit, layout.visit_factor_indices
        self._sums = np.zeros((len(marker.random.products), len(by_patient), len(visits.cohort)))
        self.gram = np.zeros((len(by_patient),) * 2)
        """[Z X y]'[Z X y] over all visits."""
        self._add_products(np.zeros(0), self.gram)

    def reduce_residuals(self, beta: FloatArray) -> SufficientStatistics:
        """Return the statistics at `beta`. This overwrites y with r, so call it only once."""
        gram, effect_count = self.gram.copy(), len(self._sums)
        gram[-1] = 0.0
        self._add_products(np.array(beta, float), gram)
        total = gram[effect_count:, effect_count:].copy()
        counts = len(self._visits.cohort.visit_time), len(self._visits.patient_indices)
        random_gram = gram[:effect_count, :effect_count]
        return SufficientStatistics(self._marker, beta, total, self._sums, random_gram, *counts)

    def _add_products(self, beta: FloatArray, gram: FloatArray) -> None:
        visits, scratch = self._visits, np.empty((len(self._factors[1]),) * 2)
        offsets, patient_indices = visits.cohort.visit_offsets, visits.patient_indices
        _add_cross_products(
            *self._factors, offsets, patient_indices, beta, scratch, self._sums, gram
        )


@compile_kernel
def _add_cross_products(
    by_patient: FloatArray,
    by_visit: FloatArray,
    factor_indices: IntArray,
    offsets: IntArray,
    patient_indices: IntArray,
    beta: FloatArray,
    moments: FloatArray,
    sums: FloatArray,
    gram: FloatArray,
) -> None:
    """Fill `sums` and add to `gram`. Given `beta`, subtract X beta from y, and do only its row."""
    effect_count, column_count, _ = sums.shape
    response = len(by_visit) - 1
    for index in range(len(patient_indices)):
        # Unsigned indices need no check for a negative value.
        patient = np.uint64(patient_indices[index])
        visits = range(np.uint64(offsets[patient]), np.uint64(offsets[patient_indices[index] + 1]))
        for k in range(len(beta)):
            coefficient = beta[k] * by_patient[effect_count + k, index]
            source = np.uint64(factor_indices[effect_count + k])
            for visit in visits:
                by_visit[response, visit] -= coefficient * by_visit[source, visit]
        for left in range(response if len(beta) else 0, len(by_visit)):
            for right in range(left + 1):
                total = 0.0
                for visit in visits:
                    total += by_visit[left, visit] * by_visit[right, visit]
                moments[left, right] = moments[right, left] = total
        for row in range(column_count - 1 if len(beta) else 0, column_count):
            scale = by_patient[row, index]
            row_factor = np.uint64(factor_indices[row])
            if scale == 0:  # as for most levels of a category
                continue
            for column in range(max(effect_count, row + 1)):
                moment = moments[row_factor, np.uint64(factor_indices[column])]
                product = scale * by_patient[column, index] * moment
                gram[row, column] += product
                if column < effect_count:
                    sums[column, row, patient] = product
    for row in range(column_count):
        for column in range(row):
            gram[column, row] = gram[row, column]

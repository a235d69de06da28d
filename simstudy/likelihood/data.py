"""A cohort's data under a joint model, arranged as the rows and constants that kernels read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.step_function import Covariates
from simstudy.formula.design import evaluate_products
from simstudy.likelihood.integrand import KernelInput
from simstudy.likelihood.kernel_parameters import KernelParameters, get_kernel_parameters
from simstudy.likelihood.marker_data import MarkerData
from simstudy.likelihood.packing import HazardRows, RowFamily, pack_integrand
from simstudy.likelihood.rules import QuadratureRule, choose_power
from simstudy.likelihood.sufficient_statistics import SufficientStatistics
from simstudy.likelihood.term_table import TermTable, get_term_table, list_constants
from simstudy.models.joint import JointSpecification
from simstudy.models.processes import RECURRENT, EventHistory, get_event_history
from simstudy.models.time_parts import IndividualTimes, merge_times, pad_times
from simstudy.numerics.quadrature import (
    TimeRule,
    build_legendre_rule,
    build_time_rule,
    split_intervals,
)

_NEAR_ORIGIN = 0.1  # an interval that starts before this proportion of its end feels a pole at 0
_MAX_PADDING, _ROWS_PER_PIECE = 2, 4
_MAX_GROUP_SIZE = 4096  # patients; a larger group's temporary arrays would each need fresh pages
_LOG_TIME_POWER = 64  # so high a root of time is in effect its logarithm


@dataclass(frozen=True, eq=False)
class JointData:
    """A specification with a cohort. It caches all that does not depend on the quadrature."""

    specification: JointSpecification
    cohort: Cohort
    statistics: tuple[SufficientStatistics, ...]
    """One for each marker."""

    @cached_property
    def marker_data(self) -> list[MarkerData]:
        markers, pairs = self.specification.markers, enumerate(self.statistics)
        return [MarkerData(markers, index, self.cohort, statistics) for index, statistics in pairs]

    @cached_property
    def kernel_parameters(self) -> KernelParameters:
        return get_kernel_parameters(self.specification.markers, len(self.specification.keys))

    @cached_property
    def rank(self) -> int:
        return self.specification.compute_rank(self.cohort)

    @cached_property
    def histories(self) -> list[EventHistory]:
        return [get_event_history(x.process, self.cohort) for x in self.specification.hazards]

    @cached_property
    def is_left_truncated(self) -> bool:
        return self.cohort.entry is not None and bool(self.cohort.entry.any())

    @cached_property
    def hazard_covariates(self) -> list[Covariates]:
        return [hazard.get_covariates(self.cohort) for hazard in self.specification.hazards]

    @cached_property
    def individual_break_points(self) -> list[IndividualTimes]:
        """For each hazard, the break points that differ between patients."""
        pairs = zip(self.specification.hazards, self.hazard_covariates, strict=True)
        return [
            merge_times(hazard.find_individual_break_points(covariates))
            for hazard, covariates in pairs
        ]

    @cached_property
    def groups(self) -> list[tuple[IntArray, JointData]]:
        """The patients in groups that are integrated together, and each group's data."""
        partition = self._partition_by_row_count()
        if not self.specification.markers.serial_slices:  # whose filter would run twice
            partition = [
                indices[start : start + _MAX_GROUP_SIZE]
                for indices in partition
                for start in range(0, len(indices), _MAX_GROUP_SIZE)
            ]
        if len(partition) == 1:
            return [(partition[0], self)]
        return [(indices, self.select_patients(indices)) for indices in partition]

    def _partition_by_row_count(self) -> list[IntArray]:
        """All patients of one integral have equally many rows, so a few must not pad the others."""
        row_counts = [x for marker in self.marker_data if (x := marker.count_rows()) is not None]
        row_counts += [
            _ROWS_PER_PIECE * np.bincount(patient_index, minlength=len(self.cohort))
            for patient_index, _ in self.individual_break_points
            if len(patient_index)
        ]
        if row_counts:
            counts = np.sum(row_counts, axis=0) // _ROWS_PER_PIECE
            if counts.max() > _MAX_PADDING * (counts.mean() + 1):
                sizes = np.frexp(counts)[1]
                return [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        return [np.arange(len(self.cohort))]

    def select_patients(self, indices: IntArray) -> JointData:
        statistics = (replace(x, by_patient=x.by_patient[..., indices]) for x in self.statistics)
        cohort = self.cohort.select_patients(indices)
        return JointData(self.specification, cohort, tuple(statistics))

    @cached_property
    def _event_sums(self) -> list[FloatArray]:
        sums = []
        for hazard, covariates, history in zip(
            self.specification.hazards, self.hazard_covariates, self.histories, strict=True
        ):
            patient_index = history.event_patient
            features = hazard.evaluate_features(covariates, patient_index, history.event_time)
            sums.append(
                np.array([np.bincount(patient_index, x, len(self.cohort)) for x in features], float)
            )
        return sums

    @cached_property
    def _constants(self) -> FloatArray:
        products = list_constants(tuple(hazard.expansion for hazard in self.specification.hazards))
        covariates = np.empty((len(products), len(self.cohort)))
        for index, values in enumerate(evaluate_products(products, self.cohort.covariates)):
            covariates[index] = values
        return covariates

    def get_shape_at_zero(self, hazard_index: int, theta: FloatArray) -> float | None:
        coefficients = theta[self.specification.hazard_slices[hazard_index]]
        return self.specification.hazards[hazard_index].get_shape_at_zero(coefficients)

    def build_rows(
        self, hazard_index: int, family: RowFamily, times: FloatArray, weights: FloatArray
    ) -> HazardRows:
        """Evaluate a hazard's features at time nodes, with no event."""
        hazard = self.specification.hazards[hazard_index]
        covariates = self.hazard_covariates[hazard_index]
        features = hazard.evaluate_features(covariates, np.arange(len(self.cohort)), times)
        return HazardRows(
            hazard_index, family, np.zeros((len(features), len(self.cohort))), features, weights
        )

    def build_interval_rows(
        self,
        hazard_index: int,
        start: FloatArray,
        end: FloatArray,
        rule: QuadratureRule,
        theta: FloatArray,
    ) -> HazardRows:
        """Build the cumulative hazard on (start, end]. `theta` only guides the choice of nodes."""
        hazard = self.specification.hazards[hazard_index]
        individual_points = pad_times(
            self.individual_break_points[hazard_index], np.arange(len(start))
        )
        edges = split_intervals(start, end, hazard.break_points, individual_points)
        shape, flat_until = self.get_shape_at_zero(hazard_index, theta), hazard.baseline.flat_until
        smooth_rule = build_legendre_rule(math.ceil(rule.time_nodes / (3 if len(edges) > 2 else 2)))
        singular_rule = build_legendre_rule(rule.time_nodes)
        # A patient's own break point can lie just after a pole at 0.
        power = choose_power(shape) if individual_points or hazard.is_gap_time else 1
        rules: list[TimeRule] = [(smooth_rule, power)] * (len(edges) - 1)
        if shape is not None and (hazard.is_gap_time or (start < _NEAR_ORIGIN * end).any()):
            rules[0] = singular_rule, choose_power(shape)
        if flat_until and individual_points:
            rules = [
                (singular_rule, np.where(x < flat_until, 1, _LOG_TIME_POWER)) for x in edges[:-1]
            ]
        elif flat_until:  # the next piece starts just after the pole
            rules[hazard.break_points.index(flat_until) + 1] = singular_rule, _LOG_TIME_POWER
        if hazard.is_gap_time or (hazard.process == RECURRENT and individual_points):
            nodes = self._build_renewal_rule(hazard_index, edges, rules)
        else:
            nodes = build_time_rule(edges, rules)
        return self.build_rows(hazard_index, RowFamily.HAZARD, *nodes)

    def _build_renewal_rule(
        self, hazard_index: int, edges: list[FloatArray], rules: list[TimeRule]
    ) -> tuple[FloatArray, FloatArray]:
        """Return `build_time_rule` without the episodes, and with the poles of gap time."""
        hazard, lower = self.specification.hazards[hazard_index], np.array(edges[:-1])
        covariates = self.hazard_covariates[hazard_index]
        patient_index = np.arange(len(self.cohort))
        middle = (lower + edges[1:]) / 2
        renewals = hazard.get_renewal_times(covariates, patient_index, middle)
        origins = list(np.minimum(renewals, lower)) if hazard.is_gap_time else []
        times, weights = build_time_rule(edges, rules, origins)
        weights *= np.repeat(renewals <= middle, [len(nodes) for (nodes, _), _ in rules], axis=0)
        row_count = max(1, np.count_nonzero(weights, axis=0).max())
        kept = np.argsort(weights == 0, axis=0, stable=True)[:row_count]
        return times[kept, patient_index], weights[kept, patient_index]

    def build_history_rows(
        self, rule: QuadratureRule, theta: FloatArray
    ) -> tuple[list[HazardRows], list[HazardRows]]:
        """Return the rows of the whole history, and those of survival to a delayed entry.

        Both have the same nodes before entry, so that their quadrature errors cancel.
        """
        history_rows, entry_rows = [], []
        for index, (start, end, *_) in enumerate(self.histories):
            rows = self.build_interval_rows(index, start, end, rule, theta)
            if self.is_left_truncated and self.specification.hazards[index].is_terminal:
                entry_rows.append(
                    before := self.build_interval_rows(index, 0 * start, start, rule, theta)
                )
                rows = rows._replace(
                    features=np.concatenate([before.features, rows.features], axis=1),
                    weights=np.concatenate([before.weights, rows.weights]),
                )
            history_rows.append(rows._replace(event_sums=self._event_sums[index]))
        return history_rows, entry_rows

    def pack_rows(
        self, hazards: Sequence[HazardRows], theta: FloatArray, has_marker: bool
    ) -> tuple[TermTable, KernelInput]:
        """Lay out one integrand for the kernels. `hazards` must be sorted by family.

        The result depends on `theta` only through the parameters of serial errors.
        """
        markers = self.marker_data if has_marker else []
        measurements = [rows for marker in markers for rows in marker.build_rows(theta)]
        table = get_term_table(
            tuple(hazard.expansion for hazard in self.specification.hazards),
            tuple(rows.marker_index for rows in measurements),
            tuple(rows.hazard_index for rows in hazards),
            has_marker,
        )
        constants = [
            self._constants,
            *(x for marker in markers for x in marker.compute_cross_products(theta)),
        ]
        rank = self.rank if has_marker else self.specification.entry_rank
        size = self.specification.markers.effect_count + 1
        return table, pack_integrand(table, constants, measurements, hazards, size, rank)

"""The restricted likelihood of a linear model with an unstructured covariance over visits."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.numerics.newton import NewtonState


@dataclass(frozen=True, eq=False)
class RepeatedMeasures:
    """Measurements on a common schedule, with zeros at the visits that a patient missed."""

    design: FloatArray
    """With the shape (patients, visits, coefficients)."""
    response: FloatArray
    """With the shape (patients, visits)."""
    patterns: BoolArray
    """The distinct sets of attended visits, with the shape (patterns, visits)."""
    pattern_index: IntArray
    """For each patient, the row of `patterns`. It is sorted."""

    @classmethod
    def from_rows(
        cls, matrix: FloatArray, response: FloatArray, patient: IntArray, visit: IntArray
    ) -> Self:
        """Arrange one row for each measurement by patient and by visit, of at most 63."""
        patient = np.unique(patient, return_inverse=True)[1]
        bit_masks = np.zeros(patient.max() + 1, np.int64)
        np.add.at(bit_masks, patient, 1 << visit)
        order = np.argsort(bit_masks, kind="stable")
        distinct_masks, pattern_index = np.unique(bit_masks[order], return_inverse=True)
        patterns = (distinct_masks[:, None] >> np.arange(visit.max() + 1)) % 2 == 1

        rows = np.argsort(order)[patient]
        padded_design = np.zeros((len(order), patterns.shape[1], matrix.shape[1]))
        padded_design[rows, visit] = matrix
        padded_response = np.zeros(padded_design.shape[:2])
        padded_response[rows, visit] = response
        return cls(padded_design, padded_response, patterns, pattern_index)

    @cached_property
    def pattern_counts(self) -> IntArray:
        """The number of patients with each pattern."""
        return np.bincount(self.pattern_index)

    @cached_property
    def pair_counts(self) -> IntArray:
        """The number of patients who attended each pair of visits."""
        return (self.patterns.T * self.pattern_counts) @ self.patterns

    def sum_by_pattern(self, values: FloatArray) -> FloatArray:
        """Sum `values` over the patients, on its first axis, who have each pattern."""
        return np.add.reduceat(values, np.cumsum(self.pattern_counts) - self.pattern_counts)


class UnstructuredLikelihood:
    """The restricted likelihood at the covariance L L', where `entries` is L's lower triangle.

    With V the covariance of all n measurements, and r their generalised least-squares residuals on
    the p columns of X, it is::

        -( (n - p) log(2 pi) + log|V| + log|X' V^-1 X| + r' V^-1 r ) / 2

    Raises `numpy.linalg.LinAlgError` if a patient's covariance is singular.
    """

    def __init__(self, data: RepeatedMeasures, entries: FloatArray) -> None:
        self._data, self.entries = data, entries
        visit_count, coefficient_count = data.design.shape[1:]
        self._rows, self._columns = np.tril_indices(visit_count)
        self.cholesky = np.zeros((visit_count, visit_count))
        self.cholesky[self._rows, self._columns] = entries

        # The identity at a missed visit changes neither the determinant nor the other entries.
        is_observed = data.patterns[:, :, None] & data.patterns[:, None]
        covariances = np.where(is_observed, self.cholesky @ self.cholesky.T, np.eye(visit_count))
        self._precisions = np.linalg.inv(covariances) * is_observed
        patient_precisions = self._precisions[data.pattern_index]
        weighted_design = patient_precisions @ data.design
        weighted_rows = weighted_design.reshape(-1, coefficient_count)
        information = weighted_rows.T @ data.design.reshape(-1, coefficient_count)
        information_root = np.linalg.cholesky(information)

        self._beta_root = np.linalg.inv(information_root).T
        self.beta_covariance: FloatArray = self._beta_root @ self._beta_root.T
        self.beta: FloatArray = self.beta_covariance @ (data.response.ravel() @ weighted_rows)
        residuals = data.response - data.design @ self.beta
        self._weighted_residuals = np.matvec(patient_precisions, residuals)
        # V^-1 X, for coefficients that are transformed to have the identity as their covariance.
        self._weighted_design = (weighted_rows @ self._beta_root).reshape(data.design.shape)

        log_roots = np.log(np.linalg.diagonal(np.linalg.cholesky(covariances))).sum(axis=1)
        self.log_likelihood = -float(
            (data.pair_counts.trace() - coefficient_count) * math.log(math.tau) / 2
            + data.pattern_counts @ log_roots
            + np.log(information_root.diagonal()).sum()
            + np.vdot(residuals, self._weighted_residuals) / 2
        )

    def compute_derivatives(self) -> NewtonState:
        """Return the log-likelihood with its gradient and Hessian in `entries`."""
        state, changes = self.approximate_derivatives, self._information_changes
        return replace(state, hessian=state.hessian + changes @ changes.T / 2)

    @cached_property
    def approximate_derivatives(self) -> NewtonState:
        """The same without the Hessian's costliest term, which is of relative order 1 / patients.

        That term is positive semidefinite, so omitting it only shortens a Newton step.
        """
        data, residuals, design = self._data, self._weighted_residuals, self._weighted_design
        patient_count, visit_count, coefficient_count = design.shape
        outer_products = design @ design.mT + residuals[:, :, None] * residuals[:, None]
        observed = data.sum_by_pattern(outer_products)
        expected = data.pattern_counts[:, None, None] * self._precisions
        covariance_gradient = (observed - expected).sum(axis=0) / 2

        # The terms of tr(P A P B) / 2 - y' P A P B P y that are sums over single patients.
        within_patients = np.tensordot(expected / 2 - observed, self._precisions, (0, 0))
        within_patients = within_patients.transpose(0, 2, 1, 3).reshape(visit_count**2, -1)
        hessian = self._jacobian.T @ within_patients @ self._jacobian
        # The term by which the estimate of beta couples the patients.
        score_changes = residuals.T @ design.reshape(patient_count, -1)
        score_changes = self._jacobian.T @ score_changes.reshape(-1, coefficient_count)
        hessian += score_changes @ score_changes.T
        # The curvature of L L' in the entries of L.
        is_same_column = self._columns[:, None] == self._columns
        hessian += 2 * covariance_gradient[np.ix_(self._rows, self._rows)] * is_same_column
        gradient = covariance_gradient.ravel() @ self._jacobian
        return NewtonState(self.entries, self.log_likelihood, gradient, hessian)

    def differentiate_beta_covariance(self) -> FloatArray:
        """Return the derivative of `beta_covariance` in each of `entries`, on the first axis."""
        changes = self._information_changes.reshape(-1, *self.beta_covariance.shape)
        return np.asarray(self._beta_root @ changes @ self._beta_root.T)

    @cached_property
    def _jacobian(self) -> FloatArray:
        """The derivatives of the flattened covariance, with a column for each of `entries`."""
        halves = np.eye(len(self.cholesky))[:, None, self._rows] * self.cholesky[:, self._columns]
        jacobian: FloatArray = (halves + halves.swapaxes(0, 1)).reshape(-1, len(self._rows))
        return jacobian

    @cached_property
    def _information_changes(self) -> FloatArray:
        """X' V^-1 dV V^-1 X, flattened, with a row for each of `entries`."""
        patient_count, visit_count, coefficient_count = self._weighted_design.shape
        rows = self._weighted_design.reshape(patient_count, -1)
        products = (rows.T @ rows).reshape((visit_count, coefficient_count) * 2)
        by_visit_pair = products.swapaxes(1, 2).reshape(visit_count**2, -1)
        return np.asarray(self._jacobian.T @ by_visit_pair)


def estimate_initial_cholesky(data: RepeatedMeasures) -> FloatArray:
    """Regress each visit's `response` on the earlier visits, and return the implied factor.

    `response` must hold least-squares residuals. The result is close to the maximum under monotone
    dropout, and is positive definite however high the correlations are.
    """
    is_observed = data.patterns[data.pattern_index]
    visit_count = is_observed.shape[1]
    completed = np.column_stack([np.ones(len(is_observed)), data.response])
    regressions, innovation_sds = np.eye(visit_count), np.empty(visit_count)
    for visit, attended in enumerate(is_observed.T):
        attended_count = int(attended.sum())
        earlier = np.arange(max(0, visit - (attended_count - 1) // 2), visit)
        predictors = completed[:, np.append(0, earlier + 1)]
        values = data.response[attended, visit]
        coefficients = np.linalg.lstsq(predictors[attended], values)[0]
        fitted = predictors @ coefficients
        squares = np.sum((values - fitted[attended]) ** 2)
        innovation_sds[visit] = np.sqrt(squares / (attended_count - len(coefficients)))
        regressions[visit, earlier] = -coefficients[1:]
        completed[~attended, visit + 1] = fitted[~attended]
    return np.linalg.inv(regressions) * innovation_sds

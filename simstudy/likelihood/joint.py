"""The joint log-likelihood. `JointLikelihood.evaluate` states it."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Self

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.likelihood.data import JointData
from simstudy.likelihood.kernel import (
    GRADIENT,
    HESSIAN,
    DerivativeWorkspace,
    integrate_blocks,
)
from simstudy.likelihood.packing import HazardRows, allocate_workspace
from simstudy.likelihood.rules import QuadratureRule, build_grid
from simstudy.numerics.newton import NewtonState
from simstudy.numerics.simd import allocate_vectors, select_lanes, unpack_blocks


class JointLikelihood:
    """A cohort's likelihood under one quadrature rule, for parameters near `theta`."""

    def __init__(
        self,
        data: JointData,
        rule: QuadratureRule,
        theta: FloatArray,
        retained: tuple[JointLikelihood, BoolArray] | None = None,
    ) -> None:
        """`retained` is a coarser likelihood, and the patients who keep their rules in it."""
        self.data, self.rule = data, rule
        self._differentiated_theta: FloatArray | None = None
        self._integrals: list[_Integral] = []
        groups = data.groups
        if retained:
            coarser, is_converged = retained
            kept = (x for x in coarser._integrals if is_converged[x.patient_indices].any())
            self._integrals += [integral.select_patients(is_converged) for integral in kept]
            groups = [
                (indices[remaining], group.select_patients(remaining))
                for indices, group in groups
                if len(remaining := np.flatnonzero(~is_converged[indices]))
            ]
        for indices, group in groups:
            history_rows, entry_rows = group.build_history_rows(rule, theta)
            self._integrals.append(_Integral(indices, group, history_rows, rule, theta))
            if entry_rows:
                self._integrals.append(_Integral(indices, group, entry_rows, rule, theta, -1.0))

    def evaluate(self, theta: FloatArray, order: int = HESSIAN) -> NewtonState:
        """Return the log-likelihood, with its derivatives up to `order`; the others are invalid.

        A patient has measurements y of all markers, random effects u ~ N(0, F F') and, in each
        process p, a hazard h_p with events at times T and a cumulative hazard H_p. The patient's
        log-likelihood is::

              log c(y)
            + log E[ f(y | u) / c(y) x prod_p prod_T h_p(T | u) x exp(-H_p(end | u)) ]
            - log E[ exp(-sum over causes of H_p(entry | u)) ]

        Both expectations are over u. c is the factor of the density f that does not depend on u,
        and the last line applies under left truncation.
        """
        self._differentiated_theta = theta if order >= GRADIENT else None
        layout = self.data.kernel_parameters
        total = self._create_total(theta)
        for marker in self.data.marker_data:
            marker.add_log_density(layout, total)
        for integral in self._integrals:
            integral.add_log_expectation(order, total, integral.rule)
        gradient, hessian = layout.apply_chain_rule(theta, total.gradient, total.hessian)
        return NewtonState(theta, total.value, gradient, hessian)

    def _create_total(self, theta: FloatArray) -> NewtonState:
        """Return an empty sum in the kernels' parameters."""
        layout = self.data.kernel_parameters
        hessian = np.zeros((layout.count, layout.count))
        return NewtonState(layout.evaluate(theta), 0.0, np.zeros(layout.count), hessian)

    def compute_contributions(self, theta: FloatArray) -> FloatArray:
        """Return the part of each patient's log-likelihood that depends on the quadrature.

        A row is the gradient in the kernels' parameters, and then the value.
        """
        if theta is not self._differentiated_theta:
            self.evaluate(theta, GRADIENT)
        return self._collect_contributions()

    def integrate_on_grid(
        self, theta: FloatArray, rule: QuadratureRule
    ) -> tuple[FloatArray, FloatArray]:
        """Return each patient's log integral and their total Hessian, on another rule's grid."""
        self._differentiated_theta = None
        total = self._create_total(theta)
        for integral in self._integrals:
            integral.add_log_expectation(HESSIAN, total, rule)
        layout = self.data.kernel_parameters
        _, hessian = layout.apply_chain_rule(theta, total.gradient, total.hessian)
        return self._collect_contributions()[:, -1], hessian

    def _collect_contributions(self) -> FloatArray:
        shape = len(self.data.cohort), self.data.kernel_parameters.count + 1
        contributions = np.zeros(shape)
        for integral in self._integrals:
            contributions[integral.patient_indices] += integral.get_contributions()
        return contributions

    def compute_scores(self, theta: FloatArray) -> FloatArray:
        """Return each patient's gradient, with the shape (patients, parameters)."""
        layout, scores = self.data.kernel_parameters, self.compute_contributions(theta)[:, :-1]
        for marker in self.data.marker_data:
            marker.add_scores(layout, layout.evaluate(theta), scores)
        return scores @ layout.compute_jacobian(theta)


class _Integral:
    """The log of an expectation over each patient's random effects, times `sign`.

    One with the sign -1 is of survival to entry, and has no markers.
    """

    def __init__(
        self,
        patient_indices: IntArray,
        data: JointData,
        rows: Sequence[HazardRows],
        rule: QuadratureRule,
        theta: FloatArray,
        sign: float = 1.0,
    ) -> None:
        self.patient_indices, self._sign = patient_indices, sign
        self._table, self._inputs = table, inputs = data.pack_rows(rows, theta, has_marker=sign > 0)
        self._selection: IntArray | None = None
        """The indices of its patients among those of `data`, unless it has them all."""
        self._repack_rows = None
        if data.specification.markers.serial_slices and sign > 0:
            self._repack_rows = partial(data.pack_rows, rows, has_marker=True)
        self.rule = rule
        size = max(
            len(table.coefficients), table.parameter_count, inputs.size + len(inputs.features)
        )
        lengths = (
            size * (size + 1) // 2,
            inputs.size**2 * inputs.curvature_count,
            len(table.terms),
            len(table.jacobian_entries) + 1,
        )
        self._memory = allocate_workspace(DerivativeWorkspace._fields, max(lengths))
        self._contributions = allocate_vectors(len(inputs.blocks), table.parameter_count + 1)

    def select_patients(self, is_selected: BoolArray) -> Self:
        """Return the integral of fewer patients. `is_selected` covers the whole cohort."""
        indices, selected = np.flatnonzero(is_selected[self.patient_indices]), copy(self)
        selected.patient_indices = self.patient_indices[indices]
        selected._selection = indices if self._selection is None else self._selection[indices]
        selected._inputs = self._inputs._replace(blocks=select_lanes(self._inputs.blocks, indices))
        selected._contributions = select_lanes(self._contributions, indices)
        return selected

    def get_contributions(self) -> FloatArray:
        return self._sign * unpack_blocks(self._contributions, len(self.patient_indices))

    def add_log_expectation(self, order: int, total: NewtonState, rule: QuadratureRule) -> None:
        """Add every patient's to `total`, which is in the kernels' parameters."""
        parameters, inputs = total.theta, self._inputs
        grid = build_grid(rule, inputs.rank, self._sign < 0, inputs.groups is not None)
        if self._repack_rows:
            _, inputs = self._repack_rows(parameters)
            if self._selection is not None:
                inputs = inputs._replace(blocks=select_lanes(inputs.blocks, self._selection))
        if inputs.groups is None and not parameters[self._table.association_indices].any():
            inputs, grid = inputs._replace(rank=0), np.ones((1, 1))  # the integrand is normal
        total.value += integrate_blocks(
            inputs,
            self._table.jacobian_entries,
            parameters,
            grid,
            order,
            self._sign,
            self._memory,
            self._contributions,
            total.gradient,
            total.hessian,
        )

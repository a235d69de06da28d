"""Adaptive Gauss-Hermite quadrature of each patient's integrand, with exact derivatives.

The score is the posterior mean of the complete-data score. The Hessian is the posterior mean of
the complete-data Hessian plus the covariance of that score (Louis 1982, JRSS B 44:226). Both are
computed in the local coefficients, and then carried to the parameters by the chain rule.

Quadrature covers only the subspace that the rows depend on. Given a point m of it, x is normal
with mean m and a constant covariance S, so the rest of each moment has a closed form.
"""

import math
from typing import Any, NamedTuple

from numpy.typing import NDArray

from simstudy.core.arrays import FloatArray
from simstudy.likelihood.integrand import (
    Integrand,
    KernelInput,
    align_axes,
    build_integrand,
    evaluate_integrand,
    find_mode,
    move_to_grid_point,
)
from simstudy.numerics.jit import compile_kernel, compile_subroutine
from simstudy.numerics.simd import (
    SimdPointer,
    SimdVector,
    add_scaled,
    broadcast,
    fill_zeros,
    get_packed_index,
    rescale,
    split_memory,
    sum_lanes,
    sum_products,
    sum_triple_products,
    to_pointer,
)

VALUE, GRADIENT, HESSIAN = range(3)
"""The derivative orders."""


class DerivativeWorkspace(NamedTuple):
    residuals: SimdPointer
    """After a copy of x: each feature summed over the events, minus its sum over the rates."""
    point_score: SimdPointer
    local_score: SimdPointer
    local_hessian: SimdPointer
    curvature_moments: SimdPointer
    """The posterior mean of each monomial times each curvature."""
    product_moments: SimdPointer
    """The second moments of the vector (m, `residuals`), packed."""
    jacobian: SimdPointer
    hessian_product: SimdPointer
    term_scores: SimdPointer
    """The derivative in each term's product of parameters, summed over blocks."""
    gradient: SimdPointer
    hessian: SimdPointer


@compile_kernel
def integrate_blocks(
    inputs: KernelInput,
    jacobian_entries: NDArray[Any],
    parameters: FloatArray,
    grid: FloatArray,
    order: int,
    sign: float,
    memory: FloatArray,
    contributions: FloatArray,
    gradient: FloatArray,
    hessian: FloatArray,
) -> float:
    """Return `sign` times the sum of the log integrals, and add its derivatives up to `order`.

    `contributions` receives each patient's score and then log integral, without the sign.
    """
    work: DerivativeWorkspace = split_memory(DerivativeWorkspace, memory)
    fill_zeros(work.term_scores, len(inputs.terms))
    fill_zeros(work.gradient, len(gradient))
    fill_zeros(work.hessian, get_packed_index(len(hessian), 0))
    value = broadcast(0.0)
    for block in range(len(inputs.blocks)):
        f = build_integrand(inputs, block, parameters)
        patient_scores = to_pointer(contributions[block])
        patient_scores[len(gradient)] = _integrate_moments(f, inputs, grid, order, work)
        value += patient_scores[len(gradient)]
        if order >= HESSIAN:
            _complete_local_hessian(f, inputs, work)
        if order >= GRADIENT:
            for index, coefficient in enumerate(inputs.coefficients):
                variance = f.work.normal_covariance[coefficient.monomial]
                work.local_score[index] += (
                    variance * f.data[inputs.features[coefficient.feature].event_sum]
                )
            _update_jacobian(f, inputs, parameters, len(jacobian_entries), work)
            fill_zeros(patient_scores, len(hessian))
            for index, entry in enumerate(jacobian_entries):
                patient_scores[entry.parameter] += (
                    work.jacobian[index] * work.local_score[entry.coefficient]
                )
            add_scaled(work.gradient, broadcast(sign), patient_scores, len(gradient))
        if order >= HESSIAN:
            _add_chain_rule(jacobian_entries, len(inputs.coefficients), work)
    for index in range(len(gradient)):
        gradient[index] += sum_lanes(work.gradient[index])
    if order >= HESSIAN:
        _collect_hessian(inputs, parameters, sign, work, hessian)
    return sign * sum_lanes(value)


@compile_subroutine
def _integrate_moments(
    f: Integrand, inputs: KernelInput, grid: FloatArray, order: int, work: DerivativeWorkspace
) -> SimdVector:
    """Return the log integral, and set the posterior moments that `order` needs."""
    count, monomial_count = len(inputs.coefficients), get_packed_index(f.size, 0)
    maximum, determinant = find_mode(f)
    align_axes(f, inputs.rank)
    has_normal_axes, product_count = inputs.rank + 1 < f.size, f.size + len(inputs.features)
    residuals = work.residuals + f.size
    fill_zeros(work.product_moments, get_packed_index(product_count, 0))
    fill_zeros(work.local_score, count)
    fill_zeros(work.local_hessian, get_packed_index(count, 0))
    fill_zeros(work.curvature_moments, monomial_count * inputs.curvature_count)
    mass = broadcast(0.0)
    for point_index in range(len(grid)):
        weight = move_to_grid_point(f, f.groups, grid, point_index)
        density = weight * math.exp(evaluate_integrand(f) - maximum)
        mass += density
        if order >= GRADIENT:
            for index, feature in enumerate(inputs.features):
                rates = f.work.rates + feature.first_row
                expected = sum_products(f.data + feature.values, rates, feature.row_count)
                residuals[index] = f.data[feature.event_sum] - expected
            for index, coefficient in enumerate(inputs.coefficients):
                monomial = f.work.monomials[coefficient.monomial]
                work.point_score[index] = residuals[coefficient.feature] * monomial
            add_scaled(work.local_score, density, work.point_score, count)
        if order >= HESSIAN:
            _add_outer_product(work.local_hessian, density, work.point_score, count)
            if has_normal_axes:
                for c in range(f.size):
                    work.residuals[c] = f.work.x[c]
                _add_outer_product(work.product_moments, density, work.residuals, product_count)
            for row in range(f.measurement_row_count, f.row_count):
                f.work.curvatures[row] = f.work.rates[row]
            for index in range(monomial_count):
                moments = work.curvature_moments + index * inputs.curvature_count
                monomial = density * f.work.monomials[index]
                add_scaled(moments, monomial, f.work.curvatures, inputs.curvature_count)
    rescale(work.local_score, 1.0 / mass, count)
    rescale(work.local_hessian, 1.0 / mass, get_packed_index(count, 0))
    rescale(work.curvature_moments, 1.0 / mass, monomial_count * inputs.curvature_count)
    if has_normal_axes and order >= HESSIAN:
        rescale(work.product_moments, 1.0 / mass, get_packed_index(product_count, 0))
        _add_normal_moments(f, inputs, work)
    return maximum + math.log(mass * determinant)


@compile_subroutine
def _add_outer_product(
    packed: SimdPointer, weight: SimdVector, vector: SimdPointer, count: int
) -> None:
    for index in range(count):
        add_scaled(packed + get_packed_index(index, 0), weight * vector[index], vector, index + 1)


@compile_subroutine
def _add_normal_moments(f: Integrand, inputs: KernelInput, work: DerivativeWorkspace) -> None:
    """Add what S contributes to `curvature_moments` and, by Isserlis' theorem, to `local_hessian`.

    The score of a marker's coefficient is x[a] x[b], and a hazard's is a residual times x[a].
    """
    s, moments = f.work.normal_covariance, work.product_moments
    for monomial in range(1, get_packed_index(f.size, 0)):
        target = work.curvature_moments + monomial * inputs.curvature_count
        add_scaled(target, s[monomial], work.curvature_moments, inputs.curvature_count)
    for j, first in enumerate(inputs.coefficients):
        a, b = first.c, first.d
        for i in range(j + 1):
            second = inputs.coefficients[i]
            c, d, residual = second.c, second.d, f.size + second.feature
            if inputs.features[first.feature].row_count:  # the marker's coefficients come last
                covariance = (
                    moments[get_packed_index(f.size + first.feature, residual)]
                    * s[get_packed_index(a, c)]
                )
            elif inputs.features[second.feature].row_count:
                covariance = (
                    moments[get_packed_index(residual, a)] * s[get_packed_index(b, c)]
                    + moments[get_packed_index(residual, b)] * s[get_packed_index(a, c)]
                )
            else:
                ac, ad, bc, bd = (
                    get_packed_index(a, c),
                    get_packed_index(a, d),
                    get_packed_index(b, c),
                    get_packed_index(b, d),
                )
                covariance = (moments[ac] + s[ac]) * s[bd] + moments[bd] * s[ac]
                covariance += (moments[ad] + s[ad]) * s[bc] + moments[bc] * s[ad]
            work.local_hessian[get_packed_index(j, i)] += covariance


@compile_subroutine
def _complete_local_hessian(f: Integrand, inputs: KernelInput, work: DerivativeWorkspace) -> None:
    """Turn the second moments of the score into its covariance plus the complete-data Hessian."""
    index = 0
    for j, coefficient in enumerate(inputs.coefficients):
        feature = inputs.features[coefficient.feature]
        for i in range(j + 1):
            work.local_hessian[index] -= work.local_score[j] * work.local_score[i]
            other = inputs.features[inputs.coefficients[i].feature]
            if feature.row_count and feature.first_paired_row <= other.first_row:
                monomial = get_packed_index(coefficient.c, inputs.coefficients[i].c)
                moments = work.curvature_moments + (
                    monomial * inputs.curvature_count + other.first_row
                )
                if other.first_row == feature.first_row:
                    work.local_hessian[index] -= sum_triple_products(
                        moments, f.data + feature.values, f.data + other.values, other.row_count
                    )
                else:  # a log scale or a shape, whose feature is 1, with a row of its group
                    work.local_hessian[index] -= sum_products(
                        moments + feature.pairs, f.data + other.values, other.row_count
                    )
            index += 1


@compile_subroutine
def _update_jacobian(
    f: Integrand,
    inputs: KernelInput,
    parameters: FloatArray,
    entry_count: int,
    work: DerivativeWorkspace,
) -> None:
    fill_zeros(work.jacobian, entry_count + 1)  # the spare last entry takes the unused factors
    for index, term in enumerate(inputs.terms):
        a, b, c = (
            parameters[term.parameter_a],
            parameters[term.parameter_b],
            parameters[term.parameter_c],
        )
        constant = term.scale * f.data[term.constant]
        work.jacobian[term.entry_a] += b * c * constant
        work.jacobian[term.entry_b] += a * c * constant
        work.jacobian[term.entry_c] += a * b * constant
        work.term_scores[index] += constant * work.local_score[term.coefficient]


@compile_subroutine
def _add_chain_rule(
    entries: NDArray[Any], coefficient_count: int, work: DerivativeWorkspace
) -> None:
    """Add J' H J to `hessian`, one parameter's column of the sparse Jacobian J at a time."""
    product = work.hessian_product
    fill_zeros(product, coefficient_count)
    for index, entry in enumerate(entries):
        for i in range(coefficient_count):
            product[i] += (
                work.jacobian[index] * work.local_hessian[get_packed_index(i, entry.coefficient)]
            )
        if index + 1 == len(entries) or entries[index + 1].parameter != entry.parameter:
            row = work.hessian + get_packed_index(entry.parameter, 0)
            for i in range(index + 1):
                row[entries[i].parameter] += work.jacobian[i] * product[entries[i].coefficient]
            fill_zeros(product, coefficient_count)


@compile_subroutine
def _collect_hessian(
    inputs: KernelInput,
    parameters: FloatArray,
    sign: float,
    work: DerivativeWorkspace,
    hessian: FloatArray,
) -> None:
    """Sum over lanes, and add the second derivatives of the terms in the parameters."""
    for a in range(len(hessian)):
        for b in range(len(hessian)):
            hessian[a, b] += sign * sum_lanes(work.hessian[get_packed_index(a, b)])
    for index, term in enumerate(inputs.terms):
        a, b, c = term.parameter_a, term.parameter_b, term.parameter_c
        score = sign * sum_lanes(work.term_scores[index])
        for row, column, other in ((a, b, c), (b, c, a), (c, a, b)):
            if row < len(hessian) and column < len(hessian):
                hessian[row, column] += score * parameters[other]
                hessian[column, row] += score * parameters[other]

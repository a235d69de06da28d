"""One patient's log integrand in the standardised random effects v, and its mode.

With x = (1, v), it is a quadratic form in x plus one term for each row, which depends on x through
a linear predictor. The quadratic holds the prior, the Gaussian marker and the log hazards at the
events. A row of the hazard family is a time node of a cumulative hazard, and adds minus its rate,
``weight * exp(predictor)``. Any other measurement is a row in a group, whose log scale and shape
are two further rows; see `MeasurementRows`. Every function here runs on one block of patients at
once.
"""

import math
from typing import Any, NamedTuple

from numpy.typing import NDArray

from simstudy.core.arrays import FloatArray
from simstudy.likelihood.losses import LossFunction, evaluate_loss
from simstudy.numerics.jit import compile_subroutine
from simstudy.numerics.simd import (
    SimdPointer,
    SimdVector,
    add_scaled,
    broadcast,
    fill_zeros,
    get_packed_index,
    rescale,
    select_max,
    split_memory,
    sum_lanes,
    sum_products,
    sum_triple_products,
    to_pointer,
)

_MODE_TOLERANCE = 1e-4  # the squared distance from the mode, in SDs, that quadrature tolerates
_MAX_MODE_STEPS = 300
_MAX_PREDICTOR_STEP = 2.0  # a Newton step overshoots up an exponential
_LOG_SCALE_STEP_RATIO = 4.0  # a precision is exp(-2 log scale), and multiplies squares
_MIN_INNER_CURVATURE = 1e-6  # relative to that at the mode; it only guards against rounding
_DOMINANCE = 1e4  # the ratio by which one row's importance outranks another's
_MAX_TOTAL_RATE = 1e7  # far from the mode, larger rates would swamp the prior's curvature


class KernelInput(NamedTuple):
    """A term table with one cohort's data."""

    terms: NDArray[Any]
    coefficients: NDArray[Any]
    features: NDArray[Any]
    """Where each feature's `event_sum` and `values` are in a block, and the rows that it has."""
    groups: NDArray[Any] | None
    """The groups of measurement rows. None, for no group, compiles a smaller kernel."""
    blocks: FloatArray
    """(block, item, lane): the constants, the features and the rows' weights."""
    weight_offset: int
    size: int
    """The length of x."""
    rank: int
    """A bound on the dimension of the subspace of v that the rows depend on."""
    measurement_row_count: int
    observed_row_count: int
    """The rows are the measurements, then the observed hazards, and then the unobserved ones."""
    row_count: int
    curvature_count: int
    """The rows, and then the pairs of rows in a group that have a mixed second derivative."""
    memory: FloatArray


class IntegrandWorkspace(NamedTuple):
    coefficients: SimdPointer
    quadratic: SimdPointer
    """The coefficient of each monomial x[c] x[d], packed."""
    predictors: SimdPointer
    """The coefficient of x[c] in row k's linear predictor, at ``c * row_count + k``."""
    x: SimdPointer
    monomials: SimdPointer
    rates: SimdPointer
    """Minus the derivative of the log integrand in each row's predictor."""
    curvatures: SimdPointer
    """Minus the second derivatives. A hazard row's is its rate, which evaluation does not copy."""
    search_curvatures: SimdPointer
    """The positive substitutes for the rows' curvatures that define `axes`."""
    mode: SimdPointer
    axes: SimdPointer
    """A square root of the inverse curvature. Axis a, from 1, starts at ``a * size``."""
    inner_axes: SimdPointer
    """`axes` from 2, given a node of axis 1. Before them are their determinant and their origin."""
    loadings: SimdPointer
    """The change in row k's predictor along axis a, at ``k * size + a``."""
    importance: SimdPointer
    """Each row's relative departure from normality, with the sign of its third derivative."""
    normal_covariance: SimdPointer
    """That of x along the axes beyond the rank, where the integrand is exactly normal; packed."""
    gradient: SimdPointer
    direction: SimdPointer
    scratch: SimdPointer


class Integrand(NamedTuple):
    size: int
    measurement_row_count: int
    observed_row_count: int
    row_count: int
    groups: NDArray[Any] | None
    data: SimdPointer
    weights: SimdPointer
    work: IntegrandWorkspace


@compile_subroutine
def build_integrand(inputs: KernelInput, block: int, parameters: FloatArray) -> Integrand:
    """Evaluate the term table for one block of patients."""
    size, data = inputs.size, to_pointer(inputs.blocks[block])
    work: IntegrandWorkspace = split_memory(IntegrandWorkspace, inputs.memory)
    fill_zeros(work.coefficients, len(inputs.coefficients))
    for term in inputs.terms:
        factor = (
            parameters[term.parameter_a]
            * parameters[term.parameter_b]
            * parameters[term.parameter_c]
        )
        work.coefficients[term.coefficient] += term.scale * factor * data[term.constant]
    fill_zeros(work.quadratic, get_packed_index(size, 0))
    fill_zeros(work.predictors, size * inputs.row_count)
    for c in range(1, size):
        work.quadratic[get_packed_index(c, c)] = -0.5
    for index in range(len(inputs.coefficients)):
        coefficient, value = inputs.coefficients[index], work.coefficients[index]
        feature = inputs.features[coefficient.feature]
        work.quadratic[coefficient.monomial] += value * data[feature.event_sum]
        predictors = work.predictors + (coefficient.c * inputs.row_count + feature.first_row)
        add_scaled(predictors, value, data + feature.values, feature.row_count)
    weights = data + inputs.weight_offset
    return Integrand(
        size,
        inputs.measurement_row_count,
        inputs.observed_row_count,
        inputs.row_count,
        inputs.groups,
        data,
        weights,
        work,
    )


@compile_subroutine
def _compute_predictor(f: Integrand, row: int) -> SimdVector:
    predictor = f.work.predictors[row]
    for c in range(1, f.size):
        predictor += f.work.predictors[c * f.row_count + row] * f.work.x[c]
    return predictor


@compile_subroutine
def update_rates(f: Integrand, first_row: int, end_row: int) -> SimdVector:
    """Set the rates of these rows at `x`, and return their sum."""
    total = broadcast(0.0)
    for row in range(first_row, end_row):
        f.work.rates[row] = f.weights[row] * math.exp(_compute_predictor(f, row))
        total += f.work.rates[row]
    return total


@compile_subroutine
def _update_measurement_rows(f: Integrand, groups: NDArray[Any] | None) -> SimdVector:
    """Set the rates and curvatures of the measurement rows at `x`, and return their total loss."""
    total, work = broadcast(0.0), f.work
    if groups is not None:
        for group in groups:
            scale_row, shape_row = group.end_row, group.end_row + 1
            inverse_scale = math.exp(-_compute_predictor(f, scale_row))
            shape, shape_weights = work.predictors[shape_row], f.data + group.shape_weights
            by_scale = work.curvatures + group.scale_pairs
            by_shape = work.curvatures + group.shape_pairs
            scale_rate = scale_curvature = shape_rate = mixed_curvature = broadcast(0.0)
            for row in range(group.first_row, group.end_row):
                s = _compute_predictor(f, row) * inverse_scale
                loss = evaluate_loss(group.loss, s)
                weight = f.weights[row] + shape * shape_weights[row]
                squared_weight = weight * inverse_scale * inverse_scale
                scaled_curvature = weight * (loss.curvature * s + loss.slope)
                total += weight * loss.value
                work.rates[row] = weight * loss.slope * inverse_scale
                work.curvatures[row] = squared_weight * loss.curvature
                work.importance[row] = squared_weight * loss.search_curvature
                by_scale[row] = -scaled_curvature * inverse_scale
                by_shape[row] = shape_weights[row] * loss.slope * inverse_scale
                scale_rate -= weight * loss.slope * s
                scale_curvature += scaled_curvature * s
                shape_rate += shape_weights[row] * loss.value
                mixed_curvature -= shape_weights[row] * loss.slope * s
            work.rates[scale_row], work.rates[shape_row] = scale_rate, shape_rate
            work.curvatures[scale_row], work.curvatures[shape_row] = scale_curvature, 0.0
            work.importance[scale_row] = -select_max(scale_curvature, 1e-9)
            work.importance[shape_row] = 0.0
            by_shape[scale_row] = mixed_curvature
    return total


@compile_subroutine
def evaluate_integrand(f: Integrand) -> SimdVector:
    """Return the log integrand at `x`, and set the monomials and observed rows' rates there."""
    total, index = -update_rates(f, f.measurement_row_count, f.observed_row_count), 0
    total -= _update_measurement_rows(f, f.groups)
    for c in range(f.size):
        for d in range(c + 1):
            f.work.monomials[index] = f.work.x[c] * f.work.x[d]
            total += f.work.quadratic[index] * f.work.monomials[index]
            index += 1
    return total


@compile_subroutine
def move_to_point(f: Integrand, point: FloatArray) -> None:
    """Set `x` to the mode plus ``point[a]`` times each axis a."""
    for c in range(f.size):
        coordinate = f.work.mode[c]
        for axis in range(1, len(point)):
            coordinate += point[axis] * f.work.axes[axis * f.size + c]
        f.work.x[c] = coordinate


@compile_subroutine
def move_to_grid_point(
    f: Integrand, groups: NDArray[Any] | None, grid: FloatArray, index: int
) -> SimdVector:
    """Set `x` to a point of `grid`, and return its weight. Visit the points in order.

    With measurement rows, the curvature changes along the first axis: under a random log sigma the
    integrand is a funnel. The other axes are then adapted anew at each node of the first.
    """
    point, work = grid[index], f.work
    if groups is None:
        move_to_point(f, point)
        return broadcast(point[0])
    if index == 0 or point[1] != grid[index - 1, 1]:
        _adapt_inner_axes(f, point[1], len(point))
    for c in range(f.size):
        coordinate = work.inner_axes[f.size + c]
        for axis in range(2, len(point)):
            coordinate += point[axis] * work.inner_axes[axis * f.size + c]
        work.x[c] = coordinate
    return float(point[0]) * work.inner_axes[0]


@compile_subroutine
def _adapt_inner_axes(f: Integrand, node: float, end_axis: int) -> None:
    """Set `inner_axes` at `node` of axis 1, by a Newton step along axes 2 to `end_axis`."""
    size, work, determinant = f.size, f.work, broadcast(1.0)
    for c in range(size):
        work.x[c] = work.mode[c] + node * work.axes[size + c]
    evaluate_integrand(f)
    _update_search_curvatures(f)
    _update_gradient(f)
    fill_zeros(work.direction, size)
    for index in range(2, end_axis):
        axis, product = work.inner_axes + index * size, work.scratch
        fill_zeros(axis, size)
        add_scaled(axis, broadcast(1.0), work.axes + index * size, size)
        _multiply_by_curvature(f, axis, product)
        squared_norm = sum_products(axis, product, size)
        for earlier in range(2, index):
            other_axis = work.inner_axes + earlier * size
            projection = sum_products(other_axis, product, size)
            add_scaled(axis, -projection, other_axis, size)
            squared_norm -= projection * projection
        scale = 1.0 / math.sqrt(select_max(squared_norm, _MIN_INNER_CURVATURE))
        rescale(axis, scale, size)
        determinant *= scale
        add_scaled(work.direction, sum_products(axis, work.gradient, size), axis, size)
    step_size = _MAX_PREDICTOR_STEP / _compute_largest_change(f, f.groups)
    for c in range(size):
        work.inner_axes[size + c] = work.x[c] + step_size * work.direction[c]
    work.inner_axes[0] = determinant


@compile_subroutine
def _multiply_by_curvature(f: Integrand, vector: SimdPointer, product: SimdPointer) -> None:
    work = f.work
    product[0] = 0.0
    for c in range(1, f.size):
        product[c] = -work.quadratic[get_packed_index(c, c)] * vector[c]
        for d in range(1, f.size):
            product[c] -= work.quadratic[get_packed_index(c, d)] * vector[d]
    for row in range(f.observed_row_count):
        weight = work.search_curvatures[row] * _compute_change(f, row, vector)
        for c in range(1, f.size):
            product[c] += weight * work.predictors[c * f.row_count + row]


@compile_subroutine
def find_mode(f: Integrand) -> tuple[SimdVector, SimdVector]:
    """Set `mode`, `x` and `axes` by damped Newton iteration.

    Return the log integrand at the mode, or NaN if none is found, and the determinant of the axes.
    """
    work = f.work
    fill_zeros(work.x, f.size)
    work.x[0] = 1.0
    hazard_rates = work.rates + f.measurement_row_count
    hazard_row_count = f.observed_row_count - f.measurement_row_count
    fill_zeros(work.rates, f.observed_row_count)  # so the first step maximises the quadratic alone
    fill_zeros(work.importance, f.measurement_row_count)
    maximum = determinant = broadcast(math.nan)
    for iteration in range(_MAX_MODE_STEPS):
        determinant = update_axes(f, f.observed_row_count)
        squared_decrement = update_newton_step(f)
        # Without their rows, the linear terms of counts would lead far from the mode.
        step_size = broadcast(0.0 if f.measurement_row_count else 1.0)
        if iteration:
            # A patient who has converged stays, so that no result depends on the other lanes.
            is_active = squared_decrement > _MODE_TOLERANCE
            if sum_lanes(is_active) == 0:
                for c in range(f.size):
                    work.mode[c] = work.x[c]
                return maximum, determinant
            step_size = is_active * _MAX_PREDICTOR_STEP / _compute_largest_change(f, f.groups)
        add_scaled(work.x, step_size, work.direction, f.size)
        maximum, total_rate = evaluate_integrand(f), broadcast(0.0)
        for row in range(hazard_row_count):
            total_rate += hazard_rates[row]
        rate_scale = _MAX_TOTAL_RATE / select_max(total_rate, _MAX_TOTAL_RATE)
        rescale(hazard_rates, rate_scale, hazard_row_count)
    return maximum * math.nan, determinant


@compile_subroutine
def update_axes(f: Integrand, row_count: int) -> SimdVector:
    """Orthonormalise `axes` in the curvature of the quadratic and the first `row_count` rows.

    Gram-Schmidt runs from the last coordinate, so that the axes are the Cholesky factor of the
    inverse curvature. Return their determinant.
    """
    size, work, curvature, determinant = f.size, f.work, f.work.scratch, broadcast(1.0)
    _update_search_curvatures(f)
    for c in range(size - 1, 0, -1):
        axis, predictors = work.axes + c * size, work.predictors + c * f.row_count
        for d in range(c, size):
            others = work.predictors + d * f.row_count
            curvature[d] = sum_triple_products(
                work.search_curvatures, predictors, others, row_count
            )
            curvature[d] -= work.quadratic[get_packed_index(c, d)]
        squared_norm = curvature[c] - work.quadratic[get_packed_index(c, c)]
        fill_zeros(axis, size)
        axis[c] = 1.0
        for d in range(c + 1, size):
            other_axis = work.axes + (d * size + d)
            projection = sum_products(other_axis, curvature + d, size - d)
            add_scaled(axis + d, -projection, other_axis, size - d)
            squared_norm -= projection * projection
        rescale(axis + c, 1.0 / math.sqrt(squared_norm), size - c)
        determinant *= axis[c]
    return determinant


@compile_subroutine
def _update_search_curvatures(f: Integrand) -> None:
    for row in range(f.measurement_row_count):
        f.work.search_curvatures[row] = math.copysign(f.work.importance[row], 1.0)
    for row in range(f.measurement_row_count, f.observed_row_count):
        f.work.search_curvatures[row] = f.work.rates[row]


@compile_subroutine
def _update_gradient(f: Integrand) -> None:
    work = f.work
    work.gradient[0] = 0.0
    for c in range(1, f.size):
        gradient = work.quadratic[get_packed_index(c, c)] * work.x[c]
        for d in range(f.size):
            gradient += work.quadratic[get_packed_index(c, d)] * work.x[d]
        predictors = work.predictors + c * f.row_count
        work.gradient[c] = gradient - sum_products(work.rates, predictors, f.observed_row_count)


@compile_subroutine
def update_newton_step(f: Integrand) -> SimdVector:
    """Set `direction` to the Newton step from `x` under `axes`. Return its squared length."""
    size, work, squared_length = f.size, f.work, broadcast(0.0)
    _update_gradient(f)
    fill_zeros(work.direction, size)
    for axis in range(1, size):
        length = sum_products(work.axes + axis * size, work.gradient, size)
        add_scaled(work.direction, length, work.axes + axis * size, size)
        squared_length += length * length
    return squared_length


@compile_subroutine
def _compute_largest_change(f: Integrand, groups: NDArray[Any] | None) -> SimdVector:
    """Return the most that `direction` changes an exponent, or `_MAX_PREDICTOR_STEP` if more."""
    largest, step = broadcast(_MAX_PREDICTOR_STEP), f.work.direction
    for row in range(f.measurement_row_count, f.observed_row_count):
        largest = select_max(largest, _compute_change(f, row, step))
    if groups is not None:
        for group in groups:
            scale_change = math.copysign(_compute_change(f, group.end_row, step), 1.0)
            largest = select_max(largest, _LOG_SCALE_STEP_RATIO * scale_change)
            if group.loss >= LossFunction.SOFTPLUS.value:
                for row in range(group.first_row, group.end_row):
                    largest = select_max(largest, math.copysign(_compute_change(f, row, step), 1.0))
    return largest


@compile_subroutine
def _compute_change(f: Integrand, row: int, step: SimdPointer) -> SimdVector:
    """Return the change in a row's predictor when `x` changes by `step`."""
    change = broadcast(0.0)
    for c in range(1, f.size):
        change += f.work.predictors[c * f.row_count + row] * step[c]
    return change


@compile_subroutine
def align_axes(f: Integrand, rank: int) -> None:
    """Rotate `axes` so that the rates depend on the first `rank` only, in decreasing order.

    The first axis is the mean gradient of the predictors, and the rates increase along it. Each
    later one is near the principal direction of what remains. Sets `normal_covariance`.
    """
    size, work, direction = f.size, f.work, f.work.gradient
    _update_loadings(f)
    _weigh_measurement_rows(f, f.groups)
    for first in range(1, max(2, min(rank + 1, size - 1))):
        fill_zeros(direction, size)
        pivot = _find_pivot_row(f, first) if first > 1 else direction
        for row in range(f.row_count):
            loadings, weight = work.loadings + (row * size + first), work.importance[row]
            if first > 1:  # one power iteration
                weight = math.copysign(weight, 1.0) * sum_products(loadings, pivot, size - first)
            add_scaled(direction + first, weight, loadings, size - first)
        _apply_householder_reflection(f, first)
    fill_zeros(work.normal_covariance, get_packed_index(size, 0))
    for index in range(rank + 1, size):
        axis = work.axes + index * size
        for c in range(1, size):
            add_scaled(work.normal_covariance + get_packed_index(c, 0), axis[c], axis, c + 1)


@compile_subroutine
def _update_loadings(f: Integrand) -> None:
    """Set `loadings` and `importance` at the mode, while `axes` is still triangular."""
    size, work, total = f.size, f.work, broadcast(1e-300)
    update_rates(f, f.observed_row_count, f.row_count)
    for row in range(f.row_count):
        variance = broadcast(0.0)
        for axis in range(1, size):
            loading = broadcast(0.0)
            for c in range(axis, size):
                loading += work.axes[axis * size + c] * work.predictors[c * f.row_count + row]
            work.loadings[row * size + axis] = loading
            variance += loading * loading
        if row >= f.measurement_row_count:
            work.importance[row] = work.rates[row] * math.exp(variance / 2.0)
        total += math.copysign(work.importance[row], 1.0)
    rescale(work.importance, 1.0 / total, f.row_count)


@compile_subroutine
def _weigh_measurement_rows(f: Integrand, groups: NDArray[Any] | None) -> None:
    """Make `importance` comparable between rows whose predictors have different units."""
    if groups is not None:
        importance = f.work.importance
        for row in range(f.row_count):
            loadings = f.work.loadings + (row * f.size + 1)
            importance[row] *= sum_products(loadings, loadings, f.size - 1)
        for group in groups:
            # Given the log scale, normal errors need few nodes, and so it is the first axis.
            importance[group.end_row] *= _DOMINANCE
            if group.loss == LossFunction.SQUARE.value:
                rescale(
                    importance + group.first_row,
                    broadcast(1 / _DOMINANCE),
                    group.end_row - group.first_row,
                )


@compile_subroutine
def _find_pivot_row(f: Integrand, first: int) -> SimdPointer:
    """Return the loadings, from axis `first` on, of the row that varies most along those axes."""
    pivot, count, largest = f.work.scratch, f.size - first, broadcast(0.0)
    fill_zeros(pivot, count)
    for row in range(f.row_count):
        loadings = f.work.loadings + (row * f.size + first)
        importance = math.copysign(f.work.importance[row], 1.0)
        variance = importance * sum_products(loadings, loadings, count)
        is_larger, largest = variance > largest, select_max(variance, largest)
        for index in range(count):
            pivot[index] += is_larger * (loadings[index] - pivot[index])
    return pivot


@compile_subroutine
def _apply_householder_reflection(f: Integrand, first: int) -> None:
    """Turn axis `first` into the direction in `gradient`, and update the later `loadings`."""
    size, work, count = f.size, f.work, f.size - first
    normal, image, axes = work.gradient + first, work.direction, work.axes + first * size
    # The tiny addend defines the reflection where no rate depends on these axes.
    normal[0] += math.copysign(math.sqrt(sum_products(normal, normal, count)) + 1e-100, normal[0])
    scale = -2.0 / sum_products(normal, normal, count)
    fill_zeros(image, size)
    for axis in range(count):
        add_scaled(image, normal[axis], axes + axis * size, size)
    for axis in range(count):
        add_scaled(axes + axis * size, scale * normal[axis], image, size)
    rescale(axes, math.copysign(broadcast(1.0), -normal[0]), size)
    for row in range(f.row_count if count > 2 else 0):
        loadings = work.loadings + (row * size + first)
        add_scaled(loadings, scale * sum_products(loadings, normal, count), normal, count)

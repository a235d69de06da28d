"""Linear algebra for grouped normal data, r = Z F v + e with standard normal v in each group."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.numerics.jit import compile_kernel, compile_subroutine
from simstudy.numerics.simd import (
    LANE_COUNT,
    add_scaled,
    allocate_scratch,
    broadcast,
    fill_zeros,
    pad_lanes,
    sum_lanes,
    to_aligned_pointer,
    to_pointer,
)


def compute_cross_products(
    columns: FloatArray, leading_count: int, offsets: IntArray
) -> FloatArray:
    """Sum the products of the first `leading_count` columns with all columns in each group.

    `columns` has one contiguous row per column, and group i is ``offsets[i]:offsets[i + 1]``.
    The result has the shape (leading_count, columns, groups).
    """
    sums = np.empty((leading_count, len(columns), len(offsets) - 1))
    _fill_cross_products(columns, offsets.astype(np.uint64), sums)
    return sums


@compile_kernel
def _fill_cross_products(columns: FloatArray, offsets: IntArray, sums: FloatArray) -> None:
    for left in range(sums.shape[0]):
        for right in range(sums.shape[1]):
            for group in range(sums.shape[2]):
                total = 0.0
                for row in range(offsets[group], offsets[group + 1]):
                    total += columns[left, row] * columns[right, row]
                sums[left, right, group] = total


def condition_normal(
    gram: FloatArray, cross_product: FloatArray, factor: FloatArray, sigma: float
) -> tuple[FloatArray, FloatArray]:
    """Return the mean and covariance of u = F v given r. Leading axes broadcast.

    `gram` is Z'Z, `cross_product` is Z'r, `factor` is F and may be singular, and e has SD `sigma`.
    """
    precision = np.eye(factor.shape[-1]) + factor.mT @ gram @ factor / sigma**2
    covariance = factor @ np.linalg.inv(precision) @ factor.mT
    return np.matvec(covariance, cross_product) / sigma**2, covariance


def whiten_cross_products(
    by_group: FloatArray, total: FloatArray, factor: FloatArray
) -> tuple[FloatArray, FloatArray, float]:
    """Put each group's Z'[Z W] and the total W'W in the metric of V^-1, where V = I + Z F F' Z'.

    The third result is the sum of log|V|. `by_group` may have further columns C after those of W,
    which become (I + Z'Z F F')^-1 C as the others do.
    """
    sums, total, log_determinant = whiten_padded_sums(pad_lanes(by_group), total, factor)
    return sums[..., : by_group.shape[-1]], total, log_determinant


def whiten_padded_sums(
    by_group: FloatArray, total: FloatArray, factor: FloatArray
) -> tuple[FloatArray, FloatArray, float]:
    """Return `whiten_cross_products` for a result of `pad_lanes`, and keep the padding."""
    whitened, total = np.empty(by_group.shape), total.copy()
    memory = allocate_scratch(total.size + (len(factor) + 1) * by_group.shape[1])
    return (
        whitened,
        total,
        _apply_rank_one_updates(by_group, whitened, total, factor.copy(), memory),
    )


@compile_kernel
def _apply_rank_one_updates(
    by_group: FloatArray,
    whitened: FloatArray,
    total: FloatArray,
    factor: FloatArray,
    memory: FloatArray,
) -> float:
    """Apply the Sherman-Morrison formula for each column k of `factor` in turn."""
    effect_count, column_count, group_count = by_group.shape
    width, block_count = len(total), group_count // LANE_COUNT
    decrease = to_aligned_pointer(memory)
    update = decrease + total.size
    sums = update + column_count
    log_determinant = broadcast(0.0)
    for block in range(block_count):
        for index in range(effect_count * column_count):
            sums[index] = to_pointer(by_group)[index * block_count + block]
        for k in range(effect_count):
            fill_zeros(update, column_count)
            pivot = broadcast(1.0)
            for effect in range(effect_count):
                row = sums + effect * column_count
                add_scaled(update, broadcast(factor[effect, k]), row, column_count)
            for effect in range(effect_count):
                pivot += factor[effect, k] * update[effect]
            log_determinant += math.log(pivot)
            weight = 1.0 / pivot
            for effect in range(effect_count):
                row = sums + effect * column_count
                add_scaled(row, -weight * update[effect], update, column_count)
            for index in range(width):
                scale = weight * update[effect_count + index]
                add_scaled(decrease + index * width, scale, update + effect_count, index + 1)
        for index in range(effect_count * column_count):
            to_pointer(whitened)[index * block_count + block] = sums[index]
    for index in range(width):
        for other in range(index + 1):
            total[index, other] -= sum_lanes(decrease[index * width + other])
            total[other, index] = total[index, other]
    return sum_lanes(log_determinant)


class InverseCholesky(NamedTuple):
    """The lower Cholesky factor of a symmetric matrix A, and its inverse."""

    lower: FloatArray
    """The factor L, for which A = L L'."""
    root: FloatArray
    """The inverse of A is ``root.T @ root``. It has NaN if A is not positive definite."""
    eigenvalue_bound: float
    """A lower bound on the eigenvalues of A scaled to a unit diagonal, or NaN as for `root`.

    The smallest eigenvalue is at most this bound times the size of A.
    """

    def solve(self, right: FloatArray) -> FloatArray:
        """Return A^-1 times the vector `right`."""
        solution: FloatArray = self.root.dot(right).dot(self.root)
        return solution


def invert_cholesky(matrix: FloatArray) -> InverseCholesky:
    """Factorise the lower triangle of `matrix`, in a tenth of the time of a call to LAPACK."""
    lower, root = matrix.astype(float, "C"), np.zeros(matrix.shape)
    return InverseCholesky(lower, root, _call_inverse_cholesky(lower, root))


def _fill_inverse_cholesky(matrix: FloatArray, root: FloatArray) -> float:
    """Overwrite `matrix` with L, and `root` with the inverse of L. Return the eigenvalue bound."""
    trace = 0.0  # of the inverse of the scaled matrix
    for row in range(len(matrix)):
        # The upper triangle holds L' meanwhile, so that each inner loop runs along a row.
        entries, inverse = matrix[row], root[row]
        pivot = entries[row]
        inverse[row] = 1.0
        for column in range(row):
            entry = entries[column] * root[column, column]
            entries[column] = matrix[column, row] = entry
            pivot -= entry * entry
            for k in range(np.uint64(column + 1), np.uint64(row)):
                entries[k] -= entry * matrix[column, k]
            for k in range(column + 1):
                inverse[k] -= entry * root[column, k]
        scale = 1.0 / math.sqrt(pivot) if pivot > 0 else math.nan
        for k in range(row + 1):
            inverse[k] *= scale
            trace += inverse[k] * inverse[k] * matrix[k, k]
    for row in range(len(matrix)):
        matrix[row, row] = 1.0 / root[row, row]
        for column in range(row):
            matrix[column, row] = 0.0
    return 1.0 / trace


_call_inverse_cholesky = compile_kernel(_fill_inverse_cholesky)
fill_inverse_cholesky = compile_subroutine(_fill_inverse_cholesky)
"""`invert_cholesky` for kernels. `root` must be 0 on entry."""


@cache
def get_triangle_indices(size: int) -> IntArray:
    """Return the indices of the lower triangle, by rows, in a flattened square matrix."""
    return np.flatnonzero(np.tri(size))


def sum_kronecker_products(first: FloatArray, second: FloatArray) -> FloatArray:
    """Sum the Kronecker products of two matrices of one shape over their last axis."""
    row_count, column_count = first.shape[:2]
    size = row_count * column_count
    flat: FloatArray = first.reshape(size, -1).dot(second.reshape(size, -1).T)
    return flat.reshape((row_count, column_count) * 2).swapaxes(1, 2).reshape(row_count**2, -1)


def compute_square_root(covariance: FloatArray) -> FloatArray:
    """Return the symmetric square root of a positive semidefinite matrix."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    root: FloatArray = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T
    return root

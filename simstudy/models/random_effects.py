"""Normal random effects u = F v, with standard normal v and an unconstrained Cholesky factor F.

A singular covariance F F' is then an interior point of the parameter space.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.errors import InputError
from simstudy.core.parameters import ParameterKey
from simstudy.numerics.jit import compile_kernel
from simstudy.numerics.linalg import compute_square_root


@dataclass(frozen=True)
class RandomEffects:
    """The random effects that the submodels load on, and the layout of their parameters."""

    sd_keys: tuple[ParameterKey, ...]
    is_block_diagonal: bool = False
    """Whether the effects of different markers are independent."""

    def __len__(self) -> int:
        return len(self.sd_keys)

    @cached_property
    def _pairs(self) -> list[tuple[int, int]]:
        """The indices of the effects that may be correlated."""
        markers = [self.is_block_diagonal and key.marker for key in self.sd_keys]
        return [(a, b) for a, b in combinations(range(len(self)), 2) if markers[a] == markers[b]]

    @cached_property
    def entry_indices(self) -> tuple[IntArray, IntArray]:
        """The row and column of each free entry of F, in the order of the parameters."""
        entries = [*((b, a) for a, b in self._pairs), *((a, a) for a in range(len(self)))]
        rows, columns = np.transpose(sorted(entries))
        return rows, columns

    @cached_property
    def diagonal_indices(self) -> IntArray:
        """The free entries that are on the diagonal of F."""
        return np.flatnonzero(np.equal(*self.entry_indices))

    @cached_property
    def keys(self) -> tuple[ParameterKey, ...]:
        """The reported parameters: the SDs, and then the correlations."""
        names = [".".join(filter(None, [key.marker, *key.effects])) for key in self.sd_keys]
        return *self.sd_keys, *(
            ParameterKey("corr", effects=(names[a], names[b])) for a, b in self._pairs
        )

    def to_cholesky(self, entries: FloatArray) -> FloatArray:
        """Arrange free entries as F. Leading axes are kept."""
        cholesky = np.zeros((*entries.shape[:-1], len(self), len(self)))
        cholesky[..., *self.entry_indices] = entries
        return cholesky

    def to_reported(self, cholesky: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the values of `keys`, and their Jacobian in the free entries."""
        values, jacobian = np.empty(len(self.keys)), np.zeros((len(self.keys),) * 2)
        _fill_reported(cholesky.copy(), *self._index_table, values, jacobian)
        return values, jacobian

    @cached_property
    def _index_table(self) -> tuple[IntArray, IntArray]:
        """The two effects of each of `keys`, and the row and column of each free entry."""
        pairs = [*((index, index) for index in range(len(self))), *self._pairs]
        return np.array(pairs, np.int64), np.column_stack(self.entry_indices)

    def from_reported(self, values: FloatArray) -> FloatArray:
        """Return the free entries that give these values of `keys`."""
        sd, upper = values[: len(self)], np.zeros((len(self), len(self)))
        for pair, value in zip(self._pairs, values[len(self) :], strict=True):
            upper[pair] = value
        correlation = upper + upper.T + np.eye(len(self))
        if np.linalg.eigvalsh(correlation)[0] < -1e-9 or (sd < 0).any():
            raise InputError("No covariance matrix has these SDs and correlations. Check them.")
        # Unlike the Cholesky algorithm, a QR decomposition allows a correlation of 1.
        lower = np.linalg.qr(compute_square_root(correlation)).R.T
        entries: FloatArray = (sd[:, None] * lower)[self.entry_indices]
        return entries


@compile_kernel
def _fill_reported(
    cholesky: FloatArray,
    pairs: IntArray,
    entries: IntArray,
    values: FloatArray,
    jacobian: FloatArray,
) -> None:
    """Fill in the SDs, scaling the rows of `cholesky` to length 1, and then the correlations."""
    for index in range(len(pairs)):
        first, second = pairs[index, 0], pairs[index, 1]
        product = 0.0
        for column in range(len(cholesky)):
            product += cholesky[first, column] * cholesky[second, column]
        if first == second:
            values[index] = math.sqrt(product)
            for column in range(len(cholesky) if product > 0 else 0):
                cholesky[first, column] /= values[index]
        else:
            values[index] = math.copysign(1.0, product) if abs(product) > 1 else product
        for entry in range(len(entries)):
            row, column = entries[entry, 0], entries[entry, 1]
            if row == first == second:
                jacobian[index, entry] = cholesky[row, column]
            elif row in (first, second):
                change = cholesky[first + second - row, column] - product * cholesky[row, column]
                jacobian[index, entry] = change / values[row] if values[row] > 0 else change

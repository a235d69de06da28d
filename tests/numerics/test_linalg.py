"""The compiled Cholesky factorisation against LAPACK."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simstudy.numerics.linalg import invert_cholesky


@given(st.integers(0, 2**32 - 1), st.integers(1, 20))
def test_factor_inverse_and_eigenvalue_bound_match_lapack(seed, size):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(size, size + 3))
    columns /= np.linalg.norm(columns, axis=1, keepdims=True)
    correlation, scale = columns @ columns.T, 10 ** rng.uniform(-6, 6, (size, 1))
    lower, root, bound = invert_cholesky(np.tril(scale * correlation * scale.T))
    expected = np.linalg.cholesky(correlation)
    np.testing.assert_allclose(lower / scale, expected, atol=1e-10)
    np.testing.assert_allclose(root * scale.T @ expected, np.eye(size), atol=1e-9)
    assert 1 - 1e-9 < np.linalg.eigvalsh(correlation)[0] / bound < size + 1e-9


@pytest.mark.parametrize("off_diagonal", [1.0, 2.0, np.nan])
def test_matrix_that_is_not_positive_definite_gives_nan(off_diagonal):
    cholesky = invert_cholesky(np.array([[1.0, off_diagonal], [off_diagonal, 1.0]]))
    assert np.isnan([cholesky.eigenvalue_bound, *cholesky.solve(np.ones(2))]).all()

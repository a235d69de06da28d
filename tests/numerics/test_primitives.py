import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simstudy.numerics.jit import compile_kernel
from simstudy.numerics.newton import NewtonState, maximize
from simstudy.numerics.quadrature import (
    build_hermite_grid,
    build_legendre_rule,
    build_sinh_grid,
    build_sparse_grid,
    build_time_rule,
    split_intervals,
)
from simstudy.numerics.simd import LANE_COUNT, pack_blocks, to_pointer


@compile_kernel
def exponentiate_array(values):
    for index in range(values.size // LANE_COUNT):
        to_pointer(values)[index] = math.exp(to_pointer(values)[index])


def test_simd_exp_is_accurate_and_propagates_nan():
    x = np.linspace(-200, 200, 1000 * LANE_COUNT)
    y = x.copy()
    exponentiate_array(y)
    np.testing.assert_allclose(y, np.exp(x), rtol=3e-14)
    edge_cases = np.resize([np.nan, -np.inf, -1e9, np.inf], LANE_COUNT)
    exponentiate_array(edge_cases)
    np.testing.assert_allclose(edge_cases[:4], [np.nan, 0, 0, math.exp(200)], rtol=3e-14)


@compile_kernel
def take_logarithms(values):
    for index in range(values.size // LANE_COUNT):
        to_pointer(values)[index] = math.log(to_pointer(values)[index])


def test_simd_log_is_accurate_and_rejects_values_outside_its_domain():
    x = np.append(np.geomspace(1e-300, 1e300, 500 * LANE_COUNT), np.linspace(0.5, 2, 1600))
    y = x.copy()
    take_logarithms(y)
    np.testing.assert_allclose(y, np.log(x), rtol=1e-15)
    edge_cases = np.resize([np.nan, -1.0, 0.0, np.inf], LANE_COUNT)
    take_logarithms(edge_cases)
    assert np.isnan(edge_cases).all()


@given(st.integers(1, 5 * LANE_COUNT))
def test_pack_blocks_pads_with_zeros(patient_count):
    data = np.arange(1.0, 3 * patient_count + 1).reshape(3, patient_count)
    flat = pack_blocks([data[:1], data[1:]]).swapaxes(0, 1).reshape(3, -1)
    np.testing.assert_array_equal(flat, np.pad(data, ((0, 0), (0, -patient_count % LANE_COUNT))))


def test_hermite_grid_gives_normal_moments():
    weight, x, y = build_hermite_grid((5, 4)).T
    density = weight * np.exp(-(x**2 + y**2) / 2)
    assert [density.sum(), density @ x**8, density @ (x**2 * y**4)] == pytest.approx([1, 105, 3])


@pytest.mark.parametrize("dimension", range(1, 8))
def test_sparse_grid_gives_normal_moments_to_degree_five(dimension):
    grid = build_sparse_grid(dimension)
    density = grid[:, 0] * np.exp(-(grid[:, 1:] ** 2).sum(axis=1) / 2)
    direction = np.random.default_rng(dimension).normal(size=dimension)
    z = grid[:, 1:] @ direction / np.linalg.norm(direction)
    assert [density @ z**power for power in range(6)] == pytest.approx(
        [1, 0, 1, 0, 3, 0], abs=1e-12
    )


@pytest.mark.parametrize("steepness", [1, 8])
def test_skewed_grid_integrates_an_extreme_value_density(steepness):
    weight, x = build_sinh_grid(161, is_symmetric=False).T
    density = steepness * np.exp(steepness * x - np.exp(np.minimum(steepness * x, 50)))
    assert weight @ density * math.sqrt(math.tau) == pytest.approx(1, abs=1e-6)


@given(st.floats(0, 3), st.floats(0.01, 3))
def test_time_rule_integrates_discontinuity_and_singularity(start, width):
    end = start + width
    rules = [(build_legendre_rule(30), 6)] * 2
    t, weights = build_time_rule(split_intervals(np.array([start]), np.array([end]), [2.0]), rules)
    expected = 2 * (end**0.5 - start**0.5) + max(end - max(start, 2), 0)
    assert (weights * (t**-0.5 + (t > 2))).sum() == pytest.approx(expected, abs=1e-4)


def test_maximize_escapes_saddle_point_with_zero_gradient():
    def evaluate_objective(theta):
        x, y = theta
        gradient = np.array([2 * x - 4 * x**3, -2 * y])
        return NewtonState(theta, x**2 - x**4 - y**2, gradient, np.diag([2 - 12 * x**2, -2]))

    state, converged = maximize(evaluate_objective, evaluate_objective(np.zeros(2)), 1e-6)
    assert converged
    assert np.abs(state.theta) == pytest.approx([0.5**0.5, 0], abs=1e-6)

"""Integrals over time and their inverses, compared with closed forms."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from simstudy.simulation.integral import PanelIntegral, ScaledIntegral


def assert_matches_closed_form(growth, shape, end, fractions):
    """The integrand is the derivative of t^shape exp(|growth| t / end)."""
    growth = abs(growth) / end
    integral = PanelIntegral(
        lambda _, t: (shape / t + growth) * t**shape * np.exp(growth * t),
        np.zeros(1),
        np.array([end]),
        power=4 / shape,
    )
    times = end * np.array(fractions)
    values = times**shape * np.exp(growth * times)
    expected = pytest.approx(values, rel=1e-7, abs=1e-9)
    assert integral.evaluate(0, times) == expected
    assert integral.evaluate(0, integral.invert(0, values)) == expected
    assert integral.invert(0, 10 * end**shape * np.exp(growth * end)) == np.inf


@given(st.floats(-30, 30), st.floats(0.1, 3), st.floats(0.01, 20))
def test_panel_integral_and_inverse_match_closed_form(growth, shape, end):
    assert_matches_closed_form(growth, shape, end, [0.3, 0.77, 0.999])


@given(st.floats(-30, 30), st.floats(0.1, 3), st.floats(0.01, 20))
@example(growth=1.0, shape=3.0, end=7.0)
def test_panel_integral_matches_closed_form_near_zero(growth, shape, end):
    assert_matches_closed_form(growth, shape, end, [0.01])


def test_scaled_integral_matches_hand_calculation():
    base = PanelIntegral(lambda _, t: 2 * t, np.zeros(2), np.full(2, 5.0))
    stepped = ScaledIntegral(base, 2, np.array([1, 1]), np.array([1.0, 2.0]), np.array([10.0, 0.5]))
    times, expected = np.array([0.5, 1.5, 3]), np.array([0.25, 1 + 12.5, 1 + 30 + 2.5])
    assert stepped.evaluate(1, times) == pytest.approx(expected)
    assert stepped.invert(1, expected) == pytest.approx(times)
    assert stepped.evaluate(0, times) == pytest.approx(times**2)

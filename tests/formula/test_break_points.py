import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simstudy import InputError
from simstudy.formula.expression import Expression
from simstudy.formula.factor import Factor


def create_factor(text):
    return Factor(Expression.parse(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pmax(2*time - 3, 0)", (1.5,)),
        ("pmin(time / 365.25, 2)", (730.5,)),
        ("abs(time + 1)", (-1,)),
        ("pmax(time, 0)", (0,)),
        ("I(time >= 0.1)", (0.1,)),
        ("I(time > 1 & time <= 3)", (1, 3)),
        ("pmin(pmax(time - 1, 0), 2)", (1, 3)),
        ("I(pmax(time - 2, 0) == 0)", (2,)),
        ("I(abs(time - 1000) < 0.25)", (999.75, 1000, 1000.25)),
        ("I((time - 50)^2 < 0.01)", (49.9, 50.1)),
        ("pmin(time, 2*time - 3)", (3,)),
        ("pmax(sqrt(time) - 2, 0)", (4,)),
        ("ifelse(time > 2, age * 5, 7)", (2,)),
        ("ifelse(age > 18, pmax(time - 4, 0), 0)", (4,)),
        ("cut(2*time, c(-Inf, 1, 5, Inf))", (0.5, 2.5)),
        ("ns(pmin(time, 4), knots=[1], bounds=[0, 3])", (4,)),
        ("I(time^2 / 12 + exp(-3 * time))", ()),
        ("pmax(age - 18, 0)", ()),
    ],
)
def test_break_points_are_exact(text, expected):
    assert create_factor(text).break_points == expected


@settings(max_examples=25)
@given(st.floats(0.1, 10), st.floats(-3, 3))
def test_break_point_inverts_a_monotone_transform(rate, threshold):
    actual = create_factor(f"I(log({rate} * time) > {threshold})").break_points
    assert actual == pytest.approx((math.exp(threshold) / rate,), rel=1e-10)


@pytest.mark.parametrize(
    "text", ["I(time > start)", "cut(age + time, c(0, 18, Inf))", "I(sin(6 * time) > 0)"]
)
def test_jump_at_unlisted_times_is_refused(text):
    with pytest.raises(InputError, match="jumps at times that differ between patients"):
        _ = create_factor(text).break_points


def test_patient_specific_kink_is_refused_only_if_differentiated():
    factor = create_factor("pmax(time - start, 0)")
    assert factor.break_points == ()
    with pytest.raises(InputError, match="The slope of"):
        factor.check_break_points(is_differentiated=True)

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

from simstudy import InputError
from simstudy.formula.design import Design
from simstudy.formula.parser import get_formula_variables, parse_response, split_offset

RNG = np.random.default_rng(0)
DATA = {
    "time": RNG.uniform(0, 5, 40),
    "age": RNG.normal(size=40),
    "sex": RNG.choice(np.array(["f", "m"], dtype=object), 40),
    "site": RNG.choice(np.array(["a", "b", "c"], dtype=object), 40),
}


def evaluate_formula(formula, data=DATA):
    return Design.from_data(formula, DATA).build_matrix(data, len(data["time"]))


@given(st.lists(st.floats(-5, 5), min_size=4, max_size=4))
def test_natural_spline_matches_scipy_and_extrapolates_linearly(heights):
    knots, formula = np.array([0.0, 1.0, 3.0, 5.0]), "ns(time, knots=[1, 3], bounds=[0, 5])"
    coefficients = np.linalg.solve(evaluate_formula(formula, {"time": knots}), heights)
    expected, times = CubicSpline(knots, heights, bc_type="natural"), np.linspace(0, 8, 17)
    clipped = times.clip(max=5)
    curve = evaluate_formula(formula, {"time": times}) @ coefficients
    np.testing.assert_allclose(
        curve, expected(clipped) + (times - clipped) * expected(5, 1), atol=1e-9
    )


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("open('written', 'w')", "not allowed"),
        ("I(age.sum())", "not allowed"),
        ("{[x for x in age]}", "cannot be read"),
        ("time + time^2", r"write I\(time\^2\)"),
        ("time**2", r"write I\(time\^2\)"),
        ("time + time:time", r"write I\(time\^2\)"),
        ("time*time", r"write I\(time\^2\)"),
        ("sex*exp(age)^3", r"write I\(exp\(age\)\^3\)"),
        ("(time + age)^0.5", "write I"),
        ("time/12", r"inside I\(\)"),
        ("1/time", r"inside I\(\)"),
        ("(age - 18)", r"inside I\(\)"),
        ("time - age", "To subtract"),
        ("time + age > 18", r"I\(age > 18\)"),
        (".", "with the covariates"),
        ("I(0 < age < 1)", "Join them with &"),
        ("I(age > 0 and time > 1)", "Write &"),
        ("I(sex = 'f')", "write =="),
        ("I(site >= 'b')", "%in%"),
        ("I(scale(age)^2)", "outermost"),
        ("I(age - mean(age))", "scale"),
        ("strata(site)", "strata='site'"),
        ("rms::rcs(time, 3)", "without its package"),
        ("cut(age, 3)", "needs distinct breaks"),
        ("cut(age, c(0, 9))", "outside the intervals"),
        ("cut(site, c(0, 9))", "mixes text"),
        ("relevel(factor(site), ref = 2)", "in quotes"),
        ("factor(site, levels = c('a', 'b'))", "must also list: c"),
        ("poly(time, 1.5)", "an integer"),
        ("poly(I(age > 0), 2)", "2 distinct"),
        ("scale(0 * age)", "varies"),
        ("ns(time, df = age)", "written out"),
        ("ns(time, 3, intercept = TRUE)", "df, knots, bounds"),
        ("age at entry", "backquotes"),
        ("time + (1 | id)", "random='time'"),
        ("time + offset(age)", "only in the marker formula"),
        ("I(2 * offset(age))", "outermost"),
        ("tmie", "Did you mean 'time'"),
        ("time +* age", "cannot be read"),
        ("log(age)", "undefined"),
        ("I(log(age) > 0)", "undefined"),
        ("I(!(sqrt(age) == 1) | time < 0)", "undefined"),
        ("ifelse(log(age) <= 0, 1, 2)", "undefined"),
        ("log(sex)", "mixes text"),
        ("ns(time)", "needs either df"),
        ("*".join(f"x{index}" for index in range(40)), "too many terms"),
        ("age + " * 1000, "limit"),
    ],
)
def test_invalid_formula_is_refused_without_execution(formula, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        evaluate_formula(formula)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "formula",
    [
        "I(age > 0 & log(age) > 0)",
        "I(!(age < 0 | log(age) < 0))",
        "ifelse(age > 0, log(age) > 0, 0)",
    ],
)
def test_guarded_undefined_condition_is_accepted(formula):
    np.testing.assert_array_equal(evaluate_formula(formula)[:, 1], DATA["age"] > 1)


@pytest.mark.parametrize(
    ("terms", "expected_terms"),
    [
        ("time*sex + offset(exp(age)) + site", "time*sex + site"),
        ("offset(exp(age))", "1"),
        ("offset(exp(age)) - 1 + time", "0 + time"),
        ("offset(exp(age) - time) + (time + sex)^2 + offset(time)", "time*sex"),
    ],
)
def test_split_offset_returns_other_terms_and_sum_of_offsets(terms, expected_terms):
    remaining, offset = split_offset(terms)
    np.testing.assert_array_equal(evaluate_formula(remaining), evaluate_formula(expected_terms))
    np.testing.assert_allclose(parse_response(offset).evaluate(DATA), np.exp(DATA["age"]))
    assert "age" in get_formula_variables(f"count ~ {terms}")
    assert split_offset(expected_terms) == (expected_terms, "")


@pytest.mark.parametrize("terms", ["time*offset(age)", "(time + offset(age)):sex"])
def test_offset_in_interaction_is_refused(terms):
    with pytest.raises(InputError, match="term of its own"):
        split_offset(terms)


def test_unseen_level_is_refused():
    with pytest.raises(InputError, match="has not seen: z"):
        evaluate_formula("site", {"time": np.zeros(1), "site": np.array(["z"], dtype=object)})


TOKENS = ["time", "age", "site", "0", "1", "2", "'a'", "TRUE", ".", ",", ")", ")", "(", "[", "]"]
TOKENS += [f"{name}(" for name in ("I", "c", "C", "ns", "cut", "poly", "scale", "ifelse", "pmax")]
TOKENS += ["+", "-", "*", "/", ":", "^", "%in%", ">", "==", "&", "!", "knots=", "levels="]


@given(st.lists(st.sampled_from(TOKENS), max_size=8).map(" ".join))
def test_any_text_gives_a_matrix_or_input_error(formula):
    try:
        actual = evaluate_formula(formula)
    except InputError as error:
        assert not re.search(r"Call\(|Constant\(|Name\(", str(error))
    else:
        assert np.isfinite(actual).all()

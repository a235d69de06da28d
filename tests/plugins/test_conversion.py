import math
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simstudy.core.errors import FitError
from simstudy.core.fit import Fit
from simstudy.core.inference import compute_wald_interval
from simstudy.plugins.conversion import convert_to_fit

NAMES = ["a", "b"]
TABLE = {"estimate": [1.0, 2.0], "se": [0.5, 0.25]}
Pair = namedtuple("Pair", "se estimate")


@pytest.mark.parametrize(
    "result",
    [
        {"a": (1, 0.5), "b": [2, 0.25]},
        {"a": np.array([1, 0.5]), "b": (np.array([2.0]), np.float32(0.25))},
        {"a": {"estimate": 1, "se": 0.5, "p": 0.1}, "b": pd.Series({"coef": 2, "se(coef)": 0.25})},
        {"a": compute_wald_interval(1, 0.5), "b": Pair(0.25, 2), "converged": True},
        {"parameter": NAMES, **TABLE},
        {"estimate": {"a": 1, "b": 2}, "se": pd.Series({"b": 0.25, "a": 0.5})},
        (pd.Series([1, 2], NAMES), pd.Series([0.5, 0.25], NAMES)),
        [("a", 1, 0.5), ("b", 2, 0.25)],
        [{"parameter": "a", "estimate": 1, "se": 0.5}, {"term": "b", "est": 2, "std.error": 0.25}],
        pd.DataFrame(TABLE, NAMES),
        pd.DataFrame({"Parameter": NAMES, "Estimate": [1, 2], "Std. Error": [0.5, 0.25]}),
        pd.DataFrame({**TABLE, "value": [9, 9], "converged": ["TRUE", "TRUE"]}, NAMES),
        SimpleNamespace(summary=pd.DataFrame({"coef": [1, 2], "se(coef)": [0.5, 0.25]}, NAMES)),
        Fit.from_covariance(NAMES, np.array([1.0, 2.0]), np.diag([0.25, 0.0625])),
    ],
)
def test_convert_to_fit_accepts_equivalent_result_types(result):
    fit = convert_to_fit(result, "mine")
    assert (fit.parameters, fit.converged, fit.estimator) == (("a", "b"), True, "mine")
    expected = [[1, 0.5, 0.020018, 1.979982], [2, 0.25, 1.510009, 2.489991]]
    np.testing.assert_allclose(fit.summary, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (1, [1, math.nan, math.nan, math.nan]),
        ((1, None), [1, math.nan, math.nan, math.nan]),
        ((1, 0, 3), [1, math.nan, 0, 3]),
        ((1, (0, 3)), [1, math.nan, 0, 3]),
        ((1, 0.5, 0, 3), [1, 0.5, 0, 3]),
        ((1, 0.5, np.array([0, math.inf])), [1, 0.5, 0, math.inf]),
        ({"estimate": 1, "ci": (0, 3)}, [1, math.nan, 0, 3]),
        ({"coef": 1, "coef lower 95%": 0, "coef upper 95%": 3}, [1, math.nan, 0, 3]),
    ],
)
def test_convert_to_fit_preserves_given_intervals(cell, expected):
    np.testing.assert_array_equal(convert_to_fit({"a": cell}, "").summary.loc["a"], expected)


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ({"a": (1, 1), "converged": False}, "not converged"),
        ({"a": (1, 1), "converged": np.False_, "reason": "flat"}, "flat"),
        (pd.DataFrame({**TABLE, "converged": [1, 0]}, NAMES), "not converged"),
        ({"a": math.nan}, "no finite estimate"),
        ({"a": 1, "b": (math.inf, 1)}, "no finite estimate"),
    ],
)
def test_failure_is_never_called_converged(result, reason):
    fit = convert_to_fit(result, "")
    assert (fit.converged, fit.reason) == (False, reason)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned nothing"),
        ((1.0, 0.5), "no parameter names"),
        (1.0, "no parameter names"),
        ({}, "no estimates"),
        ({"estimate": 1.0, "se": 0.5}, "no parameter name"),
        (pd.DataFrame(TABLE), "names must be text"),
        (pd.DataFrame({"beta": [1]}), "no 'estimate' column, only: beta"),
        (pd.DataFrame(TABLE, ["a", "a"]), "given twice"),
        ({"a": (-1, 0.5, 0.04)}, "Three values mean"),
        ({"a": (1, 1, 3, 0)}, "lower limit above"),
        ({"a": {"estimate": 1, "lower": 0}}, "only one of its two limits"),
        ({"a": (1, 2, 3, 4, 5)}, "has 5 values"),
        ({"a": ("big", 1)}, "one real number"),
        ({"a": 1, "converged": "perhaps"}, "true or false"),
        ({"parameter": NAMES, "estimate": [1]}, "one value for each"),
    ],
)
def test_convert_to_fit_reports_invalid_result(result, message):
    with pytest.raises(FitError, match=message):
        convert_to_fit(result, "")


KEYS = st.sampled_from(["a", "parameter", "estimate", "se", "ci", "converged", "reason", 1])
ANYTHING = st.recursive(
    st.none() | st.floats() | st.sampled_from(NAMES),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(ANYTHING, min_size=10, max_size=10))
def test_convert_to_fit_returns_fit_or_raises_fit_error(results):
    for result in results:
        try:
            fit = convert_to_fit(result, "")
        except FitError as error:
            assert error.reason == "invalid result"
        else:
            assert fit.summary.shape == (len(set(fit.parameters)), 4)


@pytest.mark.parametrize("se", [math.inf, -math.inf, 0.0, -0.5])
def test_invalid_se_gives_no_se_and_no_interval(se):
    numbers = 1.0, se, 1 - 1.96 * se, 1 + 1.96 * se
    fit = Fit(("a",), *(np.array([number]) for number in numbers))
    for result in ({"a": numbers[:2]}, {"a": numbers}, fit):
        actual = convert_to_fit(result, "")
        assert actual.converged
        np.testing.assert_array_equal(actual.summary.loc["a"], [1, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(
        convert_to_fit({"a": (1, se, 0, 3)}, "").summary.loc["a"], [1, np.nan, 0, 3]
    )


def test_df_gives_t_interval():
    fit = convert_to_fit({"a": {"estimate": 0, "se": 1, "df": 4}, "b": (0, 1)}, "")
    np.testing.assert_allclose(fit.upper, [2.776445, 1.959964], atol=1e-6)

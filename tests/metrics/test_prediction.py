import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simstudy.metrics.prediction import compute_concordance, estimate_uncensored_probability


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 2)), min_size=1, max_size=30))
def test_concordance_matches_pair_count_with_ties(rows):
    outcomes = [(np.sign(a - b) + 1) / 2 for a, i in rows for b, j in rows if i > j]
    score, grade = np.array(rows).T
    expected = np.mean(outcomes or np.nan)
    assert compute_concordance(score * 1.0, grade) == pytest.approx(expected, nan_ok=True)


@settings(max_examples=25, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1, max_size=20))
def test_uncensored_probability_matches_product_limit_definition(rows):
    time, has_event = map(np.array, zip(*rows, strict=True))

    def compute_hazard(t):
        censored_count = np.sum((time == t) & ~has_event)
        return censored_count / (censored_count + np.sum(time > t))

    expected = [np.prod([1 - compute_hazard(s) for s in range(t)]) for t in time]
    assert estimate_uncensored_probability(time * 1.0, has_event) == pytest.approx(expected)

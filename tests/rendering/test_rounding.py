import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simstudy.rendering.rounding import format_cell, format_with_mcse


@given(st.floats(-1e12, 1e12), st.floats(1e-14, 1e12))
def test_mcse_formatting_error_is_small_relative_to_mcse(value, mcse):
    actual_value, error = (
        float(x.strip("()").replace(",", "")) for x in format_with_mcse(value, mcse).split()
    )
    assert error == pytest.approx(mcse, rel=0.2)
    assert actual_value == pytest.approx(value, abs=mcse / 5, rel=5e-3)


def test_format_cell_formats_each_type():
    cells = [None, np.nan, True, 12345, 0.123456, -0.0, "text"]
    dash = "\N{EN DASH}"
    assert [*map(format_cell, cells)] == [dash, dash, "yes", "12,345", "0.1235", "0", "text"]

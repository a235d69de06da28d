import numpy as np
import pytest

from simstudy.core.step_function import StepFunction


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("max_row_count", [1, 2, 3, 4, 5, 17])
def test_evaluate_matches_search_by_patient(side, max_row_count):
    rng = np.random.default_rng(max_row_count)
    row_counts = np.append(rng.integers(1, max_row_count + 1, 20), max_row_count)
    times = [np.sort(rng.choice(20, count, replace=False)).astype(float) for count in row_counts]
    patient_index = np.repeat(np.arange(len(times)), row_counts)
    values = np.arange(len(patient_index))
    path = StepFunction(patient_index, np.concatenate(times), values, side == "left")
    grid = np.array([-np.inf, *np.arange(-1, 21, 1 / 32), np.inf])
    expected = [
        values[patient_index == index][np.maximum(np.searchsorted(time, grid, side) - 1, 0)]
        for index, time in enumerate(times)
    ]
    assert np.array_equal(path.evaluate(np.arange(len(times))[:, None], grid), expected)

"""Evaluation of user-defined performance measures."""

import reprlib
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import InputError

CustomMeasure = Callable[[pd.DataFrame], tuple[float, float] | ArrayLike]
"""Receives one cell's successful replicates, with `INPUT_COLUMNS`. Returns a scalar, a tuple of a
value and its Monte Carlo SE, or a value for each replicate."""

INPUT_COLUMNS = pd.Index(["replicate", "truth", "estimate", "se", "lower", "upper"])
_RESAMPLE_COUNT = 200
"""Gives the bootstrap SE a relative error of about 5%."""


def evaluate_custom_measure(
    name: str, measure: CustomMeasure, rows: FloatArray
) -> tuple[float, float, int]:
    """Return the value, its Monte Carlo SE and its sample size. A scalar gets a bootstrap SE."""
    try:
        result = measure(pd.DataFrame(rows, columns=INPUT_COLUMNS, copy=True))
        values = np.asarray(result, dtype=float)
        if isinstance(result, tuple):
            value, mcse = map(float, result)
            return value, mcse, len(rows)
        if result is None or values.shape not in ((), (len(rows),)):
            raise TypeError(f"for {len(rows)} rows it returned {reprlib.repr(result)}")
        if values.ndim:
            series = pd.Series(values).dropna()
            return series.mean(), np.sqrt(series.var() / np.float64(len(series))), len(series)
        if np.isnan(values) or len(rows) < 2:
            return float(values), np.nan, len(rows)
        rng = np.random.default_rng(0)
        resamples = (rng.choice(rows, len(rows)) for _ in range(_RESAMPLE_COUNT))
        results = [measure(pd.DataFrame(r, columns=INPUT_COLUMNS, copy=False)) for r in resamples]
        return float(values), float(np.array(results, dtype=float).std(ddof=1)), len(rows)
    except Exception as error:
        raise InputError(
            f"The measure '{name}' failed: {type(error).__name__}: {error}. It receives a table "
            f"of {', '.join(INPUT_COLUMNS)}, and must return a number, (value, mcse), or a number "
            "for each row."
        ) from error

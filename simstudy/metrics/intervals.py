"""The SE and 95% limits that are scored for an estimate."""

import numpy as np
lazy from scipy.special import stdtrit

from simstudy.core.arrays import FloatArray
from simstudy.core.inference import Z_95


def complete_intervals(
    estimate: FloatArray,
    se: FloatArray,
    lower: FloatArray,
    upper: FloatArray,
    df: FloatArray | None = None,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Discard invalid SEs, and give Wald limits to the estimates that have none.

    An SE that is infinite, zero or negative becomes NaN. So do limits that were evidently
    computed from it: those that are equal, reversed or both infinite.

    Parameters
    ----------
    estimate, se, lower, upper
        Arrays of one shape, with NaN for a missing value.
    df
        Degrees of freedom for t limits. Where `df` is NaN or None, the limits are normal.

    Returns
    -------
    se, lower, upper
    """
    uses_wald = np.isnan(lower) & np.isnan(upper)
    if (is_invalid := (se <= 0) | np.isinf(se)).any():
        se = np.where(is_invalid, np.nan, se)
        uses_wald |= is_invalid & ((lower >= upper) | (np.isinf(lower) & np.isinf(upper)))
    half_width = Z_95 * se
    if df is not None and not np.isnan(df).all():
        half_width = np.where(np.isnan(df), half_width, stdtrit(df, 0.975) * se)
    return (
        se,
        np.where(uses_wald, estimate - half_width, lower),
        np.where(uses_wald, estimate + half_width, upper),
    )

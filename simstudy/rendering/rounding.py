"""Number formatting for terminal, HTML, Markdown and LaTeX tables."""

import math
from numbers import Integral, Real

import pandas as pd

EMPTY_CELL = "\N{EN DASH}"


def format_cell(value: object, digits: int = 4) -> str:
    """Format any value: integers in full, and other numbers to `digits` significant digits."""
    if isinstance(value, str):
        return value
    if value is None or value is pd.NA or value != value:
        return EMPTY_CELL
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if isinstance(value, Real):
        number = float(value) + 0.0
        return f"{number:,.0f}" if 10**digits <= abs(number) < 1e9 else f"{number:.{digits}g}"
    return str(value)


def choose_decimal_count(mcse: float) -> int:
    """Return the decimals that show two digits of `mcse`, or one if its first digit is 3-9."""
    return max(0, -math.floor(math.log10(mcse / 3)))


def format_with_mcse(value: float, mcse: float, decimals: int | None = None) -> str:
    """Format as ``0.0123 (0.0011)``, by default with the decimals that `mcse` supports."""
    if not math.isfinite(value) or not math.isfinite(mcse):
        return format_cell(value, 3)
    if decimals is None:
        decimals = choose_decimal_count(mcse) if mcse > 0 else None
    if decimals is None or decimals > 9 or max(abs(value), mcse) >= 1e7:
        return f"{format_cell(value, 3)} ({format_cell(mcse, 2)})"
    return f"{value:z.{decimals}f} ({mcse:.{decimals}f})"


def flag_text_columns(frame: pd.DataFrame, label_count: int | None = None) -> list[bool]:
    """Return whether each column is text: the first `label_count`, or else the non-numeric."""
    if label_count is None:
        return [not pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes]
    return [index < label_count for index in range(frame.shape[1])]

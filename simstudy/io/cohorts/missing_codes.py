"""Missing-value codes: masking the declared ones, and detecting undeclared ones.

An undeclared code is a conventional value, such as 999 or -9, that lies beyond all other values
of its column and is separated from them by a gap. Neither property suffices alone: skewed markers
have isolated extremes, and 99 is an ordinary FEV1.
"""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import pandas as pd

from simstudy.core.arrays import BoolArray, FloatArray
from simstudy.io.cells import factorize_labels
from simstudy.io.cohorts.columns import fold_text

type ValueKind = Literal["number", "count", "time", "date"]

# A strong code is seldom a real value. A weak code often is, and needs a wider gap.
_STRONG_CODE = re.compile(r"-?(99+[789]|888+|777+|9+\.9+)|-(99|98|97|88|77)")
_WEAK_CODE = re.compile(r"-?[789]|99|98|97|88|77|-1")
_ROUND_NUMBER = re.compile(r"-?([1-9]00+|([1-9])\2\2+|99+0+)")
_LOG_CODES = {round(math.log(code), 4) for code in (99, 999, 9999, 99999)}
_CODE_DATES = np.array(["1800-01-01", "1899-12-30", "1899-12-31", "1900-01-01"], "datetime64[D]")
_FIRST_FUTURE_CODE_DATE = np.datetime64("2099-01-01")
_LOW_CODES = (0, 9, 99, 999)
_MAX_CODES_PER_TAIL = 4
_MIN_SAMPLE_SIZE = 10
"""With fewer values, the range of a column says little about its tails."""
_RARE_PROPORTION = 0.1


def find_declared_codes(column: pd.Series[Any], codes: Sequence[str]) -> BoolArray:
    """Return a mask of the cells that equal one of `codes`, as a number, a date or text."""
    if column.dtype.kind == "M":
        dates = pd.to_datetime(pd.Series(codes), format="ISO8601", errors="coerce").dropna()
        return np.asarray(column.dt.tz_localize(None).dt.normalize().isin(dates))
    numeric_codes = pd.to_numeric(pd.Series(codes), errors="coerce").dropna().to_numpy(float)
    if column.dtype.kind in "fiu":
        values = column.to_numpy(float, na_value=np.nan)
        # 999.9 in single precision is 999.900024.
        return np.isin(values, [*numeric_codes, *numeric_codes.astype(np.float32)])
    indices, distinct = factorize_labels(column)
    labels = pd.Series(map(fold_text, distinct[:-1]))
    is_code = labels.isin([fold_text(code) for code in codes])
    is_code |= pd.to_numeric(labels, errors="coerce").isin(numeric_codes)
    return np.asarray(np.append(is_code, False)[indices], bool)


def can_have_codes(minimum: float, maximum: float, kind: ValueKind) -> bool:
    """Return False if `detect_missing_codes` finds nothing in any values with these extremes."""
    if kind == "date" or (kind != "time" and maximum > 10 and minimum in _LOW_CODES):
        return True
    return _is_candidate(minimum, -1) or _is_candidate(maximum, 1)


def detect_missing_codes(values: FloatArray, kind: ValueKind = "number") -> list[float]:
    """Return the probable missing-value codes among `values`, in which NaN is an empty cell.

    The kind "time" exempts the small numbers at which visits are commonly scheduled, and the
    kind "count" the long tail of a count. The kind "date" is days since 1970.
    """
    if kind == "date":
        return _detect_missing_dates(values)
    if not len(values):
        return []
    minimum, maximum = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    if kind != "time" and maximum > 10 and _is_low_code(minimum, maximum, values):
        return [minimum]
    if not (_is_candidate(minimum, -1) or _is_candidate(maximum, 1)):
        return []
    values = np.sort(values[np.isfinite(values)])
    distinct, counts = np.unique(values, return_counts=True)
    low_count = _count_candidates(distinct, -1)
    high_count = _count_candidates(distinct[::-1], 1)
    start, stop = low_count, len(distinct) - high_count
    if stop - start == 1 and start > 0:  # -1 is a level of a column that is coded -1 and 1
        start -= 1
    offsets = np.append(0, np.cumsum(counts))

    def is_isolated(index: int) -> bool:
        others = values[offsets[start] : offsets[stop]]
        return _is_isolated(distinct[index], counts[index], others, kind)

    # Candidates that are not isolated join the other values, from the innermost outwards.
    while stop < len(distinct) and not is_isolated(stop):
        stop += 1
    while start > 0 and not is_isolated(start - 1):
        start -= 1
    return [*distinct[:start].tolist(), *distinct[stop:].tolist()]


def _detect_missing_dates(days: FloatArray) -> list[float]:
    """Return the placeholder dates, such as 9999-12-31, among `days` since 1970."""
    is_code = np.isin(days, _CODE_DATES.astype(float))
    is_code |= days >= _FIRST_FUTURE_CODE_DATE.astype(float)
    codes, others = np.unique(days[is_code]), days[~is_code & ~np.isnan(days)]
    if not len(codes) or not len(others):
        return []
    gaps = np.maximum(others.min() - codes, codes - others.max())
    return list(codes[gaps > 10 * 365.25].tolist())


def format_code(value: float, kind: ValueKind = "number") -> str:
    """Return a code as it is typed, without the rounding error of single precision."""
    if kind == "date":
        return str(np.datetime64(int(value), "D"))
    return f"{value:.0f}" if float(value).is_integer() else f"{value:.7g}"


def _is_low_code(minimum: float, maximum: float, values: FloatArray) -> bool:
    """Return whether a non-negative `minimum` is a code, as 0 is among heights."""
    if minimum not in _LOW_CODES or minimum == maximum:
        return False
    others = values[values > minimum]
    return bool(
        len(others) > (1 - _RARE_PROPORTION) * np.count_nonzero(values >= minimum)
        and others.min() - minimum > 2 * (maximum - others.min())
        and len(np.unique(others)) >= _MIN_SAMPLE_SIZE
    )


def _is_log_code(value: float) -> bool:
    return 4 < value < 12 and round(float(value), 4) in _LOG_CODES


def _is_candidate(value: float, sign: int) -> bool:
    """Return whether `value` is a conventional code of the lower (-1) or upper (1) tail."""
    if not (3 < value < math.inf if sign > 0 else -math.inf < value <= -1):
        return False
    if not (value.is_integer() or int(abs(value)) % 10 == 9):  # most extremes: skip the patterns
        return _is_log_code(value)
    return _is_conventional(value)


@lru_cache(maxsize=256)
def _is_conventional(value: float) -> bool:
    text = format_code(value)
    patterns = (_STRONG_CODE, _WEAK_CODE, _ROUND_NUMBER)
    return any(pattern.fullmatch(text) for pattern in patterns) or _is_log_code(value)


def _count_candidates(extremes_first: FloatArray, sign: int) -> int:
    is_candidate = [_is_candidate(value, sign) for value in extremes_first[:_MAX_CODES_PER_TAIL]]
    return [*is_candidate, False].index(False)


def _is_isolated(code: float, code_count: int, others: FloatArray, kind: ValueKind) -> bool:
    """Return whether the gap between `code` and the sorted `others` is too wide for real data."""
    if len(others) < 2 or others[0] == others[-1]:
        return False  # a two-valued column, such as a dose of 0 or 100
    text, value_range = format_code(code), others[-1] - others[0]
    edge, decile = others[:: -1 if code > 0 else 1][[0, len(others) // 10]]
    gap = abs(code - edge)
    is_strong = bool(_STRONG_CODE.fullmatch(text)) or _is_log_code(code)
    if len(others) < _MIN_SAMPLE_SIZE:
        return is_strong and bool(gap > 5 * max(value_range, abs(edge)))

    is_rare = code_count < _RARE_PROPORTION * (len(others) + code_count)
    is_repeated = code_count >= 3
    is_continuous = np.mean(others != others.round()) > 0.5
    # A small sample understates the range, and so overstates how unusual a single value is.
    relative_gap = gap / value_range / (1 if is_repeated else 1 + 30 / len(others))
    if not is_strong and not _WEAK_CODE.fullmatch(text):  # merely round, such as 1000
        return bool(is_rare and relative_gap > 5)
    if kind == "count" and code > 0:
        # An overdispersed count has isolated values, but they seldom repeat or lie this far out.
        return bool(relative_gap > (1 if is_repeated else 2 if is_strong else 8))
    is_time = kind == "time"
    if is_time and not (is_strong or is_rare):  # a scheduled visit, or the end of the study
        return False
    if is_time and abs(code) < 99:  # a screening visit on day -1 is close to the other visits
        return bool(code in (-1, -9) and relative_gap > (0.05 if is_continuous else 1))
    if code < 0 <= edge and (is_strong or _is_negative_code(code, is_rare, is_repeated, others)):
        return True
    if is_strong or (is_continuous and abs(code) in (9, 99)):
        return bool(relative_gap > max(abs(edge - decile) / value_range, 0.4))
    if abs(code) < 10 and not is_continuous:
        # The frequencies of a count decay towards its maximum; those of a scale's levels do not.
        is_scale = np.count_nonzero(others == edge) >= max(5, _RARE_PROPORTION * len(others))
        return bool(gap > value_range and (is_repeated or is_scale or value_range == 1))
    if code == 99:
        return bool(relative_gap > (0.3 if is_repeated else 1))
    return bool(relative_gap > (1 if is_repeated else 2))


def _is_negative_code(code: float, is_rare: bool, is_repeated: bool, others: FloatArray) -> bool:
    """Return whether -1, -7, -8 or -9 is a code beside the sorted, non-negative `others`."""
    minimum, gap = others[0], others[0] - code
    if gap == 1 and (others == others.round()).all():
        # -1 continues the tail of a change score, and is a common level of -1, 0, 1.
        is_floor = np.count_nonzero(others == 0) >= max(5, 0.25 * len(others))
        return bool(is_rare and (is_floor or others[-1] == 1))
    has_two_decimals = np.mean(np.abs(10 * others - np.round(10 * others)) > 1e-6) > 0.5
    return bool(
        is_repeated
        or has_two_decimals
        or (minimum > 5 and code in (-1, -9))
        or gap > 2 * (others[max(len(others) // 10, 5)] - minimum)
    )

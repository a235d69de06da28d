"""Reading the formats that store column types: Parquet, Stata, SAS and R's rds."""

import warnings
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import rdata
lazy from pyarrow import parquet

from simstudy.core import limits
from simstudy.core.errors import InputError
from simstudy.io.files import read_content
lazy from simstudy.io.sas import SasReader

_SECONDS_PER_R_UNIT = {"secs": 1, "mins": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}


def read_typed_file(path: Path, encoding: str | None) -> pd.DataFrame:
    """Read a file whose suffix is in `TYPED_FORMATS`. A named index becomes a column."""
    format_name, read_format = TYPED_FORMATS[path.suffix.lower()]
    try:
        with np.errstate(over="ignore"):  # a malformed Stata header overflows before it fails
            frame = read_format(path, encoding)
    except InputError, ImportError, MemoryError:
        raise
    except Exception as error:  # these parsers have no exception type for a malformed file
        raise InputError(
            f"'{path}' cannot be read as {format_name} ({error}). Save it again, or as CSV."
        ) from None
    _check_row_count(len(frame), path)
    is_named = any(name and name not in frame for name in frame.index.names)
    return frame.reset_index(drop=not is_named).rename(columns=str)


def _check_row_count(row_count: int, path: Path) -> None:
    limits.check_limit(limits.MAX_VISITS, row_count, f"rows in '{path}'", "Split the file.")


def _read_parquet(path: Path, encoding: str | None) -> pd.DataFrame:
    _check_row_count(parquet.read_metadata(path).num_rows, path)
    return pd.read_parquet(
        path, "pyarrow", partitioning=None, to_pandas_kwargs={"date_as_object": False}
    )


def _read_stata(path: Path, encoding: str | None) -> pd.DataFrame:
    frame = pd.read_stata(path, order_categoricals=False)
    # Labels on only some values, such as 999 for "unknown", do not make a measurement a category.
    measurements = [
        str(name)
        for name, column in frame.select_dtypes("category").items()
        if column.cat.categories.inferred_type != "string"
    ]
    if measurements:
        frame[measurements] = pd.read_stata(path, columns=measurements, convert_categoricals=False)
    return frame


def _read_sas(path: Path, encoding: str | None) -> pd.DataFrame:
    with SasReader(path, encoding=encoding or "infer") as reader:
        _check_row_count(reader.row_count, path)
        frame: pd.DataFrame = reader.read()
    return frame


def _read_rds(path: Path, encoding: str | None) -> pd.DataFrame:
    constructors: dict[Any, Any] = {
        **rdata.conversion.DEFAULT_CLASS_MAP,
        "Date": lambda days, _: pd.to_datetime(_fill_masked(days), unit="D").array,
        "POSIXct": _convert_r_datetimes,
        "difftime": _convert_r_durations,
        "integer64": _convert_r_integer64,
    }
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # subclasses, as tibbles
        frame = rdata.read_rds(
            BytesIO(read_content(path, limit_lines=False)),
            constructor_dict=constructors,
            default_encoding=encoding,
        )
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"'{path}' holds no data frame. In R, save one with saveRDS(table, file).")
    return frame


def _fill_masked(values: Any) -> Any:
    return np.ma.filled(values.astype(np.float64), np.nan)


def _convert_r_datetimes(seconds: Any, attributes: Mapping[str, Any]) -> Any:
    """As in R, a column without a time zone is in the machine's."""
    time_zone = str(attributes.get("tzone", [""])[0]) or "tzlocal()"
    return pd.to_datetime(_fill_masked(seconds), unit="s", utc=True).tz_convert(time_zone).array


def _convert_r_durations(values: Any, attributes: Mapping[str, Any]) -> Any:
    seconds = _fill_masked(values) * _SECONDS_PER_R_UNIT[attributes["units"][0]]
    return pd.to_timedelta(seconds, unit="s").array


def _convert_r_integer64(values: Any, attributes: Mapping[str, Any]) -> Any:
    """The bit64 package stores integers in the bits of doubles, and NA as the smallest."""
    integers = np.asarray(values, np.float64).view(np.int64)
    return pd.arrays.IntegerArray(integers, integers == np.iinfo(np.int64).min)


TYPED_FORMATS = {
    **dict.fromkeys((".parquet", ".pq"), ("Parquet", _read_parquet)),
    ".dta": ("Stata data", _read_stata),
    ".sas7bdat": ("SAS data", _read_sas),
    ".rds": ("R data", _read_rds),
}

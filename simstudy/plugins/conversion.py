"""Conversion of a plug-in's return value to a `Fit`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, is_dataclass, replace
from functools import lru_cache
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from simstudy.core.errors import FitError, format_list
from simstudy.core.fit import Fit
from simstudy.metrics.column_names import COLUMN_ALIASES, normalize_column_name
from simstudy.metrics.intervals import complete_intervals

INVALID_RESULT_REASON = "invalid result"
_EXAMPLE = '{"assoc.value": (estimate, se)}'
_COLUMNS = ("estimate", "se", "lower", "upper")
_ALIASES = {name: aliases.split() for name, aliases in COLUMN_ALIASES.items()}
_ALIASES["parameter"] += ["name", "covariate"]
_ALIASES["estimate"] += ["value", "params"]
_ALIASES["lower"] += ["lo"]
_ALIASES["upper"] += ["hi"]
_ALIASES["interval"] = ["interval", "ci", "confint"]
_COLUMNS_BY_LENGTH = {
    1: _COLUMNS[:1],
    2: _COLUMNS[:2],
    3: ("estimate", "lower", "upper"),
    4: _COLUMNS,
}
_EstimateRow = dict[str, Any]


def convert_to_fit(result: object, estimator: str) -> Fit:
    """Return `result` as a `Fit`, or raise `FitError` with `INVALID_RESULT_REASON`."""
    if isinstance(result, Fit):
        _check_names(result.parameters)
        numbers = [np.asarray(getattr(result, column), dtype=float) for column in _COLUMNS]
        if any(values.shape != (len(result.parameters),) for values in numbers):
            _reject_result(f"A Fit needs one of {format_list(_COLUMNS)} for each parameter.")
        se, lower, upper = complete_intervals(*numbers)
        fit = replace(result, se=se, lower=lower, upper=upper)
    else:
        fit = _build_fit(_parse_rows(result))
    _check_values(fit)
    if fit.converged and (np.isinf(fit.estimate).any() or np.isnan(fit.estimate).all()):
        fit = replace(fit, converged=False, reason="no finite estimate")
    return replace(fit, estimator=estimator)


def _reject_result(message: str) -> NoReturn:
    raise FitError(INVALID_RESULT_REASON, message)


@lru_cache(maxsize=1024)
def resolve_column_name(label: object) -> str | None:
    key = normalize_column_name(label)
    return next((name for name, aliases in _ALIASES.items() if key in aliases), None)


def _select_known_columns(cells: Mapping[Any, Any]) -> _EstimateRow:
    """Return the cells with recognised labels. A canonical label overrides its aliases."""
    row = {name: cell for label, cell in cells.items() if (name := resolve_column_name(label))}
    return row | {name: cells[name] for name in _ALIASES if name in cells}


def _parse_rows(result: Any) -> list[_EstimateRow]:
    if hasattr(result, "columns"):
        table = _select_known_columns({label: column.tolist() for label, column in result.items()})
        if "estimate" not in table:
            _reject_result(
                f"The table has no 'estimate' column, only: {format_list(result.columns)}."
            )
        return _transpose_columns({"parameter": result.index.tolist()} | table)
    if hasattr(result, "items"):
        cells = dict(result.items())
        if "estimate" in _select_known_columns(cells):
            return _transpose_columns(_select_known_columns(cells))
        shared = {name: cells.pop(name) for name in ("converged", "reason") if name in cells}
        return [
            {**shared, **_parse_row(name, cell), "parameter": name} for name, cell in cells.items()
        ]
    if isinstance(result, list | tuple) and result:
        if all(
            hasattr(item, "items") and "parameter" in _select_known_columns(dict(item))
            for item in result
        ):
            return [_select_known_columns(dict(item)) for item in result]
        if all(hasattr(item, "items") for item in result) and len(result) == 2:
            return _transpose_columns(dict(zip(_COLUMNS, result, strict=False)))
        if all(isinstance(i, list | tuple) and i and isinstance(i[0], str) for i in result):
            return [{**_parse_row(name, cells), "parameter": name} for name, *cells in result]
    if hasattr(getattr(result, "summary", None), "columns"):
        return _parse_rows(result.summary)
    if result is None:
        _reject_result(f"The estimator returned nothing. End it with: return {_EXAMPLE}")
    _reject_result(
        f"The estimator returned {type(result).__name__}, with no parameter names. Return "
        f"{_EXAMPLE}, or a table with the columns parameter, estimate and se."
    )


def _transpose_columns(columns: _EstimateRow) -> list[_EstimateRow]:
    keyed = {key: dict(cells.items()) for key, cells in columns.items() if hasattr(cells, "items")}
    names = list(keyed["estimate"]) if "estimate" in keyed else columns.get("parameter")
    if names is None:
        _reject_result(f"The estimate has no parameter name. Return {_EXAMPLE}.")
    if isinstance(names, str):
        return [columns]
    rows: list[_EstimateRow] = [{"parameter": name} for name in names]
    for column, cells in columns.items():
        if column in keyed:
            cells = [keyed[column].get(name) for name in names]
        elif column in ("converged", "reason", "df") and np.ndim(cells) == 0:
            cells = [cells] * len(rows)
        if not hasattr(cells, "__len__") or len(cells) != len(rows):
            _reject_result(f"'{column}' needs one value for each of the {len(rows)} parameters.")
        for row, cell in zip(rows, cells, strict=True):
            row[column] = cell
    return rows


def _parse_row(name: object, cell: Any) -> _EstimateRow:
    """Return one parameter's values from a number, a tuple or an object with named fields."""
    if is_dataclass(cell) and not isinstance(cell, type):
        cell = asdict(cell)
    if hasattr(cell, "_asdict") or hasattr(cell, "items"):
        cells = cell._asdict() if hasattr(cell, "_asdict") else dict(cell.items())
        if "estimate" not in (row := _select_known_columns(cells)):
            _reject_result(f"'{name}' has no 'estimate', only: {format_list(cells)}.")
        return row
    cells = cell.tolist() if isinstance(cell, np.ndarray) else cell
    if not isinstance(cells, list | tuple):
        return {"estimate": cells}
    if cells and isinstance(cells[-1], Sequence | np.ndarray) and len(cells[-1]) == 2:
        cells = [*cells[:-1], *cells[-1]]
    if len(cells) not in _COLUMNS_BY_LENGTH:
        _reject_result(
            f"'{name}' has {len(cells)} values. Give (estimate, se), (estimate, lower, upper) "
            "or (estimate, se, lower, upper)."
        )
    row = dict(zip(_COLUMNS_BY_LENGTH[len(cells)], cells, strict=True))
    if len(cells) == 3:
        estimate, lower, upper = (_parse_number(name, key, value) for key, value in row.items())
        if estimate < lower or estimate > upper:
            _reject_result(
                f"Three values mean (estimate, lower, upper), but those of '{name}' are "
                f"{estimate:g}, {lower:g} and {upper:g}. Name them in a dict to be explicit."
            )
    return row


def _parse_number(name: object, column: str, cell: Any) -> float:
    if isinstance(cell, Real):
        return float(cell)
    if cell is None or type(cell).__name__ == "NAType":
        return math.nan
    try:
        return float(np.asarray(cell).item())
    except TypeError, ValueError:
        _reject_result(f"The {column} of '{name}' must be one real number, not {cell!r:.60}.")


def _build_fit(rows: list[_EstimateRow]) -> Fit:
    for row in rows:
        if np.shape(row.get("interval", ())) == (2,):
            row["lower"], row["upper"] = row["interval"]
    keys = *_COLUMNS, "df"
    numbers = [[_parse_number(row["parameter"], key, row.get(key)) for row in rows] for key in keys]
    estimate, se, lower, upper, df = np.array(numbers)
    se, lower, upper = complete_intervals(estimate, se, lower, upper, df)
    failed = [row for row in rows if not _parse_boolean(row.get("converged", True))]
    reasons = [row["reason"] for row in failed if isinstance(row.get("reason"), str)]
    reason = next(filter(None, reasons), "not converged") if failed else ""
    _check_names(names := tuple(row["parameter"] for row in rows))
    return Fit(names, estimate, se, lower, upper, converged=not failed, reason=reason)


def _parse_boolean(flag: object) -> bool:
    text = str(flag).strip().lower()
    if text not in ("true", "false", "1", "0", "1.0", "0.0", "yes", "no"):
        _reject_result(f"'converged' must be true or false, not {flag!r}.")
    return text in ("true", "1", "1.0", "yes")


def _check_names(names: Sequence[object]) -> None:
    if not names:
        _reject_result(f"The estimator returned no estimates. Return {_EXAMPLE}.")
    if invalid := [repr(name) for name in names if not (isinstance(name, str) and name.strip())]:
        _reject_result(f"Parameter names must be text, not {format_list(invalid, 3)}.")


def _check_values(fit: Fit) -> None:
    names = fit.parameters
    checks: dict[str, Iterable[bool]] = {
        "is given twice": (name in names[:index] for index, name in enumerate(names)),
        "has a lower limit above its upper one": np.greater(fit.lower, fit.upper),
        "has only one of its two limits": np.isnan(fit.lower) != np.isnan(fit.upper),
    }
    for message, flags in checks.items():
        for name, is_invalid in zip(names, flags, strict=True):
            if is_invalid:
                _reject_result(f"'{name}' {message}.")

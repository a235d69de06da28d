"""The coding of one expression as numeric columns, with levels and knots fixed at fitting."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from simstudy.core import limits
from simstudy.core.arrays import Column, Columns, FloatArray
from simstudy.core.errors import InputError, format_list
from simstudy.formula.bases import (
    Recurrence,
    evaluate_polynomials,
    evaluate_splines,
    fit_recurrence,
)
from simstudy.formula.break_points import find_individual_break_points
from simstudy.formula.expression import Expression
from simstudy.formula.levels import format_level, get_level_order, sort_levels

_MAX_DEGREE = 10
_MAX_SPLINE_DF = 30


@dataclass(frozen=True)
class Factor:
    """An expression and the state that its coding derives from data. It holds no patient rows."""

    expression: Expression
    levels: tuple[str, ...] = ()
    """The levels of a category, the reference first."""
    knots: tuple[float, ...] = ()
    """The knots of a spline, including its bounds."""
    recurrence: Recurrence | None = None
    """The coefficients of poly() or scale()."""
    is_logical: bool = False
    """Whether it has a column for FALSE before the one for TRUE, which has its plain name."""

    def __hash__(self) -> int:
        return hash(self.expression.text)  # a key in every evaluation, so it must be cheap

    @classmethod
    def from_data(cls, expression: Expression, columns: Columns) -> Self:
        """Derive the coding from `columns`, which are not read if the formula fixes it."""
        match expression.coding:
            case "ns" | "bs":
                return cls(expression, knots=_compute_knots(expression, columns))
            case "poly":
                return cls(expression, recurrence=_fit_polynomial(expression, columns))
            case "scale":
                return cls(expression, recurrence=_fit_scale(expression, columns))
            case "offset":
                raise InputError(
                    f"'{expression.text}' is allowed only in the marker formula of a count. For a "
                    "continuous marker, subtract it, as in I(fev1 - predicted) ~ time."
                )
        if expression.is_column and expression.text == "time":
            return cls(expression)
        values = np.asarray(expression.evaluate(columns))
        if expression.coding == "C" or values.dtype.kind in "OUS":
            return cls(expression, levels=_find_levels(expression, values))
        return cls(expression, is_logical=expression.is_logical(columns))

    @property
    def is_categorical(self) -> bool:
        """Whether its columns are indicators, the first of which a contrast leaves out."""
        return bool(self.levels) or self.is_logical

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each column."""
        text, coding = self.expression.label, self.expression.coding
        if self.is_logical:
            return f"{text}[FALSE]", text
        column_count = len(self.knots) + (1 if coding == "bs" else -1)
        if coding == "poly":
            column_count = _read_degree(self.expression)
        labels = self.levels or range(1, column_count + 1)
        return tuple(f"{text}[{label}]" for label in labels) or (text,)

    @property
    def break_points(self) -> tuple[float, ...]:
        """The sorted times at which it jumps or has a kink, without the knots of a spline.

        Raises
        ------
        InputError
            If it jumps at times that cannot be listed. See `check_break_points`.
        """
        self.check_break_points()
        return self.expression.break_points.times

    def find_individual_break_points(
        self, covariates: Columns, is_differentiated: bool
    ) -> list[FloatArray]:
        """Return each break point that depends on fixed `covariates`, as a time for each patient.

        Raises
        ------
        InputError
            If the factor, or with `is_differentiated` its derivative, jumps at other times.
        """
        break_points = self.expression.break_points
        if not (break_points.has_unlisted_jumps or break_points.has_unlisted_kinks):
            return []
        times, unsolved = find_individual_break_points(self.expression.node, covariates)
        if "jump" in unsolved or (unsolved and (is_differentiated or self.levels)):
            raise InputError(
                f"The times at which '{self.expression.text}'{' or its slope' * is_differentiated} "
                "jumps cannot be listed, so a hazard that depends on it cannot be integrated. "
                "Compare `time` with a number or a fixed covariate, as in I(time > start), or give "
                "the term as a column of `time_varying`."
            )
        return times

    def check_break_points(self, is_differentiated: bool = False) -> None:
        """Refuse a jump that no fixed quadrature rule in time can integrate.

        Parameters
        ----------
        is_differentiated
            Whether the integrand holds the factor's derivative, in which a kink is a jump.

        Raises
        ------
        InputError
            If the time of a jump depends on a covariate, or recurs without end.
        """
        break_points = self.expression.break_points
        is_step = break_points.has_unlisted_jumps or (
            break_points.has_unlisted_kinks and bool(self.levels)
        )
        if is_step or (break_points.has_unlisted_kinks and is_differentiated):
            subject = "'{}'" if is_step else "The slope of '{}'"
            raise InputError(
                f"{subject.format(self.expression.text)} jumps at times that differ between "
                "patients or recur without end, so a hazard that depends on it cannot be "
                "integrated. Use a fixed time, as in I(time > 2); a continuous term with the value "
                "association, as in pmax(time - start, 0); or the estimator 'mixed'."
            )

    def encode_columns(self, data: Columns) -> list[Column]:
        """Return one array for each of `names`."""
        if self.levels:
            return self._create_indicators(np.asarray(self.expression.evaluate(data)))
        values = _evaluate_numbers(self.expression, data)
        if self.is_logical:
            return [1.0 - values, values]
        if self.knots:
            return evaluate_splines(values, self.knots, is_natural=self.expression.coding == "ns")
        if self.recurrence:
            return evaluate_polynomials(values, self.recurrence)
        if self.expression.coding == "poly":
            return [values**power for power in range(1, len(self.names) + 1)]
        return [values]

    def to_dict(self) -> dict[str, Any]:
        """Return the factor as JSON values."""
        return {
            "text": self.expression.text,
            "is_column": self.expression.is_column,
            "levels": list(self.levels),
            "knots": list(self.knots),
            "recurrence": self.recurrence and [list(part) for part in self.recurrence],
            "is_logical": self.is_logical,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(
            (Expression.from_column if saved["is_column"] else Expression.parse)(saved["text"]),
            tuple(saved["levels"]),
            tuple(saved["knots"]),
            Recurrence(*map(tuple, saved["recurrence"])) if saved["recurrence"] else None,
            saved["is_logical"],
        )

    def _create_indicators(self, values: Column) -> list[Column]:
        level_index = {level: index for index, level in enumerate(self.levels)}
        cells = values.ravel().tolist()
        cell_index = {cell: level_index.get(format_level(cell), -1) for cell in set(cells)}
        if unseen := sorted(format_level(cell) for cell, index in cell_index.items() if index < 0):
            raise InputError(
                f"'{self.expression.text}' has values that the model has not seen: "
                f"{format_list(unseen)}. Use one of: {format_list(self.levels)}."
            )
        codes = np.fromiter(map(cell_index.__getitem__, cells), np.int64).reshape(values.shape)
        return [(codes == index).astype(float) for index in level_index.values()]


def _evaluate_numbers(expression: Expression, columns: Columns) -> Column:
    values = np.asarray(expression.evaluate(columns))
    if values.dtype.kind in "OUS":
        raise InputError(f"'{expression.text}' must hold numbers, but holds text.")
    if not np.isfinite(values).all():
        raise InputError(
            f"'{expression.text}' is empty, infinite or undefined in some rows. Fill or remove "
            "those rows, or change the formula."
        )
    return values if values.dtype.kind in "fc" else values.astype(float)


def _find_levels(expression: Expression, values: Column) -> tuple[str, ...]:
    """Return the levels that occur. As in R's lm(), unused ones are dropped."""
    text, arguments = expression.text, expression.arguments
    distinct = set(values.ravel().tolist())
    if any(value is None or value != value for value in distinct):
        raise InputError(f"'{text}' has empty cells. Fill or remove those rows.")
    remedy = "If it is numeric, correct the cells that are not numbers."
    limits.check_limit(limits.MAX_DESIGN_COLUMNS, len(distinct), f"categories in '{text}'", remedy)
    observed = set(map(format_level, distinct))
    order = np.ravel(np.array(arguments.get("levels", get_level_order(values)), dtype=object))
    levels = [level for level in dict.fromkeys(map(format_level, order)) if level in observed]
    if not len(order):
        levels = sort_levels(observed)
    if unlisted := sort_levels(observed - set(levels)):
        raise InputError(f"In '{text}', levels must also list: {format_list(unlisted)}.")
    if "reference" in arguments:
        reference = format_level(arguments["reference"])
        if text.startswith("relevel(") and isinstance(arguments["reference"], float):
            raise InputError(  # R would take the level at that position
                f"In '{text}', give the reference's label in quotes, as ref='{reference}'."
            )
        if reference not in levels:
            raise InputError(f"In '{text}', choose a reference from: {format_list(levels)}.")
        levels.sort(key=lambda level: level != reference)
    return tuple(levels)


def _read_degree(expression: Expression) -> int:
    degree = expression.arguments.get("degree", 1)
    if degree not in range(1, _MAX_DEGREE + 1):
        raise InputError(
            f"In '{expression.text}', degree must be an integer from 1 to {_MAX_DEGREE}."
        )
    return int(degree)


def _fit_polynomial(expression: Expression, columns: Columns) -> Recurrence | None:
    degree = _read_degree(expression)
    match expression.arguments:
        case {"raw": True}:
            return None
        case {"coefs": {"alpha": [*alpha], "norm2": [*norm2]}} if (
            (len(alpha), len(norm2)) == (degree, degree + 2)
            and all(isinstance(value, float) for value in alpha + norm2)
            and min(norm2) > 0
        ):
            return Recurrence(tuple(alpha), tuple(norm2))
        case {"coefs": _}:
            raise InputError(
                f"In '{expression.text}', coefs must be list(alpha=c(...), norm2=c(...)) with "
                f"{degree} and {degree + 2} numbers."
            )
    values = _evaluate_numbers(expression, columns)
    if (value_count := len(np.unique(values))) <= degree:
        raise InputError(
            f"In '{expression.text}', degree must be below the {value_count} distinct value(s)."
        )
    return fit_recurrence(values, degree)


def _fit_scale(expression: Expression, columns: Columns) -> Recurrence:
    centre, scale = (expression.arguments.get(name, True) for name in ("center", "scale"))
    if not (isinstance(centre, bool | float) and isinstance(scale, bool | float)):
        raise InputError(f"In '{expression.text}', center and scale are TRUE, FALSE or a number.")
    if centre is True:
        centre = _evaluate_numbers(expression, columns).mean()
    if scale is True:
        deviations = _evaluate_numbers(expression, columns) - centre
        scale = np.sqrt(deviations @ deviations / max(len(deviations) - 1, 1))
    scale = 1.0 if scale is False else float(scale)
    if not scale > 1e-12 * abs(centre):
        raise InputError(f"'{expression.text}' needs a column that varies, and a positive scale.")
    return Recurrence((float(centre),), (1.0, 1.0, scale**2))


def _compute_knots(expression: Expression, columns: Columns) -> tuple[float, ...]:
    """Return the given knots, or inner knots at equal quantiles and bounds at the extremes."""
    arguments, text = expression.arguments, expression.text
    min_df = 3 if expression.coding == "bs" else 1
    if ("df" in arguments) == ("knots" in arguments):
        raise InputError(f"'{text}' needs either df, as in ns(time, 3), or knots=c(...).")
    if "df" in arguments and arguments["df"] not in range(min_df, _MAX_SPLINE_DF + 1):
        raise InputError(f"In '{text}', df must be an integer from {min_df} to {_MAX_SPLINE_DF}.")
    try:
        if "bounds" in arguments and "knots" in arguments:
            inner, (low, high) = arguments["knots"], arguments["bounds"]
        else:
            values = _evaluate_numbers(expression, columns)
            low, high = arguments.get("bounds") or (values.min(), values.max())
            probabilities = np.linspace(0, 1, int(arguments.get("df", min_df)) - min_df + 2)[1:-1]
            within = values[(values >= low) & (values <= high)]
            inner = (
                arguments["knots"] if "knots" in arguments else np.quantile(within, probabilities)
            )
        knots = np.hstack([low, np.sort(np.atleast_1d(inner)), high]).astype(float)
    except InputError:
        raise
    except TypeError, ValueError, IndexError:
        raise InputError(f"'{text}' needs numbers, with bounds=c(low, high) around them.") from None
    if not (np.isfinite(knots).all() and (np.diff(knots) > 0).all()):
        raise InputError(
            f"The knots of '{text}' ({format_list(knots.round(4))}) must be distinct and within "
            "the bounds. Lower df, or give knots=c(...)."
        )
    return tuple(knots.tolist())

"""Validation of a user's table of estimates, and its conversion to the columns of a run."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.defects import DefectList
from simstudy.core.errors import InputError, format_list, suggest_choice
from simstudy.io.cells import normalize_label
from simstudy.io.summary_rows import check_summary_rows
from simstudy.io.tables import TableSource, parse_numbers, read_table, require_column
from simstudy.metrics.intervals import complete_intervals
from simstudy.metrics.row_groups import GroupKey, RowGroups, get_category_codes
from simstudy.report.column_roles import infer_factor_columns, map_columns

_LABEL_COLUMNS = ("scenario", "estimator", "parameter", "reason")
NUMERIC_COLUMNS = ("truth", "estimate", "se", "lower", "upper", "seconds")
_DEFAULT_LABELS = dict(zip(_LABEL_COLUMNS, ("all", "estimator", "estimate", ""), strict=True))
_TRUE_LABELS, _FALSE_LABELS = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")

type Truth = float | Mapping[str, float]


@dataclass(frozen=True)
class TableOptions:
    """How to read a table of estimates. `simstudy.summarize` describes the fields."""

    by: Sequence[str] | None = None
    columns: Mapping[str, str | None] = field(default_factory=dict)
    truth: Truth | None = None
    encoding: str | None = None
    decimal: str | None = None


class EstimateTable(NamedTuple):
    """A validated table. `replicate_names` decodes the `replicate` column if that was text."""

    estimates: pd.DataFrame
    factors: pd.DataFrame
    replicate_names: pd.Index[Any] | None
    notes: list[str]
    """How the columns were interpreted."""


def read_estimates(source: TableSource, options: TableOptions) -> EstimateTable:
    """Read and validate a table of estimates, and assign its rows to scenarios.

    Raises
    ------
    InputError
        Listing all the defects of the header, or else all those of the cells.
    """
    text_columns = [options.columns.get(role) or role for role in _LABEL_COLUMNS]
    frame = read_table(
        source,
        text=() if isinstance(source, pd.DataFrame) else text_columns,
        decimal=options.decimal,
        encoding=options.encoding,
    )
    if frame.empty:
        raise InputError("The table of estimates has no rows.")
    if frame.columns.has_duplicates:
        duplicates = format_list(frame.columns[frame.columns.duplicated()])
        raise InputError(f"Several columns are called {duplicates}. Rename or remove all but one.")
    by = list(dict.fromkeys(require_column(frame, name) for name in options.by or ()))
    mapping = map_columns(frame, options.columns, by, options.truth is not None)
    estimates, replicate_names = _convert_columns(frame, mapping, options.truth)
    extra_columns = [name for name in frame.columns if name not in mapping.values()]

    @cache
    def encode_column(name: str) -> GroupKey:
        return _encode_values(frame[name])

    truth_column = mapping.get("truth") if options.truth is None else None
    if options.by is None:
        candidates = {name: encode_column(name) for name in extra_columns}
        factor_names = _select_factors(estimates, candidates, truth_column)
    else:
        factor_names = [name for name in by if name in extra_columns or name == truth_column]
    groups = RowGroups.from_keys(
        get_category_codes(estimates["scenario"]), *map(encode_column, factor_names)
    )
    labels = {name: estimates[name] for name in ("scenario", "parameter")}
    labels |= {name: frame[name] for name in factor_names if frame[name].dtype.kind == "O"}
    factors = _assign_scenarios(
        estimates, groups, frame[factor_names], is_named="scenario" in mapping
    )

    defects = DefectList()
    for name, column in labels.items():
        with defects.collect_errors():
            _check_label_spellings(name, column, estimates, groups)
    with defects.collect_errors():
        _check_duplicate_rows(estimates, replicate_names, mapping.get("df"))
    defects.raise_if_any()
    notes = _describe_columns(
        mapping, factors, [name for name in extra_columns if name not in factor_names]
    )
    return EstimateTable(estimates, factors, replicate_names, notes)


def _describe_columns(
    mapping: Mapping[str, str], factors: pd.DataFrame, unused: Sequence[str]
) -> list[str]:
    renamed = [f"'{name}' as {role}" for role, name in mapping.items() if name.lower() != role]
    varying = factors.columns[factors.nunique(dropna=False) > 1].tolist()
    lists = {"Read": renamed, "Grouped by": varying, "Not used:": list(map(str, unused))}
    notes = [f"{heading} {', '.join(names)}." for heading, names in lists.items() if names]
    if "df" in mapping:
        notes.append(f"Estimates without limits have t intervals, on the df in '{mapping['df']}'.")
    return notes


def _convert_columns(
    frame: pd.DataFrame, mapping: Mapping[str, str], truth: Truth | None
) -> tuple[pd.DataFrame, pd.Index[Any] | None]:
    """Return the estimates in a run's columns, and the replicates' names if they are text."""
    row_count, defects = len(frame), DefectList()
    columns: dict[str, Any] = {
        role: _to_categorical(frame[mapping[role]])
        if role in mapping
        else pd.Categorical.from_codes(np.zeros(row_count, np.int8), pd.Index([default]))
        for role, default in _DEFAULT_LABELS.items()
    }
    _reject_summary_rows(frame, mapping, columns)
    for role in (*NUMERIC_COLUMNS, "df"):
        columns[role] = np.broadcast_to(np.nan, row_count)
        if role in mapping:
            with defects.collect_errors():
                columns[role] = parse_numbers(frame[mapping[role]])
    replicate = frame[mapping["replicate"]]
    _add_row_defect(defects, replicate.isna().to_numpy(), f"'{replicate.name}' is empty")
    columns["replicate"], replicate_names = _encode_replicates(replicate)
    columns["converged"] = np.ones(row_count, bool)
    if "converged" in mapping:
        has_estimate = np.isfinite(columns["estimate"])
        columns["converged"] = _parse_converged(frame[mapping["converged"]], has_estimate, defects)
    if truth is not None:
        with defects.collect_errors():
            columns["truth"] = _expand_truth(truth, columns["parameter"], columns["truth"])
    _check_cells(columns, mapping, defects)
    defects.raise_if_any()
    df = columns.pop("df")
    if "df" in mapping:
        estimate, se, lower, upper = (columns[role] for role in NUMERIC_COLUMNS[1:5])
        limits = complete_intervals(estimate, se, lower, upper, df)
        columns |= dict(zip(NUMERIC_COLUMNS[2:5], limits, strict=True))
    return pd.DataFrame(columns, copy=False), replicate_names


def _reject_summary_rows(
    frame: pd.DataFrame, mapping: Mapping[str, str], labels: Mapping[str, pd.Categorical]
) -> None:
    """Raise at once, since a row of totals causes most other defects too."""
    names = {role: mapping[role] for role in _LABEL_COLUMNS[:3] if role in mapping}
    if frame[mapping["replicate"]].dtype != np.int64:
        check_summary_rows(frame, mapping["replicate"], label_columns=names.values())
    # A spreadsheet's row of totals can have a number under `replicate` too.
    for role, name in names.items():
        if (np.bincount(labels[role].codes + 1) == 1).any():
            check_summary_rows(frame[[name]])


def _expand_truth(truth: Truth, parameters: pd.Categorical, existing: FloatArray) -> FloatArray:
    """Return each row's true value from the `truth` option, or else from the table."""
    names = parameters.categories.tolist()
    if not isinstance(truth, Mapping):
        if len(names) > 1:
            raise InputError(
                f"truth is one value, but the parameters are {format_list(names)}. Give it by "
                f"name, as in truth={{'{names[0]}': {truth}}} (--truth {names[0]}={truth})."
            )
        truth = dict.fromkeys(names, truth)
    for name, value in truth.items():
        if name not in names:
            raise InputError(
                f"truth: there is no parameter '{name}'. {suggest_choice(name, names)}"
            )
        if not isinstance(value, Real):
            raise InputError(f"truth must be a number, not {value!r}. Name a column with columns=.")
    values = np.array([*(truth.get(name, np.nan) for name in names), np.nan])[parameters.codes]
    if (differs := np.abs(values - existing) > 1e-9 * np.abs(values)).any():
        raise InputError(
            f"truth is {values[differs][0]:g}, but data row {differs.argmax() + 1} of the table "
            f"has {existing[differs][0]:g}. Remove the option or the column."
        )
    return np.where(np.isnan(values), existing, values)


def _to_categorical(column: pd.Series[Any]) -> pd.Categorical:
    """Convert to normalised labels, with the categories in order of first occurrence."""
    indices, distinct = pd.factorize(column)
    labels = np.array([*(normalize_label(value) or None for value in distinct), None], object)
    label_codes, names = pd.factorize(labels)
    row_codes = label_codes.astype(np.min_scalar_type(-len(labels)))[indices]
    return pd.Categorical.from_codes(row_codes, pd.Index(names.tolist()), validate=False)


def fill_intervals(estimates: pd.DataFrame) -> pd.DataFrame:
    """Return `estimates` with missing SEs and confidence limits completed, as for scoring."""
    se, lower, upper = complete_intervals(
        *(estimates[name].to_numpy() for name in NUMERIC_COLUMNS[1:5])
    )
    return estimates.assign(se=se, lower=lower, upper=upper)


def _encode_replicates(column: pd.Series[Any]) -> tuple[IntArray, pd.Index[Any] | None]:
    """Return integer replicate codes, and the names that they index if `column` is not integer."""
    if column.dtype.kind in "iuf":
        values = column.to_numpy()
        is_integer = column.dtype.kind != "f" or (values == values.round()).all()
        if is_integer and -(2**53) < values.min() <= values.max() < 2**53:
            return values.astype(np.int64, copy=False), None
    indices, names = pd.factorize(column)
    return indices.astype(np.int64), pd.Index(names)


def _parse_converged(
    column: pd.Series[Any], has_estimate: BoolArray, defects: DefectList
) -> BoolArray:
    flags = _to_categorical(column)
    labels = [label.lower() for label in flags.categories]
    remedy = "Use true and false, or 1 and 0"
    if unknown := [label for label in labels if label not in (*_TRUE_LABELS, *_FALSE_LABELS)]:
        defects.add(f"'{column.name}' holds {format_list(unknown)}. {remedy}.")
    _add_row_defect(defects, has_estimate & (flags.codes < 0), f"'{column.name}' is empty", remedy)
    return np.array([*(label in _TRUE_LABELS for label in labels), False]).take(flags.codes)


def _check_cells(
    columns: Mapping[str, Any], mapping: Mapping[str, str], defects: DefectList
) -> None:
    name = {role: repr(mapping.get(role, role)) for role in columns}
    truth, estimate, se, lower, upper = (columns[role] for role in NUMERIC_COLUMNS[:5])
    is_scored = columns["converged"] & np.isfinite(estimate)

    def check_scored_rows(is_invalid: BoolArray, problem: str, remedy: str = "Fill it in") -> None:
        _add_row_defect(defects, is_scored & is_invalid, problem, remedy)

    for role in ("scenario", "estimator"):
        _add_row_defect(defects, columns[role].codes < 0, f"{name[role]} is empty")
    for variants in _find_spelling_variants(columns["estimator"].categories):
        defects.add(_format_spelling_defect(mapping["estimator"], variants))
    _add_row_defect(defects, np.isinf(truth), f"{name['truth']} is infinite", "Empty it")
    check_scored_rows(columns["parameter"].codes < 0, f"{name['parameter']} is empty")
    check_scored_rows(se < 0, f"{name['se']} is negative", "Empty it if it is missing")
    if "df" in mapping:
        remedy = "Empty it for a normal interval"
        check_scored_rows(columns["df"] <= 0, f"{name['df']} is not positive", remedy)
    if "lower" in mapping:
        limits = f"{name['lower']} and {name['upper']}"
        check_scored_rows(lower > upper, f"{name['lower']} is above {name['upper']}", "Swap them")
        remedy = "Give both, with inf for an unbounded limit"
        check_scored_rows(np.isnan(lower) != np.isnan(upper), f"One of {limits} is empty", remedy)
        # A bootstrap interval can exclude its estimate, but only rarely.
        has_limits = is_scored & np.isfinite(lower) & np.isfinite(upper)
        is_outside = has_limits & ((estimate < lower) | (estimate > upper))
        if 2 * np.count_nonzero(is_outside) > np.count_nonzero(has_limits):
            remedy = "Give the limits on the estimate's scale, such as the log hazard ratio"
            check_scored_rows(is_outside, f"The estimate is outside {limits}", remedy)


def _add_row_defect(
    defects: DefectList, is_invalid: BoolArray, problem: str, remedy: str = "Fill it in"
) -> None:
    if is_invalid.any():
        rows = format_list(np.flatnonzero(is_invalid) + 1, 5)
        defects.add(f"{problem} in data row {rows}. {remedy}.")


def _find_spelling_variants(labels: pd.Index[str]) -> list[list[str]]:
    """Return the groups of labels that differ only in case, width, separators or a final period."""
    variants: dict[str, list[str]] = {}
    for label in labels:
        text = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        variants.setdefault(re.sub(r"[\s_]+|(?<=[a-z])-(?=[a-z])", " ", text), []).append(label)
    return [group for group in variants.values() if len(group) > 1]


def _format_spelling_defect(name: str, variants: Sequence[str]) -> str:
    return (
        f"The column '{name}' holds {' and '.join(map(repr, variants))}. Spell them alike or, if "
        "they do differ, rename one."
    )


def _check_label_spellings(
    name: str, column: pd.Series[Any], estimates: pd.DataFrame, scenarios: RowGroups
) -> None:
    """Labels such as the genotypes AA and Aa do differ if one replicate has rows for both."""
    is_parameter = name == "parameter"
    distinct = column.unique() if is_parameter else column.iloc[scenarios.last_rows]
    for variants in _find_spelling_variants(_to_categorical(pd.Series(distinct)).categories):
        labels = _to_categorical(column)
        rows = labels.isin(variants)
        key = ["estimator", "replicate", "scenario" if is_parameter else "parameter"]
        occurrences = estimates.loc[rows, key].assign(label=labels[rows]).drop_duplicates()
        if not occurrences.duplicated(key).any():
            raise InputError(_format_spelling_defect(name, variants))


def _encode_values(column: pd.Series[Any]) -> GroupKey:
    indices, distinct = pd.factorize(column, use_na_sentinel=False)
    return indices.astype(np.min_scalar_type(-len(distinct) - 1))


def _encode_series(estimates: pd.DataFrame) -> tuple[GroupKey, GroupKey]:
    """Return estimator and parameter codes. A failed fit has no parameter, and gets code 0."""
    return get_category_codes(estimates["estimator"]), np.maximum(
        get_category_codes(estimates["parameter"]), 0
    )


def _select_factors(
    estimates: pd.DataFrame, candidates: dict[str, GroupKey], truth: str | None
) -> list[Any]:
    """Select the factor columns, including `truth` if no other factor determines its value."""
    scenario, replicate = (
        get_category_codes(estimates["scenario"]),
        estimates["replicate"].to_numpy(),
    )
    if truth and (truths := _encode_truths(estimates)).any():
        candidates = {truth: truths} | candidates
    if not candidates:
        return []
    factor_names = infer_factor_columns(candidates, scenario, replicate, _encode_series(estimates))
    if truth and truth in factor_names:
        others = RowGroups.from_keys(
            scenario, *(candidates[name] for name in factor_names if name != truth)
        )
        if others.count_distinct(candidates[truth]).max() == 1:
            factor_names.remove(truth)
    return factor_names


def _encode_truths(estimates: pd.DataFrame) -> GroupKey:
    """Encode the true values within each parameter, in order of first occurrence."""
    truths, parameter = estimates["truth"], get_category_codes(estimates["parameter"])
    if not np.fmin.reduce(truths.to_numpy()) < np.fmax.reduce(truths.to_numpy()):
        return np.zeros(len(truths), np.int8)
    pairs = pd.factorize(RowGroups.from_keys(parameter, _encode_values(truths)).index)[0]
    pair_parameters = pd.Series(parameter).take(RowGroups(pairs, int(pairs.max()) + 1).last_rows)
    return pair_parameters.groupby(pair_parameters.to_numpy()).cumcount().to_numpy()[pairs]


def _assign_scenarios(
    estimates: pd.DataFrame, groups: RowGroups, columns: pd.DataFrame, is_named: bool
) -> pd.DataFrame:
    """Set each row's scenario from the grouping columns, and return the scenarios' factors."""
    original = estimates["scenario"]
    factors = columns.iloc[groups.last_rows].rename(columns=str)
    names = original.iloc[groups.last_rows].tolist()
    if groups.size > len(original.cat.categories) or (len(factors.columns) and not is_named):
        levels = factors.astype(object).where(factors.notna(), None).to_dict("records")
        for index, row in enumerate(levels):
            settings = [f"{name}={normalize_label(level) or ''}" for name, level in row.items()]
            names[index] = ", ".join([names[index], *settings] if is_named else settings)
    factors.index = pd.Index(names, name="scenario")
    if factors.index.has_duplicates:
        duplicates = format_list(factors.index[factors.index.duplicated()], 3)
        raise InputError(f"The grouping columns spell {duplicates} in two ways. Make them alike.")
    estimates["scenario"] = pd.Categorical.from_codes(
        groups.index, factors.index.rename(None), validate=False
    )
    return factors


def _check_duplicate_rows(
    estimates: pd.DataFrame, replicate_names: pd.Index[Any] | None, df_column: str | None
) -> None:
    replicate = estimates["replicate"].to_numpy()
    groups = RowGroups.from_keys(
        get_category_codes(estimates["scenario"]), *_encode_series(estimates), replicate
    )
    if groups.size < len(estimates):
        rows = np.flatnonzero(groups.index == groups.sizes.argmax())
        row = estimates.iloc[rows[0]]
        name = row["replicate"] if replicate_names is None else replicate_names[row["replicate"]]
        hint = f" If '{df_column}' is a factor of the design, name it in --by."
        raise InputError(
            f"Replicate {name} of '{row['estimator']}' occurs in data rows "
            f"{format_list(rows + 1, 5)}. Remove repeated rows, or distinguish them with a "
            f"'parameter' column or with grouping columns (--by).{hint if df_column else ''}"
        )

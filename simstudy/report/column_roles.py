"""Inference of the role of each column in a user's table of estimates."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from simstudy.core.defects import DefectList
from simstudy.core.errors import InputError, format_list, suggest_choice
from simstudy.io.tables import find_column, require_column
from simstudy.metrics.column_names import COLUMN_ALIASES, normalize_column_name
from simstudy.metrics.row_groups import GroupKey, RowGroups

_MIN_REPLICATES_PER_LEVEL = 10
"""A column with fewer replicates per value is a per-replicate output, such as a seed."""
_TABLE_ALIASES = {
    "replicate": "rep repno replication dataset idrep sim",
    "estimator": "method model",
    "estimate": "b beta theta betahat thetahat",
    "truth": "true truevalue",
    "lower": "ll",
    "upper": "ul",
    **dict.fromkeys(["scenario", "seconds", "detail"], ""),
}
"""The column names of rsimsum and Stata. In a plug-in's result, they could be parameter names."""
_ALIASES = {
    role: f"{role} {COLUMN_ALIASES.get(role, '')} {_TABLE_ALIASES.get(role, '')}".split()
    for role in _TABLE_ALIASES | COLUMN_ALIASES
}


def map_columns(
    frame: pd.DataFrame,
    columns: Mapping[str, str | None],
    grouping_columns: Collection[str],
    has_truth_option: bool,
) -> dict[str, str]:
    """Find the column for each role, such as "estimate" or "se".

    Parameters
    ----------
    frame
        The user's table.
    columns
        The user's explicit mapping from role to column. None disables a role.
    grouping_columns
        The columns named in `by`, which are factors and never aliases.
    has_truth_option
        Whether the true values are given apart from the table.

    Returns
    -------
    dict
        The column's name in `frame`, for each role that has one.

    Raises
    ------
    InputError
        Listing each required role without a column, and each role with several.
    """
    defects, mapping = DefectList(), {}
    for role, name in columns.items():
        with defects.collect_errors():
            if role not in _ALIASES:
                raise InputError(
                    f"columns: '{role}' is not a role. {suggest_choice(role, _ALIASES)}"
                )
            if name:
                mapping[role] = require_column(frame, name)
    if len(set(mapping.values())) < len(mapping):
        defects.add(f"columns: {mapping} gives one column two roles. Name a column for each.")
    defects.raise_if_any()

    ambiguous_roles = set()
    for role in (role for role in _ALIASES if role not in columns):
        candidates = _find_candidates(frame, role, grouping_columns, mapping.values())
        if len(candidates) == 1:
            mapping[role] = candidates[0]
        elif candidates:
            ambiguous_roles.add(role)
            defects.add(
                f"Each of the columns {format_list(map(repr, candidates))} may hold '{role}'. "
                f"Choose one with {_format_option(role, candidates[0])}."
            )
    if mapping.get("lower") == "ll" and "upper" not in mapping and "lower" not in columns:
        del mapping["lower"]  # a log-likelihood

    present = {*mapping, *ambiguous_roles}
    remedies = dict.fromkeys(["replicate", "estimate"], "")
    if "lower" not in present and "se" not in columns:
        remedies["se"] = " If there are no SEs, leave NAME empty."
    if not has_truth_option and "truth" not in columns:
        remedies["truth"] = " Or give the true value with truth= (--truth)."
    for role, remedy in remedies.items():
        if role not in present:
            defects.add(
                f"The table has no column '{role}', only {format_list(frame.columns, 20)}. "
                f"Name it with {_format_option(role, 'NAME')}.{remedy}"
            )
    if ("lower" in present) != ("upper" in present):
        defects.add(
            "The table has only one of 'lower' and 'upper'. Name the other with "
            f"{_format_option('upper' if 'lower' in present else 'lower', 'NAME')}."
        )
    defects.raise_if_any()
    return mapping


def _find_candidates(
    frame: pd.DataFrame, role: str, grouping_columns: Collection[str], mapped: Collection[str]
) -> list[str]:
    exact = find_column(frame, role)
    is_factor = role == "df" and exact in grouping_columns  # as of t-distributed errors
    if exact is not None and exact not in mapped and not is_factor:
        return [exact]
    names = [
        name
        for name in frame.columns
        if normalize_column_name(name) in _ALIASES[role]
        and name not in (*grouping_columns, *mapped)
    ]
    if role == "estimate":  # a `theta` with few distinct values is the truth or a factor
        return [name for name in names if 2 * frame[name].nunique() > frame[name].count()]
    return names


def _format_option(role: str, name: str) -> str:
    return f"columns={{'{role}': '{name}'}} (--column {role}={name})"


def infer_factor_columns(
    candidates: Mapping[str, GroupKey],
    scenario: GroupKey,
    replicate: GroupKey,
    series: Sequence[GroupKey],
) -> list[str]:
    """Select the columns that are factors of the design.

    A column is a factor if it is required to make the rows of a replicate unique, is constant
    within each scenario, or partitions the replicates into groups of equal size.

    Parameters
    ----------
    candidates
        The integer codes of each column without a role.
    scenario, replicate
        The integer codes of these two columns.
    series
        The integer codes of the estimator and of the parameter.

    Raises
    ------
    InputError
        If a column partitions the replicates into large groups of unequal size.
    """
    factors = sorted(candidates, key=lambda name: -candidates[name].max())
    sample = np.flatnonzero(replicate == replicate[0])  # a cheap test that decides most columns
    for name in list(factors):
        keys = [
            scenario,
            *(candidates[other] for other in factors if other != name),
            *series,
            replicate,
        ]
        is_redundant = RowGroups.from_keys(*(key[sample] for key in keys)).size == len(sample)
        if is_redundant and RowGroups.from_keys(*keys).size == len(replicate):
            factors.remove(name)
    groups = RowGroups.from_keys(scenario, *(candidates[name] for name in factors))
    series_count = RowGroups.from_keys(*(key[sample] for key in series)).size
    if factors and 2 * groups.size * series_count > len(replicate):
        # Under two replicates per group: drop row identifiers, so that duplicates are reported.
        return [name for name in factors if candidates[name].max() < len(replicate) / 4]
    ambiguous = []
    for name in sorted(set(candidates) - set(factors), key=lambda name: candidates[name].max()):
        refined = RowGroups.from_keys(groups.index, candidates[name])
        if refined.size > groups.size:
            cohorts = RowGroups.from_keys(groups.index, replicate)
            sizes = refined.count_distinct(replicate)
            if sizes.sum() > cohorts.size or sizes.max() < 2:
                continue  # the column varies within a replicate, or is unique to each
            if np.ptp(sizes) or sizes[0] < 3:
                ambiguous += [name] if sizes.mean() >= _MIN_REPLICATES_PER_LEVEL else []
                continue
        factors.append(name)
        groups = refined
    if ambiguous:
        factor_list = ",".join(str(name) for name in candidates if name in factors)
        names = ",".join(filter(None, [factor_list, *map(str, ambiguous)]))
        raise InputError(
            f"It is unclear whether {format_list(map(repr, ambiguous))} is a factor of the design "
            f"or a result of each replicate. Name all the grouping columns: --by '{names}' to "
            f"group by it, or --by '{factor_list}' not to."
        )
    return [name for name in candidates if name in factors]

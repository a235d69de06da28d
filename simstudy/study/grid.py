"""Dotted keys, and the crossing of a study's factors into scenarios."""

import itertools
import json
import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from simstudy.core.errors import InputError
from simstudy.core.limits import MAX_SCENARIOS, MAX_STUDY_DEPTH, check_limit
from simstudy.formula.syntax import split_name
from simstudy.study.json_data import convert_to_json_data

LevelLabel = str | int | float | bool
KeyPath = tuple[str, ...]
FlatTable = dict[KeyPath, Any]
_Level = tuple[LevelLabel, FlatTable]

BASE = "base"
_RESULT_COLUMNS = {
    "scenario",
    "replicate",
    "estimator",
    "parameter",
    "measure",
    "value",
    "mcse",
    "n",
}


@dataclass(frozen=True)
class GridPoint:
    """One combination of the factors' levels, and the values that it sets."""

    name: str
    factors: dict[str, LevelLabel]
    overrides: FlatTable


def flatten_table(table: Mapping[str, Any], location: str, prefix: KeyPath = ()) -> FlatTable:
    """Return a table's values by key path, so that `a.b`, `"a.b"` and `[a] b` are one key."""
    flat: FlatTable = {}
    for name, value in table.items():
        key = (*prefix, *split_name(str(name), "."))
        check_limit(MAX_STUDY_DEPTH, len(key), f"levels in {location}", "Nest less deeply.")
        is_table = isinstance(value, Mapping) and value
        for path, leaf in (
            flatten_table(value, location, key) if is_table else {key: value}
        ).items():
            if path in flat:
                raise InputError(f"{location}.{'.'.join(path)}: this key is set twice.")
            flat[path] = leaf
    return flat


def merge_flat_tables(*layers: FlatTable) -> dict[str, Any]:
    """Merge flat tables into a nested one. Each layer overrides those before it."""
    root: dict[str, Any] = {}
    for layer in layers:
        for (*steps, last), value in layer.items():
            table = root
            for step in steps:
                if not isinstance(table.get(step), dict):
                    table[step] = {}
                table = table[step]
            if not isinstance(value, Mapping):
                table[last] = value
            elif not isinstance(table.get(last), dict):
                table[last] = {}
    return root


def expand_grid(grid: Mapping[str, Any], options: Container[str] = ()) -> list[GridPoint]:
    """Return every combination of levels. `options` are the generator's top-level keys."""
    factors: dict[str, list[_Level]] = {}
    for name, levels in _parse_factors(grid, options):
        if name in factors:
            raise InputError(f"grid.{name}: this key is set twice.")
        if name in _RESULT_COLUMNS:
            raise InputError(f"grid.{name}: results have a column of this name. Choose another.")
        factors[name] = levels
    size = math.prod(map(len, factors.values()))
    remedy = "Use fewer factors or levels in [grid], or split the study."
    check_limit(MAX_SCENARIOS, min(size, 10**18), "scenarios", remedy)
    _check_overlap(factors)
    combinations = itertools.product(*factors.values())
    points = [_create_point(dict(zip(factors, levels, strict=True))) for levels in combinations]
    if len({point.name for point in points}) < len(points):
        raise InputError("grid: two scenarios have one name. Take '=' out of the levels' names.")
    return points


def _create_point(levels: Mapping[str, _Level]) -> GridPoint:
    # Sorted, so that the order of the factors changes neither the name nor the generator.
    ordered = sorted(levels.items())
    name = ", ".join(f"{factor}={_format_level(label)}" for factor, (label, _) in ordered)
    overrides = {key: value for _, (_, values) in ordered for key, value in values.items()}
    return GridPoint(
        name or BASE, {factor: label for factor, (label, _) in levels.items()}, overrides
    )


def _parse_factors(
    grid: Mapping[str, Any], options: Container[str]
) -> Iterator[tuple[str, list[_Level]]]:
    for name, entry in grid.items():
        if _has_named_levels(name, entry, options):
            location = f"grid.{name}"
            yield (
                name,
                [(level, flatten_table(entry[level], f"{location}.{level}")) for level in entry],
            )
        else:
            for key, values in flatten_table({name: entry}, "grid").items():
                yield ".".join(key), _parse_level_list(key, values)


def _has_named_levels(name: str, entry: Any, options: Container[str]) -> bool:
    """Distinguish `[grid.missing] none = {}` from an unquoted dotted key, also a TOML table."""
    if not (isinstance(entry, Mapping) and entry):
        return False
    if not all(isinstance(level, Mapping) for level in entry.values()):
        return False
    values = flatten_table(entry, f"grid.{name}")
    reads_as_key = name in options and all(isinstance(value, list) for value in values.values())
    return not reads_as_key or all(len(key) > 1 and key[1] in options for key in values)


def _parse_level_list(key: KeyPath, values: Any) -> list[_Level]:
    location = f"grid.{'.'.join(key)}"
    if not isinstance(values, list | tuple | range | np.ndarray) or not len(values):
        raise InputError(
            f"{location}: give a list of values, such as [1, 2], or a table of named levels, "
            f"not {values!r}. A value that does not vary belongs under [scenario]."
        )
    check_limit(MAX_SCENARIOS, len(values), f"levels of {location}", "Use fewer.")
    levels: dict[str, _Level] = {}
    for value in values.tolist() if isinstance(values, np.ndarray) else values:
        data = convert_to_json_data(value)
        label = data if isinstance(data, LevelLabel) else json.dumps(data, sort_keys=True)
        if _format_level(label) in levels:
            raise InputError(f"{location}: {_format_level(label)} is listed twice.")
        levels[_format_level(label)] = label, flatten_table({".".join(key): value}, "grid")
    return list(levels.values())


def _check_overlap(factors: Mapping[str, list[_Level]]) -> None:
    """Reject factors that set the same key, since one would silently override the other."""
    keys = {
        name: {key for _, flat in levels for key in flat if not isinstance(flat[key], Mapping)}
        for name, levels in factors.items()
    }
    owners = {key: name for name in keys for key in keys[name]}
    for name in keys:
        for key in sorted(keys[name]):
            for prefix in (key[:length] for length in range(1, len(key) + 1)):
                if owners.get(prefix, name) != name:
                    raise InputError(
                        f"grid: the factors '{name}' and '{owners[prefix]}' both set "
                        f"{'.'.join(prefix)}. Make them one factor with named levels."
                    )


def _format_level(label: LevelLabel) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)

"""Flag types that several commands use, and the parsers of their text."""

import tomllib
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any

from cyclopts import Parameter

from simstudy.core.errors import InputError
from simstudy.core.model import check_marker_names
lazy from simstudy.formula.syntax import split_name
lazy from simstudy.study.grid import FlatTable, flatten_table, merge_flat_tables

FLAG = Parameter(negative="", show_default=False)
Flag = Annotated[bool, FLAG]
"""A boolean flag without a --no-... form."""
RepeatedFlag = Annotated[list[str] | None, Parameter(negative="")]
SetFlag = Annotated[RepeatedFlag, Parameter(name="--set")]
INTERRUPTED_EXIT_CODE = 130
"""The shell's convention for Ctrl-C: 128 + SIGINT."""


def split_comma_separated(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def parse_marker_values(
    flag: str, texts: Iterable[str] | None, marker_names: Collection[str] = ()
) -> str | dict[str, str] | None:
    """Parse a flag that is repeated as ``VALUE`` for all markers and ``MARKER=VALUE`` for one.

    Without `marker_names`, names are not checked, and the two forms cannot be combined.
    """
    values: dict[str | None, str] = {}
    for text in texts or ():
        *names, value = split_name(text, "=")
        if len(names) > 1 or (names and not value):
            raise InputError(f"{flag} takes VALUE or MARKER=VALUE, not '{text}'.")
        if (name := names[0].strip("`") if names else None) in values:
            target = "all markers" if name is None else f"'{name}'"
            raise InputError(f"{flag} is given twice for {target}. Give {flag} MARKER=VALUE once.")
        values[name] = value
    default = values.get(None)
    by_marker = {name: value for name, value in values.items() if name is not None}
    if not by_marker:
        return default
    if marker_names:
        check_marker_names(flag, by_marker, marker_names)
    elif default is not None:
        raise InputError(f"Give {flag} once for all markers, or as MARKER=VALUE for each.")
    return by_marker if default is None else dict.fromkeys(marker_names, default) | by_marker


def parse_marker_numbers(
    flag: str, texts: Iterable[str] | None, marker_names: Collection[str] = ()
) -> float | dict[str, float] | None:
    """Apply `parse_marker_values`, and convert each value to a number."""

    def convert_number(text: str) -> float:
        try:
            return float(text)
        except ValueError:
            raise InputError(f"{flag} takes a number or MARKER=NUMBER, not '{text}'.") from None

    values = parse_marker_values(flag, texts, marker_names)
    if isinstance(values, dict):
        return {name: convert_number(text) for name, text in values.items()}
    return None if values is None else convert_number(values)


def apply_settings(options: Mapping[str, Any], settings: Iterable[str] | None) -> dict[str, Any]:
    """Return `options`, overridden by each ``--set dotted.key=value``."""
    layers: list[FlatTable] = [{(name,): value for name, value in options.items()}]
    for name, table in options.items():
        if isinstance(table, Mapping):  # by marker, whose name may contain a dot
            layers.append({(name, key): value for key, value in table.items()})
    for setting in settings or ():
        key, separator, text = (part.strip() for part in setting.partition("="))
        if not (key and separator):
            raise InputError(f"--set takes KEY=VALUE, such as knots=3, not '{setting}'.")
        layers.append(flatten_table({key: parse_typed_value(text)}, "--set"))
    return merge_flat_tables(*layers)


def parse_typed_value(text: str) -> Any:
    """Parse `text` as a TOML value, as in a study file. Return it unchanged if it is not one."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text

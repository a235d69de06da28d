"""Canonical JSON data for the values of a generator or an estimator."""

import inspect
import math
from collections.abc import Mapping, Set
from dataclasses import MISSING, fields, is_dataclass
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin

import numpy as np
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from simstudy.core.hashing import hash_json

_MAX_DEPTH = 12  # user objects may have reference cycles


def convert_to_json_data(value: Any, *, defaults: bool = True, _depth: int = 0) -> Any:
    """Return `value` as JSON data, in which 1 and 1.0 are the same.

    Without `defaults`, options that equal their default are left out. Seeds come from that
    form, so a new option in a later release changes no cohort.
    """
    convert = partial(convert_to_json_data, defaults=defaults, _depth=_depth + 1)
    if isinstance(value, np.ndarray | np.generic):
        return convert(value.tolist())
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if math.isfinite(value) else str(value)
    if isinstance(value, PurePath):
        return value.name
    if _depth > _MAX_DEPTH:
        return None
    if isinstance(value, Mapping):
        return {str(key): convert(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert(item) for item in value]
    if isinstance(value, Set):
        return sorted(map(convert, value), key=str)
    if isinstance(value, partial):
        return {"use": convert(value.func), **convert(value.keywords)}
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return value.__name__
    options = _get_options(value)
    if defaults:
        return {name: convert(item) for name, (item, _) in options.items()}
    return _select_changed_options(options, _depth + 1)


def _select_changed_options(options: Mapping[str, tuple[Any, Any]], depth: int) -> dict[str, Any]:
    changes = {}
    for name, (item, default) in options.items():
        if default is not MISSING and _is_same(item, default, depth):
            continue
        if isinstance(item, Mapping) and isinstance(default, Mapping):
            entries = {str(k): (item.get(k), default.get(k, MISSING)) for k in {*item, *default}}
            changes[name] = _select_changed_options(entries, depth + 1)
        else:
            changes[name] = convert_to_json_data(item, defaults=False, _depth=depth)
    return changes


def _is_same(first: Any, second: Any, depth: int) -> bool:
    """Compare as JSON text, in which false differs from 0."""
    convert = partial(convert_to_json_data, _depth=depth)
    return first is second or hash_json(convert(first)) == hash_json(convert(second))


def _get_options(value: Any) -> dict[str, tuple[Any, Any]]:
    """Return each option's value and default."""
    if isinstance(value, BaseModel):
        extra = {name: (item, MISSING) for name, item in (value.model_extra or {}).items()}
        specs = _list_fields(type(value))
        return {key: (getattr(value, name), default) for name, key, default in specs} | extra
    if is_dataclass(value):
        return {
            spec.name: (getattr(value, spec.name), spec.default)
            for spec in fields(value)
            if spec.init
        }
    return {
        name: (item, MISSING)
        for name, item in getattr(value, "__dict__", {}).items()
        if not name.startswith("_")
        and not isinstance(getattr(type(value), name, None), cached_property)
    }


@lru_cache(maxsize=256)
def _list_fields(model: type[BaseModel]) -> list[tuple[str, str, Any]]:
    """Return each field's attribute name, key and default."""
    items = model.model_fields.items()
    return [(name, info.alias or name, _get_default(info)) for name, info in items]


def _get_default(info: FieldInfo) -> Any:
    """Return a field's default. A discriminator has none, so that it is always hashed."""
    is_tag = get_origin(info.annotation) is Literal and len(get_args(info.annotation)) == 1
    if info.is_required() or is_tag:
        return MISSING
    return info.get_default(call_default_factory=True)

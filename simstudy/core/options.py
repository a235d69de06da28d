"""Validated, frozen options, with errors that name every invalid key at once."""

from collections.abc import Iterator, Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from simstudy.core.errors import InputError, suggest_choice


class Options(BaseModel):
    """The base of scenarios, their parts and the built-in estimators."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], key_prefix: str = "") -> Self:
        """Validate `values`, or raise `InputError`. Messages prepend `key_prefix` to each key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            defects = (_format_defect(cls, key_prefix, defect) for defect in error.errors())
            raise InputError("\n".join(dict.fromkeys(defects))) from None


def flatten_dotted_keys(table: Any) -> Any:
    """Join nested keys, since TOML reads an unquoted ``marker.time`` as a table."""
    if not isinstance(table, Mapping):
        return table
    flat: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": x for key, x in flatten_dotted_keys(value).items()}
        else:
            flat[name] = value
    return flat


def _format_defect(options: type[BaseModel], key_prefix: str, defect: Mapping[str, Any]) -> str:
    path = [str(segment) for segment in defect["loc"]]
    key = ".".join(filter(None, [key_prefix, *path]))
    if defect["type"] == "extra_forbidden":
        hint = suggest_choice(path[-1], _list_valid_keys(options, path[:-1]))
        return f"{key}: unknown key. {hint}"
    if defect["type"] == "missing":
        return f"{key}: this key is required."
    if defect["type"] == "value_error":
        return ": ".join(filter(None, [key, str(defect["ctx"]["error"])]))
    return f"{key}: {defect['msg']}, not {defect['input']!r}."


def _list_valid_keys(options: type[BaseModel], path: list[str]) -> list[str]:
    models = [options]
    for segment in path:  # one that is no field is a list index, a table key or a union tag
        fields = [model.model_fields[segment] for model in models if segment in model.model_fields]
        models = [x for field in fields for x in _iterate_nested_models(field.annotation)] or models
    return [field.alias or name for model in models for name, field in model.model_fields.items()]


def _iterate_nested_models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iterate_nested_models(argument)

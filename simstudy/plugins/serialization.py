"""Serialization of estimators and scenarios for worker processes."""

import io
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
from pydantic import BaseModel

from simstudy.plugins.references import convert_user_errors, is_user_module
from simstudy.plugins.source_bundle import BundledModuleName


class UserCodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the user's modules by value, since a worker may not have their files."""

    def dump(self, value: object) -> None:
        with ExitStack() as self._registrations:
            super().dump(value)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, FunctionType | type):
            self._register_module(sys.modules.get(value.__module__))
        elif isinstance(value, ModuleType):
            self._register_module(value)
        return super().reducer_override(value)

    def _register_module(self, module: ModuleType | None) -> None:
        if (
            module is not None
            and is_user_module(module)
            and not isinstance(module.__name__, BundledModuleName)
            and module.__name__ in sys.modules.keys() - {"__main__"}
            and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(module)
            self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)


def serialize_for_workers(value: object, name: str) -> bytes:
    """Return a pickle of `value` that includes the user's code. `name` is for error messages."""
    buffer = io.BytesIO()
    with convert_user_errors(f"Packing {name} for the workers"):
        UserCodePickler(buffer).dump(value)
    return buffer.getvalue()


def is_built_in(value: object) -> bool:
    """Return whether a generator or an estimator runs only simstudy's code."""
    if isinstance(value, BaseModel):
        model = type(value)
        fields = (getattr(value, name) for name in model.model_fields)
        return model.__module__.startswith("simstudy.") and all(map(is_built_in, fields))
    if isinstance(value, Mapping):
        return all(map(is_built_in, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_built_in, value))
    return value is None or isinstance(value, str | int | float)

"""A digest of an object as workers receive it: its values, and any user code that it holds.

It is the hash of the object's pickle, without what differs between processes and directories.
"""

import io
import sys
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pydantic import BaseModel

from simstudy.core.hashing import hash_bytes, hash_sources
from simstudy.plugins.estimators import Plugin
from simstudy.plugins.references import convert_user_errors, is_user_file, is_user_module
from simstudy.plugins.serialization import UserCodePickler
from simstudy.plugins.source_bundle import BundledModuleName

_FUNCTION_STATE = ("__globals__", "__closure__", "__defaults__", "__kwdefaults__")


def hash_settings(value: object, name: str) -> str:
    """Return a digest that changes with the options or user code of `value`, called `name`."""
    buffer = io.BytesIO()
    with convert_user_errors(f"Packing {name} for the workers"):
        _CanonicalPickler(buffer, protocol=5).dump(value)
    return hash_bytes(buffer.getvalue())[:32]


class _CanonicalPickler(UserCodePickler):
    def persistent_id(self, value: Any) -> object:
        """Return a canonical substitute for `value`, or None to pickle it."""
        match value:
            case BundledModuleName():
                return value.bundle.digest, value.partition(".")[2]
            case str():  # a new object, since pickle's memo depends on which strings are interned
                return bytearray(value, errors="surrogatepass", encoding="utf-8")
            case set() | frozenset():
                return sorted(value, key=repr)
            case CodeType():  # without its file name and line numbers
                return value.co_code, value.co_consts, value.co_names, value.co_varnames
            case Plugin():
                return value.target, sorted(value.options.items()), _hash_package(value.target)
            case BaseModel() if type(value).__module__.startswith("simstudy."):
                return type(value).__name__, _list_changed_fields(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        """Drop the paths and random identifiers from what is pickled by value."""
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType) and is_user_module(value):
            names = {key: item for key, item in vars(value).items() if not key.startswith("__")}
            return str, (value.__name__,), names
        if reduced is NotImplemented or len(reduced) < 3:
            return reduced
        if isinstance(value, FunctionType):
            attributes, state = reduced[2]
            return str, (), (value.__code__, attributes, [state[key] for key in _FUNCTION_STATE])
        members = sorted(item for item in reduced[2][0].items() if item[0] != "__firstlineno__")
        return str, (value.__qualname__,), (value.__bases__, members)


def _list_changed_fields(model: BaseModel) -> list[tuple[str, object]]:
    """Omit defaults, so that a new option in a later release changes no digest."""
    return [
        (name, value)
        for name, field in sorted(type(model).model_fields.items())
        if repr(value := getattr(model, name)) != repr(field.get_default(call_default_factory=True))
    ]


def _hash_package(target: object) -> str:
    """Return a digest of the installed package that defines `target`, if one does."""
    root = str(getattr(target, "__module__", "")).partition(".")[0]
    file = getattr(sys.modules.get(root), "__file__", None)
    if not file or is_user_file(file) or root in ("simstudy", "__main__", *sys.stdlib_module_names):
        return ""
    return hash_sources(Path(file).parent if Path(file).stem == "__init__" else Path(file))

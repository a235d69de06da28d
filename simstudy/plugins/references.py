"""Resolving "file.py:name" and "module:name" references, and reporting errors in user code."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from simstudy.core.errors import InputError, format_list, suggest_choice
from simstudy.plugins.source_bundle import SourceBundle, find_module_file

_DEFAULT_NAMES = ("estimate", "estimator", "fit")


def load_object(reference: str, directory: Path | str = ".") -> Any:
    """Import a file or module and return one of its attributes. Paths are relative to `directory`.

    An object from a file can be unpickled where the file is absent. "file.py" alone means its
    function or class in `_DEFAULT_NAMES`, or else its only public one.
    """
    location, _, name = reference.strip().rpartition(":")
    if not location or not all(part.isidentifier() for part in name.split(".")):
        location, name = reference.strip(), ""
    if not (name or location.endswith(".py")):
        raise InputError(f"'{reference}' names no plug-in. Write file.py:name or module:name.")
    module = _load_module(location, Path(directory).resolve())
    value: Any = module
    for part in (name or _get_default_name(module, location)).split("."):
        if not hasattr(value, part):
            choices = _list_definitions(module)
            hint = suggest_choice(part, choices) if choices else "It defines no function or class."
            raise InputError(f"{location} has no '{name}'. {hint}")
        value = getattr(value, part)
    return value


def _load_module(location: str, directory: Path) -> ModuleType:
    if location.endswith(".py"):
        file = (directory / Path(location).expanduser()).resolve()
        if not file.is_file():
            siblings = [path.name for path in file.parent.glob("*.py")]
            hint = suggest_choice(file.name, siblings) if siblings else ""
            raise InputError(f"There is no file {file}. {hint}".strip())
        directory = file.parent
    elif not all(part.isidentifier() for part in location.split(".")):
        raise InputError(f"'{location}' is neither a Python file nor a module's name.")
    elif location.partition(".")[0] != "simstudy" and (
        local_file := find_module_file(directory, location)
    ):
        file = local_file
    else:
        with convert_user_errors(f"Importing {location}"):
            return import_module(location)
    bundle = SourceBundle.read(directory, file)
    with convert_user_errors(f"Importing {location}"):
        return bundle.import_file(file.relative_to(directory).as_posix())


def _list_definitions(module: ModuleType) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if (inspect.isfunction(value) or inspect.isclass(value))
        and value.__module__ == module.__name__
        and not name.startswith("_")
    ]


def _get_default_name(module: ModuleType, location: str) -> str:
    defined = _list_definitions(module)
    names = [name for name in _DEFAULT_NAMES if name in defined] or defined
    if not names:
        raise InputError(
            f"{location} defines no function or class. Add: def estimate(cohort, rng): ..."
        )
    if len(names) > 1:
        raise InputError(
            f"{location} defines {format_list(names)}. Name one, as in {location}:{names[-1]}"
        )
    return names[0]


@contextmanager
def convert_user_errors(action: str) -> Iterator[None]:
    """Convert an exception in user code to an `InputError` with its file and line."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{action} raised {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """Return an exception's type and message, and the last line of user code in its traceback."""
    lines = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_user_file(frame.f_code.co_filename)
    ]
    return f"{type(error).__name__}: {error}{''.join(lines[-1:])}"


@lru_cache(maxsize=4096)
def is_user_file(file: str) -> bool:
    """Return whether a file is outside Python, its installed libraries and simstudy."""
    path = Path(file)
    library_directories = Path(inspect.__file__).parent, Path(__file__).parents[1]
    return not (
        file.startswith("<frozen")
        or {"site-packages", "dist-packages"} & set(path.parts)
        or any(path.is_relative_to(root) for root in library_directories)
    )


def is_user_module(module: ModuleType) -> bool:
    """Return whether `module` was loaded from a user's file."""
    return is_user_file(vars(module).get("__file__") or "<frozen>")

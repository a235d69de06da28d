"""Loading an estimator from a name, a reference, a command or an object, and calling it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast
lazy from importlib.metadata import entry_points

import numpy as np

from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.inference import Interval
from simstudy.core.options import Options
from simstudy.plugins.conversion import convert_to_fit
from simstudy.plugins.references import convert_user_errors, load_object
from simstudy.plugins.registry import ESTIMATORS, get_built_in_estimator
lazy from simstudy.core.cohort import Cohort
lazy from simstudy.core.fit import Fit
lazy from simstudy.core.protocols import Estimator
lazy from simstudy.plugins.external import load_command

ENTRY_POINTS = "simstudy.estimators"
_ARGUMENT_GETTERS: dict[str, Callable[[Cohort, np.random.Generator], object]] = {
    "cohort": lambda cohort, rng: cohort,
    "rng": lambda cohort, rng: rng,
    "visits": lambda cohort, rng: cohort.visits,
    "patients": lambda cohort, rng: cohort.patients,
    "seed": lambda cohort, rng: int(rng.integers(2**31 - 1)),
}


def load_estimator(
    use: object, options: Mapping[str, Any] | None = None, directory: Path | str = "."
) -> Estimator:
    """Return an estimator that can be pickled.

    Parameters
    ----------
    use
        A built-in's or an entry point's name, "file.py:name", "module:name", "script.R", a
        command as a list, or a function, class or instance.
    options
        The estimator's options. With a bare name, `command` gives a command.
    directory
        The base of relative paths.

    Returns
    -------
    Estimator
        A built-in, a `Plugin` or a `Command`.

    Raises
    ------
    InputError
        If `use` cannot be loaded or `options` are invalid.
    """
    options = dict(options or {})
    if isinstance(use, str) and use in ESTIMATORS and "command" not in options:
        return cast("Estimator", get_built_in_estimator(use).parse(options))
    directory = Path(directory).resolve()
    is_name = use is None or (isinstance(use, str) and ":" not in use and not use.endswith(".py"))
    if is_name and "command" in options:
        return load_command(options.pop("command"), options, directory)
    if isinstance(use, list | tuple):
        return load_command(use, options, directory)
    if isinstance(use, Path):
        use = str(use)
    if isinstance(use, str):
        if use.lower().endswith(".r"):
            if not (directory / use).is_file():
                raise InputError(f"There is no file {(directory / use).resolve()}.")
            return load_command(["Rscript", use], options, directory)
        use = _load_entry_point(use) if is_name else load_object(use, directory)
    cls = use if isinstance(use, type) else type(use)
    if cls.__module__.startswith("simstudy.") and hasattr(cls, "fit"):
        if isinstance(use, type) and issubclass(use, Options):
            return cast("Estimator", use.parse(options))
        if not options:
            return cast("Estimator", use)
    return Plugin(use, options)


def run_estimator(estimator: Estimator, cohort: Cohort, rng: np.random.Generator) -> Fit:
    """Fit a copy of `cohort`, without its truth unless the estimator sets `needs_truth`."""
    return estimator.fit(create_estimator_input(estimator, cohort), rng)


def create_estimator_input(estimator: Estimator, cohort: Cohort) -> Cohort:
    truth = cohort.truth if getattr(estimator, "needs_truth", False) else None
    if not isinstance(estimator, Plugin):
        return replace(cohort, truth=truth)
    covariates, measurements = dict(cohort.covariates), dict(cohort.measurements)
    return replace(cohort, truth=truth, covariates=covariates, measurements=measurements)


class Plugin:
    """A user's function, class or object, with its options, as an `Estimator`."""

    def __init__(self, target: Any, options: Mapping[str, Any]) -> None:
        self.target, self.options = target, options
        self.name = str(getattr(target, "__name__", type(target).__name__))
        if isinstance(target, type):
            target, options = _instantiate_class(target, options), {}
        self._call = getattr(target, "fit", target)
        if not callable(self._call):
            raise InputError(
                f"{self.name} is no estimator. Give a function of (cohort, rng), or a class with "
                "a method fit(self, cohort, rng)."
            )
        self.needs_truth = bool(getattr(target, "needs_truth", False))
        if method := getattr(target, "estimate_estimand", None):
            self.estimate_estimand = partial(self._call_estimand_method, method)
        self._keywords = options
        self._positional, self._named = _bind_arguments(self._call, options, self.name)

    def fit(self, cohort: Cohort, rng: np.random.Generator) -> Fit:
        positional = [_ARGUMENT_GETTERS[key](cohort, rng) for key in self._positional]
        named = {name: _ARGUMENT_GETTERS[key](cohort, rng) for name, key in self._named.items()}
        return convert_to_fit(self._call(*positional, **named, **self._keywords), self.name)

    def _call_estimand_method(self, method: Callable[..., object], *arguments: object) -> Interval:
        """Convert the result of `method`, which has any form that a parameter's estimate may."""
        result = convert_to_fit({"estimand": method(*arguments)}, self.name)
        columns = result.estimate, result.se, result.lower, result.upper
        return Interval(*(float(column[0]) for column in columns))

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.options.items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Plugin, (self.target, self.options)


def _instantiate_class(cls: type, options: Mapping[str, Any]) -> object:
    if issubclass(cls, Options):
        return cls.parse(options)
    _validate_options(dict(inspect.signature(cls).parameters), options, cls.__name__)
    with convert_user_errors(f"Creating {cls.__name__}"):
        return cls(**options)


def _bind_arguments(
    call: Callable[..., object], options: Mapping[str, Any], name: str
) -> tuple[list[str], dict[str, str]]:
    """Return the positional and keyword arguments. Unknown names get the cohort, then `rng`."""
    parameters = dict(inspect.signature(call).parameters)
    by_name = {key: key for key in parameters if key in _ARGUMENT_GETTERS and key not in options}
    has_data = bool({"cohort", "visits", "patients"} & by_name.keys())
    unbound = ["cohort"] * (not has_data) + ["rng"] * (not {"rng", "seed"} & parameters.keys())
    positional: list[str] = []
    for key, parameter in list(parameters.items()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional += unbound
        if parameter.kind > parameter.POSITIONAL_OR_KEYWORD or key in options:
            break
        if key not in by_name and not (unbound and parameter.default is parameter.empty):
            break
        positional.append(by_name.pop(key) if key in by_name else unbound.pop(0))
        del parameters[key]
    if not (has_data or "cohort" in positional):
        raise InputError(f"{name} must take the cohort, as in: def {name}(cohort, rng).")
    _validate_options({k: p for k, p in parameters.items() if k not in by_name}, options, name)
    return positional, by_name


def _validate_options(
    parameters: Mapping[str, inspect.Parameter], options: Mapping[str, Any], name: str
) -> None:
    kinds = {parameter.kind for parameter in parameters.values()}
    known = {k: p for k, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    errors = [
        f"{key}: unknown key. "
        + (suggest_choice(key, known) if known else f"{name} has no options.")
        for key in options
        if key not in known and inspect.Parameter.VAR_KEYWORD not in kinds
    ] + [
        f"{key}: this key is required by {name}."
        for key, parameter in known.items()
        if parameter.default is parameter.empty and key not in options
    ]
    if errors:
        raise InputError("\n".join(errors))


def _load_entry_point(name: str) -> object:
    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        hint = suggest_choice(name, [*ESTIMATORS, *sorted(installed.names)])
        raise InputError(f"There is no estimator '{name}'. {hint} Your own is file.py:name.")
    with convert_user_errors(f"Importing the installed estimator '{name}'"):
        return installed[name].load()

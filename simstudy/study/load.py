"""Loading a `Study` from a file, a shipped study's name or a dict."""

import inspect
import re
import tomllib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel

from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.estimands import ESTIMAND_PREFIX
from simstudy.core.limits import MAX_STUDY_BYTES, check_limit
from simstudy.core.model import check_marker_names
from simstudy.core.options import Options
from simstudy.core.protocols import Estimator, Generator
from simstudy.plugins import load_estimator, load_object
from simstudy.plugins.registry import get_built_in_generator
from simstudy.study.grid import expand_grid, flatten_table, merge_flat_tables
from simstudy.study.schema import StudyFile, StudySettings
from simstudy.study.shipped import find_study
from simstudy.study.study import Scenario, Study
lazy from simstudy.metrics.measures import MEASURES

StudySource = Study | str | Path | Mapping[str, Any]
_Errors = dict[str, None]
"""Distinct messages, in order."""
_MAX_ERRORS = 10


def load_study(source: StudySource) -> Study:
    """Read and validate a study.

    Parameters
    ----------
    source
        A shipped study's name, a TOML file, or a dict with a file's keys. A dict may contain
        objects instead of references.

    Returns
    -------
    Study
        The resolved `scenarios`, `estimators` and `settings`.

    Raises
    ------
    InputError
        With one line for each invalid key.
    """
    if isinstance(source, Study):
        return source
    if isinstance(source, Mapping):
        return build_study(source, Path.cwd())
    path = find_study(source)
    try:
        return build_study(read_toml(path), path.absolute().parent, path.absolute())
    except InputError as error:
        separator = "\n" if "\n" in str(error) else " "
        raise InputError(f"In {path.name}:{separator}{error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    check_limit(MAX_STUDY_BYTES, path.stat().st_size, "bytes", "Is this a study file?")
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise InputError("this is not UTF-8 text. Save it with the encoding UTF-8.") from None
    except RecursionError:
        raise InputError("its lists or tables are nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        match = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(match[1]) - 1].strip()[:200] if match else ""
        detail = f"{error}: {line!r}" if line else error
        raise InputError(f"this is not valid TOML. {detail}. {_suggest_toml_fix(line)}") from None


def _suggest_toml_fix(line: str) -> str:
    if not line.isascii():
        return "Retype the curly quotes, long dashes or no-break spaces from a word processor."
    if "\\" in line:
        return "Write paths with / in place of \\."
    return 'Text goes in "quotes", numbers are written as 0.5, and true and false in lower case.'


def build_study(table: Mapping[str, Any], directory: Path, path: Path | None = None) -> Study:
    """Build a study from its keys, reporting all errors in scenarios and estimators together."""
    file = StudyFile.parse(table)
    errors: _Errors = {}
    scenarios = _build_scenarios(file, directory, errors)
    estimators = _load_estimators(file, directory, errors)
    _check_measures(file, directory, errors)
    if errors:
        raise InputError("\n".join(_explain_misplaced_key(message, file) for message in errors))
    settings = StudySettings(**{key: getattr(file, key) for key in StudySettings.model_fields})
    unlisted = [
        x for name in file.estimands if (x := ESTIMAND_PREFIX + name) not in file.parameters
    ]
    settings = settings.model_copy(
        update={
            "contrast": _resolve_contrast(file, scenarios),
            "parameters": (*unlisted, *file.parameters),
        }
    )
    name = file.name or (path.stem if path else "study")
    return Study(name, scenarios, estimators, settings, file.measures, directory, table, path)


def build_generator(source: Any, values: Mapping[str, Any], directory: Path) -> Generator:
    """Build a generator from a name, class or instance, with dotted or nested `values`."""
    source = _resolve_generator(source, directory)
    values = merge_flat_tables(flatten_table(values, "scenario"))
    values = {
        key: _bind_components(value, f"scenario.{key}", directory) for key, value in values.items()
    }
    if not (inspect.isclass(source) or inspect.isroutine(source)):
        if not values:
            return _validate_generator(source)
        values = merge_flat_tables(
            flatten_table(_get_field_values(source), "scenario"), flatten_table(values, "scenario")
        )
        source = type(source)
    if inspect.isclass(source) and issubclass(source, Options):
        return _validate_generator(source.parse(values, "scenario"))
    return _validate_generator(_call_factory(source, values, "scenario"))


def vary_generator(study: Study, scenario: Scenario, values: Mapping[str, Any]) -> Generator:
    """Return the generator of a study's `scenario`, with other dotted or nested `values`."""
    generator = scenario.generator
    if isinstance(generator, BaseModel) or is_dataclass(generator) or not study.source:
        return build_generator(generator, values, study.directory)
    # The object does not expose its options, so they are taken from the study's keys.
    file = StudyFile.parse(study.source)
    (point,) = (point for point in expand_grid(file.grid) if point.name == scenario.name)
    base, changes = (flatten_table(table, "scenario") for table in (file.scenario, values))
    merged = merge_flat_tables(base, point.overrides, changes)
    return build_generator(file.generator, merged, study.directory)


def _build_scenarios(file: StudyFile, directory: Path, errors: _Errors) -> list[Scenario]:
    source = _resolve_generator(file.generator, directory)
    model = source if inspect.isclass(source) else type(source)
    base, scenarios = flatten_table(file.scenario, "scenario"), []
    for point in expand_grid(file.grid, getattr(model, "model_fields", ())):
        try:
            generator = build_generator(source, merge_flat_tables(base, point.overrides), directory)
            scenarios.append(Scenario(point.name, generator, point.factors))
        except InputError as error:
            varied = [".".join(key) for key in point.overrides]
            errors |= dict.fromkeys(
                _attribute_error_to_grid(line, varied) for line in str(error).splitlines()
            )
            if len(errors) >= _MAX_ERRORS:
                break
    return scenarios


def _resolve_contrast(file: StudyFile, scenarios: list[Scenario]) -> float | dict[str, float]:
    """Return a contrast for each marker. The default suits FEV1, so only the first has it."""
    responses = (getattr(scenario.generator, "response", None) for scenario in scenarios)
    markers = list(dict.fromkeys(n for x in responses if isinstance(x, tuple) for n in x))
    if len(markers) < 2:
        return file.contrast
    if isinstance(file.contrast, dict):
        check_marker_names("contrast", file.contrast, markers)
        return dict.fromkeys(markers, 1.0) | file.contrast
    if "contrast" in file.model_fields_set:
        return file.contrast
    return dict.fromkeys(markers, 1.0) | {markers[0]: file.contrast}


def _attribute_error_to_grid(message: str, varied: list[str]) -> str:
    """Make `message` refer to [grid] if the invalid key was set there."""
    key = message.partition(": ")[0].removeprefix("scenario.")
    if any(f"{name}.".startswith(f"{key}.") for name in varied):
        return message.replace("scenario.", "grid: ", 1)
    return message


def _explain_misplaced_key(message: str, file: StudyFile) -> str:
    """Replace an unknown-key `message` if the key is valid in another table."""
    location, is_unknown, _ = message.partition(": unknown key.")
    key = re.split(r"\.|: ", location)[-1]
    if is_unknown and key in StudyFile.model_fields.keys() - {"estimators"}:
        if not location.startswith("grid"):
            return f"{location}: this is a key of the whole study. Move it above the first [table]."
        return f"{location}: this is a key of the whole study. A grid varies those of [scenario]."
    if is_unknown and location.startswith("grid") and key in ("estimators", *file.estimators):
        return (
            f"{location}: a grid varies the keys of [scenario]. To vary an estimator's options, "
            'list it again under another name, with use = "joint" or the like.'
        )
    return message


def _load_estimators(file: StudyFile, directory: Path, errors: _Errors) -> dict[str, Estimator]:
    estimators = {}
    for name, entry in file.estimators.items():
        try:
            options = (
                merge_flat_tables(flatten_table(entry, ""))
                if isinstance(entry, Mapping)
                else {"use": entry}
            )
            estimators[name] = load_estimator(options.pop("use", name), options, directory)
        except InputError as error:
            for line in str(error).splitlines():
                starts_with_key = re.match(r"[\w.\[\]]+: ", line)
                errors[f"estimators.{name}{'.' if starts_with_key else ': '}{line}"] = None
    return estimators


def _check_measures(file: StudyFile, directory: Path, errors: _Errors) -> None:
    """Validate the measures now, since they are first used after all fits."""
    if not (file.measures or file.precision):
        return
    for name, measure in file.measures.items():
        try:
            if name in MEASURES:
                raise InputError("this is a built-in measure. Give yours another name.")
            if not callable(
                load_object(measure, directory) if isinstance(measure, str) else measure
            ):
                raise InputError('give a function, as "file.py:name".')
        except InputError as error:
            errors[f"measures.{name}: {error}"] = None
    if file.precision and (name := file.precision.measure) not in MEASURES:
        errors[f"precision.measure: there is no '{name}'. {suggest_choice(name, MEASURES)}"] = None


def _resolve_generator(source: Any, directory: Path) -> Any:
    if not isinstance(source, str):
        return source
    try:
        return load_object(source, directory) if ":" in source else get_built_in_generator(source)
    except InputError as error:
        raise InputError(f"generator: {error}") from None


def _bind_components(value: Any, location: str, directory: Path) -> Any:
    """Replace each table that has `use` by that callable, bound to the table's other keys."""
    if not isinstance(value, Mapping):
        return value
    table = {
        key: _bind_components(item, f"{location}.{key}", directory) for key, item in value.items()
    }
    if "use" not in table:
        return table
    use = table.pop("use")
    try:
        component = load_object(use, directory) if isinstance(use, str) else use
    except InputError as error:
        raise InputError(f"{location}.use: {error}") from None
    if inspect.isclass(component):
        return _call_factory(component, table, location)
    try:
        inspect.signature(component).bind_partial(**table)
    except TypeError as error:
        raise InputError(f"{location}: {error}.") from None
    return partial(component, **table) if table else component


def _call_factory(factory: Any, values: Mapping[str, Any], location: str) -> Any:
    try:
        return factory(**values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{location}: {error}") from None


def _get_field_values(generator: Any) -> dict[str, Any]:
    if isinstance(generator, BaseModel):
        return generator.model_dump(by_alias=True)
    if is_dataclass(generator):
        return {f.name: getattr(generator, f.name) for f in fields(generator) if f.init}
    raise InputError("generator: to set its values from the study, give its class.")


def _validate_generator(generator: Any) -> Generator:
    for method in ("simulate", "truth", "describe"):
        if not callable(getattr(generator, method, None)):
            raise InputError(
                f"generator: this {type(generator).__name__} has no method '{method}'. "
                "A generator has simulate(rng), truth(parameters) and describe()."
            )
    return cast("Generator", generator)

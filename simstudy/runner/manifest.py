"""The manifest of a run: the resolved study, its seeds and the library versions."""

import inspect
import json
import platform
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from simstudy.core.estimands import Estimand
from simstudy.core.hashing import hash_json, hash_sources
from simstudy.core.protocols import Estimator
from simstudy.core.version import __version__
from simstudy.plugins.references import convert_user_errors
from simstudy.plugins.registry import ESTIMATORS, GENERATORS
from simstudy.results.fit_store import FORMAT
from simstudy.study.json_data import convert_to_json_data
from simstudy.study.settings_hash import hash_settings
from simstudy.study.study import Scenario, Study

_LIBRARIES = ("numpy", "scipy", "pandas", "numba", "joblib")


def create_manifest(study: Study) -> dict[str, Any]:
    """Return a new manifest. Each estimator gets its `key` when its version is selected."""
    settings, generator = study.settings, study.scenarios[0].generator
    return {
        "format": FORMAT,
        "complete": False,
        "started": datetime.now(UTC).isoformat(),
        "shard": None,
        "study": {
            "name": study.name,
            **settings.model_dump(mode="json"),
            "generator": _get_built_in_name(generator, GENERATORS)
            or _get_name(study.source.get("generator", generator)),
            "measures": {k: v for k, v in study.measures.items() if isinstance(v, str)},
            "folder": str(study.directory),
            "source": _convert_to_json(study.source),
        },
        "scenarios": [_describe_scenario(study, scenario) for scenario in study.scenarios],
        "estimators": {name: _describe_estimator(study, name) for name in study.estimators},
        "estimands": {name: x.describe() for name, x in settings.estimands.items()},
        "versions": dict(_get_versions()),
        "earlier_versions": [],
    }


def compute_scenario_key(seed: int, scenario: Scenario) -> str:
    """Return a digest of what a scenario's cohorts depend on, with the order of its covariates."""
    return hash_json(seed, scenario.seed, hash_settings(scenario.generator, scenario.name))


def compute_settings_key(
    name: str, estimator: Estimator, estimands: Mapping[str, Estimand] = frozendict()
) -> str:
    """Return a digest of an estimator's name, options and user code, and of what it estimates."""
    targets = [hash_settings(item, "the estimands") for item in sorted(estimands.items())]
    return hash_json(name, hash_settings(estimator, name), *targets)


@cache
def get_build_id() -> str:
    """Return what determines the built-ins' numbers: simstudy's code and numerical libraries."""
    code = hash_sources(Path(__file__).parents[1])[:12]
    libraries = ", ".join(f"{name} {_get_versions()[name]}" for name in ("numpy", "scipy", "numba"))
    return f"simstudy {__version__} (code {code}) with {libraries}"


@cache
def _get_versions() -> dict[str, str]:
    return {
        "simstudy": __version__,
        "python": platform.python_version(),
        **{library: version(library) for library in _LIBRARIES},
        "system": f"{platform.system()} {platform.machine()}",
    }


def _describe_scenario(study: Study, scenario: Scenario) -> dict[str, Any]:
    key = compute_scenario_key(study.settings.seed, scenario)
    with convert_user_errors(f"Describing scenario '{scenario.name}'"):
        sentences = scenario.generator.describe()
    return {
        "name": scenario.name,
        "factors": convert_to_json_data(scenario.factors),
        "values": convert_to_json_data(scenario.generator),
        "description": [sentences] if isinstance(sentences, str) else list(sentences),
        "estimands": {name: asdict(x) for name, x in study.get_estimand_truths(scenario).items()},
        "seed": scenario.seed,
        "key": key,
        "replicates": study.settings.replicates,
    }


def _describe_estimator(study: Study, name: str) -> dict[str, Any]:
    estimator = study.estimators[name]
    target = getattr(estimator, "target", estimator)
    written = study.source.get("estimators")
    entry = written.get(name) if isinstance(written, Mapping) else None
    use = entry.get("use", entry.get("command", name)) if isinstance(entry, Mapping) else entry
    use = use if isinstance(use, list) else _get_name(use or target)
    return {
        "use": _get_built_in_name(estimator, ESTIMATORS) or use,
        "options": convert_to_json_data(getattr(estimator, "options", estimator)),
        "description": " ".join(inspect.cleandoc(target.__doc__ or "").split("\n\n")[0].split()),
        "settings_key": compute_settings_key(name, estimator, study.settings.estimands),
    }


def _get_built_in_name(component: object, references: Mapping[str, str]) -> str | None:
    suffix = f":{_get_name(component)}"
    names = (name for name, reference in references.items() if reference.endswith(suffix))
    return next(names, None) if type(component).__module__.startswith("simstudy.") else None


def _get_name(component: object) -> str:
    default = component if isinstance(component, str) else type(component).__name__
    return getattr(component, "__name__", default)


def _convert_to_json(source: Mapping[str, Any]) -> Any:
    """Return `source` as JSON data, or None if it contains Python objects."""
    try:
        return json.loads(json.dumps(source, allow_nan=False)) or None
    except TypeError, ValueError:
        return None

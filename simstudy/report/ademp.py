"""The design of a study in the ADEMP structure: mechanisms, estimands and methods."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

import pandas as pd

from simstudy.core.errors import format_list
from simstudy.core.estimands import ESTIMAND_PREFIX
from simstudy.core.parameters import ParameterKey, parse_parameter_names
from simstudy.rendering.rounding import format_cell, format_with_mcse
from simstudy.rendering.tables import FormattedTable
from simstudy.report.results import Results
from simstudy.report.tables import (
    NO_TRUTH,
    build_scenario_labels,
    describe_condition,
    find_missing_reasons,
    format_level,
)

_MAX_SENTENCES = 80
_DESCRIPTIONS = {
    r"assoc\.value": "the log hazard ratio per unit of the latent marker's current value",
    r"assoc\.observed": "the log hazard ratio per unit of the marker's last observed value",
    r"assoc\.slope": "the log hazard ratio per unit of the marker's current slope",
    r"assoc\.area": "the log hazard ratio per unit of area under the marker (cumulative)",
    r"assoc\.lagged": "the log hazard ratio per unit of the marker's lagged value",
    r"assoc\.shared_.+": "the log hazard ratio per unit of a shared random effect",
    r"assoc\.frailty": "the log hazard ratio per unit of the recurrent events' log frailty",
    r"assoc\.log_sigma": "the log hazard ratio per unit of a patient's log error SD",
    r"assoc\..+:.+": "the interaction of an association with a covariate",
    r"marker\.intercept": "the marker's mean when time and the covariates are 0",
    r"marker\.time": "the marker's mean change for each unit of time, when the covariates are 0",
    r"marker\..+": "a fixed effect on the marker",
    r"hazard\..+": "the log hazard ratio for a covariate",
    r"baseline\..+": "a coefficient of the log baseline hazard",
    r"sigma": "the SD of measurement error",
    r"errors\.serial": "the proportion of the error variance that is serially correlated",
    r"errors\.range": "the time over which the serial correlation falls by a factor of e",
    r"errors\.df": "the degrees of freedom of the Student-t errors",
    r"errors\.size": "the negative binomial size: the variance is mean + mean^2 / size",
    r"sd\.frailty": "the SD of the recurrent events' log frailty",
    r"sd\.log_sigma": "the SD, between patients, of the log error SD",
    r"sd\..+": "the SD of a random effect",
    r"corr\..+": "the correlation of two random effects",
}


def build_factor_table(results: Results) -> FormattedTable:
    """Tabulate the factors of the grid and their levels."""
    rows = [
        (name, format_list(column.drop_duplicates().map(format_level), 40))
        for name, column in results.factors.astype(object).items()
    ]
    caption = f"The factors that make up the {len(results.factors):,} scenarios."
    return FormattedTable(pd.DataFrame(rows, columns=["Factor", "Levels"]), caption, 2)


def describe_mechanisms(results: Results) -> list[tuple[str, str]]:
    """Return ``(condition, sentence)`` for each distinct sentence of the scenario descriptions."""
    scenario_names: dict[str, list[str]] = {}
    positions: dict[str, float] = {}
    scenarios = results.origin.manifest.get("scenarios", [])
    for scenario in scenarios:
        aligned = _align_sentences(scenario["description"], scenarios[0]["description"])
        for position, sentence in aligned:
            scenario_names.setdefault(sentence, []).append(scenario["name"])
            positions.setdefault(sentence, position)
    selected = sorted(scenario_names, key=lambda text: -len(scenario_names[text]))[:_MAX_SENTENCES]
    selected.sort(key=positions.__getitem__)
    labels = build_scenario_labels(results)
    sentences = [(_describe_condition(labels, scenario_names[text]), text) for text in selected]
    note = f"The other {len(scenario_names) - len(selected):,} variations are in manifest.json."
    return [*sentences, ("", note)] if len(scenario_names) > len(selected) else sentences


def _align_sentences(
    sentences: Sequence[str], reference: Sequence[str]
) -> Iterator[tuple[float, str]]:
    """Yield each sentence with the index of its counterpart in `reference`.

    An additional sentence is halfway between two indices, so it follows the one that it refers to.
    """
    for _, start, stop, first, last in SequenceMatcher(None, reference, sentences).get_opcodes():
        for index, sentence in enumerate(sentences[first:last], start):
            yield min(index, stop - 0.5), sentence


def _describe_condition(labels: pd.DataFrame, names: list[str]) -> str:
    if len(set(names)) == len(labels):
        return ""
    condition = describe_condition(labels, names)
    return f"Where {condition}" if condition else f"In {len(set(names)):,} of the scenarios"


def build_estimand_table(results: Results) -> FormattedTable:
    """Tabulate the primary parameters with their interpretations and true values."""
    keys = {key.name: key for key in parse_parameter_names(results.parameters)}
    definitions = results.origin.manifest.get("estimands", {})
    rows = []
    for name in results.primary_parameters:
        estimand = name.removeprefix(ESTIMAND_PREFIX)
        is_defined = name != estimand and estimand in definitions
        meaning = definitions[estimand] if is_defined else _describe_parameter(keys[name])
        rows.append((name, meaning, _describe_truths(results, name)))
    cells = pd.DataFrame(rows, columns=["Parameter", "Meaning", "Truth"])
    cells = cells if any(cells["Meaning"]) else cells.drop(columns="Meaning")
    return FormattedTable(cells, "The primary estimands.", len(cells.columns))


def _describe_truths(results: Results, parameter: str) -> str:
    """List the true values, with the Monte Carlo SE of each that is computed by simulation."""
    simulated = [
        (truth["value"], truth["mcse"])
        for scenario in results.origin.manifest.get("scenarios", [])
        for name, truth in scenario.get("estimands", {}).items()
        if ESTIMAND_PREFIX + name == parameter and truth["mcse"]
    ]
    scores = results.get_scores(parameter)
    truths = scores.loc[scores["measure"] == "truth", "value"].sort_values().unique()
    if not len(truths):
        return "none: only its mean and SD are shown"
    if simulated:
        texts = dict.fromkeys(format_with_mcse(*truth) for truth in sorted(simulated))
        return f"{format_list(texts, 8)}; simulated, with Monte Carlo SEs in brackets"
    is_partial = NO_TRUTH in find_missing_reasons(scores, "truth").values()
    text = format_list(dict.fromkeys(map(format_cell, truths)), 8)
    return text + "; none where the model has no such parameter" * is_partial


def _describe_parameter(key: ParameterKey) -> str:
    name = key._replace(process="", marker="").name
    matches = (text for pattern, text in _DESCRIPTIONS.items() if re.fullmatch(pattern, name))
    description, scope = next(matches, ""), ", ".join(filter(None, [key.process, key.marker]))
    return f"{scope}: {description}" if scope and description else description


def describe_methods(results: Results) -> list[tuple[str, str, str]]:
    """Return ``(name, description, options)`` for each estimator, without docstring markup."""
    entries = results.origin.manifest.get("estimators", {})
    methods = []
    for name in results.estimators:
        entry = entries.get(name, {})
        use = {"use": entry["use"]} if entry.get("use", name) != name else {}
        options = entry.get("options")
        settings = _format_options(use | (options if isinstance(options, dict) else {}))
        description = re.sub(r"(`+)(.+?)\1", r"\2", entry.get("description", ""))
        methods.append((name, description, ", ".join(settings)))
    return methods


def _format_options(options: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _format_options(value, f"{prefix}{key}.")
        elif value is not None and (value != [] or "association" in prefix + key):
            yield f"{prefix}{key} = {json.dumps(value, ensure_ascii=False)}"

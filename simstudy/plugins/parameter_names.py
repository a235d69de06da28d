"""Detection of misspelled parameter names, whose estimates would be absent from every table."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from difflib import SequenceMatcher, get_close_matches

from simstudy.core.errors import InputError
from simstudy.core.parameters import ParameterKey, parse_parameter_names

_STRUCTURES = ("value", "slope", "area", "lagged")
_STANDARD_NAMES = (
    *(f"assoc.{structure}" for structure in _STRUCTURES),
    *("marker.intercept", "marker.time", "sigma", "sd.intercept", "sd.time"),
)
_COVARIATE_PREFIXES = ("hazard.", "marker.", "marker.time:")
_MARKER_BLOCKS = ("marker", "sigma", "sd", "assoc")
_MIN_SIMILARITY = 0.8
"""`difflib`'s ratio: 0.8 for `simga` and `sigma`, 0.73 for `assoc.slope` and `assoc.value`."""
_MIN_SUFFIX_SIMILARITY = 0.6
"""Of the last words, because a long shared prefix such as `marker.time:` inflates the ratio."""
NAME_PATTERN = re.compile(
    r"sigma|(sigma|marker|hazard|assoc|baseline|sd|corr|errors|estimand|extra)\..+"
)


def check_parameter_names(
    names: Sequence[str],
    estimator_name: str,
    get_truths: Callable[[Sequence[str]], Mapping[str, float]],
    study_parameters: Collection[str] = (),
    covariates: Collection[str] = (),
    markers: Collection[str] = (),
) -> None:
    """Raise an error if a plug-in reports an estimate under a misspelled name.

    A name is accepted if it has a true value, is in `study_parameters` or starts with ``extra.``.
    Any other name is misspelled if it resembles a scored name that the fit lacks.

    Parameters
    ----------
    names
        The parameter names of one fit.
    estimator_name
        The estimator's name in the error message.
    get_truths
        Returns the scenario's true values for the parameter names of one fit.
    study_parameters
        The study's `parameters` key.
    covariates
        The cohort's covariate names.
    markers
        The cohort's markers, if it has several.

    Raises
    ------
    InputError
        With one line for each misspelled name.
    """
    standard = [*_STANDARD_NAMES]
    standard += [prefix + covariate for prefix in _COVARIATE_PREFIXES for covariate in covariates]
    known = {*standard, *study_parameters, *get_truths(names)}
    known.update(*(qualify_parameter_names(standard, marker) for marker in markers))
    absent = sorted(known - set(names))
    unknown = [name for name in names if name not in known and not name.startswith("extra.")]
    corrections = {}
    for name in unknown:
        for candidate in _find_similar_names(name, absent, markers):
            corrected = [candidate if other == name else other for other in names]
            if candidate in study_parameters or candidate in get_truths(corrected):
                corrections[name] = f"Did you mean '{candidate}'?"
                break
    if study_parameters and known.isdisjoint(names):
        hint = f"The study's `parameters` are {', '.join(study_parameters)}."
        corrections = {n: hint for n in unknown if not NAME_PATTERN.fullmatch(n)} | corrections
    if errors := [
        f"The estimator '{estimator_name}' returned '{name}', which has no true value. {hint} If "
        f"it is another quantity, name it 'extra.{name}', or add it to the study's `parameters`."
        for name, hint in corrections.items()
    ]:
        raise InputError("\n".join(errors))


def qualify_parameter_names(names: Sequence[str], marker: str) -> list[str]:
    """Return the names that a one-marker model's parameters have in a model with several."""

    def qualify_key(key: ParameterKey) -> ParameterKey:
        if key.block == "corr":
            return key._replace(effects=tuple(f"{marker}.{effect}" for effect in key.effects))
        return key._replace(marker=marker) if key.block in _MARKER_BLOCKS else key

    return [qualify_key(key).name for key in parse_parameter_names(names)]


def _find_similar_names(
    name: str, candidates: Sequence[str], markers: Collection[str]
) -> Iterator[str]:
    (key,) = parse_parameter_names([name], markers=markers)
    is_association = key.block == "assoc" and key.term in (*_STRUCTURES, "observed", "shared")
    if is_association and not key.process:
        return  # a valid interaction, such as assoc.value:sex
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    for match in get_close_matches(name.strip().lower(), by_lower_case, cutoff=_MIN_SIMILARITY):
        # Another term, as in marker.time:age, or another process, as in hazard.death.severe.
        is_extension = any(name.count(mark) > match.count(mark) for mark in ".:")
        if is_extension and NAME_PATTERN.fullmatch(name):
            continue
        first, second = (re.split(r"[.:_ ]", text.strip().lower())[-1] for text in (name, match))
        if SequenceMatcher(None, first, second).ratio() >= _MIN_SUFFIX_SIMILARITY:
            yield by_lower_case[match]
    if name.lower().startswith("assoc") and not is_association:
        labels = [marker for marker in markers if marker.lower() in name.lower()] or [""]
        if (value_name := ParameterKey("assoc", "value", marker=labels[0]).name) in candidates:
            yield value_name

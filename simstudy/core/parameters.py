"""Structured keys of parameters, with the only formatter and the only parser of their names."""

import re
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

type ParameterBlock = Literal[
    "marker", "sigma", "errors", "sd", "corr", "baseline", "hazard", "assoc", ""
]

PRODUCT_SEPARATOR = re.compile(r"(?<!:):(?!:)(?![^()\[\]]*[)\]])")
"""A colon between the factors of a design column, outside any call or level."""
_PROCESS_PATTERN = re.compile(
    r"assoc\.([^:(]+?)\.(?:value|slope|area|lagged|observed|log_sigma|frailty|shared_.+)(?::.+)?"
    r"|baseline\.([^\[]+)\.\w+(?:\[.*)?"
)
_MARKER_PATTERN = re.compile(r"(?:marker|sd)\.([^:]+)\.intercept")


class ParameterKey(NamedTuple):
    """The identity of a parameter. `name` is its spelling in fits, truths and tables."""

    block: ParameterBlock
    """Empty for a name outside the convention, which is then all in `term`."""
    term: str = ""
    """A design column, a baseline's column or an association structure."""
    effects: tuple[str, ...] = ()
    """The random effects of an SD, a correlation or a shared-effect association.

    With several markers, each effect of a correlation starts with its marker: ``bmi.time``.
    """
    process: str = ""
    """A cause, "recurrent", "dropout" or "visits"; empty for a marker and a composite event."""
    modifier: str = ""
    """The design column that an association interacts with."""
    stratum: str = ""
    marker: str = ""
    """The marker, in a model that has several."""

    @property
    def subject(self) -> str:
        """The term and effects, such as ``age``, ``shared_time`` or ``intercept.time``."""
        return "_".join([self.term, *self.effects]) if self.term else ".".join(self.effects)

    @property
    def name(self) -> str:
        name = ".".join(filter(None, [self.block, self.process, self.marker, self.subject]))
        return (
            name + (self.modifier and f":{self.modifier}") + (self.stratum and f"[{self.stratum}]")
        )

    @property
    def is_hazard_coefficient(self) -> bool:
        """Whether it multiplies a covariate or an association structure in a log hazard."""
        return self.block in ("hazard", "assoc")


def parse_parameter_names(
    names: Collection[str], causes: Iterable[str] = (), markers: Iterable[str] = ()
) -> tuple[ParameterKey, ...]:
    """Parse names from a plug-in, a user or a stored table. Built-in models supply their keys.

    Parameters
    ----------
    names
        All parameter names of one fit. Together they distinguish a process or a marker from a
        covariate whose name contains a dot.
    causes, markers
        Further processes, and the markers of a model that has several, if they are known.

    Returns
    -------
    tuple of ParameterKey
        One key for each name, such that ``key.name == name``.
    """
    markers = {*markers, *(name[len("sigma.") :] for name in names if name.startswith("sigma."))}
    markers.update(match[1] for match in map(_MARKER_PATTERN.fullmatch, names) if match)
    processes = set(causes)
    for match in filter(None, map(_PROCESS_PATTERN.fullmatch, names)):
        prefix = match[1] or match[2]
        suffixes = [marker for marker in markers if f".{prefix}".endswith(f".{marker}")]
        processes.add(prefix.removesuffix(max(suffixes, key=len, default="")).removesuffix("."))
    sd_keys = (_parse_name(name, (), markers, ()) for name in names if name.startswith("sd."))
    effects = {".".join(filter(None, [key.marker, key.subject])) for key in sd_keys}
    keys = ((name, _parse_name(name, processes, markers, effects)) for name in names)
    return tuple(key if key.name == name else ParameterKey("", name) for name, key in keys)


def _parse_name(
    name: str, processes: Collection[str], markers: Collection[str], effects: Collection[str]
) -> ParameterKey:
    block, _, label = name.partition(".")
    process = marker = ""
    if block in ("baseline", "hazard", "assoc"):
        process, label = _split_prefix(label, processes)
    if block not in ("baseline", "hazard", "corr"):
        marker, label = _split_prefix(label, markers)
    match block:
        case "sigma":
            key = ParameterKey(block, marker=label)
        case "marker" | "errors" | "hazard" if label:
            key = ParameterKey(block, label)
        case "sd" if label:
            key = ParameterKey(block, effects=(label,))
        case "corr" if label:
            first, second = _split_prefix(label, effects)
            key = ParameterKey(block, effects=(first, second) if first else (*label.split(".", 1),))
        case "baseline" if label:
            column, _, stratum = label.partition("[")
            key = ParameterKey(block, column, stratum=stratum.removesuffix("]"))
        case "assoc" if label.startswith("shared_"):
            effect, *factors = PRODUCT_SEPARATOR.split(label.removeprefix("shared_"))
            # A random effect can itself be a product, as in `shared_time:severe`.
            while factors and f"{marker}.{effect}:{factors[0]}".removeprefix(".") in effects:
                effect += f":{factors.pop(0)}"
            key = ParameterKey(block, "shared", (effect,), modifier=":".join(factors))
        case "assoc" if label:
            structure, _, modifier = label.partition(":")
            key = ParameterKey(block, structure, modifier=modifier)
        case _:
            return ParameterKey("", name)
    return key._replace(process=process, marker=marker or key.marker)


def _split_prefix(label: str, prefixes: Iterable[str]) -> tuple[str, str]:
    """Split off the longest of `prefixes` that `label` starts with, and the dot after it."""
    prefix = max((x for x in prefixes if label.startswith(f"{x}.")), key=len, default="")
    return prefix, label.removeprefix(f"{prefix}.")

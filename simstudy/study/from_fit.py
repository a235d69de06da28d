"""A scenario whose truth is a joint model that was fitted to the user's own cohort."""

import json
import keyword
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from math import isnan
from pathlib import Path
from typing import Any

from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit
from simstudy.core.model import check_marker_names
from simstudy.core.parameters import ParameterKey
from simstudy.formula.design import Design
from simstudy.formula.factor import Factor
from simstudy.formula.levels import sort_levels
from simstudy.formula.syntax import Call, Name, Node, format_node, parse_syntax
from simstudy.io.files import check_overwrite, write_atomically
from simstudy.models.hazard import Hazard
from simstudy.models.joint import JointModel
from simstudy.models.markers import FRAILTY, LOG_SIGMA
from simstudy.models.processes import COMPOSITE, RECURRENT
from simstudy.simulation.cf import CysticFibrosis
from simstudy.simulation.scenario import REFERENCE_TABLES, RESERVED_NAMES
from simstudy.study.empirical_design import (
    estimate_design,
    estimate_distribution,
    estimate_episode,
    estimate_measurement,
    estimate_recurrence_duration,
)
from simstudy.study.grid import flatten_table, merge_flat_tables
from simstudy.study.onset_columns import estimate_onset_columns

_REFERENCE_COVARIATES = ("age_c", "severe")
_QUESTION = "In cohorts like ours, how well does each estimator recover the fitted model?"
_NOTE = """\
# The truth is a fitted joint model. Covariates are drawn independently of each other, from their
# proportions or quantiles in the cohort. Visits and censoring imitate the cohort's.
"""


def scenario_from_fit(fit: Fit, cohort: Cohort | None = None) -> dict[str, Any]:
    """Return a scenario that simulates cohorts like the fitted one.

    Parameters
    ----------
    fit
        A joint fit that has converged. Its estimates become the true values.
    cohort
        The source of covariates, visits and follow-up. By default, the fit's cohort.

    Returns
    -------
    dict
        The keys of a `cf` scenario.

    Raises
    ------
    InputError
        If the fit is not a converged joint fit, its cohort is missing, or a time-varying
        covariate is not a 0/1 indicator with at most one episode for each patient.
    """
    return _ScenarioBuilder(fit, cohort).build_scenario()


def study_from_fit(
    fit: Fit,
    path: str | Path | None = None,
    cohort: Cohort | None = None,
    overwrite: bool = False,
    contrast: float | Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Return a study of `scenario_from_fit`'s scenario, to give to `run`.

    Parameters
    ----------
    fit
        A joint fit that has converged.
    path
        A TOML file to write the study to.
    cohort
        The fit's cohort, which a saved fit does not hold.
    overwrite
        Whether to replace an existing file.
    contrast
        The marker difference for hazard ratios, or a mapping by marker. By default, that of the
        fit's table.

    Returns
    -------
    dict
        The keys of a study file.

    Raises
    ------
    InputError
        If `scenario_from_fit` raises it, or the file exists.
    """
    check_overwrite(path, overwrite=overwrite)
    builder = _ScenarioBuilder(fit, cohort)
    study = {
        "title": "A study from a fitted model",
        "question": _QUESTION,
        "replicates": 200,
        "contrast": builder.resolve_contrast(fit, contrast),
        "scenario": builder.build_scenario(),
        "estimators": builder.build_estimators(),
    }
    if path is not None:
        with write_atomically(path) as temporary:
            temporary.write_text(_NOTE + "\n".join(_format_toml(study)) + "\n", encoding="utf-8")
    return study


class _ScenarioBuilder:
    def __init__(self, fit: Fit, cohort: Cohort | None) -> None:
        cohort = fit.cohort if cohort is None else cohort
        if not isinstance(fit.model, JointModel) or not fit.converged:
            raise InputError("A scenario can be made only from a joint fit that has converged.")
        if cohort is None:
            raise InputError("This fit holds no data, as it was saved. Give its cohort too.")
        self.model, self.cohort = fit.model, cohort
        self.estimates = fit.estimate.tolist()
        self.hazards = {hazard.process: hazard for hazard in self.model.hazards}
        self.causes = self.model.causes if len(self.model.causes) > 1 else ()
        self.markers = self.model.specification.markers
        self.responses = [marker.response for marker in self.markers.submodels]
        self.names = _sanitize_names(
            [*self.responses, *self.model.variables, *self.causes],
            {*RESERVED_NAMES, *self.markers.time_varying.intersection(_REFERENCE_COVARIATES)},
        )
        self.labels = [label and self.names[label] for label in self.markers.labels]
        strata = self.model.hazards[0].strata
        self.strata = strata and self.names[strata.variables[0]]

    def resolve_contrast(
        self, fit: Fit, contrast: float | Mapping[str, float] | None
    ) -> float | dict[str, float]:
        if not isinstance(contrast, Mapping | None):
            return contrast
        check_marker_names("contrast", contrast or (), self.responses)
        scales = fit.ratio_context.markers if fit.ratio_context else {}
        contrasts = {name: scale.contrasts["value"] for name, scale in scales.items()}
        contrasts.update(contrast or {})
        return self._index_by_marker([contrasts.get(name, 10.0) for name in self.responses])

    def build_scenario(self) -> dict[str, Any]:
        factors = (factor for design in self.model.designs for factor in design.factors)
        coded = {name for factor in factors for name in factor.expression.category_variables}
        covariates = {
            self.names[name]: estimate_distribution(self.cohort.covariates[name], name in coded)
            for name in self.model.variables
            if name not in self.markers.time_varying
        }
        paths = {
            self.names[name]: estimate_episode(self.cohort, name)
            for name in sorted(self.markers.time_varying)
        }
        keys: dict[str, Any] = {
            "response": self.labels if len(self.labels) > 1 else self.names[self.responses[0]],
            **estimate_design(self.cohort, self.model.processes, self.names),
            **{f"covariates.{name}": False for name in _REFERENCE_COVARIATES},
            **{f"covariates.{name}": table for name, table in covariates.items()},
            **{f"time_varying.{name}": table for name, table in paths.items()},
            "centre": self._index_by_marker(self.markers.centres),
        }
        keys |= estimate_onset_columns(self.cohort, self.model.designs, self.names)
        for marker in self.markers.submodels:
            if measurement := estimate_measurement(self.cohort, marker):
                keys[f"measurement.{self.names[marker.response]}"] = measurement
        families = [marker.family.name for marker in self.markers.submodels]
        if set(families) != {"gaussian"}:
            keys["family"] = self._index_by_marker(families)
        if RECURRENT in self.hazards:
            keys[RECURRENT] = self._get_recurrent_options()
            keys[RECURRENT] |= estimate_recurrence_duration(self.cohort)
            # The default would add the covariates of the recurrent hazard.
            keys["analysis.hazard"] = self._format_formula(self.model.hazards[0].covariates)
        if self.causes:
            keys["causes"] = [self.names[cause] for cause in self.causes]
        if self.strata:
            keys["strata"] = self.strata
        if self.model.lag:
            keys["lag"] = self.model.lag
        for process, hazard in self.hazards.items():
            if hazard.baseline.knots:
                prefix = "" if process == COMPOSITE else f"{self.names.get(process, process)}."
                keys[f"baseline.{prefix}knots"] = list(hazard.baseline.knots)
        available = {"intercept", "time", "value", *covariates, *paths}
        for table, terms in REFERENCE_TABLES.items():  # or they would keep their reference values
            for term in terms:
                if table != "corr" and set(term.split(":")) <= available:
                    label = "" if table == "hazard" else self.labels[0]
                    keys[".".join(filter(None, [table, label, term]))] = False
        for key, value in zip(self.model.specification.keys, self.estimates, strict=True):
            is_undefined = key.block == "corr" and isnan(value)
            keys[self._rename_key(key).name] = 0.0 if is_undefined else value
        CysticFibrosis.parse(merge_flat_tables(flatten_table(keys, "scenario")), "scenario")
        return keys

    def build_estimators(self) -> dict[str, Any]:
        shared: dict[str, Any] = {"competing": True} if self.causes else {}
        shared |= {"strata": self.strata} if self.strata else {}
        joint = self._get_hazard_options(self.model.hazards[0]) | shared
        joint |= {"lag": self.model.lag} if self.model.lag else {}
        joint |= {"correlated": False} if self.markers.is_block_diagonal else {}
        for hazard in self.model.hazards[len(self.model.causes) :]:
            formula = self._format_formula(hazard.covariates)
            joint[hazard.process] = self._get_hazard_options(hazard) | {"hazard": formula}
        if RECURRENT in self.hazards:
            joint[RECURRENT] |= self._get_recurrent_options()
        markers = {self.names[marker.response]: marker for marker in self.markers.submodels}
        if names := [name for name, marker in markers.items() if marker.has_variability]:
            joint["variability"] = names
        if names := [name for name, marker in markers.items() if marker.has_serial_errors]:
            joint["serial"] = dict.fromkeys(names, "exponential")
        # The comparators need continuous, uncensored markers, and treat each as Gaussian.
        if self.cohort.censoring or not all(x.family.has_sigma for x in markers.values()):
            return {"joint": joint}
        if any(x.family.name != "gaussian" for x in markers.values()):
            shared["family"] = "gaussian"
        return {"joint": joint, "two_stage": shared, "last_value": shared}

    def _get_recurrent_options(self) -> dict[str, Any]:
        """Return the options that the generator and the estimator share."""
        time_scale = "gap" if self.hazards[RECURRENT].is_gap_time else "calendar"
        return {"time_scale": time_scale, "frailty": self.markers.has_frailty}

    def _get_hazard_options(self, hazard: Hazard) -> dict[str, Any]:
        associations: list[list[str]] = [[] for _ in self.labels]
        for structure, modifier, index in hazard.associations:
            terms = self._format_formula(modifier).split(" + ") if modifier else [""]
            associations[index] += [f"{structure.name}:{term}".removesuffix(":") for term in terms]
        return {
            "baseline": hazard.baseline.name,
            "association": self._index_by_marker(associations),
        }

    def _index_by_marker[T](self, values: Sequence[T]) -> T | dict[str, T]:
        """Return the only marker's value, or a table by marker."""
        return values[0] if len(values) == 1 else dict(zip(self.labels, values, strict=True))

    def _rename_key(self, key: ParameterKey) -> ParameterKey:
        """Return `key` with sanitized column names, and with each spline's knots written out."""
        # Each design has its own knots, even for a term that another design also has.
        hazard = self.hazards.get(key.process or COMPOSITE)
        marker = self.markers.submodels[self.responses.index(key.marker) if key.marker else 0]
        effects = {FRAILTY: FRAILTY} | self._map_effects(marker.random)
        if key.block == "corr" and len(self.labels) > 1:
            effects = {
                f"{submodel.response}.{name}": f"{label}.{new_name}"
                for label, submodel in zip(self.labels, self.markers.submodels, strict=True)
                for name, new_name in self._map_effects(submodel.random).items()
            }
        term_design = hazard.covariates if hazard and key.block == "hazard" else marker.fixed
        modifiers = [x.modifier for x in hazard.associations if x.modifier] if hazard else []
        terms = self._map_columns(term_design) if key.block in ("marker", "hazard") else {}
        return key._replace(
            term=terms.get(key.term, key.term),
            effects=tuple(effects[name] for name in key.effects),
            marker=key.marker and self.names[key.marker],
            process=self.names.get(key.process, key.process),
            modifier=self._map_columns(*modifiers).get(key.modifier, ""),
        )

    def _map_effects(self, random: Design) -> dict[str, str]:
        return {LOG_SIGMA: LOG_SIGMA} | self._map_columns(random)

    def _map_columns(self, *designs: Design) -> dict[str, str]:
        """Return the scenario's name for each column of `designs`."""
        return {
            name: ":".join(starmap(self._format_column, product)) or name
            for design in designs
            for name, product in zip(design.names, design.products, strict=True)
        }

    def _format_column(self, factor: Factor, index: int) -> str:
        suffix = factor.names[index].removeprefix(factor.expression.label)
        return self._format_factor(factor) + suffix

    def _format_formula(self, design: Design) -> str:
        products = filter(None, design.products)
        terms = (":".join(self._format_factor(factor) for factor, _ in parts) for parts in products)
        return " + ".join(dict.fromkeys(terms))

    def _format_factor(self, factor: Factor) -> str:
        """Return the factor with sanitized column names and its data-dependent arguments."""
        expression = factor.expression
        text, coding = format_node(self._rename_columns(expression.node)), expression.coding
        if factor.knots:
            low, *inner, high = factor.knots
            return f"{coding}({text}, knots={inner}, bounds={[low, high]})"
        if factor.recurrence:
            alpha, norm2 = map(list, factor.recurrence)
            if coding == "scale":
                return f"scale({text}, {alpha[0]}, {norm2[-1] ** 0.5})"
            return f"poly({text}, {len(alpha)}, coefs=list(alpha={alpha}, norm2={norm2}))"
        if not expression.is_column:
            text = format_node(self._rename_columns(parse_syntax(expression.text)))
        # A simulated column declares neither a level order nor that it is logical.
        is_declared = isinstance(expression.node, Name) and not expression.arguments
        if is_declared and factor.levels and factor.levels[0] != sort_levels(factor.levels)[0]:
            return f"C({self.names[expression.variables[0]]}, reference={factor.levels[0]!r})"
        columns = (part for d in self.model.designs for parts in d.products for part in parts)
        is_logical = factor.is_logical and is_declared and (factor, 0) in columns
        return f"I({text} == 1)" if is_logical else text

    def _rename_columns(self, node: Node) -> Node:
        if isinstance(node, Call):
            return replace(node, arguments=tuple(map(self._rename_columns, node.arguments)))
        return Name(self.names.get(node.name, node.name)) if isinstance(node, Name) else node


def _sanitize_names(names: Iterable[str], reserved: Collection[str]) -> dict[str, str]:
    """Map names such as "Age (years)" to valid scenario keys, such as Age_years."""
    sanitized: dict[str, str] = {}
    for name in dict.fromkeys(names):
        new = name if name.isidentifier() else re.sub(r"\W+", "_", name, flags=re.A).strip("_")
        new = new if new.isidentifier() else f"x{new}"
        while new.lower() in reserved or keyword.iskeyword(new) or new in sanitized.values():
            new += "_"
        sanitized[name] = new
    return sanitized


def _format_toml(study: Mapping[str, Any]) -> Iterator[str]:
    tables = {
        "": {key: value for key, value in study.items() if key not in ("scenario", "estimators")}
    }
    tables["\n[scenario]"] = study["scenario"]
    tables |= {f"\n[estimators.{name}]": keys for name, keys in study["estimators"].items()}
    for header, table in tables.items():
        yield header
        yield from (_format_assignment(key, value) for key, value in table.items())


def _format_assignment(key: str, value: Any) -> str:
    """Format a TOML assignment. JSON numbers, strings and lists are valid TOML."""
    if isinstance(value, dict):
        text = "{ " + ", ".join(_format_assignment(*item) for item in value.items()) + " }"
    else:
        text = json.dumps(value, ensure_ascii=False)
    key = key if re.fullmatch("[a-z_]+", key) else json.dumps(key, ensure_ascii=False)
    return f"{key} = {text}"

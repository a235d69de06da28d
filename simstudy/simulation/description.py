"""The description of a data-generating mechanism, for reports."""

import math
from collections.abc import Iterable, Iterator, Mapping

from simstudy.simulation.distributions import ErrorSpec, RandomEffectsSpec, Sampler, VariableSpec
from simstudy.simulation.hazard import HazardProcess, TrueBaseline
from simstudy.simulation.mechanism import Mechanism
from simstudy.simulation.patients import TrueMarker
from simstudy.simulation.scenario import (
    DISCONTINUATION,
    FRAILTY,
    LOG_SIGMA,
    RECURRENT,
    ScheduleSpec,
    VisitSpec,
)
from simstudy.simulation.terms import ScenarioTerm

_FROM_PLUGIN = "from the user's function"


def describe_mechanism(mechanism: Mechanism, patient_count: int) -> Iterator[str]:
    yield from _describe_design(mechanism, patient_count)
    yield from _describe_switches(mechanism)
    yield from _describe_markers(mechanism)
    yield from _describe_events(mechanism)
    yield from _describe_recurrences(mechanism)
    yield from _describe_discontinuation(mechanism)
    yield from _describe_observation(mechanism)
    yield from _describe_measurement(mechanism)


def _describe_design(mechanism: Mechanism, patient_count: int) -> Iterator[str]:
    scenario = mechanism.scenario
    duration = f"followed for up to {scenario.follow_up:g} years"
    if scenario.recruitment:
        duration = f"recruited uniformly over {scenario.recruitment:g} years"
        duration += f", in a study of {scenario.follow_up:g} years"
    yield f"{patient_count:,} patients are {duration}."
    if scenario.entry is not None:
        yield f"The time of entry is {_format_variable(scenario.entry)}, with left truncation."
        if scenario.conditional_on_entry:
            yield "The distributions of entry and of the covariates are those of the survivors."
    if quantiles := scenario.censoring.quantiles:
        yield f"The time from entry to censoring has quantiles {_format_value(quantiles)}."
    if mechanism.covariates:
        items = (f"{name} is {_format_variable(s)}" for name, s in mechanism.covariates.items())
        yield f"Covariates: {'; '.join(items)}."


def _format_variable(sampler: Sampler) -> str:
    if not isinstance(sampler, VariableSpec):
        return _FROM_PLUGIN
    if isinstance(sampler.value, float) and not sampler.hidden:
        return _format_value(sampler.value)
    options = sampler.model_dump(exclude_none=True, exclude={"distribution", "hidden"})
    keys = ", ".join(f"{key} {_format_value(value)}" for key, value in options.items())
    label = {"arm": "a randomised arm", "formula": "computed"}.get(sampler.distribution)
    hidden = ", hidden from the analyst" if sampler.hidden else ""
    return f"{label or sampler.distribution}{f' ({keys})' if keys else ''}{hidden}"


def _describe_switches(mechanism: Mechanism) -> Iterator[str]:
    for name, switch in mechanism.scenario.time_varying.items():
        yield (
            f"With probability {_format_value(switch.probability)}, {name} changes from 0 to 1 at "
            f"a time since entry that is {_format_variable(switch.start)}."
        )
        if switch.duration:
            yield f"It returns to 0 after a time that is {_format_variable(switch.duration)}."


def _describe_markers(mechanism: Mechanism) -> Iterator[str]:
    scenario, trajectories = mechanism.scenario, mechanism.trajectories
    markers, effects = trajectories.markers, trajectories.effects
    for name, marker in markers.items():
        extra = f", and a curve {_FROM_PLUGIN}" if marker.extra else ""
        mean = _format_sum(_label_terms(marker.fixed)) or "0"
        symbol = _format_symbol(mechanism, name)
        yield f"Latent {name} is {symbol}(t) = {mean}, plus random effects{extra}."
    names = [f"{x.marker}.{x.name}" if len(markers) > 1 else x.name for x in effects]
    spec = scenario.random_effects
    if isinstance(spec, RandomEffectsSpec):
        label = {
            "normal": "normal",
            "t": f"t with {spec.df:g} degrees of freedom",
            "skewed": f"skewed (from gamma variables of skewness {spec.skewness:g})",
            "mixture": f"a mixture, with {spec.share:.0%} of patients in a class that is "
            f"{spec.separation:g} SDs lower",
        }[spec.distribution]
        moments = [f"SD {x.sd:.4g} for {name}" for name, x in zip(names, effects, strict=True)]
        moments += [
            f"correlation {trajectories.correlation[i, j]:.3g} of {names[j]} and {names[i]}"
            for i in range(len(names))
            for j in range(i)
            if trajectories.correlation[i, j] or effects[i].marker == effects[j].marker
        ]
        yield f"The random effects are {label}: {', '.join(moments)}."
    else:
        yield f"The random effects of {', '.join(names)} come {_FROM_PLUGIN}."
    for name, marker in markers.items():
        subject = "Measurement errors" + (f" of {name}" if len(markers) > 1 else "")
        if not marker.family.is_continuous:
            yield _describe_discrete_marker(mechanism, name)
        elif isinstance(marker.family.errors, ErrorSpec):
            yield from _describe_errors(subject, marker.family.errors, marker)
        else:
            yield f"{subject} come {_FROM_PLUGIN}."
        if marker.log_sigma_sd is not None:
            yield f"Each patient's errors of {name} are multiplied by exp(the random {LOG_SIGMA})."


def _describe_discrete_marker(mechanism: Mechanism, name: str) -> str:
    family, symbol = mechanism.trajectories.markers[name].family, _format_symbol(mechanism, name)
    scale = " ".join(filter(None, [mechanism.exposure_columns.get(name), f"exp({symbol}(t))"]))
    if family.name == "binomial":
        return f"Measured {name} is 0 or 1, with odds {scale}."
    label = "Poisson"
    if family.name == "negative_binomial":
        label = f"negative binomial (size {family.errors.size:.4g})"
    return f"Measured {name} is a {label} count, with mean {scale}."


def _format_symbol(mechanism: Mechanism, marker: str) -> str:
    return f"m_{marker}" if len(mechanism.trajectories.markers) > 1 else "m"


def _describe_errors(subject: str, errors: ErrorSpec, marker: TrueMarker) -> Iterator[str]:
    family = marker.family
    label = f"t ({errors.df:g} degrees of freedom)" if family.has_t_errors else "normal"
    spread = "scale" if family.name == "student_t" else "SD"
    scaling = f" exp({errors.level:g} (m - {marker.centre:g}))" if errors.level else ""
    yield f"{subject} are {label}, with {spread} {family.sigma:.4g}{scaling}."
    if errors.serial:
        correlation = f"exp(-gap / {errors.range:g})"
        yield f"{errors.serial:.0%} of their variance is serial, with correlation {correlation}."


def _describe_events(mechanism: Mechanism) -> Iterator[str]:
    for cause in mechanism.causes:
        subject = "the event" if cause == "event" else cause
        yield f"The hazard of {subject} is {_format_hazard(mechanism, mechanism.processes[cause])}."
    events = mechanism.scenario.events
    if isinstance(events, Mapping):
        targets = " and ".join(f"{p:.0%} in {cause}" for cause, p in events.items())
        yield f"The rates are calibrated so that follow-up ends: {targets}."
    elif events:
        yield f"The rate is calibrated to give events in {events:.0%} of patients."


def _describe_recurrences(mechanism: Mechanism) -> Iterator[str]:
    if (spec := mechanism.recurrent) is None:
        return
    hazard = _format_hazard(mechanism, mechanism.processes[RECURRENT])
    yield f"Recurrent events have hazard {hazard}."
    if spec.time_scale == "gap":
        yield "The time in their baseline restarts at entry and at the end of each episode."
    if spec.duration:
        yield f"Each starts an episode without risk, of length {_format_variable(spec.duration)}."
    if (sd := mechanism.trajectories.frailty_sd) is not None:
        yield f"The frailty is normal with SD {sd:.4g}, and independent of the other effects."


def _describe_discontinuation(mechanism: Mechanism) -> Iterator[str]:
    if (spec := mechanism.trajectories.discontinuation) is None:
        return
    hazard = _format_hazard(mechanism, mechanism.processes[DISCONTINUATION])
    yield f"Discontinuation of treatment has hazard {hazard}, and does not end follow-up."
    yield (
        f"From then on, a patient has the terms of {spec.treatment} = "
        f"{_format_value(spec.control)}, and the accrued effect on a marker is {spec.effect}."
    )


def _describe_observation(mechanism: Mechanism) -> Iterator[str]:
    scenario, processes = mechanism.scenario, mechanism.processes
    visits = scenario.visits
    if isinstance(visits, VisitSpec):
        timings = ["at entry"]
        if mechanism.has_schedule:
            timings.append(_format_schedule(visits))
        if "visits" in processes:
            timings.append(f"at random, at rate {_format_hazard(mechanism, processes['visits'])}")
        limit = f", {visits.most} times at most" if visits.most else ""
        yield f"Patients are seen {' and '.join(timings)}{limit}."
        if visits.final:
            yield f"The visit that is due at {scenario.follow_up:g} years ends follow-up."
    else:
        yield f"Visit times come {_FROM_PLUGIN}."
    if missed := scenario.missed:
        marker = mechanism.trajectories.first_marker
        terms = ((_format_feature(mechanism, marker, n), w) for n, w in missed.association.items())
        odds = f", and odds multiplied by exp({text})" if (text := _format_sum(terms)) else ""
        yield f"A later visit is missed with probability {missed.probability:g}{odds}."
    losses = [("censoring", "Loss to follow-up", scenario.censoring.share)]
    if dropout := mechanism.dropout:
        ends = "all follow-up" if dropout.ends == "follow_up" else "spirometry only"
        losses.append(("dropout", f"Dropout, which ends {ends},", dropout.share))
    for name, subject, proportion in losses:
        if not processes[name].is_zero:
            solved = f", calibrated to {proportion:.0%} of patients" if proportion else ""
            yield f"{subject} has hazard {_format_hazard(mechanism, processes[name])}{solved}."


def _describe_measurement(mechanism: Mechanism) -> Iterator[str]:
    for name, spec in mechanism.scenario.measurement.items():
        if spec.schedule:
            yield f"{name} is measured separately, at entry and {_format_schedule(spec.schedule)}."
        if spec.exposure:
            exposure = _format_variable(spec.exposure)
            yield f"At each visit, {mechanism.exposure_columns[name]} is {exposure}."
        for side, limit in (("below", spec.lower_limit), ("above", spec.upper_limit)):
            if limit is not None:
                yield f"A value of {name} {side} the detection limit of {limit:g} is censored."
        if spec.missing:
            yield f"Each measurement of {name} is missing with probability {spec.missing:g}."
        if spec.absent:
            yield f"A patient has no measurement of {name} with probability {spec.absent:g}."


def _format_schedule(schedule: ScheduleSpec) -> str:
    if schedule.times is not None:
        return f"{_format_value(schedule.times)} years later"
    return f"every {schedule.gap:g} (+/- {schedule.gap * schedule.jitter:g}) years"


def _format_hazard(mechanism: Mechanism, process: HazardProcess) -> str:
    terms = _label_terms(process.covariates)
    for (marker, structure), weights in process.associations.items():
        feature = _format_feature(mechanism, marker, structure)
        terms += [(f"{name} {feature}".strip(), weight) for name, weight in _label_terms(weights)]
    terms += [(_format_feature(mechanism, m, "observed"), w) for m, w in process.observed.items()]
    exponent = _format_sum([*terms, ("the user's function", float(bool(process.extra)))])
    strata = [
        _format_baseline(baseline) + (f" where {process.strata} is {level}" if level else "")
        for level, baseline in process.baselines.items()
    ]
    baseline = strata[0] if len(strata) == 1 else f"({'; '.join(strata)})"
    return f"{baseline} exp({exponent})" if exponent else baseline


def _format_feature(mechanism: Mechanism, marker: str, name: str) -> str:
    if name == FRAILTY:
        return FRAILTY
    trajectories, symbol = mechanism.trajectories, _format_symbol(mechanism, marker)
    centre = trajectories.markers[marker].centre
    offset = f" {'-' if centre > 0 else '+'} {abs(centre):.4g}" if centre else ""
    owner = f" of {marker}" if len(trajectories.markers) > 1 else ""
    return {
        "value": f"({symbol}(t){offset})" if offset else f"{symbol}(t)",
        "slope": f"{symbol}'(t)",
        "area": f"(the area under {symbol}{offset})",
        "lagged": f"({symbol}(t - {trajectories.lag:g}){offset})",
        "observed": f"(the last measurement{owner}{offset})",
    }.get(name, f"(the random {name.removeprefix('shared_')}{owner})")


def _format_baseline(baseline: TrueBaseline) -> str:
    rates = [math.exp(baseline.intercept + log_rate) for log_rate in baseline.log_rates or (0.0,)]
    parts = [_format_value(rates)]
    if baseline.log_rates:
        parts = [f"({_format_value(rates)}, changing at {_format_value(baseline.knots)})"]
    if baseline.log_time:
        parts.append(f"t^{baseline.log_time:.4g}")
    if baseline.time:
        parts.append(f"exp({baseline.time:.4g} t)")
    if baseline.spline:
        knots, weights = _format_value(baseline.knots), _format_value(baseline.spline)
        parts.append(f"exp(a spline of log t with knots {knots} and coefficients {weights})")
    return " ".join(parts)


def _label_terms(weights: Mapping[ScenarioTerm, float]) -> list[tuple[str, float]]:
    return [(term.name if term.columns else "", weight) for term, weight in weights.items()]


def _format_sum(terms: Iterable[tuple[str, float]]) -> str:
    text = " + ".join(f"{weight:.4g} {name}".strip() for name, weight in terms if weight)
    return text.replace("+ -", "- ")


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_value, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)

"""The flag groups of `simstudy fit` and `simstudy predict`.

Only the flags that are given become options, and the option models supply defaults and validate
names. The models are not imported here, as that would make a command's help several times slower.
"""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from simstudy.cli.flags import (
    FLAG,
    RepeatedFlag,
    apply_settings,
    parse_marker_values,
    parse_typed_value,
    split_comma_separated,
)
from simstudy.core.errors import InputError
lazy from simstudy.io.cohorts.layout import ALL_COLUMNS


def _collect_given_flags(flags: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(flags).items() if value is not None}


def _parse_numbers(text: str) -> Any:
    """Parse a list if `text` has a comma, and otherwise one value."""
    if "," not in text:
        return parse_typed_value(text.strip())
    return [parse_typed_value(part) for part in split_comma_separated(text)]


def _split_prior(text: str) -> tuple[str, str]:
    parameter, _, prior = text.rpartition("=")
    if not parameter.strip():
        raise InputError(
            f"--priors takes PARAMETER=PRIOR, such as 'assoc.value=normal(0, 0.05)', not '{text}'."
        )
    return parameter.strip(), prior.strip()


@Parameter(name="*", group=Group("Data layout", sort_key=3))
@dataclass(frozen=True, kw_only=True)
class LayoutFlags:
    """One flag for each field of `CohortLayout`."""

    id: str | None = None
    """The patient's id (id)."""
    visit_id: str | None = None
    """The id in the visits table, if it has another name there."""
    time: str | None = None
    """The time or date of a visit (time)."""
    event_time: str | None = None
    """The end of follow-up (time in the patients table, event_time in a long one)."""
    event: str | None = None
    """1 or yes for an event, 0 or no for censoring (event)."""
    censored: str | None = None
    """The event column's codes for no event, such as alive,lost. Other codes are causes."""
    cause: str | None = None
    """The cause of the event (cause)."""
    entry: str | None = None
    """The time of delayed entry, or left truncation (entry); or first_visit, or none."""
    entry_age: str | None = None
    """Age at time 0. Makes age the time scale, with delayed entry."""
    dropout_time: str | None = None
    """The time of dropout from spirometry (dropout_time)."""
    dropout_event: str | None = None
    """1 or yes for dropout (dropout)."""
    start: str | None = None
    """The time of a change in --time-varying (time); with --stop, the start of an interval."""
    stop: str | None = None
    """The end of a (start, stop] interval, in --time-varying or the patients table."""
    recurrent_time: str | None = None
    """The time or date of an event in --recurrent-events (as --time)."""
    recurrent_end: str | None = None
    """The end of an episode in --recurrent-events (end or stop, if present)."""
    origin: str | None = None
    """With dates, the date of time 0, such as enrolment or birth; or first_visit."""
    unit: Literal["years", "months", "weeks", "days"] | None = None
    """The time unit that dates are converted to (years)."""
    dates: Literal["dmy", "mdy"] | None = None
    """Day or month first, where the dates could be either."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where the numbers could have either."""
    encoding: str | None = None
    """The encoding of text files, such as cp1250 (Unicode, or else cp1252)."""
    trim: Annotated[bool | None, FLAG] = None
    """Exclude visits after follow-up, and recurrent events outside it, and count them."""
    missing: Annotated[RepeatedFlag, Parameter(allow_leading_hyphen=True)] = None
    """Missing-value codes of one column, as fev1=999,-99, or of all, as 9999. Can be repeated."""
    allow_extreme: str | None = None
    """Columns whose extreme values are real, such as bilirubin,age."""
    allow_duplicates: Annotated[bool | None, FLAG] = None
    """Visits with the same id, time and marker are separate measurements."""
    same_time_scale: Annotated[bool | None, FLAG] = None
    """Visit times and the end of follow-up have one unit and origin, whatever their ranges."""

    def to_options(self) -> dict[str, Any]:
        options = _collect_given_flags(self)
        for name in options.keys() & {"censored", "allow_extreme"}:
            options[name] = split_comma_separated(options[name])
        if self.missing:
            options["missing"] = {}
            for setting in self.missing:
                column, _, codes = setting.rpartition("=")
                key = column.strip() or ALL_COLUMNS
                options["missing"].setdefault(key, []).extend(split_comma_separated(codes))
        return options


@Parameter(name="*", group=Group("Estimator options", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class EstimatorFlags:
    """The options of the built-in estimators, and --set for any other."""

    baseline: str | None = None
    """The baseline hazard, such as exponential, weibull, gompertz or piecewise (spline)."""
    knots: str | None = None
    """A number of knots, or their times as 1,2.5,4. One time takes a comma after it."""
    association: RepeatedFlag = None
    """Association structures, with commas, such as value, slope, area, lagged, shared or
    value:COLUMN (value). For one marker, bmi=value,slope. Can be repeated."""
    lag: float | None = None
    """The lag of the lagged association."""
    competing: Annotated[bool | None, FLAG] = None
    """Competing risks: fit a cause-specific hazard for each cause."""
    strata: str | None = None
    """The column by which the baseline hazard is stratified."""
    dropout: Annotated[bool | None, FLAG] = None
    """Model dropout from spirometry too. Refine it as --set dropout.hazard=severe, or as
    --set dropout.association=value,observed to add the last observed value."""
    visit_process: Annotated[bool | None, FLAG] = None
    """Model the intensity of visits too. Refine it as --set visits.baseline=weibull."""
    recurrent: Annotated[bool | None, Parameter(show_default=False)] = None
    """Whether to model --recurrent-events (yes). Refine it as --set recurrent.time_scale=gap,
    --set recurrent.hazard=severe or --set recurrent.frailty=false."""
    variability: Annotated[bool | None, FLAG] = None
    """Give each patient their own error SD, which enters the hazard. For some markers only,
    --set variability=fev1."""
    serial: RepeatedFlag = None
    """Serially correlated errors: exponential. For one marker, fev1=exponential. Can be
    repeated."""
    correlated: Annotated[bool | None, Parameter(show_default=False)] = None
    """Whether different markers' random effects are correlated (yes), or independent blocks."""
    robust: Annotated[bool | None, FLAG] = None
    """Sandwich SEs."""
    cluster: str | None = None
    """The column that groups patients for cluster-robust SEs, such as site."""
    profile: str | None = None
    """Parameters that get profile-likelihood intervals, such as assoc.value."""
    nodes: int | None = None
    """The minimum number of quadrature nodes for each random effect."""
    first_value: Annotated[bool | None, Parameter(show_default=False)] = None
    """For separate: whether the Cox model includes the first measurement (yes)."""
    carry_forward: Annotated[bool | None, FLAG] = None
    """For two_stage: hold the fitted value from each visit until the next."""
    reml: Annotated[bool | None, Parameter(show_default=False)] = None
    """For mixed: restricted maximum likelihood (yes)."""
    terminal: Annotated[bool | None, Parameter(show_default=False)] = None
    """For cox: whether to model the event that ends follow-up, beside any recurrent ones (yes)."""
    landmark: str | None = None
    """For landmark: the landmark time (1), or several as 1,2,3."""
    horizon: float | None = None
    """For landmark: censor follow-up this long after each landmark."""
    value: Literal["last", "predicted"] | None = None
    """For landmark: a marker's last measurement, or its empirical Bayes value (last)."""
    imputations: int | None = None
    """For multiple_imputation: the number of imputations (10)."""
    visit_windows: str | None = None
    """For mmrm and weighted_gee: the spacing of the scheduled visits, or their times as 0,0.5,1."""
    window_radius: float | None = None
    """For mmrm and weighted_gee: the largest distance of a visit from its scheduled time."""
    keep_nearest: Annotated[bool | None, FLAG] = None
    """For mmrm and weighted_gee: of several visits in one window, keep the nearest."""
    weighting: str | None = None
    """For weighted_gee: the processes to weight for, from dropout, event and visits; or none."""
    weights: str | None = None
    """For weighted_gee: a column with each visit's weight."""
    weight_covariates: str | None = None
    """For weighted_gee: the covariates of the model for the weights."""
    priors: RepeatedFlag = None
    """For joint_bayes: a prior, as "assoc.value=normal(0, 0.05)". Can be repeated."""
    draws: int | None = None
    """For joint_bayes: the number of posterior draws (4000)."""
    sampler: Literal["auto", "importance", "nuts"] | None = None
    """For joint_bayes: auto runs NUTS only if importance sampling is unreliable (auto)."""
    set: RepeatedFlag = None
    """Any option, such as one of your own estimator's, as KEY=VALUE. Can be repeated."""

    def to_options(self, marker_names: Collection[str] = ()) -> dict[str, Any]:
        options = _collect_given_flags(self)
        for name in options.keys() & {"association", "serial"}:
            options[name] = parse_marker_values(f"--{name}", options[name], marker_names)
        if options.pop("visit_process", None):
            options["visits"] = True
        for name in options.keys() & {"knots", "landmark", "visit_windows"}:
            options[name] = _parse_numbers(options[name])
        if isinstance(options.get("knots"), float):  # only an integer is a number of knots
            options["knots"] = [options["knots"]]
        if self.priors:
            options["priors"] = dict(map(_split_prior, self.priors))
        return apply_settings(options, options.pop("set", None))

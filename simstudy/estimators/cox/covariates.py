"""The Cox model on covariates alone, and the Andersen-Gill model of recurrent events."""

from dataclasses import replace
from typing import Any

import numpy as np

from simstudy.core.cohort import Cohort, Recurrences
from simstudy.core.errors import FitError, InputError
from simstudy.core.fit import Fit
from simstudy.core.options import Options
from simstudy.estimators.cox.regression import CoxOptions
from simstudy.estimators.cox.solver import CoxRegression, RiskPeriods
from simstudy.estimators.cox.terms import CoxTerms
from simstudy.estimators.mixed import concatenate_fits
from simstudy.formula.parser import get_formula_variables
from simstudy.models.processes import RECURRENT
lazy from simstudy.core.estimands import Estimand
lazy from simstudy.core.inference import Interval
lazy from simstudy.estimators.cox.marginal import estimate_marginal_effect

_NAME = "cox"


class AndersenGillOptions(Options):
    """The model of the recurrent events."""

    hazard: str | None = None
    """The covariates of their rate. The default is those of the terminal event."""


class Cox(CoxOptions):
    """A Cox model on fixed or time-varying covariates, with no marker.

    Recurrent events get an Andersen-Gill model in calendar time, always with sandwich SEs.

    References
    ----------
    Lin, Wei, Yang and Ying (2000). Journal of the Royal Statistical Society B 62, 711-730.
    doi:10.1111/1467-9868.00259.
    """

    recurrent: bool | AndersenGillOptions | None = None
    """Whether to model recurrent events, or how. By default, they are if the cohort has them."""
    terminal: bool = True
    """False fits the recurrent events alone."""

    @property
    def variables(self) -> tuple[str, ...]:
        """The covariates that the recurrent events' own formula names."""
        return tuple(get_formula_variables(getattr(self.recurrent, "hazard", None) or ""))

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit:
        has_recurrent = cohort.recurrences is not None if self.recurrent is None else self.recurrent
        if not (has_recurrent or self.terminal):
            raise InputError("terminal=False needs recurrent events. Give `recurrent_events`.")
        if not has_recurrent:
            return self.fit_hazards(cohort, cohort.entry_times, {}, _NAME)
        recurrent = self._fit_recurrent_events(cohort)
        if not (self.terminal and cohort.status.any()):
            return recurrent
        terminal = self.fit_hazards(cohort, cohort.entry_times, {}, _NAME)
        combined: Fit[Any] = concatenate_fits([terminal, recurrent], ())
        return replace(
            combined,
            model=None,
            estimator=_NAME,
            likelihood=recurrent.likelihood,
            counts={**recurrent.counts, **terminal.counts},
        )

    def estimate_estimand(self, estimand: Estimand, fit: Fit, cohort: Cohort) -> Interval:
        """Estimate a marginal hazard ratio, or a difference in risk or restricted mean survival."""
        return estimate_marginal_effect(self, estimand, cohort)

    def _fit_recurrent_events(self, cohort: Cohort) -> Fit[None]:
        if cohort.recurrences is None:
            raise InputError("`recurrent` needs a table of events. Give `recurrent_events`.")
        periods = self._split_at_recurrences(cohort, cohort.recurrences)
        if not periods.event_masks[RECURRENT].any():
            raise FitError("no events", "No patient at risk had a recurrent event.")
        formula = self.resolve_model(cohort.model).hazard
        if isinstance(self.recurrent, AndersenGillOptions) and self.recurrent.hazard is not None:
            formula = self.recurrent.hazard
        no_visits = cohort.select_visits(np.zeros(len(cohort.visit_time), bool))
        by_period = replace(
            replace(no_visits, recurrences=None).select_patients(periods.patient_index),
            entry=periods.start,
            time=periods.end,
            status=periods.event_masks[RECURRENT].astype(np.int64),
        )
        regression = CoxRegression(periods, CoxTerms.from_formula(by_period, formula))
        fit = self.model_copy(update={"robust": True}).build_fit(regression, cohort, _NAME)
        counts = dict(fit.counts)
        counts["recurrent events"] = counts.pop("events")
        # A patient's events are dependent, so this is no likelihood for tests or for the AIC.
        return replace(fit, loglik=np.nan, likelihood="", counts=counts)

    def _split_at_recurrences(self, cohort: Cohort, events: Recurrences) -> RiskPeriods:
        """Return the periods from entry or an episode's end, to the next event or the last time."""
        patient = np.arange(len(cohort))
        patient_index = np.concatenate([patient, events.patient_index])
        order = patient_index.argsort(kind="stable")
        patient_index = patient_index[order]
        start = np.concatenate([cohort.entry_times, events.end])[order]
        start = np.maximum(start, cohort.entry_times[patient_index])
        has_event = np.append(patient_index[1:] == patient_index[:-1], False)
        end = cohort.time[patient_index]
        end[has_event] = events.time

        (used,) = (start < end).nonzero()
        stratum = self.encode_strata(cohort)
        return RiskPeriods(
            patient_index[used],
            start[used],
            end[used],
            {RECURRENT: has_event[used]},
            None if stratum is None else stratum[patient_index[used]],
        )

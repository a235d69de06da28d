"""The Cox estimators on a marker's measurements, its fitted trajectory or its true one."""

from collections.abc import Mapping
from functools import partial
from inspect import signature
from typing import ClassVar

import numpy as np

from simstudy.core.cohort import Cohort, CohortTruth
from simstudy.core.errors import InputError, format_list
from simstudy.core.fit import Fit
from simstudy.estimators.cox.columns import Intervals, TimeDependentColumn, Trajectory
from simstudy.estimators.cox.first_stage import (
    build_trajectory_column,
    check_defined_between_visits,
    combine_stages,
    fit_mixed_models,
)
from simstudy.estimators.cox.measurements import MarkerSteps, find_risk_start, read_measurements
from simstudy.estimators.cox.regression import CoxOptions
from simstudy.estimators.formulas import SerialOptions
from simstudy.estimators.mixed import MarkerModels
from simstudy.likelihood.mixed import estimate_random_effects
from simstudy.models.longitudinal import select_measured_visits


class Separate(SerialOptions, CoxOptions):
    """Mixed models, and an independent Cox model on the covariates and the first measurements."""

    first_value: bool = True
    """False omits the markers from the Cox model, which then has no `assoc.value`."""

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit[MarkerModels]:
        mixed_fits = fit_mixed_models(self, cohort)
        start, markers = cohort.entry_times, {}
        if self.first_value:
            steps = read_measurements(self.resolve_model(cohort.model), cohort)
            start = find_risk_start(cohort, steps)
            for name, rows in steps.items():
                first_values = rows.select_first(rows.value, len(cohort), np.nan)
                markers[name] = TimeDependentColumn.from_constants(first_values)
        cox = self.fit_hazards(cohort, start, markers, "separate")
        return combine_stages(mixed_fits, cox, cohort)


class LastValue(CoxOptions):
    """A Cox model on each marker's latest measurement strictly before each event time."""

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit[None]:
        steps = read_measurements(self.resolve_model(cohort.model), cohort)
        return _fit_carried_forward(self, cohort, steps, "last_value")


class TwoStage(SerialOptions, CoxOptions):
    """A mixed model for each marker, then a Cox model on the empirical Bayes trajectories."""

    carry_forward: bool = False
    """True holds the fitted value from each visit until the next."""

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit[MarkerModels]:
        mixed_fits = fit_mixed_models(self, cohort)
        steps, markers = {}, {}
        for model in (fit.model for fit in mixed_fits):
            check_defined_between_visits(model, cohort, "two_stage")
            effects, _ = estimate_random_effects(model, cohort)
            if self.carry_forward:
                visits = select_measured_visits(model.response, cohort)
                fitted = model.compute_trajectory(
                    cohort.get_covariates(), visits.visit_patient, visits.visit_time, effects
                )
                steps[model.response] = MarkerSteps.from_visits(visits, fitted)
            else:
                markers[model.response] = build_trajectory_column(model, effects, cohort)
        if self.carry_forward:
            cox = _fit_carried_forward(self, cohort, steps, "two_stage")
        else:
            cox = self.fit_hazards(cohort, cohort.entry_times, markers, "two_stage")
        return combine_stages(mixed_fits, cox, cohort)


class Oracle(CoxOptions):
    """A Cox model on the true latent trajectories: the reference, for simulated cohorts only."""

    needs_truth: ClassVar[bool] = True

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit[None]:
        if (truth := cohort.truth) is None:
            raise InputError(
                "The oracle needs the true trajectories, which only a simulated cohort has. For "
                "real data, use joint, two_stage or last_value."
            )
        names = self.resolve_model(cohort.model).markers
        # The truth of a generator with one marker need not take the marker's name.
        is_named = len(cohort.measurements) > 1 and len(signature(truth.latent).parameters) > 2
        if len(names) > 1 and not is_named:
            raise InputError(
                f"The oracle needs the true trajectory of each of {format_list(names)}, but the "
                "cohort's truth has one. Give one `marker`, or define latent(patient, time, name)."
            )
        changes = [path.list_changes() for path in cohort.covariate_paths.values()]
        markers = {
            name: TimeDependentColumn(
                partial(_bind_true_trajectory, truth, (name,) * is_named, bool(changes)),
                changes,
                getattr(truth, "breaks", ()),
            )
            for name in names
        }
        return self.fit_hazards(cohort, cohort.entry_times, markers, "oracle")


def _bind_true_trajectory(
    truth: CohortTruth, arguments: tuple[str, ...], left_limits: bool, rows: Intervals
) -> Trajectory:
    return lambda index, time: truth.latent(
        rows.patient[index], np.nextafter(time, -np.inf) if left_limits else time, *arguments
    )


def _fit_carried_forward(
    options: CoxOptions, cohort: Cohort, steps: Mapping[str, MarkerSteps], name: str
) -> Fit[None]:
    markers = {marker: TimeDependentColumn.from_steps(*rows) for marker, rows in steps.items()}
    return options.fit_hazards(cohort, find_risk_start(cohort, steps), markers, name)

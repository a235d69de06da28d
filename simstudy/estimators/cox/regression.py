"""The options that all Cox estimators share, and the `Fit` that they make of a regression."""

from collections.abc import Mapping

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError, format_list
from simstudy.core.fit import Fit
from simstudy.estimators.cox.columns import TimeDependentColumn
from simstudy.estimators.cox.solver import CoxRegression, RiskPeriods
from simstudy.estimators.cox.terms import CoxTerms
from simstudy.estimators.mixed import ClusterOptions
from simstudy.formula.functions import get_column


class CoxOptions(ClusterOptions):
    """The options that all Cox estimators share."""

    robust: bool = False
    """Sandwich SEs, clustered by patient."""
    competing: bool = False
    """Fit cause-specific hazards. Otherwise the causes are pooled."""
    strata: str | None = None
    """A column, each of whose values has a separate baseline hazard."""

    def fit_hazards(
        self,
        cohort: Cohort,
        start: FloatArray,
        markers: Mapping[str, TimeDependentColumn],
        name: str,
    ) -> Fit[None]:
        """Fit the hazard formula and `markers`, with each patient at risk from `start`."""
        periods = self.build_periods(cohort, start)
        regression = CoxRegression(periods, self.build_terms(cohort).add_markers(markers))
        return self.build_fit(regression, cohort, name)

    def build_terms(self, cohort: Cohort) -> CoxTerms:
        """Evaluate the hazard formula."""
        return CoxTerms.from_formula(cohort, self.resolve_model(cohort.model).hazard)

    def build_periods(self, cohort: Cohort, start: FloatArray) -> RiskPeriods:
        """Return each patient's period at risk of the terminal event, from `start`."""
        masks, stratum = self.get_event_masks(cohort), self.encode_strata(cohort)
        return RiskPeriods(np.arange(len(cohort)), start, cohort.time, masks, stratum)

    def get_event_masks(self, cohort: Cohort) -> dict[str, BoolArray]:
        """Mark the patients whose follow-up ends in each cause, or in the pooled event."""
        if self.competing and len(cohort.causes) > 1:
            return {cause: cohort.status == code for code, cause in enumerate(cohort.causes, 1)}
        return {"": cohort.status > 0}

    def encode_strata(self, cohort: Cohort) -> IntArray | None:
        """Number the values of `strata` in order of first appearance."""
        self.check_fixed_in_time(cohort, "strata", "cluster")
        if self.strata is None:
            return None
        values = get_column(cohort.covariates, self.strata).tolist()
        codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
        if any(value is None or value != value for value in codes):
            raise InputError(
                f"The strata '{self.strata}' have empty cells. Fill or remove those rows."
            )
        return np.array([codes[value] for value in values], np.int64)

    def compute_covariance(
        self, regression: CoxRegression, cohort: Cohort, first_stage: FloatArray | None = None
    ) -> tuple[FloatArray, int]:
        """Return the covariance of the estimates, and the number of clusters or else 0.

        `first_stage` is each patient's influence on the estimates through the mixed models.
        """
        if not (self.robust or self.cluster):
            # Each visit's score is known before the next event, so the stages are uncorrelated.
            extra = 0.0 if first_stage is None else first_stage.T @ first_stage
            return regression.covariance + extra, 0
        influence = regression.compute_influence(len(cohort))
        used = regression.periods.list_patients_at_risk()
        if first_stage is not None:
            influence += first_stage
            used = np.union1d(used, cohort.visit_patient)
        if self.cluster:  # a cluster with no data adds no degree of freedom
            influence = self.sum_influence(influence, cohort, used)
        return influence.T @ influence, len(influence) if self.cluster else 0

    def build_fit(
        self,
        regression: CoxRegression,
        cohort: Cohort,
        name: str,
        first_stage: FloatArray | None = None,
    ) -> Fit[None]:
        """Report `regression` as the fit of the estimator `name`."""
        if not regression.keys:
            raise InputError("This Cox model has no terms. Give a hazard formula, or use `mixed`.")
        covariance, cluster_count = self.compute_covariance(regression, cohort, first_stage)
        patient_count = len(regression.periods.list_patients_at_risk())
        counts = {"patients": patient_count, "events": regression.periods.event_count}
        if cluster_count:
            counts["clusters"] = cluster_count
        notes = cohort.notes
        if patient_count < len(cohort):
            notes += (self.describe_exclusions(cohort, regression.periods),)
        if absorbed := regression.terms.absorbed:
            notes += (f"The Cox model's baseline hazard absorbs {format_list(absorbed)}.",)
        return Fit.from_covariance(
            regression.names,
            regression.estimate,
            covariance,
            keys=regression.keys,
            estimator=name,
            loglik=regression.loglik,
            likelihood="partial",
            counts=counts,
            notes=notes,
        )

    def describe_exclusions(self, cohort: Cohort, periods: RiskPeriods) -> str:
        """Return the note on the patients who have no time at risk in `periods`."""
        excluded_status = np.delete(cohort.status, periods.list_patients_at_risk())
        return (
            f"The Cox model leaves out {len(excluded_status):,} patients, with "
            f"{np.count_nonzero(excluded_status):,} events, who have no time at risk after entry, "
            "or after their first measurement where it needs one."
        )

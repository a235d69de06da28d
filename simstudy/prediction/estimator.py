"""The `prediction` estimator: prediction scores as the outcome of a simulation study."""

from itertools import product
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, model_validator

from simstudy.core import limits
from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError
from simstudy.core.fit import Fit
from simstudy.estimators.formulas import FormulaOptions
from simstudy.estimators.joint import Joint
from simstudy.estimators.joint.options import JointOptions
from simstudy.metrics.prediction import (
    CaseControlWeights,
    compute_risk_scores,
    estimate_uncensored_probability,
)
from simstudy.prediction.forecasts import compute_risks
from simstudy.prediction.history import truncate_history
from simstudy.prediction.landmark import predict_landmark_risks, select_landmark_patients


class PredictionEstimator(JointOptions):
    """Fit a method to the cohort, then score its risks on a test cohort from the same scenario.

    The joint estimator's options apply to the joint model, and its formulas to landmark Cox too.
    """

    needs_truth: ClassVar[bool] = True

    method: Literal["joint", "landmark", "truth"] = "joint"
    """The source of the risks: a joint model, landmark Cox, or the true latent trajectory."""
    now: float = Field(default=2.0, ge=0)
    """The landmark. Predictions use the visits up to it, for the patients still at risk."""
    horizons: tuple[Annotated[float, Field(gt=0)], ...] = Field((1.0, 2.0), min_length=1)
    """The times ahead of `now` at which risks are scored."""
    patients: int = Field(default=2000, ge=10, le=limits.MAX_PATIENTS)
    """The size of the simulated test cohort."""
    censoring: Literal["truth", "weights"] = "truth"
    """The treatment of censoring before a horizon: the true remaining risk, or IPCW."""

    @model_validator(mode="after")
    def _check_method_options(self) -> Self:
        shared = {*FormulaOptions.model_fields, "competing"}
        for name, field in JointOptions.model_fields.items():
            is_changed = name not in shared and getattr(self, name) != field.default
            if is_changed and self.method != "joint":
                raise ValueError(f"`{name}` is for method 'joint', not '{self.method}'. Remove it.")
        return self

    def fit(self, cohort: Cohort, rng: np.random.Generator) -> Fit:
        generator = cohort.truth and cohort.truth.generator
        if not (hasattr(cohort.truth, "risk") and isinstance(generator, BaseModel)):
            raise InputError(
                "Scoring prediction needs a simulated cohort whose true risks are known, as the "
                "cf generator's are. For real patients, use simstudy.score_risks."
            )
        rng = np.random.default_rng(rng.integers(2**63))  # independent of the cohort's stream
        population = generator.model_copy(update={"patients": self.patients}).simulate(rng)
        test, horizons = select_landmark_patients(population, self.now), np.array(self.horizons)
        if self.now + horizons.max() > test.time.max() * (1 + 1e-9):
            raise FitError("horizon past follow-up", "Reduce `now` or `horizons`.")
        indices = pd.Index(population.ids).get_indexer(pd.Index(test.ids))
        causes = cohort.causes if self.competing and len(cohort.causes) > 1 else (None,)
        compute_true_risk = population.truth.risk
        arguments = indices[:, None], self.now, horizons
        truth = np.dstack([compute_true_risk(*arguments, cause) for cause in causes])
        predicted = truth if self.method == "truth" else self._predict_risks(cohort, test)

        results, time, has_event = {}, test.time - self.now, test.status > 0
        if self.censoring == "weights":
            uncensored = estimate_uncensored_probability(time, has_event)
        for (code, cause), (index, horizon) in product(enumerate(causes), enumerate(horizons)):
            outcomes = time, has_event, test.status == code + 1 if cause else has_event, horizon
            if self.censoring == "weights":
                weights = CaseControlWeights.from_ipcw(*outcomes, uncensored)
            else:
                rows = np.flatnonzero(~has_event & (time < horizon))
                window = test.time[rows], horizon - time[rows]
                remaining_risk = np.zeros(len(test))
                remaining_risk[rows] = compute_true_risk(indices[rows], *window, cause)
                weights = CaseControlWeights.from_true_risk(*outcomes, remaining_risk)
            risk = predicted[:, index, code]
            scores = compute_risk_scores(risk, weights)
            scores["risk_error"] = float(np.sqrt(np.mean((risk - truth[:, index, code]) ** 2)))
            suffix = f"{cause}.{horizon:g}y" if cause else f"{horizon:g}y"
            results |= {f"{name}.{suffix}": value for name, value in scores.items()}
        values, missing = np.array(list(results.values())), np.full(len(results), np.nan)
        return Fit(tuple(results), values, missing, missing, missing, estimator="prediction")

    def _predict_risks(self, cohort: Cohort, test: Cohort) -> FloatArray:
        cohort, horizons = cohort.remove_truth(), np.array(self.horizons)
        competing = self.competing and len(cohort.causes) > 1
        if self.method == "landmark":
            model = self.resolve_model(cohort.model)
            return predict_landmark_risks(model, cohort, test, self.now, horizons, competing)
        options = {name: getattr(self, name) for name in JointOptions.model_fields}
        fit = Joint(**options | {"competing": competing}).fit(cohort)
        if not fit.converged:
            raise FitError(fit.reason)
        history = truncate_history(fit.model, test, self.now)
        return np.asarray(compute_risks(fit.model, history, horizons)[0])

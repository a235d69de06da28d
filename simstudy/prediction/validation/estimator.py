"""The `validation` estimator: validation measures as the outcome of a simulation study."""

from typing import Self

import numpy as np
from pydantic import Field, model_validator

from simstudy.core.cohort import Cohort
from simstudy.core.copd_equations import EquationName
from simstudy.core.fit import Fit
from simstudy.core.options import Options
from simstudy.models.longitudinal import MixedModel
from simstudy.prediction.validation.selection import build_candidate_estimators, select_model
from simstudy.prediction.validation.validate import validate_cohort
from simstudy.simulation.lhs import LungHealthStudy


class ValidationScores(Options):
    """Predict each patient's later FEV1 from the first visits, and score the predictions.

    The model is a published `equation`, by default the largest that the columns allow, or the
    best of `candidates` by AIC on a separate `development` cohort.
    """

    equation: EquationName | None = None
    """The published equation; by default, the largest that the cohort's columns allow."""
    candidates: dict[str, str | dict[str, str]] = Field(default_factory=dict)
    """Formulas, or tables of `marker` and `random`, by name. The lowest AIC is validated."""
    development: LungHealthStudy = Field(default_factory=LungHealthStudy)
    """The generator of the cohort to which `candidates` are fitted."""
    known: int = Field(1, ge=1)
    """The number of each patient's first visits on which the prediction conditions."""
    years: tuple[int, ...] = ()
    """The years that get separate scores, such as `rmse.1y`, where the cohort has visits."""

    @model_validator(mode="after")
    def _check_model_source(self) -> Self:
        if self.equation and self.candidates:
            raise ValueError("Give either `equation` or `candidates`, not both.")
        if self.candidates:
            build_candidate_estimators(self.candidates)
        return self

    def fit(self, cohort: Cohort, rng: np.random.Generator) -> Fit:
        model: MixedModel | str
        indicators = {}
        if not self.candidates:
            model = self.equation or ("full" if "oconnor" in cohort.covariates else "no_oconnor")
        else:
            selection = select_model(self.development.simulate(rng), candidates=self.candidates)
            model = selection.fit.model
            for name in self.candidates:
                indicators[f"chosen.{name}"] = float(name == selection.best)
        validation = validate_cohort(model, cohort, self.known)
        scores = validation.overall | indicators
        for year in self.years:
            year_scores = validation.score_period(year)
            scores |= {f"{name}.{year}y": value for name, value in year_scores.items()}
        missing = np.full(len(scores), np.nan)
        return Fit(tuple(scores), np.array(list(scores.values())), missing, missing, missing)

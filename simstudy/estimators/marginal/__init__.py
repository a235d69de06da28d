"""Estimators of a marker's marginal mean, with no random effects and no model of the event."""

from simstudy.estimators.marginal.gee import WeightedGee
from simstudy.estimators.marginal.mmrm import Mmrm

__all__ = ["Mmrm", "WeightedGee"]

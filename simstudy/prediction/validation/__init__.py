"""Developing a prediction model on one cohort, and validating it on another."""

from simstudy.prediction.validation.selection import Selection, select_model
from simstudy.prediction.validation.validate import Validation, validate

__all__ = ["Selection", "Validation", "select_model", "validate"]

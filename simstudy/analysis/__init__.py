"""Fitting one cohort, real or simulated, and checking the fit."""

from simstudy.analysis.fits import CohortFit, fit

__all__ = ["CohortFit", "fit"]

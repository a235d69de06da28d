"""Checking a fit against its data: residuals, fitted curves and sensitivity."""

from simstudy.analysis.diagnostics.diagnosis import Diagnostics, diagnose

__all__ = ["Diagnostics", "diagnose"]

"""Prediction of markers and risks from fitted models, and validation of those predictions."""

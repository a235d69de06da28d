"""Loading, calling and serializing built-in and user-defined code."""

from simstudy.plugins.estimators import load_estimator, run_estimator
from simstudy.plugins.references import load_object
from simstudy.plugins.serialization import serialize_for_workers

__all__ = ["load_estimator", "load_object", "run_estimator", "serialize_for_workers"]

"""The joint estimator: from options and a cohort to the maximum of the likelihood."""

from simstudy.estimators.joint.estimator import Joint

__all__ = ["Joint"]

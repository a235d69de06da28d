"""The posterior of the joint model."""

from simstudy.estimators.bayes.estimator import JointBayes

__all__ = ["JointBayes"]

"""Evaluation of a new estimator: a behavioural contract, then a fixed suite of simulations."""

from simstudy.benchmark.contract import assert_contract, check_contract
from simstudy.benchmark.evaluation import check
from simstudy.benchmark.verdict import Verdict

__all__ = ["Verdict", "assert_contract", "check", "check_contract"]

"""The outcome of a check: the decision, its reasons and its tables."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

import pandas as pd

from simstudy.benchmark.contract import ClauseResult
from simstudy.benchmark.gates import BiasScales, Gate
from simstudy.benchmark.suite import VERSION, Suite, load_suite
from simstudy.core.version import __version__
from simstudy.rendering.tables import render_notebook_html
from simstudy.report.verdict import VerdictRecord

_JSON_FORMAT_VERSION = 1
VerdictStatus = Literal["pass", "fail", "inconclusive"]
EXIT_CODES: dict[VerdictStatus, int] = {"pass": 0, "fail": 1, "inconclusive": 3}
_DETECTABLE_ERRORS = {"bias": 0.15, "SE": -0.30}
"""A verdict is inconclusive unless errors of this size would fail a gate in some case."""


@dataclass(frozen=True)
class VerdictReason:
    """Why an estimator did not pass. `check` is a clause of the contract, or a gate's `check`."""

    check: str
    message: str
    case: str = ""
    parameter: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """The result of `simstudy.check`. It is true if the estimator passed.

    Attributes
    ----------
    estimator, reference, seed, replicates
        The settings of the check. `reference` is None with `gates_only`.
    contract, gates
        The result of each clause and each gate. `gates` is empty if the suite did not run.
    leaderboard
        Every estimator's rank, bias, coverage, RMSE, failure rate and time, by parameter and case.
    differences
        The estimator's bias, coverage and RMSE minus the reference's.
    failures
        The estimator's failed fits, counted by case and reason.
    suite, scales
        The suite, and the denominator of relative bias for each of its cases and parameters.
    """

    estimator: str
    reference: str | None
    seed: int
    replicates: int
    contract: Sequence[ClauseResult]
    gates: Sequence[Gate] = ()
    leaderboard: pd.DataFrame = field(default_factory=pd.DataFrame)
    differences: pd.DataFrame = field(default_factory=pd.DataFrame)
    failures: pd.DataFrame = field(default_factory=pd.DataFrame)
    suite: Suite = field(default_factory=load_suite)
    scales: BiasScales = field(default_factory=BiasScales)

    @property
    def judged(self) -> list[str]:
        """The parameters that have gates."""
        return list(dict.fromkeys(gate.parameter for gate in self.gates if gate.parameter))

    @property
    def status(self) -> VerdictStatus:
        """One of "pass", "fail", or "inconclusive" if there were too few replicates."""
        if not all([c.passed for c in self.contract] + [gate.passed for gate in self.gates]):
            return "fail"
        return "inconclusive" if self.reasons else "pass"

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    @cached_property
    def reasons(self) -> list[VerdictReason]:
        """Why it did not pass. Poor coverage is omitted where bias or wrong SEs explain it."""
        reasons = [VerdictReason(c.check, c.problem) for c in self.contract if not c.passed]
        failed_gates = [gate for gate in self.gates if not gate.passed]
        explained = {
            (gate.case, gate.parameter) for gate in failed_gates if gate.check != "coverage"
        }
        reasons += [
            VerdictReason(gate.check, self._describe_failed_gate(gate), gate.case, gate.parameter)
            for gate in failed_gates
            if gate.check != "coverage" or (gate.case, gate.parameter) not in explained
        ]
        return reasons or self._list_unscaled_parameters() or self._list_undetectable_errors()

    def _describe_failed_gate(self, gate: Gate) -> str:
        location, name, size = f"in '{gate.case}'", gate.parameter, abs(gate.value)
        precision = f"Monte Carlo SE {gate.mcse:.1%}, tolerance {gate.tolerance:.1%}"
        if gate.check == "bias":
            direction = "too strong" if gate.value > 0 else "too weak"
            scale = self.scales.get_scale(gate.case, name)
            if self.scales.truths[gate.case, name] == 0:
                direction = f"of {scale:.3g}"
            bias = f"{gate.value * scale:+.3g}, or {size:.1%} {direction}"
            return f"{name} is biased {location}: by {bias} ({precision})."
        if gate.check == "SE":
            if math.isinf(gate.value):
                return f"{name} is the same for every cohort {location}."
            error = f"{size:.0%} too {'large' if gate.value > 0 else 'small'}"
            return f"The SEs of {name} are {error} {location} ({precision})."
        if gate.check == "coverage":
            return f"95% intervals for {name} cover {gate.value:.1%} {location} ({precision})."
        counts = self.failures[self.failures["case"] == gate.case]
        reason = "".join(counts.nlargest(1, "failed")["reason"])
        cause = f"Most often: {reason}" if reason else "They lack an estimate or its interval"
        return f"{gate.value:.1%} of fits fail {location} ({precision}). {cause}."

    def _list_unscaled_parameters(self) -> list[VerdictReason]:
        scaled = {gate.parameter for gate in self.gates if gate.check == "bias"}
        return [
            VerdictReason(
                "precision",
                f"The truth of {name} is 0 in every case, so its relative bias is undefined. Add a "
                "scenario with another value, or remove it from `parameters`.",
                parameter=name,
            )
            for name in self.judged
            if name not in scaled
        ]

    def _list_undetectable_errors(self) -> list[VerdictReason]:
        return [
            VerdictReason(
                "precision",
                f"{self.replicates} replicates cannot detect a {size:+.0%} error in the "
                f"{'estimate' if check == 'bias' else check} of {name}. Increase `replicates`.",
                parameter=name,
            )
            for name in self.judged
            for check, size in _DETECTABLE_ERRORS.items()
            if all(
                gate.lowest <= size <= gate.highest
                for gate in self.gates
                if (gate.check, gate.parameter) == (check, name)
            )
        ]

    def to_json(self) -> str:
        """Return the whole verdict as JSON, with null for NaN and infinite values."""
        return json.dumps(self.record.fields, indent=1, allow_nan=False)

    @cached_property
    def record(self) -> VerdictRecord:
        """The verdict as plain data, which formats its text and tables."""
        tables = {
            "leaderboard": self._insert_scales(self.leaderboard),
            "differences": self._insert_scales(self.differences),
            "failures": self.failures,
        }
        record = {
            "format": _JSON_FORMAT_VERSION,
            "estimator": self.estimator,
            "status": self.status,
            "passed": self.passed,
            "reasons": [asdict(reason) for reason in self.reasons],
            "judged": self.judged,
            "reference": self.reference,
            "suite": {
                "name": self.suite.name,
                "version": VERSION,
                "seed": self.seed,
                "replicates": self.replicates,
            },
            "simstudy": __version__,
            "contract": [asdict(clause) | {"passed": clause.passed} for clause in self.contract],
            "gates": [asdict(gate) | {"passed": gate.passed} for gate in self.gates],
            **{name: table.to_dict("records") for name, table in tables.items()},
        }
        return VerdictRecord(_replace_non_finite(record))

    def _insert_scales(self, table: pd.DataFrame) -> pd.DataFrame:
        rows = table.to_dict("records")
        return table.assign(scale=[self.scales.get_scale(x["case"], x["parameter"]) for x in rows])

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n  ".join([self.record.decision, *self.record.reasons])

    def _repr_html_(self) -> str:
        record = self.record
        tables = (table for _, table in record.build_tables())
        return render_notebook_html(
            record.decision,
            *record.reasons,
            record.describe_suite(),
            record.build_contract_table(),
            *tables,
        )


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

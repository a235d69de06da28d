"""The verdict of a check as text and tables, from its JSON record."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from simstudy.core.errors import InputError
from simstudy.rendering.rounding import EMPTY_CELL, format_cell, format_with_mcse
from simstudy.rendering.tables import FormattedTable
from simstudy.results.run_directory import VERDICT

_GATE_HEADINGS = {
    "bias": "Bias, %",
    "SE": "SE error, %",
    "coverage": "Coverage, %",
    "failures": "Failed, %",
}
_UNITS = "Bias and RMSE are in % of the truth, and Monte Carlo SEs are in brackets."


@dataclass(frozen=True)
class VerdictRecord:
    """The parsed result of `Verdict.to_json`, for the terminal, a notebook and the page."""

    fields: Mapping[str, Any]

    @property
    def decision(self) -> str:
        """A line such as ``PASS: joint, judged on assoc.value``."""
        judged = self.fields["judged"]
        scope = f", judged on {' and '.join(judged)}" if judged else ""
        return f"{self.fields['status'].upper()}: {self.fields['estimator']}{scope}"

    @property
    def reasons(self) -> list[str]:
        """Why the estimator did not pass, each after the name of its clause or gate."""
        return [f"{reason['check']}: {reason['message']}" for reason in self.fields["reasons"]]

    @property
    def has_suite_run(self) -> bool:
        """False if a failed clause of the contract stopped the check."""
        return bool(self.fields["gates"])

    def describe_suite(self) -> str:
        suite = self.fields["suite"]
        text = f"Suite {suite['name']} (version {suite['version']}), seed {suite['seed']}"
        if not self.has_suite_run:
            return f"{text}: not run, because the contract failed."
        return f"{text}: {suite['replicates']:,} replicates of each case."

    def build_contract_table(self) -> FormattedTable:
        rows = [
            (clause["check"], "ok" if clause["passed"] else f"FAIL: {clause['problem']}")
            for clause in self.fields["contract"]
        ]
        return FormattedTable(pd.DataFrame(rows, columns=["Clause", "Result"]), "The contract.", 2)

    def build_tables(self) -> Iterator[tuple[str, FormattedTable]]:
        """Yield the name and table of the gates, and of each parameter's comparisons."""
        for parameter in [*self.fields["judged"], ""] if self.has_suite_run else ():
            yield f"{parameter or 'failures'}-gates", self._build_gate_table(parameter)
        for parameter in self.fields["judged"]:
            if len(rows := self._select_rows("leaderboard", parameter)):
                yield f"{parameter}-leaderboard", _build_leaderboard(rows, parameter)
            if len(rows := self._select_rows("differences", parameter)):
                subject = f"{self.fields['estimator']} minus {self.fields['reference']}"
                yield f"{parameter}-differences", _build_differences(rows, parameter, subject)

    def _select_rows(self, table: str, parameter: str) -> pd.DataFrame:
        rows = [row for row in self.fields[table] if row["parameter"] == parameter]
        return pd.DataFrame(
            {key: math.nan if value is None else value for key, value in row.items()}
            for row in rows
        )

    def _build_gate_table(self, parameter: str) -> FormattedTable:
        """Tabulate the gates of `parameter`, or those of the failure rate if it is empty."""
        gates, cells = self._select_rows("gates", parameter), dict[str, dict[str, str]]()
        for gate in gates.to_dict("records"):
            value = EMPTY_CELL if math.isnan(gate["value"]) else f"{100 * gate['value']:z.1f}"
            limits = f"[{100 * gate['lowest']:z.1f}, {100 * gate['highest']:z.1f}]"
            row = cells.setdefault(gate["case"], {"Case": gate["case"]})
            row[_GATE_HEADINGS[gate["check"]]] = (
                f"{'' if gate['passed'] else 'FAIL '}{value} {limits}"
            )
        caption = f"Gates for {parameter or 'failed fits'}, with the range that passes."
        table = pd.DataFrame(list(cells.values())).fillna(EMPTY_CELL)
        return FormattedTable(table, caption, 1, values=gates)


def read_verdict(directory: Path) -> VerdictRecord | None:
    """Return the verdict that a check has saved in `directory`, or None if there is none."""
    if not (path := directory / VERDICT).is_file():
        return None
    try:
        record = VerdictRecord(json.loads(path.read_bytes()))
        is_saved_by_check = "checked" in record.fields  # `--json` prints a record without it
    except ValueError, TypeError:
        raise InputError(f"'{path}' is damaged. Remove it, or run the check again.") from None
    return record if is_saved_by_check else None


def _format_percent(rows: pd.DataFrame, column: str, scale: float | pd.Series[float]) -> list[str]:
    values = 100 * rows[column] / scale
    errors = (100 * rows[f"{column}_mcse"] / scale).abs()
    return [format_with_mcse(value, mcse, 1) for value, mcse in zip(values, errors, strict=True)]


def _build_leaderboard(rows: pd.DataFrame, parameter: str) -> FormattedTable:
    cells = {
        "Case": rows["case"].where(rows["gated"], rows["case"] + " (ranked only)"),
        "Estimator": rows["estimator"],
        "Rank": rows["rank"].map(format_cell),
        "Bias, %": _format_percent(rows, "bias", rows["scale"]),
        "Coverage, %": _format_percent(rows, "coverage", 1),
        "RMSE, %": [format_cell(x, 3) for x in 100 * rows["rmse"] / rows["scale"].abs()],
        "Failed, %": [f"{100 * rate:.1f}" for rate in rows["failure_rate"]],
        "ms": [format_cell(round(x) if x >= 100 else x, 2) for x in 1000 * rows["seconds"]],
    }
    caption = f"Leaderboard for {parameter}, by RMSE. {_UNITS}"
    return FormattedTable(pd.DataFrame(cells), caption, 2, 1, rows)


def _build_differences(rows: pd.DataFrame, parameter: str, subject: str) -> FormattedTable:
    cells = {
        "Case": rows["case"],
        "Bias, %": _format_percent(rows, "bias", rows["scale"]),
        "Coverage, %": _format_percent(rows, "coverage", 1),
        "RMSE, %": _format_percent(rows, "rmse", rows["scale"].abs()),
        "RMSE is": rows["rmse_is"],
    }
    caption = f"{subject} for {parameter}, on the same cohorts. {_UNITS}"
    return FormattedTable(pd.DataFrame(cells), caption, 1, values=rows)

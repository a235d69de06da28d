"""Choosing replicate counts by a Monte Carlo SE goal.

A scenario is evaluated at a fixed sequence of counts n, on its first n replicates only. So the
final count does not depend on the jobs, the order of completion or what is already stored.
"""

import math
from pathlib import Path

from simstudy.core.errors import InputError, suggest_choice
from simstudy.results.run_directory import Manifest, Run
from simstudy.runner.plan import ScenarioEntry
lazy from simstudy.report.summarize import summarize

_GROWTH_FACTOR = 1.25
REACHED, CAPPED, UNDEFINED = "reached", "capped", "undefined"


def increase_replicate_counts(
    directory: Path, manifest: Manifest, scenarios: list[ScenarioEntry]
) -> list[ScenarioEntry]:
    """Evaluate scenarios whose fits are all stored. Return those that need more replicates."""
    goal = manifest["study"]["precision"]
    if not (goal and scenarios):
        return []
    largest_mcse = _compute_largest_mcse(Run(directory, {**manifest, "scenarios": scenarios}))
    extended = []
    for scenario in scenarios:
        mcse, replicate_count = largest_mcse.get(scenario["name"]), scenario["replicates"]
        if mcse is None:
            scenario["precision"] = UNDEFINED
        elif mcse <= goal["mcse"]:
            scenario["precision"] = REACHED
        elif replicate_count >= goal["max_replicates"]:
            scenario["precision"] = CAPPED
        else:
            scenario["replicates"] = min(
                math.ceil(_GROWTH_FACTOR * replicate_count), goal["max_replicates"]
            )
            extended.append(scenario)
    return extended


def describe_precision(manifest: Manifest) -> str:
    goal = manifest["study"]["precision"]
    states = [scenario.get("precision") for scenario in manifest["scenarios"]]
    text = (
        f"The Monte Carlo SE of {goal['measure']} of {goal['parameter']} is within "
        f"{goal['mcse']:g} in {states.count(REACHED)} of {len(states)} scenarios."
    )
    if capped := states.count(CAPPED):
        text += f" In {capped} it is not, after the cap of {goal['max_replicates']:,} replicates."
    if undefined := states.count(UNDEFINED):
        text += f" In {undefined} that measure is undefined, so no replicates were added."
    return text


def _compute_largest_mcse(run: Run) -> dict[str, float]:
    goal = run.manifest["study"]["precision"]
    rows = summarize(run, only=[goal["measure"]])
    if goal["parameter"] not in set(rows["parameter"]):
        _validate_parameter(run, goal["parameter"])
    rows = rows[rows["parameter"] == goal["parameter"]]
    if goal["estimators"]:
        rows = rows[rows["estimator"].isin(goal["estimators"])]
    mcse = rows["mcse"].fillna(math.inf)
    if goal["measure"].endswith(("coverage", "power")):
        # At 0% or 100% the formula gives 0. Use the SE with one replicate reversed.
        mcse = mcse.clip(lower=1 / rows["n"])
    return {str(name): float(value) for name, value in mcse.groupby(rows["scenario"]).max().items()}


def _validate_parameter(run: Run, parameter: str) -> None:
    """Reject a misspelled `parameter` in the first round, which includes every scenario."""
    is_first = run.manifest["scenarios"][0]["replicates"] == run.manifest["study"]["replicates"]
    if not is_first or run.manifest["shard"]:
        return
    names = (run.count_parameter_rows(entry["name"]) for entry in run.manifest["scenarios"])
    known = {name for row_counts in names for name in row_counts}
    if known and parameter not in known:
        hint = suggest_choice(parameter, sorted(known))
        raise InputError(f"precision.parameter: no estimator gives '{parameter}'. {hint}")

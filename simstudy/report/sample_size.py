"""The result of a search for a sample size, with its text, table and plot."""

import json
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import PercentFormatter

from simstudy.core.inference import Z_95
from simstudy.io.files import write_atomically
from simstudy.metrics.power_curve import PowerCurve
from simstudy.rendering.colours import BLUE, GREY
from simstudy.rendering.tables import FormattedTable, render_notebook_html
lazy from simstudy.rendering.style import apply_style, create_figure

SAMPLE_SIZE_FILE, POWER_CURVE_FILE = "sample-size.json", "power-curve.csv"


@dataclass(frozen=True, eq=False, repr=False)
class SampleSizeEstimate:
    """The result of `simstudy.estimate_sample_size`.

    Attributes
    ----------
    patients
        The estimated number of patients, in all arms together, that gives `power`.
    lower, upper
        Its 95% Monte Carlo interval.
    power, alpha
        The target power, and the two-sided significance level.
    type_1_error, type_1_error_mcse
        The rejection rate with `patients` under the null scenario, and its Monte Carlo SE. They
        are None if there is no null scenario.
    scenario, estimator, parameter
        What was searched.
    curve
        A row for each simulated size: `patients`, `replicates`, `failed`, `power`, `mcse` and
        the `fitted` power.
    model
        The probit curve that gives `patients`.
    directory
        The output directory.
    """

    patients: int
    lower: int
    upper: int
    power: float
    alpha: float
    type_1_error: float | None
    type_1_error_mcse: float | None
    scenario: str
    estimator: str
    parameter: str
    curve: pd.DataFrame
    model: PowerCurve
    directory: Path

    def describe(self) -> list[str]:
        """Return the result as sentences."""
        sentences = [
            f"{self.patients:,} patients (95% Monte Carlo interval {self.lower:,} to "
            f"{self.upper:,}) give {self.estimator} a power of {100 * self.power:g}% for "
            f"{self.parameter}, in a two-sided test at {100 * self.alpha:g}%."
        ]
        if self.type_1_error is None or self.type_1_error_mcse is None:
            remedy = "Give `null` (--null KEY=VALUE): the scenario keys under which the truth is 0."
            return [*sentences, f"The type I error is not estimated. {remedy}"]
        sentences.append(
            f"The type I error is {self.type_1_error:.1%} "
            f"(Monte Carlo SE {self.type_1_error_mcse:.1%})."
        )
        if self.type_1_error > self.alpha + Z_95 * self.type_1_error_mcse:
            sentences.append("That is significantly above `alpha`, which inflates the power.")
        return sentences

    def format_curve(self) -> FormattedTable:
        """Return `curve` as a table of text."""
        curve = self.curve
        cells = {
            "Patients": curve["patients"].map("{:,}".format),
            "Replicates": curve["replicates"].map("{:,}".format),
            "Failed": curve["failed"].map("{:,}".format),
            "Power": curve["power"].map("{:.1%}".format),
            "Monte Carlo SE": curve["mcse"].map("{:.1%}".format),
            "Fitted": curve["fitted"].map("{:.1%}".format),
        }
        return FormattedTable(pd.DataFrame(cells), "A failed fit counts as no rejection.", 0)

    def plot(self) -> Figure:
        """Plot the simulated and fitted power, with the estimated size and its interval.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return apply_style(_plot_power_curve)(self)

    def write_files(self) -> None:
        """Write the numbers and the curve to `directory`."""
        names = [x.name for x in fields(self) if x.name not in ("curve", "model", "directory")]
        with write_atomically(self.directory / SAMPLE_SIZE_FILE) as path:
            path.write_text(json.dumps({x: getattr(self, x) for x in names}, indent=1) + "\n")
        with write_atomically(self.directory / POWER_CURVE_FILE) as path:
            self.curve.to_csv(path, index=False)

    def __repr__(self) -> str:
        return "\n".join(self.describe())

    def _repr_html_(self) -> str:
        return render_notebook_html(*self.describe(), self.format_curve())


def _plot_power_curve(result: SampleSizeEstimate) -> Figure:
    figure = create_figure(5.0, 3.4)
    axes, curve = figure.subplots(), result.curve
    sizes = np.linspace(0.9 * curve["patients"].min(), 1.05 * curve["patients"].max(), 100)
    label = f"{result.patients:,} patients ({result.lower:,} to {result.upper:,})"
    axes.axvspan(result.lower, result.upper, color=BLUE, alpha=0.15, linewidth=0, label=label)
    axes.axhline(result.power, color=GREY, linestyle="--", linewidth=1, label="Target")
    axes.plot(sizes, result.model.compute_power(sizes), color=BLUE, label="Fitted")
    axes.errorbar(
        curve["patients"],
        curve["power"],
        Z_95 * curve["mcse"],
        fmt="o",
        color=BLUE,
        label="Simulated, with 95% interval",
    )
    axes.set(xlabel="Patients", ylabel="Power", title=f"{result.estimator}: {result.parameter}")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="lower right")
    return figure

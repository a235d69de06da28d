"""The result of `predict_copd`, as tables, text and JSON."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter

import pandas as pd
lazy from matplotlib.figure import Figure

from simstudy.copd.grades import GRADES
from simstudy.copd.patients import CopdPatients
from simstudy.core.errors import InputError
from simstudy.models.marker_forecast import Target
lazy from simstudy.copd.plots import plot_fan_chart, plot_grade_bars
lazy from simstudy.rendering.style import PAGE_WIDTH
lazy from simstudy.rendering.tables import FormattedTable, render_notebook_html

SMOKING_LABELS = {
    "continuous": "Keeps smoking",
    "intermittent": "Quits at times",
    "sustained": "Quits for good",
}
ANY_SMOKER = "Any smoker"
"""The label of a prediction whose equation does not use smoking."""
_EQUATION_LABELS = {
    "full": "the full equation",
    "no_oconnor": "the equation without the O'Connor slope",
    "fev1_alone": "the equation for FEV1 alone",
}
RESEARCH_ONLY = "For research. This is not a medical device, nor a basis for a patient's care."
_JSON_CHUNK_ROWS = 10_000
_NOTEBOOK_ROWS = 20
_CASE_COLUMNS = ["id", "smoking", "equation", "outside_population"]


@dataclass(frozen=True, eq=False, repr=False)
class CopdPrediction:
    """The result of `predict_copd`.

    FEV1 is in litres, changes are in mL a year, and probabilities are in [0, 1]. `lower` and
    `upper` bound a future measurement; `latent_lower` and `latent_upper` bound the latent value.

    Attributes
    ----------
    years
        A row for each patient, smoking behaviour and year.
    summary
        The last year's rows, with the change since baseline, `rapid_decline` and `notes`.
    patients
        The validated inputs.
    level, rapid, chances_of
        The arguments of `predict_copd`.
    unused_columns
        The columns of the patients table that are not inputs.
    """

    years: pd.DataFrame
    summary: pd.DataFrame
    patients: CopdPatients
    level: float
    rapid: float
    chances_of: Target
    unused_columns: tuple[str, ...]

    def split_by_smoking(self) -> list[tuple[str, pd.DataFrame]]:
        """Return each smoking behaviour's label and rows of `years`, for a single patient."""
        if len(self.patients.ids) > 1:
            raise InputError("This output needs a single patient. Predict for that patient alone.")
        groups = self.years.groupby("smoking", observed=True, sort=False, dropna=False)
        return [(SMOKING_LABELS.get(str(name), ANY_SMOKER), rows) for name, rows in groups]

    def list_notes(self) -> list[str]:
        """Return the first patient's notes, one sentence each."""
        return _split_sentences(self.summary["notes"].iloc[0])

    def count_notes(self) -> Counter[str]:
        """Count the patients that each note applies to."""
        counts: Counter[str] = Counter()
        for notes, count in self.summary.drop_duplicates("id")["notes"].value_counts().items():
            counts.update(dict.fromkeys(_split_sentences(str(notes)), count))
        return counts

    def format_years(self, years: pd.DataFrame) -> pd.DataFrame:
        """Format rows of `years` for display."""
        level = f"{100 * self.level:g}%"
        columns = {
            "Year": years["year"].map("{:g}".format),
            "Mean": years["mean"].map("{:.2f}".format),
            f"{level}, measured": format_intervals(years["lower"], years["upper"]),
            f"{level}, latent": format_intervals(years["latent_lower"], years["latent_upper"]),
        }
        if years["mild"].notna().all():
            columns |= {
                name: years[grade].map(format_probability) for grade, name in GRADES.items()
            }
        return pd.DataFrame(columns)

    def format_summary(self) -> pd.DataFrame:
        """Format a single patient's last year, with a column for each smoking behaviour."""
        rows, level = self.summary, f"{100 * self.level:g}%"
        year = f"year {rows['year'].iloc[0]:g}"

        def format_changes(prefix: str) -> list[str]:
            return format_intervals(rows[f"{prefix}_lower"], rows[f"{prefix}_upper"], 0)

        lines = {
            f"FEV1 at {year}, L": list(map("{:.2f}".format, rows["mean"])),
            "Change, mL a year": list(map("{:z.0f}".format, rows["change_ml"])),
            f"{level} interval, measured": format_changes("change_ml"),
            f"{level} interval, latent": format_changes("change_ml_latent"),
            f"Loses over {self.rapid:g} mL a year": list(
                map(format_probability, rows["rapid_decline"])
            ),
        }
        if rows["mild"].notna().all():
            for grade, name in GRADES.items():
                lines[f"{name} at {year}"] = list(map(format_probability, rows[grade]))
        behaviours = [name for name, _ in self.split_by_smoking()]
        return pd.DataFrame.from_dict(lines, "index", columns=behaviours).reset_index(names="")

    def describe_method(self) -> str:
        """Name the equation, target and reference population used for the first patient."""
        first = self.summary.iloc[0]
        target = "the latent FEV1" if self.chances_of == "latent" else "a measurement"
        text = f"From {_EQUATION_LABELS[first['equation']]} (Zafari et al., CMAJ 2016)."
        text += f" Probabilities are for {target}."
        if pd.notna(first["mild"]):
            group = first["ethnicity"].replace("mexican_american", "Mexican American")
            text += f" Grades use NHANES III for {group} adults."
        return text

    def plot(self, interval: Target = "measurement", width: float | None = None) -> Figure:
        """Plot a single patient's FEV1 as a fan chart, for each smoking behaviour.

        Parameters
        ----------
        interval
            The prediction interval to shade: for a "measurement" or for the "latent" FEV1.
        width
            The figure's width in inches. By default, that of a journal's page.

        Returns
        -------
        Figure

        Raises
        ------
        InputError
            If the prediction has several patients.
        """
        cases = self.split_by_smoking()
        return plot_fan_chart(cases, self.patients, interval, self.level, width or PAGE_WIDTH)

    def plot_grades(self, width: float | None = None) -> Figure:
        """Plot a single patient's GOLD grade probabilities by year, for each smoking behaviour.

        Parameters
        ----------
        width
            The figure's width in inches. By default, that of a journal's page.

        Returns
        -------
        Figure

        Raises
        ------
        InputError
            If the prediction has several patients, or lacks the inputs that grades need.
        """
        if self.years["mild"].isna().all():
            raise InputError("Grades need age, sex, height and an NHANES III ethnic group.")
        return plot_grade_bars(self.split_by_smoking(), width or PAGE_WIDTH)

    def iterate_json_objects(self) -> Iterator[str]:
        """Yield each patient's summary, `years` and smoking `alternatives` as JSON text."""
        notes = [_split_sentences(text) for text in self.summary["notes"]]
        summaries = _iterate_json_rows(self.summary.assign(notes=pd.Series(notes)))
        years = _iterate_json_rows(self.years.drop(columns=_CASE_COLUMNS))
        count = len(self.years) // len(self.summary)
        # Joined as text, as a million rows of Python objects would take gigabytes.
        cases = (f'{row[:-1]},"years":[{",".join(islice(years, count))}]' for row in summaries)
        for _, group in groupby(zip(self.summary["id"], cases, strict=True), itemgetter(0)):
            actual, *alternatives = (case for _, case in group)
            yield f'{actual},"alternatives":[{",".join(case + "}" for case in alternatives)}]}}'

    def __repr__(self) -> str:
        if len(self.patients.ids) > 1:
            return repr(self.summary)
        table = self.format_summary().set_index("").rename_axis(None).to_string()
        return "\n".join([table, self.describe_method(), *self.list_notes()])

    def _repr_html_(self) -> str:
        if len(self.patients.ids) > 1:
            return self.summary.to_html(max_rows=_NOTEBOOK_ROWS, show_dimensions=True)
        table = FormattedTable.from_frame(self.format_summary(), label_count=1)
        return render_notebook_html(table, self.describe_method(), *self.list_notes())


def format_probability(probability: float) -> str:
    """Format `probability` as a percentage that is never rounded to 0% or 100%."""
    return (
        "<1%" if probability < 0.005 else ">99%" if probability >= 0.995 else f"{probability:.0%}"
    )


def format_intervals(lower: Iterable[float], upper: Iterable[float], digits: int = 2) -> list[str]:
    bounds = zip(lower, upper, strict=True)
    return [f"{low:z.{digits}f} to {high:z.{digits}f}" for low, high in bounds]


def _split_sentences(notes: str) -> list[str]:
    return re.split(r"(?<=\.) ", notes) if notes else []


def _iterate_json_rows(frame: pd.DataFrame) -> Iterator[str]:
    for start in range(0, len(frame), _JSON_CHUNK_ROWS):
        chunk = frame.iloc[start : start + _JSON_CHUNK_ROWS]
        yield from chunk.to_json(orient="records", lines=True).splitlines()

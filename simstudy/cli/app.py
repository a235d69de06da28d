"""The `simstudy` command. Each subcommand is `execute_command` in the module of its name.

A subcommand's module is imported on use, and imports numerical libraries lazily, so that `--help`
is instant.
"""

import io
import sys

from cyclopts import App

from simstudy.core.errors import SimstudyError
from simstudy.core.version import __version__

COMMANDS = {
    "run": "Run a simulation study, or resume it.",
    "studies": "List the shipped studies, or copy one for editing.",
    "simulate": "Write one simulated cohort to CSV.",
    "preview": "Plot a scenario before running it.",
    "sample-size": "Search by simulation for the number of patients that gives a power.",
    "replay": "Refit one replicate in the foreground.",
    "merge": "Combine the shards of a study.",
    "summarize": "Score a run, or any table of estimates.",
    "report": "Rebuild a run's report, and export its tables and figures.",
    "check": "Test an estimator against the benchmarks.",
    "fit": "Fit a model to a cohort.",
    "predict": "Predict patients' markers and risk from a saved joint fit.",
    "cross-validate": "Score dynamic predictions of risk on a cohort, by cross-validation.",
    "copd": "Predict FEV1 in COPD from the published equations.",
    "serve": "Open the web calculator.",
}

app = App(
    name="simstudy",
    help="Simulation studies of joint models for lung function.",
    version=__version__,
)
for index, (name, description) in enumerate(COMMANDS.items()):
    reference = f"simstudy.cli.{name.replace('-', '_')}:execute_command"
    app.command(reference, name=name, help=description, sort_key=index)


def main() -> None:
    """Run a subcommand. An input or system error prints its message and exits with code 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack a label's characters
    for name in COMMANDS.keys() & sys.argv[1:2]:
        app[name].help = app[name].default_command.__doc__  # the summary would override it
    try:
        app()
    except (SimstudyError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("Error: out of memory. Use fewer rows or jobs, or a larger machine.", file=sys.stderr)
        sys.exit(2)

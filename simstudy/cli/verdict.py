"""A check's verdict in the terminal."""

from simstudy.benchmark.verdict import Verdict
from simstudy.cli.terminal import create_console, format_grouped_table, print_lines

_STATUS_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}


def print_verdict(verdict: Verdict) -> None:
    """Print the contract and the tables, and then the decision, so that it stays in view."""
    record, console = verdict.record, create_console()
    print_lines("Contract", style="bold")
    for clause in verdict.contract:
        print_lines(f"  {'ok  ' if clause.passed else 'FAIL'}  {clause.check}")
    print_lines(f"\n{record.describe_suite()}\n")
    for _, table in record.build_tables():
        console.print(format_grouped_table(table, console.width))
    print_lines(record.decision, style=f"bold {_STATUS_COLOURS[verdict.status]}")
    print_lines(*(f"  {reason}" for reason in record.reasons))

"""Benchmark cases and their timing."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

SEED = int(os.environ.get("SIMSTUDY_BENCHMARK_SEED", 9041))
PeerTimer = Callable[[], float | None]
"""Returns the peer's seconds, or None when it is not installed."""


@dataclass(frozen=True)
class BenchmarkCase:
    """One job. `run` is timed warm; preparing its inputs belongs outside it."""

    name: str
    run: Callable[[], object]
    peers: Mapping[str, PeerTimer] = field(default_factory=dict)


def measure_seconds(
    job: Callable[[], object], budget_seconds: float = 1.0, is_warm: bool = False
) -> float:
    """Return the median wall time of calls over `budget_seconds`, after a warm-up call."""
    if not is_warm:
        job()
    times: list[float] = []
    while sum(times) < budget_seconds:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return sorted(times)[(len(times) - 1) // 2]


def prepare_command(*arguments: object) -> Callable[[], object]:
    """Return a function that runs a `simstudy` command in a new process."""
    command_line = [sys.executable, "-m", "simstudy", *map(str, arguments)]
    return lambda: subprocess.run(
        command_line, check=True, capture_output=True, cwd=get_temp_directory()
    )


def prepare_r_peer(packages: list[str], setup: str, job: str, repeat_count: int = 3) -> PeerTimer:
    """Return a timer of the R code `job`, which runs after `setup`."""
    script = f"""
        for (p in c({", ".join(map(repr, packages))}))
            if (!suppressMessages(require(p, character.only = TRUE))) quit(status = 3)
        {setup}
        times <- c()
        while (length(times) < {repeat_count} && sum(times) < 20) {{
            start <- Sys.time()
            {job}
            times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
        }}
        cat("\n", sort(times)[ceiling(length(times) / 2)])
    """

    def time_peer() -> float | None:
        if not shutil.which("Rscript"):
            return None
        path = get_temp_directory() / "peer.R"
        path.write_text(script)
        process = subprocess.run(
            ["Rscript", path], capture_output=True, text=True, cwd=get_temp_directory()
        )
        if process.returncode == 3:
            return None
        if process.returncode:
            raise RuntimeError(process.stderr)
        return float(process.stdout.split()[-1])

    return time_peer


@cache
def _create_temp_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def get_temp_directory() -> Path:
    """Return a directory that is deleted when the process exits."""
    return Path(_create_temp_directory().name)

"""Time simstudy beside its peers on one core, and print a Markdown table.

    python scripts/benchmark.py           the headline ratios, in under ten minutes
    python scripts/benchmark.py --full    every area, in hours
    python scripts/benchmark.py headline --rounds 7
    python scripts/benchmark.py joint cox --patients 500 5000 --visits dense

Peers that are not installed are left out. Only ratios from one run mean anything.
"""

import argparse
import os
import threading
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import psutil
from benchmarks.harness import BenchmarkCase, measure_seconds

FIXED_SIZES = {
    "bayes": [(500, "dense")],
    "marginal": [(500, "sparse"), (500, "dense")],
    "full_registry": [(35_000, "dense")],
    "headline": [(500, "dense")],
    "multivariate": [(500, "dense")],
    "model_parts": [(500, "dense")],
    "multivariate_registry": [(35_000, "dense")],
    "registry": [(35_000, "dense")],
    "scaling": [(35_000, "dense")],
}
DEFAULT_AREAS = ["headline", "multivariate", "model_parts"]
AREAS = sorted(
    path.stem
    for path in Path(__file__).with_name("benchmarks").glob("*.py")
    if "def generate_cases(" in path.read_text()
)


class PeakMemoryMonitor(threading.Thread):
    """Resident memory in MB: of the largest child process, or else of this one."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.stopped, self.parent_rss, self.child_rss = threading.Event(), 0, 0
        self.start()

    def run(self) -> None:
        process = psutil.Process()
        while True:
            self.parent_rss = max(self.parent_rss, process.memory_info().rss)
            with suppress(psutil.Error):
                for child in process.children(recursive=True):
                    self.child_rss = max(self.child_rss, child.memory_info().rss)
            if self.stopped.wait(0.01):
                return

    def stop(self) -> float:
        self.stopped.set()
        self.join()
        return (self.child_rss or self.parent_rss) / 1e6


def format_duration(time: float) -> str:
    return f"{time * 1e3:.3g} ms" if time < 0.9995 else f"{time:.3g} s"


def measure_case(case: BenchmarkCase, options: argparse.Namespace) -> list[str]:
    memory = PeakMemoryMonitor()
    case.run()  # which also warms it up
    peak = memory.stop()
    # A shared machine's speed drifts, so simstudy and the peers alternate in each round.
    simstudy_times, peer_times = [], defaultdict(list)
    for _ in range(options.rounds):
        simstudy_times.append(measure_seconds(case.run, options.budget, is_warm=True))
        for name, peer in {} if options.no_peers else case.peers.items():
            if (time := peer()) is not None:
                peer_times[name].append(time)
    ratios = (
        f"{name} {format_comparison(times, simstudy_times)}" for name, times in peer_times.items()
    )
    return [format_duration(median(simstudy_times)), f"{peak:,.0f}", "; ".join(ratios)]


def format_comparison(peer_times: list[float], simstudy_times: list[float]) -> str:
    ratios = [
        peer_time / simstudy_time
        for peer_time, simstudy_time in zip(peer_times, simstudy_times, strict=True)
    ]
    spread = f" ({min(ratios):,.1f} to {max(ratios):,.1f})" if len(ratios) > 1 else ""
    return f"{format_duration(median(peer_times))}: {median(ratios):,.1f}x{spread}"


def run_area(area: str, patient_count: int, visits: str, options: argparse.Namespace) -> None:
    for case in import_module(f"benchmarks.{area}").generate_cases(
        patient_count, visits == "dense"
    ):
        if options.only in case.name:
            cells = [area, case.name, f"{patient_count:,}", visits, *measure_case(case, options)]
            print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("areas", nargs="*", default=DEFAULT_AREAS, help=", ".join(AREAS))
    parser.add_argument("--full", action="store_true", help="run every area")
    parser.add_argument("--patients", nargs="+", type=int, default=[100, 500, 5_000, 50_000])
    parser.add_argument(
        "--visits", nargs="+", choices=["dense", "sparse"], default=["dense", "sparse"]
    )
    parser.add_argument("--only", default="", help="run the cases with this in their name")
    parser.add_argument("--budget", type=float, default=1.0, help="seconds of repeats for a case")
    parser.add_argument("--rounds", type=int, default=1, help="number of alternating rounds")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()

    os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    if hasattr(os, "sched_setaffinity"):  # R and the commands inherit it
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print(
        "| area | case | patients | visits | time | peak MB | peers |\n" + "| --- " * 7 + "|",
        flush=True,
    )
    for area in AREAS if options.full else options.areas:
        for patient_count, visits in FIXED_SIZES.get(area) or product(
            options.patients, options.visits
        ):
            with ProcessPoolExecutor(
                1, get_context("spawn")
            ) as executor:  # isolates the peak memory
                executor.submit(run_area, area, patient_count, visits, options).result()


if __name__ == "__main__":
    main()

"""The runner's commands. Run alone, it measures two-job scaling and overhead:

cd scripts && python -m benchmarks.runner
"""

import itertools
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from threadpoolctl import threadpool_limits

import simstudy
from benchmarks.harness import SEED, BenchmarkCase, get_temp_directory, prepare_command
from simstudy.plugins import run_estimator
from simstudy.study.study import create_estimator_rng

ESTIMATORS = ("joint", "separate", "last_value", "two_stage", "oracle")
NO_OUTPUT = {"summary": False, "report": False, "progress": False}
_DIRECTORY_COUNTER = itertools.count()


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    replicates = max(2, 20_000 // patient_count)
    study = _write_study_file(patient_count, is_dense, replicates, ESTIMATORS)
    finished, sharded = _allocate_path(), _allocate_path()
    simstudy.run(study, finished, **NO_OUTPUT)
    for shard in ("1/2", "2/2"):
        simstudy.run(study, sharded, shard=shard, **NO_OUTPUT)
    size = f"{replicates} replicates of 5 estimators"

    def prepare_run_command(*options: object) -> Callable[[], object]:
        return lambda: prepare_command("run", study, "--out", _allocate_path(), *options)()

    yield BenchmarkCase("load_study", lambda: simstudy.load_study(study))
    yield BenchmarkCase(f"run, {size}, 1 job", partial(_time_run, study, 1))
    yield BenchmarkCase(
        "run, nothing left to do", lambda: simstudy.run(study, finished, **NO_OUTPUT)
    )
    yield BenchmarkCase("read_run", lambda: simstudy.read_run(finished).estimates)
    yield BenchmarkCase("dry_run", lambda: simstudy.dry_run(study, _allocate_path()))
    yield BenchmarkCase("replay", lambda: simstudy.replay(finished).fits)
    yield BenchmarkCase(
        "merge, 2 shards", lambda: simstudy.merge(sharded, _allocate_path(), **NO_OUTPUT)
    )
    yield BenchmarkCase(f"simstudy run, {size}", prepare_run_command())
    yield BenchmarkCase("simstudy run --no-report", prepare_run_command("--no-report"))
    yield BenchmarkCase("simstudy run --dry-run", prepare_run_command("--dry-run"))
    yield BenchmarkCase("simstudy replay", prepare_command("replay", study))
    yield BenchmarkCase(
        "simstudy merge --no-report", prepare_command("merge", sharded, "--no-report")
    )
    yield BenchmarkCase("simstudy studies", prepare_command("studies"))


class RunTiming(NamedTuple):
    """The wall time of a run, and the time inside fits, summed over workers."""

    wall_seconds: float
    fit_seconds: float

    @property
    def utilization(self) -> float:
        """Unlike an absolute time, this ratio is stable when the machine's speed varies."""
        return self.fit_seconds / self.wall_seconds


def measure_scaling(estimators: tuple[str, ...], replicates: int, round_count: int = 5) -> None:
    """Compare whole runs, with start-up and saving, to a loop that only simulates and fits."""
    study, half_study, warm_up_study = (
        _write_study_file(500, True, replicates // n, estimators) for n in (1, 2, 50)
    )
    _time_run(warm_up_study, 1)
    measurements = defaultdict(list)
    for _ in range(round_count):
        plain_loop, one_job, two_jobs = (
            _time_plain_loop(study),
            _time_run(study, 1),
            _time_run(study, 2),
        )
        with ProcessPoolExecutor(2) as pool:
            list(pool.map(_time_plain_loop, [warm_up_study, warm_up_study]))
            parallel_loops = max(pool.map(_time_plain_loop, [half_study, half_study]))
        measurements["seconds with 1 job"].append(one_job.wall_seconds)
        measurements["runner overhead, %"].append(
            100 * (1 - one_job.utilization / plain_loop.utilization)
        )
        measurements["2 jobs against 1, by time in fits"].append(
            two_jobs.utilization / one_job.utilization
        )
        measurements["2 jobs against 1, by wall time"].append(
            one_job.wall_seconds / two_jobs.wall_seconds
        )
        measurements["2 plain loops against 1, by wall time"].append(
            plain_loop.wall_seconds / parallel_loops.wall_seconds
        )
    print(f"{', '.join(estimators)}: {replicates:,} replicates of 500 patients")
    for name, values in measurements.items():
        print(f"  {name}: {median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


def _time_plain_loop(path: Path) -> RunTiming:
    study = simstudy.load_study(path)
    (scenario,) = study.scenarios
    rng = create_estimator_rng(SEED, scenario, 1)
    with threadpool_limits(1):
        start, fit_seconds = time.perf_counter(), 0.0
        for replicate in range(1, study.settings.replicates + 1):
            cohort = study.simulate_cohort(scenario, replicate)
            fit_start = time.perf_counter()
            for estimator in study.estimators.values():
                run_estimator(estimator, cohort, rng)
            fit_seconds += time.perf_counter() - fit_start
        return RunTiming(time.perf_counter() - start, fit_seconds)


def _time_run(study: Path, jobs: int) -> RunTiming:
    start, out = time.perf_counter(), _allocate_path()
    result = simstudy.run(study, out, jobs=jobs, **NO_OUTPUT)
    wall_seconds = time.perf_counter() - start
    fits = result.estimates.drop_duplicates(["replicate", "estimator"])
    shutil.rmtree(out)
    return RunTiming(wall_seconds, fits["seconds"].sum())


def _write_study_file(
    patient_count: int, is_dense: bool, replicates: int, estimators: tuple[str, ...]
) -> Path:
    path = _allocate_path().with_suffix(".toml")
    lines = [f"seed = {SEED}", f"replicates = {replicates}", f"scenario.patients = {patient_count}"]
    lines += [f"scenario.visits.gap = {0.25 if is_dense else 1}"]
    for name in estimators:
        lines += [f"[estimators.{name}]", *["baseline = 'weibull'"] * (name == "joint")]
    path.write_text("\n".join(lines))
    return path


def _allocate_path() -> Path:
    return get_temp_directory() / f"run-{next(_DIRECTORY_COUNTER)}"


if __name__ == "__main__":
    measure_scaling(ESTIMATORS, replicates=1_000)
    measure_scaling(("last_value",), replicates=3_000)

"""A generator and estimators that are fast, some with injected faults. Studies load this file."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simstudy import Cohort, FitError


@dataclass(frozen=True)
class Normal:
    mean: float = 0.0
    sd: float = 1.0
    patients: int = 5
    breaks: str = ""

    def simulate(self, rng):
        if self.breaks == "raises":
            raise ZeroDivisionError("no cohort today")
        if self.breaks == "dies":
            os._exit(7)
        indices = np.arange(self.patients)
        values = rng.normal(self.mean, self.sd, self.patients)
        ones = np.ones(self.patients)
        return Cohort(indices, ones, indices % 2, {}, indices, 0 * ones, {"y": values})

    def truth(self, parameters):
        return {"mean": self.mean}

    def describe(self):
        return [f"Normal with mean {self.mean}."]


def estimate_mean(cohort, pause=0.0):
    y = cohort.measurements["y"]
    if pause:
        time.sleep(pause)
    return {"mean": (y.mean(), y.std(ddof=1) / len(y) ** 0.5)}


def estimate_noisy_mean(cohort, rng):
    return {"mean": cohort.measurements["y"][0] + rng.normal(), "other": 1.0}


def inject_fault(cohort, fault, trigger, marker=""):
    """Fail on the cohort whose first value is `trigger`."""
    if cohort.measurements["y"][0] != trigger:
        return estimate_mean(cohort)
    if fault == "raises":
        raise ValueError("patient 17 is odd")
    if fault == "names":
        raise FitError("no events", "Wait longer.")
    if fault == "exits":
        sys.exit(3)
    if fault == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "is killed once" and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "needs a file":
        Path(marker).read_text()
    if fault == "hangs":
        ctypes.PyDLL(None).sleep(600)  # compiled code that never lets go of the interpreter
    if fault == "is slow":
        time.sleep(1.0)
    if fault == "starts a program":
        program = subprocess.Popen(["sleep", "600"])
        Path(marker).write_text(str(program.pid))
        program.wait()
    if fault == "fills the disk":
        Path("/dev/full").write_text("x")
    return estimate_mean(cohort)


def count_threads(cohort):
    from threadpoolctl import threadpool_info

    return {"threads": max(pool["num_threads"] for pool in threadpool_info())}

"""Imports and kernel compilation at start-up."""

import os
import subprocess
import sys
from pathlib import Path

import simstudy

SLOW_IMPORTS = {"numpy", "pandas", "scipy", "numba", "matplotlib", "pyarrow", "pydantic"}
KERNEL_SCRIPT = """
import numpy as np
from simstudy.numerics.linalg import compute_cross_products
print(compute_cross_products(np.array([[1.0, 2, 3]]), 1, np.array([0, 2, 3])).ravel())
"""


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=True
    )


def test_help_imports_no_slow_library():
    process = run_python("-X", "importtime", "-m", "simstudy", "--help")
    imported = {command.rpartition("|")[2].strip() for command in process.stderr.splitlines()}
    assert "summarize" in process.stdout
    assert "cyclopts" in imported
    assert not SLOW_IMPORTS & imported


def test_fit_command_imports_neither_compiler_nor_scipy_nor_plotting():
    directory = Path(__file__).parent / "data" / "cf500"
    tables = [str(directory / name) for name in ("visits.csv", "patients.csv")]
    simstudy.fit(*tables, marker="fev1 ~ time")  # fills the kernel cache
    arguments = "-m", "simstudy", "fit", *tables, "--marker", "fev1 ~ time"
    process = run_python("-X", "importtime", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert SLOW_IMPORTS & imported == {"numpy", "pandas", "pyarrow", "pydantic"}


def test_kernels_compile_once_with_message_and_load_without_numba(tmp_path):
    first, second = (
        run_python("-X", "importtime", "-c", KERNEL_SCRIPT, SIMSTUDY_CACHE=str(tmp_path))
        for _ in range(2)
    )
    assert first.stdout == second.stdout == "[5. 9.]\n"
    assert ("Compiling" in first.stderr, "Compiling" in second.stderr) == (True, False)
    assert ("numba" in first.stderr, "numba" in second.stderr) == (True, False)


def test_kernels_run_without_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    assert (
        run_python("-c", KERNEL_SCRIPT, SIMSTUDY_CACHE=str(tmp_path / "file")).stdout == "[5. 9.]\n"
    )

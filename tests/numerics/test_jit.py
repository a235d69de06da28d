"""The kernel cache survives faults of the file system, and never serves stale machine code."""

import errno
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from simstudy.numerics import jit

SOURCES = {
    "__init__": "",
    "constants": "OFFSET = 1.0\n",
    "limits": "SCALE = 1.0\n",
    "callee": """
from simstudy.numerics.jit import compile_subroutine
@compile_subroutine
def invert(x):
    return 1.0 / x
""",
    "kernel": """
from simstudy.numerics.jit import compile_kernel
from jit_example import limits
from jit_example.callee import invert
from jit_example.constants import OFFSET
@compile_kernel
def evaluate(x):
    return limits.SCALE * invert(x) + OFFSET
""",
}


@pytest.fixture
def run_kernel(tmp_path, monkeypatch, capsys):
    """Import a small package afresh; return its kernel's result and whether it was compiled."""
    (tmp_path / "jit_example").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / "jit_example" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("SIMSTUDY_CACHE", str(tmp_path / "cache"))

    def run_in_fresh_modules(argument=2.0):
        jit._hash_source.cache_clear()
        jit._print_once.cache_clear()
        try:
            result = importlib.import_module("jit_example.kernel").evaluate(argument)
        finally:
            for name in [name for name in sys.modules if name.startswith("jit_example")]:
                del sys.modules[name]
        return result, "Compiling" in capsys.readouterr().err

    return run_in_fresh_modules


def flip_middle_bit(content):
    index = len(content) // 2
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@pytest.mark.parametrize(
    "corrupt",
    [lambda _: b"", lambda old: old[: len(old) // 2], lambda old: bytes(len(old)), flip_middle_bit],
    ids=["empty", "truncated", "zeroed", "one bit"],
)
def test_corrupt_entry_is_recompiled_and_repaired(run_kernel, tmp_path, corrupt):
    run_kernel()
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [run_kernel(), run_kernel()] == [(1.5, True), (1.5, False)]


def test_full_quota_leaves_no_partial_file(run_kernel, tmp_path, monkeypatch):
    def write_until_quota(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_quota)
        assert run_kernel() == (1.5, True)
    assert {path.suffix for path in (tmp_path / "cache" / "kernels").iterdir()} <= {".lock"}
    assert [run_kernel(), run_kernel()] == [(1.5, True), (1.5, False)]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_cache_works_without_flock_despite_stale_lock_file(run_kernel, tmp_path, monkeypatch, code):
    def reject_flock(*_):
        raise OSError(code, "No locks available")

    run_kernel()
    (path,) = tmp_path.rglob("*.nbc")
    path.unlink()
    path.with_suffix(".lock").touch()
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", reject_flock)
    monkeypatch.setattr(jit, "_LOCK_TIMEOUT_SECONDS", 1.0)
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("waited for a stale lock file"))
    assert [run_kernel(), run_kernel()] == [(1.5, True), (1.5, False)]


def test_lock_that_is_never_released_times_out(run_kernel, tmp_path, monkeypatch):
    run_kernel()
    (path,) = tmp_path.rglob("*.nbc")
    path.unlink()
    monkeypatch.setattr(jit, "_LOCK_TIMEOUT_SECONDS", 0.01)
    with FileLock(path.with_suffix(".lock")):
        assert [run_kernel(), run_kernel()] == [(1.5, True), (1.5, False)]


def test_division_by_zero_gives_infinity(run_kernel):
    assert run_kernel(0.0) == (float("inf"), True)


def test_key_covers_numba_configuration(run_kernel, monkeypatch):
    run_kernel()
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "0")
    assert run_kernel() == (1.5, True)


@pytest.mark.parametrize(
    ("module", "expected"), [("callee", 2.5), ("constants", 3.5), ("limits", 2.5)]
)
def test_key_covers_imported_code_and_constants(run_kernel, tmp_path, module, expected):
    run_kernel()
    (tmp_path / "jit_example" / f"{module}.py").write_text(SOURCES[module].replace("1.0", "3.0"))
    assert run_kernel() == (expected, True)


@jit.compile_kernel
def sum_weighted(arguments):
    matrix, weight = arguments
    total = 0.0
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            total += weight * (row + 1) * matrix[row, column]
    return total


def test_kernel_dispatches_on_layout_and_type():
    matrix = np.arange(12.0).reshape(3, 4)
    for array, weight in [(matrix, 2), (matrix.T, 2), (matrix[:, ::-2], 2), (matrix > 4, 0.5)]:
        expected = weight * np.arange(1, len(array) + 1) @ array.sum(axis=1)
        assert sum_weighted((array, weight)) == expected


@jit.compile_kernel
def check_positive(value):
    if value <= 0:
        raise ValueError


def test_exception_in_kernel_reaches_caller():
    assert check_positive(1.0) is None
    with pytest.raises(RuntimeError, match="check_positive"):
        check_positive(0.0)

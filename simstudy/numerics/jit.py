"""Decorators that compile kernels once per install, and load them without importing numba.

numba's own cache takes half a second to start, misses edits to callees in other files, raises on a
damaged file or a full disk, and lets every worker compile at once. This cache replaces it, and is
only an optimisation: no fault of the file system reaches the caller.
"""

import ctypes
import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast
lazy from uuid import uuid4

import numpy as np
lazy import llvmlite
lazy from filelock import FileLock
lazy from llvmlite import binding
lazy from platformdirs import user_cache_path

lazy from simstudy.numerics import compiler

# The settings of numba, as environment variables after NUMBA_, that change machine code.
_CODEGEN_OPTIONS = (
    "BOUNDSCHECK",
    "CPU_FEATURES",
    "CPU_NAME",
    "DEBUGINFO",
    "DEBUG_JIT",
    "ENABLE_AVX",
    "OPT",
)
_LOCK_TIMEOUT_SECONDS = 60.0
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_ENTRY_POINT = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
_LAYOUT_FLAGS = 0x503  # NumPy's C_CONTIGUOUS, F_CONTIGUOUS, ALIGNED and WRITEABLE
# Every kernel depends on these. They are imported only if one must be compiled.
_COMPILER_MODULES = tuple(f"simstudy.numerics.{x}" for x in ("compiler", "simd", "simd_lowering"))


class _Subroutine:
    """A function that numba compiles when it meets it in a kernel."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__module__ = function.__module__

    @property
    def _numba_type_(self) -> Any:
        return compiler.get_subroutine_type(self._function)


def compile_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call."""
    _hash_source(function.__module__)
    return cast(Function, _Subroutine(function))


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls, and keep the machine code on disk.

    It takes arrays, numbers, None and tuples of those. It allocates no array, and returns None or
    numbers. Call it with the same types every time: a new layout or read-only flag compiles anew.
    """
    _hash_source(function.__module__)
    entry_points: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @wraps(function)
    def call_kernel(*arguments: Any) -> Any:
        signature = _get_signature(arguments)
        entry_point = entry_points.get(signature)
        if entry_point is None:
            object_file = _load_or_compile(function, signature, arguments)
            entry_point = entry_points[signature] = _link_object_file(object_file)
        return entry_point(arguments)

    return cast(Function, call_kernel)


def _get_signature(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return all that determines the numba types of `values`."""
    signature: list[Any] = []
    for value in values:
        if isinstance(value, np.ndarray):
            flags = value.flags.num & _LAYOUT_FLAGS
            # An array with one row is both C and Fortran contiguous, which counts as C.
            signature.append((value.ndim, value.dtype, flags & ~2 if flags & 1 else flags))
        elif isinstance(value, tuple):
            signature.append((type(value), _get_signature(value)))
        else:
            signature.append(float if isinstance(value, float) else type(value))
    return tuple(signature)


def _load_or_compile(
    function: Callable[..., Any], signature: tuple[Any, ...], arguments: tuple[Any, ...]
) -> bytes:
    directory = Path(os.environ.get("SIMSTUDY_CACHE") or user_cache_path("simstudy"))
    path = directory / "kernels" / f"{function.__name__}-{_hash_kernel(function, signature)}.nbc"
    if object_file := _read_entry(path):
        return object_file
    with _lock_if_possible(path.with_suffix(".lock")):
        if object_file := _read_entry(path):  # compiled by the process that held the lock
            return object_file
        _print_once("Compiling simstudy's kernels. This happens once per install.")
        for module_name in _COMPILER_MODULES:
            import_module(module_name)
        object_file = compiler.compile_object_file(function, arguments)
        try:
            _write_entry(path, object_file)
        except OSError as error:
            _print_once(
                f"Cannot write the kernel cache in {directory} ({error.strerror}), so each "
                "process compiles again. Set SIMSTUDY_CACHE to a writable directory."
            )
    return object_file


def _link_object_file(object_file: bytes) -> Callable[..., Any]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    entry_point = _ENTRY_POINT(engine.get_function_address("call_kernel"))
    engine.detach()  # the machine code stays for the life of the process
    return entry_point


def _hash_kernel(function: Callable[..., Any], signature: tuple[Any, ...]) -> str:
    """Hash all that determines a kernel's machine code."""
    key = [
        function.__module__,
        function.__qualname__,
        repr(signature),
        [os.environ.get(f"NUMBA_{name}") for name in _CODEGEN_OPTIONS],
        _describe_platform(),
        [_hash_source(name) for name in (__name__, *_COMPILER_MODULES)],
        _collect_dependencies(function.__module__, {}),
    ]
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


@cache
def _describe_platform() -> list[str]:
    return [
        binding.get_process_triple(),
        binding.get_host_cpu_name(),
        binding.get_host_cpu_features().flatten(),
        sys.version,
        llvmlite.__version__,
        np.__version__,
        _find_source("numba").with_name("_version.py").read_text(encoding="utf-8"),
    ]


@contextmanager
def _lock_if_possible(path: Path) -> Iterator[None]:
    """Let one process compile while the others wait. Writes are atomic, so a lock is optional."""
    with ExitStack() as stack:
        with suppress(OSError):  # which includes filelock's Timeout
            # A soft lock would outlive a killed process.
            lock = FileLock(path, timeout=_LOCK_TIMEOUT_SECONDS, fallback_to_soft=False)
            stack.enter_context(lock)
        yield


def _read_entry(path: Path) -> bytes | None:
    """Return the payload, or None if it is missing or damaged. LLVM aborts on damaged code."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def _write_entry(path: Path, payload: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{uuid4().hex}.tmp")
    try:
        temporary.write_bytes(hashlib.sha256(payload).digest() + payload)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _collect_dependencies(module_name: str, collected: dict[str, Any]) -> dict[str, Any]:
    """Add a module's source and constants, and those of the modules whose code it compiles in."""
    namespace = vars(sys.modules[module_name])
    constants = {name: value for name, value in namespace.items() if not name.startswith("__")}
    collected[module_name] = [
        _hash_source(module_name),
        {
            name: _serialize_constant(value)
            for name, value in constants.items()
            if _is_constant(value)
        },
    ]
    package = module_name.partition(".")[0]
    for value in list(namespace.values()):
        if isinstance(value, _Subroutine) or (isinstance(value, type) and issubclass(value, tuple)):
            dependency = value.__module__
        elif inspect.ismodule(value) and value.__name__.startswith(f"{package}."):
            dependency = value.__name__
        else:
            continue
        if dependency not in collected:
            _collect_dependencies(dependency, collected)
    return collected


def _is_constant(value: object) -> bool:
    """Whether numba would freeze this global into the machine code."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | np.number | np.ndarray)


def _serialize_constant(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_serialize_constant, value))
    return repr((value.dtype, value.tolist()) if isinstance(value, np.ndarray) else value)


@cache
def _hash_source(module_name: str) -> str:
    """Hash a module's file. The decorators call this on import, before the file can be edited."""
    return hashlib.sha256(_find_source(module_name).read_bytes()).hexdigest()


def _find_source(module_name: str) -> Path:
    specification = find_spec(module_name)
    if specification is None or specification.origin is None:
        raise ModuleNotFoundError(f"The module {module_name} has no source file.")
    return Path(specification.origin)


@cache
def _print_once(message: str) -> None:
    with suppress(OSError):  # standard error can be a log file on the full disk
        print(message, file=sys.stderr)

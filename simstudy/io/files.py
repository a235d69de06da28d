"""File access: reading within the size limits, and writing atomically."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from secrets import token_hex
from shutil import copymode
lazy import bz2
lazy import gzip
lazy import lzma
lazy import zlib

lazy import numpy as np

from simstudy.core import limits
from simstudy.core.errors import InputError

_BLOCK_BYTES = 1 << 20


def read_content(path: Path, *, limit_lines: bool) -> bytes:
    """Return the bytes of a file or a pipe, decompressed if they are gzip, bzip2 or xz."""
    try:
        with path.open("rb") as file:
            stream = _open_decompressed(file)
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return b"".join(_read_blocks(stream, path, limit_lines))
            if stream is not file or status.st_size > 2 * limits.MAX_VISITS:
                for _ in _read_blocks(stream, path, limit_lines):
                    pass  # a first pass, so that a refusal takes no memory
                stream.seek(0)
            return stream.read(status.st_size if stream is file else -1)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"'{path}' cannot be read: {error}. Copy or export it again.") from None


def _open_decompressed(file: BufferedReader) -> BufferedIOBase:
    signature = file.peek(6)
    if signature.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if signature.startswith(b"BZh"):
        return bz2.BZ2File(file)
    return lzma.LZMAFile(file) if signature.startswith(b"\xfd7zXZ") else file


def _read_blocks(stream: BufferedIOBase, path: Path, limit_lines: bool) -> Iterator[bytes]:
    byte_count, row_count, remedy = 0, -1, "Split the file."
    while block := stream.read(_BLOCK_BYTES):
        byte_count += len(block)
        if limit_lines:  # several times faster than `bytes.count`
            row_count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        limits.check_limit(limits.MAX_FILE_BYTES, byte_count, f"bytes or more in '{path}'", remedy)
        limits.check_limit(limits.MAX_VISITS, row_count, f"rows or more in '{path}'", remedy)
        yield block


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block ends without an error.

    Its name starts with a dot and keeps the suffix. Missing directories are created.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"'{path}' is a directory or a device. Give the name of a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{token_hex(8)}.part{target.suffix}")
    try:
        yield temporary
        if target.exists():
            copymode(target, temporary)  # keeps a private file private
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def check_overwrite(*paths: str | Path | None, overwrite: bool = False) -> None:
    """Refuse existing `paths` unless `overwrite`. Call it before computing their contents."""
    for path in paths:
        if path is not None and not overwrite and Path(path).exists():
            raise InputError(f"'{path}' already exists. Choose another name, or add --overwrite.")


def validate_output_paths(
    inputs: Iterable[object], outputs: Sequence[Path | None], overwrite: bool
) -> None:
    """Apply `check_overwrite`, and refuse an output that is an input or another output."""
    names = [str(path) for path in inputs if path]
    used_paths = {Path(file).resolve() for name in names for file in (name, name.rsplit("#", 1)[0])}
    for path in filter(None, outputs):
        if path.resolve() in used_paths:
            raise InputError(f"'{path}' is an input, or another output. Choose another name.")
        used_paths.add(path.resolve())
    check_overwrite(*outputs, overwrite=overwrite)

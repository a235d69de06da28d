"""SHA-256 digests of JSON data, files and packages. Seeds and storage keys depend on them."""

import hashlib
import json
from functools import cache
from pathlib import Path


def hash_bytes(data: bytes) -> str:
    """Return the SHA-256 digest of `data` as 64 hexadecimal digits."""
    return hashlib.sha256(data).hexdigest()


def hash_json(*values: object) -> str:
    """Return a 128-bit digest of JSON data that does not depend on the order of its keys."""
    return hash_bytes(json.dumps(values, sort_keys=True).encode())[:32]


def hash_file(path: Path) -> str:
    """Return the SHA-256 digest of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache  # the first digest is the closest to the code that this process imported
def hash_sources(path: Path) -> str:
    """Return a digest of a module's file, or of all Python files in a package's directory."""
    files = sorted(path.rglob("*.py"), key=Path.as_posix) if path.is_dir() else [path]
    return hash_json([hash_bytes(file.read_bytes().replace(b"\r\n", b"\n")) for file in files])

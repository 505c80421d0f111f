"""Compiled code on disk: private to its user, and safe against damage and racing processes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """`REDUCE_RUNTIME_CACHE`, or the platform's cache folder for this user."""
    chosen = os.environ.get("REDUCE_RUNTIME_CACHE")
    return Path(chosen) if chosen else platformdirs.user_cache_path("reduce-runtime")


def key(*parts: object) -> str:
    """A file name for everything that shapes a piece of code."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def source_digest(package: ModuleType) -> str:
    """A key part that changes with any source file of a package."""
    paths = sorted(Path(package.__path__[0]).rglob("*.*"))
    files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under a key. If they are missing, damaged or foreign, build them."""
    path = directory() / name
    with contextlib.suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        # These bytes will be executed, so they count only if no one else could have written them.
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(name, content):
                return content
    content = build()
    with contextlib.suppress(OSError):  # a read-only or full cache only costs time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, name)
            draft.touch(mode=0o600)
            draft.write_bytes(_checksum(name, content) + content)
            draft.replace(path)
    return content


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()

"""Compiled code on disk: private to its user, bounded, and safe against damage and races."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from reduce_backends.common import progress

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DEFAULT_MIB = 1024

#: For each folder, the bytes that this process may still add before it measures the folder again.
_allowance: dict[Path, int] = {}


def directory() -> Path:
    """`REDUCE_RUNTIME_CACHE`, or the platform's cache folder for this user."""
    chosen = os.environ.get("REDUCE_RUNTIME_CACHE")
    return Path(chosen) if chosen else platformdirs.user_cache_path("reduce-runtime")


def capacity() -> int:
    """The most bytes that the entries may take: `REDUCE_RUNTIME_CACHE_MIB`, or 1 GiB."""
    chosen = os.environ.get("REDUCE_RUNTIME_CACHE_MIB") or str(_DEFAULT_MIB)
    if not chosen.isdecimal():
        raise ValueError(f"REDUCE_RUNTIME_CACHE_MIB must be a whole number, got {chosen!r}")
    return int(chosen) << 20


def key(*parts: object) -> str:
    """A file name for everything that shapes a piece of code."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under a key. If they are missing, damaged or foreign, build them."""
    path, most = directory() / name, capacity()
    with contextlib.suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        # These bytes will be executed, so they count only if no one else could have written them.
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(name, content):
                with contextlib.suppress(OSError):
                    os.utime(path)  # marks it as used
                return content
    with progress.compiling():
        content = build()
    with contextlib.suppress(OSError):  # a read-only or full cache only costs time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, name)
            draft.touch(mode=0o600)
            draft.write_bytes(_checksum(name, content) + content)
            draft.replace(path)
        allowance = _allowance.get(path.parent, 0) - _CHECKSUM_BYTES - len(content)
        _allowance[path.parent] = allowance if allowance >= 0 else _trim(path.parent, most)
    return content


def _trim(folder: Path, most: int) -> int:
    """Delete the entries that were used longest ago, and return the room that is sure to be left.

    Only names that `key` could have made are entries, since a user may keep other files here.
    """
    entries, room = [], most // 16
    for entry in os.scandir(folder):
        if re.fullmatch("[0-9a-f]{64}", entry.name):
            with contextlib.suppress(OSError):  # another process may be trimming too
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = room
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > most:
            with contextlib.suppress(OSError):
                os.unlink(path)
    return room


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()

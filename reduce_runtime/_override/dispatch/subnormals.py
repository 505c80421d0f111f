"""Keeping subnormals in the operators that torch runs itself, whatever a thread was set to.

`torch.set_flush_denormal` sets the calling thread alone, and each thread that it starts inherits
that, including those of torch's pool. So a result would depend on which thread computed it.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from reduce_runtime import _private
from reduce_runtime._override.audit import ledger, watch
from reduce_runtime._override.operators import Kernel

#: A subnormal, which is false on a thread that flushes. A literal could be flushed when parsed.
(_TINY,) = struct.unpack("<d", struct.pack("<q", 1))
_OMP_PAUSE_SOFT, _PF_FORKNOEXEC = 1, 0x40
_set_flushing = torch.set_flush_denormal


class _Thread(threading.local):
    #: Kernels call `keep` if this is false: the thread is new to this override, or flushes again.
    tiny = 0.0
    #: What the program has asked for, which holds again once the override has ended.
    flushes: bool | None = None


thread = _Thread()


def begin(undo: contextlib.ExitStack) -> None:
    global thread
    thread = _Thread()
    undo.callback(_end)
    watch.wrap(undo, torch, "set_flush_denormal", _postpone)


def keep() -> None:
    """Make this thread and its pool keep subnormals."""
    if thread.tiny is _TINY and _TINY:
        return
    flushing, seen = not _TINY, thread.tiny is _TINY
    thread.flushes, thread.tiny = flushing or thread.flushes, _TINY
    _set_flushing(False)
    renewed = _renew_pool()
    if flushing and (seen or not renewed):
        ledger.doubt("a thread may have flushed subnormals to zero")


def guard(torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if not thread.tiny:
            keep()
        return otherwise(keyset, *args, **kwargs)

    return kernel


def _postpone(set_flushing: Callable[[bool], bool], mode: bool) -> bool:
    keep()
    supported = set_flushing(mode)
    set_flushing(False)
    thread.flushes = mode
    return supported


def _end() -> None:
    if thread.flushes:
        _set_flushing(True)
        _renew_pool()


def _renew_pool() -> bool:
    """End this thread's OpenMP workers, so that the next ones inherit its mode. This starts none.

    In a forked process it would wait for ever for the parent's workers.
    """
    with contextlib.suppress(OSError, AttributeError):  # no /proc, or an OpenMP before version 5
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        if not int(flags) & _PF_FORKNOEXEC:
            return not ctypes.CDLL(_private.extension_file).omp_pause_resource_all(_OMP_PAUSE_SOFT)
    return False

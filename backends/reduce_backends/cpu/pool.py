"""torch's own thread pool, so that no second pool fights it for the cores."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch

from reduce_runtime import _private

#: Linux's flag for a process that was forked and has not run another program since.
_PF_FORKNOEXEC = 0x40


def _forked_with_torch() -> bool:
    """Whether this process may have inherited torch, in a fork before this module was imported."""
    forked = False
    with contextlib.suppress(OSError):  # no /proc, or a parent that is gone or another user's
        own, parent = Path("/proc/self"), Path(f"/proc/{os.getppid()}")
        flags = (own / "stat").read_bytes().rpartition(b")")[2].split()[6]
        forked = bool(int(flags) & _PF_FORKNOEXEC)
        # Only the process that we were forked from has our start-up vector, with its addresses.
        if forked and (parent / "auxv").read_bytes() == (own / "auxv").read_bytes():
            return b"libtorch_cpu" in (parent / "maps").read_bytes()
    return forked


@functools.cache
def symbol(name: str) -> int:
    """The address of a function of torch's C interface, or 0 if this torch lacks it."""
    # The extension module is linked against libtorch_cpu, and lookups follow that link.
    function = getattr(ctypes.CDLL(_private.extension_file), name, None)
    return ctypes.cast(function or 0, ctypes.c_void_p).value or 0


def _alone() -> int:
    return 1


def _after_fork() -> None:
    global threads
    threads = _alone


#: The threads a call may use. The pool hangs in a forked child if the parent has used it, and
#: before version 2.10 torch has no entry to it.
threads: Callable[[], int] = torch.get_num_threads
if _forked_with_torch() or not symbol("torch_parallel_for"):
    threads = _alone
os.register_at_fork(after_in_child=_after_fork)

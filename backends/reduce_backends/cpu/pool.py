"""torch's own thread pool, so that no second pool fights it for the cores."""

from __future__ import annotations

import ctypes
import functools
import os

import torch

_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def parallel_for() -> int:
    """The address of `torch_parallel_for`, or 0 before torch 2.10."""
    # The extension module is linked against libtorch_cpu, and lookups follow that link.
    function = getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", None)
    return ctypes.cast(function or 0, ctypes.c_void_p).value or 0


def threads() -> int:
    """The threads a call may use. The pool hangs in a forked child if the parent has used it."""
    return 1 if _forked or not parallel_for() else torch.get_num_threads()

"""Telling a failed allocation from other errors. It says nothing about the call that met it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import torch

#: The CPU's allocator, the drivers and the vendors' libraries raise a plain RuntimeError.
_MESSAGES = re.compile(r"out of memory|DefaultCPUAllocator|bad_alloc|_ALLOC_FAILED", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_MESSAGES.search(str(error)))


@contextlib.contextmanager
def suppress_unless_out_of_memory(*errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        if is_out_of_memory(error):
            raise

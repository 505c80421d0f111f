"""Telling a terminal that kernels are being compiled, so that a first run does not look hung."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

#: Seconds of compiling before the first line, and between lines.
_FIRST, _EVERY = 3.0, 10.0
#: A call that ends sooner is not counted. Triton's cache hits are told apart only by this.
_SHORT = 0.25
# What a stream raises if it is None, closed, or has no file.
_NO_STREAM = (AttributeError, OSError, ValueError)

_kernels, _seconds, _due = 0, 0.0, _FIRST


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Around the compilation of one kernel."""
    global _kernels, _seconds
    began, done = time.monotonic(), threading.Event()
    # At exit, or at a limit on threads, starting one raises a RuntimeError.
    with contextlib.suppress(RuntimeError, *_NO_STREAM):
        if os.isatty(terminal := sys.stderr.fileno()) and not os.getenv("REDUCE_RUNTIME_QUIET"):
            threading.Thread(target=_report, args=(terminal, began, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()
        if (took := time.monotonic() - began) >= _SHORT:
            _kernels, _seconds = _kernels + 1, _seconds + took


def _report(terminal: int, began: float, done: threading.Event) -> None:
    """Whole lines that are never redrawn, since other threads and ranks write there too."""
    global _due
    while not done.wait(_SHORT):
        if (seconds := _seconds + time.monotonic() - began) >= _due:
            _due = seconds + _EVERY
            line = f"reduce-runtime: compiling kernel {_kernels + 1}, {seconds:.0f} s so far"
            with contextlib.suppress(OSError):
                # A row of spaces wraps only if the program has left a line unfinished.
                columns = os.get_terminal_size(terminal).columns
                start = " " * columns + "\r" if columns else "\n"
                os.write(terminal, f"{start}{line}; later runs reuse them\n".encode())

"""Progress of compilation, as a terminal gets it."""

import contextlib
import fcntl
import os
import re
import struct
import sys
import termios
import time

import pytest

from reduce_backends.common import progress
from reduce_backends.common.toolchain import Compiler

COLUMNS = 90
LINE = r"reduce-runtime: compiling kernel (\d+), \d+ s so far; later runs reuse them"


@pytest.fixture(autouse=True)
def quick_clock(monkeypatch, tmp_path):
    monkeypatch.setenv("REDUCE_RUNTIME_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("REDUCE_RUNTIME_QUIET", raising=False)
    for name, value in {"_SHORT": 0.02, "_due": 0.05, "_kernels": 0, "_seconds": 0.0}.items():
        monkeypatch.setattr(progress, name, value)


@contextlib.contextmanager
def terminal(columns=COLUMNS):
    """Standard error is a terminal. The list then holds the rows that its screen would show."""
    master, slave = os.openpty()
    fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    rows, written = [""], b""
    with open(slave, "w") as stream, contextlib.redirect_stderr(stream):
        yield rows
    with open(master, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while chunk := screen.read(4096):
            written += chunk
    at = 0
    for char in written.decode():
        if char == "\n" or (at == COLUMNS and char != "\r"):
            rows.append("")
            at = 0
        if char == "\r":
            at = 0
        elif char != "\n":
            rows[-1], at = rows[-1][:at] + char + rows[-1][at + 1 :], at + 1
    rows[:] = [row.rstrip() for row in rows]


def compile_for(seconds):
    with progress.compiling():
        time.sleep(seconds)


def test_a_slow_build_shows_progress_and_its_cache_hit_does_not(tmp_path, monkeypatch):
    script = tmp_path / "cc"
    script.write_text('#!/bin/sh\n[ "$1" = --version ] || { sleep 0.2; echo code > "$2"; }\n')
    script.chmod(0o755)
    with terminal() as rows:
        Compiler((str(script),)).build([], {})
    assert [re.sub(LINE, r"\1", row) for row in rows] == ["1", ""]
    monkeypatch.setattr(progress, "_due", 0)
    with terminal() as rows:
        assert Compiler((str(script),)).build([], {}) == b"code\n"
    assert rows == [""]


@pytest.mark.parametrize("columns", [COLUMNS, 0])
def test_a_line_that_the_program_left_unfinished_is_kept(columns):
    with terminal(columns) as rows:
        print("loading", end="", file=sys.stderr, flush=True)
        compile_for(0.15)
        print("done", file=sys.stderr)
    assert [re.sub(LINE, r"\1", row) for row in rows] == ["loading", "1", "done", ""]


def test_kernels_add_up_and_lines_repeat(monkeypatch):
    monkeypatch.setattr(progress, "_due", 0.1)
    monkeypatch.setattr(progress, "_EVERY", 0.05)
    with terminal() as rows:
        for _ in range(6):
            compile_for(0.05)
    numbers = [int(re.fullmatch(LINE, row)[1]) for row in rows[:-1]]
    assert numbers == sorted(numbers)
    assert numbers[0] < numbers[-1] <= 6


def test_short_calls_never_add_up(monkeypatch):
    monkeypatch.setattr(progress, "_SHORT", 0.5)
    with terminal() as rows:
        for _ in range(4):
            compile_for(0.02)
    assert (rows, progress._seconds) == ([""], 0)


def test_a_file_no_stream_and_a_quiet_terminal_get_nothing(tmp_path, monkeypatch):
    with open(tmp_path / "log", "w") as log, contextlib.redirect_stderr(log):
        compile_for(0.1)
    with contextlib.redirect_stderr(None):
        compile_for(0)
    monkeypatch.setenv("REDUCE_RUNTIME_QUIET", "1")
    with terminal() as rows:
        compile_for(0.1)
    assert (rows, (tmp_path / "log").read_text(), progress._due) == ([""], "", 0.05)

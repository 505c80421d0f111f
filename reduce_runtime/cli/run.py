"""`reduce-runtime run`: an unchanged Python program, under the override."""

from __future__ import annotations

import argparse
import atexit
import importlib.util
import multiprocessing
import os
import runpy
import sys
from types import TracebackType
from typing import Any

import reduce_runtime
from reduce_runtime.cli import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--strict] [--audit] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument(
        "--strict", action="store_true", help="raise where a call would be passed on to torch"
    )
    parser.add_argument(
        "--audit", action="store_true", help="also list order-dependent operators that are not ours"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")


def run(arguments: argparse.Namespace) -> int:
    """The program's SystemExit or exception passes through, and so sets the exit status."""
    argv = arguments.program[arguments.program[:1] == ["--"] :]
    if not argv:
        raise UsageError("give a script, or -m and a module")
    target = argv[0]
    if not arguments.module and not os.path.exists(target):
        raise UsageError(f"cannot open the script {target!r}: no such file")
    sys.argv = argv
    folder = os.getcwd() if arguments.module else os.path.dirname(os.path.realpath(target))
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
    if arguments.module and not _is_module(target):
        raise UsageError(f"there is no module named {target!r}")
    try:
        _Session(arguments.strict, arguments.audit)
    except RuntimeError as error:
        raise UsageError(error) from None
    sys.excepthook = _show_exception
    if arguments.module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(target), run_name="__main__")
    return 0


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return False
        raise


def _show_exception(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    """The traceback from the program's first frame on, as python would show it."""
    entered = False
    while frames:
        module = frames.tb_frame.f_globals.get("__name__")
        entered = entered or module == __name__
        if entered and module not in (__name__, "runpy"):
            break
        frames = frames.tb_next
    sys.__excepthook__(kind, error.with_traceback(frames), frames)


class _Session:
    """The override of one process, from now until it exits."""

    def __init__(self, strict: bool, audit: bool, spawned: bool = False) -> None:
        self.strict, self.audit, self.spawned, self.pid = strict, audit, spawned, os.getpid()
        self.handle = reduce_runtime.override(strict=strict, audit=audit)
        # At exit, so that the program's threads and its own exit handlers are covered too.
        atexit.register(self.report)
        # multiprocessing pickles this for each process that it spawns, which so gets a session.
        multiprocessing.current_process()._config[__name__] = self  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Session, (self.strict, self.audit, True)

    def report(self) -> None:
        handle = self.handle
        handle.remove()
        idle = not (handle.served or handle.passed_on or handle.outside)
        if os.getpid() != self.pid or (self.spawned and idle):
            return
        title = "reduce-runtime run"
        title += f", rank {os.environ['RANK']}" if "RANK" in os.environ else ""
        title += f", spawned process {self.pid}" if self.spawned else ""
        # One write, so that the reports of several processes do not interleave.
        sys.stderr.write(f"\n{title}\n{handle.report()}\n")

"""`reduce-runtime run`: an unchanged Python program, under the override."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import importlib.util
import multiprocessing.spawn
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

import reduce_runtime
from reduce_runtime import _private
from reduce_runtime._override.audit import watch
from reduce_runtime._override.audit.ledger import GROUPS
from reduce_runtime._override.handle import check_torch, is_failure
from reduce_runtime.cli import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--ops GROUPS] [--strict | --no-strict] [--allow OPERATOR]... [--audit] "
        "[--record FILE | --check FILE] [--detail STEPS] [--overwrite] [--probe] "
        "(SCRIPT | -m MODULE) [ARGUMENT ...]"
    )
    parser.add_argument(
        "--ops", metavar="GROUPS", help=f"all, which is the default, or some of {','.join(GROUPS)}"
    )
    parser.add_argument(
        "--strict",
        action=argparse.BooleanOptionalAction,
        help="raise for a call outside the promise, or only warn (default: strict with all groups)",
    )
    parser.add_argument(
        "--allow",
        action="append",
        metavar="OPERATOR",
        help="let this operator run on torch's kernel; name it as the report does",
    )
    parser.add_argument(
        "--audit",
        action="store_true",
        default=None,
        help="also list operators that are not served or exact",
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--record", metavar="FILE", type=Path, help="write a digest of each step, for `compare`"
    )
    modes.add_argument(
        "--check", metavar="FILE", type=Path, help="stop where the run differs from this record"
    )
    parser.add_argument(
        "--detail",
        metavar="STEPS",
        help="also take each operator's digests in these steps, such as 7 or 1-3,10- or all or "
        "none (default: 1-3, or those of the record that is checked)",
    )
    parser.add_argument("--overwrite", action="store_true", help="let --record replace a record")
    modes.add_argument(
        "--probe",
        action="store_true",
        help="run on torch's own kernels, and list the calls whose bits move and their cure",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")


def run(arguments: argparse.Namespace) -> int:
    """The program's SystemExit or exception passes through, and so sets the exit status."""
    argv = arguments.program[arguments.program[:1] == ["--"] :]
    if not argv:
        raise UsageError("give a script, or -m and a module")
    parsed = {name: getattr(arguments, name) for name in ("ops", "strict", "allow", "audit")}
    options = {name: value for name, value in parsed.items() if value is not None}
    if "allow" in options:
        options["allow"] = ",".join(options["allow"])
    flags = [
        f"--{name}={value}" if isinstance(value, str) else f"--{'no-' * (not value)}{name}"
        for name, value in options.items()
    ]
    if arguments.probe and options:
        given = ", ".join(flag.partition("=")[0] for flag in flags)
        raise UsageError(f"--probe runs torch's own kernels; leave out {given}")
    if arguments.detail is not None and not (arguments.record or arguments.check):
        raise UsageError("--detail goes with --record or --check")
    if arguments.overwrite and not arguments.record:
        raise UsageError("--overwrite goes with --record")
    target = argv[0]
    if not arguments.module and not os.path.exists(target):
        raise UsageError(f"cannot open the script {target!r}: no such file")
    # As for python, a folder or a zip file is a place to import `__main__` from.
    finder = None if arguments.module else pkgutil.get_importer(os.path.abspath(target))
    if finder is not None and finder.find_spec("__main__") is None:
        raise UsageError(f"cannot run {target!r}: it is a folder or archive with no __main__.py")
    sys.argv = argv
    folder = os.getcwd() if arguments.module else os.path.dirname(os.path.realpath(target))
    folder = folder if finder is None else os.path.abspath(target)
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
    if arguments.module and not _is_module(target):
        raise UsageError(f"there is no module named {target!r}")
    try:
        session = _Session(None if arguments.probe else options)
        if arguments.record or arguments.check:
            session.record(arguments, flags, ["-m"] * arguments.module + argv)
    except (RuntimeError, ValueError) as error:
        raise UsageError(error) from None
    sys.excepthook = _show_exception
    try:
        if arguments.module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except BaseException as error:
        session.note_ending(error)
        if not arguments.check or (is_failure(error) and not session.was_stopped):
            raise
    if not arguments.check:
        return 0
    # Python would do these next, when it is too late to change the exit status.
    _private.join_threads()
    _private.run_exit_handlers()
    return int(not session.recording._agrees)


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


def _probe() -> Any:
    check_torch()
    from reduce_runtime._override.probe import Probe

    return Probe()


class _Session:
    """The override of one process, or without options its probe, from now until it exits."""

    def __init__(self, options: dict[str, Any] | None, parents: list[Any] | None = None) -> None:
        self.options, self.spawned, self.pid = options, parents is not None, os.getpid()
        self.handle: Any = _probe() if options is None else reduce_runtime.override(**options)
        self.parents = parents or []
        self.recording: Any = None
        self.error: BaseException | None = None
        if options is not None:
            ledger = self.handle._ledger
            ledger.follows_spawn, ledger.parents = True, self.parents
            self.parents = [*self.parents, ledger.from_child]
        # At exit, so that the program's threads and its own exit handlers are covered too.
        atexit.register(self.report)
        for_good = contextlib.ExitStack()
        watch.wrap(for_good, multiprocessing.spawn, "get_preparation_data", self._pass_down)
        watch.wrap(for_good, multiprocessing.process.BaseProcess, "_bootstrap", self._run_child)

    def record(self, arguments: argparse.Namespace, flags: list[str], command: list[str]) -> None:
        from reduce_runtime._record.file import Detail
        from reduce_runtime._record.recorder import Options, Recording

        path, checks = arguments.record or arguments.check, bool(arguments.check)
        try:
            detail = None if arguments.detail is None else Detail(arguments.detail)
            options = Options(path.absolute(), detail, arguments.overwrite, checks, flags, command)
            self.recording = Recording(options).__enter__()
        except (OSError, ValueError) as error:
            atexit.unregister(self.report)
            self.handle.remove()
            why = getattr(error, "strerror", None)
            raise UsageError(f"cannot write {path}: {why}" if why else error) from None
        watch.wrap(contextlib.ExitStack(), os, "_exit", self._exit_at_once)

    def _exit_at_once(self, exit: Callable[[int], None], status: int) -> None:
        """Without this, a program's `os._exit(0)` would hide a check's verdict."""
        if not status and os.getpid() == self.pid:
            self.report()
            sys.stderr.flush()
            status = int(not self.recording._agrees)
        exit(status)

    @property
    def was_stopped(self) -> bool:
        steps = self.recording and self.recording._steps
        return bool(steps and steps.sink.checks and steps.sink.stopped)

    def _pass_down(self, preparation_data: Callable[..., Any], name: str) -> dict[str, Any]:
        """A spawned process unpickles this, and so has a session before it imports the script."""
        return {**preparation_data(name), __name__: self}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Session, (self.options, self.parents)

    def _run_child(self, bootstrap: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        status = bootstrap(*args, **kwargs)
        self.note_ending(SystemExit(status))
        return status

    def note_ending(self, error: BaseException) -> None:
        self.error = error
        if self.options is not None:
            self.handle._note_ending(error)

    def report(self) -> None:
        handle, summary = self.handle, ""
        if self.recording is not None:
            self.recording.__exit__(None, self.error, None)
            summary = f"{self.recording._summary}\n"
        handle.remove()
        if self.options is None:
            idle = not (handle.calls or handle.unserved or handle.random)
        else:
            idle = not (handle.served or handle.passed_on or handle.outside or handle.refused)
        if os.getpid() != self.pid or (self.spawned and idle):
            return
        title = "reduce-runtime run"
        title += f", rank {os.environ['RANK']}" if "RANK" in os.environ else ""
        title += f", spawned process {self.pid}" if self.spawned else ""
        # One write, so that the reports of several processes do not interleave.
        sys.stderr.write(f"\n{title}\n{handle.report()}\n{summary}")

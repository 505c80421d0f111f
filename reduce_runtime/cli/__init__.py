"""The `reduce-runtime` command.

Each subcommand is the module of its name, with `run(arguments) -> status`, and with
`configure(parser)` if it takes arguments.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import reduce_runtime

COMMANDS = {
    "devices": "list the backends, and why any is unavailable",
    "plan": "show how a shape would be reduced",
    "demo": "show torch's bits moving and ours staying, in a sum, a model and a training run",
    "conform": "hold backends to the reference's bits",
    "compare": "tell whether two records of a run, or conformance reports, agree",
    "bench": "time reductions beside torch and NumPy",
    "gpu-check": "check bits, streams, graphs and speed on a CUDA GPU",
    "run": "run a Python program with the same bits on any machine",
}


class UsageError(Exception):
    """A mistake of the user's, shown as one line with exit status 2."""


class Parser(argparse.ArgumentParser):
    def option(self, flag: str, metavar: str | None, help: str, **more: Any) -> None:
        suffix = " (default: %(default)s)" if more.get("default") else ""
        self.add_argument(flag, metavar=metavar, help=help + suffix, **more)

    def repeated(self, flag: str, metavar: str | None, help: str, choices: Any = None) -> None:
        help += "; may be repeated"
        self.option(flag, metavar, help, action="append", default=[], choices=choices)

    def flag(self, flag: str, help: str) -> None:
        self.add_argument(flag, action="store_true", help=help)


@contextlib.contextmanager
def usage_errors(*classes: type[Exception], prefix: str = "") -> Iterator[None]:
    """Blame the command line for these errors."""
    try:
        yield
    except classes as error:
        raise UsageError(prefix + str(error).partition("\n")[0]) from None


def check_writable(*paths: Path | None) -> None:
    """Before a long run, refuse a file that could not be written after it."""
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: name a file in a folder that exists")


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = Parser(prog="reduce-runtime", description=reduce_runtime.__doc__)
    parser.add_argument("--version", action="version", version=reduce_runtime.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # only the chosen one is imported
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            if hasattr(module, "configure"):
                module.configure(command)
    arguments = parser.parse_args(argv)
    try:
        return module.run(arguments)
    except UsageError as error:
        print(f"reduce-runtime {argv[0]}: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # its reader has left, as `head` does
        if argv[0] == "run":
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1

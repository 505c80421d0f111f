"""The `reduce-runtime` command.

Each subcommand is the module of its name, with `configure(parser)` and `run(arguments) -> status`.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import reduce_runtime

COMMANDS = {
    "devices": "list the backends, and why any is unavailable",
    "plan": "show how a shape would be reduced",
    "demo": "show torch's bits moving and ours staying, and both speeds",
    "conform": "hold backends to the reference's bits",
    "compare": "compare conformance reports",
    "bench": "time reductions beside torch and NumPy",
    "gpu-check": "check bits, streams, graphs and speed on a CUDA GPU",
    "run": "run a Python program with the same bits on any machine",
}


class UsageError(Exception):
    """A mistake of the user's, shown as one line with exit status 2."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="reduce-runtime", description=reduce_runtime.__doc__)
    parser.add_argument("--version", action="version", version=reduce_runtime.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # only the chosen one is imported
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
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

"""`reduce-runtime compare`: whether machines that never meet gave the same bits."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path

from reduce_conformance import comparison, report
from reduce_runtime.cli import UsageError

_LISTED = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reports", nargs="+", type=Path, metavar="REPORT", help="a file from `conform --json`"
    )
    parser.add_argument(
        "--all", action="store_true", help=f"name every case, not the first {_LISTED} of each list"
    )


def _say(line: str) -> None:
    """A report may come from anywhere, so none of its characters may drive the terminal."""
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))


def _numbers(numbers: Iterable[int]) -> str:
    return " ".join(f"[{number}]" for number in numbers)


def _section(title: str, lines: list[str], everything: bool) -> None:
    print(f"\n{title}:")
    for line in lines if everything else lines[:_LISTED]:
        _say(f"  {line}")
    if len(lines) > _LISTED and not everything:
        print(f"  ... and {len(lines) - _LISTED:,} more; --all names them")


def run(arguments: argparse.Namespace) -> int:
    try:
        reports = [(path, report.load(path)) for path in arguments.reports]
    except report.ReportError as error:
        raise UsageError(error) from None
    runs = [(path, loaded, each) for path, loaded in reports for each in loaded.runs]
    if len(runs) < 2:
        raise UsageError("there is nothing to compare; give two reports, or one of two backends")
    for number, (path, loaded, each) in enumerate(runs, 1):
        state = f"not available: {each.absent}" if each.absent else f"{len(each.results):,} cases"
        _say(f"[{number}] {path}: {each.backend} ({each.kind}) on {each.device}, {state}")
        facts = each.details | loaded.environment
        _say("    " + ", ".join(f"{name} {value}" for name, value in facts.items()))

    found = comparison.compare([each for _, _, each in runs])
    for holders, ids in found.partial.items():
        _section(f"{len(ids):,} only in {_numbers(holders)}", ids, arguments.all)
    if found.differing:
        lines = [
            f"{id}  " + ", ".join(f"{_numbers(who)} {digest}" for digest, who in digests.items())
            for id, digests in found.differing.items()
        ]
        _section(f"{len(lines):,} differ", lines, arguments.all)
    print()
    for number in found.isolated:
        print(f"[{number}] has no case in common with the others, so nothing of it was compared.")
    if found.differing:
        print(f"{len(found.differing):,} of {found.shared:,} shared cases differ.")
    elif found.shared:
        print(f"All {found.shared:,} shared cases have the same bits.")
    return int(bool(found.differing or found.isolated))

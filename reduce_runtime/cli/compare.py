"""`reduce-runtime compare`: whether machines that never meet gave the same bits."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from reduce_conformance.report import results
from reduce_runtime.cli import Parser, UsageError, usage_errors

_LISTED = 20
_NO_RESULT = "no result"


def configure(parser: Parser) -> None:
    parser.option("reports", "REPORT", "a file from `conform --json`", nargs="+", type=Path)
    parser.flag("--all", f"name every case, not the first {_LISTED} of each list")


def _digests(runs: Sequence[results.Run]) -> dict[str, dict[str, list[int]]]:
    """For each case, the numbers of the runs that gave each digest. Some may have declined."""
    by_case: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, run in enumerate(runs, 1):
        for result in run.results:
            if result.outcome != "unsupported" and "required" not in result.failed:
                by_case[result.id][result.digest or _NO_RESULT].append(number)
    return by_case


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
    with usage_errors(results.ReportError):
        reports = [(path, results.load(path)) for path in arguments.reports]
    runs = [(path, loaded, each) for path, loaded in reports for each in loaded.runs]
    if len(runs) < 2:
        raise UsageError("there is nothing to compare; give two reports, or one of two backends")
    for number, (path, loaded, each) in enumerate(runs, 1):
        state = f"not available: {each.absent}" if each.absent else f"{len(each.results):,} cases"
        _say(f"[{number}] {path}: {each.backend} ({each.kind}) on {each.device}, {state}")
        facts = each.details | loaded.environment
        _say("    " + ", ".join(f"{name} {value}" for name, value in facts.items()))

    shared, differing, partial = 0, [], defaultdict(list)
    isolated = set(range(1, len(runs) + 1))
    for id, digests in _digests([each for _, _, each in runs]).items():
        holders = tuple(sorted(number for numbers in digests.values() for number in numbers))
        if len(holders) < len(runs):
            partial[holders].append(id)
        if len(holders) > 1:
            shared += 1
            isolated -= set(holders)
            if len(digests) > 1 or _NO_RESULT in digests:  # a crash equals nothing
                sides = (f"{_numbers(who)} {digest}" for digest, who in digests.items())
                differing.append(f"{id}  {', '.join(sides)}")

    for holders, ids in partial.items():
        _section(f"{len(ids):,} only in {_numbers(holders)}", ids, arguments.all)
    if differing:
        _section(f"{len(differing):,} differ", differing, arguments.all)
    print()
    for number in sorted(isolated):
        print(f"[{number}] has no case in common with the others, so nothing of it was compared.")
    if differing:
        print(f"{len(differing):,} of {shared:,} shared cases differ.")
    elif shared:
        print(f"All {shared:,} shared cases have the same bits.")
    return int(bool(differing or isolated))

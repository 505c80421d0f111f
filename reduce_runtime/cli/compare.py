"""`reduce-runtime compare`: whether machines that never meet gave the same bits."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from reduce_conformance.report import render, results
from reduce_runtime._record import difference, file
from reduce_runtime._record.comparison import Comparison, facts_in_words, printable
from reduce_runtime.cli import Parser, UsageError, check_writable, usage_errors, write

_LISTED = 20
_NO_RESULT = "no result"


def configure(parser: Parser) -> None:
    help = "a record from `run --record`, or a report from `conform --json`"
    parser.option("files", "FILE", help, nargs="+", type=Path)
    parser.option("--html", "FILE", "also show the runs on one page", type=Path)
    parser.flag("--all", f"name every case of the reports, not the first {_LISTED} of each list")


def run(arguments: argparse.Namespace) -> int:
    paths, page = arguments.files, arguments.html
    check_writable(page)
    with usage_errors(results.ReportError, file.RecordError, OSError):
        if (
            page
            and page.is_file()
            and (file.is_record(page) or page.resolve() in map(Path.resolve, paths))
        ):
            raise UsageError(f"--html would overwrite {page}; name another file")
        records = any(map(file.is_record, paths))
        parts = _records(paths) if records else [_reports(paths, arguments.all)]
    if page:
        template = render.template(__package__, "compare.html", finalize=_printable_if_text)
        write(page, template.render(parts=parts, words=difference))
    return int(not all(part["agrees"] for part in parts))


def _printable_if_text(x: Any) -> Any:
    return printable(x) if type(x) is str else x


def _say(line: str) -> None:
    print(printable(line))


def _records(paths: list[Path]) -> list[dict[str, Any]]:
    """Each against the first, and so for each process that any of them has a file for."""
    if len(paths) < 2:
        raise UsageError("there is nothing to compare; give two records")
    processes = dict.fromkeys([""] * any(map(Path.exists, paths)))
    for path in paths:
        processes |= dict.fromkeys(file.processes(path))
    parts: list[dict[str, Any]] = []
    pending = list(processes)
    for process in pending:  # which grows
        readers = [file.Reader(file.path_with_label(path, process)) for path in paths]
        for reader in readers:
            ranks = range(reader.facts["ranks"] if process.startswith("rank") else 0)
            wanted = [*(reader.ending or {}).get("processes", []), *[f"rank{k}" for k in ranks]]
            pending += [name for name in dict.fromkeys(wanted) if name not in pending]
        for number, reader in enumerate(readers[1:], 2):
            pair, names = [readers[0], reader], ["[1]", f"[{number}]"]
            comparison = Comparison.from_readers(pair, names)
            runs = {
                f"{n} {x.path}": facts_in_words(x.facts) for n, x in zip(names, pair, strict=True)
            }
            parts.append(vars(comparison) | {"runs": runs})
    for k, part in enumerate(parts):
        print(end="\n" * bool(k))
        for name, facts in part["runs"].items():
            _say(f"{name}: {facts['command']}")
            _say("    seed {seed}, groups {groups}, on {devices}, {versions}".format(**facts))
        for line in ["", *part["lines"]]:
            _say(line)
    if parts[1:]:
        print(f"\n{sum(part['agrees'] for part in parts)} of {len(parts)} pairs of records agree.")
    return parts


def _digests(runs: Sequence[results.Run]) -> dict[str, dict[str, list[int]]]:
    """For each case, the numbers of the runs that gave each digest. Some may have declined."""
    by_case: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, run in enumerate(runs, 1):
        for result in run.results:
            if result.outcome != "unsupported" and "required" not in result.failed:
                by_case[result.id][result.digest or _NO_RESULT].append(number)
    return by_case


def _numbers(numbers: Iterable[int]) -> str:
    return " ".join(f"[{number}]" for number in numbers)


def _section(title: str, lines: list[str], everything: bool) -> None:
    print(f"\n{title}:")
    for line in lines if everything else lines[:_LISTED]:
        _say(f"  {line}")
    if len(lines) > _LISTED and not everything:
        print(f"  ... and {len(lines) - _LISTED:,} more; --all names them")


def _reports(paths: list[Path], everything: bool) -> dict[str, Any]:
    reports = [(path, results.load(path)) for path in paths]
    runs = [(path, loaded, each) for path, loaded in reports for each in loaded.runs]
    if len(runs) < 2:
        raise UsageError("there is nothing to compare; give two reports, or one of two backends")
    described = {}
    for number, (path, loaded, each) in enumerate(runs, 1):
        state = f"not available: {each.absent}" if each.absent else f"{len(each.results):,} cases"
        _say(title := f"[{number}] {path}: {each.backend} ({each.kind}) on {each.device}, {state}")
        facts = described[title] = each.details | loaded.environment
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

    lists = {f"{len(ids):,} only in {_numbers(holders)}": ids for holders, ids in partial.items()}
    lists |= {f"{len(differing):,} differ": differing} if differing else {}
    for title, ids in lists.items():
        _section(title, ids, everything)
    lines = [
        f"[{number}] has no case in common with the others, so nothing of it was compared."
        for number in sorted(isolated)
    ]
    if differing:
        lines.append(f"{len(differing):,} of {shared:,} shared cases differ.")
    elif shared:
        lines.append(f"All {shared:,} shared cases have the same bits.")
    print("", *lines, sep="\n")
    return {
        "runs": described,
        "lines": lines,
        "lists": lists,
        "agrees": not (differing or isolated),
    }

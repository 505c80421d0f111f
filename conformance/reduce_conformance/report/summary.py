"""A run in tables, which the terminal and the HTML report both draw."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from reduce_conformance.report.results import DTYPE_NAMES, Result, Run, tally

MOVES = ("batch", "layout", "threads")


@dataclass(frozen=True)
class Cell:
    #: The worst outcome in it, or "partial" where some cases pass and the rest are unsupported.
    outcome: str
    #: How many cases failed, or else passed, or else are unsupported.
    count: int
    total: int


@dataclass(frozen=True)
class NativeRow:
    """What torch's own operator did over one reduction's cases."""

    cases: int
    other_bits: int
    #: How many cases moved with each of MOVES.
    moved: tuple[int, ...]
    #: The worst error as a share of the contract's bound, in words.
    error: str


def matrix(run: Run) -> tuple[list[str], dict[str, dict[str, Cell]]]:
    """The dtypes that occur, and a cell for each reduction and dtype."""
    grouped: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in run.results:
        grouped[result.cell].append(result)
    rows: dict[str, dict[str, Cell]] = defaultdict(dict)
    for (reduction, dtype), results in grouped.items():
        counts = tally(results)
        outcome = next(name for name in ("fail", "pass", "unsupported") if counts[name])
        partial = outcome == "pass" and counts["unsupported"]
        rows[reduction][dtype] = Cell(
            "partial" if partial else outcome, counts[outcome], len(results)
        )
    return [name for name in DTYPE_NAMES if any(name in row for row in rows.values())], dict(rows)


def worst_error(results: list[Result]) -> str:
    worst = max((r.error for r in results if r.error is not None), default=None)
    return "" if worst is None else "unbounded" if worst >= 1e30 else f"{worst:.3g}"


def by_reduction(results: Iterable[Result]) -> dict[str, list[Result]]:
    grouped = defaultdict(list)
    for result in results:
        grouped[result.cell[0]].append(result)
    return grouped


def native_rows(run: Run) -> dict[str, NativeRow]:
    rows = {}
    ran = (result for result in run.results if result.outcome != "unsupported")
    for reduction, results in by_reduction(ran).items():
        counts = Counter(check for result in results for check in result.failed)
        moved = tuple(counts[check] for check in MOVES)
        rows[reduction] = NativeRow(len(results), counts["bits"], moved, worst_error(results))
    return rows


def failures(run: Run) -> list[Result]:
    """The failures. For torch, the cases whose bits depend on the batch, layout or threads."""
    if run.kind == "native":
        return [result for result in run.results if result.failed.keys() & set(MOVES)]
    return [result for result in run.results if result.failed]


def declined(run: Run) -> list[tuple[str | None, int]]:
    return Counter(r.reason for r in run.results if r.outcome == "unsupported").most_common()


def verdict(run: Run) -> str:
    counts = tally(run.results)
    if run.absent or not run.results:
        return str(run.problem)
    if run.kind == "native" and not run.problem:
        other = sum("bits" in result.failed for result in run.results)
        return (
            f"of {len(run.results) - counts['unsupported']:,} cases, {len(failures(run)):,} change "
            f"with the batch, layout or threads, and {other:,} differ from the reference"
        )
    text = "{pass:,} passed, {fail:,} failed, {unsupported:,} unsupported".format_map(counts)
    return text if counts["pass"] or counts["fail"] else f"{text}: nothing was checked"

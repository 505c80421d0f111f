"""Comparing runs by their digests, case by case."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from reduce_conformance.report import Run

NO_RESULT = "no result"


@dataclass(frozen=True)
class Comparison:
    #: How many cases two or more runs have.
    shared: int
    #: For each case that differs, the numbers of the runs that gave each digest.
    differing: dict[str, dict[str, list[int]]]
    #: The cases that some run lacks, by the numbers of the runs that have them.
    partial: dict[tuple[int, ...], list[str]]
    #: The numbers of the runs that share no case with another.
    isolated: list[int]


def compare(runs: Sequence[Run]) -> Comparison:
    """A case that a run declined is one that it lacks. One that crashed equals nothing."""
    seen: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, run in enumerate(runs, 1):
        for result in run.results:
            if result.outcome != "unsupported" and "required" not in result.failed:
                seen[result.id][result.digest or NO_RESULT].append(number)
    shared, differing, partial = 0, {}, defaultdict(list)
    isolated = set(range(1, len(runs) + 1))
    for id, digests in seen.items():
        holders = tuple(sorted(number for numbers in digests.values() for number in numbers))
        if len(holders) < len(runs):
            partial[holders].append(id)
        if len(holders) > 1:
            shared += 1
            isolated -= set(holders)
            if len(digests) > 1 or NO_RESULT in digests:
                differing[id] = dict(digests)
    return Comparison(shared, differing, dict(partial), sorted(isolated))

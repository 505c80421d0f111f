"""Holding one run to another, a step at a time, and the verdict."""

from __future__ import annotations

import shlex
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reduce_runtime._record import file
from reduce_runtime._record.difference import Difference, between, in_words
from reduce_runtime._record.file import CALLS, CUT, MODULE, OPTIMIZER, Reader, Step, steps_in_words

#: So many steps are remembered, for the page.
_SHOWN = 6
_COVERED = {
    OPTIMIZER: "gradients and weights",
    MODULE: "results of modules",
    CALLS: "results of operators",
}


def printable(line: str) -> str:
    """A file may come from anywhere, so none of its characters may drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def facts_in_words(facts: dict[str, Any]) -> dict[str, str]:
    command = ["reduce-runtime", "run", *facts["flags"]] if facts["flags"] is not None else []
    return {
        "command": shlex.join([*command, *facts["command"]]),
        **{name: str(facts.get(name, "unknown")) for name in ("seed", "groups")},
        "devices": ", ".join(facts.get("devices", ["none"])),
        "versions": ", ".join(f"{name} {number}" for name, number in facts["versions"].items()),
    }


def _how_to_detail(facts: dict[str, Any], step: int, record: str | None) -> str:
    """For a run that is being checked, `record` names the file that will have that step."""
    path = str(file.path_with_label(Path(facts["file"]), f"step{step}"))
    if facts["flags"] is None:
        return f"rr.record({path!r}, detail={step})"
    options = [*(["--check", record] if record else ["--record", path]), "--detail", str(step)]
    command = shlex.join(["reduce-runtime", "run", *facts["flags"], *options, *facts["command"]])
    return command + "  # under its launcher" * facts["launched"]


class Comparison:
    """`facts` are those of the two runs, which may grow as their steps are given to `add`."""

    def __init__(
        self, names: Sequence[str], facts: Sequence[dict[str, Any]], checks: bool = False
    ) -> None:
        self.names, self.facts, self._checks = names, facts, checks
        self.difference: Difference | None = None
        self.latest: deque[tuple[Step, Step]] = deque(maxlen=_SHOWN)
        self.lines: list[str] = []
        self.agrees = False
        self._kinds, self._equal, self._logged = set[str](), 0, 0

    @classmethod
    def from_readers(cls, readers: Sequence[Reader], names: Sequence[str]) -> Comparison:
        comparison = cls(names, [reader.facts for reader in readers])
        all(map(comparison.add, *readers))
        comparison.conclude([reader.ending for reader in readers])
        return comparison

    def add(self, a: Step, b: Step) -> bool:
        """Whether there is more to compare."""
        self.latest.append((a, b))
        if a != b or a.kind == CUT:
            self.difference = between(a, b)
            if self.difference or CUT in (a.kind, b.kind):
                return False
            self._logged += a.covered != b.covered
        self._kinds.add(a.kind)
        self._equal += a.kind in _COVERED
        return True

    def conclude(self, endings: Sequence[dict[str, Any] | None]) -> None:
        steps = steps_in_words(self._equal)
        cut = [
            f"{name} {'ended with ' + ending['error'] if ending else 'was cut short'}"
            for name, ending in zip(self.names, endings, strict=True)
            if not ending or ending["error"]
        ]
        a, b = [ending or {} for ending in endings]
        if self.difference:
            self.lines = self._explained(self.difference)
        elif cut:
            self.lines = [
                f"The runs agree for {steps}, but {' and '.join(cut)}. They may not be equal."
            ]
        elif a["digest"] and b["digest"]:
            covered = " and the ".join(
                text for kind, text in _COVERED.items() if kind in self._kinds
            )
            self.agrees = True
            self.lines = [f"The runs agree in the {covered or _COVERED[MODULE]} of all {steps}."]
            if self._logged:
                self.lines.append(
                    f"In {steps_in_words(self._logged)} one run made more calls, as for logging. "
                    "Their results were not compared."
                )
            last = self.latest[-1][0].number
            if self.latest[-1][0].kind != CALLS and self._lacking(last):
                self.lines.append(
                    f"After those steps only modules were compared. --detail {last} adds the rest."
                )
            if a["unrecorded"] or b["unrecorded"]:
                self.lines.append("Child processes called modules too, which were not recorded.")
            if a["digest"] == b["digest"]:
                self.lines.append(f"Their digest is {a['digest']}")
            else:
                self.lines.append(
                    f"With those calls, their digests are {a['digest']} and {b['digest']}"
                )
        elif (a["processes"] or b["processes"]) and not (a["digest"] or b["digest"]):
            self.agrees = True
            self.lines = ["This process only started others, which have verdicts of their own."]
        else:
            empty = [name for name, x in zip(self.names, (a, b), strict=True) if not x["digest"]]
            self.lines = [f"There is nothing to compare: {' and '.join(empty)} computed nothing."]

    def _lacking(self, step: int) -> list[int]:
        return [k for k in (0, 1) if step not in file.Detail(self.facts[k]["detail"])]

    def _explained(self, difference: Difference) -> list[str]:
        lines = in_words(difference, self.names)
        for fact, what in [("seed", "seeds"), ("groups", "groups"), ("ranks", "numbers of ranks")]:
            a, b = (facts.get(fact) for facts in self.facts)
            lines += [f"Their {what} differ too: {a} and {b}."] * (a != b)
        step = difference.step
        lacking = self._lacking(step)
        if lacking and difference.around:
            lines.append("To find the operator, run that step in detail:")
            again = file.path_with_label(
                Path(self.facts[0]["file"]), f"step{step}" * (0 in lacking)
            )
            for k in sorted({*lacking, *[1] * self._checks}):
                record = str(again) if k and self._checks else None
                lines.append(f"    {self.names[k]}: {_how_to_detail(self.facts[k], step, record)}")
        return lines

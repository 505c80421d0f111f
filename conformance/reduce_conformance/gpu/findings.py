"""What a check found, and the JSON result."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT, VERSION = "reduce-runtime gpu-check", 1


class Skipped(Exception):
    """This machine cannot answer the check. That is neither a pass nor a failure."""


@dataclass(frozen=True)
class Finding:
    name: str
    outcome: Literal["pass", "fail", "skipped"]
    detail: str
    #: For a target, the figure and its bound.
    measured: float | None = None
    target: float | None = None
    #: What the verdict rests on: a benchmark's rows, a conformance run's cases.
    data: Any = field(default=None, repr=False)


def verdict(name: str, passed: bool, detail: str, **evidence: Any) -> Finding:
    return Finding(name, "pass" if passed else "fail", detail, **evidence)


def passed(findings: list[Finding]) -> bool:
    """Nothing failed, and not everything was skipped."""
    return {finding.outcome for finding in findings} - {"skipped"} == {"pass"}


def to_json(header: dict[str, Any], findings: list[Finding], complete: bool) -> str:
    def filled(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in items if value not in (None, {})}

    content = {
        "format": FORMAT,
        "version": VERSION,
        **header,
        "complete": complete,
        "passed": complete and passed(findings),
        "checks": [dataclasses.asdict(finding, dict_factory=filled) for finding in findings],
    }
    return json.dumps(content, indent=1) + "\n"

"""Runs, drawn in the terminal or as an HTML page."""

from __future__ import annotations

import re
from typing import Any

import jinja2
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from reduce_conformance.report import summary
from reduce_conformance.report.results import Report, Result, Run

_MARKS = {
    "pass": ("ok", "green"),
    "partial": ("ok-", "yellow"),
    "unsupported": ("-", "yellow"),
    "fail": ("X", "bold red"),
}
_LISTED = 5
_PACKAGE = "reduce_conformance.report"


def plain_console() -> Console:
    """Names and messages come from plugins and files, so nothing in them is markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=0)
    table.add_column("reduction", no_wrap=True)
    for header in headers:
        table.add_column(header, justify="right")
    return table


def _matrix(run: Run) -> Table:
    dtypes, rows = summary.matrix(run)
    table = _table(*(re.sub(r"loat|omplex|(?<=u)int|nt", "", name) for name in dtypes))
    for reduction, row in rows.items():
        marks = [Text(*_MARKS[row[d].outcome]) if d in row else Text() for d in dtypes]
        table.add_row(reduction, *marks)
    return table


def _native(run: Run) -> Table:
    moves = (f"  move with\n{name}" for name in summary.MOVES)
    table = _table("cases", "  not the\nreference", *moves, "  worst error\n/ our bound")
    for reduction, row in summary.native_rows(run).items():
        counts = (row.cases, row.other_bits, *row.moved)
        table.add_row(reduction, *(str(count or "") for count in counts), row.error)
    return table


def describe(result: Result) -> str:
    """A failure in full, with its snippet if it was shrunk."""
    lines = [result.id, *(f"  {check}: {why}" for check, why in result.failed.items())]
    if example := result.example:
        lines += [f"  shrunk to {example.elements:,} element(s): {example.reason}", ""]
        lines += [example.snippet, ""]
    return "\n".join(lines)


def show(run: Run, console: Console) -> None:
    details = ", ".join(f"{name} {value}" for name, value in run.details.items())
    console.print(f"\n{run.backend} ({run.kind}) on {run.device}", style="bold")
    if details:
        console.print(details, style="dim")
    listed = summary.failures(run)
    if run.kind == "native":
        console.print(_native(run), soft_wrap=False)
    elif run.results:
        console.print(_matrix(run), soft_wrap=False)
        console.print("ok passed   X failed   - unsupported   ok- some of each", style="dim")
    for reason, count in summary.declined(run)[:_LISTED]:
        console.print(f"{count:,} unsupported: {reason}", style="yellow")
    if listed:
        console.print()
    for result in sorted(listed, key=lambda result: result.example is None)[:_LISTED]:
        console.print(describe(result))
    if len(listed) > _LISTED:
        hint = "" if run.kind == "native" else ", and --case ID shrinks one"
        console.print(f"... and {len(listed) - _LISTED:,} more. --html lists them all{hint}.")
    style = "bold red" if run.problem else "bold" if run.kind == "native" else "bold green"
    console.print(f"{run.backend}: {summary.verdict(run)} ({run.seconds:.1f} s)", style=style)


def template(package: str, name: str, **options: Any) -> jinja2.Template:
    """A package's page. It extends base.html, and so is one file that loads nothing."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(x, ".") for x in (package, _PACKAGE)])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, **options
    )
    return environment.get_template(name)


def to_html(report: Report) -> str:
    page = template(_PACKAGE, "page.html", undefined=jinja2.StrictUndefined)
    return page.render(report=report, summary=summary)

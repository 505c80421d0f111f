"""A report as one self-contained HTML file."""

from __future__ import annotations

import jinja2

from reduce_conformance import summary
from reduce_conformance.report import Report


def to_html(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("reduce_conformance", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(report=report, summary=summary)

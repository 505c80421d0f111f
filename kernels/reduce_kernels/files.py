"""The files that a C++ compiler is given, as text by name. A build is cached by all of them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

_SUFFIXES = (".h", ".cpp", ".mu", ".muh", ".asc", ".in")


@functools.cache
def read(folder: Path) -> Mapping[str, str]:
    """The sources, headers and templates in or below a folder."""
    paths = (path for path in folder.rglob("*") if path.suffix in _SUFFIXES)
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}


@functools.cache
def _template(text: str) -> jinja2.Template:
    return jinja2.Template(text, trim_blocks=True, undefined=jinja2.StrictUndefined)


def generate(folder: Path, name: str, /, **values: Any) -> dict[str, str]:
    """A folder's files, with `name` rendered from the template `name.in`."""
    files = dict(read(folder))
    files[name] = _template(files.pop(f"{name}.in")).render(values) + "\n"
    return files

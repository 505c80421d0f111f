"""The files that a compiler is given."""

from __future__ import annotations

import functools
from pathlib import Path

import jinja2

from reduce_kernels.ascendc.lowering import lower
from reduce_runtime.plugin import Program

#: The file to compile.
KERNEL = "reduce.asc"


@functools.cache
def _read(folder: str) -> dict[str, str]:
    root = Path(__file__).with_name(folder)
    files = (path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in files}


@functools.cache
def _template(text: str) -> jinja2.Template:
    return jinja2.Template(text, trim_blocks=True, undefined=jinja2.StrictUndefined)


def kernel_files(program: Program, axes: int) -> dict[str, str]:
    """The kernel for a program, with room for this many axes. Only program.h is generated."""
    files = dict(_read("device"))
    template = _template(files.pop("program.h.in"))
    files["program.h"] = template.render(program=program, code=lower(program), axes=axes)
    return files


def model_files() -> dict[str, str]:
    """The model's stand-ins for CANN's headers, and model.cpp, which implements them."""
    return dict(_read("model"))

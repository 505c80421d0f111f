"""The files that a compiler needs for one kernel."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from reduce_kernels import files
from reduce_kernels.ascendc.lowering import lower
from reduce_runtime.plugin import Program

MAIN = "reduce.asc"


class Variant(NamedTuple):
    """What is fixed at compile time beside the program."""

    #: It writes states, as `Program.emitting` does.
    emits: bool
    #: Room for so many axes.
    axes: int


def sources(program: Program, variant: Variant) -> dict[str, str]:
    """`MAIN` and its headers, by file name. CANN's headers are the toolchain's to bring."""
    program, folder = (
        program.emitting if variant.emits else program,
        Path(__file__).parent / "device",
    )
    return files.generate(
        folder, "program.h", program=program, code=lower(program), axes=variant.axes
    )

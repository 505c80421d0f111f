"""The files that a compiler needs for one kernel."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple

from reduce_kernels import files
from reduce_kernels.musa.lowering import MOST_INLINED, STORAGE, TYPES, from_bits, statements
from reduce_runtime.plugin import LOAD_TYPES, Program

MAIN = "reduce.mu"
#: The lanes that a shuffle spans, whatever the warp size.
LANES = 32
#: The vectors that a thread has in flight.
LOADS = 4
#: The depth of the binary counter in registers.
LEVELS = {"columns": 5, "contraction": 9}


class Variant(NamedTuple):
    """What is fixed at compile time beside the program."""

    skeleton: Literal["rows", "columns", "map", "contraction"]
    threads: int
    #: Elements in one load, or the columns of a thread's outputs in a contraction.
    vector: int
    #: Room for so many axes.
    kept_axes: int
    reduced_axes: int
    #: How each input is read: the name of a template in vectors.muh or contraction.muh.
    access: tuple[str, ...]
    #: In a contraction, the rows of a thread's outputs, and the positions of one step.
    height: int = 1
    depth: int = 1


def sources(program: Program, variant: Variant) -> dict[str, str]:
    """`MAIN` and its headers, by file name. `musa_runtime.h` is the toolchain's to bring."""

    def fields(state: str) -> list[str]:
        return [f"{state}.f{k}" for k in range(len(program.state))]

    stored = [STORAGE[dtype] for dtype in program.inputs]
    for k in program.offset_inputs:
        stored[k] = "Computed"
    loaded = [TYPES[LOAD_TYPES[dtype]] for dtype in program.inputs]
    state = [TYPES[type] for type in program.state]
    params = [from_bits(f"params[{k}]", type) for k, type in enumerate(program.params)]
    return files.generate(
        Path(__file__).parent,
        "program.muh",
        program=program,
        variant=variant,
        loads=LOADS,
        levels=LEVELS.get(variant.skeleton, 1),
        inlined=MOST_INLINED,
        lists={
            "EACH_INPUT": stored,
            "EACH_ACCESS": list(map("{}<{}>".format, variant.access, stored)),
            "EACH_FIELD": state,
            "EACH_OUTPUT": [f"i{8 * dtype.itemsize}" for dtype in program.outputs],
        },
        structs={
            "Element": [f"{type} x{k}" for k, type in enumerate(loaded)],
            "State": [f"{type} f{k}" for k, type in enumerate(state)],
            "Result": [f"{TYPES[type]} y{k}" for k, type in enumerate(program.finish.result_types)],
        },
        functions={
            "State lift(const Element& x, i64 index, const i64* params)": statements(
                program.lift, [*(f"x.x{k}" for k in range(len(loaded))), "index", *params]
            ),
            "State combine(const State& a, const State& b, i64 na, i64 nb, const i64* params)": (
                statements(program.combine, [*fields("a"), *fields("b"), "na", "nb", *params])
            ),
            "Result finish(const State& state, i64 count, const i64* params)": statements(
                program.finish, [*fields("state"), "count", *params]
            ),
        },
    )

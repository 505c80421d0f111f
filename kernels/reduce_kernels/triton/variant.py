"""Everything that is fixed when a kernel is compiled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tile:
    """How one program's threads share the elements of a step. Every size is a power of two.

    Triton deals a load's elements out as (loads, threads, vector): each thread issues `loads`
    loads of `vector` neighbours. The sizes here cut those three, outermost first:

        loads   = rounds (outputs) x repeats (reduced) x run (reduced)
        threads = segments x groups (outputs) x spread (reduced) x abreast (outputs)
        vector  = outputs if `columns`, else reduced

    Along the reduced axis the order is segments, steps, repeats, spread, run, vector. So the
    tree starts in registers, crosses lanes at `spread`, and crosses warps once, at `segments`.
    """

    warps: int
    columns: bool
    rounds: int
    repeats: int
    run: int
    segments: int
    groups: int
    spread: int
    abreast: int
    vector: int
    #: Slots of the binary counter that joins the steps. With none there is one step.
    depth: int
    #: Every input's innermost reduced stride is 1, whether or not it is aligned for vectors.
    dense: bool
    #: The range may end inside a vector.
    ragged: bool
    #: Steps that lie wholly inside the range take a second copy of the code, without masks.
    unmasked: bool
    #: Positions need 64 bits when they are divided into several axes. Offsets always have 64.
    wide: bool

    @property
    def loads(self) -> int:
        return self.rounds * self.repeats * self.run

    @property
    def threads(self) -> int:
        return self.segments * self.groups * self.spread * self.abreast

    @property
    def elements(self) -> int:
        return self.loads * self.threads * self.vector

    @property
    def across(self) -> int:
        """The outputs in one vector."""
        return self.vector if self.columns else 1

    @property
    def along(self) -> int:
        """The reduced elements in one vector."""
        return 1 if self.columns else self.vector

    @property
    def outputs(self) -> int:
        return self.rounds * self.groups * self.abreast * self.across

    @property
    def step(self) -> int:
        """The reduced elements of one segment in one step."""
        return self.repeats * self.spread * self.run * self.along

    @property
    def step_levels(self) -> int:
        return self.step.bit_length() - 1

    @property
    def segment_levels(self) -> int:
        return self.segments.bit_length() - 1


@dataclass(frozen=True)
class Lowered:
    """A program's scalar functions as Triton source, with what the kernel must know of them."""

    source: str
    #: Triton's names for the pointers of the inputs and of the outputs.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    params: int
    #: Combine commutes, and `blank()` may stand in for an absent operand.
    simple: bool
    #: Combine needs `weigh()` of its operands' counts.
    weighted: bool
    #: Steps may be joined one after the other.
    any_order: bool
    consumes: bool


@dataclass(frozen=True)
class Variant:
    """One compiled kernel."""

    code: Lowered
    tile: Tile
    kept_axes: int
    reduced_axes: int

    @property
    def signature(self) -> dict[str, Any]:
        """The type of each run-time argument of `kernel.reduce_blocks`, in order."""

        def walk(axes: int, operands: tuple[str, ...]) -> tuple[Any, ...]:
            return (("i64",) * axes,) * (1 + len(operands))

        code = self.code
        scalars = ("tiles", "height", "start", "length", "steps", "count", "index", "unit", "tail")
        return {
            "inputs": code.inputs,
            "outputs": code.outputs,
            "first_program": "i64",
            "kept": walk(self.kept_axes, code.inputs),
            "reduced": walk(self.reduced_axes, code.inputs),
            "placed": walk(self.kept_axes, code.outputs),
            "block_stride": "i64",
            **dict.fromkeys(scalars, "i64"),
            "params": ("i64",) * code.params,
        }

"""Everything that is fixed when a kernel is compiled.

Methods that a kernel calls return lists, because Triton 3.6 accepts no tuple from them.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

#: Triton's name for the bits of an element of each size. Kernels load and store only integers.
BITS = {1: "u8", 2: "u16", 4: "i32", 8: "i64"}

#: A bit of a tile: the number of its walk, and its place in that walk's index.
Bit = tuple[int, int]

#: Which steps test for the range's end. "last" takes a second copy of the code for the others.
Masked = Literal["none", "last", "all"]

#: What a link does. "reduce" and "row" give a result for each row, and the others one for each
#: element. "row" and "map" reduce nothing. "nodes" is the scan that keeps only whole subtrees.
Kind = Literal["reduce", "row", "map", "scan", "nodes"]


@dataclass(frozen=True)
class Tile:
    """The elements that one program handles in one step, and which thread holds each.

    A *walk* is a list of axes, flattened into one index. The last walk is the reduced one. A tile
    covers a power of two of each, and `places` has a letter for each bit of that index, from the
    lowest. The letter says what tells apart two elements that differ in that bit:

        r   they are in two registers of one thread
        l   in two lanes of one warp
        w   in two warps
        s   in two warps that each step through a *segment* of the range, and meet at the end

    So ("ww", "rrlllllrrr") gives each of four warps a row, and each lane eight vectors of four.

    In the kernel a tile is a *cube*: a tensor with one dim of size 2 for each bit, the highest
    first. A level of the tree reduces one dim, and a value that does not vary with a bit has size
    1 there. Triton then has no reason to move a value to another thread.
    """

    places: tuple[str, ...]
    #: The walk that takes the lowest bits of the lane's number. Memory should run along it.
    fastest: int
    #: Slots of the binary counter that joins the steps. With none there is one step.
    depth: int = 0
    masked: Masked = "all"
    #: The range's length is a multiple of two to this power.
    grain_levels: int = 0
    #: The range has at least this length.
    least: int = 1
    #: An index needs 64 bits when it is divided into several axes. Offsets always have 64.
    wide: bool = False
    #: The reduced walk goes through the order of `Slices`.
    ordered: bool = False

    @cached_property
    def bits(self) -> list[Bit]:
        """In the order of the cube's dims."""
        return [(w, b) for w, places in enumerate(self.places) for b in range(len(places))[::-1]]

    @cached_property
    def reduced(self) -> int:
        """The number of the reduced walk, which is also how many are kept."""
        return len(self.places) - 1

    @cached_property
    def warps(self) -> int:
        return 1 << sum(place in "ws" for places in self.places for place in places)

    @cached_property
    def levels(self) -> int:
        return len(self.places[-1])

    @cached_property
    def step_levels(self) -> int:
        return len(self.places[-1].rstrip("s"))

    @cached_property
    def step(self) -> int:
        """The reduced elements of one segment in one step."""
        return 1 << self.step_levels

    @cached_property
    def segments(self) -> int:
        return 1 << self.levels - self.step_levels

    @cached_property
    def in_registers(self) -> int:
        """A mask of the reduced index's bits that tell registers apart."""
        return sum(1 << level for level, place in enumerate(self.places[-1]) if place == "r")

    def size(self, walk: int) -> int:
        return 1 << len(self.places[walk])

    def run(self, walk: int) -> int:
        """How many neighbours along a walk one thread holds."""
        return self.size(walk) >> len(self.places[walk].lstrip("r"))

    def dim(self, level: int) -> int:
        """The cube's dim for a level of the tree."""
        return len(self.bits) - 1 - level

    def between(self, low: int, high: int) -> list[int]:
        """The shape of a value that varies only with the levels from `low` up to `high`."""
        return [1] * (len(self.bits) - high) + [2] * (high - low) + [1] * low

    def above(self, level: int) -> list[int]:
        """The cube's shape once the levels below this one are reduced."""
        return [2] * (len(self.bits) - level) + [1] * level


@dataclass(frozen=True)
class Access:
    """How a kernel reads or writes one operand.

    Triton deals the elements of a load or store out as (registers, warps, lanes, vector), so the
    kernel numbers them in that order, and then permutes them into a cube. A thread takes only one
    element along a walk on which the operand does not move.
    """

    tile: Tile
    itemsize: int
    #: For each walk, whether the operand has a stride on it.
    moves: tuple[bool, ...]
    #: For each walk, whether its axes are as one for this operand, so that nothing is divided.
    flat: tuple[bool, ...]
    #: For each walk, how many neighbours in a thread are the same element, and share a load.
    repeats: tuple[int, ...]
    #: The walk whose innermost stride is 1, or -1.
    along: int = -1
    #: How many neighbours along that walk make one load or store.
    vector: int = 1
    #: The walk may end inside a vector.
    ragged: bool = False
    #: A vector may also start at any element. Implies `ragged`.
    shifted: bool = False
    #: An input that is not loaded: each element is its own offset.
    computed: bool = False
    #: It is ragged along the reduced walk, and only a masked step loads element by element.
    cut: bool = False

    @cached_property
    def _dealt(self) -> list[Bit]:
        """The bits of an element's number, from the lowest."""
        tile = self.tile
        walks = sorted(range(len(tile.places)), key=lambda w: (w != tile.fastest, -w))
        bits = [(w, b) for w in walks for b in range(len(tile.places[w]))]
        dealt = [(self.along, b) for b in range(self.vector_levels)]
        for wanted in "l", "ws", "r":
            dealt += [
                (w, b)
                for w, b in bits
                if tile.places[w][b] in wanted
                and (w, b) not in dealt
                and (wanted != "r" or (self.moves[w] and 1 << b >= self.repeats[w]))
            ]
        return dealt

    @cached_property
    def vector_levels(self) -> int:
        return self.vector.bit_length() - 1

    @cached_property
    def vectors(self) -> int:
        return (1 << len(self._dealt)) // self.vector

    @cached_property
    def dealt_shape(self) -> tuple[int, ...]:
        """The cube with its dims in the order of an element's number."""
        return (1,) * (len(self.tile.bits) - len(self._dealt)) + (2,) * len(self._dealt)

    @cached_property
    def cube(self) -> tuple[int, ...]:
        return tuple(1 + (bit in self._dealt) for bit in self.tile.bits)

    @cached_property
    def from_cube(self) -> tuple[int, ...]:
        bits = [bit for bit in self.tile.bits if bit not in self._dealt] + self._dealt[::-1]
        return tuple(map(self.tile.bits.index, bits))

    @cached_property
    def to_cube(self) -> tuple[int, ...]:
        return tuple(map(self.from_cube.index, range(len(self.from_cube))))

    def fields(self, walk: int, registers: bool) -> list[list[int]]:
        """The parts of a vector's number that make a walk's index, as (shift, mask, place).

        Either the parts that tell registers apart, or those that tell threads apart.
        """
        parts = [
            (shift, b)
            for shift, (w, b) in enumerate(self._dealt[self.vector_levels :])
            if w == walk and (self.tile.places[w][b] == "r") == registers
        ]
        runs = [list(run) for _, run in itertools.groupby(parts, lambda x: x[0] - x[1])]
        return [[run[0][0], (1 << len(run)) - 1, run[0][1]] for run in runs]


@dataclass(frozen=True)
class Lowered:
    """A program's scalar functions as Triton source, with what the kernel must know of them."""

    source: str
    results: int
    params: int
    #: Combine commutes, and `blank()` may stand in for an absent operand.
    simple: bool
    #: Combine needs `weigh()` of its operands' counts.
    weighted: bool
    #: Steps may be joined one after the other.
    any_order: bool
    consumes: bool


@dataclass(frozen=True)
class LoweredLink:
    """One program of a kernel. *Values* number the kernel's inputs, then each link's results."""

    code: Lowered
    reads: tuple[int, ...]
    kind: Kind


@dataclass(frozen=True)
class Variant:
    """One compiled kernel."""

    tile: Tile
    #: How many axes each walk has.
    axes: tuple[int, ...]
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    links: tuple[LoweredLink, ...]
    #: The value that goes to each output.
    stores: tuple[int, ...]
    #: Lift's index falls as the reduced walk goes on.
    reverse: bool = False
    #: So many of the last inputs are those of `Slices`. They move only on the first walk, of which
    #: a tile then takes one index.
    slices: int = 0

    @property
    def needed_at(self) -> tuple[int, ...]:
        """For each input, the link before which a kernel of one step loads it.

        One that every row shares is in cache, so it need not hold registers until it is read.
        """
        first = {k: n for n, link in reversed(list(enumerate(self.links))) for k in link.reads}
        loaded = self.inputs[: len(self.inputs) - self.slices]
        never = (len(self.links) + 1,) * self.slices
        return tuple(0 if all(x.moves) else first.get(k, 0) for k, x in enumerate(loaded)) + never

    @property
    def sweeps(self) -> bool:
        """Whether results of elements are written in several steps."""
        return self.tile.depth > 0 and any(output.moves[-1] for output in self.outputs)

    @property
    def signature(self) -> dict[str, Any]:
        """The type of each run-time argument of a kernel, in order."""
        walks = tuple(("i64",) * axes for axes in self.axes)
        return {
            "inputs": tuple(f"*{BITS[access.itemsize]}" for access in self.inputs),
            "outputs": tuple(f"*{BITS[access.itemsize]}" for access in self.outputs),
            "first_program": "i64",
            "sizes": walks,
            "input_strides": (walks,) * len(self.inputs),
            "output_strides": (walks,) * len(self.outputs),
            "extents": ("i64",) * len(walks),
            **dict.fromkeys(("start", "span", "block_stride", "unit", "tail"), "i64"),
            "scalars": tuple(("i64",) * (2 + link.code.params) for link in self.links),
        }

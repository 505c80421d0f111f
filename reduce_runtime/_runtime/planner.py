"""Where the data lies: from shapes and strides to the few axes that a kernel walks."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias


@dataclass(frozen=True)
class Axis:
    """A loop of `size` steps. `strides` has an entry in elements per input, then per output."""

    size: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Contraction:
    """Two kept axes, with some input constant along each, as in a matrix product.

    In a tile of outputs that spans both, a value that is loaded once serves a whole row or column.
    Inputs are named by number. One may be in both tuples, or in neither.
    """

    #: Positions in `Plan.kept`. The first output has the smaller stride along `columns`.
    rows: int
    columns: int
    #: The inputs that are constant along `columns`, like a product's left operand.
    row_inputs: tuple[int, ...]
    #: The inputs that are constant along `rows`, like its right operand.
    column_inputs: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """A call's dims, with those of size 1 dropped and neighbours merged where strides allow.

    `kept` and `reduced` are never empty, and list the outermost axis first. Kept axes are in
    memory order. Reduced axes are in the order that the tree needs, so the flattened reduced
    index is row-major over them.
    """

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    #: Kept (A) and reduced (R) axes in memory order: "AR", "RA", "ARA", "RAR" and so on.
    pattern: str
    #: The counts of outputs that lie outside and inside the outermost reduced axis.
    outer: int
    inner: int
    #: How many of each axis's strides are the inputs'.
    inputs: int = 1

    @cached_property
    def reduce(self) -> int:
        return math.prod(axis.size for axis in self.reduced)

    @property
    def outputs(self) -> int:
        return self.outer * self.inner

    @cached_property
    def contraction(self) -> Contraction | None:
        """Of the pairs of kept axes that form a contraction, the one with the most outputs."""
        kept, inputs = self.kept, range(self.inputs)
        moving = {k for k in inputs if any(axis.strides[k] for axis in self.reduced)}
        if len(moving) < 2:
            return None
        constant = [{k for k in inputs if not axis.strides[k]} for axis in kept]
        pairs = [
            (i, j)
            for i, j in itertools.combinations(range(len(kept)), 2)
            if moving & (constant[i] - constant[j]) and moving & (constant[j] - constant[i])
        ]
        if not pairs:
            return None
        pair = max(pairs, key=lambda pair: kept[pair[0]].size * kept[pair[1]].size)
        columns, rows = sorted(pair, key=lambda i: kept[i].strides[self.inputs])
        return Contraction(rows, columns, *(tuple(sorted(constant[i])) for i in (columns, rows)))


def make_plan(
    shape: tuple[int, ...],
    dims: tuple[int, ...],
    input_strides: tuple[tuple[int, ...], ...],
    output_strides: tuple[tuple[int, ...], ...],
    any_order: bool = False,
) -> Plan:
    # Memory order is that of the input that covers the most memory; the others are broadcast.
    lead = 0
    if len(input_strides) > 1:
        covered = [math.prod(itertools.compress(shape, strides)) for strides in input_strides]
        lead = covered.index(max(covered))

    kept: list[_Dim] = []
    reduced: list[_Dim] = []
    for dim, strides in enumerate(zip(*input_strides, *output_strides, strict=True)):
        if shape[dim] != 1:
            depth = -(strides[lead] or math.inf)
            (reduced if dim in dims else kept).append((depth, dim, shape[dim], strides))
    kept, reduced = _merge(sorted(kept)), _merge(sorted(reduced) if any_order else reduced)

    pattern, outer, inner = "", 1, 1
    for _, is_reduced, size in sorted(
        [(axis[0], False, axis[2]) for axis in kept] + [(axis[0], True, 1) for axis in reduced]
    ):
        kind = "R" if is_reduced else "A"
        pattern += kind * (pattern[-1:] != kind)
        if "R" in pattern:
            inner *= size
        else:
            outer *= size
    operands = len(input_strides) + len(output_strides)
    return Plan(
        _axes(kept, operands),
        _axes(reduced, operands),
        pattern if len(pattern) > 1 else "AR",
        outer,
        inner,
        len(input_strides),
    )


#: (depth in memory, dim, size, strides), which sorts outermost first.
_Dim: TypeAlias = tuple[float, int, int, tuple[int, ...]]


def _merge(dims: list[_Dim]) -> list[_Dim]:
    merged = dims[:1]
    for depth, dim, size, strides in dims[1:]:
        if merged[-1][3] == tuple([stride * size for stride in strides]):
            size *= merged.pop()[2]
        merged.append((depth, dim, size, strides))
    return merged


def _axes(dims: list[_Dim], operands: int) -> tuple[Axis, ...]:
    return tuple(
        [Axis(size, strides) for _, _, size, strides in dims] or [Axis(1, (0,) * operands)]
    )


def contiguous_strides(shape: tuple[int, ...], skipped: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Row-major strides over the dims of `shape` that are not skipped, and 0 for those."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape))):
        if dim not in skipped:
            strides[dim] = step
            step *= shape[dim]
    return tuple(strides)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


@dataclass(frozen=True)
class Limits:
    """What a backend states about a device, for planning and for conformance."""

    #: How many tasks keep it busy.
    width: int
    #: The fewest input bytes that are worth a task.
    tile_bytes: int
    #: The shortest block, a power of two.
    alignment: int = 1
    #: Lengths at which its kernels change path. Conformance tries both sides of each.
    boundaries: tuple[int, ...] = ()


@dataclass(frozen=True)
class Split:
    """A reduced range cut into `blocks` of `block` elements, a power of two; the last is short."""

    block: int
    blocks: int
    #: Room for one state per output and block, or 0 if there is only one block.
    scratch_bytes: int


def split_range(
    length: int, outputs: int, tiles: int, element_bytes: int, state_bytes: int, limits: Limits
) -> Split:
    """Cut `length` so that `tiles` groups of outputs make enough tasks to fill the device."""
    wanted = ceil_div(limits.width, tiles)
    block = max(
        floor_pow2(length // wanted) if wanted > 1 else ceil_pow2(length),
        ceil_pow2(ceil_div(limits.tile_bytes * tiles, element_bytes * outputs)),
        ceil_pow2(ceil_div(200 * state_bytes, element_bytes)),  # scratch under 1% of the input
        limits.alignment,
    )
    blocks = ceil_div(length, block)
    return Split(block, blocks, blocks * outputs * state_bytes if blocks > 1 else 0)


def aligned_blocks(start: int, stop: int) -> list[tuple[int, int]]:
    """The fewest subtrees that cover positions [start, stop), in order, as (start, size)."""
    blocks = []
    while start < stop:
        size = floor_pow2(stop - start)
        size = min(size, start & -start or size)
        blocks.append((start, size))
        start += size
    return blocks

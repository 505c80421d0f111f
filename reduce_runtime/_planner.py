"""Where the data lies: from shapes and strides to the few axes that a kernel walks."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Axis:
    """A loop of `size` steps. `strides` has an entry in elements per input, then per output."""

    size: int
    strides: tuple[int, ...]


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

    @cached_property
    def reduce(self) -> int:
        return math.prod(axis.size for axis in self.reduced)

    @property
    def outputs(self) -> int:
        return self.outer * self.inner


@functools.lru_cache(maxsize=1024)
def make_plan(
    shape: tuple[int, ...],
    dims: tuple[int, ...],
    input_strides: tuple[tuple[int, ...], ...],
    output_strides: tuple[tuple[int, ...], ...],
    any_order: bool = False,
) -> Plan:
    operands = input_strides + output_strides
    axes = {
        dim: Axis(size, tuple(strides[dim] for strides in operands))
        for dim, size in enumerate(shape)
        if size != 1
    }
    # Memory order is that of the input that covers the most memory; the others are broadcast.
    lead = max(
        range(len(input_strides)),
        key=lambda k: math.prod(axis.size for axis in axes.values() if axis.strides[k]),
    )

    def depth(axis: Axis) -> float:
        return -(axis.strides[lead] or math.inf)

    kept = _merge(sorted((axis for dim, axis in axes.items() if dim not in dims), key=depth))
    logical = [axis for dim, axis in axes.items() if dim in dims]
    reduced = _merge(sorted(logical, key=depth) if any_order else logical)

    first = min(map(depth, reduced), default=math.inf)
    outer = math.prod(axis.size for axis in kept if depth(axis) <= first)
    inner = math.prod(axis.size for axis in kept if depth(axis) > first)
    walk = sorted([(depth(a), "A") for a in kept] + [(depth(a), "R") for a in reduced])
    pattern = "".join(kind for kind, _ in itertools.groupby(kind for _, kind in walk))
    single = [Axis(1, (0,) * len(operands))]
    return Plan(
        kept=tuple(kept or single),
        reduced=tuple(reduced or single),
        pattern=pattern if len(pattern) > 1 else "AR",
        outer=outer,
        inner=inner,
    )


def _merge(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple(s * axis.size for s in axis.strides):
            axis = Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged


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

"""Cutting an attention into blocks, whose scores fit in its scratch.

A *part* is some of the batch. A *block* is an aligned power of two of its queries, with a range
that holds all their keys. Where its queries differ in their first key, each sum runs over a slice
of that range. No cut changes a bit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._ops.nn.attention import masks
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.memory import unrepeated
from reduce_runtime._runtime.planner import ceil_div, ceil_pow2, floor_pow2

#: On the CPU, a block's queries and its most scores.
_CPU_BLOCK = (64, 1 << 20)
#: On a device, its queries and the bytes of all its buffers. It doubles if its scores then fit.
_DEVICE_BLOCK = (512, 1 << 29)
#: On a device a mask trims a block's keys to multiples of this, so that few tiles are compiled.
_DEVICE_GRAIN = 256
#: The names of the tensors of `Slices`.
SLICES = ("starts", "lengths", "order")


class Options(NamedTuple):
    scale: float
    #: What dropout multiplies a kept weight by.
    boost: float
    #: The chance that it keeps one.
    keeping: float
    causal: bool
    backend: str | None


class Operands(NamedTuple):
    """All have the same batch dims. The last five are of (query, key)."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    #: What dropout keeps, or else the three tensors of the `Counters` from which that is drawn.
    keep: Tensor | None = None
    random_keys: Tensor | None = None
    random_starts: Tensor | None = None
    random_columns: Tensor | None = None

    @classmethod
    def of(cls, inputs: Tensors, dropout: Any) -> Operands:
        """From a call's inputs, which leave out what it lacks."""
        stored = inputs[-1].dtype is torch.bool or len(inputs) < 6
        end = len(inputs) - (0 if not dropout else 1 if stored else 3)
        mask, keep = inputs[3] if end > 3 else None, [] if stored else [None]
        return cls(inputs[0], inputs[1], inputs[2], mask, *keep, *inputs[end:])

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights."""
        return (*self.query.shape[:-1], self.key.shape[-2])


#: From a call's inputs and results to its operands and the rest, each at its tensor's address.
Views: TypeAlias = Callable[[Tensors, Tensors], tuple[Operands, Tensors]]
Place: TypeAlias = tuple[slice, ...]


class Block(NamedTuple):
    queries: slice
    keys: slice
    #: Some query does not see all of its slice, or of the keys.
    uneven: bool = False
    #: Whether there is a slice for all the queries of a batch, or one for each. If there are gaps
    #: among a query's keys, the block finds slices of its own, with an order.
    slices: Literal["", "shared", "own", "gaps"] = ""


#: Blocks, paired as the tree over the queries pairs them. Those with no keys are left out.
Tree: TypeAlias = "Block | tuple[Tree, Tree] | None"


class Cut(NamedTuple):
    parts: list[tuple[Place, Tree]]
    #: Those of the largest block.
    scores: int
    #: Some block is.
    uneven: bool
    #: Each query's start and length within its block's keys, if some block has such slices.
    bounds: np.ndarray | None


def pitch(keys: int, on_cpu: bool) -> int:
    """The room for a query's scores. A device loads aligned rows in vectors, at any length."""
    return keys if on_cpu or keys == 1 else keys + -keys % 4


def blocks_of(tree: Tree) -> Iterator[Block]:
    if isinstance(tree, Block):
        yield tree
    elif tree:
        yield from itertools.chain(*map(blocks_of, tree))


class Cutter:
    """For attentions of one layout, whose blocks have so many buffers of scores."""

    def __init__(self, x: Operands, options: Options, buffers: int) -> None:
        self.shape, self.options, self.device = x.shape, options, x.query.device
        self.on_cpu, self.masked = x.query.is_cpu, x.mask is not None
        *batch, queries, keys = *self.shape[:-1], pitch(self.shape[-1], self.on_cpu)
        block, scores = _CPU_BLOCK if self.on_cpu else _DEVICE_BLOCK
        scores //= 1 if self.on_cpu else buffers * accumulator(x.query.dtype).itemsize
        # These need room too: a partial sum for each level of the backward pass's tree, and the
        # copies of slices that backends other than CUDA's make.
        copies = self.masked and self.device.type != "cuda"
        if not self.on_cpu and (copies or (buffers > 2 and queries > 16 * block)):
            scores //= 2
        self.block = min(block, ceil_pow2(queries), floor_pow2(scores // keys))
        self.scores, self.steps = max(scores, keys), [1] * len(batch)
        left = self.scores // (min(self.block, queries) * keys)
        for dim in reversed(range(len(batch))):
            # Samples with masks of their own would compute each other's keys, to save only calls.
            apart = self.on_cpu and left <= 8 and x.mask is not None and x.mask.stride(dim)
            self.steps[dim] = 1 if apart else min(batch[dim], left)
            left //= self.steps[dim]
        #: Whether it reads each query's extent from the mask, which waits for the device. For
        #: a lone query, as in decoding, it is quicker to allow for gaps.
        self.reads = self.masked and (self.on_cpu or queries > 1)
        if x.mask is not None:
            once = unrepeated(x.mask, len(batch))
            self.mask_layout = once.shape, once.stride()
            if self.reads:
                self.extents_of = masks.prepare_extents(once, options.causal, options.backend)
        #: The last extents, with their cut and tensors. Every layer of a model has the same.
        self.last: tuple[bytes | None, Any, Any] = (None, None, None)

    def one_block(self) -> int:
        """The number of scores, if they are one block whatever the keys. Otherwise 0."""
        scores = math.prod(self.shape[:-1]) * pitch(self.shape[-1], self.on_cpu)
        return scores if self.shape[-2] <= self.block and scores <= self.scores else 0

    def cut(self, mask: Any) -> tuple[Cut, dict[str, Tensor]]:
        """It reads only the address of the mask. The tensors are those that `pairs` reads."""
        on_device = self.extents_of(mask) if self.reads else None
        extents = None if on_device is None else on_device.cpu().numpy()
        spelled, (known, cut, tensors) = b"" if extents is None else extents.tobytes(), self.last
        if spelled != known:
            cut, tensors = self._cut(extents), None
        if tensors is None:
            tensors = self._tensors(cut, mask, on_device)
        # A device's tensors are never kept: a CUDA graph would hold only their addresses.
        self.last = spelled, cut, tensors if self.on_cpu else None
        return cut, tensors

    def _tensors(self, cut: Cut, mask: Any, extents: Tensor | None) -> dict[str, Tensor]:
        *_, queries, keys = self.shape
        if extents is not None:
            stops = extents[1].unsqueeze(-1)
        elif self.masked:
            return _with_gaps(mask.as_strided(*self.mask_layout), 0, self.options)
        elif self.options.causal:
            stops = masks.key_limits(1, queries, self.device)
            stops = stops.clamp_(max=keys) if queries > keys else stops
        else:
            return {}
        positions = torch.arange(pitch(keys, self.on_cpu), dtype=torch.int32, device=self.device)
        tensors = {"stops": stops, "positions": positions}
        if cut.bounds is not None:
            bounds = torch.from_numpy(cut.bounds).to(self.device, non_blocking=True)
            tensors.update(zip(SLICES, bounds, strict=False))
        return tensors

    def _cut(self, extents: np.ndarray | None) -> Cut:
        *batch, queries, keys = self.shape
        bounds = None if extents is None else np.zeros((2, *extents.shape[1:], 1), np.int64)
        # On a device, padding trims no block's keys, and gives all blocks slices or none. So
        # another batch meets the same tiles.
        padded, ahead = False, None
        if extents is not None and not self.on_cpu:
            starts, stops, counts = extents
            padded = bool(starts[counts > 0].any())
            if not _differ(starts, counts):
                is_causal = (stops <= np.arange(1 - queries, 1).clip(min=-keys) + keys).all()
                ahead = keys - queries if is_causal else keys
        trees: dict[str, Tree] = {}
        parts = []

        def tree(own: Place, first: int, size: int) -> Tree:
            if first >= queries:
                return None
            if size <= self.block << (not self.on_cpu):
                some = slice(first, min(first + size, queries))
                if extents is None or bounds is None:
                    block: Block | None = self._by_position(some)
                else:
                    at = (slice(None), *own, some)
                    block = self._by_extents(some, extents[at], bounds[at][..., 0], padded, ahead)
                if size <= self.block or not block or self._scores(block) <= self.scores:
                    return block
            left, right = (tree(own, at, size // 2) for at in (first, first + size // 2))
            return (left, right) if left and right else left or right

        for corner in itertools.product(*map(range, [0] * len(batch), batch, self.steps)):
            place = tuple([slice(at, at + n) for at, n in zip(corner, self.steps, strict=True)])
            own = () if extents is None else _within(place, extents.shape[1:])
            if repr(own) not in trees:
                trees[repr(own)] = tree(own, 0, ceil_pow2(queries))
            parts.append((place, trees[repr(own)]))
        blocks = [block for found in trees.values() for block in blocks_of(found)]
        sliced = any(block.slices in ("shared", "own") for block in blocks)
        scores, uneven = max(map(self._scores, blocks), default=0), any(x.uneven for x in blocks)
        return Cut(parts, scores, uneven, bounds if sliced else None)

    def _scores(self, block: Block) -> int:
        queries, keys = block.queries, pitch(block.keys.stop - block.keys.start, self.on_cpu)
        return math.prod(self.steps) * (queries.stop - queries.start) * keys

    def _by_position(self, queries: slice) -> Block:
        keys = self.shape[-1]
        if self.masked:
            return Block(queries, slice(0, keys), True, "shared")
        stop = min(queries.stop, keys) if self.options.causal else keys
        return Block(queries, slice(0, stop), self.options.causal and queries.start + 1 < stop)

    def _by_extents(
        self,
        queries: slice,
        extents: np.ndarray,
        bounds: np.ndarray,
        sliced: bool,
        ahead: int | None,
    ) -> Block | None:
        """It writes the queries' bounds. One with no keys has the start 2^31 - 1 and the stop 0.

        With `ahead`, the block takes all keys up to so many after its last query.
        """
        starts, stops, counts = extents
        first, last = starts.min(-1, keepdims=True), stops.max(-1, keepdims=True)
        start, stop, grain = int(first.min()), int(last.max()), 1 if self.on_cpu else _DEVICE_GRAIN
        if not stop:
            return None
        start, stop = (start, stop) if ahead is None else (0, queries.stop + ahead)
        start, stop = start - start % grain, min(ceil_div(stop, grain) * grain, self.shape[-1])
        if (counts < stops - starts).any():
            return Block(queries, slice(0, stop), True, "gaps")
        own = _differ(starts, counts)
        first, last = (starts, stops) if own else (first, last)
        sliced = sliced or (self.on_cpu and bool(((first != start) | (last != stop)).any()))
        bounds[0], bounds[1] = (first - start) * (last > 0), np.maximum(last - first, 1)
        uneven = not self.on_cpu or bool((stops < np.maximum(last, 1)).any())
        return Block(
            queries, slice(start, stop), uneven, "own" if own else "shared" if sliced else ""
        )


def _differ(starts: np.ndarray, counts: np.ndarray) -> bool:
    """Whether two queries of one sample have different first keys."""
    return bool(((starts != starts.min(-1, keepdims=True)) & (counts > 0)).any())


def _within(place: Place, shape: Any) -> Place:
    """A part's place in something that is broadcast along the batch dims where it has size 1."""
    return tuple([at if size > 1 else slice(None) for at, size in zip(place, shape, strict=False)])


def rows(x: Tensor, place: Place, some: slice) -> Tensor:
    """These rows of a part's matrices. It takes a fraction of the time of indexing."""
    shape, strides, offset = list(x.shape), x.stride(), x.storage_offset()
    for dim, at in [*enumerate(place), (-2, some)] if x.ndim > 2 else [(-2, some)]:
        if shape[dim] > 1:
            offset += at.start * strides[dim]
            shape[dim] = min(at.stop, shape[dim]) - at.start
    return x.as_strided(shape, strides, offset)


def _with_gaps(mask: Tensor, first: int, options: Options) -> dict[str, Tensor]:
    seen = masks.seen_keys(mask, first if options.causal else None, options.backend)
    return dict(zip(("seen", *SLICES), (seen, *masks.slices_of(seen)), strict=True))


def pairs(
    block: Block, place: Place, x: Operands, tensors: dict[str, Tensor], options: Options
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """What a block's softmax reads beside its dot products, by name; and its slices."""
    queries, keys, given = block.queries, block.keys, {}
    if x.mask is not None and x.mask.is_floating_point():
        given["mask"] = rows(x.mask, place, queries)[..., keys]
    for name, tensor in zip(x._fields[4:], x[4:], strict=True):
        if tensor is not None:
            given[name] = rows(tensor, place, queries)[..., keys]
    if x.mask is not None and block.slices == "gaps":
        mask = unrepeated(rows(x.mask, place, queries)[..., keys], len(place))
        given["seen"], *slices = _with_gaps(mask, queries.start, options).values()
        return given, slices
    if "seen" in tensors:
        given["seen"] = rows(tensors["seen"], place, queries)
    elif block.uneven:
        given["positions"] = tensors["positions"][keys]
        given["stops"] = rows(tensors["stops"], place, queries)
    some = queries if block.slices == "own" else slice(queries.start, queries.start + 1)
    return given, [rows(tensors[k], place, some) for k in SLICES if block.slices and k in tensors]

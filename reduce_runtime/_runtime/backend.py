"""What a backend implements."""

from __future__ import annotations

import abc
from collections.abc import Collection
from functools import cached_property
from typing import Literal

import torch

from reduce_runtime._compiler.program import Program
from reduce_runtime._runtime.chain import Chain, link_by_link
from reduce_runtime._runtime.defaults.blocks import Push, block_by_block
from reduce_runtime._runtime.defaults.groups import Groups, piece_by_piece
from reduce_runtime._runtime.defaults.masks import packed
from reduce_runtime._runtime.defaults.scans import Scan, level_by_level
from reduce_runtime._runtime.defaults.slices import gathering
from reduce_runtime._runtime.launch import Kernel, Launch, Recipe
from reduce_runtime._runtime.planner import Limits, Split, ceil_pow2
from reduce_runtime._signals import signals_deferred
from reduce_runtime.scalar._ir import LOAD_TYPES, Op, Type

API_VERSION = 1


class Backend(abc.ABC):
    """Runs launches on one type of device."""

    #: The plugin interface that it was written against, as a literal: 1.
    api_version: int
    name: str
    #: The `torch.device.type` of the tensors that it serves, or None for any.
    device_type: str | None
    #: Only "hardware" is ever chosen without being named.
    kind: Literal["hardware", "emulation", "reference"] = "hardware"
    #: Where two serve a device, the higher wins.
    priority: int = 0
    #: The dtypes, scalar types and scalar operations that it serves.
    dtypes: Collection[torch.dtype] = frozenset(LOAD_TYPES)
    types: Collection[Type] = frozenset(Type)
    ops: Collection[Op] = frozenset(Op)
    #: Whether a launch that reduces nothing may be given an output that is exactly an input.
    maps_in_place: bool = False
    #: Whether its kernels and scans may be given further arguments: values for all of the launch's
    #: `params`, encoded alike, to use in their place for that call. A chain's are those of each
    #: link in turn. Otherwise the core prepares a launch again for each new value.
    takes_params: bool = False
    #: Whether it may be given programs that have `offset_inputs`. Otherwise the core stores them.
    computes_offsets: bool = False
    #: One word that has grown, by the time a kernel returns, if any of its operations overflowed
    #: or underflowed. A backend for CPU tensors that has it is first given a call's plain form.
    range_errors: memoryview | None = None

    @abc.abstractmethod
    def prepare(self, launch: Launch) -> Kernel:
        """Tile and compile. The core caches the kernel, so per-call work belongs here."""

    def probe(self) -> str | None:
        """Why it cannot run on this machine, or None. Called once; import vendor packages here."""
        return None

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        """Why it cannot give the contract's bits for this program on this device, or None."""
        for dtype in program.inputs + program.outputs:
            if dtype not in self.dtypes:
                return f"it has no {dtype}"
        for op, type in program.operations_in_order:
            if type not in self.types:
                return f"it has no {type.dtype} arithmetic"
            if op not in self.ops:
                return f"it has no scalar operation {op.value!r}"
        return None

    def limits(self, device: torch.device) -> Limits:
        return Limits(width=1, tile_bytes=1)

    def split(self, launch: Launch) -> Split:
        """How `prepare` cuts the reduced range, for `rr.plan`."""
        return Split(ceil_pow2(launch.length), 1, 0)

    def describe(self, device: torch.device) -> dict[str, str]:
        """The device's name, and versions of its driver and libraries, for reports."""
        return {}

    def prepare_chain(self, chain: Chain) -> Kernel:
        """A kernel for several launches over the same rows, such as those of a softmax.

        Its tensors give only the addresses of the chain's slots, and may have any shape. This
        default needs only `prepare`; override it to read each row once.
        """
        return link_by_link(chain, self.prepare)

    def prepare_slices(self, chain: Chain) -> Kernel:
        """A kernel for a chain in which each row has its own start and length; see `Slices`.

        Tensors give only addresses. This default needs only `prepare`, and gathers the slices into
        scratch first. If that would take more than the inputs do, it waits to learn their lengths.
        """
        return gathering(chain, self.prepare)

    def recipe(self, chain: Chain) -> Recipe | None:
        """`prepare_chain` or `prepare_slices` but for its last step, which is redone for each size.

        The core also calls this on stand-ins for the chain's integers, and replays what was done to
        them. So it depends on nothing else that changes but torch's thread count, and the recipe's
        arguments hold those integers only in tuples, lists and dataclasses. It needs
        `takes_params`. With None, as by default, each new size is prepared in full.
        """
        return None

    def prepare_scan(self, launch: Launch, reverse: bool) -> Scan:
        """A function that finishes the tree of every prefix along the launch's one dim.

        The outputs have the launch's whole shape, and a stride along that dim. The range is the
        whole dim. With `reverse` the prefixes grow from its end; lift's index is not reversed.

        `position` elements come before these, and count in indices and counts. The stack is as
        `prepare_push` leaves it, with the states of `aligned_blocks(0, position)`, and is only
        read. With `reverse` the position is 0. Tensors give only addresses, as for a chain.
        This default needs only `prepare`, and takes a launch for each level of the tree.
        """
        return level_by_level(launch, reverse, self.prepare)

    def prepare_groups(self, groups: Groups) -> Kernel:
        """A kernel that reduces the elements under a mask, or those of each group.

        Tensors give only addresses, as for a chain. This default packs a mask's elements into
        scratch. It sorts integer keys, and hands the groups to `prepare_slices`.
        """
        if groups.key_dtype == torch.bool:
            return packed(groups, self.prepare)
        return piece_by_piece(groups, self.prepare, self.prepare_slices)

    def prepare_push(self, launch: Launch) -> Push:
        """Streaming: a function that pushes the whole of the inputs onto a binary counter.

        The launch's program emits states, and its outputs are one row of the stack: one
        contiguous tensor per field, of shape (rows, *kept). The first rows hold the states of
        `aligned_blocks(origin, position)`, and afterwards those of `aligned_blocks(origin,
        position + length)`. There are at least `2 * n.bit_length()` rows, n being the elements
        from `origin` on. This default needs only `prepare`; override it for speed.

        `length` is at most the launch's, so that chunks of many lengths share one function. If it
        is less, the inputs are shorter along the first reduced dim, which is in `plan.reduced[0]`.
        """
        return block_by_block(launch, self.prepare)

    @cached_property
    def reason(self) -> str | None:
        """Why it is not available, or None."""
        try:
            with signals_deferred():  # a probe imports modules
                return self.probe()
        except Exception as error:  # one broken driver must not take the other backends with it
            return f"its probe failed: {type(error).__name__}: {error}"

    @property
    def available(self) -> bool:
        return self.reason is None

    def __repr__(self) -> str:
        return f"<backend {self.name}: {self.reason or 'available'}>"

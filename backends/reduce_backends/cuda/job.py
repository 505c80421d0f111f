"""What one kernel has to do, before it is tiled: a launch, a scan or a whole chain."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from reduce_kernels.triton.lowering import lower
from reduce_kernels.triton.variant import Kind, LoweredLink
from reduce_runtime.plugin import Axis, Chain, Contraction, Launch, Plan, Program, Slices, Type

#: Axes that a kernel flattens into one index.
Walk = tuple[Axis, ...]


def extent(walk: Sequence[Axis]) -> int:
    return walk[0].size if len(walk) == 1 else math.prod([axis.size for axis in walk])


def common_pow2(most: int, *numbers: int) -> int:
    """The largest power of two up to `most` that divides them. Unlike gcd, it can be replayed."""
    for number in numbers:
        most |= number
    return operator.index(most & -most)


class Traits:
    """All that tiling needs to know of a kernel's programs. No size changes it."""

    def __init__(self, *links: tuple[Program, tuple[int, ...], Kind]) -> None:
        self.links = tuple(LoweredLink(lower(p), reads, kind) for p, reads, kind in links)
        kinds = [kind for _, _, kind in links]
        combining = [program for program, _, kind in links if kind not in ("row", "map")]
        self.scans = kinds[0] in ("scan", "nodes")
        #: Whether the elements are needed again once they have been combined.
        self.holds_rows = self.scans or kinds.count("reduce") + kinds.count("map") > 1
        #: Every combine is one commutative operation for each field.
        self.simple = all(program.simple for program in combining)
        self.any_order = not self.scans and all(lower(program).any_order for program in combining)
        #: The registers that hold the largest state.
        words = [sum(1 + (f in (Type.I64, Type.F64)) for f in p.state) for p in combining]
        self.words = max(words, default=1)
        #: The scalar operations in the largest combine, for an element and for a row.
        self.per_combine = max([1, *(len(program.combine.nodes) for program in combining)])
        self.per_element = self.per_row = 1
        for program, _, kind in links:
            lift, finish = len(program.lift.nodes), len(program.finish.nodes)
            combine = len(program.combine.nodes)
            if kind == "reduce":
                self.per_element += lift + combine
                self.per_row += finish
            elif kind == "row":
                self.per_row += lift + finish
            else:  # a scan combines once for each level
                self.per_element += lift + finish + 8 * combine * self.scans


_traits = functools.lru_cache(maxsize=1024)(Traits)


@dataclass
class Job:
    """The operands are the inputs and then the outputs, as in an axis's strides."""

    #: Each link's program and run-time values.
    launches: tuple[Launch, ...]
    traits: Traits
    #: The value that goes to each output.
    stores: tuple[int, ...]
    itemsizes: tuple[int, ...]
    #: Whether each operand starts at a multiple of 16 bytes.
    aligned: tuple[bool, ...]
    #: The inputs that are not loaded, as in `Program.offset_inputs`.
    computed: tuple[int, ...]
    kept: Walk
    reduced: Walk
    start: int
    length: int
    contraction: Contraction | None = None
    reverse: bool = False
    #: How far apart two blocks' states lie in scratch.
    block_stride: int = 0
    #: So many of the last inputs are those of `Slices`. `length` is then that of the longest.
    slices: int = 0

    def __post_init__(self) -> None:
        self.rows = extent(self.kept)
        self.bounds = range(self.inputs - self.slices, self.inputs)
        axes = self.kept + self.reduced
        stored = set(range(len(self.itemsizes))) - {*self.computed, *self.bounds}
        sizes = {k: extent([axis for axis in axes if axis.strides[k]]) for k in sorted(stored)}
        most = max(sizes.values())
        #: The operands that cover the most memory. The others are broadcast, and stay in cache.
        self.streams = [k for k, size in sizes.items() if size == most]

    @classmethod
    def for_launch(cls, launch: Launch, aligned: tuple[bool, ...], kind: Kind = "reduce") -> Job:
        program, plan, inputs = launch.program, launch.plan, len(launch.program.inputs)
        return cls(
            launches=(launch,),
            traits=_traits((program, tuple(range(inputs)), kind)),
            stores=tuple(range(inputs, len(aligned))),
            itemsizes=tuple([dtype.itemsize for dtype in program.inputs + program.outputs]),
            aligned=aligned,
            computed=program.offset_inputs,
            kept=plan.kept,
            reduced=plan.reduced,
            start=launch.start,
            length=launch.length,
            contraction=plan.contraction if kind == "reduce" else None,
        )

    def walks(self, groups: Sequence[Sequence[int]]) -> tuple[Walk, ...]:
        """The kept axes in these groups, and then the reduced ones."""
        if len(groups) == 1:
            return self.kept, self.reduced
        return *(tuple(self.kept[k] for k in group) for group in groups), self.reduced

    @property
    def inputs(self) -> int:
        return len(self.itemsizes) - len(self.stores)

    @property
    def device(self) -> torch.device:
        return self.launches[0].device

    @property
    def is_brief(self) -> bool:
        """A short map or total of one line, such as of a number for each token.

        Only its launch takes time. A batch of one row is not so: it shares the kernel of several.
        """
        flat = len(self.kept) == 1 if self.length == 1 else self.rows == 1
        return flat and self.rows * self.length <= 2**16 and self.launches[0].dims[:1] in ((), (0,))

    def moves_slices(self, axis: Axis) -> bool:
        return any(axis.strides[k] for k in self.bounds)

    def emitting(self, blocks: int, blocks_first: bool) -> Job:
        """The job that writes each block's state where `Launch.merging` expects it."""
        (launch,), inputs = self.launches, self.inputs
        program = launch.program.emitting
        sizes = tuple(dtype.itemsize for dtype in program.outputs)
        step, block_stride = (1, self.rows) if blocks_first else (blocks, 1)
        strides = [step * extent(self.kept[axis + 1 :]) for axis in range(len(self.kept))]

        def axes(axes: Sequence[Axis], strides: Sequence[int]) -> Walk:
            pairs = zip(axes, strides, strict=True)
            return tuple(Axis(a.size, a.strides[:inputs] + (n,) * len(sizes)) for a, n in pairs)

        return replace(
            self,
            launches=(replace(launch, program=program),),
            traits=_traits((program, self.traits.links[0].reads, "reduce")),
            stores=tuple(range(inputs, inputs + len(sizes))),
            itemsizes=self.itemsizes[:inputs] + sizes,
            aligned=self.aligned[:inputs] + tuple(not block_stride * n % 16 for n in sizes),
            kept=axes(self.kept, strides),
            reduced=axes(self.reduced, [0] * len(self.reduced)),
            block_stride=block_stride,
        )


@functools.lru_cache(maxsize=1024)
def _in_order(program: Program) -> Program:
    """A plan for this keeps the order of the reduced axes."""
    return replace(program, order_free=False)


def _views(launch: Launch, slots: Sequence[int]) -> list[tuple[int, int, tuple[int, ...], bool]]:
    """What tells a link's views of a slot apart: (slot, itemsize, strides, computed)."""
    program, shape = launch.program, launch.shape
    dtypes, strides = program.inputs + program.outputs, launch.input_strides + launch.output_strides
    strides = tuple(tuple([n * (m > 1) for n, m in zip(s, shape, strict=True)]) for s in strides)
    return [
        (slot, dtypes[k].itemsize, strides[k], k in program.offset_inputs)
        for k, slot in enumerate(slots)
    ]


def fuse(chain: Chain, aligned: Sequence[bool]) -> tuple[Job, tuple[int, ...]] | None:
    """A chain as one kernel's job, and the slot of each operand.

    None if some link needs another element's value than its own or its row's.
    """
    length = math.prod(chain.shape[dim] for dim in chain.dims)
    views = [_views(launch, reads + writes) for launch, reads, writes in chain.links]
    if chain.slices and not 1 < chain.slices.longest < 2**30:  # a position in a slice has 32 bits
        return None
    # These are lists because a set would tie a replay to the strides' very values.
    loaded = [view for link in views for view in link if view[0] < chain.inputs]
    loaded = [view for k, view in enumerate(loaded) if loaded.index(view) == k]
    data, by_slice = len(loaded), chain.slices.strides if chain.slices else ()
    loaded += [(k, 8, s, False) for k, s in zip(chain.bounds, by_slice, strict=True)]
    values, links = list(loaded), []
    for (launch, reads, _), operands in zip(chain.links, views, strict=True):
        wanted = operands[: len(reads)]
        whole = launch.length == math.prod(launch.shape[dim] for dim in launch.dims)
        counts_states = launch.program.consumes and not by_slice
        if counts_states or not whole or not all(view in values for view in wanted):
            return None
        per_row = length == 1 or launch.shape != chain.shape
        kind: Kind = "reduce" if launch.length > 1 else "row" if per_row else "map"
        links.append((launch.program, tuple(map(values.index, wanted)), kind))
        values += operands[len(reads) :]
    if len({view[0] for view in values[len(loaded) :]}) < len(values) - len(loaded):
        return None  # a slot is written twice
    stores = [k for k, view in enumerate(values) if 0 <= view[0] - chain.inputs < chain.outputs]
    slots, itemsizes, strides, computed = zip(*loaded, *(values[k] for k in stores), strict=True)

    first, layout = chain.links[0].launch, (strides[:data], strides[data:])
    program, shape, dims = _in_order(first.program), chain.shape, chain.dims
    plan = Launch(program, first.device, shape, dims, *layout, 0, length, length).plan
    job = Job(
        launches=tuple(link.launch for link in chain.links),
        traits=_traits(*links),
        stores=tuple(stores),
        itemsizes=itemsizes,
        aligned=tuple([aligned[k] for k in slots]),
        computed=tuple(k for k in range(len(loaded)) if computed[k]),
        kept=plan.kept,
        reduced=plan.reduced,
        start=0,
        length=length,
        contraction=plan.contraction,
    )
    return (_sliced(job, chain.slices) if chain.slices else job), slots


def _sliced(job: Job, slices: Slices) -> Job:
    """A tile lies within one slice, so a contraction can use only the other kept axes."""
    job = replace(job, length=slices.longest, slices=len(slices.strides))
    shared = tuple(axis for axis in job.kept if not job.moves_slices(axis))
    single = () if shared else (Axis(1, (0,) * len(job.itemsizes)),)
    contraction = Plan(shared, job.reduced, "", 1, 1, job.bounds.start).contraction
    # With these strides a launch's plan has the job's axes, by which its states are laid out.
    launches = tuple(
        replace(x, stop=min(x.stop, job.length), output_strides=x.output_strides + slices.strides)
        for x in job.launches
    )
    return replace(job, launches=launches, kept=job.kept + single, contraction=contraction)

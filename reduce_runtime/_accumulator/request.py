"""What a stream reduces: the caller's arguments, and those bound to its chunks' shape and dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from reduce_runtime._cache import memoized
from reduce_runtime._compiler.derived import state_mapping
from reduce_runtime._compiler.program import Program
from reduce_runtime._compiler.specialize import Source, specialize, widening
from reduce_runtime._ops.core.arguments import (
    check_bool,
    check_dtype,
    list_dims,
    resolve_aliases,
)
from reduce_runtime._ops.core.reduction_interface import check_call, take_params
from reduce_runtime._ops.core.reduction_op import REDUCTIONS, Reduce
from reduce_runtime._ops.reductions.custom import record_of
from reduce_runtime._reduction import Ranged, Reduction
from reduce_runtime._runtime import execute
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.defaults.blocks import Tree
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime.scalar._trace import inline


class Request(NamedTuple):
    """A reduction and its arguments."""

    reduction: str | Reduction
    record: Reduce
    dims: tuple[int, ...] | None
    keepdim: bool
    dtype: torch.dtype | None
    options: tuple[tuple[str, float], ...]
    #: For messages. In a cache's key it also tells a parameter of -0.0 from one of 0.0.
    text: str

    def call(self, shape: tuple[int, ...], dtype: torch.dtype, masked: bool = False) -> Call:
        """The one-shot call on a tensor of this shape and dtype, or its error."""
        params = tuple(value for _, value in self.options)
        call = Call(self.record, self.dims, self.keepdim, self.dtype, params, None, masked)  # type: ignore[arg-type]
        return check_call(self.record, call, shape, dtype)


def parse(reduction: Any, dims: Any, keepdim: Any, dtype: Any, options: dict[str, Any]) -> Request:
    """Check all that can be checked before the first chunk."""
    record, options = record_of(reduction), dict(options)
    name = record.name
    if dtype is not None and record.key and not record.interface.takes_dtype:
        takers = [other for other in REDUCTIONS if REDUCTIONS[other].interface.takes_dtype]
        raise TypeError(f"{name}() takes no dtype; only {', '.join(takers)} do")
    has_correction = "correction" in record.interface.defaults
    if has_correction and "unbiased" in options and "correction" not in options:
        options["correction"] = bool(options.pop("unbiased"))
    # Checkpoints hold a parameter as a float, unless that would round it.
    numbers = [float(x) if float(x) == x else x for x in take_params(record, options)]
    values = tuple(zip(record.params, numbers, strict=True))
    if dims == 0 and options.keys() & {"dim", "axis"}:
        dims = None
    dims, keepdim = resolve_aliases(name, dims, keepdim, options)
    listed = None if dims is None else list_dims(name, dims)
    check_bool(name, "keepdim", keepdim)
    dtype = check_dtype(name, dtype)
    shown = "".join(f", {k}={v}" for k, v in (*values, ("dtype", dtype)) if v is not None)
    return Request(
        reduction, record, listed, keepdim, dtype, values, f"{name}(dims={listed}{shown})"
    )


@dataclass(frozen=True, eq=False)
class Spec:
    """A request bound to chunks of fixed dtypes, whose shapes differ only along `axis`."""

    request: Request
    call: Call
    #: One for each input.
    dtypes: tuple[torch.dtype, ...]
    #: The shape of a chunk of length 0.
    shape: tuple[int, ...]
    program: Program
    #: Has the states of `program`, but may give another result when nothing is selected.
    masked_program: Program
    results: tuple[torch.dtype, ...]

    def __str__(self) -> str:
        sizes = ("*" if dim == self.axis else str(size) for dim, size in enumerate(self.shape))
        return f"{self.request.text} of {', '.join(map(str, self.dtypes))} ({', '.join(sizes)})"

    @property
    def dtype_names(self) -> str:
        return " ".join(str(dtype).removeprefix("torch.") for dtype in self.dtypes)

    @property
    def axis(self) -> int:
        return self.call.dims[0]

    def chunk_shape(self, length: int) -> tuple[int, ...]:
        return _resized(self.shape, self.axis, length)

    @cached_property
    def per_position(self) -> int:
        """How many elements of each output one position along `axis` holds."""
        return math.prod(self.shape[dim] for dim in self.call.dims[1:])

    @cached_property
    def kept(self) -> tuple[int, ...]:
        return self.call.but(keepdim=False).result_shape(self.shape)

    @cached_property
    def outputs(self) -> int:
        return math.prod(self.kept)

    @cached_property
    def params(self) -> tuple[int, ...]:
        return execute.encode_params(self.program, self.call.params)

    def tree(self, backend: str | None, masked: bool = False) -> Tree:
        program = self.masked_program if masked else self.program
        return Tree(program, self.params, lambda launch: execute.prepare(launch, backend))

    def state_device(self, device: torch.device, backend: str | None) -> torch.device:
        """Where the states of data on `device` are computed and kept."""
        _, on_cpu = execute.select(backend, device, self.program.emitting)
        return torch.device("cpu") if on_cpu else device

    def wrap(
        self, results: Tensors, shape: Sequence[int], device: torch.device, arrays: bool
    ) -> Any:
        """Flat results as the public function returns them."""
        shaped: list[Any] = [result.view(shape).to(device) for result in results]
        return self.request.record.interface.wrap(tuple(x.numpy() if arrays else x for x in shaped))

    def program_for(self, inputs: Sequence[torch.Tensor]) -> Program:
        """The program for these inputs, which may be lazily conjugated or negated."""
        return self.call.operation.specialized(self.call, inputs).program

    @cached_property
    def plain(self) -> Spec | None:
        """The spec of the plain definition, if this one has more states to stay in range."""
        ranged = self.call.operation.reduction
        if not (isinstance(ranged, Ranged) and ranged.needed(self.call.dtype or self.dtypes[0])):
            return None
        call = self.call.but(operation=self.call.operation.plain_form)
        program = specialize(ranged.plain_form, _sources(call, self.dtypes)).program
        return replace(self, call=call, program=program, masked_program=program)

    def widened(self, state: Tensors, backend: str) -> tuple[torch.Tensor, ...]:
        """A state of `self.plain`, converted to a state of this spec."""
        tree = self.tree(backend)
        wide = tree.new_state(self.outputs, state[0].device)
        tree.map(self._widening, state, wide)
        return wide

    @cached_property
    def _widening(self) -> Program:
        widen = widening(self.call.operation.reduction, _sources(self.call, self.dtypes))
        fields = widen.params[: len(widen.params) - len(self.params)]
        return state_mapping(self.program, [f.dtype for f in fields], partial(inline, widen))

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal, in every process of one release, for specs whose states can be merged."""
        code = (self.program.digest, self.program.identity, self.params, self.results)
        return (*code, self.dtypes, self.shape, self.call.dims)


def bind(request: Request, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Spec:
    """The spec of a stream that has a chunk of this shape, with inputs of these dtypes."""
    axis = _axis(request, len(shape), dtypes[0])
    return _bind(request, _resized(shape, axis, 0), dtypes, axis)


@memoized
def _axis(request: Request, rank: int, dtype: torch.dtype) -> int:
    dims = request.call((1,) * rank, dtype).dims
    if not dims:
        raise RuntimeError(
            f"{request.text} has no dim to stream along in a {rank}-d chunk; reduce at least one "
            "dim, and pass a single value as value[None]"
        )
    return dims[0]


@memoized
def _bind(
    request: Request, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], axis: int
) -> Spec:
    name, record = request.record.name, request.record
    if record.key and len(dtypes) != (inputs := record.interface.inputs):
        raise TypeError(f"{name}() takes {inputs} input(s), but the chunk has {len(dtypes)}")
    if record.key and request.dtype is None and len(set(dtypes)) > 1:
        raise RuntimeError(f"{name}(): the inputs are {dtypes}; they must have one dtype")
    call = request.call(_resized(shape, axis, 1), dtypes[0])
    sources = _sources(call, dtypes)
    typed = specialize(call.operation.reduction, sources)
    masked = specialize(call.operation.masked or call.operation.reduction, sources)
    return Spec(request, call, dtypes, shape, typed.program, masked.program, typed.results)


def _sources(call: Call, dtypes: Sequence[torch.dtype]) -> tuple[Source, ...]:
    return tuple(Source(dtype, taken_as=call.dtype) for dtype in dtypes)


def dtypes_named(names: str) -> tuple[Any, ...]:
    """The inverse of `Spec.dtype_names`, with None for an unknown name."""
    return tuple(getattr(torch, name, None) for name in names.split(" "))


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def difference(mine: Spec, theirs: Spec) -> str:
    """For an error message: how two specs with unequal keys differ."""
    if str(mine) == str(theirs):
        return f"both are {mine}, but their definitions differ"
    return f"expected {mine}, got {theirs}"

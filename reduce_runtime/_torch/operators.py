"""The operator behind every public function, with its real, fake and batched kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch

from reduce_runtime import _execute
from reduce_runtime._call import Call
from reduce_runtime._registry import chosen
from reduce_runtime._specialize import Source, specialize
from reduce_runtime._torch import keys
from reduce_runtime._torch.frames import untraced

#: The schema of `Options`. Exported programs store it, so it may only gain defaulted arguments.
OPTIONS = "str key, int[] dims, bool keepdim, ScalarType? dtype, float[] params, str? backend"

LIBRARY = torch.library.Library("reduce_runtime", "DEF")
LIBRARY.define(
    f"reduce(Tensor[] inputs, Tensor? mask, {OPTIONS}) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
REDUCE = torch.ops.reduce_runtime.reduce.default
_BATCHED = torch._C.DispatchKeySet(torch.DispatchKey.FuncTorchBatched)


class Options(NamedTuple):
    """A `Call` in the types that a graph can hold. The inputs and the mask broadcast."""

    key: str
    dims: Sequence[int]
    keepdim: bool
    dtype: torch.dtype | None
    params: Sequence[float]
    #: None leaves the choice to whatever `use_backend` is in force when the kernel runs.
    backend: str | None

    def call(self, inputs: Sequence[Tensor], mask: Tensor | None) -> Call:
        return Call(
            keys.reduction_of(self.key, self.dtype, inputs),
            tuple(self.dims),
            self.keepdim,
            self.dtype,
            tuple(self.params),
            self.backend or chosen.get(),
            masked=mask is not None,
        )


def broadcast(inputs: Sequence[Tensor], mask: Tensor | None) -> Sequence[Tensor]:
    """The inputs and then the mask, with one shape."""
    tensors = inputs if mask is None else [*inputs, mask]
    return tensors if len(tensors) == 1 else torch.broadcast_tensors(*tensors)


def _check(call: Call, tensors: Sequence[Tensor]) -> None:
    """A graph may be run on other tensors than it was traced with, and kernels trust a call."""
    name, first = call.reduction.name, tensors[0]
    if list(call.dims) != [dim for dim in range(first.ndim) if dim in call.dims]:
        raise IndexError(f"{name}(): dims {call.dims} are not ascending dims of {first.shape}")
    if len(call.params) != len(call.reduction.params):
        raise TypeError(f"{name}(): takes parameters {call.reduction.params}, got {call.params}")
    for tensor in tensors:
        if tensor.device != first.device:
            raise RuntimeError(f"{name}(): inputs are on {first.device} and {tensor.device}")
        if torch._C._dispatch_keys(tensor).has(torch.DispatchKey.Python):
            raise NotImplementedError(
                f"{name}(): a {type(tensor).__name__} did not unwrap itself for the operator "
                "reduce_runtime::reduce; pass the plain tensor that it stands for"
            )


@untraced
def _real(inputs: list[Tensor], mask: Tensor | None, *options: Any) -> list[Tensor]:
    with torch._C.DisableTorchFunction():
        call, tensors = Options(*options).call(inputs, mask), broadcast(inputs, mask)
        _check(call, tensors)
        return list(_execute.execute(call, tensors))


def _fake(inputs: list[Tensor], mask: Tensor | None, *options: Any) -> list[Tensor]:
    call, first = Options(*options).call(inputs, mask), broadcast(inputs, mask)[0]
    typed = specialize(call.reduction, tuple(Source(x.dtype, taken_as=call.dtype) for x in inputs))
    return [first.new_empty(call.result_shape(first.shape), dtype=d) for d in typed.results]


@untraced
def _batched(inputs: list[Tensor], mask: Tensor | None, *arguments: Any) -> list[Tensor]:
    """The batch is one more kept dim, which no result's bits depend on.

    With torch.library.register_vmap, a Hessian would trip an assertion in torch 2.5.
    """
    level, options = _functorch.current_level(), Options(*arguments)
    pairs = [_functorch._unwrap_batched(x, level) for x in (*inputs, mask) if x is not None]
    with torch._C._ExcludeDispatchKeyGuard(_BATCHED):
        if all(dim is None for _, dim in pairs):
            return REDUCE(inputs, mask, *options)
        tensors = [x.unsqueeze(0) if dim is None else x.movedim(dim, 0) for x, dim in pairs]
        rank = max(x.ndim for x in tensors)
        tensors = [x[(slice(None), *[None] * (rank - x.ndim))] for x in tensors]
        options = options._replace(dims=[dim + 1 for dim in options.dims])
        results = REDUCE(tensors[: len(inputs)], None if mask is None else tensors[-1], *options)
    return [_functorch._add_batch_dim(result, 0, level) for result in results]


LIBRARY.impl("reduce", _real, "CompositeExplicitAutograd")
torch.library.register_fake(REDUCE, _fake, lib=LIBRARY)
LIBRARY.impl("reduce", _batched, "FuncTorchBatched")

"""An operation: a function of tensors, and what the corpus must know to make cases of it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance.cases.values import values_like
from reduce_runtime._catalogue import FLOAT32, FLOATS, MAIN, OURS, TORCH, tensors

Dims = tuple[int, ...]
#: `function(library, dims, *inputs)`, where the library is the catalogue's OURS or TORCH.
Function = Callable[..., Any]


class Unsupported(Exception):
    """The backend or the machine cannot do this, which is neither a pass nor a failure."""


def overriding(ops: str) -> rr.Override:
    if not hasattr(torch.library, "get_kernel"):
        raise Unsupported(f"override() needs torch 2.9, and this is {torch.__version__}")
    return rr.override(ops=ops, strict=True)


@dataclass(frozen=True)
class Operation:
    #: Its row in the report, then a dot and the variant if it is one: "vector_norm.inf".
    name: str
    function: Function
    #: For a composed operation, its axes in the corpus, between spaces. The first are the usual.
    samples: str = ""
    dtypes: tuple[torch.dtype, ...] = FLOAT32
    #: The dtypes of its variant "grad", which gives the gradients of all floating inputs.
    gradients: tuple[torch.dtype, ...] = ()
    #: For a composed operation, its recipes of values in the corpus. The first is the usual.
    values: tuple[str, ...] = ("moderate",)
    #: The dtype of each input after the first; None stands for the case's own. By default there is
    #: a None for each further input of the signature.
    further_inputs: tuple[torch.dtype | None, ...] = ()
    #: Where inputs broadcast: a letter for each axis, then the letters that each input has, as in
    #: "MKN,MK,KN". With no letters, as in ",all,reduced", any axes will do.
    signature: str = ""
    #: Whether the results have the "kept" axes, start with the first one ("batched"), or neither.
    outputs: Literal["kept", "batched", "any"] = "kept"
    #: Whether the function takes `out=`. Otherwise its results are copied there.
    takes_out: bool = True
    #: Whether the function also works with TORCH, and should then give about the same.
    native: bool = True
    #: Whether it is plain torch under the override, which one thread at a time may enter.
    overrides: bool = False
    #: What messages call each output.
    labels: tuple[str, ...] = ()
    #: An operation that runs the same program with other parameters.
    sibling: str | None = None

    def variants(self) -> Iterator[Operation]:
        further = self.further_inputs or (None,) * (self.signature.count(",") - 1)
        forward = replace(self, further_inputs=further)
        if self.dtypes:
            yield forward
        if self.gradients:
            yield replace(
                forward,
                name=f"{self.name}{'-' if '.' in self.name else '.'}grad",
                function=self._differentiate,
                dtypes=self.gradients,
                outputs="any",
                takes_out=False,
                labels=(),
                sibling=None,
            )

    def _differentiate(self, library: Any, dims: Dims, *inputs: Tensor) -> Sequence[Tensor]:
        inputs = tuple(x.detach().requires_grad_(x.is_floating_point()) for x in inputs)
        results = [y for y in tensors(self.function(library, dims, *inputs)) if y.requires_grad]
        upstream = [values_like(y.shape, y, 7 + k) for k, y in enumerate(results)]
        return torch.autograd.grad(results, [x for x in inputs if x.requires_grad], upstream)

    def missing_axes(self, input: int, rank: int, dims: Dims) -> Dims:
        """The axes that an input does not have. A case gives it size 1 along them."""
        letters, *inputs = self.signature.split(",")
        present = inputs[input] if inputs else "all"
        if present in ("all", "reduced"):
            return tuple(dim for dim in range(rank) if present == "reduced" and dim not in dims)
        return tuple(dim for dim, letter in enumerate(letters) if letter not in present)

    def apply(self, library: Any, inputs: Sequence[Tensor], dims: Dims, **out: Any) -> list[Tensor]:
        squeezed = (x.squeeze(self.missing_axes(k, x.dim(), dims)) for k, x in enumerate(inputs))
        return [y.detach() for y in tensors(self.function(library, dims, *squeezed, **out))]

    def call(self, inputs: Sequence[Tensor], dims: Dims, out: Any, backend: str) -> list[Tensor]:
        """`out` is a tensor, a tuple of them, or None."""
        override = overriding("all") if self.overrides else contextlib.nullcontext()
        # On a device, autograd would run the backward pass on a thread that has chosen no backend.
        with rr.use_backend(backend), torch.autograd.set_multithreading_enabled(False), override:
            if self.takes_out:
                return self.apply(OURS, inputs, dims, out=out)
            results = self.apply(TORCH if self.overrides else OURS, inputs, dims)
        return results if out is None else list(map(Tensor.copy_, tensors(out), results))

    def expected(self, inputs: Sequence[Tensor], dims: Dims) -> tuple[Tensor, ...]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as that a variance has no degrees of freedom
            return tuple(self.call(inputs, dims, None, "reference"))


composed = partial(Operation, dtypes=FLOATS, gradients=MAIN, outputs="batched", takes_out=False)
composed_float32 = partial(composed, dtypes=FLOAT32, gradients=FLOAT32)


def along_dims(operation: str | rr.Reduction, masked: bool = False, **options: Any) -> Function:
    """A name in the catalogue or a custom reduction. If `masked`, the last input is `where`."""

    def function(library: Any, dims: Dims, *inputs: Tensor, **keywords: Any) -> Any:
        keywords |= options
        if masked:
            inputs, keywords["where"] = inputs[:-1], inputs[-1]
        if isinstance(operation, rr.Reduction):
            return rr.reduce(operation, inputs, dims, **keywords)
        dim = dims[0] if len(dims) == 1 else dims
        return getattr(library, operation)(*inputs, dim=dim, **keywords)

    return function

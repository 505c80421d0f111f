"""An operation, and one checked call of it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reduce_runtime._runtime.launch import Kernel, Tensors


@dataclass(frozen=True)
class Call:
    """All but the tensors, in values that a torch graph can hold."""

    operation: Any
    #: Ascending and not negative. Empty means that nothing is reduced.
    dims: tuple[int, ...]
    keepdim: bool = False
    #: Inputs are converted to this as they are loaded.
    dtype: torch.dtype | None = None
    params: tuple[float, ...] = ()
    backend: str | None = None
    #: The last input is a bool mask, and only what it selects is reduced.
    masked: bool = False

    def but(self, **changes: Any) -> Call:
        """`dataclasses.replace`, which dynamo cannot trace in older versions of torch."""
        fields = {name: getattr(self, name) for name in _FIELDS}
        return Call(**{**fields, **changes})

    def result_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if self.keepdim:
            return tuple([1 if dim in self.dims else size for dim, size in enumerate(shape)])
        return tuple([size for dim, size in enumerate(shape) if dim not in self.dims])


_FIELDS = tuple(Call.__annotations__)


class Outline(NamedTuple):
    """What is remembered of a tensor whose values are not needed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def blank(self) -> Tensor:
        """A tensor of this outline that takes no memory, and whose values mean nothing."""
        strides = [0] * len(self.shape)
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)


class Saved(NamedTuple):
    """A call as its derivative sees it. Numbers count its inputs and then its results."""

    call: Call
    inputs: int
    outlines: Sequence[Outline]
    kept: dict[int, Tensor]

    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs and the results. Those that were not kept are blank."""
        found = [self.kept[k] if k in self.kept else o.blank() for k, o in enumerate(self.outlines)]
        return found[: self.inputs], found[self.inputs :]


class Plain(NamedTuple):
    """An operation that has another's bits unless one of its steps overflows or underflows."""

    operation: Operation
    #: See `Ranged.least_trusted`.
    least_trusted: Callable[..., float] | None = None


class Operation(abc.ABC):
    """One thing that can be computed. The cache, autograd and torch's tracers need only this."""

    #: What messages call it.
    name: str
    #: What graphs call it. Exported programs store this, so it never changes.
    key: str
    #: The names of its numbers.
    params: tuple[str, ...] = ()
    #: Its kernels may be given other values of `params` after their tensors, and nothing but its
    #: check depends on those. Otherwise it is prepared again for each value.
    takes_params: bool = False
    #: What its check finds holds for all inputs of one `signature`, and all numbers. So it is left
    #: to `allocate` and `outlines` to refuse sizes that do not fit.
    checks_once: bool = False

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        """The call in its normal form, or the error that its arguments deserve.

        `call` holds the arguments as the user gave them. The inputs are dense and on one device.
        """
        return call

    @abc.abstractmethod
    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        """Empty results. The inputs may be fake tensors, with symbolic sizes."""

    def outlines(self, call: Call, inputs: Tensors) -> list[Outline]:
        """Those of the results. One that can work `in_place` tells them without taking memory."""
        return [Outline(y.shape, y.dtype, y.device) for y in self.allocate(call, inputs)]

    @abc.abstractmethod
    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        """A kernel for tensors of these shapes, strides, dtypes and lazy flags. It keeps none."""

    def for_any_size(self, call: Call, inputs: Tensors) -> Any:
        """What has its `allocate` and `prepare` for inputs of this signature, perhaps quicker."""
        return self

    def plain(self, call: Call, inputs: Tensors) -> Plain | None:
        """A quicker way that leaves out what only keeps it in range, if it has any such thing."""
        return None

    def in_place(self, call: Call, inputs: Tensors) -> bool:
        """Whether its kernel may write a result exactly over an input."""
        return False

    def key_for(self, taken_as: torch.dtype | None, *dtypes: torch.dtype) -> str:
        """The key, if it depends on the inputs' dtypes."""
        return self.key

    def batched(self, call: Call, inputs: Tensors) -> tuple[Call, Tensors]:
        """The call for inputs whose first dim is a batch, or of size 1 if they have none."""
        rank = max(x.ndim for x in inputs)
        aligned = [x[(slice(None), *[None] * (rank - x.ndim))] for x in inputs]
        return call.but(dims=tuple([dim + 1 for dim in call.dims])), aligned

    def saves(self, call: Call, inputs: Tensors, results: Tensors) -> Collection[int]:
        """Which of the inputs and results `gradients` reads."""
        return range(len(inputs) + len(results))

    def gradients(
        self, saved: Saved, grads: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """A gradient for each input that needs one, from those of the results."""
        raise NotImplementedError(f"{self.name}(): it has no derivative; detach its inputs")

    def tangents(self, saved: Saved, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """A tangent for each result, from those of the inputs."""
        raise NotImplementedError(f"{self.name}(): it has no forward-mode derivative")


#: Operations by their keys.
OPERATIONS: dict[str, Operation] = {}
#: By the first word of a key, what makes its operation: `read(rest, taken_as, dtypes)`. Under the
#: empty word is what takes any other key, whole.
READERS: dict[str, Callable[[str, torch.dtype | None, Sequence[torch.dtype]], Operation]] = {}


def operation_of(key: str, taken_as: torch.dtype | None, dtypes: Sequence[torch.dtype]) -> Any:
    """The operation that a graph names, perhaps a graph from another process."""
    if key in OPERATIONS:
        return OPERATIONS[key]
    word, _, rest = key.partition(" ")
    if word in READERS:
        return READERS[word](rest, taken_as, dtypes)
    return READERS[""](key, taken_as, dtypes)

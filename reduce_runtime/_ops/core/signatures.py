"""The two forms that most public reductions have, made from their records."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from reduce_runtime._ops.core.arguments import Dims, resolve_aliases
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.reduce import Reduce

Returned = TypeVar("Returned", covariant=True)


class Reducer(Protocol):
    __name__: str

    def __call__(
        self, input: Tensor, dims: Dims = None, keepdim: bool = False, **keywords: Any
    ) -> Tensor: ...


def function_of(record: Reduce, doc: str) -> Reducer:
    """The public function of a reduction with one input, one result and no parameter.

    `dim` is spelled out, since finding it among the aliases would add a tenth to a small call.
    """
    name = record.name

    def with_dtype(
        input: Tensor,
        dims: Dims = None,
        keepdim: bool = False,
        *,
        dim: Dims = None,
        dtype: torch.dtype | None = None,
        where: Tensor | None = None,
        out: Tensor | None = None,
        backend: str | None = None,
        **aliases: Any,
    ) -> Tensor:
        if dims is None and not aliases:
            dims = dim
        elif aliases or dim is not None:
            dims, keepdim = resolve_aliases(name, dims, keepdim, aliases, dim)
        return apply(record, (input,), dims, keepdim, dtype, (), out, backend, where)[0]

    def without_dtype(
        input: Tensor,
        dims: Dims = None,
        keepdim: bool = False,
        *,
        dim: Dims = None,
        where: Tensor | None = None,
        out: Tensor | None = None,
        backend: str | None = None,
        **aliases: Any,
    ) -> Tensor:
        if dims is None and not aliases:
            dims = dim
        elif aliases or dim is not None:
            dims, keepdim = resolve_aliases(name, dims, keepdim, aliases, dim)
        return apply(record, (input,), dims, keepdim, None, (), out, backend, where)[0]

    return published(with_dtype if record.takes_dtype else without_dtype, name, doc)


def published(function: Any, name: str, doc: str) -> Any:
    """A closure, as a public function of this name."""
    # Code of its own gives it its name in tracebacks, and its own cache in torch.compile.
    function.__code__ = function.__code__.replace(co_name=name)
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function

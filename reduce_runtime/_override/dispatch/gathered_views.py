"""A view that cuts a DTensor's sharded dim is a gathered copy. Writes to it are passed back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._override.dispatch.dtensors import is_dtensor
from reduce_runtime._override.operators import IMPLICIT, Kernel, Operator, names, tensors_in

VIEWS = names("""
    select slice narrow unbind split split_with_sizes chunk diagonal unfold view alias detach
    squeeze unsqueeze permute transpose t expand numpy_T mT swapaxes swapdims movedim moveaxis
    flatten unflatten ravel reshape reshape_as view_as expand_as tensor_split hsplit vsplit dsplit
""")
#: The attribute that holds a `_Source`.
_NOTE = "_reduce_runtime_source"


class _Source(NamedTuple):
    """What a tensor is a view of, if anything, and how to take the same view of another."""

    base: Any
    again: Callable[[Tensor], Tensor] = lambda whole: whole

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()  # a saved or copied tensor is a view of nothing


def _source(view: Any) -> _Source:
    return getattr(view, _NOTE, None) or _Source(
        _private.view_base.__get__(view), functools.partial(_private.view_again, view)
    )


def _copies(view: Any) -> Iterator[tuple[Any, _Source]]:
    """The gathered copies between a DTensor and the one that owns its memory."""
    while is_dtensor((source := _source(view)).base) and not view.is_meta:
        with torch.no_grad():
            shared = _private.is_alias_of(view.to_local(), source.base.to_local())
        if not shared:
            yield view, source
        view = source.base


def _detached(x: Any, alias: Tensor) -> Tensor:
    """To torch, neither `x.detach()` nor `x.data` is a view."""
    if copy := next(_copies(x), None):
        vars(alias)[_NOTE] = _Source(copy[0])
    return alias


def begin(undo: contextlib.ExitStack) -> None:
    if not torch.distributed.is_available():
        return
    from torch.distributed.tensor import DTensor

    data: Any = Tensor.data

    def replace(x: Tensor, other: Tensor) -> None:
        data.__set__(x, other)
        vars(x).pop(_NOTE, None)

    # No operator runs for it.
    DTensor.data = property(lambda x: _detached(x, data.__get__(x)), replace)  # type: ignore[assignment]
    undo.callback(delattr, DTensor, "data")


def noting(operator: Operator, torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    """torch does not record what an inference tensor is a view of."""

    def kernel(keyset: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dtensor(x):
            return otherwise(keyset, x, *args, **kwargs)
        if not x.is_inference():
            result = otherwise(keyset, x, *args, **kwargs)
            return _detached(x, result) if operator.name == "detach" else result
        if operator.has_kernel(IMPLICIT):  # taken apart, as outside inference mode
            return operator.run_generic(x, *args, **kwargs)
        result = otherwise(keyset, x, *args, **kwargs)
        base, earlier = getattr(x, _NOTE, None) or _Source(x)

        def again(k: int, whole: Tensor) -> Tensor:
            return tensors_in(operator.call(earlier(whole), *args, **kwargs))[k]

        for k, view in enumerate(tensors_in(result)):
            vars(view)[_NOTE] = _Source(base, functools.partial(again, k))
        return result

    return kernel


def writing_back(operator: Operator, torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    def kernel(keyset: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        result = otherwise(keyset, x, *args, **kwargs)
        if not is_dtensor(x) or torch.Tag.inplace_view in operator.tags:
            return result
        for view, (base, again) in _copies(x):
            with torch.no_grad():
                whole = base.full_tensor().clone()
                again(whole).copy_(view.full_tensor())
                spread = torch.distributed.tensor.distribute_tensor
                part = spread(whole, base.device_mesh, base.placements, src_data_rank=None)
                base.to_local().copy_(part.to_local())
        return result

    return kernel

"""A view that cuts a DTensor's sharded dim is a gathered copy, to which DTensor would lose a write.

The write is passed back where torch knows the view's base. Otherwise it spoils the verdict.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from reduce_runtime import _private
from reduce_runtime._override.audit import ledger
from reduce_runtime._override.dispatch.dtensors import is_dtensor
from reduce_runtime._override.operators import IMPLICIT, Kernel, Operator, names, tensors_in

VIEWS = names("""
    select slice narrow unbind split split_with_sizes chunk diagonal unfold view alias detach
    squeeze unsqueeze permute transpose t expand numpy_T mT swapaxes swapdims movedim moveaxis
    flatten unflatten ravel reshape reshape_as view_as expand_as tensor_split hsplit vsplit dsplit
""")
_LOST = "it wrote to a gathered copy of a DTensor's shards; index the whole anew to write"


@dataclass
class _Copy:
    #: The storage of the shard that it was gathered from.
    origin: weakref.ref[Any]
    is_stale: bool = False


#: For each storage that was gathered, its `_Copy`.
_copies = WeakIdKeyDictionary()
#: For each view of an inference tensor, what `_source` returns. torch does not record that.
_sources = WeakIdKeyDictionary()


def _storage(x: Any) -> Any:
    return _private.local_tensor(x).untyped_storage()


def _origin(storage: Any) -> Any:
    return _copies[storage].origin if storage in _copies else weakref.ref(storage)


def _source(view: Any) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """What this is a view of, or None, and a function that takes the same view of another."""
    noted = _sources.get(view)
    return noted or (_private.view_base.__get__(view), functools.partial(_private.view_again, view))


def noting(operator: Operator, torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    def kernel(keyset: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dtensor(x):
            return otherwise(keyset, x, *args, **kwargs)
        if x.is_inference() and operator.has_kernel(IMPLICIT):  # as outside inference mode
            return operator.run_generic(x, *args, **kwargs)
        result = otherwise(keyset, x, *args, **kwargs)
        base, earlier = _sources.get(x, (x, lambda whole: whole))

        def again(k: int, whole: Tensor) -> Tensor:
            return tensors_in(operator.call(earlier(whole), *args, **kwargs))[k]

        for k, view in enumerate(tensors_in(result)):
            if _storage(view) is not _storage(x):
                _copies[_storage(view)] = _Copy(_origin(_storage(x)))
            if x.is_inference():
                _sources[view] = base, functools.partial(again, k)
        return result

    return kernel


def writing_back(operator: Operator, torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        result = otherwise(keyset, *args, **kwargs)
        written = args[:1] if operator.in_place else [kwargs[name] for name in operator.outs]
        for x in filter(is_dtensor, tensors_in(written)):
            if not (x.is_meta or torch.Tag.inplace_view in operator.tags):
                _after_write(x)
        return result

    return kernel


def _whole(x: Any) -> Tensor:
    """Under `no_grad`, torch 2.11 cannot gather one that requires a gradient."""
    return (x.detach() if x.requires_grad else x).full_tensor()


def _after_write(view: Any) -> None:
    (base, again), storage = _source(view), _storage(view)
    reached = storage
    if is_dtensor(base) and (reached := _storage(base)) is not storage:
        with torch.no_grad():
            whole = _whole(base).clone()
            again(whole).copy_(_whole(view))
            spread = torch.distributed.tensor.distribute_tensor
            part = spread(whole, base.device_mesh, base.placements, src_data_rank=None)
            base.to_local().copy_(part.to_local())
    origin, own = _origin(storage)(), _copies.get(storage)
    if own and origin is not None and (own.is_stale or reached is not origin):
        ledger.doubt(_LOST)
    for copy in _copies.values():
        copy.is_stale |= copy is not own and copy.origin() is origin

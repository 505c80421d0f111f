"""Calls on DTensors: served whole, or left to DTensor, which runs them shard by shard."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._out_of_memory import is_out_of_memory
from reduce_runtime._override.audit import ledger
from reduce_runtime._override.audit.ledger import thread
from reduce_runtime._override.dispatch.calling import PROPAGATING, pass_on, with_outputs
from reduce_runtime._override.dispatch.rehearsal import ERRORS
from reduce_runtime._override.operators import IMPLICIT, Kernel, Operator, names, tensors_in
from reduce_runtime._override.routes.route import Route

_PARTIAL = "each rank holds a partial result, so the bits depend on the number of ranks"
VIEWS = names("""
    select slice narrow unbind split split_with_sizes chunk diagonal unfold view alias detach
    squeeze unsqueeze permute transpose t expand numpy_T mT swapaxes swapdims movedim moveaxis
    flatten unflatten ravel reshape reshape_as view_as expand_as tensor_split hsplit vsplit dsplit
""")


def server(operator: Operator, route: Route, torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    """A kernel for the key at which a DTensor would take a call and run it shard by shard."""

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        ours = not thread.serving and thread.on_shards is None
        if not (ours and any(map(is_dtensor, tensors_in(args)))):
            return torch_kernel(keyset, *args, **kwargs)
        try:
            with torch.no_grad():
                result = ledger.with_serving(True, serve_dtensor, operator, route, args, kwargs)
        except PROPAGATING:
            raise
        except ERRORS as error:
            if is_out_of_memory(error):
                raise
            return pass_on(operator, route, error, torch_kernel, keyset, args, kwargs)
        served = [operator.label]
        if result is NotImplemented:
            served = thread.on_shards = []
            try:
                result = torch_kernel(keyset, *args, **kwargs)
            finally:
                thread.on_shards = None
            placements = [p for x in tensors_in(result) for p in getattr(x, "placements", ())]
            if any(placement.is_partial() for placement in placements):
                ledger.count_passed_on(operator.label, _PARTIAL)
                return result
        ledger.count_served(*served)
        return result

    return kernel


def _source(view: Any) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """What this is a view of, or None, and a function that takes the same view of another."""
    noted = getattr(view, "_reduce_runtime_source", None)
    return noted or (_private.view_base.__get__(view), functools.partial(_private.view_again, view))


def noting_views(operator: Operator, torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    """torch does not record what an inference tensor is a view of."""

    def kernel(keyset: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not (is_dtensor(x) and x.is_inference()):
            return otherwise(keyset, x, *args, **kwargs)
        if operator.has_kernel(IMPLICIT):  # taken apart, as outside inference mode
            return operator.run_generic(x, *args, **kwargs)
        result = otherwise(keyset, x, *args, **kwargs)
        base, earlier = getattr(x, "_reduce_runtime_source", (x, lambda whole: whole))

        def again(k: int, whole: Tensor) -> Tensor:
            return tensors_in(operator.call(earlier(whole), *args, **kwargs))[k]

        for k, view in enumerate(tensors_in(result)):
            vars(view)["_reduce_runtime_source"] = base, functools.partial(again, k)
        return result

    return kernel


def writing_back(operator: Operator, torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    """A view that cuts a sharded dim is a gathered copy, and DTensor would lose a write to it."""

    def kernel(keyset: Any, view: Any, *args: Any, **kwargs: Any) -> Any:
        result = otherwise(keyset, view, *args, **kwargs)
        if not is_dtensor(view):
            return result
        base, again = _source(view)
        if not is_dtensor(base):
            return result
        with torch.no_grad():
            shared = _private.is_alias_of(view.to_local(), base.to_local())
            if not (shared or view.is_meta or torch.Tag.inplace_view in operator.tags):
                whole = base.full_tensor().clone()
                again(whole).copy_(view.full_tensor())
                spread = torch.distributed.tensor.distribute_tensor
                part = spread(whole, base.device_mesh, base.placements, src_data_rank=None)
                base.to_local().copy_(part.to_local())
        return result

    return kernel


def is_dtensor(x: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return isinstance(x, getattr(module, "DTensor", ()))


def serve_dtensor(operator: Operator, route: Route, args: Any, kwargs: dict[str, Any]) -> Any:
    from reduce_runtime.distributed import _override

    serve = with_outputs(operator, route, route.serve)
    intercepted = functools.partial(ledger.with_serving, False)
    return _override.serve_dtensor(operator.name, serve, args, kwargs, intercepted)

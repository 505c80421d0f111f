"""Calls on DTensors: served whole, or left to DTensor, which runs them shard by shard."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._out_of_memory import is_out_of_memory
from reduce_runtime._override.audit import ledger
from reduce_runtime._override.audit.ledger import thread
from reduce_runtime._override.dispatch.calling import PROPAGATING, pass_on, with_outputs
from reduce_runtime._override.dispatch.rehearsal import ERRORS
from reduce_runtime._override.operators import Kernel, Operator, tensors_in
from reduce_runtime._override.routes.route import Route

_PARTIAL = "each rank holds a partial result, so the bits depend on the number of ranks"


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


def is_dtensor(x: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return isinstance(x, getattr(module, "DTensor", ()))


def serve_dtensor(operator: Operator, route: Route, args: Any, kwargs: dict[str, Any]) -> Any:
    from reduce_runtime.distributed import _override

    serve = with_outputs(operator, route, route.serve)
    intercepted = functools.partial(ledger.with_serving, False)
    return _override.serve_dtensor(operator.name, serve, args, kwargs, intercepted)

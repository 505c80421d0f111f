"""The kernel that serves a call by its route, and remembers how for the next call like it."""

from __future__ import annotations

import functools
from typing import Any

from torch import DispatchKey, is_grad_enabled
from torch.overrides import has_torch_function

from reduce_runtime import _private
from reduce_runtime._cache import entry
from reduce_runtime._out_of_memory import is_out_of_memory
from reduce_runtime._override.audit import watch
from reduce_runtime._override.audit.ledger import active, thread
from reduce_runtime._override.dispatch import rehearsal, subnormals
from reduce_runtime._override.dispatch.calling import PROPAGATING, bind, pass_on, takes_calls_apart
from reduce_runtime._override.dispatch.dtensors import is_dtensor, serve_dtensor
from reduce_runtime._override.dispatch.miniature import describe
from reduce_runtime._override.dispatch.rehearsal import ERRORS
from reduce_runtime._override.operators import IMPLICIT, Kernel, Operator, device_of, tensors_in
from reduce_runtime._override.routes import sparse
from reduce_runtime._override.routes.route import Check, Route, Serve

_SPARSE = sum(
    _private.DispatchKeySet(key).raw_repr() for key in (DispatchKey.Sparse, DispatchKey.SparseCsr)
)


def server(
    operator: Operator, route: Route, above_autograd: bool, torch_kernel: Kernel, otherwise: Kernel
) -> Kernel:
    """A kernel that serves calls by a route, and gives `otherwise` those that are not its own."""
    label, counted, leaves = operator.label, route.counted, route.leaves
    switches = route.switches
    by_dtype = route.check is Check.DTYPE and not above_autograd
    # Any other call that `leaves` is exact, and needs no audit.
    left_to = otherwise if above_autograd or not counted else torch_kernel
    name = _identity(operator.qualified, route.serve, above_autograd)
    ints_are_numbers = not any("int" in kind.lower() for kind in operator.types.values())
    for_sparse = None
    if operator.family in (*sparse.VARIANTS, *sparse.COMPOSITES) and route.check is not Check.OWN:
        for_sparse = otherwise  # torch's derivatives know which of its elements are stored
        if not above_autograd and operator.family in sparse.VARIANTS:
            variant = Route(sparse.VARIANTS[operator.family], check=Check.OWN)
            for_sparse = server(operator, variant, False, torch_kernel, otherwise)
    set_grad_enabled = _private.set_grad_enabled
    dispatch_modes, saved_tensors_hooks = _private.dispatch_modes, _private.saved_tensors_hooks

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        state = thread.__dict__
        if state["serving"]:
            return torch_kernel(keyset, *args, **kwargs)
        if not subnormals.thread.tiny:
            subnormals.keep()
        if has_torch_function(args):
            with _private.DisableTorchFunction():
                return kernel(keyset, *args, **kwargs)
        if leaves is not None and leaves(*args, **kwargs):
            return left_to(keyset, *args, **kwargs)
        if for_sparse is not None and keyset.raw_repr() & _SPARSE:
            return for_sparse(keyset, *args, **kwargs)
        try:
            if by_dtype:
                x = args[0]
                options = tuple(describe((*kwargs, *kwargs.values()))) if kwargs else None
                known = entry(name, x.dtype, x.ndim, x.is_cpu or x.device, x.requires_grad, options)
            else:
                values = (*args, *kwargs, *kwargs.values()) if kwargs else args
                known = entry(name, switches and switches(), *describe(values, ints_are_numbers))
        except RuntimeError:  # a tensor that is not plain
            known = []
        function, records = known or (functools.partial(serve_first, known), not above_autograd)
        paused = records and is_grad_enabled()  # below autograd, the call is recorded already
        state["serving"], failure = True, None
        try:
            if paused:
                set_grad_enabled(False)
            if above_autograd and (dispatch_modes() or saved_tensors_hooks(False)):
                with watch.program_code_within():
                    result = function(*args, **kwargs)
            else:
                result = function(*args, **kwargs)
        except PROPAGATING:
            raise
        except ERRORS as error:
            if is_out_of_memory(error):
                raise
            failure = error
        finally:
            state["serving"] = False
            if paused:
                set_grad_enabled(True)
        if failure is not None:
            try:
                return pass_on(operator, route, failure, torch_kernel, keyset, args, kwargs)
            finally:
                del failure  # its traceback holds this frame, and so the tensors
        if result is NotImplemented:
            return otherwise(keyset, *args, **kwargs)
        if counted:
            if state["on_shards"] is None:
                for counts in active:
                    counts.served[label] += 1
            else:
                state["on_shards"].append(label)
        return result

    def serve_first(known: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        """Serve a call of new sizes, and leave in `known` how to serve the next like it."""
        tensors = tensors_in(*args, *kwargs.values())
        if (device := device_of(tensors, kwargs)).type == "meta":
            return NotImplemented
        own = route.check is Check.OWN
        if above_autograd and not own and (wrappers := list(filter(takes_calls_apart, tensors))):
            if any(map(is_dtensor, wrappers)) and not route.by_shard:
                return serve_dtensor(operator, route, args, kwargs)
            if any(map(_private.is_fake, wrappers)) or not operator.has_kernel(IMPLICIT):
                return NotImplemented
            raise NotImplementedError("a tensor subclass takes it apart")
        function, orders, checked = None, [], own or route.check is Check.NONE
        if not checked and (miniature := rehearsal.shrink(operator, args, kwargs, route.fit)):
            if of_kind := entry(name, rehearsal, switches and switches(), *miniature.kind()):
                (function, orders), checked = of_kind, True
            elif checked := not rehearsal.is_watched(device):
                orders, holds_for_kind = rehearsal.rehearse(miniature)
                function = bind(operator, route, args, kwargs)
                of_kind[:] = (function, orders) if holds_for_kind else ()
        function = function or bind(operator, route, args, kwargs)
        result = function(*args, **kwargs)
        if orders and result is not NotImplemented and not (by_dtype or operator.writes):
            strides = rehearsal.other_strides(result, orders)
            if any(strides):
                function = functools.partial(_with_strides, strides, function)
                result = rehearsal.restride(result, strides)
        if checked:
            known[:] = function, not above_autograd and any(x.requires_grad for x in tensors)
        return result

    return kernel


@functools.cache
def _identity(*kernel: Any) -> object:
    """What starts a kernel's keys in the cache. It outlives an override, as the entries do."""
    return object()


def _with_strides(strides: Any, function: Serve, *args: Any, **kwargs: Any) -> Any:
    results = function(*args, **kwargs)
    return results if results is NotImplemented else rehearsal.restride(results, strides)

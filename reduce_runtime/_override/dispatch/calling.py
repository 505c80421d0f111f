"""Calling a route as one overload of its operator, and what follows if the route raises."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._ops.sequences.groups import IndexOutOfRange
from reduce_runtime._override.audit import ledger
from reduce_runtime._override.dispatch import rehearsal
from reduce_runtime._override.dispatch.miniature import is_wrapper
from reduce_runtime._override.operators import Kernel, Operator, device_of, tensors_in
from reduce_runtime._override.random.generators import NoStream
from reduce_runtime._override.routes.route import Check, Route, Serve
from reduce_runtime._runtime import out as rules_of_out
from reduce_runtime._runtime import registry
from reduce_runtime._runtime.capture import is_capturing
from reduce_runtime._runtime.memory import PLAIN_TYPES, reach_of


class CannotWrite(RuntimeError):
    """torch refuses this too, but in a way that a miniature cannot show."""


#: These reach the program as they are.
PROPAGATING = (
    CannotWrite,
    NoStream,
    ledger.Refused,
    getattr(torch.distributed, "DistError", NoStream),
)


@functools.cache
def backend_for(device: str) -> str | None:
    """Named in each call, so that what it lacks is passed on and not copied to the CPU."""
    backends = [b for b in registry.backends() if b.device_type == device and b.kind == "hardware"]
    available = [backend for backend in backends if backend.available]
    return max(available, key=lambda backend: backend.priority).name if available else None


def bind(operator: Operator, route: Route, args: Any, kwargs: dict[str, Any]) -> Serve:
    """The function that serves calls of this kind."""
    function, device = route.serve, device_of(args, kwargs).type
    if route.prepares:
        function = function(*args, **{k: x for k, x in kwargs.items() if k not in operator.outs})
    function = with_outputs(operator, route, function)
    if route.check in (Check.NONE, Check.OWN) or (device == "cpu" and backend_for(device)):
        return function
    return functools.partial(on_device, device, function)


def with_outputs(operator: Operator, route: Route, function: Serve) -> Serve:
    """The in-place or `out=` form of a function, if the operator is one."""
    names, label = operator.outs, operator.label
    if operator.namespace != "aten" or not operator.writes:
        return function
    takes_out = "out" in inspect.signature(function).parameters
    is_alias_of = _private.is_alias_of

    def write(*args: Any, **kwargs: Any) -> Any:
        if not names:
            out = args[0]
        else:
            out = kwargs.pop(names[0]) if len(names) == 1 else tuple(map(kwargs.pop, names))
        if (route.prepares or route.indexed) and type(out) in PLAIN_TYPES:
            for x in tensors_in(*args[1:]) if route.indexed else args:
                if (
                    (x is not out or route.indexed)
                    and type(x) in PLAIN_TYPES
                    and is_alias_of(x, out)
                ):
                    _refuse_overlap(label, out, x, same_is_safe=not route.indexed)
        if takes_out:
            return function(*args, **kwargs, out=out)
        results = function(*args, **kwargs)
        if results is NotImplemented:
            return results
        outs, results = (out, results) if type(out) is tuple else ((out,), (results,))
        # torch's `addr_` tells that it is in place by an identity that the dispatcher loses for us.
        if operator.family == "addr" and out is args[0] and out.shape != results[0].shape:
            raise CannotWrite(f"{label}(): {out.shape} cannot hold a result of {results[0].shape}")
        rules_of_out.check(label, outs, [x.dtype for x in outs], results[0].device)
        rules_of_out.fill(label, outs, results)
        return out

    return write


def _refuse_overlap(name: str, out: Tensor, x: Tensor, same_is_safe: bool) -> None:
    """A miniature has no shared memory. Like torch, this judges only tensors without gaps."""
    if any(reach_of(y) != y.numel() or 0 in y.stride() for y in (out, x)):
        return
    if rules_of_out.overlaps([out], [x], same_is_safe):
        raise CannotWrite(
            f"{name}(): some elements of an input and of the tensor that is written refer to a "
            "single memory location; clone the input"
        )


def on_device(device: str, function: Serve, *args: Any, **kwargs: Any) -> Any:
    backend = registry.chosen.get() or backend_for(device)
    if backend is None:
        raise registry.BackendError(f"no backend serves {device} tensors")
    token = registry.chosen.set(backend)
    try:
        return function(*args, **kwargs)
    finally:
        registry.chosen.reset(token)


def pass_on(
    operator: Operator,
    route: Route,
    error: Exception,
    torch_kernel: Kernel,
    keyset: Any,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    """A route has raised, because the call is wrong or because it cannot serve such a call.

    torch's kernel tells which, if it may run and has nothing to spoil. Otherwise the miniature
    does: if both torch and the route take that, the fault is in the call's sizes or values.
    """

    def serve(*args: Any, **kwargs: Any) -> Any:
        return bind(operator, route, args, kwargs)(*args, **kwargs)

    if route.check is Check.OWN and not isinstance(error, registry.BackendError):
        raise error
    refuses = ledger.refuses(operator.label)
    lacking = isinstance(error, (NotImplementedError, registry.BackendError))
    if not lacking and is_capturing(device_of(args, kwargs)):
        raise error  # it may only have had to wait, and a graph must not hold another kernel
    if route.check is not Check.OWN and (refuses or (operator.writes and not lacking)):
        miniature = rehearsal.shrink(operator, args, kwargs, route.fit)
        if miniature and route.check is not Check.NONE:
            rehearsal.rehearse(miniature)
        if isinstance(error, IndexOutOfRange) or (
            miniature
            and not (lacking or any(map(takes_calls_apart, tensors_in(args))))
            # A route that needs no check is made of torch's operators, one of which has raised.
            and (route.check is Check.NONE or not rehearsal.fails(miniature, serve))
        ):
            raise error
    result = None if refuses else ledger.with_serving(True, torch_kernel, keyset, *args, **kwargs)
    ledger.count_passed_on(operator.label, str(error).partition("\n")[0].split("(): ", 1)[-1])
    return result


def takes_calls_apart(x: Tensor) -> bool:
    """A collective's pending result does not: it turns into a plain tensor when we read it."""
    kind = type(x)
    return kind is not Tensor and is_wrapper(x) and kind.__name__ != "AsyncCollectiveTensor"

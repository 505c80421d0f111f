"""The kernels that serve a call, or pass it on to torch and count that."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from bisect import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.overrides import has_torch_function, has_torch_function_unary

from reduce_runtime import _private
from reduce_runtime._compiler.specialize import as_list
from reduce_runtime._override.audit import ledger, watch
from reduce_runtime._override.audit.ledger import active, thread
from reduce_runtime._override.dispatch import subnormals
from reduce_runtime._override.operators import IMPLICIT, Kernel, Operator, device_of, tensors_in
from reduce_runtime._override.routes.route import Check, Route
from reduce_runtime._runtime import out as _out
from reduce_runtime._runtime import registry

DECLINING = (RuntimeError, TypeError, ValueError, IndexError)
_PROPAGATING = (ledger.Refused, getattr(torch.distributed, "DistError", ledger.Refused))
#: How many kinds of call one kernel remembers having compared with torch's.
_REMEMBERED = 4096
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMMONEST = ("aten::sum.dim_IntList", "aten::mean.dim")
#: torch checks a float argument against 0, 1 and each dtype's range. So a kind of call holds only
#: where a float lies among these, and a learning rate that is new at each step makes no new kind.
_LIMITS = sorted(
    limit
    for size in (0.0, 1.0, *(torch.finfo(x).max for x in _FLOATS))
    for x in (-size, size)
    for limit in (x, math.nextafter(x, math.inf))
)
_PARTIAL = "each rank holds a partial result, so the bits depend on the number of ranks"

#: For each kernel and each kind of call, the function that serves it. It outlives an override.
known: dict[Any, dict[Any, Callable[..., Any]]] = {}


class _Declined(NamedTuple):
    why: str


@functools.cache
def backend_for(device: str) -> str | None:
    """Named in each call, so that what it lacks is passed on and not copied to the CPU."""
    own = [b for b in registry.backends() if b.device_type == device and b.kind == "hardware"]
    available = [backend for backend in own if backend.available]
    return max(available, key=lambda backend: backend.priority).name if available else None


def server(
    operator: Operator, route: Route, above_autograd: bool, torch_kernel: Kernel, otherwise: Kernel
) -> Kernel:
    """A kernel that serves calls by a route, and gives `otherwise` those that are not its own.

    The first call of each kind is also rehearsed on torch's kernel. So a call that torch refuses
    gets torch's error, and results take the strides that torch gives them on this device.
    """
    label, counted, leaves = operator.label, route.counted, route.leaves
    by_dtype = route.check is Check.DTYPE and not above_autograd
    # Any other call that `leaves` is exact, and needs no audit.
    left_to = otherwise if above_autograd or not counted else torch_kernel
    prepared = known.setdefault((operator.qualified, route.serve, above_autograd), {})
    set_grad_enabled = _private.set_grad_enabled
    dispatch_modes, saved_tensors_hooks = _private.dispatch_modes, _private.saved_tensors_hooks

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if thread.serving:
            return torch_kernel(keyset, *args, **kwargs)
        if not subnormals.thread.tiny:
            subnormals.keep()
        if has_torch_function(args):
            with _private.DisableTorchFunction():
                return kernel(keyset, *args, **kwargs)
        if leaves is not None and leaves(*args, **kwargs):
            return left_to(keyset, *args, **kwargs)
        # Below autograd the call is recorded already.
        paused = not above_autograd and is_grad_enabled()
        thread.serving = True
        try:
            if paused:
                set_grad_enabled(False)
            if by_dtype and not kwargs and args[0].is_cpu:
                kind: Any = args[0].dtype, args[0].ndim
            else:
                kind = describe(args) if not kwargs else describe((*args, *kwargs.items()))
            function = prepared.get(kind) or functools.partial(serve_first, kind, keyset)
            if above_autograd and (dispatch_modes() or saved_tensors_hooks(False)):
                with watch.program_code_within():
                    result = function(*args, **kwargs)
            else:
                result = function(*args, **kwargs)
        except _PROPAGATING:
            raise
        except DECLINING as error:
            result = _declined(error)
        finally:
            thread.serving = False
            if paused:
                set_grad_enabled(True)
        if result is NotImplemented:
            return otherwise(keyset, *args, **kwargs)
        if type(result) is _Declined:
            return _pass_on(operator, result.why, torch_kernel, keyset, args, kwargs)
        if counted:
            if thread.on_shards is None:
                for counts in active:
                    counts.served[label] += 1
            else:
                thread.on_shards.append(label)
        return result

    def serve_first(kind: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        device = device_of(args, kwargs).type
        if device == "meta":
            return NotImplemented
        tensors = [x for x in tensors_in(args, kwargs) if not _is_pending(x)]
        if above_autograd and any(map(_is_wrapper, tensors)):
            if any(map(_is_dtensor, tensors)) and not route.by_shard:
                return _serve_dtensor(operator, route, args, kwargs)
            if any(map(_private.is_fake, tensors)) or not operator.has_kernel(IMPLICIT):
                return NotImplemented
            raise NotImplementedError("a tensor subclass takes it apart")
        function = route.serve
        if route.prepares:
            function = function(
                *args, **{k: x for k, x in kwargs.items() if k not in operator.outs}
            )
        function = _with_outputs(operator, function)
        if route.check is not Check.NONE:
            if device != "cpu" or not backend_for(device):
                function = functools.partial(_on_device, device, function)
            if _private.dispatch_modes() or _private.transforms_active():
                return function(*args, **kwargs)  # they would see the rehearsal
            theirs = operator.rehearse(torch_kernel, keyset, args, kwargs)
        if len(prepared) >= _REMEMBERED:
            prepared.clear()
        remembered = {} if kind is None else prepared
        remembered[kind] = function
        result = function(*args, **kwargs)
        writes = operator.in_place or operator.outs
        if route.check is Check.LAYOUT and result is not NotImplemented and not writes:
            strides = _other_strides(result, theirs)
            if any(strides):
                remembered[kind] = functools.partial(_with_strides, strides, function)
                result = _restride(result, strides)
        return result

    def along_one_dim(keyset: Any, x: Tensor, dims: Any = None, *rest: Any, **kwargs: Any) -> Any:
        """The commonest call skips what it does not need of `kernel`, and saves a tenth."""
        state = thread.__dict__
        if (
            type(dims) is list
            and not (kwargs or state["serving"] or has_torch_function_unary(x) or x.requires_grad)
            and len(dims) == 1
            and state["on_shards"] is None
            and x.is_cpu
            and (function := prepared.get((x.dtype, x.ndim)))
        ):
            state["serving"] = True
            try:
                result = function(x, dims[0], *rest) if rest else function(x, dims[0])
            except DECLINING:
                pass  # `kernel` meets it again, and passes the call on
            else:
                for counts in active:
                    counts.served[label] += 1
                return result
            finally:
                state["serving"] = False
        return kernel(keyset, x, dims, *rest, **kwargs)

    return along_one_dim if operator.qualified in _COMMONEST and by_dtype else kernel


def dtensor_server(
    operator: Operator, route: Route, torch_kernel: Kernel, otherwise: Kernel
) -> Kernel:
    """A kernel for the key at which a DTensor would take a call and run it shard by shard."""

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if thread.serving or thread.on_shards is not None or not _has_dtensor(args):
            return torch_kernel(keyset, *args, **kwargs)
        try:
            with torch.no_grad():
                result = ledger.with_serving(True, _serve_dtensor, operator, route, args, kwargs)
        except _PROPAGATING:
            raise
        except DECLINING as error:
            result = _declined(error)
        if type(result) is _Declined:
            return _pass_on(operator, result.why, torch_kernel, keyset, args, kwargs)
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
        for name in served:
            for counts in active:
                counts.served[name] += 1
        return result

    return kernel


def _declined(error: Exception) -> _Declined:
    return _Declined(str(error).partition("\n")[0].split("(): ", 1)[-1])


def _pass_on(
    operator: Operator, why: str, kernel: Kernel, keyset: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """torch goes first, so a call that is simply wrong gets torch's own error."""
    result = None
    if not ledger.refuses(operator.label):
        result = ledger.with_serving(True, kernel, keyset, *args, **kwargs)
    elif operator.namespace == "aten":
        ledger.with_serving(True, operator.rehearse, kernel, keyset, args, kwargs)
    ledger.count_passed_on(operator.label, why)
    return result


def describe(values: Any) -> tuple[Any, ...] | None:
    """All that torch's checks and its choice of strides depend on. None if it cannot be told."""
    kind: list[Any] = []
    try:
        for x in values:
            what = type(x)
            if what is float:
                kind += float, x == x and bisect(_LIMITS, x)
            elif what is list or what is tuple:
                kind.append(describe(x) if x else ())
                if kind[-1] is None:
                    return None
            elif what is int or x is None or what is bool or what is str:
                kind.append(x)
            elif what is Tensor or what is torch.nn.Parameter:
                kind += x.dtype, x.shape, x.stride(), x.is_cpu or x.device
            elif isinstance(x, Tensor):
                if _is_wrapper(x):
                    return None
                kind += x.dtype, x.shape, x.stride(), x.device
            else:
                kind.append(x if isinstance(x, (torch.dtype, torch.device)) else what)
    except RuntimeError:  # a layout that has no strides
        return None
    return tuple(kind)


def _with_outputs(operator: Operator, function: Callable[..., Any]) -> Callable[..., Any]:
    """The in-place or `out=` form of a function, if the operator is one."""
    names, label = operator.outs, operator.label
    if operator.namespace != "aten" or not (names or operator.in_place):
        return function
    takes_out = "out" in inspect.signature(function).parameters

    def write(*args: Any, **kwargs: Any) -> Any:
        if not names:
            out = args[0]
        else:
            out = kwargs.pop(names[0]) if len(names) == 1 else tuple(map(kwargs.pop, names))
        if takes_out:
            return function(*args, **kwargs, out=out)
        results = function(*args, **kwargs)
        if results is NotImplemented:
            return results
        outs, results = (out, results) if type(out) is tuple else ((out,), (results,))
        _out.check(label, outs, [x.dtype for x in outs], results[0].device)
        _out.fill(label, outs, results)
        return out

    return write


def _on_device(device: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    backend = registry.chosen.get() or backend_for(device)
    if backend is None:
        raise registry.BackendError(f"no backend serves {device} tensors")
    token = registry.chosen.set(backend)
    try:
        return function(*args, **kwargs)
    finally:
        registry.chosen.reset(token)


def _other_strides(ours: Any, theirs: Any) -> list[tuple[int, ...] | None]:
    """For each result, torch's strides if they are not ours."""
    strides: list[tuple[int, ...] | None] = []
    for x, model in zip(as_list(ours), as_list(theirs), strict=True):
        alike = x is None or model is None or x.shape != model.shape or x.numel() == 0
        if not alike:
            pairs = zip(x.shape, x.stride(), model.stride(), strict=True)
            alike = 0 in model.stride() or all(size == 1 or a == b for size, a, b in pairs)
        strides.append(None if alike else model.stride())
    return strides


def _with_strides(strides: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    results = function(*args, **kwargs)
    return results if results is NotImplemented else _restride(results, strides)


def _restride(results: Any, strides: list[tuple[int, ...] | None]) -> Any:
    copies = [
        x if wanted is None else x.new_empty_strided(x.shape, wanted).copy_(x)
        for x, wanted in zip(as_list(results), strides, strict=True)
    ]
    return copies[0] if isinstance(results, Tensor) else tuple(copies)


def _is_wrapper(x: Tensor) -> bool:
    return _private.dispatch_keys(x).has(torch.DispatchKey.Python)


def _is_pending(x: Tensor) -> bool:
    """A collective's result, which turns into a plain tensor when our operator reads it."""
    return type(x).__name__ == "AsyncCollectiveTensor"


def _is_dtensor(x: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return isinstance(x, getattr(module, "DTensor", ()))


def _has_dtensor(args: Any) -> bool:
    return any(map(_is_dtensor, tensors_in(args)))


def _serve_dtensor(operator: Operator, route: Route, args: Any, kwargs: dict[str, Any]) -> Any:
    from reduce_runtime.distributed._override import serve_dtensor

    serve = _with_outputs(operator, route.serve)
    intercepted = functools.partial(ledger.with_serving, False)
    return serve_dtensor(operator.name, serve, args, kwargs, intercepted)

"""The one way of a call: look it up, or else check and prepare it; or hand it to torch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from marshal import dumps
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from reduce_runtime import _private, _torch
from reduce_runtime._cache import entry, latest
from reduce_runtime._ops.core.arguments import check_number, check_tensors
from reduce_runtime._ops.core.arrays import NotATensor, call_on_arrays, has_arrays
from reduce_runtime._private import in_dual_level
from reduce_runtime._runtime.call import Call, Operation
from reduce_runtime._runtime.guards import guard
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.memory import has_memory, is_addressed
from reduce_runtime._runtime.modes import dispatch_modes, is_plain, is_unwatched
from reduce_runtime._runtime.prepared import Checked, Prepared, find, signature, with_memory
from reduce_runtime._runtime.registry import chosen
from reduce_runtime._torch.autograd import record

#: How many shortcuts one key has at most. They differ in strides, dtypes or flags.
_MOST_SHORTCUTS = 16

_chosen, _numel = chosen.get, Tensor.numel

#: While a record takes detail. If it `is_idle()`, its `launch` runs a call and notes it.
watcher: Any = None


class _Shortcut:
    """From a call as its user wrote it to its kernel. It is made when a layout comes again."""

    __slots__ = ("allocate", "guards", "kernel", "params", "prepared", "spelled")

    def __init__(self, prepared: Prepared, inputs: Tensors, spelled: Any, params: Any) -> None:
        self.prepared, self.spelled, self.params = prepared, spelled, params
        self.guards = [guard(k, x, prepared.call.backend) for k, x in enumerate(inputs)]
        #: With these two, all that is left to do is `kernel(inputs, (allocate(),))`.
        self.allocate: Any = None
        if len(prepared.allocators or ()) == 1 and not (prepared.checked.requires_grad or params):
            (self.allocate,), self.kernel = prepared.allocators, prepared.kernel  # type: ignore[misc]


def apply(
    operation: Operation,
    inputs: tuple[Any, ...],
    dims: Any = (),
    keepdim: Any = True,
    dtype: Any = None,
    params: tuple[Any, ...] = (),
    out: Any = None,
    backend: str | None = None,
    where: Any = None,
    remembers: bool = False,
) -> tuple[Tensor, ...]:
    """Check and run a call, as its user wrote it. One seen before skips to its kernel.

    If it `remembers`, it leaves that way for `apply_plain`.
    """
    if where is not None:
        inputs = (*inputs, where)
    shortcuts = arguments = spelled = None
    try:
        # The guards cover torch's tracers and transforms, but not these. They are dynamo's, and so
        # overlook a dispatch mode that lets compiled code run, such as DebugMode.
        if not (
            is_dynamo_compiling()
            or has_torch_function_unary(inputs[0])
            or dispatch_modes()
            or in_dual_level()
            or (watcher and watcher.is_idle())
        ):
            # As bytes, True and 1.0 cannot pass for 1, nor -0.0 for 0.0. The commonest call
            # skips that, since it takes a tenth of the time.
            common = keepdim is False and type(dims) is int and where is None
            arguments = dims if common else dumps((dims, keepdim, where is None), 2)
            if params:
                spelled = dumps(params, 2)
                if not operation.checks_once:
                    arguments = arguments, spelled
            if out is not None:
                arguments = arguments, out.dtype if isinstance(out, Tensor) else out[0].dtype
            backend = _chosen() if backend is None else backend
            sizes = _numel(inputs[0]) if len(inputs) == 1 else tuple(map(_numel, inputs))
            shortcuts = entry(operation, arguments, dtype, backend, sizes)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        pass  # the checks will tell what is wrong, if anything is
    for shortcut in shortcuts or ():
        for k, is_like, stores, width, reach in shortcut.guards:
            x = inputs[k]
            if x.is_nested or not (is_like(x) and stores(x, width, reach)):
                break
        else:
            if spelled != shortcut.spelled:
                return _run(shortcut.prepared, inputs, out, _numbers(operation, params))
            if out is not None or not shortcut.allocate:
                return _run(shortcut.prepared, inputs, out, shortcut.params)
            if remembers and (type(dims) is int or _is_immutable(dims)):
                latest[operation] = dims, keepdim, backend, *shortcut.guards[0][1:], shortcut
            results = (shortcut.allocate(),)
            shortcut.kernel(inputs, results)
            return results

    written = (operation, dims, keepdim, dtype, params, backend, where is not None)
    if shortcuts is None or not all(map(_is_ordinary, inputs)):
        return _without_shortcut(Call(*written), inputs, out)
    return _on_new_layout(written, inputs, out, arguments, spelled, shortcuts)


def apply_plain(operation: Operation, x: Tensor, dims: Any, keepdim: Any) -> Tensor:
    """`apply` for one input, one result and no other argument.

    It first tries the operation's last shortcut, since finding one takes a quarter of a small call.
    """
    if not is_dynamo_compiling() and (last := latest.get(operation)):
        same_dims, same_keepdim, backend, is_like, stores, width, reach, shortcut = last
        if (
            dims is same_dims
            and keepdim is same_keepdim
            and not (has_torch_function_unary(x) or dispatch_modes() or in_dual_level() or watcher)
            and type(x) is Tensor
            and not x.is_nested
            and is_like(x)
            and stores(x, width, reach)
            and backend is _chosen()
        ):
            result = shortcut.allocate()
            shortcut.kernel((x,), (result,))
            return result
    return apply(operation, (x,), dims, keepdim, None, (), None, None, None, True)[0]


def _is_immutable(dims: Any) -> bool:
    return dims is None or (type(dims) is tuple and {int}.issuperset(map(type, dims)))


def _is_ordinary(x: Any) -> bool:
    return is_unwatched(x) and x.layout is torch.strided and not x.is_nested and has_memory(x)


def _on_new_layout(
    written: Any, inputs: Tensors, out: Any, arguments: Any, spelled: Any, shortcuts: list[Any]
) -> tuple[Tensor, ...]:
    """A call on plain tensors that has no shortcut. It is checked once for their signature."""
    operation, _, _, dtype, params, backend, _ = written
    if dtype is not None and any(x.is_complex() for x in inputs):
        return _without_shortcut(Call(*written), inputs, out)  # its check may warn, each time
    kept = entry(operation, arguments, dtype, backend, signature(inputs), Checked)
    if kept and operation.checks_once:
        checked, params = kept[0], params and _numbers(operation, params)
    else:
        call = _check(Call(*written), inputs, out)
        checked, params = Checked.of(call, inputs), call.params
        kept[:] = [checked]
    prepared = checked.prepared(inputs, params)
    params = prepared.changed(params) if prepared.has_run else ()
    if prepared.has_run and is_addressed(inputs[0]):
        shortcuts[:] = (
            _Shortcut(prepared, inputs, spelled, params),
            *shortcuts[: _MOST_SHORTCUTS - 1],
        )
    try:
        return _run(prepared, inputs, out, params)
    except RuntimeError as error:
        unfit = [error]  # a name for it would tie its traceback, and so the tensors, into a cycle
    _check(Call(*written), inputs, out)  # it knows better how to say that sizes do not fit
    raise unfit.pop()


def _check(given: Call, inputs: Sequence[Any], out: Any) -> Call:
    outs = _listed(out)
    check_tensors(given.operation.name, inputs, outs, given.masked)
    return given.operation.check(given, inputs, outs)


def _numbers(operation: Operation, params: tuple[Any, ...]) -> tuple[float, ...]:
    """What the check of an operation that `checks_once` makes of its parameters."""
    for value in params:
        if type(value) is not float:
            return tuple(map(partial(check_number, operation.name), operation.params, params))
    return params


def _without_shortcut(given: Call, inputs: Sequence[Any], out: Any) -> tuple[Tensor, ...]:
    """A call on arrays, one that torch must see, or one whose arguments make no key."""
    # A compiled graph asks for the chosen backend each time it runs.
    if given.backend is None and not is_compiling() and (backend := _chosen()):
        given = given.but(backend=backend)
    try:
        call = _check(given, inputs, out)
    except NotATensor:
        if not has_arrays(inputs, out):
            raise
        return call_on_arrays(lambda *tensors, out: _again(given, tensors, out), *inputs, out=out)
    return run(call, inputs, _listed(out), given)


def _again(given: Call, tensors: tuple[Tensor, ...], out: Any) -> tuple[Tensor, ...]:
    inputs, where = (tensors[:-1], tensors[-1]) if given.masked else (tensors, None)
    options = (given.dims, given.keepdim, given.dtype, given.params)
    return apply(given.operation, inputs, *options, out, given.backend, where)


def run(
    call: Call, inputs: Tensors, out: Tensors | None = None, given: Call | None = None
) -> tuple[Tensor, ...]:
    """Run a call that is checked already, as a derivative's is. `given` is it before its check."""
    if not all(map(is_unwatched, inputs)):
        return _torch.run(call, inputs, out, given)
    if watcher and watcher.is_idle():
        return watcher.launch(call, inputs, out)
    if call.backend is None and (backend := _chosen()):
        call = call.but(backend=backend)
    inputs = with_memory(call.operation.name, inputs)
    prepared = find(call, inputs)
    return _run(prepared, inputs, out, prepared.changed(call.params))


def reshaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    """`result.view(shape)` that is no view to autograd, which limits in-place edits of views.

    Autograd also misses that such an edit changes `result`, so no derivative may read that.
    """
    if torch.jit.is_tracing():
        return result.view(shape).clone()  # the operator below would record the sizes as constants
    return _private.unsafe_view(result, list(shape))


def ending_in(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """`x`, whose shape ends in these sizes. `torch.jit.trace` records a check that it still does.

    For the checks that a function makes before `apply`. A trace repeats only the operation's own.
    """
    for dim, size in enumerate(sizes if torch.jit.is_tracing() else (), -len(sizes)):
        x = x.unflatten(dim, (size,))
    return x


def _listed(out: Any) -> tuple[Any, ...] | None:
    return out if out is None else tuple(out) if isinstance(out, (tuple, list)) else (out,)


def _run(
    prepared: Prepared, inputs: Tensors, out: Any, params: tuple[float, ...]
) -> tuple[Tensor, ...]:
    """`params` replace those that it was prepared with, unless there are none."""
    records = prepared.checked.requires_grad and is_grad_enabled()
    if out is None:
        return record(prepared, params, *inputs) if records else prepared.run(inputs, *params)
    out = _listed(out)
    if not records and prepared.write_in_place(inputs, out, params):
        return out
    if records or not all(
        is_plain(x) and x.layout is torch.strided and not x.is_nested for x in out
    ):
        call = prepared.call.but(params=params or prepared.call.params)
        check_tensors(call.operation.name, inputs, out, call.masked)
        return _torch.run(call, inputs, out)
    return prepared.write(inputs, out, *params)

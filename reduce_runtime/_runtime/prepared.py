"""Calls on plain tensors: the work that depends on neither addresses nor data, done once."""

from __future__ import annotations

import functools
import marshal
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._runtime import out as rules_of_out
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.execute import warn_of_fallback
from reduce_runtime._runtime.launch import Kernel, Tensors
from reduce_runtime._runtime.memory import has_memory, is_addressed, on_cpu, span, stores
from reduce_runtime._runtime.modes import is_unwatched
from reduce_runtime._runtime.ranges import prepare_in_range
from reduce_runtime._runtime.registry import Unsupported, backends

#: How many keys are remembered, and how many kinds of tensor under each.
MOST_KEYS, MOST_KINDS = 4096, 16

#: By a call's arguments and its inputs' sizes, one entry for each kind of input seen.
cache: OrderedDict[Any, tuple[Prepared, ...]] = OrderedDict()


def _guard(model: Tensor) -> Callable[[Any], bool]:
    """Whether a tensor has this one's type, layout and flags, and torch is in the same modes."""
    if _private.has("TensorGuards"):
        return _private.TensorGuards(
            model, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check

    def traits(x: Tensor) -> tuple[Any, ...]:
        flags = (x.requires_grad, x.is_conj(), x.is_neg(), is_unwatched(x))
        return x.layout, x.shape, x.stride(), x.dtype, x.device, flags

    kind, expected = type(model), traits(model)
    return lambda x: type(x) is kind and x.layout is torch.strided and traits(x) == expected


@functools.cache
def _stores_on_cpu() -> Callable[[Tensor, int, int], bool]:
    """`stores`, or the CPU backend's compiled form of it, which saves a tenth of a small sum."""
    cpu = [backend for backend in backends() if backend.name == "cpu" and backend.available]
    return (getattr(cpu[0], "stores", None) if cpu else None) or stores


def _allocator(model: Tensor) -> Callable[[], Tensor]:
    shape, strides, dtype = tuple(model.shape), model.stride(), model.dtype
    if model.is_cpu and _private.has("empty_strided_cpu"):
        return partial(_private.empty_strided_cpu, shape, strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=model.device)


class Prepared:
    """A call, ready for any inputs that are like those it was made with."""

    def __init__(self, call: Call, inputs: Tensors) -> None:
        results = call.operation.allocate(call, inputs)
        self.call = call
        #: For each input, its number, its guard and the arguments of `stores`.
        self.guards = [
            (k, _guard(x), x.element_size(), span(x.shape, x.stride()))
            for k, x in enumerate(inputs)
        ]
        on_the_cpu = inputs[0].is_cpu and call.backend in (None, "cpu")
        self.stores = _stores_on_cpu() if on_the_cpu else stores
        self.requires_grad = any(x.requires_grad for x in inputs)
        #: What autograd remembers of it, once a gradient has been recorded.
        self.recording: Any = None
        self.allocators = [_allocator(result) for result in results]
        #: The allocator, if there is just one.
        self.allocate = self.allocators[0] if len(results) == 1 else None
        self.dtypes = [result.dtype for result in results]
        self.shapes = [result.shape for result in results]
        self.kernel = _kernel(call, inputs, results)
        self._by_strides = {tuple([result.stride() for result in results]): self.kernel}
        self._in_place: bool | None = None

    def accepts(self, inputs: Tensors) -> bool:
        for k, is_like, width, reach in self.guards:
            if not (is_like(inputs[k]) and self.stores(inputs[k], width, reach)):
                return False
        return True

    def run(self, inputs: Tensors) -> tuple[Tensor, ...]:
        allocate = self.allocate
        results = (allocate(),) if allocate else tuple([new() for new in self.allocators])
        self.kernel(inputs, results)
        return results

    def write(self, inputs: Tensors, out: Tensors) -> tuple[Tensor, ...]:
        """Run into `out`. An error leaves it as it was."""
        call = self.call
        name = call.operation.name
        if not all(map(has_memory, out)):
            raise RuntimeError(f"{name}(): out's storage is smaller than its shape; was it freed?")
        rules_of_out.check(name, out, self.dtypes, inputs[0].device)
        if self._in_place is None:
            self._in_place = call.operation.in_place(call, inputs)
        for tensor, shape in zip(out, self.shapes, strict=True):
            if (
                tensor.shape != shape
                or tensor.is_conj()
                or tensor.is_neg()
                or not is_addressed(tensor)
                or rules_of_out.overlaps(tensor, inputs, self._in_place)
            ):
                return rules_of_out.fill(name, out, self.run(inputs))
        strides = tuple([tensor.stride() for tensor in out])
        if (kernel := self._by_strides.get(strides)) is None:
            kernel = _kernel(call, inputs, out)
            if len(self._by_strides) < MOST_KINDS:
                self._by_strides[strides] = kernel
        kernel(inputs, out)
        for tensor in out:
            torch.autograd.graph.increment_version(tensor)
        return tuple(out)


def _kernel(call: Call, inputs: Tensors, results: Tensors) -> Kernel:
    """The operation's kernel. If no backend was named and none serves it, the CPU stands in."""
    if call.backend is not None:
        return prepare_in_range(call, inputs, results)
    device = inputs[0].device

    def through_cpu(inputs: Tensors, results: Tensors) -> None:
        computed = execute(call.but(backend="cpu"), list(map(on_cpu, inputs)))
        for result, value in zip(results, computed, strict=True):
            result.copy_(value)

    try:
        kernel = prepare_in_range(call, inputs, results)
    except Unsupported as why:
        warn_of_fallback(call.operation.name, device, str(why))
        return through_cpu
    if device.type == "cpu":
        return kernel

    def on_device(inputs: Tensors, results: Tensors) -> None:
        nonlocal kernel
        try:
            return kernel(inputs, results)
        except Unsupported as why:
            warn_of_fallback(call.operation.name, device, str(why))
        kernel = through_cpu
        kernel(inputs, results)

    return on_device


def prepare(call: Call, inputs: Tensors, key: Any) -> tuple[Prepared, Tensors]:
    """Prepare a call, and remember it under a key that is not None. The inputs may be replaced."""
    if not all(map(has_memory, inputs)):
        key, inputs = None, [_with_memory(call.operation.name, x) for x in inputs]
    prepared = Prepared(call, inputs)
    if key is not None and is_addressed(inputs[0]):
        cache[key] = (prepared, *cache.get(key, ())[: MOST_KINDS - 1])
        if len(cache) > MOST_KEYS:
            cache.popitem(last=False)
    return prepared, inputs


def _with_memory(name: str, x: Tensor) -> Tensor:
    if has_memory(x):
        return x
    if _private.has("is_zero_tensor") and _private.is_zero_tensor(x):
        return torch.zeros_like(x)
    raise RuntimeError(f"{name}(): the input's storage is smaller than its shape; was it freed?")


def find(call: Call, inputs: Tensors) -> tuple[Prepared, Tensors]:
    """`prepare`, unless a checked call like this one has run before."""
    # As bytes, the parameter -0.0 differs from 0.0, and NaN equals itself.
    numbers = marshal.dumps((call.dims, call.keepdim, call.params, call.masked), 2)
    key = (None, call.operation, numbers, call.dtype, call.backend, *map(Tensor.numel, inputs))
    for prepared in cache.get(key, ()):
        if prepared.accepts(inputs):
            return prepared, inputs
    return prepare(call, inputs, key)


def execute(call: Call, inputs: Tensors, out: Tensors | None = None) -> tuple[Tensor, ...]:
    """Run a checked call on plain tensors of one device. No gradient is recorded."""
    prepared, inputs = find(call, inputs)
    return prepared.run(inputs) if out is None else prepared.write(inputs, out)

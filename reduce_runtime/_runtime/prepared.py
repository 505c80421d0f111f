"""Calls on plain tensors: the work that depends on neither addresses nor numbers, done once.

A `Checked` call serves every size. It makes a `Prepared` one for each layout of its inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from functools import partial
from marshal import dumps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from reduce_runtime import _private
from reduce_runtime._cache import entry
from reduce_runtime._runtime import out as rules_of_out
from reduce_runtime._runtime.call import Call, Outline
from reduce_runtime._runtime.execute import warn_of_fallback
from reduce_runtime._runtime.launch import Kernel, Tensors
from reduce_runtime._runtime.memory import has_memory, is_addressed, on_cpu, reach_of
from reduce_runtime._runtime.ranges import in_range
from reduce_runtime._runtime.registry import Unsupported

_CAN_ALLOCATE = _private.has("empty_strided_cpu")
_address = Tensor.data_ptr


def signature(inputs: Tensors) -> Hashable:
    """All that checks and programs depend on. Of sizes, that is only which are 0 or 1."""
    traits: list[Any] = []
    for x in inputs:
        traits += x.dtype, x.device, x.layout, x.requires_grad, x.is_conj(), x.is_neg()
        for size in x.shape:
            traits.append(size if size < 2 else 2)
    return tuple(traits)


class Checked:
    """A checked call, for inputs of one signature, and for any parameters that it `takes`."""

    def __init__(self, call: Call, inputs: Tensors) -> None:
        self.call, self.device = call, inputs[0].device
        self.requires_grad = any(x.requires_grad for x in inputs)
        #: What its gradient reads, once one has been recorded.
        self.saves: Collection[int] | None = None
        self.in_place: bool | None = None
        self.allocate, self._prepare = in_range(call, inputs)

    @classmethod
    def of(cls, call: Call, inputs: Tensors) -> Checked:
        operation = call.operation
        # As bytes, the parameter -0.0 differs from 0.0, and NaN equals itself.
        params = None if operation.takes_params else dumps(call.params, 2)
        arguments = (call.dims, call.keepdim, call.dtype, params, call.backend, call.masked)
        if not (kept := entry(operation, arguments, signature(inputs))):
            kept.append(cls(call, inputs))
        return kept[0]

    def prepared(self, inputs: Tensors, params: tuple[float, ...]) -> Prepared:
        kept = entry(self, *[(x.shape, x.stride()) for x in inputs])
        if kept and kept[0].has_run:  # otherwise its parameters may be bad ones
            return kept[0]
        same = not params or dumps(params, 2) == dumps(self.call.params, 2)
        prepared = Prepared(self, self.call if same else self.call.but(params=params))
        kept[:] = [prepared]
        return prepared

    def kernel(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        """The operation's kernel. If no backend was named and none serves it, the CPU stands in."""
        if call.backend is not None:
            return self._prepare(call, inputs, results)
        try:
            kernel = self._prepare(call, inputs, results)
        except Unsupported as why:
            return self._through_cpu(call, why)
        if inputs[0].is_cpu:
            return kernel

        def on_device(*arguments: Any) -> None:
            nonlocal kernel
            try:
                return kernel(*arguments)
            except Unsupported as why:
                kernel = self._through_cpu(call, why)
            kernel(*arguments)

        return on_device

    def _through_cpu(self, call: Call, why: Unsupported) -> Kernel:
        warn_of_fallback(call.operation.name, self.device, str(why))

        def kernel(inputs: Tensors, results: Tensors, *params: float) -> None:
            on_the_cpu = call.but(backend="cpu", params=params or call.params)
            computed = execute(on_the_cpu, list(map(on_cpu, inputs)))
            for result, value in zip(results, computed, strict=True):
                result.copy_(value)

        return kernel


class Prepared:
    """A call for inputs of one layout. It plans when it first runs.

    The `params` that its methods take replace the call's, unless there are none.
    """

    has_run = False
    #: For results that it allocates, once it has.
    kernel: Kernel
    allocators: list[Callable[[], Tensor]] | None = None
    #: What autograd remembers of it, once a gradient has been recorded.
    recording: Any = None
    _outlines: list[Outline] | None = None
    #: Of the last call in place: which inputs it wrote, its kernel, and each input's bytes.
    _in_place: tuple[list[int], Kernel, list[int]] | None = None

    def __init__(self, checked: Checked, call: Call) -> None:
        self.checked, self.call = checked, call

    def changed(self, params: tuple[float, ...]) -> tuple[float, ...]:
        """These parameters if they are not the call's own, and otherwise none."""
        return params if params and dumps(params, 2) != dumps(self.call.params, 2) else ()

    def run(self, inputs: Tensors, *params: float) -> tuple[Tensor, ...]:
        if self.allocators is None:
            results = self.checked.allocate(self.call, inputs)
            self.kernel = self.checked.kernel(self.call, inputs, results)
            self.allocators, self.has_run = list(map(_allocator, results)), True
        else:
            results = tuple([allocate() for allocate in self.allocators])
        self.kernel(inputs, results, *params)
        return results

    def write(self, inputs: Tensors, out: Tensors, *params: float) -> tuple[Tensor, ...]:
        """Run into `out`. An error leaves it as it was."""
        kernel = self._kernel_into(inputs, out)
        if kernel is None or rules_of_out.overlaps(out, inputs, bool(self.checked.in_place)):
            return rules_of_out.fill(self.call.operation.name, out, self.run(inputs, *params))
        places = [k for y in out for k, x in enumerate(inputs) if x is y]
        if [id(inputs[k]) for k in places] == list(map(id, out)):
            self._in_place = places, kernel, [reach_of(x) * x.element_size() for x in inputs]
        kernel(inputs, out, *params)
        for tensor in out:
            increment_version(tensor)
        return tuple(out)

    def write_in_place(self, inputs: Tensors, out: Tensors, params: tuple[float, ...]) -> bool:
        """Repeat the last call in place, if this is like it. Inputs need few of `out`'s checks."""
        if self._in_place is None or len(out) != len(self._in_place[0]):
            return False
        places, kernel, sizes = self._in_place
        starts = list(map(_address, inputs))
        for k, y in zip(places, out, strict=True):
            if y is not inputs[k] or y.is_inference():
                return False
            first, stop = starts[k], starts[k] + sizes[k]
            for other, start in enumerate(starts):
                if start < stop and first < start + sizes[other] and other != k:
                    return False
        kernel(inputs, out, *params)
        for tensor in out:
            increment_version(tensor)
        return True

    def _kernel_into(self, inputs: Tensors, out: Tensors) -> Kernel | None:
        """Check `out`. It is None if the results must be made first, and then copied."""
        call, checked = self.call, self.checked
        name = call.operation.name
        if self._outlines is None:
            self._outlines = call.operation.outlines(call, inputs)
        if not all(map(has_memory, out)):
            raise RuntimeError(f"{name}(): out's storage is smaller than its shape; was it freed?")
        rules_of_out.check(name, out, [y.dtype for y in self._outlines], checked.device)
        if checked.in_place is None:
            checked.in_place = call.operation.in_place(call, inputs)
        for y, outline in zip(out, self._outlines, strict=True):
            if y.shape != outline.shape or y.is_conj() or y.is_neg() or not is_addressed(y):
                return None
            if y is inputs[0] and not checked.in_place:
                return None
        if not (kept := entry(self, *[tensor.stride() for tensor in out])):
            kept.append(checked.kernel(call, inputs, out))
            self.has_run = True
        return kept[0]


def _allocator(model: Tensor) -> Callable[[], Tensor]:
    shape, strides, dtype = tuple(model.shape), model.stride(), model.dtype
    if model.is_cpu and _CAN_ALLOCATE:
        return partial(_private.empty_strided_cpu, shape, strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=model.device)


def with_memory(name: str, inputs: Tensors) -> Tensors:
    """The inputs, but that torch's zeros without memory get some."""
    if all(map(has_memory, inputs)):
        return inputs
    for x in inputs:
        if not (has_memory(x) or (_private.has("is_zero_tensor") and _private.is_zero_tensor(x))):
            raise RuntimeError(
                f"{name}(): the input's storage is smaller than its shape; was it freed?"
            )
    return [x if has_memory(x) else torch.zeros_like(x) for x in inputs]


def find(call: Call, inputs: Tensors) -> Prepared:
    """For inputs that are known to have their memory."""
    return Checked.of(call, inputs).prepared(inputs, call.params)


def execute(call: Call, inputs: Tensors, out: Tensors | None = None) -> tuple[Tensor, ...]:
    """Run a checked call on plain tensors of one device. No gradient is recorded."""
    inputs = with_memory(call.operation.name, inputs)
    prepared = find(call, inputs)
    params = prepared.changed(call.params)
    return prepared.run(inputs, *params) if out is None else prepared.write(inputs, out, *params)

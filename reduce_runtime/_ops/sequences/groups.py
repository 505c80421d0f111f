"""`rr.reduce_by`: a reduction of each group of elements."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._compiler.formula import Value
from reduce_runtime._compiler.specialize import tracing
from reduce_runtime._ops import maps
from reduce_runtime._ops.core.arguments import as_inputs, check_dim, check_int, check_tensor
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.dispatch import apply, ending_in, run
from reduce_runtime._ops.core.reduction_op import REDUCTIONS, Reduce, Row
from reduce_runtime._ops.core.scheduled_op import broadcast_shape
from reduce_runtime._ops.reductions.custom import record_of
from reduce_runtime._ops.reductions.sums import SUMS
from reduce_runtime._ops.sequences.sequence_op import SequenceOp, convert, launch_along, only_params
from reduce_runtime._reduction import Reduction, accumulator
from reduce_runtime._runtime import execute, prepared
from reduce_runtime._runtime.call import OPERATIONS, READERS, Call, Operation, Saved
from reduce_runtime._runtime.capture import is_capturing
from reduce_runtime._runtime.defaults.groups import Groups
from reduce_runtime._runtime.launch import Kernel, Launch, Tensors
from reduce_runtime._runtime.steps import broadcast_strides
from reduce_runtime.scalar import Scalar
from reduce_runtime.scalar._ir import Function


class IndexOutOfRange(IndexError, RuntimeError):
    """torch raises the one or the other, depending on the operator."""


def check_index(name: str, index: Any, error: type[Exception] = TypeError) -> None:
    check_tensor(name, "index", index)
    if index.dtype not in (torch.int32, torch.int64):
        raise error(f"{name}(): index must be int32 or int64, got {index.dtype}")


def check_bounds(name: str, bounds: Tensors, least: int, size: int, rule: str = "") -> None:
    """Of the least and the greatest index. It waits, except in a graph: there the device checks."""
    for bound in bounds:
        if is_capturing(bound.device):
            _private.assert_async(
                (bound >= least) & (bound < size), f"{name}(): index out of range"
            )
        elif not least <= (key := bound.item()) < size:
            fault = f"{rule}, got {key}" if rule else f"index {key} is out of range for size {size}"
            raise IndexOutOfRange(f"{name}(): {fault}")


def check_range(name: str, keys: Tensor, least: int, size: int, rule: str = "") -> None:
    check_bounds(name, keys.aminmax() if keys.numel() else (), least, size, rule)


def range_check(
    name: str, keys: Tensor, size: int, backend: str | None
) -> Callable[[Tensor], None]:
    """A check of keys like these."""
    if not keys.numel():
        return lambda keys: None
    strides = keys.stride()
    once = [n if stride else 1 for n, stride in zip(keys.shape, strides, strict=True)]
    repeats = once != list(keys.shape)
    call = Call(REDUCTIONS["aminmax"], tuple(range(keys.ndim)), backend=backend)
    bounds = prepared.find(call, [keys.as_strided(once, strides)])

    def check(keys: Tensor) -> None:
        found = bounds.run([keys.as_strided(once, strides) if repeats else keys])
        check_bounds(name, found, 0, size)

    return check


def groups_kernel(
    call: Call, launch: Launch, keys: Tensor, size: int, update: Function | None = None
) -> Kernel:
    strides = broadcast_strides(keys.shape, keys.stride(), len(launch.shape))
    return execute.prepare_groups(Groups(launch, strides, keys.dtype, size, update), call.backend)


def along_dim(index: Tensor, dim: int, rank: int) -> Tensor:
    """A vector of keys, as it broadcasts along `dim`."""
    return index.view([1] * dim + [index.numel()] + [1] * (rank - dim - 1))


def batch_of(inputs: Tensors) -> list[Tensor]:
    """Under vmap, the inputs with the batch dim that any of them has."""
    size = max([x.shape[0] for x in inputs if x.shape[0] != 1], default=1)
    return [x.expand(size, *x.shape[1:]) for x in inputs]


class _Grouped(SequenceOp):
    """After the reduction's inputs come keys that broadcast to them, and then a dummy tensor.

    The dummy's last size is the number of groups, which may thus be symbolic in a graph.
    """

    word, extra = "@reduce_by", 2

    def _specialized(self, call: Call, inputs: Tensors) -> Any:
        return self.record.specialized(call.but(masked=True), inputs[:-1])

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        shape = list(broadcast_shape(inputs[:-1]))
        shape[call.dims[0]] = inputs[-1].shape[-1]
        dtypes = self._specialized(call, inputs).results
        return tuple([inputs[0].new_empty(shape, dtype=dtype) for dtype in dtypes])

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        *values, keys, dummy = inputs
        launch = launch_along(call, self._specialized(call, inputs).program, values, results)
        size = dummy.shape[-1]
        reduce = execute.on_numbers(groups_kernel(call, launch, keys, size), launch.program)
        reduce = execute.on_operands(reduce, inputs, results)
        check = range_check(self.name, keys, size, call.backend)

        def kernel(inputs: Tensors, results: Tensors, *params: float) -> None:
            check(inputs[-2])
            reduce(inputs[:-1], results, *params)

        return kernel

    def batched(self, call: Call, inputs: Tensors) -> tuple[Call, Tensors]:
        return super().batched(call, batch_of(inputs))

    def saves(self, call: Call, inputs: Tensors, results: Tensors) -> Collection[int]:
        return [len(inputs) - 2] if self.record.name == "sum" else range(len(inputs) - 1)

    def gradients(
        self, saved: Saved, grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        call, keys = saved.call, saved.kept[saved.inputs - 2]
        if self.record.name == "sum" and self.record.key:
            return self.fit_gradients(saved, [spread(call, grads[0], keys)], needed)
        inputs = self.in_compute_type(saved)
        wide = [g if g is None else convert(g, accumulator(g.dtype), call) for g in grads]
        row = _Group(saved, inputs)
        seeds = [g if g is None else row.read(spread(call, g, keys)) for g in wide]
        terms = row.evaluate(lambda: self.record.element_gradients(row, seeds))
        return self.fit_gradients(saved, terms, needed)

    def tangents(self, saved: Saved, tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        row = _Group(saved, self.in_compute_type(saved))
        moves = dict(enumerate(map(row.read, self.in_compute_type(saved, tangents))))
        terms = row.evaluate(lambda: self.record.element_tangents(row, moves))
        return self.fit_tangents(saved, [row.collect(SUMS, term)[0] for term in terms])


class _Spread(Operation):
    """Each element gets its group's value. The inputs are those values and the keys."""

    name = key = "spread"

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        (values, keys), (dim,) = inputs, call.dims
        return (values.new_empty((*values.shape[:dim], keys.shape[dim], *values.shape[dim + 1 :])),)

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        (dim,), shape = call.dims, results[0].shape

        def kernel(inputs: Tensors, results: Tensors) -> None:
            values, keys = inputs[0].detach(), inputs[1]
            if keys.numel() == shape[dim]:
                torch.index_select(values, dim, keys.flatten(), out=results[0])
            else:
                torch.gather(values, dim, keys.long().expand(shape), out=results[0])

        return kernel

    def batched(self, call: Call, inputs: Tensors) -> tuple[Call, Tensors]:
        return super().batched(call, batch_of(inputs))

    def saves(self, call: Call, inputs: Tensors, results: Tensors) -> Collection[int]:
        return [1]

    def gradients(
        self, saved: Saved, grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        size = saved.outlines[0].shape[saved.call.dims[0]]
        return collect(saved.call, SUMS, [grads[0]], saved.kept[1], size)[0], None

    def tangents(self, saved: Saved, tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        return [spread(saved.call, tangents[0], saved.kept[1])]


OPERATIONS[_Spread.key] = _SPREAD = _Spread()
READERS[_Grouped.word] = _Grouped.read


def _dummy(keys: Tensor, size: int) -> Tensor:
    return keys.new_empty(()).expand(size)


def spread(call: Call, values: Tensor, keys: Tensor) -> Tensor:
    return run(Call(_SPREAD, call.dims, backend=call.backend), (values, keys))[0]


def collect(
    call: Call, record: Reduce, values: Tensors, keys: Tensor, size: int
) -> tuple[Tensor, ...]:
    """Another grouped reduction, along the dim of a call and on its backend."""
    params = call.params if record.params else ()
    grouped = _Grouped.of_record(record, "reduce_by")
    inputs = (*values, keys, _dummy(keys, size))
    return run(Call(grouped, call.dims, True, None, params, call.backend), inputs)


class _Group(Row):
    """An element's group, as the row of a reduction's rule.

    The rule is traced once, as a map. Whatever it asks about the group is computed there and then,
    by a grouped reduction that is spread back over the elements, and becomes an input of that map.
    """

    is_plain = staticmethod(lambda: False)

    def __init__(self, saved: Saved, inputs: Tensors) -> None:
        self.call, self.keys = saved.call, saved.kept[saved.inputs - 2]
        self.size = saved.outlines[-1].shape[self.call.dims[0]]
        self.trace = maps.MapTrace([x.dtype for x in inputs], len(self.call.params))
        #: The tensor of each input of the map.
        self.tensors = list(inputs)
        self.inputs, self.params, self.mask = self.trace.inputs, self.trace.params, None
        self.x = self.inputs[0]

    def read(self, tensor: Tensor) -> Value:
        self.tensors.append(tensor)
        return self.trace.add_inputs([tensor.dtype])[0]

    def evaluate(self, values: Callable[[], Iterable[Value]]) -> Tensors:
        with tracing(self.trace.floats, self.trace.stand_in):
            formula = maps.formula_of(self.trace.key(list(values())))
        call = self.call
        return apply(formula, tuple(self.tensors), (), True, None, call.params, None, call.backend)

    def collect(self, record: Reduce, *values: Tensor) -> Tensors:
        return collect(self.call, record, values, self.keys, self.size)

    def _of_group(self, record: Reduce, values: Tensor) -> Tensor:
        return spread(self.call, self.collect(record, values)[0], self.keys)

    @cached_property
    def results(self) -> list[Value]:  # type: ignore[override]
        """Computed again, since the stored ones may have been rounded to 16 bits."""
        results = self.collect(self.call.operation.record, *self.tensors[: len(self.inputs)])
        return [self.read(spread(self.call, y, self.keys)) for y in results]

    def position(self) -> Scalar:
        (dim,), x = self.call.dims, self.tensors[0]
        return self.read(along_dim(torch.arange(x.shape[dim], device=x.device), dim, x.ndim))

    def count(self, chosen: Scalar | None = None) -> Scalar:
        ones = torch.ones_like(self.keys) if chosen is None else self.evaluate(lambda: [chosen])[0]
        return self.read(self._of_group(SUMS, ones).to(self.tensors[0].dtype.to_real()))

    def reduce(self, record: Reduce, value: Value) -> Value:
        return self.read(self._of_group(record, *self.evaluate(lambda: [value])))


@takes_arrays
def reduce_by(
    reduction: str | Reduction,
    input: Tensor | Sequence[Tensor],
    index: Tensor,
    size: int,
    dim: int = 0,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    backend: str | None = None,
    **params: Any,
) -> Any:
    """Reduce each of `size` groups along `dim`. `index` has each position's group, in any order.

    Result k has the bits of the reduction of the elements where `index == k`. The call waits for
    the device, to check the index.
    """
    name, record = "reduce_by", record_of(reduction)
    inputs, numbers = as_inputs(name, input), only_params(name, record, params)
    for x in inputs:
        check_tensor(name, "input", x)
    check_index(name, index)
    size = check_int(name, "size", size)
    if size < 0:
        raise ValueError(f"{name}(): size must not be negative, got {size}")
    shape = broadcast_shape(inputs)
    if not shape:
        raise IndexError(f"{name}(): the input needs at least one dim")
    dim = check_dim(name, dim, len(shape))
    if index.ndim != 1 or index.shape[0] != shape[dim]:
        raise RuntimeError(
            f"{name}(): index must have one entry for each of the {shape[dim]} positions along "
            f"dim {dim}, but has shape {tuple(index.shape)}"
        )
    keys = along_dim(ending_in(index, (shape[dim],)).resolve_neg(), dim, len(shape))
    tensors = (*inputs, keys, _dummy(index, size))
    operation = _Grouped.of_record(record, name)
    return record.interface.wrap(apply(operation, tensors, dim, True, dtype, numbers, out, backend))

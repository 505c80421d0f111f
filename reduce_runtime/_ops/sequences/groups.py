"""`rr.reduce_by`: a reduction of each group of elements.

Its gradient is the reduction's own rule. Whatever that asks of an element's row is one more grouped
reduction, which is then spread back over the group.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import Value
from reduce_runtime._ops import maps
from reduce_runtime._ops.core.arguments import as_inputs, check_dim, check_int, check_tensor
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.dispatch import apply, ending_in, run
from reduce_runtime._ops.core.reduce import REDUCTIONS, Reduce, record_of
from reduce_runtime._ops.core.traced import broadcast_shape
from reduce_runtime._ops.reductions.sums import SUMS
from reduce_runtime._ops.sequences.along import (
    Along,
    convert,
    for_inputs,
    for_results,
    launch_along,
    take_params,
)
from reduce_runtime._reduction import Reduction, accumulator
from reduce_runtime._runtime import execute, prepared
from reduce_runtime._runtime.call import OPERATIONS, READERS, Call, Operation, Saved
from reduce_runtime._runtime.defaults.groups import Groups
from reduce_runtime._runtime.launch import Kernel, Launch, Tensors
from reduce_runtime._runtime.sequences import prepare_groups
from reduce_runtime._runtime.steps import broadcast_strides
from reduce_runtime.scalar import Scalar
from reduce_runtime.scalar._ir import Function


class IndexOutOfRange(IndexError, RuntimeError):
    """torch raises the one or the other, depending on the operator."""


def check_index(name: str, index: Any, error: type[Exception] = TypeError) -> None:
    check_tensor(name, "index", index)
    if index.dtype not in (torch.int32, torch.int64):
        raise error(f"{name}(): index must be int32 or int64, got {index.dtype}")


def range_check(
    name: str, keys: Tensor, size: int, backend: str | None
) -> Callable[[Tensor], None]:
    """A check of keys like these, which waits for their device."""
    if not keys.numel():
        return lambda keys: None
    strides = keys.stride()
    once = [n if stride else 1 for n, stride in zip(keys.shape, strides, strict=True)]
    repeats = once != list(keys.shape)
    call = Call(REDUCTIONS["aminmax"], tuple(range(keys.ndim)), backend=backend)
    bounds, _ = prepared.find(call, [keys.as_strided(once, strides)])

    def check(keys: Tensor) -> None:
        for bound in bounds.run([keys.as_strided(once, strides) if repeats else keys]):
            if not 0 <= (key := bound.item()) < size:
                raise IndexOutOfRange(f"{name}(): index {key} is out of range for size {size}")

    return check


def groups_kernel(
    call: Call, launch: Launch, keys: Tensor, size: int, update: Function | None = None
) -> Kernel:
    strides = broadcast_strides(keys.shape, keys.stride(), len(launch.shape))
    return prepare_groups(Groups(launch, strides, keys.dtype, size, update), call.backend)


def along_dim(index: Tensor, dim: int, rank: int) -> Tensor:
    """A vector of keys, as it broadcasts along `dim`."""
    return index.view([1] * dim + [index.numel()] + [1] * (rank - dim - 1))


def batch_of(inputs: Tensors) -> list[Tensor]:
    """Under vmap, the inputs with the batch dim that any of them has."""
    size = max([x.shape[0] for x in inputs if x.shape[0] != 1], default=1)
    return [x.expand(size, *x.shape[1:]) for x in inputs]


class _Grouped(Along):
    """After the reduction's inputs come keys that broadcast to them, and a blank of the groups.

    The number of groups is that blank's last size, so that it may be symbolic in a graph.
    """

    word, extra = "@reduce_by", 2

    def _specialized(self, call: Call, inputs: Tensors) -> Any:
        return self.of.specialized(call.but(masked=True), inputs[:-1])

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        shape = list(broadcast_shape(inputs[:-1]))
        shape[call.dims[0]] = inputs[-1].shape[-1]
        dtypes = self._specialized(call, inputs).results
        return tuple([inputs[0].new_empty(shape, dtype=dtype) for dtype in dtypes])

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        *values, keys, blank = inputs
        launch = launch_along(call, self._specialized(call, inputs).program, values, results)
        size = blank.shape[-1]
        reduce = execute.on_operands(groups_kernel(call, launch, keys, size), inputs, results)
        check = range_check(self.name, keys, size, call.backend)

        def kernel(inputs: Tensors, results: Tensors) -> None:
            check(inputs[-2])
            reduce(inputs[:-1], results)

        return kernel

    def batched(self, call: Call, inputs: Tensors) -> tuple[Call, Tensors]:
        return super().batched(call, batch_of(inputs))

    def saves(self, call: Call, inputs: Tensors, results: Tensors) -> Collection[int]:
        return [len(inputs) - 2] if self.of.name == "sum" else range(len(inputs) - 1)

    def gradients(
        self, saved: Saved, grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        call, keys = saved.call, saved.kept[saved.inputs - 2]
        if self.of.name == "sum" and self.of.key:
            return for_inputs(saved, [spread(call, grads[0], keys)], needed)
        members = _Members(saved, self.in_compute_type(saved))
        given = {
            k: convert(g, accumulator(g.dtype), call) for k, g in enumerate(grads) if g is not None
        }

        def pull(row: Any, *seeds: Value) -> list[Value]:
            pairs = [(self.of.derivative[k], g) for k, g in zip(given, seeds, strict=True)]
            return [_total([rules[k](row, g) for rules, g in pairs]) for k in range(self.of.inputs)]

        seeds = [spread(call, g, keys) for g in given.values()]
        return for_inputs(saved, members.evaluate(pull, seeds), needed)

    def tangents(self, saved: Saved, tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        def push(row: Any, *moves: Value) -> list[Value]:

            return [
                _total([self.of.tangent_term(rules, row, k, t) for k, t in enumerate(moves)])
                for rules in self.of.derivative
            ]

        members = _Members(saved, self.in_compute_type(saved))
        terms = members.evaluate(push, self.in_compute_type(saved, tangents))
        return for_results(saved, [members.collect(SUMS, term)[0] for term in terms])


def _total(terms: Sequence[Value]) -> Value:
    return sum(terms[1:], terms[0])


class _Spread(Operation):
    """Each element gets its group's value. The inputs are those values and the keys."""

    name = key = "spread"

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        return call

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


def _blank(keys: Tensor, size: int) -> Tensor:
    return keys.new_empty(()).expand(size)


def spread(call: Call, values: Tensor, keys: Tensor) -> Tensor:
    return run(Call(_SPREAD, call.dims, backend=call.backend), (values, keys))[0]


def collect(
    call: Call, record: Reduce, values: Tensors, keys: Tensor, size: int
) -> tuple[Tensor, ...]:
    """Another grouped reduction, along the dim of a call and on its backend."""
    params = call.params if record.params else ()
    grouped = Call(
        _Grouped.of_record(record, "reduce_by"), call.dims, True, None, params, call.backend
    )
    return run(grouped, (*values, keys, _blank(keys, size)))


class _Question(Exception):
    """A rule needs a value of the whole group. `answer` gets it, from a tensor of any `value`."""

    def __init__(self, answer: Callable[..., Tensor], value: Value = None) -> None:
        self.answer, self.value = answer, value


class _Members:
    """The elements of all groups, in the compute type."""

    def __init__(self, saved: Saved, inputs: Tensors) -> None:
        self.call, self.inputs, self.keys = saved.call, inputs, saved.kept[saved.inputs - 2]
        self.size = saved.outlines[-1].shape[self.call.dims[0]]

    def collect(self, record: Reduce, *values: Tensor) -> Tensors:
        return collect(self.call, record, values, self.keys, self.size)

    @cached_property
    def results(self) -> Tensors:
        """Computed again, since the stored ones may have been rounded to 16 bits."""
        return self.collect(self.call.operation.of, *self.inputs)

    def result(self, number: int) -> Tensor:
        return spread(self.call, self.results[number], self.keys)

    def positions(self) -> Tensor:
        (dim,), x = self.call.dims, self.inputs[0]
        return along_dim(torch.arange(x.shape[dim], device=x.device), dim, x.ndim)

    def reduced(self, record: Reduce, values: Tensor) -> Tensor:
        return spread(self.call, self.collect(record, values)[0], self.keys)

    def counted(self, chosen: Tensor | None = None) -> Tensor:
        ones = torch.ones_like(self.keys) if chosen is None else chosen
        return self.reduced(SUMS, ones).to(self.inputs[0].dtype.to_real())

    def evaluate(self, function: Callable[..., list[Value]], given: Tensors) -> Tensors:
        """`function(row, *given)` for each element: a map for each question, and one more."""
        tensors, inputs, asked = [*self.inputs, *given], len(self.inputs), list[_Question]()
        first_answer = len(tensors)

        def attempt(*values: Value, **params: Scalar) -> list[Value]:
            row = _Row(self, values[:inputs], values[first_answer:], list(params.values()))
            try:
                return function(row, *values[inputs:first_answer])
            except _Question as question:
                if question.value is None:
                    raise
                asked.append(question)
                return [question.value]

        params: dict[str, Any] = {f"p{k}": value for k, value in enumerate(self.call.params)}
        while True:
            try:
                computed = maps.map(attempt, *tensors, backend=self.call.backend, **params)
            except _Question as question:
                tensors.append(question.answer())
                continue
            if not asked:
                return as_inputs("reduce_by", computed)
            tensors.append(asked.pop().answer(computed))


class _Row:
    """Stands in for `reduce.Row`. It raises the first question that has no answer yet."""

    mask = None
    is_plain = staticmethod(lambda: False)

    def __init__(self, members: _Members, inputs: Any, answers: Any, params: list[Scalar]) -> None:
        self.members, self.answers = members, iter(answers)
        self.inputs, self.x, self.params = inputs, inputs[0], params

    def _ask(self, answer: Callable[..., Tensor], value: Value = None) -> Value:
        for known in self.answers:
            return known
        raise _Question(answer, value)

    @cached_property
    def results(self) -> list[Value]:
        numbers = range(len(self.members.results))
        return [self._ask(partial(self.members.result, k)) for k in numbers]

    def position(self) -> Value:
        return self._ask(self.members.positions)

    def count(self, chosen: Scalar | None = None) -> Value:
        return self._ask(self.members.counted, chosen)

    def reduce(self, record: Reduce, value: Value) -> Value:
        return self._ask(partial(self.members.reduced, record), value)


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
    inputs, numbers = as_inputs(name, input), take_params(name, record, params)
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
    tensors = (*inputs, keys, _blank(index, size))
    operation = _Grouped.of_record(record, name)
    return record.wrap(apply(operation, tensors, dim, True, dtype, numbers, out, backend))

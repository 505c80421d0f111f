"""Attention in which a query's bits depend only on the keys and values that it sees."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._ops.core.arguments import check_floating, check_number, check_tensor
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.dispatch import apply, run
from reduce_runtime._ops.nn.attention.backward import prepare_backward
from reduce_runtime._ops.nn.attention.blocks import Operands, Options
from reduce_runtime._ops.nn.attention.dense import Dense
from reduce_runtime._ops.nn.attention.forward import prepare_forward
from reduce_runtime._ops.nn.matmul import broadcast, check_one_dtype, stored_whole, sum_to
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.call import OPERATIONS, Call, Operation, Saved
from reduce_runtime._runtime.launch import Kernel, Tensors
from reduce_runtime._runtime.modes import is_plain
from reduce_runtime._runtime.prepared import execute

_NAME = "scaled_dot_product_attention"
#: The bytes of unrounded gradients that a device holds beside a block's scores.
_MOST_UNROUNDED = 384 << 20


def _is_grouped(call: Call) -> bool:
    return bool(call.params[3])


def _batch(inputs: Tensors, grouped: Any) -> list[int]:
    """The result's batch dims. Grouped keys and values have fewer heads than that."""
    shapes = [tuple(x.shape[:-2]) for x in inputs]
    if grouped:
        shapes[1:3] = [(*shape[:-1], 1) for shape in shapes[1:3]]
    return broadcast(_NAME, "batches of", *shapes)


def _check_operands(inputs: Tensors, grouped: Any) -> None:
    query, key, value = inputs
    check_one_dtype(_NAME, inputs)
    check_floating(_NAME, query.dtype)
    shapes = [tuple(x.shape) for x in inputs]
    if min(query.ndim, key.ndim, value.ndim) < (3 if grouped else 2):
        raise RuntimeError(f"{_NAME}(): too few dims in the query, key and value of {shapes}")
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(
            f"{_NAME}(): query and key must have equal features, and key and value equal lengths, "
            f"got {shapes}"
        )
    if grouped and any(not x.shape[-3] or query.shape[-3] % x.shape[-3] for x in (key, value)):
        raise RuntimeError(f"{_NAME}(): the heads of key and value must divide those of the query")


def _with_equal_heads(call: Call, inputs: Tensors, results: Tensors) -> None:
    """Run it on grouped keys and values that are repeated until they have equally many heads."""
    query, key, value, *rest = inputs
    heads = math.lcm(key.shape[-3], value.shape[-3])
    key, value = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (key, value))
    execute(call, [query, key, value, *rest], results)


def _with_batch(x: Tensor, batch: Sequence[int]) -> Tensor:
    return x if x.shape[:-2] == batch else x.expand(*batch, -1, -1)


def _pairs(inputs: Tensors, grouped: Any) -> list[int]:
    """The shape of the weights."""
    return [*_batch(inputs[:3], grouped), inputs[0].shape[-2], inputs[1].shape[-2]]


class _Attention(Operation):
    """Takes the tensors of `Operands` that are not None."""

    name = _NAME
    key = "attention"
    params = ("scale", "dropout_p", "is_causal", "enable_gqa")

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        scale, dropout, causal, grouped = call.params
        _check_operands(inputs[:3], grouped)
        if (mask := Operands.of(inputs, dropout).mask) is not None:
            if mask.dtype not in (torch.bool, torch.float32, inputs[0].dtype):
                raise RuntimeError(
                    f"{_NAME}(): attn_mask must be bool, float32 or the query's {inputs[0].dtype}, "
                    f"got {mask.dtype}"
                )
            pairs = _pairs(inputs, grouped)
            if broadcast(_NAME, "weights and attn_mask of", pairs, mask.shape) != pairs:
                raise RuntimeError(f"{_NAME}(): attn_mask is larger than the weights' {pairs}")
        _batch(inputs[:3], grouped)
        if scale is None:
            scale = 1 / math.sqrt(operator.index(inputs[0].shape[-1]) or 1)
        scale = check_number(_NAME, "scale", scale)
        return call.but(params=(scale, float(dropout), float(causal), float(grouped)))

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        _check_operands(inputs[:3], _is_grouped(call))  # a graph may meet other tensors
        query, _, value = inputs[:3]
        shape = [*_batch(inputs, _is_grouped(call)), query.shape[-2], value.shape[-1]]
        same = list(query.shape) == shape and query.stride(-1) == 1
        return (torch.empty_like(query) if same else query.new_empty(shape),)

    def _options(self, call: Call) -> Options:
        scale, dropout, causal, _ = call.params
        return Options(scale, 1 / (1 - dropout or 1), 1 - dropout, bool(causal), call.backend)

    def _views(self, call: Call, inputs: Tensors, others: Tensors) -> tuple[Any, list[Tensor]]:
        """All with the result's batch dims, in which the heads that share a key have their own."""
        query, key, value, *pairs = inputs
        batch = others[0].shape[:-2]
        pairs = [x.expand(*batch, query.shape[-2], key.shape[-2]) for x in pairs]
        by_query = [_with_batch(query, batch), *pairs, *others]
        if _is_grouped(call):
            by_query = [x.unflatten(-3, (key.shape[-3], -1)) for x in by_query]
            key, value, batch = key.unsqueeze(-3), value.unsqueeze(-3), by_query[0].shape[:-2]
        query, *rest = by_query
        pairs, others = rest[: len(pairs)], rest[len(pairs) :]
        key, value = _with_batch(key, batch), _with_batch(value, batch)
        return Operands.of([query, key, value, *pairs], call.params[1]), others

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        if 0 in (*results[0].shape[:-1], *inputs[2].shape[-2:]):
            return _zero
        if _is_grouped(call) and inputs[1].shape[-3] != inputs[2].shape[-3]:
            return functools.partial(_with_equal_heads, call)
        return self._kernel(call, inputs, results)

    def _kernel(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        views = functools.partial(self._views, call)
        return prepare_forward(views, self._options(call), inputs, results)

    def saves(self, call: Call, inputs: Tensors, results: Tensors) -> Collection[int]:
        return range(len(inputs))

    def gradients(
        self, saved: Saved, grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        call, (inputs, _) = saved.call, saved.tensors()
        call, inputs = call.but(operation=_GRADIENTS[any(needed[3:])]), [*inputs, grads[0]]
        if not any(needed[3:]) and _is_worth_pieces(inputs):
            results = [
                torch.empty_like(x, memory_format=torch.contiguous_format) for x in inputs[:3]
            ]
            _in_pieces(call, inputs, results)
            return [*results, *[None] * (len(needed) - 3)]
        found, inputs = run(call, inputs), inputs[:-1]
        return _summed(call, found, inputs, needed)

    def _dense(self, call: Call, inputs: Tensors, tangents: Sequence[Tensor | None]) -> Dense:
        operands = Operands.of(inputs, call.params[1])
        return Dense(operands, tangents, self._options(call), _is_grouped(call))

    def tangents(self, saved: Saved, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        call, (inputs, (y,)) = saved.call, saved.tensors()
        return [sum_to(self._dense(call, inputs, tangents).of_result(), y, call.backend)]


def _summed(call: Call, found: Tensors, inputs: Tensors, needed: Sequence[bool]) -> list[Any]:
    """Each input's gradient, from the first inputs' unrounded ones that span the whole batch."""
    gradients: list[Tensor | None] = [None] * len(inputs)
    for k, (g, x) in enumerate(zip(found, inputs, strict=False)):
        if needed[k] and _is_grouped(call) and k in (1, 2):
            by_group = g.unflatten(-3, (x.shape[-3], -1))
            gradients[k] = sum_to(by_group, x.unsqueeze(-3), call.backend).squeeze(-3)
        elif needed[k]:
            gradients[k] = sum_to(g, x, call.backend)
    return gradients


def _unrounded_bytes(inputs: Tensors) -> int:
    query, key, value = inputs[:3]
    rows = query.shape[-2] * query.shape[-1] + key.shape[-2] * (key.shape[-1] + value.shape[-1])
    return math.prod(query.shape[:-2]) * rows * accumulator(query.dtype).itemsize


def _is_worth_pieces(inputs: Tensors) -> bool:
    """Whether unrounded gradients would crowd a device, and only heads share keys and values."""
    query, key, value = inputs[:3]
    if query.is_cpu or not all(map(is_plain, inputs)) or not 2 < query.ndim == key.ndim:
        return False
    alike = query.shape[:-3] == key.shape[:-3] and key.shape[:-2] == value.shape[:-2]
    extra = _unrounded_bytes(inputs) - sum([x.nbytes for x in inputs[:3]])
    return alike and query.shape[-3] >= key.shape[-3] and extra > _MOST_UNROUNDED


def _in_pieces(call: Call, inputs: Tensors, results: Tensors) -> None:
    """Write the three gradients, for a few samples or heads of keys at a time."""
    key, size = inputs[1], _unrounded_bytes(inputs)
    dim = next((dim for dim in range(-key.ndim, -2) if key.shape[dim] > 1), None)
    if dim is None or size <= _MOST_UNROUNDED:
        found = _summed(call, run(call, inputs), inputs[:3], [True] * 3)
        for result, gradient in zip(results, found, strict=True):
            result.copy_(gradient)
        return
    count = key.shape[dim]
    step, pieces = max(count * _MOST_UNROUNDED // size, 1), []
    for x in (*inputs, *results):
        is_cut = x.ndim >= -dim and x.shape[dim] > 1
        pieces.append(x.split(step * x.shape[dim] // count, dim) if is_cut else [x] * count)
    for piece in zip(*pieces, strict=False):
        _in_pieces(call, piece[:-3], piece[-3:])


def _zero(inputs: Tensors, results: Tensors) -> None:
    for result in results:
        result.zero_()


class _Gradient(_Attention):
    """Also takes the result's gradient. Its results are unrounded and span the whole batch."""

    def __init__(self, key: str, results: int) -> None:
        self.key, self.results = key, results

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        query, key, value = inputs[:3]
        batch, dtype = _batch(inputs, _is_grouped(call)), accumulator(query.dtype)
        ends = [
            query.shape[-2:],
            key.shape[-2:],
            value.shape[-2:],
            (query.shape[-2], key.shape[-2]),
        ]
        return tuple([query.new_empty((*batch, *end), dtype=dtype) for end in ends[: self.results]])

    def _kernel(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        def views(inputs: Tensors, results: Tensors) -> tuple[Operands, Tensors]:
            gradient = inputs[-1].expand(*results[0].shape[:-1], -1)
            return self._views(call, inputs[:-1], [gradient, *results])

        kernel = prepare_backward(views, self._options(call), inputs, results)
        return lambda inputs, results: kernel([*inputs[:-1], stored_whole(inputs[-1])], results)

    def gradients(
        self, saved: Saved, grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """A Hessian is symmetric, so these are tangents, in the direction of `grads`."""
        call, ((*inputs, seed), _) = saved.call, saved.tensors()
        dense = self._dense(call, inputs, grads)
        of_seed = sum_to(dense.of_result(), seed, call.backend) if needed[-1] else None
        return [*_summed(call, dense.of_gradients(seed), inputs, needed), of_seed]

    def tangents(self, saved: Saved, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        call, ((*inputs, seed), _) = saved.call, saved.tensors()
        found = self._dense(call, inputs, tangents[:-1]).of_gradients(seed)[: self.results]
        if tangents[-1] is None:
            return found
        return [a + b for a, b in zip(found, run(call, [*inputs, tangents[-1]]), strict=True)]


_ATTENTION = _Attention()
_GRADIENTS = (_Gradient("attention_gradient", 3), _Gradient("attention_gradient_with_bias", 4))
OPERATIONS.update({operation.key: operation for operation in (_ATTENTION, *_GRADIENTS)})


def stored_dropout(query: Tensor, shape: Sequence[int], p: float) -> Tensors:
    """The pairs that torch's dropout keeps. The override's `random` group gives their counters."""
    ones = query.new_ones(shape, dtype=accumulator(query.dtype))
    return [torch.native_dropout(ones, p, True)[0] != 0]  # Ascend packs the mask


@takes_arrays
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`F.scaled_dot_product_attention`, in which a hidden key has no place in any sum.

    A float mask hides a key if it is at most -2^24 or its dtype's lowest, or if it is at most
    -9,984 and at least 1,024 below the query's largest. A query with no keys gives zeros.
    """
    inputs: tuple[Tensor, ...] = (query, key, value)
    if attn_mask is not None:
        inputs += (attn_mask,)
    if dropout_p:
        if not 0 < check_number(_NAME, "dropout_p", dropout_p) <= 1:
            raise RuntimeError(f"{_NAME}(): dropout_p must be from 0 to 1, got {dropout_p}")
        for argument, x in zip(("query", "key", "value"), inputs, strict=False):
            check_tensor(_NAME, argument, x)
        _check_operands(inputs[:3], enable_gqa)
        inputs += tuple(stored_dropout(query, _pairs(inputs, enable_gqa), dropout_p))
    params = (scale, dropout_p, bool(is_causal), bool(enable_gqa))
    return apply(_ATTENTION, inputs, (), True, None, params, None, backend)[0]

"""The part of the group `matmul` that torch builds from other operators, in more than one way.

torch chooses by the shapes, so a row alone and in a batch would get different formulas. Each
operator here has one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from reduce_runtime._ops.core.dispatch import reshaped
from reduce_runtime._ops.nn.matmul import distances
from reduce_runtime._override.operators import Operator
from reduce_runtime._override.routes.route import Check, from_parts, on_top

_rebuilt = functools.partial(from_parts, above_autograd=True, above_vmap=True)
_EINSUM, _PACKED_LSTM = Operator("aten::einsum"), Operator("aten::lstm.data")


def _left_to_right(matrices: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.matmul, matrices) if matrices[1:] else matrices[0].clone()


def _has_many_results(a: Tensor, b: Tensor, dims_a: Any, dims_b: Any, **outs: Any) -> bool:
    """torch's `tensordot` is then a matmul. For one result it may round each product."""
    sides = ((a, dims_a), (b, dims_b))
    return any(x.ndim - x.shape.count(1) > sum(x.shape[d] != 1 for d in dims) for x, dims in sides)


def _tensordot(a: Tensor, b: Tensor, dims_a: list[int], dims_b: list[int]) -> Tensor:
    for i, j in zip(dims_a, dims_b, strict=True):
        if b.shape[j] == 1:
            a = a.sum(i, True, dtype=a.dtype)
        elif a.shape[i] == 1:
            b = b.sum(j, True, dtype=b.dtype)
    front = list(range(len(dims_a)))
    y = a.movedim(dims_a, front).flatten() @ b.movedim(dims_b, front).flatten()
    return reshaped(y, [1] * (a.ndim + b.ndim - 2 * len(front)))


def _lstm_layer(
    x: Tensor, h: Tensor, c: Tensor, weights: Sequence[Any], biased: bool, order: int
) -> tuple[Tensor, Tensor, Tensor]:
    """One direction of one layer: its outputs, and its last two states."""
    w_ih, w_hh, *rest = weights
    (b_ih, b_hh), projection = (rest[:2], rest[2:]) if biased else ([None, None], rest)
    outputs = []
    for step in linear(x, w_ih, b_ih).unbind()[::order]:
        admit, forget, cell, emit = linear(h, w_hh, b_hh).add_(step).unsafe_chunk(4, 1)
        admit, forget, cell = admit.sigmoid_(), forget.sigmoid_(), cell.tanh_()
        emit, c = emit.sigmoid_(), (forget * c).add_(admit * cell)
        h = emit * c.tanh()
        h = h @ projection[0].T if projection else h
        outputs.append(h)
    return torch.stack(outputs[::order]), h, c


def _lstm(x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], *options: Any) -> Any:
    """torch's own steps. It would prefer oneDNN's kernel, and only a global switch stops that."""
    biased, layers, dropout, training, bidirectional, batch_first = options
    orders = (1, -1) if bidirectional else (1,)
    count, last = len(weights) // (layers * len(orders)), list[Any]()
    by_layer = [weights[at : at + count] for at in range(0, len(weights), count)]
    if not len(states[0]) == len(states[1]) == len(by_layer):
        raise RuntimeError(f"lstm(): it needs {len(by_layer)} states, one for each set of weights")
    starts = list(zip(states[0].unbind(), states[1].unbind(), by_layer, strict=True))
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, training) if layer else x, []
        for order in orders:
            y, *ends = _lstm_layer(x, *starts[len(last)], biased, order)
            outputs.append(y)
            last.append(ends)
        x = torch.cat(outputs, -1) if bidirectional else y
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


def _packed_lstm(x: Tensor, batch_sizes: Tensor, *args: Any) -> Any:
    """torch takes sequences of one length as a plain batch."""
    if len(set(batch_sizes.tolist())) != 1:
        return _PACKED_LSTM.run_generic(x, batch_sizes, *args)
    y, *last = _lstm(x.unflatten(0, (len(batch_sizes), -1)), *args, False)
    return reshaped(y, (len(x), -1)), *last


ROUTES = {
    **dict.fromkeys(["linalg_multi_dot", "chain_matmul"], _rebuilt(_left_to_right)),
    # With opt_einsum installed, torch.einsum passes the order that is cheapest for these shapes.
    "einsum": _rebuilt(
        lambda equation, operands, path: _EINSUM.run_generic(equation, operands),
        leaves=lambda equation, operands, path=None: path is None,
        check=Check.NONE,
    ),
    "tensordot": _rebuilt(_tensordot, leaves=_has_many_results),
    # From 26 rows on, torch takes a formula of matmuls. Mode 1 asks for it at any size.
    "cdist": on_top(
        lambda a, b, *_: distances(a, b), leaves=lambda a, b, p=2, mode=None: p != 2 or mode == 1
    ),
    "lstm.input": from_parts(_lstm, above_autograd=True, check=Check.NONE),
    "lstm.data": from_parts(_packed_lstm, above_autograd=True, check=Check.NONE),
}

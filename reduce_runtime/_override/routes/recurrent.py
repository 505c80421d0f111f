"""Recurrent layers and cells, in the group `matmul`, as the steps of torch's plain CPU code.

torch would choose cuDNN, oneDNN or a fused cell by the device. The order of the calls here decides
the order in which autograd adds gradients, and so their bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from reduce_runtime._ops.core.dispatch import reshaped
from reduce_runtime._override.routes.route import Check, check_shape, from_parts

#: The hidden state, and for an LSTM also the cell state.
State = Sequence[Tensor]
#: The next state, from the linear layers of the input and of the hidden state, and the last state.
Step = Callable[..., State]


def _lstm(of_input: Tensor, of_hidden: Tensor, h: Tensor, c: Tensor) -> State:
    admit, forget, cell, emit = (of_hidden + of_input).unsafe_chunk(4, 1)
    admit, forget, cell = admit.sigmoid_(), forget.sigmoid_(), cell.tanh_()
    emit, c = emit.sigmoid_(), (forget * c).add_(admit * cell)
    return emit * c.tanh(), c


def _gru(of_input: Tensor, of_hidden: Tensor, h: Tensor) -> State:
    inputs, hiddens = of_input.unsafe_chunk(3, 1), of_hidden.unsafe_chunk(3, 1)
    reset, update = ((hiddens[k] + inputs[k]).sigmoid_() for k in (0, 1))
    new = (inputs[2] + hiddens[2] * reset).tanh_()
    return [(h - new).mul_(update).add_(new)]


_STEPS: dict[str, Step] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda of_input, of_hidden, h: [(of_hidden + of_input).tanh()],
    "rnn_relu": lambda of_input, of_hidden, h: [(of_hidden + of_input).relu()],
}


def _cell(
    step: Step, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    state = hx if step is _lstm else [hx]
    check_shape("a recurrent cell's input", x, (len(x), w_ih.shape[1]))
    for part in state:
        check_shape("a recurrent cell's state", part, (len(x), w_hh.shape[1]))
    if step is _gru:
        return step(linear(x, w_ih, b_ih), linear(hx, w_hh, b_hh), hx)[0]
    of_hidden = linear(state[0], w_hh, b_hh)
    state = step(linear(x, w_ih, b_ih), of_hidden, *state)
    return state if step is _lstm else state[0]


def _rows(state: State, start: int, stop: int) -> State:
    return [x.narrow(0, start, stop - start) for x in state]


def _joined(*states: State) -> State:
    return [torch.cat(parts) for parts in zip(*states, strict=True)]


def _direction(
    step: Step, x: Tensor, sizes: list[int], start: State, weights: Any, biased: bool, order: int
) -> tuple[Tensor, State]:
    """One direction of one layer: its outputs and its last state. Only packed data has `sizes`."""
    w_ih, w_hh, *rest = weights
    (b_ih, b_hh), projection = (rest[:2], rest[2:]) if biased else ([None, None], rest)
    x = linear(x, w_ih, b_ih)
    offsets = itertools.accumulate(sizes, initial=0)
    inputs = list(map(partial(x.narrow, 0), offsets, sizes)) if sizes else x.unbind()
    state = _rows(start, 0, sizes[-1]) if sizes and order < 0 else start
    outputs, ended = [], list[State]()
    for of_input in inputs[::order]:
        before, now = len(state[0]), len(of_input)
        if sizes and now < before:
            ended.append(_rows(state, now, before))
            state = _rows(state, 0, now)
        elif sizes and now > before:
            state = _joined(state, _rows(start, before, now))
        h, *others = step(of_input, linear(state[0], w_hh, b_hh), *state)
        state = [h @ projection[0].T if projection else h, *others]
        outputs.append(state[0])
    state = _joined(state, *ended[::-1]) if ended else state
    return (torch.cat if sizes else torch.stack)(outputs[::order]), state


def _layers(step: Step, sizes: list[int], x: Tensor, hx: Any, weights: Any, *options: Any) -> Any:
    biased, layers, dropout, training, bidirectional, batch_first = options
    states, orders = hx if step is _lstm else [hx], (1, -1) if bidirectional else (1,)
    count, last = len(weights) // (layers * len(orders)), list[State]()
    by_layer = [weights[at : at + count] for at in range(0, len(weights), count)]
    if any(len(part) != len(by_layer) for part in states):
        raise RuntimeError(f"a recurrent layer needs {len(by_layer)} states, as it has weights")
    starts = list(zip(*[part.unbind() for part in states], strict=True))
    x = x.transpose(0, 1) if batch_first else x
    if any(part.shape[1] != (sizes[0] if sizes else x.shape[1]) for part in states):
        raise RuntimeError("a recurrent layer needs a state for each sequence of the batch")
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, training) if layer else x, []
        for order in orders:
            at = len(last)
            y, state = _direction(step, x, sizes, starts[at], by_layer[at], biased, order)
            outputs.append(y)
            last.append(state)
        x = torch.cat(outputs, -1) if bidirectional else y
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


def _packed(step: Step, x: Tensor, batch_sizes: Tensor, *args: Any) -> Any:
    sizes = batch_sizes.tolist()
    if step is _lstm and len(set(sizes)) == 1:  # torch takes that as a plain batch
        y, *last = _layers(step, [], x.unflatten(0, (len(sizes), -1)), *args, False)
        y = reshaped(y, (len(x), -1))
    else:
        y, *last = _layers(step, sizes, x, *args, False)
    # Only torch_npu's `LSTM.forward` moves the sizes to the card. It then merges two leading dims.
    return y if batch_sizes.is_cpu else y[None], *last


ROUTES = {
    name + form: from_parts(function, above_autograd=True, above_vmap=True, check=Check.NONE)
    for name, step in _STEPS.items()
    for form, function in {
        "_cell": partial(_cell, step),
        ".input": partial(_layers, step, []),
        ".data": partial(_packed, step),
    }.items()
}

"""Recurrent layers and cells, in the group `matmul`, as the steps of torch's plain CPU code.

torch would choose cuDNN, oneDNN or a fused cell by the device. The order of the calls here decides
the order in which autograd adds gradients, and so their bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from reduce_runtime import _private
from reduce_runtime._cache import memoized
from reduce_runtime._ops.core.derivatives import Gradient
from reduce_runtime._ops.core.dispatch import apply, reshaped
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.core.scheduled_op import interned
from reduce_runtime._override.audit import ledger
from reduce_runtime._override.routes.functions import ELEMENTARY, FLOATING
from reduce_runtime._override.routes.route import Check, check_shape, from_parts
from reduce_runtime._runtime.call import OPERATIONS, Outline
from reduce_runtime._runtime.modes import is_unwatched
from reduce_runtime.scalar import Scalar, sigmoid, tanh

aten = torch.ops.aten

#: The hidden state, and for an LSTM also the cell state.
State = Sequence[Tensor]
#: The next state, from the linear layers of the input and of the hidden state, and the last state.
Step = Callable[..., State]


def _lstm(of_input: Tensor, of_hidden: Tensor, h: Tensor, c: Tensor) -> State:
    admit, forget, cell, emit = (of_hidden + of_input).unsafe_chunk(4, 1)
    admit, forget, cell = admit.sigmoid_(), forget.sigmoid_(), cell.tanh_()
    emit, c = emit.sigmoid_(), (forget * c).add_(admit * cell)
    return emit * c.tanh(), c


def _lstm_values(admit: Scalar, forget: Scalar, cell: Scalar, emit: Scalar, c: Scalar) -> Any:
    admit, forget, cell, emit = sigmoid(admit), sigmoid(forget), tanh(cell), sigmoid(emit)
    squashed = tanh(c := forget * c + admit * cell)
    return emit * squashed, c, admit, forget, cell, emit, squashed


def _lstm_gradients(slopes: Sequence[Any], *values: Any) -> Any:
    """Those of the four gates and of the last cell state, from traced values or from tensors.

    It takes that state, the last five of `_lstm_values`, and a gradient or None for each of the
    seven. The operations are autograd's for `_lstm`, in its order, so that their own gradients are
    added in the same order too.
    """

    def plus(g: Any, function: Any, other: Any, x: Any) -> Any:
        return g if other is None else function(other, x) if g is None else g + function(other, x)

    c, admit, forget, cell, emit, squashed, of_h, of_c, *others = values
    of_admit, of_forget, of_cell, of_emit, of_squashed = others or [None] * 5
    by_sigmoid, by_tanh, by_last_tanh = slopes
    of_squashed, of_emit = plus(of_squashed, mul, of_h, emit), plus(of_emit, mul, of_h, squashed)
    of_c = plus(of_c, by_last_tanh, of_squashed, squashed)
    of_cell, of_admit = plus(of_cell, mul, of_c, admit), plus(of_admit, mul, of_c, cell)
    of_last, of_forget = plus(None, mul, of_c, forget), plus(of_forget, mul, of_c, c)
    of_emit, of_cell = plus(None, by_sigmoid, of_emit, emit), plus(None, by_tanh, of_cell, cell)
    of_forget = plus(None, by_sigmoid, of_forget, forget)
    return plus(None, by_sigmoid, of_admit, admit), of_forget, of_cell, of_emit, of_last


_TRACED = [FLOATING[f"{name}_backward"] for name in ("sigmoid", "tanh", "tanh")]
_LINEAR = OPERATIONS["linear"]
_VALUES = Formula("lstm", _lstm_values)
_GRADIENTS = Formula("lstm_backward", partial(_lstm_gradients, _TRACED))
#: It takes the input, which it does not read, the result and the result's gradient.
_BY_TANH = interned(Gradient, Formula("tanh", ELEMENTARY["tanh"]), 1, 2, None, False, (0,), (0,))
#: `tanh` has our derivative and `tanh_` has torch's, whose own derivatives round differently.
_EAGER = [
    aten.sigmoid_backward,
    aten.tanh_backward,
    lambda g, y: apply(_BY_TANH, (y.detach(), y, g))[0],
]
#: Which results of `_lstm_values` get a gradient in an ordinary backward pass.
_OF_STATES = [True] * 2 + [False] * 5


@memoized
def _linear_gradient(result: torch.Size, dtype: torch.dtype, needed: tuple[bool, ...]) -> Any:
    """The operation, and stand-ins for what it does not read: the bias, if any, and the result."""
    wanted = tuple([k for k, is_needed in enumerate(needed) if is_needed])
    shapes = [(result[1], 1)] * (len(needed) - 2) + [(*result, 1)]
    blanks = [Outline(shape, dtype, torch.device("cpu")).blank() for shape in shapes]
    return interned(Gradient, _LINEAR, len(needed), 3, None, False, (0,), wanted), blanks


class _FusedLstm(torch.autograd.Function):
    """The hidden state's linear layer and `_lstm` in one node, with one map each way.

    It returns all that it saves, for a second derivative. It is only for layers: a program can ask
    for the gradient of a cell's new `c`, which here would lack the part that comes through `h`.
    """

    @staticmethod
    def forward(ctx: Any, of_input: Tensor, c: Tensor, h: Tensor, w: Tensor, *bias: Tensor) -> Any:
        (gates,) = apply(_LINEAR, (h, w, *[b.unsqueeze(-1) for b in bias]), -1, False)
        results = apply(_VALUES, (*gates.add_(of_input).unsafe_chunk(4, 1), c))
        ledger.count_served("linear", "sigmoid_", "sigmoid_", "sigmoid_", "tanh_", "tanh")
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(h, w, c, *results[2:])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (h, w, *saved), given = ctx.saved_tensors, [g is not None for g in grads]
        if given == _OF_STATES and not torch.is_grad_enabled() and is_unwatched(grads[0]):
            *of_gates, of_c = apply(_GRADIENTS, (*saved, *grads[:2]))
            ledger.count_served(*["sigmoid_backward"] * 3, "tanh_backward")
        elif any(given):
            *of_gates, of_c = _lstm_gradients(_EAGER, *saved, *grads)
            of_gates = [torch.zeros_like(saved[1]) if g is None else g for g in of_gates]
        else:
            return (None,) * len(ctx.needs_input_grad)
        of_input, needed = torch.cat(of_gates, 1), ctx.needs_input_grad[2:]
        gradient, blanks = _linear_gradient(of_input.shape, w.dtype, needed)
        operands, others = (h, w, *blanks, of_input.unsqueeze(-1)), list[Any]([None] * len(needed))
        computed = apply(gradient, operands, (2,)) if any(needed) else ()
        for k, g in zip(gradient.needed, computed, strict=True):
            others[k] = g if k == 0 else g.squeeze(0) if k == 1 else g.view(-1)
        return of_input, of_c, *others


def _can_fuse(x: Tensor, h: Tensor, c: Tensor, w: Tensor, *bias: Tensor) -> bool:
    """Whether no operator broadcasts or rounds to 16 bits, and nothing watches them."""
    return (
        x.dtype in (torch.float32, torch.float64)
        and all(y.is_cpu and y.dtype is x.dtype and is_unwatched(y) for y in (x, h, c, w, *bias))
        and (h.ndim, c.ndim, w.ndim) == (2, 2, 2)
        and {x.shape[-1:], w.shape[:1], *[b.shape for b in bias]} == {(4 * c.shape[1],)}
        and any("elementwise" in one.groups for one in ledger.active)
        and not (ledger.recordings or _private.saved_tensors_hooks(False))
    )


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
    hidden = [w_hh] if b_hh is None else [w_hh, b_hh]
    fuses = step is _lstm and _can_fuse(x, *start, *hidden)
    offsets = itertools.accumulate(sizes, initial=0)
    inputs = list(map(partial(x.narrow, 0), offsets, sizes)) if sizes else x.unbind()
    state = _rows(start, 0, sizes[-1]) if sizes and order < 0 else start
    outputs, ended = [], list[State]()
    for of_input in inputs[::order]:
        before, now = state[0].shape[0], of_input.shape[0]
        if sizes and now < before:
            ended.append(_rows(state, now, before))
            state = _rows(state, 0, now)
        elif sizes and now > before:
            state = _joined(state, _rows(start, before, now))
        if fuses:  # as in `linear`, the terms of a second derivative meet at the view
            h, *others = _FusedLstm.apply(of_input, state[1], state[0].unsqueeze(-2), *hidden)[:2]
        else:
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

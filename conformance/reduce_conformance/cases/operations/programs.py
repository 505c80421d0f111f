"""Plain torch under `rr.override(ops="all", strict=True)`, up to a whole training step."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reduce_conformance.cases.operations.operation import Dims, Operation, composed
from reduce_conformance.cases.operations.sequences import keys
from reduce_conformance.cases.values import values_like
from reduce_runtime._catalogue import FLOAT32, MAIN

_BATCH, _TOKENS, _HEADS = 2, 7, 2

_REDUCERS = ("sum", "prod", "mean", "amax", "amin")


def _elementwise(library: Any, dims: Dims, x: Tensor, y: Tensor) -> list[Tensor]:
    activations = [F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.softplus(x)]
    powers = [x**3, x.abs() ** 0.5, x.abs() ** 1.7, 3**x]
    return [*activations, *powers, x / 3, x.add(y, alpha=0.3), x.lerp(y, 0.1), x.addcdiv(x, y)]


def _exact_powers(library: Any, dims: Dims, x: Tensor, y: Tensor) -> list[Tensor]:
    base, exponent = (x * 8).round() / 2, (y * 4).round()
    return [base**exponent, base**5, (2 ** (exponent * 10)) ** -2, (10 ** exponent.abs()).log10()]


def _absent_terms(library: Any, dims: Dims, x: Tensor, y: Tensor) -> list[Tensor]:
    scores, shares = x.masked_fill(y < 0, -math.inf), y.relu()
    divergence = F.kl_div(scores, shares, reduction="none")
    return [F.cross_entropy(scores, shares), divergence, scores.logaddexp(y), shares.xlogy(shares)]


def _nearest(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """torch's own kernels disagree on these indices."""
    return [
        F.interpolate(x, scale_factor=2.2),
        F.interpolate(x[:, :, 0, :2], 82),
        F.interpolate(x[:, :, 0, :2], 41, mode="nearest-exact"),
    ]


def _interpolate(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    keeps_the_height = F.interpolate(x, scale_factor=(1.1, 1.7), mode="bilinear")
    return [keeps_the_height, F.interpolate(x, (4, 9), mode="bicubic")]


def _scatter(library: Any, dims: Dims, source: Tensor, noise: Tensor) -> list[Tensor]:
    size = len(source) // 8 + 2
    index, old = keys(noise, size), values_like([size, source.shape[1]], source, 5)
    return [
        old.index_add(0, index[:, 0], source, alpha=0.3),
        old.index_put((index[:, 0],), source, accumulate=True),
        old.scatter_add(0, index, source),
        *(
            old.scatter_reduce(0, index, source, how, include_self=include)
            for how in _REDUCERS
            for include in (True, False)
        ),
    ]


def _gather(library: Any, dims: Dims, table: Tensor, noise: Tensor) -> list[Tensor]:
    index = keys(noise, len(table) // 8 + 2) % len(table)
    rows = index[:, 0]
    return [
        table.gather(0, index),
        F.embedding(rows, table),
        table.index_select(0, rows),
        table[rows],
    ]


def _pool(library: Any, dims: Dims, x: Tensor) -> Any:
    ragged = F.avg_pool2d(x, 2, 2, 1, ceil_mode=True, count_include_pad=False)
    return F.avg_pool2d(x, 3, 2, 1), ragged, F.adaptive_avg_pool2d(x, 3), F.max_pool2d(x, 3, 1, 1)


def _addmm(library: Any, dims: Dims, a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, a, b, beta=0.3, alpha=1.7)


def _training_step(library: Any, dims: Dims, table: Tensor, autocast: bool = False) -> list[Tensor]:
    """A transformer of one block: the loss, the gradients' norm, and the weights after AdamW."""
    words, width = table.shape
    shapes = {
        "gain": [width],
        "shift": [width],
        "attend": [3 * width, width],
        "project": [width, width],
        "up": [2 * width, width],
        "bias": [2 * width],
        "down": [width, 2 * width],
    }
    initial = {
        name: values_like(shape, table, k) for k, (name, shape) in enumerate(shapes.items(), 1)
    }
    w = {name: (x * 0.25).requires_grad_() for name, x in {"table": table, **initial}.items()}
    steps = torch.arange(_BATCH * (_TOKENS + 1), device=table.device).view(_BATCH, -1)
    tokens = steps * steps % words

    with torch.autocast(table.device.type, torch.bfloat16, enabled=autocast):
        x = F.embedding(tokens[:, :-1], w["table"])
        heads = F.linear(F.layer_norm(x, [width], w["gain"], w["shift"]), w["attend"])
        query, key, value = heads.view(_BATCH, _TOKENS, 3, _HEADS, -1).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + F.linear(seen.transpose(1, 2).flatten(2), w["project"])
        x = x + F.linear(F.gelu(F.linear(F.rms_norm(x, [width]), w["up"], w["bias"])), w["down"])
        loss = F.cross_entropy(F.linear(x, w["table"]).flatten(0, 1), tokens[:, 1:].flatten())

    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(w.values(), 1.0)
    gradients = [weight.grad.clone() for weight in w.values() if weight.grad is not None]
    torch.optim.AdamW(w.values(), lr=0.01).step()
    return [loss, norm, *gradients, *w.values()]


def _optimizers(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """On a card these default to `foreach` forms, whose formulas are not those of their loops."""
    weights = []
    for kind in (torch.optim.NAdam, torch.optim.RAdam, torch.optim.ASGD, torch.optim.Adagrad):
        weights.append(torch.nn.Parameter(x.clone()))
        optimizer = kind(weights[-1:], lr=0.01, weight_decay=0.1)
        for step in range(7):  # RAdam changes its formula at the sixth
            weights[-1].grad = values_like(x.shape, x, step + 1)
            optimizer.step()
    return [*weights]


def _recurrent(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """A card has cuDNN's kernels for these, or fused cells."""
    results: list[Tensor] = []
    for kind in (torch.nn.LSTM, torch.nn.GRU):
        layer = kind(x.shape[-1], 4, device="meta").to_empty(device=x.device)
        weights = list(layer.parameters())
        for k, weight in enumerate(weights, 1):
            weight.detach().copy_(values_like(weight.shape, x, k) * 0.25)
        y = layer(x)[0]
        results += [y, *torch.autograd.grad(y, weights, values_like(y.shape, x, 9))]
    return results


def _left_padded(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """A prompt, and then a step of decoding. Each sample starts at a position of its own."""
    at = torch.arange(x.shape[2], device=x.device)
    starts = torch.arange(len(x), device=x.device).view(-1, 1, 1, 1) * 5 % len(at)
    mask = (at >= starts) & (at <= at[:, None]) | (at == at[:, None])
    attend = partial(F.scaled_dot_product_attention, key=x.flip(3), value=x.flip(1))
    return [attend(x, attn_mask=mask), attend(x[:, :, -1:], attn_mask=mask[:, :, -1:])]


def _embedding(library: Any, dims: Dims, table: Tensor) -> Tensor:
    """Some words are frequent, some are rare, and some are absent."""
    steps = torch.arange(10 * len(table), device=table.device)
    return F.embedding((steps % len(table) // (steps % 7 + 1)) // 2 * 2, table, padding_idx=2)


def operations() -> Iterator[Operation]:
    plain = partial(composed, dtypes=MAIN, gradients=FLOAT32, overrides=True, outputs="any")
    indexed: dict[str, Any] = {"further_inputs": (torch.int64,), "samples": "r301x19 r5003x1"}
    pairs = partial(plain, samples="5xr301", further_inputs=(None,))
    yield pairs("elementwise", _elementwise)
    yield pairs("elementwise.exact", _exact_powers, gradients=())
    yield pairs("elementwise.absent", _absent_terms, native=False)
    yield plain("interpolate", _interpolate, "2x3xr4xr11")
    yield plain("interpolate.nearest", _nearest, "2x3xr4xr11", native=False)
    yield plain("scatter", _scatter, gradients=(), values=("near-one",), **indexed)
    yield plain("gather", _gather, dtypes=(), gradients=MAIN, **indexed)
    yield plain("pooling", _pool, "2x3xr7xr11")
    yield plain("matmul.addmm", _addmm, "13xr67x21", signature="MKN,MK,KN,N")
    yield plain("training", _training_step, "11xr8", dtypes=FLOAT32, gradients=())
    program = partial(plain, dtypes=FLOAT32, gradients=(), native=False)
    yield program("program.autocast", partial(_training_step, autocast=True), "11xr8")
    yield program("program.optimizers", _optimizers, "5xr31")
    yield program("program.recurrent", _recurrent, "3x2xr5")
    yield program("program.padded", _left_padded, "3x2x19xr8", gradients=FLOAT32)
    yield program("program.embedding", _embedding, "67xr5", dtypes=(), gradients=FLOAT32)

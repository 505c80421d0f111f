"""Softmax, the norms and the activations, forward and backward, on the shapes of real models."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from reduce_runtime._bench.case import Case, from_catalogue
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import beside_torch, suite
from reduce_runtime._catalogue import ACTIVATIONS, MAIN

_IMAGES = [(8, 64, 56, 56), (32, 256, 14, 14), (32, 512, 7, 7)]
_GROUPS = 32


def _half_masked(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    """As by a causal mask: on average, the later half of a row is -inf."""
    rows, width = x.shape
    last = torch.arange(rows, device=x.device)[:, None] % width
    return x.masked_fill(torch.arange(width, device=x.device) > last, -math.inf), -1


def _softmax(dtype: torch.dtype) -> Iterator[Case]:
    for name, note, shapes in [
        ("softmax", "", [(24576, 64), (1536, 1024), (2048, 4096), (32, 50257)]),
        ("softmax", ", half masked", [(12288, 128), (2048, 1024)]),
        ("log_softmax", "", [(1536, 1000), (32, 50257)]),
    ]:
        arrange = _half_masked if note else lambda x: (x, -1)
        for shape in shapes:
            layout = f"{shape[0]} rows of {shape[1]}{note}"
            yield from_catalogue(name, dtype, layout, shape, arrange=arrange)


def _norms(dtype: torch.dtype) -> Iterator[Case]:
    def case(name: str, layout: str, shapes: Any, arrange: Callable[..., Any]) -> Case:
        return from_catalogue(name, dtype, layout, *shapes, arrange=arrange)

    for rows, width in [(24576, 64), (2048, 768), (2048, 4096)]:
        for name, affine in [("layer_norm", 2), ("rms_norm", 1)]:
            shapes = [(rows, width), *[(width,)] * affine]
            yield case(
                name, f"{rows} rows of {width}", shapes, lambda x, *w: (x, x.shape[1:], *w, 1e-5)
            )
    for shape, order in itertools.product(_IMAGES, ["NCHW", "channels-last"]):
        layout, shapes = f"{order} {'x'.join(map(str, shape))}", [shape, shape[1:2], shape[1:2]]
        memory = torch.contiguous_format if order == "NCHW" else torch.channels_last
        place = partial(torch.Tensor.contiguous, memory_format=memory)
        yield case(
            "batch_norm", layout, shapes, lambda x, *w, f=place: (f(x), None, None, *w, True)
        )
        yield case("group_norm", layout, shapes, lambda x, *w, f=place: (f(x), _GROUPS, *w))


@suite(
    "layers",
    "softmax, log_softmax and the four norms",
    beside_torch("softmax and norms", mean=1.3, worst=0.6),
)
def _layers(bench: Bench) -> Iterator[Case]:
    for dtype in MAIN:
        for case in (*_softmax(dtype), *_norms(dtype)):
            yield from (case, replace(case, backward=True))


@suite(
    "activations",
    "exp, tanh, sigmoid, silu and gelu, through rr.map",
    beside_torch("activations", mean=0.8, worst=0.5),
)
def _activations(bench: Bench) -> Iterator[Case]:
    for dtype, name, shape in itertools.product(MAIN, ACTIVATIONS, [(512, 3072), (1024, 8192)]):
        case = from_catalogue(name, dtype, f"{shape[0]} rows of {shape[1]}", shape)
        yield from (case, replace(case, backward=True))

"""Calls under the override whose values, shapes or strides could lead off the fast path."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._bench.case import Case, Result
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import Target, Verdict, at_most, having, suite
from reduce_runtime._catalogue import MAIN

_EXPANDED: dict[str, Any] = {
    "attention": (partial(F.scaled_dot_product_attention, is_causal=True), *[(2, 8, 256, 64)] * 3),
    "linear": (F.linear, (512, 512), (512, 512)),
    "conv2d": (F.conv2d, (4, 64, 28, 28), (64, 64, 3, 3)),
}


def _case(name: str, function: Callable[..., Any], *shapes: Any, label: str = "") -> Case:
    layout, peers = " x ".join(map(str, shapes[0])) + label, {"torch": function}
    options: Any = {"context": rr.override, "together": True}
    return Case(name, torch.float32, layout, function, peers, shapes, **options)


def _in_both_layouts(case: Case) -> Iterator[Case]:
    def last(x: Tensor, *others: Tensor) -> list[Tensor]:
        return [x.contiguous(memory_format=torch.channels_last), *others]

    for x in case, replace(case, layout=f"{case.layout}, channels last", arrange=last):
        yield from (x, replace(x, backward=True))


def _two_tables(x: Tensor) -> list[Tensor]:
    """Ours and torch's each have their own, and then come the rows, columns and values."""
    return [x.clone(), x.clone(), *torch.randint(len(x), (2, 64), device=x.device), x[0, :64]]


def _add_at(k: int, *tensors: Tensor) -> Tensor:
    return tensors[k].index_put_(tensors[2:4], tensors[4], accumulate=True)


def _gradients(function: Any, dense: bool, *inputs: Tensor) -> Sequence[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    return torch.autograd.grad(y, leaves, y.new_ones(y.shape if dense else ()).expand_as(y))


def _second_over_first(operation: str, name: str, most: float) -> Target:
    def judge(results: Sequence[Result]) -> Iterator[Verdict]:
        times = [x.seconds["ours"] for x in results if x.case.operation == operation]
        if len(times) == 2:
            ratio = times[1] / times[0]
            yield Verdict(f"{operation}: {name}", ratio, most, ratio <= most)

    return judge


@suite(
    "cliffs",
    "ties in topk, large tables, interpolate, depthwise convolution and expanded gradients",
    *(
        at_most(f"{name}: time over torch's", 3, having(operation=[name]))
        for name in ("topk", "bilinear", "bicubic", "depthwise 7 x 7")
    ),
    _second_over_first("index_put_", "time for a table 64 times as large", 1.3),
    *(_second_over_first(name, "expanded gradient over dense", 1.3) for name in _EXPANDED),
)
def _cases(bench: Bench) -> Iterator[Case]:
    for dtype, rows in itertools.product(MAIN, (8, 64)):
        yield replace(_case("topk", lambda x: x.topk(50)[0], (rows, 50_257)), dtype=dtype)
    for side in (256, 2048):
        case = _case("index_put_", partial(_add_at, 0), (side, side))
        yield replace(case, peers={"torch": partial(_add_at, 1)}, arrange=_two_tables)
    for mode in ("bilinear", "bicubic"):
        resize = partial(F.interpolate, mode=mode)
        yield from _in_both_layouts(_case(mode, partial(resize, size=112), (2, 64, 56, 56)))
        case = _case(mode, partial(resize, size=224), (4, 3, 480, 640))
        yield from (case, replace(case, backward=True))
    for channels, side in (96, 56), (192, 28), (384, 14), (768, 7):
        convolve = partial(F.conv2d, padding=3, groups=channels)
        shapes = (8, channels, side, side), (channels, 1, 7, 7), (channels,)
        yield from _in_both_layouts(_case("depthwise 7 x 7", convolve, *shapes))
    for (name, (function, *inputs)), dense in itertools.product(_EXPANDED.items(), (True, False)):
        label = f", {'dense' if dense else 'expanded'} gradient"
        yield _case(name, partial(_gradients, function, dense), *inputs, label=label)

"""Volumes, grids, antialiasing and bags under `rr.override`, beside stock torch's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._bench.case import Case
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import beside_torch, having, suite


def _bags(table: Tensor) -> list[Tensor]:
    """2,048 bags of 32 rows."""
    return [torch.randint(len(table), (2048, 32), device=table.device), table]


def _pooled(x: Tensor) -> Any:
    return F.max_pool2d(x, 2, return_indices=True)


def _segments(x: Tensor) -> Tensor:
    return torch.segment_reduce(x, "sum", offsets=torch.arange(0, len(x) + 1, 16, device=x.device))


def _with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
    """The result is its own gradient, since the override would draw another one than torch."""
    inputs = tuple([x.detach().requires_grad_(x.is_floating_point()) for x in inputs])
    y = function(*inputs)
    return torch.autograd.grad(y, [x for x in inputs if x.requires_grad], y.detach())


_VOLUME, _IMAGES = (2, 32, 24, 24, 24), (4, 16, 128, 128)
_sample = partial(F.grid_sample, align_corners=False)
_resize = partial(F.interpolate, size=224, mode="bicubic", antialias=True)
#: Each operation's most time on a CPU in times torch's, its function, and its inputs' shapes.
_CALLS: dict[str, tuple[Any, ...]] = {
    "conv3d": (3, partial(F.conv3d, padding=1), _VOLUME, (32, 32, 3, 3, 3)),
    "conv_transpose3d": (3, partial(F.conv_transpose3d, stride=2), _VOLUME, (32, 16, 2, 2, 2)),
    "avg_pool3d": (10, partial(F.avg_pool3d, kernel_size=2), _VOLUME),
    "adaptive_avg_pool3d": (10, partial(F.adaptive_avg_pool3d, output_size=7), _VOLUME),
    "max_unpool2d": (10, partial(F.max_unpool2d, kernel_size=(2, 2)), _IMAGES),
    "grid_sample": (10, _sample, _IMAGES, (4, 128, 128, 2)),
    "antialiased interpolate": (10, _resize, (2, 3, 480, 640)),
    "embedding_bag": (3, F.embedding_bag, (100_000, 64)),
    "segment_reduce": (10, _segments, (16384, 64)),
}
_ARRANGE: dict[str, Callable[..., Any]] = {
    "max_unpool2d": _pooled,
    "grid_sample": lambda x, grid: [x, grid.tanh()],
    "embedding_bag": _bags,
}


@suite(
    "vision",
    "3-d convolution and pooling, grids, antialiasing and bags under the override",
    *(
        beside_torch(name, having(operation=[name]), worst=1 / x)
        for name, (x, *_) in _CALLS.items()
    ),
)
def _cases(bench: Bench) -> Iterator[Case]:
    for name, (_, function, *shapes) in _CALLS.items():
        # Each round enters the override, which takes much longer with all groups.
        groups = "elementwise" if function is _resize else "matmul,scatter"
        for call, label in ((function, ""), (partial(_with_gradients, function), ", and backward")):
            yield Case(
                name,
                torch.float32,
                " x ".join(map(str, shapes[0])) + label,
                call,
                {"torch": call},
                shapes,
                arrange=_ARRANGE.get(name, lambda *inputs: inputs),
                context=partial(rr.override, ops=groups, strict=True),
                timer=partial(Bench.time, calls=1),
            )

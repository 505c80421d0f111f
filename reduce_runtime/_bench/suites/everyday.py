"""Fused optimizers, order statistics and sparse products under `rr.override`, beside torch's."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._bench.case import Case
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import at_most, having, suite
from reduce_runtime._catalogue import MAIN

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "fused AdamW": torch.optim.AdamW,
    "fused SGD": partial(torch.optim.SGD, momentum=0.9),
    "fused Adagrad": torch.optim.Adagrad,
}
_STATISTICS: dict[str, Callable[[Tensor], Any]] = {
    "median": torch.median,
    "nanmedian of rows": lambda x: x.nanmedian(1)[0],
    "kthvalue": lambda x: x.kthvalue(100)[0],
    "mode": lambda x: x.mode()[0],
    "unique": lambda x: x.unique(return_counts=True),
    "histogram": lambda x: x.histogram(100),
}
_SPARSE = {"COO product": torch.sparse_coo, "CSR product": torch.sparse_csr}


def _two_optimizers(kind: Any, *tensors: Tensor) -> list[Any]:
    """Ours and torch's each have weights of their own."""
    copies = [[torch.nn.Parameter(x.clone()) for x in tensors] for _ in "12"]
    for weights in copies:
        for weight, grad in zip(weights, reversed(tensors), strict=True):
            weight.grad = grad.clone()
    return [kind(weights, fused=True) for weights in copies]


def _step(k: int, *optimizers: torch.optim.Optimizer) -> Tensor:
    optimizers[k].step()
    return optimizers[k].param_groups[0]["params"][0].detach()


def _graph(layout: torch.layout, x: Tensor) -> list[Tensor]:
    steps = torch.arange(10 * len(x), device=x.device)
    edges = torch.stack([steps // 10, steps * steps * 7919 % 1_000_003 % len(x)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        links = torch.sparse_coo_tensor(edges, x.flatten()[: len(steps)], (len(x), len(x)))
        return [links.coalesce().to_sparse(layout=layout), x]


@suite(
    "everyday",
    "fused optimizers, medians, unique, histogram and sparse products under the override",
    at_most("fused optimizers: worst time over torch's", 1.5, having(operation=_OPTIMIZERS)),
    at_most("order statistics: worst time over torch's", 10, having(operation=_STATISTICS)),
    at_most("sparse products: worst time over torch's", 3, having(operation=_SPARSE)),
)
def _cases(bench: Bench) -> Iterator[Case]:
    case = partial(Case, context=rr.override)
    for (name, kind), dtype in itertools.product(_OPTIMIZERS.items(), MAIN):
        steps = partial(_step, 0), {"torch": partial(_step, 1)}
        arrange = partial(_two_optimizers, kind)
        yield case(name, dtype, "16 weights of 768 x 768", *steps, [(768, 768)] * 16, arrange)
    for name, f in _STATISTICS.items():
        yield case(name, torch.float32, "1024 rows of 1024", f, {"torch": f}, [(1024, 1024)])
    for name, layout in _SPARSE.items():
        both, arrange = (torch.matmul, {"torch": torch.matmul}), partial(_graph, layout)
        yield case(name, torch.float32, "200,000 edges, 64 features", *both, [(20000, 64)], arrange)

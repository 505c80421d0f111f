"""Fused optimizers, order statistics and sparse tensors, as plain torch under the override."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reduce_conformance.cases.operations.operation import Dims, Operation, composed
from reduce_conformance.cases.values import values_like
from reduce_runtime._catalogue import FLOAT32, MAIN


def _fused(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """The scale grows after the first step, and the second is skipped."""
    weights = []
    kinds = (torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9), torch.optim.Adagrad)
    for kind in kinds:
        weights.append(torch.nn.Parameter(x.clone()))
        optimizer = kind(weights[-1:], lr=0.01, weight_decay=0.1, fused=True)
        scaler = torch.amp.GradScaler(x.device.type, 300.0, growth_interval=1)
        for step, factor in enumerate([1, torch.inf, 1], 1):
            weights[-1].grad = scaler.scale(values_like(x.shape, x, step) * factor).to(x.dtype)
            scaler.step(optimizer)
            scaler.update()
    return [*weights]


def _ranks(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """There are ties, both zeros and a few NaNs."""
    x = (x * 4).round().masked_fill(x < -1.9, torch.nan)
    found = [*x.median(1), *x.nanmedian(1), x.nanmedian(), *x.kthvalue(9), *x.mode()]
    index = x.nan_to_num().long() % x.numel()
    return [*found, x.nan_to_num().put(index, x.nan_to_num() / 3, accumulate=True)]


def _unique(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """Each result is read back through its inverse, so that its size is known."""
    x, results = x.round(), []
    for function in (torch.unique, torch.unique_consecutive):
        for dim in (None, 0):
            found, inverse, counts = function(x, return_inverse=True, return_counts=True, dim=dim)
            results += [found[inverse], inverse, counts[inverse]]
    return results


def _histogram(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    cells = torch.histogramdd(x, [3, 4], weight=x[:, 0].abs(), density=True)
    return [*x.histogram(7), *x.histogram(5, range=(-1, 0.7), weight=x), cells[0]]


def _indices(x: Tensor) -> Tensor:
    steps = torch.arange(9 * len(x), device=x.device)
    return torch.stack([steps * steps % len(x), steps * 7 // 5 % len(x)])


def _sparse_products(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    indices, shape = _indices(x), (len(x), len(x))
    values = values_like(indices.shape[1:], x, 1)
    links = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR")
        rows = links.to_sparse_csr()
    picked = links.index_select(0, indices[0, :9]).to_dense()
    return [
        picked,
        links.sum(1).to_dense(),
        links @ x,
        rows @ x,
        torch.addmm(x, links, x, beta=0.3, alpha=1.7),
    ]


def _sparse_steps(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    tables = []
    for kind in (torch.optim.SparseAdam, partial(torch.optim.SGD, momentum=0.9)):
        tables.append(torch.nn.Parameter(x.clone()))
        optimizer = kind(tables[-1:], lr=0.01)
        for words in _indices(x):  # the second step has the sum of both gradients
            F.embedding(words, tables[-1], sparse=True).square().sum().backward()
            optimizer.step()
    return [*tables]


def operations() -> Iterator[Operation]:
    plain = partial(composed, dtypes=FLOAT32, gradients=(), overrides=True, outputs="any")
    program = partial(plain, native=False)
    yield program("program.fused", _fused, "5xr31", dtypes=MAIN)
    yield program("ranks", _ranks, "5xr67")
    yield program("ranks.unique", _unique, "67xr2")
    yield program("ranks.histogram", _histogram, "301xr2")
    yield plain("sparse", _sparse_products, "23xr5", gradients=FLOAT32)
    yield program("program.sparse", _sparse_steps, "23xr5")

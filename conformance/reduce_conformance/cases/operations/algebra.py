"""Linear algebra, distances, the margin losses and CTC, under the override."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, linalg

from reduce_conformance.cases.operations.operation import Dims, Operation, composed_float32


def _factorisations(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    definite = x @ x.mT / x.shape[-1] + torch.eye(x.shape[-1], device=x.device)
    factor, a = linalg.cholesky(definite), definite.flip(-2)  # so that LU swaps rows
    return [
        *(factor, torch.cholesky_solve(x, factor), torch.cholesky_inverse(factor)),
        linalg.solve_triangular(factor, x, upper=False, left=False),
        *(*linalg.lu(a), linalg.solve(a, x), linalg.inv(a)),
        linalg.lu_solve(*linalg.lu_factor(a), x, adjoint=True),
        *linalg.qr(definite),
        torch.ormqr(*torch.geqrf(definite.detach()), x, transpose=True),
    ]


def _functions(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    reflected = linalg.householder_product(x, x[:, 0] / 8)
    return [x.det(), *x.slogdet(), x.matrix_exp(), linalg.cross(x, x.mT), reflected]


def _distances(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    between = [torch.cdist(x[:2], x[2:], p) for p in (0, 1, 1.5, math.inf)]
    return [*between, F.pdist(x), x.renorm(2, 0, 4)]


def _losses(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """The lists of labels have every length. CTC's last sample is too short for its targets."""
    rows, classes = (torch.arange(n, device=x.device) for n in x.shape[1:])
    labels = ((rows[:, None] + 3 * classes) % len(classes)).where(classes < rows[:, None], -1)
    targets = torch.tensor([1, 2, 2, 4, 3, 1, 1, 1], device=x.device)
    lengths = [len(x), 6, 5, 4], [4, 1, 0, 3]
    return [
        *(F.multi_margin_loss(x[0], rows, p, 0.7, x[1, 0].detach().abs()) for p in (1, 2)),
        F.multilabel_margin_loss(x[2], labels),
        torch.ctc_loss(x.log_softmax(2), targets, *lengths, reduction=0, zero_infinity=True),
    ]


def operations() -> Iterator[Operation]:
    plain = partial(composed_float32, overrides=True, outputs="any")
    yield plain("linalg", _factorisations, "2x35xr35")  # more than one block
    yield plain("linalg.functions", _functions, "2x3xr3")
    yield plain("distances", _distances, "5xr19")
    yield plain("losses", _losses, "9x4xr5")

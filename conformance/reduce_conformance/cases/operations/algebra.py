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


def _definite(x: Tensor) -> Tensor:
    return x @ x.mT / x.shape[-1] + torch.eye(x.shape[-1], device=x.device)


def _cholesky(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    factor = linalg.cholesky(_definite(x))
    solved = linalg.solve_triangular(factor, x, upper=False, left=False)
    return [factor, solved, torch.cholesky_solve(x, factor), torch.cholesky_inverse(factor)]


def _lu(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    a = _definite(x).flip(-2)  # so that rows are swapped
    solved = linalg.lu_solve(*linalg.lu_factor(a), x, adjoint=True)
    return [*linalg.lu(a), solved, linalg.solve(a, x), linalg.inv(a)]


def _functions(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    return [x.det(), *x.slogdet(), x.matrix_exp(), linalg.cross(x, x.mT)]


def _qr(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    a = _definite(x)
    return [*linalg.qr(a), torch.ormqr(*torch.geqrf(a.detach()), x, transpose=True)]


def _reflections(library: Any, dims: Dims, x: Tensor) -> Tensor:
    return linalg.householder_product(x, x[0] / 8)


def _distances(library: Any, dims: Dims, x: Tensor, y: Tensor) -> list[Tensor]:
    between = [torch.cdist(x, y, p) for p in (0, 1, 1.5, math.inf)]
    return [*between, F.pdist(x), x.renorm(2, 0, 4)]


def _margins(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """The lists of labels have every length, from none on."""
    rows, classes = (torch.arange(n, device=x.device) for n in x.shape)
    labels = ((rows[:, None] + 3 * classes) % len(classes)).where(classes < rows[:, None], -1)
    margins = [F.multi_margin_loss(x, rows, p, 0.7, x[0].detach().abs()) for p in (1, 2)]
    return [*margins, F.multilabel_margin_loss(x, labels)]


def _ctc(library: Any, dims: Dims, x: Tensor) -> Tensor:
    """The last sample is too short for its labels."""
    targets = torch.tensor([1, 2, 2, 4, 3, 1, 1, 1], device=x.device)
    lengths = [len(x), 6, 5, 4], [4, 1, 0, 3]
    return F.ctc_loss(x.log_softmax(2), targets, *lengths, reduction="none", zero_infinity=True)


def operations() -> Iterator[Operation]:
    plain = partial(composed_float32, overrides=True, outputs="any")
    for name, function in {"cholesky": _cholesky, "lu": _lu, "qr": _qr}.items():
        yield plain(f"linalg.{name}", function, "2x35xr35")  # more than one block
    yield plain("linalg.functions", _functions, "2x3xr3")
    yield plain("linalg.reflections", _reflections, "5xr3")
    yield plain("distances", _distances, "5xr19", further_inputs=(None,))
    yield plain("losses.margins", _margins, "5xr11")
    yield plain("losses.ctc", _ctc, "9x4xr5")

"""Linear algebra, distances, the margin losses and CTC under `rr.override`, beside stock torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, linalg

import reduce_runtime as rr
from reduce_runtime._bench.case import Case
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import at_most, having, suite
from reduce_runtime._override.audit.ledger import with_serving

_LARGE, _POINTS = "512 x 512", (800, 128)
#: Each takes a positive definite matrix.
_FACTORISATIONS: dict[str, Callable[..., Any]] = {
    "cholesky": linalg.cholesky,
    "lu_factor": linalg.lu_factor,
    "qr": linalg.qr,
    "solve": lambda a: linalg.solve(a, a[..., :1, :].mT),
    "inv": linalg.inv,
    "slogdet": linalg.slogdet,
}


def _definite(x: Tensor) -> list[Tensor]:
    return [x @ x.mT / x.shape[-1] + torch.eye(x.shape[-1], device=x.device)]


def _labels(x: Tensor, rows: int, columns: int) -> Tensor:
    return torch.arange(rows * columns, device=x.device).view(rows, -1) % (x.shape[-1] - 1) + 1


def _label_lists(x: Tensor) -> list[Tensor]:
    return [x, F.pad(_labels(x, len(x), 5), (0, x.shape[1] - 5), value=-1)]


def _speech(x: Tensor) -> list[Any]:
    time, batch = x.shape[:2]
    return [x.log_softmax(2), _labels(x, batch, 40), [time] * batch, [40] * batch]


def _within_one_override(bench: Bench, case: Case) -> dict[str, float]:
    """Starting one for each round would take longer than the calls. torch's calls pass it by."""
    with rr.override():
        return bench.time(replace(case, peers={"torch": partial(with_serving, True, case.ours)}))


def _case(name: str, function: Callable[..., Any], *shapes: tuple[int, ...], **more: Any) -> Case:
    layout, peers = " x ".join(map(str, shapes[0])), {"torch": function}
    more |= {"context": rr.override, "timer": _within_one_override}
    return Case(name, torch.float32, layout, function, peers, shapes, **more)


def _trained(name: str, function: Callable[..., Tensor], *shapes: Any, **more: Any) -> Case:
    """With the first input's gradient. A random upstream one would differ under the override."""

    def both(x: Tensor, *others: Any) -> tuple[Tensor, ...]:
        y = function(x := x.detach().requires_grad_(), *others)
        return y, *torch.autograd.grad(y, x, torch.ones_like(y))

    return _case(f"{name}, with backward", both, *shapes, **more)


_FACTORED = having(operation=_FACTORISATIONS)


@suite(
    "algebra",
    "factorisations, distances, margin losses and CTC under the override",
    at_most("a factorisation of 512 x 512", 50, having(operation=_FACTORISATIONS, layout=[_LARGE])),
    at_most("the rest", 10, lambda result: not _FACTORED(result) or result.case.layout != _LARGE),
)
def _cases(bench: Bench) -> Iterator[Case]:
    lower = partial(linalg.solve_triangular, upper=False)
    for shape in (512, 512), (10000, 4, 4):
        for name, function in _FACTORISATIONS.items():
            yield _case(name, function, shape, arrange=_definite)
        yield _case("solve_triangular", lower, shape, arrange=lambda x: [*_definite(x), x])
    yield _case("matrix_exp", linalg.matrix_exp, (320, 320), arrange=lambda x: [x / 16])
    yield _case("cross", linalg.cross, (100000, 3), (100000, 3))
    yield _trained("cdist, p=1", partial(torch.cdist, p=1), _POINTS, _POINTS)
    yield _trained("pdist", F.pdist, _POINTS)
    yield _trained("renorm", partial(torch.renorm, p=2, dim=0, maxnorm=1), _POINTS)
    classes = {"arrange": lambda x: [x, _labels(x, len(x), 1)[:, 0]]}
    yield _trained("multi_margin_loss", F.multi_margin_loss, _POINTS, **classes)
    yield _trained(
        "multilabel_margin_loss", F.multilabel_margin_loss, _POINTS, arrange=_label_lists
    )
    for shape in (200, 16, 32), (1000, 1, 100):
        yield _trained("ctc_loss", F.ctc_loss, shape, arrange=_speech)

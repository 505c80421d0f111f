"""The operators that only the override has, each on an ordinary input, beside stock torch's."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fft, linalg, special

import reduce_runtime as rr
from reduce_runtime._bench.case import Case
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import at_most, suite
from reduce_runtime._catalogue import MAIN

Function = Callable[..., Any]

#: The most time that each family may take, in times torch's.
_TARGETS = {"fused optimizers": 1.5, "bags, sparse products and 3-d convolution": 3}
_TARGETS |= {"factorisations of 512 x 512": 50, "the rest": 10}
_FUSED, _PRODUCTS, _FACTORISATIONS, _REST = _TARGETS
_SQUARE, _POINTS, _VOLUME, _IMAGES = (512, 512), (800, 128), (2, 32, 24, 24, 24), (4, 16, 128, 128)


def _in_few_turns(bench: Bench, case: Case) -> dict[str, float]:
    """Each of our turns starts an override, which takes longer than most of these calls."""
    return replace(bench, rounds=min(bench.rounds, 3)).time(case, calls=3)


def _case(name: str, function: Function, *shapes: Any, family: str = _REST, **more: Any) -> Case:
    def real(*arguments: Any) -> Any:
        y = function(*arguments)
        return torch.view_as_real(y) if isinstance(y, Tensor) and y.is_complex() else y

    more |= {"context": rr.override, "timer": _in_few_turns, "details": {"family": family}}
    layout = " x ".join(map(str, shapes[0]))
    return Case(name, torch.float32, layout, real, {"torch": real}, shapes, **more)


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


def _training() -> Iterator[Case]:
    large = itertools.product(("AdamW", "SGD", "Adagrad"), MAIN, [[(768, 768)] * 16])
    for name, dtype, shapes in (*large, ("AdamW", torch.float32, [(8, 512)] * 300)):
        kind = partial(getattr(torch.optim, name), **{"momentum": 0.9} if name == "SGD" else {})
        options: Any = {"arrange": partial(_two_optimizers, kind), "family": _FUSED}
        case = _case(f"fused {name}", partial(_step, 0), *shapes, **options)
        peers = {"torch": partial(_step, 1)}
        yield replace(case, dtype=dtype, layout=f"{len(shapes)} of {case.layout}", peers=peers)
    yield _case("renorm", partial(torch.renorm, p=2, dim=0, maxnorm=1), _POINTS, backward=True)


def _everyday() -> Iterator[Case]:
    functions: dict[str, Function] = {
        "median": torch.median,
        "nanmedian of rows": lambda x: x.nanmedian(1)[0],
        "kthvalue": lambda x: x.kthvalue(100)[0],
        "mode": lambda x: x.mode()[0],
        "unique": lambda x: x.unique(return_counts=True),
        "histogram": lambda x: x.histogram(100),
        "frac": torch.frac,
        "round": partial(torch.round, decimals=2),
        "logspace": lambda x: torch.logspace(-3, 3, x.numel(), device=x.device),
        **{name: getattr(special, name) for name in ("i0", "i1e", "erfcx", "log_ndtr", "sinc")},
    }
    yield from (_case(name, function, _SQUARE) for name, function in functions.items())
    functions = {name: getattr(special, name) for name in ("ndtri", "entr", "digamma", "gammaln")}
    for name, function in (functions | {"polygamma": partial(torch.polygamma, 1)}).items():
        yield _case(name, function, _SQUARE, arrange=lambda x: [x.sigmoid()])
    for name in ("remainder", "floor_divide", "ldexp"):
        yield _case(name, getattr(torch, name), _SQUARE, _SQUARE)
    yield _case("cross", linalg.cross, (100_000, 3), (100_000, 3))
    yield _case("cdist, p=1", partial(torch.cdist, p=1), _POINTS, _POINTS, backward=True)
    yield _case("pdist", F.pdist, _POINTS, backward=True)


def _labels(x: Tensor, *shape: int) -> Tensor:
    """Any but the first of the classes that x has scores for."""
    return torch.randint(1, x.shape[-1], shape, device=x.device)


def _graph(layout: torch.layout, x: Tensor) -> list[Tensor]:
    """With 10 edges for each node."""
    edges = torch.randint(len(x), (2, 10 * len(x)), device=x.device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        links = torch.sparse_coo_tensor(edges, x[:, :10].flatten(), (len(x), len(x)))
        return [links.coalesce().to_sparse(layout=layout), x]


def _segments(x: Tensor) -> Tensor:
    return torch.segment_reduce(x, "sum", offsets=torch.arange(0, len(x) + 1, 16, device=x.device))


def _layers() -> Iterator[Case]:
    for name, layout in (("COO", torch.sparse_coo), ("CSR", torch.sparse_csr)):
        options: Any = {"arrange": partial(_graph, layout), "family": _PRODUCTS}
        yield _case(f"{name} product", torch.matmul, (20_000, 64), **options)
    sample = partial(F.grid_sample, align_corners=False)
    resize = partial(F.interpolate, size=224, mode="bicubic", antialias=True)
    unpool, pool = partial(F.max_unpool2d, kernel_size=[2, 2]), torch.nn.MaxPool2d(2, 2, 0, 1, True)
    for backward in (False, True):
        case, product = (partial(_case, backward=backward, family=x) for x in (_REST, _PRODUCTS))
        bags: Any = {"arrange": lambda x: [_labels(x.T, 2048, 32), x]}
        for rows in (2000, 100_000):
            yield product("embedding_bag", partial(F.embedding_bag, mode="sum"), (rows, 64), **bags)
        yield product("conv3d", partial(F.conv3d, padding=1), _VOLUME, (32, 32, 3, 3, 3))
        double = partial(F.conv_transpose3d, stride=2)
        yield product("conv_transpose3d", double, _VOLUME, (32, 16, 2, 2, 2))
        yield case("segment_reduce", _segments, (16384, 64))
        yield case("avg_pool3d", torch.nn.AvgPool3d(2), _VOLUME)
        yield case("adaptive_avg_pool3d", torch.nn.AdaptiveAvgPool3d(7), _VOLUME)
        yield case("max_unpool2d", unpool, _IMAGES, arrange=pool)
        grid = (4, 128, 128, 2)
        yield case("grid_sample", sample, _IMAGES, grid, arrange=lambda x, at: [x, at.tanh()])
        yield case("antialiased interpolate", resize, (2, 3, 480, 640))
    losses: list[Any] = [
        (F.multi_margin_loss, _POINTS, lambda x: [x, _labels(x, len(x))]),
        (F.multilabel_margin_loss, _POINTS, lambda x: [x, F.pad(_labels(x, 800, 5), (0, 123)) - 1]),
        (F.ctc_loss, (200, 16, 32), lambda x: [x, _labels(x, 16, 40), [200] * 16, [40] * 16]),
    ]
    for loss, shape, arrange in losses:
        yield _case(loss.__name__, loss, shape, arrange=arrange, backward=True)


def _signals() -> Iterator[Case]:
    for shape in (3000, 400), (2048, 512), (1, 2**20), (256, 1009):
        yield _case("rfft", fft.rfft, shape)
    case = partial(_case, arrange=lambda *parts: [torch.complex(x, x.flip(-1)) for x in parts])
    yield case("irfft", fft.irfft, (2048, 257))
    yield case("fft", fft.fft, (1024, 1024))
    yield case("fft", fft.fft, (1, 100_003))
    yield case("fft2", fft.fft2, (24, 224, 224))
    for name in ("abs", "angle", "sgn", "exp"):
        yield case(f"complex {name}", getattr(torch, name), _SQUARE)
    yield case("complex div", torch.div, _SQUARE, _SQUARE)


def _matrices() -> Iterator[Case]:
    def definite(x: Tensor, *others: Tensor) -> list[Tensor]:
        return [x @ x.mT / x.shape[-1] + torch.eye(x.shape[-1], device=x.device), *others]

    lower = partial(linalg.solve_triangular, upper=False)
    for shape in _SQUARE, (128, 32, 32), (10_000, 4, 4):
        case = partial(
            _case, arrange=definite, family=_FACTORISATIONS if shape is _SQUARE else _REST
        )
        for name in ("cholesky", "lu_factor", "qr", "inv", "slogdet"):
            yield case(name, getattr(linalg, name), shape)
        yield case("solve", linalg.solve, shape, (*shape[:-1], 1))
        yield case("solve_triangular", lower, shape, shape, family=_REST)
    yield _case("solve_triangular, one column", lower, _SQUARE, (512, 1), arrange=definite)
    yield _case("matrix_exp", linalg.matrix_exp, (320, 320), arrange=lambda x: [x / 16])


@suite(
    "operators",
    "optimizers, medians, sparse products, 3-d layers, transforms and solvers under the override",
    *(
        at_most(f"{name}: time over torch's", x, lambda r, n=name: r.case.details["family"] == n)  # type: ignore[misc]
        for name, x in _TARGETS.items()
    ),
)
def _cases(bench: Bench) -> Iterator[Case]:
    return itertools.chain(_training(), _everyday(), _layers(), _signals(), _matrices())

"""Fourier transforms, and complex and special functions, under `rr.override`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import fft, special

import reduce_runtime as rr
from reduce_runtime._bench.case import Case
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import beside_torch, suite
from reduce_runtime._override.audit.ledger import with_serving

_ELEMENTS = (512, 512)
#: What each kind of function takes, made from two tensors of normal values.
_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "real": lambda x, y: [x],
    "complex": lambda x, y: [torch.complex(x, y)],
    "from 0 to 1": lambda x, y: [x.sigmoid()],
    "two real": lambda x, y: [x, y],
    "two complex": lambda x, y: [torch.complex(x, y), torch.complex(y, x)],
}
_TRANSFORMS: list[tuple[str, str, list[tuple[int, ...]]]] = [
    ("rfft", "real", [(3000, 400), (2048, 512), (1024, 1024), (1, 2**20), (256, 1009)]),
    ("irfft", "complex", [(2048, 257)]),
    ("fft", "complex", [(1024, 1024), (1, 100003)]),
    ("fft2", "complex", [(24, 224, 224)]),
]
_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "complex": {name: getattr(torch, name) for name in ("abs", "angle", "sgn", "exp")},
    "two complex": {"div": torch.div},
    "from 0 to 1": {
        **{name: getattr(special, name) for name in ("ndtri", "entr", "digamma")},
        "lgamma": torch.lgamma,
        "polygamma": partial(torch.polygamma, 1),
    },
    "real": {
        **{name: getattr(special, name) for name in ("i0", "i1e", "erfcx", "log_ndtr", "sinc")},
        "frac": torch.frac,
        "round": partial(torch.round, decimals=2),
        "logspace": lambda x: torch.logspace(-3, 3, x.numel(), device=x.device),
    },
    "two real": {"floor_divide": torch.floor_divide, "ldexp": torch.ldexp},
}


def _within_one_override(bench: Bench, case: Case) -> dict[str, float]:
    """Starting one for each turn would take far longer than the calls."""
    with rr.override():
        return bench.time(case)


def _case(name: str, function: Callable[..., Any], kind: str, shape: tuple[int, ...]) -> Case:
    def real(*args: Any) -> Any:
        y = function(*args)
        return torch.view_as_real(y) if y.is_complex() else y

    layout = f"{' x '.join(map(str, shape))}, {kind}"
    options: Any = {"arrange": _ARGUMENTS[kind], "timer": _within_one_override}
    peers: Any = {"torch": partial(with_serving, True, real)}
    return Case(name, torch.float32, layout, real, peers, [shape, shape], **options)


@suite(
    "signals",
    "Fourier transforms, and complex and special functions, under the override",
    beside_torch("signals", worst=0.1),
)
def _cases(bench: Bench) -> Iterator[Case]:
    for name, kind, shapes in _TRANSFORMS:
        yield from (_case(name, getattr(fft, name), kind, shape) for shape in shapes)
    for kind, functions in _FUNCTIONS.items():
        yield from (_case(name, f, kind, _ELEMENTS) for name, f in functions.items())

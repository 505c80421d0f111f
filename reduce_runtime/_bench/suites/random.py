"""Random numbers under `rr.override`, beside stock torch's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import reduce_runtime as rr
from reduce_runtime._bench.case import Case, distributed_alike
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import beside_torch, having, suite
from reduce_runtime._catalogue import MAIN

_ROWS = [(1024, 1024), (1024, 8192)]
#: Each operation's function, its shapes, and its least speed on a CPU, in times torch's.
_DRAWS: dict[str, tuple[Callable[..., Any], list[tuple[int, int]], float]] = {
    "rand": (torch.rand_like, _ROWS, 1.5),
    "randn": (torch.randn_like, _ROWS, 1),
    "dropout": (partial(F.dropout, p=0.1), _ROWS, 3),
    "multinomial": (partial(torch.multinomial, num_samples=1), [(32, 50257), (64, 128256)], 1),
}


@suite(
    "random",
    "rand, randn, dropout and multinomial under the override",
    *(beside_torch(name, having(operation=[name]), worst=x) for name, (*_, x) in _DRAWS.items()),
)
def _cases(bench: Bench) -> Iterator[Case]:
    for dtype, (name, (function, shapes, _)) in itertools.product(MAIN, _DRAWS.items()):
        for shape in shapes:
            yield Case(
                name,
                dtype,
                f"{shape[0]} rows of {shape[1]}",
                function,
                {"torch": function},
                [shape],
                arrange=(lambda x: [x.softmax(-1)]) if name == "multinomial" else lambda x: [x],
                backward=name == "dropout",
                context=rr.override,
                check=distributed_alike,
            )

"""Random numbers under `rr.override`, beside stock torch's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import reduce_runtime as rr
from reduce_runtime._bench.case import Case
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


def _distributed_alike(case: Case, arguments: Sequence[Any]) -> bool:
    """The numbers are not torch's, so only their means, and those of their squares, can agree."""
    for ours, theirs in zip(*case.results(arguments), strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        for power in (1, 2):
            gaps = ours.float() ** power - theirs.float() ** power
            # In 16 bits, torch's own means are off by up to a rounding.
            rounding = torch.finfo(case.dtype).eps * (theirs.float().abs() ** power).mean()
            if not gaps.mean().abs() <= 6 * gaps.std() / gaps.numel() ** 0.5 + 2 * rounding:
                return False
    return True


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
                check=_distributed_alike,
            )

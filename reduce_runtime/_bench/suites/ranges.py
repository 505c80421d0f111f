"""What staying in range costs: each reduction beside its plain definition."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from reduce_runtime._bench.case import Case, Result, equal_to_peer
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import at_most, suite
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.reduction_op import REDUCTIONS, Reduce
from reduce_runtime._ops.reductions.linalg import EUCLIDEAN

_SMALL = (8, 768)
_VALUES = {"near 1": lambda x: (1 + x / 1000,), "zeros": lambda x: (torch.zeros_like(x),)}


def _run(record: Reduce, dim: int, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return apply(record, (x,), dim, False, None, (1,) * len(record.params))


def _is_small(result: Result) -> bool:
    return result.case.shapes[0] == _SMALL


@suite(
    "range",
    "what staying in range costs on ordinary input",
    at_most("100,000 elements or more, times the plain time", 1.05, lambda r: not _is_small(r)),
    at_most("a small call, us more", 1, _is_small, lambda r: r.microseconds() * (1 - r.ratio())),
)
def _cases(bench: Bench) -> Iterator[Case]:
    records = [REDUCTIONS["mean"], REDUCTIONS["var"], EUCLIDEAN, REDUCTIONS["prod"]]
    shapes = [_SMALL, (128, 784), (2048, 2048)]
    for record, shape, dim, values in itertools.product(records, shapes, (1, 0), _VALUES):
        layout = f"{shape[0]} x {shape[1]} over dim {dim}, {values}"
        ours, plain = (partial(_run, one, dim) for one in (record, record.plain_form))
        inputs = ([shape], _VALUES[values])
        yield Case(
            record.name, torch.float32, layout, ours, {"plain": plain}, *inputs, check=equal_to_peer
        )

"""`Backend.prepare_slices`: rows that each have their own start and length."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance.cases.operations.operation import Dims, Operation, composed_float32
from reduce_conformance.cases.operations.primitives import serving
from reduce_runtime.plugin import Chain, Launch, Link, Slices, Temporary, program_for

_PRODUCT = rr.Reduction(
    name="product", identity=0, lift=lambda a, b: a * b, combine=lambda a, b: a + b
)
#: It neither commutes nor associates, so it cannot be padded.
_LEANING = replace(_PRODUCT, name="leaning", combine=lambda a, b: a * 0.75 - b)


def _bounds(rows: tuple[int, ...], size: int, ordered: bool) -> list[Tensor]:
    """Of the batch or of each row. The first slice is the whole dim."""
    number = torch.arange(rows[0] * rows[1]).view(*rows, 1, 1)
    starts = number * number * 5 % size
    order = (torch.arange(size) // 3 * 4 + torch.arange(size) % 3)[:, None]  # runs of three
    return [starts, (size - 1 - number * 7) % (size - starts) + 1, (order + number) % size][
        : 2 + ordered
    ]


def _sliced(
    reduction: rr.Reduction, chained: bool, library: Any, dims: Dims, a: Tensor, b: Tensor
) -> Any:
    """A batched product. In a chain, a map then multiplies the slices by its results."""
    program = program_for(reduction, a.dtype, b.dtype)
    backend, inputs = serving(a.device, program), torch.broadcast_tensors(a[..., None], b[:, None])
    shape, results = tuple(inputs[0].shape), []
    for rows, ordered in [(1, False), (shape[1], False), *[(1, True)] * (not chained)]:
        bounds = [x.to(a.device) for x in _bounds((shape[0], rows), shape[2], ordered)]
        slices = Slices(tuple(x.expand(shape).stride() for x in bounds), shape[2])
        y = a.new_empty(*shape[:2], 1, shape[3])
        chain = Chain.of(first := Launch.over(program, inputs, [y], dims=[2]), slices)
        if chained:
            factors, y = [inputs[1], y.expand(shape)], a.new_zeros(shape)
            second = Launch.over(program, factors, [y], ())
            links = Link(first, (0, 1), (5,)), Link(second, (1, 5), (4,))
            chain = replace(
                chain, links=links, temporaries=(Temporary(a.dtype, y[:, :, 0].numel()),)
            )
        backend.prepare_slices(chain)([*inputs, *bounds], [y])
        results.append(y)
    return results


def operations() -> Iterator[Operation]:
    samples = "3x2xr37x5 2x5xr67x21 3x1xr301x1 2x1xr5003x16"
    direct = partial(composed_float32, samples=samples, gradients=(), outputs="any", native=False)
    direct = partial(direct, signature="BMKN,BMK,BKN")
    yield direct("slices.product", partial(_sliced, _PRODUCT, False))
    yield direct("slices.leaning", partial(_sliced, _LEANING, False))
    yield direct("slices.chain", partial(_sliced, _PRODUCT, True))

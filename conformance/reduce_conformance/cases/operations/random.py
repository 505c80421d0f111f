"""Random numbers: the maps that make them, and torch's operators from a seed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance.cases.operations.operation import Dims, Operation, composed
from reduce_runtime._catalogue import FLOAT32, FLOATS, MAIN
from reduce_runtime._ops.random import distributions
from reduce_runtime._ops.random.streams import Counters, draw
from reduce_runtime._ops.random.threefry import Variates
from reduce_runtime._runtime import registry
from reduce_runtime.scalar import Scalar

aten = torch.ops.aten

#: Both of its words are negative as int32.
_KEY = -0x3C6EF372_14057B7F
_operation = partial(composed, gradients=(), outputs="any", native=False)


def _normal(library: Any, dims: Dims, x: Tensor, out: Tensor | None) -> Tensor:
    return draw(distributions.normal, _KEY, (x,), x.dtype, 0.3, 1.7, out=out)[0]


def _counters(library: Any, dims: Dims, x: Tensor) -> tuple[Tensor, ...]:
    """Each row has its own key. Its counters pass a multiple of 2^31, and the first row's 2^32."""
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    stream = Counters(rows[:, None] * 2**31 + _KEY, (rows[:, None] + 2) * 2**31 - 7, columns)
    return draw(distributions.dropout, stream, (x,), (x.dtype, torch.bool), 0.7, 1 / 0.7)


def _low_bits(random: Variates, _: Scalar) -> Scalar:
    return random.integer() & 255


def _far(library: Any, dims: Dims, x: Tensor, out: Tensor | None) -> Tensor:
    """The last column of 2^16 for each element. The reference is given just those counters."""
    if registry.chosen.get() == "reference":
        starts = torch.arange(len(x)) * 2**16
        stream = Counters(torch.tensor(_KEY), starts, torch.tensor(2**16 - 1))
        return draw(_low_bits, stream, (x,), x.dtype, out=out)[0]
    y = draw(_low_bits, _KEY, (x[:, None].expand(-1, 2**16),), x.dtype)[0][:, -1]
    return y if out is None else out.copy_(y)


def _sizes(x: Tensor) -> Tensor:
    """Finite parameters above 0, of many magnitudes."""
    return (x * x).nan_to_num(1, 1) + 2.0**-14


def _chances(x: Tensor) -> Tensor:
    return _sizes(x) / (_sizes(x) + 1)


def _weights(x: Tensor) -> Tensor:
    """About half are 0, but not a row's first."""
    return torch.cat([_sizes(x[:, :1]), _sizes(x).masked_fill(x < 0, 0)[:, 1:]], 1)


def _fills(x: Tensor) -> list[Tensor]:
    new = partial(torch.empty_like, x)
    return [
        *(torch.rand_like(x), new().uniform_(-3, 0.7), torch.randn_like(x)),
        *(new().normal_(0.3, 1.7), torch.normal(x, _sizes(x)), new().log_normal_(0.3, 0.7)),
        *(new().exponential_(0.3), new().cauchy_(0.3, 1.7), new().geometric_(0.03)),
        *(new().bernoulli_(0.3), torch.bernoulli(_chances(x))),
    ]


def _forms(x: Tensor) -> list[Tensor]:
    """Strided outputs, one value alone, other kinds of dtype, and a generator of the device."""
    table, generator = x.new_zeros(x.shape[1], 3 * len(x)), torch.Generator(x.device).manual_seed(7)
    table.T[::3].uniform_()
    table.T[1::3].normal_(generator=generator)
    table.T[2::3].exponential_(generator=generator)
    whole, flags = (torch.empty_like(x, dtype=dtype) for dtype in (torch.int32, torch.bool))
    pairs = torch.view_as_complex(x.new_empty(*x.shape, 2)).normal_()
    others = whole.geometric_(0.03), flags.bernoulli_(0.3), torch.view_as_real(pairs)
    return [table, x.new_empty(()).normal_(), *others]


def _integers(x: Tensor) -> list[Tensor]:
    """Between draws of floats, which take their keys from the same words."""
    draws = []
    for generator in (None, torch.Generator(x.device).manual_seed(7)):
        options: dict[str, Any] = {"generator": generator, "device": x.device}
        draws += [torch.randint(-3, high, x.shape, **options) for high in (1000, 2**40)]
        draws += [torch.randperm(x.numel(), **options), torch.rand(x.shape, **options)]
    return draws


def _dropout(x: Tensor) -> list[Tensor]:
    others = F.dropout1d(x, 0.3), F.alpha_dropout(x, 0.3, True), F.rrelu(x, training=True)
    return [F.dropout(x, 0.3), F.dropout(x.clone(), 0.1, inplace=True), *others]


def _attention(x: Tensor) -> list[Tensor]:
    attend = partial(F.scaled_dot_product_attention, x, x.flip(3), x.flip(1), dropout_p=0.3)
    return [attend(), attend(is_causal=True)]


def _multinomial(x: Tensor) -> list[Tensor]:
    pick = _weights(x).multinomial
    return [pick(1), pick(min(x.shape[1], 301)), pick(37, replacement=True)]


def _gamma(x: Tensor) -> list[Tensor]:
    return [aten._standard_gamma(_sizes(x)), aten._sample_dirichlet(_sizes(x))]


def _slopes(x: Tensor) -> list[Tensor]:
    """At drawn values, and at unrelated ones, which lie far in the tails."""
    shapes, others, (gamma, share) = _sizes(x), _sizes(x.flip(1)), _gamma(x)
    slopes = [aten._standard_gamma_grad(shapes, y) for y in (gamma, others)]
    totals = shapes + others
    return slopes + [aten._dirichlet_grad(y, shapes, totals) for y in (share, _chances(x.flip(0)))]


def _counts(x: Tensor) -> list[Tensor]:
    return [torch.poisson(_sizes(x)), torch.binomial(_sizes(x).ceil(), _chances(x.flip(1)))]


def _rows(x: Tensor) -> list[Tensor]:
    with rr.seed_rows(row * 2**31 - 1 for row in range(len(x))):
        return [torch.rand_like(x), torch.randn_like(x), *_multinomial(x), *_gamma(x)]


def _seeded(name: str, program: Callable[[Tensor], list[Tensor]], **fields: Any) -> Operation:
    def function(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(2026)
            return program(x)

    usual: dict[str, Any] = {"samples": "5xr301", "values": ("wide",)}
    return _operation(f"random.{name}", function, overrides=True, **usual | fields)


LONG = (_operation("random.far", _far, dtypes=(torch.uint8,), takes_out=True),)


def operations() -> Iterator[Operation]:
    yield _operation("random", _normal, "5xr301 3x7xr11 r1 r70001", takes_out=True)
    yield _operation("random.counters", _counters, "5xr301 67xr9")
    yield _seeded("fills", _fills)
    yield _seeded("forms", _forms, dtypes=(torch.float32, torch.float64))
    yield _seeded("integers", _integers, dtypes=FLOAT32)
    yield _seeded("dropout", _dropout, gradients=FLOATS)
    attention = {"samples": "2x2x19xr8 1x1x150xr4", "values": ("moderate",), "gradients": MAIN}
    yield _seeded("attention", _attention, **attention)
    yield _seeded("multinomial", _multinomial, samples="5xr301 2xr50257")
    yield _seeded("gamma", _gamma)
    yield _seeded("slopes", _slopes, samples="5xr67")
    yield _seeded("counts", _counts)
    yield _seeded("rows", _rows, dtypes=MAIN)
    yield from LONG

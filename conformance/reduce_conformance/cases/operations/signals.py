"""Fourier transforms, complex and special functions, rounding and ranges, under the override."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fft, special

from reduce_conformance.cases.operations.operation import Dims, Operation, composed_float32


def _parts(*results: Tensor) -> list[Tensor]:
    return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]


def _transforms(library: Any, dims: Dims, x: Tensor, y: Tensor) -> list[Tensor]:
    """Lengths of one, two and three factors, odd and even, and a large prime."""
    z = torch.complex(x, y)
    real = [f for n in (45, 400, 211) for f in (fft.rfft(x, n), fft.irfft(z, n))]
    return _parts(*real, fft.fft(x, 12), fft.ifft(z[0], 1080), fft.fft2(z, norm="ortho"))


def _spectrogram(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    window = torch.hann_window(16, device=x.device)
    z = torch.stft(x, 16, window=window, return_complex=True)
    return [z.abs() ** 2, torch.istft(z, 16, window=window)]


def _complex(library: Any, dims: Dims, x: Tensor, y: Tensor) -> list[Tensor]:
    z, w = torch.complex(x, y), torch.polar(y.abs(), x)
    powers = z.exp(), z.log(), z.sqrt(), z**2, z**1.5
    return _parts(z.abs(), z.angle(), x.angle(), z.sgn(), z / w, z / y, 1 - z.reciprocal(), *powers)


def _gamma(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    x = x * 3 + 0.1
    positive = x.abs() + 1
    return [
        x.lgamma(),
        x.digamma(),
        x.polygamma(1),
        positive.mvlgamma(3),
        special.zeta(2.5, positive),
    ]


def _special(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    bessel = [f(x * 4) for f in (special.i0, special.i0e, special.i1, special.i1e)]
    tails = special.erfcx(x * x * 3 - 2), special.log_ndtr(x * 4), special.ndtri(x.sigmoid())
    return [*bessel, *tails, special.entr(x.abs()), x.sinc()]


def _rounding(library: Any, dims: Dims, x: Tensor, y: Tensor) -> list[Tensor]:
    x = x * 37
    quotients = (x // y).detach(), x.div(y, rounding_mode="trunc"), x % y, x.fmod(y)
    return [*quotients, x.frac(), x.round(decimals=2), x.round(decimals=-1), x.ldexp(y)]


def _ranges(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    n, device = x.shape[-1], x.device
    window = torch.kaiser_window(n, device=device)
    return [torch.logspace(-3, 2, n, device=device), window, fft.fftfreq(n, 0.3, device=device)]


def operations() -> Iterator[Operation]:
    plain = partial(composed_float32, samples="3xr67", overrides=True, outputs="any")
    pairs = partial(plain, further_inputs=(None,))
    yield pairs("fft", _transforms)
    yield plain("fft.stft", _spectrogram)
    yield pairs("elementwise.complex", _complex)
    yield plain("elementwise.gamma", _gamma)
    yield plain("elementwise.special", _special)
    yield pairs("elementwise.rounding", _rounding)
    yield plain("elementwise.ranges", _ranges, gradients=())

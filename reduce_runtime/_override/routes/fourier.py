"""Fourier transforms of any length. Each factor of the length is one real matrix product.

A signal is held as *planes*: a real tensor whose first dim has the real part, and then the
imaginary part if there is one. Its last dim is transformed. Only that length chooses the factors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reduce_runtime._cache import memoized
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.matmul import sum_of_products
from reduce_runtime._override.routes import roots
from reduce_runtime._override.routes.route import Route

#: Primes are gathered into factors of about this size. These two numbers decide the bits.
_RADIX = 32
#: A length with a prime factor from here on is transformed by a convolution.
_LARGE_PRIME = 200


def _untangled(a: Any, b: Any, c: Any, d: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    """For z = a + bi, its mirror image m = c - di and a root w, it is (z + m) + w (z - m)."""
    return (a + c) + ((a - c) * cos - (b + d) * sin), (b - d) + ((a - c) * sin + (b + d) * cos)


_STAGE = Formula("fft", sum_of_products, "aten::fft stage", contiguous=True)
_TIMES = Formula("fft", lambda a, b, c, d: (a * c - b * d, a * d + b * c), "aten::fft product")
_UNTANGLE = Formula("fft", _untangled, "aten::fft of pairs")


@memoized
def _factors(n: int) -> tuple[int, ...]:
    """In falling order, or none if n has a large prime. Each prime joins the least so far."""
    factors = [1]
    while _RADIX ** len(factors) < n:
        factors.append(1)
    primes = []
    for prime in range(2, _LARGE_PRIME):
        while n % prime == 0:
            primes.append(prime)
            n //= prime
    for prime in reversed(primes):
        factors[factors.index(min(factors))] *= prime
    return () if n > 1 else tuple(sorted([f for f in factors if f > 1] or [1], reverse=True))


def _mapped(formula: Formula, x: Tensor, *others: Tensor) -> Tensor:
    """A function of complex values, whose result has the shape of x."""
    result = x.new_empty(x.shape)
    apply(formula, tuple([part for z in (x, *others) for part in z.unbind()]), out=result.unbind())
    return result


_times = partial(_mapped, _TIMES)


def _untangle(half: Tensor, n: int, sign: int) -> Tensor:
    """Between half a real signal's spectrum and that of its pairs, taken as complex numbers."""
    return _mapped(_UNTANGLE, half, half.flip(-1), roots.table(half, roots.turned, n, sign))


def _transform(x: Tensor, n: int, sign: int, scale: float, count: int, parts: int = 2) -> Tensor:
    """The first `count` results for x with zeros up to n. With `parts` 1, their real parts.

    This is Stockham's order: x holds `rest` interleaved transforms of length `done`.
    """
    if not (factors := _factors(n)):
        return _by_convolution(x, n, sign, scale, count)[:parts]
    done, rest = 1, n
    for radix in factors:
        rest //= radix
        if short := -x.shape[-1] % rest:
            x = F.pad(x, (0, short))
        x = x.unflatten(-1, (-1, rest, done))
        if done > 1:
            twiddles = roots.table(x, roots.twiddles, radix, done, sign, radix * done)
            x = _times(x, twiddles[:, :, None])
        rows, last = (-(-count // done), True) if rest == 1 else (radix, False)
        w = roots.table(x, roots.matrix, rows, x.shape[-3], sign, radix, scale if last else 1.0)
        # Both become (part, batch..., rest, row, done, summed part, summed index).
        w = w[: parts if last else 2, :, None, : len(x)].unflatten(0, [-1] + [1] * (x.ndim - 3))
        x = x.movedim((0, -3), (-2, -1))[None, ..., None, :, :, :]
        x = apply(_STAGE, (w, x), (-2, -1), False)[0].flatten(-3)
        done *= radix
    return x[..., :count]


def _by_convolution(x: Tensor, n: int, sign: int, scale: float, count: int) -> Tensor:
    """Bluestein's: 2jk is j^2 + k^2 - (k - j)^2."""
    length = x.shape[-1]
    least = length + count - 1
    size = min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15, 25))
    chirp, back = (roots.table(x, roots.chirp, n, way) for way in (sign, -sign))
    taps = [back[:, :count], x.new_zeros(2, size - least), back[:, 1:length].flip(1)]
    response = _transform(torch.cat(taps, 1), size, -1, 1 / size, size)
    x = _times(x if len(x) == 2 else torch.cat([x, torch.zeros_like(x)]), chirp[:, :length])
    x = _times(_transform(x, size, -1, 1.0, size), response)
    return _times(_transform(x, size, 1, scale, count), chirp[:, :count])


def _planes(x: Tensor) -> Tensor:
    if x.dtype.to_real().itemsize < 4:
        raise NotImplementedError("a CPU has no transforms in 16 bits")
    return torch.view_as_real(x.resolve_conj()).movedim(-1, 0) if x.is_complex() else x[None]


def _scale(n: int, normalization: int) -> float:
    if n < 1:
        raise RuntimeError(f"fft(): invalid number of data points ({n}) specified")
    return 1 / (1, math.sqrt(n), n)[normalization]


def _along(x: Tensor, dims: Sequence[int], normalization: int, sign: int) -> Tensor:
    for dim in dims:
        n = x.shape[dim]
        x = _transform(x.movedim(dim, -1), n, sign, _scale(n, normalization), n)
        x = x.movedim(-1, dim)
    return x


def _always_real(half: Tensor, n: int) -> Tensor:
    """The terms of half a spectrum that are their own mirror images."""
    return half[..., :: n if n % 2 else n // 2]


def _from_end(x: Tensor, dims: Sequence[int]) -> list[int]:
    return [dim % x.ndim - x.ndim for dim in dims]


def _complex(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    dims = _from_end(x, dims)
    return torch.complex(*_along(_planes(x), dims, normalization, -1 if forward else 1))


def _from_real(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    """An even length is transformed as half as many pairs."""
    *others, last = _from_end(x, dims)
    n = x.shape[last]
    y, scale = _planes(x).movedim(last, -1), _scale(n, normalization)
    if n % 2:
        y = _transform(y, n, -1, scale, n // 2 + 1)
    else:
        y = _transform(y[0].unflatten(-1, (-1, 2)).movedim(-1, 0), n // 2, -1, scale / 2, n // 2)
        y = _untangle(torch.cat([y, y[..., :1]], -1), n, -1)
    _always_real(y[1], n).zero_()
    if not onesided:
        y = torch.cat([y, y[..., 1 : (n + 1) // 2].flip(-1)], -1)
        y[1, ..., n // 2 + 1 :].neg_()
    return torch.complex(*_along(y.movedim(-1, last), others, normalization, -1))


def _to_real(x: Tensor, dims: Sequence[int], normalization: int, n: int) -> Tensor:
    scale, (*others, last) = _scale(n, normalization), _from_end(x, dims)
    half = _along(_planes(x.narrow(last, 0, n // 2 + 1)), others, normalization, 1)
    half = half.movedim(last, -1).clone(memory_format=torch.contiguous_format)
    _always_real(half[1], n).zero_()
    if n % 2:  # twice the real part of the transform of this half
        half[0, ..., 0].mul_(0.5)
        y = _transform(half, n, 1, 2 * scale, n, 1)[0]
    else:
        pairs = _transform(_untangle(half, n, 1)[..., :-1], n // 2, 1, scale, n // 2)
        y = torch.view_as_real(torch.complex(*pairs)).flatten(-2)
    return y.movedim(-1, last)


def _fit(call: dict[str, Any]) -> None:
    call["last_dim_size"] = max(2 * call["self"].shape[call["dim"][-1]] - 2, 1)


ROUTES = {
    "_fft_c2c": Route(_complex),
    "_fft_r2c": Route(_from_real),
    "_fft_c2r": Route(_to_real, fit=_fit),
}

"""Input values, assembled bit by bit from integer hashes, so that every machine makes the same.

The shipped digests depend on each recipe here. Add new ones; do not change these.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from reduce_conformance.bits import from_raw

_FRACTION_BITS = {torch.float16: 10, torch.bfloat16: 7, torch.float32: 23, torch.float64: 52}
_U = np.uint64


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    x = (x ^ (x >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> _U(27))) * _U(0x94D049BB133111EB)
    return x ^ (x >> _U(31))


class _Grid:
    """Some outputs' rows of one real dtype. Every array is int64, and holds elements' bits."""

    def __init__(self, dtype: torch.dtype, rows: np.ndarray, length: int, stream: int) -> None:
        self.dtype, self.length, self.stream = dtype, length, stream
        self.row, self.column = rows[:, None], np.arange(length, dtype=np.int64)[None, :]
        self.is_float, self.width = dtype.is_floating_point, 8 * dtype.itemsize
        self.sign = -(1 << (self.width - 1))
        if self.is_float:
            self.point = _FRACTION_BITS[dtype]
            self.bias = (1 << (self.width - self.point - 2)) - 1
            self.one, self.greatest = self.bias << self.point, (2 * self.bias + 1) << self.point
            self.least = self.greatest | self.sign
        else:
            self.one = 1
            self.least, self.greatest = (self.sign, ~self.sign) if dtype.is_signed else (0, -1)

    def noise(self, salt: int, column: np.ndarray | None = None) -> np.ndarray:
        seed = _mix(
            (self.row * 4096 + self.stream * 64 + salt + 1).astype(_U) + _U(self.length << 40)
        )
        position = (self.column if column is None else column).astype(_U)
        return _mix(seed + position * _U(0x9E3779B97F4A7C15)).view(np.int64)

    def below(self, limit: int, salt: int, column: np.ndarray | None = None) -> np.ndarray:
        return (self.noise(salt, column) & (2**62 - 1)) % limit

    def spot(self, salt: int) -> np.ndarray:
        """True at one place in each row."""
        return self.column == self.below(max(self.length, 1), salt, np.zeros((1, 1), np.int64))

    def floats(self, low: int, high: int, column: np.ndarray | None = None) -> np.ndarray:
        """Any sign and fraction, with an exponent from `low` to `high`."""
        exponent = self.below(high - low + 1, 1, column) + (low + self.bias)
        return self.noise(0, column) & (self.sign | (1 << self.point) - 1) | exponent << self.point


def _wide(g: _Grid) -> np.ndarray:
    if not g.is_float:
        return g.noise(0)
    return g.floats(-8, 3) if g.dtype == torch.float16 else g.floats(-10, 10)


def _cancelling(g: _Grid) -> np.ndarray:
    """Small values between large ones, each of which meets its negative at the mirrored place."""
    if not g.is_float:
        return _wide(g)
    mirror = g.length - 1 - g.column
    # So far apart that even a 16-bit result shows which bits the accumulator dropped.
    pair, top = np.minimum(g.column, mirror), min(max(g.point, 23) + 1, g.bias)
    small = min(top - 22, 1)
    large = g.floats(top - 2, top, pair) ^ np.where(g.column > mirror, g.sign, 0)
    return np.where(g.below(3, 2, pair) == 0, large, g.floats(small - 3, small))


def _near_one(g: _Grid) -> np.ndarray:
    """Factors whose long product neither overflows nor vanishes."""
    if not g.is_float:
        return g.noise(0) | 1
    reach = 1 << max(g.point - 7, 1)
    return (g.one + g.below(3 * reach + 1, 1) - 2 * reach) | g.noise(0) & g.sign


def _offset(g: _Grid) -> np.ndarray:
    """A mean that dwarfs the spread."""
    if not g.is_float:
        return g.greatest - g.below(4, 0)
    return g.one + (min(13, g.point - 4) << g.point) + g.below(1 << max(g.point - 12, 3), 0)


def _subnormal(g: _Grid) -> np.ndarray:
    if not g.is_float:
        return g.below(3, 0)
    return g.noise(0) & g.sign | g.below(1 << g.point, 1) >> g.below(g.point, 2)


def _huge(g: _Grid) -> np.ndarray:
    if not g.is_float:
        return np.where(g.below(2, 0) == 0, g.least, g.greatest)
    return g.floats(g.bias - 2, g.bias)


def _sizes(g: _Grid) -> np.ndarray:
    """Each of seven rows has a size of its own, from the least normal one to the greatest."""
    if not g.is_float:
        return _wide(g)
    step = (2 * g.bias - 4) * (g.row * 3 % 7) // 6
    return g.floats(1 - g.bias, 4 - g.bias) + (step << g.point)


def _zeros(g: _Grid) -> np.ndarray:
    return g.noise(0) & (g.sign if g.is_float else 0)


def _ties(g: _Grid) -> np.ndarray:
    if not g.is_float:
        return g.below(4, 0) - 2
    return g.noise(0) & g.sign | g.one + (g.below(2, 1) << g.point)


def _nans(g: _Grid) -> np.ndarray:
    """Of either sign and any payload, signalling ones too."""
    return g.noise(3) | g.greatest | 1 if g.is_float else g.noise(3)


def _nan_among(g: _Grid, place: np.ndarray) -> np.ndarray:
    return np.where(place, _nans(g), np.where(g.spot(6), g.greatest, _wide(g)))


_Recipe = Callable[[_Grid], "np.ndarray | int"]

#: Row i of "special" follows recipe i, so that one launch meets them all.
_SPECIAL: tuple[_Recipe, ...] = (
    _ties,
    _subnormal,
    _zeros,
    lambda g: g.sign if g.is_float else 0,
    lambda g: g.least,
    lambda g: g.greatest,
    lambda g: np.where(g.spot(4), g.greatest, _wide(g)),
    lambda g: np.where(g.spot(4), g.greatest, np.where(g.spot(5), g.least, _wide(g))),
    lambda g: _nan_among(g, g.column == 0),
    lambda g: _nan_among(g, g.column == g.length - 1),
    lambda g: _nan_among(g, g.spot(4) | g.spot(5)),
    _nans,
    lambda g: np.where(g.spot(4), 1, _zeros(g)),
    lambda g: np.where(g.spot(4), 0, _near_one(g)),
    lambda g: _wide(g)[:, :1],
    lambda g: _wide(g) | g.sign,
    _huge,
    _cancelling,
    _offset,
)
SPECIAL_ROWS = len(_SPECIAL)


def _special(g: _Grid) -> np.ndarray:
    bits = np.empty((len(g.row), g.length), np.int64)
    for first, recipe in enumerate(_SPECIAL):
        rows = slice(first, None, SPECIAL_ROWS)
        bits[rows] = recipe(_Grid(g.dtype, g.row[rows, 0], g.length, g.stream))
    return bits


def _edge_table(g: _Grid) -> list[int]:
    if not g.is_float:
        # Past 2^24 and 2^53 come the ties of a conversion to a float, and what rounds twice.
        wanted = [0, 1, 2, -1, -2, 255, 2**16, 2**24 + 1, 2**24 + 3, 2**31 - 1, -(2**31), 2**32 - 1]
        wanted += [2**32, 2**53 + 1, 2**53 + 3, 2**60 + 2**36 + 1, -(2**24) - 1, -(2**53) - 1]
        return [*wanted, g.least, g.least + 1, g.greatest, g.greatest - 1]

    def power(exponent: int, fraction: int = 0) -> int:
        return g.one + (exponent << g.point) + fraction

    normal, half = 1 << g.point, 1 << (g.point - 1)
    signed = [0, 1, normal, g.one, power(1, half), power(31), power(63), g.greatest - 1, g.greatest]
    # Ties of rounding to bfloat16 and float16, and float16's overflow and underflow.
    ties = [power(0, half >> 7), power(0, 3 * half >> 7), power(0, half >> 10)]
    ties += [power(0, (half >> 10) + 1), power(16, -(half >> 10)), power(-25), power(-25, 1)]
    rest = [normal - 1, g.one - 1, power(63, -1), g.greatest | half, g.least | 1]
    return [*signed, *(bits | g.sign for bits in signed), *ties, *rest]


def _edges(g: _Grid) -> np.ndarray:
    """Between two inputs, every pair of edge values; then ordinary values, and any bits at all."""
    table = np.array(_edge_table(g), np.int64)
    size = len(table)
    paired = table[(g.row // size if g.stream else g.row) % size]
    other = g.noise(7) if g.is_float else g.noise(7) >> g.below(g.width, 8)
    return np.where(g.row < size * size, paired, np.where(g.row % 2 == 0, _wide(g), other))


def _halfway(g: _Grid) -> np.ndarray:
    """Fractions that end early, so that roundings, sums and products meet ties."""
    if not g.is_float:
        return _wide(g)
    beside_last_bit = (g.row % 2 == 1) & (g.stream > 0)
    bits = np.where(beside_last_bit, g.floats(-g.point - 2, 1 - g.point), g.floats(-1, 2))
    dropped = g.below(g.point + 1, 2)
    return bits >> dropped << dropped


RECIPES: dict[str, _Recipe] = {
    "wide": _wide,
    "moderate": lambda g: g.floats(-4, 1) if g.is_float else g.noise(0),
    "cancelling": _cancelling,
    "near-one": _near_one,
    "offset": _offset,
    "subnormal": _subnormal,
    "sizes": _sizes,
    "zeros": _zeros,
    "ties": _ties,
    "last": lambda g: np.where(g.column == g.length - 1, g.greatest, g.one),
    "special": _special,
    "edges": _edges,
    "halfway": _halfway,
}


def generate(recipe: str, dtype: torch.dtype, rows: int, length: int, input: int) -> torch.Tensor:
    """The (rows, length) values of a call's input number `input`."""

    def part(real: torch.dtype, stream: int) -> np.ndarray:
        grid = _Grid(real, np.arange(rows, dtype=np.int64), length, stream)
        bits = np.broadcast_to(RECIPES[recipe](grid), (rows, length))
        if dtype.is_complex and stream % 2 and recipe == "near-one":
            bits = grid.floats(-9, -5)
        return (bits & 1 if real == torch.bool else bits).astype(f"u{real.itemsize}")

    if not dtype.is_complex:
        return from_raw(part(dtype, 2 * input), dtype)
    both = np.stack([part(dtype.to_real(), 2 * input + k) for k in (0, 1)], axis=-1)
    return torch.view_as_complex(from_raw(both, dtype.to_real()))


def values_like(shape: Sequence[int], like: torch.Tensor, input: int) -> torch.Tensor:
    """Moderate values of any shape, in the dtype and on the device of `like`."""
    values = generate("moderate", like.dtype, 1, torch.Size(shape).numel(), input)
    return values.view(tuple(shape)).to(like.device)

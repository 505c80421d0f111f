"""Threefry-2x32 with 20 rounds, and the basic variates that are made from its words."""

from __future__ import annotations

import math

from reduce_runtime.scalar import Scalar, log, sqrt, where
from reduce_runtime.scalar import _coefficients as fits
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._math import FORMATS, at_most, horner
from reduce_runtime.scalar._value import convert

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
#: What is added to a key for each further block of an element: 2^64 over the golden ratio.
_KEY_STEP = 0x9E3779B97F4A7C15


def signed(number: int) -> int:
    """The int64 with the number's low 64 bits."""
    return (number + 2**63) % 2**64 - 2**63


def key_step(blocks: int) -> int:
    return signed(blocks * _KEY_STEP)


def _words(x: Scalar) -> tuple[Scalar, Scalar]:
    return convert(x, Type.I32), convert(x >> 32, Type.I32)


def _top_bits(word: Scalar, count: int) -> Scalar:
    return (word >> (32 - count)) & (2**count - 1)


def threefry(key: Scalar, counter: Scalar) -> tuple[Scalar, Scalar]:
    """Two int32 words. The first word of the int64 key and counter is their low half."""
    (k0, k1), (a, b) = _words(key), _words(counter)
    keys = (k0, k1, k0 ^ k1 ^ _PARITY)
    a, b = a + k0, b + k1
    for number in range(20):
        a, turn = a + b, _ROTATIONS[number % 8]
        b = ((b << turn) | _top_bits(b, turn)) ^ a
        if number % 4 == 3:
            count = number // 4 + 1
            a, b = a + keys[count % 3], b + (keys[(count + 1) % 3] + count)
    return a, b


def _is_odd(word: Scalar) -> Scalar:
    return (word & 1) != 0


class Variates:
    """One element's random values, in one floating type. Each call takes blocks of its own."""

    def __init__(self, key: Scalar, counter: Scalar, type: Type) -> None:
        self._key, self._counter, self._type, self._taken = key, counter, type, 0

    def _block(self) -> tuple[Scalar, Scalar]:
        key = self._key + key_step(self._taken) if self._taken else self._key
        self._taken += 1
        return threefry(key, self._counter)

    def _fraction(self, *words: Scalar) -> Scalar:
        """Strictly between 0 and 1, from the top 31 bits of each word."""
        fraction: Scalar | float = 0.5
        for word in reversed(words):
            fraction = (convert(_top_bits(word, 31), self._type) + fraction) * 2.0**-31
        assert isinstance(fraction, Scalar)
        return at_most(fraction, 1 - 2.0 ** -(FORMATS[self._type].fraction_bits + 1))

    def integer(self) -> Scalar:
        """Any int64."""
        a, b = self._block()
        return (convert(b, Type.I64) << 32) | (convert(a, Type.I64) & (2**32 - 1))

    def uniform(self) -> Scalar:
        return self._fraction(*self._block())

    def tail(self) -> tuple[Scalar, Scalar]:
        """A uniform value as its distance from the nearer of 0 and 1, and whether that is 1."""
        a, b = self._block()
        return self._fraction(a, b) * 0.5, _is_odd(a)

    def exponential(self) -> Scalar:
        """Never 0. Small values are as fine as large ones, since they decide `multinomial`."""
        distance, near_one = self.tail()
        rounded = 1 - distance
        lost = where(near_one, distance - (1 - rounded), 0)
        return lost - log(where(near_one, rounded, distance))

    def _sine_cosine(self, fraction: Scalar) -> tuple[Scalar, Scalar]:
        """Of this fraction of an eighth of a turn."""
        angle = fraction * (math.pi / 4)
        square = angle * angle
        sine = angle + angle * (square * horner(fits.SINE[self._type], square))
        return sine, 1 + square * horner(fits.COSINE[self._type], square)

    def normal(self) -> Scalar:
        """By Box and Muller. The two lowest bits choose the angle's octant."""
        a, b = self._block()
        if self._type is Type.F32:
            fraction, energy = self._fraction(b), -log(self._fraction(a))
        else:
            fraction, energy = self._fraction(a, b), self.exponential()
        size = sqrt(2 * energy) * where(_is_odd(a), *self._sine_cosine(fraction))
        return where(_is_odd(b), -size, size)

    def cauchy(self) -> Scalar:
        a, b = self._block()
        sine, cosine = self._sine_cosine(self._fraction(a, b))
        size = where(_is_odd(a), sine, cosine) / where(_is_odd(a), cosine, sine)
        return where(_is_odd(b), -size, size)

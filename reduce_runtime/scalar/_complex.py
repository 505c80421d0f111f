"""Complex values, traced as two reals: no backend ever sees one."""

from __future__ import annotations

from dataclasses import dataclass

from reduce_runtime.scalar._math import hypot
from reduce_runtime.scalar._value import Operand, Scalar


@dataclass(frozen=True, eq=False)
class Complex:
    """A traced complex number. A real operand acts on the parts, with no imaginary zero."""

    real: Scalar
    imag: Scalar

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __abs__(self) -> Scalar:
        return hypot(self.real, self.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Complex | Operand) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(self.real + other, self.imag)

    def __sub__(self, other: Complex | Operand) -> Complex:
        return self + -other

    def __rsub__(self, other: Operand) -> Complex:
        return -self + other

    def __mul__(self, other: Complex | Operand) -> Complex:
        if isinstance(other, Complex):
            return Complex(
                self.real * other.real - self.imag * other.imag,
                self.real * other.imag + self.imag * other.real,
            )
        return Complex(self.real * other, self.imag * other)

    def __truediv__(self, other: Operand) -> Complex:
        return Complex(self.real / other, self.imag / other)

    def __eq__(self, other: Complex | Operand) -> Scalar:  # type: ignore[override]
        if isinstance(other, Complex):
            return (self.real == other.real) & (self.imag == other.imag)
        return (self.real == other) & (self.imag == 0)

    def __ne__(self, other: Complex | Operand) -> Scalar:  # type: ignore[override]
        return ~(self == other)

    __radd__, __rmul__ = __add__, __mul__

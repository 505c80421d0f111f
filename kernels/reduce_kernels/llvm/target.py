"""The processor that code is built for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    #: LLVM's list, as in "+avx2,-avx512f".
    features: str = ""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector(self) -> int:
        """States in a vector: one register of 32-bit lanes, or two of NEON's or SSE's."""
        return 16 if self.has("avx512bw") and self.has("avx512dq") else 8


@dataclass(frozen=True)
class Variant:
    """All that shapes a module's code, beside the program."""

    target: Target
    #: It has the paths for views whose logical order fights their memory order.
    transposed: bool = False

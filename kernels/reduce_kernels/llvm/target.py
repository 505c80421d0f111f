"""The processor that code is built for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, eq=False)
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
    def is_zen(self) -> bool:
        return self.cpu.startswith("znver")

    @cached_property
    def has_masks(self) -> bool:
        """Whether a load or store of some lanes is one instruction, for every width."""
        return self.has("avx512bw") and self.has("avx512vl")

    def masks_loads(self, width: int) -> bool:
        """Whether a load of some lanes of `width` bytes is one instruction."""
        return self.has_masks or (width >= 4 and self.has("avx2"))

    @cached_property
    def vector(self) -> int:
        """States in a vector: one register of 32-bit lanes, or two of NEON's or SSE's."""
        return 16 if self.has("avx512bw") and self.has("avx512dq") else 8

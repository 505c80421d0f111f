"""The strings that stand for reductions in graphs. Exported programs store them."""

from __future__ import annotations

import gc
import hashlib
from collections.abc import Sequence

import torch

from reduce_runtime._arguments import BUILT_INS
from reduce_runtime._reduction import Reduction
from reduce_runtime._specialize import Source, specialize

_BUILT_IN_KEYS = {reduction: key for key, reduction in BUILT_INS.items()}
_known = dict(BUILT_INS)


def key_of(reduction: Reduction, taken_as: torch.dtype | None, *dtypes: torch.dtype) -> str:
    """A custom reduction's key holds a digest of its code, as compile caches outlive a process."""
    if reduction in _BUILT_IN_KEYS:
        return _BUILT_IN_KEYS[reduction]
    typed = specialize(reduction, tuple(Source(dtype, taken_as=taken_as) for dtype in dtypes))
    code = (typed.program.digest, typed.program.identity, typed.results)
    key = f"{reduction.name}#{hashlib.sha256(repr(code).encode()).hexdigest()[:32]}"
    _known.setdefault(key, reduction)
    return key


# All that torch.compiler.assume_constant_result does, but for importing dynamo.
key_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


def reduction_of(
    key: str, taken_as: torch.dtype | None, inputs: Sequence[torch.Tensor]
) -> Reduction:
    if key not in _known:  # a graph from another process: look among this one's definitions
        name = key.rpartition("#")[0]
        for candidate in gc.get_objects():
            if type(candidate) is Reduction and candidate.name == name:
                try:
                    key_of(candidate, taken_as, *(x.dtype for x in inputs))
                except (TypeError, RuntimeError):
                    continue  # a namesake that takes other inputs
    if key not in _known:
        raise RuntimeError(
            f"this program uses the reduction {key!r}, which is not defined here; create the "
            "rr.Reduction that it was exported with, unchanged, before running it"
        )
    return _known[key]

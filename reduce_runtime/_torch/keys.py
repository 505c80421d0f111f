"""The strings that stand for reductions in graphs. Exported programs store them."""

from __future__ import annotations

import contextlib
import gc
import hashlib
from collections.abc import Iterator, Sequence

import torch

from reduce_runtime._arguments import BUILT_INS
from reduce_runtime._reduction import Reduction
from reduce_runtime._specialize import Source, specialize

_BUILT_IN_KEYS = {id(reduction): key for key, reduction in BUILT_INS.items()}
_known = dict(BUILT_INS)


def key_of(reduction: Reduction, taken_as: torch.dtype | None, *dtypes: torch.dtype) -> str:
    """A custom reduction's key holds a digest of its code, as compile caches outlive a process."""
    if torch.compiler.is_dynamo_compiling():
        return _key_by_id(id(reduction), taken_as, *dtypes)
    if id(reduction) in _BUILT_IN_KEYS:
        return _BUILT_IN_KEYS[id(reduction)]
    typed = specialize(reduction, tuple(Source(dtype, taken_as=taken_as) for dtype in dtypes))
    code = (typed.program.digest, typed.program.identity, typed.results)
    key = f"{reduction.name}#{hashlib.sha256(repr(code).encode()).hexdigest()[:32]}"
    _known.setdefault(key, reduction)
    return key


def _key_by_id(number: int, taken_as: torch.dtype | None, *dtypes: torch.dtype) -> str:
    """Run once, while dynamo traces. Its older versions guard an id but cannot pass an object."""
    if number in _BUILT_IN_KEYS:
        return _BUILT_IN_KEYS[number]
    for reduction in _definitions():
        if id(reduction) == number:
            return key_of(reduction, taken_as, *dtypes)
    raise RuntimeError("reduce(): create the rr.Reduction outside the compiled function")


# All that torch.compiler.assume_constant_result does, but for importing dynamo.
_key_by_id._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _definitions() -> Iterator[Reduction]:
    return (value for value in gc.get_objects() if issubclass(type(value), Reduction))


def reduction_of(
    key: str, taken_as: torch.dtype | None, inputs: Sequence[torch.Tensor]
) -> Reduction:
    if key not in _known:  # a graph from another process
        for candidate in _definitions():
            if candidate.name == key.rpartition("#")[0]:
                with contextlib.suppress(TypeError, RuntimeError):  # a namesake with other inputs
                    key_of(candidate, taken_as, *(x.dtype for x in inputs))
    if key not in _known:
        raise RuntimeError(
            f"this program uses the reduction {key!r}, which is not defined here; create the "
            "rr.Reduction that it was exported with, unchanged, before running it"
        )
    return _known[key]

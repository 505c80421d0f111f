"""A process that runs the kernel under Triton's interpreter.

The interpreter patches Triton for the whole process and is not thread-safe, which is why it has a
process to itself. Memory stays with the caller, who is asked for every load and store:

    caller                                    this process
    (variant, programs, arguments)      ->
                                        <-    ("load", addresses, dtype), answered with the values
                                        <-    ("store", addresses, values)
                                        <-    ("done",) or ("failed", traceback)
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import triton.language as tl

from reduce_kernels.triton import _private, kernel
from reduce_kernels.triton.build import constant_for
from reduce_kernels.triton.variant import Variant


class _CallersMemory:
    """Stands in for the interpreter's native loads and stores."""

    def __init__(self, caller: Connection) -> None:
        self.caller = caller

    def load(self, pointers: Any, mask: Any, other: Any, dtype: Any) -> np.ndarray:
        values, mask = np.array(other, dtype), mask.astype(bool)
        self.caller.send(("load", pointers[mask], values.dtype))
        values[mask] = self.caller.recv()
        return values

    def store(self, pointers: Any, values: Any, mask: Any) -> None:
        mask = mask.astype(bool)
        self.caller.send(("store", pointers[mask], values[mask]))


def _reduce_pairs(self: Any, fields: Any) -> list[Any]:
    """`tl.reduce` over a kept dim of two, on whole arrays, in the order of a GPU's odd lanes."""
    sides = [
        self.to_tensor(np.take(field.handle.data, [side], self.axis), field.dtype)
        for side in (1, 0)
        for field in fields
    ]
    return list(self.combine_fn(*sides))


def _typing_comparisons(binary_op: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter labels a comparison with its operands' type, and broadcasts it as that."""

    def typed(*arguments: Any) -> Any:
        result = binary_op(*arguments)
        return replace(result, dtype=tl.int1) if result.data.dtype == bool else result

    return typed


def _ordering_zeros(extreme: Callable[..., Any], bitwise: np.ufunc) -> Callable[..., Any]:
    """A GPU's minimum and maximum take -0.0 to be below +0.0, and NumPy's do not."""

    def ordered(a: Any, b: Any) -> Any:
        result, bits = extreme(a, b), f"i{a.data.itemsize}"
        tie = bitwise(a.data.view(bits), b.data.view(bits)).view(a.data.dtype)
        return replace(result, data=np.where(a.data == b.data, tie, result.data))

    return ordered


def _check_alignment(pointers: Any, multiples: tuple[int, int]) -> Any:
    """`tl.multiple_of`. A GPU would fault on a vector for which this promise is false."""
    if (pointers.handle.data[:, 0] % multiples[1]).any():
        raise ValueError(f"a vector of {multiples[1]} bytes is misaligned")
    return pointers


@functools.cache
def _install(caller: Connection) -> None:
    get, patch = _private.get, _private.patch
    # Triton would patch its language again at each call of a function, at most of a run's cost.
    get("patch_language")(kernel.run.fn)
    get("patch_language")(tl.sum.fn)
    patch("patch_language", lambda function: None)
    patch("options", replace(get("options"), sanitize_overflow=False))
    patch("binary_op", _typing_comparisons(get("binary_op")))
    patch("minimum", _ordering_zeros(get("minimum"), np.bitwise_or))
    patch("maximum", _ordering_zeros(get("maximum"), np.bitwise_and))
    patch("memory", _CallersMemory(caller))
    patch("generic_reduce", _reduce_pairs)
    tl.multiple_of = _check_alignment
    tl.map_elementwise = lambda function, *arguments: function(*arguments)
    np.seterr(all="ignore")


def _typed(value: Any, signature: Any) -> Any:
    """As the compiled kernel receives it; the interpreter would choose a type by the value."""
    if isinstance(signature, tuple):
        return tuple(_typed(*pair) for pair in zip(value, signature, strict=True))
    type = _private.get("str_to_ty")(signature, None)
    data = np.array([value], np.uint64 if type.is_ptr() else np.int64)
    return tl.tensor(_private.get("TensorHandle")(data, type), type)


def _unwrapped(constant: Any) -> Any:
    return constant


def _run(variant: Variant, programs: int, arguments: tuple[Any, ...]) -> None:
    builder, constant = _private.get("builder"), constant_for(variant, _unwrapped)
    typed = _typed(arguments, tuple(variant.signature.values()))
    builder.set_grid_dim(programs, 1, 1)
    for program in reversed(range(programs)):  # a GPU promises no order
        builder.set_grid_idx(program, 0, 0)
        kernel.run(*typed, constant)


def serve(caller: Connection) -> None:
    while True:
        request = caller.recv()
        try:
            _install(caller)  # here, so that the caller learns what this Triton lacks
            _run(*request)
        except Exception:
            caller.send(("failed", traceback.format_exc()))
        else:
            caller.send(("done",))


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit()  # the caller has gone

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

import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from reduce_kernels.triton.build import code_for
from reduce_kernels.triton.kernel import reduce_blocks
from reduce_kernels.triton.variant import Variant


class _CallersMemory:
    """Stands in for the interpreter's native loads and stores."""

    def __init__(self, caller: Connection) -> None:
        self.caller = caller
        self.vector = 1

    def load(self, pointers: Any, mask: Any, other: Any, dtype: Any) -> np.ndarray:
        values, mask = np.array(other, dtype), mask.astype(bool)
        vector_bytes = self.vector * values.itemsize
        if (pointers[:: self.vector] % vector_bytes).any():  # a GPU would fault
            raise ValueError(f"a load of {vector_bytes} bytes is misaligned")
        self.caller.send(("load", pointers[mask], values.dtype))
        values[mask] = self.caller.recv()
        return values

    def store(self, pointers: Any, values: Any, mask: Any) -> None:
        mask = mask.astype(bool)
        self.caller.send(("store", pointers[mask], values[mask]))


def _reduce_pairs(self: Any, fields: Any) -> list[Any]:
    """`tl.reduce` over an axis of two, on whole arrays, in the order of a GPU's odd lanes."""
    sides = [
        self.to_tensor(np.take(field.handle.data, side, self.axis), field.dtype)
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


def _install(caller: Connection) -> None:
    # Triton would patch its language again at each call of a function, at most of a run's cost.
    interpreter._patch_lang(reduce_blocks.fn)
    interpreter._patch_lang(tl.sum.fn)
    interpreter._patch_lang = lambda function: None
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    builder.binary_op = _typing_comparisons(builder.binary_op)
    interpreter._interpreter = _CallersMemory(caller)
    interpreter.ReduceOps.generic_reduce = _reduce_pairs
    np.seterr(all="ignore")


def _typed(value: Any, signature: Any) -> Any:
    """As the compiled kernel receives it; the interpreter would choose a type by the value."""
    if isinstance(signature, tuple):
        return tuple(_typed(*pair) for pair in zip(value, signature, strict=True))
    type = tl.str_to_ty(signature, None)
    data = np.array([value], np.uint64 if type.is_ptr() else np.int64)
    return tl.tensor(interpreter.TensorHandle(data, type), type)


def _run(variant: Variant, programs: int, arguments: tuple[Any, ...]) -> None:
    interpreter._interpreter.vector = variant.tile.vector
    typed = _typed(arguments, tuple(variant.signature.values()))
    interpreter.interpreter_builder.set_grid_dim(programs, 1, 1)
    for program in reversed(range(programs)):  # a GPU promises no order
        interpreter.interpreter_builder.set_grid_idx(program, 0, 0)
        reduce_blocks(*typed, code_for(variant.code), variant.tile)


def serve(caller: Connection) -> None:
    _install(caller)
    while True:
        request = caller.recv()
        try:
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

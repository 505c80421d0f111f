"""The reference backend: the contract's tree, level by level, in NumPy.

It is slow and plainly right. It ignores the plan, and shares no code with any kernel.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from reduce_runtime.plugin import (
    BITS_DTYPES,
    LOAD_TYPES,
    Backend,
    Function,
    Kernel,
    Launch,
    Op,
    Tensors,
    Type,
    hookimpl,
)

_NUMPY: dict[Type, Any] = {
    Type.BOOL: np.bool_,
    Type.I32: np.int32,
    Type.I64: np.int64,
    Type.INDEX: np.int64,
    Type.F32: np.float32,
    Type.F64: np.float64,
}


def _minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where((a < b) | (a != a) | ((a == b) & np.signbit(a)), a, b)


def _maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where((a > b) | (a != a) | ((a == b) & np.signbit(b)), a, b)


_OPERATIONS: dict[Op, Callable[..., np.ndarray]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.SQRT: np.sqrt,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.MIN: _minimum,
    Op.MAX: _maximum,
    Op.EQ: np.equal,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.SELECT: np.where,
}


def _constant(value: int, type: Type) -> np.ndarray:
    if type.is_float:
        return np.array([value], f"u{type.dtype.itemsize}").view(_NUMPY[type])
    return np.array([value], _NUMPY[type])


def evaluate(function: Function, *arguments: np.ndarray) -> list[np.ndarray]:
    """What a function of the scalar algebra means, on arrays that broadcast."""
    values: dict[int, np.ndarray] = {}
    last_use = {arg: at for at, node in enumerate(function.nodes) for arg in node.args}
    for at, node in enumerate(function.nodes):
        args = [values[arg] for arg in node.args]
        if node.op is Op.ARG:
            values[at] = arguments[node.value]
        elif node.op is Op.CONST:
            values[at] = _constant(node.value, node.type)
        elif node.op is Op.SHL:
            values[at] = args[0] << _constant(node.value, node.type)
        elif node.op is Op.SHR:
            values[at] = args[0] >> _constant(node.value, node.type)
        elif node.op is Op.CONVERT:
            values[at] = args[0].astype(_NUMPY[node.type])
        elif node.op is Op.BITCAST:
            values[at] = args[0].view(_NUMPY[node.type])
        else:
            values[at] = _OPERATIONS[node.op](*args)
        for arg in set(node.args).difference(function.results):
            if last_use[arg] == at:
                del values[arg]
    return [values[result] for result in function.results]


def offsets(shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """The values of an offset input: where each element would lie, by these strides."""
    terms = map(np.multiply, np.indices(shape, np.int64, sparse=True), strides)
    return torch.as_tensor(sum(terms, np.zeros(shape, np.int64)))


def _rows(tensor: torch.Tensor, launch: Launch) -> np.ndarray:
    """One row for each output, holding its elements in logical order."""
    kept = [dim for dim in range(tensor.dim()) if dim not in launch.dims]
    ordered = tensor.detach().cpu().permute((*kept, *launch.dims))
    rows = ordered.reshape(ordered.shape[: len(kept)].numel(), -1)[:, launch.start : launch.stop]
    rows = rows.clone()  # numpy() forbids resizing a storage, which is how FSDP2 frees one
    if tensor.dtype == torch.bool:
        return rows.view(torch.uint8).numpy() != 0
    if tensor.dtype == torch.bfloat16:
        return (rows.view(torch.int16).numpy().astype(np.int32) << 16).view(np.float32)
    return rows.numpy().astype(_NUMPY[LOAD_TYPES[tensor.dtype]])


def _reduce(launch: Launch, rows: Sequence[np.ndarray], encoded: Sequence[int]) -> list[np.ndarray]:
    program, height = launch.program, len(rows[0])
    params = list(map(_constant, encoded, program.params))
    position = np.arange(launch.length, dtype=np.int64)
    counts = np.ones_like(position)
    if program.consumes:
        counts = np.minimum(launch.unit, launch.count - position * launch.unit)

    lifted = evaluate(program.lift, *rows, position + (launch.index_base + launch.start), *params)
    state = [np.broadcast_to(field, rows[0].shape) for field in lifted]
    while len(counts) > 1:
        pairs = len(counts) // 2
        left, right, odd = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2), slice(2 * pairs, None)
        sides = [field[:, side] for side in (left, right) for field in state]
        joined = evaluate(program.combine, *sides, counts[left], counts[right], *params)
        state = [
            np.concatenate([np.broadcast_to(new, (height, pairs)), old[:, odd]], axis=1)
            for new, old in zip(joined, state, strict=True)
        ]
        counts = np.concatenate([counts[left] + counts[right], counts[odd]])
    results = evaluate(program.finish, *state, _constant(launch.count, Type.I64), *params)
    return [np.broadcast_to(result, (height, 1)) for result in results]


@contextlib.contextmanager
def _ieee_arithmetic() -> Iterator[None]:
    """Silence NumPy's warnings, and keep subnormals even if this thread flushes them."""
    with np.errstate(all="ignore"):
        flushing = (_constant(1, Type.F32) * 2).view(np.int32)[0] == 0
        if flushing:
            torch.set_flush_denormal(False)
        try:
            yield
        finally:
            if flushing:
                torch.set_flush_denormal(True)


class ReferenceBackend(Backend):
    api_version = 1
    name = "reference"
    device_type = None
    kind = "reference"
    takes_params = True
    computes_offsets = True

    def describe(self, device: torch.device) -> dict[str, str]:
        return {"numpy": np.__version__}

    def prepare(self, launch: Launch) -> Kernel:
        def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
            inputs = list(inputs)
            for k in launch.program.offset_inputs:
                inputs[k] = offsets(launch.shape, launch.input_strides[k])
            with _ieee_arithmetic():
                rows = [_rows(input, launch) for input in inputs]
                results = _reduce(launch, rows, params or launch.params)
            for output, result in zip(outputs, results, strict=True):
                width = output.dtype.itemsize
                bits = torch.from_numpy(result.astype(f"i{width}")).reshape(output.shape)
                output.detach().view(BITS_DTYPES[width]).copy_(bits)

        return kernel


@hookimpl
def reduce_runtime_backends() -> list[Backend]:
    return [ReferenceBackend()]

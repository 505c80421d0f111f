"""A whole backend, with NumPy standing in for a chip that has no float64."""

from collections.abc import Callable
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
    Limits,
    Op,
    Tensors,
    Type,
    floor_pow2,
    hookimpl,
)

TYPES = {Type.BOOL: "bool", Type.I32: "i4", Type.I64: "i8", Type.INDEX: "i8", Type.F32: "f4"}

# How this "chip" spells each operation. {0}, {1} and {2} are the operands.
SPELLINGS = {
    Op.ARG: "args[{value}]",
    Op.CONST: "constant({value}, '{type}')",
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "{0} / {1}",
    Op.SQRT: "np.sqrt({0})",
    Op.NEG: "-{0}",
    Op.ABS: "abs({0})",
    # NumPy's own minimum and maximum do not order the two zeros.
    Op.MIN: "np.where({0} == {1}, np.where(np.signbit({0}), {0}, {1}), np.minimum({0}, {1}))",
    Op.MAX: "np.where({0} == {1}, np.where(np.signbit({0}), {1}, {0}), np.maximum({0}, {1}))",
    Op.EQ: "{0} == {1}",
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.NOT: "~{0}",
    Op.SHL: "{0} << {value}",
    Op.SHR: "{0} >> {value}",
    Op.SELECT: "np.where({0}, {1}, {2})",
    Op.CONVERT: "{0}.astype('{type}')",
    Op.BITCAST: "{0}.view('{type}')",
}


def constant(value: int, type: str) -> np.ndarray:
    """A float's constant is its bits."""
    return np.full(1, value, "u4").view(type) if type == "f4" else np.full(1, value, type)


def lower(function: Function) -> Callable[..., list[np.ndarray]]:
    """Compile lift, combine or finish: one line of source for each node."""
    lines = ["def lowered(*args):"]
    for number, node in enumerate(function.nodes):
        operands = [f"v{arg}" for arg in node.args]
        text = SPELLINGS[node.op].format(*operands, value=node.value, type=TYPES[node.type])
        lines.append(f"    v{number} = {text}")
    lines.append(f"    return [{', '.join(f'v{result}' for result in function.results)}]")
    names: dict[str, Any] = {"np": np, "constant": constant}
    exec("\n".join(lines), names)
    return names["lowered"]


class ExampleBackend(Backend):
    api_version = 1
    name = "example"
    device_type = "cpu"
    kind = "emulation"  # so that it runs only when it is named
    dtypes = frozenset(LOAD_TYPES) - {torch.float64}
    types = frozenset(TYPES)

    def describe(self, device: torch.device) -> dict[str, str]:
        return {"device": "NumPy", "version": np.__version__}

    def limits(self, device: torch.device) -> Limits:
        return Limits(width=1, tile_bytes=1, boundaries=(256,))

    def prepare(self, launch: Launch) -> Kernel:
        program, plan = launch.program, launch.plan
        lift, combine, finish = map(lower, (program.lift, program.combine, program.finish))
        params = [constant(v, TYPES[t]) for v, t in zip(launch.params, program.params, strict=True)]
        axes = (*plan.kept, *plan.reduced)

        def load(tensor: torch.Tensor, operand: int) -> np.ndarray:
            view = tensor.as_strided([a.size for a in axes], [a.strides[operand] for a in axes])
            rows = view.detach().reshape(plan.outputs, plan.reduce)[:, launch.start : launch.stop]
            return rows.to(LOAD_TYPES[tensor.dtype].dtype).numpy()

        def join(left: list[np.ndarray], right: list[np.ndarray]) -> list[np.ndarray]:
            """Each side is the fields of its states, then their counts of elements."""
            fields = combine(*left[:-1], *right[:-1], left[-1], right[-1], *params)
            return list(np.broadcast_arrays(*fields, left[-1] + right[-1]))

        def tree(states: list[np.ndarray]) -> list[np.ndarray]:
            """The longest power-of-two block, joined with the tree of what follows it."""
            length = states[0].shape[1]
            size = floor_pow2(length)
            block = [field[:, :size] for field in states]
            while block[0].shape[1] > 1:
                block = join([f[:, 0::2] for f in block], [f[:, 1::2] for f in block])
            return block if size == length else join(block, tree([f[:, size:] for f in states]))

        def kernel(inputs: Tensors, outputs: Tensors) -> None:
            rows = [load(tensor, operand) for operand, tensor in enumerate(inputs)]
            step = np.arange(launch.length)
            counts = np.ones(rows[0].shape, "i8")
            if program.consumes:
                counts *= np.minimum(launch.unit, launch.count - step * launch.unit)
            with np.errstate(all="ignore"):
                fields = lift(*rows, launch.index_base + launch.start + step, *params)
                state = tree(list(np.broadcast_arrays(*fields, counts)))[:-1]
                results = finish(*state, constant(launch.count, "i8"), *params)
            for operand, (tensor, bits) in enumerate(zip(outputs, results, strict=True), len(rows)):
                target = (
                    tensor.detach()
                    .view(BITS_DTYPES[tensor.element_size()])
                    .as_strided(
                        [a.size for a in plan.kept], [a.strides[operand] for a in plan.kept]
                    )
                )
                target.numpy()[...] = np.resize(bits, tuple(target.shape))

        return kernel


@hookimpl
def reduce_runtime_backends() -> list[Backend]:
    return [ExampleBackend()]

"""A walk that only multiplies and adds, to measure the most that a contraction could reach."""

from __future__ import annotations

from reduce_kernels.llvm.builder import CACHE_LINE, Code, Int
from reduce_kernels.llvm.lowering import Lowering
from reduce_kernels.llvm.threads import deal
from reduce_kernels.llvm.vectors import State
from reduce_runtime.plugin import Type

#: The multiplies of a task, and as many adds.
TASK = 7 << 20


def multiply_and_add(code: Code, table: Int, _workspace: Int, _addresses: Int) -> None:
    """The table holds the numbers of tasks and of workers."""
    deal(code, _task, code.load(table, 0), code.load(table, 1))


def _task(code: Code, _worker: Int, _number: Int) -> None:
    p, builder = Lowering(code), code.builder
    # Enough independent chains to keep four pipes full, but no more than fit the registers.
    chains = 14 if p.target.has("avx") or not p.target.is_x86 else 7
    half, sink = p.constant(0x3F000000, Type.F32), code.allocate(CACHE_LINE * chains)

    def step(_: Int, values: State) -> State:
        return [builder.fadd(x, half) for x in [builder.fmul(x, half) for x in values]]

    values = [p.constant(0x40000000 + k, Type.F32) for k in range(chains)]
    for k, x in enumerate(code.carry(0, code.constant(TASK), values, step, chains * p.lanes)):
        code.write(sink + CACHE_LINE * k, x)

"""Launching the walk of `reduce_kernels.llvm.general`."""

from __future__ import annotations

import functools

from reduce_backends.cpu import jit, native
from reduce_backends.cpu.general.layout import lay_out, may_pad
from reduce_backends.cpu.general.tiling import Tiler
from reduce_kernels.llvm.general import driver, passes
from reduce_kernels.llvm.general.table import Passes
from reduce_kernels.llvm.target import Target
from reduce_runtime.plugin import Launch, Program, Split, ceil_div, ceil_pow2


def table(launch: Launch, target: Target, threads: int, pushes: bool = False) -> native.Table:
    tiler = Tiler(launch, target.vector, pushes)
    walk = jit.address(driver.reduce, target, options=tiler.is_transposed)
    tiling = tiler.tile(threads)
    needs = tiling.columns, may_pad(tiler, tiling), pushes, tiling.prefold > 0
    words, workspace = lay_out(tiler, tiling, _passes(launch.program, target, *needs))
    return native.Table.of(walk, words, workspace, brief=tiler.useful_threads == 1)


@functools.lru_cache(maxsize=256)
def _passes(
    program: Program, target: Target, columns: bool, pads: bool, pushes: bool, prefolds: bool
) -> list[int]:
    """Only those that the driver will call are compiled."""
    called = {"fold_columns": columns, "fold_padded": pads, "resume": pushes}
    called |= dict.fromkeys(["fold_rows", "halve"], not columns)
    called |= dict.fromkeys(["move", "fold_skewed", "keep_blocks"], prefolds)
    return [
        jit.address(getattr(passes, name), target, program) if called.get(name, True) else 0
        for name in Passes._fields
    ]


def split(launch: Launch, lanes: int, threads: int) -> Split:
    tiler = Tiler(launch, lanes)
    tiling = tiler.tile(threads)
    block = tiling.block or ceil_pow2(launch.length)
    return Split(block, ceil_div(launch.length, block), lay_out(tiler, tiling, ())[1])

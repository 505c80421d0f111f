"""Launching on the CPU."""

from __future__ import annotations

import ctypes
import functools
import platform
import threading
from collections.abc import Callable
from typing import Any

import torch

from reduce_backends.cpu import layout, pool, tiling
from reduce_kernels.llvm.target import Target, Variant
from reduce_runtime.plugin import (
    Backend,
    Kernel,
    Launch,
    Limits,
    Push,
    Split,
    Tensors,
    ceil_div,
    ceil_pow2,
)

_CPU = torch.device("cpu")
_address = torch.Tensor.data_ptr


def _workspace(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=_CPU)


class _Kept(threading.local):
    """Each calling thread's workspace. Allocating one takes as long as summing 100 KB."""

    BYTES = 1 << 20

    def __init__(self) -> None:
        self.memory = _workspace(self.BYTES)
        self.address = self.memory.data_ptr()


_kept = _Kept()


class CpuBackend(Backend):
    api_version = 1
    name = "cpu"
    device_type = "cpu"

    @functools.cached_property
    def target(self) -> Target:
        from reduce_backends.cpu import jit  # LLVM is loaded only when the CPU is used

        return jit.host()

    def probe(self) -> str | None:
        if not self.target.triple.startswith(("x86_64", "aarch64", "arm64")):
            return f"it needs an x86-64 or AArch64 processor, not {platform.machine()}"
        return None

    def describe(self, device: torch.device) -> dict[str, str]:
        import llvmlite

        return {
            "device": self.target.cpu,
            "vector": f"{self.target.vector} lanes",
            "threads": str(pool.threads()),
            "llvmlite": llvmlite.__version__,
        }

    def limits(self, device: torch.device) -> Limits:
        return tiling.limits(pool.threads(), self.target.vector)

    def split(self, launch: Launch) -> Split:
        tiled = tiling.tile(launch, self.target.vector, pool.threads())
        workspace = layout.lay_out(launch, tiled, self.target.vector).workspace_bytes
        block = tiled.block or ceil_pow2(launch.length)
        return Split(block, ceil_div(launch.length, block), workspace)

    def prepare(self, launch: Launch) -> Kernel:
        return self._prepare(launch, pushes=False)

    def prepare_push(self, launch: Launch) -> Push:
        kernel, most = self._prepare(launch, pushes=True), launch.length

        def push(inputs: Tensors, stack: Tensors, origin: int, position: int, length: int) -> None:
            kernel(inputs, stack, origin, position, most - length)

        return push

    def _prepare(self, launch: Launch, pushes: bool) -> Callable[..., None]:
        from reduce_backends.cpu import jit

        program = launch.program
        variant = Variant(self.target, transposed=tiling.is_transposed(launch))
        compiled, vector = jit.compiled(program, variant), self.target.vector
        entry, serial = compiled.entry, tiling.useful_threads(launch) == 1

        @functools.cache
        def table_for(threads: int) -> tuple[Any, int, int]:
            tiled = tiling.tile(launch, vector, threads, pushes)
            head, arrays, workspace = layout.lay_out(launch, tiled, vector, pushes)
            head = head._replace(parallel_for=pool.parallel_for())
            words = (*head, *compiled.passes, *arrays)
            memory = (ctypes.c_int64 * len(words))(*words)
            return memory, ctypes.addressof(memory), workspace if workspace > _Kept.BYTES else 0

        def kernel(
            inputs: Tensors, outputs: Tensors, origin: int = 0, position: int = 0, missing: int = 0
        ) -> None:
            _, table, size = table_for(1 if serial else pool.threads())
            at = _kept.address
            if size:
                workspace = _workspace(size)
                at = workspace.data_ptr()
            addresses = map(_address, (*inputs, *outputs))
            if entry(table, at, origin, position, missing, *addresses):
                raise RuntimeError("torch's thread pool failed to run a reduction")

        if pushes or not serial or len(program.inputs + program.outputs) > 2 or table_for(1)[2]:
            return kernel
        held = table_for(1)

        def small(inputs: Tensors, outputs: Tensors) -> None:
            """The commonest call, for which the generality above costs more than the reduction."""
            entry(held[1], _kept.address, 0, 0, 0, inputs[0].data_ptr(), outputs[0].data_ptr())

        return small

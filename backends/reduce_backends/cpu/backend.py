"""Launching on the CPU."""

from __future__ import annotations

import functools
import platform
from collections.abc import Callable

import torch

from reduce_backends.cpu import contraction, general, jit, native, pool, steps
from reduce_backends.cpu.general import tiling
from reduce_backends.cpu.sequences import Sequences
from reduce_kernels.llvm.target import Target
from reduce_runtime.plugin import (
    Chain,
    Kernel,
    Launch,
    Limits,
    Push,
    Split,
    Tensors,
)


class CpuBackend(Sequences):
    api_version = 1
    name = "cpu"
    device_type = "cpu"
    maps_in_place = True
    range_errors = jit.range_errors

    @functools.cached_property
    def target(self) -> Target:  # type: ignore[override]
        return jit.host()

    @functools.cached_property
    def stores(self) -> Callable[..., bool] | None:
        """The core uses this in place of its own storage guard, for calls that run here."""
        return native.storage_guard()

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
        walk = steps if steps.is_best(launch, self.target) else general
        return walk.split(launch, self.target.vector, pool.threads())

    def prepare(self, launch: Launch) -> Kernel:
        if steps.is_best(launch, self.target):
            return steps.prepare(launch, self.target)
        return self._without_steps(launch)

    def _without_steps(self, launch: Launch) -> Kernel:
        return contraction.prepare(launch, self.target) or general.prepare(launch, self.target)

    def prepare_chain(self, chain: Chain) -> Kernel:
        target, (launch, reads, writes) = self.target, chain.links[0]
        best = steps.is_best(launch, target)
        if len(chain.links) > 1:
            if not best and (kernel := contraction.prepare_chain(chain, target, self.prepare)):
                return kernel
            if all(steps.can_run(link.launch) for link in chain.links):
                return steps.prepare_chain(chain, target)
            return super().prepare_chain(chain)
        if best:
            return steps.prepare(launch, target, reads + writes)
        kernel = self._without_steps(launch)
        if reads + writes == tuple(range(chain.inputs + chain.outputs)):
            return kernel

        def reordered(inputs: Tensors, outputs: Tensors) -> None:
            kernel([inputs[k] for k in reads], [outputs[k - chain.inputs] for k in writes])

        return reordered

    def prepare_push(self, launch: Launch) -> Push:
        kernel, most = general.prepare(launch, self.target, pushes=True), launch.length

        def push(inputs: Tensors, stack: Tensors, origin: int, position: int, length: int) -> None:
            kernel(inputs, stack, origin, position, most - length)

        return push

"""Launching on the CPU."""

from __future__ import annotations

import functools
import platform
from collections.abc import Callable

import torch

from reduce_backends.cpu import contraction, fused, general, jit, native, pool
from reduce_backends.cpu.general import tiling
from reduce_backends.cpu.sequences import Sequences
from reduce_kernels.llvm import peak
from reduce_kernels.llvm.target import Target
from reduce_runtime.plugin import (
    Chain,
    Kernel,
    Launch,
    Limits,
    Push,
    Recipe,
    Split,
    Tensors,
    ceil_div,
)


class CpuBackend(Sequences):
    api_version = 1
    name = "cpu"
    device_type = "cpu"
    maps_in_place = takes_params = computes_offsets = True
    range_errors = jit.range_errors

    @functools.cached_property
    def target(self) -> Target:  # type: ignore[override]
        return jit.host()

    @functools.cached_property
    def stores(self) -> Callable[..., bool] | None:
        """The core uses this in place of its own storage guard, for calls that run here."""
        return native.storage_guard()

    def _multiply_and_add(self, count: int) -> None:
        """That many of each in float32, on all threads and from registers. For the benchmarks."""
        words = [ceil_div(count, peak.TASK), pool.threads()]
        native.Table.of(jit.address(peak.multiply_and_add, self.target), words, 0).bind()((), ())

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
        walk = fused if fused.is_best(launch, self.target) else general
        return walk.split(launch, self.target.vector, pool.threads())

    def prepare(self, launch: Launch) -> Kernel:
        return self.prepare_chain(Chain.of(launch))

    def prepare_chain(self, chain: Chain) -> Kernel:
        finish, *arguments = self.recipe(chain)
        return finish(*arguments)

    prepare_slices = prepare_chain

    def recipe(self, chain: Chain) -> Recipe:
        threads = pool.threads()
        table = _table(chain, self.target, threads)
        if table is None and chain.slices:
            return super().prepare_slices, chain
        if table is None:
            return _link_by_link, chain, [self.recipe(Chain.of(x.launch)) for x in chain.links]
        if table.brief:
            return native.Table.bind, table
        return _on_any_threads, chain, self.target, threads, table

    def prepare_push(self, launch: Launch) -> Push:
        kernel = native.kernel(functools.partial(general.table, launch, self.target, pushes=True))
        most, params = launch.length, launch.params

        def push(inputs: Tensors, stack: Tensors, origin: int, position: int, length: int) -> None:
            kernel(inputs, stack, *params, origin, position, most - length)

        return push


def _on_any_threads(chain: Chain, target: Target, threads: int, table: native.Table) -> Kernel:
    return native.on_any_threads(functools.partial(_table, chain, target), threads, table)


def _link_by_link(chain: Chain, recipes: list[Recipe]) -> Kernel:
    """Unlike the default it makes no views, since these kernels read only addresses."""
    kernels = [finish(*arguments) for finish, *arguments in recipes]
    links = list(zip(kernels, chain.links, chain.param_slices(), strict=True))

    def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
        scratch = [torch.empty(n, dtype=dtype, device="cpu") for dtype, n in chain.temporaries]
        at = [*inputs, *outputs, *scratch].__getitem__
        for run, (_, reads, writes), own in links:
            run(tuple(map(at, reads)), tuple(map(at, writes)), *params[own])

    return kernel


def _table(chain: Chain, target: Target, threads: int) -> native.Table | None:
    """The choice of a walk, and its table. None if each link is to have a walk of its own."""
    chain = chain.with_params([native.Param(value, k) for k, value in enumerate(chain.params)])
    (first, reads, writes), *others = chain.links
    if chain.slices:
        product = not others and contraction.suits(first, target)
        if product and (table := contraction.table(chain, target, threads)):
            return table
        plain = all(x.program.padding is not None for x, _, _ in chain.links if x.stop > 1)
        return fused.table(chain, target, threads) if plain else None
    fused_is_best = fused.is_best(first, target)
    if not others and not fused_is_best:
        if contraction.suits(first, target):
            return contraction.table(chain, target, threads)
        in_order = reads + writes == tuple(range(chain.inputs + chain.outputs))
        return general.table(first, target, threads) if in_order else None
    # After a contraction there may be maps of its results, such as a bias.
    only_maps = not any(link.launch.dims or link.launch.shape == chain.shape for link in others)
    if only_maps and not fused_is_best and contraction.suits(first, target):
        return None
    if all(fused.can_run(link.launch) for link in chain.links):
        return fused.table(chain, target, threads)
    return None

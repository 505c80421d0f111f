"""Timing cases beside their peers, and checking what was timed."""

from __future__ import annotations

import itertools
import math
import operator
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import reduce_runtime as rr
from reduce_runtime._bench import peers
from reduce_runtime._bench.cases import Case
from reduce_runtime._ir import BITS_DTYPES

#: Inputs of FROM_MEMORY bytes or more rotate through POOL_BYTES, so that no run finds its input
#: in a cache. Smaller ones are reused, as they would be in a program.
FROM_MEMORY = 8 << 20
POOL_BYTES = 512 << 20

_READ = rr.Reduction(identity=0, combine=lambda a, b: a | b, dtype=torch.int32, order_free=True)


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Result:
    case: Case
    #: For "ours" and for each peer, of which a bare "read" is one.
    seconds: dict[str, float]

    @property
    def gbps(self) -> float:
        return self.case.bytes / self.seconds["ours"] / 1e9

    def ratio(self, peer: str = "torch") -> float:
        return self.seconds[peer] / self.seconds["ours"]


def alternate(
    functions: dict[str, Callable[..., Any]],
    inputs: Iterator[Sequence[Any]],
    device: torch.device,
    rounds: int,
    calls: int = 1,
) -> dict[str, float]:
    """Seconds a call: the first function's median, and for each other, that times its median ratio.

    They take turns and are compared within a round, since a shared machine changes speed.
    """
    wait = getattr(torch, device.type).synchronize
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            batch = list(itertools.islice(inputs, calls))
            wait(device)
            start = time.perf_counter()
            for arguments in batch:
                function(*arguments)
            wait(device)
            samples[name].append((time.perf_counter() - start) / calls)
    first = next(iter(samples.values()))[1:]
    return {
        name: statistics.median(first) * statistics.median(map(operator.truediv, times[1:], first))
        for name, times in samples.items()
    }


class Bench:
    def __init__(
        self, device: torch.device, backend: str | None, peers: Sequence[str], rounds: int
    ) -> None:
        self.device, self.backend, self.peers, self.rounds = device, backend, peers, rounds
        # A device runs its launches in the background, so time several to hide the waits.
        self.calls = 1 if device.type == "cpu" else 10
        self._pool = torch.empty(0)
        self._reader: Callable[[torch.Tensor], Any] | None = None

    def _values(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        if self._pool.dtype != dtype or len(self._pool) < count:
            self._pool = torch.empty(0)
            seed = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
            seed = seed if dtype.is_floating_point else seed * 100
            seed = (seed > 0 if dtype == torch.bool else seed.to(dtype)).to(self.device)
            self._pool = seed.repeat(count // len(seed) + 1)
        return self._pool

    def bandwidth(self, size: int) -> tuple[float, float]:
        """GB/s of the fastest of three bare reads, and of a copy, counting both directions."""
        x = self._values(torch.float32, size // 4)[: size // 4]
        target = torch.empty_like(x)
        readers: dict[str, Callable[[torch.Tensor], Any]] = {
            "sum": torch.sum,
            "dot": lambda x: torch.dot(*x.view(2, -1)),
            "or": lambda x: rr.reduce(_READ, x.view(torch.int32), backend=self.backend),
        }
        functions = {**readers, "copy": target.copy_}
        seconds = alternate(functions, itertools.repeat([x]), self.device, self.rounds, self.calls)
        fastest = min(readers, key=seconds.__getitem__)
        self._reader = readers[fastest]
        return x.nbytes / seconds[fastest] / 1e9, 2 * x.nbytes / seconds["copy"] / 1e9

    def _read(self, *inputs: torch.Tensor) -> None:
        """The fastest bare read of a case's bytes, which is its limit at that moment."""
        assert self._reader is not None
        for input in inputs:
            self._reader(input.as_strided([input.numel() & -8], [1]).view(torch.float32))

    def _inputs(self, case: Case) -> list[list[torch.Tensor]]:
        layout, each = case.layout, 2 if case.reduction == "vecdot" else 1
        count = math.prod(layout.shape)
        stride = count + -count % 64  # every copy is aligned as a new tensor is
        copies = max(POOL_BYTES // case.bytes, 1) if case.bytes >= FROM_MEMORY else 1
        pool = self._values(case.dtype, copies * each * stride)
        views = [pool[k * stride :][:count].view(layout.shape) for k in range(copies * each)]
        views = [view.permute(layout.order) if layout.order else view for view in views]
        return [views[k : k + each] for k in range(0, len(views), each)]

    def run(self, case: Case) -> Result:
        inputs = self._inputs(case)
        _check(case, inputs[0], self.backend)
        functions = {"ours": peers.ours(case, self.backend), "torch": peers.stock(case)}
        if "compile" in self.peers:
            functions["compile"] = peers.compiled(case)
        if "numpy" in self.peers and self.device.type == "cpu" and (numpy := peers.numpy(case)):
            functions["numpy"] = numpy
        # As float32, integers are subnormals and NaNs, which are not read at full speed.
        if (
            self._reader
            and case.bytes >= FROM_MEMORY
            and case.dtype in (torch.float32, torch.bfloat16)
        ):
            functions["read"] = self._read
        calls = max(self.calls, min(FROM_MEMORY // case.bytes, 200))
        with np.errstate(all="ignore"):
            seconds = alternate(functions, itertools.cycle(inputs), self.device, self.rounds, calls)
        return Result(case, seconds)


def _check(case: Case, inputs: list[torch.Tensor], backend: str | None) -> None:
    """Hold the first and last outputs to the reference, which is too slow for them all."""

    def results(tensors: list[torch.Tensor], backend: str | None) -> tuple[torch.Tensor, ...]:
        result = peers.ours(case, backend)(*tensors)
        return result if isinstance(result, tuple) else (result,)

    actual = results(inputs, backend)
    kept = [dim for dim in range(inputs[0].dim()) if dim not in case.layout.dims]
    for end in (slice(0, 1), slice(-1, None))[: 2 if kept else 1]:
        window = tuple(end if dim in kept else slice(None) for dim in range(inputs[0].dim()))
        expected = results([x[window] for x in inputs], "reference")
        for got, want in zip(actual, expected, strict=True):
            bits = BITS_DTYPES[want.element_size()]
            if not torch.equal(got[(end,) * len(kept)].view(bits), want.view(bits)):
                raise WrongResult(f"{case} differs from the reference")

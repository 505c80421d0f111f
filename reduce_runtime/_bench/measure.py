"""The one timing loop, and running a case on it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._bench.case import Case, Result
from reduce_runtime._catalogue import tensors
from reduce_runtime._override.audit.ledger import with_serving

ELEMENTS = 16_000_000
#: Inputs of FROM_MEMORY bytes or more rotate through POOL_BYTES, so that no run finds its input
#: in a cache. Smaller ones are reused, as they would be in a program.
FROM_MEMORY = 8 << 20
POOL_BYTES = 512 << 20
#: Short calls are timed in batches that take about this long, up to a number of calls.
_BATCH_SECONDS, _MOST_CALLS = 2e-3, 300
#: Cases that are timed together have inputs of about this many bytes in all, and few rounds.
_GROUP_BYTES, _GROUP_ROUNDS = 96 << 20, 3

_READ = rr.Reduction(identity=0, combine=lambda a, b: a | b, dtype=torch.int32, order_free=True)


class WrongResult(Exception):
    pass


def alternate(
    functions: Mapping[str, Callable[..., Any]],
    inputs: Iterator[Sequence[Any]],
    wait: Callable[[], Any],
    rounds: int,
    calls: int = 1,
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    host_only: bool = False,
) -> dict[str, float]:
    """Seconds a call: the first function's median, and for each other, that times its median ratio.

    They take turns and are compared within a round, since a shared machine changes speed. One more
    round comes first, untimed. `wait` returns when earlier calls have finished; with `host_only`,
    the clock stops without it. `context` is entered around the first function's turns.
    """
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for place, (name, function) in enumerate(functions.items()):
            batch = list(itertools.islice(inputs, calls))
            with contextlib.nullcontext() if place else context():
                if context is not contextlib.nullcontext and calls > 1:
                    function(*next(inputs))  # entering or leaving it has evicted the caches
                wait()
                start = time.perf_counter()
                for arguments in batch:
                    function(*arguments)
                if not host_only:
                    wait()
                samples[name].append((time.perf_counter() - start) / calls)
    return _medians({name: times[1:] for name, times in samples.items()})


def _medians(samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    first = next(iter(samples.values()))
    return {
        name: statistics.median(first) * statistics.median(map(operator.truediv, times, first))
        for name, times in samples.items()
    }


def _normal(count: int, seed: int = 0) -> Tensor:
    """Stock torch's numbers, also within an override."""
    return with_serving(True, torch.randn, count, generator=torch.Generator().manual_seed(seed))


def _is_float(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()


def _with_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, followed by the gradients of its first result."""
    upstream: list[Tensor] = []

    def both(*arguments: Any) -> tuple[Tensor, ...]:
        y = tensors(function(*arguments))[0]
        if not upstream:
            upstream.append(torch.empty_like(y).copy_(_normal(y.numel(), seed=1).view(y.shape)))
        return y, *torch.autograd.grad(y, list(filter(_is_float, arguments)), upstream)

    return both


@dataclass
class Bench:
    device: torch.device
    #: The backend that the user named, if any.
    backend: str | None
    #: Which of the optional peers, "numpy" and "compile", to time.
    peers: Sequence[str]
    rounds: int
    #: The size of a usual input.
    elements: int = ELEMENTS
    _pool: Tensor = field(default_factory=lambda: torch.empty(0), init=False, repr=False)

    def wait(self) -> None:
        getattr(torch, self.device.type).synchronize(self.device)

    @property
    def _least_calls(self) -> int:
        """A device runs its launches in the background, so time several to hide the waits."""
        return 1 if self.device.type == "cpu" else 10

    def _values(self, dtype: torch.dtype, count: int) -> Tensor:
        if self._pool.dtype != dtype or len(self._pool) < count:
            self._pool = torch.empty(0)
            seed = _normal(1_000_003) * (1 if dtype.is_floating_point else 100)
            seed = (seed > 0 if dtype == torch.bool else seed.to(dtype)).to(self.device)
            self._pool = seed.repeat(count // len(seed) + 1)
        return self._pool

    @functools.cached_property
    def _memory(self) -> tuple[Callable[[Tensor], Any], float, float]:
        count = min(POOL_BYTES, 32 * self.elements) // 4
        x = self._values(torch.float32, count)[:count]
        readers: dict[str, Callable[[Tensor], Any]] = {
            "sum": torch.sum,
            "dot": lambda x: torch.dot(*x.view(2, -1)),
            "or": lambda x: rr.reduce(_READ, x.view(torch.int32), backend=self.backend),
        }
        functions = {**readers, "copy": torch.empty_like(x).copy_}
        inputs = itertools.repeat([x])
        seconds = alternate(functions, inputs, self.wait, self.rounds, self._least_calls)
        fastest = min(readers, key=seconds.__getitem__)
        return readers[fastest], x.nbytes / seconds[fastest], 2 * x.nbytes / seconds["copy"]

    def bandwidth(self) -> tuple[float, float]:
        """GB/s of the fastest of three bare reads, and of a copy, counting both directions."""
        _, read, copy = self._memory
        return read / 1e9, copy / 1e9

    def reads(self, case: Case) -> bool:
        # As float32, integers are subnormals and NaNs, which are not read at full speed.
        floating = case.dtype in (torch.float32, torch.bfloat16)
        return case.beside_read and floating and case.input_bytes >= FROM_MEMORY

    def _read(self, *inputs: Tensor) -> None:
        """The fastest bare read of a case's bytes, which is its limit at that moment."""
        for input in inputs:
            self._memory[0](input.as_strided([input.numel() & -8], [1]).view(torch.float32))

    def inputs(self, case: Case) -> Iterator[Sequence[Any]]:
        """The arguments of one call after another."""
        size = case.input_bytes
        copies = max(POOL_BYTES // size, 1) if size >= FROM_MEMORY and not case.together else 1
        counts = list(map(math.prod, case.shapes)) * copies
        # Every input is aligned as a new tensor is.
        starts = [0, *itertools.accumulate(count + -count % 64 for count in counts)]
        pool, start = self._values(case.dtype, starts[-1]), iter(starts)
        lists = [
            case.arrange(*(pool[next(start) :][: math.prod(s)].view(s) for s in case.shapes))
            for _ in range(copies)
        ]
        if case.backward:
            lists = [[a.detach().requires_grad_() if _is_float(a) else a for a in x] for x in lists]
        return case.vary(*lists[0]) if case.vary else itertools.cycle(lists)

    def _as_timed(self, case: Case) -> Case:
        """With the chosen peers, and with its backward pass."""
        peers = dict(case.peers)
        if "numpy" not in self.peers or self.device.type != "cpu":
            peers.pop("numpy", None)
        if "compile" in self.peers and "torch" in peers:
            torch.compiler.reset()  # or its limit on recompilation would make later cases eager
            peers["compile"] = torch.compile(peers["torch"], dynamic=False)
        if case.backward:
            peers = {name: _with_backward(peer) for name, peer in peers.items()}
            return replace(case, ours=_with_backward(case.ours), peers=peers)
        return replace(case, peers=peers)

    def _calls(self, function: Callable[..., Any], inputs: Iterator[Sequence[Any]]) -> int:
        """How many calls to time as one batch."""
        once = alternate({"once": function}, inputs, self.wait, 1)["once"]
        return max(self._least_calls, min(int(_BATCH_SECONDS / once), _MOST_CALLS))

    def time(
        self, case: Case, calls: int | None = None, host_only: bool = False
    ) -> dict[str, float]:
        """Check the case, and time it beside its peers."""
        case = self._as_timed(case)
        functions, inputs = {"ours": case.ours, **case.peers}, self.inputs(case)
        if not case.check(case, next(inputs)):
            raise WrongResult(str(case))
        if self.reads(case):
            functions["read"] = self._read
        if calls is None:
            with case.context():
                calls = self._calls(case.ours, inputs)
        return alternate(functions, inputs, self.wait, self.rounds, calls, case.context, host_only)

    def _time_together(self, group: Sequence[Case]) -> list[dict[str, float]]:
        """In each round, our calls take their turns within one context, and then the peers'."""
        cases = [(case, self.inputs(case)) for case in map(self._as_timed, group)]
        with group[0].context():
            # Copies, since the next call of an in-place operator changes its result.
            results = [[y.clone() for y in tensors(c.ours(*next(inputs)))] for c, inputs in cases]
            counts = [self._calls(case.ours, inputs) for case, inputs in cases]
        for case, inputs in cases:
            done = replace(case, ours=lambda *_: results.pop(0), context=contextlib.nullcontext)
            if not case.check(done, next(inputs)):
                raise WrongResult(str(case))
        samples: list[dict[str, list[float]]] = [defaultdict(list) for _ in cases]
        for _, ours in itertools.product(range(min(self.rounds, _GROUP_ROUNDS)), (True, False)):
            with group[0].context() if ours else contextlib.nullcontext():
                for (case, inputs), calls, times in zip(cases, counts, samples, strict=True):
                    functions = {"ours": case.ours} if ours else case.peers
                    for name, seconds in alternate(functions, inputs, self.wait, 1, calls).items():
                        times[name].append(seconds)
        return list(map(_medians, samples))

    def run(self, case: Case) -> Result:
        return next(self.run_all([case]))

    def run_all(self, cases: Sequence[Case]) -> Iterator[Result]:
        for group in _groups(cases):
            chosen = rr.use_backend(self.backend) if self.backend else contextlib.nullcontext()
            with chosen, np.errstate(all="ignore"):
                if group[0].together:
                    timings = self._time_together(group)
                else:
                    timings = [(group[0].timer or Bench.time)(self, group[0])]
            for case, seconds in zip(group, timings, strict=True):
                if self.device.type != "cpu" and case.bytes >= FROM_MEMORY:
                    seconds["copy"] = case.bytes / self.bandwidth()[1] / 1e9
                yield Result(case, seconds)


def _groups(cases: Sequence[Case]) -> list[list[Case]]:
    groups: list[list[Case]] = []
    for case in cases:
        last = groups[-1] if groups else []
        joins = last and last[0].together and case.together and last[0].context is case.context
        if joins and sum(x.input_bytes for x in last) < _GROUP_BYTES:
            last.append(case)
        else:
            groups.append([case])
    return groups

"""The checks in order, within a time limit. Kernels run in other processes, which may crash."""

from __future__ import annotations

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch

from reduce_conformance.cases import corpus
from reduce_conformance.cases.case import Case
from reduce_conformance.cases.operations.operation import Unsupported
from reduce_conformance.gpu import behaviour, races, ranks, speed
from reduce_conformance.report.results import Finding, Result, tally
from reduce_conformance.run import runner
from reduce_conformance.run.guarded_call import Fault, Target
from reduce_conformance.run.workers import Worker
from reduce_runtime.plugin import Backend

#: The names that `--only` takes.
PARTS = (
    *("bits", "exact", "training", "programs", "random", "large"),
    *("behaviour", "ranks", "races", "speed", "corpus"),
)

_LARGE_MEMORY = 30 * 2**30

#: A name, and a function of that name.
_Check: TypeAlias = tuple[str, Callable[[str], Iterable[Finding]]]


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Suite:
    backend: Backend
    #: The backend that runs the MUSA kernels on the same device.
    musa: Backend
    device: str
    jobs: int
    #: By `time.monotonic`.
    deadline: float

    def run(self, parts: Sequence[str]) -> Iterator[Finding]:
        """Correctness side by side, then each timing alone, then more cases while time lasts."""
        ours, musa = self.backend, self.musa
        behaviours = (*behaviour.ON_CUDA, *behaviour.ANYWHERE)
        together: dict[str, list[_Check]] = {
            "bits": [(f"{b.name} conformance", partial(self._quick, b)) for b in (ours, musa)],
            "exact": [
                ("torch's exact operators", partial(self._row, "exact")),
                ("arithmetic", partial(self._behaviour, [behaviour.own_arithmetic])),
            ],
            "training": [(f"{ours.name} training step", partial(self._row, "training"))],
            "programs": [
                (f"{ours.name} programs", partial(self._row, "program")),
                ("programs", partial(self._behaviour, behaviour.PROGRAMS)),
            ],
            "random": [(f"{ours.name} random numbers", partial(self._row, "random"))],
            "large": [(f"{ours.name} past 32 bits", self._large)],
            "behaviour": [("behaviour", partial(self._behaviour, behaviours))],
            "ranks": [("two ranks", self._ranks)],
            "races": [(f"{b.name} racecheck", partial(self._races, b)) for b in (ours, musa)],
        }
        alone: dict[str, list[_Check]] = {
            "speed": [
                (f"{backend.name} speed, {suite}", partial(self._speed, backend, suite))
                for backend, like in ((ours, "cuda"), (musa, "musa-nvcc"))
                for suite in speed.suites_for(like)
            ],
            "corpus": [(f"{ours.name} full corpus", self._corpus)],
        }
        for phase, threads in ((together, self.jobs), (alone, 1)):
            checks = [check for part in phase if part in parts for check in phase[part]]
            pool = ThreadPoolExecutor(threads)
            try:
                for findings in pool.map(self._attempt, checks):
                    yield from findings
            finally:
                pool.shutdown(cancel_futures=True)

    def _attempt(self, check: _Check) -> Sequence[Finding]:
        name, run = check
        try:
            return list(run(name))
        except Unsupported as why:
            return [Finding(name, "skipped", str(why))]
        except (_OutOfTime, subprocess.TimeoutExpired):
            return [Finding(name, "fail", "it did not finish in time; raise --minutes")]
        except Fault as fault:
            return [Finding(name, "fail", fault.reason)]
        except Exception as error:  # the others' results are still wanted
            return [Finding(name, "fail", f"{type(error).__name__}: {error}")]

    def _left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise _OutOfTime
        return left

    def _need(self, backend: Backend, gpu: bool = False) -> None:
        if not backend.available:
            raise Unsupported(f"{backend.name} is not available: {backend.reason}")
        if gpu and torch.device(self.device).type != "cuda":
            raise Unsupported("it needs a GPU")

    def _conform(self, name: str, backend: Backend, cases: list[Case], all_of: bool) -> Finding:
        results: list[Result] = []

        def keep(result: Result) -> None:
            self._left()
            results.append(result)

        target, required = Target(backend.name, self.device), runner.Required.parse(["everything"])
        with contextlib.suppress(_OutOfTime):  # with time to finish, failures come back shrunk
            results = runner.run_cases(cases, target, required, self.jobs, self._left(), keep)
        passed = tally(results)["pass"]
        detail = f"{passed:,} of {len(results):,} cases have the reference's bits"
        if unreached := len(cases) - len(results):
            detail += f"; time ran out before {unreached:,} more"
        if not (results or all_of):
            raise Unsupported("no time was left; raise --minutes")
        failures = [result for result in results if result.outcome != "pass"]
        detail += "".join(f"\n{result.id}: {result.failed}" for result in failures[:3])
        data = {"digests": {result.id: result.digest for result in results}, "failures": failures}
        return Finding.judged(name, not failures and not (all_of and unreached), detail, data=data)

    def _cases(self, backend: Backend, **tiers: Any) -> list[Case]:
        return corpus.cases(limits=backend.limits(torch.device(self.device)), **tiers)

    def _quick(self, backend: Backend, name: str) -> list[Finding]:
        self._need(backend)
        return [self._conform(name, backend, self._cases(backend, quick=True), all_of=True)]

    def _row(self, row: str, name: str) -> list[Finding]:
        self._need(self.backend)
        cases = corpus.select(corpus.cases(), [row])
        return [self._conform(name, self.backend, cases, all_of=True)]

    def _ranks(self, name: str) -> list[Finding]:
        return [Finding(name, "pass", ranks.check(self.device, self._left()))]

    def _large(self, name: str) -> list[Finding]:
        self._need(self.backend, gpu=True)
        if torch.cuda.get_device_properties(self.device).total_memory < _LARGE_MEMORY:
            raise Unsupported(f"it needs a GPU of {_LARGE_MEMORY >> 30} GiB")
        small = {case.id for case in corpus.cases(quick=True)}
        cases = [case for case in corpus.cases(quick=True, large=True) if case.id not in small]
        alone = replace(self, jobs=1)  # a case takes up to 9 GiB
        return [alone._conform(name, self.backend, cases, all_of=True)]

    def _corpus(self, name: str) -> list[Finding]:
        """Compiling for every case can outlast the limit, so this reports how far it got."""
        self._need(self.backend, gpu=True)
        return [self._conform(name, self.backend, self._cases(self.backend), all_of=False)]

    def _behaviour(self, checks: Sequence[Callable[..., str]], name: str) -> Iterator[Finding]:
        def run(check: Callable[[torch.device], str], name: str) -> list[Finding]:
            self._need(self.backend, gpu=check in (*behaviour.ON_CUDA, *behaviour.PROGRAMS))
            worker.timeout = self._left()
            shown = worker.call(behaviour.run, check, self.backend.name, self.device)
            if isinstance(shown, Unsupported):
                raise shown
            return [Finding(name, "pass", shown)]

        worker = Worker(self.device, self._left())
        try:
            for check in checks:
                yield from self._attempt((check.__name__.replace("_", " "), partial(run, check)))
        finally:
            worker.stop()

    def _races(self, backend: Backend, name: str) -> list[Finding]:
        self._need(backend, gpu=True)
        # A third of the time, so that a slow sanitizer cannot cost the benchmark its turn.
        return [races.racecheck(name, backend.name, self.device, self._left() / 3)]

    def _speed(self, backend: Backend, suite: str, name: str) -> list[Finding]:
        self._need(backend, gpu=True)
        return speed.findings(name, speed.bench(suite, backend.name, self.device, self._left()))

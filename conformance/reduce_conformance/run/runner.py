"""Running cases on a target, and the rule that turns unsupported into failed."""

from __future__ import annotations

import math
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

import reduce_runtime as rr
from reduce_conformance.cases import corpus
from reduce_conformance.cases.case import Case
from reduce_conformance.cases.random_cases import with_every_check
from reduce_conformance.report.results import DTYPE_NAMES, Result
from reduce_conformance.run import checks
from reduce_conformance.run.guarded_call import Fault, Target
from reduce_conformance.run.shrink import shrink
from reduce_conformance.run.workers import Worker
from reduce_runtime._catalogue import REDUCTIONS
from reduce_runtime.plugin import Backend

TIMEOUT = 180
_EXAMPLES = 3
_NAMED_ELEMENTS = 2**26


@dataclass(frozen=True)
class Required:
    """The (reduction, dtype) pairs that a backend may not decline."""

    cells: frozenset[tuple[str, str]]

    @classmethod
    def parse(cls, terms: Sequence[str]) -> Required:
        """Each term is DTYPE, REDUCTION, REDUCTION:DTYPE, "everything" or "nothing"."""
        cells: set[tuple[str, str]] = set()
        for term in terms or ["float32"]:
            reduction, _, dtype = term.partition(":")
            if term == "everything":
                cells.update((r, d) for r in corpus.ROWS for d in DTYPE_NAMES)
            elif term in DTYPE_NAMES:
                cells.update((r, term) for r in REDUCTIONS)
            elif reduction in corpus.ROWS and (term == reduction or dtype in DTYPE_NAMES):
                cells.update((reduction, d) for d in ([dtype] if dtype else DTYPE_NAMES))
            elif term != "nothing":
                raise ValueError(
                    f"cannot require {term!r}; give a dtype (float64), a reduction (sum), "
                    "both (sum:float64), everything or nothing"
                )
        return cls(frozenset(cells))

    def judge(self, result: Result) -> Result:
        if result.outcome != "unsupported" or result.cell not in self.cells:
            return result
        failed = {"required": f"unsupported, but required: {result.reason}"}
        return replace(result, outcome="fail", failed=failed)


def usable_device(name: str) -> torch.device:
    """The device, once a tensor has been there and back."""
    try:
        device = torch.device(name)
        torch.zeros(1, dtype=torch.uint8).to(device).cpu()
    except Exception as error:  # torch raises a different class for each missing device
        why = str(error).partition("\n")[0]
        raise ValueError(f"cannot use device {name!r}: {why}") from None
    return device


def find_backend(name: str) -> Backend:
    installed = {backend.name: backend for backend in reversed(rr.backends())}
    if name not in installed:
        names = ", ".join(reversed(installed))
        raise ValueError(f"unknown backend {name!r}; the installed ones are {names}")
    return installed[name]


def target_for(backend: Backend, device: str | None) -> Target:
    """An available backend on the device that was asked for, or on its own default."""
    chosen = usable_device(device or backend.device_type or "cpu")
    if backend.device_type not in (None, chosen.type):
        raise ValueError(
            f"backend {backend.name!r} runs on {backend.device_type} tensors, not on {chosen}"
        )
    return Target(backend.name, str(chosen))


def available_target(name: str, device: str | None) -> tuple[Backend, Target]:
    backend = find_backend(name)
    if not backend.available:
        raise ValueError(f"backend {name!r} is not available: {backend.reason}")
    return backend, target_for(backend, device)


def _require_possible(case: Case) -> None:
    """A case that the reference cannot pass is impossible, and no fault of a backend."""
    if math.prod(max(size, 1) for size in case.shape) > _NAMED_ELEMENTS:
        raise ValueError(f"a case has at most {_NAMED_ELEMENTS:,} elements")
    if case in corpus.cases(large=True):
        return
    try:
        failed = checks.check(replace(case, stateful=False), Target("reference", "cpu")).failed
    except Exception as error:  # each operation has its own classes of error
        failed = {"exception": str(error)}
    if causes := [why for check, why in failed.items() if check != "error"]:
        cause = causes[0].partition("\n")[0]
        raise ValueError(cause if case.dims else "no dim is reduced; write an r before one")


def named_cases(ids: Sequence[str]) -> list[Case]:
    """A case for each id that is no glob, whether or not it is in the corpus."""
    cases = []
    for id in ids:
        if not set(id) & set("*?["):
            try:
                cases.append(with_every_check(Case.parse(id)))
                _require_possible(cases[-1])
            except ValueError as error:
                raise ValueError(f"no case matches {id}: {error}") from None
    return cases


def run_case(case: Case, target: Target, worker: Worker, required: Required) -> Result:
    try:
        result = worker.call(checks.check, case, target)
        worker.history.append(case)
    except Fault as fault:
        return Result(case.id, "fail", failed={fault.check: fault.reason})
    if "exception" in result.failed:
        worker.stop()  # a device's errors can stick to its context
    return required.judge(result)


def with_example(
    case: Case,
    result: Result,
    target: Target,
    worker: Worker,
    shown: set[str],
    earlier: Sequence[Case],
) -> Result:
    """Shrink the first failure of each of a few reductions. `shown` keeps track of which.

    `earlier` are the cases that the failing process had run before.
    """
    if result.failed.keys() <= {"required", "reference", "error"} or target.backend is None:
        return result
    if len(shown) == _EXAMPLES or case.reduction in shown:
        return result
    shown.add(case.reduction)
    return replace(result, example=shrink(case, earlier, target, worker))


def run_cases(
    cases: Sequence[Case],
    target: Target,
    required: Required,
    jobs: int,
    timeout: float = TIMEOUT,
    on_result: Callable[[Result], None] = lambda result: None,
) -> list[Result]:
    """A result for each case, in order. The first failures of a few reductions are shrunk."""
    # One worker takes all the cases of a program, so that it is compiled once.
    groups = defaultdict(list)
    for case in cases:
        groups[case.operation, case.dtype].append(case)
    workers = [Worker(target.device, timeout) for _ in range(jobs)]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)
    results: dict[str, Result] = {}
    earlier: dict[str, list[Case]] = {}
    stopping = threading.Event()

    def run_group(group: list[Case]) -> None:
        worker = idle.get()
        try:
            for case in group:
                if not stopping.is_set():
                    history = worker.history.copy()
                    results[case.id] = run_case(case, target, worker, required)
                    earlier[case.id] = history if results[case.id].failed else []
                    on_result(results[case.id])
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(jobs)
    try:
        list(pool.map(run_group, sorted(groups.values(), key=len, reverse=True)))
        shown: set[str] = set()
        return [
            with_example(case, results[case.id], target, workers[0], shown, earlier[case.id])
            for case in cases
        ]
    except BaseException:
        stopping.set()
        for worker in workers:
            worker.interrupt()
        raise
    finally:
        pool.shutdown()
        for worker in workers:
            worker.stop()

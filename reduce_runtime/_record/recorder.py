"""`rr.record`: cutting a run into steps, and taking the digests of each."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import multiprocessing.spawn
import os
import platform
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

import reduce_runtime
from reduce_runtime import _private
from reduce_runtime._ops.reductions.digests import of_texts
from reduce_runtime._override.audit import ledger, watch
from reduce_runtime._override.handle import check_torch
from reduce_runtime._override.operators import tensors_in
from reduce_runtime._record import file
from reduce_runtime._record.calls import Repeat, Watcher
from reduce_runtime._record.check import Checker
from reduce_runtime._record.file import CALLS, MODULE, NOTHING, OPTIMIZER, REST, Detail, Step
from reduce_runtime._record.kinds import PARTLY_WRITING
from reduce_runtime._record.places import here
from reduce_runtime._record.values import Noted, Origin, Taken, named, settle, unseen

#: So many digests may wait on a device. Those of the CPU go before Python's collector ages them.
_WAITING, _WAITING_ON_CPU = 4096, 128
#: The variables in which launchers give a process its rank, and the number of ranks.
_RANKS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)

_CPU = torch.device("cpu")

current: Recording | None = None


def _rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    given = [[os.environ.get(name, "") for name in pair] for pair in _RANKS]
    return next(((int(a), int(b)) for a, b in given if a.isdigit() and b.isdigit()), (0, 1))


def _device_in_words(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    name = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return f"{device} ({name(device)})" if name else str(device)


def _values(result: Any, depth: int = 2) -> list[tuple[str, Any]]:
    """What a module returned. Other objects are opened only if no tensor stands beside them."""
    items = list(named("result", result))
    found = [(name, x) for name, x in items if isinstance(x, Tensor)]
    for name, x in () if found else items:
        if isinstance(x, np.ndarray) and x.dtype.kind in "biufc":
            found.append((name, torch.from_numpy(np.require(x, requirements=["C", "W"]))))
        elif isinstance(x, (int, float, str, list, tuple, np.generic)):
            found.append((name, torch.tensor(list(str(x).encode(errors="replace")), device="cpu")))
        elif depth and hasattr(x, "__dict__"):
            found += _values(vars(x), depth - 1)
    return found


def _leaves(roots: Any) -> list[Tensor]:
    nodes = [x.grad_fn for x in tensors_in(roots) if x.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:  # which grows
        new = {after for after, _ in node.next_functions if after is not None} - seen
        nodes += new
        seen |= new
    return [node.variable for node in nodes if hasattr(node, "variable")]


class Recording:
    """What `rr.record` returns: a context manager, which records from its entry to its exit.

    Attributes:
        steps: How many steps have ended.
        digest: That of the whole run, once it has ended without an error.
    """

    def __init__(self, path: Path, detail: Detail | None, overwrite: bool, **facts: Any) -> None:
        """With `checks` among the facts, it holds the run to the record at the path."""
        self._options = path, detail, overwrite, facts
        self.steps, self.digest, self._summary = 0, None, ""  # type: int, str | None, str
        self._sink: Any = None
        self._undo, self._rank = contextlib.ExitStack(), ""
        self._is_child, self._agrees = False, True

    def __enter__(self) -> Recording:
        global current
        check_torch()
        if current is not None and current._sink is not None:
            raise RuntimeError("record(): this run is being recorded or checked already")
        if current is not None:
            current._undo.close()
        with contextlib.ExitStack() as undo:
            if not self._is_child:
                rank, ranks = _rank()
                self._open(f"rank{rank}" if ranks > 1 else "")
            watch.wrap(undo, torch.nn.Module, "__call__", self._on_module)
            watch.wrap(undo, torch.autograd, _private.run_backward.__name__, self._on_backward)
            watch.wrap(undo, Optimizer, "__init__", self._on_new_optimizer)
            undo.callback(register_optimizer_step_post_hook(self._on_step).remove)
            watch.wrap(undo, multiprocessing.spawn, "get_preparation_data", self._pass_down)
            watch.wrap(undo, multiprocessing.process.BaseProcess, "_bootstrap", self._run_child)
            self._undo, current = undo.pop_all(), self
        return self

    def _open(self, process: str) -> None:
        path, detail, overwrite, facts = self._options
        own = file.of_process(path, process)
        self._facts = {"command": sys.argv, **facts, "file": path.name, "ranks": _rank()[1]}
        self._facts["launched"] = bool(process) and not self._is_child
        if self._facts.pop("checks", False):
            sink: Any = Checker(own, self._facts, detail)
            self._detail = sink.detail
        else:
            self._detail = detail or Detail(None)
            self._facts["detail"] = self._detail.text
            self._facts["versions"] = {
                "reduce-runtime": reduce_runtime.__version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            }
            others = [] if process else file.processes(path)
            for old in [own, *[file.of_process(path, other) for other in others]]:
                if old.exists() and not overwrite:
                    raise FileExistsError(
                        f"{old} exists already; to replace it, pass overwrite=True (--overwrite)"
                    )
                if old != own and file.is_record(old):
                    old.unlink()
            sink = file.Writer(own, self._facts, overwrite)
        gc.collect()  # so that a dead optimizer does not count
        self._trains = any(issubclass(type(x), Optimizer) for x in gc.get_objects())
        self._rank, self._lock, self._run = process, threading.RLock(), hashlib.sha256()
        self._devices, self._covers, self._stop = set[torch.device](), False, None
        self._sink, self._watcher, self.steps = sink, Watcher(self._add, sink.checks), 0
        self._begin_step()

    def _begin_step(self) -> None:
        #: Calls and covered results, whose digests may still be on a device.
        self._calls, self._results, self._waiting = list[Noted](), list[list[Taken]](), 0
        self._count, self._covered, self._sum, self._sum_of_calls = 0, 0, 0, 0
        self._detailed = self.steps + 1 in self._detail
        # The first step may be the only one, and then its digest is made of its calls.
        self._watcher.turn(self._detailed or not (self.steps or self._trains))

    def _is_active(self, optimizes: bool = False) -> bool:
        """A child process begins its own file once it shows itself to be a rank, or to train."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or here.busy:
            return False
        if self._sink is None and self._is_child and not torch.utils.data.get_worker_info():
            if _rank()[1] > 1 and not self._rank:
                self._open(f"rank{_rank()[0]}")
            elif optimizes:
                numbers = multiprocessing.current_process().name.rpartition("-")[2]
                self._open(f"process{numbers.replace(':', '-') if numbers[:1].isdigit() else 0}")
        return self._sink is not None

    def _on_module(
        self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_active():
            return call(module, *args, **kwargs)
        outermost = not here.modules and _private.autograd_node() is None
        if outermost and self._watcher.is_on:
            unseen(self._watcher.places.enter, module, args, kwargs)
        here.modules.append(module)
        try:
            result = call(module, *args, **kwargs)
        finally:
            here.modules.pop()
            here.arguments = {} if outermost else here.arguments
        if outermost and self._sink is not None:
            with self._lock:
                unseen(lambda: self._cover(type(module).__name__, [_values(result)]))
                if not self._trains:
                    unseen(self._end_step, MODULE)
        return result

    def _on_backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        """With no optimizer, nothing else would cover the gradients."""
        outermost = not here.modules and _private.autograd_node() is None
        if not (outermost and self._is_active() and self.steps and not self._trains):
            return run(roots, *args, **kwargs)
        leaves = _leaves(roots) if kwargs.get("accumulate_grad") else []
        results = run(roots, *args, **kwargs)
        gradients = [(x, x.grad) for x in leaves] + [(x, x) for x in results or ()]
        with self._lock:
            pairs = [[(self._name("gradient", x), y)] for x, y in gradients if y is not None]
            unseen(self._cover, "backward", pairs)
        return results

    def _on_new_optimizer(self, init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        init(*args, **kwargs)
        self._trains = self._is_active(True)

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        here.known = None
        if not self._is_active(True):
            return
        # An optimizer that calls another makes one step.
        codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))]
        if codes.count(codes[0]) == 1:
            with self._lock:
                self._trains = True
                unseen(self._end_step, OPTIMIZER, optimizer)

    def _name(self, role: str, x: Tensor) -> str:
        label = unseen(self._watcher.places.label_of, x)
        return f"{role} of {label}" if label else role

    def _weights(self, optimizer: Optimizer) -> list[Taken]:
        places, taken = self._watcher.places, []
        weights = [x for group in optimizer.param_groups for x in group["params"]]
        updated = [x for x in weights if x.requires_grad or x.grad is not None] or weights
        for k, x in enumerate(updated):
            name = places.label_of(x) or f"weight {k}"
            taken += [places.take(f"gradient of {name}", y) for y in [x.grad] if y is not None]
            taken.append(places.take(name, x))
            state = optimizer.state.get(x, {}) if self._watcher.is_on else {}
            places.label(
                (f"{key} of {name}", y) for key, y in state.items() if isinstance(y, Tensor)
            )
        return taken

    def _cover(self, module: str, groups: list[list[tuple[str, Tensor]]]) -> None:
        """The order counts within a group, and not among groups."""
        taken = [[self._watcher.places.take(*pair) for pair in group] for group in groups if group]
        self._results += taken
        self._covered += 1
        self._mark(file.RESULTS, module, [x for group in taken for x in group])

    def _mark(self, what: str, module: str, values: list[Taken]) -> None:
        line = self._watcher.places.of_call()[1] if self._detailed else ""
        self._add(Noted(what, module, line, True, values, []), None)

    def _add(self, call: Noted, repeat: Repeat | None) -> Origin:
        with self._lock:
            origin = Origin(self.steps + 1, self._count, file.place_in_words(*call[:3]))
            self._calls.append(call)
            self._count += 1
            self._waiting += len(call.inputs) + len(call.results)
            most = _WAITING_ON_CPU if self._devices == {_CPU} else _WAITING
            if repeat or (self._waiting > most and call.operator != file.WEIGHTS):
                self._flush(repeat)
            return origin

    def _flush(self, repeat: Repeat | None = None) -> None:
        calls, results = self._calls, self._results
        self._calls, self._results, self._waiting = [], [], 0
        self._devices |= settle([x for call in calls for x in (*call.inputs, *call.results)])
        self._covers |= any(x.digest for call in calls for x in call.inputs if not call.results)
        self._sum += sum(int(of_texts([x.digest for x in group]), 16) for group in results)
        for call in calls if not self.steps else ():
            if call.results and call.operator not in PARTLY_WRITING:
                self._sum_of_calls += int(of_texts([x.digest for x in call.results]), 16)
        if self._detailed and calls:
            stored = [call.stored(self.steps + 1) for call in calls]
            self._note_facts()
            self._sink.calls(stored, *[repeat] * self._sink.checks)

    def _note_facts(self) -> None:
        groups = {group for one in ledger.active for group in one.groups}
        facts = {"seed": torch.initial_seed(), "places": sorted(map(str, self._devices))}
        if ledger.active or "groups" not in self._facts:
            every = groups == set(ledger.GROUPS)
            facts["groups"] = "all" if every else ",".join(sorted(groups)) or "none"
        changed = {name: value for name, value in facts.items() if self._facts.get(name) != value}
        self._facts |= changed
        if changed.pop("places", None):
            changed["devices"] = sorted(map(_device_in_words, self._devices))
        if changed:
            self._sink.facts(changed)

    def _end_step(self, kind: str, optimizer: Optimizer | None = None) -> None:
        taken = [] if optimizer is None else self._weights(optimizer)
        if taken:
            self._mark(file.WEIGHTS, f"{type(optimizer).__name__}.step", taken)
        self._flush()
        weights = of_texts([x.digest for x in taken]) if taken else NOTHING
        covered, total = self._covered, self._sum
        if kind == REST and not (self.steps or covered):
            kind, covered, total = CALLS, self._count, self._sum_of_calls
            self._covers = bool(total)
        step = Step(self.steps + 1, kind, weights, covered, f"{total % 2**64:016x}")
        self._run.update(f"{weights if taken else step.results} ".encode())
        self._note_facts()
        self._sink.step(step)
        if kind in (OPTIMIZER, MODULE):
            self.steps += 1
            self._begin_step()
        elif kind == CALLS:
            self.steps = 1

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        global current
        self._undo.close()
        current, sink = None if current is self else current, self._sink
        if sink is None:
            return
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        with self._lock:
            try:
                self._watcher.is_on, was_on = False, self._watcher.is_on
                with contextlib.suppress(SystemExit, *[RuntimeError] * failed):
                    unseen(self._flush) if failed else unseen(self._end_step, REST)
            finally:
                self._watcher.is_on, self._sink = was_on, None
                self._watcher.turn(False)
            if self._covers and not failed:
                self.digest = self._run.hexdigest()[:16]
            path = self._options[0]
            ending = {"steps": self.steps, "digest": self.digest}
            ending |= {"error": type(error).__name__ if failed else None}
            ending |= {"processes": [] if self._rank else file.processes(path)}  # type: ignore[dict-item]
            self._summary, self._agrees = sink.end(ending)

    def _pass_down(self, preparation_data: Callable[..., Any], name: str) -> dict[str, Any]:
        return {**preparation_data(name), __name__: _Child(self._options, self._rank)}

    def _run_child(self, bootstrap: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        status, self._agrees = bootstrap(*args, **kwargs), True
        self.__exit__(None, SystemExit(status), None)
        if "flags" in self._options[3] and self._summary:
            sys.stderr.write(f"\nreduce-runtime run, {self._rank}\n{self._summary}\n")
        return status or int(not self._agrees)


class _Child:
    """A spawned process unpickles this before it imports the script."""

    def __init__(self, options: Any, rank: str) -> None:
        self.state = options, rank

    def __reduce__(self) -> tuple[Any, ...]:
        return _begin_in_child, self.state


def _begin_in_child(options: Any, rank: str) -> None:
    recording = Recording(*options[:3], **options[3])
    recording._is_child, recording._rank = True, rank
    recording.__enter__()


def _after_fork() -> None:
    if current is not None:
        if current._sink is not None:
            current._watcher.is_on = False
        current._sink, current._is_child, current._summary = None, True, ""


os.register_at_fork(after_in_child=_after_fork)


def record(
    path: str | os.PathLike[str],
    *,
    detail: str | int | Iterable[int] | None = None,
    overwrite: bool = False,
) -> Recording:
    """Write a digest of each step to a file, which `reduce-runtime compare` holds to another.

    A step ends with an optimizer's step, or without an optimizer with an outermost module call.
    Each rank writes a file of its own, as in `run.rank0.rec`. It does not start an override.

    Args:
        path: The file. It gets no tensor's values.
        detail: The steps, counted from 1, whose every operator is recorded too: a number, several
            numbers, or text such as "1-3,10-", "all" or "none". By default the first three.
        overwrite: Replace a record that exists.
    """
    return Recording(Path(path).absolute(), Detail(detail), overwrite)


record.__module__ = reduce_runtime.__name__

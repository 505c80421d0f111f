"""`rr.record`: following a program's modules, optimizers and child processes."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing.connection
import multiprocessing.spawn
import os
import platform
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

import reduce_runtime
from reduce_runtime import _private
from reduce_runtime._override.audit import ledger, watch
from reduce_runtime._override.handle import check_torch, is_failure
from reduce_runtime._record import covered, file
from reduce_runtime._record.check import Checker
from reduce_runtime._record.file import Detail
from reduce_runtime._record.places import here
from reduce_runtime._record.steps import Steps
from reduce_runtime._record.values import call_unwatched

#: The variables in which launchers give a process its rank, and the number of ranks.
_RANKS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)

current: Recording | None = None


class Options(NamedTuple):
    path: Path
    detail: Detail | None
    overwrite: bool = False
    #: Hold the run to the record at the path, and write nothing.
    checks: bool = False
    #: From `reduce-runtime run`: its other options, and the program with its arguments.
    flags: list[str] | None = None
    command: list[str] | None = None


class _Parent(NamedTuple):
    """What a child process knows of the recording that it belongs to."""

    options: Options
    process: str
    #: Where children tell the first process their names, and whether they agreed.
    pipe: Any

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process unpickles this before it imports the script."""
        return _begin_in_child, tuple(self)


def _rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    given = [[os.environ.get(name, "") for name in pair] for pair in _RANKS]
    return next(((int(a), int(b)) for a, b in given if a.isdigit() and b.isdigit()), (0, 1))


class Recording:
    """What `rr.record` returns: a context manager, which records from its entry to its exit.

    Attributes:
        steps: How many steps have ended.
        digest: That of the whole run, once it has ended without an error.
    """

    def __init__(self, options: Options) -> None:
        self.digest: str | None = None
        self._options, self._undo, self._process = options, contextlib.ExitStack(), ""
        self._steps: Steps | None = None
        self._parent: _Parent | None = None
        self._ended, self._summary, self._agrees, self._told_parent = 0, "", True, False

    @property
    def steps(self) -> int:
        return self._steps.ended if self._steps else self._ended

    def __enter__(self) -> Recording:
        global current
        check_torch()
        if current is not None and current._steps is not None:
            raise RuntimeError("record(): this run is being recorded or checked already")
        if current is not None:
            current._undo.close()
        with contextlib.ExitStack() as undo:
            if self._parent is None:
                rank, ranks = _rank()
                self._open(f"rank{rank}" if ranks > 1 else "")
                self._from_children, self._pipe = multiprocessing.connection.Pipe(False)
                os.set_blocking(self._pipe.fileno(), False)
            watch.wrap(undo, torch.nn.Module, "__call__", self._on_module)
            watch.wrap(undo, torch.autograd, _private.run_backward.__name__, self._on_backward)
            watch.wrap(undo, Optimizer, "__init__", self._on_new_optimizer)
            undo.callback(register_optimizer_step_post_hook(self._on_step).remove)
            watch.wrap(undo, multiprocessing.spawn, "get_preparation_data", self._pass_down)
            watch.wrap(undo, multiprocessing.process.BaseProcess, "_bootstrap", self._run_child)
            ledger.recordings.append(self)
            undo.callback(ledger.recordings.remove, self)
            self._undo, current = undo.pop_all(), self
        return self

    def _open(self, process: str) -> None:
        path, detail, overwrite, checks, flags, command = self._options
        facts = {"command": command or sys.argv, "flags": flags, "file": path.name}
        facts |= {"ranks": _rank()[1], "launched": bool(process and not self._parent)}  # type: ignore[dict-item]
        if checks:
            sink: Any = Checker(file.path_with_label(path, process), facts, detail)
            detail = sink.detail
        else:
            detail = detail or Detail(None)
            versions = {"reduce-runtime": reduce_runtime.__version__, "torch": torch.__version__}
            versions["python"] = platform.python_version()
            facts |= {"detail": detail.text, "versions": versions}  # type: ignore[dict-item]
            sink = file.Writer(path, process, facts, overwrite)
        gc.collect()  # so that a dead optimizer does not count
        trains = any(issubclass(type(x), Optimizer) for x in gc.get_objects())
        self._process, self._steps = process, Steps(sink, detail, trains)

    def _active(self, optimizes: bool = False) -> Steps | None:
        """A child process begins its own file once it shows itself to be a rank, or to train."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or here.busy:
            return None
        if self._parent and not self._steps and not torch.utils.data.get_worker_info():
            if _rank()[1] > 1 and not self._parent.process:
                self._open(f"rank{_rank()[0]}")
            elif optimizes:
                self._open(f"process{'-'.join(map(str, _private.process_identity())) or 0}")
            elif not self._told_parent:
                self._tell_parent(None)
        return self._steps

    def _tell_parent(self, agrees: bool | None) -> None:
        """None says that it called a module unrecorded. A message that is lost is no agreement."""
        self._told_parent = True
        with contextlib.suppress(OSError):
            self._pipe.send((_private.process_identity(), self._process, agrees))

    def _on_module(self, call: Callable[..., Any], module: Any, /, *args: Any, **kw: Any) -> Any:
        if not (steps := self._active()):
            return call(module, *args, **kw)
        outermost = not here.modules and _private.autograd_node() is None
        if outermost and steps.watcher.is_on:
            call_unwatched(steps.watcher.places.enter, module, args, kw)
        if vars(module).get("track_running_stats") and module.training:
            steps.norms[id(module)] = module
        here.modules.append(module)
        try:
            result = call(module, *args, **kw)
        finally:
            here.modules.pop()
            here.arguments = {} if outermost else here.arguments
        if outermost and self._steps:
            with steps.lock:
                call_unwatched(steps.module_returned, module, result)
        return result

    def _on_backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        """With no optimizer, nothing else would cover the gradients."""
        steps = None if here.modules or _private.autograd_node() else self._active()
        if not steps or steps.trains or not steps.ended:
            return run(roots, *args, **kwargs)
        leaves = covered.leaves(roots) if kwargs.get("accumulate_grad") else []
        results = run(roots, *args, **kwargs)
        with steps.lock:
            gradients = [(x, x.grad) for x in leaves] + [
                (x, x) for x in results or () if x is not None
            ]
            call_unwatched(steps.backward_ended, gradients)
        return results

    def _on_new_optimizer(self, init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        init(*args, **kwargs)
        if steps := self._active(True):
            steps.trains = True

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        here.known = None
        if steps := self._active(True):
            # An optimizer that calls another makes one step.
            codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))]
            if codes.count(codes[0]) == 1:
                with steps.lock:
                    call_unwatched(steps.optimizer_stepped, optimizer)

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        global current
        self._undo.close()
        current, steps, self._steps = None if current is self else current, self._steps, None
        if steps is None:
            return
        failed = is_failure(error)
        # A check has its verdict by now, and a device may be what has failed.
        with steps.lock, contextlib.suppress(SystemExit, *[RuntimeError] * failed):
            call_unwatched(steps.finish, failed)
        children = {}
        while not self._parent and self._from_children.poll():
            identity, process, agrees = self._from_children.recv()
            children[identity] = process, agrees
        self._ended, self.digest = steps.ended, None if failed else steps.digest
        ending: dict[str, Any] = {"steps": steps.ended, "digest": self.digest}
        ending["error"] = type(error).__name__ if failed else None
        ending["processes"] = [] if self._process else file.processes(self._options.path)
        ending["unrecorded"] = sum(agrees is None for _, agrees in children.values())
        self._summary, self._agrees = steps.sink.end(ending, dict(children.values()))
        if self._parent:
            self._tell_parent(self._agrees)

    def _as_parent(self) -> _Parent:
        inherited = self._parent.process if self._parent else ""
        return _Parent(self._options, self._process or inherited, self._pipe)

    def _pass_down(self, preparation_data: Callable[..., Any], name: str) -> dict[str, Any]:
        return {**preparation_data(name), __name__: self._as_parent()}

    def _run_child(self, bootstrap: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        status = bootstrap(*args, **kwargs)
        self.__exit__(None, SystemExit(status), None)
        if self._options.flags is not None and self._summary:
            sys.stderr.write(f"\nreduce-runtime run, {self._process}\n{self._summary}\n")
        return status or int(not self._agrees)


def _begin_in_child(options: Options, process: str, pipe: Any) -> None:
    recording = Recording(options)
    recording._parent, recording._pipe = _Parent(options, process, pipe), pipe
    recording.__enter__()


def _after_fork() -> None:
    if current is not None:
        if current._steps is not None:
            current._steps.watcher.is_on = False
        current._parent = current._as_parent()
        current._steps, current._process, current._told_parent = None, "", False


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
    return Recording(Options(Path(path).absolute(), Detail(detail), overwrite))


record.__module__ = reduce_runtime.__name__

"""Finding backends through entry points, and choosing one for a call."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import inspect
from collections.abc import Iterator
from contextvars import ContextVar

import pluggy
import torch

from reduce_runtime._compiler.program import Program
from reduce_runtime._out_of_memory import is_out_of_memory
from reduce_runtime._runtime.backend import API_VERSION, Backend, Kernel
from reduce_runtime._runtime.launch import Launch
from reduce_runtime._signals import signals_deferred

GROUP = "reduce_runtime"
hookimpl = pluggy.HookimplMarker(GROUP)

#: The name given to the innermost `use_backend`.
chosen: ContextVar[str | None] = ContextVar("reduce_runtime.backend", default=None)


class BackendError(RuntimeError):
    """The backend that was asked for cannot run this call."""


class Unsupported(BackendError):
    """A backend declines a launch after all, as when the driver rejects its kernel.

    `prepare` may raise it, and so may a kernel that has written nothing yet. The call then runs on
    the CPU, unless the backend was named.
    """

    @classmethod
    def from_driver(cls, message: str) -> RuntimeError:
        """This error, or torch's if the driver is out of memory, which is no fault of a kernel."""
        error = cls(message)
        return torch.OutOfMemoryError(message) if is_out_of_memory(error) else error


class FallbackWarning(UserWarning):
    """A call ran on the CPU, because its device could not give the contract's bits."""


class _Hooks:
    @pluggy.HookspecMarker(GROUP)
    def reduce_runtime_backends(self) -> list[Backend]:
        """Return this plugin's backends, available here or not."""
        raise NotImplementedError


class _Broken(Backend):
    """Stands in the list for a plugin that could not be loaded."""

    device_type = None

    def __init__(self, name: str, error: Exception) -> None:
        self.name = name
        self.reason = f"the plugin failed to load: {type(error).__name__}: {error}"

    def prepare(self, launch: Launch) -> Kernel:
        raise BackendError(self.reason)


def _check_methods(backend: Backend) -> None:
    """Each method must take the arguments that the core passes, which it passes by position."""
    for name, declared in inspect.getmembers(Backend, inspect.isfunction):
        if not name.startswith("_"):
            arguments = list(inspect.signature(declared).parameters)[1:]
            try:
                inspect.signature(getattr(backend, name)).bind(*arguments)
            except TypeError as error:
                raise TypeError(
                    f"{backend.name}'s {name} must take ({', '.join(arguments)}): {error}"
                ) from None


def _load(entry: importlib.metadata.EntryPoint, taken: list[Backend]) -> list[Backend]:
    # A manager for each plugin, so that one that raises cannot cut the others' hook calls short.
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(_Hooks)
    manager.register(entry.load(), entry.name)
    manager.check_pending()
    found = [backend for result in manager.hook.reduce_runtime_backends() for backend in result]
    if not found:
        raise TypeError("it has no reduce_runtime_backends hook that returns a backend")
    names = {backend.name for backend in taken}
    for backend in found:
        if not isinstance(backend, Backend) or not hasattr(backend, "device_type"):
            raise TypeError("its hook must return Backend instances with a name and device_type")
        version = getattr(backend, "api_version", None)
        if version not in range(1, API_VERSION + 1):
            raise TypeError(
                f"backend {backend.name!r} declares api_version {version}, but this release "
                f"serves up to {API_VERSION}"
            )
        _check_methods(backend)
        if backend.name in names:
            raise ValueError(f"the backend name {backend.name!r} is taken")
        names.add(backend.name)
    return found


@functools.cache
@signals_deferred()
def _installed() -> tuple[Backend, ...]:
    def ours_first(entry: importlib.metadata.EntryPoint) -> tuple[bool, bool, str]:
        ours = entry.module.startswith(("reduce_backends.", "reduce_conformance."))
        return not ours, entry.name != "cpu", entry.name

    loaded: list[Backend] = []
    broken: list[Backend] = []
    for entry in sorted(importlib.metadata.entry_points(group=GROUP), key=ours_first):
        try:
            loaded += _load(entry, loaded)
        except Exception as error:
            broken.append(_Broken(entry.name, error))
    return (*loaded, *broken)


def backends() -> list[Backend]:
    """Every installed backend, each with `.name`, `.available` and `.reason`."""
    return list(_installed())


def find(name: str) -> Backend:
    """The available backend of this name."""
    if not isinstance(name, str):
        raise TypeError(f"backend must be a name such as 'cpu', got {name!r}")
    for backend in _installed():
        if backend.name == name:
            if not backend.available:
                raise BackendError(f"backend {name!r} is not available: {backend.reason}")
            return backend
    names = ", ".join(backend.name for backend in _installed())
    raise ValueError(f"unknown backend {name!r}; the installed ones are {names}")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[Backend]:
    """Run this thread's or task's reductions on one backend, and raise where it cannot."""
    backend = find(name)
    token = chosen.set(name)
    try:
        yield backend
    finally:
        chosen.reset(token)


def choose(name: str | None, device: torch.device, program: Program) -> tuple[Backend, str | None]:
    """The backend for a program, and if that is the CPU standing in for the device, why."""
    if name is not None:
        backend = find(name)
        if backend.device_type not in (None, device.type):
            raise BackendError(
                f"backend {name!r} runs on {backend.device_type} tensors, but the input is on "
                f"{device}"
            )
        if why := backend.unsupported(program, device):
            raise BackendError(f"backend {name!r} cannot run {program.name}: {why}")
        return backend, None
    reasons = []
    serving = [b for b in _installed() if b.kind == "hardware" and b.device_type == device.type]
    for backend in sorted(serving, key=lambda backend: -backend.priority):
        why = backend.reason or backend.unsupported(program, device)
        if why is None:
            return backend, None
        reasons.append(f"backend {backend.name!r} cannot serve it: {why}")
    return find("cpu"), "; ".join(reasons) or f"no backend serves {device.type} tensors"

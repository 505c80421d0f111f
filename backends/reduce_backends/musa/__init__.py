"""Moore Threads GPUs: one kernel source, built by mcc, by the host's compiler or by nvcc."""

from __future__ import annotations

import importlib
from functools import cached_property
from typing import Literal

import torch

from reduce_runtime.plugin import Backend, Kernel, Launch, Limits, Program, Split, hookimpl


class _Deferred(Backend):
    """Every process lists its backends, so a build's modules are imported only once it is used."""

    api_version = 1

    def __init__(
        self, name: str, device_type: str, kind: Literal["hardware", "emulation"], path: str
    ) -> None:
        self.name, self.device_type, self.kind, self._path = name, device_type, kind, path

    @cached_property
    def _build(self) -> Backend:
        module, _, name = self._path.partition(":")
        return getattr(importlib.import_module(module, __name__), name)()

    def probe(self) -> str | None:
        return self._build.probe()

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        return self._build.unsupported(program, device)

    def limits(self, device: torch.device) -> Limits:
        return self._build.limits(device)

    def split(self, launch: Launch) -> Split:
        return self._build.split(launch)

    def describe(self, device: torch.device) -> dict[str, str]:
        return self._build.describe(device)

    def prepare(self, launch: Launch) -> Kernel:
        return self._build.prepare(launch)


@hookimpl
def reduce_runtime_backends() -> list[Backend]:
    return [
        _Deferred("musa", "musa", "hardware", ".gpu:MusaBackend"),
        _Deferred("musa-sim", "cpu", "emulation", ".emulator:EmulatorBackend"),
        # A real GPU, but only as a stand-in for a MUSA card, and so only when it is named.
        _Deferred("musa-nvcc", "cuda", "emulation", ".gpu:NvccBackend"),
    ]

"""Every process lists its backends, so a backend's modules are imported only once it is used."""

from __future__ import annotations

import pkgutil
from collections.abc import Collection
from functools import cached_property
from typing import Literal

import torch

from reduce_runtime.plugin import Backend, Kernel, Launch, Limits, Op, Program, Push, Split, Type


class Deferred(Backend):
    """Stands in the list for the backend class at `path`, given as "module:name"."""

    api_version = 1

    def __init__(
        self, name: str, device_type: str, kind: Literal["hardware", "emulation"], path: str
    ) -> None:
        self.name, self.device_type, self.kind, self._path = name, device_type, kind, path

    @cached_property
    def _backend(self) -> Backend:
        return pkgutil.resolve_name(self._path)()

    @cached_property
    def dtypes(self) -> Collection[torch.dtype]:  # type: ignore[override]
        return self._backend.dtypes

    @cached_property
    def types(self) -> Collection[Type]:  # type: ignore[override]
        return self._backend.types

    @cached_property
    def ops(self) -> Collection[Op]:  # type: ignore[override]
        return self._backend.ops

    def probe(self) -> str | None:
        return self._backend.probe()

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        return self._backend.unsupported(program, device)

    def limits(self, device: torch.device) -> Limits:
        return self._backend.limits(device)

    def split(self, launch: Launch) -> Split:
        return self._backend.split(launch)

    def describe(self, device: torch.device) -> dict[str, str]:
        return self._backend.describe(device)

    def prepare(self, launch: Launch) -> Kernel:
        return self._backend.prepare(launch)

    def prepare_push(self, launch: Launch) -> Push:
        return self._backend.prepare_push(launch)

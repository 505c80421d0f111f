"""The kernel for any scan, mask or groups, even with no elements."""

from __future__ import annotations

import functools

import torch

from reduce_runtime._compiler.derived import selecting
from reduce_runtime._runtime.defaults.groups import Groups, size_by_size
from reduce_runtime._runtime.defaults.masks import packed
from reduce_runtime._runtime.defaults.scans import Scan
from reduce_runtime._runtime.execute import backend_for, prepare
from reduce_runtime._runtime.launch import Kernel, Launch


@functools.lru_cache(maxsize=1024)
def prepare_scan(launch: Launch, reverse: bool = False, name: str | None = None) -> Scan:
    backend = backend_for(name, launch.device, launch.program)
    if 0 in launch.shape:
        return lambda inputs, outputs, stack, position: None
    return backend.prepare_scan(launch, reverse)


@functools.lru_cache(maxsize=1024)
def prepare_groups(groups: Groups, name: str | None = None) -> Kernel:
    launch = groups.launch
    backend = backend_for(name, launch.device, selecting(launch.program))
    if not groups.size or any(n == 0 for d, n in enumerate(launch.shape) if d not in launch.dims):
        return lambda inputs, outputs: None
    if not launch.length:
        composed = packed if groups.key_dtype == torch.bool else size_by_size
        return composed(groups, functools.partial(prepare, name=name))
    return backend.prepare_groups(groups)

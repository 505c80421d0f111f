"""From launches to kernels: choosing a backend, and what no backend is asked to do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from reduce_runtime._cache import entry, memoized
from reduce_runtime._compiler.derived import selecting
from reduce_runtime._compiler.program import Program, extremes
from reduce_runtime._runtime import registry
from reduce_runtime._runtime.backend import Backend
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.chain import Chain, link_by_link
from reduce_runtime._runtime.defaults.groups import Groups
from reduce_runtime._runtime.defaults.masks import packed
from reduce_runtime._runtime.defaults.scans import Scan
from reduce_runtime._runtime.defaults.slices import gathering
from reduce_runtime._runtime.launch import Kernel, Launch, Recipe, Tensors
from reduce_runtime._runtime.memory import operands, views
from reduce_runtime._runtime.planner import contiguous_strides
from reduce_runtime._warn import warn
from reduce_runtime.scalar._ir import Type, encode

_warned: set[tuple[str, str]] = set()


def encode_params(program: Program, params: Sequence[float]) -> tuple[int, ...]:
    return encode_numbers(program.name, program.params, params)


def encode_numbers(
    name: str, types: Sequence[Type | None], numbers: Sequence[float]
) -> tuple[int, ...]:
    """As `Node.value` is encoded. A number that has no type is not used."""
    encoded = []
    for value, type in zip(numbers, types, strict=True):
        if type is not None and not type.is_float:
            least, most = extremes(type)
            if isinstance(value, float):  # a larger one may have been rounded already
                least, most = max(least, 1 - 2**53), min(most, 2**53 - 1)
            if not (least <= value <= most and value == int(value)):
                raise ValueError(
                    f"{name}(): computes in {type.dtype}, so a parameter must be a whole number "
                    f"within ±{most}, got {value}; pass a floating dtype"
                )
        encoded.append(0 if type is None else encode(value, type))
    return tuple(encoded)


def warn_of_fallback(name: str, device: torch.device, why: str) -> None:
    if (device.type, why) not in _warned:
        warn(
            f"{name} of a {device.type} tensor runs on the CPU, with the same bits: {why}",
            registry.FallbackWarning,
        )
        _warned.add((device.type, why))


def select(name: str | None, device: torch.device, program: Program) -> tuple[Backend, bool]:
    """The backend for a program, and whether it needs the tensors brought to the CPU."""
    backend, why = registry.choose(name, device, program)
    if why is not None:
        warn_of_fallback(program.name, device, why)
    return backend, why is not None and device.type != "cpu"


@memoized
def backend_for(name: str | None, device: torch.device, program: Program) -> Backend:
    """The backend for a program on its own device. With none, the whole call moves to the CPU."""
    backend, why = registry.choose(name, device, program)
    if why is not None:
        raise registry.Unsupported(why)
    return backend


def _for_any_params(
    backend: Backend, prepare: Callable[..., Kernel], work: Any, *options: Any, arguments: int = 2
) -> Kernel:
    """A function that takes parameters after so many arguments, even if the backend's do not."""
    kernel = prepare(work, *options)
    if backend.takes_params or not work.params:
        return kernel

    def preparing_again(*given: Any) -> None:
        params = given[arguments:]
        if params and not (kept := entry(kernel, params)):
            kept.append(prepare(work.with_params(params), *options))
        (kept[0] if params else kernel)(*given[:arguments])

    return preparing_again


def _nothing(*arguments: Any) -> None:
    """The kernel of a launch that has no results."""


def _has_no_results(launch: Launch) -> bool:
    shape = launch.shape
    return 0 in shape and any(n == 0 for dim, n in enumerate(shape) if dim not in launch.dims)


def prepare_launch(launch: Launch, name: str | None = None) -> Kernel:
    """The kernel for any launch, even one with no elements."""
    backend = backend_for(name, launch.device, launch.program)
    if _has_no_results(launch):
        return _nothing
    if not launch.length:
        return _finish_identity(launch, name)
    return _for_any_params(backend, backend.prepare, launch)


#: For callers that keep no kernel themselves.
prepare = memoized(prepare_launch)


def _one_backend(chain: Chain, name: str | None) -> Backend | None:
    """The backend that gets the whole chain, if it has elements and its links agree on one."""
    first, *others = {backend_for(name, chain.device, x.launch.program) for x in chain.links}
    return None if others or 0 in chain.shape else first


def prepare_chain(chain: Chain, name: str | None = None) -> Kernel:
    """The kernel for any chain. Its tensors give only addresses."""
    if backend := _one_backend(chain, name):
        method = backend.prepare_slices if chain.slices else backend.prepare_chain
        return _for_any_params(backend, method, chain)
    return (gathering if chain.slices else link_by_link)(chain, lambda x: prepare(x, name))


def recipe_for(work: Launch | Chain | Groups, name: str | None) -> Recipe:
    """How to get the kernel of work on a whole range, with as much done as its backend allows."""
    if isinstance(work, Groups):
        return prepare_groups, work, name
    chain = work if isinstance(work, Chain) else Chain.of(work)
    backend = _one_backend(chain, name)
    recipe = backend.recipe(chain) if backend and backend.takes_params else None
    return recipe or (prepare_chain if work is chain else prepare_launch, work, name)


@memoized
def prepare_scan(launch: Launch, reverse: bool = False, name: str | None = None) -> Scan:
    backend = backend_for(name, launch.device, launch.program)
    if 0 in launch.shape:
        return _nothing
    return _for_any_params(backend, backend.prepare_scan, launch, reverse, arguments=4)


@memoized
def prepare_groups(groups: Groups, name: str | None = None) -> Kernel:
    launch = groups.launch
    backend = backend_for(name, launch.device, selecting(launch.program))
    if not groups.size or _has_no_results(launch) or (groups.update and not launch.length):
        return _nothing
    if launch.length:
        return _for_any_params(backend, backend.prepare_groups, groups)
    if groups.key_dtype == torch.bool:
        return packed(groups, lambda launch: prepare(launch, name))
    shape = tuple([groups.size if d in launch.dims else n for d, n in enumerate(launch.shape)])
    finish = _finish_identity(
        replace(launch, program=selecting(launch.program), shape=shape, dims=()), name
    )
    return lambda xs, ys, *params: finish(xs, views(ys, shape, launch.output_strides), *params)


def on_operands(kernel: Kernel, inputs: Tensors, results: Tensors) -> Kernel:
    """A kernel of real operands as one of tensors like these, which may be complex or negated."""
    for x in (*inputs, *results):
        if x.is_complex() or x.is_neg():
            return lambda xs, ys, *params: kernel(operands(xs), operands(ys), *params)
    return kernel


def on_numbers(kernel: Kernel, program: Program) -> Kernel:
    """A kernel of a program's encoded parameters as one of Python's numbers."""
    if not program.params:
        return kernel
    return lambda xs, ys, *numbers: kernel(xs, ys, *numbers and encode_params(program, numbers))


def _finish_identity(launch: Launch, name: str | None) -> Kernel:
    program = launch.program.empty
    shape = tuple(1 if dim in launch.dims else size for dim, size in enumerate(launch.shape))
    strides = ((0,) * len(shape),) * len(program.inputs)
    finish = prepare(
        replace(launch, program=program, shape=shape, input_strides=strides, start=0, stop=1), name
    )

    def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
        unread = [torch.empty((), dtype=dtype, device=launch.device) for dtype in program.inputs]
        finish([x.expand(shape) for x in unread], outputs, *params)

    return kernel


def launch_of(
    call: Call,
    program: Program,
    device: torch.device,
    shape: tuple[int, ...],
    inputs: tuple[tuple[int, ...], ...],
    outputs: tuple[tuple[int, ...], ...] | None = None,
) -> Launch:
    """The launch of a call on real operands of these strides. By default outputs are contiguous."""
    count = math.prod([shape[dim] for dim in call.dims])
    outputs = outputs or (contiguous_strides(shape, call.dims),) * len(program.outputs)
    params = encode_params(program, call.params)
    return Launch(
        program, device, shape, call.dims, inputs, outputs, 0, count, count, params=params
    )

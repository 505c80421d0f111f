"""Running a checked call on plain tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import torch

from reduce_runtime import _masks, _out, _registry
from reduce_runtime._backend import Backend, Kernel, Tensors
from reduce_runtime._call import Call
from reduce_runtime._ir import encode
from reduce_runtime._launch import Launch, spread
from reduce_runtime._planner import contiguous_strides
from reduce_runtime._program import Program, extremes
from reduce_runtime._specialize import Source, Specialized, specialize
from reduce_runtime._warn import warn

#: Each input's dtype, and whether it is lazily conjugated and negated.
_Flags: TypeAlias = tuple[tuple[torch.dtype, bool, bool], ...]

_warned: set[tuple[str, str]] = set()


def specialized(call: Call, inputs: Tensors) -> Specialized:
    return _specialized(call, _flags(inputs))


def _flags(inputs: Tensors) -> _Flags:
    return tuple([(x.dtype, x.is_conj(), x.is_neg()) for x in inputs])


@functools.lru_cache(maxsize=1024)
def _specialized(call: Call, flags: _Flags) -> Specialized:
    sources = tuple(Source(*source, call.dtype) for source in flags)
    if call.masked:
        reduction = _masks.masked(call.reduction, call.dtype or sources[0].dtype)
        return specialize(reduction, (*sources[:-1], Source(torch.bool)))
    return specialize(call.reduction, sources)


def operands(tensors: Tensors) -> list[torch.Tensor]:
    """Real views of the tensors' memory as it is. The program applies the lazy flags."""
    views: list[torch.Tensor] = []
    for tensor in tensors:
        if tensor.is_conj():
            tensor = tensor.detach().conj()
        if tensor.is_neg():
            tensor = torch._neg_view(tensor.detach())
        views += torch.view_as_real(tensor).unbind(-1) if tensor.is_complex() else [tensor]
    return views


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a view reaches over."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def has_memory(tensor: torch.Tensor) -> bool:
    """False for a tensor whose storage was freed or shrunk under it, as sharded training does."""
    if not tensor.is_cpu and tensor.device.type in ("lazy", "xla"):  # they have no addresses
        return True
    reach = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    needed = (tensor.storage_offset() + reach) * tensor.element_size()
    return not reach or (tensor.data_ptr() != 0 and tensor.untyped_storage().nbytes() >= needed)


def encode_params(program: Program, params: Sequence[float]) -> tuple[int, ...]:
    for value, type in zip(params, program.params, strict=True):
        if not type.is_float:
            limit = min(extremes(type)[1], 2**53 - 1)  # it came here as a float
            if not (abs(value) <= limit and value == int(value)):
                raise ValueError(
                    f"{program.name}(): computes in {type.dtype}, so a parameter must be a whole "
                    f"number within ±{limit}, got {value}; pass a floating dtype"
                )
    return tuple(map(encode, params, program.params))


def select(name: str | None, device: torch.device, program: Program) -> tuple[Backend, bool]:
    """The backend for a program, and whether it needs the tensors brought to the CPU."""
    backend, why = _registry.choose(name, device, program)
    if why is not None and (device.type, why) not in _warned:
        warn(
            f"{program.name} of a {device.type} tensor runs on the CPU, with the same bits: {why}",
            _registry.FallbackWarning,
        )
        _warned.add((device.type, why))
    return backend, why is not None and device.type != "cpu"


@functools.lru_cache(maxsize=1024)
def prepare(launch: Launch, name: str | None = None) -> Kernel:
    """The kernel for any launch, even one with no elements or on a device with no backend."""
    backend, through_cpu = select(name, launch.device, launch.program)
    if any(size == 0 for dim, size in enumerate(launch.shape) if dim not in launch.dims):
        return lambda inputs, outputs: None
    if launch.length == 0:
        return _finish_identity(launch, name)
    return _through_cpu(launch) if through_cpu else backend.prepare(launch)


def _finish_identity(launch: Launch, name: str | None) -> Kernel:
    program = launch.program.empty
    shape = tuple(1 if dim in launch.dims else size for dim, size in enumerate(launch.shape))
    strides = ((0,) * len(shape),) * len(program.inputs)
    finish = prepare(
        replace(launch, program=program, shape=shape, input_strides=strides, start=0, stop=1), name
    )

    def kernel(inputs: Tensors, outputs: Tensors) -> None:
        unread = [torch.empty((), dtype=dtype, device=launch.device) for dtype in program.inputs]
        finish([x.expand(shape) for x in unread], outputs)

    return kernel


def _through_cpu(launch: Launch) -> Kernel:
    def kernel(inputs: Tensors, outputs: Tensors) -> None:
        sources = [input.cpu() for input in inputs]
        results = [torch.empty(o.shape, dtype=o.dtype, device="cpu") for o in outputs]
        rank = len(launch.shape)
        on_host = replace(
            launch,
            device=torch.device("cpu"),
            input_strides=tuple(source.stride() for source in sources),
            output_strides=tuple(spread(r.stride(), rank, launch.dims) for r in results),
        )
        prepare(on_host, "cpu")(sources, results)
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)

    return kernel


def fresh_launch(
    call: Call,
    program: Program,
    device: torch.device,
    shape: tuple[int, ...],
    strides: tuple[tuple[int, ...], ...],
) -> Launch:
    """The launch of a call into new, contiguous, real results."""
    count = math.prod(shape[dim] for dim in call.dims)
    outputs = (contiguous_strides(shape, call.dims),) * len(program.outputs)
    params = encode_params(program, call.params)
    return Launch(
        program, device, shape, call.dims, strides, outputs, 0, count, count, params=params
    )


def execute(call: Call, inputs: Tensors, out: Tensors | None = None) -> tuple[torch.Tensor, ...]:
    """Run a call on plain tensors of one device that broadcast. An error leaves `out` as it was."""
    name = call.reduction.name
    inputs = [torch.zeros_like(x) if x._is_zerotensor() else x for x in inputs]
    for argument, tensors in (("the input", inputs), ("out", out or ())):
        if not all(map(has_memory, tensors)):
            raise RuntimeError(
                f"{name}(): {argument}'s storage is smaller than its shape; was it freed?"
            )
    if len(inputs) > 1 and len({x.shape for x in inputs}) > 1:
        inputs = torch.broadcast_tensors(*inputs)
    typed, device = specialized(call, inputs), inputs[0].device
    shape = call.result_shape(inputs[0].shape)
    if out is not None:
        _out.check(name, out, typed.results, device)
    if out is not None and _out.writable(out, shape, inputs):
        results, direct = tuple(out), True
    else:
        results = tuple([torch.empty(size=shape, dtype=d, device=device) for d in typed.results])
        direct = False
    if call.masked and not typed.program.order_free:
        for packed, part in _masks.packed_slabs(inputs[0], inputs[1], results[0], call.dims):
            # Packing may resolve the lazy flags.
            _run(call, specialized(call, packed).program, packed, [part])
    else:
        _run(call, typed.program, inputs, results)
    if direct:
        for result in results:
            torch.autograd.graph.increment_version(result)
    return results if direct or out is None else _out.fill(name, out, results)


def _run(call: Call, program: Program, inputs: Tensors, results: Tensors) -> None:
    sources, targets = operands(inputs), operands(results)
    strides = tuple([x.stride() for x in sources]), tuple([x.stride() for x in targets])
    launch = _strided_launch(call, program, sources[0].device, sources[0].shape, *strides)
    prepare(launch, call.backend)(sources, targets)


@functools.lru_cache(maxsize=1024)
def _strided_launch(
    call: Call,
    program: Program,
    device: torch.device,
    shape: torch.Size,
    input_strides: tuple[tuple[int, ...], ...],
    result_strides: tuple[tuple[int, ...], ...],
) -> Launch:
    launch = fresh_launch(call, program, device, tuple(shape), input_strides)
    outputs = tuple(spread(strides, len(shape), call.dims) for strides in result_strides)
    return replace(launch, output_strides=outputs)

"""Random operators on DTensors. They never reach DTensor, which would move a device's generator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._override.audit import ledger, watch
from reduce_runtime._override.dispatch.dtensors import is_dtensor
from reduce_runtime._override.operators import IMPLICIT, Kernel, Operator, names, tensors_in
from reduce_runtime._override.random import rows, shards

#: With one tensor, these draw once for each element, and judge none of its values.
_BY_SHARD = names("""
    uniform normal_ normal_functional exponential geometric log_normal cauchy bernoulli_ dropout
    native_dropout _fused_dropout
""")


def begin(undo: contextlib.ExitStack) -> None:
    if torch.distributed.is_available():
        watch.wrap(undo, *_private.place_of("new_dtensor"), _new)


def _new(new: Callable[..., Any], factory: Any, *args: Any, **kwargs: Any) -> Tensor:
    fill = {torch.rand: Tensor.uniform_, torch.randn: Tensor.normal_}.get(factory)
    x = new(torch.empty if fill else factory, *args, **kwargs)
    with torch.no_grad():
        return fill(x) if fill else x


def server(operator: Operator, torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in(args, kwargs)
        if ledger.thread.serving or not any(map(is_dtensor, tensors)):
            return torch_kernel(keyset, *args, **kwargs)
        given = operator.by_name(args, kwargs)
        if given.get("train") is False and operator.has_kernel(IMPLICIT):  # in inference mode
            return operator.run_generic(*args, **kwargs)
        written = [given[x.name] for x in operator.arguments if x.is_write]
        if any(map(_is_partial, written)):
            ledger.count_passed_on(operator.label, "it writes to a Partial DTensor")
            return ledger.with_serving(True, torch_kernel, keyset, *args, **kwargs)
        with torch.no_grad():
            args = _each(_summed, args)
            if operator.name.endswith("_like") and not written:
                return operator.run_generic(*args, **kwargs)
            by_shard = {operator.name, operator.family} & _BY_SHARD and len(tensors) == 1
            if by_shard and tensors[0].numel() and not rows.are_seeded():
                return _on_shard(operator, *args, **kwargs)
            return _on_wholes(operator, written, args, kwargs)

    return kernel


def agreeing(torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    """`trunc_normal_` draws while `any()` holds, and the ranks must stop together."""
    return lambda *args: _summed(torch_kernel(*args))


def _is_partial(x: Any) -> bool:
    return is_dtensor(x) and any(cut.is_partial() for cut in x.placements)


def _placed_as(x: Any, local: Tensor) -> Any:
    """It also serves for `x.detach()`, which fails in inference mode."""
    return x.from_local(
        local.detach(), x.device_mesh, x.placements, shape=x.shape, stride=x.stride()
    )


def _summed(x: Any) -> Any:
    if not _is_partial(x):
        return x
    from reduce_runtime.distributed._dtensor import without_partials

    return without_partials(_placed_as(x, x.to_local()))


def _each(function: Callable[[Any], Any], values: Any) -> Any:
    return _private.tree_map_only(Tensor, function, values)


def _on_shard(operator: Operator, x: Any, *args: Any, **kwargs: Any) -> Any:
    def spread(y: Tensor) -> Tensor:
        return _placed_as(x, y if local.numel() else y.new_empty(local.shape))

    part, local = shards.Part(x.device_mesh, x.placements, x.shape), x.to_local()
    token = shards.current.set(part)
    try:  # An empty shard draws one element, so that its rank does all that the others do.
        results = operator.call(local if local.numel() else local.new_zeros(1), *args, **kwargs)
    finally:
        shards.current.reset(token)
    if part.inside and local.shape != tuple(map(len, part.places)):
        ledger.count_passed_on(operator.label, "a shard is not of the size that DTensor would cut")
    return x if operator.in_place else _each(spread, results)


def _on_wholes(operator: Operator, written: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Every rank draws everything, and gets its part of what the first has drawn."""

    def spread(y: Tensor, like: Any) -> Any:
        mesh, cuts = like.device_mesh, like.placements
        cuts = cuts if y.ndim == like.ndim else [torch.distributed.tensor.Replicate()] * mesh.ndim
        local = shards.Part(mesh, cuts, y.shape).of(y := y.contiguous())
        return like.from_local(local, mesh, cuts, shape=y.shape, stride=y.stride())

    sharded: list[Any] = list(filter(is_dtensor, tensors_in(args, kwargs)))
    wholes = {}
    for x in sharded:  # A rank outside the mesh has no values, but keeps its generator in step.
        inside = x.device_mesh.get_coordinate() is not None
        whole = (
            _placed_as(x, x.to_local()).full_tensor() if inside else x.to_local().new_ones(x.shape)
        )
        wholes[id(x)] = whole.clone()
    args, kwargs = _each(lambda x: wholes.get(id(x), x), (args, kwargs))
    results = operator.call(*args, **kwargs)
    for x in filter(is_dtensor, written):
        if (whole := wholes[id(x)]).shape != x.shape:
            raise RuntimeError(f"{operator.label}(): a DTensor cannot be resized to {whole.shape}")
        x.to_local().copy_(spread(whole, x).to_local())
    if operator.writes:
        return written[0] if len(operator.outs) < 2 else tuple(written[-2:])
    return _each(lambda y: spread(y, sharded[0]), results)

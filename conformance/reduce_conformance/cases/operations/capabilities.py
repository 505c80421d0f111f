"""What a backend may declare: `takes_params` and `computes_offsets`.

One that does not is given the same work as the core would give it, and must have the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance.cases.operations.operation import Dims, Operation, composed
from reduce_conformance.cases.operations.primitives import kept_shape, serving
from reduce_conformance.cases.values import generate
from reduce_conformance.reference import offsets
from reduce_runtime.plugin import Backend, Chain, Groups, Launch, Link, Temporary, program_for
from reduce_runtime.scalar._ir import encode

#: Each of its functions has a parameter, and each parameter has the input's dtype.
_WEIGHTED = rr.Reduction(
    name="weighted",
    identity=0,
    lift=lambda x, scale: x * scale,
    combine=lambda a, b, weight: a * weight + b,
    finish=lambda state, shift: state + shift,
    params=("scale", "weight", "shift"),
    dtype=lambda dtype: dtype,
)
_BLEND = replace(_WEIGHTED, name="blend", lift=lambda x, y, scale, weight: x * scale + y * weight)
_MIX = rr.Reduction(
    name="mix", identity=0, lift=lambda x, i, j: x + i * 8191 + j * 31, combine=lambda a, b: a
)
_GROUPS = 7


@functools.lru_cache(maxsize=8)
def _prepared(backend: Backend, method: str, *arguments: Any) -> Any:
    """Kept, so that threads that call at once share a kernel."""
    return getattr(backend, method)(*arguments)


def _with_params(kind: str, library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """One kernel's results with other parameters, with its own again, and with a third set."""
    (dim,), program = dims, program_for(_WEIGHTED, x.dtype)
    blend = program_for(_BLEND, x.dtype, x.dtype)
    backend = serving(x.device, program, blend)
    sizes = {"scan": x.shape[dim], "chain": x.shape[dim], "groups": _GROUPS}
    shape = (*x.shape[:dim], sizes.get(kind, 1), *x.shape[dim + 1 :])
    keys = (torch.arange(x.shape[dim]) ** 2 % _GROUPS).to(x.device)  # some groups are empty
    key_strides = tuple(int(d == dim) for d in range(x.dim()))

    def run(y: Tensor, params: tuple[int, ...], *replacing: int) -> None:
        launch = Launch.over(program, [x], [y], dims, params=params[:3])
        stepping = replace(launch, output_strides=(y.stride(),))
        if kind == "launch":
            _prepared(backend, "prepare", launch)([x], [y], *replacing)
        elif kind == "scan":
            _prepared(backend, "prepare_scan", stepping, False)([x], [y], [], 0, *replacing)
        elif kind == "groups":
            groups = Groups(stepping, key_strides, keys.dtype, _GROUPS)
            _prepared(backend, "prepare_groups", groups)([x, keys], [y], *replacing)
        elif kind == "mask":
            mask = Groups(launch, key_strides)
            _prepared(backend, "prepare_groups", mask)([x, keys < 2], [y], *replacing)
        else:
            row = x.new_empty(*shape[:dim], 1, *shape[dim + 1 :])
            first = Launch.over(program, [x], [row], dims, params=params[:3])
            second = Launch.over(blend, [x, row.expand(shape)], [y], (), params=params[3:])
            links = Link(first, (0,), (2,)), Link(second, (0, 2), (1,))
            chain = Chain(shape, dims, links, 1, 1, (Temporary(x.dtype, row.numel()),))
            _prepared(backend, "prepare_chain", chain)([x], [y], *replacing)

    numbers = generate("moderate", x.dtype, 3, 6 if kind == "chain" else 3, 3).tolist()
    prepared_with, *others = (tuple(encode(n, program.params[0]) for n in row) for row in numbers)
    results = [x.new_empty(shape) for _ in range(3)]
    for y, params in zip(results, (others[0], prepared_with, others[1]), strict=True):
        if backend.takes_params and params is not prepared_with:
            run(y, prepared_with, *params)
        else:
            run(y, params)
    return results


def _with_offsets(chained: bool, library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """A map of the logical index, and of offsets that skip a dim and pass 32 bits.

    In a chain, a second link reduces its result.
    """
    program, weighted = program_for(_MIX, *[x.dtype] * 3), program_for(_WEIGHTED, x.dtype)
    backend = serving(x.device, program, weighted)
    y, total = x.new_empty(x.shape), x.new_empty(kept_shape(x, dims))
    strides = y.stride(), (2**32 + 3, *[0] * (x.dim() - 2), 5)[-x.dim() :]
    inputs = [x, *(offsets(x.shape, each).to(x.device) for each in strides)]
    launch = Launch.over(program, inputs, [y], ())
    if backend.computes_offsets:
        program = replace(program, offset_inputs=(1, 2))
        launch = replace(launch, program=program, input_strides=(x.stride(), *strides))
        inputs[1:] = [x.new_full((1,), -1)] * 2
    if not chained:
        backend.prepare(launch)(inputs, [y])
        return [y]
    second = Launch.over(weighted, [y], [total], dims, params=(3, 5, 7))
    links = Link(launch, (0, 1, 2), (3,)), Link(second, (3,), (4,))
    backend.prepare_chain(Chain(tuple(x.shape), dims, links, 3, 2))(inputs, [y, total])
    return [y, total]


def operations() -> Iterator[Operation]:
    samples = "3xr37 r67x19 2xr33x21 2xr20001"
    direct = functools.partial(composed, samples=samples, gradients=(), outputs="any", native=False)
    dtypes = torch.float32, torch.float64, torch.int32, torch.int64
    for kind in ("launch", "chain", "scan", "groups", "mask"):
        yield direct(f"params.{kind}", functools.partial(_with_params, kind), dtypes=dtypes)
    for name, chained in (("map", False), ("chain", True)):
        function = functools.partial(_with_offsets, chained)
        yield direct(f"offsets.{name}", function, dtypes=(torch.int64,))

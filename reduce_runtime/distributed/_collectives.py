"""all_reduce and reduce_scatter, in the canonical tree over the ranks."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from reduce_runtime._accumulator.chunks import check_data
from reduce_runtime._cache import memoized
from reduce_runtime._ops.core.arrays import call_on_arrays, has_arrays
from reduce_runtime._ops.reductions import custom, extremes, sums
from reduce_runtime._reduction import Reduction, same
from reduce_runtime._runtime import out as _out
from reduce_runtime._runtime.planner import ceil_div
from reduce_runtime._runtime.registry import chosen
from reduce_runtime.distributed._peers import Peers
from reduce_runtime.distributed._work import Work

#: On gloo a tensor goes through buffers of this size, so that what arrives is still in the cache
#: when it is reduced, and no call pays for fresh pages in proportion to its message.
BUFFER_BYTES = 8 << 20
#: In a large world the buffers grow instead, so that messages are not smaller than this.
PART_BYTES = 256 << 10

#: `reduce(rows, into)` reduces one row from each rank.
ReduceRows: TypeAlias = Callable[[Tensor, Tensor], None]


def _bitwise(name: str, identity: int, join: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    reduction = Reduction(
        name=name,
        identity=identity,
        combine=lambda a, b: join(a, b),
        result_dtype=same,
        order_free=True,
    )
    return functools.partial(custom.reduce, reduction)


_OPS: dict[str, Callable[..., Any]] = {
    "SUM": sums.sum,
    "AVG": sums.mean,
    "PRODUCT": sums.prod,
    "MIN": extremes.amin,
    "MAX": extremes.amax,
    "BAND": _bitwise("BAND", -1, operator.and_),
    "BOR": _bitwise("BOR", 0, operator.or_),
    "BXOR": _bitwise("BXOR", 0, operator.xor),
}


def all_reduce(
    tensor: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """`torch.distributed.all_reduce`, with the bits of reducing the ranks' tensors stacked.

    An element's bits depend on the world size, but not on the tensor that it travels in.
    """
    return _start("all_reduce", None, op, group, async_op, out=tensor)


def reduce_scatter(
    output: Tensor,
    input: Tensor | Sequence[Tensor],
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Give each rank its part of what `all_reduce` would make of `input`, which is not changed.

    `input` is a list with a part for each rank, or equal parts joined or stacked along dim 0.
    """
    parts = input if isinstance(input, (list, tuple)) else [input]
    return _start("reduce_scatter", parts, op, group, async_op, out=output)


def _start(name: str, parts: Any, op: Any, group: Any, async_op: bool, out: Any) -> Work | None:
    if dist.get_rank(group) < 0:
        warnings.warn(f"{name}(): this rank is not a member of the group", stacklevel=3)
        return None
    if has_arrays(out):
        return call_on_arrays(_start, name, parts, op, group, async_op, out=out)
    return Collective(name, out, parts, op, group).start(async_op)


class Collective:
    """A checked call: an all-reduce of `output` in place, or a reduce-scatter of `inputs`."""

    def __init__(
        self,
        name: str,
        output: Tensor,
        inputs: Sequence[Tensor] | None,
        op: Any,
        group: dist.ProcessGroup | None,
    ) -> None:
        self._name, self._written = name, [output]
        with torch.no_grad():
            self._output, *self._inputs = (check_data(name, x) for x in (output, *(inputs or ())))
        dtype, device = output.dtype, output.device
        with torch.inference_mode():
            _out.check(name, [self._output], [dtype], device)
        if not isinstance(op, (dist.ReduceOp, dist.ReduceOp.RedOpType)):
            raise TypeError(f"{name}(): op must be a torch.distributed.ReduceOp, got {op!r}")
        self._function = _function(name, op_name(op), dtype)
        self._peers = Peers(group, device)
        self._wire, self._backend = self._peers.wire(device), chosen.get()
        self._sizes = None if inputs is None else self._part_sizes()
        # A single number may be 0-d on one rank and 1-d on another.
        shapes = [tuple(n for n in x.shape if n != 1) for x in self._inputs or [output]]
        self._text = f"{op_name(op)} of {dtype} {', '.join(map(str, shapes))}"

    def _part_sizes(self) -> list[int]:
        output, inputs, peers = self._output, self._inputs, self._peers
        for input in inputs:
            if (input.dtype, input.device) != (output.dtype, output.device):
                raise RuntimeError(
                    f"{self._name}(): the input is {input.dtype} on {input.device}, but the output "
                    f"is {output.dtype} on {output.device}"
                )
        sizes = [input.numel() for input in inputs]
        if sizes == [peers.size * output.numel()]:
            return [output.numel()] * peers.size
        if len(sizes) == peers.size and sizes[peers.rank] == output.numel():
            return sizes
        raise RuntimeError(
            f"{self._name}(): the input must hold a part for each of {peers.size} ranks, this "
            f"rank's with the output's {output.numel()} elements, but it has {sizes} elements"
        )

    def start(self, async_op: bool) -> Work | None:
        peers = self._peers
        if async_op and self._output.is_cpu and peers.is_gloo(self._wire):
            return Work(self._name, peers.in_background(self._run), self._written)
        # On an accelerator, running it here only enqueues it, in the same order on every rank.
        peers.drain()
        self._run()
        return Work(self._name, None, self._written) if async_op else None

    @torch.inference_mode()
    def _run(self) -> None:
        peers, output, wire = self._peers, self._output, self._wire
        flats = [_flat(x, wire) for x in self._inputs or [output]]
        result = flat = flats[0] if len(flats) == 1 else torch.cat(flats)
        rows = peers.compare_and_gather(self._name, self._text, flat)
        if self._sizes is not None:
            direct = output.device == wire and output.is_contiguous()
            direct = direct and not _out.overlaps([output], [flat], False)
            result = output.view(-1) if direct else flat.new_empty(output.numel())
        if rows is not None:
            self._reduce(rows.split(self._sizes, 1)[peers.rank] if self._sizes else rows, result)
        elif self._sizes:
            _reduce_scatter(peers, flat, self._sizes, result, self._reduce)
        else:
            result = _all_reduce(peers, flat, self._reduce)
        if result.data_ptr() != output.data_ptr():
            output.copy_(result.view(output.shape))

    def _reduce(self, rows: Tensor, into: Tensor) -> None:
        # A named backend may need the data on its own device, though the group sends from the host.
        if self._backend and rows.device != self._output.device:
            into.copy_(self._function(rows.to(self._output.device), 0, backend=self._backend))
        else:
            self._function(rows, 0, backend=self._backend, out=into)


def _all_reduce(peers: Peers, flat: Tensor, reduce: ReduceRows) -> Tensor:
    """Each rank reduces a part, and sends it back to all. The result may overwrite `flat`."""
    width = ceil_div(len(flat), peers.size)
    parts = [min(width, max(0, len(flat) - rank * width)) for rank in range(peers.size)]
    if peers.is_gloo(flat.device):
        waits = []
        for rows, pieces in _segments(peers, flat.split(parts)):
            reduce(rows, pieces[peers.rank])
            waits.append(peers.post([pieces[peers.rank]] * peers.size, pieces))
        for wait in waits:
            wait()
        return flat
    mine = flat.new_empty(width)
    _reduce_scatter(peers, flat, parts, mine[: parts[peers.rank]], reduce)
    even = flat.view(peers.size, width) if parts[-1] == width else None
    return peers.all_gather(mine, even).view(-1)[: len(flat)]


def _reduce_scatter(
    peers: Peers, flat: Tensor, parts: list[int], into: Tensor, reduce: ReduceRows
) -> None:
    if peers.is_gloo(flat.device):
        done = 0
        for rows, _ in _segments(peers, flat.split(parts)):
            reduce(rows, into[done : done + rows.shape[1]])
            done += rows.shape[1]
    else:
        rows = peers.all_to_all(flat, parts, [len(into)] * peers.size)
        reduce(rows.view(peers.size, len(into)), into)


def _segments(peers: Peers, parts: Sequence[Tensor]) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Send each rank its part, a piece at a time. Yields the rows that arrive, and the pieces sent.

    The next segment travels while the caller reduces this one.
    """
    longest, mine = max(map(len, parts)), parts[peers.rank]
    width = min(max(BUFFER_BYTES // peers.size, PART_BYTES) // mine.itemsize, longest)
    buffers = mine.new_empty((1 + (width < longest), peers.size, width))

    def post(at: int) -> tuple[Callable[[], None], Tensor, list[Tensor]]:
        pieces = [part[at : at + width] for part in parts]
        rows = buffers[at // width % 2, :, : len(pieces[peers.rank])]
        return peers.post(pieces, rows.unbind()), rows, pieces

    following = post(0)
    for at in range(width, longest + width, width):
        wait, rows, pieces = following
        if at < longest:
            following = post(at)
        rows[peers.rank] = pieces[peers.rank]
        wait()
        yield rows, pieces


def _flat(tensor: Tensor, wire: torch.device) -> Tensor:
    return tensor.resolve_conj().resolve_neg().to(wire).contiguous().view(-1)


def op_name(op: Any) -> str:
    return str(getattr(getattr(op, "op", op), "name", None))


@memoized
def _function(name: str, op: str, dtype: torch.dtype) -> Callable[..., Any]:
    """What reduces the ranks' rows to their own dtype, or the error that it would raise."""
    if op not in _OPS:
        raise ValueError(f"{name}(): op {op} is not supported; use {', '.join(_OPS)}")
    function, floating = _OPS[op], dtype.is_floating_point or dtype.is_complex
    if floating and op in ("BAND", "BOR", "BXOR"):
        raise RuntimeError(f"{name}(): op {op} needs a bool or integer tensor, got {dtype}")
    if op in ("SUM", "PRODUCT") and not floating:
        function = functools.partial(function, dtype=dtype)
    function(torch.empty((1, 0), dtype=dtype, device="cpu"), 0, backend="reference")
    return function

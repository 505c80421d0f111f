"""How calls behave on a device: streams, graphs, threads, and what is built on the kernels.

Each check takes the device, runs under `use_backend`, and returns what it showed or raises.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance import bits
from reduce_conformance.cases import values
from reduce_conformance.cases.operations.operation import Unsupported, overriding
from reduce_conformance.run.guarded_call import Fault
from reduce_runtime import _private

# Large enough on a GPU that two of the three reductions take scratch and a second launch.
_SHAPES = {"cuda": (1500, 1024), "cpu": (9, 12)}
_ROUNDS = {"cuda": 50, "cpu": 2}
_HEADS = (4, 2, 3, 131, 16)
_BUSY_CYCLES = 10**9  # about half a second


def _input(device: torch.device, number: int = 0) -> Tensor:
    return values.generate("wide", torch.float32, *_SHAPES[device.type], number)


def _reduce(x: Tensor) -> list[Tensor]:
    return [rr.sum(x), rr.sum(x, 0), rr.argmax(x, 1)]


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Fault("bits", otherwise)


def _expect(actual: Sequence[Tensor], compute: Callable[[], Sequence[Tensor]]) -> None:
    """`compute` works on CPU tensors, through the reference."""
    with rr.use_backend("reference"):
        expected = [result.detach() for result in compute()]
    why = bits.difference(expected, [result.detach().cpu() for result in actual])
    _require(why is None, str(why))


def current_stream(device: torch.device) -> str:
    source, stream = _input(device), torch.cuda.Stream(device)
    ready, x = source.to(device), torch.zeros_like(source, device=device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        _reduce(x)  # compiling and the first allocations may wait for the device
        stream.synchronize()
        _private.cuda_sleep(_BUSY_CYCLES)
        x.copy_(ready)  # a kernel on any other stream reads the zeros
        results = _reduce(x)
        waited = stream.query()
    stream.synchronize()
    _expect(results, lambda: _reduce(source))
    _require(not waited, "a call waited for its stream")
    return "calls queue behind a busy stream, and return without waiting for it"


def concurrent_streams(device: torch.device) -> str:
    sources = [_input(device, number) for number in range(2)]
    inputs = [source.to(device) for source in sources]
    streams = [torch.cuda.Stream(device) for _ in sources]
    results: list[list[Tensor]] = [[] for _ in sources]
    _reduce(inputs[0])
    torch.cuda.synchronize(device)
    for stream in streams:
        with torch.cuda.stream(stream):
            _private.cuda_sleep(_BUSY_CYCLES)  # so that both queues fill, then run side by side
    rounds = _ROUNDS[device.type]
    for _ in range(rounds):
        for x, stream, queued in zip(inputs, streams, results, strict=True):
            with torch.cuda.stream(stream):
                queued += _reduce(x)
    torch.cuda.synchronize(device)
    _expect([*results[0], *results[1]], lambda: [r for s in sources for r in _reduce(s) * rounds])
    return f"two streams took {rounds} turns each without sharing scratch"


def graph(device: torch.device) -> str:
    x, captured = _input(device).to(device), torch.cuda.CUDAGraph()
    _reduce(x)
    with torch.cuda.graph(captured):
        results = _reduce(x)
    for number in (1, 2):
        x.copy_(_input(device, number))
        captured.replay()
        _expect(results, lambda: _reduce(_input(device, number)))  # noqa: B023 - called at once
    return "a captured graph replays on new data"


def other_device(device: torch.device) -> str:
    if torch.cuda.device_count() < 2:
        raise Unsupported("there is only one GPU")
    source = _input(device)
    x = source.to(device)
    with torch.cuda.device(0 if x.device.index else 1):
        before = torch.cuda.current_device()
        results = _reduce(x)
        _require(torch.cuda.current_device() == before, "a call changed the current device")
    _expect(results, lambda: _reduce(source))
    return "calls follow the tensor's device, not the current one"


def default_choice(device: torch.device) -> str:
    x = _input(device).to(device)
    chosen = contextvars.Context().run(rr.plan, x, 0).backend  # outside `use_backend`
    _require(chosen == rr.plan(x, 0).backend, f"a call that names no backend runs on {chosen}")
    return f"a call that names no backend runs on {chosen}"


def new_thread(device: torch.device) -> str:
    source = _input(device)
    x = source.to(device)
    _reduce(x)  # the allocator now has blocks, so nothing but the launch sets up the new thread
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(contextvars.copy_context().run, _reduce, x).result()
    _expect(results, lambda: _reduce(source))
    return "a thread that has not used the device can call"


def gradients(device: torch.device) -> str:
    def differentiate(x: Tensor) -> list[Tensor]:
        x = x.detach().requires_grad_()
        losses = [rr.sum(rr.sum(x, 0)), rr.sum(rr.amax(x, 1)), rr.mean(rr.var(x, 1))]
        return [*losses, *(torch.autograd.grad(loss, x)[0] for loss in losses)]

    source = _input(device)
    _expect(differentiate(source.to(device)), lambda: differentiate(source))
    return "sum, amax and var give the reference's gradients"


def override(device: torch.device) -> str:
    source = _input(device)
    x = source.to(device)
    with overriding("reductions") as handle:
        results = [x.sum(), torch.mean(x, 0), x.argmax(1)]
    _require(sum(handle.served.values()) >= len(results), f"it served only {handle.served}")
    _expect(results, lambda: [rr.sum(source), rr.mean(source, 0), rr.argmax(source, 1)])
    return "torch's own sum, mean and argmax give the reference's bits"


def accumulator(device: torch.device) -> str:
    source, results = _input(device), []
    x, cut = source.to(device), len(source) // 3
    for name in ("sum", "argmax"):
        first, second = rr.Accumulator(name, dims=0), rr.Accumulator(name, dims=0, start=cut)
        first.update(x[:1])
        first.update(x[1:cut])
        second.update(x[cut:])
        first.merge(second)
        results.append(first.result())
    _expect(results, lambda: [rr.sum(source, 0), rr.argmax(source, 0)])
    return "uneven chunks and a merge give the bits of the whole"


def own_arithmetic(device: torch.device) -> str:
    with overriding("elementwise"):
        from reduce_runtime._override.dispatch.device_arithmetic import failures

        failed = failures(device)
    _require(not failed, f"the override serves these, since they fail: {', '.join(failed)}")
    return "torch's own arithmetic and conversions pass the override's tests"


def out_of_memory(device: torch.device) -> str:
    side = math.isqrt(torch.cuda.get_device_properties(device).total_memory)
    source = _input(device)[:8, :8]
    x = source.to(device)
    tall = x[:1].expand(side, -1)  # each result is four times the size of the memory
    with overriding("all"):
        for call in (lambda: tall @ tall.T, lambda: tall[:, :1].expand(-1, side).softmax(1)):
            with contextlib.suppress(torch.OutOfMemoryError):
                call()
                _require(False, "a result larger than the device's memory was allocated")
        _expect([x @ x.T], lambda: [source @ source.T])
    return "a served call raises torch.OutOfMemoryError, and the next one is right"


def _heads(number: int) -> Tensor:
    """Queries, keys, values and the result's gradient."""
    return values.generate("moderate", torch.float32, 1, math.prod(_HEADS), number).view(_HEADS)


def _attend(heads: Tensor) -> list[Tensor]:
    inputs, results = [x.detach().requires_grad_() for x in heads[:3]], list[Tensor]()
    for causal in (False, True):
        y = F.scaled_dot_product_attention(*inputs, is_causal=causal)  # type: ignore[misc]
        results += [y.detach(), *torch.autograd.grad(y, inputs, heads[3])]
    return results


def attention_without_waiting(device: torch.device) -> str:
    heads = _heads(0).to(device)
    with overriding("all"):
        _attend(heads)  # a first call may wait
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = _attend(heads)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        _expect(results, lambda: _attend(_heads(0)))
    return "attention and its backward pass never wait for the device"


def attention_in_a_graph(device: torch.device) -> str:
    heads, captured = _heads(0).to(device), torch.cuda.CUDAGraph()
    with overriding("all"):
        _attend(heads)
        with torch.cuda.graph(captured):
            results = _attend(heads)
        for number in (1, 2):
            heads.copy_(_heads(number))
            captured.replay()
            eager = [x.cpu() for x in _attend(heads)]
            _expect(results, eager.copy)
    return "captured attention and its backward pass replay on new data with the eager bits"


#: These have no meaning without a GPU.
ON_CUDA = (default_choice, current_stream, concurrent_streams, graph, other_device)
PROGRAMS = (out_of_memory, attention_without_waiting, attention_in_a_graph)
#: These can be rehearsed on an emulator.
ANYWHERE = (new_thread, gradients, override, accumulator)


def run(check: Callable[[torch.device], str], backend: str, device: str) -> str | Unsupported:
    """For a worker process. A call that falls back to the CPU is an error."""
    if torch.device(device).index is not None:
        torch.cuda.set_device(device)
    with warnings.catch_warnings(), rr.use_backend(backend):
        warnings.simplefilter("error", rr.FallbackWarning)
        try:
            return check(torch.device(device))
        except Unsupported as why:
            return why

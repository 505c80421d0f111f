"""Taking digests of a program's tensors, unseen by it and with few waits for a device."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import DispatchKey, Tensor

from reduce_runtime import _private
from reduce_runtime._ops.reductions import digests
from reduce_runtime._override.audit.ledger import thread
from reduce_runtime._override.dispatch.dtensors import is_dtensor
from reduce_runtime._override.operators import NUMBERS
from reduce_runtime._record.file import Call, Value
from reduce_runtime._runtime.capture import is_capturing
from reduce_runtime._runtime.memory import PLAIN_TYPES, has_memory, has_storage, runs_own_operators
from reduce_runtime._runtime.registry import chosen

_WATCHING = functools.reduce(
    lambda keys, name: keys.add(getattr(DispatchKey, name)),
    ["PythonTLSSnapshot", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"],
    _private.DispatchKeySet(DispatchKey.Python),
)


class Origin(NamedTuple):
    """The last call that wrote to some memory."""

    step: int | None
    #: Its place among that step's calls, or -1 if it is not among them.
    number: int
    text: str
    #: Some of the memory may never have been written.
    blank: bool = False


@dataclass(slots=True)
class Taken:
    """A `Value` whose digest may still be on a device."""

    name: str
    outline: str
    digest: str | None = ""
    sums: list[Any] | None = None
    origin: Origin | None = None
    label: str = ""

    def stored(self, step: int) -> Value:
        at, number, text, _ = self.origin or Origin(step, -1, "")
        if at not in (step, None):
            number, text = -1, f"{text} in step {at}"
        source = f"{self.label}, from {text}" if number < 0 and text else self.label
        return Value(self.name, self.outline, self.digest, number, source.removeprefix(", "))


class Noted(NamedTuple):
    """A `Call` whose digests may still be on a device."""

    operator: str
    module: str
    line: str
    judged: bool
    inputs: list[Taken]
    results: list[Taken]

    def stored(self, step: int) -> Call:
        inputs, results = ([x.stored(step) for x in values] for values in self[4:])
        return Call(*self[:4], inputs, results)


def named(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The value, or each item of a container that holds more than numbers."""
    if isinstance(value, Tensor) or type(value) in NUMBERS:
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named(f"{name}[{key!r}]", item)
    elif isinstance(value, (list, tuple)) and not all(type(x) in NUMBERS for x in value):
        for k, item in enumerate(value):
            yield from named(f"{name}[{k}]", item)
    else:
        yield name, value


def tensors(name: str, value: Any) -> list[tuple[str, Tensor]]:
    return [pair for pair in named(name, value) if isinstance(pair[1], Tensor)]


def storage_of(x: Tensor) -> Any:
    if type(x) not in PLAIN_TYPES and runs_own_operators(x):
        return storage_of(x.to_local()) if is_dtensor(x) else None  # type: ignore[attr-defined]
    if x.is_nested:
        return None
    try:
        return x.untyped_storage()
    except RuntimeError:  # it is sparse, or wraps another
        return None


def fills_storage(x: Tensor) -> bool:
    return (storage := storage_of(x)) is not None and storage.nbytes() == x.nbytes


def call_unwatched(function: Callable[..., Any], *args: Any) -> Any:
    """Call it where no override, mode, transform or choice of a backend applies."""
    serving, grad, token = thread.serving, torch.is_grad_enabled(), chosen.set(None)
    thread.serving = True
    _private.set_grad_enabled(False)
    try:
        with _private.DisableTorchFunction(), _private.ExcludeDispatchKeyGuard(_WATCHING):
            return function(*args)
    finally:
        thread.serving = serving
        _private.set_grad_enabled(grad)
        chosen.reset(token)


def dense_parts(x: Tensor) -> list[Tensor]:
    """The dense tensors that hold its values in this process. There are none if it has none."""
    if type(x) in PLAIN_TYPES and x.is_cpu and storage_of(x) is not None and not x.is_quantized:
        return [x] if has_memory(x) or _private.is_zero_tensor(x) else []
    if type(x) not in PLAIN_TYPES and hasattr(x, "__tensor_flatten__"):
        inner = [getattr(x, name) for name in x.__tensor_flatten__()[0]]
        inner = [x.wait()] if hasattr(x, "trigger_wait") else inner  # type: ignore[attr-defined]
        return [part for y in inner if isinstance(y, Tensor) for part in dense_parts(y)]
    if x.is_nested or x.is_quantized or x.is_mkldnn:
        return [*x.unbind()] if x.is_nested else [x.int_repr() if x.is_quantized else x.to_dense()]
    if x.is_sparse:
        return [_private.sparse_indices(x), _private.sparse_values(x)]
    if x.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [x.crow_indices(), x.col_indices(), x.values()]
    if x.layout is not torch.strided:
        return [x.ccol_indices(), x.row_indices(), x.values()]
    if not has_storage(x):
        return dense_parts(inner) if (inner := torch.func.debug_unwrap(x)) is not x else []  # type: ignore[arg-type,assignment]
    if runs_own_operators(x) or x.is_meta:
        return []
    readable = has_memory(x) or _private.is_zero_tensor(x)
    return [x] if readable and not is_capturing(x.device) else []


def take(name: str, x: Tensor, reads: bool = True) -> Taken:
    """Call it through `call_unwatched`."""
    sums = list(map(digests.sum_of, dense_parts(x))) if reads else None
    # A tensor with no values may have symbolic sizes.
    has_shape = type(x) in PLAIN_TYPES or sums
    outline = digests.outline(x.dtype, x.shape) if has_shape and not x.is_nested else "a tensor"
    return Taken(name, outline, None, sums)


def settle(values: Iterable[Taken]) -> set[torch.device]:
    """Give them their digests, with one wait for each device. Call it through `call_unwatched`."""
    waiting = [(value, value.sums) for value in values if value.sums]
    places = defaultdict(list)
    for _, sums in waiting:
        for k, x in enumerate(sums):
            if isinstance(x, Tensor):  # values may share their sums
                places[x.device].append((sums, k, x))
    for some in places.values():
        numbers = torch.stack([x for *_, x in some]).tolist()
        for (sums, k, _), number in zip(some, numbers, strict=True):
            sums[k] = number
    for value, sums in waiting:
        value.digest, value.sums = digests.digest_texts([value.outline, *sums]), None
    return set(places)

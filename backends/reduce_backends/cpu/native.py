"""Calling a compiled walk from Python, with its table and a workspace."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from reduce_backends.cpu import jit, pool
from reduce_kernels.llvm.entry import Header, entry, stores
from reduce_runtime import _private
from reduce_runtime.plugin import Launch

#: The workspace that each calling thread keeps. Allocating one takes as long as summing 100 KB.
#: Up to a 64th of this comes from the stack, which is quicker still.
KEPT_BYTES = 1 << 20

_METH_FASTCALL = 0x80


class Workspace:
    """Memory that starts at a cache line."""

    def __init__(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.address = self.memory.data_ptr()


class _Kept(Workspace, threading.local):
    pass


_kept = _Kept(KEPT_BYTES)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_definitions: list[_MethodDef] = []  # each must outlive the function made from it


def _handle_offset() -> int:
    """Where a Python tensor holds the handle that torch's C interface takes, or 0 if unknown."""
    if not (pool.symbol("aoti_torch_get_data_ptr") and _private.has("tensor_pointer")):
        return 0
    tensor, offset = _kept.memory, object.__basicsize__
    held = ctypes.c_void_p.from_address(id(tensor) + offset).value
    return offset if held == _private.tensor_pointer.__get__(tensor) else 0


@functools.cache
def _builtin(body: Callable[..., Any]) -> Callable[..., Any]:
    address = jit.address(body, jit.host(), options=_handle_offset())
    definition = _MethodDef(body.__name__.encode(), address, _METH_FASTCALL, None)
    _definitions.append(definition)
    pointer, value = ctypes.c_void_p, ctypes.py_object
    create = ctypes.PYFUNCTYPE(value, pointer, value, pointer)(
        ("PyCFunction_NewEx", ctypes.pythonapi)
    )
    return create(ctypes.addressof(definition), (torch.Tensor.data_ptr, "address"), None)


def storage_guard() -> Callable[..., bool] | None:
    """The core's check of a tensor's storage in a sixth of the time, if this torch allows it."""
    possible = _handle_offset() and pool.symbol("aoti_torch_get_storage_size")
    return _builtin(stores) if possible else None


class Param(NamedTuple):
    """A word of a table that holds a parameter, so that a call can give it another value."""

    value: int
    #: Its place among the parameters that a call passes.
    number: int


def params(launch: Launch) -> list[Any]:
    """A launch's parameters as words of a table. Those of a chain are numbered already."""
    return [x if type(x) is Param else Param(x, k) for k, x in enumerate(launch.params)]


class Table(NamedTuple):
    """All that a walk is told of a launch."""

    #: Its `Header` and signed words, and where the parameters are used.
    words: tuple[int, ...]
    workspace_bytes: int
    #: It takes microseconds on one thread, however many there are, so it keeps the GIL.
    brief: bool

    @classmethod
    def of(
        cls, walk: int, words: Sequence[Any], workspace_bytes: int, brief: bool = False
    ) -> Table:
        words, uses = list(words), list[int]()
        for index in [k for k, word in enumerate(words) if type(word) is Param]:
            value, number = words[index]
            words[index] = (value + 2**63) % 2**64 - 2**63
            uses += index, number
        on_stack = workspace_bytes if workspace_bytes <= KEPT_BYTES // 64 else 0
        count = max(uses[1::2], default=-1) + 1
        header = Header(walk, brief, on_stack, count, len(words), len(uses) // 2)
        return cls((*header, *words, *uses), workspace_bytes, brief)

    def bind(self) -> Callable[..., Any]:
        """`kernel(inputs, outputs, *params, *numbers) -> status`."""
        words, workspace_bytes, _ = self
        packed, call = struct.pack(f"{len(words)}q", *words), _builtin(entry)
        if workspace_bytes <= KEPT_BYTES:
            return functools.partial(call, packed, _kept)
        return lambda *arguments: call(packed, Workspace(workspace_bytes), *arguments)


def kernel(table_for: Callable[[int], Table]) -> Callable[..., Any]:
    """The kernel that runs `table_for(threads)`, for torch's thread count at each call."""
    table = table_for(threads := pool.threads())
    return table.bind() if table.brief else on_any_threads(table_for, threads, table)


def on_any_threads(table_for: Callable[[int], Any], first: int, table: Table) -> Callable[..., Any]:
    """`table` is that for `first` threads."""
    kernels = {first: table.bind()}

    def on_present_threads(*arguments: Any) -> None:
        if (threads := pool.threads()) not in kernels:
            kernels[threads] = table_for(threads).bind()
        if kernels[threads](*arguments):
            raise RuntimeError("torch's thread pool failed to run a kernel")

    return on_present_threads

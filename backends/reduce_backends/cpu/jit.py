"""From Python functions that write LLVM IR to machine code, through the disk cache."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import ir

import reduce_kernels.llvm
from reduce_backends.common import disk_cache
from reduce_backends.cpu import pool
from reduce_kernels.llvm.builder import I64, Module
from reduce_kernels.llvm.target import Target
from reduce_kernels.llvm.threads import RANGE_ERRORS
from reduce_runtime.plugin import Program

# Re-entrant, since a signal handler may compile while the code that it interrupted does. Held
# across a fork too, so that no child inherits LLVM in the middle of a call.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)

_addresses: dict[Hashable, int] = {}

#: See `Backend.range_errors`. All threads share it, so another's error can only cost time.
_range_errors = (ctypes.c_int64 * 1)()
range_errors = memoryview(_range_errors).cast("B").cast("q")


@functools.cache
def _llvm() -> Any:
    """LLVM itself, which is loaded only when the CPU backend is used."""
    import llvmlite.binding as llvm

    if llvm.llvm_version_info < (20,):  # later ones need no call, and refuse it
        llvm.initialize()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    getters = ("data_ptr", "storage_offset", "storage_size")
    for name in ("torch_parallel_for", *(f"aoti_torch_get_{getter}" for getter in getters)):
        llvm.add_symbol(name, pool.symbol(name) or 1)  # one that is missing is never called
    llvm.add_symbol(RANGE_ERRORS, ctypes.addressof(_range_errors))
    return llvm


@functools.cache
def host() -> Target:
    with _lock:
        llvm = _llvm()
        features = llvm.get_host_cpu_features().flatten()
        return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def machine(target: Target) -> Any:
    kind = _llvm().Target.from_triple(target.triple)
    return kind.create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def parse(
    body: Callable[..., Any], target: Target, program: Program | None = None, options: Any = None
) -> Any:
    """No pass runs on the IR: that doubled the time to compile, and made no kernel faster."""
    source = Module(target, program, options)
    source.define(body, exported=True)
    # The loader writes a table of the external functions' addresses, but reserves a writable page
    # only for a module that has writable data.
    ir.GlobalVariable(source.ir, I64, "writable").initializer = I64(1)
    module = _llvm().parse_assembly(str(source.ir))
    module.triple, module.data_layout = target.triple, str(machine(target).target_data)
    return module


def address(
    body: Callable[..., Any], target: Target, program: Program | None = None, options: Any = None
) -> int:
    """The machine code of `body(code, *integers)` and of all that it calls.

    They find the other arguments in `code.module`. `options` is hashable, and its repr tells it
    from any other.
    """
    key = (body, target, program and program.digest, options)
    if key not in _addresses:
        with _lock:
            _addresses[key] = _addresses.get(key) or _load(body, target, program, options)
    return _addresses[key]


def _load(body: Callable[..., Any], target: Target, program: Program | None, options: Any) -> int:
    def build() -> bytes:
        return machine(target).emit_object(parse(body, target, program, options))

    llvm = _llvm()
    versions = (llvmlite.__version__, llvm.llvm_version_info)
    name = f"{body.__module__}.{body.__qualname__}"
    key = (name, target, program and program.digest, options, _sources(), versions)
    code = disk_cache.cached(disk_cache.key("cpu", *key), build)
    # Code reaches its constants by 32-bit offsets. llvmlite's memory manager puts them in one
    # block, whereas LLVM's own may leave a large tensor between them.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine(target), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    found = engine.get_function_address(body.__name__)
    engine.detach()  # its code stays for the life of the process
    return found


@functools.cache
def _sources() -> str:
    """A digest of every file that may write IR, so that no edit or move can serve stale code."""
    digest = hashlib.sha256()
    for folder in (Path(reduce_kernels.llvm.__file__).parent, Path(__file__).parent):
        for path in sorted(folder.rglob("*.py")):
            digest.update(repr((path.relative_to(folder), path.read_bytes())).encode())
    return digest.hexdigest()

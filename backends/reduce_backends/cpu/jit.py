"""From LLVM IR to functions in this process, through the disk cache."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm

import reduce_backends.cpu
import reduce_kernels.llvm
from reduce_backends import disk_cache
from reduce_kernels.llvm.table import PASSES
from reduce_kernels.llvm.target import Target, Variant
from reduce_runtime.plugin import Program

_METH_FASTCALL = 0x80

# Held across a fork too, so that no child inherits a half-loaded engine.
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@dataclass(frozen=True)
class Compiled:
    #: entry(table, workspace, origin, position, missing, *addresses) -> status
    entry: Callable[..., int]
    passes: tuple[int, ...]


_compiled: dict[tuple[Variant, str], Compiled] = {}


@functools.cache
def host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def _initialize() -> None:
    if llvm.llvm_version_info < (20,):  # later ones need no call, and refuse it
        llvm.initialize()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def machine(target: Target) -> llvm.TargetMachine:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def parse(source: Any, target: Target) -> llvm.ModuleRef:
    """No pass runs on the IR: that doubled the time to compile, and made no kernel faster."""
    module = llvm.parse_assembly(str(source))
    module.triple, module.data_layout = target.triple, str(machine(target).target_data)
    return module


def _load(variant: Variant, names: Sequence[str], program: Program | None) -> list[int]:
    """The addresses of functions of a program's passes, or with None of the driver."""
    target = variant.target

    def build() -> bytes:
        from reduce_kernels.llvm import driver, passes

        source = driver.build(variant) if program is None else passes.build(program, variant)
        return machine(target).emit_object(parse(source, target))

    sources = [disk_cache.source_digest(p) for p in (reduce_kernels.llvm, reduce_backends.cpu)]
    versions = (llvmlite.__version__, llvm.llvm_version_info)
    code = disk_cache.cached(
        disk_cache.key("cpu", variant, program and program.digest, sources, versions), build
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    addresses = [engine.get_function_address(name) for name in names]
    engine.detach()  # its code stays for the life of the process
    return addresses


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _driver(variant: Variant) -> tuple[Callable[..., int], _MethodDef]:
    """The driver's entry as a builtin function, and the definition that must outlive it."""
    (address,) = _load(variant, ["entry"], None)
    definition = _MethodDef(b"reduce", address, _METH_FASTCALL, None)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    create = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    return create(ctypes.addressof(definition), None, None), definition


def compiled(program: Program, variant: Variant) -> Compiled:
    with _lock:
        if (variant, program.digest) not in _compiled:
            passes = tuple(_load(variant, PASSES, program))
            _compiled[variant, program.digest] = Compiled(_driver(variant)[0], passes)
        return _compiled[variant, program.digest]

"""Building and loading shim.cpp. This imports no torch, which must find the device in place."""

import ctypes
import importlib.metadata
import importlib.util
from pathlib import Path

from reduce_backends.common.toolchain import host_compiler

TORCH = Path(importlib.util.find_spec("torch").origin).parent


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class State(ctypes.Structure):
    _fields_ = _fields(
        ctypes.c_int64,
        "computes capturing memory_limit allocated allocations synchronizations sync_debug_mode",
    )


class Operator(ctypes.Structure):
    _fields_ = _fields(
        ctypes.c_bool,
        "launches_nothing always_waits takes_host_scalars takes_host_tensors misrounds",
    ) + _fields(ctypes.c_int64, "launches waits")


class Watch(ctypes.Structure):
    _fields_ = _fields(ctypes.c_int64, "since alive peak")


def _load():
    sources = {
        "shim.cpp": Path(__file__).with_suffix(".cpp").read_text(),
        "version": importlib.metadata.version("torch"),  # only for the cache's key
    }
    arguments = [
        *("-std=c++20", "-O1", "-shared", "-fPIC", "-w", "shim.cpp", f"-I{TORCH / 'include'}"),
        *(f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]
    return host_compiler().load(arguments, sources)


library = _load()
library.replay.restype = ctypes.c_char_p
state = State.in_dll(library, "state")

"""A stand-in for a CUDA, Ascend or MUSA card, on a CPU build of torch.

It proves dispatch and counts, and no card's arithmetic or speed. See docs/stand-in.md.
"""

import importlib
import sys

#: "cuda", "npu" or "musa", once it is installed.
device = None

_HOMES = {
    "counting": "counts",
    "memory_limit": "counts",
    "misrounding": "operators",
    "capturing": "graphs",
}


def install(name, emulate=False):
    """Give this process the device. With `emulate`, its emulator runs our kernels."""
    global device
    if "torch" in sys.modules:
        raise RuntimeError("the stand-in must be installed before torch is imported")
    from stand_in import shim

    device = name
    shim.library.install(name == "cuda")
    importlib.import_module(f"stand_in.{name}").install()
    importlib.import_module("stand_in.backends").install(name, emulate)


def __getattr__(name):
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if device is None:
        raise RuntimeError(f"stand_in.{name} needs a process that tests/stand_in/run.py started")
    return getattr(importlib.import_module(f"stand_in.{_HOMES[name]}"), name)

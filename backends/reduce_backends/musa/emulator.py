"""The build for the host's C++ compiler, which runs the kernels thread by thread on CPU tensors."""

from __future__ import annotations

import ctypes
from functools import cached_property

import torch

from reduce_backends.common.native_build import LaunchError
from reduce_backends.common.toolchain import HostBuilt
from reduce_backends.musa.launcher import Launcher
from reduce_backends.musa.tiling import Card
from reduce_kernels.musa import source
from reduce_runtime.plugin import BITS_DTYPES, Kernel, Launch, Tensors

#: So small that short inputs are split, and blocks loop over several tasks.
SMALL_CARD = Card(multiprocessors=1, max_grid=3, tile_bytes=16 * 1024)

_FLAGS = ("-std=c++17", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-exceptions")


class Stream(ctypes.Structure):
    """`EmulatedStream` in emulator/musa_runtime.h."""

    _fields_ = (
        ("warp_size", ctypes.c_int),
        ("descending", ctypes.c_int),
        ("launches", ctypes.c_longlong),
    )

    def __str__(self) -> str:
        order = "descending" if self.descending else "ascending"
        return f"warps of {self.warp_size} in {order} order"


class EmulatorBackend(HostBuilt, Launcher):
    """Runs every launch at both warp sizes and in both orders, and requires the same bits."""

    name = "musa-sim"

    def __init__(self, card: Card = SMALL_CARD) -> None:
        super().__init__()
        self._card = card
        self.streams = [Stream(size, order) for size in (32, 128) for order in (False, True)]

    def describe(self, device: torch.device) -> dict[str, str]:
        return {"device": "emulator, warps of 32 and 128", "compiler": self.compiler.version}

    def card(self, device: torch.device) -> Card:
        return self._card

    @cached_property
    def runtime(self) -> dict[str, str | bytes]:
        """The header and the object file that take the place of the SDK."""
        names = ("musa_runtime.h", "fiber.h", "runtime.cpp")
        files = {name: source.read(f"emulator/{name}") for name in names}
        built = self.compiler.build([*_FLAGS, "-O2", "-c", "runtime.cpp"], files)
        return {"musa_runtime.h": files["musa_runtime.h"], "runtime.o": built}

    def load(self, sources: dict[str, str], device: torch.device) -> ctypes.CDLL:
        arguments = [*_FLAGS, "-Og", "-shared", "-I.", "runtime.o", "-x", "c++", source.MAIN]
        return self.compiler.load(arguments, {**sources, **self.runtime})

    def prepare(self, launch: Launch) -> Kernel:
        run = self.compile(launch)
        first, *others = self.streams

        def kernel(inputs: Tensors, outputs: Tensors) -> None:
            run(inputs, outputs, ctypes.addressof(first))
            bits = [
                output.detach().view(BITS_DTYPES[output.itemsize]).numpy() for output in outputs
            ]
            expected = [x.tobytes() for x in bits]
            for stream in others:
                run(inputs, outputs, ctypes.addressof(stream))
                if [x.tobytes() for x in bits] != expected:
                    raise LaunchError(
                        f"{launch.program.name}: the kernel has a race, since {first} and "
                        f"{stream} give different bits"
                    )

        return kernel

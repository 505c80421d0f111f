"""`musa-sim`: the host's compiler builds the kernels, which run thread by thread on CPU tensors."""

from __future__ import annotations

import ctypes
from functools import cached_property
from pathlib import Path

import torch

from reduce_backends.common.launcher import Emulator, LaunchError
from reduce_backends.musa.backend import MusaLauncher
from reduce_backends.musa.tiling import Card
from reduce_kernels import files
from reduce_kernels.musa import source
from reduce_runtime.plugin import BITS_DTYPES, Kernel, Launch, Tensors

#: So small that short inputs are split, and blocks loop over several tasks.
SMALL_CARD = Card(multiprocessors=1, max_grid=3, tile_bytes=16 * 1024)


class Stream(ctypes.Structure):
    """`EmulatedStream` in musa_runtime.h."""

    _fields_ = (
        ("warp_size", ctypes.c_int),
        ("descending", ctypes.c_int),
        ("launches", ctypes.c_longlong),
    )

    def __str__(self) -> str:
        order = "descending" if self.descending else "ascending"
        return f"warps of {self.warp_size} in {order} order"


class EmulatorBackend(Emulator, MusaLauncher):
    """Runs every launch at both warp sizes and in both orders, and requires the same bits."""

    name = "musa-sim"
    flags = (*Emulator.flags, "-fno-exceptions")

    def __init__(self, card: Card = SMALL_CARD) -> None:
        self._card = card
        self.streams = [Stream(size, order) for size in (32, 128) for order in (False, True)]

    def describe(self, device: torch.device) -> dict[str, str]:
        return {"device": "emulator, warps of 32 and 128", "compiler": self.compiler.version}

    def card(self, device: torch.device) -> Card:
        return self._card

    @cached_property
    def runtime(self) -> dict[str, str | bytes]:
        """The header and the object file that take the place of the SDK."""
        texts = files.read(Path(__file__).parent)
        built = self.compiler.build([*self.flags, "-O2", "-c", "runtime.cpp"], texts)
        return {"musa_runtime.h": texts["musa_runtime.h"], "runtime.o": built}

    def load(self, sources: dict[str, str], device: torch.device) -> ctypes.CDLL:
        arguments = [*self.flags, "-Og", "-shared", "runtime.o", "-x", "c++", source.MAIN]
        return self.compiler.load(arguments, {**sources, **self.runtime})

    def prepare(self, launch: Launch) -> Kernel:
        run = self.compile(launch)
        first, *others = self.streams

        def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
            run(inputs, outputs, ctypes.addressof(first), params)
            bits = [
                output.detach().view(BITS_DTYPES[output.itemsize]).numpy() for output in outputs
            ]
            expected = [x.tobytes() for x in bits]
            for stream in others:
                run(inputs, outputs, ctypes.addressof(stream), params)
                if [x.tobytes() for x in bits] != expected:
                    raise LaunchError(
                        f"{launch.program.name}: the kernel has a race, since {first} and "
                        f"{stream} give different bits"
                    )

        return kernel

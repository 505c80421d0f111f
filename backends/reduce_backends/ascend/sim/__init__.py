"""`ascend-sim`: the device's source, built by the host's compiler against a model of the chip."""

from __future__ import annotations

import ctypes
import re
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch

from reduce_backends.ascend.backend import AscendLauncher
from reduce_backends.ascend.tiling import Chip
from reduce_backends.common.launcher import Emulator, Entry
from reduce_kernels import files
from reduce_kernels.ascendc import source
from reduce_runtime.plugin import Kernel, Launch, Tensors

#: So small that short inputs take several tiles and are split across cores.
SMALL_CHIP = Chip(cores=3, buffer_bytes=72 * 1024)

Drift = Literal["down", "none", "up", "mixed"]
_DRIFTS: dict[Drift, int] = {"down": -1, "none": 0, "up": 1, "mixed": 2}


class Counts(ctypes.Structure):
    """What one launch did, over all cores. These are counts of the model, and say nothing of time.

    `calls` are the vector and copy instructions that the scalar unit issued. `repeats` are steps of
    256 bytes by the vector unit; an overlapped one did not wait for the latest copy in.
    """

    names = "bytes_in", "bytes_out", "calls", "repeats", "overlapped_repeats", "busy_cores"
    _fields_ = tuple((name, ctypes.c_uint64) for name in names)


class _Settings(ctypes.Structure):
    _fields_ = (
        ("cores", ctypes.c_uint64),
        ("buffer_bytes", ctypes.c_uint64),
        ("drift", ctypes.c_int64),
        ("regions", ctypes.c_uint64),
        ("region", ctypes.POINTER(ctypes.c_uint64)),
        ("counts", ctypes.POINTER(Counts)),
    )


#: A piece of global memory: its first byte, the byte after its last, and whether it is writable.
Region = tuple[int, int, bool]


def region(tensor: torch.Tensor, writable: bool) -> Region:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize, writable


class ModelBackend(Emulator, AscendLauncher):
    """Runs on CPU tensors. `drift` moves the results of Div and Sqrt by one ulp."""

    name = "ascend-sim"

    def __init__(self, chip: Chip = SMALL_CHIP, drift: Drift = "mixed") -> None:
        self._chip, self._drift = chip, _DRIFTS[drift]

    def describe(self, device: torch.device) -> dict[str, str]:
        cores, kib = self._chip.cores, self._chip.buffer_bytes // 1024
        return {"device": f"model, {cores} cores of {kib} KiB", "compiler": self.compiler.version}

    def chip(self, device: torch.device) -> Chip:
        return self._chip

    @cached_property
    def runtime(self) -> dict[str, str | bytes]:
        """The headers and the object file that take the place of CANN."""
        texts = files.read(Path(__file__).parent)
        arguments = [*self.flags, "-O2", "-ftree-vectorize", "-c", "model.cpp"]
        return {**texts, "model.o": self.compiler.build(arguments, texts)}

    def load(self, sources: dict[str, str], device: torch.device) -> ctypes.CDLL:
        # The work is done in model.o, so the kernel's own code is built for a short wait.
        arguments = [*self.flags, "-O0", "-shared", "model.o", "-x", "c++", source.MAIN]
        # A kernel's launch is the only syntax that Ascend C adds to C++.
        main = re.sub(r"(\w+)<<<(.*?)>>>", r"model::Launch(\1, \2)", sources[source.MAIN])
        return self.compiler.load(arguments, {**self.runtime, **sources, source.MAIN: main})

    def prepare(self, launch: Launch) -> Kernel:
        run, computed = self.compile(launch), launch.program.offset_inputs

        def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
            memory = [region(x, False) for k, x in enumerate(inputs) if k not in computed]
            run(inputs, outputs, memory + [region(x, True) for x in outputs], params)

        return kernel

    def allocate(self, size: int, device: torch.device, stream: list[Region]) -> torch.Tensor:
        stream.append(region(scratch := super().allocate(size, device, stream), True))
        return scratch

    def queue(self, entry: Entry, arguments: bytes, stream: list[Region]) -> None:
        """In place of a stream it takes all of global memory."""
        words = (ctypes.c_uint64 * (3 * len(stream)))(*(word for part in stream for word in part))
        chip, counts = self._chip, Counts()
        settings = _Settings(
            chip.cores, chip.buffer_bytes, self._drift, len(stream), words, ctypes.pointer(counts)
        )
        entry(arguments, ctypes.addressof(settings))
        self.record(counts)

    def record(self, counts: Counts) -> None:
        """Receives the counts of each stage that has run."""

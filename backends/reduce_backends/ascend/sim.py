"""`ascend-sim`: the device's source, built by the host's compiler against a model of the chip."""

from __future__ import annotations

import ctypes
import re
from functools import cached_property
from typing import Literal

import torch

from reduce_backends.ascend.launcher import Launcher, Stage
from reduce_backends.ascend.tiling import Chip
from reduce_backends.toolchain import HostBuilt
from reduce_kernels.ascendc import source
from reduce_runtime.plugin import Kernel, Tensors

#: So small that short inputs take several tiles and are split across cores.
SMALL_CHIP = Chip(cores=3, buffer_bytes=72 * 1024)

Drift = Literal["down", "none", "up", "mixed"]
_DRIFTS: dict[Drift, int] = {"down": -1, "none": 0, "up": 1, "mixed": 2}

_FLAGS = ("-std=c++17", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-I.")


class Counts(ctypes.Structure):
    """What one launch did, over all cores. These are counts of the model, and say nothing of time.

    `calls` are the vector and copy instructions that the scalar unit issued. `repeats` are steps of
    256 bytes by the vector unit; an overlapped one did not wait for the latest copy in.
    """

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            "bytes_in",
            "bytes_out",
            "calls",
            "repeats",
            "overlapped_repeats",
            "busy_cores",
        )
    )


class _Settings(ctypes.Structure):
    _fields_ = (
        ("cores", ctypes.c_uint64),
        ("buffer_bytes", ctypes.c_uint64),
        ("drift", ctypes.c_int64),
        ("regions", ctypes.c_uint64),
        ("region", ctypes.POINTER(ctypes.c_uint64)),
    )


def for_host_compiler(text: str) -> str:
    """Spell a kernel launch, the only syntax that Ascend C adds to C++, as a call of the model."""
    return re.sub(r"(\w+)<<<(.*?)>>>", r"model::Launch(\1, \2)", text)


class ModelBackend(HostBuilt, Launcher):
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
        files = source.model_files()
        arguments = [*_FLAGS, "-O2", "-ftree-vectorize", "-c", "model.cpp"]
        return {**files, "model.o": self.compiler.build(arguments, files)}

    def load(self, files: dict[str, str]) -> ctypes.CDLL:
        # The work is done in model.o, so the kernel's own code is built for a short wait.
        arguments = [*_FLAGS, "-O0", "-shared", "model.o", "-x", "c++", source.KERNEL]
        kernel = {source.KERNEL: for_host_compiler(files[source.KERNEL])}
        return self.compiler.load(arguments, {**self.runtime, **files, **kernel})

    def bind(self, stage: Stage, device: torch.device) -> Kernel:
        def kernel(inputs: Tensors, outputs: Tensors) -> None:
            self.run(stage, inputs, outputs)

        return kernel

    def run(self, stage: Stage, inputs: Tensors, outputs: Tensors) -> Counts:
        """One launch, in which global memory is these tensors and only `outputs` is writable."""
        words: list[int] = []
        for k, tensor in enumerate((*inputs, *outputs)):
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            begin = tensor.data_ptr()
            words += begin, begin + (last + 1) * tensor.itemsize, k >= len(inputs)
        regions = (ctypes.c_uint64 * len(words))(*words)
        chip, counts = self._chip, Counts()
        settings = _Settings(chip.cores, chip.buffer_bytes, self._drift, len(words) // 3, regions)
        stage.library.model_prepare(ctypes.byref(settings), ctypes.byref(counts))
        stage.launch(inputs, outputs, None)
        return counts

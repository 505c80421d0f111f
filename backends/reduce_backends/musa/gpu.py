"""The builds for real cards: mcc for MUSA, and nvcc to try the same kernels on NVIDIA's."""

from __future__ import annotations

import abc
import ctypes
from typing import Any

import torch

from reduce_backends.common.sdk_backend import VendorBuilt
from reduce_backends.common.toolchain import Sdk, import_failure
from reduce_backends.musa.launcher import Launcher
from reduce_backends.musa.tiling import Card
from reduce_kernels.musa import source
from reduce_runtime.plugin import Kernel, Launch, Tensors


class GpuBackend(Launcher, VendorBuilt):
    """torch.musa mirrors torch.cuda, so one class drives both."""

    #: "musa" or "cuda": the name of torch's module, and the prefix of its streams' handle.
    vendor: str

    @abc.abstractmethod
    def arguments(self, major: int, minor: int) -> list[str]:
        """The compiler's arguments for a card of this capability."""

    @property
    def headers(self) -> dict[str, str]:
        """What the kernels include and the SDK lacks."""
        return {}

    @property
    def module(self) -> Any:
        return getattr(torch, self.vendor)

    def missing_card(self) -> str | None:
        return None if self.module.is_available() else f"no {self.vendor.upper()} card is visible"

    def describe(self, device: torch.device) -> dict[str, str]:
        properties = self.module.get_device_properties(device.index)
        return {
            "device": properties.name,
            "capability": f"{properties.major}.{properties.minor}",
            "compiler": self.compiler.version,
        }

    def card(self, device: torch.device) -> Card:
        return Card(self.module.get_device_properties(device.index).multi_processor_count)

    def load(self, sources: dict[str, str], device: torch.device) -> ctypes.CDLL:
        capability = self.module.get_device_capability(device.index)
        return self.compiler.load(self.arguments(*capability), sources | self.headers)

    def build(self, launch: Launch) -> Kernel:
        run, index = self.compile(launch), launch.device.index
        module, handle = self.module, f"{self.vendor}_stream"

        def kernel(inputs: Tensors, outputs: Tensors) -> None:
            with module.device(index):
                run(inputs, outputs, getattr(module.current_stream(index), handle))

        return kernel


class MusaBackend(GpuBackend):
    name = vendor = "musa"
    sdk = Sdk("the MUSA SDK", ("MUSA_HOME", "MUSA_PATH"), "bin/mcc", "/usr/local/musa")

    def missing_card(self) -> str | None:
        return import_failure("torch_musa") or super().missing_card()

    def describe(self, device: torch.device) -> dict[str, str]:
        import torch_musa

        return super().describe(device) | {"torch_musa": getattr(torch_musa, "__version__", "")}

    def arguments(self, major: int, minor: int) -> list[str]:
        # As in torch_musa's own extension builder, lib64 counts only if it exists.
        libraries = self.home / ("lib64" if (self.home / "lib64").is_dir() else "lib")
        return [
            *("-x", "musa", source.MAIN, "-std=c++17", "-O2", "-fPIC", "-shared"),
            *(f"--offload-arch=mp_{major}{minor}", "-ffp-contract=off", "-fno-strict-aliasing"),
            *(f"-I{self.home / 'include'}", f"-L{libraries}", "-lmusart"),
            *("-Xlinker", f"-rpath={libraries}"),
        ]


class NvccBackend(GpuBackend):
    name = "musa-nvcc"
    vendor = "cuda"
    sdk = Sdk("the CUDA SDK", ("CUDA_HOME", "CUDA_PATH"), "bin/nvcc", "/usr/local/cuda")

    @property
    def headers(self) -> dict[str, str]:
        return {"musa_runtime.h": source.read("nvcc/musa_runtime.h")}

    def arguments(self, major: int, minor: int) -> list[str]:
        return [
            *("-x", "cu", source.MAIN, "-I.", "-std=c++17", "-O2", "-lineinfo"),
            *(f"-arch=sm_{major}{minor}", "--fmad=false", "--ftz=false"),
            *("-Xcompiler=-fPIC,-fno-strict-aliasing", "-shared"),
        ]

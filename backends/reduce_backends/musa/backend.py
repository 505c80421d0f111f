"""The builds for real cards: mcc for MUSA, and nvcc to try the same kernels on NVIDIA's."""

from __future__ import annotations

import abc
import ctypes
import importlib

import torch

from reduce_backends.common.launcher import CardBackend, Launcher
from reduce_backends.common.toolchain import Sdk
from reduce_backends.musa.tiling import MAX_STATE_BYTES, Card, Tiling, padded_state_bytes, tile
from reduce_kernels.musa import source
from reduce_runtime.plugin import Launch, Limits, Program


class MusaLauncher(Launcher):
    """What every build of reduce.mu shares, the emulator's too."""

    sources = staticmethod(source.sources)

    @abc.abstractmethod
    def card(self, device: torch.device) -> Card: ...

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        if (size := padded_state_bytes(program)) > MAX_STATE_BYTES:
            return f"its state takes {size} bytes, and shared memory has room for {MAX_STATE_BYTES}"
        return super().unsupported(program, device)

    def limits(self, device: torch.device) -> Limits:
        return self.card(device).limits

    def tile(self, launch: Launch, merging: bool) -> Tiling:
        return tile(launch, self.card(launch.device))


class GpuBackend(MusaLauncher, CardBackend):
    @abc.abstractmethod
    def arguments(self, major: int, minor: int) -> list[str]:
        """The compiler's arguments for a card of this capability."""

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
        return self.compiler.load(self.arguments(*capability), sources)


class MusaBackend(GpuBackend):
    name, package, brand, vendor = "musa", "torch_musa", "MUSA", "musa"
    sdk = Sdk("the MUSA SDK", ("MUSA_HOME", "MUSA_PATH"), "bin/mcc", "/usr/local/musa")

    def describe(self, device: torch.device) -> dict[str, str]:
        version = getattr(importlib.import_module(self.package), "__version__", "")
        return super().describe(device) | {self.package: version}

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
    name, package, brand, vendor = "musa-nvcc", "torch", "CUDA", "cuda"
    sdk = Sdk("the CUDA SDK", ("CUDA_HOME", "CUDA_PATH"), "bin/nvcc", "/usr/local/cuda")

    def arguments(self, major: int, minor: int) -> list[str]:
        return [
            *("-x", "cu", source.MAIN, "-Invcc", "-std=c++17", "-O2", "-lineinfo"),
            *(f"-arch=sm_{major}{minor}", "--fmad=false", "--ftz=false"),
            *("-Xcompiler=-fPIC,-fno-strict-aliasing", "-shared"),
        ]
